package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// A maskSource emits the code for the XTS masks of a data unit: the first one
// times 1, x, x^2 and so on, modulo x^128+x^7+x^2+x+1.
type maskSource interface {
	// begin starts a function.
	begin()
	// seed starts a data unit.
	seed(first Mem)
	// next hands over the masks for register i of a batch, and steps on.
	next(i int, use func(mask Op))
}

// A doubler makes one mask at a time, with SSE2.
type doubler struct {
	carries     Mem
	mask, carry reg.VecVirtual
}

func newDoubler() *doubler {
	return &doubler{carries: table("carries", 16, func(i int) byte { return [16]byte{0: 0x87, 8: 1}[i] })}
}

func (d *doubler) begin()         { d.mask, d.carry = XMM(), sse.load(d.carries) }
func (d *doubler) seed(first Mem) { MOVOU(first, d.mask) }

func (d *doubler) next(_ int, use func(Op)) {
	use(d.mask)
	t := XMM()
	PSHUFD(U8(0x13), d.mask, t)
	PSRAL(U8(31), t)
	PAND(d.carry, t)
	PADDQ(d.mask, d.mask)
	PXOR(t, d.mask)
}

// A byteStepper keeps eight consecutive masks in four AVX2 registers, and steps
// each by x^8: a shift by one byte, plus the lost byte times 0x87. That product
// fits 16 bits, so one register holds it for all 16 steps of a batch, and no
// carry-less multiplication competes with AES for its execution units.
type byteStepper struct {
	// Word w of lane l stands for mask 2w+l. A gather picks two bytes into each
	// word, and its scale shifts the bits that will be lost into the upper one.
	seedGather, seedScale, stepGather, stepScale Mem

	up, down Mem // shift counts for masks 0 to 7
	word     Mem // shuffles that leave only word w, at the bottom

	masks   []reg.VecVirtual
	carries reg.VecVirtual
}

func newByteStepper() *byteStepper {
	words := func(name string, at func(lane, w int) int) Mem {
		return table(name, 32, func(i int) byte { return byte(at(i/16, i%16/2) >> (i % 2 * 8)) })
	}
	counts := func(name string, of func(mask int) int) Mem {
		return table(name, 8*16, func(i int) byte { return byte(pick(i%8 == 0, of(i/16), 0)) })
	}
	return &byteStepper{
		seedGather: words("seedGather", func(_, _ int) int { return zeroByte<<8 | 15 }),
		seedScale:  words("seedScale", func(lane, w int) int { return 1 << (2*w + lane) }),
		stepGather: words("stepGather", func(_, w int) int { return (15-w/4)<<8 | (14 - w/4) }),
		stepScale:  words("stepScale", func(_, w int) int { return 1 << (2 * w % 8) }),
		up:         counts("up", func(mask int) int { return mask }),
		down:       counts("down", func(mask int) int { return 64 - mask }),
		word: table("word", batchRegs*32, func(i int) byte {
			return byte(pick(i%16 < 2, i/32*2+i%16, zeroByte))
		}),
	}
}

func (b *byteStepper) begin() { b.masks = avx256.regs(4) }

// lost returns, in each word, the bits that a shift loses, times 0x87.
func lost(from Op, gather, scale Mem) reg.VecVirtual {
	c, t := YMM(), YMM()
	VPSHUFB(gather, from, c)
	VPMULLW(scale, c, c)
	VPSRLW(U8(8), c, c)
	VPADDW(c, c, t)
	VPXOR(c, t, t)
	VPSLLW(U8(2), c, c)
	VPXOR(c, t, t)
	VPSLLW(U8(5), c, c)
	VPXOR(t, c, c)
	return c
}

func (b *byteStepper) seed(first Mem) {
	base := avx256.broadcast(first)
	carries := lost(base, b.seedGather, b.seedScale)
	// The last register holds the low halves until its own turn.
	low := b.masks[len(b.masks)-1]
	VPSLLDQ(U8(8), base, low)
	for i, mask := range b.masks {
		t := YMM()
		VPSRLVQ(b.down.Offset(32*i), low, mask)
		VPSLLVQ(b.up.Offset(32*i), base, t)
		VPXOR(t, mask, mask)
		b.addWord(carries, i, mask)
	}
}

func (b *byteStepper) next(i int, use func(Op)) {
	mask := b.masks[i%len(b.masks)]
	if i == 0 {
		b.carries = lost(mask, b.stepGather, b.stepScale)
	}
	use(mask)
	VPSLLDQ(U8(1), mask, mask)
	b.addWord(b.carries, i, mask)
}

func (b *byteStepper) addWord(carries Op, w int, mask Op) {
	t := YMM()
	VPSHUFB(b.word.Offset(32*w), carries, t)
	VPXOR(t, mask, mask)
}
