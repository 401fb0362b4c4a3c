// Package link says how the software adapter's packets travel. A packet is a
// RoCEv2 packet from its BTH to the end of its padding; a link adds and checks
// whatever else it needs, such as the ICRC.
package link

import (
	"context"
	"errors"
	"net/netip"
	"time"
)

// BlockSize is how many QP numbers a device claims at once. The owner of QP
// number n is the owner of block n / BlockSize.
const BlockSize = 4096

// Errors of a Fabric.
var (
	ErrInUse      = errors.New("address is in use")
	ErrNoListener = errors.New("nothing listens there")
	ErrNoRoute    = errors.New("no route")
)

// A Kind is a type of link.
type Kind uint8

// The links.
const (
	Self Kind = iota + 1 // within one device
	SHM
	UDP
	Sim
)

func (k Kind) String() string { return [...]string{"", "self", "shm", "udp", "sim"}[k] }

// A Fabric is everything outside one adapter: its addresses, its peers, and
// the names by which they find it. It is safe for concurrent use, and no
// method waits for another process unless it takes a context.
type Fabric interface {
	// Start sets the receiver. It comes before every other call.
	Start(Handler)
	// Addrs is the GID table. Indexes are stable: an address that has gone
	// leaves an invalid entry.
	Addrs() []Addr
	// Source returns the local address that routes to remote.
	Source(remote netip.Addr) (Addr, error)

	// ClaimBlock takes a random unused block of QP numbers, never the first or
	// the last, for the life of the fabric.
	ClaimBlock() (uint32, error)
	// Route returns the path from local to QP qpn at remote, or to the members
	// of a group if remote is a multicast address. Paths are shared and need no
	// closing. If nobody is there, the path loses its packets. Asking again for
	// a known path is cheap and allocates nothing.
	Route(local, remote netip.Addr, qpn uint32) (Path, error)
	// OpenDatagrams says that a UD QP is ready to receive from anyone. The
	// fabric opens network sockets for it only if it was told to use the network.
	OpenDatagrams() error
	// Join receives a multicast group's packets until leave is called.
	Join(local, group netip.Addr) (leave func(), err error)

	// Listen claims a service for this device and makes it reachable. It returns
	// the port, which it picks if s has none.
	Listen(s Service) (port uint16, release func(), err error)
	// Find returns the path to the connection manager behind a service, or
	// ErrNoListener if it can tell that there is none. It may answer from a cache
	// unless fresh is set.
	Find(ctx context.Context, local netip.Addr, s Service, fresh bool) (Path, error)

	// Poll hands the packets that have arrived to the Handler, without blocking,
	// and returns their number. Concurrent calls skip what another is reading.
	// It is called in a tight loop: with nothing to do it takes nanoseconds, and
	// makes a system call only for a socket with recent traffic.
	Poll() int
	// Sleep blocks one goroutine, in Go's poller, until Wake is called or d has
	// passed; a negative d is for ever. If forPackets is set it also returns when
	// Poll has work, or when a path that was full has room; otherwise peers are
	// spared the cost of waking it. Either way it looks after new peers, dead
	// peers and quiet sockets, and may call the Handler.
	Sleep(d time.Duration, forPackets bool)
	// Wake ends the current Sleep, or the next one.
	Wake()
	Close() error
}

// An Addr is a local address.
type Addr struct {
	IP        netip.Addr // never IPv4-mapped
	Interface string
	// MTU is the largest path MTU (256 to 4096) that the interface carries.
	MTU int
	Up  bool
}

// A Service is a port of the connection manager.
type Service struct {
	// Space is the port space: the service ID without its port, shifted down.
	Space uint16
	Addr  netip.AddrPort
}

// A Path carries packets to one peer, in order unless it is lossy.
//
// A sender calls Begin, fills the buffers that Next returns, and calls End. The
// path is locked in between. None of these calls the Handler, blocks or allocates.
type Path interface {
	// Info never changes.
	Info() *Info
	Begin()
	// Next commits the previous packet and returns room for exactly n bytes, or
	// nil if the path is full for now. A path whose peer is gone is never full.
	// A datagram's packet (UD, management) must be asked for as such, so that the
	// receiver learns its addresses on every link.
	Next(n int, datagram bool) []byte
	// Cancel withdraws the packet that Next last returned.
	Cancel()
	// End commits the last packet and sends all that are committed.
	End()
}

// Info describes a path.
type Info struct {
	Kind          Kind
	Local, Remote netip.Addr
	// Peer identifies the process at the other end of a Self or SHM path, and is
	// zero on a network.
	Peer uint64
	// MTU is the largest payload. On a network the QP's path MTU applies too;
	// between processes it does not.
	MTU int
	// Lossy says that packets can be lost even while the peer is well.
	Lossy bool
	// Sharer is set if the peer can map allocated memory.
	Sharer Sharer
	// Direct says that the peer is this very device, and that nothing needs to
	// see the packets.
	Direct bool
}

// A Source is where a batch of packets came from.
type Source struct {
	Kind Kind
	Peer uint64 // as in Info
	// Local and Remote are the packets' destination and source. Between
	// processes they are set for datagrams only.
	Local, Remote netip.Addr
	// Kin says that the sender is a software adapter too. On a network its source
	// port, 4791, gives it away.
	Kin bool
	// Congested says that the packets carried the ECN mark.
	Congested bool
}

// From reports whether packets from s may belong to the other end of the path.
func (i *Info) From(s *Source) bool {
	return i.Peer == s.Peer && (s.Peer != 0 || i.Remote == s.Remote)
}

// A Handler is the adapter as its fabric sees it. Its methods may send, may run
// concurrently for different peers, and keep none of their arguments but a Grant.
type Handler interface {
	// Deliver takes packets in their order of arrival. A peer may still be able
	// to write to their memory.
	Deliver(from *Source, packets [][]byte)
	// Dropped reports packets that the link discarded.
	Dropped(cause Drop, n int)
	// Granted takes a peer's offer of memory to QP qpn.
	Granted(from *Source, qpn uint32, g *Grant)
	// PeerLost says that a process is gone, after its last packet was delivered.
	PeerLost(peer uint64)
	// Unreachable says that a host has nothing on the RoCE port.
	Unreachable(remote netip.Addr)
	// AddrsChanged says that Addrs has a new answer.
	AddrsChanged()
}

// A Drop is a link's reason to discard a packet.
type Drop uint8

// The reasons.
const (
	Malformed Drop = iota
	BadICRC
	NoOwner // no process of this host has the destination QP
	Injected
)
