//go:build linux && (amd64 || arm64)

package nic

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/nic/internal/abi"
)

const announceBacklog = 1024

func (d *device) Resolve(ctx context.Context, to netip.AddrPort, data []byte) (driver.Service, error) {
	if !d.attrs.Features.UD {
		return driver.Service{}, d.unsupported("UD")
	}
	if err := checkData("a service request", driver.MaxResolveData, data); err != nil {
		return driver.Service{}, err
	}
	id, err := d.routeTo(ctx, abi.SpaceUDP, to)
	if err != nil {
		return driver.Service{}, err
	}
	defer id.destroy()
	if err := id.offer(abi.CM.Connect, abi.ConnParam{}, data); err != nil {
		return driver.Service{}, d.failed("a service request", err)
	}
	e, err := id.expect(ctx, abi.Established)
	if e.typ == abi.AddrError { // how the kernel reports a Q_Key that is not its own
		err = d.foreignQKey()
	}
	return made(e.service, err)
}

func (a *adapter) foreignQKey() error {
	return a.unsupported(fmt.Sprintf("a datagram service with a Q_Key other than %#x", abi.UDPQKey))
}

func (d *device) Announce(at netip.AddrPort, qpn, qkey uint32, data []byte) (driver.Announcement, error) {
	if !d.attrs.Features.UD {
		return nil, d.unsupported("UD")
	}
	if qkey != abi.UDPQKey {
		return nil, d.foreignQKey()
	}
	if err := checkData("a service", driver.MaxServiceData, data); err != nil {
		return nil, err
	}
	data = slices.Clone(data)
	l, err := d.listen(abi.SpaceUDP, at, announceBacklog, func(asker *cmID) {
		_ = asker.offer(abi.CM.Accept, abi.ConnParam{QPN: qpn}, data) // the asker repeats its question
		asker.destroy()
	})
	return made[driver.Announcement](l, err)
}

type membership struct {
	id      *cmID
	group   netip.AddrPort
	service driver.Service
}

func (d *device) Join(ctx context.Context, local, group netip.Addr) (driver.Membership, error) {
	if !d.attrs.Features.Multicast {
		return nil, d.unsupported("multicast")
	}
	if group = group.Unmap(); !group.IsMulticast() {
		return nil, driver.Invalid("%v is not a multicast address", group)
	}
	m := &membership{group: netip.AddrPortFrom(group, 0)}
	if !local.IsValid() || local.IsUnspecified() {
		local = netip.Addr{}
		for _, addr := range d.addrs() {
			if addr.Is4() == group.Is4() && (!local.IsValid() || local.IsLinkLocalUnicast()) {
				local = addr
			}
		}
	}
	var err error
	if !local.IsValid() { // InfiniBand's addresses are not in its GID table
		m.id, err = d.reach(ctx, abi.SpaceUDP, m.group)
	} else if m.id, err = d.newID(abi.SpaceUDP, idEvents, nil); err == nil {
		err = m.id.bind(netip.AddrPortFrom(local, 0))
	}
	if err == nil {
		err = d.failed("joining "+group.String(), m.id.do(abi.CM.JoinMulticast, abi.Ref(toSockaddr(m.group)), 0))
	}
	if err == nil {
		var e cmEvent
		e, err = m.id.expect(ctx, abi.MulticastJoin)
		m.service = e.service
	}
	if err != nil && m.id != nil {
		_ = m.Close()
	}
	return made[driver.Membership](m, err)
}

func (m *membership) Group() driver.Service { return m.service }

func (m *membership) Close() error {
	_ = m.id.do(abi.CM.LeaveMulticast, abi.Ref(toSockaddr(m.group))) // destroying the id leaves too, but leaks the library's record
	m.id.destroy()
	return nil
}
