package shm

import (
	"errors"
	"net/netip"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mem"
)

// A Peer is another device, for as long as it lives and keeps to the rules.
type Peer struct {
	writer writer
	node   *Node
	id     uint64 // as in link.Info
	number int
	out    *conn
	in     atomic.Pointer[inbound] // nil until the peer has called back
	gone   atomic.Bool
	lender lender
}

// newPeer sends a new ring over out, with mu held. It closes out if that fails.
func (n *Node) newPeer(number int, out *conn) (_ *Peer, err error) {
	var ring *ring
	defer func() {
		if err != nil {
			out.close()
			if ring != nil {
				retireRing(ring)
			}
		}
	}()
	file, err := mem.SealedFile("verbena-ring", ringBytes)
	if err != nil {
		return nil, err
	}
	defer closeFile(file)
	if ring, err = mapRing(file); err != nil {
		return nil, err
	}
	n.lastID++
	p := &Peer{node: n, id: n.lastID, number: number, out: out}
	p.writer = writer{ring: ring, rings: n.Rings, far: out}
	p.lender.peer = p
	if err = out.send(message{op: opHello, arg: uint64(n.number)}, file); err != nil {
		return nil, err
	}
	return p, out.watchWith(n.events, p.serveOutbound)
}

// Path returns a new path to the peer.
func (p *Peer) Path(local, remote netip.Addr) link.Path {
	return newPath(&p.writer, link.Info{Kind: link.SHM, Peer: p.id, Sharer: &p.lender}, local, remote)
}

// Gone reports whether the peer is known to be lost.
func (p *Peer) Gone() bool { return p.gone.Load() }

// Forward passes on packets from the network, and returns how many found room.
func (p *Peer) Forward(from *link.Source, packets [][]byte) (sent int) {
	e := envelope{to: from.Local.As16(), from: from.Remote.As16(), kin: flag(from.Kin), congested: flag(from.Congested)}
	w := &p.writer
	w.mu.Lock()
	defer w.end()
	for _, packet := range packets {
		if envelopeBytes+len(packet) > maxRecord {
			continue
		}
		if b := w.next(envelopeBytes+len(packet), kindForwarded); b != nil {
			copy(e.put(b), packet)
			sent++
		}
	}
	return sent
}

// serveOutbound takes the doorbell for room. Waking was all that it had to do.
func (p *Peer) serveOutbound() {
	m, file, err := p.out.receive()
	closeFile(file)
	if !errors.Is(err, unix.EAGAIN) && (err != nil || m.op != opBell) {
		p.node.serve(func() { p.node.bury(p) })
	}
}

func (p *Peer) serveInbound(in *inbound) {
	if _, err := in.receive(1); err != nil {
		p.node.serve(func() { p.node.bury(p) })
	}
}

// cut ends both connections, which leads to the peer's burial at both ends.
func (p *Peer) cut() {
	p.gone.Store(true)
	if in := p.in.Load(); in != nil {
		in.conn.cut()
	}
	p.out.cut()
}

func (p *Peer) close() {
	p.cut()
	p.lender.close()
	p.writer.stop()
	p.out.close()
	retireRing(p.writer.ring)
	if in := p.in.Load(); in != nil {
		in.close()
	}
}
