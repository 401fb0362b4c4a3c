package roce

import "fmt"

// An Opcode is the first byte of a packet: a transport and an operation.
type Opcode uint8

// The operations, without their transport.
const (
	SendFirst Opcode = iota
	SendMiddle
	SendLast
	SendLastImm
	SendOnly
	SendOnlyImm
	WriteFirst
	WriteMiddle
	WriteLast
	WriteLastImm
	WriteOnly
	WriteOnlyImm
	ReadRequest
	ReadResponseFirst
	ReadResponseMiddle
	ReadResponseLast
	ReadResponseOnly
	Ack
	AtomicAck
	CompareSwap
	FetchAdd
	_
	SendLastInvalidate
	SendOnlyInvalidate
)

// The transports.
const (
	RC Opcode = 0x00
	UC Opcode = 0x20
	UD Opcode = 0x60
)

// Opcodes that belong to no transport.
const (
	// CNP is a congestion notification.
	CNP Opcode = 0x81
	// ReadCredit is in the manufacturer-specific range. Between two software
	// adapters it paces long read responses.
	ReadCredit Opcode = 0xc0
)

// Traits say what an opcode does and which headers it has.
type Traits uint32

// The traits. Exactly one of the Is bits is set for a valid opcode.
const (
	IsSend Traits = 1 << iota
	IsWrite
	IsRead
	IsAtomic // has an AtomicETH, which is not a RETH
	IsReadResponse
	IsAck // also a NAK
	IsAtomicAck
	IsCNP
	IsCredit
	Starts // first or only packet of its message
	Ends   // last or only packet of its message
	HasRETH
	HasAETH
	HasImm
	HasIETH
	HasDETH
	HasPayload
)

const only = Starts | Ends

var operations = [...]struct {
	name   string
	traits Traits
}{
	SendFirst:          {"SendFirst", IsSend | HasPayload | Starts},
	SendMiddle:         {"SendMiddle", IsSend | HasPayload},
	SendLast:           {"SendLast", IsSend | HasPayload | Ends},
	SendLastImm:        {"SendLastImm", IsSend | HasPayload | Ends | HasImm},
	SendOnly:           {"SendOnly", IsSend | HasPayload | only},
	SendOnlyImm:        {"SendOnlyImm", IsSend | HasPayload | only | HasImm},
	WriteFirst:         {"WriteFirst", IsWrite | HasPayload | Starts | HasRETH},
	WriteMiddle:        {"WriteMiddle", IsWrite | HasPayload},
	WriteLast:          {"WriteLast", IsWrite | HasPayload | Ends},
	WriteLastImm:       {"WriteLastImm", IsWrite | HasPayload | Ends | HasImm},
	WriteOnly:          {"WriteOnly", IsWrite | HasPayload | only | HasRETH},
	WriteOnlyImm:       {"WriteOnlyImm", IsWrite | HasPayload | only | HasRETH | HasImm},
	ReadRequest:        {"ReadRequest", IsRead | only | HasRETH},
	ReadResponseFirst:  {"ReadResponseFirst", IsReadResponse | HasPayload | Starts | HasAETH},
	ReadResponseMiddle: {"ReadResponseMiddle", IsReadResponse | HasPayload},
	ReadResponseLast:   {"ReadResponseLast", IsReadResponse | HasPayload | Ends | HasAETH},
	ReadResponseOnly:   {"ReadResponseOnly", IsReadResponse | HasPayload | only | HasAETH},
	Ack:                {"Ack", IsAck | only | HasAETH},
	AtomicAck:          {"AtomicAck", IsAtomicAck | only | HasAETH},
	CompareSwap:        {"CompareSwap", IsAtomic | only},
	FetchAdd:           {"FetchAdd", IsAtomic | only},
	SendLastInvalidate: {"SendLastInvalidate", IsSend | HasPayload | Ends | HasIETH},
	SendOnlyInvalidate: {"SendOnlyInvalidate", IsSend | HasPayload | only | HasIETH},
}

// A layout is all that the codec needs to know about an opcode.
type layout struct {
	traits    Traits
	headerLen uint32
}

var layouts = makeLayouts()

func makeLayouts() (all [256]layout) {
	for op, o := range operations {
		all[op].traits = o.traits
	}
	for op := SendFirst; op <= WriteOnlyImm; op++ {
		all[UC|op] = all[op]
	}
	all[UD|SendOnly].traits = all[SendOnly].traits | HasDETH
	all[UD|SendOnlyImm].traits = all[SendOnlyImm].traits | HasDETH
	all[CNP].traits = IsCNP | only
	all[ReadCredit].traits = IsCredit | only

	headers := [...]layout{
		{HasRETH, rethLen}, {HasAETH, aethLen}, {HasDETH, dethLen}, {HasImm | HasIETH, immLen},
		{IsAtomic, atomicLen}, {IsAtomicAck, atomicAckLen}, {IsCNP, cnpLen},
	}
	for op := range all {
		all[op].headerLen = BTHLen
		for _, h := range headers {
			if all[op].traits&h.traits != 0 {
				all[op].headerLen += h.headerLen
			}
		}
	}
	return all
}

// Transport returns the opcode's top three bits: RC, UC, UD or another value.
func (o Opcode) Transport() Opcode { return o & 0xe0 }

// Traits returns the opcode's traits, or zero if it is invalid.
func (o Opcode) Traits() Traits { return layouts[o].traits }

func (o Opcode) String() string {
	switch {
	case o.Traits() == 0:
		return fmt.Sprintf("opcode %#02x", uint8(o))
	case o == CNP:
		return "CNP"
	case o == ReadCredit:
		return "ReadCredit"
	}
	return [...]string{"RC ", "UC ", "", "UD "}[o>>5] + operations[o&0x1f].name
}
