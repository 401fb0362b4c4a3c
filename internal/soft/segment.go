package soft

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/roce"
)

// This file cuts the requests that have begun into packets.

// The opcodes of a message's packets, by WQE opcode: first, middle, last, only.
var messageOpcodes = [...][4]roce.Opcode{
	mlx5.OpSend:           {roce.SendFirst, roce.SendMiddle, roce.SendLast, roce.SendOnly},
	mlx5.OpSendImm:        {roce.SendFirst, roce.SendMiddle, roce.SendLastImm, roce.SendOnlyImm},
	mlx5.OpSendInvalidate: {roce.SendFirst, roce.SendMiddle, roce.SendLastInvalidate, roce.SendOnlyInvalidate},
	mlx5.OpWrite:          {roce.WriteFirst, roce.WriteMiddle, roce.WriteLast, roce.WriteOnly},
	mlx5.OpWriteImm:       {roce.WriteFirst, roce.WriteMiddle, roce.WriteLastImm, roce.WriteOnlyImm},
	mlx5.OpRead:           {roce.ReadResponseFirst, roce.ReadResponseMiddle, roce.ReadResponseLast, roce.ReadResponseOnly},
}

func opcodeAt(op mlx5.Opcode, first, last bool) roce.Opcode {
	switch opcodes := &messageOpcodes[op]; {
	case first && last:
		return opcodes[3]
	case last:
		return opcodes[2]
	case first:
		return opcodes[0]
	default:
		return opcodes[1]
	}
}

// sendMessage sends the packets of a send or a write from s.next on, and reports
// whether the executor can go on.
func (q *QP) sendMessage(out *burst, w mlx5.WQE, t *mlx5.Transfer) bool {
	s, op, flags := q.sender, w.Opcode(), w.Flags()
	slot, reliable := s.sq.Slot(s.cur), q.typ == driver.RC
	h := roce.Header{DestQP: q.attrs.DestQPN, Addr: t.RemoteAddr, RKey: t.RemoteKey, DMALen: uint32(t.Len), Imm: w.Imm()}
	limit := s.limit()
	for i := since(s.next, roce.PSN(slot.PSN)); i < slot.Packets; i++ {
		inFlight := since(s.next, s.una)
		if inFlight >= limit && !s.mustAsk {
			return q.awaitEarlier() == handled
		}
		off, last := uint64(i)*uint64(q.mtu), i == slot.Packets-1
		size := int(min(uint64(q.mtu), t.Len-off))
		h.Opcode, h.PSN = opcodeAt(op, i == 0, last), s.next
		h.Solicited = last && flags&mlx5.Solicited != 0 && op != mlx5.OpWrite
		h.MigReq = i == 0 && op == mlx5.OpWrite && q.wantsGrant(t)
		if reliable {
			h.AckReq = s.mustAsk || s.windowAsks(inFlight, limit) || last && q.messageAsks(flags.Signaled())
		} else {
			h.Opcode |= roce.UC
		}
		payload, ok := out.packet(&h, size)
		if !ok {
			if reliable || !q.abandons(out) {
				return false
			}
			s.next = s.next.Add(slot.Packets - i)
			s.una, s.high = s.next, s.next
			break
		}
		repeat := s.next != s.high
		if f := q.gather(payload, t, off, repeat); f != nil {
			out.cancel()
			return q.failInTurn(out, mlx5.LocalProtection, f.Reason) == handled
		}
		q.sent(1, size, repeat, h.AckReq)
		if !reliable {
			s.una, s.datagram.abandoned = s.next, nil
		}
	}
	if s.cur = after(s.cur, w); !reliable {
		q.complete(0, 0)
	}
	return true
}

// windowAsks says whether the next packet must ask for an acknowledgement to keep the window moving.
func (s *sender) windowAsks(inFlight, limit uint32) bool {
	return inFlight+1 >= limit || s.unasked+1 >= limit/2
}

// messageAsks says whether a message's last packet must. Only a software adapter
// is known to acknowledge, late, without being asked; a one-copy request may be
// waiting for this one.
func (q *QP) messageAsks(signaled bool) bool {
	return signaled || !q.kin || q.sender.grants.newest != nil
}

// sendReadRequest asks for a read from s.next on, or for an atomic.
func (q *QP) sendReadRequest(out *burst, w mlx5.WQE, t *mlx5.Transfer) bool {
	s := q.sender
	slot := s.sq.Slot(s.cur)
	done := since(s.next, roce.PSN(slot.PSN))
	packets, off := slot.Packets-done, uint64(done)*uint64(q.mtu)
	if s.next != s.una && since(s.next, s.una)+packets > s.limit() {
		return q.awaitEarlier() == handled
	}
	h := roce.Header{
		Opcode: roce.ReadRequest, DestQP: q.attrs.DestQPN, PSN: s.next, AckReq: true, MigReq: q.wantsGrant(t),
		Addr: t.RemoteAddr + off, RKey: t.RemoteKey, DMALen: uint32(t.Len - off), Value: t.Value, Compare: t.Compare,
	}
	switch w.Opcode() {
	case mlx5.OpCompareSwap:
		h.Opcode = roce.CompareSwap
	case mlx5.OpFetchAdd:
		h.Opcode = roce.FetchAdd
	}
	if _, ok := out.packet(&h, 0); !ok {
		return false
	}
	if packets > freeResponses(q.mtu) && q.link.Lossy && !s.paced {
		s.paced, s.credited = true, s.una
	}
	q.sent(packets, 0, s.next != s.high, true)
	s.cur = after(s.cur, w)
	return true
}

// sent accounts for one request packet that takes so many PSNs.
func (q *QP) sent(psns uint32, size int, repeat, asked bool) {
	s := q.sender
	if repeat {
		q.counters().Resends++
		s.window.timing = false // its answer could be to either copy
	} else {
		q.traffic.bytesSent += uint64(size)
		if asked && s.window.size != 0 && !s.window.timing {
			s.window.startTiming(s.next, q.dev.now())
		}
	}
	if s.unasked++; asked {
		s.unasked, s.mustAsk = 0, false
	}
	if s.next = s.next.Add(psns); !repeat {
		s.high = s.next
	}
}
