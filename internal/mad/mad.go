// Package mad encodes and decodes the management datagrams of the InfiniBand
// connection manager, as Linux's rdma_cm uses them.
package mad

import (
	"encoding/binary"
	"errors"
	"time"
)

// What every management datagram has in common.
const (
	Size = 256
	QPN  = 1
	QKey = 0x80010000

	headerSize = 24
	// preamble is base version 1, class 7 (CM), class version 2 and method Send.
	preamble = 0x01070203
)

// The reasons why Parse refuses a datagram.
var (
	ErrSize  = errors.New("management datagram is not 256 bytes long")
	ErrClass = errors.New("management datagram is not for the connection manager")
	ErrKind  = errors.New("unknown connection manager message")
)

// A Kind is a type of message, by its attribute ID.
type Kind uint16

// The messages.
const (
	REQ Kind = 0x10 + iota
	MRA
	REJ
	REP
	RTU
	DREQ
	DREP
	SIDRREQ
	SIDRREP
)

// kinds has each message's name and the offset of its private data, which runs to the end.
var kinds = [...]struct {
	name string
	data int
}{
	{"REQ", 140}, {"MRA", 10}, {"REJ", 84}, {"REP", 36}, {"RTU", 8},
	{"DREQ", 12}, {"DREP", 8}, {"SIDR_REQ", 16}, {"SIDR_REP", 96},
}

func (k Kind) valid() bool { return k >= REQ && k <= SIDRREP }

func (k Kind) String() string {
	if !k.valid() {
		return "unknown"
	}
	return kinds[k-REQ].name
}

// DataSize is the room for private data in a message of this kind.
func (k Kind) DataSize() int { return Size - headerSize - kinds[k-REQ].data }

// What an MRA or a REJ answers.
const (
	AboutREQ   = 0
	AboutREP   = 1
	AboutOther = 2
)

// The transport services of a REQ.
const (
	TransportRC = 0
	TransportUC = 1
)

// Reasons for a REJ.
const (
	RejectNoResources      = 3
	RejectTimeout          = 4
	RejectUnsupported      = 5
	RejectInvalidCommID    = 6
	RejectInvalidServiceID = 8
	RejectInvalidTransport = 9
	RejectStale            = 10
	RejectInvalidGID       = 12
	RejectInvalidMTU       = 26
	RejectConsumer         = 28
)

// Statuses of a SIDR reply.
const (
	StatusOK          = 0
	StatusUnsupported = 1 // nothing listens
	StatusRejected    = 2
	StatusNoQP        = 3
)

// A Message is any of the connection manager's messages. Each kind has only
// some of the fields. "Local" is the sender and "remote" the receiver.
type Message struct {
	Kind        Kind
	Transaction uint64
	// LocalID and RemoteID are communication IDs. The request ID of SIDR is the
	// LocalID of the request and the RemoteID of the reply.
	LocalID, RemoteID uint32
	ServiceID         uint64
	GUID              uint64
	// QPN is the sender's QP, except in a DREQ, where it is the receiver's.
	QPN, QKey, PSN uint32
	PKey           uint16

	ResponderDepth, ReadDepth uint8
	RetryCount, RNRRetry      uint8
	Transport                 uint8
	FlowControl, SRQ          uint8
	// MTU is a code; see MTUBytes.
	MTU  uint8
	Path Path

	// LocalTimeout and RemoteTimeout bound each side's time to answer a message,
	// ServiceTimeout is the extension that an MRA asks for, and AckDelay is the
	// replier's delay of transport ACKs. See Duration.
	LocalTimeout, RemoteTimeout, ServiceTimeout, AckDelay uint8
	MaxRetries                                            uint8

	About uint8
	// Reason is that of a REJ, or the status of a SIDR reply.
	Reason uint16
	// Info holds the first eight of InfoLen bytes of additional information,
	// which is all that the reasons above need.
	InfoLen uint8
	Info    uint64

	// Data is the private data. That of a request begins with an IPHeader.
	Data []byte
}

// A Path is the primary path of a REQ.
type Path struct {
	LocalLID, RemoteLID uint16
	LocalGID, RemoteGID [16]byte
	FlowLabel           uint32
	Rate, TrafficClass  uint8
	HopLimit            uint8
	ServiceLevel        uint8
	AckTimeout          uint8
}

// Parse decodes a datagram. Data then points into b.
func (m *Message) Parse(b []byte) error {
	if len(b) != Size {
		return ErrSize
	}
	if binary.BigEndian.Uint32(b) != preamble {
		return ErrClass
	}
	kind := Kind(binary.BigEndian.Uint16(b[16:]))
	if !kind.valid() {
		return ErrKind
	}
	*m = Message{Kind: kind, Transaction: binary.BigEndian.Uint64(b[8:]), Data: b[Size-kind.DataSize():]}
	m.layout(codec{body: b[headerSize:]})
	return nil
}

// Put encodes the message. Fields are cut to their widths, and Data to its room.
func (m *Message) Put(b *[Size]byte) {
	clear(b[:])
	binary.BigEndian.PutUint32(b[:], preamble)
	binary.BigEndian.PutUint64(b[8:], m.Transaction)
	binary.BigEndian.PutUint16(b[16:], uint16(m.Kind))
	m.layout(codec{body: b[headerSize:], put: true})
	copy(b[Size-m.Kind.DataSize():], m.Data)
}

// Duration returns the time that a timeout field stands for: 4.096 µs × 2^code.
func Duration(code uint8) time.Duration { return 4096 << (code & 31) }

// MTUBytes returns the MTU that a code stands for, or 0 if the code is invalid.
func MTUBytes(code uint8) int {
	if code < 1 || code > 5 {
		return 0
	}
	return 128 << code
}

// MTUCode returns the code of the largest MTU within n bytes, and at least that of 256.
func MTUCode(n int) uint8 {
	code := uint8(5)
	for code > 1 && MTUBytes(code) > n {
		code--
	}
	return code
}
