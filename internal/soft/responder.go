package soft

import (
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/roce"
	"github.com/verbena-rdma/verbena/internal/soft/keys"
)

// A responder is the state of the messages that a QP is receiving.
type responder struct {
	// message is IsSend or IsWrite between a message's first and last packets.
	message roce.Traits
	offset  uint64
	// The target of a write.
	addr, length uint64
	key          uint32
	carry        keys.Carry

	holding bool
	receive receive
	list    []byte // a copy of a shared queue's WQE
	done    []mlx5.Completion
	grh     [driver.GRHSize]byte

	owed    debt
	nak     uint8 // the syndrome that owesNAK stands for
	unacked bool  // packets have come that did not ask for an acknowledgement
	starved bool  // the last NAK was for lack of a receive
	// gap says that recvPSN has been NAKed, and pastGap is the newest packet since.
	gap     bool
	pastGap roce.PSN

	replying bool // some of the QP's replies have packets to send
	// Responses before credit may be sent; stalledAt is when they ran out.
	credit    roce.PSN
	credited  bool
	stalledAt time.Duration

	notifiedAt time.Duration

	use      usage
	arrivals [64]arrival
}

// A debt is the acknowledgement that a responder has yet to send. Each covers those below it.
type debt uint8

const (
	owesNothing debt = iota
	owesAck
	owesResume // an ACK that says a receive has been posted
	owesNAK
)

// syndromeResume is an ACK whose credit count is one.
const syndromeResume = 0x01

func (r *responder) owe(d debt) { r.owed = max(r.owed, d) }

func (r *responder) oweNAK(syndrome uint8, psn roce.PSN) {
	r.owed, r.nak, r.gap, r.pastGap = owesNAK, syndrome, true, psn
}

func (r *responder) idle() bool {
	return r.message == 0 && !r.holding && r.owed == owesNothing && !r.unacked && !r.replying
}

// A refusal is why a request cannot be served.
type refusal struct {
	nak uint8
	// syndrome fails the receive, if one is held.
	syndrome mlx5.Syndrome
	reason   string
}

var (
	notReady = refusal{nak: roce.SyndromeRNR, reason: "no receive is posted"}
	tooLong  = refusal{roce.NakInvalidRequest, mlx5.LocalLength, "the message is longer than the receive"}
)

func invalid(reason string) refusal {
	return refusal{roce.NakInvalidRequest, mlx5.RemoteInvalidRequest, reason}
}

func denied(f *keys.Fault) refusal { return refusal{roce.NakRemoteAccess, mlx5.LocalAccess, f.Reason} }

// onRequest takes a packet from the peer's requester.
func (q *QP) onRequest(h *roce.Header, traits roce.Traits, payload []byte) {
	r := q.needResponder()
	if h.PSN != q.recvPSN || q.typ == driver.UC {
		if !q.sequence(r, h, traits) {
			return
		}
	}
	no := q.execute(r, h, traits, payload)
	if no.nak != 0 {
		q.refuse(r, h, no)
		return
	}
	if traits&roce.Ends != 0 {
		r.message, q.msn = 0, (q.msn+1)&0xffffff
	}
	if r.gap {
		// The packet that a NAK asked for has come, so the NAK is out of date.
		r.gap, r.starved, r.owed = false, false, min(r.owed, owesAck)
	}
	if traits&(roce.IsRead|roce.IsAtomic) != 0 {
		return // the reply acknowledges it
	}
	q.recvPSN = q.recvPSN.Add(1)
	q.traffic.bytesReceived += uint64(len(payload))
	switch {
	case q.typ == driver.UC:
	case h.AckReq:
		r.owe(owesAck)
	default:
		r.unacked = true
		q.watch()
	}
}

// sequence deals with a packet that may be out of turn, and reports whether to execute it.
func (q *QP) sequence(r *responder, h *roce.Header, traits roce.Traits) bool {
	if q.typ == driver.UC {
		// Nothing is resent: a gap loses the message, and the next one starts afresh.
		if traits&roce.Starts != 0 {
			r.message, q.recvPSN = 0, h.PSN
		} else if h.PSN != q.recvPSN || r.message == 0 {
			r.message = 0
			q.drop(&q.counters().Drops.OutOfOrder, "a packet of its message is missing")
			return false
		}
		return true
	}
	if h.PSN.Sub(q.recvPSN) < 0 {
		q.counters().Drops.Duplicate++
		if traits&(roce.IsRead|roce.IsAtomic) != 0 {
			q.replyAgain(r, h.PSN)
		} else {
			r.owe(owesAck)
		}
		return false
	}
	// One NAK serves all that was sent behind the missing packet. PSNs rise until
	// the peer starts over or probes, so a fall means that it needs another.
	q.drop(&q.counters().Drops.OutOfOrder, "an earlier packet is missing")
	if step := h.PSN.Sub(r.pastGap); !r.gap || step < 0 || step == 0 && h.AckReq {
		if r.owed != owesNAK {
			r.oweNAK(roce.NakSequence, h.PSN)
		}
	}
	r.pastGap = h.PSN
	return false
}

// execute carries out the packet that is due.
func (q *QP) execute(r *responder, h *roce.Header, traits roce.Traits, payload []byte) refusal {
	kind := traits & (roce.IsSend | roce.IsWrite)
	switch starts := traits&roce.Starts != 0; {
	case starts && r.message != 0, !starts && r.message != kind:
		return invalid("the packet does not continue the message in progress")
	case len(payload) > int(q.mtu), traits&roce.Ends == 0 && len(payload) != int(q.mtu), !starts && len(payload) == 0:
		return invalid("the packet has the wrong length; the two path MTUs may differ")
	case kind == roce.IsSend:
		return q.onSend(r, h, traits, payload)
	case kind == roce.IsWrite:
		return q.onWrite(r, h, traits, payload)
	default:
		return q.onRead(r, h, traits)
	}
}

// receiver is who the keys of receives must belong to.
func (q *QP) receiver() keys.User {
	if q.srq != nil {
		return keys.User{PD: q.srq.pd.num, QPN: q.num}
	}
	return q.user
}

// store puts part of a message into the receive that the responder holds.
func (q *QP) store(r *responder, payload []byte, last bool) refusal {
	list, user := r.receive.list, q.receiver()
	var f *keys.Fault
	if r.offset == 0 {
		if r.length = min(mlx5.ListLen(list), uint64(limits.MessageSize)); len(list) > mlx5.Octoword {
			f = q.checkList(list, keys.LocalWrite, user)
		}
	}
	if r.offset+uint64(len(payload)) > r.length {
		return tooLong
	}
	if f == nil {
		f = q.scatter(list, payload, r.offset, last, user, &r.carry)
	}
	if f != nil {
		return refusal{roce.NakRemoteOperation, mlx5.LocalProtection, f.Reason}
	}
	r.offset += uint64(len(payload))
	return refusal{}
}

func (q *QP) onSend(r *responder, h *roce.Header, traits roce.Traits, payload []byte) refusal {
	if traits&roce.Starts != 0 {
		if !q.claim(r) {
			return notReady
		}
		r.offset = 0
	}
	last := traits&roce.Ends != 0
	if no := q.store(r, payload, last); no.nak != 0 {
		return no
	}
	if !last {
		r.message = roce.IsSend
		return refusal{}
	}
	op, imm := mlx5.CQERecvSend, uint32(0)
	switch {
	case traits&roce.HasImm != 0:
		op, imm = mlx5.CQERecvSendImm, h.Imm
	case traits&roce.HasIETH != 0:
		if f := q.dev.keys.InvalidateRemote(h.Imm, q.user); f != nil {
			r.offset -= uint64(len(payload)) // refuse may ask for this packet again
			return denied(f)
		}
		op, imm = mlx5.CQERecvSendInvalidate, h.Imm
	}
	c := q.received(r, op, uint32(r.offset))
	c.Imm, c.Solicited = imm, h.Solicited
	return refusal{}
}

func (q *QP) onWrite(r *responder, h *roce.Header, traits roce.Traits, payload []byte) refusal {
	if traits&roce.Starts != 0 {
		r.addr, r.key, r.length, r.offset = h.Addr, h.RKey, uint64(h.DMALen), 0
	}
	end, last := r.offset+uint64(len(payload)), traits&roce.Ends != 0
	switch {
	case q.attrs.Access&driver.RemoteWrite == 0:
		return invalid("the QP allows no remote writes")
	case end > r.length || last != (end == r.length):
		return invalid("the write's packets do not add up to its length")
	case traits&roce.HasImm != 0 && !q.claim(r):
		return notReady
	}
	if r.length > 0 {
		var a keys.Access
		if f := q.dev.keys.Open(&a, r.key, r.addr, r.length, keys.RemoteWrite, q.user); f != nil {
			return denied(f)
		}
		if h.MigReq {
			q.offer(&a, r.key)
		}
		if f := q.finish(&a, a.Write(payload, r.offset, &r.carry)); f != nil {
			return denied(f)
		}
	}
	r.message, r.offset = roce.IsWrite, end
	if traits&roce.HasImm != 0 {
		c := q.received(r, mlx5.CQERecvWriteImm, uint32(r.length))
		c.Imm, c.Solicited = h.Imm, h.Solicited
	} else if last {
		q.dev.progress.servedOneSided()
	}
	return refusal{}
}

// refuse answers a request that execute turned down.
func (q *QP) refuse(r *responder, h *roce.Header, no refusal) {
	switch {
	case q.typ == driver.UC:
		q.refuseUnreliable(r, no)
	case no == notReady:
		q.drop(&q.counters().Drops.NoReceive, no.reason)
		r.starved = true
		r.oweNAK(roce.SyndromeRNR|q.attrs.MinRNRTimer, h.PSN)
	case q.flushReplies(r):
		q.breakReceiver(r, no)
	case q.attrs.State != driver.StateError:
		// Earlier reads must finish first, so have the peer send this again.
		r.oweNAK(roce.NakSequence, h.PSN)
	}
}

// refuseUnreliable drops a UC or UD message. Only a fault in the receive itself is reported.
func (q *QP) refuseUnreliable(r *responder, no refusal) {
	r.message = 0
	switch {
	case no == notReady:
		q.drop(&q.counters().Drops.NoReceive, no.reason)
	case no.syndrome == mlx5.LocalLength || no.syndrome == mlx5.LocalProtection:
		q.breakReceiver(r, no)
	default:
		q.drop(&q.counters().Drops.Refused, no.reason)
	}
}

// breakReceiver reports a fatal request, by the receive that it took or else by
// an event, and moves the QP to the error state.
func (q *QP) breakReceiver(r *responder, no refusal) {
	if q.typ == driver.RC {
		q.fatalNAK = no.nak
		r.oweNAK(no.nak, q.recvPSN)
	}
	q.recordFailure(no.reason, 0)
	q.dev.refused("request from the peer", no.reason, "qp", q.num)
	switch {
	case r.holding:
		q.failReceive(r, no.syndrome)
	case no.nak == roce.NakRemoteAccess:
		q.dev.event(driver.EventQPAccessError, q.owner)
	case no.nak == roce.NakInvalidRequest:
		q.dev.event(driver.EventQPInvalidRequest, q.owner)
	default:
		q.dev.event(driver.EventQPFatal, q.owner)
	}
	q.enterError()
}
