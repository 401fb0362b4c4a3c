package soft

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/roce"
	"github.com/verbena-rdma/verbena/internal/soft/keys"
)

// The express path takes a send of one packet or a one-copy write, on a sound RC
// connection, through in a straight line. It decides nothing: at the first thing
// out of the ordinary it stops with no state changed, and the requester or the
// responder does it all.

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
		} else if !s.holds.Add(r.Local.Mem, q.sendPosted+uint32(n)) || !q.dev.keys.Load(payload, sgeOf(&r.Local), 0, q.user.PD, q.pusher(), false) {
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

// isExpress reports whether r is a valid send of one packet.
func (q *QP) isExpress(r *driver.Request, size int) bool {
	return (r.Op == driver.OpSend || r.Op == driver.OpSendImm) && !r.Fence && uint(size) <= uint(q.mtu) && q.hasOnePiece(r)
}

// hasOnePiece reports whether r's data is inline or in one span, within the QP's limits.
func (q *QP) hasOnePiece(r *driver.Request) bool {
	if r.Local.Len == 0 {
		return len(r.More) == 0 && len(r.Inline) <= q.caps.Inline
	}
	return len(r.More) == 0 && len(r.Inline) == 0 && q.caps.SendSGEs > 0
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

// writeExpress makes as many of the leading requests as are one-copy writes, and
// returns their number. Each is over before the next begins, so none needs a WQE.
func (q *QP) writeExpress(s *sender, requests []driver.Request) (n int) {
	if s.grants.newest == nil || s.tail != s.sq.PI || q.attrs.State != driver.StateRTS || q.dev.errorAfter.Load() != 0 {
		return 0
	}
	// The source stays pinned and the target entered from one write to the next:
	// each change would wait for the last copy's stores to drain.
	var (
		faulted bool
		source  keys.Cursor
		target  entered
	)
	defer source.Close()
	defer target.leave()
	defer mem.Recover(mem.Guard(), &faulted)
	for ; n < len(requests); n++ {
		r := &requests[n]
		if r.Op != driver.OpWrite || !q.hasOnePiece(r) || r.Local.Mem != nil && r.Local.Mem.Closed() {
			break
		}
		src := r.Inline
		if uint(r.Local.Len-1) < directChunk {
			src = source.Open(q.dev.keys, sgeOf(&r.Local), keys.LocalRead, q.user.PD)
		}
		dst := target.open(&s.grants, &r.Remote, len(src))
		if len(dst) == 0 {
			break
		}
		s.pusher.Copy(dst, src, true)
		q.traffic.bytesSent += uint64(len(src))
		q.traffic.oneCopyBytes += uint64(len(src))
		q.sendPosted++
		if s.retired++; !r.Unsignaled {
			q.report(&mlx5.Completion{WQEOpcode: mlx5.OpWrite, Counter: s.tail, Len: uint32(len(src))}, r.ID, driver.KindWrite)
		}
	}
	return n
}

// An arrival is what the completion of an express send needs from its packet.
type arrival struct {
	id        uint64
	len, imm  uint32
	opcode    mlx5.CQEOpcode
	solicited bool
}

// receiveExpress takes as many of the leading packets as are whole sends into
// receives of one span, and returns their number.
func (q *QP) receiveExpress(from *link.Source, packets [][]byte) int {
	r, rq := q.responder, q.receives
	if r == nil || rq == nil || q.attrs.State != driver.StateRTS || q.typ != driver.RC || !q.answered ||
		r.message != 0 || r.holding || r.gap || r.replying || len(r.done) != 0 || from.Congested || !q.link.From(from) {
		return 0
	}
	n, asked := q.storeExpress(r, packets[:min(len(packets), len(r.arrivals), int(q.recvPosted-rq.taken))])
	if n == 0 {
		return 0
	}
	first := rq.taken
	rq.taken += uint32(n)
	q.recvPSN, q.msn = q.recvPSN.Add(uint32(n)), (q.msn+uint32(n))&0xffffff
	q.traffic.packetsReceived += uint64(n)
	q.retireReceives()
	if asked {
		r.owe(owesAck)
		out := burst{qp: q, path: q.path, budget: burstBytes}
		q.respond(&out)
		out.end()
	} else {
		r.unacked = true
	}
	q.showExpress(r.arrivals[:n], first)
	r.use.seen = true
	q.watch()
	return n
}

func (q *QP) storeExpress(r *responder, packets [][]byte) (n int, asked bool) {
	var (
		faulted bool
		h       roce.Header
		memory  keys.Cursor
	)
	defer memory.Close()
	defer mem.Recover(mem.Guard(), &faulted)
	rq := q.receives
	seq, psn, several := rq.taken, q.recvPSN, rq.stride > mlx5.Octoword
	for _, pkt := range packets {
		payload, err := h.Parse(pkt)
		if err != nil || h.Opcode != roce.SendOnly && h.Opcode != roce.SendOnlyImm ||
			h.DestQP != q.num || h.PSN != psn || len(payload) > int(q.mtu) ||
			several && !mlx5.EndsList(rq.entry(seq, mlx5.Octoword)) {
			break
		}
		buffer := memory.Open(q.dev.keys, mlx5.ParseSGE(rq.entry(seq, 0)), keys.LocalWrite, q.user.PD)
		if buffer == nil || len(payload) > len(buffer) {
			break
		}
		mem.CopyInOrder(buffer[:len(payload)], payload)
		a := &r.arrivals[n]
		a.id, a.len, a.imm, a.opcode, a.solicited = *rq.id(seq), uint32(len(payload)), 0, mlx5.CQERecvSend, h.Solicited
		if h.Opcode == roce.SendOnlyImm {
			a.imm, a.opcode = h.Imm, mlx5.CQERecvSendImm
		}
		n, seq, psn, asked = n+1, seq+1, psn.Add(1), asked || h.AckReq
	}
	return n, asked
}

func (q *QP) showExpress(arrivals []arrival, seq uint32) {
	cq := q.recvCQ
	c := mlx5.Completion{QPN: q.num, UserIndex: q.life.Load(), SourceQPN: q.attrs.DestQPN, Timestamp: cq.timestamp()}
	cq.mu.Lock()
	for i := range arrivals {
		a := &arrivals[i]
		c.Opcode, c.Len, c.Imm, c.Solicited, c.Counter = a.opcode, a.len, a.imm, a.solicited, uint16(seq)
		q.traffic.bytesReceived += uint64(a.len)
		seq++
		c.Private[0], c.Private[1] = a.id, uint64(newReceipt(driver.KindReceive, 0, seq))
		if !cq.add(&c) {
			q.overran = true
		}
	}
	cq.mu.Unlock()
}
