// Package keys is the software adapter's key table, the one gate that every
// byte passes. It holds regions, windows and indirect keys, executes the WQEs
// and commands that change them, and encrypts and signs data as it moves.
//
// A region is immutable, and an access pins it from Open to Close; a change
// publishes a new region and waits for the old one's pins. A window or indirect
// key changes in place under its own lock, which an access holds only while it
// copies and never while it waits. So Execute may run under any lock of the
// caller's, even while that caller has the same key open.
package keys

import (
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// The table's limits.
const (
	// MaxNesting is how many indirect keys may lie between a request and a region.
	MaxNesting = 4
	// MaxBuffers is the most buffers in one region.
	MaxBuffers = 1024
	// MaxKeys is the most regions, the most windows and indirect keys, and the most PSVs.
	MaxKeys = 1 << 21
	// MaxDEKs is the most data encryption keys.
	MaxDEKs = 1 << 16
)

// Config holds the properties that differ between adapters.
type Config struct {
	// BigEndianTweak makes a BSF's tweak a big-endian number.
	BigEndianTweak bool
	// WrappedDEKs makes key material arrive wrapped under ImportKey (RFC 3394).
	WrappedDEKs bool
	ImportKey   []byte
}

// A User is the QP on whose behalf a key is used.
type User struct{ PD, QPN uint32 }

// A Table holds the keys of one device. It is safe for concurrent use.
type Table struct {
	regions directory[region] // by key
	keys    directory[key]    // by index, since their tags change
	psvs    directory[psv]
	deks    directory[dek]
	cfg     Config

	mu      sync.Mutex // for changing the directories, and what follows
	rand    func() uint32
	objects map[uint32]int // how many objects commands have made in each PD
	closed  bool
}

// NewTable returns an empty table that draws its keys from rand.
func NewTable(cfg Config, rand func() uint32) *Table {
	t := &Table{cfg: cfg, rand: rand, objects: map[uint32]int{}}
	t.regions.reset()
	t.keys.reset()
	t.psvs.reset()
	t.deks.reset()
	return t
}

// draw returns a random key whose index is free.
func (t *Table) draw(free func(key uint32) bool) uint32 {
	for tries := uint32(0); ; tries++ {
		key := t.rand() + tries<<8 // ends even if rand is constant
		if index := key >> 8; index != 0 && index != mlx5.EndOfList>>8 && index != mlx5.Interleaved>>8 && free(key) {
			return key
		}
	}
}

func (t *Table) regionKeyFree(key uint32) bool {
	return key != mlx5.EndOfList && key != mlx5.Interleaved && t.regions.get(key) == nil && t.keys.get(key>>8) == nil
}

// indexFree reports whether no key of any kind has the index, under any tag.
func (t *Table) indexFree(key uint32) bool {
	for tag := range uint32(256) {
		if t.regions.get(key&^0xff|tag) != nil {
			return false
		}
	}
	return t.keys.get(key>>8) == nil
}

// room returns an error unless a directory that holds n objects may take another.
func (t *Table) room(name string, limit, n int) error {
	if t.closed {
		return driver.ErrClosed
	}
	return driver.CheckLimit(name, limit, n+1)
}

// Remove ends a region or a window, and returns once no access is in flight. A
// window's tag is ignored. A region with bound windows gives driver.ErrBusy.
func (t *Table) Remove(key uint32) error {
	if t.removeKey(key>>8, isWindow) {
		return nil
	}
	_, err := t.changeRegion(key, true, func(*region) *region { return nil })
	return err
}

// InUse reports whether commands have made keys, PSVs or DEKs in the PD that still exist.
func (t *Table) InUse(pd uint32) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.objects[pd] != 0
}

func (t *Table) count(pd uint32, change int) {
	if t.objects[pd] += change; t.objects[pd] == 0 {
		delete(t.objects, pd)
	}
}

// Close ends every key, waits for accesses in flight and wipes the DEKs.
func (t *Table) Close() {
	t.mu.Lock()
	t.closed = true
	regions, keys, deks := t.regions.reset(), t.keys.reset(), t.deks.reset()
	t.psvs.reset()
	clear(t.objects)
	t.mu.Unlock()

	for _, k := range keys {
		k.destroy()
	}
	for _, r := range regions {
		r.life.mu.Lock()
		r.retire()
		r.life.mu.Unlock()
	}
	for _, d := range deks {
		d.destroy()
	}
}
