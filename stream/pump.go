package stream

import (
	"cmp"
	"errors"
	"time"

	"github.com/verbena-rdma/verbena"
)

const (
	// After so long without a completed request, the stream posts one. The
	// transport then finds a dead peer within its retries, which take about four
	// seconds.
	defaultKeepAlive = 2500 * time.Millisecond
	// While callers poll, the pump looks only this often, and is spared being
	// woken for what they will see anyway.
	lazyTime = 2 * time.Millisecond
	// causeGrace bounds the wait to hear why the QP was flushed.
	causeGrace = 250 * time.Millisecond
)

// pump looks after the stream while no caller does, until it breaks.
func (c *Conn) pump(keepAlive time.Duration) {
	defer close(c.pumped)
	ticker, lazy := time.NewTicker(keepAlive), time.NewTimer(lazyTime)
	defer ticker.Stop()
	defer lazy.Stop()
	var completed uint64
	for ended := false; ; {
		c.mu.Lock()
		if ended {
			c.fail(nil)
		}
		notified, broken := c.watch(), c.broken
		c.mu.Unlock()
		if broken {
			c.conclude()
			return
		}
		if notified == nil {
			lazy.Reset(lazyTime)
		}
		select {
		case <-notified:
		case <-lazy.C:
		case <-c.kick:
		case <-c.conn.Done():
			ended = true
		case <-ticker.C:
			c.mu.Lock()
			c.probe = c.completed == completed && c.outstanding() == 0
			completed = c.completed
			c.mu.Unlock()
		}
	}
}

// watch makes progress, and returns the channel that tells of more. That is nil
// if callers are polling.
func (c *Conn) watch() (notified <-chan struct{}) {
	c.armed, c.armedForAll = true, true // no kicks for what is decided here
	sleepers := func() bool { return c.reader.asleep != nil || c.writer.asleep != nil }
	c.progress()
	if c.polled && !sleepers() && !c.due && !c.awaitsSends() {
		c.polled, c.armed, c.armedForAll = false, false, false
		return nil
	}
	for {
		all := c.awaitsSends()
		notified, err := c.cq.Arm(!all)
		if err != nil {
			c.fail(err)
		}
		// What came before the arming raises no notification.
		if c.progress(); all || !c.awaitsSends() {
			c.armedForAll = all
			return notified
		}
	}
}

// awaitsSends reports whether anything hangs on our own requests' completion.
func (c *Conn) awaitsSends() bool {
	switch w := &c.writer; {
	case c.outstanding() == 0:
		return false
	case w.asleep != nil && (c.near || w.settling || c.room() > 0):
		return true
	}
	return c.outstanding() == sendDepth || c.staging.held > 0 || c.near && c.reader.asleep != nil
}

// conclude ends a broken stream. What the peer delivered stays readable.
func (c *Conn) conclude() {
	c.mu.Lock()
	c.reap()
	// A post fails too once the peer has left, which is then the better reason.
	vague := c.cause == nil || errors.Is(c.cause, verbena.ErrState)
	c.mu.Unlock()
	if vague {
		grace := time.NewTimer(causeGrace)
		select {
		case <-c.conn.Done():
		case <-grace.C:
		}
		grace.Stop()
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	c.reap()
	err := cmp.Or(c.cause, c.conn.Err(), error(verbena.StatusFlushed))
	if vague && errors.Is(err, verbena.ErrState) {
		err = cmp.Or(c.conn.Err(), err)
	}
	_ = c.conn.Close() // tells the peer, and gives a Write its buffer back
	c.err = err
	c.rouse()
}
