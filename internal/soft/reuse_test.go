package soft

import (
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link/sim"
)

func TestNewQPInheritsNoPipelining(t *testing.T) {
	n := newRig(t, sim.Config{}, Config{}).nodes[0]
	for range 16 {
		e := n.newEnd(driver.RC, 8)
		if e.sender.pipelined {
			t.Fatal("a new QP would stop at a signature error, as a closed one did")
		}
		e.DrainOnSignatureError()
		e.destroy()
	}
}

func TestVanishedCompletionsTakeNoRoom(t *testing.T) {
	const depth = 8
	r := newRig(t, sim.Config{}, Config{})
	cq := must(r.nodes[0].NewCQ(driver.CQConfig{Size: depth}))
	e := r.nodes[0].newEnd(driver.RC, 8, func(c *driver.QPConfig) { c.RecvCQ = cq })
	flush := func(firstID uint64) {
		e.moveTo(driver.StateReset)
		e.connect(e.node.addr, e.num, defaultAttrs())
		for i := range uint64(depth) {
			e.postRecv(firstID+i, e.span(0, 8))
		}
		e.moveTo(driver.StateError)
	}
	flush(100)
	flush(0)
	for id := range uint64(depth) {
		if c := r.await(cq, driver.StatusFlushed); c.ID != id {
			t.Fatalf("completion %d, want %d", c.ID, id)
		}
	}
	flush(0)
	e.moveTo(driver.StateReset)
	check(t, cq.Resize(1))
}

func TestQueueAgesAfterWorkThatWaitedOutADrain(t *testing.T) {
	r := newRig(t, sim.Config{}, Config{Pool: PoolConfig{Age: time.Millisecond}}, Config{})
	a, b := r.nodes[0].newEnd(driver.UC, 8, pooled), r.nodes[1].newEnd(driver.UC, 8)
	join(a, b, defaultAttrs())
	a.moveTo(driver.StateSQD)
	a.post(a.write(b, 8))
	r.runFor(10 * time.Millisecond)
	a.moveTo(driver.StateRTS)
	r.await(a.sends, driver.StatusSuccess)
	r.runFor(10 * time.Millisecond)
	a.wantAttached("drained and aged", false, false)
}
