//go:build linux

package conformance

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"

	v "github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

const qkey = 0x11223344

// ud returns an active UD QP.
func (s *side) ud(qkey uint32) *end {
	s.r.lossless()
	e := s.newEnd(v.QPConfig{Type: v.UD})
	check(e.qp.Activate(qkey))
	return e
}

func (e *end) destination(to *end, qkey uint32) *v.Destination {
	return must(e.pd.NewDestination(to.address(), to.qp.Num(), qkey))
}

// datagram sends size bytes, and checks that each receiver gets them. It returns
// the last one's completion and buffer.
func (r *rig) datagram(from *end, req v.Request, size int, receivers ...*end) (c v.Completion, buf []byte) {
	r.Helper()
	req.Local = from.heap(size+1, 0).Slice(0, size)
	var in []*v.Region
	for _, to := range receivers {
		in = append(in, to.heap(v.GRHSize+size, v.LocalWrite))
		to.postRecv(1, in[len(in)-1].Span())
	}
	equal(r, "the kind", from.do(req).Kind, v.KindSend)
	for i, to := range receivers {
		c, buf = to.received(1), in[i].Bytes()
		equal(r, "the length", c.Len, v.GRHSize+size)
		equal(r, "the source QP", c.SourceQPN, from.qp.Num())
		r.same("datagram", buf[v.GRHSize:], req.Local.Bytes())
	}
	return c, buf
}

func TestDatagramsAndReplies(t *testing.T) {
	each(t, func(r *rig) {
		a, b := r.a.ud(qkey+1), r.b.ud(qkey)
		to := a.destination(b, qkey)
		for _, size := range []int{0, 1, 101, r.a.mtu()} {
			c, buf := r.datagram(a, v.Request{Op: v.OpSendImm, Imm: imm, To: to}, size, b)
			equal(r, "the immediate data", c.Flags&v.HasImm != 0 && c.Imm == imm, true)
			if must(r.a.dev.Port(1)).LinkLayer == v.Ethernet {
				equal(r, "the flags", c.Flags, v.HasGRH|v.HasImm)
				addrs := slices.Concat(a.addr.AsSlice(), b.addr.AsSlice())
				r.same("the header's addresses", buf[v.GRHSize-len(addrs):v.GRHSize], addrs)
			}
			reply := must(b.pd.NewReply(c, buf, qkey+1))
			c, _ = r.datagram(b, v.Request{Op: v.OpSend, To: reply}, size, a)
			equal(r, "HasImm", c.Flags&v.HasImm, 0)
			check(reply.Close())
			r.is(b.refuse(v.Request{Op: v.OpSend, To: reply}), v.ErrClosed)
		}
		r.is(a.refuse(v.Request{Op: v.OpSend}), v.ErrInvalid)
		r.is(a.refuse(v.Request{Op: v.OpWrite, To: to}), v.ErrInvalid)
	})
}

func TestUndeliverableDatagramsAreDropped(t *testing.T) {
	each(t, func(r *rig) {
		a, b, marker := r.a.ud(qkey), r.b.ud(qkey), r.b.ud(qkey)
		// The marker's datagram shows that the one before it has had its chance.
		dropped := func(to *v.Destination) {
			a.do(v.Request{Op: v.OpSend, Inline: []byte("dropped"), To: to})
			r.datagram(a, v.Request{Op: v.OpSend, To: a.destination(marker, qkey)}, 1, marker)
			r.idle(b.recvCQ)
		}
		dropped(a.destination(b, qkey)) // no receive
		in := r.b.heap(100, v.LocalWrite)
		untouched := r.unchanged(in)
		b.postRecv(1, in.Span())
		dropped(a.destination(b, qkey+1))
		untouched()
		a.do(v.Request{Op: v.OpSend, Inline: []byte("yes"), To: a.destination(b, qkey)})
		equal(r, "the length", b.received(1).Len, v.GRHSize+3)
	})
}

func TestControlledQKeyMeansTheQPsOwn(t *testing.T) {
	each(t, func(r *rig) {
		r.skipRXE("a datagram whose Q_Key has its high bit set is lost")
		a, b := r.a.ud(qkey), r.b.ud(qkey)
		r.datagram(a, v.Request{Op: v.OpSend, To: a.destination(b, 0x80000000)}, 10, b)
	})
}

func TestOversizedDatagram(t *testing.T) {
	each(t, func(r *rig) {
		a, b := r.a.ud(qkey), r.b.ud(qkey)
		to, size := a.destination(b, qkey), must(r.a.dev.Port(1)).MaxMTU+1
		b.postRecv(1, r.b.heap(v.GRHSize+size, v.LocalWrite).Span())
		req := v.Request{ID: 1, Op: v.OpSend, Local: r.a.heap(size, 0).Span(), To: to}
		if r.rxe("an oversized datagram is dropped, and reported as sent") {
			a.do(req)
			r.idle(b.recvCQ)
			return
		}
		a.post(req, v.Request{ID: 2, Op: v.OpSend, To: to})
		a.sent(1, v.StatusLocalLength)
		a.sent(2, v.StatusFlushed)
		r.idle(b.recvCQ)

		// Only the send queue has failed, and it can be started again.
		a.reaches(v.StateSQE)
		r.datagram(b, v.Request{Op: v.OpSend, To: b.destination(a, qkey)}, 10, a)
		check(a.qp.Modify(v.StateRTS, v.QPChange{}))
		a.do(v.Request{Op: v.OpSend, To: to})
		equal(r, "the length", b.received(1).Len, v.GRHSize)
	})
}

func TestDatagramTooLongForItsReceive(t *testing.T) {
	each(t, func(r *rig) {
		a, b := r.a.ud(qkey), r.b.ud(qkey)
		in := r.b.heap(200, v.LocalWrite)
		beyond := bytes.Clone(in.Bytes()[v.GRHSize+9:])
		b.postRecv(1, in.Slice(0, v.GRHSize+9))
		a.do(v.Request{Op: v.OpSend, Inline: make([]byte, 10), To: a.destination(b, qkey)})
		if r.rxe("a datagram's receive that is too short is a local QP operation error, or does not complete") {
			settle()
			check(b.qp.Modify(v.StateError, v.QPChange{}))
			if c := make([]v.Completion, 1); must(b.recvCQ.Poll(c)) == 1 && c[0].Err() == nil {
				r.Errorf("got %+v", c[0])
			}
		} else {
			b.received(1, v.StatusLocalLength)
		}
		r.same("the bytes after the buffer", in.Bytes()[v.GRHSize+9:], beyond)
	})
}

func TestMulticast(t *testing.T) {
	each(t, func(r *rig) {
		r.need(r.Features.Multicast, "multicast")
		r.need(r.a.addr.Is4() || !r.a.addr.IsLoopback(), "IPv6 multicast, which the loopback interface lacks")
		id := testenv.Loopback().As4()
		group := netip.AddrFrom4([4]byte{239, id[1], id[2], id[3]})
		sender, first, second, outsider := r.a.ud(v.DefaultQKey), r.b.ud(v.DefaultQKey), r.b.ud(v.DefaultQKey), r.b.ud(v.DefaultQKey)
		join := func(e *end) *v.Destination { return must(e.qp.Join(r.ctx, group, netip.Addr{})) }
		r.is(failed(sender.qp.Join(r.ctx, sender.addr, netip.Addr{})), v.ErrInvalid)
		to, leaving := join(sender), join(first)
		join(second)
		outsider.postRecv(1, r.b.heap(200, v.LocalWrite).Span())
		c, buf := r.datagram(sender, v.Request{Op: v.OpSend, To: to}, 100, sender, first, second)
		r.datagram(second, v.Request{Op: v.OpSend, To: must(second.pd.NewReply(c, buf, v.DefaultQKey))}, 10, sender)

		check(leaving.Close())
		first.postRecv(1, first.heap(200, v.LocalWrite).Span())
		r.datagram(sender, v.Request{Op: v.OpSend, To: to}, 50, sender, second)
		second.postRecv(1, second.heap(200, v.LocalWrite).Span()) // would take a duplicate
		r.idle(first.recvCQ, second.recvCQ, outsider.recvCQ)
	})
}

// A QP stays in a group for as long as any Join or Attach holds it there.
func TestMulticastAttachAndDetach(t *testing.T) {
	each(t, func(r *rig) {
		r.need(r.Features.Multicast && r.a.addr.Is4(), "IPv4 multicast")
		id := testenv.Loopback().As4()
		group := netip.AddrFrom4([4]byte{239, id[1], id[2], id[3]})
		sender, member := r.a.ud(v.DefaultQKey), r.b.ud(v.DefaultQKey)
		to := must(sender.qp.Join(r.ctx, group, netip.Addr{}))
		equal(r, "the group's QP number", to.QPN, v.MulticastQPN)
		send := v.Request{Op: v.OpSend, To: to}
		gid, lid := to.Address().GID, to.Address().LID

		once, twice := must(member.qp.Join(r.ctx, group, netip.Addr{})), must(member.qp.Join(r.ctx, group, netip.Addr{}))
		check(once.Close())
		r.is(member.qp.Detach(gid), v.ErrInvalid)
		r.datagram(sender, send, 10, sender, member)

		check(member.qp.Attach(gid, lid))
		check(member.qp.Attach(gid, lid))
		check(twice.Close())
		must(r.b.ud(v.DefaultQKey).qp.Join(r.ctx, group, netip.Addr{})) // keeps the group routed to this port
		r.datagram(sender, send, 20, sender, member)

		check(member.qp.Detach(gid))
		member.postRecv(1, member.heap(200, v.LocalWrite).Span())
		r.datagram(sender, send, 30, sender)
		r.idle(member.recvCQ)

		r.is(member.qp.Attach(member.addr, lid), v.ErrInvalid)
		check(member.qp.Attach(gid, lid))
		check(member.qp.Close())
		r.is(member.qp.Attach(gid, lid), v.ErrClosed)
	})
}

func TestResolveAService(t *testing.T) {
	each(t, func(r *rig) {
		a, b := r.a.ud(v.DefaultQKey), r.b.ud(v.DefaultQKey)
		data := r.pattern(136)
		r.is(failed(b.qp.Announce(r.b.anyPort(), r.pattern(137))), v.ErrLimit)
		service := must(b.qp.Announce(r.b.anyPort(), data))
		address := service.Addr().String()
		r.is(failed(b.qp.Announce(address, nil)), v.ErrAddrInUse)

		to, got, err := a.pd.Resolve(r.ctx, address, r.pattern(180))
		check(err)
		r.same("private data", got, data)
		equal(r, "the service", [2]uint32{to.QPN, to.QKey}, [2]uint32{b.qp.Num(), v.DefaultQKey})
		r.datagram(a, v.Request{Op: v.OpSend, To: to}, 100, b)

		_, _, err = a.pd.Resolve(r.ctx, address, r.pattern(181))
		r.is(err, v.ErrLimit)
		check(service.Close())
		must(r.b.pd.Listen(address)) // connections have ports of their own
		_, _, err = a.pd.Resolve(r.ctx, address, nil)
		r.is(err, v.ErrNoListener)
	})
}

func TestUnreliableConnection(t *testing.T) {
	each(t, func(r *rig) {
		r.lossless()
		a, b := r.pair(v.QPConfig{Type: v.UC})
		r.is(a.refuse(v.Request{Op: v.OpRead}), v.ErrInvalid)
		for _, m := range memories[:2] {
			here, there := r.a.heap(30_000, 0), m.make(r.b, 30_000, everything)
			for _, size := range []int{0, 1, r.a.mtu(), r.a.mtu() + 1, 20_001} {
				for _, op := range []v.Opcode{v.OpSend, v.OpSendImm, v.OpWriteImm} {
					r.transfer(a, b, op, here, there, size)
				}
			}
			// Nothing acknowledges a write, but a later message shows that it has landed.
			a.do(v.Request{Op: v.OpWrite, Local: here.Span(), Remote: there.Remote()})
			r.works(a, b)
			r.same("write", there.Bytes(), here.Bytes())
		}
	})
}

func TestUnreliableConnectionDropsAndGoesOn(t *testing.T) {
	each(t, func(r *rig) {
		r.lossless()
		a, b := r.pair(v.QPConfig{Type: v.UC})
		here, there, mark := r.a.heap(9000, 0), r.b.heap(9000, v.LocalWrite), r.b.heap(8, everything)
		defer r.unchanged(there)()
		a.do(v.Request{Op: v.OpSend, Local: here.Span()})                          // no receive
		a.do(v.Request{Op: v.OpWrite, Local: here.Span(), Remote: there.Remote()}) // no right
		a.do(v.Request{Op: v.OpWrite, Local: here.Slice(0, 8), Remote: mark.Remote()})
		r.eventually("a later write lands", func() bool { return word(mark, 0) == word(here, 0) })
		r.works(a, b)
		r.idle(b.recvCQ)
	})
}
