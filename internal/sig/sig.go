// Package sig computes the checksums of memory-key signatures and of RoCE
// packets, and encodes signature fields.
//
// Every function works on the raw register: it inverts nothing on the way in or
// out, so a checksum may be continued at any byte. The ordinary CRC-32C of p is
// ^UpdateCRC32C(0xffffffff, p).
//
// The Copy functions also copy src to dst, in the same pass where the processor
// has carry-less multiplication. They panic if dst is shorter than src. The two
// may overlap.
package sig

var (
	ieee   = newCRC(32, 0xedb88320, true)
	crc32c = newCRC(32, 0x82f63b78, true)
	crc32n = newCRC(32, 0x04c11db7, false)
	crc64  = newCRC(64, 0x9a6c9329ac4bc9b5, true)
	t10dif = newCRC(16, 0x8bb7, false)
)

// UpdateIEEE adds p to the register of the reflected CRC-32 of Ethernet and of
// the RoCE ICRC.
func UpdateIEEE(reg uint32, p []byte) uint32 { return uint32(ieee.update(uint64(reg), p)) }

// CopyIEEE is UpdateIEEE while copying.
func CopyIEEE(dst, src []byte, reg uint32) uint32 { return uint32(ieee.copy(dst, src, uint64(reg))) }

// UpdateCRC32C adds p to the register of the reflected Castagnoli CRC.
func UpdateCRC32C(reg uint32, p []byte) uint32 { return uint32(crc32c.update(uint64(reg), p)) }

// CopyCRC32C is UpdateCRC32C while copying.
func CopyCRC32C(dst, src []byte, reg uint32) uint32 {
	return uint32(crc32c.copy(dst, src, uint64(reg)))
}

// A Type is a signature checksum. Its methods keep the register in the low bits
// of a uint64.
type Type uint8

// The checksums of signatures.
const (
	CRC32C     Type = iota // reflected, 0x82f63b78
	CRC32                  // not reflected, 0x04c11db7
	CRC64                  // XP10: reflected, 0x9a6c9329ac4bc9b5
	T10DIF                 // the CRC guard: not reflected, 0x8bb7
	IPChecksum             // the other T10-DIF guard; bit 16 of the register is set after an odd length
)

var types = [...]struct {
	name      string
	crc       *crc
	size      int
	inverted  bool
	bigEndian bool
}{
	CRC32C:     {"CRC32C", crc32c, 4, true, false},
	CRC32:      {"CRC32", crc32n, 4, true, true},
	CRC64:      {"CRC64", crc64, 8, true, false},
	T10DIF:     {"T10-DIF CRC", t10dif, 2, false, true},
	IPChecksum: {"IP checksum", nil, 2, true, true},
}

// String returns the checksum's name.
func (t Type) String() string { return types[t].name }

// Seed returns the register's starting value: zero, or all ones.
func (t Type) Seed(allOnes bool) uint64 {
	if allOnes {
		return t.mask()
	}
	return 0
}

func (t Type) mask() uint64 { return ^uint64(0) >> (64 - 8*t.Size()) }

// Update adds p to the register.
func (t Type) Update(reg uint64, p []byte) uint64 {
	if t == IPChecksum {
		return updateIP(reg, p)
	}
	c := types[t].crc
	return c.update((reg&t.mask())<<c.shift, p) >> c.shift
}

// Copy is Update while copying.
func (t Type) Copy(dst, src []byte, reg uint64) uint64 {
	if t == IPChecksum {
		return updateIP(reg, copyAll(dst, src))
	}
	c := types[t].crc
	return c.copy(dst, src, (reg&t.mask())<<c.shift) >> c.shift
}

// copyAll copies src to dst, and returns the copy.
func copyAll(dst, src []byte) []byte {
	if len(dst) < len(src) {
		panic("sig: output shorter than input")
	}
	return dst[:copy(dst, src)]
}
