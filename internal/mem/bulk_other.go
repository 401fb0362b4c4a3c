//go:build !amd64 || purego

package mem

import "unsafe"

func move(dst, src unsafe.Pointer, n uintptr) { memmove(dst, src, n) }

func movePastCache(_, _ []byte) int { return 0 }
