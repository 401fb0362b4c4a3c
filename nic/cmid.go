//go:build linux && (amd64 || arm64)

package nic

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/nic/internal/abi"
)

// A manager is a device's channel to the kernel's connection manager.
type manager struct {
	dev *device

	// idsMu is held while an event is unacknowledged, so destroying an id, which
	// waits for that, happens outside it.
	idsMu   sync.Mutex
	channel uintptr
	watcher *watcher
	ids     map[uintptr]*cmID
	stopped bool
	// destroying counts the ids that have left ids and still use the channel.
	destroying sync.WaitGroup
}

// A cmEvent is a copy of a struct rdma_cm_event.
type cmEvent struct {
	typ, status int32
	conn        abi.ConnParam
	data        []byte
	service     driver.Service
	// child is the new id of a connection request.
	child *cmID
}

// A cmID is a struct rdma_cm_id.
type cmID struct {
	m *manager
	// events has room for every event of an id's life, or for a listener's backlog.
	events chan cmEvent
	gone   chan struct{}
	// onRequest, if set, takes a listener's requests in place of events.
	onRequest func(*cmID)

	mu sync.Mutex
	c  uintptr // 0 once destroyed
}

const idEvents = 8

func (m *manager) start() (err error) {
	if m.stopped {
		return driver.ErrClosed
	}
	if m.dev.noCM != nil {
		return fmt.Errorf("%w: %w", m.dev.unsupported("the connection manager here"), m.dev.noCM)
	}
	if m.watcher != nil {
		return nil
	}
	if m.channel, err = abi.CM.CreateChannel.New(); err != nil {
		return m.dev.failed("opening /dev/infiniband/rdma_cm", err)
	}
	if m.watcher, err = watch(abi.At[abi.EventChannel](m.channel).FD, m.nextCMEvent); err != nil {
		abi.CM.DestroyChannel.Run(m.channel)
	}
	m.ids = map[uintptr]*cmID{}
	return err
}

func (m *manager) newID(space, backlog int, onRequest func(*cmID)) (*cmID, error) {
	m.idsMu.Lock()
	defer m.idsMu.Unlock()
	if err := m.start(); err != nil {
		return nil, err
	}
	var c uintptr
	if err := abi.CM.CreateID.Do(m.channel, abi.Ref(&c), 0, space); err != nil {
		return nil, m.dev.failed("a connection", err)
	}
	id := m.adopt(c, backlog)
	id.onRequest = onRequest
	return id, nil
}

func (m *manager) adopt(c uintptr, room int) *cmID {
	id := &cmID{m: m, c: c, events: make(chan cmEvent, room), gone: make(chan struct{})}
	m.ids[c] = id
	return id
}

func (m *manager) nextCMEvent() bool {
	m.idsMu.Lock()
	var p uintptr
	if abi.CM.GetEvent.Do(m.channel, abi.Ref(&p)) != nil {
		m.idsMu.Unlock()
		return false
	}
	c := abi.At[abi.CMEvent](p)
	ud := c.Datagram()
	e := cmEvent{typ: c.Type, status: c.Status, conn: c.Conn, data: slices.Clone(abi.Slice[byte](c.Conn.Data, int(c.Conn.DataLen)))}
	e.service = driver.Service{Address: addressOf(&ud.Address), QPN: ud.QPN, QKey: ud.QKey, Data: e.data}
	to, ours := m.ids[c.ID], abi.At[abi.ID](c.ID).Context == abi.Addr(m.dev.ctx)
	if e.typ == abi.ConnectRequest {
		to, e.child = m.ids[c.Listener], m.adopt(c.ID, idEvents)
	}
	abi.CM.AckEvent.Run(p)
	// A wildcard listener also hears the machine's other adapters.
	wanted := to != nil && (e.child == nil || ours)
	direct := wanted && e.child != nil && to.onRequest != nil
	if wanted && !direct && e.typ != abi.TimewaitExit && e.typ != abi.AddrChange {
		select {
		case to.events <- e:
		default:
			wanted = false
		}
	}
	m.idsMu.Unlock()
	if direct {
		to.onRequest(e.child)
	} else if !wanted && e.child != nil {
		_ = e.child.reject(nil) // the dialer may be gone
	}
	return true
}

// shutdown destroys every id. The kernel tells their peers.
func (m *manager) shutdown() {
	m.idsMu.Lock()
	w := m.watcher
	m.watcher, m.stopped = nil, true
	m.idsMu.Unlock()
	if w == nil {
		return
	}
	w.stop()
	m.idsMu.Lock()
	var all []*cmID
	for _, id := range m.ids {
		all = append(all, id)
	}
	m.idsMu.Unlock()
	for _, id := range all {
		id.destroy()
	}
	m.destroying.Wait()
	abi.CM.DestroyChannel.Run(m.channel)
}

// destroy also rejects the requests that a listener has queued.
func (id *cmID) destroy() {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.c == 0 {
		return
	}
	m := id.m
	m.idsMu.Lock()
	m.destroying.Add(1)
	defer m.destroying.Done()
	delete(m.ids, id.c)
	m.idsMu.Unlock()
	close(id.gone)
	for drained := false; !drained; {
		select {
		case e := <-id.events:
			if e.child != nil {
				_ = e.child.reject(nil) // the dialer may be gone
			}
		default:
			drained = true
		}
	}
	abi.CM.DestroyID.Run(id.c)
	id.c = 0
}

// do calls a function of librdmacm on the id.
func (id *cmID) do(f abi.Func, args ...any) error {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.c == 0 {
		return driver.ErrClosed
	}
	return f.Do(append([]any{id.c}, args...)...)
}

func (id *cmID) reject(data []byte) error {
	defer id.destroy()
	return id.do(abi.CM.Reject, abi.Ref(privateData(data)), len(data))
}

// privateData copies data to the heap, for the length of a call.
func privateData(data []byte) *[256]byte {
	b := new([256]byte)
	copy(b[:], data)
	return b
}

// offer calls rdma_connect or rdma_accept.
func (id *cmID) offer(f abi.Func, p abi.ConnParam, data []byte) error {
	call := new(struct {
		abi.ConnParam
		data [256]byte
	})
	param := abi.Ref(call) // from here on call is known to be on the heap
	p.Data, p.DataLen = abi.Addr(&call.data), uint8(copy(call.data[:], data))
	call.ConnParam = p
	return id.do(f, param)
}

func (id *cmID) wait(ctx context.Context) (cmEvent, error) {
	select {
	case e := <-id.events:
		return e, nil
	case <-id.gone:
		return cmEvent{}, driver.ErrClosed
	case <-ctx.Done():
		return cmEvent{}, ctx.Err()
	}
}

// expect waits for one of the wanted events, and explains any other.
func (id *cmID) expect(ctx context.Context, wanted ...int32) (cmEvent, error) {
	e, err := id.wait(ctx)
	if err == nil && !slices.Contains(wanted, e.typ) {
		err = e.failure()
	}
	return e, err
}

// Codes of the InfiniBand connection manager.
const (
	rejectNoService = 8
	rejectByProgram = 28
	sidrUnsupported = 1
	sidrRejected    = 2
)

func (e *cmEvent) failure() error {
	errno := syscall.Errno(max(-e.status, 0))
	switch {
	case e.typ == abi.Rejected && e.status == rejectNoService, e.typ == abi.Unreachable && e.status == sidrUnsupported:
		return driver.ErrNoListener
	case e.typ == abi.Rejected && e.status > 0:
		return &driver.RejectError{Reason: int(e.status), Data: e.data}
	case e.typ == abi.Unreachable && e.status == sidrRejected:
		return &driver.RejectError{Reason: rejectByProgram, Data: e.data}
	case e.typ == abi.Rejected: // iWARP has only an error number, the same for both
		if len(e.data) == 0 && errno == syscall.ECONNREFUSED {
			return fmt.Errorf("%w, or %w", driver.ErrNoListener, &driver.RejectError{})
		}
		return &driver.RejectError{Reason: rejectByProgram, Data: e.data}
	case e.typ == abi.Disconnected:
		return driver.ErrDisconnected
	case e.typ == abi.DeviceRemoval:
		return fmt.Errorf("%w: the adapter was removed", driver.ErrNoDevice)
	case errno == syscall.ENODEV:
		return fmt.Errorf("%w: no RDMA adapter has a route there", driver.ErrNoDevice)
	case errno != 0:
		return fmt.Errorf("%w: %w", driver.ErrNoAnswer, errno)
	}
	return fmt.Errorf("%w: connection manager event %d, status %d", driver.ErrNoAnswer, e.typ, e.status)
}
