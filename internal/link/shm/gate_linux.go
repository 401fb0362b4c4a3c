package shm

import (
	"math"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const (
	// Peers cannot use up the address space or the kernel's limit on mappings.
	maxPeerBytes = 1 << 40
	maxMappings  = 16384
	// Up to these sizes a segment's pages are mapped at once and not fault by
	// fault: the first if the owner has touched them all, the second in any case.
	prefaultResident = 256 << 20
	prefaultAlways   = 1 << 20
)

var mappings atomic.Int32

// A mapping is a peer's segment in this process. Its last user unmaps it.
type mapping struct {
	// pins counts users, from math.MinInt64 once the mapping is closed.
	pins  atomic.Int64
	freed atomic.Bool
	bytes []byte
	in    *inbound

	// These belong to the ring's reader.
	writable, prefault bool
}

func newMapping(in *inbound, file int, size, resident int64) *mapping {
	if mappings.Add(1) <= maxMappings {
		if b, err := unix.Mmap(file, 0, int(size), unix.PROT_READ, unix.MAP_SHARED); err == nil {
			in.users.Add(1)
			return &mapping{bytes: b, in: in, prefault: size <= prefaultAlways || size <= min(resident, prefaultResident)}
		}
	}
	mappings.Add(-1)
	return nil
}

// prepare readies the mapping for a grant, and reports whether it could.
func (m *mapping) prepare(write bool) bool {
	if write && !m.writable {
		if unix.Mprotect(m.bytes, unix.PROT_READ|unix.PROT_WRITE) != nil {
			return false
		}
		m.writable = true
	}
	if m.prefault {
		// Read faults map many pages each, and map them writable if they may be.
		_ = unix.Madvise(m.bytes, unix.MADV_POPULATE_READ)
		m.prefault = false
	}
	return true
}

func (m *mapping) pin() bool {
	if m.pins.Add(1) < 0 {
		m.unpin()
		return false
	}
	return true
}

func (m *mapping) unpin() {
	if m.pins.Add(-1) == math.MinInt64 {
		m.free()
	}
}

func (m *mapping) close() {
	if m.pins.Add(math.MinInt64) == math.MinInt64 {
		m.free()
	}
}

func (m *mapping) free() {
	if !m.freed.Swap(true) {
		_ = unix.Munmap(m.bytes)
		mappings.Add(-1)
		m.in.release()
	}
}

// A gate is one grant's way into a mapping. See lender for the other side.
type gate struct {
	mapping *mapping
	ring    *ring
	epoch   uint64
	bytes   []byte
}

func (g *gate) Enter() []byte {
	// The first look keeps revoked grants out of the count that Revoke waits on.
	if g.ring.epoch.Load() != g.epoch || !g.mapping.pin() {
		return nil
	}
	g.ring.busy.Add(1)
	if g.ring.epoch.Load() != g.epoch {
		g.Leave()
		return nil
	}
	return g.bytes
}

func (g *gate) Leave() {
	g.ring.busy.Add(-1)
	g.mapping.unpin()
}
