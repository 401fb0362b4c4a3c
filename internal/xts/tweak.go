package xts

import (
	"encoding/binary"
	"math/bits"
)

// A Tweak is the 128-bit number of a data unit. XTS takes it as 16
// little-endian bytes.
type Tweak struct{ Lo, Hi uint64 }

// Add returns t+n, modulo 2^128.
func (t Tweak) Add(n uint64) Tweak {
	lo, carry := bits.Add64(t.Lo, n, 0)
	return Tweak{lo, t.Hi + carry}
}

// The rest of this file uses a Tweak as any block in GF(2^128), such as the
// mask that is added to an AES block before and after the cipher.

func load(b []byte) Tweak {
	b = b[:BlockSize]
	return Tweak{binary.LittleEndian.Uint64(b), binary.LittleEndian.Uint64(b[8:])}
}

func (t Tweak) put(b []byte) {
	b = b[:BlockSize]
	binary.LittleEndian.PutUint64(b, t.Lo)
	binary.LittleEndian.PutUint64(b[8:], t.Hi)
}

func (t Tweak) xor(u Tweak) Tweak { return Tweak{t.Lo ^ u.Lo, t.Hi ^ u.Hi} }

// double returns the mask of the next block.
func (t Tweak) double() Tweak {
	return Tweak{t.Lo<<1 ^ uint64(int64(t.Hi)>>63)&0x87, t.Hi<<1 | t.Lo>>63}
}

// mulX returns the mask n blocks on: t times x^n, modulo x^128+x^7+x^2+x+1.
func (t Tweak) mulX(n int) Tweak {
	for ; n > 0; n -= 56 {
		up := uint(min(n, 56)) & 63
		down := -up & 63
		c := t.Hi >> down
		t = Tweak{t.Lo<<up ^ c ^ c<<1 ^ c<<2 ^ c<<7, t.Hi<<up | t.Lo>>down}
	}
	return t
}
