package keys

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// Execute runs a UMR, which configures, binds or invalidates a key, or a
// SET_PSV. A refused WQE changes nothing. Once it returns, no copy under the
// key's old configuration is in flight.
func (t *Table) Execute(w mlx5.WQE, u User) *Fault {
	if set, ok := w.SetPSV(); ok {
		p := t.psv(set.Index, u.PD)
		if p == nil {
			return faultPSV
		}
		p.load(uint32(set.Value >> 32))
		return nil
	}
	var buf mlx5.LayoutBuffer
	umr, ok := w.UMR(&buf)
	if !ok {
		return faultMalformed
	}
	k := t.keys.get(umr.Key >> 8)
	if k == nil {
		if t.regions.get(umr.Key) != nil {
			return faultFixed
		}
		return faultUnknown
	}

	k.mu.Lock()
	defer k.mu.Unlock()
	ctx := k.ctx
	ctx.Apply(&umr.Context, umr.Mask)
	f := k.checkUMR(&umr, &ctx, u)
	if f == nil && isWindow(k) {
		f = t.bind(k, &umr, &ctx, u)
	}
	if f == nil {
		k.apply(&umr, &ctx, t.cfg.BigEndianTweak)
	}
	return f
}

// checkUMR judges a UMR that would give k the context next.
func (k *key) checkUMR(umr *mlx5.UMR, next *mlx5.KeyContext, u User) *Fault {
	switch c := &k.ctx; {
	case k.pd != u.PD || next.PD != u.PD:
		return faultPD
	case !c.AllowUMR:
		return faultFixed
	case umr.Checks&mlx5.FailIfFree != 0 && c.Free:
		return faultFree
	case umr.Checks&mlx5.FailUnlessFree != 0 && !c.Free:
		return faultNotFree
	case umr.Checks&mlx5.FailIfOtherQP != 0 && k.boundElsewhere(u):
		return faultQP
	case uint32(umr.EntryCount()) > c.MaxEntries, uint32(umr.BSFOctowords()) > c.MaxBSFOctowords,
		umr.HasCrypto && !c.Crypto:
		return faultCapacity
	}
	return nil
}

func (k *key) apply(umr *mlx5.UMR, next *mlx5.KeyContext, bigEndianTweak bool) {
	if k.ctx = *next; next.Free {
		k.free()
		return
	}
	k.epoch++
	if len(umr.Strides) > 0 {
		k.layout.setStrided(umr.Strides, umr.Rounds)
	} else if len(umr.Entries) > 0 {
		k.layout.setList(umr.Entries)
	}
	if umr.BSFOctowords() > 0 {
		k.x.setBSFs(umr, bigEndianTweak)
	}
	// A UMR that only re-arms the key or changes its rights leaves transfers running.
	const reshaping = mlx5.MaskLength | mlx5.MaskStart | mlx5.MaskBSFEnable
	if k.x != nil && (umr.Mask&reshaping != 0 || umr.EntryCount()+umr.BSFOctowords() > 0) {
		k.x.compile(&k.ctx)
	}
}

// bind applies the verbs' rules for windows. If it returns nil, k has its claim
// on the region and the UMR must be applied.
func (t *Table) bind(k *key, umr *mlx5.UMR, next *mlx5.KeyContext, u User) *Fault {
	type2 := k.window == driver.MWType2
	switch {
	case type2 != (umr.Mask&mlx5.MaskQPN != 0): // only type 2 is tied to a QP, and can be invalidated
		return faultFixed
	case type2 && !k.ctx.Free && !next.Free:
		return faultNotFree
	case type2 && !k.ctx.Free:
		return k.admits(umr.Key, u)
	case next.Free:
		return nil
	case len(umr.Entries) != 1 || next.Length != uint64(umr.Entries[0].Len) || next.Rights&localRights != 0,
		type2 && next.QPN != u.QPN:
		return faultMalformed
	}

	e := umr.Entries[0]
	r := t.pinRegion(e.Key)
	if r == nil {
		return faultBindRegion
	}
	defer r.unpin()
	switch {
	case r.pd != u.PD || r.revoked || r.access&driver.ZeroBased != 0:
		return faultBindRegion
	case r.access&driver.WindowBind == 0, !type2 && next.Start != e.Addr,
		next.Rights&(mlx5.MayWriteRemote|mlx5.MayAtomic) != 0 && r.access&driver.LocalWrite == 0:
		return faultBindRight
	case !within(e.Addr-r.addr, uint64(e.Len), r.length):
		return faultBindRange
	case !r.life.addWindow():
		return faultBindRegion
	}
	k.bindTo(r.life)
	return nil
}

const localRights = mlx5.MayReadLocal | mlx5.MayWriteLocal

// InvalidateRemote frees a type 2 window, or an indirect key that allows it,
// for a send with invalidate.
func (t *Table) InvalidateRemote(key uint32, u User) *Fault {
	k := t.keys.get(key >> 8)
	if k == nil {
		return faultUnknown
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if f := k.admits(key, u); f != nil {
		return f
	}
	if k.window != driver.MWType2 && !k.ctx.RemoteInvalidate || k.window == driver.MWType1 {
		return faultFixed
	}
	k.free()
	return nil
}
