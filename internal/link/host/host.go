// Package host is the fabric of a real machine. It joins the shared-memory and
// UDP links under one table of addresses, and picks the link for each peer.
//
// A network socket is opened only to listen on an address or to reach one. All
// the processes of a user can bind an address's RoCE port at once: the kernel is
// told which QP numbers and services are whose, and a packet that still reaches
// the wrong process is forwarded over shared memory.
package host

import (
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/events"
)

// A Link says which links a device uses.
type Link uint8

// The choices.
const (
	// Auto uses shared memory for this user's devices on this host, and UDP otherwise.
	Auto Link = iota
	// SHM never opens a network socket.
	SHM
	// UDP uses the network for every peer, the device itself included.
	UDP
)

// Config describes a fabric.
type Config struct {
	Link Link
	// Addrs is the GID table: addresses of this host, or any in 127/8. If it is
	// empty the table follows the host's addresses.
	Addrs []netip.Addr
	// Log is off if nil.
	Log *slog.Logger
}

// New returns a fabric. Off Linux it reaches only the device itself.
func New(cfg Config) (link.Fabric, error) {
	if cfg.Link > UDP {
		return nil, fmt.Errorf("unknown link %d", cfg.Link)
	}
	if cfg.Log == nil {
		cfg.Log = slog.New(slog.DiscardHandler)
	}
	return newFabric(cfg)
}

// plain returns the form of an address that the fabric works with.
func plain(a netip.Addr) netip.Addr { return a.Unmap().WithZone("") }

// covers reports whether listening on bound includes a. As with sockets, the IPv6
// wildcard includes IPv4.
func covers(bound, a netip.Addr) bool {
	return bound == a || isWildcard(bound) && a.IsValid() && (a.Is4() || !bound.Is4())
}

func isWildcard(a netip.Addr) bool { return !a.IsValid() || a.IsUnspecified() }

// randomPort returns a port from Linux's ephemeral range.
func randomPort() uint16 { return uint16(32768 + rand.N(28232)) }

// A sleeper implements Sleep and Wake.
type sleeper struct {
	events        *events.Set
	woken, closed atomic.Bool
	// arm asks for an event at the next packet, and reports whether Poll has work already.
	arm    func() bool
	disarm func()
}

func (s *sleeper) Sleep(d time.Duration, forPackets bool) {
	var deadline time.Time
	if d >= 0 {
		deadline = time.Now().Add(d)
	}
	for !s.closed.Load() {
		if s.woken.Load() || forPackets && s.arm() {
			s.events.Nudge() // peers are looked after even by a sleep that ends at once
		}
		s.events.Wait(deadline)
		if forPackets {
			s.disarm()
		}
		if s.woken.Swap(false) || forPackets || d >= 0 && !time.Now().Before(deadline) {
			return
		}
	}
}

func (s *sleeper) Wake() {
	s.woken.Store(true)
	s.events.Nudge()
}

// A voidPath leads to nobody.
type voidPath struct {
	buffer
	info link.Info
}

func newVoidPath(local, remote netip.Addr) link.Path {
	return &voidPath{info: link.Info{Kind: link.SHM, Local: local, Remote: remote, MTU: maxPathMTU, Lossy: true}}
}

func (p *voidPath) Info() *link.Info          { return &p.info }
func (p *voidPath) Begin()                    { p.Lock() }
func (p *voidPath) Next(n int, _ bool) []byte { return p.bytes[:n] }
func (p *voidPath) Cancel()                   {}
func (p *voidPath) End()                      { p.Unlock() }

const maxPathMTU = 4096

// A buffer holds one packet of a path.
type buffer struct {
	sync.Mutex
	bytes [maxPathMTU + 64]byte
}
