package dca

import "math/bits"

// A chunk is one allocation, cut into pages.
type chunk struct {
	mem   []byte
	pages []pageState
	free  indexSet
	used  int // pages that are not free
	fresh int // pages from here on have never been lent
	slot  int // position in the list
}

type pageState struct {
	id    ID
	state State
}

// A chunkList keeps chunks in order of arrival, indexed for first-fit search.
type chunkList struct {
	slots       []*chunk // nil where a chunk was removed
	open        indexSet // slots with a free page
	idle        indexSet // slots with only free pages
	count       int      // chunks
	total, free int      // pages
}

func (l *chunkList) all(yield func(*chunk) bool) {
	for _, c := range l.slots {
		if c != nil && !yield(c) {
			return
		}
	}
}

func (l *chunkList) add(mem []byte, pages int) {
	c := &chunk{mem: mem, pages: make([]pageState, pages)}
	for i := range pages {
		c.free.add(i)
	}
	l.place(c)
}

// place puts c at the end of the list.
func (l *chunkList) place(c *chunk) {
	c.slot = len(l.slots)
	l.slots = append(l.slots, c)
	if c.used < len(c.pages) {
		l.open.add(c.slot)
	}
	if c.used == 0 {
		l.idle.add(c.slot)
	}
	l.count++
	l.total += len(c.pages)
	l.free += len(c.pages) - c.used
}

// take locks the first free page, which must exist.
func (l *chunkList) take(id ID) pageRef {
	c := l.slots[l.open.first()]
	i := c.free.first()
	c.free.remove(i)
	c.pages[i] = pageState{id, Locked}
	if c.used == 0 {
		l.idle.remove(c.slot)
	}
	if c.used++; c.used == len(c.pages) {
		l.open.remove(c.slot)
	}
	l.free--
	stale := i < c.fresh
	c.fresh = max(c.fresh, i+1)
	return pageRef{c, i, stale}
}

func (l *chunkList) put(r pageRef) {
	c := r.chunk
	if c.pages[r.index].state != Active {
		panic("dca: page freed twice")
	}
	c.pages[r.index] = pageState{}
	c.free.add(r.index)
	l.open.add(c.slot)
	if c.used--; c.used == 0 {
		l.idle.add(c.slot)
	}
	l.free++
}

// removeIdle takes out the first wholly free chunk, or returns nil.
func (l *chunkList) removeIdle() *chunk {
	slot := l.idle.first()
	if slot < 0 {
		return nil
	}
	c := l.slots[slot]
	l.slots[slot] = nil
	l.open.remove(slot)
	l.idle.remove(slot)
	l.count--
	l.total -= len(c.pages)
	l.free -= len(c.pages)
	// Closing the gaps only when they are the majority keeps the cost constant
	// per removal.
	if 2*l.count < len(l.slots) {
		var packed chunkList
		for kept := range l.all {
			packed.place(kept)
		}
		*l = packed
	}
	return c
}

// An indexSet is a bitmap that finds its least member quickly: bit i of the
// summary says that word i is not zero, so one summary word covers 4096 members.
type indexSet struct {
	words, summary []uint64
}

func (s *indexSet) add(i int) {
	s.words = setBit(s.words, i)
	s.summary = setBit(s.summary, i/64)
}

func setBit(words []uint64, i int) []uint64 {
	for len(words) <= i/64 {
		words = append(words, 0)
	}
	words[i/64] |= 1 << (i & 63)
	return words
}

// remove takes out i, which must be a member.
func (s *indexSet) remove(i int) {
	w := i / 64
	if s.words[w] &^= 1 << (i & 63); s.words[w] == 0 {
		s.summary[w/64] &^= 1 << (w & 63)
	}
}

// first returns the least member, or -1.
func (s *indexSet) first() int {
	for i, sum := range s.summary {
		if sum != 0 {
			w := i*64 + bits.TrailingZeros64(sum)
			return w*64 + bits.TrailingZeros64(s.words[w])
		}
	}
	return -1
}
