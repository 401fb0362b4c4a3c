package soft

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link/faults"
	"github.com/verbena-rdma/verbena/internal/link/sim"
)

// A tally counts one queue's requests, which are numbered in order.
type tally struct{ posted, polled uint64 }

func (c *tally) poll(t *testing.T, cq driver.CQ) {
	var done [64]driver.Completion
	for _, d := range done[:must(cq.Poll(done[:]))] {
		if d.ID != c.polled {
			t.Fatalf("completion %d (%v), want %d", d.ID, d.Status, c.polled)
		}
		c.polled++
	}
}

// Whatever is called in whatever state, each accepted request completes once and
// in order, unless a reset discards it, and every page goes back to the pool.
func TestAnyCallInAnyState(t *testing.T) {
	for seed := range uint64(64) {
		t.Run("", func(t *testing.T) { callAtRandom(t, seed) })
	}
}

func callAtRandom(t *testing.T, seed uint64) {
	const size = 24 << 10
	rng, rate := rand.New(rand.NewPCG(seed, 0)), float64(seed%3)/20
	device := Config{Pool: PoolConfig{Age: time.Millisecond}}
	r := newRig(t, sim.Config{
		Capacity: 3 * rng.IntN(3), Foreign: rng.IntN(3) == 0,
		Faults: faults.Config{Drop: rate, Duplicate: rate, Reorder: rate, Delay: 200 * time.Microsecond, Seed: seed},
	}, device, device)
	typ, attrs := []driver.QPType{driver.RC, driver.RC, driver.UC}[rng.IntN(3)], defaultAttrs()
	attrs.SendPSN, attrs.RecvPSN = 0xfffff0, 0xfffff0
	var ends [2]*end
	for i := range ends {
		ends[i] = r.nodes[i*rng.IntN(2)].newEnd(typ, size, func(c *driver.QPConfig) { c.Pooled = rng.IntN(3) > 0 })
	}
	join(ends[0], ends[1], attrs)
	ops := []driver.Opcode{
		driver.OpSend, driver.OpSendImm, driver.OpSendInvalidate, driver.OpWrite, driver.OpWriteImm, driver.OpRead, driver.OpFetchAdd,
	}
	var sends, recvs [2]tally
	for range 400 {
		i := rng.IntN(2)
		e, peer := ends[i], ends[1-i]
		span := e.span(0, []int{0, 8, 8, 3000, size}[rng.IntN(5)])
		if rng.IntN(60) == 0 {
			span.Key ^= 1
		}
		switch n := rng.IntN(100); {
		case n < 35:
			request := driver.Request{ID: sends[i].posted, Op: ops[rng.IntN(len(ops))], Local: span, Remote: peer.remote(0), Fence: n < 3}
			if request.Op == driver.OpSendInvalidate && n > 3 {
				request.Op = driver.OpSend
			}
			accepted, _ := e.Post([]driver.Request{request})
			sends[i].posted += uint64(accepted)
		case n < 55:
			if n > 35 {
				span.Len = size
			}
			accepted, _ := e.PostRecv([]driver.Receive{{ID: recvs[i].posted, Local: span}})
			recvs[i].posted += uint64(accepted)
		case n < 65:
			state := []driver.QPState{driver.StateSQD, driver.StateRTS, driver.StateRTS}[rng.IntN(3)]
			_ = e.Modify(&driver.QPAttrs{State: state}, driver.MaskState)
		case n < 67:
			_, _ = e.Cancel(sends[i].posted - 1)
		case n < 68:
			e.moveTo(driver.StateError)
		case n < 71:
			for j := range 1 + rng.IntN(2) {
				j ^= i
				ends[j].moveTo(driver.StateReset)
				sends[j].polled, recvs[j].polled = sends[j].posted, recvs[j].posted
				r.runFor(time.Duration(rng.IntN(2)) * time.Millisecond)
				ends[j].connect(ends[1-j].node.addr, ends[1-j].num, attrs)
			}
		case n < 85:
			sends[i].poll(t, e.sends)
			recvs[i].poll(t, e.recvs)
		default:
			r.runFor(time.Microsecond << rng.IntN(14))
		}
	}
	// Nothing may stall: given receives and time, every request ends by itself.
	for round := 0; sends[0].polled != sends[0].posted || sends[1].polled != sends[1].posted; round++ {
		if round == 500 {
			t.Fatalf("stalled: %+v", sends)
		}
		for i, e := range ends {
			_ = e.Modify(&driver.QPAttrs{State: driver.StateRTS}, driver.MaskState)
			accepted, _ := e.PostRecv([]driver.Receive{{ID: recvs[i].posted, Local: e.span(0, size)}})
			recvs[i].posted += uint64(accepted)
			sends[i].poll(t, e.sends)
			recvs[i].poll(t, e.recvs)
		}
		r.runFor(10 * time.Millisecond)
	}
	for i, e := range ends {
		e.moveTo(driver.StateError)
		sends[i].poll(t, e.sends)
		recvs[i].poll(t, e.recvs)
		if sends[i].polled != sends[i].posted || recvs[i].polled != recvs[i].posted {
			t.Fatalf("sends %+v, receives %+v", sends[i], recvs[i])
		}
	}
	r.runFor(time.Second)
	for _, e := range ends {
		e.wantAttached("in error and aged", false, false)
		if _, waits := e.node.NextDeadline(); waits {
			t.Fatal("an idle device keeps a timer")
		}
	}
}
