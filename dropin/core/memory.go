//go:build dropin

package main

// #include "abi.h"
import "C"

import (
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A domain is a PD, or a parent domain that shares one.
type domain struct {
	driver.PD
	parents atomic.Int32
	regions sync.Map // by local key
}

// own adopts an object that belongs to a PD.
func own[T any](pd *C.struct_ibv_pd, c *T, o *object) C.uint32_t {
	o.ctx = objectOf(unsafe.Pointer(pd)).ctx
	return adopt(c, o)
}

//export vb_alloc_pd
func vb_alloc_pd(ctx *C.struct_verbs_context, c, base *C.struct_ibv_pd) C.int {
	o := &object{ctx: find[*session](ctx)}
	if base != nil {
		d := find[*domain](base)
		if d == nil {
			return errno(errStale)
		}
		d.parents.Add(1)
		o.value, o.rank, o.close = d, rankParentDomain, func() error { d.parents.Add(-1); return nil }
	} else {
		pd, err := device.NewPD()
		if err != nil {
			return errno(err)
		}
		d := &domain{PD: pd}
		o.value, o.rank, o.close = d, rankDomain, d.close
	}
	c.handle = adopt(c, o)
	return 0
}

func (d *domain) close() error {
	if d.parents.Load() != 0 {
		return driver.ErrBusy
	}
	return d.Close()
}

// A region is a registration.
type region struct {
	driver.MR
	pd     *domain
	dm     *deviceMemory
	size   uint64
	access driver.Access
	closed atomic.Bool
}

// An implicit region, of address 0 and the largest length, is all of the address space.
const implicitStart, implicitEnd = 1 << 12, 1 << 47

// regionAccess drops the flags that are hints, and checks the rest.
func regionAccess(flags C.uint32_t) (driver.Access, error) {
	a := driver.Access(flags &^ (C.IBV_ACCESS_OPTIONAL_RANGE | C.IBV_ACCESS_HUGETLB))
	switch {
	case a >= driver.OnDemand<<1:
		return 0, driver.Invalid("unknown access flags %#x", uint32(a))
	case a&(driver.RemoteWrite|driver.RemoteAtomic) != 0 && a&driver.LocalWrite == 0:
		return 0, driver.Invalid("remote writes and atomics need IBV_ACCESS_LOCAL_WRITE")
	}
	return a, nil
}

// locate puts the program's memory into a registration.
func locate(cfg *driver.MRConfig, addr uintptr, size, iova uint64) error {
	if addr == 0 && size == C.SIZE_MAX && cfg.Access&driver.OnDemand != 0 {
		addr, size, iova = implicitStart, implicitEnd-implicitStart, implicitStart
	}
	switch {
	case uint64(addr)+size < size || size > 1<<62:
		return driver.Invalid("a region of %d bytes at %#x", size, addr)
	case size == 0:
		cfg.Buffers = [][]byte{{}}
	case addr < implicitStart:
		return driver.ErrBadMemory
	default:
		cfg.Buffers = [][]byte{memory(addr, int(size))}
	}
	cfg.Addr, cfg.HasAddr = iova, cfg.Access&driver.ZeroBased == 0
	return nil
}

//export vb_reg_mr
func vb_reg_mr(c *C.struct_ibv_mr, iova C.uint64_t, flags C.uint32_t, dm *C.struct_ibv_dm) C.int {
	access, err := regionAccess(flags)
	if err != nil {
		return errno(err)
	}
	r := &region{pd: find[*domain](c.pd), dm: find[*deviceMemory](dm), size: uint64(c.length), access: access}
	cfg, addr := driver.MRConfig{Access: access}, *as[uintptr](&c.addr)
	if dm == nil {
		err = locate(&cfg, addr, r.size, uint64(iova))
	} else {
		err = r.dm.locate(&cfg, uint64(addr), r.size)
	}
	if err == nil {
		r.MR, err = r.pd.Register(cfg)
	}
	if err != nil {
		return errno(err)
	}
	if r.dm != nil {
		r.dm.regions.Add(1)
	}
	r.putKeys(c)
	r.pd.regions.Store(r.LKey(), r)
	c.handle = own(c.pd, c, &object{value: r, rank: rankRegion, close: r.close})
	return 0
}

func (r *region) putKeys(c *C.struct_ibv_mr) {
	c.lkey, c.rkey = C.uint32_t(r.LKey()), C.uint32_t(r.RKey())
}

func (r *region) close() error {
	if err := r.Close(); err != nil || r.closed.Swap(true) {
		return err
	}
	r.pd.regions.CompareAndDelete(r.LKey(), r)
	if r.dm != nil {
		r.dm.regions.Add(-1)
	}
	return nil
}

//export vb_rereg_mr
func vb_rereg_mr(c *C.struct_ibv_mr, what C.int, pd *C.struct_ibv_pd, addr C.uintptr_t, size C.size_t, flags C.uint32_t) C.int {
	r := find[*region](c)
	if r.dm != nil {
		return C.EOPNOTSUPP
	}
	to, cfg := r.pd, driver.MRConfig{Access: r.access}
	var err error
	if what&C.IBV_REREG_MR_CHANGE_ACCESS != 0 {
		cfg.Access, err = regionAccess(flags)
	}
	if what&C.IBV_REREG_MR_CHANGE_PD != 0 {
		if to = find[*domain](pd); to == nil {
			err = errStale
		}
	}
	if what&C.IBV_REREG_MR_CHANGE_TRANSLATION == 0 {
		size, cfg.Addr, cfg.HasAddr = C.size_t(r.size), r.Addr(), cfg.Access&driver.ZeroBased == 0
	} else if err == nil {
		err = locate(&cfg, uintptr(addr), uint64(size), uint64(addr))
	}
	oldKey := r.LKey()
	if err == nil {
		err = r.Reregister(to.PD, cfg)
	}
	if err != nil {
		return errno(err)
	}
	r.pd.regions.Delete(oldKey)
	r.pd, r.size, r.access = to, uint64(size), cfg.Access
	r.pd.regions.Store(r.LKey(), r)
	r.putKeys(c)
	return 0
}

//export vb_advise_mr
func vb_advise_mr(pd *C.struct_ibv_pd, list *C.struct_ibv_sge, count C.uint32_t, write C.int) C.int {
	for _, sge := range unsafe.Slice(list, count) {
		found, ok := find[*domain](pd).regions.Load(uint32(sge.lkey))
		if !ok {
			return C.ENOENT
		}
		r := found.(*region)
		switch offset := uint64(sge.addr) - r.Addr(); {
		case r.access&driver.OnDemand == 0:
			return C.EINVAL
		case flag(write) && r.access&driver.LocalWrite == 0:
			return C.EPERM
		case offset > r.size || uint64(sge.length) > r.size-offset:
			return C.EFAULT
		}
	}
	return 0
}

//export vb_alloc_mw
func vb_alloc_mw(c *C.struct_ibv_mw) C.int {
	mw, err := find[*domain](c.pd).NewMW(driver.MWType(c._type))
	if err != nil {
		return errno(err)
	}
	c.rkey = C.uint32_t(mw.Key())
	c.handle = own(c.pd, c, &object{value: mw, rank: rankKey, close: mw.Close})
	return 0
}

// Device memory has the size and the alignment rule of a ConnectX's, so that a
// program that works here fits there.
const deviceMemorySize, deviceMemoryAlign = 128 << 10, 4

var deviceMemoryUsed atomic.Int64

type deviceMemory struct {
	bytes   []byte
	regions atomic.Int32
	closed  atomic.Bool
}

//export vb_alloc_dm
func vb_alloc_dm(ctx *C.struct_verbs_context, c *C.struct_ibv_dm, size C.size_t) C.int {
	if size == 0 || size > deviceMemorySize {
		return C.EINVAL
	}
	if deviceMemoryUsed.Add(int64(size)) > deviceMemorySize {
		deviceMemoryUsed.Add(-int64(size))
		return C.ENOMEM
	}
	// The capacity keeps a small one aligned for atomics.
	dm := &deviceMemory{bytes: make([]byte, size, size+64)}
	c.handle = adopt(c, &object{value: dm, ctx: find[*session](ctx), rank: rankQueue, close: dm.close})
	return 0
}

func (dm *deviceMemory) close() error {
	if dm.regions.Load() != 0 {
		return driver.ErrBusy
	}
	if !dm.closed.Swap(true) {
		deviceMemoryUsed.Add(-int64(len(dm.bytes)))
	}
	return nil
}

func (dm *deviceMemory) slice(offset, size uint64) ([]byte, error) {
	if dm == nil || dm.closed.Load() {
		return nil, errStale
	}
	if n := uint64(len(dm.bytes)); offset > n || size > n-offset {
		return nil, syscall.EFAULT
	}
	return dm.bytes[offset:][:size], nil
}

func (dm *deviceMemory) locate(cfg *driver.MRConfig, offset, size uint64) error {
	b, err := dm.slice(offset, size)
	if err != nil || cfg.Access&driver.ZeroBased == 0 {
		return driver.Invalid("a region must be zero-based and lie inside its device memory")
	}
	cfg.Buffers = [][]byte{b}
	return nil
}

//export vb_copy_dm
func vb_copy_dm(c *C.struct_ibv_dm, offset C.uint64_t, host unsafe.Pointer, size C.size_t, toDevice C.int) C.int {
	b, err := find[*deviceMemory](c).slice(uint64(offset), uint64(size))
	switch {
	case err != nil:
		return errno(err)
	case offset%deviceMemoryAlign != 0 || size%deviceMemoryAlign != 0:
		return C.EINVAL
	case flag(toDevice):
		copy(b, unsafe.Slice((*byte)(host), size))
	default:
		copy(unsafe.Slice((*byte)(host), size), b)
	}
	return 0
}
