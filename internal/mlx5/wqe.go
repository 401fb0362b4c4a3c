package mlx5

// An Opcode says what a send WQE does.
type Opcode uint8

// The opcodes.
const (
	OpNop            Opcode = 0x00
	OpSendInvalidate Opcode = 0x01
	OpWrite          Opcode = 0x08
	OpWriteImm       Opcode = 0x09
	OpSend           Opcode = 0x0a
	OpSendImm        Opcode = 0x0b
	OpRead           Opcode = 0x10
	OpCompareSwap    Opcode = 0x11
	OpFetchAdd       Opcode = 0x12
	OpSetPSV         Opcode = 0x20
	OpUMR            Opcode = 0x25
)

// HasRemote reports whether a remote address segment follows the control segment.
func (o Opcode) HasRemote() bool {
	return o == OpWrite || o == OpWriteImm || o == OpRead || o.IsAtomic()
}

// IsAtomic reports whether o is an atomic operation.
func (o Opcode) IsAtomic() bool { return o == OpCompareSwap || o == OpFetchAdd }

// IsSend reports whether o is one of the sends.
func (o Opcode) IsSend() bool { return o == OpSend || o == OpSendImm || o == OpSendInvalidate }

// Flags are byte 11 of a control segment.
type Flags uint8

// The flags.
const (
	Solicited Flags = 0x02

	// When a CQE is made: one of these four.
	CQEOnError      Flags = 0x00
	CQEOnFirstError Flags = 0x04
	CQEAlways       Flags = 0x08
	CQEAndEvent     Flags = 0x0c
	cqeMask         Flags = 0x0c

	// What the WQE waits for: one of these three, or nothing.
	FenceSmall  Flags = 0x20 // earlier local operations
	FenceStrong Flags = 0x60 // all earlier WQEs
	FenceReads  Flags = 0x80 // earlier reads and atomics
	fenceMask   Flags = 0xe0
)

// Signaled reports whether success makes a CQE.
func (f Flags) Signaled() bool { return f&CQEAlways != 0 }

// Fence returns the fence bits.
func (f Flags) Fence() Flags { return f & fenceMask }

// A WQE is a view of a whole send WQE, at least one octoword long.
type WQE []byte

// Opcode returns the operation.
func (w WQE) Opcode() Opcode { return Opcode(w[3]) }

// Octowords returns the size that the WQE claims.
func (w WQE) Octowords() int { return int(w[7] & MaxOctowords) }

// Flags returns the fence, signalling and solicited bits.
func (w WQE) Flags() Flags { return Flags(w[11]) }

// Imm returns the immediate data, the key to invalidate or the key to configure.
func (w WQE) Imm() uint32 { return be.Uint32(w[12:]) }

// Blocks returns the blocks that a WQE of so many octowords takes.
func Blocks(octowords int) int { return (octowords + 3) >> 2 }

// An SGE is a data segment, and also a KLM entry of an indirect key.
type SGE struct {
	Addr uint64
	Len  uint32
	Key  uint32
}

// Put writes the segment's 16 bytes.
func (s SGE) Put(b []byte) {
	_ = b[15]
	be.PutUint32(b, s.Len)
	be.PutUint32(b[4:], s.Key)
	be.PutUint64(b[8:], s.Addr)
}

// ParseSGE reads the segment at the start of b.
func ParseSGE(b []byte) SGE {
	_ = b[15]
	return SGE{Len: be.Uint32(b), Key: be.Uint32(b[4:]), Addr: be.Uint64(b[8:])}
}

// EndOfList is the key of the entry that ends a short receive WQE. No memory has it.
const EndOfList = 0x100

const inlineBit = 1 << 31

// PutRemote writes a remote address segment.
func PutRemote(b []byte, addr uint64, key uint32) {
	_ = b[15]
	be.PutUint64(b, addr)
	putWord(b[8:], uint64(key)<<32)
}

// PutAtomic writes an atomic segment.
func PutAtomic(b []byte, value, compare uint64) {
	_ = b[15]
	be.PutUint64(b, value)
	be.PutUint64(b[8:], compare)
}

// InlineOctowords returns the size of an inline segment of n bytes.
func InlineOctowords(n int) int { return (4 + n + Octoword - 1) >> 4 }

// PutInline writes an inline segment. Its padding is left as it was.
func PutInline(b, data []byte) {
	be.PutUint32(b, inlineBit|uint32(len(data)))
	copy(b[4:], data)
}

// AVOctowords is the size of an address vector.
const AVOctowords = 3

// An AV is the address vector of a datagram.
type AV struct {
	QKey, QPN              uint32
	TrafficClass, HopLimit uint8
	GIDIndex               uint8
	FlowLabel              uint32
	GID                    [16]byte
}

// Put writes the vector's 48 bytes.
func (a *AV) Put(b []byte) {
	clear(b[:32])
	be.PutUint32(b, a.QKey)
	be.PutUint32(b[8:], 1<<31|a.QPN)
	b[26], b[27] = a.TrafficClass, a.HopLimit
	be.PutUint32(b[28:], uint32(a.GIDIndex)<<20|a.FlowLabel&0xfffff)
	copy(b[32:48], a.GID[:])
}

// ParseAV reads the vector at the start of b.
func ParseAV(b []byte) AV {
	flow := be.Uint32(b[28:])
	return AV{
		QKey: be.Uint32(b), QPN: be.Uint32(b[8:]) & 0xffffff,
		TrafficClass: b[26], HopLimit: b[27],
		GIDIndex: uint8(flow >> 20), FlowLabel: flow & 0xfffff,
		GID: [16]byte(b[32:48]),
	}
}

// A Transfer is a decoded WQE that moves data. Its slices point into the WQE.
type Transfer struct {
	RemoteAddr     uint64
	RemoteKey      uint32
	Value, Compare uint64
	// AV is the address vector of a datagram.
	AV []byte
	// Data is the inline bytes if Inline is set, and otherwise the data segments.
	Data   []byte
	Inline bool
	// Len is the number of bytes to move.
	Len uint64
}

// Transfer decodes w into t, and reports whether it is a well-formed send,
// write, read or atomic.
func (w WQE) Transfer(t *Transfer, datagram bool) bool {
	op, rest := w.Opcode(), w[Octoword:]
	switch {
	case datagram:
		if op != OpSend && op != OpSendImm || len(rest) < AVOctowords*Octoword {
			return false
		}
		t.AV, rest = rest[:AVOctowords*Octoword], rest[AVOctowords*Octoword:]
	case op.IsSend():
	case !op.HasRemote() || len(rest) < Octoword:
		return false
	default:
		t.RemoteAddr, t.RemoteKey, rest = be.Uint64(rest), be.Uint32(rest[8:]), rest[Octoword:]
		if op.IsAtomic() {
			if len(rest) != 2*Octoword {
				return false
			}
			t.Value, t.Compare, rest = be.Uint64(rest), be.Uint64(rest[8:]), rest[Octoword:]
		}
	}
	if t.Inline = len(rest) > 0 && rest[0]&0x80 != 0; t.Inline {
		n := int(be.Uint32(rest) &^ inlineBit)
		if n > len(rest)-4 || op == OpRead || op.IsAtomic() {
			return false
		}
		t.Data, t.Len = rest[4:4+n], uint64(n)
		return true
	}
	t.Data, t.Len = rest, ListLen(rest)
	return true
}

// ListLen returns the bytes that a list of data segments covers.
func ListLen(list []byte) (n uint64) {
	for ; len(list) >= Octoword; list = list[Octoword:] {
		n += uint64(be.Uint32(list))
	}
	return n
}

// EndsList reports whether the entry at the start of b ends a short receive WQE.
func EndsList(b []byte) bool { return be.Uint64(b) == EndOfList }

// ReceiveList returns the data segments of a receive WQE, without its terminator.
func ReceiveList(wqe []byte) []byte {
	for n := 0; n+Octoword <= len(wqe); n += Octoword {
		if EndsList(wqe[n:]) {
			return wqe[:n]
		}
	}
	return wqe
}

// Cancel turns the WQE into a NOP of the same size and flags.
func (w WQE) Cancel() { w[3] = byte(OpNop) }
