// Package cm is the software adapter's connection manager. It speaks the
// InfiniBand CM protocol with IP addressing, as Linux's rdma_cm does.
//
// An ID is the event-driven layer, shaped like a struct rdma_cm_id. The blocking
// calls of driver.Connector are built on it.
//
// One mutex guards all state. Handlers and QPs are never called under it: events
// queue up, and the packet or timer that caused them delivers them, in order,
// after it unlocks. A method that a program calls delivers none, so the program
// may hold locks that its handlers take.
package cm

import (
	"context"
	"log/slog"
	"net/netip"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/link"
)

// Config describes a Manager. Every field is optional.
type Config struct {
	// Log is told why a message was refused.
	Log *slog.Logger
	// GUID identifies the device to its peers.
	GUID uint64
	// Malformed is called for each packet that makes no sense.
	Malformed func()
}

// A Manager is the connection manager of one device.
type Manager struct {
	fabric link.Fabric
	cfg    Config
	// ctx ends with Close, which waits for the lookups that run under it.
	ctx     context.Context
	cancel  context.CancelFunc
	lookups sync.WaitGroup

	mu        sync.Mutex
	closed    bool
	blocks    []uint32 // of QP numbers, which go into communication IDs
	peers     map[peerKey]*peer
	bound     map[link.Service]*ID
	accepting map[uint32]*ID // by QP number, while a REP awaits its RTU
	closing   int            // connections that wait for a DREP, or for their turn
	recent    recent
	out       outbox

	events     []delivery
	delivering bool
}

// New returns the connection manager for a fabric, which need not be started yet.
func New(f link.Fabric, cfg Config) *Manager {
	m := &Manager{
		fabric:    f,
		cfg:       cfg,
		peers:     map[peerKey]*peer{},
		bound:     map[link.Service]*ID{},
		accepting: map[uint32]*ID{},
	}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	return m
}

// Established says that a QP got its first packet, which stands in for a lost RTU.
func (m *Manager) Established(qpn uint32) {
	m.mu.Lock()
	defer m.unlockAndDeliver()
	if id := m.accepting[qpn]; id != nil {
		id.gotRTU()
	}
}

// PeerLost ends everything that involves a process which is gone.
func (m *Manager) PeerLost(process uint64) {
	m.mu.Lock()
	defer m.unlockAndDeliver()
	if p := m.peers[peerKey{process: process}]; p != nil {
		p.queued = nil
		for _, id := range p.conns {
			id.peerLost()
		}
	}
}

// Unreachable fails the requests to a host that has nothing on the RoCE port.
// Connections carry on, since the port may be passing to another process.
func (m *Manager) Unreachable(host netip.Addr) {
	m.mu.Lock()
	defer m.unlockAndDeliver()
	p := m.peers[peerKey{host: plain(host)}]
	if p == nil {
		return
	}
	for id := range p.waiting {
		if id.state == requestSent {
			id.fail(id.noListener())
		}
	}
}

// How long Close waits for DREPs: since the last one, and in all.
const (
	closeIdle  = 100 * time.Millisecond
	closeLimit = 2 * time.Second
)

// Close ends every ID without events, tells the peers, and waits briefly for
// their answers. The fabric must still be open.
func (m *Manager) Close() {
	m.mu.Lock()
	if m.closed {
		m.mu.Unlock()
		return
	}
	m.closed = true
	m.cancel()
	var all []*ID
	for _, id := range m.bound {
		all = append(all, id)
	}
	for _, p := range m.peers {
		for _, id := range p.conns {
			all = append(all, id)
		}
	}
	m.mu.Unlock()
	for _, id := range all {
		id.Close()
	}
	m.lookups.Wait()
	m.linger()

	m.mu.Lock()
	defer m.mu.Unlock()
	for _, p := range m.peers {
		p.abandonDisconnects()
	}
	m.out.stop()
}

// linger drives the fabric for as long as disconnections make progress.
func (m *Manager) linger() {
	start, pause := time.Now(), 50*time.Microsecond
	for last, since := 0, start; time.Since(since) < closeIdle && time.Since(start) < closeLimit; {
		m.mu.Lock()
		left := m.closing + m.out.total
		m.mu.Unlock()
		if left == 0 {
			return
		}
		if left != last {
			last, since = left, time.Now()
		}
		if m.fabric.Poll() == 0 {
			time.Sleep(pause)
			pause = min(2*pause, time.Millisecond)
		}
	}
}

// A delivery is an event on its way to an ID's handler.
type delivery struct {
	id *ID
	ev Event
}

func (id *ID) emit(ev Event) {
	if !id.closed {
		id.m.events = append(id.m.events, delivery{id, ev})
	}
}

// unlockAndDeliver unlocks, and calls the handlers of the queued events unless
// another goroutine is doing that.
func (m *Manager) unlockAndDeliver() {
	if !m.delivering {
		m.delivering = true
		for i := 0; i < len(m.events); i++ {
			d := m.events[i]
			m.events[i] = delivery{}
			if l := d.ev.Listener; l != nil && l.closed {
				d.id.close()
			}
			if h, qp := d.id.handler, d.id.qp; !d.id.closed {
				m.mu.Unlock()
				if qp != nil && d.ev.Type == EventResponse {
					d.ev = d.id.complete(qp, d.ev)
				}
				h.Handle(d.id, d.ev)
				m.mu.Lock()
			}
		}
		if m.events = m.events[:0]; cap(m.events) > 256 {
			m.events = nil
		}
		m.delivering = false
	}
	m.mu.Unlock()
}

// plain returns an address as it appears on the wire.
func plain(a netip.Addr) netip.Addr { return a.Unmap().WithZone("") }
