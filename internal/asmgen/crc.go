package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// A CRC kernel keeps 16-byte values that are congruent to the message so far.
// To fold one is to multiply it by a power of x, moving it some bytes on, where
// it is added to the message. The polynomial comes as constants, in the layout
// of sig's type folding.
const (
	crcLanes      = 4      // independent values, to hide the multiplier's latency
	crcReduceAt   = 8 * 16 // x^128 and the Barrett quotient
	crcPolyAt     = 9 * 16 // the polynomial, and a mask that stands for its x^0 term
	crcSignature  = "func(k *[10][2]uint64, reg uint64, %ssrc *byte, n int) uint64"
	multiplyLows  = 0x00
	multiplyHighs = 0x11
)

type crcKernel struct {
	reflected, copies bool
	reverse, slide    Mem // tables

	k, src, dst, n reg.Register
	swap           reg.VecVirtual // holds reverse
}

func generateCRC() {
	reverse := table("reverse", 16, func(i int) byte { return byte(15 - i) })
	// Windows of 16 bytes into slide: at r, a shuffle up by 16-r bytes; at
	// 16+r, a shuffle down by r; at 48+r, a mask of the last r.
	slide := table("slide", 80, func(i int) byte {
		return [...]byte{zeroByte, byte(i - 16), zeroByte, 0, 0xff}[i/16]
	})
	for _, v := range []isa{sse, avx256} {
		for _, reflected := range []bool{true, false} {
			for _, copies := range []bool{false, true} {
				c := crcKernel{reflected: reflected, copies: copies, reverse: reverse, slide: slide}
				c.generate(v)
			}
		}
	}
}

func pick[T any](cond bool, yes, no T) T {
	if cond {
		return yes
	}
	return no
}

func (c *crcKernel) generate(wide isa) {
	name := pick(c.copies, "copy", "update") + pick(c.reflected, "Reflected", "Normal") + pick(wide.vex, "AVX2", "SSE")
	TEXT(name, NOSPLIT, fmt.Sprintf(crcSignature, pick(c.copies, "dst, ", "")))
	Doc(name + " needs n to be at least 16.")
	Pragma("noescape")
	v := isa{wide.vex, 16}
	c.k, c.src, c.n = param("k"), param("src"), param("n")
	if c.copies {
		c.dst = param("dst")
	}
	acc := wide.reg()
	x := acc.AsX()
	v.movq(param("reg"), x)
	if !c.reflected {
		v.bytesUp(8, x, x)
	}

	jumpIf(c.n, JB, crcLanes*wide.width, "short")
	c.foldLanes(wide, acc)
	JMP(LabelRef("blocks"))

	Label("short")
	c.loadSwap(v)
	v.xor(c.next(v, 0), x, x)
	c.advance(16)

	Label("blocks")
	c.loadSwap(v)
	by16 := c.distance(v, 16)
	c.loop("block", 16, func() { c.fold(v, by16, x, c.next(v, 0), x) })
	c.foldTail(v, by16, x)
	Store(c.reduce(v, x), ReturnIndex(0))
	RET()
}

// foldLanes is the main loop. It starts with the register in acc, and leaves one
// value in acc's low 16 bytes.
func (c *crcKernel) foldLanes(v isa, acc reg.VecVirtual) {
	c.loadSwap(v)
	step := crcLanes * v.width
	var lanes [crcLanes]reg.VecVirtual
	for i := range lanes {
		lanes[i] = c.next(v, i*v.width)
	}
	v.xor(acc, lanes[0], lanes[0])
	c.advance(step)
	k := c.distance(v, step)
	c.loop("lanes", step, func() {
		for i, lane := range lanes {
			c.fold(v, k, lane, c.next(v, i*v.width), lane)
		}
	})

	Comment("Merge the lanes.")
	v.mov(lanes[crcLanes-1], acc)
	for i, lane := range lanes[:crcLanes-1] {
		k = c.distance(v, (crcLanes-1-i)*v.width)
		c.fold(v, k, lane, acc, acc)
	}
	if v.width == 32 {
		c.loop("pair", 32, func() { c.fold(v, k, acc, c.next(v, 0), acc) })
		high := XMM()
		VEXTRACTI128(U8(1), acc, high)
		c.fold(avx128, c.distance(avx128, 16), acc.AsX(), high, acc.AsX())
	}
	v.leave()
}

// foldTail takes the last n < 16 bytes. It cuts x and those bytes anew, into n
// bytes and a whole block.
func (c *crcKernel) foldTail(v isa, by16, x Op) {
	jumpIf(c.n, JE, 0, "reduce")
	slide := GP64()
	LEAQ(c.slide, slide)
	window := func(at int) Op { return v.load(Mem{Base: slide, Index: c.n, Scale: 1, Disp: at}) }
	last := v.load(Mem{Base: c.src, Index: c.n, Scale: 1, Disp: -16})
	if c.copies {
		v.mov(last, Mem{Base: c.dst, Index: c.n, Scale: 1, Disp: -16})
	}
	v.and(window(48), last, last)
	rest := v.reg()
	c.order(v, x)
	v.shuffle(window(16), x, rest)
	v.shuffle(window(0), x, x)
	v.xor(rest, last, last)
	c.order(v, x)
	c.order(v, last)
	c.fold(v, by16, x, last, x)
	Label("reduce")
}

// reduce returns x times x^64, modulo the polynomial, by Barrett's method.
func (c *crcKernel) reduce(v isa, x Op) reg.Register {
	k, poly := v.load(Mem{Base: c.k, Disp: crcReduceAt}), v.load(Mem{Base: c.k, Disp: crcPolyAt})
	t, q := v.reg(), v.reg()
	if c.reflected {
		v.clmul(multiplyLows, k, x, t)
		v.bytesDown(8, x, x)
		v.xor(t, x, x)
		v.clmul(0x10, k, x, q)
		v.clmul(multiplyLows, poly, q, t)
		v.bytesUp(8, q, q)
		v.and(poly, q, q)
		v.xor(q, x, x)
		v.xor(t, x, x)
		v.bytesDown(8, x, x)
	} else {
		v.clmul(0x01, k, x, t)
		v.bytesUp(8, x, x)
		v.xor(t, x, x)
		v.clmul(multiplyHighs, k, x, q)
		v.xor(x, q, q)
		v.clmul(0x01, poly, q, q)
		v.xor(q, x, x)
	}
	out := GP64()
	v.movq(x, out)
	return out
}

// fold sets dst to x, moved on by k's distance, plus next. It destroys x.
func (c *crcKernel) fold(v isa, k, x, next, dst Op) {
	t := v.reg()
	v.clmul(multiplyLows, k, x, t)
	v.clmul(multiplyHighs, k, x, x)
	v.xor(next, t, t)
	v.xor(t, x, dst)
}

func (c *crcKernel) distance(v isa, bytes int) reg.VecVirtual {
	return v.broadcast(Mem{Base: c.k, Disp: bytes - 16})
}

// next loads message bytes, and copies them if the kernel does.
func (c *crcKernel) next(v isa, at int) reg.VecVirtual {
	r := v.load(Mem{Base: c.src, Disp: at})
	if c.copies {
		v.mov(r, Mem{Base: c.dst, Disp: at})
	}
	c.order(v, r)
	return r
}

func (c *crcKernel) loadSwap(v isa) {
	if !c.reflected {
		c.swap = v.broadcast(c.reverse)
	}
}

// order converts between the byte order of the message and of the arithmetic.
func (c *crcKernel) order(v isa, r Op) {
	if !c.reflected {
		v.shuffle(c.swap, r, r)
	}
}

func (c *crcKernel) advance(bytes int) {
	ADDQ(I32(bytes), c.src)
	if c.copies {
		ADDQ(I32(bytes), c.dst)
	}
	SUBQ(I32(bytes), c.n)
}

// loop runs body while step bytes remain.
func (c *crcKernel) loop(name string, step int, body func()) {
	jumpIf(c.n, JB, step, name+"_done")
	Label(name)
	body()
	c.advance(step)
	jumpIf(c.n, JAE, step, name)
	Label(name + "_done")
}
