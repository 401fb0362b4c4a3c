package soft

import (
	"encoding/binary"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/roce"
)

// recovery is the requester's state for what goes missing.
type recovery struct {
	// progressed is set when the peer moves the queue on; a tick turns it into heardAt.
	progressed bool
	heardAt    time.Duration
	timeouts   uint8
	probes     uint8

	rnrRetries uint8
	notReady   bool
	resumeAt   time.Duration
	// trial limits the sender to one packet, until the peer proves to be ready.
	trial bool

	// rewound says that the sender has gone back to the present una, at rewoundAt.
	rewound   bool
	rewoundAt time.Duration
	// pastGap is the newest response that skipped a missing one.
	pastGap roce.PSN

	// paced says that a long read is in flight, whose responses may reach credited.
	paced, creditDue bool
	credited         roce.PSN
}

const (
	// minTimeout is the shortest wait that counts against the retry budget. The
	// peer is a process, which may have to wait for a processor.
	minTimeout = 16 * time.Millisecond
	// slowProbe is the first wait before probing a peer whose pace is unknown,
	// or that was not asked to acknowledge.
	slowProbe = 10 * time.Millisecond

	infiniteRNRRetry = 7
)

// onResponse takes a packet from the peer's responder.
func (q *QP) onResponse(h *roce.Header, traits roce.Traits, payload []byte) {
	s := q.sender
	if s == nil || q.attrs.State == driver.StateRTR || since(h.PSN, s.una) >= since(s.high, s.una) {
		if s != nil && s.notReady && h.Syndrome == syndromeResume && traits&roce.IsAck != 0 && h.PSN == previous(s.una) {
			q.resume(false)
		} else if traits&roce.IsAck == 0 {
			q.counters().Drops.Duplicate++
		}
		return
	}
	positive := traits&roce.IsAck != 0 && h.Syndrome < roce.SyndromeRNR
	upTo := h.PSN
	if positive {
		upTo = upTo.Add(1)
	}
	if !q.acknowledge(upTo) {
		// The peer is past a read whose responses have not all come. Those behind
		// a gap rise until the peer starts over, so a fall is a new loss.
		again := h.PSN.Sub(s.pastGap) < 0
		if s.pastGap = h.PSN; !s.rewound || again {
			q.lost()
		}
		q.counters().Drops.OutOfOrder++
		return
	}
	switch {
	case positive:
	case traits&roce.IsAck != 0:
		q.onNAK(h.Syndrome)
	default:
		q.onData(h, traits, payload)
	}
}

// acknowledge completes the sends and writes before psn. It returns false if a
// read or an atomic, which only its own responses complete, is in the way.
func (q *QP) acknowledge(psn roce.PSN) bool {
	s := q.sender
	want := since(psn, s.una)
	if want == 0 {
		return true
	}
	// n counts the packets acknowledged, from the start of the oldest WQE.
	before := since(s.una, roce.PSN(s.sq.Slot(s.tail).PSN))
	n, want := uint32(0), want+before
	for n < want {
		w, packets := s.control(s.tail), s.sq.Slot(s.tail).Packets
		if answersWithData(w.Opcode()) {
			break
		}
		if n += packets; n > want {
			n = want
		} else if w.Flags().Signaled() || n == want {
			q.complete(0, 0)
		} else {
			s.tail = after(s.tail, w)
			s.retired++
		}
	}
	if n > before {
		s.holds.Retire(s.retired)
		q.advance(n - before)
	}
	return n == want
}

// advance moves una on by n packets, whose WQEs have been completed if they ended.
func (q *QP) advance(n uint32) {
	s := q.sender
	overtaken := since(s.next, s.una) < n
	if w := &s.window; w.size != 0 {
		if w.timing && since(w.timedPSN, s.una) < n {
			w.endTiming(q.dev.now())
		}
		w.grow(n, since(s.high, s.una)+n)
	}
	s.una = s.una.Add(n)
	s.progressed, s.rewound, s.notReady, s.trial, s.rnrRetries = true, false, false, false, 0
	if overtaken {
		s.seek(s.una)
	}
	q.watch()
}

// onData takes the read response or atomic acknowledgement that is due.
func (q *QP) onData(h *roce.Header, traits roce.Traits, payload []byte) {
	s := q.sender
	w, slot := s.sq.Ring.WQE(s.tail, &s.scratch), s.sq.Slot(s.tail)
	var t mlx5.Transfer
	w.Transfer(&t, false)
	index := since(h.PSN, roce.PSN(slot.PSN))
	off, last := uint64(index)*uint64(q.mtu), index == slot.Packets-1

	// A response's place decides what it is: rxe opens a repeated read with a middle packet.
	switch op := w.Opcode(); {
	case op.IsAtomic() && traits&roce.IsAtomicAck != 0:
		payload = binary.NativeEndian.AppendUint64(s.word[:0], h.Value)
	case op != mlx5.OpRead || traits&roce.IsReadResponse == 0:
		q.fail(mlx5.BadResponse, "the response does not fit the request")
		return
	case uint64(len(payload)) != min(uint64(q.mtu), t.Len-off):
		q.fail(mlx5.BadResponse, "a read response has the wrong length; the two path MTUs may differ")
		return
	}
	if f := q.scatter(t.Data, payload, off, last, q.user, &s.carry); f != nil {
		q.fail(mlx5.LocalProtection, f.Reason)
		return
	}
	q.traffic.bytesReceived += uint64(len(payload))
	if last {
		q.complete(0, uint32(t.Len))
	}
	q.advance(1)
	if s.paced = s.paced && s.reads > 0; s.paced && q.kin {
		limit := s.window.limit()
		s.creditDue = s.credited.Sub(s.una) <= int32(limit/2) && s.credited.Sub(s.high) < 0
	}
}

// sendCredit lets a software adapter's responses to a long read run a window
// ahead. Nothing else would slow them, since responses are not acknowledged.
func (q *QP) sendCredit(out *burst) {
	s := q.sender
	h := roce.Header{Opcode: roce.ReadCredit, DestQP: q.attrs.DestQPN, PSN: s.una.Add(s.window.limit())}
	if _, ok := out.packet(&h, 0); ok {
		s.credited, s.creditDue = h.PSN, false
	}
}

// onNAK takes a negative acknowledgement of the packet at una.
func (q *QP) onNAK(syndrome uint8) {
	s := q.sender
	countNAK(&q.counters().NAKsReceived, syndrome)
	switch syndrome {
	case roce.NakSequence:
		q.lost()
	case roce.NakInvalidRequest:
		q.fail(mlx5.RemoteInvalidRequest, "longer than the peer's receive, misaligned, or not enabled there")
	case roce.NakRemoteAccess:
		q.fail(mlx5.RemoteAccess, "the peer refused the key, the range or the right")
	case roce.NakRemoteOperation:
		q.fail(mlx5.RemoteOperation, "the peer could not complete the request")
	default:
		switch {
		case syndrome&0xe0 != roce.SyndromeRNR:
			q.fail(mlx5.BadResponse, "unknown NAK code")
		case s.notReady:
		case q.attrs.RNRRetry != infiniteRNRRetry && s.rnrRetries >= q.attrs.RNRRetry:
			q.fail(mlx5.RNRRetriesExceeded, "the peer has no receive posted")
		default:
			s.rnrRetries++
			s.notReady, s.progressed, s.resumeAt = true, true, q.dev.now()+roce.RNRDelay(syndrome&0x1f)
			q.dev.schedule(q, s.resumeAt)
		}
	}
}

func countNAK(c *driver.NAKs, syndrome uint8) {
	switch syndrome {
	case roce.NakSequence:
		c.Sequence++
	case roce.NakInvalidRequest:
		c.InvalidRequest++
	case roce.NakRemoteAccess:
		c.Access++
	case roce.NakRemoteOperation:
		c.Operation++
	default:
		c.NotReady++
	}
}

// resume ends the wait for the peer to post a receive.
func (q *QP) resume(trial bool) {
	s := q.sender
	s.notReady, s.trial, s.progressed = false, trial, true
	s.rewind()
	q.watch()
}

// lost resends from una, unless news of that resend cannot have come back yet.
// It spends no retry: the timeout bounds how long una may stand still.
func (q *QP) lost() {
	s, now := q.sender, q.dev.now()
	if s.notReady || s.rewound && now-s.rewoundAt < s.window.rtt/4 {
		return
	}
	s.window.cut(since(s.high, s.una))
	s.rewound, s.rewoundAt = true, now
	s.rewind()
}

func (s *sender) rewind() {
	s.seek(s.una)
	s.unasked, s.credited, s.creditDue = 0, s.una, false
}

// checkSender runs the requester's timers, and returns when it next needs to.
func (q *QP) checkSender(now time.Duration) time.Duration {
	s := q.sender
	if q.typ != driver.RC {
		return q.checkUnreliable(now)
	}
	if s.notReady {
		if now < s.resumeAt {
			return s.resumeAt
		}
		q.resume(true)
	}
	if s.progressed {
		s.progressed, s.heardAt, s.timeouts, s.probes = false, now, 0, 0
		return now + checkEvery
	}
	// Waiting for room on a path that moves is no silence of the peer's. Nor is it
	// an answer: every resend of a long message waits, and its retry stays spent.
	if q.backlogged && q.dev.backlog.stalledFor(q.path, now) < minTimeout {
		s.heardAt = now
		return now + checkEvery
	}
	if s.tail == s.fresh {
		return never
	}

	timeoutAt := never
	if q.attrs.Timeout != 0 {
		timeoutAt = s.heardAt + max(roce.AckTimeout(q.attrs.Timeout), minTimeout)
	}
	if now >= timeoutAt {
		q.counters().Timeouts++
		if s.timeouts >= q.attrs.RetryCount {
			q.fail(mlx5.RetriesExceeded, "no acknowledgement")
			return never
		}
		s.timeouts++
		s.heardAt = now
		s.window.collapse()
		s.rewind()
		return now + checkEvery
	}
	if now >= q.probeAt() {
		q.probe()
	}
	return min(timeoutAt, max(q.probeAt(), now+checkEvery))
}

// probeAt is when to suspect that the last packet or its answer was lost. A
// probe comes long before the timeout, and is free.
func (q *QP) probeAt() time.Duration {
	s := q.sender
	if !q.link.Lossy || q.attrs.RetryCount == 0 || s.una == s.high || s.probes > 20 {
		return never
	}
	wait := max(2*s.window.rtt, checkEvery)
	if s.window.rtt == 0 || s.unasked > 0 || !q.kin {
		wait += slowProbe
	}
	return s.heardAt + wait<<s.probes
}

func (q *QP) probe() {
	s := q.sender
	// A software adapter answers a repeat of the last packet with an ACK or a
	// NAK. Others send each NAK once, so if that was lost only a resend helps.
	if s.reads > 0 || s.next == s.una || s.probes > 0 && !q.kin {
		s.rewind()
	} else {
		s.seek(previous(s.next))
	}
	s.mustAsk, s.rewound = true, false
	s.probes++
}
