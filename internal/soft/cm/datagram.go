package cm

import (
	"bytes"
	"context"
	"net/netip"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mad"
)

// DatagramQKey is RDMA_UDP_QKEY, the Q_Key of multicast groups and of the UD
// QPs that rdma_cm makes.
const DatagramQKey = 0x01234567

// Resolve implements driver.Connector.
func (m *Manager) Resolve(ctx context.Context, to netip.AddrPort, data []byte) (driver.Service, error) {
	_, ev, err := m.call(ctx, mad.SpaceUDP, driver.UD, to, Params{ConnParams: driver.ConnParams{Data: data}})
	if err != nil {
		return driver.Service{}, err
	}
	return driver.Service{Address: ev.Address, QPN: ev.Peer.QPN, QKey: ev.Peer.QKey, Data: ev.Peer.Data}, nil
}

type announcement struct{ id *ID }

// Announce implements driver.Connector.
func (m *Manager) Announce(at netip.AddrPort, qpn, qkey uint32, data []byte) (driver.Announcement, error) {
	if err := checkData("a service", driver.MaxServiceData, data); err != nil {
		return nil, err
	}
	p := Params{ConnParams: driver.ConnParams{Data: bytes.Clone(data)}, QPN: qpn, QKey: qkey}
	id := m.NewID(mad.SpaceUDP, driver.UD, HandlerFunc(func(id *ID, _ Event) {
		_ = id.Accept(p) // fails only if the asker or the device is gone
		id.Close()
	}))
	if err := id.listenAt(at, 0); err != nil {
		return nil, err
	}
	return announcement{id}, nil
}

func (a announcement) Addr() netip.AddrPort { return a.id.LocalAddr() }

func (a announcement) Close() error {
	a.id.Close()
	return nil
}

type membership struct {
	group driver.Service
	leave func()
}

// Join implements driver.Connector. As under Linux's RoCEv2, a group's GID is
// its IP address.
func (m *Manager) Join(ctx context.Context, local, group netip.Addr) (driver.Membership, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if group = plain(group); !group.IsMulticast() {
		return nil, driver.Invalid("%v is not a multicast address", group)
	}
	r, err := m.routeTo(local, group)
	if err != nil {
		return nil, err
	}
	leave, err := m.fabric.Join(r.local, group)
	if err != nil {
		return nil, err
	}
	return &membership{driver.Service{Address: r.address(), QPN: driver.MulticastQPN, QKey: DatagramQKey}, sync.OnceFunc(leave)}, nil
}

func (g *membership) Group() driver.Service { return g.group }

func (g *membership) Close() error {
	g.leave()
	return nil
}
