package shm

import (
	"errors"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mem"
)

// An inbound is a peer's ring, and the segments that came with it.
type inbound struct {
	reader
	conn *conn
	// users counts the channel and its mappings, whose gates are in the ring.
	users atomic.Int32

	mu       sync.Mutex // orders the reading of conn
	segments map[uint64]*mapping
	mapped   int64 // bytes
}

func (n *Node) newInbound(c *conn, ring *ring, peer uint64) *inbound {
	in := &inbound{conn: c, segments: map[uint64]*mapping{}}
	in.reader = reader{ring: ring, rings: n.Rings, far: c, grant: in.takeGrant, origin: link.Source{Kind: link.SHM, Peer: peer, Kin: true}}
	in.users.Store(1)
	return in
}

// receive acts on up to limit messages, and reports whether there were any. Each
// counts as the doorbell, which may have found the socket full. An error ends the channel.
func (in *inbound) receive(limit int) (woke bool, err error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	for range limit {
		m, file, err := in.conn.receive()
		switch {
		case errors.Is(err, unix.EAGAIN):
			return woke, nil
		case err != nil, m.op == opBell:
		case m.op == opSegment && in.segments[m.arg] == nil:
			in.mapSegment(m.arg, file)
		case m.op == opForget:
			in.unmapSegment(m.arg)
		default:
			err = errBadMessage
		}
		closeFile(file)
		if err != nil {
			in.conn.cut()
			return woke, err
		}
		woke = true
		in.rings.heat(&in.reader)
	}
	return woke, nil
}

// mapSegment maps what it safely can. The rest is reached by packets.
func (in *inbound) mapSegment(id uint64, file int) {
	size, resident, err := inspect(file)
	if err != nil || len(in.segments) >= maxSegments || size > maxPeerBytes-in.mapped {
		return
	}
	if m := newMapping(in, file, size, resident); m != nil {
		in.segments[id] = m
		in.mapped += size
	}
}

func (in *inbound) unmapSegment(id uint64) {
	if m := in.segments[id]; m != nil {
		delete(in.segments, id)
		in.mapped -= int64(len(m.bytes))
		m.close()
	}
}

// pin returns a segment that stays mapped until it is unpinned, or nil.
func (in *inbound) pin(id uint64) *mapping {
	in.mu.Lock()
	defer in.mu.Unlock()
	if m := in.segments[id]; m != nil && m.pin() {
		return m
	}
	return nil
}

func (in *inbound) takeGrant(b []byte) bool {
	if len(b) != grantBytes {
		return false
	}
	g := *mem.As[grantRecord](b)
	m := in.pin(g.segment)
	if m == nil {
		// Its memfd may be in the socket still, behind a doorbell that a sleeper needs.
		if woke, _ := in.receive(maxSegments); woke {
			in.rings.wake()
		}
		if m = in.pin(g.segment); m == nil {
			return true
		}
	}
	defer m.unpin()
	if g.length == 0 || g.length > uint64(len(m.bytes)) {
		return g.length == 0
	}
	terms := link.Terms{Key: g.key, Addr: g.addr, Len: g.length, Read: g.read != 0, Write: g.write != 0, Atomic: g.atomic != 0}
	if m.prepare(terms.Write || terms.Atomic) {
		gate := &gate{mapping: m, ring: in.ring, epoch: g.epoch, bytes: m.bytes[:g.length:g.length]}
		in.rings.handler.Granted(&in.origin, g.qpn, &link.Grant{Terms: terms, Gate: gate})
	}
	return true
}

func (in *inbound) close() {
	in.rings.remove(&in.reader)
	in.conn.close()
	in.mu.Lock()
	for id := range in.segments {
		in.unmapSegment(id)
	}
	in.mu.Unlock()
	in.release()
}

func (in *inbound) release() {
	if in.users.Add(-1) == 0 {
		retireRing(in.ring)
	}
}
