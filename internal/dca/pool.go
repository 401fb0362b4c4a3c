// Package dca is the pool of pages that queues borrow while they have work
// outstanding (Dynamic Context Attachment).
//
// The pool is a list of chunks, each cut into pages. A page goes from free to
// locked to active and back to free. When a queue is idle enough to give its
// pages back is for the adapter to decide.
package dca

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
)

// PageSize is the size of a page in bytes.
const PageSize = 4096

// A Page is the unit in which queue memory is lent.
type Page = [PageSize]byte

// The errors of Attach, which leave the pool and the buffer as they were.
var (
	// ErrFull means that the attach can succeed once other buffers detach.
	ErrFull = errors.New("the queue memory pool is full")
	// ErrTooLarge means that the buffer would not fit even an empty pool.
	ErrTooLarge = errors.New("the queue is larger than the queue memory pool")
	// ErrClosed means that the pool has been closed.
	ErrClosed = errors.New("the queue memory pool is closed")
)

// Config gives a pool's sizes in bytes. A negative Min or Max is unlimited.
type Config struct {
	Unit int // growth step, rounded up to a page
	Min  int // free memory that Shrink leaves alone, rounded up to Unit
	Max  int // limit on all memory, rounded up to Unit
}

// A Buffer holds the pages of one queue. The zero value is detached. Calls on
// one Buffer must not overlap.
type Buffer struct {
	// Pages is the queue's memory in order, and is empty while detached.
	Pages []*Page
	held  []pageRef
}

// Attached reports whether b holds pages.
func (b *Buffer) Attached() bool { return len(b.held) > 0 }

type pageRef struct {
	chunk *chunk
	index int
	stale bool // it had an earlier owner
}

// A Pool lends pages to buffers. It is safe for concurrent use.
type Pool struct {
	alloc          func(n int) ([]byte, error)
	free           func([]byte)
	unit, min, max int // in pages

	mu       sync.Mutex
	list     chunkList
	locked   int // pages
	peak     int // pages
	counts   Counts
	closed   bool
	clearing sync.WaitGroup // attaches that write to pages without holding mu
}

// New returns an empty pool. It gets each chunk from alloc, which must return
// n zeroed bytes, and gives it back to free. Neither may call the pool.
func New(cfg Config, alloc func(n int) ([]byte, error), free func([]byte)) *Pool {
	unit := max(1, ceilDiv(cfg.Unit, PageSize))
	limit := func(bytes int) int {
		if bytes < 0 {
			bytes = math.MaxInt / 2
		}
		return ceilDiv(ceilDiv(bytes, PageSize), unit) * unit
	}
	return &Pool{alloc: alloc, free: free, unit: unit, min: limit(cfg.Min), max: limit(cfg.Max)}
}

func ceilDiv(n, d int) int {
	if n <= 0 {
		return 0
	}
	return (n-1)/d + 1
}

// Attach gives b the first free pages of the pool, zeroed, and grows the pool
// if there are too few. The tag is the owner's count of earlier attaches, and
// is kept modulo 128. A buffer that is already attached keeps its pages.
func (p *Pool) Attach(b *Buffer, owner Owner, tag uint8, pages int) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return ErrClosed
	}
	if b.Attached() || pages <= 0 {
		return nil
	}
	if pages > p.list.free {
		if err := p.grow(pages); err != nil {
			return err
		}
	}

	id := newID(owner, tag)
	b.Pages, b.held = slices.Grow(b.Pages[:0], pages), slices.Grow(b.held, pages)
	stale := false
	for range pages {
		r := p.list.take(id)
		b.held = append(b.held, r)
		b.Pages = append(b.Pages, (*Page)(r.chunk.mem[r.index*PageSize:]))
		stale = stale || r.stale
	}
	if stale {
		p.scrub(b)
		if p.closed {
			b.forget()
			return ErrClosed
		}
	}
	for _, r := range b.held {
		r.chunk.pages[r.index].state = Active
	}
	p.counts.Attaches++
	return nil
}

// scrub clears what earlier owners left in b's locked pages. It drops the mutex
// meanwhile, since this is the slow part of an attach. Fresh pages are skipped
// so that they need not become resident.
func (p *Pool) scrub(b *Buffer) {
	p.locked += len(b.held)
	p.clearing.Add(1)
	p.mu.Unlock()
	for i, r := range b.held {
		if r.stale {
			clear(b.Pages[i][:])
		}
	}
	p.clearing.Done()
	p.mu.Lock()
	p.locked -= len(b.held)
}

// grow adds one chunk, after which at least the given number of pages is free.
func (p *Pool) grow(pages int) error {
	if pages > p.max {
		return fmt.Errorf("%w: it needs %d pages and the pool's maximum is %d", ErrTooLarge, pages, p.max)
	}
	// Near the maximum the chunk is cut short. Otherwise a pool whose pages
	// are all free could refuse a buffer that fits it for ever.
	n := min(ceilDiv(pages, p.unit)*p.unit, p.max-p.list.total)
	if p.list.free+n < pages {
		p.counts.Refusals++
		return ErrFull
	}
	mem, err := p.alloc(n * PageSize)
	if err != nil {
		return fmt.Errorf("growing the queue memory pool by %d bytes: %w", n*PageSize, err)
	}
	p.list.add(mem, n)
	p.peak = max(p.peak, p.list.total)
	p.counts.Grows++
	return nil
}

// Detach frees b's pages, if it has any.
func (p *Pool) Detach(b *Buffer) {
	if !b.Attached() {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.closed {
		for _, r := range b.held {
			p.list.put(r)
		}
		p.counts.Detaches++
	}
	b.forget()
}

func (b *Buffer) forget() {
	clear(b.Pages)
	clear(b.held)
	b.Pages, b.held = b.Pages[:0], b.held[:0]
}

// Shrink releases wholly free chunks, first to last, while more than the
// minimum is free. It is cheap when there is nothing to release.
func (p *Pool) Shrink() {
	// The mutex is taken per chunk so that a long shrink does not stall posts.
	for p.releaseOne() {
	}
}

func (p *Pool) releaseOne() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.list.free <= p.min {
		return false
	}
	c := p.list.removeIdle()
	if c == nil {
		return false
	}
	p.free(c.mem)
	p.counts.Shrinks++
	return true
}

// Close releases every chunk. The pages of buffers that are still attached must
// not be used afterwards; detaching them is harmless. Close is safe twice.
func (p *Pool) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	p.clearing.Wait()
	for c := range p.list.all {
		p.free(c.mem)
	}
	p.list = chunkList{}
}
