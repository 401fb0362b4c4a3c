package host

import (
	"cmp"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/roce"
)

var localhost = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// A table is a device's GID table, and what it knows of the host's addresses.
type table struct {
	// fixed says that the user chose the addresses.
	fixed bool
	log   *slog.Logger
	view  atomic.Pointer[tableView]

	mu      sync.Mutex
	slots   []netip.Addr // the address that each index is kept for
	private netip.Addr
}

// A tableView never changes.
type tableView struct{ gids, host []link.Addr }

func newTable(cfg Config) (*table, error) {
	t := &table{fixed: len(cfg.Addrs) > 0, log: cfg.Log}
	t.view.Store(&tableView{})
	t.refresh()
	for _, a := range cfg.Addrs {
		if _, _, err := t.adopt(plain(a)); err != nil {
			return nil, err
		}
	}
	return t, nil
}

// hostAddrs lists the host's addresses, the most useful first.
func hostAddrs() ([]link.Addr, error) {
	interfaces, err := net.Interfaces()
	var all []link.Addr
	for _, ifi := range interfaces {
		addrs, _ := ifi.Addrs() // one that has just gone has none
		for _, a := range addrs {
			if n, ok := a.(*net.IPNet); ok {
				ip, _ := netip.AddrFromSlice(n.IP)
				ip = plain(ip)
				all = append(all, link.Addr{IP: ip, Interface: ifi.Name, MTU: roce.PathMTU(ifi.MTU, ip.Is6()), Up: ifi.Flags&net.FlagRunning != 0})
			}
		}
	}
	slices.SortStableFunc(all, func(a, b link.Addr) int { return cmp.Compare(rank(a), rank(b)) })
	return all, err
}

func rank(a link.Addr) (r int) {
	for _, worse := range []bool{a.IP.IsLoopback(), !a.Up, a.IP.Is6()} {
		if r *= 2; worse {
			r++
		}
	}
	return r
}

func find(addrs []link.Addr, ip netip.Addr) (link.Addr, bool) {
	for _, a := range addrs {
		if a.IP == ip && ip.IsValid() {
			return a, true
		}
	}
	return link.Addr{}, false
}

// describe returns the entry for an address of this host.
func (v *tableView) describe(ip netip.Addr) (link.Addr, bool) {
	a, ok := find(v.host, ip)
	if ok || !ip.IsLoopback() {
		return a, ok
	}
	// Shared memory needs no interface, so loopback addresses serve even without one.
	if a, ok = find(v.host, localhost); !ok {
		a = link.Addr{Interface: "lo", MTU: maxPathMTU, Up: true}
	}
	a.IP = ip
	return a, true
}

// refresh reads the host's addresses again, and reports whether the table changed.
func (t *table) refresh() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	host, err := hostAddrs()
	if err != nil {
		t.log.Warn("cannot list the host's addresses", "err", err)
		host = t.view.Load().host
	}
	if !t.fixed {
		for _, a := range host {
			// A link-local address means nothing without its zone, which a GID lacks.
			if !slices.Contains(t.slots, a.IP) && (a.IP.Is4() || !a.IP.IsLinkLocalUnicast()) {
				t.slots = append(t.slots, a.IP)
			}
		}
		if !slices.Contains(t.slots, localhost) {
			t.slots = append(t.slots, localhost)
		}
	}
	return t.publish(host)
}

func (t *table) publish(host []link.Addr) (changed bool) {
	v := &tableView{host: host, gids: make([]link.Addr, len(t.slots))}
	for i, ip := range t.slots {
		v.gids[i], _ = v.describe(ip)
	}
	return !slices.Equal(t.view.Swap(v).gids, v.gids)
}

// adopt returns the entry for an address of this host, which it adds if need be.
func (t *table) adopt(ip netip.Addr) (a link.Addr, added bool, err error) {
	if a, ok := t.entry(ip); ok {
		return a, false, nil
	}
	if !t.isLocal(ip) {
		added = t.refresh() // it may be newer than the last word from the kernel
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	v := t.view.Load()
	a, ok := v.describe(ip)
	if !ok {
		return a, added, fmt.Errorf("%w: %v is not an address of this host", link.ErrNoRoute, ip)
	}
	if !slices.Contains(t.slots, ip) {
		t.slots = append(t.slots, ip)
	}
	return a, t.publish(v.host) || added, nil
}

// privateAddr returns a loopback address that is almost surely this device's alone.
func (t *table) privateAddr() netip.Addr {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.private.IsValid() {
		t.private = netip.AddrFrom4([4]byte{127, byte(1 + rand.N(254)), byte(rand.N(256)), byte(1 + rand.N(254))})
	}
	return t.private
}

func (t *table) addrs() []link.Addr { return t.view.Load().gids }

func (t *table) entry(ip netip.Addr) (link.Addr, bool) { return find(t.addrs(), ip) }

// isLocal reports whether an address is this host's.
func (t *table) isLocal(ip netip.Addr) bool {
	_, ok := t.view.Load().describe(ip)
	return ok
}

// nearest returns the entry that best reaches remote without asking the kernel.
func (t *table) nearest(remote netip.Addr) (link.Addr, error) {
	if a, ok := t.entry(remote); ok {
		return a, nil
	}
	var second link.Addr
	for _, a := range t.addrs() {
		switch {
		case !a.IP.IsValid() || a.IP.Is4() != remote.Is4():
		case a.IP.IsLoopback() == remote.IsLoopback():
			return a, nil
		case !second.IP.IsValid() && (t.isLocal(remote) || remote.IsMulticast()):
			second = a
		}
	}
	if !second.IP.IsValid() {
		return second, fmt.Errorf("%w to %v from any address of this device", link.ErrNoRoute, remote)
	}
	return second, nil
}
