package soft

import (
	"cmp"
	"io"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// An SRQ is a shared receive queue. A WQE's room is free once a message claims it.
type SRQ struct {
	pd          *PD
	owner       any
	depth, sges int
	parent

	mu     sync.Mutex
	queue  recvQueue
	posted uint32
	limit  int
	closed bool
	// filling are the claimed WQEs whose messages have not ended, oldest first.
	filling []uint32
}

// NewSRQ implements driver.PD.
func (p *PD) NewSRQ(cfg driver.SRQConfig) (driver.SRQ, error) {
	if cfg.Depth == 0 {
		return nil, driver.Invalid("an SRQ's depth must be at least 1")
	}
	err := cmp.Or(
		driver.CheckLimit("Limits.SRQDepth", limits.SRQDepth, cfg.Depth),
		driver.CheckLimit("Limits.SGEs", limits.SGEs, cfg.SGEs),
	)
	if err != nil {
		return nil, err
	}
	s := &SRQ{pd: p, owner: cfg.Owner, depth: cfg.Depth, sges: max(cfg.SGEs, 1)}
	r := &s.queue
	r.stride = ceilPow2(s.sges) * mlx5.Octoword
	err = p.dev.create(srqs, func() (_ io.Closer, err error) {
		r.ring, r.ids, err = r.memory.acquire(recvLayout(s.depth, s.sges), nil, 0, 0)
		return s, err
	}, &p.parent)
	if err != nil {
		return nil, err
	}
	return s, nil
}

// PostRecv implements driver.SRQ.
func (s *SRQ) PostRecv(receives []driver.Receive) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return 0, driver.ErrClosed
	}
	n, err := s.queue.post(receives, s.posted, s.depth-s.pending(), s.depth, s.sges)
	s.posted += uint32(n)
	if err != nil {
		s.retire()
	}
	return n, err
}

func (s *SRQ) pending() int { return int(s.posted - s.queue.taken) }

func (s *SRQ) take(r *responder) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pending() == 0 {
		return false
	}
	s.queue.take(&r.receive)
	r.list = append(r.list[:0], r.receive.list...)
	r.receive.list = r.list
	s.filling = append(s.filling, r.receive.seq)
	if s.pending() < s.limit {
		s.limit = 0
		s.pd.dev.event(driver.EventSRQLimit, s.owner)
	}
	return true
}

func (s *SRQ) finish(seq uint32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := slices.Index(s.filling, seq); i >= 0 {
		s.filling = slices.Delete(s.filling, i, i+1)
	}
	s.retire()
}

func (s *SRQ) retire() {
	switch holds := &s.queue.holds; {
	case len(s.filling) > 0:
		holds.Retire(s.filling[0])
	case s.pending() > 0:
		holds.Retire(s.queue.taken)
	default:
		holds.Clear()
	}
}

// SetLimit implements driver.SRQ.
func (s *SRQ) SetLimit(n int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return driver.ErrClosed
	}
	err := driver.CheckLimit("the SRQ's depth", s.depth, n)
	if err == nil {
		s.limit = n
	}
	return err
}

// Query implements driver.SRQ.
func (s *SRQ) Query() (depth, sges, limit int, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		err = driver.ErrClosed
	}
	return s.depth, s.sges, s.limit, err
}

// Close implements driver.SRQ.
func (s *SRQ) Close() error {
	d := s.pd.dev
	if first, err := d.retire(&s.parent); !first {
		return err
	}
	s.mu.Lock()
	s.closed, s.posted = true, s.queue.taken
	s.queue.holds.Clear()
	s.queue.memory.release(nil)
	s.mu.Unlock()
	d.destroy(srqs, s, &s.pd.parent)
	return nil
}
