package verbena

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/settings"
)

// An Address says how to reach a remote port. On Ethernet, GID alone is enough.
type Address struct {
	GID    netip.Addr // the remote port
	LID    uint16     // the remote port on InfiniBand
	Source netip.Addr // the local GID; by default, the one that routes to the peer
	Port   int        // the local port; 1 by default

	ServiceLevel uint8
	TrafficClass uint8
	HopLimit     uint8 // 64 by default
	FlowLabel    uint32
}

func driverGID(a netip.Addr) driver.GID {
	if !a.IsValid() {
		return driver.GID{}
	}
	return driver.GIDOf(a)
}

func publicGID(g driver.GID) netip.Addr {
	if g == (driver.GID{}) {
		return netip.Addr{}
	}
	return g.Addr()
}

func (d *Device) driverAddress(a Address) (driver.Address, error) {
	port := cmp.Or(a.Port, 1)
	out := driver.Address{
		GID: driverGID(a.GID), GIDIndex: -1, LID: a.LID, Port: uint8(port),
		ServiceLevel: a.ServiceLevel, TrafficClass: a.TrafficClass, HopLimit: cmp.Or(a.HopLimit, 64), FlowLabel: a.FlowLabel,
	}
	switch {
	case port < 1 || port > d.attrs.Ports:
		return out, driver.Invalid("%s has no port %d", d.attrs.Name, port)
	case !a.GID.IsValid() && a.LID == 0:
		return out, driver.Invalid("an Address needs a GID or a LID")
	case !a.Source.IsValid():
		return out, nil
	}
	source, err := d.pickGID(port, a.Source)
	out.GIDIndex = source.Index
	return out, err
}

func (d *Device) publicAddress(a driver.Address) Address {
	out := Address{
		GID: publicGID(a.GID), LID: a.LID, Port: int(a.Port),
		ServiceLevel: a.ServiceLevel, TrafficClass: a.TrafficClass, HopLimit: a.HopLimit, FlowLabel: a.FlowLabel,
	}
	if out.GID.IsValid() && a.GIDIndex >= 0 {
		gids, _ := d.GIDs(cmp.Or(out.Port, 1))
		if i := slices.IndexFunc(gids, func(g GID) bool { return g.Index == a.GIDIndex }); i >= 0 {
			out.Source = gids[i].Addr
		}
	}
	return out
}

// pickGID returns a port's entry for addr, or if that is not set, the entry
// that most peers can reach. RoCEv2 comes before RoCEv1 in either case.
func (d *Device) pickGID(port int, addr netip.Addr) (GID, error) {
	gids, err := d.GIDs(port)
	if err != nil {
		return GID{}, err
	}
	if addr.IsValid() {
		gids = slices.DeleteFunc(gids, func(g GID) bool { return g.Addr != addr.Unmap().WithZone("") })
		if len(gids) == 0 {
			return GID{}, driver.Invalid("%v is not an address of port %d of %s", addr, port, d.attrs.Name)
		}
	}
	if len(gids) == 0 {
		return GID{}, fmt.Errorf("port %d of %s has no address", port, d.attrs.Name)
	}
	return slices.MinFunc(gids, func(a, b GID) int { return cmp.Compare(drawbacks(a), drawbacks(b)) }), nil
}

// findPort returns the port that has addr, or if that is not set, the first active one.
func (d *Device) findPort(addr netip.Addr) (port int, gid GID, err error) {
	for port = 1; ; port++ {
		gid, err = d.pickGID(port, addr)
		if port >= d.attrs.Ports || err == nil && addr.IsValid() {
			return port, gid, err
		}
		if attrs, _ := d.Port(port); err == nil && attrs.State == PortActive {
			return port, gid, nil
		}
	}
}

func drawbacks(g GID) (score int) {
	for _, has := range [...]bool{g.Type == GIDRoCEv1, g.Addr.IsLinkLocalUnicast(), g.Addr.IsLoopback(), g.Addr.Is6()} {
		if score <<= 1; has {
			score++
		}
	}
	return score
}

// resolve reads host:port. No host gives the unspecified address, and a name its first address, IPv4 if it has one.
func resolve(ctx context.Context, address string) (netip.AddrPort, error) {
	host, port, err := settings.ParseHostPort(address)
	if err != nil {
		return netip.AddrPort{}, invalid(err)
	}
	if host == "" {
		return netip.AddrPortFrom(netip.IPv6Unspecified(), port), nil
	}
	addr, err := netip.ParseAddr(host)
	if err != nil {
		addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		if err != nil {
			return netip.AddrPort{}, err
		}
		addr = addrs[max(0, slices.IndexFunc(addrs, func(a netip.Addr) bool { return a.Unmap().Is4() }))]
	}
	return netip.AddrPortFrom(addr.Unmap(), port), nil
}

// resolvePeer is resolve for a destination, where no host means this one.
func (d *Device) resolvePeer(ctx context.Context, address string) (netip.AddrPort, error) {
	to, err := resolve(ctx, address)
	if err != nil {
		return to, err
	}
	if to.Port() == 0 {
		return to, driver.Invalid("nothing can listen on port 0")
	}
	if !to.Addr().IsUnspecified() {
		return to, nil
	}
	gids, _ := d.GIDs(1)
	if i := slices.IndexFunc(gids, func(g GID) bool { return g.Addr.IsLoopback() }); i >= 0 {
		return netip.AddrPortFrom(gids[i].Addr, to.Port()), nil
	}
	_, own, err := d.findPort(netip.Addr{})
	return netip.AddrPortFrom(own.Addr, to.Port()), err
}

// dialable replaces the wildcard in a local address, if it stands for one address
// only. A dialer would take the wildcard for its own device's.
func (d *Device) dialable(at netip.AddrPort) netip.AddrPort {
	if at.Addr().IsUnspecified() && d.onlyAddr.IsValid() {
		return netip.AddrPortFrom(d.onlyAddr, at.Port())
	}
	return at
}

// opAt names a call at an address as it was typed, and adds the IP address that
// this came to. If it came to none, the cause quotes it already.
func opAt(op, typed string, resolved netip.AddrPort) string {
	if !resolved.IsValid() {
		return op
	}
	op += " " + strings.TrimSpace(typed)
	if ip := resolved.Addr(); !ip.IsUnspecified() && !strings.Contains(typed, ip.String()) {
		op += " (" + ip.String() + ")"
	}
	return op
}
