package verbena

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// ConnConfig configures one side of a connection. A nil one is all defaults.
type ConnConfig struct {
	// Data is private data for the peer: up to 56 bytes from Dial, and 196 from Accept.
	Data []byte

	// MaxMessage limits what Conn.Send and Conn.Receive carry, 64 KiB by default.
	// Both sides must agree on it: a message that is longer than the receiver's
	// limit ends the connection. Larger transfers are for Read and Write.
	MaxMessage int

	// QP configures the connection's RC QP, and decides who runs its queues.
	//
	// With no CQ set, the Conn does. It keeps QP.RecvDepth receives posted, 8 by
	// default, and its blocking calls work.
	//
	// With SendCQ set, the caller posts to Conn.QP and polls, and the Conn holds
	// no buffers or queues of its own. That is the way to share CQs or an SRQ
	// among many connections.
	//
	// With only RecvCQ set, the caller receives and the Conn sends.
	QP QPConfig

	// Prepare, if set, is called before the QP is connected, so that it can post
	// the first receives. Its error ends the attempt.
	Prepare func(*QP) error

	// ReadDepth is how many reads and atomics may be in flight each way, 16 by
	// default. The smaller side's is used.
	ReadDepth int
	// Retry.Count is the dialer's to choose, for both sides.
	Retry Retry
}

// Dial connects to a listener at host:port, which may be any program that calls
// rdma_listen. It picks the source address, the MTU and the read depth. The
// usual failures match [ErrNoListener], [ErrRejected] and [ErrNoAnswer].
func (pd *PD) Dial(ctx context.Context, address string, cfg *ConnConfig) (*Conn, error) {
	var c *Conn
	var to netip.AddrPort
	err := pd.whileOpen(ctx, func(ctx context.Context) (err error) {
		if to, err = pd.dev.resolvePeer(ctx, address); err != nil {
			return err
		}
		c, err = pd.newConn(cfg, driver.MaxConnectData, func(qp driver.QP, p driver.ConnParams) (driver.Conn, error) {
			return pd.dev.drv.Dial(ctx, to, qp, p)
		})
		return err
	})
	if err != nil {
		return nil, wrap(opAt("dial", address, to), err)
	}
	return c, nil
}

// newConn makes a Conn and its QP, and has the connection manager connect them.
func (pd *PD) newConn(cfg *ConnConfig, maxData int, connect func(driver.QP, driver.ConnParams) (driver.Conn, error)) (*Conn, error) {
	if cfg == nil {
		cfg = new(ConnConfig)
	}
	params, retry, err := cfg.params(pd.dev, maxData)
	if err != nil {
		return nil, err
	}
	c := new(Conn)
	c.qp.conn = c
	if err := c.openQP(pd, cfg); err != nil {
		return nil, err
	}
	err = c.prepare(cfg)
	if err == nil {
		var link driver.Conn
		if link, err = connect(c.qp.drv, params); err == nil {
			err = c.attach(link)
		}
	}
	if err != nil {
		_ = c.Close()
		return nil, err
	}
	// The kernel's connection manager leaves the longest delay, 655 ms. This
	// fails only if the peer has left already, or on iWARP, which has no delay.
	if cfg.Retry.RNRDelay != 0 || !pd.dev.attrs.Software {
		_ = c.qp.modify(StateRTS, QPChange{MinRNRTimer: &retry.RNRDelay})
	}
	return c, nil
}

func (cfg *ConnConfig) params(d *Device, maxData int) (driver.ConnParams, Retry, error) {
	retry, err := cfg.Retry.settle()
	maxDepth := min(255, d.attrs.Limits.ReadDepth)
	depth := sizeOr(cfg.ReadDepth, min(defaultReadDepth, maxDepth))
	err = cmp.Or(err,
		driver.CheckLimit("the room for ConnConfig.Data", maxData, len(cfg.Data)),
		driver.CheckLimit("Limits.ReadDepth", maxDepth, depth),
		driver.CheckLimit("Limits.MessageSize", d.attrs.Limits.MessageSize, max(0, cfg.MaxMessage)))
	switch {
	case err != nil:
	case cfg.MaxMessage < 0:
		err = driver.Invalid("ConnConfig.MaxMessage is %d", cfg.MaxMessage)
	case cmp.Or(cfg.QP.Type, RC) != RC:
		err = driver.Invalid("a Conn needs an RC QP, not %v", cfg.QP.Type)
	case cfg.QP.SRQ != nil && cfg.QP.SendCQ == nil && cfg.QP.RecvCQ == nil:
		err = driver.Invalid("a Conn on an SRQ needs ConnConfig.QP.RecvCQ or SendCQ")
	}
	timeout, _ := timeoutCode(retry.Timeout)
	return driver.ConnParams{
		Data: cfg.Data, ReadDepth: uint8(depth), ResponderDepth: uint8(depth),
		RetryCount: uint8(retry.Count), RNRRetry: uint8(retry.RNRCount), Timeout: timeout,
	}, retry, err
}

// A Listener takes connection requests.
type Listener struct {
	drv  driver.Listener
	pd   *PD
	leaf leaf
}

const listenBacklog = 1024

// Listen listens at host:port. With no host it listens on all of the device's
// addresses, and with port 0 on a free port. Up to 1,024 requests wait for an
// answer; further ones are refused. The connections will belong to pd.
func (pd *PD) Listen(address string) (*Listener, error) {
	l := &Listener{pd: pd}
	at, err := resolve(pd.closing, address)
	if err == nil {
		err = l.leaf.open(&pd.listeners, func() (destroy func() error, err error) {
			if l.drv, err = pd.dev.drv.Listen(at, listenBacklog); err != nil {
				return nil, err
			}
			return l.drv.Close, nil
		})
	}
	return made(l, opAt("listen", address, at), err)
}

// Addr returns the listener's address, with the port that was picked if none was
// given. If no host was given, that is "::", unless the device was opened with just one address.
func (l *Listener) Addr() netip.AddrPort { return l.pd.dev.dialable(l.drv.Addr()) }

// Accept accepts the next connection. It passes over dialers that leave during
// the handshake, and over one that has kept it waiting for two seconds once
// another asks. A server that must not wait even so long calls Next, and accepts
// each request on a goroutine of its own.
func (l *Listener) Accept(ctx context.Context, cfg *ConnConfig) (c *Conn, err error) {
	for r := (*ConnRequest)(nil); ; {
		if r == nil {
			if r, err = l.Next(ctx); err != nil {
				return nil, err
			}
		}
		c, r, err = l.handshake(ctx, r, cfg)
		if r == nil && !slices.ContainsFunc(dialerLeft, func(cause error) bool { return errors.Is(err, cause) }) {
			return c, err
		}
	}
}

const slowHandshake = 2 * time.Second

// handshake accepts r, unless that is slow and another request comes, which it then returns.
func (l *Listener) handshake(ctx context.Context, r *ConnRequest, cfg *ConnConfig) (c *Conn, next *ConnRequest, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var looking sync.WaitGroup
	looking.Add(1)
	impatience := time.AfterFunc(slowHandshake, func() {
		defer looking.Done()
		if next, _ = l.Next(ctx); next != nil {
			cancel()
		}
	})
	if c, err = r.Accept(ctx, cfg); impatience.Stop() {
		return c, nil, err
	}
	cancel()
	if looking.Wait(); next != nil && c != nil {
		return nil, next, c.Close()
	}
	return c, next, err
}

var dialerLeft = []error{ErrRejected, ErrNoAnswer, ErrDisconnected, ErrPeerLost}

// Next returns the next connection request, for a server that looks before it accepts.
func (l *Listener) Next(ctx context.Context) (*ConnRequest, error) {
	r, err := l.drv.Next(ctx)
	if err != nil {
		return nil, wrap("accept", err)
	}
	return &ConnRequest{drv: r, pd: l.pd}, nil
}

// Close stops listening, and rejects the requests that Next has not returned. Connections stay open.
func (l *Listener) Close() error { return wrap("close listener", l.leaf.close()) }

// A ConnRequest is a dialer that waits for one call of Accept or Reject.
type ConnRequest struct {
	drv driver.ConnRequest
	pd  *PD
}

// Data returns the dialer's private data, padded with zeros.
func (r *ConnRequest) Data() []byte { return r.drv.Params().Data }

// LocalAddr returns the address that was dialled.
func (r *ConnRequest) LocalAddr() netip.AddrPort { return r.drv.LocalAddr() }

// RemoteAddr returns the dialer's address.
func (r *ConnRequest) RemoteAddr() netip.AddrPort { return r.drv.RemoteAddr() }

// Accept completes the connection. If it fails, the dialer is rejected.
func (r *ConnRequest) Accept(ctx context.Context, cfg *ConnConfig) (*Conn, error) {
	var c *Conn
	err := r.pd.whileOpen(ctx, func(ctx context.Context) (err error) {
		c, err = r.pd.newConn(cfg, driver.MaxAcceptData, func(qp driver.QP, p driver.ConnParams) (driver.Conn, error) {
			return r.drv.Accept(ctx, qp, p)
		})
		return err
	})
	if err != nil {
		// If the request has had its answer, this does nothing.
		_ = r.drv.Reject(nil)
	}
	return made(c, "accept", err)
}

// Reject refuses the connection. The dialer gets data, up to 148 bytes, in a [RejectError].
func (r *ConnRequest) Reject(data []byte) error { return wrap("reject", r.drv.Reject(data)) }
