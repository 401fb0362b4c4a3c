package soft

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/roce"
)

// The express path takes a send of one packet, on a sound RC connection, through
// in a straight line. It decides nothing: at the first thing out of the ordinary
// it stops with no state changed, and the requester or the responder does it all.

// sendExpress posts as many of the leading requests as it can, and returns their
// number. Their packets leave first, as with a ConnectX's BlueFlame; the WQEs,
// which only a resend or a completion needs, are written while the peer works.
func (q *QP) sendExpress(s *sender, requests []driver.Request) (n int) {
	if q.attrs.State != driver.StateRTS || q.typ != driver.RC || s.cur != s.sq.PI || s.notReady || q.dev.errorAfter.Load() != 0 {
		return 0
	}
	out := burst{qp: q, path: q.path, budget: burstBytes}
	h := roce.Header{DestQP: q.attrs.DestQPN}
	limit, blocks := s.limit(), int(s.sq.Available)
	for ; n < len(requests); n++ {
		r, inFlight := &requests[n], since(s.next, s.una)
		size := len(r.Inline) + r.Local.Len
		if blocks -= mlx5.Blocks(expressOctowords(r)); blocks < 0 || inFlight >= limit || !q.isExpress(r, size) {
			break
		}
		h.Opcode, h.PSN, h.Imm, h.Solicited = roce.SendOnly, s.next, r.Imm, r.Solicited
		if r.Op == driver.OpSendImm {
			h.Opcode = roce.SendOnlyImm
		}
		h.AckReq = s.windowAsks(inFlight, limit) || q.messageAsks(!r.Unsignaled)
		payload, ok := out.packet(&h, size)
		if !ok {
			break
		}
		if r.Local.Len == 0 {
			copy(payload, r.Inline)
		} else if !s.holds.Add(r.Local.Mem, q.sendPosted+uint32(n)) || !q.dev.keys.Load(payload, sgeOf(&r.Local), q.user.PD) {
			out.cancel()
			break
		}
		q.sent(1, size, false, h.AckReq)
	}
	if out.end(); n > 0 {
		q.recordExpress(s, requests[:n])
	}
	return n
}

// isExpress reports whether r is a valid send of one packet, inline or from one span.
func (q *QP) isExpress(r *driver.Request, size int) bool {
	if r.Op != driver.OpSend && r.Op != driver.OpSendImm || r.Fence || len(r.More) != 0 || uint(size) > uint(q.mtu) {
		return false
	}
	if r.Local.Len == 0 {
		return size <= q.caps.Inline
	}
	return len(r.Inline) == 0 && q.caps.SendSGEs > 0
}

func expressOctowords(r *driver.Request) int { return 1 + mlx5.InlineOctowords(len(r.Inline)) }

// recordExpress writes the WQEs of requests that have been sent, as begun.
func (q *QP) recordExpress(s *sender, requests []driver.Request) {
	if s.tail == s.cur {
		s.progressed = true
	}
	for i := range requests {
		r := &requests[i]
		w, _ := s.sq.Reserve(expressOctowords(r), &s.scratch) // its room has been checked
		if r.Local.Len == 0 {
			mlx5.PutInline(w[mlx5.Octoword:], r.Inline)
		} else {
			sgeOf(&r.Local).Put(w[mlx5.Octoword:])
		}
		slot := s.sq.Commit(w, operations[r.Op].wqe, flagsOf(r), r.Imm, r.ID)
		slot.Tag, slot.PSN, slot.Packets = uint32(driver.KindSend), uint32(q.sendPSN), 1
		q.sendPSN = q.sendPSN.Add(1)
	}
	q.sendPosted += uint32(len(requests))
	s.cur, s.fresh, s.afterSend = s.sq.PI, s.sq.PI, true
	q.watch()
}

// receiveExpress takes a send of one packet into a receive of one span, and
// reports whether it did.
func (q *QP) receiveExpress(from *link.Source, h *roce.Header, payload []byte) bool {
	r, rq := q.responder, q.receives
	if r == nil || rq == nil || q.attrs.State != driver.StateRTS || q.typ != driver.RC || !q.answered ||
		h.PSN != q.recvPSN || r.message != 0 || r.holding || r.gap || rq.taken == q.recvPosted ||
		from.Congested || !q.link.From(from) || len(payload) > int(q.mtu) {
		return false
	}
	seq := rq.taken
	if rq.stride > mlx5.Octoword && !mlx5.EndsList(rq.entry(seq, mlx5.Octoword)) ||
		!q.dev.keys.Store(payload, mlx5.ParseSGE(rq.entry(seq, 0)), q.user.PD) {
		return false
	}
	r.receive.seq, r.receive.id, r.use.seen = seq, *rq.id(seq), true
	rq.taken++
	c := q.received(r, mlx5.CQERecvSend, uint32(len(payload)))
	if c.Solicited = h.Solicited; h.Opcode == roce.SendOnlyImm {
		c.Opcode, c.Imm = mlx5.CQERecvSendImm, h.Imm
	}
	q.traffic.packetsReceived++
	q.msn = (q.msn + 1) & 0xffffff
	if q.accepted(r, h, len(payload)); q.pooled {
		q.watch()
	}
	return true
}
