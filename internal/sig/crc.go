package sig

import (
	"encoding/binary"
	"math/bits"
)

// A path is one implementation.
type path uint8

const (
	pathPortable path = iota
	pathCLMUL
	pathVCLMUL
)

// A crc is one polynomial. A narrower one is multiplied by a power of x to make
// it 64 bits wide, so that the same code serves all. Its register is then in
// the low bits of a uint64 if it is reflected, and in the high bits if not.
type crc struct {
	folding
	path      path
	reflected bool
	shift     uint8          // position of the register
	table     [8][256]uint64 // for slicing by eight, with the register in message byte order
}

// newCRC takes the polynomial in the register's bit order, without its top term.
func newCRC(width uint8, poly uint64, reflected bool) *crc {
	c := &crc{path: paths()[0], reflected: reflected}
	if reflected {
		poly = bits.Reverse64(poly)
	} else {
		c.shift = 64 - width
		poly <<= c.shift
	}
	c.init(poly, reflected)
	for b := range 256 {
		if reflected {
			c.table[0][b] = bits.Reverse64(mulX(bits.Reverse64(uint64(b)), 8, poly))
		} else {
			c.table[0][b] = bits.ReverseBytes64(mulX(uint64(b)<<56, 8, poly))
		}
	}
	for i := 1; i < len(c.table); i++ {
		for b, v := range &c.table[i-1] {
			c.table[i][b] = c.table[0][byte(v)] ^ v>>8
		}
	}
	return c
}

// mulX returns v times x^n, modulo x^64+poly.
func mulX(v uint64, n int, poly uint64) uint64 {
	for range n {
		v = v<<1 ^ poly&-(v>>63)
	}
	return v
}

func (c *crc) updatePortable(reg uint64, p []byte) uint64 {
	if !c.reflected {
		reg = bits.ReverseBytes64(reg)
	}
	t := &c.table
	for ; len(p) >= 8; p = p[8:] {
		v := reg ^ binary.LittleEndian.Uint64(p)
		reg = (t[7][byte(v)] ^ t[6][byte(v>>8)]) ^ (t[5][byte(v>>16)] ^ t[4][byte(v>>24)]) ^
			((t[3][byte(v>>32)] ^ t[2][byte(v>>40)]) ^ (t[1][byte(v>>48)] ^ t[0][v>>56]))
	}
	if len(p) >= 4 {
		v := reg ^ uint64(binary.LittleEndian.Uint32(p))
		reg = (t[3][byte(v)] ^ t[2][byte(v>>8)]) ^ (t[1][byte(v>>16)] ^ t[0][byte(v>>24)]) ^ v>>32
		p = p[4:]
	}
	for _, b := range p {
		reg = t[0][byte(reg)^b] ^ reg>>8
	}
	if !c.reflected {
		reg = bits.ReverseBytes64(reg)
	}
	return reg
}
