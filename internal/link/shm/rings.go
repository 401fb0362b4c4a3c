package shm

import (
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/link"
)

const (
	// selfPeer is the device's own number in Info and Source; peers follow it.
	selfPeer = 1
	// Beyond alwaysHot readers, those that were quiet for a whole sweepPeriod turn cold.
	alwaysHot   = 4
	sweepPeriod = 5 * time.Millisecond
)

// Rings is all the rings that a device reads and writes. By itself it has only
// the one from the device to itself.
//
// Poll looks at every hot reader and at one other. A cold reader has always
// asked for the doorbell, which makes it hot again.
type Rings struct {
	readers   atomic.Pointer[readerSet]
	handler   link.Handler
	forwarded func(*link.Source, [][]byte)
	wake      func()
	// asleep says that a goroutine is between Arm and Disarm.
	asleep atomic.Bool

	mu        sync.Mutex // a reader's ring is mapped while it is in readers and mu is held
	lastSweep time.Time
	self      *writer
	selfEnd   *reader
	closed    bool

	starvedMu sync.Mutex
	starved   []*writer
	checking  []*writer // Arm's copy of starved

	_    [line]byte
	turn uint // see nextTurn
}

// A readerSet never changes.
type readerSet struct{ all, hot []*reader }

// NewRings returns rings that call wake to end a sleep between Arm and Disarm.
func NewRings(wake func()) *Rings {
	s := &Rings{wake: wake}
	s.readers.Store(&readerSet{})
	return s
}

// Start sets the receiver, before anything is polled or waited for.
func (s *Rings) Start(h link.Handler) { s.handler = h }

// Poll delivers a bounded batch from each ring that has one, and returns the
// number of records.
func (s *Rings) Poll() (n int) {
	set := s.readers.Load()
	for _, r := range set.hot {
		if r.pending() {
			n += r.read()
		}
	}
	if len(set.all) > alwaysHot || len(set.all) != len(set.hot) {
		n += s.pollCrowd(set)
	}
	return n
}

func (s *Rings) pollCrowd(set *readerSet) int {
	turn := s.nextTurn()
	if turn%256 == 0 && len(set.hot) > alwaysHot && s.mu.TryLock() {
		s.sweep()
		s.mu.Unlock()
	}
	if r := set.all[uint32(turn)%uint32(len(set.all))]; r.pending() {
		if !slices.Contains(set.hot, r) {
			s.heat(r)
		}
		return r.read()
	}
	return 0
}

// nextTurn counts polls. A lost count does no harm, and a locked one would cost
// more than the poll.
//
//go:norace
func (s *Rings) nextTurn() uint {
	s.turn++
	return s.turn
}

// setReaders publishes all, with mu held.
func (s *Rings) setReaders(all []*reader) {
	set := &readerSet{all: all}
	for _, r := range all {
		if r.hot {
			set.hot = append(set.hot, r)
		}
	}
	s.readers.Store(set)
}

func (s *Rings) add(r *reader) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.addLocked(r)
}

func (s *Rings) addLocked(r *reader) {
	r.hot = true
	s.setReaders(append(slices.Clone(s.readers.Load().all), r))
	s.wake() // a sleeper has yet to ask this ring for its doorbell
}

// remove stops r. Afterwards its ring is at most looked at.
func (s *Rings) remove(r *reader) {
	r.stop()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.setReaders(slices.DeleteFunc(slices.Clone(s.readers.Load().all), func(o *reader) bool { return o == r }))
}

func (s *Rings) heat(r *reader) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !r.hot {
		r.hot = true
		s.setReaders(s.readers.Load().all)
	}
}

// sweep cools quiet readers, with mu held.
func (s *Rings) sweep() {
	set := s.readers.Load()
	if len(set.hot) <= alwaysHot || time.Since(s.lastSweep) < sweepPeriod {
		return
	}
	s.lastSweep = time.Now()
	hot := len(set.hot)
	for _, r := range set.hot {
		state := atomic.LoadUint64(&r.state)
		if hot > alwaysHot && state == r.swept && r != s.selfEnd {
			if r.ring.asleep.Store(1); !r.pending() {
				r.hot = false
				hot--
			}
		}
		r.swept = state
	}
	if hot != len(set.hot) {
		s.setReaders(set.all)
	}
}

// Arm asks every peer for the doorbell, before a sleep. It reports whether there
// is work already: a record, or room where there was none.
func (s *Rings) Arm() (ready bool) {
	s.asleep.Store(true)
	s.mu.Lock()
	s.sweep()
	for _, r := range s.readers.Load().hot {
		if ready = r.pending(); !ready {
			r.ring.asleep.Store(1)
			ready = r.pending()
		}
		if ready {
			break
		}
	}
	s.mu.Unlock()
	return ready || s.awaitRoom()
}

// Disarm spares the peers the doorbell again.
func (s *Rings) Disarm() {
	s.asleep.Store(false)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range s.readers.Load().hot {
		if r.ring.asleep.Load() != 0 {
			r.ring.asleep.Store(0)
		}
	}
}

func (s *Rings) awaitRoom() (ready bool) {
	s.starvedMu.Lock()
	s.checking = append(s.checking, s.starved...)
	s.starvedMu.Unlock()
	for _, w := range s.checking {
		w.mu.Lock()
		if w.void != nil || w.awaitRoom() {
			ready, w.wanted = true, 0
			s.removeStarved(w)
		}
		w.mu.Unlock()
	}
	clear(s.checking)
	s.checking = s.checking[:0]
	return ready
}

func (s *Rings) addStarved(w *writer) {
	s.starvedMu.Lock()
	defer s.starvedMu.Unlock()
	s.starved = append(s.starved, w)
}

func (s *Rings) removeStarved(w *writer) {
	s.starvedMu.Lock()
	defer s.starvedMu.Unlock()
	s.starved = slices.DeleteFunc(s.starved, func(o *writer) bool { return o == w })
}

// SelfPath returns a path from the device to itself.
func (s *Rings) SelfPath(local, remote netip.Addr) (link.Path, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil, ErrClosed
	}
	if s.self == nil {
		ring, err := mapRing(-1)
		if err != nil {
			return nil, err
		}
		s.self = &writer{ring: ring, rings: s, far: selfEnd{s}}
		s.selfEnd = &reader{ring: ring, rings: s, far: selfEnd{s}, origin: link.Source{Kind: link.Self, Peer: selfPeer, Kin: true}}
		s.addLocked(s.selfEnd)
	}
	return newPath(s.self, link.Info{Kind: link.Self, Peer: selfPeer, Direct: true}, local, remote), nil
}

type selfEnd struct{ rings *Rings }

func (e selfEnd) bell() { e.rings.wake() }
func (selfEnd) cut()    { panic("shm: the device's own ring is corrupt") }

// Close releases the device's own ring.
func (s *Rings) Close() {
	s.mu.Lock()
	w, r := s.self, s.selfEnd
	s.closed, s.self = true, nil
	s.mu.Unlock()
	if w != nil {
		w.stop()
		s.remove(r)
		retireRing(r.ring)
	}
}
