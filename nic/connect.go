//go:build linux && (amd64 || arm64)

package nic

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/nic/internal/abi"
)

// rnrTimer, 0.64 ms, replaces the kernel's choice of 655 ms.
const rnrTimer = 12

func checkData(what string, most int, data []byte) error {
	return driver.CheckLimit("the private data of "+what, most, len(data))
}

// connectable returns the QP behind q if it can be connected through d.
func (d *device) connectable(q driver.QP) (*qp, error) {
	own, _ := q.(*qp)
	if own == nil || own.dev != d || own.typ != driver.RC {
		return nil, driver.Invalid("a connection needs an RC QP of %s", d.attrs.Name)
	}
	attrs, err := own.Query()
	if err == nil && attrs.State != driver.StateInit && !d.iWARP() {
		err = fmt.Errorf("%w: a connection needs a QP in %v, not %v", driver.ErrState, driver.StateInit, attrs.State)
	}
	return own, err
}

func (q *qp) connParam(p driver.ConnParams) abi.ConnParam {
	return abi.ConnParam{
		QPN: q.num, SRQ: bit(q.srq != nil), FlowControl: 1, RetryCount: p.RetryCount, RNRRetry: p.RNRRetry,
		ReadDepth:      min(p.ReadDepth, uint8(q.dev.attrs.Limits.ReadDepth)),
		ResponderDepth: min(p.ResponderDepth, uint8(q.dev.responderDepth)),
	}
}

// ready takes q to StateRTS with the attributes that the kernel has settled.
func (id *cmID) ready(q *qp, p abi.ConnParam, timeout uint8) error {
	return q.controlled(func() error {
		for state := driver.StateInit; state <= driver.StateRTS; state++ {
			attr, mask := &abi.QPAttr{State: int32(state)}, new(driver.QPMask)
			if err := id.do(abi.CM.InitQPAttr, abi.Ref(attr), abi.Ref(mask)); err != nil {
				return q.dev.failed("a connection's attributes", err)
			}
			attr.ReadDepth, attr.ResponderDepth = p.ReadDepth, p.ResponderDepth
			attr.MinRNRTimer, attr.Timeout = rnrTimer, cmp.Or(timeout, attr.Timeout)
			if *mask &^= driver.MaskAccess | driver.MaskAltPath | driver.MaskPathMigState; *mask == 0 { // the rights are the program's
				continue
			}
			if err := q.apply(attr, *mask); err != nil {
				return err
			}
		}
		return nil
	})
}

// fail moves q to StateError, unless it is closed.
func (q *qp) fail() {
	_ = q.controlled(func() error { return q.apply(&abi.QPAttr{State: int32(driver.StateError)}, driver.MaskState) })
}

// routeTo returns an id that knows the way to a peer.
func (m *manager) routeTo(ctx context.Context, space int, to netip.AddrPort) (*cmID, error) {
	id, err := m.reach(ctx, space, to)
	if err != nil {
		return nil, err
	}
	if err = id.do(abi.CM.ResolveRoute, resolveMillis); err == nil {
		_, err = id.expect(ctx, abi.RouteResolved)
	}
	if err != nil {
		id.destroy()
		return nil, err
	}
	return id, nil
}

func (d *device) Dial(ctx context.Context, to netip.AddrPort, dq driver.QP, p driver.ConnParams) (_ driver.Conn, err error) {
	q, err := d.connectable(dq)
	if err = firstError(err, checkData("a connection request", driver.MaxConnectData, p.Data)); err != nil {
		return nil, err
	}
	id, err := d.routeTo(ctx, abi.SpaceTCP, to)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			id.destroy()
		}
	}()
	param := q.connParam(p)
	if err := id.offer(abi.CM.Connect, param, p.Data); err != nil {
		return nil, d.failed("a connection request", err)
	}
	// On iWARP the kernel readies the QP and says Established at once.
	e, err := id.expect(ctx, abi.ConnectResponse, abi.Established)
	if err != nil {
		return nil, err
	}
	if e.typ == abi.ConnectResponse {
		param.ReadDepth, param.ResponderDepth = min(param.ReadDepth, e.conn.ReadDepth), min(param.ResponderDepth, e.conn.ResponderDepth)
		if err := id.ready(q, param, p.Timeout); err != nil {
			return nil, err
		}
		if err := id.do(abi.CM.Establish); err != nil {
			return nil, d.failed("establishing a connection", err)
		}
	}
	return newConn(id, q, e.data), nil
}

type listener struct {
	id   *cmID
	addr netip.AddrPort
}

func (m *manager) listen(space int, at netip.AddrPort, backlog int, onRequest func(*cmID)) (*listener, error) {
	id, err := m.newID(space, backlog, onRequest)
	if err != nil {
		return nil, err
	}
	if err = id.bind(at); err == nil {
		err = m.dev.failed(fmt.Sprint("listening on ", at), id.do(abi.CM.Listen, backlog))
	}
	if err != nil {
		id.destroy()
		return nil, err
	}
	addr, _, _ := id.ends()
	return &listener{id, addr}, nil
}

func (d *device) Listen(at netip.AddrPort, backlog int) (driver.Listener, error) {
	l, err := d.listen(abi.SpaceTCP, at, max(backlog, 1), nil)
	return made[driver.Listener](l, err)
}

func (l *listener) Addr() netip.AddrPort { return l.addr }

func (l *listener) Close() error {
	l.id.destroy()
	return nil
}

func (l *listener) Next(ctx context.Context) (driver.ConnRequest, error) {
	e, err := l.id.expect(ctx, abi.ConnectRequest)
	if err != nil {
		return nil, err
	}
	r := &request{id: e.child, event: e}
	r.local, r.remote, _ = e.child.ends()
	return r, nil
}

type endpoints struct{ local, remote netip.AddrPort }

func (e *endpoints) LocalAddr() netip.AddrPort  { return e.local }
func (e *endpoints) RemoteAddr() netip.AddrPort { return e.remote }

type request struct {
	endpoints
	id       *cmID
	event    cmEvent
	answered sync.Once
}

// Params turns round the depths, which the kernel gives from this side's view.
func (r *request) Params() driver.ConnParams {
	c := r.event.conn
	return driver.ConnParams{
		Data: r.event.data, ReadDepth: c.ResponderDepth, ResponderDepth: c.ReadDepth, RetryCount: c.RetryCount, RNRRetry: c.RNRRetry,
	}
}

func (r *request) answer() error {
	err := fmt.Errorf("the connection request is %w: it has been answered", driver.ErrClosed)
	r.answered.Do(func() { err = nil })
	return err
}

func (r *request) Reject(data []byte) error {
	if err := checkData("a rejection", driver.MaxRejectData, data); err != nil {
		return err
	}
	if err := r.answer(); err != nil {
		return err
	}
	return r.id.m.dev.failed("a rejection", r.id.reject(data))
}

func (r *request) Accept(ctx context.Context, dq driver.QP, p driver.ConnParams) (driver.Conn, error) {
	id, d := r.id, r.id.m.dev
	q, err := d.connectable(dq)
	if err = firstError(err, checkData("an acceptance", driver.MaxAcceptData, p.Data)); err != nil {
		return nil, err
	}
	if err := r.answer(); err != nil {
		return nil, err
	}
	param := q.connParam(p)
	param.ReadDepth, param.ResponderDepth = min(param.ReadDepth, r.event.conn.ReadDepth), min(param.ResponderDepth, r.event.conn.ResponderDepth)
	if err = id.ready(q, param, p.Timeout); err == nil {
		err = d.failed("accepting a connection", id.offer(abi.CM.Accept, param, p.Data))
	}
	if err == nil {
		_, err = id.expect(ctx, abi.Established)
	} else if len(id.events) > 0 { // the dialer gave up first, which is the better explanation
		_, err = id.expect(ctx)
	}
	if errors.Is(err, driver.ErrDisconnected) { // its last word overtook its confirmation
		c := makeConn(id, q, r.event.data)
		c.end(err)
		return c, nil
	}
	if err != nil {
		id.destroy()
		q.fail()
		return nil, err
	}
	return newConn(id, q, r.event.data), nil
}

type conn struct {
	endpoints
	id   *cmID
	qp   *qp
	data []byte

	mu     sync.Mutex
	closed bool
	cause  error
	onEnd  func(error)
}

func makeConn(id *cmID, q *qp, data []byte) *conn {
	c := &conn{id: id, qp: q, data: data}
	c.local, c.remote, _ = id.ends()
	q.answered.Store(true)
	if q.dev.iWARP() {
		_ = q.quiet(func() error { q.state = driver.StateRTS; return nil })
	}
	return c
}

// newConn keeps the id until the peer has answered a disconnection, so that the
// kernel repeats a lost one.
func newConn(id *cmID, q *qp, data []byte) *conn {
	c := makeConn(id, q, data)
	go func() {
		_, err := id.expect(context.Background())
		if !errors.Is(err, driver.ErrDisconnected) && !errors.Is(err, driver.ErrClosed) {
			err = fmt.Errorf("%w: %w", driver.ErrPeerLost, err)
		}
		c.end(err)
	}()
	return c
}

func (c *conn) end(cause error) {
	c.mu.Lock()
	tell := !c.closed && !errors.Is(cause, driver.ErrClosed)
	if tell {
		c.qp.fail()
		c.cause = cause
	}
	c.closed = true
	f := c.onEnd
	c.mu.Unlock()
	_ = c.id.do(abi.CM.Disconnect) // answers the peer, if it asked
	c.id.destroy()
	if tell && f != nil {
		f(cause)
	}
}

func (c *conn) Data() []byte { return c.data }

func (c *conn) OnEnd(f func(error)) {
	c.mu.Lock()
	c.onEnd = f
	cause := c.cause
	c.mu.Unlock()
	if cause != nil {
		f(cause)
	}
}

func (c *conn) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.closed {
		c.closed = true
		c.qp.fail()
		if c.id.do(abi.CM.Disconnect) != nil {
			c.id.destroy()
		}
	}
	return nil
}
