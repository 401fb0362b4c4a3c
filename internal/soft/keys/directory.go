package keys

import (
	"math/bits"
	"runtime"
	"sync/atomic"
	"time"
)

// A directory maps numbers other than zero to objects. Readers take no lock;
// writers must exclude each other.
type directory[T any] struct {
	slots      atomic.Pointer[[]slot[T]]
	live, used int
}

// A slot keeps its number until the directory is rebuilt, so that a search may
// end at the first one without.
type slot[T any] struct {
	id    atomic.Uint32
	value atomic.Pointer[T]
}

// find returns the slot with the number, or the empty one where it would go.
func find[T any](slots []slot[T], id uint32) (s *slot[T], found bool) {
	mask := uint64(len(slots) - 1)
	for i := uint64(id) * 0x9e3779b97f4a7c15 >> 32; ; i++ {
		s = &slots[i&mask]
		if have := s.id.Load(); have == id || have == 0 {
			return s, have != 0
		}
	}
}

func (d *directory[T]) get(id uint32) *T {
	if s, found := find(*d.slots.Load(), id); found {
		return s.value.Load()
	}
	return nil
}

// set adds or replaces an object, or removes it if v is nil.
func (d *directory[T]) set(id uint32, v *T) {
	if 2*d.used >= len(*d.slots.Load()) {
		d.rebuild()
	}
	s, found := find(*d.slots.Load(), id)
	if s.value.Swap(v) != nil {
		d.live--
	}
	if v != nil {
		d.live++
	}
	if !found {
		s.id.Store(id)
		d.used++
	}
}

const minSlots = 16

func (d *directory[T]) rebuild() {
	old, slots := *d.slots.Load(), make([]slot[T], max(minSlots, 1<<bits.Len(uint(3*d.live))))
	for i := range old {
		if id, v := old[i].id.Load(), old[i].value.Load(); v != nil {
			s, _ := find(slots, id)
			s.value.Store(v)
			s.id.Store(id)
		}
	}
	d.used = d.live
	d.slots.Store(&slots)
}

// reset empties the directory and returns what it held.
func (d *directory[T]) reset() (all []*T) {
	slots := make([]slot[T], minSlots)
	d.live, d.used = 0, 0
	if old := d.slots.Swap(&slots); old != nil {
		for i := range *old {
			if v := (*old)[i].value.Load(); v != nil {
				all = append(all, v)
			}
		}
	}
	return all
}

// pins counts the accesses in flight to an object.
type pins struct{ n atomic.Int64 }

const retired = 1 << 62

// pin fails once the object has left its directory.
func (p *pins) pin() bool {
	if p.n.Add(1) < retired {
		return true
	}
	p.unpin()
	return false
}

func (p *pins) unpin() { p.n.Add(-1) }

// retire refuses further pins and waits for the present ones.
func (p *pins) retire() {
	p.n.Or(retired)
	for tries := 0; p.n.Load() != retired; tries++ {
		if tries < 100 {
			runtime.Gosched()
		} else {
			time.Sleep(50 * time.Microsecond)
		}
	}
}
