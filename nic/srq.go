//go:build linux && (amd64 || arm64)

package nic

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/nic/internal/abi"
)

// An srq's receives complete in any order, so each has holds of its own.
type srq struct {
	object
	poster
	maxSGEs int
	wrs     []abi.RecvWR
	slots   []sharedSlot
	free    []uint32
	// mayHaveLost lets the slots grow once more.
	mayHaveLost bool
}

type sharedSlot struct {
	id    uint64
	holds []*driver.Memory
}

func (s *sharedSlot) hold(span *driver.Span) bool {
	if span.Mem == nil || span.Len == 0 {
		return true
	}
	if !span.Mem.Hold() {
		return false
	}
	s.holds = append(s.holds, span.Mem)
	return true
}

func (s *sharedSlot) drop() {
	for _, m := range s.holds {
		m.Drop()
	}
	clear(s.holds)
	s.holds = s.holds[:0]
}

func (p *pd) NewSRQ(cfg driver.SRQConfig) (driver.SRQ, error) {
	d, s := p.dev, new(srq)
	if !d.attrs.Features.SRQ {
		return nil, d.unsupported("shared receive queues")
	}
	if err := firstError(
		driver.CheckLimit("Limits.SRQDepth", d.attrs.Limits.SRQDepth, cfg.Depth),
		driver.CheckLimit("Limits.SGEs", d.srqSGEs, cfg.SGEs),
	); err != nil {
		return nil, err
	}
	return made[driver.SRQ](s, d.create(&s.object, kindSRQ, func() error {
		init := abi.SRQInit{Attr: abi.SRQAttr{Depth: uint32(cfg.Depth), SGEs: uint32(cfg.SGEs)}}
		c, err := abi.Verbs.CreateSRQ.New(p.c, abi.Ref(&init))
		if err != nil {
			return d.noMemory("an SRQ", 0, err)
		}
		s.init(d, c, cfg)
		d.route(c, eventTarget{dev: d, owner: cfg.Owner})
		return nil
	}, s.release, &p.object))
}

func (s *srq) init(d *device, c uintptr, cfg driver.SRQConfig) {
	s.id, s.c, s.post, s.limit, s.depth = d.queueIDs.Add(1), c, d.ctx.PostSRQRecv, "SRQConfig.Depth", cfg.Depth
	s.maxSGEs = cfg.SGEs
	s.wrs, s.sges = make([]abi.RecvWR, cfg.Depth), make([]abi.SGE, 0, cfg.Depth*cfg.SGEs)
	s.grow()
}

// grow adds as many slots as the queue is deep. More are needed only after a QP
// was closed or reset with completions unpolled, which the provider discards.
func (s *srq) grow() {
	holds := make([]*driver.Memory, s.depth*s.maxSGEs)
	for i := range s.depth {
		s.free = append(s.free, uint32(len(s.slots)))
		s.slots = append(s.slots, sharedSlot{holds: holds[i*s.maxSGEs:][:0:s.maxSGEs]})
	}
}

func (s *srq) release() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.dev.destroyRouted(abi.Verbs.DestroySRQ, s.c); err != nil {
		return s.dev.failed("freeing an SRQ", err)
	}
	s.c = 0
	for i := range s.slots {
		s.slots[i].drop()
	}
	return nil
}

func (s *srq) PostRecv(receives []driver.Receive) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.c == 0 {
		return 0, driver.ErrClosed
	}
	if len(s.free) < min(len(receives), s.depth) && s.mayHaveLost {
		s.mayHaveLost = false
		s.grow()
	}
	chained, err := s.chainReceives(s.wrs[:min(len(s.free), s.depth)], receives, s.maxSGEs, s.track)
	n, err := s.submitReceives(s.dev.adapter, s.wrs[:chained], err)
	for _, refused := range s.wrs[n:chained] {
		s.untrack(uint32(refused.ID))
	}
	return n, err
}

func (s *srq) track(_ int, r *driver.Receive) (uint32, bool) {
	ticket := s.free[len(s.free)-1]
	s.free = s.free[:len(s.free)-1]
	slot := &s.slots[ticket]
	slot.id = r.ID
	ok := slot.hold(&r.Local)
	for i := range r.More {
		ok = ok && slot.hold(&r.More[i])
	}
	if !ok {
		s.untrack(ticket)
	}
	return ticket, ok
}

func (s *srq) untrack(ticket uint32) {
	s.slots[ticket].drop()
	s.free = append(s.free, ticket)
}

func (s *srq) retire(ticket uint32, out *driver.Completion) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	out.ID, out.Kind = s.slots[ticket].id, driver.KindReceive
	s.untrack(ticket)
	return true
}

// abandoned notes that a QP may have taken receives that will never complete.
func (s *srq) abandoned() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.mayHaveLost = true
}

func (s *srq) SetLimit(n int) error {
	if err := driver.CheckLimit("SRQConfig.Depth", s.depth, n); err != nil {
		return err
	}
	return s.dev.use(func() error {
		attr := abi.SRQAttr{Limit: uint32(n)}
		return s.dev.failed("an SRQ limit", abi.Verbs.ModifySRQ.Do(s.c, abi.Ref(&attr), abi.SRQLimit))
	}, &s.object)
}

func (s *srq) Query() (depth, sges, limit int, err error) {
	var attr abi.SRQAttr
	err = s.dev.use(func() error {
		return s.dev.failed("an SRQ query", abi.Verbs.QuerySRQ.Do(s.c, abi.Ref(&attr)))
	}, &s.object)
	return s.depth, s.maxSGEs, int(attr.Limit), err
}
