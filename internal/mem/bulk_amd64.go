//go:build !purego

package mem

import (
	"unsafe"

	"golang.org/x/sys/cpu"
)

// bulkSize is the least that copyAhead takes.
const bulkSize = 2048 + 256

// copyAhead prefetches its source. Where another core has just written that, it
// is over twice as fast as the runtime's copy, and otherwise as fast.
//
//go:noescape
func copyAhead(dst, src unsafe.Pointer, n uintptr)

// copyPastCache stores straight to memory, all but the last few bytes, whose number it returns.
//
//go:noescape
func copyPastCache(dst, src unsafe.Pointer, n uintptr) (left uintptr)

func isBulk(dst, src unsafe.Pointer, n uintptr) bool {
	return n >= bulkSize && cpu.X86.HasAVX2 && uintptr(dst)-uintptr(src) >= n && uintptr(src)-uintptr(dst) >= n
}

// movePastCache copies a leading part of src, if it can, and returns its length.
func movePastCache(dst, src []byte) int {
	to, from, n := unsafe.Pointer(unsafe.SliceData(dst)), unsafe.Pointer(unsafe.SliceData(src)), uintptr(min(len(dst), len(src)))
	if !isBulk(to, from, n) {
		return 0
	}
	return int(n - copyPastCache(to, from, n))
}

func move(dst, src unsafe.Pointer, n uintptr) {
	if isBulk(dst, src, n) {
		copyAhead(dst, src, n)
	} else {
		memmove(dst, src, n)
	}
}
