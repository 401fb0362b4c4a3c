//go:build linux && (amd64 || arm64)

package abi

import (
	"bytes"
	"runtime"
	"syscall"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/verbena-rdma/verbena/internal/mem"
)

// A Func is a C function that takes and returns integers or pointers.
type Func uintptr

// An Args calls C without allocating. purego moves its argument list to the
// heap, so this one lives there already, inside an object whose lock guards it.
type Args [3]uintptr

// Call returns f(a, b, c).
func (s *Args) Call(f Func, a, b, c uintptr) uintptr {
	*s = Args{a, b, c}
	r, _, _ := purego.SyscallN(uintptr(f), s[:]...)
	return r
}

// Call calls f, and returns its result and errno. Arguments are uintptrs, ints
// or the results of Ref.
func (f Func) Call(args ...any) (uintptr, syscall.Errno) {
	words := make([]uintptr, len(args))
	for i, arg := range args {
		switch arg := arg.(type) {
		case uintptr:
			words[i] = arg
		case int:
			words[i] = uintptr(arg)
		default:
			words[i] = uintptr(arg.(unsafe.Pointer))
		}
	}
	runtime.LockOSThread() // errno belongs to the thread
	defer runtime.UnlockOSThread()
	place, _, _ := purego.SyscallN(uintptr(errnoLocation))
	errno := At[int32](place)
	*errno = 0
	r, _, _ := purego.SyscallN(uintptr(f), words...)
	runtime.KeepAlive(args)
	return r, syscall.Errno(*errno)
}

// Run calls a function that returns nothing, or that frees what has no more users.
func (f Func) Run(args ...any) { _, _ = f.Call(args...) }

// New calls a function that returns an object, or NULL with errno set.
func (f Func) New(args ...any) (uintptr, error) {
	r, errno := f.Call(args...)
	if r == 0 {
		return 0, known(errno)
	}
	return r, nil
}

// Do calls a function that returns zero, an error number of either sign, or -1
// with errno set.
func (f Func) Do(args ...any) error {
	r, errno := f.Call(args...)
	if int32(r) == -1 && errno != 0 {
		return errno
	}
	return Status(r)
}

// Status turns zero or an error number of either sign into an error.
func Status(r uintptr) error {
	if n := int32(r); n != 0 {
		return syscall.Errno(max(n, -n))
	}
	return nil
}

// known covers for providers that fail without setting errno.
func known(errno syscall.Errno) syscall.Errno {
	if errno == 0 {
		return syscall.EINVAL
	}
	return errno
}

// Ref makes p an argument of Call, which keeps it alive and off the moving stack.
func Ref[T any](p *T) any {
	mem.Escape(unsafe.Slice((*byte)(unsafe.Pointer(p)), 1))
	return unsafe.Pointer(p)
}

// Addr returns the address of something on the heap.
func Addr[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }

// At returns the T at a C address.
func At[T any](addr uintptr) *T { return *(**T)(unsafe.Pointer(&addr)) }

// Slice returns the n values at a C address.
func Slice[T any](addr uintptr, n int) []T { return unsafe.Slice(At[T](addr), n) }

// Sizeof returns the size of a T.
func Sizeof[T any]() int {
	var t T
	return int(unsafe.Sizeof(t))
}

// String returns the C string in b.
func String(b []byte) string {
	s, _, _ := bytes.Cut(b, []byte{0})
	return string(s)
}

// Atomic views the request's union as that of an atomic.
func (w *SendWR) Atomic() *AtomicWR { return (*AtomicWR)(unsafe.Pointer(w)) }

// Datagram views the request's union as that of a datagram.
func (w *SendWR) Datagram() *DatagramWR { return (*DatagramWR)(unsafe.Pointer(w)) }

// Datagram views the event's union as that of a datagram service.
func (e *CMEvent) Datagram() *DatagramEvent { return (*DatagramEvent)(unsafe.Pointer(e)) }

// Tail returns the entry points of a CQ that was created as an extended one.
func (c *CQ) Tail() *CQTail { return (*CQTail)(unsafe.Add(unsafe.Pointer(c), CQMutex+mutexSize)) }

// Extended returns the entry points that lie before the context, or nil.
func (c *Context) Extended() *ExtendedContext {
	if At[ContextTail](Addr(c)+ContextMutex+mutexSize).Extended != ^uintptr(0) {
		return nil
	}
	// The table grows downwards, so an old library's may not reach our entries.
	x := At[ExtendedContext](Addr(c) - unsafe.Offsetof(ExtendedContext{}.Context))
	if uintptr(x.Size) < unsafe.Offsetof(x.Context)-unsafe.Offsetof(x.CreateCQEx)+ContextMutex+mutexSize+8 {
		return nil
	}
	return x
}
