package sim_test

import (
	"errors"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/faults"
	"github.com/verbena-rdma/verbena/internal/link/linktest"
	"github.com/verbena-rdma/verbena/internal/link/sim"
)

// A world is three nodes on a manual clock.
type world struct {
	*sim.Network
	now   time.Duration
	addrs [3]netip.Addr
	nodes [3]*sim.Node
	at    [3]*linktest.Recorder
}

func newWorld(t *testing.T, cfg sim.Config) *world {
	w := new(world)
	cfg.Clock = func() time.Duration { return w.now }
	w.Network = sim.NewNetwork(cfg)
	for i := range w.nodes {
		w.addrs[i] = netip.AddrFrom4([4]byte{10, 0, 0, byte(1 + i)})
		w.nodes[i] = w.Attach(w.addrs[i])
		w.at[i] = linktest.Start(t, w.nodes[i])
	}
	return w
}

func (w *world) settle() {
	for due := w.Due(); due != faults.Never; due = w.Due() {
		w.now = max(w.now, due)
		for _, n := range w.nodes {
			n.Poll()
		}
	}
}

func TestDelivery(t *testing.T) {
	for _, foreign := range []bool{false, true} {
		w := newWorld(t, sim.Config{Foreign: foreign, MTU: 1024, Faults: faults.Config{Delay: time.Millisecond}})
		p, packets := linktest.Route(t, w.nodes[0], w.nodes[1]), linktest.Packets(9, 100)
		linktest.Send(p, packets...)
		w.settle()
		want := link.Source{Kind: link.Sim, Local: w.addrs[1], Remote: w.addrs[0], Kin: !foreign}
		if !linktest.Equal(w.at[1].Packets, packets) || w.at[1].Sources[8] != want || w.now != time.Millisecond || p.Info().MTU != 1024 {
			t.Errorf("at %v: %v from %+v", w.now, w.at[1].PSNs(), w.at[1].Sources)
		}
	}
}

func TestSeedReplays(t *testing.T) {
	run := func(seed uint64) []int {
		w := newWorld(t, sim.Config{Faults: faults.Config{Drop: 0.1, Duplicate: 0.1, Reorder: 0.1, Corrupt: 0.1, Seed: seed}})
		block, _ := w.nodes[0].ClaimBlock()
		for _, from := range w.nodes {
			linktest.Send(linktest.Route(t, from, w.nodes[2]), linktest.Packets(100, 8)...)
		}
		w.settle()
		if s := w.Stats(); s.Sent != 300 || s.Lost == 0 || s.Delivered != len(w.at[2].Packets) || w.at[2].Drops[link.BadICRC] == 0 {
			t.Errorf("%+v, drops %v", s, w.at[2].Drops)
		}
		return append(w.at[2].PSNs(), int(block))
	}
	if first := run(1); !slices.Equal(first, run(1)) || slices.Equal(first, run(2)) {
		t.Error("the seed does not decide the run")
	}
}

func TestFilterInjectAndDown(t *testing.T) {
	w := newWorld(t, sim.Config{Filter: func(p *sim.Packet) bool { return p.PSN != 1 && len(p.Payload) == 8 }})
	p := linktest.Route(t, w.nodes[0], w.nodes[1])
	linktest.Send(p, linktest.Packets(3, 8)...)
	w.settle()
	w.SetFaults(faults.Config{Down: true, Drop: 1})
	linktest.Send(p, linktest.Packet(3, 8))
	stranger := netip.MustParseAddr("10.9.9.9")
	w.Inject(stranger, w.addrs[1], []byte("junk"))
	w.settle()
	if !slices.Equal(w.at[1].PSNs(), []int{0, 2, -1}) || w.at[1].Sources[2].Remote != stranger {
		t.Errorf("got %v", w.at[1].PSNs())
	}
	if got, want := w.Stats(), (sim.Stats{Sent: 5, Filtered: 1, Lost: 1, Delivered: 3}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestBottleneck(t *testing.T) {
	// Packets of 1000 bytes, one each millisecond.
	w := newWorld(t, sim.Config{Bottleneck: sim.Bottleneck{Rate: 1e6, Queue: 10500, Mark: 3500}})
	for _, from := range w.nodes[:2] {
		linktest.Send(linktest.Route(t, from, w.nodes[2]), linktest.Packets(8, 988)...)
	}
	w.settle()
	if got, want := w.Stats(), (sim.Stats{Sent: 16, Overflowed: 6, Marked: 6, Delivered: 10}); got != want || w.now != 10*time.Millisecond {
		t.Errorf("at %v: %+v, want %+v", w.now, got, want)
	}
	if from := w.at[2].Sources; from[3].Congested || !from[4].Congested {
		t.Errorf("sources are %+v", from)
	}
}

func TestMulticast(t *testing.T) {
	w, group := newWorld(t, sim.Config{}), netip.MustParseAddr("239.1.1.1")
	_, err0 := w.nodes[0].Join(w.addrs[0], group)
	leave, err1 := w.nodes[1].Join(w.addrs[1], group)
	p, err2 := w.nodes[0].Route(w.addrs[0], group, 0xffffff)
	if err := errors.Join(err0, err1, err2); err != nil {
		t.Fatal(err)
	}
	linktest.Send(p, linktest.Packet(0, 8))
	leave()
	linktest.Send(p, linktest.Packet(1, 8))
	w.settle()
	for i, want := range [][]int{{0, 1}, {0}, nil} {
		if !slices.Equal(w.at[i].PSNs(), want) {
			t.Errorf("node %d got %v, want %v", i, w.at[i].PSNs(), want)
		}
	}
	if w.at[1].Sources[0].Local != group {
		t.Errorf("source is %+v", w.at[1].Sources[0])
	}
}

func TestNames(t *testing.T) {
	w := newWorld(t, sim.Config{})
	n, seen := w.nodes[0], map[uint32]bool{0: true, 4095: true}
	for i := range 4094 {
		b, err := w.nodes[i%2].ClaimBlock()
		if err != nil || seen[b] || b > 4095 {
			t.Fatalf("block %d, %v", b, err)
		}
		seen[b] = true
	}
	if _, err := n.ClaimBlock(); err == nil {
		t.Error("claimed one block too many")
	}
	w.nodes[1].Close()
	if _, err := n.ClaimBlock(); err != nil {
		t.Errorf("after a node has closed: %v", err)
	}

	port, release, err := n.Listen(link.Service{Space: 1, Addr: netip.AddrPortFrom(netip.IPv4Unspecified(), 0)})
	if err != nil || port == 0 {
		t.Fatalf("port %d, %v", port, err)
	}
	s := link.Service{Space: 1, Addr: netip.AddrPortFrom(w.addrs[0], port)}
	if _, _, err := n.Listen(s); !errors.Is(err, link.ErrInUse) {
		t.Errorf("second listener: %v", err)
	}
	release()
	if _, _, err := n.Listen(s); err != nil {
		t.Errorf("after release: %v", err)
	}
	if p, err := w.nodes[2].Find(t.Context(), w.addrs[2], s, false); err != nil || p.Info().Remote != w.addrs[0] {
		t.Errorf("Find: %v", err)
	}
	if _, err := n.Source(netip.IPv6Loopback()); !errors.Is(err, link.ErrNoRoute) {
		t.Errorf("source for another family: %v", err)
	}
}

func TestClosedNodeIsUnreachable(t *testing.T) {
	w := newWorld(t, sim.Config{Capacity: 1})
	w.nodes[1].Close()
	if linktest.Send(linktest.Route(t, w.nodes[0], w.nodes[1]), linktest.Packets(3, 8)...) != 3 {
		t.Error("the path to a closed node is full")
	}
	if w.settle(); !slices.Equal(w.at[0].Refused, w.addrs[1:2]) {
		t.Errorf("unreachable: %v", w.at[0].Refused)
	}
}

func TestSleep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		net := sim.NewNetwork(sim.Config{Capacity: 2, Faults: faults.Config{Delay: time.Second}})
		a, b := net.Attach(netip.MustParseAddr("fd09::1")), net.Attach(netip.MustParseAddr("fd09::2"))
		linktest.Start(t, a)
		linktest.Start(t, b)
		sleeps := func(n *sim.Node, d time.Duration, forPackets bool, want time.Duration) {
			t.Helper()
			start := time.Now()
			if n.Sleep(d, forPackets); time.Since(start) != want {
				t.Errorf("slept for %v, want %v", time.Since(start), want)
			}
		}
		p := linktest.Route(t, a, b)
		b.Wake()
		sleeps(b, -1, true, 0)
		sleeps(b, time.Minute, true, time.Minute)
		time.AfterFunc(time.Second, func() {
			if n := linktest.Send(p, linktest.Packets(3, 8)...); n != 2 {
				t.Errorf("the path took %d packets", n)
			}
		})
		sleeps(b, -1, true, 2*time.Second)
		sleeps(b, time.Minute, false, time.Minute)
		time.AfterFunc(time.Second, func() { b.Poll() })
		sleeps(a, -1, true, time.Second) // until there is room
		time.AfterFunc(time.Hour, a.Wake)
		sleeps(a, -1, true, time.Hour)
	})
}
