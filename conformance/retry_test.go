//go:build linux

package conformance

import (
	"errors"
	"strings"
	"testing"
	"time"

	v "github.com/verbena-rdma/verbena"
)

func TestSendWaitsForAReceive(t *testing.T) {
	each(t, func(r *rig) {
		a, b := r.rc()
		here, there := r.a.heap(9000, 0), r.b.heap(9000, everything)
		for _, op := range []v.Opcode{v.OpSend, v.OpWriteImm} {
			copy(here.Bytes(), r.pattern(9000))
			a.post(v.Request{ID: 1, Op: op, Local: here.Span(), Remote: there.Remote()})
			r.idle(a.sendCQ)
			b.postRecv(2, there.Span())
			a.sent(1)
			equal(r, "the length", b.received(2).Len, 9000)
			r.same(op.String(), there.Bytes(), here.Bytes())
		}
	})
}

func TestRNRRetriesRunOut(t *testing.T) {
	each(t, func(r *rig) {
		for _, count := range []int{-1, 3} {
			a, b := r.wire(r.a.newEnd(v.QPConfig{}), r.b.newEnd(v.QPConfig{}), wiring{retry: v.Retry{RNRCount: count}})
			a.post(v.Request{ID: 1, Op: v.OpSend}, v.Request{ID: 2, Op: v.OpSend})
			r.is(a.sent(1, v.StatusRNRRetriesExceeded).Err(), v.StatusRNRRetriesExceeded)
			a.sent(2, v.StatusFlushed)
			a.reaches(v.StateError)
			b.reaches(v.StateRTS)
		}
	})
}

func TestRetriesExceededNamesThePeer(t *testing.T) {
	each(t, func(r *rig) {
		r.lossless()
		for _, answered := range []bool{false, true} {
			a, b := r.wire(r.a.newEnd(v.QPConfig{}), r.b.newEnd(v.QPConfig{}), wiring{retry: v.Retry{Timeout: 60 * time.Millisecond, Count: 3}})
			words := "never answered"
			if answered {
				words = "stopped answering"
				r.works(a, b)
			}
			check(b.qp.Modify(v.StateReset, v.QPChange{}))
			err := a.do(v.Request{Op: v.OpSend}, v.StatusRetriesExceeded).Err()
			e, _ := errors.AsType[*v.CompletionError](err)
			if e.Peer != b.addr || e.PeerQPN != b.qp.Num() || e.Answered != answered || e.Retries != 3 ||
				!strings.Contains(err.Error(), words) || !strings.Contains(err.Error(), b.addr.String()) {
				r.Errorf("got %v (%+v), want peer %v, QP %#x, 3 retries and %q", err, *e, b.addr, b.qp.Num(), words)
			}
		}
	})
}

// The first packets go to a QP that is not ready, and so are lost.
func TestTimeoutResends(t *testing.T) {
	each(t, func(r *rig) {
		r.need(r.Transport != "iWARP", "QPs that connect without the connection manager")
		a, b := r.a.newEnd(v.QPConfig{}), r.b.newEnd(v.QPConfig{})
		ea, eb := a.endpoint(wiring{}), b.endpoint(wiring{})
		here, there := r.a.heap(5000, 0), r.b.heap(5000, everything)
		check(a.qp.Connect(ea, eb, v.Retry{Timeout: 200 * time.Millisecond}))
		a.post(v.Request{Op: v.OpWrite, Local: here.Span(), Remote: there.Remote()})
		r.idle(a.sendCQ)
		check(b.qp.Connect(eb, ea, v.Retry{}))
		a.sent(0)
		r.same("write", there.Bytes(), here.Bytes())
	})
}
