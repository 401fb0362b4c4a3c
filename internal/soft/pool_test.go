package soft

import (
	"errors"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/dca"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link/faults"
	"github.com/verbena-rdma/verbena/internal/link/sim"
)

func pooled(c *driver.QPConfig) { c.Pooled = true }

// attached reports which of a QP's queues hold pages of the pool.
func (e *end) attached() (send, receive bool) {
	e.node.WalkPool(func(p dca.PageInfo) bool {
		if owner := p.ID.Owner(); p.State == dca.Active && owner.QPN() == e.num {
			send, receive = send || !owner.IsReceive(), receive || owner.IsReceive()
		}
		return true
	})
	return send, receive
}

func (e *end) wantAttached(when string, send, receive bool) {
	e.node.t.Helper()
	if s, r := e.attached(); s != send || r != receive {
		e.node.t.Fatalf("%s: send queue attached %v, receive queue %v; want %v, %v", when, s, r, send, receive)
	}
}

func newPooledPair(t *testing.T, pool PoolConfig) (r *rig, a, b *end) {
	r = newRig(t, sim.Config{}, Config{Pool: pool}, Config{})
	a, b = r.nodes[0].newEnd(driver.RC, 8, pooled), r.nodes[1].newEnd(driver.RC, 8)
	join(a, b, defaultAttrs())
	return r, a, b
}

func TestQueuesAttachApartAndAge(t *testing.T) {
	r, a, b := newPooledPair(t, PoolConfig{})
	a.wantAttached("new", false, false)
	a.postRecv(0, a.span(0, 8))
	a.post(a.write(b, 8))
	r.await(a.sends, driver.StatusSuccess)
	r.runFor(990 * time.Millisecond)
	a.wantAttached("drained, not aged", true, true)
	r.runFor(20 * time.Millisecond)
	a.wantAttached("aged, with a receive posted", false, true)

	b.post(driver.Request{Op: driver.OpSend})
	r.await(a.recvs, driver.StatusSuccess)
	r.runFor(1010 * time.Millisecond)
	a.wantAttached("idle", false, false)
	if _, waits := a.node.NextDeadline(); waits || a.responder != nil {
		t.Errorf("an idle QP keeps a timer (%v) or its responder (%v)", waits, a.responder != nil)
	}
}

func TestUnacknowledgedQueueKeepsItsPages(t *testing.T) {
	r, a, b := newPooledPair(t, PoolConfig{Age: time.Millisecond})
	r.net.SetFaults(faults.Config{Down: true})
	a.post(a.write(b, 8))
	r.runFor(200 * time.Millisecond)
	a.wantAttached("resending", true, false)
	r.net.SetFaults(faults.Config{})
	r.await(a.sends, driver.StatusSuccess)
}

func TestSteadyTrafficDoesNotPostponeOthersAging(t *testing.T) {
	r, a, b := newPooledPair(t, PoolConfig{Age: 10 * time.Millisecond})
	busy, peer := a.node.newEnd(driver.RC, 8, pooled), b.node.newEnd(driver.RC, 8)
	join(busy, peer, defaultAttrs())
	a.post(a.write(b, 8))
	for range 12 {
		busy.post(busy.write(peer, 8))
		r.await(busy.sends, driver.StatusSuccess)
		r.runFor(time.Millisecond)
	}
	a.wantAttached("the quiet QP", false, false)
	if attaches := a.node.PoolStats().Attaches; attaches != 2 {
		t.Errorf("%d attaches, want one for each QP", attaches)
	}
	r.await(a.sends, driver.StatusSuccess) // a completion outlives its queue's pages
}

func TestFullPoolRefusesAndRecovers(t *testing.T) {
	r, a, b := newPooledPair(t, PoolConfig{Unit: 4096, Max: 24 << 10, Age: time.Millisecond})
	other, peer := a.node.newEnd(driver.RC, 8, pooled), b.node.newEnd(driver.RC, 8)
	join(other, peer, defaultAttrs())
	a.post(a.write(b, 8))
	if n, err := other.Post([]driver.Request{other.write(peer, 8)}); n != 0 || !errors.Is(err, driver.ErrPoolFull) {
		t.Fatalf("Post = %d, %v; want ErrPoolFull", n, err)
	}
	r.runFor(5 * time.Millisecond)
	other.post(other.write(peer, 8))
	r.await(other.sends, driver.StatusSuccess)

	other.moveTo(driver.StateError)
	other.wantAttached("in the error state", false, false)

	_, err := a.node.pd.NewQP(driver.QPConfig{
		Type: driver.RC, SendCQ: a.sends, RecvCQ: a.recvs, Pooled: true, Caps: driver.QPCaps{SendDepth: 4096},
	})
	if !errors.Is(err, driver.ErrLimit) || errors.Is(err, driver.ErrPoolFull) {
		t.Errorf("a queue that can never fit: %v; want a limit that is not worth retrying", err)
	}
}
