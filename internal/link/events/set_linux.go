package events

import (
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A Set is an epoll instance that Go's poller watches.
type Set struct {
	file   *os.File
	raw    syscall.RawConn
	nudged atomic.Bool

	mu      sync.Mutex
	fd      int // -1 once closed
	watches map[int32]*Watch
	lastID  int32

	// These belong to the goroutine in Wait.
	ready   [64]unix.EpollEvent
	count   int
	collect func(uintptr) bool
	peek    func(uintptr) // collect, for a Wait that must not block
}

// A Watch is one descriptor in a Set.
type Watch struct {
	set   *Set
	fd    int
	event unix.EpollEvent
	ready func()
}

// New returns an empty set.
func New() (*Set, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	_ = unix.SetNonblock(fd, true) // a failure shows as a file without deadlines
	s := &Set{file: os.NewFile(uintptr(fd), "epoll"), fd: fd, watches: map[int32]*Watch{}}
	if s.raw, err = s.file.SyscallConn(); err == nil {
		err = s.file.SetReadDeadline(time.Time{})
	}
	if err != nil {
		_ = s.file.Close()
		return nil, fmt.Errorf("adding an epoll instance to Go's poller: %w", err)
	}
	s.collect = func(fd uintptr) bool {
		var err error
		s.count, err = unix.EpollWait(int(fd), s.ready[:], 0)
		return s.count > 0 || err != nil
	}
	s.peek = func(fd uintptr) { s.collect(fd) }
	return s, nil
}

// Add makes Wait call ready as long as fd is readable or hung up. The call can
// be spurious, and can come just after Remove.
func (s *Set) Add(fd int, ready func()) (*Watch, error) { return s.add(fd, 0, ready) }

// AddOnce is Add for one call, and one more after each Rearm.
func (s *Set) AddOnce(fd int, ready func()) (*Watch, error) {
	return s.add(fd, unix.EPOLLONESHOT, ready)
}

func (s *Set) add(fd int, flags uint32, ready func()) (*Watch, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	// Descriptor numbers are reused too quickly to name a watch.
	for s.lastID++; s.watches[s.lastID] != nil; {
		s.lastID++
	}
	w := &Watch{set: s, fd: fd, ready: ready, event: unix.EpollEvent{Events: unix.EPOLLIN | flags, Fd: s.lastID}}
	if err := unix.EpollCtl(s.fd, unix.EPOLL_CTL_ADD, fd, &w.event); err != nil {
		return nil, os.NewSyscallError("epoll_ctl", err)
	}
	s.watches[s.lastID] = w
	return w, nil
}

// Rearm asks for another call from a watch made by AddOnce.
func (w *Watch) Rearm() { w.control(unix.EPOLL_CTL_MOD, 0) }

// RearmForRoom is Rearm, and asks for the call also if the descriptor is writable.
func (w *Watch) RearmForRoom() { w.control(unix.EPOLL_CTL_MOD, unix.EPOLLOUT) }

// Remove ends the watch. It comes before the descriptor is closed.
func (w *Watch) Remove() { w.control(unix.EPOLL_CTL_DEL, 0) }

func (w *Watch) control(op int, more uint32) {
	s := w.set
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.watches[w.event.Fd] != w {
		return
	}
	event := w.event
	event.Events |= more
	_ = unix.EpollCtl(s.fd, op, w.fd, &event) // neither operation can fail for a watched descriptor
	if op == unix.EPOLL_CTL_DEL {
		delete(s.watches, w.event.Fd)
	}
}

// Wait blocks until the deadline, which is never if it is zero, a Nudge or a
// ready descriptor, and may return sooner. However it ends, it serves the ready
// descriptors. One goroutine may wait at a time.
func (s *Set) Wait(deadline time.Time) {
	s.count = 0
	if s.file.SetReadDeadline(deadline) != nil {
		return
	}
	if s.nudged.Load() || s.raw.Read(s.collect) != nil {
		_ = s.raw.Control(s.peek)
	}
	s.nudged.Store(false)
	for _, event := range s.ready[:max(s.count, 0)] {
		s.mu.Lock()
		w := s.watches[event.Fd]
		s.mu.Unlock()
		if w != nil {
			w.ready()
		}
	}
}

// Nudge ends the current Wait, or the next one. It makes no system call of its own.
func (s *Set) Nudge() {
	if !s.nudged.Swap(true) {
		_ = s.file.SetReadDeadline(time.Unix(1, 0))
	}
}

// Close ends every watch and every Wait.
func (s *Set) Close() {
	s.mu.Lock()
	s.fd = -1
	clear(s.watches)
	s.mu.Unlock()
	_ = s.file.Close()
}
