package main

import (
	"encoding/binary"
	"log"

	. "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/ir"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// An isa emits vector code in one encoding and width. Operands are in Go's
// order, with the destination last. For SSE, a memory operand must be aligned
// and the first source must not be the destination.
type isa struct {
	vex   bool
	width int // bytes
}

var (
	sse    = isa{false, 16}
	avx128 = isa{true, 16}
	avx256 = isa{true, 32}
)

// reg returns a new register of the full width.
func (v isa) reg() reg.VecVirtual {
	if v.width == 32 {
		return YMM()
	}
	return XMM()
}

func (v isa) regs(n int) []reg.VecVirtual {
	regs := make([]reg.VecVirtual, n)
	for i := range regs {
		regs[i] = v.reg()
	}
	return regs
}

// mov needs no alignment.
func (v isa) mov(src, dst Op) {
	if v.vex {
		VMOVDQU(src, dst)
	} else if src != dst {
		MOVOU(src, dst)
	}
}

func (v isa) load(src Op) reg.VecVirtual {
	r := v.reg()
	v.mov(src, r)
	return r
}

// broadcast loads 16 bytes into every lane of a new register.
func (v isa) broadcast(src Mem) reg.VecVirtual {
	if v.width == 16 {
		return v.load(src)
	}
	r := v.reg()
	VBROADCASTI128(src, r)
	return r
}

func (v isa) movq(src, dst Op) {
	if v.vex {
		VMOVQ(src, dst)
	} else {
		MOVQ(src, dst)
	}
}

func (v isa) binary(legacy func(a, dst Op), vex func(a, b, dst Op), a, b, dst Op) {
	if v.vex {
		vex(a, b, dst)
		return
	}
	v.mov(b, dst)
	legacy(a, dst)
}

// three adapts an instruction that also has AVX-512 forms.
func three(f func(...Op)) func(a, b, dst Op) { return func(a, b, dst Op) { f(a, b, dst) } }

// readsDst corrects an instruction whose destination avo takes to be only
// written, and would therefore hand out while it is in use.
func readsDst(f func(a, dst Op) (*ir.Instruction, error)) func(a, dst Op) {
	return func(a, dst Op) {
		inst, err := f(a, dst)
		if err != nil {
			log.Fatal(err)
		}
		inst.Inputs = append(inst.Inputs, dst)
		Instruction(inst)
	}
}

func (v isa) xor(a, b, dst Op)        { v.binary(PXOR, VPXOR, a, b, dst) }
func (v isa) and(a, b, dst Op)        { v.binary(PAND, VPAND, a, b, dst) }
func (v isa) shuffle(mask, b, dst Op) { v.binary(PSHUFB, three(VPSHUFB), mask, b, dst) }
func (v isa) bytesUp(n U8, b, dst Op) { v.binary(PSLLDQ, VPSLLDQ, n, b, dst) }

func (v isa) bytesDown(n U8, b, dst Op) { v.binary(PSRLDQ, VPSRLDQ, n, b, dst) }

// clmul multiplies the half of a that bit 4 of halves selects by the half of b
// that bit 0 selects.
func (v isa) clmul(halves U8, a, b, dst Op) {
	v.binary(func(a, dst Op) { PCLMULQDQ(halves, a, dst) },
		func(a, b, dst Op) { VPCLMULQDQ(halves, a, b, dst) }, a, b, dst)
}

// leave avoids the cost of mixing wide registers with later SSE code.
func (v isa) leave() {
	if v.width == 32 {
		VZEROUPPER()
	}
}

// table defines read-only data of size bytes, a multiple of 8.
func table(name string, size int, byteAt func(i int) byte) Mem {
	m := GLOBL(name, RODATA|NOPTR)
	for at := 0; at < size; at += 8 {
		var word [8]byte
		for i := range word {
			word[i] = byteAt(at + i)
		}
		DATA(at, U64(binary.LittleEndian.Uint64(word[:])))
	}
	return m
}

// zeroByte is the shuffle index that gives zero.
const zeroByte = 0x80

func param(name string) reg.Register { return Load(Param(name), GP64()) }

// jumpIf compares r with n, and then takes the conditional jump.
func jumpIf(r Op, jump func(Op), n int, label string) {
	CMPQ(r, I32(n))
	jump(LabelRef(label))
}
