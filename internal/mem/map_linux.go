package mem

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Map returns n zeroed, page-aligned bytes outside the Go heap.
func Map(n int) ([]byte, error) { return mmap(-1, n, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS) }

func mmap(fd, n, flags int) ([]byte, error) {
	p, err := unix.MmapPtr(fd, 0, nil, uintptr(n), unix.PROT_READ|unix.PROT_WRITE, flags)
	if err != nil {
		return nil, fmt.Errorf("mapping %d bytes: %w", n, err)
	}
	return unsafe.Slice((*byte)(p), n), nil
}

// Unmap returns the result of Map to the system.
func Unmap(b []byte) {
	// It fails only at the kernel's limit on mappings; the pages can still go.
	if unix.MunmapPtr(unsafe.Pointer(unsafe.SliceData(b)), uintptr(len(b))) != nil {
		_ = unix.Madvise(b, unix.MADV_DONTNEED)
	}
}

var openSegments atomic.Int64

// NewSegment allocates n bytes. Each shared segment costs a descriptor, so once
// they take a quarter of the process's limit, further ones are private.
func NewSegment(n int, shared bool) (*Segment, error) {
	s := &Segment{FD: -1}
	if shared {
		s.FD = newMemfd(n)
	}
	var err error
	if s.FD < 0 {
		s.Bytes, err = Map(n)
	} else {
		s.Bytes, err = mmap(s.FD, n, unix.MAP_SHARED)
	}
	if err != nil {
		s.free()
		return nil, err
	}
	return s, nil
}

func newMemfd(n int) int {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) != nil || uint64(openSegments.Load()) >= limit.Cur/4 {
		return -1
	}
	fd, err := SealedFile("verbena-region", n)
	if err != nil {
		return -1
	}
	openSegments.Add(1)
	return fd
}

// SealedFile returns a memfd of n bytes that nobody can resize, so that no peer
// can make its mappings fault.
func SealedFile(name string, n int) (int, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return -1, os.NewSyscallError("memfd_create", err)
	}
	if err = unix.Ftruncate(fd, int64(n)); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		_ = unix.Close(fd)
		return -1, fmt.Errorf("sizing a memfd to %d bytes: %w", n, err)
	}
	return fd, nil
}

func (s *Segment) free() {
	if s.Bytes != nil {
		Unmap(s.Bytes)
	}
	if s.FD >= 0 {
		_ = unix.Close(s.FD)
		openSegments.Add(-1)
	}
	s.Bytes, s.FD = nil, -1
}

// Probe checks that b is mapped, and writable if write is set. It faults the
// pages in, as registering them with a card would.
func Probe(b []byte, write bool) error {
	if len(b) == 0 {
		return nil
	}
	advice := uintptr(unix.MADV_POPULATE_READ)
	if write {
		advice = unix.MADV_POPULATE_WRITE
	}
	skew := uintptr(Addr(b)) % uintptr(os.Getpagesize())
	start := uintptr(Addr(b)) - skew
	_, _, errno := unix.Syscall(unix.SYS_MADVISE, start, skew+uintptr(len(b)), advice)
	if errno == 0 {
		return nil
	}
	if errors.Is(errno, unix.EINVAL) {
		// A kernel before 5.14 refuses the advice even for an empty range.
		if _, _, old := unix.Syscall(unix.SYS_MADVISE, start, 0, advice); old != 0 {
			return nil
		}
	}
	return errno
}

// Yield offers this thread's processor to another thread.
func Yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
