package keys

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/testenv/keyref"
)

func TestRegionGate(t *testing.T) {
	r, buf := newRig(t, Config{}), keyref.Bytes(1, 100)
	key, err := r.AddRegion(RegionConfig{PD: me.PD, Buffers: [][]byte{buf[60:], nil, buf[:60]}, Addr: 1000, Access: driver.RemoteRead})
	r.must(err)
	r.equal(r.read(key, 1030, 20), slices.Concat(buf[90:], buf[:10]))
	r.want(r.probe(key^1, 1000, 1, LocalRead, me), faultUnknown)
	r.want(r.probe(0, 1000, 1, LocalRead, me), faultUnknown)
	r.want(r.probe(key, 1000, 1, LocalRead, User{PD: 8}), faultPD)
	for _, right := range []Right{LocalWrite, RemoteWrite, RemoteAtomic} {
		r.want(r.probe(key, 1000, 8, right, me), faultRight)
	}
	for _, span := range [][2]int{{999, 1}, {1000, 101}, {1100, 1}, {1001, -1}} {
		r.want(r.probe(key, span[0], span[1], LocalRead, me), faultRange)
	}

	r.must(r.ReplaceRegion(key, RegionConfig{PD: me.PD, Buffers: [][]byte{buf[:5], buf[50:55]}, Access: everything}))
	r.want(r.write(key, 3, []byte("abcd")), nil)
	r.equal(slices.Concat(buf[3:5], buf[50:52]), []byte("abcd"))
	r.RevokeRemote(key)
	r.want(r.probe(key, 0, 1, RemoteRead, me), faultRight)
	r.want(r.probe(key, 0, 1, LocalWrite, me), nil)
	r.must(r.Remove(key))
	r.want(r.probe(key, 0, 1, LocalRead, me), faultUnknown)
}

func TestRegionErrors(t *testing.T) {
	r := newRig(t, Config{})
	add := func(cfg RegionConfig) error { _, err := r.AddRegion(cfg); return err }
	r.must(add(RegionConfig{Key: 1}))
	r.must(add(RegionConfig{Key: 2}))
	for _, key := range []uint32{1, mlx5.EndOfList, mlx5.Interleaved, r.indirect(false, false) + 1} {
		if err := add(RegionConfig{Key: key}); !errors.Is(err, driver.ErrKeyInUse) {
			t.Errorf("key %#x: %v", key, err)
		}
	}
	if err := add(RegionConfig{Buffers: make([][]byte, MaxBuffers+1)}); !errors.Is(err, driver.ErrLimit) {
		t.Errorf("too many buffers: %v", err)
	}
	if err := add(RegionConfig{Buffers: [][]byte{{1, 2}}, Addr: 1<<64 - 1}); !errors.Is(err, driver.ErrInvalid) {
		t.Errorf("wrapping address: %v", err)
	}
	r.Close()
	if err := add(RegionConfig{}); !errors.Is(err, driver.ErrClosed) {
		t.Errorf("closed table: %v", err)
	}
}

func TestDirectoryIsAMap(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var d directory[int]
		d.reset()
		model := map[uint32]*int{}
		for _, n := range rapid.SliceOfN(rapid.IntRange(-90, 90), 200, 400).Draw(t, "changes") {
			if n > 0 {
				model[uint32(n)] = &n
				d.set(uint32(n), &n)
			} else if n < 0 {
				delete(model, uint32(-n))
				d.set(uint32(-n), nil)
			}
		}
		for id := range uint32(100) {
			if d.get(id) != model[id] || d.live != len(model) {
				t.Fatalf("number %d, or the count %d, differs from the model", id, d.live)
			}
		}
	})
}

func TestChangesWaitForAccesses(t *testing.T) {
	for name, change := range map[string]func(rig, uint32){
		"remove":  func(r rig, key uint32) { r.must(r.Remove(key)) },
		"replace": func(r rig, key uint32) { r.must(r.ReplaceRegion(key, RegionConfig{})) },
		"revoke":  func(r rig, key uint32) { r.RevokeRemote(key) },
		"close":   func(r rig, _ uint32) { r.Close() },
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t, Config{})
			key := r.region(everything, make([]byte, 8))
			var a Access
			var done atomic.Bool
			var wg sync.WaitGroup
			r.want(r.Open(&a, key, 0, 8, RemoteWrite, me), nil)
			wg.Go(func() { change(r, key); done.Store(true) })
			if synctest.Wait(); done.Load() || r.probe(key, 0, 8, RemoteWrite, me) == nil {
				t.Errorf("%s returned early, or let a new access in", name)
			}
			a.Close()
			wg.Wait()
		})
	}
}

func (r rig) bind(b mlx5.Bind) *Fault {
	var u mlx5.UMR
	b.QPN = me.QPN
	mlx5.BindUMR(&u, b, new([1]mlx5.SGE))
	return r.exec(u)
}

func (r rig) window(typ driver.MWType) uint32 {
	key, err := r.AddWindow(me.PD, typ)
	r.must(err)
	return key
}

func TestWindowBindRules(t *testing.T) {
	r, buf := newRig(t, Config{}), make([]byte, 64)
	foreign, err := r.AddRegion(RegionConfig{PD: 8, Buffers: [][]byte{buf}, Access: everything})
	r.must(err)
	for _, typ := range []driver.MWType{driver.MWType1, driver.MWType2} {
		key := r.window(typ)
		for want, ranges := range map[*Fault][]mlx5.SGE{
			faultBindRange:  {sge(r.region(everything, buf), 60, 5), sge(r.region(everything, buf), -1, 2)},
			faultBindRight:  {sge(r.region(driver.LocalWrite, buf), 0, 8), sge(r.region(driver.WindowBind, buf), 0, 8)},
			faultBindRegion: {sge(foreign, 0, 8), sge(key, 0, 8), sge(r.region(everything|driver.ZeroBased, buf), 0, 8)},
		} {
			for _, span := range ranges {
				r.want(r.bind(mlx5.Bind{Type2: typ == driver.MWType2, Key: key, NewKey: key, Range: span, RemoteWrite: true}), want)
				r.want(r.probe(key, 0, 1, RemoteWrite, me), faultFree)
			}
		}
		r.want(r.bind(mlx5.Bind{Type2: typ != driver.MWType2, Key: key, Range: sge(r.region(everything, buf), 0, 8)}), faultFixed)
	}
}

func TestWindowType1(t *testing.T) {
	r, buf := newRig(t, Config{}), keyref.Bytes(2, 64)
	region, key := r.region(driver.WindowBind|driver.LocalWrite, buf), r.window(driver.MWType1)
	r.want(r.bind(mlx5.Bind{Key: key, NewKey: key ^ 1, Range: sge(region, 8, 16), RemoteRead: true}), nil)
	r.equal(r.read(key^1, 8, 16), buf[8:24])
	r.want(r.probe(key^1, 8, 1, RemoteRead, User{PD: me.PD, QPN: 9}), nil)
	r.want(r.probe(key, 8, 1, RemoteRead, me), faultStale)
	r.want(r.probe(key^1, 7, 1, RemoteRead, me), faultRange)
	r.want(r.probe(key^1, 8, 1, RemoteWrite, me), faultRight)
	r.want(r.probe(key^1, 8, 1, LocalRead, me), faultRight)
	r.want(r.exec(mlx5.InvalidateUMR(key^1)), faultFixed)
	r.want(r.InvalidateRemote(key^1, me), faultFixed)
	if err := r.Remove(region); !errors.Is(err, driver.ErrBusy) {
		t.Errorf("removing a region with a window: %v", err)
	}

	r.want(r.bind(mlx5.Bind{Key: key, NewKey: key ^ 2, Range: sge(region, 0, 8), Atomic: true}), nil)
	var a Access
	r.want(r.Open(&a, key^2, 0, 8, RemoteAtomic, me), nil)
	first, _ := a.Atomic(false, 0, 5)
	if second, f := a.Atomic(true, first+5, 0); f != nil || second != first+5 || buf[0] != 0 {
		t.Errorf("atomics gave %#x then %#x, %v", first, second, f)
	}
	r.RevokeRemote(region)
	_, f := a.Atomic(false, 0, 1)
	r.want(f, faultRevoked)
	r.want(r.bind(mlx5.Bind{Key: key, NewKey: key ^ 3}), nil)
	r.must(r.Remove(region))
}

func TestWindowType2(t *testing.T) {
	r, buf, other := newRig(t, Config{}), keyref.Bytes(3, 64), User{PD: me.PD, QPN: 9}
	region, key := r.region(everything, buf), r.window(driver.MWType2)
	bind := mlx5.Bind{Type2: true, Key: key, NewKey: key, Range: sge(region, 8, 16), RemoteRead: true, ZeroBased: true}
	for _, invalidate := range []func(uint32, User) *Fault{
		r.InvalidateRemote,
		func(key uint32, u User) *Fault { return r.Execute(r.encode(mlx5.InvalidateUMR(key)), u) },
	} {
		r.want(r.bind(bind), nil)
		r.want(r.bind(bind), faultNotFree)
		r.equal(r.read(key, 0, 16), buf[8:24])
		r.want(r.probe(key, 0, 1, RemoteRead, other), faultQP)
		r.want(invalidate(key, other), faultQP)
		r.want(invalidate(key^1, me), faultStale)

		var a Access
		r.want(r.Open(&a, key, 0, 16, RemoteRead, me), nil)
		r.want(invalidate(key, me), nil) // does not wait for the open access, and ends it
		r.want(a.Read(make([]byte, 16), 0, false), faultFree)
	}
	r.want(r.exec(mlx5.InvalidateUMR(region)), faultFixed)
	r.want(r.bind(bind), nil)
	r.must(r.Remove(key ^ 9))
	r.must(r.Remove(region))
}

func TestIndirectKeyLife(t *testing.T) {
	r, buf := newRig(t, Config{}), make([]byte, 16)
	key, good, readOnly := r.indirect(false, false), r.region(driver.LocalWrite, buf[:8]), r.region(0, buf[8:])
	r.want(r.probe(key, 0, 1, LocalRead, me), faultFree)
	u := list(key, sge(good, 0, 8), sge(readOnly, 0, 8))
	r.want(r.Execute(r.encode(u), User{PD: 8}), faultPD)
	r.want(r.exec(u), nil)
	r.want(r.move(&transfer{key: key, right: RemoteWrite, mtu: 4}, keyref.Bytes(4, 9)), faultInner)
	r.equal(buf, make([]byte, 16))
	r.want(r.write(key, 0, []byte("12345678")), nil)
	r.want(r.probe(key, 1, 16, LocalRead, me), faultRange)
	r.want(r.InvalidateRemote(key, me), faultFixed)

	var a Access
	r.want(r.Open(&a, key, 0, 8, LocalRead, me), nil)
	if !a.Overlaps(buf[7:]) || a.Overlaps(buf[8:]) {
		t.Error("Overlaps is wrong")
	}
	r.RevokeRemote(good)
	r.want(r.probe(key, 0, 1, RemoteRead, me), faultRevoked)
	r.want(a.Read(make([]byte, 8), 0, false), nil)
	r.must(r.Remove(good))
	r.want(a.Read(make([]byte, 8), 0, false), faultInnerKey)

	r.want(r.exec(mlx5.InvalidateUMR(key)), nil)
	r.want(r.exec(mlx5.UMR{Key: key, Mask: mlx5.MaskFree | mlx5.MaskTag, Context: mlx5.KeyContext{Tag: mlx5.PoolTag}}), nil)
	r.want(r.probe(key, 8, 1, LocalRead, me), faultRange) // the old layout is gone

	if !r.InUse(me.PD) || r.Remove(key) == nil {
		t.Error("an indirect key must hold its PD, and go only by command")
	}
	out := mlx5.DestroyKey(key).NewOutput()
	if r.Command(8, mlx5.DestroyKey(key), out); out.Err() == nil {
		t.Error("another PD destroyed the key")
	}
	if r.ok(mlx5.DestroyKey(key), nil); r.InUse(me.PD) {
		t.Error("the PD is still in use")
	}
}

func TestKeyMadeWithEntries(t *testing.T) {
	r, buf := newRig(t, Config{}), keyref.Bytes(5, 8)
	ctx := mlx5.PoolKey(me.PD, false, false, &mlx5.Caps{})
	ctx.Free, ctx.AllowUMR, ctx.RemoteInvalidate, ctx.Length, ctx.Start = false, false, true, 16, 100
	key := r.ok(mlx5.CreateKey(&ctx, []mlx5.SGE{r.whole(buf), r.whole(buf)})).Key(ctx.Tag)
	r.equal(r.read(key, 100, 16), slices.Concat(buf, buf))
	r.want(r.exec(mlx5.InvalidateUMR(key)), faultFixed)
	r.want(r.InvalidateRemote(key, me), nil)
	r.want(r.probe(key, 100, 1, RemoteRead, me), faultFree)
}

func TestNesting(t *testing.T) {
	r, buf := newRig(t, Config{}), keyref.Bytes(6, 512)
	entry := r.whole(buf)
	for depth := 1; depth <= MaxNesting+1; depth++ {
		u := list(r.indirect(false, false), entry)
		r.want(r.exec(u), nil)
		if entry.Key = u.Key; depth <= MaxNesting {
			r.equal(r.read(u.Key, 0, 512), buf)
		}
	}
	r.want(r.probe(entry.Key, 0, 1, LocalRead, me), faultNesting)
	r.want(r.exec(list(entry.Key, entry)), nil) // a cycle
	r.want(r.probe(entry.Key, 0, 1, LocalRead, me), faultNesting)
	r.want(r.exec(list(entry.Key, sge(r.configured(xtsCase(0, 512, buf), buf), 0, 512))), nil)
	r.want(r.probe(entry.Key, 0, 1, LocalRead, me), faultInnerKind)
}

// Open accepts a strided transfer exactly when every byte of it is inside the region.
func TestStridedBounds(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r, small := newRig(t, Config{}), rapid.Uint32Range(0, 9)
		region, err := r.AddRegion(RegionConfig{PD: me.PD, Buffers: [][]byte{make([]byte, 20)}, Addr: 4})
		r.must(err)
		u := list(r.indirect(false, false))
		for range 3 {
			u.Strides = append(u.Strides, mlx5.Stride{Key: region, Addr: uint64(small.Draw(t, "addr")), Count: small.Draw(t, "count"), Step: small.Draw(t, "step")})
		}
		u.Strides[1].Count++
		u.Rounds = 4
		u.Context.Length = u.LayoutLen()
		r.want(r.exec(u), nil)
		var inside []bool
		for round := range u.Rounds {
			for _, s := range u.Strides {
				for i := range s.Count {
					inside = append(inside, uint32(s.Addr)+round*s.Step+i-4 < 20)
				}
			}
		}
		for from := range inside {
			for to := from + 1; to <= len(inside); to++ {
				if f := r.probe(u.Key, from, to-from, LocalRead, me); (f != nil) != slices.Contains(inside[from:to], false) {
					t.Fatalf("bytes %d to %d: %v", from, to, f)
				}
			}
		}
	})
}

// Keys that name each other are changed, with a transfer open, while others read them.
func TestReconfigurationRaces(t *testing.T) {
	r := newRig(t, Config{})
	keys := [2]uint32{r.indirect(false, false), r.indirect(false, false)}
	var wg sync.WaitGroup
	for i, key := range keys {
		var wqes []mlx5.WQE
		for _, fill := range []byte{1, 2} {
			half := r.whole(slices.Repeat([]byte{fill}, 32))
			wqes = append(wqes, r.encode(list(key, half, half, sge(keys[1-i], 0, 32))))
		}
		r.want(r.Execute(wqes[0], me), nil)
		for range 2 {
			wg.Go(func() {
				b := make([]byte, 96)
				for n := range 3000 {
					var a Access
					opened := r.Open(&a, key, 0, 96, RemoteRead, me) == nil
					if f := r.Execute(wqes[n%2], me); f != nil {
						t.Error(f)
					}
					if opened && a.Read(b, 0, false) == nil && (b[0] != b[63] || b[64] != b[95]) {
						t.Errorf("one read saw two configurations: %v", b)
					}
					a.Close()
				}
			})
		}
	}
	wg.Go(func() {
		for range 3000 {
			if err := r.Remove(r.region(0, make([]byte, 1))); err != nil {
				t.Error(err)
			}
		}
	})
	wg.Wait()
}
