package verbena

import "github.com/verbena-rdma/verbena/internal/driver"

// Access is a set of rights on a region or a window. Local reading needs none.
type Access uint32

// The rights.
const (
	LocalWrite      Access = 1 << 0  // receives, reads and atomics may store here
	RemoteWrite     Access = 1 << 1  // peers may write; implies LocalWrite
	RemoteRead      Access = 1 << 2  // peers may read
	RemoteAtomic    Access = 1 << 3  // peers may run atomics; implies LocalWrite
	WindowBind      Access = 1 << 4  // windows may be bound over the region
	ZeroBased       Access = 1 << 5  // addresses are offsets from the start
	OnDemand        Access = 1 << 6  // pages are not pinned, but faulted in when used
	RelaxedOrdering Access = 1 << 20 // the adapter may store a message's bytes out of order
)

func (a Access) String() string { return driver.Access(a).String() }

// An Opcode says what a [Request] does.
type Opcode uint8

// The requests. UD has only sends, and UC has no reads or atomics.
const (
	OpWrite           Opcode = 0  // copy to Remote
	OpWriteImm        Opcode = 1  // the same, then complete one of the peer's receives with Imm
	OpSend            Opcode = 2  // copy into the peer's next receive
	OpSendImm         Opcode = 3  // the same, with Imm
	OpRead            Opcode = 4  // copy from Remote
	OpCompareSwap     Opcode = 5  // store Value in the word at Remote if it equals Compare
	OpFetchAdd        Opcode = 6  // add Value to the word at Remote
	OpLocalInvalidate Opcode = 7  // invalidate this side's key Remote.Key
	OpBindWindow      Opcode = 8  // made by Window.Bind
	OpSendInvalidate  Opcode = 9  // send, and invalidate the peer's key Remote.Key
	OpConfigureKey    Opcode = 11 // made by package mkey
)

func (o Opcode) String() string { return driver.Opcode(o).String() }

// A Kind says what sort of work a [Completion] is for.
type Kind uint8

// The kinds of completion.
const (
	KindSend            Kind = 0
	KindWrite           Kind = 1
	KindRead            Kind = 2
	KindCompareSwap     Kind = 3
	KindFetchAdd        Kind = 4
	KindBindWindow      Kind = 5
	KindLocalInvalidate Kind = 6
	KindReceive         Kind = 128
	KindReceiveWriteImm Kind = 129 // a receive taken by OpWriteImm; its buffer is untouched
	KindConfigureKey    Kind = 135
)

func (k Kind) String() string { return driver.Kind(k).String() }

// CompletionFlags qualify the completion of a receive.
type CompletionFlags uint8

// The flags.
const (
	HasGRH         CompletionFlags = 1 << 0 // the buffer's first GRHSize bytes hold a network header
	HasImm         CompletionFlags = 1 << 1 // Completion.Imm is immediate data
	HasInvalidated CompletionFlags = 1 << 3 // Completion.Imm is a key that the peer invalidated
)

func (f CompletionFlags) String() string { return driver.CompletionFlags(f).String() }

// A Status is the outcome of a request. It is also an error, so that
// errors.Is(err, StatusRemoteAccess) works.
type Status uint8

// The outcomes. A failure moves an RC QP to StateError.
const (
	StatusSuccess              Status = 0
	StatusLocalLength          Status = 1  // the message does not fit the receive, the MTU or the key
	StatusLocalQPOperation     Status = 2  // the QP cannot run the request
	StatusLocalProtection      Status = 4  // a span's key, range, right or PD is wrong
	StatusFlushed              Status = 5  // the QP entered StateError first
	StatusWindowBind           Status = 6  // a bind is outside its region or its rights
	StatusBadResponse          Status = 7  // the peer broke the protocol
	StatusLocalAccess          Status = 8  // the peer's OpWriteImm broke a key on this side
	StatusRemoteInvalidRequest Status = 9  // the peer cannot take the request: too long, misaligned, not enabled
	StatusRemoteAccess         Status = 10 // the Remote's key, range, right or PD is wrong
	StatusRemoteOperation      Status = 11 // the peer failed for a reason of its own
	StatusRetriesExceeded      Status = 12 // the peer does not answer
	StatusRNRRetriesExceeded   Status = 13 // the peer has no receive posted
	StatusRemoteAbort          Status = 16
	StatusFatal                Status = 19
	StatusResponseTimeout      Status = 20
	StatusGeneral              Status = 21
)

func (s Status) String() string { return driver.Status(s).String() }

func (s Status) Error() string { return s.String() }

// A QPType is a transport service.
type QPType uint8

// The services. The zero QPType means RC.
const (
	RC QPType = 2 // reliable connection
	UC QPType = 3 // unreliable connection
	UD QPType = 4 // unreliable datagrams
)

func (t QPType) String() string { return driver.QPType(t).String() }

// A QPState is a state of a [QP].
type QPState uint8

// The states.
const (
	StateReset QPState = iota // empty, as after NewQP
	StateInit                 // receives may be posted
	StateRTR                  // ready to receive
	StateRTS                  // ready to send
	StateSQD                  // the send queue finishes what it started, then pauses
	StateSQE                  // a UC or UD send failed; receiving goes on
	StateError                // all work completes as flushed
)

func (s QPState) String() string { return driver.QPState(s).String() }

// A WindowType is a type of [Window].
type WindowType uint8

// The window types.
const (
	// WindowType1 serves every QP of the PD, and can be bound again at any time.
	WindowType1 WindowType = 1
	// WindowType2 serves only the QP that bound it, and must be invalidated,
	// by either side, before it is bound again.
	WindowType2 WindowType = 2
)

func (t WindowType) String() string { return driver.MWType(t).String() }

// An EventType says what an [Event] reports.
type EventType uint8

// The events.
const (
	EventCQOverrun        EventType = 0
	EventQPFatal          EventType = 1 // the QP failed, and no completion can say so
	EventQPInvalidRequest EventType = 2 // the peer sent a request that broke the QP
	EventQPAccessError    EventType = 3 // the peer broke a key, and so the QP
	EventEstablished      EventType = 4 // a QP in StateRTR got its first packet
	EventSQDrained        EventType = 5 // see QPChange.NotifyDrained
	EventDeviceFatal      EventType = 8
	EventPortActive       EventType = 9
	EventPortDown         EventType = 10
	EventSRQError         EventType = 14
	EventSRQLimit         EventType = 15 // see SRQ.SetLimit
	EventLastWQE          EventType = 16 // a QP in StateError will take no more from its SRQ
	EventGIDChange        EventType = 18
)

func (t EventType) String() string { return driver.EventType(t).String() }

// A PortState is the logical state of a port.
type PortState uint8

// The port states.
const (
	PortDown   PortState = 1
	PortInit   PortState = 2
	PortArmed  PortState = 3
	PortActive PortState = 4
)

func (s PortState) String() string { return driver.PortState(s).String() }

// A LinkLayer is what a port is plugged into.
type LinkLayer uint8

// The link layers.
const (
	InfiniBand LinkLayer = 1
	Ethernet   LinkLayer = 2
)

func (l LinkLayer) String() string { return driver.LinkLayer(l).String() }

// A GIDType is the protocol that a [GID] speaks.
type GIDType uint8

// The GID types.
const (
	GIDInfiniBand GIDType = iota
	GIDRoCEv1
	GIDRoCEv2
)

func (t GIDType) String() string { return driver.GIDType(t).String() }
