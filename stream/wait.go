package stream

import (
	"fmt"
	"net"
	"os"
	"time"

	"github.com/verbena-rdma/verbena"
)

const (
	// A caller spins before it sleeps, unless its last wait was a long one. The
	// count bounds a spin where the clock stands still, as under testing/synctest.
	spinTime     = 50 * time.Microsecond
	spinRounds   = 128
	pollsInRound = 16
	longWait     = time.Millisecond

	// lingerTime bounds the waits that no deadline may end.
	lingerTime = 10 * time.Second
)

var errStalled = fmt.Errorf("%w for %v", verbena.ErrNoAnswer, lingerTime)

// A side is the reading or the writing half of a stream. Its channels aside, the
// Conn's mutex guards it.
type side struct {
	turn chan struct{} // full while a call is in progress
	wake chan struct{}
	// asleep is what a sleeping call waits for.
	asleep func(*Conn) bool
	// settling says that the call may not be interrupted.
	settling bool
	slow     bool

	deadline time.Time
	timer    *time.Timer
	expired  bool
}

func (s *side) init() { s.turn, s.wake = make(chan struct{}, 1), make(chan struct{}, 1) }

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (s *side) setDeadline(c *Conn, t time.Time) {
	if s.deadline = t; s.timer != nil {
		s.timer.Stop()
	}
	s.watchDeadline(c)
}

func (s *side) watchDeadline(c *Conn) {
	if s.expired = false; s.deadline.IsZero() {
		return
	}
	switch left := time.Until(s.deadline); {
	case left <= 0:
		s.expired = true
		signal(s.wake)
	case s.timer != nil:
		s.timer.Reset(left)
	default:
		s.timer = time.AfterFunc(left, func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			s.watchDeadline(c) // it may have moved meanwhile
		})
	}
}

func (c *Conn) interrupted(s *side) error {
	switch {
	case s.settling:
	case c.closed:
		return net.ErrClosed
	case s.expired:
		return os.ErrDeadlineExceeded
	}
	return nil
}

// await drives the stream until ready holds. It unlocks while it waits.
func (c *Conn) await(s *side, ready func(*Conn) bool) error {
	var start time.Time
	for polls := 0; ; polls++ {
		err := c.interrupted(s)
		if err == nil && !ready(c) {
			c.progress()
			c.polled, err = true, c.err
		}
		if done := c.interrupted(s) == nil && ready(c); done || err != nil {
			if polls > 0 {
				s.slow = polls > pollsInRound*spinRounds && time.Since(start) > longWait
			}
			if done {
				return nil
			}
			return err
		}
		if polls == 0 {
			start = time.Now()
		}
		if s.slow || c.broken || polls%pollsInRound == pollsInRound-1 && time.Since(start) > spinTime {
			polls = max(polls, pollsInRound*spinRounds)
		}
		if polls < pollsInRound*spinRounds {
			c.mu.Unlock() // lets the other side in
			c.mu.Lock()
		} else {
			c.sleep(s, ready)
		}
	}
}

// sleep asks the peer for a notice, and leaves the watch to the pump.
func (c *Conn) sleep(s *side, ready func(*Conn) bool) {
	if s == &c.reader {
		c.mine.wakeData = c.read + 1
	} else if c.room() == 0 {
		c.mine.wakeRoom = c.peer.consumed + 1
	}
	if c.flush(); ready(c) {
		return
	}
	s.asleep = ready
	if !c.armed || c.awaitsSends() && !c.armedForAll {
		signal(c.kick)
	}
	c.mu.Unlock()
	<-s.wake
	c.mu.Lock()
	s.asleep = nil
}

// rouse wakes the sleeping calls that can go on.
func (c *Conn) rouse() {
	for _, s := range [...]*side{&c.reader, &c.writer} {
		if s.asleep != nil && (c.err != nil || s.asleep(c)) {
			s.asleep = nil
			signal(s.wake)
		}
	}
}

// settle is await for the holder of the writer's turn, when neither a deadline
// nor Close may end the wait. It breaks the stream if the peer takes too long.
func (c *Conn) settle(ready func(*Conn) bool) error {
	defer time.AfterFunc(lingerTime, func() { c.abandon(errStalled) }).Stop()
	c.writer.settling = true
	defer func() { c.writer.settling = false }()
	return c.await(&c.writer, ready)
}
