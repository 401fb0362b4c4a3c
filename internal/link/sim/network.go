// Package sim is a network in memory, for tests. It has no goroutine. Make it
// inside a testing/synctest bubble, or give it a clock and move that to Due;
// with a clock, the same seed and the same calls give the same run.
package sim

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/faults"
	"github.com/verbena-rdma/verbena/internal/roce"
)

// Config describes a network. The zero value is instant and loses nothing.
type Config struct {
	// Faults apply to each direction between each pair of addresses, and their
	// seed to all that is random. Down here is a dead switch, which no node
	// notices; for a dead port, use faults.Wrap on the node.
	Faults faults.Config
	// Filter is as for SetFilter.
	Filter func(*Packet) bool
	// Bottleneck stands before each node.
	Bottleneck Bottleneck
	// Capacity, if positive, makes a path full while so many of its packets have
	// not reached their node's Poll.
	Capacity int
	// MTU is the largest payload. Zero means 4096.
	MTU int
	// Foreign makes the nodes take each other for hardware or rxe, not for kin.
	Foreign bool
	// Clock replaces real time. It must not be negative or go back.
	Clock func() time.Duration
}

// A Bottleneck is a switch port with a queue. The zero value is none.
type Bottleneck struct {
	// Rate is in bytes per second.
	Rate int64
	// Queue is how many bytes can wait before packets are lost, and Mark how many
	// before they get the ECN mark. Zero means no limit.
	Queue, Mark int
}

// A Packet is what a filter sees.
type Packet struct {
	From, To netip.Addr
	// Header and Payload are decoded from Data, and are zero if it is malformed.
	roce.Header
	Payload []byte
	// Data is the packet. A filter may change its bytes but not keep them.
	Data []byte
}

// Stats count packets.
type Stats struct {
	Sent       int
	Filtered   int // dropped by the filter
	Lost       int // to faults, or because nobody was there
	Overflowed int // dropped at a bottleneck
	Marked     int // at a bottleneck
	Delivered  int
}

// A Network joins nodes. It is safe for concurrent use.
type Network struct {
	cfg    Config
	filter atomic.Pointer[func(*Packet) bool]

	mu      sync.Mutex // guards the nodes too
	faults  faults.Config
	since   time.Duration // when faults were set
	rng     *rand.Rand
	nodes   []*Node
	byAddr  map[netip.Addr]*Node
	blocks  map[uint32]*Node
	streams uint64
	stats   Stats
}

// NewNetwork returns a network with no nodes.
func NewNetwork(cfg Config) *Network {
	if cfg.Clock == nil {
		start := time.Now()
		cfg.Clock = func() time.Duration { return time.Since(start) }
	}
	if cfg.MTU == 0 {
		cfg.MTU = roce.MaxMTU
	}
	n := &Network{
		cfg:    cfg,
		rng:    rand.New(rand.NewPCG(cfg.Faults.Seed, 0)),
		byAddr: map[netip.Addr]*Node{},
		blocks: map[uint32]*Node{},
	}
	n.SetFaults(cfg.Faults)
	n.SetFilter(cfg.Filter)
	return n
}

// Attach adds a node with one or more addresses. It panics if an open node has
// one of them. Packets for a node that has closed are answered as unreachable,
// and those for an address that was never attached vanish.
func (n *Network) Attach(addrs ...netip.Addr) *Node {
	n.mu.Lock()
	defer n.mu.Unlock()
	node := newNode(n)
	for _, a := range addrs {
		a = a.Unmap()
		if old := n.byAddr[a]; old != nil && !old.closed {
			panic("sim: two nodes have the address " + a.String())
		}
		n.byAddr[a] = node
		node.addrs = append(node.addrs, link.Addr{IP: a, Interface: "sim0", MTU: n.cfg.MTU, Up: true})
	}
	n.nodes = append(n.nodes, node)
	return node
}

// SetFaults changes the faults.
func (n *Network) SetFaults(cfg faults.Config) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.faults, n.since = cfg, n.cfg.Clock()
	for _, node := range n.nodes {
		for _, in := range node.inbound {
			if !in.injected {
				in.line.Set(n.since, cfg)
			}
		}
		signal(node.changed)
	}
}

// SetFilter shows keep every packet as it is sent, before any fault, and drops
// those for which it returns false. Nil keeps all. It runs on the sender's
// goroutine, with the path locked; it may call the methods of the Network.
func (n *Network) SetFilter(keep func(*Packet) bool) { n.filter.Store(&keep) }

// Inject makes a copy of any bytes arrive at once, past the filter and the faults.
func (n *Network) Inject(from, to netip.Addr, packet []byte) {
	p := faults.NewPacket(len(packet), false)
	copy(p.Data, packet)
	n.carry(route{from: from, to: to, injected: true}, p)
}

// Due returns the earliest time at which some node's Poll has work, or
// faults.Never.
func (n *Network) Due() time.Duration {
	n.mu.Lock()
	defer n.mu.Unlock()
	due := faults.Never
	for _, node := range n.nodes {
		due = min(due, node.due())
	}
	return due
}

// Stats returns the counts so far.
func (n *Network) Stats() Stats {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.stats
}

// A route is the two ends of a packet.
type route struct {
	from, to netip.Addr
	injected bool
}

// send takes over p.
func (n *Network) send(r route, p *faults.Packet) {
	if keep := *n.filter.Load(); keep != nil {
		seen := Packet{From: r.from, To: r.to, Data: p.Data}
		seen.Payload, _ = seen.Parse(p.Data)
		if !keep(&seen) {
			p.Free()
			n.mu.Lock()
			n.stats.Sent++
			n.stats.Filtered++
			n.mu.Unlock()
			return
		}
	}
	n.carry(r, p)
}

func (n *Network) carry(r route, p *faults.Packet) {
	n.mu.Lock()
	defer n.mu.Unlock()
	now, sender, to := n.cfg.Clock(), n.byAddr[r.from], n.byAddr[r.to]
	n.stats.Sent++
	switch f := &n.faults; {
	case !r.injected && (f.Down || f.DownAfter > 0 && now-n.since >= f.DownAfter || sender.closed):
		n.stats.Lost++
	case r.to.IsMulticast():
		for _, node := range n.nodes {
			if node.groups[r.to] > 0 {
				node.put(now, r, p.Clone())
			}
		}
	case to == nil:
		n.stats.Lost++
	case to.closed:
		n.stats.Lost++
		if !r.injected && !slices.Contains(sender.unreachable, r.to) {
			sender.unreachable = append(sender.unreachable, r.to)
			signal(sender.changed)
		}
	default:
		to.put(now, r, p)
		return
	}
	p.Free()
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
