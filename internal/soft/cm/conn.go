package cm

import (
	"bytes"
	"context"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mad"
)

var _ driver.Connector = (*Manager)(nil)

// A conn is an ID behind the blocking calls. The caller's goroutine moves the QP
// through its states, so nothing touches it once a failed call has returned.
// The manager's mutex guards the fields.
type conn struct {
	id    *ID
	qp    driver.QP   // set while the end of the connection must break it
	data  string      // without its padding
	next  chan Event  // takes the one event that a blocking call waits for
	onEnd func(error) // called once
	cause error       // why the ID ended
}

// Handle passes the first event to the blocking call, and treats a later one as
// the end of the connection.
func (c *conn) Handle(id *ID, ev Event) {
	id.m.mu.Lock()
	next, qp := c.next, c.qp
	c.next = nil
	if next == nil && qp == nil {
		c.cause = ev.Err // adopt will see to the QP
	}
	id.m.mu.Unlock()
	if next != nil {
		next <- ev
	} else if qp != nil {
		c.finish(qp, ev.Err)
	}
}

func (c *conn) finish(qp driver.QP, cause error) {
	breakQP(qp)
	c.id.m.mu.Lock()
	onEnd := c.onEnd
	c.qp, c.cause, c.onEnd = nil, cause, nil
	c.id.m.mu.Unlock()
	if onEnd != nil {
		onEnd(cause)
	}
}

// adopt ties the QP to the connection, which may have ended already.
func (c *conn) adopt(qp driver.QP, data []byte) {
	c.id.m.mu.Lock()
	c.qp, c.data = qp, string(bytes.TrimRight(data, "\x00"))
	cause := c.cause
	c.id.m.mu.Unlock()
	if cause != nil {
		c.finish(qp, cause)
	}
}

// wait returns the event for a blocking call.
func (m *Manager) wait(ctx context.Context, next <-chan Event) (Event, error) {
	select {
	case ev := <-next:
		return ev, ev.Err
	case <-ctx.Done():
		return Event{}, ctx.Err()
	case <-m.ctx.Done():
		return Event{}, driver.ErrClosed
	}
}

// call sends a request from a new conn, and waits for the answer.
func (m *Manager) call(ctx context.Context, space uint16, typ driver.QPType, to netip.AddrPort, p Params) (*conn, Event, error) {
	if err := ctx.Err(); err != nil {
		return nil, Event{}, err
	}
	next := make(chan Event, 1)
	c := &conn{next: next}
	id := m.NewID(space, typ, c)
	c.id = id
	if err := id.Resolve(netip.Addr{}, to); err != nil {
		return nil, Event{}, err
	}
	m.mu.Lock()
	req, err := id.request(p)
	m.mu.Unlock()
	if err != nil {
		return nil, Event{}, err
	}
	path, err := m.find(ctx, id.route.local, id.service(), false)
	m.mu.Lock()
	ev := id.found(path, err, req, false)
	m.mu.Unlock()
	if err = ev.Err; err == nil {
		ev, err = m.wait(ctx, next)
	}
	if err != nil {
		id.Close()
	}
	return c, ev, err
}

// Dial implements driver.Connector.
func (m *Manager) Dial(ctx context.Context, to netip.AddrPort, qp driver.QP, p driver.ConnParams) (driver.Conn, error) {
	c, ev, err := m.call(ctx, mad.SpaceTCP, driver.RC, to, Params{ConnParams: p, QPN: qp.Num()})
	if err != nil {
		return nil, err
	}
	if err = c.id.move(qp, driver.StateRTR, driver.StateRTS); err == nil {
		if err = c.id.Establish(); err != nil {
			breakQP(qp)
		}
	}
	if err != nil {
		c.id.Close()
		return nil, err
	}
	c.adopt(qp, ev.Peer.Data)
	return c, nil
}

func (c *conn) LocalAddr() netip.AddrPort  { return c.id.LocalAddr() }
func (c *conn) RemoteAddr() netip.AddrPort { return c.id.RemoteAddr() }

func (c *conn) Data() []byte {
	data := make([]byte, driver.MaxAcceptData)
	if c.id.passive {
		data = data[:driver.MaxConnectData]
	}
	copy(data, c.data)
	return data
}

func (c *conn) OnEnd(f func(error)) {
	c.id.m.mu.Lock()
	cause := c.cause
	if cause == nil {
		c.onEnd = f
	}
	c.id.m.mu.Unlock()
	if cause != nil {
		f(cause)
	}
}

func (c *conn) Close() error {
	c.id.m.mu.Lock()
	qp := c.qp
	c.qp, c.onEnd = nil, nil
	c.id.m.mu.Unlock()
	if qp != nil {
		breakQP(qp)
	}
	c.id.Close()
	return nil
}
