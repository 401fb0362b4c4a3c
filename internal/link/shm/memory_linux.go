package shm

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// retired holds the addresses of rings that are gone. Pollers and senders look at
// a ring without a lock, so its address must stay readable for good. It is used
// again for the next ring, where a late look only leads to the lock.
var retired struct {
	sync.Mutex
	rings []*ring
}

// mapRing maps the ring in fd, or a private one if fd is negative.
func mapRing(fd int) (*ring, error) {
	flags := unix.MAP_SHARED
	if fd < 0 {
		flags = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS
	}
	var at *ring
	retired.Lock()
	if last := len(retired.rings) - 1; last >= 0 {
		at, retired.rings = retired.rings[last], retired.rings[:last]
		flags |= unix.MAP_FIXED
	}
	retired.Unlock()
	p, err := unix.MmapPtr(fd, 0, unsafe.Pointer(at), ringBytes, unix.PROT_READ|unix.PROT_WRITE, flags)
	if err != nil {
		if at != nil {
			retireRing(at)
		}
		return nil, fmt.Errorf("mapping a ring: %w", err)
	}
	return (*ring)(p), nil
}

// retireRing frees a ring's memory, and leaves zeros in its place.
func retireRing(r *ring) {
	// At the kernel's limit on mappings this fails, and the next ring replaces the old one.
	_, _ = unix.MmapPtr(-1, 0, unsafe.Pointer(r), ringBytes, unix.PROT_READ,
		unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED|unix.MAP_NORESERVE)
	retired.Lock()
	retired.rings = append(retired.rings, r)
	retired.Unlock()
}

var errUnsafeFile = errors.New("the peer's file is not a memfd of a fixed size")

// inspect returns the size of a peer's file and how much of it is in memory,
// provided that no access to a mapping of it can fault or wait for the peer.
func inspect(fd int) (size, resident int64, err error) {
	const want, refuse = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL, unix.F_SEAL_WRITE | unix.F_SEAL_FUTURE_WRITE
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&(want|refuse) != want {
		return 0, 0, errUnsafeFile
	}
	var fs unix.Statfs_t
	var stat unix.Stat_t
	if unix.Fstatfs(fd, &fs) != nil || fs.Type != unix.TMPFS_MAGIC || unix.Fstat(fd, &stat) != nil {
		return 0, 0, errUnsafeFile
	}
	return stat.Size, stat.Blocks * 512, nil
}
