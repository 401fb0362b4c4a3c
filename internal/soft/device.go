// Package soft is the software adapter. Its queues are mlx5 rings, its
// transport is RoCEv2 over whatever link.Fabric it is given, and every byte
// passes the key table.
//
// Post and Poll do the work on the caller's goroutine; one background goroutine
// stands in when nobody polls. Locks are taken in this order: a link's receiver,
// a QP, an SRQ, a path, a CQ, and last the device's short-lived ones.
package soft

import (
	crand "crypto/rand"
	"encoding/binary"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/dca"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/soft/cm"
	"github.com/verbena-rdma/verbena/internal/soft/keys"
)

// Config describes a device.
type Config struct {
	Name string
	// Fabric is started and closed by the device.
	Fabric link.Fabric
	// Log, if set, is told why packets and requests are refused.
	Log  *slog.Logger
	Pool PoolConfig
	// QPErrorAfter, if not zero, makes each QP fail after so many requests.
	QPErrorAfter int
	Keys         keys.Config
	// Clock replaces real time. The device then has no goroutine, and moves only
	// in Post, Poll and Step.
	Clock func() time.Duration
	// Seed, if not zero, makes keys and QP numbers repeatable.
	Seed uint64
}

// A Device is a software adapter.
type Device struct {
	*cm.Manager

	name    string
	guid    uint64
	fabric  link.Fabric
	log     *slog.Logger
	now     func() time.Duration
	keys    *keys.Table
	pool    *dca.Pool
	age     time.Duration
	poolMax int // negative: no limit

	closed      atomic.Bool
	lives       atomic.Uint32
	errorAfter  atomic.Int64
	networkType atomic.Bool
	addrs       atomic.Pointer[[]link.Addr]
	onEvent     atomic.Pointer[func(driver.Event)]

	qps      qpTable
	groups   groups
	timers   timers
	backlog  backlog
	progress progress
	totals   totals

	randMu sync.Mutex
	rand   *rand.Rand

	// mu guards the books of objects. The data path never takes it.
	mu        sync.Mutex
	objects   map[io.Closer]struct{}
	counts    [numResources]int
	lastPD    uint32
	pdNumbers map[uint32]bool
	sigSinks  sync.Map // key index -> func(mlx5.SigError)
	sigQueues sync.Map // the CQs that may hold signature errors
}

// Open starts a device.
func Open(cfg Config) (*Device, error) {
	d := &Device{
		name: cfg.Name, fabric: cfg.Fabric, log: cfg.Log, now: cfg.Clock,
		objects: map[io.Closer]struct{}{}, pdNumbers: map[uint32]bool{},
	}
	if err := d.openPool(cfg.Pool); err != nil {
		_ = cfg.Fabric.Close()
		return nil, err
	}
	if d.now == nil {
		start := time.Now()
		d.now = func() time.Duration { return time.Since(start) }
	}
	var seed [32]byte
	if binary.LittleEndian.PutUint64(seed[:], cfg.Seed); cfg.Seed == 0 {
		_, _ = crand.Read(seed[:]) // it cannot fail
	}
	d.rand = rand.New(rand.NewChaCha8(seed))
	// The prefix marks the GUID as locally administered.
	d.guid = 0x02<<56 | d.rand.Uint64()>>8
	d.keys = keys.NewTable(cfg.Keys, d.random)
	d.errorAfter.Store(int64(cfg.QPErrorAfter))
	d.timers.next.Store(int64(never))
	d.addrs.Store(new([]link.Addr))
	d.Manager = cm.New(d.fabric, cm.Config{Log: d.log, GUID: d.guid, Malformed: func() {
		d.totals.update(func(c *driver.Counters) { c.Drops.Malformed++ })
	}})
	d.fabric.Start((*handler)(d))
	addrs := d.fabric.Addrs()
	d.addrs.Store(&addrs)
	if cfg.Clock == nil {
		d.progress.done = make(chan struct{})
		go d.background()
	}
	return d, nil
}

func (d *Device) random() uint32 {
	d.randMu.Lock()
	defer d.randMu.Unlock()
	return d.rand.Uint32()
}

// CM returns the connection manager.
func (d *Device) CM() *cm.Manager { return d.Manager }

// Keys returns the key table.
func (d *Device) Keys() *keys.Table { return d.keys }

// SetQPErrorAfter makes each QP fail after n more requests, or never if n is 0.
func (d *Device) SetQPErrorAfter(n int) {
	d.errorAfter.Store(0)
	d.qps.each(func(q *QP) bool {
		q.mu.Lock()
		q.sinceFault = 0
		q.mu.Unlock()
		return true
	})
	d.errorAfter.Store(int64(n))
}

// ReportNetworkType makes a datagram's completion carry, as a ConnectX's does
// on Ethernet, 2 for IPv4 or 1 for IPv6 in place of the service level.
func (d *Device) ReportNetworkType() { d.networkType.Store(true) }

// Attrs implements driver.Device.
func (d *Device) Attrs() driver.DeviceAttrs {
	return driver.DeviceAttrs{
		Name: d.name, Software: true, Transport: "InfiniBand", GUID: d.guid,
		Firmware: "1.0.0", Ports: 1, Limits: limits, Features: features,
	}
}

func checkPort(port int) error {
	if port != 1 {
		return driver.Invalid("port %d: the device has only port 1", port)
	}
	return nil
}

// Port implements driver.Device.
func (d *Device) Port(port int) (driver.PortAttrs, error) {
	if d.closed.Load() {
		return driver.PortAttrs{}, driver.ErrClosed
	}
	return portOf(*d.addrs.Load()), checkPort(port)
}

// portOf describes the port: it is up while any address is, with the MTU of the first.
func portOf(addrs []link.Addr) driver.PortAttrs {
	p := driver.PortAttrs{State: driver.PortDown, LinkLayer: driver.Ethernet, MTU: maxMTU, MaxMTU: maxMTU}
	for i := len(addrs) - 1; i >= 0; i-- {
		if a := addrs[i]; a.IP.IsValid() {
			if p.MTU = a.MTU; a.Up {
				p.State = driver.PortActive
			}
		}
	}
	return p
}

// GIDs implements driver.Device.
func (d *Device) GIDs(port int) ([]driver.GIDEntry, error) {
	if _, err := d.Port(port); err != nil {
		return nil, err
	}
	var table []driver.GIDEntry
	for i, a := range d.fabric.Addrs() {
		if a.IP.IsValid() {
			table = append(table, driver.GIDEntry{Index: i, GID: driver.GIDOf(a.IP), Type: driver.GIDRoCEv2, Interface: a.Interface})
		}
	}
	return table, nil
}

func (d *Device) hasAddr(ip netip.Addr) bool {
	return slices.ContainsFunc(*d.addrs.Load(), func(a link.Addr) bool { return a.IP == ip })
}

// source returns the local end of an address, and its index in the GID table.
func (d *Device) source(a *driver.Address) (netip.Addr, int, error) {
	if a.Port > 1 {
		return netip.Addr{}, 0, checkPort(int(a.Port))
	}
	if a.GID.Addr().IsUnspecified() {
		return netip.Addr{}, 0, driver.Invalid("the address needs a GID, since the port is RoCE")
	}
	index := a.GIDIndex
	var routed link.Addr
	if index < 0 {
		var err error
		if routed, err = d.fabric.Source(a.GID.Addr()); err != nil {
			return netip.Addr{}, 0, fmt.Errorf("finding the GID that routes to %v: %w", a.GID.Addr(), err)
		}
	}
	for i, local := range d.fabric.Addrs() {
		if local.IP.IsValid() && (i == index || local.IP == routed.IP) {
			return local.IP, i, nil
		}
	}
	if index < 0 {
		return netip.Addr{}, 0, driver.Invalid("%v is reached from %v, which is not in the GID table", a.GID.Addr(), routed.IP)
	}
	return netip.Addr{}, 0, driver.Invalid("the GID table has no entry %d", index)
}

// OnEvent implements driver.Device.
func (d *Device) OnEvent(f func(driver.Event)) { d.onEvent.Store(&f) }

func (d *Device) event(t driver.EventType, owner any) {
	if f := d.onEvent.Load(); f != nil && *f != nil {
		(*f)(driver.Event{Type: t, Owner: owner, Port: 1})
	}
}

// Close implements driver.Device.
func (d *Device) Close() error {
	d.mu.Lock()
	already := d.closed.Swap(true)
	d.mu.Unlock()
	if already {
		return nil
	}
	// QPs go first, so that the acknowledgements they owe precede any goodbye.
	d.qps.each(func(q *QP) bool {
		_ = q.Close()
		return true
	})
	d.Manager.Close()
	d.stopBackground()
	d.closeObjects()
	d.keys.Close()
	d.pool.Close()
	return d.fabric.Close()
}
