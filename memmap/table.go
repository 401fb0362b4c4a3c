package memmap

import (
	"sync/atomic"

	"github.com/verbena-rdma/verbena"
)

// An address is, from the top: an index into the table, one into a directory,
// one into a leaf, and the offset in a page.
const (
	pageBits      = 12
	leafBits      = 9
	directoryBits = 13
	addressBits   = 48

	leafShift      = pageBits + leafBits
	directoryShift = leafShift + directoryBits
	leafSize       = 1 << leafShift
)

// An entry is one region's registration in one map. It never changes.
type entry struct {
	start, end uint64
	span       verbena.Span
	region     *verbena.Region // nil if a hook gave the value
	value      uint64
}

// A table finds the entry of an address in three loads, as a page table does.
// It has one writer at a time, and its readers need no lock: the collector keeps
// whatever they still see.
type table [1 << (addressBits - directoryShift)]atomic.Pointer[directory]

type directory [1 << directoryBits]struct {
	// A region that covers a leaf's whole range needs no leaf.
	whole atomic.Pointer[entry]
	leaf  atomic.Pointer[leaf]
}

type leaf struct {
	pages [1 << leafBits]atomic.Pointer[entry]
	used  int
}

func (t *table) find(addr uint64) *entry {
	if addr >= 1<<addressBits {
		return nil
	}
	d := t[addr>>directoryShift].Load()
	if d == nil {
		return nil
	}
	slot := &d[addr>>leafShift%(1<<directoryBits)]
	if l := slot.leaf.Load(); l != nil {
		return l.pages[addr>>pageBits%(1<<leafBits)].Load()
	}
	return slot.whole.Load()
}

// set fills an empty range with e, or with nil empties a range that one set filled.
func (t *table) set(start, end uint64, e *entry) {
	for start < end {
		stop := min(end, start&^(leafSize-1)+leafSize)
		slot := &ensure(&t[start>>directoryShift])[start>>leafShift%(1<<directoryBits)]
		if stop-start == leafSize {
			slot.whole.Store(e)
		} else if ensure(&slot.leaf).set(start, stop, e) == 0 {
			slot.leaf.Store(nil)
		}
		start = stop
	}
}

// set returns the number of pages that are then in use.
func (l *leaf) set(start, end uint64, e *entry) int {
	for ; start < end; start += PageSize {
		if l.pages[start>>pageBits%(1<<leafBits)].Store(e); e != nil {
			l.used++
		} else {
			l.used--
		}
	}
	return l.used
}

func ensure[T any](p *atomic.Pointer[T]) *T {
	if p.Load() == nil {
		p.Store(new(T))
	}
	return p.Load()
}
