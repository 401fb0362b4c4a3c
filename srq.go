package verbena

import (
	"cmp"
	"errors"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// An SRQ is a shared receive queue: one supply of buffers for many QPs. Each
// receive completes on the RecvCQ of the QP that took it.
type SRQ struct {
	drv    driver.SRQ
	pd     *PD
	life   life
	member member[*SRQ]
	qps    family[*QP]
}

// SRQConfig describes a shared receive queue.
type SRQConfig struct {
	Depth int // receives that it holds; 1,024 by default
	SGEs  int // spans in one receive; 2 by default
}

// SRQAttrs are a shared receive queue's actual sizes and its limit.
type SRQAttrs struct {
	Depth, SGEs int
	Limit       int // zero unless SetLimit's event is still to come
}

// NewSRQ makes a shared receive queue.
func (pd *PD) NewSRQ(cfg SRQConfig) (*SRQ, error) {
	s := &SRQ{pd: pd}
	err := pd.srqs.adopt(&s.member, s, &s.life, func() (err error) {
		limits := &pd.dev.attrs.Limits
		s.drv, err = pd.drv.NewSRQ(driver.SRQConfig{
			Depth: cmp.Or(cfg.Depth, min(1024, limits.SRQDepth)),
			SGEs:  cmp.Or(cfg.SGEs, min(defaultSGEs, limits.SGEs)),
			Owner: s,
		})
		return err
	})
	return made(s, "new SRQ", err)
}

// PostRecv adds buffers to the queue, and reports as [QP.Post] does.
func (s *SRQ) PostRecv(recvs []Receive) (n int, err error) {
	if n, err = s.drv.PostRecv(driverReceives(recvs)); err != nil {
		err = wrapPost("post receive", err)
	}
	return n, err
}

// SetLimit asks for one EventSRQLimit when fewer than n receives remain.
func (s *SRQ) SetLimit(n int) error { return wrap("set SRQ limit", s.drv.SetLimit(n)) }

// Query returns the queue's attributes.
func (s *SRQ) Query() (SRQAttrs, error) {
	depth, sges, limit, err := s.drv.Query()
	return SRQAttrs{Depth: depth, SGEs: sges, Limit: limit}, wrap("query SRQ", err)
}

// Close closes the queue and the QPs that use it.
func (s *SRQ) Close() error {
	return errors.Join(s.qps.closeAll((*QP).Close), s.life.end(func() error {
		defer s.pd.srqs.remove(&s.member)
		return wrap("close SRQ", s.drv.Close())
	}))
}
