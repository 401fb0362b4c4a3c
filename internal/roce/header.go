package roce

import (
	"encoding/binary"
	"errors"
)

// The reasons why Parse refuses a packet.
var (
	ErrShort   = errors.New("packet is shorter than its headers")
	ErrOpcode  = errors.New("packet has an unknown opcode")
	ErrVersion = errors.New("packet has an unknown transport version")
	ErrPKey    = errors.New("packet is not in the default partition")
	ErrPadding = errors.New("packet is wrongly padded")
	ErrPayload = errors.New("packet has a payload that its opcode does not allow")
)

// Fields of the BTH's first word, and of its last.
const (
	solicitedBit = 1 << 23
	migReqBit    = 1 << 22
	padShift     = 20
	versionMask  = 0xf << 16
	partition    = 0x7fff // the default P_Key, less its membership bit
	defaultPKey  = 0xffff

	becnBit   = 1 << 30 // in the second word
	ackReqBit = 1 << 31
)

var be = binary.BigEndian

// A Header holds all the transport headers of a packet. The opcode says which
// fields count.
type Header struct {
	Opcode                    Opcode
	Solicited, MigReq, AckReq bool
	DestQP                    uint32
	PSN                       PSN

	// The RETH. Addr and RKey also belong to the AtomicETH.
	Addr         uint64
	RKey, DMALen uint32
	// The AtomicETH: what to add or swap in, and what to compare with. Value is
	// also the AtomicAckETH.
	Value, Compare uint64
	// The AETH.
	Syndrome uint8
	MSN      uint32
	// Imm is the immediate data, or the key to invalidate.
	Imm uint32
	// The DETH.
	QKey, SrcQP uint32
}

// Parse decodes pkt and returns its payload, without padding. It sets only the
// fields that the opcode has. It reads each byte once, so pkt may be memory that
// a peer is changing.
func (h *Header) Parse(pkt []byte) (payload []byte, err error) {
	if len(pkt) < BTHLen {
		return nil, ErrShort
	}
	first, qp, psn := be.Uint32(pkt), be.Uint32(pkt[4:8]), be.Uint32(pkt[8:12])
	op := Opcode(first >> 24)
	t, start := layouts[op].traits, int(layouts[op].headerLen)
	end := len(pkt) - int(first>>padShift&3)
	switch {
	case t == 0:
		return nil, ErrOpcode
	case first&versionMask != 0:
		return nil, ErrVersion
	case first&partition != partition:
		return nil, ErrPKey
	case len(pkt) < start:
		return nil, ErrShort
	case len(pkt)&3 != 0 || end < start:
		return nil, ErrPadding
	case t&HasPayload == 0 && len(pkt) != start:
		return nil, ErrPayload
	}
	h.Opcode = op
	h.Solicited, h.MigReq, h.AckReq = first&solicitedBit != 0, first&migReqBit != 0, psn&ackReqBit != 0
	h.DestQP, h.PSN = qp&mask24, PSN(psn&mask24)
	if start == BTHLen {
		return pkt[start:end], nil
	}

	b := pkt[BTHLen:start]
	switch {
	case t&HasRETH != 0:
		h.Addr, h.RKey, h.DMALen = be.Uint64(b), be.Uint32(b[8:]), be.Uint32(b[12:])
	case t&HasAETH != 0:
		aeth := be.Uint32(b)
		h.Syndrome, h.MSN = uint8(aeth>>24), aeth&mask24
		if t&IsAtomicAck != 0 {
			h.Value = be.Uint64(b[4:])
		}
	case t&HasDETH != 0:
		h.QKey, h.SrcQP = be.Uint32(b), be.Uint32(b[4:])&mask24
	case t&IsAtomic != 0:
		h.Addr, h.RKey, h.Value, h.Compare = be.Uint64(b), be.Uint32(b[8:]), be.Uint64(b[12:]), be.Uint64(b[20:])
	}
	if t&(HasImm|HasIETH) != 0 {
		h.Imm = be.Uint32(b[len(b)-immLen:])
	}
	return pkt[start:end], nil
}

// Size returns the length of a packet with this header and so much payload.
func (h *Header) Size(payloadLen int) int {
	return int(layouts[h.Opcode].headerLen) + (payloadLen+3)&^3
}

// Put writes the headers and the padding into pkt, whose length must be
// h.Size(payloadLen), and returns the place for the payload.
func (h *Header) Put(pkt []byte, payloadLen int) (payload []byte) {
	t, start := layouts[h.Opcode].traits, int(layouts[h.Opcode].headerLen)
	pad := uint32(-payloadLen & 3)
	first := uint32(h.Opcode)<<24 | pad<<padShift | defaultPKey
	qp, psn := h.DestQP&mask24, uint32(h.PSN)&mask24
	if h.Solicited {
		first |= solicitedBit
	}
	if h.MigReq {
		first |= migReqBit
	}
	if h.AckReq {
		psn |= ackReqBit
	}
	be.PutUint32(pkt[8:12], psn)
	be.PutUint64(pkt, uint64(first)<<32|uint64(qp))
	if pad != 0 {
		be.PutUint32(pkt[len(pkt)-4:], 0)
	}
	if start == BTHLen {
		return pkt[start : start+payloadLen]
	}

	b := pkt[BTHLen:start]
	switch {
	case t&HasRETH != 0:
		be.PutUint64(b, h.Addr)
		be.PutUint32(b[8:], h.RKey)
		be.PutUint32(b[12:], h.DMALen)
	case t&HasAETH != 0:
		be.PutUint32(b, uint32(h.Syndrome)<<24|h.MSN&mask24)
		if t&IsAtomicAck != 0 {
			be.PutUint64(b[4:], h.Value)
		}
	case t&HasDETH != 0:
		be.PutUint32(b, h.QKey)
		be.PutUint32(b[4:], h.SrcQP&mask24)
	case t&IsAtomic != 0:
		be.PutUint64(b, h.Addr)
		be.PutUint32(b[8:], h.RKey)
		be.PutUint64(b[12:], h.Value)
		be.PutUint64(b[20:], h.Compare)
	case t&IsCNP != 0:
		be.PutUint32(pkt[4:], qp|becnBit)
		clear(b)
	}
	if t&(HasImm|HasIETH) != 0 {
		be.PutUint32(b[len(b)-immLen:], h.Imm)
	}
	return pkt[start : start+payloadLen]
}

// DestQP returns the destination of a packet of at least BTHLen bytes.
func DestQP(pkt []byte) uint32 { return be.Uint32(pkt[4:]) & mask24 }
