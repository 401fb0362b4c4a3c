package keys

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// RegionConfig describes a region.
type RegionConfig struct {
	PD uint32
	// Buffers are joined in order. They need not be mapped.
	Buffers [][]byte
	// Addr is the address of the first byte in requests.
	Addr   uint64
	Access driver.Access
	// Key is the key to use, or zero for any.
	Key uint32
	// Segment is the memory behind an allocated region.
	Segment *mem.Segment
}

// A region never changes once it is in the table, but for its pins.
type region struct {
	pins
	pd           uint32
	rights       mlx5.Rights
	revoked      bool
	shareable    bool
	addr, length uint64
	// floor is the lowest offset that may be touched. An on-demand region can
	// start at address zero, and the runtime dies of pointers into that page.
	floor   uint64
	buffers [][]byte
	ends    []uint64 // the offset after each buffer
	access  driver.Access
	segment *mem.Segment
	life    *regionLife
}

// A regionLife is shared by the regions that succeed each other under one key.
type regionLife struct {
	mu sync.Mutex // held from a change until its accesses have drained
	// windows counts the bound windows. It is negative while none may be bound.
	windows atomic.Int32
}

func (l *regionLife) addWindow() bool {
	for {
		if n := l.windows.Load(); n < 0 || l.windows.CompareAndSwap(n, n+1) {
			return n >= 0
		}
	}
}

const firstPage = 4096

func newRegion(cfg RegionConfig) (*region, error) {
	if err := driver.CheckLimit("Limits.RegionBuffers", MaxBuffers, len(cfg.Buffers)); err != nil {
		return nil, err
	}
	r := &region{pd: cfg.PD, addr: cfg.Addr, access: cfg.Access, rights: cfg.Access.Rights(), segment: cfg.Segment}
	for _, b := range cfg.Buffers {
		if len(b) == 0 {
			continue
		}
		if start := mem.Addr(b); start < firstPage {
			r.floor = r.length + firstPage - start
		}
		if r.length += uint64(len(b)); r.length < uint64(len(b)) || r.addr+r.length-1 < r.addr {
			return nil, driver.Invalid("a region at address %#x runs past the last address", cfg.Addr)
		}
		r.buffers, r.ends = append(r.buffers, b), append(r.ends, r.length)
	}
	if s := cfg.Segment; s != nil && s.FD >= 0 && len(r.buffers) == 1 {
		r.shareable = mem.Addr(r.buffers[0]) == mem.Addr(s.Bytes)
	}
	return r, nil
}

// within reports whether n bytes at off lie inside length bytes.
func within(off, n, length uint64) bool { return off <= length && n <= length-off }

func (r *region) check(addr, n uint64, need mlx5.Rights, pd uint32) *Fault {
	switch off := addr - r.addr; {
	case r.pd != pd:
		return faultPD
	case r.rights&need == 0:
		return faultRight
	case !within(off, n, r.length):
		return faultRange
	case off < r.floor:
		return faultMemory
	}
	return nil
}

// piece returns the contiguous memory at an offset, at most n bytes of it.
func (r *region) piece(off, n uint64) []byte {
	i := 0
	if len(r.buffers) > 1 {
		i, _ = slices.BinarySearch(r.ends, off+1)
	}
	b := r.buffers[i]
	b = b[uint64(len(b))-(r.ends[i]-off):]
	return b[:min(n, uint64(len(b)))]
}

// pinRegion returns the region with the key, pinned, or nil.
func (t *Table) pinRegion(key uint32) *region {
	for {
		if r := t.regions.get(key); r == nil || r.pin() {
			return r
		}
	}
}

// AddRegion registers a region and returns its key, which is both local and remote.
func (t *Table) AddRegion(cfg RegionConfig) (key uint32, err error) {
	r, err := newRegion(cfg)
	if err != nil {
		return 0, err
	}
	r.life = new(regionLife)
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.room("Limits.Regions", MaxKeys, t.regions.live); err != nil {
		return 0, err
	}
	if key = cfg.Key; key == 0 {
		key = t.draw(t.regionKeyFree)
	} else if !t.regionKeyFree(key) {
		return 0, fmt.Errorf("%w: %#x", driver.ErrKeyInUse, key)
	}
	t.regions.set(key, r)
	return key, nil
}

// ReplaceRegion gives a region new memory, rights or PD under the same key, and
// returns once no access to the old is in flight. Bound windows give driver.ErrBusy.
func (t *Table) ReplaceRegion(key uint32, cfg RegionConfig) error {
	r, err := newRegion(cfg)
	if err != nil {
		return err
	}
	old, err := t.changeRegion(key, true, func(*region) *region { return r })
	old.revokeSegment()
	return err
}

// RevokeRemote ends remote access to a region, also through windows and
// indirect keys, and returns once none is in flight.
func (t *Table) RevokeRemote(key uint32) {
	old, _ := t.changeRegion(key, false, func(r *region) *region {
		access := r.access &^ (driver.RemoteAccess | driver.WindowBind)
		return &region{
			pd: r.pd, rights: access.Rights(), revoked: true, addr: r.addr, length: r.length,
			floor: r.floor, buffers: r.buffers, ends: r.ends, access: access, segment: r.segment,
		}
	})
	old.revokeSegment()
}

func (r *region) revokeSegment() {
	if r != nil && r.segment != nil {
		r.segment.Revoke()
	}
}

// changeRegion replaces a region with what next returns, which may be nil, and
// returns the old one once its accesses have ended.
func (t *Table) changeRegion(key uint32, needUnbound bool, next func(*region) *region) (*region, error) {
	old := t.regions.get(key)
	if old == nil {
		return nil, driver.ErrClosed
	}
	life := old.life
	life.mu.Lock()
	defer life.mu.Unlock()
	if needUnbound {
		if !life.windows.CompareAndSwap(0, -1) {
			return nil, fmt.Errorf("region has bound windows: %w", driver.ErrBusy)
		}
		defer life.windows.Store(0)
	}

	t.mu.Lock()
	if old = t.regions.get(key); old == nil || old.life != life {
		t.mu.Unlock()
		return nil, driver.ErrClosed
	}
	r := next(old)
	if r != nil {
		r.life = life
	}
	t.regions.set(key, r)
	t.mu.Unlock()
	old.retire()
	return old, nil
}
