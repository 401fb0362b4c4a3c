package host

import (
	"fmt"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/shm"
	"github.com/verbena-rdma/verbena/internal/link/udp"
	"github.com/verbena-rdma/verbena/internal/mad"
	"github.com/verbena-rdma/verbena/internal/roce"
)

// madAt is where the payload of a packet to QP 1 starts.
const madAt = roce.BTHLen + 8

// lastPolls bounds the reading of a socket that is being closed.
const lastPolls = 64

// A port is this device's socket on the RoCE port of an address, which it may share.
type port struct {
	*socket
	f        *fabric
	addr     netip.Addr
	bound    *shm.Name
	steering steering
}

// port returns the port of a local address, which it opens if need be.
func (f *fabric) port(addr netip.Addr) (*port, error) {
	if p := f.openedPort(addr); p != nil {
		return p, nil
	}
	a, ok := f.table.view.Load().describe(addr)
	if !ok {
		return nil, fmt.Errorf("%w from %v: it is not an address of this host", link.ErrNoRoute, addr)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.openPort(a)
}

func (f *fabric) openedPort(addr netip.Addr) *port {
	for _, p := range f.openedPorts() {
		if p.addr == addr {
			return p
		}
	}
	return nil
}

func (f *fabric) openedPorts() []*port {
	if ports := f.ports.Load(); ports != nil {
		return *ports
	}
	return nil
}

// openPort is port, with mu held.
func (f *fabric) openPort(a link.Addr) (_ *port, err error) {
	if f.closed.Load() {
		return nil, shm.ErrClosed
	}
	if p := f.openedPort(a.IP); p != nil {
		return p, nil
	}
	p := &port{f: f, addr: a.IP}
	p.steering.init(p)
	// Marking comes first, so that whoever sees no other mark was the first to bind.
	if p.bound, err = f.node.Mark(topicBound(a.IP)); err != nil {
		return nil, err
	}
	p.steering.mu.Lock()
	defer p.steering.mu.Unlock()
	if p.socket, err = f.sockets.open(udp.Config{Addr: a.IP, Interface: a.Interface}, p, udp.Open); err != nil {
		p.bound.Release()
		return nil, err
	}
	ports := f.openedPorts()
	f.ports.Store(new(append(ports[:len(ports):len(ports)], p)))
	p.steering.schedule(0)
	return p, nil
}

func (p *port) close() {
	p.steering.close()
	// The socket may hold other devices' packets, such as our last acknowledgement to one.
	for i := 0; i < lastPolls && p.Poll(p) > 0; {
		i++
	}
	p.socket.close()
	p.bound.Release()
}

// Deliver implements udp.Receiver. It keeps this device's packets and passes on the others.
func (p *port) Deliver(from *link.Source, packets [][]byte) {
	f, kept := p.f, 0
	for i, packet := range packets {
		qpn := roce.DestQP(packet)
		if f.lots.owned[lotOf(qpn)].Load() || !p.divert(from, qpn, packets[i:i+1]) {
			packets[kept] = packet
			kept++
		}
	}
	if kept > 0 {
		f.handler.Deliver(from, packets[:kept])
	}
}

// Dropped implements udp.Receiver.
func (p *port) Dropped(cause link.Drop, n int) { p.f.handler.Dropped(cause, n) }

// Unreachable implements udp.Receiver.
func (p *port) Unreachable(remote netip.Addr) { p.f.handler.Unreachable(remote) }

// divert disposes of one packet for a QP that is not this device's. It reports
// false for a management datagram that no other device wants.
func (p *port) divert(from *link.Source, qpn uint32, one [][]byte) bool {
	var owner *shm.Peer
	switch {
	case qpn == mad.QPN:
		if owner = p.madOwner(one[0]); owner == nil {
			return false
		}
	case p.steering.takeProbe(from, qpn, one[0]):
		return true
	default:
		owner = p.lotOwner(lotOf(qpn))
	}
	if owner == nil || owner.Forward(from, one) == 0 {
		p.f.handler.Dropped(link.NoOwner, 1)
	}
	return true
}

func (p *port) madOwner(packet []byte) *shm.Peer {
	s, commID, isRequest, ok := mad.Owner(packet[min(madAt, len(packet)):])
	switch {
	case !ok:
		return nil
	case !isRequest:
		return p.lotOwner(lotOf(commID))
	}
	service := at(link.Service(s), p.addr)
	if _, own := p.f.listening.Load(service); own {
		return nil
	}
	return p.sharer(topicService(service), shm.PerUser)
}

type ownerKey struct {
	port *port
	lot  uint32
}

// lotOwner returns the other device on this port that has a lot, or nil.
func (p *port) lotOwner(lot uint32) *shm.Peer {
	if p.f.lots.owned[lot].Load() {
		return nil
	}
	r, _ := remember(&p.f.owners, ownerKey{p, lot}, func() (*route, error) {
		r := &route{peer: p.sharer(topicLot(lot), shm.PerHost)}
		if r.peer == nil {
			r.expires = now() + absence
		}
		return r, nil
	})
	return r.peer
}

// sharer returns the other device on this port that has claimed a topic, or nil.
func (p *port) sharer(topic string, scope shm.Scope) *shm.Peer {
	node := p.f.node
	number, ok := node.Owner(topic, scope)
	if !ok || number == node.Number() || !node.Has(topicBound(p.addr), number) {
		return nil
	}
	peer, err := node.Reach(number)
	if err != nil {
		p.f.log.Warn("cannot forward packets", "addr", p.addr, "err", err)
	}
	return peer
}

// takeForwarded delivers packets that the kernel gave to another device, unless
// this one has not opened their address to the network.
func (f *fabric) takeForwarded(from *link.Source, packets [][]byte) {
	p := f.openedPort(from.Local)
	if p == nil {
		f.handler.Dropped(link.NoOwner, len(packets))
		return
	}
	f.handler.Deliver(from, packets)
	p.steering.doubt()
}
