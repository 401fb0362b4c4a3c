package sig

import "encoding/binary"

// Size returns the length of the checksum in bytes. A guard is only the first
// part of a T10-DIF field.
func (t Type) Size() int { return types[t].size }

// Sum returns the checksum for a final register, inverted where t asks for it.
func (t Type) Sum(reg uint64) uint64 {
	if types[t].inverted {
		reg = ^reg
	}
	return reg & t.mask()
}

// PutField writes the checksum for a final register to b[:t.Size()].
func (t Type) PutField(b []byte, reg uint64) {
	sum := t.Sum(reg)
	for i := range t.Size() {
		b[i] = byte(sum >> t.byteShift(i))
	}
}

// Field reads a stored checksum from b[:t.Size()], to compare with Sum.
func (t Type) Field(b []byte) (sum uint64) {
	for i := range t.Size() {
		sum |= uint64(b[i]) << t.byteShift(i)
	}
	return sum
}

// byteShift returns the position in the checksum of the field's byte i.
func (t Type) byteShift(i int) int {
	if types[t].bigEndian {
		i = t.Size() - 1 - i
	}
	return 8 * i
}

// DIFSize is the length of a T10-DIF field.
const DIFSize = 8

// A DIF is the T10-DIF field that follows a block.
type DIF struct {
	Guard  uint16 // the Sum of T10DIF or IPChecksum
	AppTag uint16
	RefTag uint32
}

// ParseDIF reads b[:DIFSize].
func ParseDIF(b []byte) DIF {
	v := binary.BigEndian.Uint64(b)
	return DIF{Guard: uint16(v >> 48), AppTag: uint16(v >> 32), RefTag: uint32(v)}
}

// Put writes d to b[:DIFSize].
func (d DIF) Put(b []byte) {
	binary.BigEndian.PutUint64(b, uint64(d.Guard)<<48|uint64(d.AppTag)<<32|uint64(d.RefTag))
}
