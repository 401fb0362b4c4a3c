package host

import (
	"fmt"
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/cache"
	"github.com/verbena-rdma/verbena/internal/link/events"
	"github.com/verbena-rdma/verbena/internal/link/shm"
)

// The topics under which devices find each other. See shm.Names.
const (
	// topicForced marks a device that takes traffic only from the network.
	topicForced = "udp"
	// topicGroups is notified when anybody joins or leaves any group.
	topicGroups = "groups"
)

func topicLot(lot uint32) string { return fmt.Sprint("lot/", lot) }

func topicService(s link.Service) string {
	return fmt.Sprintf("port/%v/%d/%d", s.Addr.Addr(), s.Space, s.Addr.Port())
}

// topicBound marks the devices that have an address's RoCE port.
func topicBound(addr netip.Addr) string { return "at/" + addr.String() }

// topicIndex marks a device's place among the sockets on an address.
func topicIndex(addr netip.Addr, index int) string { return fmt.Sprintf("index/%v/%d", addr, index) }

func topicMember(group netip.Addr) string { return "member/" + group.String() }

// topicHears marks the members that get a group's IP multicast from an interface.
func topicHears(group netip.Addr, ifname string) string {
	return fmt.Sprintf("hears/%v/%s", group, ifname)
}

// A fabric is the link.Fabric of Linux.
type fabric struct {
	sleeper
	node    *shm.Node
	sockets socketSet
	handler link.Handler
	link    Link
	log     *slog.Logger
	table   *table
	monitor *monitor

	lots      lots
	groups    groups
	ports     atomic.Pointer[[]*port]
	routes    cache.Map[routeKey, *route]
	owners    cache.Map[ownerKey, *route]
	sources   cache.Map[netip.Addr, *route]
	listening sync.Map // the link.Services of this device, one for each address

	mu        sync.Mutex // for opening ports and listeners
	listeners map[*listener]struct{}
	datagrams bool // OpenDatagrams has opened the ports
}

func newFabric(cfg Config) (link.Fabric, error) {
	set, err := events.New()
	if err != nil {
		return nil, err
	}
	f := &fabric{link: cfg.Link, log: cfg.Log, listeners: map[*listener]struct{}{}}
	f.events, f.arm, f.disarm = set, f.armAll, f.disarmAll
	f.sockets.events = set
	// The monitor comes first, so that no change falls between it and the table.
	if f.monitor, err = newMonitor(set, f.hostChanged); err != nil {
		f.log.Warn("changes of address will go unnoticed", "err", err)
	}
	if f.table, err = newTable(cfg); err == nil {
		f.node, err = shm.Open(shm.Config{Events: set, Forwarded: f.takeForwarded, Lost: f.peerLost, Log: cfg.Log})
	}
	if err == nil && f.link == UDP {
		_, err = f.node.Mark(topicForced)
	}
	if err != nil {
		_ = f.Close()
		return nil, err
	}
	return f, nil
}

func (f *fabric) Start(h link.Handler) {
	f.handler = h
	f.node.Start(h)
}

func (f *fabric) Addrs() []link.Addr { return f.table.addrs() }

func (f *fabric) Poll() int {
	n := f.node.Poll()
	if hot := f.sockets.hot.Load(); hot != nil {
		n += f.sockets.poll(*hot, n > 0)
	}
	return n
}

func (f *fabric) armAll() bool { return f.node.Arm() || f.sockets.arm() }

func (f *fabric) disarmAll() {
	f.node.Disarm()
	f.sockets.disarm()
}

func (f *fabric) peerLost() {
	f.routes.DeleteFunc(func(_ routeKey, r *route) bool { return r.peer != nil && r.peer.Gone() })
	f.owners.DeleteFunc(func(_ ownerKey, r *route) bool { return r.peer != nil && r.peer.Gone() })
	f.resteer()
}

// hostChanged follows a change of the host's addresses, links or routes.
func (f *fabric) hostChanged() {
	changed := f.table.refresh()
	for _, p := range f.openedPorts() {
		p.ForgetRoutes()
	}
	f.routes.DeleteFunc(func(_ routeKey, r *route) bool { return r.peer == nil })
	// An IPv6 address can be bound only some time after it appears, so this is
	// tried at every change.
	f.extendWildcards()
	if changed {
		f.handler.AddrsChanged()
	}
}

// adopt puts an address of this host into the GID table.
func (f *fabric) adopt(ip netip.Addr) (link.Addr, error) {
	a, added, err := f.table.adopt(ip)
	if added {
		f.handler.AddrsChanged()
	}
	return a, err
}

func (f *fabric) Close() error {
	f.mu.Lock()
	again := f.closed.Swap(true)
	f.mu.Unlock()
	if again {
		return nil
	}
	f.Wake()
	f.monitor.close()
	// The ports go before the peers, who look at who has a port when they lose one.
	for _, p := range f.openedPorts() {
		p.close()
	}
	f.groups.close()
	if f.node != nil {
		f.node.Close()
	}
	f.events.Close()
	return nil
}

var started = time.Now()

// now is a cheap monotonic time.
func now() time.Duration { return time.Since(started) }
