//go:build linux && (amd64 || arm64)

package nic

import (
	"errors"
	"net/netip"
	"testing"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/nic/internal/abi"
)

func gid(s string) driver.GID { return driver.GIDOf(netip.MustParseAddr(s)) }

func TestRoCEPicksTheGIDThatRoutesToThePeer(t *testing.T) {
	var table []driver.GIDEntry // as mlx5 fills it: each address under both versions
	for i, addr := range []string{"fe80::1", "10.0.0.1", "10.1.0.1", "2001:db8::1"} {
		table = append(table, driver.GIDEntry{Index: 2 * i, GID: gid(addr), Type: driver.GIDRoCEv1},
			driver.GIDEntry{Index: 2*i + 1, GID: gid(addr), Type: driver.GIDRoCEv2})
	}
	port := &abi.PortAttr{LinkLayer: abi.LinkEthernet}
	for _, c := range []struct {
		peer, routed string
		index, want  int
	}{
		{"10.9.0.7", "10.1.0.1", -1, 5},
		{"10.1.0.7", "172.16.0.1", -1, 5}, // the route leaves by another card
		{"10.0.0.7", "", -1, 3},
		{"2001:db9::7", "", -1, 7},
		{"fe80::7", "", -1, 1},
		{"10.1.0.7", "10.1.0.1", 2, 2},
	} {
		source := func(netip.Addr) netip.Addr { a, _ := netip.ParseAddr(c.routed); return a }
		got, err := pathOn(port, table, driver.Address{GID: gid(c.peer), GIDIndex: c.index}, source)
		if err != nil || int(got.GIDIndex) != c.want || got.Global != 1 || got.HopLimit == 0 {
			t.Errorf("%+v: got %+v, %v", c, got, err)
		}
	}
	none := func(netip.Addr) netip.Addr { return netip.Addr{} }
	for _, to := range []driver.Address{{GID: gid("10.0.0.7"), GIDIndex: -1}, {GID: gid("fe80::7"), GIDIndex: 9}, {}} {
		if _, err := pathOn(port, table[:2], to, none); !errors.Is(err, driver.ErrInvalid) {
			t.Errorf("%+v: got %v", to, err)
		}
	}
}

func TestInfiniBandGoesByLID(t *testing.T) {
	table := []driver.GIDEntry{{GID: gid("fe80::1")}}
	for _, c := range []struct {
		to            driver.GID
		flags, global uint8
	}{
		{driver.GID{}, 0, 0},
		{gid("fe80::2"), 0, 0},
		{gid("fe80::2"), abi.PortNeedsGRH, 1},
		{gid("fec0::2"), 0, 1},
		{gid("ff12:401b::1"), 0, 1},
	} {
		got, err := pathOn(&abi.PortAttr{Flags: c.flags}, table, driver.Address{GID: c.to, LID: 9, GIDIndex: -1}, nil)
		if err != nil || got.LID != 9 || got.Global != c.global {
			t.Errorf("%+v: got %+v, %v", c, got, err)
		}
	}
	if _, err := pathOn(new(abi.PortAttr), table, driver.Address{GID: gid("fe80::2")}, nil); !errors.Is(err, driver.ErrInvalid) {
		t.Errorf("no LID: got %v", err)
	}
}

func TestSockaddrRoundTrip(t *testing.T) {
	for _, s := range []string{"192.0.2.1:7471", "[2001:db8::1]:1", "[fe80::1%3]:65535"} {
		if want := netip.MustParseAddrPort(s); fromSockaddr(toSockaddr(want)) != want {
			t.Errorf("%v came back as %v", want, fromSockaddr(toSockaddr(want)))
		}
	}
}
