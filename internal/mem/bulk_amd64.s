//go:build !purego

#include "textflag.h"

#define AHEAD 2048

#define MOVE128 \
	VMOVDQU (SI), Y0   \
	VMOVDQU 32(SI), Y1 \
	VMOVDQU 64(SI), Y2 \
	VMOVDQU 96(SI), Y3 \
	VMOVDQU Y0, (DI)   \
	VMOVDQU Y1, 32(DI) \
	VMOVDQU Y2, 64(DI) \
	VMOVDQU Y3, 96(DI) \
	ADDQ    $128, SI   \
	ADDQ    $128, DI   \
	SUBQ    $128, CX

// func copyAhead(dst, src unsafe.Pointer, n uintptr)
// n is at least AHEAD+256, and the two ranges are apart.
TEXT ·copyAhead(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX

	XORQ AX, AX

warm:
	PREFETCHT0 (SI)(AX*1)
	PREFETCHT0 64(SI)(AX*1)
	ADDQ       $128, AX
	CMPQ       AX, $AHEAD
	JB         warm

	// Move one vector, then step to where the stores are aligned.
	VMOVDQU (SI), Y0
	VMOVDQU Y0, (DI)
	MOVQ    DI, AX
	NEGQ    AX
	ANDQ    $31, AX
	ADDQ    AX, SI
	ADDQ    AX, DI
	SUBQ    AX, CX
	PCALIGN $32

ahead:
	PREFETCHT0 AHEAD(SI)
	PREFETCHT0 (AHEAD+64)(SI)
	MOVE128
	CMPQ CX, $(AHEAD+128)
	JAE  ahead

	// What lies past the end may be another processor's to write: leave it there.
	PCALIGN $32

rest:
	MOVE128
	CMPQ CX, $128
	JA   rest

	LEAQ -128(SI)(CX*1), SI
	LEAQ -128(DI)(CX*1), DI
	MOVE128
	VZEROUPPER
	RET

// func copyPastCache(dst, src unsafe.Pointer, n uintptr) (left uintptr)
// n is at least 128, and the two ranges are apart.
TEXT ·copyPastCache(SB), NOSPLIT, $0-32
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX

	// Only whole lines go past the cache.
	MOVQ    DI, AX
	NEGQ    AX
	ANDQ    $63, AX
	JZ      lines
	VMOVDQU (SI), Y0
	VMOVDQU 32(SI), Y1
	VMOVDQU Y0, (DI)
	VMOVDQU Y1, 32(DI)
	ADDQ    AX, SI
	ADDQ    AX, DI
	SUBQ    AX, CX
	PCALIGN $32

lines:
	VMOVDQU  (SI), Y0
	VMOVDQU  32(SI), Y1
	VMOVNTDQ Y0, (DI)
	VMOVNTDQ Y1, 32(DI)
	ADDQ     $64, SI
	ADDQ     $64, DI
	SUBQ     $64, CX
	CMPQ     CX, $64
	JAE      lines

	SFENCE
	VZEROUPPER
	MOVQ CX, left+24(FP)
	RET
