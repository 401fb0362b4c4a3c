package dca

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"testing"

	"pgregory.net/rapid"
)

var errNoMemory = errors.New("no memory")

// heap is an allocator that knows what is outstanding.
type heap struct {
	live   map[*byte]int
	last   []byte
	refuse bool
}

func newPool(cfg Config) (*Pool, *heap) {
	h := &heap{live: map[*byte]int{}}
	return New(cfg, h.alloc, h.free), h
}

func (h *heap) alloc(n int) ([]byte, error) {
	if h.refuse {
		return nil, errNoMemory
	}
	h.last = make([]byte, n)
	h.live[&h.last[0]] = n
	return h.last, nil
}

func (h *heap) free(b []byte) {
	if h.live[&b[0]] != len(b) {
		panic("freed memory that was not allocated")
	}
	delete(h.live, &b[0])
}

// model is the pool done the slow way, by scanning.
type model struct {
	unit, min, max int // pages
	chunks         [][]modelPage
	counts         Counts
	peak           int
}

type modelPage struct {
	mem    *Page
	holder *queue
}

type queue struct {
	Buffer
	owner Owner
	tag   uint8
}

func (m *model) heldBy(q *queue) (pages []*modelPage) {
	for _, c := range m.chunks {
		for i := range c {
			if c[i].holder == q {
				pages = append(pages, &c[i])
			}
		}
	}
	return pages
}

func (m *model) total() int { return len(slices.Concat(m.chunks...)) }

func (m *model) attach(q *queue, pages int, h *heap) error {
	if len(m.heldBy(q)) > 0 {
		return nil
	}
	if free := len(m.heldBy(nil)); free < pages {
		switch {
		case pages > m.max:
			return ErrTooLarge
		case m.total()-free+pages > m.max:
			m.counts.Refusals++
			return ErrFull
		case h.refuse:
			return errNoMemory
		}
		c := make([]modelPage, min((pages+m.unit-1)/m.unit*m.unit, m.max-m.total()))
		for i := range c {
			c[i].mem = (*Page)(h.last[i*PageSize:])
		}
		m.chunks = append(m.chunks, c)
		m.peak = max(m.peak, m.total())
		m.counts.Grows++
	}
	for _, page := range m.heldBy(nil)[:pages] {
		page.holder = q
	}
	m.counts.Attaches++
	return nil
}

func (m *model) shrink() {
	for m.min < m.max && len(m.heldBy(nil)) > m.min {
		i := slices.IndexFunc(m.chunks, func(c []modelPage) bool {
			return !slices.ContainsFunc(c, func(p modelPage) bool { return p.holder != nil })
		})
		if i < 0 {
			return
		}
		m.chunks = slices.Delete(m.chunks, i, i+1)
		m.counts.Shrinks++
	}
}

func (m *model) compare(t *rapid.T, p *Pool, h *heap, queues []*queue) {
	var got, want []PageInfo
	for page := range p.Walk {
		got = append(got, page)
	}
	for n, c := range m.chunks {
		for i, page := range c {
			info := PageInfo{Chunk: n, Index: i, Head: i == 0}
			if q := page.holder; q != nil {
				info.State, info.ID = Active, newID(q.owner, q.tag)
			}
			want = append(want, info)
		}
	}
	if !slices.Equal(got, want) {
		t.Fatalf("pages %v, want %v", got, want)
	}
	total, free := m.total()*PageSize, len(m.heldBy(nil))*PageSize
	stats := Stats{Total: total, Free: free, Active: total - free, Peak: m.peak * PageSize, Chunks: len(m.chunks), Counts: m.counts}
	if got := p.Stats(); got != stats || len(h.live) != len(m.chunks) {
		t.Fatalf("%+v with %d allocations, want %+v", got, len(h.live), stats)
	}
	for _, q := range queues {
		if !slices.EqualFunc(q.Pages, m.heldBy(q), func(a *Page, b *modelPage) bool { return a == b.mem }) {
			t.Fatalf("owner %#x has the wrong pages", q.owner)
		}
	}
}

func TestAgainstModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := &model{unit: rapid.SampledFrom([]int{1, 2, 4, 16, 70}).Draw(t, "unit")}
		// Sizes are given a little short, to be rounded up.
		limit := func(name string) (bytes, pages int) {
			units := rapid.IntRange(-4, 12).Draw(t, name)
			if units < 0 {
				return -1, math.MaxInt
			}
			return max(0, (units-1)*m.unit*PageSize+1), units * m.unit
		}
		cfg := Config{Unit: m.unit*PageSize - 100}
		cfg.Min, m.min = limit("min")
		cfg.Max, m.max = limit("max")
		p, h := newPool(cfg)
		var queues []*queue
		for _, qpn := range []uint32{0, 1, 1 << 22, 1 << 23, 1<<24 - 1} {
			queues = append(queues, &queue{owner: SendQueue(qpn)}, &queue{owner: ReceiveQueue(qpn)})
		}
		anyQueue := func(t *rapid.T) *queue { return queues[rapid.IntRange(0, len(queues)-1).Draw(t, "queue")] }

		t.Repeat(map[string]func(*rapid.T){
			"attach": func(t *rapid.T) {
				q, pages := anyQueue(t), rapid.IntRange(1, 3*m.unit+2).Draw(t, "pages")
				h.refuse = rapid.IntRange(0, 9).Draw(t, "refuse") == 5
				had := q.Attached()
				got := p.Attach(&q.Buffer, q.owner, q.tag, pages)
				if want := m.attach(q, pages, h); !errors.Is(got, want) {
					t.Fatalf("got %v, want %v", got, want)
				}
				for _, page := range q.Pages {
					if !had && *page != (Page{}) {
						t.Fatalf("a page kept its last owner's bytes")
					}
					page[0], page[PageSize-1] = 1, 1
				}
			},
			"detach": func(t *rapid.T) {
				q := anyQueue(t)
				p.Detach(&q.Buffer)
				held := m.heldBy(q)
				for _, page := range held {
					page.holder = nil
				}
				if len(held) > 0 {
					m.counts.Detaches++
					q.tag++
				}
			},
			"shrink": func(*rapid.T) { p.Shrink(); m.shrink() },
			"":       func(t *rapid.T) { m.compare(t, p, h, queues) },
		})
		if p.Close(); len(h.live) != 0 {
			t.Fatalf("Close left %d chunks", len(h.live))
		}
	})
}

func TestIDsKeepEveryBit(t *testing.T) {
	for _, qpn := range []uint32{0, 1 << 22, 1<<24 - 1} {
		for _, tag := range []uint8{0, 1, 127, 128, 255} {
			for owner, receive := range map[Owner]bool{SendQueue(qpn): false, ReceiveQueue(qpn): true} {
				id := newID(owner, tag)
				if id == 0 || id.Owner().QPN() != qpn || id.Owner().IsReceive() != receive || id.Tag() != tag%128 {
					t.Errorf("QP %#x, receive %t, tag %d: ID %#x", qpn, receive, tag, id)
				}
			}
		}
	}
}

func mustAttach(t testing.TB, p *Pool, b *Buffer, pages int) {
	if err := p.Attach(b, SendQueue(1), 0, pages); err != nil {
		t.Fatal(err)
	}
}

func TestEmptyPoolTakesABufferOfItsMaximum(t *testing.T) {
	for _, earlier := range []int{0, 4} {
		p, _ := newPool(Config{Unit: PageSize, Min: -1, Max: 6 * PageSize})
		var b Buffer
		mustAttach(t, p, &b, earlier)
		p.Detach(&b)
		mustAttach(t, p, &b, 6)
	}
}

func TestClose(t *testing.T) {
	p, h := newPool(Config{Unit: PageSize, Max: -1})
	var b Buffer
	mustAttach(t, p, &b, 2)
	p.Close()
	p.Close()
	p.Detach(&b)
	p.Shrink()
	if err := p.Attach(&b, 0, 0, 1); !errors.Is(err, ErrClosed) || b.Attached() || len(h.live) != 0 || p.Stats().Total != 0 {
		t.Errorf("error %v, attached %t, %d chunks, %+v", err, b.Attached(), len(h.live), p.Stats())
	}
}

// TestCloseDuringAttach relies on the race detector to see a page that is
// released while an attach is still clearing it.
func TestCloseDuringAttach(t *testing.T) {
	for range 50 {
		p := New(Config{Min: -1, Max: -1}, func(n int) ([]byte, error) { return make([]byte, n), nil },
			func(b []byte) { b[len(b)-1] = 1 })
		var b Buffer
		mustAttach(t, p, &b, 64)
		var wg sync.WaitGroup
		wg.Go(p.Close)
		var err error
		for err == nil {
			p.Detach(&b)
			err = p.Attach(&b, 0, 0, 64)
		}
		if wg.Wait(); !errors.Is(err, ErrClosed) || b.Attached() {
			t.Fatalf("error %v, attached %t", err, b.Attached())
		}
	}
}

func TestNoPageHasTwoOwners(t *testing.T) {
	p, h := newPool(Config{Unit: 2 * PageSize, Min: 2 * PageSize, Max: 12 * PageSize})
	var wg sync.WaitGroup
	for mark := byte(1); mark <= 6; mark++ {
		wg.Go(func() {
			var b Buffer
			for i := range 1000 {
				if err := p.Attach(&b, SendQueue(uint32(mark)), uint8(i), 1+i%4); err != nil && !errors.Is(err, ErrFull) {
					t.Error(err)
				}
				for _, page := range b.Pages {
					page[0] += mark
				}
				p.Shrink()
				owned := 0
				for info := range p.Walk {
					if info.State == Active && info.ID == newID(SendQueue(uint32(mark)), uint8(i)) {
						owned++
					}
				}
				if owned != len(b.Pages) || slices.ContainsFunc(b.Pages, func(p *Page) bool { return p[0] != mark }) {
					t.Errorf("owner %d shares a page, or owns %d in place of %d", mark, owned, len(b.Pages))
					return
				}
				p.Detach(&b)
			}
		})
	}
	wg.Wait()
	if s := p.Stats(); s.Free != s.Total || s.Peak > 12*PageSize || s.Chunks != len(h.live) {
		t.Errorf("%+v with %d allocations", s, len(h.live))
	}
}

// crowded returns a pool whose pages are all held by buffers of four. The chunks
// share their memory, so that it can be large.
func crowded(t testing.TB, unit, buffers int) (*Pool, []Buffer) {
	mem := make([]byte, unit*PageSize)
	p := New(Config{Unit: len(mem), Max: -1}, func(int) ([]byte, error) { return mem, nil }, func([]byte) {})
	all := make([]Buffer, buffers)
	for i := range all {
		mustAttach(t, p, &all[i], 4)
	}
	return p, all
}

func TestFirstFitAmongManyChunks(t *testing.T) {
	p, all := crowded(t, 4, 10000)
	for _, i := range []int{9999, 4096, 8200, 63, 4095} {
		p.Detach(&all[i])
	}
	for _, want := range []int{63, 4095, 4096, 8200, 9999} {
		if mustAttach(t, p, &all[want], 4); all[want].held[0].chunk.slot != want {
			t.Errorf("attached in chunk %d, want %d", all[want].held[0].chunk.slot, want)
		}
	}
	for i := range all[1:] {
		p.Detach(&all[i])
	}
	if p.Shrink(); p.Stats().Chunks != 1 || len(p.list.slots) > 2 {
		t.Errorf("%d chunks in %d slots after shrinking", p.Stats().Chunks, len(p.list.slots))
	}
}

func TestSteadyStateAllocatesNothing(t *testing.T) {
	p, all := crowded(t, 16, 8)
	if n := testing.AllocsPerRun(100, func() {
		p.Detach(&all[5])
		p.Shrink()
		mustAttach(t, p, &all[5], 4)
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func BenchmarkDetachAttach(b *testing.B) {
	for _, pages := range []int{64, 1 << 20} {
		b.Run(fmt.Sprint(pages, "pages"), func(b *testing.B) {
			p, all := crowded(b, 16, pages/4)
			last := &all[len(all)-1]
			for b.Loop() {
				p.Detach(last)
				mustAttach(b, p, last, 4)
			}
		})
	}
}
