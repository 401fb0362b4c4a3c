package host

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/cache"
	"github.com/verbena-rdma/verbena/internal/link/shm"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/roce"
)

// How long an answer is kept if nothing will tell when it turns false, and how
// long if it says that nobody on a port has a lot.
const (
	hearsay = 200 * time.Millisecond
	absence = 10 * time.Millisecond
)

type routeKey struct {
	local, remote netip.Addr
	lot           uint32 // zero unless the path depends on it
}

// A route is a cached answer about the way to somewhere.
type route struct {
	path   link.Path
	source link.Addr
	// The answer holds while peer lives, if set, and until expires, if set.
	peer    *shm.Peer
	expires time.Duration
}

// remember returns the route under key, which it looks up if none holds.
func remember[K comparable](c *cache.Map[K, *route], key K, lookUp func() (*route, error)) (*route, error) {
	old, ok := c.Get(key)
	if ok && (old.peer == nil || !old.peer.Gone()) && (old.expires == 0 || now() < old.expires) {
		return old, nil
	}
	r, err := lookUp()
	if err != nil {
		return nil, err
	}
	c.Set(key, r)
	return r, nil
}

func (f *fabric) Route(local, remote netip.Addr, qpn uint32) (link.Path, error) {
	if f.closed.Load() {
		return nil, shm.ErrClosed
	}
	key := routeKey{local: plain(local), remote: plain(remote)}
	if !key.remote.IsMulticast() {
		if f.link == UDP || !f.table.isLocal(key.remote) {
			return f.networkPath(key.local, key.remote)
		}
		key.lot = lotOf(qpn)
	}
	r, err := remember(&f.routes, key, func() (*route, error) { return f.lookUp(key) })
	if err != nil {
		return nil, err
	}
	return r.path, nil
}

// lookUp finds the way to a group, or to a lot on this host.
func (f *fabric) lookUp(key routeKey) (*route, error) {
	if key.remote.IsMulticast() {
		path, err := f.newGroupPath(key.local, key.remote)
		return &route{path: path}, err
	}
	topic := topicLot(key.lot)
	if number, ok := f.node.Owner(topic, shm.PerHost); ok {
		r, err := f.toDevice(number, key.local, key.remote)
		if !errors.Is(err, shm.ErrGone) && !errors.Is(err, shm.ErrForeign) {
			return r, err
		}
	}
	// It may be another user's device, or something else that speaks RoCE.
	r := &route{expires: now() + hearsay}
	var err error
	if f.link == Auto && key.local.Is4() == key.remote.Is4() &&
		(f.table.fixed && key.local != key.remote || f.node.Claimed(topic, shm.PerHost) || f.strangerAt(key.remote)) {
		r.path, err = f.networkPath(key.local, key.remote)
	} else {
		r.path = newVoidPath(key.local, key.remote)
	}
	return r, err
}

// toDevice returns the way to one of this user's devices.
func (f *fabric) toDevice(number int, local, remote netip.Addr) (r *route, err error) {
	r = &route{}
	switch {
	case number == f.node.Number():
		r.path, err = f.node.SelfPath(local, remote)
	case f.node.Has(topicForced, number):
		r.path, err = f.networkPath(local, remote)
		r.expires = now() + hearsay
	default:
		if r.peer, err = f.node.Reach(number); err == nil {
			r.path = r.peer.Path(local, remote)
		}
	}
	return r, err
}

func (f *fabric) networkPath(local, remote netip.Addr) (link.Path, error) {
	if f.link == SHM {
		return nil, errOnlySHM(remote)
	}
	p, err := f.port(local)
	if err != nil {
		return nil, err
	}
	return p.Path(remote)
}

func errOnlySHM(remote netip.Addr) error {
	return fmt.Errorf("%w to %v: it takes the network, and the link is set to shm", link.ErrNoRoute, remote)
}

// strangerAt reports whether a local address's RoCE port may be held by anything
// but this user's devices.
func (f *fabric) strangerAt(addr netip.Addr) bool {
	return portHeld(addr) && !f.node.AnyMarked(topicBound(addr))
}

// portHeld reports false if it is sure that no socket gets a local address's
// RoCE packets. Binding the port to find out could take a packet from its owner.
func portHeld(addr netip.Addr) bool {
	own := ""
	for b := addr.AsSlice(); len(b) > 0; b = b[4:] {
		own += fmt.Sprintf("%08X", *mem.As[uint32](b))
	}
	suffix := fmt.Sprintf(":%04X", roce.Port)
	for _, name := range []string{"udp", "udp6"} {
		sockets, err := os.ReadFile("/proc/thread-self/net/" + name)
		if err != nil && name == "udp" {
			return true
		}
		for row := range strings.Lines(string(sockets)) {
			if fields := strings.Fields(row); len(fields) > 1 {
				bound, ok := strings.CutSuffix(fields[1], suffix)
				if ok && (strings.HasSuffix(bound, own) || strings.Trim(bound, "0") == "") {
					return true
				}
			}
		}
	}
	return false
}

func (f *fabric) Source(remote netip.Addr) (link.Addr, error) {
	r, err := remember(&f.sources, remote, func() (*route, error) {
		source, err := f.findSource(remote)
		return &route{source: source, expires: now() + hearsay}, err
	})
	if err != nil {
		return link.Addr{}, err
	}
	return r.source, nil
}

func (f *fabric) findSource(zoned netip.Addr) (link.Addr, error) {
	remote := plain(zoned)
	switch {
	case !remote.IsValid():
		return link.Addr{}, fmt.Errorf("%w to an invalid address", link.ErrNoRoute)
	case f.table.isLocal(remote):
		// An address of its own keeps a dialer clear of the listener's socket, which
		// another user could not share at all.
		if !f.table.fixed && remote.Is4() && (f.link == UDP && remote.IsLoopback() || f.link != SHM && f.strangerAt(remote)) {
			return f.adopt(f.table.privateAddr())
		}
		return f.table.nearest(remote)
	case f.link == SHM && !remote.IsMulticast():
		return link.Addr{}, errOnlySHM(remote)
	case f.link == SHM:
		return f.table.nearest(remote)
	}
	ip, err := kernelSource(zoned.Unmap())
	switch a, ok := f.table.entry(ip); {
	case ok:
		return a, nil
	case remote.IsMulticast() || err == nil && f.table.fixed:
		return f.table.nearest(remote)
	case err != nil:
		return a, fmt.Errorf("%w to %v: %w", link.ErrNoRoute, remote, err)
	}
	return f.adopt(ip)
}

// kernelSource asks the routing table by connecting a socket, which sends nothing.
func kernelSource(remote netip.Addr) (netip.Addr, error) {
	c, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(remote, roce.Port)))
	if err != nil {
		if op, ok := errors.AsType[*net.OpError](err); ok {
			err = op.Err
		}
		return netip.Addr{}, err
	}
	defer c.Close()
	return plain(c.LocalAddr().(*net.UDPAddr).AddrPort().Addr()), nil
}
