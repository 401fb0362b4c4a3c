package stream

import (
	"fmt"
	"io"
	"syscall"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/mem"
)

const (
	// A Write goes out in chunks, so that the reader works on one while the next
	// is on its way. Near ones stay in the cache; far ones need fewer notices.
	nearChunk = 64 << 10
	farChunk  = 256 << 10
	// A chunk of bulkSize is worth waiting for an empty queue, which makes it one copy.
	bulkSize = 8 << 10
	// A Write of directSize is worth registering, which spares it the staging.
	directSize = 64 << 10
	// Behind holdDepth requests, smaller chunks gather into one.
	holdDepth = 16
	// creditSteps is how many times the peer hears of room while a window is read.
	creditSteps = 8
)

var errFinished = fmt.Errorf("%w: CloseWrite was called", syscall.EPIPE)

// Read returns the bytes that have arrived, and waits only if there are none.
func (c *Conn) Read(p []byte) (int, error) {
	c.reader.turn <- struct{}{}
	defer func() { <-c.reader.turn }()
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.interrupted(&c.reader)
	if err == nil && len(p) > 0 {
		err = c.await(&c.reader, (*Conn).readable)
	}
	if err != nil || len(p) == 0 {
		return 0, c.opError("read", err)
	}
	if c.peer.sent == c.read {
		c.mine.flags |= flagDrained
		c.flush()
		return 0, io.EOF
	}
	total := 0
	for total < len(p) && c.read < c.peer.sent && !c.closed {
		at, step := int(c.read%uint64(c.window)), c.window/creditSteps
		from := c.ring[at:][:min(int(c.peer.sent-c.read), c.window-at, step)]
		c.mu.Unlock()
		n := mem.Copy(p[total:], from)
		c.mu.Lock()
		total += n
		if c.read += uint64(n); c.read-c.mine.consumed >= uint64(step) {
			c.mine.consumed = c.read
			c.flush()
		}
	}
	return total, nil
}

func (c *Conn) readable() bool { return c.peer.sent > c.read || c.peer.flags&flagFinished != 0 }

// staging is where a chunk waits in the outbox while the adapter may need it.
//
// On a network it mirrors the peer's ring, so a place is free once the peer has
// read it. With a near peer, writes mostly complete at once, so it starts over
// whenever the queue is empty and stays in the cache.
type staging struct {
	used int // near only
	want int // the size of the next chunk, at most
	// instant says that the last chunk which found the queue empty completed inside Post.
	instant   bool
	measuring bool // the batch will tell
	// So many bytes at that place are written, but not posted yet.
	held, heldAt int
}

// Write returns once p is on its way, and waits while the peer's window is full.
// Writes from several goroutines do not interleave.
func (c *Conn) Write(p []byte) (n int, err error) {
	c.writer.turn <- struct{}{}
	defer func() { <-c.writer.turn }()
	direct := registration{buf: p}
	defer direct.close()
	c.mu.Lock()
	defer c.mu.Unlock()
	for err = c.writeError(); err == nil && n < len(p); {
		var size int
		size, err = c.writeChunk(&direct, n)
		n += size
	}
	return n, c.opError("write", err)
}

func (c *Conn) writeError() error {
	switch err := c.interrupted(&c.writer); {
	case err != nil:
		return err
	case c.mine.flags&flagFinished != 0:
		return errFinished
	case c.peer.flags&flagClosed != 0:
		return verbena.ErrDisconnected
	}
	return c.err
}

func (c *Conn) room() int { return c.window - int(c.mine.sent-c.peer.consumed) - c.staging.held }

func (c *Conn) writable() bool {
	switch s := &c.staging; {
	case c.mine.flags&flagFinished != 0 || c.peer.flags&flagClosed != 0:
		return true // for writeError
	case c.broken || c.room() == 0 || c.outstanding() > sendDepth-reservedSends:
		return false
	case c.near && (c.outstanding() > 0 || s.held > 0):
		return s.used+s.want <= c.window && (!s.instant || s.want < bulkSize)
	}
	return true
}

// writeChunk posts some bytes of w from offset done on, and returns their number.
func (c *Conn) writeChunk(w *registration, done int) (int, error) {
	s, limit := &c.staging, farChunk
	if c.near {
		limit = nearChunk
	}
	s.want = min(len(w.buf)-done, limit, c.window/4)
	if err := c.await(&c.writer, (*Conn).writable); err != nil {
		return 0, err
	}
	if err := c.writeError(); err != nil {
		return 0, err
	}
	at := int((c.mine.sent + uint64(s.held)) % uint64(c.window))
	n := min(s.want, c.room(), c.window-at)
	idle := c.outstanding() == 0 && s.held == 0
	c.polled = true

	if idle && s.instant && w.register(c.conn.QP().PD()) {
		c.addData(w.region.Slice(done, done+n))
		// The caller's buffer is the adapter's until then. It hardly ever waits.
		if c.flush(); !c.dataDone() {
			if err := c.settle((*Conn).dataDone); err != nil {
				return 0, err
			}
		}
		return n, nil
	}

	place := at
	if c.near {
		if idle {
			s.used = 0
		}
		place = s.used
	}
	c.mu.Unlock()
	copy(c.out[stagingStart+place:][:n], w.buf[done:])
	c.mu.Lock()
	// A CloseWrite or a notice may have come in between. The next turn sorts it out.
	if c.mine.flags&flagFinished != 0 || c.broken || c.outstanding() == sendDepth {
		return 0, nil
	}
	s.heldAt, s.held, s.used = place-s.held, s.held+n, place+n
	if c.outstanding() < holdDepth && s.held == n || n >= bulkSize || s.held >= limit || at+n == c.window {
		c.addHeld()
	}
	if c.flush(); !c.near || c.outstanding() > 0 {
		c.progress()
	}
	return n, nil
}

func (c *Conn) dataDone() bool { return c.completed >= c.lastData }

// addData appends the write of the stream's next bytes to the batch.
func (c *Conn) addData(data verbena.Span) {
	c.staging.measuring = c.near && c.outstanding() == 0
	at := boardSize + int(c.mine.sent%uint64(c.window))
	c.add(verbena.OpWrite, data, c.remote.Slice(at, at+data.Len()))
	c.mine.sent += uint64(data.Len())
	c.lastData = c.posted
}

func (c *Conn) addHeld() {
	s := &c.staging
	c.addData(c.outbox.Slice(stagingStart+s.heldAt, stagingStart+s.heldAt+s.held))
	s.held = 0
}

// heldIsDue reports whether the held bytes are to go now. With a near peer they
// wait for an empty queue, which brings the stream back to plain copies.
func (c *Conn) heldIsDue() bool {
	depth := holdDepth
	if c.mine.flags&flagFinished != 0 {
		depth = sendDepth
	} else if c.near {
		depth = 1
	}
	return c.staging.held > 0 && c.outstanding() < depth
}

// A registration is the buffer of a Write, which is registered when first needed.
type registration struct {
	buf    []byte
	region *verbena.Region
	tried  bool
}

func (r *registration) register(pd *verbena.PD) bool {
	if !r.tried && len(r.buf) >= directSize {
		// OnDemand spares the probe of each page, which costs as much as a copy.
		r.region, _ = pd.Register(r.buf, verbena.OnDemand) // staging does without
		r.tried = true
	}
	return r.region != nil
}

func (r *registration) close() {
	if r.region != nil {
		_ = r.region.Close() // nothing uses it
	}
}
