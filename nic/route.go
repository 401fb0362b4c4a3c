//go:build linux && (amd64 || arm64)

package nic

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/nic/internal/abi"
)

// resolveMillis bounds the search for an address, and then for a route.
const resolveMillis = 2000

// ends returns the id's addresses, and whether it is tied to another adapter.
func (id *cmID) ends() (local, remote netip.AddrPort, elsewhere bool) {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.c == 0 {
		return local, remote, false
	}
	c := abi.At[abi.ID](id.c)
	return fromSockaddr(&c.Source), fromSockaddr(&c.Destination), c.Context != 0 && c.Context != abi.Addr(id.m.dev.ctx)
}

// bind ties the id to a local address of this adapter.
func (id *cmID) bind(at netip.AddrPort) error {
	d := id.m.dev
	if !at.Addr().IsValid() {
		at = netip.AddrPortFrom(netip.IPv6Unspecified(), at.Port())
	}
	err := id.do(abi.CM.BindAddr, abi.Ref(toSockaddr(at)))
	if errors.Is(err, syscall.EAFNOSUPPORT) && at.Addr().IsUnspecified() {
		err = id.do(abi.CM.BindAddr, abi.Ref(toSockaddr(netip.AddrPortFrom(netip.IPv4Unspecified(), at.Port()))))
	}
	if _, _, elsewhere := id.ends(); elsewhere || errors.Is(err, syscall.ENODEV) || errors.Is(err, syscall.EADDRNOTAVAIL) {
		return driver.Invalid("%v is not an address of %s", at.Addr(), d.attrs.Name)
	}
	return d.failed(fmt.Sprint("address ", at), err)
}

// reach returns an id whose address is resolved through this adapter. If the
// routing table prefers another, it tries the adapter's own addresses.
func (m *manager) reach(ctx context.Context, space int, to netip.AddrPort) (*cmID, error) {
	id, first := m.reachFrom(ctx, space, netip.Addr{}, to)
	if !errors.Is(first, driver.ErrNoDevice) {
		return id, first
	}
	for _, from := range m.dev.addrs() {
		if from.Is4() == to.Addr().Unmap().Is4() && from.IsLinkLocalUnicast() == to.Addr().IsLinkLocalUnicast() {
			if id, err := m.reachFrom(ctx, space, from, to); err == nil || ctx.Err() != nil {
				return id, err
			}
		}
	}
	return nil, first
}

func (m *manager) reachFrom(ctx context.Context, space int, from netip.Addr, to netip.AddrPort) (*cmID, error) {
	id, err := m.newID(space, idEvents, nil)
	if err != nil {
		return nil, err
	}
	source := any(0)
	if from.IsValid() {
		source = abi.Ref(toSockaddr(netip.AddrPortFrom(from, 0)))
	}
	if err = id.do(abi.CM.ResolveAddr, source, abi.Ref(toSockaddr(to)), resolveMillis); err == nil {
		_, err = id.expect(ctx, abi.AddrResolved)
	}
	if _, _, elsewhere := id.ends(); elsewhere || errors.Is(err, syscall.ENODEV) {
		err = fmt.Errorf("%w: the route does not go through %s", driver.ErrNoDevice, m.dev.attrs.Name)
	}
	if err != nil {
		id.destroy()
		return nil, err
	}
	return id, nil
}

// addrs returns the IP addresses in the adapter's GID tables.
func (d *device) addrs() (all []netip.Addr) {
	for port := 1; port <= d.attrs.Ports; port++ {
		table, _ := d.GIDs(port) // a port that cannot be queried has no addresses to offer
		for _, e := range table {
			if addr := e.GID.Addr(); e.Type == driver.GIDRoCEv2 && addr.IsLinkLocalUnicast() {
				all = append(all, addr.WithZone(e.Interface))
			} else if e.Type == driver.GIDRoCEv2 {
				all = append(all, addr)
			}
		}
	}
	return all
}

// toSockaddr returns a struct sockaddr_storage.
func toSockaddr(at netip.AddrPort) *[128]byte {
	b, addr := new([128]byte), at.Addr().Unmap()
	binary.BigEndian.PutUint16(b[2:], at.Port())
	if addr.Is4() {
		binary.NativeEndian.PutUint16(b[:], syscall.AF_INET)
		copy(b[4:], addr.AsSlice())
		return b
	}
	binary.NativeEndian.PutUint16(b[:], syscall.AF_INET6)
	copy(b[8:], addr.AsSlice())
	scope, err := strconv.Atoi(addr.Zone())
	if err != nil && addr.Zone() != "" {
		if link, err := net.InterfaceByName(addr.Zone()); err == nil {
			scope = link.Index
		}
	}
	binary.NativeEndian.PutUint32(b[24:], uint32(scope))
	return b
}

func fromSockaddr(b *[128]byte) netip.AddrPort {
	var addr netip.Addr
	switch binary.NativeEndian.Uint16(b[:]) {
	case syscall.AF_INET:
		addr = netip.AddrFrom4([4]byte(b[4:]))
	case syscall.AF_INET6:
		addr = netip.AddrFrom16([16]byte(b[8:])).Unmap()
		if scope := binary.NativeEndian.Uint32(b[24:]); scope != 0 && addr.IsLinkLocalUnicast() {
			addr = addr.WithZone(strconv.Itoa(int(scope)))
		}
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(b[2:]))
}
