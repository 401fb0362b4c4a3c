package soft

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// A recvQueue is a ring of receive WQEs, a QP's own or a shared one.
type recvQueue struct {
	memory    queueMemory
	ring, ids mlx5.Ring
	stride    uint32
	taken     uint32 // WQEs that messages have claimed
	holds     driver.Holds
	use       usage
}

// A receive is a claimed receive WQE.
type receive struct {
	id   uint64
	seq  uint32
	list []byte
}

// post writes receives from number seq on, as far as there is room.
func (r *recvQueue) post(receives []driver.Receive, seq uint32, room, depth, sges int) (n int, err error) {
	for n < len(receives) {
		if run := r.postRun(receives[n:max(n, min(len(receives), room))], seq+uint32(n), sges); run > 0 {
			n += run
			continue
		}
		w, at := &receives[n], seq+uint32(n)
		if _, err := driver.CheckReceive(sges, w); err != nil {
			return n, err
		}
		if n >= room {
			return n, queueFull("RecvDepth", depth)
		}
		if !r.holds.AddSpans(&w.Local, w.More, at) {
			return n, errRegionClosed
		}
		if rest := putSpans(r.ring.From(at * r.stride)[:r.stride], &w.Local, w.More); len(rest) > 0 {
			mlx5.SGE{Key: mlx5.EndOfList}.Put(rest)
		}
		*r.id(at) = w.ID
		n++
	}
	return n, nil
}

// postRun writes the leading receives that are one span each of one region, as
// nearly all are, and returns their number.
func (r *recvQueue) postRun(receives []driver.Receive, seq uint32, sges int) int {
	if len(receives) == 0 || sges == 0 {
		return 0
	}
	region, next := receives[0].Local.Mem, seq
	for i := range receives {
		w := &receives[i]
		if len(w.More) != 0 || w.Local.Mem != region || uint(w.Local.Len-1) >= driver.MaxMessage {
			break
		}
		sgeOf(&w.Local).Put(r.entry(next, 0))
		if r.stride > mlx5.Octoword {
			mlx5.SGE{Key: mlx5.EndOfList}.Put(r.entry(next, mlx5.Octoword))
		}
		*r.id(next) = w.ID
		next++
	}
	if next == seq || !r.holds.Add(region, next-1) {
		return 0
	}
	return int(next - seq)
}

// entry returns the data segment at an offset in a WQE.
func (r *recvQueue) entry(seq, offset uint32) []byte {
	return mlx5.At[[mlx5.Octoword]byte](&r.ring, seq*r.stride+offset)[:]
}

func (r *recvQueue) id(seq uint32) *uint64 { return mlx5.At[uint64](&r.ids, seq*8) }

// take claims the oldest WQE. Its list points into the ring.
func (r *recvQueue) take(w *receive) {
	w.seq, w.id = r.taken, *r.id(r.taken)
	w.list = mlx5.ReceiveList(r.ring.From(r.taken * r.stride)[:r.stride])
	r.taken++
}

// PostRecv implements driver.QP.
func (q *QP) PostRecv(receives []driver.Receive) (n int, err error) {
	if len(receives) == 0 {
		return 0, nil
	}
	q.mu.Lock()
	if q.receives == nil || q.attrs.State == driver.StateReset {
		if err := q.prepareReceives(); err != nil {
			q.mu.Unlock()
			return 0, err
		}
	}
	rq, r := q.receives, q.responder
	room := q.caps.RecvDepth - int(q.recvPosted-q.recvPolled.Load())
	n, err = rq.post(receives, q.recvPosted, room, q.caps.RecvDepth, q.caps.RecvSGEs)
	q.recvPosted += uint32(n)
	if err != nil && rq.taken == q.recvPosted && (r == nil || !r.holding) {
		rq.holds.Clear()
	}
	if q.pooled {
		rq.use.seen = true
		q.watch()
	}
	if q.attrs.State == driver.StateError {
		q.flushReceives()
		q.settle()
	} else if r != nil && r.starved && n > 0 && q.kin {
		r.starved = false
		r.owe(owesResume)
		q.settle()
	}
	q.mu.Unlock()
	return n, err
}

func (q *QP) prepareReceives() error {
	switch {
	case q.srq != nil && !q.closed:
		return driver.Invalid("the QP takes its receives from an SRQ")
	case q.attrs.State == driver.StateReset:
		return q.wrongState("receive")
	case q.caps.RecvDepth == 0:
		return queueFull("RecvDepth", 0)
	}
	return q.attachReceives()
}

// claim makes sure that the responder holds a receive, if any is posted.
func (q *QP) claim(r *responder) bool {
	switch rq := q.receives; {
	case r.holding:
	case q.srq != nil:
		r.holding = q.srq.take(r)
	case rq != nil && rq.taken != q.recvPosted:
		rq.take(&r.receive)
		r.holding = true
	}
	return r.holding
}

// received finishes the receive that the responder holds, and returns its
// completion for the caller to fill in. showReceived puts it on the CQ.
func (q *QP) received(r *responder, op mlx5.CQEOpcode, length uint32) *mlx5.Completion {
	w, kind := &r.receive, driver.KindReceive
	if op == mlx5.CQERecvWriteImm {
		kind = driver.KindReceiveWriteImm
	}
	r.holding = false
	if q.srq != nil {
		q.srq.finish(w.seq)
	} else {
		q.retireReceives()
	}
	r.done = append(r.done, mlx5.Completion{})
	c := &r.done[len(r.done)-1]
	c.Opcode, c.Len, c.Counter = op, length, uint16(w.seq)
	c.QPN, c.UserIndex, c.SourceQPN = q.num, q.life.Load(), q.attrs.DestQPN
	c.Private[0], c.Private[1] = w.id, uint64(newReceipt(kind, 0, w.seq+1))
	return c
}

// retireReceives lets go of the memory of the QP's own receives that have been taken.
func (q *QP) retireReceives() {
	if rq := q.receives; rq.taken == q.recvPosted {
		rq.holds.Clear()
		rq.use.seen = true
	} else {
		rq.holds.Retire(rq.taken)
	}
}

func (q *QP) failReceive(r *responder, syndrome mlx5.Syndrome) {
	q.received(r, mlx5.CQERecvError, 0).Syndrome = syndrome
}

func (q *QP) showReceived() {
	if r := q.responder; r != nil && len(r.done) > 0 {
		q.pushReceived(r)
	}
}

func (q *QP) pushReceived(r *responder) {
	if !q.recvCQ.push(r.done...) {
		q.overran = true
	}
	r.done = r.done[:0]
}

func (q *QP) flushReceives() {
	if q.responder == nil && q.receives == nil {
		return
	}
	r := q.needResponder()
	r.message = 0
	// What is left on a shared queue belongs to the other QPs.
	for r.holding || q.srq == nil && q.claim(r) {
		q.failReceive(r, mlx5.Flushed)
		q.showReceived()
	}
}
