//go:build linux && (amd64 || arm64)

package nic

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/nic/internal/abi"
)

// An adapter is a kernel device's context. librdmacm opens one per device for
// the whole process, so every Open of that device shares it, for good.
type adapter struct {
	ctx   *abi.Context
	attrs driver.DeviceAttrs
	// noCM says why the connection manager is unusable, if it is.
	noCM error
	// probed is guarded by the provider.
	probed bool

	readSGEs, srqSGEs, responderDepth int
	clockKHz                          uint64

	opening sync.Mutex // orders the starts and stops of events
	events  *watcher

	mu      sync.Mutex
	devices map[*device]struct{}
	owners  map[uintptr]eventTarget // by C object
}

func (a *adapter) iWARP() bool { return a.attrs.Transport == "iWARP" }

// rxe reports whether the adapter is Linux's software one.
func (a *adapter) rxe() bool { return a.attrs.VendorID == 0xffffff }

func (a *adapter) unsupported(feature string) error {
	return &driver.UnsupportedError{Device: a.attrs.Name, Feature: feature}
}

// failed gives a cause to the error number from a call that did what.
func (a *adapter) failed(what string, err error) error {
	var cause error
	switch {
	case err == nil:
		return nil
	case errors.Is(err, errors.ErrUnsupported):
		return a.unsupported(what)
	case errors.Is(err, syscall.EINVAL):
		cause = driver.ErrInvalid
	case errors.Is(err, syscall.EBUSY):
		cause = driver.ErrBusy
	case errors.Is(err, syscall.EADDRINUSE):
		cause = driver.ErrAddrInUse
	default:
		return fmt.Errorf("%s on %s: %w", what, a.attrs.Name, err)
	}
	return fmt.Errorf("%w: %s refused %s (%w)", cause, a.attrs.Name, what, err)
}

func newAdapter(context uintptr, noCM error) (*adapter, error) {
	a := &adapter{
		ctx: abi.At[abi.Context](context), noCM: noCM,
		devices: map[*device]struct{}{}, owners: map[uintptr]eventTarget{},
	}
	dev := abi.At[abi.Device](a.ctx.Device)
	a.attrs.Name, a.attrs.Transport = abi.String(dev.Name[:]), "InfiniBand"
	if dev.Transport == abi.TransportIWARP {
		a.attrs.Transport = "iWARP"
	}
	var c abi.DeviceAttr
	x := a.ctx.Extended()
	if x == nil || x.QueryDeviceEx == 0 || x.QueryDeviceEx.Do(context, 0, abi.Ref(&c), abi.Sizeof[abi.DeviceAttr]()) != nil {
		if err := abi.Verbs.QueryDevice.Do(context, abi.Ref(&c)); err != nil {
			return nil, a.failed("a query", err)
		}
	}
	port, err := a.queryPort(1)
	if err != nil {
		return nil, err
	}
	a.describe(&c, int(port.MaxMessage))
	a.attrs.Features.Timestamps = c.TimestampMask != 0 && c.ClockKHz != 0 && x != nil && x.CreateCQEx != 0
	return a, nil
}

func (a *adapter) describe(c *abi.DeviceAttr, messageSize int) {
	a.readSGEs, a.srqSGEs, a.responderDepth = int(c.MaxReadSGE), int(c.MaxSRQSGE), min(int(c.MaxResponderDepth), 255)
	a.clockKHz = c.ClockKHz
	d := &a.attrs
	d.GUID, d.VendorID, d.PartID = binary.BigEndian.Uint64(c.GUID[:]), c.VendorID, c.PartID
	d.Firmware, d.Ports = abi.String(c.Firmware[:]), int(c.Ports)
	d.Limits = driver.Limits{
		PDs: int(c.MaxPD), Regions: int(c.MaxMR), Windows: int(c.MaxMW), CQs: int(c.MaxCQ), QPs: int(c.MaxQP),
		SRQs: int(c.MaxSRQ), AddressHandles: int(c.MaxAH),
		RegionSize: c.MaxMRSize, RegionBuffers: 1, CQSize: int(c.MaxCQE), QueueDepth: int(c.MaxQPWR), SGEs: int(c.MaxSGE),
		SRQDepth: int(c.MaxSRQWR), ReadDepth: min(int(c.MaxReadDepth), a.responderDepth), MessageSize: messageSize,
		MulticastGroups: int(c.MaxGroups), MulticastQPs: int(c.MaxGroupQPs),
	}
	windows := c.MaxMW > 0 && a.ctx.AllocMW != 0
	d.Features = driver.Features{
		Atomics: c.Atomics != 0, SRQ: c.MaxSRQ > 0, Multicast: c.MaxGroups > 0,
		WindowsType1: windows && c.Flags&abi.HasWindows != 0,
		WindowsType2: windows && c.Flags&(abi.HasWindows2A|abi.HasWindows2B) != 0,
		Reregister:   true, ChosenAddress: true,
	}
}

func (a *adapter) queryPort(port int) (*abi.PortAttr, error) {
	c := new(abi.PortAttr)
	return c, a.failed("a port query", abi.Verbs.QueryPort.Do(abi.Ref(a.ctx), port, abi.Ref(c)))
}

// port is queryPort for a number that the program gave.
func (a *adapter) port(port int) (*abi.PortAttr, error) {
	if port < 1 || port > a.attrs.Ports {
		return nil, driver.Invalid("%s has ports 1 to %d, and no port %d", a.attrs.Name, a.attrs.Ports, port)
	}
	return a.queryPort(port)
}

func mtuBytes(code int32) int { return 256 << max(code-abi.MTU256, 0) }

func portAttrs(c *abi.PortAttr) driver.PortAttrs {
	p := driver.PortAttrs{
		State: min(driver.PortState(c.State), driver.PortActive), LinkLayer: driver.InfiniBand,
		MTU: mtuBytes(c.MTU), MaxMTU: mtuBytes(c.MaxMTU), LID: c.LID,
	}
	if c.LinkLayer == abi.LinkEthernet {
		p.LinkLayer = driver.Ethernet
	}
	return p
}

// gids returns the rows of a port's table that are in use.
func (a *adapter) gids(port int, attr *abi.PortAttr) ([]driver.GIDEntry, error) {
	rows := make([]abi.GIDEntry, max(1, int(attr.GIDs)*a.attrs.Ports))
	n, _ := abi.Verbs.QueryGIDs.Call(abi.Ref(a.ctx), abi.Ref(&rows[0]), len(rows), 0, abi.Sizeof[abi.GIDEntry]())
	if int(n) < 0 {
		return nil, a.failed("a GID query", abi.Status(n))
	}
	var table []driver.GIDEntry
	for _, c := range rows[:n] {
		// An address has eight bits for the index.
		if int(c.Port) != port || c.Index > 255 || c.GID == [16]byte{} {
			continue
		}
		entry := driver.GIDEntry{Index: int(c.Index), GID: c.GID, Type: driver.GIDType(c.Type)}
		if link, err := net.InterfaceByIndex(int(c.Interface)); err == nil {
			entry.Interface = link.Name
		}
		table = append(table, entry)
	}
	return table, nil
}
