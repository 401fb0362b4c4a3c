package cm

import (
	"context"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mad"
)

// A listener queues requests for Next. The manager's mutex guards the queue.
type listener struct {
	id      *ID
	queue   []*request
	arrived chan struct{} // holds a token while the queue may have a request
	done    chan struct{}
	closed  atomic.Bool
}

// Listen implements driver.Connector.
func (m *Manager) Listen(at netip.AddrPort, backlog int) (driver.Listener, error) {
	l := &listener{arrived: make(chan struct{}, 1), done: make(chan struct{})}
	l.id = m.NewID(mad.SpaceTCP, driver.RC, l)
	if err := l.id.listenAt(at, backlog); err != nil {
		return nil, err
	}
	return l, nil
}

func (id *ID) listenAt(at netip.AddrPort, backlog int) error {
	err := id.Bind(at)
	if err == nil {
		err = id.Listen(backlog)
	}
	if err != nil {
		id.Close()
	}
	return err
}

// Handle queues a request, and forgets one whose dialer has left.
func (l *listener) Handle(id *ID, ev Event) {
	id.m.mu.Lock()
	if ev.Type == EventRequest && !l.id.closed {
		l.queue = append(l.queue, &request{id: id, params: ev.Peer.ConnParams})
		l.signal()
	} else if id.slot != nil {
		l.queue = slices.DeleteFunc(l.queue, func(r *request) bool { return r.id == id })
		id.close()
	}
	id.m.mu.Unlock()
}

func (l *listener) signal() {
	select {
	case l.arrived <- struct{}{}:
	default:
	}
}

func (l *listener) Next(ctx context.Context) (driver.ConnRequest, error) {
	for {
		if r := l.pop(); r != nil {
			return r, nil
		}
		select {
		case <-l.arrived:
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-l.done:
			return nil, driver.ErrClosed
		case <-l.id.m.ctx.Done():
			return nil, driver.ErrClosed
		}
	}
}

func (l *listener) pop() *request {
	l.id.m.mu.Lock()
	defer l.id.m.mu.Unlock()
	for len(l.queue) > 0 {
		r := l.queue[0]
		l.queue[0], l.queue = nil, l.queue[1:]
		if r.id.state != requestReceived {
			r.id.close()
			continue
		}
		if len(l.queue) > 0 {
			l.signal()
		}
		r.next = make(chan Event, 1)
		r.conn = &conn{id: r.id, next: r.next}
		r.id.handler = r.conn
		r.id.leaveBacklog()
		return r
	}
	return nil
}

func (l *listener) Addr() netip.AddrPort { return l.id.LocalAddr() }

func (l *listener) Close() error {
	if l.closed.Swap(true) {
		return nil
	}
	l.id.Close()
	close(l.done)
	l.id.m.mu.Lock()
	defer l.id.m.mu.Unlock()
	for _, r := range l.queue {
		r.id.close()
	}
	l.queue = nil
	return nil
}

type request struct {
	id       *ID
	params   driver.ConnParams
	conn     *conn
	next     chan Event
	answered atomic.Bool
}

func (r *request) Params() driver.ConnParams  { return r.params }
func (r *request) LocalAddr() netip.AddrPort  { return r.id.LocalAddr() }
func (r *request) RemoteAddr() netip.AddrPort { return r.id.RemoteAddr() }

// claim allows one answer. Data that is too long does not use it up.
func (r *request) claim(name string, limit int, data []byte) error {
	err := checkData(name, limit, data)
	if err == nil && r.answered.Swap(true) {
		err = driver.Invalid("the request has been answered already")
	}
	return err
}

func (r *request) Accept(ctx context.Context, qp driver.QP, p driver.ConnParams) (driver.Conn, error) {
	if err := r.claim("a reply", driver.MaxAcceptData, p.Data); err != nil {
		return nil, err
	}
	if err := r.accept(ctx, qp, &Params{ConnParams: p, QPN: qp.Num()}); err != nil {
		r.id.Close()
		select {
		case ev := <-r.next:
			if ev.Err != nil {
				err = ev.Err // says how the dialer left
			}
		default:
		}
		return nil, err
	}
	r.conn.adopt(qp, r.params.Data)
	return r.conn, nil
}

func (r *request) accept(ctx context.Context, qp driver.QP, p *Params) error {
	id := r.id
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := id.agree(p); err != nil {
		return err
	}
	// The dialer's first message can be polled, and answered, before Accept returns.
	if err := id.move(qp, driver.StateRTR, driver.StateRTS); err != nil {
		return err
	}
	err := id.reply(p)
	if err == nil {
		_, err = id.m.wait(ctx, r.next)
	}
	if err != nil {
		breakQP(qp)
	}
	return err
}

func (r *request) Reject(data []byte) error {
	if err := r.claim("a rejection", driver.MaxRejectData, data); err != nil {
		return err
	}
	_ = r.id.Reject(data) // a dialer that has left needs no answer
	r.id.Close()
	return nil
}
