//go:build race

#include "textflag.h"

TEXT ·exchange(SB), NOSPLIT, $0-32
	MOVD word+0(FP), R0
	MOVD compare+8(FP), R1
	MOVD swap+16(FP), R2

again:
	LDAXR (R0), R3
	CMP   R1, R3
	BNE   done
	STLXR R2, (R0), R4
	CBNZ  R4, again

done:
	MOVD R3, old+24(FP)
	RET
