package keys

import (
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// A key is a window or an indirect key: a view of other keys that UMRs change.
type key struct {
	window driver.MWType // zero for an indirect key
	pd     uint32

	mu     sync.RWMutex
	epoch  uint32 // counts changes
	ctx    mlx5.KeyContext
	layout layout
	bound  *regionLife // of the region that a window is bound to
	x      *transform  // nil unless the key was made for one
}

func isWindow(k *key) bool { return k.window != 0 }

func (k *key) transforms() bool { return k.x != nil && k.x.active }

// admits checks that id names k as it is now, and that u may use it.
func (k *key) admits(id uint32, u User) *Fault {
	switch {
	case k.pd != u.PD:
		return faultPD
	case k.ctx.Free:
		return faultFree
	case k.ctx.Tag != uint8(id):
		return faultStale
	case k.boundElsewhere(u):
		return faultQP
	}
	return nil
}

func (k *key) boundElsewhere(u User) bool { return k.ctx.QPN != mlx5.NoQP && k.ctx.QPN != u.QPN }

// check judges the whole transfer through k, which the caller has locked. It
// returns foundOverlap if the memory overlaps probe.
func (a *Access) check(k *key, probe []byte) *Fault {
	if f := k.admits(a.id, a.user); f != nil {
		return f
	}
	if k.ctx.Rights&mlx5.Rights(a.right) == 0 {
		return faultRight
	}
	off, n := a.addr-k.ctx.Start, a.n
	if k.transforms() {
		end, f := k.x.check(a, off)
		if f != nil {
			return f
		}
		off, n = 0, end // a transform may need any byte before the end
	}
	if !within(off, n, k.ctx.Length) {
		return faultRange
	}
	w := a.walker()
	f := w.check(k, off, n, 1, probe)
	if f == nil {
		a.epoch = k.epoch
	}
	return f
}

// AddWindow makes an unbound window and returns its key.
func (t *Table) AddWindow(pd uint32, typ driver.MWType) (uint32, error) {
	if typ != driver.MWType1 && typ != driver.MWType2 {
		return 0, driver.Invalid("unknown window type %d", typ)
	}
	ctx := mlx5.KeyContext{Free: true, AllowUMR: true, QPN: mlx5.NoQP, PD: pd, MaxEntries: 1}
	return t.addKey(&key{window: typ, pd: pd, ctx: ctx, layout: layout{entries: make([]entry, 0, 1)}})
}

func (t *Table) addKey(k *key) (uint32, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.room("Limits.Windows", MaxKeys, t.keys.live); err != nil {
		return 0, err
	}
	id := t.draw(t.indexFree)
	if isWindow(k) {
		k.ctx.Tag = uint8(id)
	} else {
		t.count(k.pd, 1)
	}
	id = id&^0xff | uint32(k.ctx.Tag)
	t.keys.set(id>>8, k)
	return id, nil
}

// removeKey destroys the key at an index, if there is one and match accepts it.
func (t *Table) removeKey(index uint32, match func(*key) bool) bool {
	t.mu.Lock()
	k := t.keys.get(index)
	if k == nil || !match(k) {
		t.mu.Unlock()
		return false
	}
	t.keys.set(index, nil)
	if !isWindow(k) {
		t.count(k.pd, -1)
	}
	t.mu.Unlock()
	k.destroy()
	return true
}

func (k *key) destroy() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.ctx.AllowUMR = false
	k.free()
}

// free takes the key out of use and forgets its configuration.
func (k *key) free() {
	k.epoch++
	k.ctx.Free, k.ctx.Length = true, 0
	k.layout.setList(nil)
	k.bindTo(nil)
	if isWindow(k) {
		k.ctx.QPN = mlx5.NoQP
	}
	if k.x != nil {
		k.x.setBSFs(&mlx5.UMR{}, false)
		k.x.compile(&k.ctx)
	}
}

// bindTo moves the window's claim to a region that has already counted it.
func (k *key) bindTo(life *regionLife) {
	if k.bound != nil {
		k.bound.windows.Add(-1)
	}
	k.bound = life
}
