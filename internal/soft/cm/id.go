package cm

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mad"
)

// The number of requests that may wait at a listener.
const (
	DefaultBacklog = 1024
	MaxBacklog     = 16384
)

type state uint8

const (
	idle state = iota
	listening
	finding // the fabric looks for the listener
	requestSent
	replyReceived
	requestReceived
	replySent
	established
	disconnectQueued
	disconnectSent
	ended
)

// An ID is a listener, one end of a connection, or a SIDR exchange. There is one
// for each established connection, so it is kept small.
type ID struct {
	m       *Manager
	handler Handler
	route   *route
	wait    *exchange // the message in flight
	binding *binding
	slot    *binding  // the listener whose backlog this request counts against
	qp      driver.QP // if the manager drives it

	transaction       uint64
	localID, remoteID uint32
	qpn, remoteQPN    uint32
	psn, remotePSN    uint32 // each side picks the first PSN that it will receive

	space, port, remotePort uint16

	typ                       driver.QPType
	state                     state
	passive, closed           bool
	mtu                       uint8 // a code
	readDepth, responderDepth uint8
	timeout                   uint8
	retryCount, rnrRetry      uint8
	knocks                    uint8
}

// A binding is a port claimed from the fabric.
type binding struct {
	service          link.Service
	release          func()
	backlog, waiting int
}

// NewID returns an ID in a port space (mad.SpaceTCP and so on). With type UD
// it speaks SIDR; a listener of type 0 takes requests of every type.
func (m *Manager) NewID(space uint16, typ driver.QPType, h Handler) *ID {
	return &ID{m: m, space: space, typ: typ, handler: h}
}

// SetHandler redirects the events that have not been delivered yet.
func (id *ID) SetHandler(h Handler) {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	id.handler = h
}

// Type returns the type of QP that the ID is for.
func (id *ID) Type() driver.QPType { return id.typ }

// LocalAddr is invalid until the ID is bound or resolved.
func (id *ID) LocalAddr() netip.AddrPort {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	switch {
	case id.route != nil:
		return netip.AddrPortFrom(id.route.local, id.port)
	case id.binding != nil:
		return id.binding.service.Addr
	}
	return netip.AddrPort{}
}

// RemoteAddr is invalid until the ID is resolved.
func (id *ID) RemoteAddr() netip.AddrPort {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	if id.route == nil {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(id.route.remote, id.remotePort)
}

// expect returns an error unless the ID is open and in state s.
func (id *ID) expect(s state, call string) error {
	switch {
	case id.closed || id.m.closed:
		return driver.ErrClosed
	case id.state == s:
		return nil
	case id.state == ended:
		return fmt.Errorf("%s: %w", call, driver.ErrDisconnected)
	}
	return driver.Invalid("%s does not fit the state of the connection", call)
}

// Bind claims a port. An unspecified or invalid address means all of the
// device's, and port 0 a free one.
func (id *ID) Bind(at netip.AddrPort) error {
	m, addr := id.m, plain(at.Addr())
	if !addr.IsValid() {
		addr = netip.IPv4Unspecified()
	}
	if m.ctx.Err() != nil {
		return driver.ErrClosed
	}
	s := link.Service{Space: id.space, Addr: netip.AddrPortFrom(addr, at.Port())}
	port, release, err := m.fabric.Listen(s)
	if errors.Is(err, link.ErrInUse) {
		return inUseError{err}
	} else if err != nil {
		return err
	}
	s.Addr = netip.AddrPortFrom(addr, port)

	m.mu.Lock()
	if err = id.expect(idle, "Bind"); err == nil && (id.binding != nil || id.route != nil) {
		err = driver.Invalid("the ID is bound already")
	}
	if err == nil {
		id.binding, id.port = &binding{service: s, release: release}, port
		m.bound[s] = id
	}
	m.mu.Unlock()
	if err != nil {
		release()
	}
	return err
}

// Listen takes requests, on a free port if the ID is not bound. Those beyond the
// backlog are refused at once; see Taken. A backlog below 1 means DefaultBacklog,
// and one above MaxBacklog means that.
func (id *ID) Listen(backlog int) error {
	if !id.LocalAddr().IsValid() {
		if err := id.Bind(netip.AddrPort{}); err != nil {
			return err
		}
	}
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	if err := id.expect(idle, "Listen"); err != nil && (id.state != listening || id.m.closed) {
		return err
	}
	if id.route != nil {
		return driver.Invalid("an ID with a destination cannot listen")
	}
	if backlog < 1 {
		backlog = DefaultBacklog
	}
	id.state, id.binding.backlog = listening, min(backlog, MaxBacklog)
	return nil
}

// Resolve sets the destination. The source is the bound address, else from if
// that is given, else the address that routes there. It does not wait, and has
// no event.
func (id *ID) Resolve(from netip.Addr, to netip.AddrPort) error {
	m := id.m
	if bound := id.LocalAddr().Addr(); specified(bound) {
		from = bound
	}
	remote := plain(to.Addr())
	if !specified(remote) {
		remote = m.ownAddr(plain(from), remote.Is6())
	}
	if remote.IsMulticast() && id.typ != driver.UD {
		return driver.Invalid("cannot connect to the multicast address %v", remote)
	}
	r, err := m.routeTo(from, remote)
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := id.expect(idle, "Resolve"); err != nil {
		return err
	}
	id.route, id.remotePort, id.mtu = r, to.Port(), r.mtu
	if id.port == 0 {
		// Communication IDs tell connections apart, so this need not be unique.
		id.port = uint16(32768 + rand.N(28232))
	}
	return nil
}

// Disconnect moves a QP that the manager drives to StateError, and tells the
// peer. EventDisconnected follows, unless it has come already.
func (id *ID) Disconnect() error {
	id.m.mu.Lock()
	qp, connected := id.qp, id.typ != driver.UD && id.state >= replySent
	id.m.mu.Unlock()
	if !connected {
		return driver.Invalid("the ID is not connected")
	}
	if qp != nil {
		breakQP(qp)
	}
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	if id.state == established || id.state == replySent {
		id.disconnect()
	}
	return nil
}

// Close gives up the ID: it refuses, withdraws or disconnects as its state
// demands, and leaves the QP alone. Only an event that is being delivered at
// that moment can still arrive. A listener's requests live on.
func (id *ID) Close() {
	id.m.mu.Lock()
	b := id.binding
	if id.closed {
		b = nil
	}
	id.close()
	id.m.mu.Unlock()
	if b != nil {
		b.release()
	}
}

func (id *ID) close() {
	if id.closed {
		return
	}
	id.closed, id.handler, id.qp = true, nil, nil
	id.leaveBacklog()
	if id.binding != nil {
		delete(id.m.bound, id.binding.service)
	}
	switch id.state {
	case requestSent:
		id.withdraw()
		id.end()
	case requestReceived, replyReceived:
		id.refuse(mad.RejectConsumer, nil)
	case replySent, established:
		id.disconnect()
	case disconnectQueued, disconnectSent:
	default:
		id.state = ended
	}
}

// message returns the start of a message to the peer.
func (id *ID) message(kind mad.Kind) mad.Message {
	return mad.Message{Kind: kind, Transaction: id.transaction, LocalID: id.localID, RemoteID: id.remoteID}
}

func (id *ID) send(msg mad.Message) { id.m.send(id.route.path, &msg) }

// fail ends the ID with its last event.
func (id *ID) fail(ev Event) {
	id.end()
	id.emit(ev)
}

func (id *ID) peerLost() {
	switch {
	case id.state == requestSent && !id.wait.fresh:
		id.findAgain()
	case id.state >= established:
		id.fail(Event{Type: EventDisconnected, Err: driver.ErrPeerLost})
	default:
		id.fail(Event{Type: EventUnreachable, Err: driver.ErrPeerLost})
	}
}

// checkData refuses private data that a message has no room for.
func checkData(name string, limit int, data []byte) error {
	return driver.CheckLimit("private data of "+name, limit, len(data))
}

// An inUseError matches driver.ErrAddrInUse in the link's words, which may say
// what holds the address.
type inUseError struct{ error }

func (inUseError) Is(target error) bool { return target == driver.ErrAddrInUse }
