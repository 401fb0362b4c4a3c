package driver

import "sync/atomic"

// A Memory counts the users of a registration, so that a region outlives the
// requests that name it. Its owner holds the first reference.
type Memory struct {
	refs atomic.Int64
	// Owner is the public object behind the memory.
	Owner   any
	release func()
}

const memoryClosed = 1 << 62

// Init sets the function to run once the memory is closed and unused.
func (m *Memory) Init(owner any, release func()) {
	m.Owner, m.release = owner, release
}

// Closed reports whether Close has been called.
func (m *Memory) Closed() bool { return m.refs.Load()&memoryClosed != 0 }

// Busy reports whether anything holds the memory.
func (m *Memory) Busy() bool { return m.refs.Load()&^memoryClosed != 0 }

// Hold adds a reference, unless the memory is closed.
func (m *Memory) Hold() bool {
	for {
		n := m.refs.Load()
		if n&memoryClosed != 0 {
			return false
		}
		if m.refs.CompareAndSwap(n, n+1) {
			return true
		}
	}
}

// Drop gives back a reference. The caller may hold device locks, so a release
// that falls due runs on a goroutine of its own.
func (m *Memory) Drop() {
	if m.refs.Add(-1) == memoryClosed {
		go m.release()
	}
}

// Close refuses further holds. If there are none it releases the memory and
// returns true; otherwise the last Drop will.
func (m *Memory) Close() bool {
	if m.refs.Or(memoryClosed) != 0 {
		return false
	}
	m.release()
	return true
}

// Holds keeps the memory of one queue's outstanding requests. A run of
// requests in one region shares a reference. The queue's lock guards it.
type Holds struct {
	ring       []hold
	head, tail uint32
}

type hold struct {
	mem  *Memory
	last uint32 // the newest request that uses mem
}

// Add holds m, which may be nil, until request number seq retires. It returns
// false if m is closed. Holds for a request that is then refused pass to the
// next request with that number.
func (h *Holds) Add(m *Memory, seq uint32) bool {
	if m == nil {
		return true
	}
	if h.head != h.tail {
		if newest := h.at(h.tail - 1); newest.mem == m {
			if m.Closed() {
				return false
			}
			newest.last = seq
			return true
		}
	}
	if !m.Hold() {
		return false
	}
	if int(h.tail-h.head) == len(h.ring) {
		h.grow()
	}
	*h.at(h.tail) = hold{m, seq}
	h.tail++
	return true
}

// AddSpans holds the memory of a scatter/gather list.
func (h *Holds) AddSpans(first *Span, more []Span, seq uint32) bool {
	if !h.Add(first.Mem, seq) {
		return false
	}
	for i := range more {
		if !h.Add(more[i].Mem, seq) {
			return false
		}
	}
	return true
}

// Retire drops what only the requests numbered below next were using.
func (h *Holds) Retire(next uint32) {
	for h.head != h.tail && int32(h.at(h.head).last-next) < 0 {
		h.pop()
	}
}

// Clear drops everything. A queue calls it whenever it is empty.
func (h *Holds) Clear() {
	for h.head != h.tail {
		h.pop()
	}
}

func (h *Holds) pop() {
	oldest := h.at(h.head)
	oldest.mem.Drop()
	oldest.mem = nil
	h.head++
}

func (h *Holds) at(i uint32) *hold { return &h.ring[i&uint32(len(h.ring)-1)] }

func (h *Holds) grow() {
	ring := make([]hold, max(2, 2*len(h.ring)))
	for i := range h.ring {
		ring[i] = *h.at(h.head + uint32(i))
	}
	h.ring, h.head, h.tail = ring, 0, uint32(len(h.ring))
}
