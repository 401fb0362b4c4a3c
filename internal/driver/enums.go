package driver

// Every enumeration here has the values of the C verbs.

// Access is a set of rights on a region, window or QP.
type Access uint32

// The rights. Local reading is always allowed.
const (
	LocalWrite      Access = 1 << 0
	RemoteWrite     Access = 1 << 1
	RemoteRead      Access = 1 << 2
	RemoteAtomic    Access = 1 << 3
	WindowBind      Access = 1 << 4
	ZeroBased       Access = 1 << 5
	OnDemand        Access = 1 << 6
	RelaxedOrdering Access = 1 << 20

	RemoteAccess = RemoteWrite | RemoteRead | RemoteAtomic
)

// An Opcode says what a request does.
type Opcode uint8

// The requests.
const (
	OpWrite           Opcode = 0
	OpWriteImm        Opcode = 1
	OpSend            Opcode = 2
	OpSendImm         Opcode = 3
	OpRead            Opcode = 4
	OpCompareSwap     Opcode = 5
	OpFetchAdd        Opcode = 6
	OpLocalInvalidate Opcode = 7
	OpBindWindow      Opcode = 8
	OpSendInvalidate  Opcode = 9
	OpConfigureKey    Opcode = 11 // IBV_WR_DRIVER1
	OpAtomicWrite     Opcode = 15 // for C programs only: 8 inline bytes at an aligned address
)

// A Kind says what sort of work completed.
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
	KindAtomicWrite     Kind = 9
	KindReceive         Kind = 128
	KindReceiveWriteImm Kind = 129
	KindConfigureKey    Kind = 135 // IBV_WC_DRIVER1
)

// CompletionFlags qualify a receive completion.
type CompletionFlags uint8

// The flags.
const (
	HasGRH         CompletionFlags = 1 << 0
	HasImm         CompletionFlags = 1 << 1
	HasInvalidated CompletionFlags = 1 << 3
)

// A Status is the outcome of a request.
type Status uint8

// The outcomes.
const (
	StatusSuccess              Status = 0
	StatusLocalLength          Status = 1
	StatusLocalQPOperation     Status = 2
	StatusLocalProtection      Status = 4
	StatusFlushed              Status = 5
	StatusWindowBind           Status = 6
	StatusBadResponse          Status = 7
	StatusLocalAccess          Status = 8
	StatusRemoteInvalidRequest Status = 9
	StatusRemoteAccess         Status = 10
	StatusRemoteOperation      Status = 11
	StatusRetriesExceeded      Status = 12
	StatusRNRRetriesExceeded   Status = 13
	StatusRemoteAbort          Status = 16
	StatusFatal                Status = 19
	StatusResponseTimeout      Status = 20
	StatusGeneral              Status = 21
)

// A QPType is a transport service.
type QPType uint8

// The services.
const (
	RC QPType = 2
	UC QPType = 3
	UD QPType = 4
)

// A QPState is a state of the QP state machine.
type QPState uint8

// The states.
const (
	StateReset QPState = iota
	StateInit
	StateRTR
	StateRTS
	StateSQD
	StateSQE
	StateError
)

// An MWType is a type of memory window.
type MWType uint8

// The window types.
const (
	MWType1 MWType = 1
	MWType2 MWType = 2
)

// An EventType names an asynchronous event.
type EventType uint8

// The events.
const (
	EventCQOverrun        EventType = 0
	EventQPFatal          EventType = 1
	EventQPInvalidRequest EventType = 2
	EventQPAccessError    EventType = 3
	EventEstablished      EventType = 4
	EventSQDrained        EventType = 5
	EventDeviceFatal      EventType = 8
	EventPortActive       EventType = 9
	EventPortDown         EventType = 10
	EventSRQError         EventType = 14
	EventSRQLimit         EventType = 15
	EventLastWQE          EventType = 16
	EventGIDChange        EventType = 18
)

// A PortState is the logical state of a port.
type PortState uint8

// The port states.
const (
	PortDown   PortState = 1
	PortInit   PortState = 2
	PortArmed  PortState = 3
	PortActive PortState = 4
)

// A LinkLayer is what a port is plugged into.
type LinkLayer uint8

// The link layers.
const (
	InfiniBand LinkLayer = 1
	Ethernet   LinkLayer = 2
)

// A GIDType is the protocol that a GID speaks.
type GIDType uint8

// The GID types.
const (
	GIDInfiniBand GIDType = iota
	GIDRoCEv1
	GIDRoCEv2
)

// MulticastQPN is the destination QP of a multicast datagram.
const MulticastQPN = 0xffffff

// GRHSize is the room before the payload in a datagram's receive buffer.
const GRHSize = 40
