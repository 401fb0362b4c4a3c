//go:build !purego

package sig

import (
	"math/bits"
	"unsafe"

	"github.com/klauspost/cpuid/v2"
)

//go:generate go run -C ../asmgen . -kernels crc -pkg sig -out ../sig/clmul_amd64.s -stubs ../sig/clmul_amd64.go

// paths lists what this processor can run, fastest first.
func paths() (list []path) {
	if cpuid.CPU.Supports(cpuid.CLMUL, cpuid.VPCLMULQDQ, cpuid.AVX2) {
		list = append(list, pathVCLMUL)
	}
	if cpuid.CPU.Supports(cpuid.CLMUL, cpuid.SSSE3) {
		list = append(list, pathCLMUL)
	}
	return append(list, pathPortable)
}

// minFold is the shortest input that the assembly takes.
const minFold = 16

// folding holds a polynomial's constants for the assembly. Pairs 0 to 7 move the
// two halves of a 16-byte value on by 16 to 128 bytes. Pairs 8 and 9 reduce such
// a value to a register.
type folding struct{ k [10][2]uint64 }

// init takes the polynomial P = x^64+poly, not reflected.
func (f *folding) init(poly uint64, reflected bool) {
	power := func(n int) uint64 { return mulX(1, n, poly) }
	var quotient uint64 // of x^128 by P, without its top term
	for i, rem := 0, poly; i < 64; i++ {
		quotient = quotient<<1 | rem>>63
		rem = mulX(rem, 1, poly)
	}
	if !reflected {
		for i := range 8 {
			f.k[i] = [2]uint64{power(128 * (i + 1)), power(128*(i+1) + 64)}
		}
		f.k[8] = [2]uint64{power(128), quotient}
		f.k[9] = [2]uint64{poly}
		return
	}
	// The product of two reflected values comes out times x, so each constant
	// is divided by x. For P that drops the x^0 term, which a mask puts back.
	const top = 1 << 63
	rev := bits.Reverse64
	for i := range 8 {
		f.k[i] = [2]uint64{rev(power(128*(i+1) + 63)), rev(power(128*(i+1) - 1))}
	}
	f.k[8] = [2]uint64{rev(power(127)), rev(top | quotient>>1)}
	f.k[9] = [2]uint64{rev(top | poly>>1), -(poly & 1)}
}

// The kernels are called by name because arguments escape through a func value.

func (c *crc) update(reg uint64, p []byte) uint64 {
	switch {
	case len(p) < minFold || c.path == pathPortable:
		return c.updatePortable(reg, p)
	case c.path == pathVCLMUL && c.reflected:
		return updateReflectedAVX2(&c.k, reg, &p[0], len(p))
	case c.path == pathVCLMUL:
		return updateNormalAVX2(&c.k, reg, &p[0], len(p))
	case c.reflected:
		return updateReflectedSSE(&c.k, reg, &p[0], len(p))
	default:
		return updateNormalSSE(&c.k, reg, &p[0], len(p))
	}
}

func (c *crc) copy(dst, src []byte, reg uint64) uint64 {
	n := len(src)
	switch {
	case n < minFold || len(dst) < n || c.path == pathPortable || overlap(&dst[0], &src[0], n):
		return c.update(reg, copyAll(dst, src))
	case c.path == pathVCLMUL && c.reflected:
		return copyReflectedAVX2(&c.k, reg, &dst[0], &src[0], n)
	case c.path == pathVCLMUL:
		return copyNormalAVX2(&c.k, reg, &dst[0], &src[0], n)
	case c.reflected:
		return copyReflectedSSE(&c.k, reg, &dst[0], &src[0], n)
	default:
		return copyNormalSSE(&c.k, reg, &dst[0], &src[0], n)
	}
}

// overlap reports whether the n bytes at a and at b have one in common.
func overlap(a, b *byte, n int) bool {
	d := uintptr(unsafe.Pointer(a)) - uintptr(unsafe.Pointer(b))
	return min(d, -d) < uintptr(n)
}
