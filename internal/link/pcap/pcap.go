// Package pcap records the packets of any link in a file that Wireshark decodes
// as RoCEv2.
//
// The Ethernet, IP and UDP headers and the ICRC are made for the capture; they
// are not the ones of a real wire. A device's end of a frame has the MAC address
// 02:00 followed by its process ID, and the far end has all zeros. So where both
// ends of a link write to one file and each packet is there twice, the filter
// "eth.src != 00:00:00:00:00:00" shows it once.
package pcap

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/cache"
	"github.com/verbena-rdma/verbena/internal/link/faults"
)

var (
	nearMAC = net.HardwareAddr(binary.BigEndian.AppendUint32([]byte{2, 0}, uint32(os.Getpid())))
	farMAC  = make(net.HardwareAddr, 6)
)

type fabric struct {
	link.Fabric
	file  *file
	paths cache.Map[pathKey, *path]
	// peers has the addresses by which processes were last reached, since their
	// packets carry none.
	peers  cache.Map[uint64, *path]
	echoes echoes
}

type pathKey struct {
	inner         link.Path
	local, remote netip.Addr
}

// Wrap returns inner with its packets recorded in the named file, and with no way
// around packets. It adds to a capture that is there, so devices and processes
// can share one, and it refuses a file that holds anything else. Every packet is
// in the file before it is sent or delivered. If writing fails the capture ends,
// and Close returns the error.
func Wrap(inner link.Fabric, name string) (link.Fabric, error) {
	file, err := openFile(name)
	if err != nil {
		return nil, fmt.Errorf("start the packet capture: %w", err)
	}
	return &fabric{Fabric: inner, file: file}, nil
}

func (f *fabric) Start(h link.Handler) { f.Fabric.Start(&handler{h, f}) }

func (f *fabric) Close() error { return errors.Join(f.Fabric.Close(), f.file.close()) }

func (f *fabric) Route(local, remote netip.Addr, qpn uint32) (link.Path, error) {
	inner, err := f.Fabric.Route(local, remote, qpn)
	if err != nil {
		return nil, err
	}
	return f.wrap(pathKey{inner, local, remote}), nil
}

func (f *fabric) Find(ctx context.Context, local netip.Addr, s link.Service, fresh bool) (link.Path, error) {
	inner, err := f.Fabric.Find(ctx, local, s, fresh)
	if err != nil {
		return nil, err
	}
	return f.wrap(pathKey{inner, local, s.Addr.Addr()}), nil
}

func (f *fabric) wrap(k pathKey) *path {
	if p, ok := f.paths.Get(k); ok {
		return p
	}
	p := &path{Path: k.inner, f: f, info: *k.inner.Info()}
	p.info.Sharer, p.info.Direct = nil, false
	p.envelope = envelope{from: k.local.Unmap(), to: k.remote.Unmap(), fromMAC: nearMAC, toMAC: farMAC}
	if p.info.Peer != 0 {
		f.peers.Add(p.info.Peer, p)
	} else {
		p.mayEcho = p.to.IsMulticast() || slices.ContainsFunc(f.Addrs(), func(a link.Addr) bool { return a.IP == p.to })
	}
	return f.paths.Add(k, p)
}

// A path relies on the lock of the one that it wraps.
type path struct {
	link.Path
	f    *fabric
	info link.Info
	envelope
	mayEcho bool // the network may bring its packets back to this device
	pending []byte
}

func (p *path) Info() *link.Info { return &p.info }

func (p *path) Next(n int, datagram bool) []byte {
	p.record()
	p.pending = p.Path.Next(n, datagram)
	return p.pending
}

func (p *path) Cancel() {
	p.pending, p.damage = nil, 0
	p.Path.Cancel()
}

// Corrupt implements faults.Corrupter.
func (p *path) Corrupt(bit int) bool {
	p.damage = bit + 1
	c, ok := p.Path.(faults.Corrupter)
	return ok && c.Corrupt(bit)
}

func (p *path) End() {
	p.record()
	p.Path.End()
}

func (p *path) record() {
	if p.pending == nil {
		return
	}
	if p.mayEcho && p.damage == 0 {
		p.f.echoes.expect(p.from, p.pending)
	}
	e := p.envelope
	p.f.file.write(&e, p.pending)
	p.pending, p.damage = nil, 0
}

type handler struct {
	link.Handler
	f *fabric
}

func (h *handler) Deliver(from *link.Source, packets [][]byte) {
	if from.Kind != link.Self {
		h.record(from, packets)
	}
	h.Handler.Deliver(from, packets)
}

func (h *handler) record(from *link.Source, packets [][]byte) {
	e := envelope{
		from: from.Remote, to: from.Local, fromMAC: farMAC, toMAC: nearMAC,
		foreign: !from.Kin && from.Peer == 0, congested: from.Congested,
	}
	if p, ok := h.f.peers.Get(from.Peer); ok && !from.Remote.IsValid() {
		e.from, e.to = p.to, p.from
	}
	for _, pkt := range packets {
		if !h.f.echoes.match(e.from, pkt) {
			h.f.file.write(&e, pkt)
		}
	}
}

// Granted ignores the offer, which would let data pass without packets.
func (h *handler) Granted(*link.Source, uint32, *link.Grant) {}

func (h *handler) PeerLost(peer uint64) {
	h.f.paths.DeleteFunc(func(_ pathKey, p *path) bool { return p.info.Peer == peer })
	h.f.peers.DeleteFunc(func(id uint64, _ *path) bool { return id == peer })
	h.Handler.PeerLost(peer)
}
