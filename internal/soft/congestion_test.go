package soft

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link/faults"
	"github.com/verbena-rdma/verbena/internal/link/sim"
)

const gigabit = 125e6

// saturate keeps each end's queue supplied with its request for d of simulated
// time, and returns the bytes that each completed.
func (r *rig) saturate(d time.Duration, ends []*end, requests []driver.Request) []int {
	moved := make([]int, len(ends))
	for i, e := range ends {
		e.post(slices.Repeat(requests[i:i+1], 8)...)
	}
	var done [8]driver.Completion
	for stop := r.now + d; r.now < stop; r.step(stop) {
		for i, e := range ends {
			for _, c := range done[:must(e.sends.Poll(done[:]))] {
				if c.Status != driver.StatusSuccess {
					r.t.Fatalf("sender %d: %v", i, c.Status)
				}
				moved[i] += requests[i].Size()
				e.post(requests[i])
			}
		}
	}
	return moved
}

func TestEightSendersShareALink(t *testing.T) {
	for _, mark := range []int{0, 64 << 10} {
		t.Run(fmt.Sprint("mark=", mark), func(t *testing.T) {
			r := newRig(t, sim.Config{
				Faults:     faults.Config{Delay: 50 * time.Microsecond},
				Bottleneck: sim.Bottleneck{Rate: gigabit, Queue: 208 << 10, Mark: mark},
			}, make([]Config, 9)...)
			var ends []*end
			var requests []driver.Request
			for _, n := range r.nodes[1:] {
				from, to := n.newEnd(driver.RC, 64<<10), r.nodes[0].newEnd(driver.RC, 64<<10)
				join(from, to, defaultAttrs())
				ends, requests = append(ends, from), append(requests, from.write(to, 64<<10))
			}
			const seconds = 0.5
			moved := r.saturate(seconds*1000*time.Millisecond, ends, requests)
			var sum, squares float64
			for _, n := range moved {
				sum, squares = sum+float64(n), squares+float64(n)*float64(n)
			}
			use, fairness := sum/seconds/gigabit, sum*sum/squares/8 // Jain's index
			stats := r.net.Stats()
			t.Logf("use %.2f, fairness %.3f, %+v", use, fairness, stats)
			if use < 0.7 || fairness < 0.9 {
				t.Errorf("the link is %.2f used with fairness %.2f: %v", use, fairness, moved)
			}
			if notices := ends[0].Counters().CNPsReceived; mark > 0 && (notices == 0 || stats.Overflowed*1000 > stats.Sent) {
				t.Errorf("with ECN: %d notices, %d of %d packets overflowed", notices, stats.Overflowed, stats.Sent)
			}
		})
	}
}

func TestWindowFitsADefaultSocketBuffer(t *testing.T) {
	for _, mtu := range []int{1024, 4096} {
		for _, op := range []string{"write", "read"} {
			t.Run(fmt.Sprint(op, "/", mtu), func(t *testing.T) {
				// The kernel charges about two bytes of the 208 KiB for each one received.
				network := sim.Config{Bottleneck: sim.Bottleneck{Rate: gigabit, Queue: 104 << 10}}
				r, a, b := newPair(t, network, 4<<20, func(a *driver.QPAttrs) { a.PathMTU = mtu })
				request := a.write(b, 4<<20)
				if op == "read" {
					request = a.read(b, 4<<20)
				}
				moved := r.saturate(time.Second/2, []*end{a}, []driver.Request{request})
				use, stats := float64(moved[0])*2/gigabit, r.net.Stats()
				t.Logf("use %.2f, %+v", use, stats)
				if use < 0.8 || stats.Overflowed*100 > stats.Sent {
					t.Errorf("the link is %.2f used; %d of %d packets overflowed", use, stats.Overflowed, stats.Sent)
				}
			})
		}
	}
}

func TestOnePercentLossCostsNoTimeouts(t *testing.T) {
	for _, op := range []string{"write", "read"} {
		t.Run(op, func(t *testing.T) {
			r, a, b := newPair(t, sim.Config{
				Faults:     faults.Config{Drop: 0.01, Delay: 20 * time.Microsecond, Seed: 1},
				Bottleneck: sim.Bottleneck{Rate: gigabit},
			}, 256<<10)
			request := a.write(b, 256<<10)
			if op == "read" {
				request = a.read(b, 256<<10)
			}
			moved := r.saturate(time.Second/4, []*end{a}, []driver.Request{request})
			use, timeouts := float64(moved[0])*4/gigabit, a.Counters().Timeouts
			t.Logf("use %.2f, %+v", use, r.net.Stats())
			if use < 0.5 || timeouts != 0 {
				t.Errorf("the link is %.2f used, with %d timeouts", use, timeouts)
			}
		})
	}
}

func TestTenPercentOfEveryFaultDeliversOnceAndInOrder(t *testing.T) {
	for seed := uint64(1); seed <= 5; seed++ {
		r, a, b := newPair(t, sim.Config{Faults: faults.Config{Drop: 0.1, Duplicate: 0.1, Reorder: 0.1, Seed: seed}}, 64*3000)
		for i := range 64 {
			b.postRecv(uint64(i), b.span(i*3000, 3000))
			a.post(driver.Request{ID: uint64(i), Op: driver.OpSend, Local: a.span(i*3000, 3000)})
		}
		for i := range uint64(64) {
			if sent, got := r.await(a.sends, driver.StatusSuccess), r.await(b.recvs, driver.StatusSuccess); sent.ID != i || got.ID != i {
				t.Fatalf("seed %d: completions %d and %d, want %d", seed, sent.ID, got.ID, i)
			}
		}
		equalBuffers(t, a, b, len(a.buf))
		b.postRecv(64, b.span(0, 3000))
		if r.runFor(time.Second); !b.recvCQ.seemsEmpty() {
			t.Fatalf("seed %d: a message arrived twice", seed)
		}
	}
}
