package udp

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/linktest"
	"github.com/verbena-rdma/verbena/internal/roce"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func setOption(t testing.TB, fd, level, option, value int) {
	t.Helper()
	if err := unix.SetsockoptInt(fd, level, option, value); err != nil {
		t.Fatal(err)
	}
}

func openSocket(t testing.TB, cfg Config) *Socket {
	t.Helper()
	if !cfg.Addr.IsValid() {
		cfg.Addr = testenv.Loopback()
	}
	s, err := Open(cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { s.Close() })
	return s
}

type failer interface{ Fatalf(string, ...any) }

// await polls s until done.
func await(t failer, s *Socket, r *linktest.Recorder, done func() bool) {
	for end := time.Now().Add(20 * time.Second); !done(); {
		if s.Poll(r) != 0 {
			continue
		}
		if time.Now().After(end) {
			t.Fatalf("gave up with %d packets and drops %v", len(r.Packets), r.Drops)
		}
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(s.FD()), Events: unix.POLLIN}}, 1)
	}
}

// expect checks that the next packets of s are want.
func expect(t failer, s *Socket, want ...[]byte) *linktest.Recorder {
	r := new(linktest.Recorder)
	await(t, s, r, func() bool { return len(r.Packets) >= len(want) })
	if !linktest.Equal(r.Packets, want) {
		t.Fatalf("got other packets than were sent: PSNs %v, drops %v", r.PSNs(), r.Drops)
	}
	return r
}

// write returns the packets of a write at MTU 4096.
func write(size int) (packets [][]byte) {
	packets = linktest.Packets(size/4096, 4096)
	packets[0] = linktest.Encode(roce.Header{Opcode: roce.WriteFirst}, 4096)
	return packets
}

// drawPackets returns runs of equal packets, few enough for any receive buffer.
func drawPackets(t *rapid.T) (packets [][]byte) {
	budget := 150 << 10
	for range rapid.IntRange(1, 8).Draw(t, "runs") {
		size := rapid.SampledFrom([]int{0, 4, 256, 272, 1024, 4096, 4112}).Draw(t, "size")
		for range rapid.IntRange(1, 80).Draw(t, "count") {
			if budget -= 2*size + 1024; budget > 0 {
				packets = append(packets, linktest.Packet(len(packets), size))
			}
		}
	}
	return packets
}

func TestPacketsArriveInOrder(t *testing.T) {
	for _, cfg := range []Config{{}, {NoGSO: true}, {NoGRO: true}, {NoGSO: true, NoGRO: true}} {
		t.Run(fmt.Sprintf("gso=%v,gro=%v", !cfg.NoGSO, !cfg.NoGRO), func(t *testing.T) {
			a, b := openSocket(t, cfg), openSocket(t, cfg)
			p := must(a.Path(b.Addr()))
			rapid.Check(t, func(t *rapid.T) {
				packets := drawPackets(t)
				cancel := rapid.IntRange(0, len(packets)).Draw(t, "cancel")
				p.Begin()
				for i, pkt := range packets {
					if i == cancel {
						p.Next(100, false)
						p.Cancel()
					}
					copy(p.Next(len(pkt), false), pkt)
				}
				p.End()
				from := expect(t, b, packets...).Sources[0]
				if want := (link.Source{Kind: link.UDP, Local: b.Addr(), Remote: a.Addr(), Kin: true}); from != want {
					t.Fatalf("source is %+v", from)
				}
			})
		})
	}
}

func TestLongWriteTakesTwoSendsAndTwoBuffers(t *testing.T) {
	a, b := openSocket(t, Config{}), openSocket(t, Config{})
	const writes = 3 // more than a batch holds
	linktest.Send(must(a.Path(b.Addr())), slices.Repeat(write(64<<10), writes)...)
	buf := make([]byte, 1<<16)
	for i := range 2 * writes {
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(b.FD()), Events: unix.POLLIN}}, 10_000)
		n, _, err := unix.Recvfrom(b.FD(), buf, 0)
		if want := [...]int{4128 + 4112, 14 * 4112}[i%2]; n != want {
			t.Fatalf("buffer %d has %d bytes (%v), want %d", i, n, err, want)
		}
	}
}

func TestKernelRefusesGSO(t *testing.T) {
	a, b := openSocket(t, Config{}), openSocket(t, Config{})
	setOption(t, a.FD(), unix.SOL_SOCKET, unix.SO_NO_CHECK, 1) // which GSO cannot do
	p := must(a.Path(b.Addr())).(*path)
	packets := append(write(32<<10), linktest.Packet(8, 4))
	p.Begin()
	for i, pkt := range packets {
		if copy(p.Next(len(pkt), false), pkt); i == 3 {
			p.Corrupt(999)
		}
	}
	p.End()
	r := expect(t, b, slices.Delete(slices.Clone(packets), 3, 4)...)
	if r.Drops[link.BadICRC] != 1 || p.gso {
		t.Errorf("drops are %v, and GSO is %v", r.Drops, p.gso)
	}
	linktest.Send(p, packets...)
	expect(t, b, packets...)
}

func TestForeignSender(t *testing.T) {
	s := openSocket(t, Config{})
	to := netip.AddrPortFrom(s.Addr(), roce.Port)
	c := must(net.ListenUDP("udp4", net.UDPAddrFromAddrPort(netip.AddrPortFrom(testenv.Loopback(), 0))))
	defer c.Close()
	flow := roce.NewFlow(c.LocalAddr().(*net.UDPAddr).AddrPort(), to)
	pkt := linktest.Packet(1, 64)
	good := append(slices.Clone(pkt), 0, 0, 0, 0)
	flow.Seal(good, 0x1234)
	bad := slices.Clone(good)
	bad[20] ^= 1
	for _, d := range [][]byte{{}, good[:15], good[:33], bad, good} {
		must(c.WriteToUDPAddrPort(d, to))
	}
	r := expect(t, s, pkt)
	if r.Drops[link.Malformed] != 3 || r.Drops[link.BadICRC] != 1 || r.Sources[0].Kin {
		t.Errorf("drops are %v, and the source is %+v", r.Drops, r.Sources[0])
	}
}

func checkECN(t *testing.T, a, b *Socket) {
	option := a.pick(unix.IP_TOS, unix.IPV6_TCLASS)
	if tos := must(unix.GetsockoptInt(a.FD(), a.ipLevel(), option)); tos != 2 {
		t.Errorf("traffic class is %d, want 2 (ECN-capable)", tos)
	}
	p, packets := must(a.Path(b.Addr())), linktest.Packets(6, 256)
	for i, tos := range []int{2, 3, 2} {
		setOption(t, a.FD(), a.ipLevel(), option, tos)
		linktest.Send(p, packets[2*i:2*i+2]...)
	}
	for i, from := range expect(t, b, packets...).Sources {
		if from.Congested != (i/2 == 1) {
			t.Errorf("packet %d: Congested is %v", i, from.Congested)
		}
	}
}

func TestECN(t *testing.T) { checkECN(t, openSocket(t, Config{}), openSocket(t, Config{})) }

func checkUnreachable(t *testing.T, a, b *Socket, nobody netip.Addr) {
	dead, live := must(a.Path(nobody)), must(a.Path(b.Addr()))
	packets := write(32 << 10)
	for i := range 20 {
		linktest.Send(dead, packets[:1+i%8]...)
		linktest.Send(live, packets[:1+i%7]...)
		expect(t, b, packets[:1+i%7]...)
	}
	linktest.Send(must(b.Path(a.Addr())), packets[0])
	linktest.Send(dead, packets[0])
	r := new(linktest.Recorder)
	await(t, a, r, func() bool { return len(r.Refused) > 0 && len(r.Packets) > 0 })
	if r.Refused = slices.Compact(r.Refused); len(r.Refused) != 1 || r.Refused[0] != nobody {
		t.Errorf("unreachable: %v, want %v", r.Refused, nobody)
	}
	// An error left in the queue would keep a poller spinning.
	await(t, a, r, func() bool {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(a.FD()), Events: unix.POLLIN}}, 0)
		return n == 0 && err == nil
	})
}

func TestUnreachable(t *testing.T) {
	checkUnreachable(t, openSocket(t, Config{}), openSocket(t, Config{}), testenv.Loopback())
}

func TestErrorStormLosesNothing(t *testing.T) {
	a, b := openSocket(t, Config{}), openSocket(t, Config{})
	dead, live := must(a.Path(testenv.Loopback())), must(a.Path(b.Addr()))
	stop := make(chan struct{})
	var storm sync.WaitGroup
	defer storm.Wait()
	defer close(stop)
	storm.Go(func() {
		for pkt := linktest.Packet(0, 0); ; a.Poll(new(linktest.Recorder)) {
			select {
			case <-stop:
				return
			default:
				linktest.Send(dead, pkt, linktest.Packet(0, 4), linktest.Packet(0, 8))
			}
		}
	})
	packets := write(16 << 10)
	for range 500 {
		linktest.Send(live, packets...)
		expect(t, b, packets...)
	}
}

func TestSharedAndHeldPort(t *testing.T) {
	first, sender := openSocket(t, Config{}), openSocket(t, Config{})
	second := openSocket(t, Config{Addr: first.Addr()})
	first.Close()
	linktest.Send(must(sender.Path(second.Addr())), linktest.Packet(1, 8))
	expect(t, second, linktest.Packet(1, 8))

	addr := testenv.Loopback()
	holder := must(net.ListenUDP("udp4", net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, roce.Port))))
	defer holder.Close()
	_, err := Open(Config{Addr: addr})
	if !errors.Is(err, link.ErrInUse) || !strings.Contains(err.Error(), "rxe") || !strings.Contains(err.Error(), "package nic") {
		t.Errorf("got %v", err)
	}
}

func TestBadAddresses(t *testing.T) {
	s := openSocket(t, Config{})
	for _, addr := range []netip.Addr{{}, netip.IPv4Unspecified(), netip.IPv6Loopback()} {
		if _, err := s.Path(addr); !errors.Is(err, link.ErrNoRoute) {
			t.Errorf("Path(%v): %v", addr, err)
		}
	}
	for _, addr := range []netip.Addr{{}, netip.IPv6Unspecified(), netip.MustParseAddr("fe80::1%nowhere")} {
		if _, err := Open(Config{Addr: addr}); err == nil {
			t.Errorf("Open(%v) works", addr)
		}
	}
	if _, err := Join(Config{Addr: s.Addr()}, s.Addr()); err == nil {
		t.Error("joined a unicast address")
	}
}

func TestCloseWhileInUse(t *testing.T) {
	s := openSocket(t, Config{})
	p, packets := must(s.Path(s.Addr())), write(16<<10)
	var users sync.WaitGroup
	for range 3 {
		users.Go(func() {
			for range 200 {
				if linktest.Send(p, packets...) != len(packets) {
					t.Error("the path is full")
				}
				s.Poll(new(counter))
			}
		})
	}
	if err := errors.Join(s.Close(), s.Close()); err != nil {
		t.Error(err)
	}
	users.Wait()
	if s.Poll(new(counter)) != 0 || s.Stalled() {
		t.Error("a closed socket has work")
	}
}

// A counter is a Receiver that does not allocate.
type counter struct {
	linktest.Recorder
	n int
}

func (c *counter) Deliver(_ *link.Source, packets [][]byte) { c.n += len(packets) }

// transfer sends packets from a to b, and polls until they are there.
func (c *counter) transfer(a, b *Socket, packets [][]byte) {
	want := c.n + linktest.Send(must(a.Path(b.Addr())), packets...)
	for c.n < want {
		b.Poll(c)
	}
}

func TestDataPathDoesNotAllocate(t *testing.T) {
	a, b := openSocket(t, Config{}), openSocket(t, Config{})
	c, packets := new(counter), write(64<<10)
	if n := testing.AllocsPerRun(50, func() {
		c.transfer(a, b, packets)
		c.transfer(a, b, packets[:1])
		b.Poll(c)
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
	if must(a.Path(b.Addr())).(*path).batch != nil {
		t.Error("an idle path holds a batch")
	}
}
