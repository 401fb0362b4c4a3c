package soft

import (
	"container/heap"
	"sync"
	"sync/atomic"
	"time"
)

// checkEvery is how often a busy QP is looked at. The data path reads no clock:
// it leaves marks, and each tick puts a time to them.
const checkEvery = 500 * time.Microsecond

// never is later than any deadline.
const never = time.Duration(1<<63 - 1)

// timers holds one deadline for each QP that is waiting for something.
type timers struct {
	next atomic.Int64 // the earliest deadline

	mu  sync.Mutex
	qps deadlines
}

type deadlines []*QP

func (h deadlines) Len() int           { return len(h) }
func (h deadlines) Less(i, j int) bool { return h[i].timerAt < h[j].timerAt }

func (h deadlines) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].timerIndex, h[j].timerIndex = int32(i+1), int32(j+1)
}

func (h *deadlines) Push(x any) {
	q := x.(*QP)
	*h = append(*h, q)
	q.timerIndex = int32(len(*h))
}

func (h *deadlines) Pop() any {
	last := len(*h) - 1
	q := (*h)[last]
	(*h)[last], *h, q.timerIndex = nil, (*h)[:last], 0
	return q
}

func (t *timers) unlock() {
	next := never
	if len(t.qps) > 0 {
		next = t.qps[0].timerAt
	}
	t.next.Store(int64(next))
	t.mu.Unlock()
}

func (t *timers) cancel(q *QP) {
	t.mu.Lock()
	defer t.unlock()
	if q.timerIndex != 0 {
		heap.Remove(&t.qps, int(q.timerIndex-1))
	}
}

func (t *timers) popDue(now time.Duration) *QP {
	t.mu.Lock()
	defer t.unlock()
	if len(t.qps) == 0 || t.qps[0].timerAt > now {
		return nil
	}
	return heap.Pop(&t.qps).(*QP)
}

// schedule makes sure that q has a tick no later than at.
func (d *Device) schedule(q *QP, at time.Duration) {
	t := &d.timers
	t.mu.Lock()
	if q.timerIndex == 0 {
		q.timerAt = at
		heap.Push(&t.qps, q)
	} else if at < q.timerAt {
		q.timerAt = at
		heap.Fix(&t.qps, int(q.timerIndex-1))
	}
	t.unlock()
	d.wakeBefore(at)
}

// watch makes sure that a tick comes soon.
func (q *QP) watch() {
	if !q.watched {
		q.startWatching()
	}
}

func (q *QP) startWatching() {
	q.watched = true
	q.dev.schedule(q, q.dev.now()+checkEvery)
}

// runTimers gives each QP that is due its tick, and reports whether there were any.
func (d *Device) runTimers() bool {
	next := time.Duration(d.timers.next.Load())
	if next == never {
		return false
	}
	now := d.now()
	if now < next {
		return false
	}
	pooled := false
	for q := d.timers.popDue(now); q != nil; q = d.timers.popDue(now) {
		pooled = pooled || q.pooled
		q.tick(now)
	}
	if pooled {
		d.pool.Shrink()
	}
	return true
}

func (q *QP) tick(now time.Duration) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return
	}
	q.watched = false
	next := never
	if q.responder != nil {
		next = q.checkResponder(now)
	}
	if q.sender != nil {
		next = min(next, q.checkSender(now))
	}
	q.settle()
	if q.pooled {
		next = min(next, q.ageQueues(now))
	}
	if next != never {
		q.watched = q.watched || next <= now+checkEvery
		q.dev.schedule(q, next)
	}
}
