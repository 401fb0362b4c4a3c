package soft

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/roce"
	"github.com/verbena-rdma/verbena/internal/soft/keys"
)

// A sender is a send queue and the requester that executes it.
//
// Its WQEs, by block counter: those from tail to fresh have begun and have their
// PSNs, cur is the one to send from next, and the rest, up to sq.PI, wait.
// Its packets: those from una to high have been sent and not acknowledged, and
// next is the one to send next. A resend moves cur and next back.
type sender struct {
	sq      mlx5.SendQueue
	tail    uint16
	retired uint32 // requests completed
	holds   driver.Holds
	use     usage
	requester
	// pipelined says that a signature error drains the queue.
	pipelined bool

	memory  queueMemory
	word    [8]byte // an atomic's result on its way to memory
	scratch [mlx5.MaxWQE]byte
}

type requester struct {
	cur, fresh      uint16
	una, next, high roce.PSN
	reads           uint8 // reads and atomics begun and not completed

	// unasked counts the packets since the last one that asked for an acknowledgement.
	unasked   uint32
	mustAsk   bool
	afterSend bool // the newest WQE begun is a send

	recovery
	window window
	carry  keys.Carry
	pusher mem.Pusher
	grants grants
	// spoiled is why the result of an atomic that ran directly could not be stored.
	spoiled  *keys.Fault
	datagram datagramRoute
}

// restart forgets everything in flight. The queue must be empty.
func (s *sender) restart(q *QP) {
	s.holds.Clear()
	s.requester = requester{cur: s.tail, fresh: s.tail, una: q.sendPSN, next: q.sendPSN, high: q.sendPSN}
	if q.typ == driver.RC && q.link != nil && q.link.Lossy {
		s.window.open(q.mtu)
	}
}

// limit is how many packets may be in flight.
func (s *sender) limit() uint32 {
	if s.trial {
		return 1
	}
	return s.window.limit()
}

// since returns how far p is ahead of an earlier q. Unlike PSN.Sub it reaches
// past half the circle, which one read can span.
func since(p, q roce.PSN) uint32 { return uint32(p.Sub(q)) & 0xffffff }

// previous returns the PSN before p.
func previous(p roce.PSN) roce.PSN { return p.Add(0xffffff) }

func (s *sender) control(counter uint16) mlx5.WQE {
	return s.sq.Ring.Block(counter)[:]
}

func after(counter uint16, w mlx5.WQE) uint16 {
	return counter + uint16(mlx5.Blocks(max(1, w.Octowords())))
}

func answersWithData(op mlx5.Opcode) bool { return op == mlx5.OpRead || op.IsAtomic() }

func packetsIn(length uint64, mtu uint32) uint32 {
	if length <= uint64(mtu) {
		return 1
	}
	return (uint32(length) + mtu - 1) / mtu
}

// request executes WQEs until one has to wait.
func (q *QP) request(out *burst) {
	s := q.sender
	if s.creditDue {
		q.sendCredit(out)
	}
	var t mlx5.Transfer
	// A failure may take a pooled QP's sender away.
	for q.sender != nil && s.cur != s.sq.Submitted() && !s.notReady {
		w := s.sq.Ring.WQE(s.cur, &s.scratch)
		valid := w.Transfer(&t, q.typ == driver.UD)
		if s.cur == s.fresh {
			switch q.begin(out, w, &t, valid) {
			case waiting:
				return
			case handled:
				continue
			}
		}
		var more bool
		if answersWithData(w.Opcode()) {
			more = q.sendReadRequest(out, w, &t)
		} else {
			more = q.sendMessage(out, w, &t)
		}
		if !more {
			return
		}
	}
}

// An outcome is what became of the attempt to begin a WQE.
type outcome uint8

const (
	begun   outcome = iota // it has its PSNs
	handled                // it completed, or something else must be sent first
	waiting
)

// begin takes up the oldest waiting WQE.
func (q *QP) begin(out *burst, w mlx5.WQE, t *mlx5.Transfer, valid bool) outcome {
	s, op := q.sender, w.Opcode()
	if q.attrs.State != driver.StateRTS {
		return waiting
	}
	if n := q.dev.errorAfter.Load(); n > 0 && int64(q.sinceFault) >= n {
		return q.failInTurn(out, mlx5.LocalQPOperation, injected)
	}
	if !valid || t.Len > uint64(limits.MessageSize) {
		return q.executeLocal(out, w, valid)
	}
	if q.typ == driver.UD {
		return q.sendDatagram(out, w, t)
	}
	switch fence := w.Flags().Fence(); {
	case fence == mlx5.FenceStrong && s.tail != s.cur:
		return q.awaitEarlier()
	case fence == mlx5.FenceReads && s.reads > 0:
		return waiting
	}
	reading := answersWithData(op)
	if reading || !t.Inline && len(t.Data) > mlx5.Octoword {
		right := keys.LocalRead
		if reading {
			right = keys.LocalFill
		}
		if f := q.checkList(t.Data, right, q.user); f != nil {
			return q.failInTurn(out, mlx5.LocalProtection, f.Reason)
		}
	}
	if !op.IsSend() && q.mayGoDirect(op, t) {
		if s.tail == s.cur {
			if out.end(); q.goDirect(op, t) {
				q.sinceFault++
				q.complete(0, uint32(t.Len))
				return handled
			}
			if s.spoiled != nil {
				return q.failInTurn(out, mlx5.LocalProtection, s.spoiled.Reason)
			}
		} else if !s.afterSend || t.Len >= worthWaiting || q.link.Lossy {
			return q.awaitEarlier()
		}
	}

	packets := packetsIn(t.Len, q.mtu)
	if reading {
		if s.reads >= max(q.attrs.ReadDepth, 1) {
			return waiting
		}
		if s.tail != s.cur && since(s.next, s.una)+packets > s.limit() {
			return q.awaitEarlier()
		}
		s.reads++
	} else if since(q.sendPSN, s.una)+packets > maxInFlight && s.tail != s.cur {
		return q.awaitEarlier()
	}
	if s.tail == s.cur {
		s.progressed = true // the wait for an answer starts now
	}
	slot := s.sq.Slot(s.cur)
	slot.PSN, slot.Packets = uint32(q.sendPSN), packets
	q.sendPSN = q.sendPSN.Add(packets)
	s.fresh, s.afterSend = after(s.cur, w), op.IsSend()
	q.sinceFault++
	q.watch()
	return begun
}

const injected = "injected fault"

// executeLocal runs a WQE that sends nothing. It waits for all before it, since
// a resend must find keys as they were.
func (q *QP) executeLocal(out *burst, w mlx5.WQE, oversize bool) outcome {
	s := q.sender
	switch op := w.Opcode(); {
	case oversize:
		return q.failInTurn(out, mlx5.LocalLength, "the message is longer than Limits.MessageSize")
	case op != mlx5.OpUMR && op != mlx5.OpSetPSV && op != mlx5.OpNop:
		return q.failInTurn(out, mlx5.LocalQPOperation, "malformed WQE")
	case s.tail != s.cur:
		return q.awaitEarlier()
	case op != mlx5.OpNop:
		out.end()
		if f := q.dev.keys.Execute(w, q.user); f != nil {
			return q.failInTurn(out, mlx5.WindowBind, f.Reason)
		}
	}
	if s.sq.Slot(s.cur).Tag&tagMore == 0 {
		q.sinceFault++
	}
	q.complete(0, 0)
	return handled
}

// failInTurn fails the current WQE once all before it have completed.
func (q *QP) failInTurn(out *burst, syndrome mlx5.Syndrome, reason string) outcome {
	if s := q.sender; s.tail != s.cur {
		return q.awaitEarlier()
	}
	out.end()
	if reason == injected {
		q.dev.event(driver.EventQPFatal, q.owner)
	}
	q.fail(syndrome, reason)
	return waiting
}

// awaitEarlier waits for the WQEs before the current one. If their last packet
// did not ask for an acknowledgement, it is sent again to ask.
func (q *QP) awaitEarlier() outcome {
	s := q.sender
	if s.unasked == 0 || s.next == s.una {
		return waiting
	}
	s.seek(previous(s.next))
	s.mustAsk = true
	return handled
}

// seek makes psn, which lies from una to high, the next packet to send.
func (s *sender) seek(psn roce.PSN) {
	s.next = psn
	for s.cur = s.tail; s.cur != s.fresh; s.cur = after(s.cur, s.control(s.cur)) {
		if slot := s.sq.Slot(s.cur); since(psn, roce.PSN(slot.PSN)) < slot.Packets {
			return
		}
	}
}

// complete retires the oldest WQE, or on an error its whole request.
func (q *QP) complete(syndrome mlx5.Syndrome, length uint32) {
	s := q.sender
	counter := s.tail
	w, slot := s.control(counter), s.sq.Slot(counter)
	if counter != s.fresh && answersWithData(w.Opcode()) {
		s.reads--
	}
	s.tail = after(counter, w)
	for syndrome != 0 && slot.Tag&tagMore != 0 {
		slot, s.tail = s.sq.Slot(s.tail), after(s.tail, s.control(s.tail))
	}
	if s.fresh == counter {
		s.fresh = s.tail
	}
	if s.cur == counter {
		s.cur = s.tail
	}
	if slot.Tag&tagMore != 0 {
		return
	}
	if s.retired++; s.tail == s.sq.PI {
		s.holds.Clear()
	} else {
		s.holds.Retire(s.retired)
	}
	if syndrome != 0 || w.Flags().Signaled() {
		q.report(&mlx5.Completion{Syndrome: syndrome, WQEOpcode: w.Opcode(), Counter: counter, Len: length}, slot.ID, driver.Kind(slot.Tag))
	}
	if q.attrs.Draining && syndrome == 0 {
		q.checkDrained()
	}
}

// report puts the completion of the request that has just retired on the send CQ.
func (q *QP) report(c *mlx5.Completion, id uint64, kind driver.Kind) {
	s := q.sender
	c.QPN, c.UserIndex = q.num, q.life.Load()
	c.Private = [2]uint64{id, uint64(newReceipt(kind, s.tail, s.retired))}
	if c.Syndrome != 0 {
		c.Opcode = mlx5.CQESendError
	}
	if !q.sendCQ.push(*c) {
		q.overran = true
	}
}
