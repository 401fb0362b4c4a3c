package mlx5

// SetPSV is a request to load a PSV, the register that a signature runs in.
type SetPSV struct {
	Index uint32
	// Value is the starting value. The seed of a 32-bit CRC is its upper half.
	Value uint64
}

// SetPSVOctowords is the size of a SET_PSV WQE.
const SetPSVOctowords = 2

// PostSetPSV adds a SET_PSV to the ring.
func (q *SendQueue) PostSetPSV(p SetPSV, flags Flags, id uint64, scratch *[MaxWQE]byte) (*Slot, error) {
	if p.Index > MaxIndex {
		return nil, invalid("PSV %#x is wider than 24 bits", p.Index)
	}
	block, err := q.Reserve(BlockSize/Octoword, scratch) // one block never wraps
	if err != nil {
		return nil, err
	}
	clear(block)
	be.PutUint32(block[16:], p.Index)
	be.PutUint64(block[24:], p.Value)
	return q.Commit(block[:SetPSVOctowords*Octoword], OpSetPSV, flags, 0, id), nil
}

// SetPSV decodes w, and reports whether it is a well-formed SET_PSV.
func (w WQE) SetPSV() (SetPSV, bool) {
	if w.Opcode() != OpSetPSV || len(w) != SetPSVOctowords*Octoword {
		return SetPSV{}, false
	}
	return SetPSV{Index: be.Uint32(w[16:]), Value: be.Uint64(w[24:])}, true
}

// A SigSyndrome names the part of a signature that was wrong.
type SigSyndrome uint16

// The parts.
const (
	BadGuard  SigSyndrome = 0x2000 // or CRC
	BadAppTag SigSyndrome = 0x1000
	BadRefTag SigSyndrome = 0x0800
)

// A SigError is the content of a signature-error CQE.
type SigError struct {
	Key      uint32
	Syndrome SigSyndrome
	// Transaction is set for a transaction CRC, and Memory for a field in the memory domain.
	Transaction, Memory bool
	// Expected was computed or configured, and Actual found in the data. A
	// 32-bit CRC is the upper half; T10-DIF is guard, application tag and
	// reference tag, from the top.
	Expected, Actual uint64
	// Offset is that of the field's last byte, in the field's domain.
	Offset uint64
}

// PutSigError writes all of the entry but the owner bit.
func (e *CQE) PutSigError(s *SigError) {
	clear(e[:63])
	be.PutUint32(e[16:], uint32(s.Expected>>32))
	be.PutUint32(e[20:], uint32(s.Actual>>32))
	be.PutUint32(e[24:], uint32(s.Expected))
	be.PutUint32(e[28:], uint32(s.Actual))
	be.PutUint16(e[32:], uint16(s.Syndrome))
	e[34], e[35] = bit[uint8](s.Transaction, 1), bit[uint8](s.Memory, 1)
	be.PutUint32(e[36:], s.Key)
	be.PutUint64(e[40:], s.Offset)
	e[63] = byte(CQESigError) << 4
}

// SigError decodes an entry whose opcode is CQESigError.
func (e *CQE) SigError() SigError {
	return SigError{
		Expected: uint64(be.Uint32(e[16:]))<<32 | uint64(be.Uint32(e[24:])),
		Actual:   uint64(be.Uint32(e[20:]))<<32 | uint64(be.Uint32(e[28:])),
		Syndrome: SigSyndrome(be.Uint16(e[32:])), Transaction: e[34]&7 == 1, Memory: e[35]&7 == 1,
		Key: be.Uint32(e[36:]), Offset: be.Uint64(e[40:]),
	}
}
