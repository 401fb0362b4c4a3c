package memmap

import (
	"cmp"
	"errors"
	"slices"
	"sync"
	"unsafe"

	"github.com/verbena-rdma/verbena"
)

// PageSize is the unit of a region's address and length.
const PageSize = 1 << pageBits

// registry is the process's regions and the maps that follow them.
var registry struct {
	sync.Mutex
	regions [][]byte // in order of address
	maps    []*shared
}

func addrOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }
func endOf(b []byte) uint64  { return addrOf(b) + uint64(len(b)) }

func checkPages(b []byte) error {
	if (addrOf(b)|uint64(len(b)))%PageSize != 0 || endOf(b) > 1<<addressBits {
		return ErrAlignment
	}
	return nil
}

// overlapping returns the bounds in registry.regions of those that b overlaps.
func overlapping(b []byte) (i, j int) {
	i, _ = slices.BinarySearchFunc(registry.regions, addrOf(b)+1, func(r []byte, end uint64) int { return cmp.Compare(endOf(r), end) })
	for j = i; j < len(registry.regions) && addrOf(registry.regions[j]) < endOf(b); {
		j++
	}
	return i, j
}

// Register announces a region, which every map, open now or later, registers with
// its PD. If one cannot, none does. The region must be whole pages, as from a
// mapping or [Alloc], and stay mapped until it is unregistered. An empty one does nothing.
func Register(region []byte) error {
	if len(region) == 0 {
		return nil
	}
	if err := checkPages(region); err != nil {
		return err
	}
	registry.Lock()
	defer registry.Unlock()
	i, j := overlapping(region)
	if i < j {
		return ErrOverlap
	}
	maps := slices.Clone(registry.maps)
	for n, m := range maps {
		err := m.add(region)
		if m.hooks == nil && errors.Is(err, verbena.ErrClosed) {
			// Its PD was closed under it, which must not stop the others.
			_ = m.retire()
		} else if err != nil {
			return errors.Join(err, removeFrom(maps[:n], region))
		}
	}
	registry.regions = slices.Insert(registry.regions, i, region)
	return nil
}

// Alloc returns size bytes of Go memory, in a registered region of their own.
// To free it, unregister it up to its capacity.
func Alloc(size int) ([]byte, error) {
	if size <= 0 || uint64(size) > maxAlloc {
		return nil, invalid("cannot allocate %d bytes", size)
	}
	whole := (size + PageSize - 1) / PageSize * PageSize
	b := onHeap(whole + PageSize - 1)
	skip := int(-addrOf(b) % PageSize)
	region := b[skip : skip+whole : skip+whole]
	if err := Register(region); err != nil {
		return nil, err
	}
	return region[:size], nil
}

// maxAlloc turns a mistaken size into an error, not an allocation that ends the program.
const maxAlloc = 1 << 40

// onHeap keeps the compiler from placing the memory on a stack, which moves.
//
//go:noinline
func onHeap(size int) []byte { return make([]byte, size) }

// Unregister withdraws one region, or several that touch. Peers lose their access
// at once, as with [verbena.Region.Close]; keep the memory mapped until the
// requests that are already posted have completed.
func Unregister(regions []byte) (err error) {
	if len(regions) == 0 {
		return nil
	}
	if err := checkPages(regions); err != nil {
		return err
	}
	registry.Lock()
	defer registry.Unlock()
	i, j := overlapping(regions)
	covered := 0
	for _, r := range registry.regions[i:j] {
		if addrOf(r) < addrOf(regions) || endOf(r) > endOf(regions) {
			return ErrPartial
		}
		covered += len(r)
	}
	if covered != len(regions) {
		return ErrNotRegistered
	}
	for _, r := range registry.regions[i:j] {
		err = errors.Join(err, removeFrom(registry.maps, r))
	}
	registry.regions = slices.Delete(registry.regions, i, j)
	return err
}

func removeFrom(maps []*shared, region []byte) (err error) {
	for _, m := range slices.Backward(maps) {
		err = errors.Join(err, m.remove(region))
	}
	return err
}
