package keys

import (
	"math/bits"

	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// A layout is the memory behind a key: rounds, each of which takes some bytes
// from every entry in turn. A list is a single round.
type layout struct {
	entries          []entry
	roundLen, length uint64
}

type entry struct {
	addr       uint64
	start, end uint64 // its place in a round
	key, step  uint32
}

func (l *layout) add(key uint32, addr uint64, count, step uint32) {
	if count != 0 {
		l.entries = append(l.entries, entry{addr, l.roundLen, l.roundLen + uint64(count), key, step})
		l.roundLen += uint64(count)
	}
}

func (l *layout) setList(list []mlx5.SGE) {
	*l = layout{entries: l.entries[:0]}
	for _, e := range list {
		l.add(e.Key, e.Addr, e.Len, 0)
	}
	l.length = l.roundLen
}

func (l *layout) setStrided(strides []mlx5.Stride, rounds uint32) {
	*l = layout{entries: l.entries[:0]}
	for _, s := range strides {
		l.add(s.Key, s.Addr, s.Count, s.Step)
	}
	l.length = l.roundLen * uint64(rounds)
}

// split returns the round of an offset, and the offset within that round.
func (l *layout) split(off uint64) (round, rest uint64) {
	if off < l.roundLen {
		return 0, off
	}
	return off / l.roundLen, off % l.roundLen
}

// entryAt returns the index of the entry at an offset within a round.
func (l *layout) entryAt(off uint64) int {
	lo, hi := 0, len(l.entries)-1
	for lo < hi {
		if mid := (lo + hi) / 2; l.entries[mid].end <= off {
			lo = mid + 1
		} else {
			hi = mid
		}
	}
	return lo
}

// extent returns the smallest range of e, from its address, that holds its share
// of a transfer. The transfer runs from offset from in round first up to offset
// to in round last.
func (e *entry) extent(first, from, last, to uint64) (lo, hi uint64) {
	count, step := e.end-e.start, uint64(e.step)
	head, tail := max(from, e.start)-e.start, min(max(to, e.start)-e.start, count)
	if head >= count {
		first, head = first+1, 0
	}
	if tail == 0 && last > 0 {
		last, tail = last-1, count
	}
	if first > last || tail == 0 {
		return 0, 0
	}
	lo, hi = first*step+head, last*step+tail
	if first < last { // rounds overlap if the step is below the count
		lo, hi = min(lo, (first+1)*step), max(hi, (last-1)*step+count)
	}
	return lo, hi
}

// A walker follows entries down to memory.
type walker struct {
	t      *Table
	user   User
	need   mlx5.Rights // of the keys in the entries
	remote bool

	// What keeps the latest piece valid.
	region    *region
	regionKey uint32
	depth     int
	nested    [MaxNesting - 1]*key
}

func (a *Access) walker() walker {
	w := walker{t: a.table, user: a.user, need: mlx5.MayReadLocal, remote: a.right.remote()}
	if a.right.writes() {
		w.need = mlx5.MayWriteLocal
	}
	return w
}

// foundOverlap ends a check that has met its probe.
var foundOverlap = &Fault{"overlap"}

// check judges everything behind n bytes at an offset of k.
func (w *walker) check(k *key, off, n uint64, depth int, probe []byte) *Fault {
	l := &k.layout
	if !within(off, n, l.length) {
		return faultRange
	}
	if n == 0 {
		return nil
	}
	first, from := l.split(off)
	last, to := l.split(off + n - 1)
	entries := l.entries
	if first == last {
		entries = entries[l.entryAt(from) : l.entryAt(to)+1]
	}
	for i := range entries {
		e := &entries[i]
		lo, hi := e.extent(first, from, last, to+1)
		if lo >= hi {
			continue
		}
		if _, wraps := bits.Add64(e.addr, hi-1, 0); wraps != 0 {
			return faultInner
		}
		if f := w.checkEntry(e.key, e.addr+lo, hi-lo, depth, probe); f != nil {
			return f
		}
	}
	return nil
}

func (w *walker) checkEntry(id uint32, addr, n uint64, depth int, probe []byte) *Fault {
	if r := w.t.regions.get(id); r != nil {
		f := w.checkRegion(r, addr, n)
		if f == nil && len(probe) > 0 && r.overlaps(addr-r.addr, n, probe) {
			return foundOverlap
		}
		return f
	}
	k, f := w.enter(id, addr, n, depth)
	if f != nil {
		return f
	}
	defer k.mu.RUnlock()
	return w.check(k, addr-k.ctx.Start, n, depth+1, probe)
}

func (w *walker) checkRegion(r *region, addr, n uint64) *Fault {
	switch f := r.check(addr, n, w.need, w.user.PD); {
	case w.remote && r.revoked:
		return faultRevoked
	case f == faultPD:
		return faultInnerKey
	case f != nil:
		return faultInner
	}
	return nil
}

// enter locks and checks the indirect key that an entry at the given depth
// names. It does not wait for one that is being changed: keys may form a cycle.
func (w *walker) enter(id uint32, addr, n uint64, depth int) (k *key, f *Fault) {
	switch k = w.t.keys.get(id >> 8); {
	case k == nil || isWindow(k):
		return nil, faultInnerKey
	case depth == MaxNesting:
		return nil, faultNesting
	case !k.mu.TryRLock():
		return nil, faultChanged
	case k.admits(id, w.user) != nil:
		f = faultInnerKey
	case k.transforms():
		f = faultInnerKind
	case k.ctx.Rights&w.need == 0 || !within(addr-k.ctx.Start, n, min(k.ctx.Length, k.layout.length)):
		f = faultInner
	default:
		return k, nil
	}
	k.mu.RUnlock()
	return nil, f
}

// piece returns the contiguous memory at an offset of k, at most n > 0 bytes of
// it. The memory stays valid until the next call or release.
func (w *walker) piece(k *key, off, n uint64) ([]byte, *Fault) {
	w.leaveNested()
	for {
		round, rest := k.layout.split(off)
		e := &k.layout.entries[k.layout.entryAt(rest)]
		addr := e.addr + round*uint64(e.step) + rest - e.start
		n = min(n, e.end-rest)
		if w.region == nil || w.regionKey != e.key {
			w.unpinRegion()
			w.region, w.regionKey = w.t.pinRegion(e.key), e.key
		}
		if r := w.region; r != nil {
			if f := w.checkRegion(r, addr, n); f != nil {
				return nil, f
			}
			return r.piece(addr-r.addr, n), nil
		}
		var f *Fault
		if k, f = w.enter(e.key, addr, n, w.depth+1); f != nil {
			return nil, f
		}
		w.nested[w.depth] = k
		w.depth++
		off = addr - k.ctx.Start
	}
}

func (w *walker) leaveNested() {
	for ; w.depth > 0; w.depth-- {
		w.nested[w.depth-1].mu.RUnlock()
	}
}

func (w *walker) unpinRegion() {
	if w.region != nil {
		w.region.unpin()
		w.region = nil
	}
}

func (w *walker) release() {
	w.leaveNested()
	w.unpinRegion()
}
