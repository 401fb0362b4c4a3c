package soft

import (
	"cmp"
	"errors"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/dca"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// PoolConfig describes the pool that pooled QPs borrow their queues from.
type PoolConfig struct {
	// Unit is the step by which the pool grows; 64 KiB by default.
	Unit int
	// Min is the free memory that the pool keeps; 1 MiB by default. If it is
	// negative the pool never shrinks.
	Min int
	// Max limits the pool; by default nothing does.
	Max int
	// Age is how long a drained queue keeps its pages; a second by default.
	Age time.Duration
}

func (d *Device) openPool(cfg PoolConfig) error {
	if cfg.Unit < 0 || cfg.Unit > 1<<30 || cfg.Age < 0 {
		return driver.Invalid("the pool's Unit (%d) must be from 0 to 1 GiB, and its Age (%v) cannot be negative", cfg.Unit, cfg.Age)
	}
	unit := roundUp(cmp.Or(cfg.Unit, 64<<10), dca.PageSize)
	d.age, d.poolMax = cmp.Or(cfg.Age, time.Second), -1
	if cfg.Max > 0 {
		d.poolMax = roundUp(cfg.Max, unit)
	}
	d.pool = dca.New(dca.Config{Unit: unit, Min: cmp.Or(cfg.Min, 1<<20), Max: d.poolMax}, mem.Map, mem.Unmap)
	return nil
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// PoolStats describes the pool of queue pages.
func (d *Device) PoolStats() dca.Stats { return d.pool.Stats() }

// WalkPool visits the pool's pages.
func (d *Device) WalkPool(visit func(dca.PageInfo) bool) { d.pool.Walk(visit) }

// A layout is the size in bytes of a queue's ring and of the records behind it.
type layout struct{ ring, records uint32 }

func pagesOf(n uint32) int { return roundUp(int(n), dca.PageSize) / dca.PageSize }

func (l layout) pages() int { return pagesOf(l.ring) + pagesOf(l.records) }

func (q *QP) sendLayout() layout {
	head := 2 // control and remote address; an atomic fits one block anyway
	if q.typ == driver.UD {
		head = 1 + mlx5.AVOctowords
	}
	each := mlx5.Blocks(head + max(q.caps.SendSGEs, mlx5.InlineOctowords(q.caps.Inline)))
	// At least a page, which holds the largest UMR; at most what 16 bits can count.
	blocks := min(max(ceilPow2(q.caps.SendDepth*each), 64), 1<<15)
	return layout{blocks * mlx5.BlockSize, blocks * mlx5.SlotSize}
}

func recvLayout(depth, sges int) layout {
	n := ceilPow2(depth)
	return layout{n * ceilPow2(sges) * mlx5.Octoword, n * 8}
}

func (q *QP) recvLayout() layout { return recvLayout(q.caps.RecvDepth, q.caps.RecvSGEs) }

// queueMemory is the pages of one queue: borrowed from the pool, or its own.
type queueMemory struct {
	borrowed dca.Buffer
	own      []byte
}

// acquire gets pages, from pool unless that is nil, and lays two rings over them.
func (m *queueMemory) acquire(l layout, pool *dca.Pool, owner dca.Owner, tag uint8) (ring, records mlx5.Ring, err error) {
	var pages []*mlx5.Page
	if pool != nil {
		err = pool.Attach(&m.borrowed, owner, tag, l.pages())
		pages = m.borrowed.Pages
	} else if m.own, err = mem.Map(l.pages() * dca.PageSize); err == nil {
		pages = make([]*mlx5.Page, l.pages())
		for i := range pages {
			pages[i] = (*mlx5.Page)(m.own[i*dca.PageSize:])
		}
	}
	if err != nil {
		return ring, records, err
	}
	split := pagesOf(l.ring)
	return mlx5.Ring{Pages: pages[:split], Size: l.ring}, mlx5.Ring{Pages: pages[split:], Size: l.records}, nil
}

func (m *queueMemory) release(pool *dca.Pool) {
	if m.own != nil {
		mem.Unmap(m.own)
		m.own = nil
		return
	}
	pool.Detach(&m.borrowed)
}

// acquire gets the memory of one of the QP's queues.
func (q *QP) acquire(m *queueMemory, l layout, owner dca.Owner) (ring, records mlx5.Ring, err error) {
	if !q.pooled {
		return m.acquire(l, nil, 0, 0)
	}
	d := q.dev
	ring, records, err = m.acquire(l, d.pool, owner, q.attaches)
	if errors.Is(err, dca.ErrFull) {
		return ring, records, d.poolLimit(driver.ErrPoolFull, d.poolMax+l.pages()*dca.PageSize)
	}
	if err == nil {
		q.attaches++
	}
	return ring, records, err
}

func (d *Device) poolLimit(cause error, asked int) error {
	return &driver.LimitError{Err: cause, Name: "the pool's Max", Limit: d.poolMax, Asked: asked}
}

// checkPool refuses a QP whose queues could never attach.
func (q *QP) checkPool() error {
	d := q.dev
	if need := max(q.sendLayout().pages(), q.recvLayout().pages()) * dca.PageSize; q.pooled && d.poolMax >= 0 && need > d.poolMax {
		return d.poolLimit(nil, need)
	}
	return nil
}

// ownQueues gives a QP that is not pooled its memory for life.
func (q *QP) ownQueues() error {
	if q.pooled {
		return nil
	}
	err := q.attachSender()
	if err == nil && q.caps.RecvDepth > 0 {
		if err = q.attachReceives(); err != nil {
			q.dropSender()
		}
	}
	return err
}

var (
	senders    = sync.Pool{New: func() any { return new(sender) }}
	recvQueues = sync.Pool{New: func() any { return new(recvQueue) }}
	responders = sync.Pool{New: func() any { return new(responder) }}
)

func (q *QP) attachSender() error {
	s := senders.Get().(*sender)
	ring, slots, err := q.acquire(&s.memory, q.sendLayout(), dca.SendQueue(q.num))
	if err != nil {
		senders.Put(s)
		return err
	}
	s.sq = mlx5.SendQueue{
		Ring: ring, Slots: slots, QPN: q.num, MaxSGE: mlx5.MaxOctowords, Mode: mlx5.SignalVerbs, PI: q.sendPI,
	}
	s.tail, s.retired, s.use, s.pipelined = q.sendPI, q.sendPosted, usage{}, false
	q.sender = s
	s.restart(q)
	return nil
}

func (q *QP) dropSender() {
	if s := q.sender; s != nil {
		s.restart(q)
		s.memory.release(q.dev.pool)
		q.sender = nil
		senders.Put(s)
	}
}

func (q *QP) attachReceives() (err error) {
	r := recvQueues.Get().(*recvQueue)
	if r.ring, r.ids, err = q.acquire(&r.memory, q.recvLayout(), dca.ReceiveQueue(q.num)); err != nil {
		recvQueues.Put(r)
		return err
	}
	r.stride, r.taken, r.use = ceilPow2(q.caps.RecvSGEs)*mlx5.Octoword, q.recvPosted, usage{}
	q.receives = r
	return nil
}

func (q *QP) dropReceives() {
	if r := q.receives; r != nil {
		r.holds.Clear()
		r.memory.release(q.dev.pool)
		q.receives = nil
		recvQueues.Put(r)
	}
}

func (q *QP) needResponder() *responder {
	if q.responder == nil {
		q.responder = responders.Get().(*responder)
	}
	if q.pooled {
		q.responder.use.seen = true
		q.watch()
	}
	return q.responder
}

func (q *QP) dropResponder() {
	r := q.responder
	*r = responder{done: r.done[:0], list: r.list}
	q.responder = nil
	responders.Put(r)
}

// returnPages frees a pooled QP's queues at once, when they have been flushed
// or reset. The pool shrinks at the next tick.
func (q *QP) returnPages() {
	if q.pooled && (q.sender != nil || q.receives != nil) {
		q.dropSender()
		q.dropReceives()
		q.watch()
	}
}

// A usage tells a tick how long something has been left alone, without making
// its users read the clock.
type usage struct {
	seen bool
	last time.Duration
}

// expiry returns when a drained thing will have aged, or never if it is not drained.
func (u *usage) expiry(now, age time.Duration, drained bool) time.Duration {
	if u.seen || !drained {
		u.seen, u.last = false, now
	}
	if !drained {
		return never
	}
	return u.last + age
}

// ageQueues gives back whatever a pooled QP has drained and left alone for long
// enough, and returns when to look again. It tests the live counters under the
// lock, so no post is in progress and nothing can be resent.
func (q *QP) ageQueues(now time.Duration) time.Duration {
	next := never
	aged := func(u *usage, drained bool) bool {
		if u.seen {
			next = min(next, now+checkEvery)
		}
		at := u.expiry(now, q.dev.age, drained)
		if at > now {
			next = min(next, at)
		}
		return at <= now
	}
	if s := q.sender; s != nil && aged(&s.use, s.tail == s.sq.PI) {
		q.dropSender()
	}
	r := q.responder
	holding := r != nil && r.holding
	if rq := q.receives; rq != nil && aged(&rq.use, rq.taken == q.recvPosted && !holding) {
		q.dropReceives()
	}
	if r != nil && aged(&r.use, r.idle()) {
		q.dropResponder()
	}
	return next
}
