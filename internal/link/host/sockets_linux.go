package host

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/link/events"
	"github.com/verbena-rdma/verbena/internal/link/udp"
)

const (
	// A socket that is quiet for between one and two coolPeriods turns cold.
	coolPeriod = 50 * time.Millisecond
	// A link counts as busy for busyPolls after a packet. While only shared memory
	// is, one poll in rarely goes to the sockets.
	busyPolls = 256
	rarely    = 64
)

// A socketSet polls the sockets that have had traffic lately, which are hot. The
// sleeping goroutine watches the others.
type socketSet struct {
	hot    atomic.Pointer[[]*socket] // nil if there are none
	events *events.Set
	mu     sync.Mutex // for changing hot
	// asleep says that a goroutine sleeps for packets; due, that a sender has left
	// work for Poll.
	asleep, due atomic.Bool

	_    [64]byte
	pace pace
}

// A socket is a udp.Socket in a socketSet.
type socket struct {
	*udp.Socket
	set   *socketSet
	to    udp.Receiver
	watch *events.Watch
	// armed says that the watch will report the next packet.
	armed, active atomic.Bool
	checked       atomic.Int64 // when active was last cleared
	closed        bool         // under set.mu
}

// open adds the socket that dial makes, for delivery to a receiver.
func (s *socketSet) open(cfg udp.Config, to udp.Receiver, dial func(udp.Config) (*udp.Socket, error)) (_ *socket, err error) {
	k := &socket{set: s, to: to}
	cfg.Wake = k.leftWork
	if k.Socket, err = dial(cfg); err != nil {
		return nil, err
	}
	k.armed.Store(true)
	s.mu.Lock()
	defer s.mu.Unlock()
	if k.watch, err = s.events.AddOnce(k.FD(), func() { k.armed.Store(false); k.heat() }); err != nil {
		_ = k.Close()
		return nil, err
	}
	return k, nil
}

func (k *socket) leftWork() {
	k.heat()
	if k.set.due.Store(true); k.set.asleep.Load() {
		k.set.events.Nudge()
	}
}

func (k *socket) heat() {
	k.set.mu.Lock()
	defer k.set.mu.Unlock()
	k.active.Store(true)
	if hot := k.set.list(); !k.closed && !slices.Contains(hot, k) {
		k.set.hot.Store(new(append(slices.Clone(hot), k)))
	}
}

func (s *socketSet) list() []*socket {
	if hot := s.hot.Load(); hot != nil {
		return *hot
	}
	return nil
}

// drop takes k off the hot list, with mu held.
func (s *socketSet) drop(k *socket) {
	if hot := slices.DeleteFunc(slices.Clone(s.list()), func(o *socket) bool { return o == k }); len(hot) > 0 {
		s.hot.Store(&hot)
	} else {
		s.hot.Store(nil)
	}
}

func (k *socket) coolIfQuiet() {
	t := now()
	if t-time.Duration(k.checked.Load()) < coolPeriod {
		return
	}
	k.checked.Store(int64(t))
	k.set.mu.Lock()
	defer k.set.mu.Unlock()
	if !k.active.Swap(false) && !k.Stalled() {
		k.set.drop(k)
		k.armed.Store(true)
		k.watch.Rearm()
	}
}

func (k *socket) close() {
	k.set.mu.Lock()
	k.closed = true
	k.set.drop(k)
	k.set.mu.Unlock()
	k.watch.Remove()
	_ = k.Close()
}

func (s *socketSet) poll(hot []*socket, ringsBusy bool) (n int) {
	turn, skip := s.pace.next(ringsBusy)
	if skip {
		return 0
	}
	for _, k := range hot {
		if got := k.Poll(k.to); got > 0 {
			n += got
			if s.pace.socketsBusy(); !k.active.Load() {
				k.active.Store(true)
			}
		} else if turn%rarely == 0 {
			k.coolIfQuiet()
		}
	}
	return n
}

// arm has hot sockets watched too, and reports whether Poll has work already.
func (s *socketSet) arm() bool {
	s.asleep.Store(true)
	for _, k := range s.list() {
		if wasArmed := k.armed.Swap(true); k.Stalled() {
			k.watch.RearmForRoom()
		} else if !wasArmed {
			k.watch.Rearm()
		}
	}
	return s.due.Swap(false)
}

func (s *socketSet) disarm() {
	s.asleep.Store(false)
	s.pace.socketsBusy() // a socket may be what ended the sleep
}

// A pace counts polls. Concurrent pollers may lose a count, which does no harm.
type pace struct{ turn, rings, sockets uint }

//go:norace
func (p *pace) next(ringsBusy bool) (turn uint, skip bool) {
	if p.turn++; ringsBusy {
		p.rings = p.turn
	}
	return p.turn, p.turn%rarely != 0 && p.turn-p.rings < busyPolls && p.turn-p.sockets > busyPolls
}

//go:norace
func (p *pace) socketsBusy() { p.sockets = p.turn }
