package shm

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

func (n *testNode) expect(t testing.TB, peer uint64, want []byte) {
	t.Helper()
	if got := take(t, n.packets); got.peer != peer || !bytes.Equal(got.bytes, want) || (got.bytes == nil) != (want == nil) {
		t.Fatalf("got %.20x from peer %d, want %.20x from %d", got.bytes, got.peer, want, peer)
	}
}

func TestBothDialAtOnceAndSleep(t *testing.T) {
	a, b := drivenNode(t), drivenNode(t)
	var both sync.WaitGroup
	defer both.Wait()
	for _, pair := range [][2]*testNode{{a, b}, {b, a}} {
		n, other := pair[0], pair[1]
		size := func(i int) int { return 4 + i*i%MTU>>(i%12) }
		both.Go(func() {
			p := n.pathTo(other.Number())
			for i := range 5000 {
				n.sendAll(p, numbered(i, size(i)))
			}
		})
		both.Go(func() {
			peer := n.pathTo(other.Number()).Info().Peer
			for i := range 5000 {
				n.expect(t, peer, numbered(i, size(i)))
			}
		})
	}
}

func TestPingPongLosesNoWakeUp(t *testing.T) {
	a, b := drivenNode(t), drivenNode(t)
	ping, pong := a.pathTo(b.Number()), b.pathTo(a.Number())
	for i := range 2000 {
		send(ping, numbered(i, 20))
		b.expect(t, pong.Info().Peer, numbered(i, 20))
		send(pong, numbered(i, 20))
		a.expect(t, ping.Info().Peer, numbered(i, 20))
	}
	eventually(t, "the idle node stays asleep", func() bool {
		select {
		case <-*a.turns.Load():
			return false
		case <-time.After(100 * time.Millisecond):
			return true
		}
	})
}

// crowd returns a node's paths from count other nodes, whose rings have gone cold.
func crowd(t testing.TB, hub *testNode, count int) (paths []link.Path) {
	for range count {
		paths = append(paths, idleNode(t).pathTo(hub.Number()))
	}
	eventually(t, "the rings are cold", func() bool {
		hub.events.Wait(time.Now())
		hub.Arm()
		hub.Disarm()
		set := hub.readers.Load()
		return len(set.all) == count && len(set.hot) <= alwaysHot
	})
	return paths
}

func TestColdRings(t *testing.T) {
	hub := idleNode(t)
	paths := crowd(t, hub, 30)
	send(paths[0], numbered(0, 8))
	for range paths {
		hub.Poll()
	}
	if len(hub.packets) != 1 {
		t.Fatal("polling alone does not find a cold ring's packet")
	}
	<-hub.packets

	hub.drive()
	random := rand.New(rand.NewPCG(1, 2))
	for i := range 300 {
		if send(paths[random.IntN(len(paths))], numbered(i, 8)); !bytes.Equal(take(t, hub.packets).bytes, numbered(i, 8)) {
			t.Fatalf("packet %d is wrong", i)
		}
		if i%30 == 0 {
			time.Sleep(sweepPeriod)
		}
	}
}

func TestLastPacketsComeBeforePeerLost(t *testing.T) {
	for _, c := range []struct{ knownBefore, awake bool }{{false, false}, {true, false}, {true, true}} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			n := idleNode(t)
			child, number := spawnPeer(t, 0, n)
			peer := uint64(selfPeer + 1)
			if c.knownBefore {
				peer = n.pathTo(number).Info().Peer
			}
			if c.awake {
				n.drive()
			}
			do(child, "send", 900)
			child.Kill()
			if !c.awake {
				n.drive()
			}
			for i := range 900 {
				n.expect(t, peer, numbered(i, 100))
			}
			n.expect(t, peer, nil)
		})
	}
}

func TestStoppedPeerBlocksNobody(t *testing.T) {
	n, other := drivenNode(t), drivenNode(t)
	child, number := spawnPeer(t, 0, n)
	child.Stop()
	p, sent := n.pathTo(number), 0
	for send(p, numbered(sent, 1000)) {
		sent++
	}
	for range 200 {
		seg := must(mem.NewSegment(page, true))
		p.Info().Sharer.Offer(1, link.Terms{Len: page}, seg)
		seg.Close()
	}
	send(n.pathTo(other.Number()), numbered(1, 8))
	take(t, other.packets)

	child.Continue()
	n.sendAll(p, numbered(sent, 1000))
	if got := do(child, "count", sent+1); got != sent+1 {
		t.Errorf("%d of %d packets came", got, sent+1)
	}
	l := p.Info().Sharer.(*lender)
	eventually(t, "the peer has been told to unmap", func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		return len(l.forgotten) == 0
	})
}

func TestScribblerBreaksOnlyItsChannel(t *testing.T) {
	n, good := drivenNode(t), drivenNode(t)
	from, goodPeer := good.pathTo(n.Number()), n.pathTo(good.Number()).Info().Peer
	for seed := range 5 {
		child, number := spawnPeer(t, 0, n)
		p := n.pathTo(number)
		do(child, "scribble", seed)
		n.expect(t, p.Info().Peer, nil)
		send(p, numbered(0, MTU))
		send(from, numbered(seed, 8))
		n.expect(t, goodPeer, numbered(seed, 8))
		child.Kill()
	}
}

func TestDeathsLeaveNothing(t *testing.T) {
	n := drivenNode(t)
	seg := must(mem.NewSegment(page, true))
	defer seg.Close()
	cycle := func() {
		child, number := spawnPeer(t, 0, n)
		p := n.pathTo(number)
		p.Info().Sharer.Offer(1, link.Terms{Len: page, Write: true}, seg)
		do(child, "enter", 0)
		do(child, "lend", 42)
		g := take(t, n.grants)
		region := g.Enter()

		// Senders and pollers go on while the channel is torn down.
		done := make(chan struct{})
		var users sync.WaitGroup
		users.Go(func() {
			for {
				select {
				case <-done:
					return
				default:
					send(p, numbered(0, 4))
					n.Poll()
					runtime.Gosched()
				}
			}
		})
		child.Kill()
		n.expect(t, p.Info().Peer, nil)
		close(done)
		users.Wait()
		if region[0] != 42 {
			t.Fatal("a copy in progress lost its memory")
		}
		if g.Leave(); g.Enter() != nil {
			t.Fatal("a dead peer's memory is open")
		}
	}
	cycle()
	fds, _ := testenv.Holdings("")
	rings, goroutines := len(retired.rings), runtime.NumGoroutine()
	for range 20 {
		cycle()
	}
	if gotFDs, maps := testenv.Holdings("verbena"); gotFDs != fds || maps != 1 || len(retired.rings) != rings || mappings.Load() != 0 {
		t.Errorf("%d descriptors, were %d; %d mappings; %d retired rings, were %d", gotFDs, fds, maps, len(retired.rings), rings)
	}
	eventually(t, "the goroutines are gone", func() bool { return runtime.NumGoroutine() <= goroutines })
}

func TestPeersInOtherPIDNamespaces(t *testing.T) {
	testenv.Root(t, "to make PID namespaces")
	n := drivenNode(t)
	first, one := spawnPeer(t, unix.CLONE_NEWPID, n)
	second, two := spawnPeer(t, unix.CLONE_NEWPID, n)
	do(first, "send", 1)
	peer := n.pathTo(one).Info().Peer
	n.expect(t, peer, numbered(0, 100))
	send(n.pathTo(two), numbered(0, 8))
	first.Kill()
	n.expect(t, peer, nil)
	if do(second, "count", 1) != 1 || n.pathTo(two).Info().Peer == peer {
		t.Error("two processes that cannot see this one are confused")
	}
}

// playStranger is another user that knows the protocol. It listens under the name
// of one of root's devices, and calls another.
func playStranger(args []string) {
	testenv.BecomeNobody()
	door := must(bindSocket(unix.SOCK_SEQPACKET, args[1]))
	_ = unix.Listen(door, 1)
	c := &conn{fd: must(newSocket(unix.SOCK_SEQPACKET))}
	_ = unix.Connect(c.fd, &unix.SockaddrUnix{Name: args[0]})
	file := must(mem.SealedFile("ring", ringBytes))
	must(mapRing(file)).slots[0].word = 8<<40 | 1
	_ = c.send(message{op: opHello, arg: uint64(must(strconv.Atoi(args[2])))}, file)
	for !c.hungUp() {
		time.Sleep(time.Millisecond)
	}
	fmt.Println("refused")
	_, _ = fmt.Scanln()
	caller, _, _ := unix.Accept4(door, 0)
	_, _, err := (&conn{fd: caller}).receive()
	fmt.Println(errors.Is(err, io.EOF))
}

func TestAnotherUserIsRefusedBothWays(t *testing.T) {
	testenv.Root(t, "to be two users")
	n, squatted := drivenNode(t), MaxDevices-1-rand.N(100)
	child := testenv.Spawn(t, 0, "stranger", n.doorName(n.Number()), n.doorName(squatted), squatted)
	child.Hear(new(string))
	if _, err := n.Reach(squatted); !errors.Is(err, ErrForeign) {
		t.Errorf("Reach: %v", err)
	}
	child.Tell()
	var gotNothing bool
	if child.Hear(&gotNothing); !gotNothing || len(n.packets) > 0 {
		t.Error("something passed between two users")
	}
}

func TestBadCallers(t *testing.T) {
	n, other := drivenNode(t), drivenNode(t)
	send(other.pathTo(n.Number()), numbered(0, 8))
	peer := take(t, n.packets).peer
	unsealed := must(unix.MemfdCreate("ring", unix.MFD_CLOEXEC))
	_ = unix.Ftruncate(unsealed, ringBytes)
	good, short := must(mem.SealedFile("ring", ringBytes)), must(mem.SealedFile("ring", page))
	defer func() { closeFile(unsealed); closeFile(good); closeFile(short) }()
	hello := message{opHello, uint64(other.Number())}
	for name, c := range map[string]struct {
		m    message
		file int
	}{
		"no file": {hello, -1}, "unsealed": {hello, unsealed}, "short": {hello, short}, "second channel": {hello, good},
		"no hello": {message{op: opBell}, good}, "no such number": {message{opHello, 1 << 40}, good},
	} {
		caller := must(dial(n.doorName(n.Number())))
		_ = caller.send(c.m, c.file)
		eventually(t, name+" is refused", caller.hungUp)
		caller.close()
	}

	var silent []*conn
	for range maxCallers + 1 {
		silent = append(silent, must(dial(n.doorName(n.Number()))))
		defer silent[len(silent)-1].close()
	}
	eventually(t, "the oldest silent caller is dropped", silent[0].hungUp)
	send(other.pathTo(n.Number()), numbered(1, 8))
	n.expect(t, peer, numbered(1, 8))
}

func TestNames(t *testing.T) {
	a, b := idleNode(t), idleNode(t)
	topic := fmt.Sprint("test/", rand.Uint64())
	claim := must(b.Claim(topic, PerUser))
	if _, err := a.Claim(topic, PerUser); !errors.Is(err, link.ErrInUse) {
		t.Errorf("a second claim: %v", err)
	}
	if number, ok := a.Owner(topic, PerUser); !ok || number != b.Number() {
		t.Errorf("the owner is %d, %v", number, ok)
	}
	claim.Release()
	if _, ok := a.Owner(topic, PerUser); ok || a.AnyMarked(topic) {
		t.Error("a released claim has an owner")
	}

	news := must(b.Subscribe(topic))
	must(a.Mark(topic))
	if got := a.Marked(topic); len(got) != 2 || !slices.Contains(got, a.Number()) || !slices.Contains(got, b.Number()) {
		t.Errorf("marked by %v", got)
	}
	if news.Notified() || a.Notify(topic) != nil || !news.Notified() || news.Notified() {
		t.Error("a notice must be seen once")
	}
	if b.close(); len(a.Marked(topic)) != 1 {
		t.Error("a closed device keeps its names")
	}
}

// FuzzControl sends any messages, with any kind of file, on a live channel.
func FuzzControl(f *testing.F) {
	f.Add([]byte{opSegment, 1, 1, 0, 1, 1, opForget, 1, 0, 0, 1, 1})
	f.Add([]byte{opSegment, 1, 2, opSegment, 2, 3, opSegment, 3, 0, opBell, 0, 1, 0, 1, 255})
	f.Add([]byte{opSegment, 1, 1, opSegment, 1, 1, opHello, 0, 1, 99, 0, 0})
	files := []int{-1, must(mem.SealedFile("fuzz", page)), must(unix.MemfdCreate("fuzz", unix.MFD_CLOEXEC)), must(unix.Eventfd(0, unix.EFD_CLOEXEC))}
	f.Cleanup(func() {
		for _, file := range files {
			closeFile(file)
		}
	})
	f.Fuzz(func(t *testing.T, script []byte) {
		fds, _ := testenv.Holdings("")
		n, peer := idleNode(t), idleNode(t)
		n.granted = func(_ uint32, g *link.Grant) {
			if region := g.Enter(); region != nil {
				if last := &region[g.Len-1]; *last == 0 && g.Write {
					*last = 0
				}
				g.Leave()
			}
		}
		p := must(peer.Reach(n.Number()))
		for script = script[:min(len(script), 300)]; len(script) >= 3; script = script[3:] {
			switch op, id, more := uint64(script[0]), uint64(script[1]), script[2]; op {
			case 0:
				p.writer.mu.Lock()
				*mem.As[grantRecord](p.writer.next(grantBytes, kindGrant)) = grantRecord{segment: id, length: uint64(more) * 32, write: more & 1}
				p.writer.end()
			case 255:
				_, _ = unix.Write(p.out.fd, script[:int(more)%len(script)])
			default:
				_ = p.out.send(message{op, id}, files[int(more)%len(files)])
			}
			n.events.Wait(time.Now())
			n.Poll()
		}
		n.close()
		peer.close()
		if got, maps := testenv.Holdings("fuzz"); got != fds || maps != 0 {
			t.Fatalf("%d descriptors, were %d; %d mappings", got, fds, maps)
		}
	})
}
