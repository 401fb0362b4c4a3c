//go:build linux

package conformance

import (
	"errors"
	"strings"
	"testing"
	"time"

	v "github.com/verbena-rdma/verbena"
)

// A walk holds the changes that take an RC QP to StateRTS by hand.
type walk struct{ init, rtr, rts v.QPChange }

func (e *end) walkTo(peer *end) walk {
	e.r.need(e.r.Transport != "iWARP", "QPs that connect without the connection manager")
	return walk{
		v.QPChange{Port: new(1), PKeyIndex: new(0), Access: new(v.RemoteWrite)},
		v.QPChange{
			Address: new(peer.address()), DestQPN: new(peer.qp.Num()), PathMTU: new(512), RecvPSN: new(uint32(1234)),
			ResponderDepth: new(2), MinRNRTimer: new(640 * time.Microsecond),
		},
		v.QPChange{SendPSN: new(uint32(1234)), ReadDepth: new(2), Timeout: new(4096 << 15 * time.Nanosecond), RetryCount: new(6), RNRRetry: new(7)},
	}
}

func (s *side) address() v.Address { return v.Address{GID: s.addr, LID: must(s.dev.Port(1)).LID} }

// refusesMove checks that a change is refused in the given words, and leaves the state alone.
func (e *end) refusesMove(to v.QPState, c v.QPChange, words ...string) {
	e.r.Helper()
	before := must(e.qp.Query())
	err := e.qp.Modify(to, c)
	e.r.is(err, v.ErrInvalid)
	for _, w := range words {
		if !strings.Contains(err.Error(), w) {
			e.r.Errorf("%q does not say %q", err, w)
		}
	}
	equal(e.r, "the QP after a refusal", must(e.qp.Query()), before)
}

func TestTransitions(t *testing.T) {
	each(t, func(r *rig) {
		a, b := r.a.newEnd(v.QPConfig{}), r.b.newEnd(v.QPConfig{})
		w := a.walkTo(b)
		a.reaches(v.StateReset)
		r.is(failed(a.qp.PostRecv([]v.Receive{{}})), v.ErrState)
		a.refusesMove(v.StateRTR, w.rtr, "RESET", "RTR")
		a.refusesMove(v.StateInit, v.QPChange{Port: new(1)}, "needs", "Access", "PKeyIndex")
		a.refusesMove(v.StateInit, v.QPChange{Port: new(r.Ports + 1), PKeyIndex: new(0), Access: new(v.Access(0))}, "port")
		check(a.qp.Modify(v.StateInit, w.init))

		r.is(a.refuse(v.Request{Op: v.OpSend}), v.ErrState)
		a.refusesMove(v.StateRTS, w.rts, "INIT", "RTS")
		for _, c := range []struct {
			spoil func(*v.QPChange)
			words string
		}{
			{func(c *v.QPChange) { c.PathMTU = nil }, "INIT to RTR needs PathMTU"},
			{func(c *v.QPChange) { c.QKey = new(uint32(1)) }, "does not allow QKey"},
			{func(c *v.QPChange) { c.PathMTU = new(1000) }, "PathMTU"},
			{func(c *v.QPChange) { c.RecvPSN = new(uint32(1 << 24)) }, "RecvPSN"},
		} {
			change := w.rtr
			c.spoil(&change)
			a.refusesMove(v.StateRTR, change, c.words)
		}
		check(a.qp.Modify(v.StateRTR, w.rtr))
		r.is(a.refuse(v.Request{Op: v.OpSend}), v.ErrState)
		check(a.qp.Modify(v.StateRTS, w.rts))
		a.refusesMove(v.StateInit, v.QPChange{}, "RTS", "INIT")
		a.refusesMove(v.StateRTS, v.QPChange{SendPSN: new(uint32(1))}, "does not allow SendPSN")

		got := must(a.qp.Query())
		equal(r, "the peer", got.Address.GID == b.addr || got.Address.LID != 0, true)
		got.Address, got.QKey = v.Address{}, 0
		equal(r, "the QP", got, v.QPAttrs{
			State: v.StateRTS, Access: v.RemoteWrite, Port: 1, DestQPN: b.qp.Num(), PathMTU: 512, SendPSN: 1234, RecvPSN: 1234,
			ReadDepth: 2, ResponderDepth: 2, Timeout: *w.rts.Timeout, RetryCount: 6, RNRRetry: 7, MinRNRTimer: *w.rtr.MinRNRTimer,
		})
		check(a.qp.Modify(v.StateError, v.QPChange{}))
		a.refusesMove(v.StateRTS, v.QPChange{}, "RTS")
	})
}

func TestReadyToReceive(t *testing.T) {
	each(t, func(r *rig) {
		a, b := r.a.newEnd(v.QPConfig{}), r.b.newEnd(v.QPConfig{})
		wa, wb := a.walkTo(b), b.walkTo(a)
		check(errors.Join(a.qp.Modify(v.StateInit, wa.init), a.qp.Modify(v.StateRTR, wa.rtr), a.qp.Modify(v.StateRTS, wa.rts)))
		check(b.qp.Modify(v.StateInit, wb.init))
		b.postRecv(1, v.Span{})
		check(b.qp.Modify(v.StateRTR, wb.rtr))
		a.do(v.Request{Op: v.OpSend})
		b.received(1)
		if !r.rxe("a QP in RTR raises no event for its first packet") {
			b.event(v.Event{Type: v.EventEstablished, QP: b.qp})
		}
		r.works(a, b)
		b.noEvent(v.EventEstablished)
	})
}

func TestErrorFlushesEverythingOnceInOrder(t *testing.T) {
	each(t, func(r *rig) {
		a, _ := r.rc()
		m := r.a.heap(100, v.LocalWrite)
		add := func(from, to uint64, receives bool) {
			for id := from; id < to; id++ {
				// The peer has no receive, so all of these stay outstanding.
				a.post(v.Request{ID: id, Op: v.OpSend, Local: m.Span(), Unsignaled: id%3 == 1})
				if receives {
					a.postRecv(id, m.Span())
				}
			}
		}
		add(0, 20, true)
		settle()
		check(a.qp.Modify(v.StateError, v.QPChange{}))
		late := !r.rxe("a receive posted in the error state never completes")
		add(20, 30, late)
		for id := range uint64(30) {
			a.sent(id, v.StatusFlushed)
			if id < 20 || late {
				a.received(id, v.StatusFlushed)
			}
		}
		r.idle(a.sendCQ, a.recvCQ)
		check(m.Reregister(nil, v.RegionConfig{})) // nothing holds it any more
	})
}

func TestResetAndReuse(t *testing.T) {
	each(t, func(r *rig) {
		r.lossless()
		a, b := r.pair(v.QPConfig{SendDepth: 4, RecvDepth: 4})
		stale := r.a.heap(100, v.LocalWrite)
		defer r.unchanged(stale)()
		for round := range 6 {
			r.works(a, b)
			r.works(b, a)
			for range 3 {
				a.postRecv(666, stale.Span())
				a.post(v.Request{ID: 666, Op: v.OpSend, Local: stale.Span()})
			}
			if round%2 == 1 {
				check(a.qp.Modify(v.StateError, v.QPChange{}))
				for range 3 {
					a.sent(666, v.StatusFlushed)
					a.received(666, v.StatusFlushed)
				}
			}
			check(a.qp.Modify(v.StateReset, v.QPChange{}))
			check(b.qp.Modify(v.StateReset, v.QPChange{}))
			a.reaches(v.StateReset)
			r.idle(a.sendCQ, a.recvCQ)
			if round == 3 {
				b = r.b.newEnd(v.QPConfig{})
			}
			r.wire(a, b, wiring{})
		}
	})
}

func TestDrain(t *testing.T) {
	each(t, func(r *rig) {
		r.need(r.Features.Drain, "draining a send queue")
		r.skipRXE("a QP counts as drained while a send waits for a receive")
		a, b := r.rc()
		here, there := r.a.heap(100, 0), r.b.alloc(100, everything)
		a.post(v.Request{ID: 1, Op: v.OpSend}) // in flight until b has a receive
		settle()
		check(a.qp.Modify(v.StateSQD, v.QPChange{NotifyDrained: true}))
		if q := must(a.qp.Query()); q.State != v.StateSQD || !q.Draining {
			r.Errorf("got state %v, draining %v, with a send in flight", q.State, q.Draining)
		}
		a.noEvent(v.EventSQDrained)
		untouched := r.unchanged(there)
		a.post(v.Request{ID: 2, Op: v.OpWrite, Local: here.Span(), Remote: there.Remote()})
		b.postRecv(3, v.Span{})
		a.sent(1)
		b.received(3)
		a.event(v.Event{Type: v.EventSQDrained, QP: a.qp})
		equal(r, "Draining", must(a.qp.Query()).Draining, false)

		r.works(b, a) // it still receives
		r.idle(a.sendCQ)
		untouched()
		check(a.qp.Modify(v.StateSQD, v.QPChange{RetryCount: new(6)}))
		check(a.qp.Modify(v.StateRTS, v.QPChange{}))
		a.sent(2)
		r.same("the write that waited", there.Bytes(), here.Bytes())
	})
}

func TestDrainWhenIdle(t *testing.T) {
	each(t, func(r *rig) {
		r.need(r.Features.Drain, "draining a send queue")
		a, b := r.rc()
		r.works(a, b)
		check(a.qp.Modify(v.StateSQD, v.QPChange{NotifyDrained: true}))
		a.event(v.Event{Type: v.EventSQDrained, QP: a.qp})
		a.post(v.Request{ID: 1, Op: v.OpWrite})
		r.idle(a.sendCQ)
		check(a.qp.Modify(v.StateRTS, v.QPChange{}))
		if r.rxe("a request posted while drained waits for the next post") {
			a.post(v.Request{Op: v.OpWrite, Unsignaled: true})
		}
		a.sent(1)
	})
}

func TestPortEvents(t *testing.T) {
	each(t, func(r *rig) {
		r.need(r.Software, "fault injection, to cut the link")
		check(r.a.dev.SetFaults(v.Faults{Down: true}))
		r.a.event(v.Event{Type: v.EventPortDown})
		equal(r, "the port's state", must(r.a.dev.Port(1)).State, v.PortDown)
		check(r.a.dev.SetFaults(v.Faults{}))
		r.a.event(v.Event{Type: v.EventPortActive})
		equal(r, "the port's state", must(r.a.dev.Port(1)).State, v.PortActive)
		r.works(r.rc())
	}, withFaults)
}
