//go:build race

#include "textflag.h"

TEXT ·exchange(SB), NOSPLIT, $0-32
	MOVQ word+0(FP), BX
	MOVQ compare+8(FP), AX
	MOVQ swap+16(FP), CX
	LOCK
	CMPXCHGQ CX, (BX)
	MOVQ AX, old+24(FP)
	RET
