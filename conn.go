package verbena

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A Conn is a reliable connection, made by [PD.Dial] or [Listener.Accept].
//
// Its calls block until the peer has acknowledged the work, and any number of
// goroutines may make them at once. A request that fails, say with
// StatusRemoteAccess, ends the connection, as it does in all RDMA.
//
// Once a call has returned, the device no longer touches its buffers, even if
// its context ended. A call that is cancelled before it posts has no effect. A
// posted read, write or atomic cannot be taken back, so the call gives it one
// more second to finish, and reports its real outcome; only after that does it
// end the connection to get the buffer back. Cancelling Send or Receive never
// harms the connection.
//
// Each side must close its Conn, also after the peer has closed: see [Conn.Done].
type Conn struct {
	qp       QP
	sender   *sender   // nil if the caller runs the send queue
	receiver *receiver // nil if the caller runs the receive queue

	mu   sync.Mutex
	link driver.Conn
	err  error
	done chan struct{} // made when first asked for
}

// openQP makes the QP, and before it the halves that the caller does not run.
func (c *Conn) openQP(pd *PD, cfg *ConnConfig) (err error) {
	qp := cfg.QP
	maxMessage := cmp.Or(cfg.MaxMessage, defaultMaxMessage)
	if qp.SendCQ == nil && qp.RecvCQ == nil {
		qp.RecvDepth = cmp.Or(qp.RecvDepth, defaultReceives)
		if c.receiver, err = newReceiver(c, pd, max(0, qp.RecvDepth), maxMessage); err != nil {
			return err
		}
		qp.RecvCQ, c.qp.ownsRecvCQ = c.receiver.cq, true
	}
	if qp.SendCQ == nil {
		qp.SendDepth = sizeOr(qp.SendDepth, min(defaultDepth, pd.dev.attrs.Limits.QueueDepth))
		if c.sender, err = newSender(c, pd, qp.SendDepth, maxMessage); err == nil {
			qp.SendCQ, c.qp.ownsSendCQ = c.sender.cq, true
		}
	}
	if err == nil {
		err = c.qp.open(pd, qp)
	}
	if err != nil {
		_ = c.freeQueues()
	}
	return err
}

// prepare takes the QP to StateInit and posts its first receives.
func (c *Conn) prepare(cfg *ConnConfig) error {
	err := c.qp.modify(StateInit, c.qp.initChange(1))
	if c.sender != nil {
		c.sender.inline = c.qp.drv.Caps().Inline
	}
	if err == nil && c.receiver != nil {
		err = c.receiver.fill()
	}
	if err == nil && cfg.Prepare != nil {
		err = cfg.Prepare(&c.qp)
	}
	return err
}

// attach takes over an established connection, unless the QP was closed meanwhile.
func (c *Conn) attach(link driver.Conn) error {
	c.mu.Lock()
	c.link = link
	c.mu.Unlock()
	if c.qp.life.closed.Load() {
		_ = link.Close()
		return ErrClosed
	}
	link.OnEnd(c.end)
	return nil
}

// QP returns the connection's queue pair.
func (c *Conn) QP() *QP { return &c.qp }

// LocalAddr returns this side's address.
func (c *Conn) LocalAddr() netip.AddrPort { return c.link.LocalAddr() }

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.link.RemoteAddr() }

// Data returns the private data that the peer sent, padded with zeros.
func (c *Conn) Data() []byte { return c.link.Data() }

// Done returns a channel that closes when the connection ends. A caller that
// polls for itself also learns that from its flushed receives, and is alone in
// seeing its own requests fail.
func (c *Conn) Done() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.done == nil {
		c.done = make(chan struct{})
		if c.err != nil {
			close(c.done)
		}
	}
	return c.done
}

// Err returns nil while the connection lasts, and then why it ended:
// [ErrClosed], [ErrDisconnected], [ErrPeerLost], or the failure that broke it.
// The Conn must still be closed.
func (c *Conn) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err
}

// Disconnect ends the connection but keeps its QP, so that a caller that polls
// for itself sees all outstanding work complete as flushed. Close comes after that.
func (c *Conn) Disconnect() error {
	c.end(ErrClosed)
	return c.disconnect()
}

// Close disconnects and closes the QP. It does not wait for the peer.
func (c *Conn) Close() error { return c.qp.Close() }

// end records the first cause. It may run under the driver's locks.
func (c *Conn) end(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err == nil {
		c.err = cause
		if c.done != nil {
			close(c.done)
		}
	}
}

// disconnect flushes the QP and tells the peer.
func (c *Conn) disconnect() error {
	c.mu.Lock()
	link := c.link
	c.mu.Unlock()
	if link == nil {
		return nil
	}
	return wrap("disconnect", link.Close())
}

// abort ends the connection from this side.
func (c *Conn) abort(cause error) {
	c.end(cause)
	_ = c.disconnect()
}

// freeQueues wakes the blocked callers. The QP must be closed, so that their buffers are theirs again.
func (c *Conn) freeQueues() (err error) {
	if c.sender != nil {
		err = c.sender.free()
	}
	if c.receiver != nil {
		err = errors.Join(err, c.receiver.free())
	}
	return err
}

// causeGrace bounds the wait to hear why a QP was flushed. The news follows the flush closely.
const causeGrace = 250 * time.Millisecond

// explain ends the connection after a failed completion, and returns the error for its call.
func (c *Conn) explain(failed Completion) error {
	err := failed.Err()
	if failed.Status != StatusFlushed {
		c.abort(err)
		return err
	}
	if c.Err() == nil && c.sender != nil {
		c.sender.collect()
	}
	if c.Err() == nil {
		ctx, cancel := context.WithTimeout(context.Background(), causeGrace)
		defer cancel()
		select {
		case <-c.Done():
		case <-ctx.Done():
		}
	}
	c.abort(err)
	return c.Err()
}

// A brokenError is the end of a connection by an event of its QP.
type brokenError struct{ event EventType }

func (e *brokenError) Error() string {
	if e.event == EventQPFatal {
		return e.event.String()
	}
	return "the peer broke the connection: " + e.event.String()
}

// A half is what the sending and the receiving side of a Conn have in common.
// Its buffer is on the Go heap, so that a call which races with Close reads no unmapped memory.
type half struct {
	conn   *Conn
	cq     *CQ
	buf    []byte
	region *Region
	// turn admits one caller at a time, in order of arrival.
	turn chan struct{}
}

func (h *half) open(c *Conn, pd *PD, depth, size int) (err error) {
	if err := driver.CheckLimit("Limits.QueueDepth", pd.dev.attrs.Limits.QueueDepth, depth); err != nil {
		return err
	}
	h.conn, h.turn = c, make(chan struct{}, 1)
	if h.cq, err = pd.dev.NewCQ(CQConfig{Size: max(1, depth)}); err != nil {
		return err
	}
	h.buf = make([]byte, max(1, size))
	if h.region, err = pd.Register(h.buf, LocalWrite); err != nil {
		_ = h.cq.Close()
	}
	return err
}

func (h *half) takeTurn(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case h.turn <- struct{}{}:
		return nil
	default:
	}
	select {
	case h.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (h *half) endTurn() { <-h.turn }

func (h *half) free() error { return errors.Join(h.cq.Close(), h.region.Close()) }
