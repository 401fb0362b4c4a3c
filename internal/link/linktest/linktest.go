// Package linktest holds what the tests of links share.
package linktest

import (
	"bytes"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/roce"
)

// Packet returns a send with the given PSN and n bytes that depend on it.
func Packet(psn, n int) []byte {
	return Encode(roce.Header{Opcode: roce.SendMiddle, DestQP: link.BlockSize, PSN: roce.PSN(psn)}, n)
}

// Packets returns count packets of n bytes of payload, with PSNs from 0.
func Packets(count, n int) [][]byte {
	packets := make([][]byte, count)
	for i := range packets {
		packets[i] = Packet(i, n)
	}
	return packets
}

// Encode returns a packet with header h and n bytes that depend on its PSN.
func Encode(h roce.Header, n int) []byte {
	pkt := make([]byte, h.Size(n))
	payload := h.Put(pkt, n)
	for i := range payload {
		payload[i] = byte((int(h.PSN) + i) % 251)
	}
	return pkt
}

// Send sends packets in one batch, and returns how many the path had room for.
func Send(p link.Path, packets ...[]byte) int {
	p.Begin()
	defer p.End()
	for i, pkt := range packets {
		room := p.Next(len(pkt), false)
		if room == nil {
			return i
		}
		copy(room, pkt)
	}
	return len(packets)
}

// A Recorder is a link.Handler that keeps what it is told. Its fields may be
// read while nothing calls it.
type Recorder struct {
	mu      sync.Mutex
	Packets [][]byte
	Sources []link.Source // of each packet
	Drops   [link.Injected + 1]int
	Refused []netip.Addr
	Lost    []uint64
	Grants  int
	Changes int
}

func (r *Recorder) locked(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f()
}

// PSNs returns the PSN of each packet, or -1 for one that is malformed.
func (r *Recorder) PSNs() (psns []int) {
	r.locked(func() {
		for _, pkt := range r.Packets {
			var h roce.Header
			if _, err := h.Parse(pkt); err != nil {
				psns = append(psns, -1)
			} else {
				psns = append(psns, int(h.PSN))
			}
		}
	})
	return psns
}

// Deliver implements link.Handler.
func (r *Recorder) Deliver(from *link.Source, packets [][]byte) {
	r.locked(func() {
		for _, pkt := range packets {
			r.Packets, r.Sources = append(r.Packets, bytes.Clone(pkt)), append(r.Sources, *from)
		}
	})
}

// Dropped implements link.Handler.
func (r *Recorder) Dropped(cause link.Drop, n int) { r.locked(func() { r.Drops[cause] += n }) }

// Granted implements link.Handler.
func (r *Recorder) Granted(*link.Source, uint32, *link.Grant) { r.locked(func() { r.Grants++ }) }

// PeerLost implements link.Handler.
func (r *Recorder) PeerLost(peer uint64) { r.locked(func() { r.Lost = append(r.Lost, peer) }) }

// Unreachable implements link.Handler.
func (r *Recorder) Unreachable(a netip.Addr) { r.locked(func() { r.Refused = append(r.Refused, a) }) }

// AddrsChanged implements link.Handler.
func (r *Recorder) AddrsChanged() { r.locked(func() { r.Changes++ }) }

// Equal reports whether two lists hold the same packets in the same order.
func Equal(a, b [][]byte) bool { return slices.EqualFunc(a, b, bytes.Equal) }

// Route returns the path between the first addresses of two fabrics.
func Route(t testing.TB, from, to link.Fabric) link.Path {
	t.Helper()
	p, err := from.Route(from.Addrs()[0].IP, to.Addrs()[0].IP, link.BlockSize)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

// Start starts f with a new Recorder, and closes it at the end of the test.
func Start(t testing.TB, f link.Fabric) *Recorder {
	r := new(Recorder)
	f.Start(r)
	t.Cleanup(func() {
		if err := f.Close(); err != nil {
			t.Error(err)
		}
	})
	return r
}

// Local makes a fabric look like one between processes: its paths are direct, can
// share memory, lose nothing and have no ICRC, and its packets have no addresses.
type Local struct {
	link.Fabric
	Kind link.Kind
	// Handler is what the fabric was started with.
	Handler link.Handler
}

// Peer is the process at the other end of every path of a Local.
const Peer = 7

type localPath struct {
	link.Path
	kind link.Kind
}

func (p localPath) Info() *link.Info {
	return &link.Info{Kind: p.kind, Peer: Peer, MTU: 32 << 10, Direct: true, Sharer: struct{ link.Sharer }{}}
}

type localHandler struct {
	link.Handler
	kind link.Kind
}

func (h localHandler) Deliver(_ *link.Source, packets [][]byte) {
	h.Handler.Deliver(&link.Source{Kind: h.kind, Peer: Peer, Kin: true}, packets)
}

// Start implements link.Fabric.
func (l *Local) Start(h link.Handler) {
	l.Handler = h
	l.Fabric.Start(localHandler{h, l.Kind})
}

// Route implements link.Fabric.
func (l *Local) Route(local, remote netip.Addr, qpn uint32) (link.Path, error) {
	p, err := l.Fabric.Route(local, remote, qpn)
	return localPath{p, l.Kind}, err
}
