package sim

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/faults"
)

const (
	blocks = 1 << 24 / link.BlockSize
	// Listen picks from the dynamic ports.
	firstPort, ports = 49152, 16384
)

// A Node is one host of a Network. Like a real network, and unlike shared
// memory, it knows nothing of the others but their addresses.
type Node struct {
	net     *Network
	addrs   []link.Addr
	handler link.Handler

	wake    chan struct{}
	changed chan struct{} // makes Sleep look again
	polling sync.Mutex

	// The network's lock guards the rest.
	closed      bool
	paths       map[route]*path
	services    map[link.Service]bool
	groups      map[netip.Addr]int
	inbound     []*inbound
	port        port
	unreachable []netip.Addr
	room        bool // a path that was full is no longer
}

var _ link.Fabric = (*Node)(nil)

func newNode(n *Network) *Node {
	return &Node{
		net:      n,
		wake:     make(chan struct{}, 1),
		changed:  make(chan struct{}, 1),
		paths:    map[route]*path{},
		services: map[link.Service]bool{},
		groups:   map[netip.Addr]int{},
	}
}

// Start implements link.Fabric.
func (n *Node) Start(h link.Handler) { n.handler = h }

// Addrs implements link.Fabric.
func (n *Node) Addrs() []link.Addr { return slices.Clone(n.addrs) }

func (n *Node) has(ip netip.Addr) bool {
	return slices.ContainsFunc(n.addrs, func(a link.Addr) bool { return a.IP == ip })
}

// Source implements link.Fabric.
func (n *Node) Source(remote netip.Addr) (link.Addr, error) {
	remote = remote.Unmap()
	for _, a := range n.addrs {
		if a.IP == remote || !n.has(remote) && a.IP.BitLen() == remote.BitLen() {
			return a, nil
		}
	}
	return link.Addr{}, fmt.Errorf("%w to %v", link.ErrNoRoute, remote)
}

// ClaimBlock implements link.Fabric.
func (n *Node) ClaimBlock() (uint32, error) {
	n.net.mu.Lock()
	defer n.net.mu.Unlock()
	const usable = blocks - 2
	start := n.net.rng.Uint32N(usable)
	for i := range uint32(usable) {
		if b := 1 + (start+i)%usable; n.net.blocks[b] == nil {
			n.net.blocks[b] = n
			return b, nil
		}
	}
	return 0, errors.New("every block of QP numbers is taken")
}

// Route implements link.Fabric.
func (n *Node) Route(local, remote netip.Addr, _ uint32) (link.Path, error) {
	r := route{from: local.Unmap(), to: remote.Unmap()}
	n.net.mu.Lock()
	defer n.net.mu.Unlock()
	p := n.paths[r]
	if p == nil {
		if !n.has(r.from) || r.from.BitLen() != r.to.BitLen() {
			return nil, fmt.Errorf("%w from %v to %v", link.ErrNoRoute, local, remote)
		}
		p = &path{node: n, route: r, info: link.Info{Kind: link.Sim, Local: r.from, Remote: r.to, MTU: n.net.cfg.MTU, Lossy: true}}
		n.paths[r] = p
	}
	return p, nil
}

// OpenDatagrams implements link.Fabric.
func (n *Node) OpenDatagrams() error { return nil }

// Join implements link.Fabric.
func (n *Node) Join(local, group netip.Addr) (leave func(), err error) {
	if group = group.Unmap(); !n.has(local.Unmap()) || !group.IsMulticast() {
		return nil, fmt.Errorf("%v cannot join %v", local, group)
	}
	n.net.mu.Lock()
	defer n.net.mu.Unlock()
	if n.closed {
		return nil, net.ErrClosed
	}
	n.groups[group]++
	return n.once(func() { n.groups[group]-- }), nil
}

func (n *Node) once(undo func()) func() {
	return sync.OnceFunc(func() {
		n.net.mu.Lock()
		defer n.net.mu.Unlock()
		undo()
	})
}

// Listen implements link.Fabric.
func (n *Node) Listen(s link.Service) (port uint16, release func(), err error) {
	ip := s.Addr.Addr().Unmap()
	if !wildcard(ip) && !n.has(ip) {
		return 0, nil, fmt.Errorf("%w: %v is not a local address", link.ErrNoRoute, ip)
	}
	n.net.mu.Lock()
	defer n.net.mu.Unlock()
	port = s.Addr.Port()
	if port == 0 {
		start := n.net.rng.IntN(ports)
		for i := range ports {
			if port = uint16(firstPort + (start+i)%ports); !n.taken(s.Space, ip, port) {
				break
			}
		}
	}
	s.Addr = netip.AddrPortFrom(ip, port)
	if n.taken(s.Space, ip, port) {
		return 0, nil, fmt.Errorf("%w: %v", link.ErrInUse, s.Addr)
	}
	n.services[s] = true
	return port, n.once(func() { delete(n.services, s) }), nil
}

func wildcard(ip netip.Addr) bool { return !ip.IsValid() || ip.IsUnspecified() }

func (n *Node) taken(space uint16, ip netip.Addr, port uint16) bool {
	for s := range n.services {
		if s.Space == space && s.Addr.Port() == port && (s.Addr.Addr() == ip || wildcard(ip) || wildcard(s.Addr.Addr())) {
			return true
		}
	}
	return false
}

// Find implements link.Fabric. It cannot tell whether anything listens.
func (n *Node) Find(ctx context.Context, local netip.Addr, s link.Service, _ bool) (link.Path, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	return n.Route(local, s.Addr.Addr(), 1)
}

// Close implements link.Fabric. What the node has sent still arrives.
func (n *Node) Close() error {
	n.net.mu.Lock()
	defer n.net.mu.Unlock()
	n.closed = true
	for _, in := range n.inbound {
		n.net.madeRoom(in)
	}
	n.inbound, n.port, n.unreachable = nil, port{}, nil
	maps.DeleteFunc(n.net.blocks, func(_ uint32, owner *Node) bool { return owner == n })
	n.net.nodes = slices.DeleteFunc(n.net.nodes, func(m *Node) bool { return m == n })
	signal(n.changed)
	return nil
}

type path struct {
	node *Node
	route
	info link.Info

	mu      sync.Mutex
	pending *faults.Packet
}

func (p *path) Info() *link.Info { return &p.info }

func (p *path) Begin() { p.mu.Lock() }

func (p *path) Next(n int, datagram bool) []byte {
	if p.commit(); p.full() {
		return nil
	}
	p.pending = faults.NewPacket(n, datagram)
	return p.pending.Data[:n:n]
}

func (p *path) full() bool {
	n := p.node.net
	if n.cfg.Capacity <= 0 {
		return false
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	to := n.byAddr[p.to]
	if to == nil || to.closed {
		return false
	}
	in := to.inboundFor(p.route)
	full := in.line.Len() >= n.cfg.Capacity
	in.refused = in.refused || full
	return full
}

func (p *path) Cancel() {
	if p.pending != nil {
		p.pending.Free()
		p.pending = nil
	}
}

// Corrupt implements faults.Corrupter.
func (p *path) Corrupt(bit int) bool {
	p.pending.Corrupt, p.pending.Bit = true, bit
	return true
}

func (p *path) End() {
	p.commit()
	p.mu.Unlock()
}

func (p *path) commit() {
	if pkt := p.pending; pkt != nil {
		p.pending = nil
		p.node.net.send(p.route, pkt)
	}
}
