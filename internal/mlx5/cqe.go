package mlx5

import (
	"encoding/binary"
	"unsafe"
)

// A CQEOpcode says what a CQE reports.
type CQEOpcode uint8

// The CQE opcodes.
const (
	CQESend               CQEOpcode = 0
	CQERecvWriteImm       CQEOpcode = 1
	CQERecvSend           CQEOpcode = 2
	CQERecvSendImm        CQEOpcode = 3
	CQERecvSendInvalidate CQEOpcode = 4
	CQESigError           CQEOpcode = 12
	CQESendError          CQEOpcode = 13
	CQERecvError          CQEOpcode = 14
	CQEInvalid            CQEOpcode = 15
)

// A Syndrome is the cause in an error CQE.
type Syndrome uint8

// The syndromes. Zero is success.
const (
	LocalLength          Syndrome = 0x01
	LocalQPOperation     Syndrome = 0x02
	LocalProtection      Syndrome = 0x04
	Flushed              Syndrome = 0x05
	WindowBind           Syndrome = 0x06
	BadResponse          Syndrome = 0x10
	LocalAccess          Syndrome = 0x11
	RemoteInvalidRequest Syndrome = 0x12
	RemoteAccess         Syndrome = 0x13
	RemoteOperation      Syndrome = 0x14
	RetriesExceeded      Syndrome = 0x15
	RNRRetriesExceeded   Syndrome = 0x16
	RemoteAbort          Syndrome = 0x22
)

// A CQE is a completion queue entry.
type CQE [BlockSize]byte

// A Completion is a decoded CQE of any opcode but CQESigError.
type Completion struct {
	Opcode       CQEOpcode
	Syndrome     Syndrome
	WQEOpcode    Opcode
	Solicited    bool
	GRH          bool
	ServiceLevel uint8
	Counter      uint16
	QPN          uint32
	SourceQPN    uint32
	UserIndex    uint32
	Imm          uint32
	Len          uint32
	Timestamp    uint64
	// Private is bytes 0 to 15, which a ConnectX fills only when it carries a
	// payload in the CQE. The software adapter puts there what a poller would
	// otherwise read from the queue's records, whose pages may be gone by then.
	Private [2]uint64
}

// Put writes all of the entry but the owner bit, which Publish adds.
func (e *CQE) Put(c *Completion) { e.put(c, 0) }

func (e *CQE) put(c *Completion, owner byte) {
	source := uint32(c.ServiceLevel&0xf)<<24 | c.SourceQPN
	if c.GRH {
		source |= 1 << 28
	}
	stamp, last := c.Timestamp, uint64(c.Opcode)<<4|uint64(owner)
	if c.Syndrome != 0 {
		stamp = uint64(c.Syndrome)
	}
	if c.Solicited {
		last |= 2
	}
	last |= uint64(c.WQEOpcode)<<56 | uint64(c.QPN)<<32 | uint64(c.Counter)<<16
	be.PutUint64(e[0:], c.Private[0])
	be.PutUint64(e[8:], c.Private[1])
	be.PutUint64(e[16:], 0)
	putWord(e[24:], uint64(source)<<32)
	be.PutUint32(e[32:], c.UserIndex)
	be.PutUint32(e[36:], c.Imm)
	putWord(e[40:], uint64(c.Len))
	be.PutUint64(e[48:], stamp)
	be.PutUint64(e[56:], last)
}

// Parse decodes the entry into c.
func (e *CQE) Parse(c *Completion) {
	source, tail := be.Uint32(e[24:]), be.Uint64(e[56:])
	c.Opcode, c.Solicited = e.Opcode(), tail&2 != 0
	c.WQEOpcode, c.QPN, c.Counter = Opcode(tail>>56), uint32(tail>>32)&0xffffff, uint16(tail>>16)
	c.GRH, c.ServiceLevel, c.SourceQPN = source>>28&3 != 0, uint8(source>>24&0xf), source&0xffffff
	c.UserIndex, c.Imm, c.Len = be.Uint32(e[32:])&0xffffff, be.Uint32(e[36:]), be.Uint32(e[44:])
	c.Private[0], c.Private[1] = be.Uint64(e[0:]), be.Uint64(e[8:])
	c.Syndrome, c.Timestamp = 0, be.Uint64(e[48:])
	if c.Opcode == CQESendError || c.Opcode == CQERecvError {
		c.Syndrome, c.Timestamp = Syndrome(e[55]), 0
	}
}

// Repeats reports whether the entry differs from an earlier one only in its
// private words, its length and its counter, as most in a stream of messages do.
func (e *CQE) Repeats(earlier *CQE) bool {
	const counterAndOwner = 0xffff<<32 | 1<<56
	le := binary.LittleEndian
	return [16]byte(e[24:]) == [16]byte(earlier[24:]) && le.Uint64(e[48:]) == le.Uint64(earlier[48:]) &&
		(le.Uint64(e[56:])^le.Uint64(earlier[56:]))&^counterAndOwner == 0
}

// Private returns one of the private words.
func (e *CQE) Private(i int) uint64 { return be.Uint64(e[8*i:]) }

// Len returns the byte count.
func (e *CQE) Len() uint32 { return be.Uint32(e[44:]) }

// Opcode returns what the entry reports.
func (e *CQE) Opcode() CQEOpcode { return CQEOpcode(e[63] >> 4) }

// A CQRing is the memory of a completion queue: a power of two of entries.
type CQRing []byte

// Init marks every entry invalid.
func (r CQRing) Init() {
	for i := BlockSize - 1; i < len(r); i += BlockSize {
		r[i] = byte(CQEInvalid) << 4
	}
}

// At returns the entry of completion number n.
func (r CQRing) At(n uint32) *CQE { return (*CQE)(unsafe.Pointer(&r[int(n)*BlockSize&(len(r)-1)])) }

func (r CQRing) owner(n uint32) byte {
	if int(n)*BlockSize&len(r) != 0 {
		return 1
	}
	return 0
}

// Publish hands completion number n to the poller.
func (r CQRing) Publish(n uint32) {
	e := r.At(n)
	e[63] = e[63]&^1 | r.owner(n)
}

// Push is Put and Publish of completion number n, with the owner bit in the last store.
func (r CQRing) Push(n uint32, c *Completion) { r.At(n).put(c, r.owner(n)) }

// Ready reports whether completion number n has been published.
func (r CQRing) Ready(n uint32) bool {
	e := r.At(n)
	return e.Opcode() != CQEInvalid && e[63]&1 == r.owner(n)
}
