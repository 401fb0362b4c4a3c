// Package mem is where the adapter touches raw memory: mappings outside the Go
// heap, copies that survive a fault, and typed views of bytes.
package mem

import (
	"encoding/binary"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"
)

//go:linkname memmove runtime.memmove
//go:noescape
func memmove(dst, src unsafe.Pointer, n uintptr)

// Copy is the built-in copy as an adapter does it: unseen by the race detector,
// which cannot follow the ordering that completions give across processes.
func Copy(dst, src []byte) int {
	n := min(len(dst), len(src))
	move(unsafe.Pointer(unsafe.SliceData(dst)), unsafe.Pointer(unsafe.SliceData(src)), uintptr(n))
	return n
}

// CopyInOrder is Copy for slices of one length, with the last eight bytes stored
// last, since programs wait for a write by watching its end.
func CopyInOrder(dst, src []byte) {
	if !Race && len(src) == 8 && len(dst) == 8 {
		*(*[8]byte)(dst) = [8]byte(src) // a flag or a counter: one store, and no call
		return
	}
	if n := leadingPart(dst, src); n > 0 {
		Copy(dst[:n], src[:n])
		StoreFence()
		dst, src = dst[n:], src[n:]
	}
	Copy(dst, src)
}

// leadingPart returns how much of an ordered copy comes before its last store.
// That is nothing if copying it would overwrite the rest of the source.
func leadingPart(dst, src []byte) int {
	if Addr(dst)-Addr(src) < uint64(len(src)) {
		return 0
	}
	return max(len(src)-8, 0)
}

// Guard makes a fault on this goroutine recoverable, for memory that a program
// may have unmapped:
//
//	defer mem.Recover(mem.Guard(), &faulted)
func Guard() bool { return debug.SetPanicOnFault(true) }

// Recover ends a Guard, and sets *faulted if a memory fault is unwinding the stack.
func Recover(guard bool, faulted *bool) {
	debug.SetPanicOnFault(guard)
	if r := recover(); r != nil {
		mustBeFault(r)
		*faulted = true
	}
}

func mustBeFault(r any) {
	if _, isFault := r.(interface{ Addr() uintptr }); isFault {
		return
	}
	// arm64 ignores an address's top byte, so a wild one can fault in the first
	// page, which Go reports as a nil pointer and without an address.
	e, ok := r.(runtime.Error)
	if !ok || runtime.GOARCH != "arm64" || !strings.Contains(e.Error(), "invalid memory address") {
		panic(r)
	}
}

// TryCopy is Copy, or CopyInOrder, under a Guard of its own, and reports whether
// it met no fault. It is cheaper than the general form, which small messages notice.
func TryCopy(dst, src []byte, inOrder bool) (ok bool) {
	guard := Guard()
	defer func() {
		debug.SetPanicOnFault(guard)
		if !ok {
			mustBeFault(recover())
		}
	}()
	if inOrder {
		CopyInOrder(dst, src)
	} else {
		Copy(dst, src)
	}
	return true
}

// Addr returns the address of b's first byte.
func Addr(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

// Escape moves b off the stack, where its address could change, and returns it.
func Escape(b []byte) []byte {
	if never.Load() {
		sink = b
	}
	return b
}

var (
	never atomic.Bool
	sink  []byte //nolint:unused // the store alone makes a slice escape
)

// As views the start of b as a T, which must hold no pointers. b must be aligned for it.
func As[T any](b []byte) *T {
	var t T
	_ = &b[unsafe.Sizeof(t)-1]
	return (*T)(unsafe.Pointer(unsafe.SliceData(b)))
}

// FetchAdd adds to the native 64-bit word at the start of b and returns its old value.
func FetchAdd(b []byte, add uint64) uint64 {
	if Addr(b)%8 != 0 {
		return unaligned(b, func(old uint64) uint64 { return old + add })
	}
	return fetchAdd(As[uint64](b), add)
}

// CompareSwap sets the word at the start of b to swap if it equals compare, and
// returns its old value.
func CompareSwap(b []byte, compare, swap uint64) uint64 {
	if Addr(b)%8 != 0 {
		return unaligned(b, func(old uint64) uint64 {
			if old == compare {
				return swap
			}
			return old
		})
	}
	return exchange(As[uint64](b), compare, swap)
}

// unaligned serves a word whose address in requests is aligned although its
// place in memory is not. It is atomic among the adapters of this process only.
func unaligned(b []byte, next func(uint64) uint64) uint64 {
	unalignedMu.Lock()
	defer unalignedMu.Unlock()
	var word [8]byte
	Copy(word[:], b)
	old := binary.NativeEndian.Uint64(word[:])
	binary.NativeEndian.PutUint64(word[:], next(old))
	Copy(b, word[:])
	return old
}

var unalignedMu sync.Mutex
