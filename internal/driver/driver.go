// Package driver is the one seam between the public API and a device. The
// software adapter and the kernel's adapters both implement it.
//
// Every method is safe for concurrent use, every Close is safe twice, and a
// method of a closed object returns ErrClosed. Closing an object that others
// still depend on returns ErrBusy and changes nothing, as in the C verbs; the
// public API orders its closes so that users never see that.
package driver

import "net/netip"

// A Device is an open adapter. Closing it releases everything made from it.
type Device interface {
	Connector
	Attrs() DeviceAttrs
	Port(port int) (PortAttrs, error)
	GIDs(port int) ([]GIDEntry, error)
	NewPD() (PD, error)
	NewCQ(CQConfig) (CQ, error)
	// OnEvent sets the receiver of asynchronous events. It is called with
	// device locks held, so it must neither block nor call the device.
	OnEvent(func(Event))
	Close() error
}

// A PD is a protection domain.
type PD interface {
	// Alloc makes zeroed memory and registers it. cfg.Buffers is unused.
	Alloc(size int, cfg MRConfig) (MR, error)
	Register(MRConfig) (MR, error)
	NewMW(MWType) (MW, error)
	NewQP(QPConfig) (QP, error)
	NewSRQ(SRQConfig) (SRQ, error)
	NewAH(Address) (AH, error)
	Close() error
}

// MRConfig describes a registration.
type MRConfig struct {
	// Buffers are joined in order into one region.
	Buffers [][]byte
	Access  Access
	// Addr, if HasAddr is set, is the address of the region's first byte in
	// requests. Otherwise that is the first buffer's virtual address.
	Addr    uint64
	HasAddr bool
	// Key, if not zero, is the key that the region must get.
	Key uint32
}

// An MR is a registered region.
type MR interface {
	// Bytes is the memory of an allocated region, and nil for a registered one.
	Bytes() []byte
	Addr() uint64
	LKey() uint32
	RKey() uint32
	// Reregister moves the region to pd and cfg. A nil pd and nil cfg.Buffers
	// keep the present ones. The keys may change.
	Reregister(pd PD, cfg MRConfig) error
	// Revoke ends remote access and keeps local access. A device that cannot
	// separate the two returns ErrUnsupported.
	Revoke() error
	// Close ends all access, then frees allocated memory.
	Close() error
}

// An MW is a memory window. Both types are bound by posting OpBindWindow.
type MW interface {
	// Key is the key that the window was allocated with. Binds choose its low byte.
	Key() uint32
	Close() error
}

// CQConfig describes a completion queue.
type CQConfig struct {
	Size       int
	Timestamps bool
	// Notify is called once per Arm, under the rules of Device.OnEvent.
	Notify func()
	// Owner comes back in the queue's events.
	Owner any
}

// A CQ is a completion queue.
type CQ interface {
	// Poll fills out and allocates nothing. Once the queue has overrun and is
	// drained, it returns ErrOverrun.
	Poll(out []Completion) (int, error)
	// Arm asks for one Notify, at the next completion or the next solicited or
	// failed one. It also says that the caller may now stop polling.
	Arm(solicitedOnly bool) error
	Size() int
	Resize(size int) error
	Close() error
}

// QPConfig describes a queue pair. The driver applies no defaults.
type QPConfig struct {
	Type           QPType
	SendCQ, RecvCQ CQ
	SRQ            SRQ
	Caps           QPCaps
	// Pooled takes the queues' memory from the device's pool while they are busy.
	Pooled bool
	// Owner comes back in the QP's events.
	Owner any
}

// QPCaps are the sizes of a QP's queues.
type QPCaps struct {
	SendDepth, RecvDepth int
	SendSGEs, RecvSGEs   int
	Inline               int
}

// A QP is a queue pair. The posting methods allocate nothing, keep no
// reference to their argument, and say how many requests they accepted; the
// error is about the next one.
type QP interface {
	Num() uint32
	Caps() QPCaps
	Post([]Request) (int, error)
	PostRecv([]Receive) (int, error)
	Modify(attrs *QPAttrs, mask QPMask) error
	Query() (QPAttrs, error)
	Attach(group GID, lid uint16) error
	Detach(group GID, lid uint16) error
	Close() error
}

// SRQConfig describes a shared receive queue.
type SRQConfig struct {
	Depth, SGEs int
	// Owner comes back in the queue's events.
	Owner any
}

// An SRQ is a shared receive queue.
type SRQ interface {
	PostRecv([]Receive) (int, error)
	// SetLimit asks for one EventSRQLimit when fewer than n receives remain.
	SetLimit(n int) error
	Query() (depth, sges, limit int, err error)
	Close() error
}

// An AH is an address handle: the destination of datagrams.
type AH interface {
	Close() error
}

// A GID is a port's 128-bit address. Under RoCEv2 it is an IP address.
type GID [16]byte

// GIDOf returns the GID of an IP address.
func GIDOf(a netip.Addr) GID { return a.As16() }

// Addr returns the GID as an IP address.
func (g GID) Addr() netip.Addr { return netip.AddrFrom16(g).Unmap() }

// An Address says how to reach a remote port.
type Address struct {
	GID GID
	// GIDIndex picks the source GID. A negative one means the GID that routes to the peer.
	GIDIndex int
	// LID is the remote port on InfiniBand.
	LID uint16
	// Port is the local port; zero means 1.
	Port         uint8
	ServiceLevel uint8
	TrafficClass uint8
	HopLimit     uint8
	FlowLabel    uint32
}

// An Event is something that happened outside any request.
type Event struct {
	Type EventType
	// Owner is that of the QP, CQ or SRQ concerned, and nil for a port's events.
	Owner any
	Port  int
}
