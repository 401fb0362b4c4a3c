package faults_test

import (
	"math"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/faults"
	"github.com/verbena-rdma/verbena/internal/link/linktest"
	"github.com/verbena-rdma/verbena/internal/link/sim"
)

var addrA, addrB = netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")

// A rig is a faulty fabric, a, and a sound one, b, on a manual clock.
type rig struct {
	now      time.Duration
	a        *faults.Fabric
	b        link.Fabric
	atA, atB *linktest.Recorder
	path     link.Path
}

func newRig(t testing.TB, cfg faults.Config, capacity int) *rig {
	r := new(rig)
	clock := func() time.Duration { return r.now }
	net := sim.NewNetwork(sim.Config{Clock: clock, Capacity: capacity})
	r.a, r.b = faults.Wrap(net.Attach(addrA), cfg, faults.WithClock(clock)), net.Attach(addrB)
	r.atA, r.atB = linktest.Start(t, r.a), linktest.Start(t, r.b)
	r.path = linktest.Route(t, r.a, r.b)
	return r
}

func (r *rig) pass(d time.Duration) {
	r.now += d
	r.a.Poll()
	r.b.Poll()
}

func (r *rig) transfer(packets [][]byte) {
	for len(packets) > 0 || r.a.Due() != faults.Never {
		packets = packets[linktest.Send(r.path, packets...):]
		r.pass(time.Millisecond)
	}
}

func TestRates(t *testing.T) {
	const n, rate = 20000, 0.1
	packets := linktest.Packets(n, 8)
	for name, c := range map[string]struct {
		cfg   faults.Config
		count func(*rig) int
	}{
		"drop":      {faults.Config{Drop: rate}, func(r *rig) int { return n - len(r.atB.Packets) }},
		"duplicate": {faults.Config{Duplicate: rate}, func(r *rig) int { return len(r.atB.Packets) - n }},
		"corrupt":   {faults.Config{Corrupt: rate}, func(r *rig) int { return r.atB.Drops[link.BadICRC] }},
		"reorder": {faults.Config{Reorder: rate}, func(r *rig) (late int) {
			highest := 0
			for _, psn := range r.atB.PSNs() {
				if highest = max(highest, psn); psn < highest {
					late++
				}
			}
			return late
		}},
	} {
		r := newRig(t, c.cfg, 0)
		r.transfer(packets)
		if got := float64(c.count(r)) / n; math.Abs(got-rate) > 0.015 {
			t.Errorf("%s: the rate is %v, want %v", name, got, rate)
		}
	}
}

func TestEveryPacketIsAccountedFor(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		chance := rapid.SampledFrom([]float64{0, 0.1, 0.5, 1})
		cfg := faults.Config{
			Drop: chance.Draw(rt, "drop"), Duplicate: rapid.SampledFrom([]float64{0, 1}).Draw(rt, "duplicate"),
			Reorder: chance.Draw(rt, "reorder"), Corrupt: chance.Draw(rt, "corrupt"),
			Delay: time.Duration(rapid.IntRange(0, 5e6).Draw(rt, "delay")), Seed: rapid.Uint64().Draw(rt, "seed"),
		}
		packets, capacity := linktest.Packets(200, 32), rapid.IntRange(0, 9).Draw(rt, "capacity")
		r, again := newRig(t, cfg, capacity), newRig(t, cfg, capacity)
		r.transfer(packets)
		again.transfer(packets)
		psns := r.atB.PSNs()
		if !slices.Equal(psns, again.atB.PSNs()) {
			rt.Fatal("one seed gave two runs")
		}
		if want := (len(packets) - r.atA.Drops[link.Injected]) * int(1+cfg.Duplicate); len(psns)+r.atB.Drops[link.BadICRC] != want {
			rt.Fatalf("%d packets and drops %v, want %d in all", len(psns), r.atB.Drops, want)
		}
		if cfg.Reorder == 0 && !slices.IsSorted(psns) {
			rt.Fatalf("out of order: %v", psns)
		}
		for i, psn := range psns {
			if !slices.Equal(r.atB.Packets[i], packets[psn]) {
				rt.Fatalf("packet %d arrived damaged", psn)
			}
		}
	})
}

func TestSeedsDiffer(t *testing.T) {
	a, b := newRig(t, faults.Config{Drop: 0.5, Seed: 1}, 0), newRig(t, faults.Config{Drop: 0.5, Seed: 1}, 0)
	b.a.Set(faults.Config{Drop: 0.5, Seed: 2})
	a.transfer(linktest.Packets(64, 0))
	b.transfer(linktest.Packets(64, 0))
	if slices.Equal(a.atB.PSNs(), b.atB.PSNs()) {
		t.Error("two seeds gave one run")
	}
}

func TestDelayAndSet(t *testing.T) {
	r, packets := newRig(t, faults.Config{Delay: time.Second}, 0), linktest.Packets(5, 8)
	arrived := func(d time.Duration, n int) {
		t.Helper()
		if r.pass(d); !linktest.Equal(r.atB.Packets, packets[:n]) {
			t.Fatalf("at %v: %v, want %d packets", r.now, r.atB.PSNs(), n)
		}
	}
	linktest.Send(r.path, packets[0])
	r.path.Begin()
	r.path.Next(12, false)
	r.path.Cancel()
	r.path.End()
	arrived(time.Second-1, 0)
	arrived(1, 1)

	r.a.Set(faults.Config{Delay: math.MaxInt64})
	linktest.Send(r.path, packets[1])
	arrived(time.Hour, 1)
	r.a.Set(faults.Config{})
	arrived(0, 2)
	if n := testing.AllocsPerRun(10, func() {
		p, _ := r.a.Route(addrA, addrB, 0)
		linktest.Send(p)
		r.a.Poll()
	}); n != 0 {
		t.Errorf("with no faults: %v allocations", n)
	}
	linktest.Send(r.path, packets[2])
	arrived(0, 3)

	r.a.Set(faults.Config{Delay: time.Hour, Reorder: 1})
	linktest.Send(r.path, packets[3])
	r.a.Close()
	arrived(0, 4)
}

func TestDown(t *testing.T) {
	r := newRig(t, faults.Config{DownAfter: time.Second}, 0)
	back := linktest.Route(t, r.b, r.a)
	check := func(up bool, changes, packets int) {
		t.Helper()
		linktest.Send(r.path, linktest.Packet(0, 8))
		linktest.Send(back, linktest.Packet(0, 8))
		r.pass(0)
		source, _ := r.a.Source(addrB)
		if r.a.Addrs()[0].Up != up || source.Up != up || r.atA.Changes != changes || len(r.atA.Packets) != packets || len(r.atB.Packets) != packets {
			t.Fatalf("%v, %d changes, %v and %v", r.a.Addrs(), r.atA.Changes, r.atA.PSNs(), r.atB.PSNs())
		}
	}
	check(true, 0, 1)
	r.pass(time.Second)
	check(false, 1, 1)
	r.a.Set(faults.Config{})
	check(true, 2, 2)
	r.a.Set(faults.Config{Down: true})
	check(false, 3, 2)
	if n := r.atA.Drops[link.Injected]; n != 4 {
		t.Errorf("%d injected drops, want 4", n)
	}
}

func TestSleeperReleasesPacketsAndTakesTheLinkDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		net := sim.NewNetwork(sim.Config{})
		a, b := faults.Wrap(net.Attach(addrA), faults.Config{Delay: time.Second, DownAfter: time.Minute}), net.Attach(addrB)
		atA := linktest.Start(t, a)
		linktest.Start(t, b)
		var sleeper sync.WaitGroup
		start := time.Now()
		sleeper.Go(func() {
			for atA.Changes == 0 {
				a.Sleep(-1, false)
			}
		})
		synctest.Wait()
		linktest.Send(linktest.Route(t, a, b), linktest.Packet(0, 8))
		if b.Sleep(-1, true); time.Since(start) != time.Second || b.Poll() != 1 {
			t.Errorf("woke after %v", time.Since(start))
		}
		if sleeper.Wait(); time.Since(start) != time.Minute {
			t.Errorf("went down after %v", time.Since(start))
		}
	})
}

func TestLinkBetweenProcesses(t *testing.T) {
	net := sim.NewNetwork(sim.Config{})
	inner := &linktest.Local{Fabric: net.Attach(addrA), Kind: link.SHM}
	a := faults.Wrap(inner, faults.Config{Corrupt: 1})
	wrapped, bare := faults.Wrap(net.Attach(addrB), faults.Config{}), net.Attach(addrB.Next())
	atA, atWrapped, atBare := linktest.Start(t, a), linktest.Start(t, wrapped), linktest.Start(t, bare)

	p, packets := linktest.Route(t, a, wrapped), linktest.Packets(3, 8)
	if i := p.Info(); !i.Lossy || i.Direct || i.Sharer != nil || i.Peer != linktest.Peer {
		t.Errorf("the path is %+v", i)
	}
	linktest.Send(linktest.Route(t, a, bare), packets[0])
	for i, chance := range []float64{0, 1, 0} {
		a.Set(faults.Config{Corrupt: chance})
		linktest.Send(p, packets[i])
	}
	wrapped.Poll()
	bare.Poll()
	if !slices.Equal(atWrapped.PSNs(), []int{0, 2}) || atWrapped.Drops[link.BadICRC] != 1 || !slices.Equal(atBare.PSNs(), []int{-1}) {
		t.Errorf("with faults %v and drops %v; without %v", atWrapped.PSNs(), atWrapped.Drops, atBare.PSNs())
	}

	inner.Handler.Granted(nil, 0, nil)
	inner.Handler.PeerLost(linktest.Peer)
	if atA.Grants != 0 || len(atA.Lost) != 1 || linktest.Route(t, a, wrapped) == p {
		t.Errorf("%d grants and lost peers %v, or the path is kept", atA.Grants, atA.Lost)
	}
}
