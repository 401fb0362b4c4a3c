package stream

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena"
)

const (
	// maxPending bounds the streams that are in their handshake or wait for
	// Accept. On a real adapter each locks memory, so it has fewer.
	maxPending        = 128
	maxAdapterPending = 8

	handshakeTimeout = 10 * time.Second
	// A handshake that is older than evictAge makes way for a new one, if there
	// is no other room. So dialers that stall cannot shut others out.
	evictAge = 250 * time.Millisecond
)

// A Listener is a [net.Listener] for streams. It runs handshakes in the
// background, several at a time, and refuses dialers that are not streams.
type Listener struct {
	cfg       Config
	listener  *verbena.Listener
	releasePD func()
	ctx       context.Context // its cause is why the listener ended
	cancel    context.CancelCauseFunc
	workers   sync.WaitGroup
	slots     chan struct{}
	results   chan accepted

	mu         sync.Mutex
	handshakes []*handshake // oldest first
}

type accepted struct {
	conn *Conn
	err  error
}

type handshake struct {
	began  time.Time
	cancel context.CancelFunc
}

var _ net.Listener = (*Listener)(nil)

// Listen is like the function [Listen].
func (cfg Config) Listen(address string) (*Listener, error) {
	l := &Listener{cfg: cfg, results: make(chan accepted)}
	settled, release, err := cfg.acquire()
	if err == nil {
		if l.listener, err = settled.PD.Listen(address); err != nil {
			release()
		}
	}
	if err != nil {
		return nil, opError("listen", nil, typedAddr(address), err)
	}
	pending := maxAdapterPending
	if settled.PD.Device().Attrs().Software {
		pending = maxPending
	}
	l.releasePD, l.slots = release, make(chan struct{}, pending)
	l.ctx, l.cancel = context.WithCancelCause(context.Background())
	l.workers.Go(l.serve)
	return l, nil
}

func (l *Listener) serve() {
	for {
		req, err := l.listener.Next(l.ctx)
		if err != nil {
			if errors.Is(err, verbena.ErrClosed) {
				err = net.ErrClosed
			}
			l.cancel(err)
			return
		}
		if _, err := parseHello(dialer, req.Data()); err != nil || !l.takeSlot() {
			_ = req.Reject(hello(acceptor, verbena.Remote{})) // says which version we speak
			continue
		}
		ctx, cancel := context.WithTimeout(l.ctx, handshakeTimeout)
		h := &handshake{time.Now(), cancel}
		l.mu.Lock()
		l.handshakes = append(l.handshakes, h)
		l.mu.Unlock()
		l.workers.Go(func() {
			defer func() { <-l.slots }()
			defer cancel()
			l.shake(ctx, req, h)
		})
	}
}

// takeSlot waits for room for one more stream, and returns false if the listener ends.
func (l *Listener) takeSlot() bool {
	for {
		select {
		case l.slots <- struct{}{}:
			return true
		default:
		}
		wait := evictAge
		l.mu.Lock()
		if len(l.handshakes) > 0 {
			if left := evictAge - time.Since(l.handshakes[0].began); left > 0 {
				wait = left
			} else {
				l.handshakes[0].cancel()
				l.handshakes = l.handshakes[1:]
			}
		}
		l.mu.Unlock()
		select {
		case l.slots <- struct{}{}:
			return true
		case <-time.After(wait):
		case <-l.ctx.Done():
			return false
		}
	}
}

// shake completes a stream, and holds it until Accept takes it.
func (l *Listener) shake(ctx context.Context, req *verbena.ConnRequest, h *handshake) {
	ours := true // whether a failure is for the program to hear of, not the dialer's doing
	c, err := l.cfg.connect(ctx, acceptor, func(cc *verbena.ConnConfig, _ *verbena.PD) (*verbena.Conn, error) {
		prepare := cc.Prepare
		cc.Prepare = func(qp *verbena.QP) error {
			err := prepare(qp)
			ours = err != nil
			return err
		}
		return req.Accept(ctx, cc)
	})
	l.mu.Lock()
	l.handshakes = slices.DeleteFunc(l.handshakes, func(other *handshake) bool { return other == h })
	l.mu.Unlock()
	if err != nil {
		_ = req.Reject(nil) // does nothing if it has had its answer
		if !ours || ctx.Err() != nil || errors.Is(err, verbena.ErrClosed) {
			return
		}
		err = shortage{err}
	}
	select {
	case l.results <- accepted{c, err}:
	case <-l.ctx.Done():
		if c != nil {
			_ = c.Abort()
		}
	}
}

// A shortage is the failure to make one stream, such as at the limit of locked
// memory. Like EMFILE from a TCP listener, it lets a server go on.
type shortage struct{ error }

func (s shortage) Unwrap() error { return s.error }
func (shortage) Temporary() bool { return true }

// Accept returns the next stream, which is a [*Conn]. If this side lacked the
// means for one, such as locked memory, the error is temporary and says so.
func (l *Listener) Accept() (net.Conn, error) { return netConn(l.AcceptContext(context.Background())) }

// AcceptContext is Accept with a context.
func (l *Listener) AcceptContext(ctx context.Context) (*Conn, error) {
	var r accepted
	select {
	case r = <-l.results:
	case <-l.ctx.Done():
		r.err = context.Cause(l.ctx)
	case <-ctx.Done():
		r.err = ctx.Err()
	}
	if r.err != nil {
		return nil, &net.OpError{Op: "accept", Net: network, Addr: l.Addr(), Err: r.err}
	}
	return r.conn, nil
}

// Addr returns the listener's address, with the port that was picked if none was given.
func (l *Listener) Addr() net.Addr { return net.TCPAddrFromAddrPort(l.listener.Addr()) }

// Close stops listening, and aborts the streams that Accept has not returned.
func (l *Listener) Close() error {
	l.cancel(net.ErrClosed)
	err := l.listener.Close()
	l.workers.Wait()
	l.releasePD()
	return err
}
