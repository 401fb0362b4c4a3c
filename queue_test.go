package verbena_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbena-rdma/verbena"
)

// flushing returns a QP on which every receive completes at once.
func flushing(t testing.TB, h host) (*verbena.QP, *verbena.CQ) {
	qp, cq := h.newQP(verbena.QPConfig{Type: verbena.UD})
	ok(t, errors.Join(qp.Modify(verbena.StateInit, verbena.QPChange{Port: new(1), PKeyIndex: new(0), QKey: new(uint32(1))}),
		qp.Modify(verbena.StateError, verbena.QPChange{})))
	return qp, cq
}

// One notification stands for a whole batch, and some waiters give up just as it comes.
func TestEveryWaiterWakes(t *testing.T) {
	simulate(t, func(t *testing.T, a, _ host) {
		qp, cq := flushing(t, a)
		const waiters = 6
		for round := range 100 {
			quitting, quit := context.WithCancel(t.Context())
			var staying, leaving []<-chan error
			for range waiters {
				leaving = append(leaving, background(func() error { return errOf(cq.Wait(quitting, make([]verbena.Completion, 1))) }))
				staying = append(staying, background(func() error { return errOf(cq.Wait(t.Context(), make([]verbena.Completion, 1))) }))
			}
			if round%2 == 0 {
				synctest.Wait()
			}
			go quit()
			ok(t, postRecv(qp, make([]verbena.Span, waiters)...))
			for _, done := range leaving {
				if <-done == nil {
					ok(t, postRecv(qp, verbena.Span{}))
				}
			}
			for _, done := range staying {
				ok(t, <-done)
			}
		}
		if n := must(cq.Poll(make([]verbena.Completion, 1))); n != 0 {
			t.Error("a completion is left over")
		}
		refused(t, errOf(cq.Wait(t.Context(), nil)), verbena.ErrInvalid)
	})
}

func TestArmFiresOnce(t *testing.T) {
	simulate(t, func(t *testing.T, a, _ host) {
		qp, cq := flushing(t, a)
		ready := must(cq.Arm(false))
		for i, want := range []int{0, 1, 0} {
			if len(ready) != want {
				t.Fatalf("after %d completions, %d notifications", i, len(ready))
			} else if want == 1 {
				<-ready
			}
			ok(t, postRecv(qp, verbena.Span{}))
		}
		ok(t, cq.Close())
		if _, open := <-ready; open {
			t.Error("the channel is still open")
		}
		refused(t, errOf(cq.Arm(false)), verbena.ErrClosed)
	})
}

func TestEventsKeepTheNewest(t *testing.T) {
	simulate(t, func(t *testing.T, a, _ host) {
		cq, srq := must(a.dev.NewCQ(verbena.CQConfig{})), must(a.NewSRQ(verbena.SRQConfig{}))
		qp := must(a.NewQP(verbena.QPConfig{SendCQ: cq, SRQ: srq}))
		const raised = 3000
		for range raised {
			ok(t, qp.Modify(verbena.StateInit, verbena.QPChange{Port: new(1), PKeyIndex: new(0), Access: new(verbena.RemoteRead)}))
			ok(t, errors.Join(qp.Modify(verbena.StateError, verbena.QPChange{}), qp.Modify(verbena.StateReset, verbena.QPChange{})))
		}
		ok(t, a.dev.Close())
		kept, missed := 0, 0
		for e := range a.dev.Events() {
			if e.Type != verbena.EventLastWQE || e.QP != qp || e.Port != 0 {
				t.Fatalf("got %+v", e)
			}
			kept, missed = kept+1, missed+e.Missed
		}
		if kept != 1024 || kept+missed != raised {
			t.Errorf("%d kept and %d missed", kept, missed)
		}
	})
}

func TestModifyAndQuery(t *testing.T) {
	simulate(t, func(t *testing.T, a, b host) {
		qp, _ := a.newQP(verbena.QPConfig{})
		refused(t, qp.Modify(verbena.StateRTS, verbena.QPChange{}), verbena.ErrState, "RESET to RTS")
		refused(t, qp.Modify(verbena.StateInit, verbena.QPChange{Port: new(257)}), verbena.ErrInvalid, "Port is 257")
		ok(t, qp.Modify(verbena.StateInit, verbena.QPChange{Port: new(1), PKeyIndex: new(0), Access: new(verbena.RemoteRead)}))
		rtr := verbena.QPChange{
			Address: &verbena.Address{GID: b.addr}, DestQPN: new(uint32(9)), RecvPSN: new(uint32(0)),
			ResponderDepth: new(2), MinRNRTimer: new(time.Millisecond),
		}
		refused(t, qp.Modify(verbena.StateRTR, rtr), verbena.ErrInvalid, "INIT to RTR needs PathMTU")
		rtr.PathMTU = new(512)
		ok(t, qp.Modify(verbena.StateRTR, rtr))
		rts := verbena.QPChange{SendPSN: new(uint32(5)), ReadDepth: new(1), RetryCount: new(0), RNRRetry: new(7), Timeout: new(-time.Second)}
		refused(t, qp.Modify(verbena.StateRTS, rts), verbena.ErrInvalid, "Timeout is -1s")
		rts.Timeout = new(time.Millisecond)
		ok(t, qp.Modify(verbena.StateRTS, rts))
		want := verbena.QPAttrs{
			State: verbena.StateRTS, Access: verbena.RemoteRead, Port: 1, DestQPN: 9, PathMTU: 512, SendPSN: 5,
			Address:   verbena.Address{GID: b.addr, Source: a.addr, Port: 1, HopLimit: 64},
			ReadDepth: 1, ResponderDepth: 2, RNRRetry: 7, Timeout: 4096 << 8, MinRNRTimer: 1280 * time.Microsecond,
		}
		if got := must(qp.Query()); got != want {
			t.Errorf("got  %+v\nwant %+v", got, want)
		}
	})
}

func TestPostStopsAtARemoteThatIsTooShort(t *testing.T) {
	simulate(t, func(t *testing.T, a, b host) {
		qa, cq := a.newQP(verbena.QPConfig{})
		qb, _ := b.newQP(verbena.QPConfig{})
		connect(t, qa, qb)
		n, err := qa.Post([]verbena.Request{{ID: 1}, {Op: verbena.OpWrite, Local: must(a.Alloc(1, 0)).Span()}, {ID: 3}})
		if refused(t, err, verbena.ErrInvalid, "Remote.Len"); n != 1 {
			t.Errorf("accepted %d", n)
		}
		ok(t, post(qa, verbena.Request{ID: 4}))
		if got := [...]uint64{next(t, cq).ID, next(t, cq).ID}; got != [...]uint64{1, 4} {
			t.Errorf("requests %v completed", got)
		}
	})
}

func TestResolveAndReply(t *testing.T) {
	simulate(t, func(t *testing.T, a, b host) {
		qa, cqA := a.newQP(verbena.QPConfig{Type: verbena.UD})
		qb, cqB := b.newQP(verbena.QPConfig{Type: verbena.UD})
		refused(t, errOf(qb.Announce(":9", nil)), verbena.ErrState)
		ok(t, errors.Join(qa.Activate(1), qb.Activate(2)))
		bufA, bufB := must(a.Alloc(100, verbena.LocalWrite)), must(b.Alloc(100, verbena.LocalWrite))
		ok(t, errors.Join(postRecv(qa, bufA.Span()), postRecv(qb, bufB.Span())))
		must(qb.Announce(":9", []byte("hi")))

		service, data, err := a.Resolve(t.Context(), "10.0.0.2:9", nil)
		if ok(t, err); string(data[:2]) != "hi" || service.QKey != 2 {
			t.Errorf("resolved %+v, %q", service, data)
		}
		ok(t, post(qa, verbena.Request{Op: verbena.OpSend, Inline: []byte("ping"), To: service, Unsignaled: true}))
		got := next(t, cqB)
		refused(t, errOf(b.NewReply(got, bufB.Bytes()[verbena.GRHSize:], 1)), verbena.ErrInvalid, "header")
		sender := must(b.NewReply(got, bufB.Bytes(), 1))
		ok(t, post(qb, verbena.Request{Op: verbena.OpSend, Inline: []byte("pong"), To: sender}))
		if reply := bufA.Bytes()[verbena.GRHSize:next(t, cqA).Len]; string(reply) != "pong" || sender.Address().GID != a.addr {
			t.Errorf("got %q, sent to %v", reply, sender.Address())
		}
	})
}

// selfLoop returns one exchange of a small message within a device.
func selfLoop(t testing.TB) func() {
	h := loopbackHost(t)
	qa, cq := h.newQP(verbena.QPConfig{})
	qb := must(h.NewQP(verbena.QPConfig{SendCQ: cq}))
	connect(t, qa, qb)
	buf := must(h.Alloc(16, verbena.LocalWrite))
	reqs, recvs := []verbena.Request{{Op: verbena.OpSend, Local: buf.Slice(0, 8)}}, []verbena.Receive{{Local: buf.Slice(8, 16)}}
	done := make([]verbena.Completion, 2)
	return func() {
		must(qb.PostRecv(recvs))
		must(qa.Post(reqs))
		for n := 0; n < len(done); {
			n += must(cq.Poll(done[n:]))
		}
		if err := errors.Join(done[0].Err(), done[1].Err()); err != nil {
			t.Fatal(err)
		}
	}
}

func BenchmarkPostAndPoll(b *testing.B) {
	exchange := selfLoop(b)
	for b.Loop() {
		exchange()
	}
}
