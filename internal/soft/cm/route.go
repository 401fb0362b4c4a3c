package cm

import (
	"fmt"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mad"
)

const hopLimit = 64

// A route is the way to a peer. It never changes, and connections share it.
type route struct {
	local, remote netip.Addr
	gidIndex      int   // of local; negative if the table lacks it
	mtu           uint8 // the code of the largest that the interface carries
	// path and peer are nil until the peer is known.
	path link.Path
	peer *peer
}

func (r *route) address() driver.Address {
	return driver.Address{GID: driver.GIDOf(r.remote), GIDIndex: r.gidIndex, Port: 1, HopLimit: hopLimit}
}

func specified(a netip.Addr) bool { return a.IsValid() && !plain(a).IsUnspecified() }

// newRoute looks local up in the GID table.
func (m *Manager) newRoute(local, remote netip.Addr) *route {
	r := &route{local: plain(local), remote: plain(remote), gidIndex: -1, mtu: mad.MTUCode(4096)}
	for i, a := range m.fabric.Addrs() {
		if plain(a.IP) == r.local {
			r.gidIndex, r.mtu = i, mad.MTUCode(a.MTU)
			break
		}
	}
	return r
}

// routeTo returns the route from local or, if that is unspecified, from the
// address that routes to remote.
func (m *Manager) routeTo(local, remote netip.Addr) (*route, error) {
	if m.ctx.Err() != nil {
		return nil, driver.ErrClosed
	}
	if !specified(local) {
		source, err := m.fabric.Source(remote)
		if err != nil {
			return nil, err
		}
		r := m.newRoute(source.IP, remote)
		r.mtu = mad.MTUCode(source.MTU)
		return r, nil
	}
	r := m.newRoute(local, remote)
	if r.gidIndex < 0 || r.local.Is4() != r.remote.Is4() {
		return nil, fmt.Errorf("%w from %v to %v", link.ErrNoRoute, local, remote)
	}
	return r, nil
}

// ownAddr returns what an unspecified destination stands for: this host.
func (m *Manager) ownAddr(bound netip.Addr, v6 bool) netip.Addr {
	if specified(bound) {
		return bound
	}
	best, score := netip.AddrFrom4([4]byte{127, 0, 0, 1}), 0
	for _, a := range m.fabric.Addrs() {
		s := 1 + bit(a.IP.Is6() == v6) + 2*bit(a.IP.IsLoopback())
		if a.IP.IsValid() && a.Up && int(s) > score {
			best, score = plain(a.IP), int(s)
		}
	}
	return best
}

func bit(b bool) uint8 {
	if b {
		return 1
	}
	return 0
}
