package sim

import (
	"time"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/faults"
)

// A packet goes along the line of its route, through its node's bottleneck, and
// then waits for Poll. The bottleneck is worked out only then, from the times at
// which the packets left their lines.

// An inbound is the line of one route to a node.
type inbound struct {
	route
	line    *faults.Line
	refused bool // its sender waits for room
}

// A port is the state of a node's bottleneck.
type port struct {
	queue []arrival
	free  time.Duration // when the last packet leaves
}

type arrival struct {
	*faults.Packet
	from link.Source
}

func (n *Node) inboundFor(r route) *inbound {
	for _, in := range n.inbound {
		if in.route == r {
			return in
		}
	}
	var cfg faults.Config
	if !r.injected {
		cfg = n.net.faults
	}
	n.net.streams++
	in := &inbound{route: r, line: faults.NewLine(cfg, n.net.streams)}
	n.inbound = append(n.inbound, in)
	return in
}

func (n *Node) put(now time.Duration, r route, p *faults.Packet) {
	if !n.inboundFor(r).line.Put(now, p) {
		n.net.stats.Lost++
	}
	signal(n.changed)
}

func (n *Network) madeRoom(in *inbound) {
	if in.refused {
		in.refused = false
		sender := n.byAddr[in.from]
		sender.room = true
		signal(sender.changed)
	}
}

// earliest returns the line with the next packet, and that packet's time.
func (n *Node) earliest() (first *inbound, due time.Duration) {
	due = faults.Never
	for _, in := range n.inbound {
		if d := in.line.Due(); d < due {
			first, due = in, d
		}
	}
	return first, due
}

func (n *Node) due() time.Duration {
	if len(n.unreachable) > 0 {
		return n.net.cfg.Clock()
	}
	_, due := n.earliest()
	if q := n.port.queue; len(q) > 0 {
		due = min(due, q[0].Due)
	}
	return due
}

// admit passes a packet to the bottleneck.
func (n *Node) admit(r route, p *faults.Packet) {
	from := link.Source{Kind: link.Sim, Local: r.to, Remote: r.from, Kin: !n.net.cfg.Foreign}
	if b := n.net.cfg.Bottleneck; b.Rate > 0 {
		start := max(n.port.free, p.Due)
		waiting := int((start - p.Due).Seconds() * float64(b.Rate))
		if b.Queue > 0 && waiting > 0 && waiting+len(p.Data) > b.Queue {
			n.net.stats.Overflowed++
			p.Free()
			return
		}
		if from.Congested = b.Mark > 0 && waiting >= b.Mark; from.Congested {
			n.net.stats.Marked++
		}
		p.Due = start + time.Duration(len(p.Data))*time.Second/time.Duration(b.Rate)
		n.port.free = p.Due
	}
	n.port.queue = append(n.port.queue, arrival{p, from})
}

// arrived takes the packets whose time has come.
func (n *Node) arrived(now time.Duration) []arrival {
	for in, due := n.earliest(); due <= now; in, due = n.earliest() {
		n.admit(in.route, in.line.Pop())
		n.net.madeRoom(in)
	}
	q, count := n.port.queue, 0
	for ; count < len(q) && q[count].Due <= now; count++ {
		if !q[count].Corrupt {
			n.net.stats.Delivered++
		}
	}
	n.port.queue = q[count:]
	return q[:count]
}

// Poll implements link.Fabric. Its count includes corrupted packets.
func (n *Node) Poll() int {
	if !n.polling.TryLock() {
		return 0
	}
	defer n.polling.Unlock()
	n.net.mu.Lock()
	arrivals, unreachable := n.arrived(n.net.cfg.Clock()), n.unreachable
	n.unreachable = nil
	n.net.mu.Unlock()

	var batch [][]byte
	for i := range arrivals {
		a := &arrivals[i]
		if a.Corrupt {
			n.handler.Dropped(link.BadICRC, 1)
		} else {
			batch = append(batch, a.Data)
		}
		if len(batch) > 0 && (i+1 == len(arrivals) || arrivals[i+1].from != a.from) {
			n.handler.Deliver(&a.from, batch)
			batch = batch[:0]
		}
	}
	for _, a := range arrivals {
		clear(a.Data) // so that a Handler that keeps it shows
		a.Free()
	}
	for _, addr := range unreachable {
		n.handler.Unreachable(addr)
	}
	return len(arrivals)
}

// Sleep implements link.Fabric. It waits in real or synctest time, so it is of no
// use with Config.Clock.
func (n *Node) Sleep(d time.Duration, forPackets bool) {
	end := faults.Never
	if d >= 0 {
		end = faults.After(n.net.cfg.Clock(), d)
	}
	for {
		n.net.mu.Lock()
		now, until := n.net.cfg.Clock(), end
		if n.closed || forPackets && n.room {
			n.room, until = false, now
		} else if forPackets {
			until = min(until, n.due())
		}
		n.net.mu.Unlock()
		if until <= now {
			return
		}
		var timeout <-chan time.Time
		if until != faults.Never {
			timeout = time.After(until - now)
		}
		select {
		case <-n.changed:
		case <-n.wake:
			return
		case <-timeout:
			return
		}
	}
}

// Wake implements link.Fabric.
func (n *Node) Wake() { signal(n.wake) }
