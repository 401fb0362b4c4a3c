package stream

import (
	"cmp"
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/bridge"
)

// A Conn is a stream of bytes in both directions. It is a [net.Conn].
type Conn struct {
	conn *verbena.Conn
	cq   *verbena.CQ
	// inbox is what the peer writes: its status on the board, and its data in
	// the ring. outbox holds what we post: statuses, receives and staged data.
	inbox, outbox *verbena.Region
	board, ring   []byte
	out           []byte
	remote        verbena.Remote // the peer's inbox
	window        int
	link          verbena.Link
	// near says that the peer is on this host, where a write is a plain copy.
	near bool

	free      func() error // runs teardown once; so does the PD's Close
	releasePD func()
	kick      chan struct{} // makes the pump look again
	pumped    chan struct{} // closed when the pump has left

	mu     sync.Mutex
	reader side
	writer side
	queue
	mine, peer status
	read       uint64 // bytes that Read returned; mine.consumed follows in steps
	staging    staging
	polled     bool // a caller has polled since the pump last looked
	closed     bool
	// broken stops all posting. The pump then finds the cause, takes the last
	// completions, and only then sets err for the callers.
	broken     bool
	cause, err error
}

var _ net.Conn = (*Conn)(nil)

// connect makes a stream on the connection that join returns.
func (cfg Config) connect(ctx context.Context, r role, join func(*verbena.ConnConfig, *verbena.PD) (*verbena.Conn, error)) (*Conn, error) {
	cfg, release, err := cfg.acquire()
	if err != nil {
		return nil, err
	}
	c := &Conn{releasePD: release, kick: make(chan struct{}, 1), pumped: make(chan struct{})}
	c.reader.init()
	c.writer.init()
	if err = c.allocate(cfg); err == nil {
		c.conn, err = join(&verbena.ConnConfig{
			Data:    hello(r, c.inbox.Remote()),
			QP:      verbena.QPConfig{SendCQ: c.cq, SendDepth: sendDepth, RecvDepth: noticeDepth, SendSGEs: 1, RecvSGEs: 1, Inline: -1},
			Prepare: c.postReceives,
		}, cfg.PD)
	}
	if err == nil {
		c.remote, err = parseHello(r.other(), c.conn.Data())
	}
	if err == nil {
		err = c.start(cfg, r)
	}
	if err != nil {
		_ = c.deallocate()
		release()
		return nil, err
	}
	if r == acceptor {
		if err := c.awaitDialer(ctx); err != nil {
			_ = c.Abort()
			return nil, err
		}
	}
	return c, nil
}

func (c *Conn) allocate(cfg Config) (err error) {
	if c.cq, err = cfg.PD.Device().NewCQ(verbena.CQConfig{Size: sendDepth + noticeDepth}); err != nil {
		return err
	}
	if c.inbox, err = cfg.PD.Alloc(boardSize+cfg.Window, verbena.RemoteWrite); err != nil {
		return err
	}
	c.outbox, err = cfg.PD.Alloc(stagingStart+cfg.Window, verbena.LocalWrite)
	return err
}

// deallocate closes the QP first, so that nothing holds the regions.
func (c *Conn) deallocate() (err error) {
	if c.cq != nil {
		err = c.cq.Close()
	}
	for _, r := range []*verbena.Region{c.inbox, c.outbox} {
		if r != nil {
			err = errors.Join(err, r.Close())
		}
	}
	return err
}

func (c *Conn) start(cfg Config, r role) (err error) {
	// Closing the PD unmaps the regions, so the stream has to end before that.
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.free, err = bridge.Adopt(cfg.PD, c.teardown); err != nil {
		return err
	}
	c.window = min(cfg.Window, int(c.remote.Len-boardSize))
	in := c.inbox.Bytes()
	c.board, c.ring, c.out = in[:statusSize], in[boardSize:][:c.window], c.outbox.Bytes()
	if c.link = c.conn.QP().Link(); c.link == verbena.LinkSHM || c.link == verbena.LinkSelf {
		c.near, c.mine.flags = true, flagWatching
	}
	// The dialer speaks first, as iWARP demands.
	c.mute, c.due = r == acceptor, r == dialer
	c.flush()
	go c.pump(cmp.Or(cfg.keepAlive, defaultKeepAlive))
	return nil
}

func (c *Conn) awaitDialer(ctx context.Context) error {
	defer context.AfterFunc(ctx, func() { c.abandon(ctx.Err()) })()
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.await(&c.reader, func(c *Conn) bool { return !c.mute })
}

// CloseWrite ends this direction: the peer reads what was written, then
// [io.EOF]. It does not wait, and Read goes on working.
func (c *Conn) CloseWrite() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.closed:
		return c.opError("close", net.ErrClosed)
	case c.err != nil && c.peer.flags&flagClosed == 0:
		return c.opError("close", c.err)
	}
	c.mine.flags |= flagFinished
	c.flush()
	c.rouse()
	return nil
}

// Shutdown is CloseWrite, and then waits until the peer's program has read to
// the end, or has read everything and closed. It is a receipt for a transfer:
// Close shows only that the bytes reached the peer's memory. The write deadline
// bounds the wait.
func (c *Conn) Shutdown() error {
	if err := c.CloseWrite(); err != nil {
		return err
	}
	c.writer.turn <- struct{}{}
	defer func() { <-c.writer.turn }()
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.await(&c.writer, func(c *Conn) bool { return c.peer.flags&(flagDrained|flagClosed) != 0 })
	if err == nil && c.peer.flags&flagDrained == 0 && c.room() < c.window {
		err = verbena.ErrDisconnected
	}
	return c.opError("shutdown", err)
}

// Close ends both directions, and the calls that are blocked on them. It waits
// until all that was written, and its end, are in the peer's memory, which takes
// a round trip whether or not the peer reads. If they did not get there, and the
// peer had not closed, it returns an error. It gives a stopped peer ten seconds.
func (c *Conn) Close() error {
	if !c.markClosed() {
		return nil
	}
	c.writer.turn <- struct{}{}
	c.mu.Lock()
	c.mine.flags |= flagFinished | flagClosed
	c.mine.consumed = c.read
	err := c.settle(func(c *Conn) bool { return c.told.flags&flagClosed != 0 && c.outstanding() == 0 })
	if c.peer.flags&flagClosed != 0 || c.finish != 0 && c.completed >= c.finish {
		err = nil
	}
	c.mu.Unlock()
	<-c.writer.turn
	return c.opError("close", errors.Join(err, c.release()))
}

// Abort is Close for a transfer that failed: it does not wait, and the peer's
// Read ends with an error, unless CloseWrite came first.
func (c *Conn) Abort() error { return c.opError("close", c.release()) }

func (c *Conn) release() error {
	defer c.releasePD()
	return c.free()
}

// markClosed interrupts Read and Write, and returns false if that was done before.
func (c *Conn) markClosed() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	was := c.closed
	c.closed = true
	signal(c.reader.wake)
	signal(c.writer.wake)
	return !was
}

func (c *Conn) teardown() error {
	c.markClosed()
	c.abandon(net.ErrClosed)
	<-c.pumped
	// Read and Write copy without the lock. No later one gets that far.
	for _, s := range []*side{&c.reader, &c.writer} {
		s.turn <- struct{}{}
		<-s.turn
	}
	c.mu.Lock()
	c.reader.setDeadline(c, time.Time{})
	c.writer.setDeadline(c, time.Time{})
	c.mu.Unlock()
	return c.deallocate()
}

// LocalAddr returns this side's address.
func (c *Conn) LocalAddr() net.Addr { return net.TCPAddrFromAddrPort(c.conn.LocalAddr()) }

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(c.conn.RemoteAddr()) }

// Link returns how the software adapter reaches the peer; see [verbena.QP.Link].
func (c *Conn) Link() verbena.Link { return c.link }

// SetDeadline sets both deadlines. A stream stays usable after one has passed.
func (c *Conn) SetDeadline(t time.Time) error { return c.setDeadline(t, &c.reader, &c.writer) }

// SetReadDeadline sets the time after which Read fails with [os.ErrDeadlineExceeded].
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadline(t, &c.reader) }

// SetWriteDeadline sets the time after which Write fails with [os.ErrDeadlineExceeded].
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadline(t, &c.writer) }

func (c *Conn) setDeadline(t time.Time, sides ...*side) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.opError("set", net.ErrClosed)
	}
	for _, s := range sides {
		s.setDeadline(c, t)
	}
	return nil
}

func (c *Conn) opError(op string, err error) error {
	if err == nil {
		return nil
	}
	return opError(op, c.LocalAddr(), c.RemoteAddr(), err)
}
