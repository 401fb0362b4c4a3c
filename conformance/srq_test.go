//go:build linux

package conformance

import (
	"slices"
	"testing"

	v "github.com/verbena-rdma/verbena"
)

// shared returns an SRQ on side b, and connections that draw on it.
func (r *rig) shared(depth, conns int) (srq *v.SRQ, senders, receivers []*end) {
	r.need(r.Features.SRQ, "shared receive queues")
	srq = must(r.b.pd.NewSRQ(v.SRQConfig{Depth: depth}))
	for range conns {
		a, b := r.wire(r.a.newEnd(v.QPConfig{}), r.b.newEnd(v.QPConfig{SRQ: srq}), wiring{})
		senders, receivers = append(senders, a), append(receivers, b)
	}
	return srq, senders, receivers
}

func TestSRQServesManyQPs(t *testing.T) {
	each(t, func(r *rig) {
		const conns, messages, size = 4, 8, 9000
		srq, senders, receivers := r.shared(conns*messages, conns)
		r.is(failed(receivers[0].qp.PostRecv([]v.Receive{{}})), v.ErrInvalid)
		in := r.b.heap(conns*messages*size, v.LocalWrite)
		for range 3 { // the queue's places are reused, though they come free out of order
			var out []*v.Region
			for _, a := range senders {
				m := r.a.heap(messages*size, 0)
				out = append(out, m)
				for i := range messages {
					a.post(v.Request{Op: v.OpSend, Local: m.Slice(i*size, (i+1)*size), Unsignaled: i < messages-1})
				}
			}
			var batch []v.Receive
			for i := range conns * messages {
				batch = append(batch, v.Receive{ID: uint64(i), Local: in.Slice(i*size, i*size+10), More: []v.Span{in.Slice(i*size+10, (i+1)*size)}})
			}
			must(srq.PostRecv(batch))
			used := map[uint64]bool{}
			for j, b := range slices.Backward(receivers) {
				for i := range messages {
					c := r.next(b.recvCQ)
					if c.Err() != nil || c.QPN != b.qp.Num() || c.Len != size || used[c.ID] {
						r.Fatalf("got %+v", c)
					}
					used[c.ID] = true
					r.same("message", in.Bytes()[c.ID*size:][:size], out[j].Bytes()[i*size:][:size])
				}
				senders[j].sent(0)
			}
		}
	})
}

func TestSRQLimit(t *testing.T) {
	each(t, func(r *rig) {
		srq, senders, receivers := r.shared(8, 1)
		attrs := must(srq.Query())
		n, err := srq.PostRecv(make([]v.Receive, attrs.Depth+1))
		equal(r, "the number accepted", n, attrs.Depth)
		r.limit(err, v.ErrQueueFull, "Depth", attrs.Depth)
		r.is(srq.SetLimit(attrs.Depth+1), v.ErrLimit)
		take := func(n int) {
			for range n {
				senders[0].do(v.Request{Op: v.OpSend})
				receivers[0].received(0)
			}
		}

		check(srq.SetLimit(4))
		equal(r, "the limit", must(srq.Query()).Limit, 4)
		take(attrs.Depth - 4)
		r.b.noEvent(v.EventSRQLimit)
		take(1)
		r.b.event(v.Event{Type: v.EventSRQLimit, SRQ: srq})
		equal(r, "the limit after its event", must(srq.Query()).Limit, 0)
		take(1)
		r.b.noEvent(v.EventSRQLimit)
		check(srq.SetLimit(2))
		take(1)
		r.b.event(v.Event{Type: v.EventSRQLimit, SRQ: srq})
	})
}

func TestFailedQPLeavesTheSRQAlone(t *testing.T) {
	each(t, func(r *rig) {
		srq, senders, receivers := r.shared(8, 2)
		must(srq.PostRecv([]v.Receive{{ID: 1}, {ID: 2}}))
		check(receivers[0].qp.Modify(v.StateError, v.QPChange{}))
		if !r.rxe("a QP on an SRQ raises no last-WQE event") {
			r.b.event(v.Event{Type: v.EventLastWQE, QP: receivers[0].qp})
		}
		r.idle(receivers[0].recvCQ)
		check(receivers[0].qp.Close())
		for id := range uint64(2) {
			senders[1].do(v.Request{Op: v.OpSend})
			receivers[1].received(id + 1)
		}
	})
}
