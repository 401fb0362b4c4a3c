package sig

import (
	"encoding/binary"
	"math/bits"
)

// oddBit marks an IP checksum register that stopped in the middle of a word.
const oddBit = 1 << 16

// updateIP adds p to a ones' complement sum of big-endian 16-bit words
// (RFC 1071).
func updateIP(reg uint64, p []byte) uint64 {
	odd := reg & oddBit
	next := odd ^ uint64(len(p)&1)*oddBit

	// The sum does not depend on byte order, so take the cheaper one and swap
	// once at the end. Starting at an odd offset is a second swap.
	var sum, carry uint64
	for ; len(p) >= 32; p = p[32:] {
		sum, carry = bits.Add64(sum, binary.LittleEndian.Uint64(p), 0)
		sum, carry = bits.Add64(sum, binary.LittleEndian.Uint64(p[8:]), carry)
		sum, carry = bits.Add64(sum, binary.LittleEndian.Uint64(p[16:]), carry)
		sum, carry = bits.Add64(sum, binary.LittleEndian.Uint64(p[24:]), carry)
		sum, carry = bits.Add64(sum, 0, carry)
		sum += carry
	}
	sum = sum>>32 + sum&0xffffffff
	for i, b := range p {
		sum += uint64(b) << (i & 1 * 8)
	}
	part := fold16(sum)
	if odd == 0 {
		part = bits.ReverseBytes16(part)
	}
	return uint64(fold16(reg&0xffff+uint64(part))) | next
}

func fold16(sum uint64) uint16 {
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	return uint16(sum)
}
