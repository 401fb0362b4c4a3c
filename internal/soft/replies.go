package soft

import (
	"slices"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/roce"
	"github.com/verbena-rdma/verbena/internal/soft/keys"
)

// A reply is a read or an atomic that the responder has accepted. A repeated
// request is served from here, so an atomic runs once and a repeated read
// cannot reach beyond the first.
type reply struct {
	// addr is a read's source, or an atomic's result.
	addr        uint64
	key, length uint32
	psn         roce.PSN
	msn         uint32
	atomic      bool
	// Of its packets, the present run began with first and has reached next, and
	// those before sent have gone out at some time.
	packets, first, next, sent uint32
}

const (
	// creditPatience is how long responses wait for a credit that may never come.
	creditPatience = 20 * time.Millisecond
	// notifyEvery spaces a QP's congestion notices.
	notifyEvery = 50 * time.Microsecond
)

func (q *QP) onRead(r *responder, h *roce.Header, traits roce.Traits) refusal {
	p := reply{addr: h.Addr, key: h.RKey, length: h.DMALen, psn: h.PSN, msn: (q.msn + 1) & 0xffffff}
	need, right := driver.RemoteRead, keys.RemoteRead
	if p.atomic = traits&roce.IsAtomic != 0; p.atomic {
		need, right, p.length = driver.RemoteAtomic, keys.RemoteAtomic, 8
	}
	switch {
	case q.attrs.Access&need == 0:
		return invalid("the QP allows no such reads or atomics")
	case p.atomic && p.addr%8 != 0:
		return invalid("the atomic's address is not a multiple of 8")
	case p.length > uint32(limits.MessageSize):
		return invalid("the read is longer than Limits.MessageSize")
	}
	full := len(q.replies) >= int(max(q.attrs.ResponderDepth, 1))
	if full && q.replies[0].sent < q.replies[0].packets {
		if q.flushReplies(r); q.attrs.State == driver.StateError || q.replies[0].sent < q.replies[0].packets {
			return invalid("more reads and atomics in flight than ResponderDepth")
		}
	}
	if p.length > 0 {
		var a keys.Access
		f := q.dev.keys.Open(&a, p.key, p.addr, uint64(p.length), right, q.user)
		if f != nil {
			return denied(f)
		}
		if h.MigReq {
			q.offer(&a, p.key)
		}
		if p.atomic {
			p.addr, f = a.Atomic(h.Opcode == roce.CompareSwap, h.Compare, h.Value)
		}
		if a.Close(); f != nil {
			return denied(f)
		}
	}
	if full {
		q.replies = slices.Delete(q.replies, 0, 1)
	}
	p.packets = packetsIn(uint64(p.length), q.mtu)
	q.replies = append(q.replies, p)
	q.recvPSN = q.recvPSN.Add(p.packets)
	// The reply acknowledges everything before it.
	r.replying, r.unacked, r.owed = true, false, owesNothing
	q.dev.progress.servedOneSided()
	return refusal{}
}

// replyAgain serves a repeated read, from psn on, or a repeated atomic.
func (q *QP) replyAgain(r *responder, psn roce.PSN) {
	for i := len(q.replies) - 1; i >= 0; i-- {
		p := &q.replies[i]
		if index := since(psn, p.psn); index < p.packets {
			if index <= p.sent {
				p.first, p.next, r.replying, r.credited = index, index, true, false
			}
			return
		}
	}
}

// flushReplies sends what it can of the replies, and reports whether that was all.
func (q *QP) flushReplies(r *responder) bool {
	if r.replying {
		out := burst{qp: q, path: q.path, budget: burstBytes}
		q.sendReplies(&out, r)
		out.end()
	}
	return !r.replying && q.attrs.State != driver.StateError
}

// respond sends the responder's packets, in the order of their PSNs.
func (q *QP) respond(out *burst) {
	r := q.responder
	if r.replying {
		if q.sendReplies(out, r); r.replying {
			return
		}
	}
	if r.owed == owesNothing {
		return
	}
	h := roce.Header{Opcode: roce.Ack, DestQP: q.attrs.DestQPN, PSN: previous(q.recvPSN), Syndrome: roce.SyndromeAck, MSN: q.msn}
	switch r.owed {
	case owesResume:
		h.Syndrome = syndromeResume
	case owesNAK:
		h.Syndrome, h.PSN = r.nak, q.recvPSN
	}
	if _, ok := out.packet(&h, 0); !ok {
		return
	}
	if r.owed == owesNAK {
		countNAK(&q.counters().NAKsSent, r.nak)
	}
	r.owed, r.unacked = owesNothing, false
}

func (q *QP) sendReplies(out *burst, r *responder) {
	for i := range q.replies {
		for p := &q.replies[i]; p.next < p.packets; {
			if !q.sendReply(out, r, p) {
				return
			}
		}
	}
	r.replying, r.credited = false, false
}

// sendReply sends the next packet of a reply.
func (q *QP) sendReply(out *burst, r *responder, p *reply) bool {
	h := roce.Header{
		Opcode: roce.AtomicAck, DestQP: q.attrs.DestQPN, PSN: p.psn.Add(p.next),
		Syndrome: roce.SyndromeAck, MSN: p.msn, Value: p.addr,
	}
	if q.kin && q.link.Lossy && p.next-p.first >= freeResponses(q.mtu) && (!r.credited || h.PSN.Sub(r.credit) >= 0) {
		q.watch()
		return false
	}
	size, off := 0, p.next*q.mtu
	if !p.atomic {
		h.Opcode = opcodeAt(mlx5.OpRead, p.next == p.first, p.next == p.packets-1)
		size = int(min(q.mtu, p.length-off))
	}
	payload, ok := out.packet(&h, size)
	if !ok {
		return false
	}
	repeat := p.next < p.sent
	if size > 0 {
		var a keys.Access
		f := q.dev.keys.Open(&a, p.key, p.addr, uint64(p.length), keys.RemoteRead, q.user)
		if f == nil {
			f = q.finish(&a, a.Read(payload, uint64(off), repeat))
		}
		if f != nil {
			out.cancel()
			return q.abortReply(out, r, p, f)
		}
	}
	if p.next++; repeat {
		q.counters().Resends++
	} else {
		p.sent = p.next
		q.traffic.bytesSent += uint64(size)
	}
	r.stalledAt = 0
	return true
}

// abortReply gives up a read whose key has stopped working.
func (q *QP) abortReply(out *burst, r *responder, p *reply, f *keys.Fault) bool {
	if p.sent == p.packets {
		// It was served in full, and its key may rightly have gone since. A stray
		// copy of the request must not break the connection.
		p.next = p.packets
		q.drop(&q.counters().Drops.Refused, f.Reason)
		return true
	}
	out.end()
	r.replying, q.recvPSN = false, p.psn.Add(p.next)
	q.breakReceiver(r, denied(f))
	return false
}

func (q *QP) onCredit(psn roce.PSN) {
	if r := q.responder; r != nil && r.replying && (!r.credited || psn.Sub(r.credit) > 0) {
		r.credit, r.credited = psn, true
	}
}

// notifyCongestion tells the peer that its packets carried the ECN mark.
func (q *QP) notifyCongestion() {
	r, now := q.needResponder(), q.dev.now()
	if r.notifiedAt != 0 && now-r.notifiedAt < notifyEvery {
		return
	}
	out := burst{qp: q, path: q.path, budget: burstBytes}
	if _, ok := out.packet(&roce.Header{Opcode: roce.CNP, DestQP: q.attrs.DestQPN}, 0); ok {
		r.notifiedAt = now
		q.counters().CNPsSent++
	}
	out.end()
}

// checkResponder runs the responder's timers, and returns when it next needs to.
func (q *QP) checkResponder(now time.Duration) time.Duration {
	r := q.responder
	if r.unacked {
		r.owe(owesAck)
	}
	if !r.replying || !q.link.Lossy {
		return never
	}
	if r.stalledAt == 0 {
		r.stalledAt = now
	} else if now-r.stalledAt >= creditPatience {
		if i := slices.IndexFunc(q.replies, func(p reply) bool { return p.next < p.packets }); i >= 0 {
			p := &q.replies[i]
			r.credit, r.credited = p.psn.Add(p.next+freeResponses(q.mtu)), true
		}
		r.stalledAt = now
	}
	return r.stalledAt + creditPatience
}
