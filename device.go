package verbena

import (
	"errors"
	"net/netip"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A Device is an open adapter.
type Device struct {
	drv   driver.Device
	attrs DeviceAttrs
	life  life
	pds   family[*PD]
	cqs   family[*CQ]

	onlyAddr netip.Addr // set if the settings gave the software adapter just one

	eventMu     sync.Mutex
	events      chan Event
	eventsEnded bool
}

// DeviceAttrs are a device's identity, limits and features.
type DeviceAttrs struct {
	Name             string
	Software         bool
	Transport        string // "InfiniBand", which includes RoCE, or "iWARP"
	GUID             uint64
	VendorID, PartID uint32
	Firmware         string
	Ports            int // they are numbered from 1
	Limits           Limits
	Features         Features
}

// Limits are the largest values that a device accepts. Asking for more is a [LimitError].
type Limits struct {
	PDs, Regions, Windows, CQs, QPs, SRQs, AddressHandles int

	RegionSize    uint64
	RegionBuffers int // buffers joined into one region
	CQSize        int
	QueueDepth    int // requests or receives outstanding on one QP
	SGEs          int // spans in one request
	Inline        int // bytes of Request.Inline
	SRQDepth      int
	ReadDepth     int // reads and atomics in flight on one QP
	MessageSize   int

	MulticastGroups, MulticastQPs int // per device; per group
	KeyNesting                    int // levels of indirect keys
}

// Features say what a device can do beyond RC sends, writes and reads. Using
// one that it lacks is an [UnsupportedError].
type Features struct {
	Atomics, UC, UD, Multicast, SRQ bool
	WindowsType1, WindowsType2      bool
	Reregister                      bool
	ChosenAddress, ChosenKey        bool // RegionConfig.Addr and Key
	ResizeCQ, Timestamps            bool
	Drain                           bool // StateSQD
	PooledQueues                    bool // QPConfig.Pooled
	IndirectKeys, Crypto, Signature bool // see package mkey
}

// PortAttrs describe a port.
type PortAttrs struct {
	State       PortState
	LinkLayer   LinkLayer
	MTU, MaxMTU int    // in bytes
	LID         uint16 // on InfiniBand
}

// A GID is one of a port's addresses. Under RoCEv2 it is an IP address; any
// other GID is written as an IPv6 address.
type GID struct {
	Addr      netip.Addr
	Type      GIDType
	Index     int    // its place in the port's table
	Interface string // the network interface, on Ethernet
}

// An Event is something that happened outside any request. Of QP, CQ, SRQ and
// Port, only the one concerned is set.
type Event struct {
	Type EventType
	QP   *QP
	CQ   *CQ
	SRQ  *SRQ
	Port int
	// Missed counts older events that were discarded to make room for this one.
	Missed int
}

const eventBacklog = 1024

func newDevice(drv driver.Device) *Device {
	a := drv.Attrs()
	d := &Device{drv: drv, events: make(chan Event, eventBacklog), attrs: DeviceAttrs{
		Name: a.Name, Software: a.Software, Transport: a.Transport, GUID: a.GUID,
		VendorID: a.VendorID, PartID: a.PartID, Firmware: a.Firmware, Ports: a.Ports,
		Limits: Limits(a.Limits), Features: Features(a.Features),
	}}
	drv.OnEvent(d.onEvent)
	return d
}

// Name returns the device's name.
func (d *Device) Name() string { return d.attrs.Name }

// Attrs returns the device's identity, limits and features.
func (d *Device) Attrs() DeviceAttrs { return d.attrs }

// Port describes a port. The first is number 1.
func (d *Device) Port(port int) (PortAttrs, error) {
	p, err := d.drv.Port(port)
	return PortAttrs{
		State: PortState(p.State), LinkLayer: LinkLayer(p.LinkLayer), MTU: p.MTU, MaxMTU: p.MaxMTU, LID: p.LID,
	}, wrap("query port", err)
}

// GIDs returns a port's addresses.
func (d *Device) GIDs(port int) ([]GID, error) {
	table, err := d.drv.GIDs(port)
	var gids []GID
	for _, g := range table {
		gids = append(gids, GID{Addr: g.GID.Addr(), Type: GIDType(g.Type), Index: g.Index, Interface: g.Interface})
	}
	return gids, wrap("query GIDs", err)
}

// Events returns the channel of the device's events, which closes with the
// device. Nobody has to read it: it keeps the newest 1,024.
func (d *Device) Events() <-chan Event { return d.events }

// onEvent runs under the driver's locks.
func (d *Device) onEvent(from driver.Event) {
	e := Event{Type: EventType(from.Type)}
	switch owner := from.Owner.(type) {
	case nil:
		e.Port = from.Port
	case *QP:
		e.QP = owner
		owner.onEvent(e.Type)
	case *CQ:
		e.CQ = owner
		owner.notify()
	case *SRQ:
		e.SRQ = owner
	}
	d.eventMu.Lock()
	defer d.eventMu.Unlock()
	for !d.eventsEnded {
		select {
		case d.events <- e:
			return
		default:
		}
		select {
		case oldest := <-d.events:
			e.Missed += 1 + oldest.Missed
		default:
		}
	}
}

// Close closes the device and everything made from it.
func (d *Device) Close() error {
	return errors.Join(d.pds.closeAll((*PD).Close), d.cqs.closeAll((*CQ).Close), d.life.end(func() error {
		err := d.drv.Close()
		d.eventMu.Lock()
		defer d.eventMu.Unlock()
		d.eventsEnded = true
		close(d.events)
		return wrap("close device", err)
	}))
}

// unsupported is the error for a feature that d lacks.
func (d *Device) unsupported(feature string) error {
	return &UnsupportedError{Device: d.attrs.Name, Feature: feature}
}
