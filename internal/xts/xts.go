// Package xts is AES-XTS (IEEE 1619) with ciphertext stealing, over runs of
// consecutive data units.
//
// On amd64 it uses VAES with AVX2, or else AES-NI. Elsewhere, and with the
// purego build tag, it uses crypto/aes.
package xts

import (
	"crypto/subtle"
	"errors"
	"fmt"
	"io"
)

// BlockSize is the size of an AES block, and of the shortest data unit.
const BlockSize = 16

// The errors of New.
var (
	// ErrKeySize means that the key is not two AES-128 or two AES-256 keys.
	ErrKeySize = errors.New("an AES-XTS key must be 32 or 64 bytes long")
	// ErrEqualHalves means that the data key equals the tweak key, which
	// weakens XTS.
	ErrEqualHalves = errors.New("the two halves of an AES-XTS key must differ")
)

// A role is one of the three uses of AES in XTS.
type role uint8

const (
	encrypting role = iota // data, with the first half of the key
	decrypting             // data, with the first half of the key
	tweaking               // tweaks, encrypted with the second half
)

// groupSize is how many data units have their tweaks encrypted at once.
const groupSize = 16

type block = [BlockSize]byte

// A group holds one block for each of several data units. The assembly works
// ahead, and reads the spare block at the end.
type group [groupSize + 1]block

// A Cipher holds an expanded key. It is safe for concurrent use, except for
// Wipe, and prints as a fixed text.
type Cipher struct {
	// Behind a pointer, so that fmt shows only an address where it cannot
	// call Format.
	engine *engine
}

// New expands key, which is the data key followed by the tweak key. It keeps no
// reference to key.
func New(key []byte) (*Cipher, error) { return newCipher(key, paths()[0]) }

func newCipher(key []byte, p path) (*Cipher, error) {
	if len(key) != 32 && len(key) != 64 {
		return nil, fmt.Errorf("%w, not %d", ErrKeySize, len(key))
	}
	dataKey, tweakKey := key[:len(key)/2], key[len(key)/2:]
	if subtle.ConstantTimeCompare(dataKey, tweakKey) == 1 {
		return nil, ErrEqualHalves
	}
	e, err := newEngine(dataKey, tweakKey, p)
	if err != nil {
		return nil, err
	}
	return &Cipher{e}, nil
}

// Wipe overwrites the expanded key. It is safe twice, but must not overlap
// Encrypt or Decrypt, which panic afterwards.
func (c *Cipher) Wipe() {
	if c.engine != nil {
		c.engine.wipe()
		c.engine = nil
	}
}

// String returns a fixed text.
func (Cipher) String() string { return "xts.Cipher(redacted)" }

// GoString returns a fixed text.
func (c Cipher) GoString() string { return c.String() }

// Format prints a fixed text for every verb.
func (c Cipher) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, c.String()) }

// Encrypt encrypts src into dst as data units of unit bytes. The first has the
// given tweak, and each later one the next number. The last may be short.
//
// It panics if dst is shorter than src or a unit is shorter than BlockSize.
// The two may be the same memory, but must not otherwise overlap.
func (c *Cipher) Encrypt(dst, src []byte, unit int, tweak Tweak) {
	c.crypt(encrypting, dst, src, unit, tweak)
}

// Decrypt is the inverse of Encrypt, with the same rules.
func (c *Cipher) Decrypt(dst, src []byte, unit int, tweak Tweak) {
	c.crypt(decrypting, dst, src, unit, tweak)
}

func (c *Cipher) crypt(r role, dst, src []byte, unit int, tweak Tweak) {
	e := c.engine
	switch {
	case e == nil:
		panic("xts: use of a wiped key")
	case len(dst) < len(src):
		panic("xts: output shorter than input")
	case unit < BlockSize:
		panic("xts: data unit shorter than 16 bytes")
	}
	units, last := len(src)/unit, len(src)%unit
	if last > 0 && last < BlockSize {
		panic("xts: last data unit shorter than 16 bytes")
	}
	var masks group
	for len(src) > 0 {
		n := min(units, groupSize)
		if n == 0 {
			n, unit = 1, last
		}
		for i := range n {
			tweak.put(masks[i][:])
			tweak = tweak.Add(1)
		}
		e.blocks(tweaking, &masks, n)
		if unit%BlockSize == 0 {
			e.units(r, dst, src, &masks, n, unit)
		} else {
			e.stealingUnits(r, dst, src, &masks, n, unit)
		}
		dst, src, units = dst[n*unit:], src[n*unit:], units-n
	}
}

// stealingUnits is units for a size that leaves a partial block. The whole
// blocks take the ordinary way; then the last whole block and the partial one
// are put right, for all n units in one pass through AES.
func (e *engine) stealingUnits(r role, dst, src []byte, masks *group, n, unit int) {
	whole := unit &^ (BlockSize - 1)
	last := whole - BlockSize
	var work group
	var final [groupSize]Tweak
	if r == encrypting {
		e.units(r, dst, src, masks, n, unit)
		for i := range n {
			final[i] = load(masks[i][:]).mulX(whole / BlockSize)
			work[i] = block(dst[i*unit+last:])
		}
	} else {
		// Decryption uses the last two masks in the opposite order.
		for i := range n {
			final[i] = load(masks[i][:]).mulX(last / BlockSize)
			load(src[i*unit+last:]).xor(final[i].double()).put(work[i][:])
		}
		e.blocks(r, &work, n)
		e.units(r, dst, src, masks, n, unit)
		for i := range n {
			load(work[i][:]).xor(final[i].double()).put(work[i][:])
		}
	}
	for i := range n {
		from, to := i*unit+whole, (i+1)*unit
		steal(&work[i], dst[from:to], src[from:to])
		load(work[i][:]).xor(final[i]).put(work[i][:])
	}
	e.blocks(r, &work, n)
	for i := range n {
		load(work[i][:]).xor(final[i]).put(dst[i*unit+last:])
	}
}

// steal moves the first bytes of b to dst and replaces them with src.
func steal(b *block, dst, src []byte) {
	if len(src) == 8 { // 520-byte units
		*(*[8]byte)(dst), *(*[8]byte)(b[:]) = [8]byte(b[:]), [8]byte(src)
		return
	}
	for i, v := range src {
		dst[i], b[i] = b[i], v
	}
}
