package host

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/shm"
	"github.com/verbena-rdma/verbena/internal/roce"
)

const (
	// A probe is a CNP for QP probeQP+i, which no device owns. The filter gives it
	// to socket i.
	probeQP = 1<<24 - link.BlockSize
	// settle lets a dying process close all its sockets, and a burst of claims end.
	settle = 2 * time.Millisecond
	// doubtPeriod limits how often forwarded packets cause new probes.
	doubtPeriod = 250 * time.Millisecond
	unknown     = -1
)

// steering keeps the filter of a shared port right. It is only a short cut:
// whatever it gets wrong is forwarded.
//
// The filter names a socket by its index in the kernel's list, which the kernel
// does not tell. Sockets are listed in the order of binding, and the last takes
// the place of one that closes. So a device sends a probe to each index, sees which
// comes back, and marks that index as its own. Any device can then build the filter
// from everybody's marks, including those of stopped processes.
type steering struct {
	port  *port
	timer *time.Timer
	// shared says that other devices have been seen on the port; stale, that index
	// is in doubt.
	shared, stale, scheduled atomic.Bool
	doubted                  atomic.Int64
	// round is the PSN of this device's latest probes until one comes back, and
	// found is that one's index until update takes it.
	round, found atomic.Int32

	mu     sync.Mutex
	index  int
	mark   *shm.Name
	closed bool
}

func (s *steering) init(p *port) {
	s.port, s.index = p, unknown
	s.round.Store(unknown)
	s.found.Store(unknown)
	s.timer = time.AfterFunc(time.Hour, s.update)
	s.timer.Stop()
}

func (s *steering) schedule(after time.Duration) {
	if !s.scheduled.Swap(true) {
		s.timer.Reset(after)
	}
}

// resteer follows a change of who has what.
func (f *fabric) resteer() {
	for _, p := range f.openedPorts() {
		if p.steering.shared.Load() {
			p.steering.schedule(settle)
		}
	}
}

// doubt says that this device's packets went to another.
func (s *steering) doubt() {
	if t := int64(now()); t >= s.doubted.Load() {
		s.doubted.Store(t + int64(doubtPeriod))
		s.stale.Store(true)
		s.schedule(settle)
	}
}

func (s *steering) update() {
	s.scheduled.Store(false)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return
	}
	if err := s.steer(); err != nil {
		s.port.f.log.Warn("packets on a shared address will be forwarded, not steered", "addr", s.port.addr, "err", err)
	}
}

func (s *steering) steer() error {
	node := s.port.f.node
	if found := s.found.Swap(unknown); found != unknown {
		s.setIndex(int(found))
	}
	c, err := takeCensus(node, s.port.addr)
	if err != nil {
		return err
	}
	if len(c.members) <= 1 {
		s.setIndex(0)
		return nil
	}
	s.shared.Store(true)
	for _, number := range c.members {
		if number != node.Number() {
			_, _ = node.Reach(number) // only to hear of its death
		}
	}
	// Another device may attach a newer filter between the census and this one's.
	for range 8 {
		filter := c.filter()
		if err = attach(s.port.FD(), filter); err != nil {
			return err
		}
		if c, err = takeCensus(node, s.port.addr); err != nil {
			return err
		}
		if slices.Equal(filter, c.filter()) {
			break
		}
	}
	if s.stale.Swap(false) || s.index == unknown || s.index >= len(c.members) {
		return s.probe(len(c.members))
	}
	return nil
}

func (s *steering) setIndex(index int) {
	if index != s.index {
		s.mark.Release()
		s.mark, _ = s.port.f.node.Mark(topicIndex(s.port.addr, index)) // unmarked, it has its packets forwarded
		s.index = index
	}
}

// probe sends to the indexes in rising order. The kernel gives a probe beyond the
// end of its list to any socket, so only the first to come back counts.
func (s *steering) probe(count int) error {
	path, err := s.port.Path(s.port.addr)
	if err != nil {
		return err
	}
	h := roce.Header{Opcode: roce.CNP, PSN: roce.PSN(rand.N(1 << 24))}
	s.round.Store(int32(h.PSN))
	for i := range count {
		h.DestQP = probeQP + uint32(i)
		path.Begin() // one at a time, or they would be merged and steered as one
		if packet := path.Next(h.Size(0), false); packet != nil {
			h.Put(packet, 0)
		}
		path.End()
	}
	return nil
}

// takeProbe reports whether a packet is anybody's probe.
func (s *steering) takeProbe(from *link.Source, qpn uint32, packet []byte) bool {
	if qpn < probeQP || qpn >= probeQP+shm.MaxDevices || from.Remote != from.Local || !from.Kin {
		return false
	}
	s.shared.Store(true)
	psn := binary.BigEndian.Uint32(packet[roce.BTHLen-4:]) & qpnMask
	if s.round.CompareAndSwap(int32(psn), unknown) {
		s.found.Store(int32(qpn - probeQP))
		s.schedule(0)
	}
	return true
}

func (s *steering) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	s.timer.Stop()
	s.mark.Release()
}
