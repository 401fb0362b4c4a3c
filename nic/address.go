//go:build linux && (amd64 || arm64)

package nic

import (
	"bytes"
	"cmp"
	"net"
	"net/netip"
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/nic/internal/abi"
)

const defaultHopLimit = 64

// path turns an address into the verbs' form.
func (a *adapter) path(to driver.Address) (abi.AHAttr, error) {
	to.Port = max(to.Port, 1)
	port, err := a.port(int(to.Port))
	if err != nil {
		return abi.AHAttr{}, err
	}
	table, err := a.gids(int(to.Port), port)
	if err != nil {
		return abi.AHAttr{}, err
	}
	return pathOn(port, table, to, routeSource)
}

// pathOn applies the rules of the port's link layer. source asks the routing
// table which local address reaches a peer.
func pathOn(port *abi.PortAttr, table []driver.GIDEntry, to driver.Address, source func(netip.Addr) netip.Addr) (abi.AHAttr, error) {
	c := abi.AHAttr{LID: to.LID, ServiceLevel: to.ServiceLevel, Port: to.Port}
	index := to.GIDIndex
	if port.LinkLayer == abi.LinkEthernet {
		if to.GID == (driver.GID{}) {
			return c, driver.Invalid("an address on Ethernet needs a GID")
		}
		if peer := to.GID.Addr(); index < 0 {
			if index = sourceGID(table, peer, source(peer)); index < 0 {
				return c, driver.Invalid("port %d has no RoCEv2 GID that can reach %v", to.Port, peer)
			}
		}
	} else {
		if to.LID == 0 {
			return c, driver.Invalid("an address on InfiniBand needs a LID")
		}
		// Within a subnet, unicast goes by LID alone.
		local := to.GID == driver.GID{} || len(table) > 0 && bytes.Equal(to.GID[:8], table[0].GID[:8])
		if local && index <= 0 && port.Flags&abi.PortNeedsGRH == 0 {
			return c, nil
		}
		index = max(index, 0)
	}
	if !slices.ContainsFunc(table, func(e driver.GIDEntry) bool { return e.Index == index }) {
		return c, driver.Invalid("port %d has no GID with index %d", to.Port, index)
	}
	c.Global, c.GID, c.GIDIndex = 1, to.GID, uint8(index)
	c.HopLimit, c.TrafficClass, c.FlowLabel = cmp.Or(to.HopLimit, defaultHopLimit), to.TrafficClass, to.FlowLabel
	return c, nil
}

// sourceGID returns the index of the RoCEv2 GID to reach peer from, or -1: the
// routing table's choice if the port has it, else the nearest of the same family and scope.
func sourceGID(table []driver.GIDEntry, peer, routed netip.Addr) int {
	index, best := -1, -1
	for _, e := range table {
		addr := e.GID.Addr()
		if e.Type != driver.GIDRoCEv2 || addr.Is4() != peer.Is4() {
			continue
		}
		if addr == routed {
			return e.Index
		}
		score := 0
		if addr.IsLinkLocalUnicast() == peer.IsLinkLocalUnicast() {
			for score = 1; netip.PrefixFrom(addr, score).Contains(peer); {
				score++
			}
		}
		if score > best {
			index, best = e.Index, score
		}
	}
	return index
}

// routeSource connects a UDP socket, which sends nothing, to learn its source address.
func routeSource(peer netip.Addr) netip.Addr {
	const rocePort = 4791
	c, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(peer, rocePort)))
	if err != nil {
		return netip.Addr{}
	}
	defer c.Close()
	return c.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
}

func addressOf(c *abi.AHAttr) driver.Address {
	return driver.Address{
		GID: c.GID, GIDIndex: int(c.GIDIndex), LID: c.LID, Port: c.Port, ServiceLevel: c.ServiceLevel,
		TrafficClass: c.TrafficClass, HopLimit: c.HopLimit, FlowLabel: c.FlowLabel,
	}
}

// An ah outlives the datagrams that name it, as a region does.
type ah struct {
	object
	pd   *pd
	c    uintptr
	uses driver.Memory
}

func (p *pd) NewAH(to driver.Address) (driver.AH, error) {
	d, h := p.dev, &ah{pd: p}
	if !d.attrs.Features.UD {
		return nil, d.unsupported("UD")
	}
	h.uses.Init(h, func() { _ = h.object.Close() }) // on failure the device's Close tries again
	return made[driver.AH](h, d.create(&h.object, kindAH, func() error {
		attr, err := d.path(to)
		if err != nil {
			return err
		}
		h.c, err = abi.Verbs.CreateAH.New(p.c, abi.Ref(&attr))
		return d.failed("an address handle for "+to.GID.Addr().String(), err)
	}, func() error {
		delete(d.lingering, h)
		return d.failed("freeing an address handle", abi.Verbs.DestroyAH.Do(h.c))
	}, &p.object))
}

func (h *ah) Close() error {
	if h.uses.Close() {
		return nil
	}
	h.dev.life.Lock()
	defer h.dev.life.Unlock()
	if !h.dead.Load() {
		h.dev.lingering[h] = struct{}{}
	}
	return nil
}
