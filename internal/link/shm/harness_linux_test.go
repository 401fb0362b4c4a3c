package shm

import (
	"encoding/binary"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/events"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

// patience only bounds a test that has failed.
const patience = time.Minute

func TestMain(m *testing.M) {
	testenv.PlayRole(map[string]func([]string){"peer": playPeer, "stranger": playStranger, "bench": playBench})
	os.Exit(m.Run())
}

type packet struct {
	peer  uint64
	bytes []byte // nil for a lost peer
}

// A testNode reports what happens to it on channels.
type testNode struct {
	*Node
	handler
	packets chan packet
	grants  chan *link.Grant
	done    atomic.Bool
	driver  sync.WaitGroup
	// turns is closed and replaced whenever the driver has been through its loop.
	turns atomic.Pointer[chan struct{}]
}

func newTestNode() *testNode {
	n := &testNode{packets: make(chan packet, 2*slotCount), grants: make(chan *link.Grant, 2*slotCount)}
	n.Node = must(Open(Config{Events: must(events.New()), Lost: func() {}, Log: slog.New(slog.DiscardHandler)}))
	n.handler = handler{
		deliver: func(from *link.Source, packets [][]byte) {
			for _, b := range packets {
				n.packets <- packet{from.Peer, append([]byte{}, b...)}
			}
		},
		granted: func(_ uint32, g *link.Grant) { n.grants <- g },
		lost:    func(peer uint64) { n.packets <- packet{peer: peer} },
	}
	n.turns.Store(new(make(chan struct{})))
	n.Start(&n.handler)
	return n
}

// drive runs the node on nothing but its wake-ups, so that a lost one hangs a test.
func (n *testNode) drive() *testNode {
	n.driver.Go(func() {
		for !n.done.Load() {
			if n.Poll() == 0 {
				if n.Arm() {
					n.events.Nudge()
				}
				n.events.Wait(time.Time{})
				n.Disarm()
			}
			close(*n.turns.Swap(new(make(chan struct{}))))
		}
	})
	return n
}

func (n *testNode) close() {
	if !n.done.Swap(true) {
		n.events.Nudge()
		n.driver.Wait()
		n.Close()
		n.events.Close()
	}
}

func idleNode(t testing.TB) *testNode {
	n := newTestNode()
	t.Cleanup(n.close)
	return n
}

func drivenNode(t testing.TB) *testNode { return idleNode(t).drive() }

func (n *testNode) pathTo(number int) link.Path { return must(n.Reach(number)).Path(here, here) }

// sendAll waits for room as the adapter does: by the end of a sleep.
func (n *testNode) sendAll(p link.Path, packet []byte) {
	for turn := *n.turns.Load(); !send(p, packet); turn = *n.turns.Load() {
		<-turn
	}
}

func take[T any](t testing.TB, c <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-c:
	case <-time.After(patience):
		t.Fatal("timed out")
	}
	return v
}

// eventually is for changes that nothing announces.
func eventually(t testing.TB, what string, cond func() bool) {
	t.Helper()
	for start := time.Now(); !cond(); time.Sleep(time.Millisecond) {
		if time.Since(start) > patience {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

// numbered returns a packet of n bytes that shows its place in a sequence.
func numbered(i, n int) []byte {
	b := binary.NativeEndian.AppendUint32(make([]byte, 0, n), uint32(i))
	for len(b) < n {
		b = append(b, byte(i+len(b)))
	}
	return b
}

func spawnPeer(t testing.TB, cloneFlags uintptr, parent *testNode) (c *testenv.Child, number int) {
	c = testenv.Spawn(t, cloneFlags, "peer", parent.Number())
	c.Hear(&number)
	return c, number
}

func do(c *testenv.Child, command string, arg int) (result int) {
	c.Tell(command, arg)
	c.Hear(&result)
	return result
}

// playPeer is a device that takes commands.
func playPeer(args []string) {
	n, parent := newTestNode().drive(), must(strconv.Atoi(args[0]))
	fmt.Println(n.Number())
	for {
		var command string
		var arg, result int
		if _, err := fmt.Scanln(&command, &arg); err != nil {
			return
		}
		switch command {
		case "send":
			for p, i := n.pathTo(parent), 0; i < arg; i++ {
				n.sendAll(p, numbered(i, 100))
			}
		case "count": // the packets that come in order
			for i := range arg {
				if b := (<-n.packets).bytes; string(b) == string(numbered(i, len(b))) {
					result++
				}
			}
		case "scribble":
			p := must(n.Reach(parent))
			for p.in.Load() == nil {
				time.Sleep(time.Millisecond)
			}
			fmt.Println(0)
			noise := rand.NewChaCha8([32]byte{byte(arg)})
			for _, r := range []*ring{p.in.Load().ring, p.writer.ring} {
				func() {
					defer mem.Recover(mem.Guard(), new(bool)) // the channel may be gone already
					_, _ = io.ReadFull(noise, unsafe.Slice((*byte)(unsafe.Pointer(r)), ringBytes))
				}()
			}
			p.out.bell()
			continue
		case "lend":
			seg := must(mem.NewSegment(page, true))
			seg.Bytes[0] = byte(arg)
			n.pathTo(parent).Info().Sharer.Offer(1, link.Terms{Len: page, Read: true}, seg)
		case "enter": // and never leave
			region := (<-n.grants).Enter()
			result, region[0] = int(region[0]), byte(arg)
		}
		fmt.Println(result)
	}
}
