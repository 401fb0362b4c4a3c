//go:build linux && (amd64 || arm64)

package nic

import (
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"sync/atomic"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/nic/internal/abi"
)

type pd struct {
	object
	c uintptr
}

func (d *device) NewPD() (driver.PD, error) {
	p := new(pd)
	return made[driver.PD](p, d.create(&p.object, kindPD, func() (err error) {
		p.c, err = abi.Verbs.AllocPD.New(abi.Ref(d.ctx))
		return d.failed("a PD", err)
	}, func() error { return d.failed("freeing a PD", abi.Verbs.DeallocPD.Do(p.c)) }))
}

// made returns v, unless making it failed.
func made[T any](v T, err error) (T, error) {
	if err != nil {
		var none T
		return none, err
	}
	return v, nil
}

func (p *pd) Close() error {
	d := p.dev
	d.life.Lock()
	defer d.life.Unlock()
	// A handle that was closed under a request may not have been released yet.
	for h := range d.lingering {
		if h.pd == p && !h.uses.Busy() {
			if err := h.close(); err != nil {
				return err
			}
		}
	}
	return p.close()
}

// A registration is one ibv_mr, with the memory under it pinned.
type registration struct {
	c          uintptr
	pd         *pd
	buf        []byte
	addr       uint64
	lkey, rkey uint32
	pinner     runtime.Pinner
}

func (p *pd) register(cfg driver.MRConfig) (*registration, error) {
	d := p.dev
	if err := driver.CheckLimit("Limits.RegionBuffers", 1, len(cfg.Buffers)); err != nil {
		return nil, err
	}
	if len(cfg.Buffers) == 0 || len(cfg.Buffers[0]) == 0 {
		return nil, driver.Invalid("%s cannot register an empty region", d.attrs.Name)
	}
	buf := mem.Escape(cfg.Buffers[0])
	if err := d.checkRegion(len(buf), cfg); err != nil {
		return nil, err
	}
	r := &registration{pd: p, buf: buf, addr: mem.Addr(buf)}
	if cfg.HasAddr {
		r.addr = cfg.Addr
	} else if cfg.Access&driver.ZeroBased != 0 {
		r.addr = 0
	}
	if (r.addr-mem.Addr(buf))%uint64(os.Getpagesize()) != 0 {
		return nil, d.unsupported("a chosen address at another offset in its page than the buffer's")
	}
	r.pinner.Pin(&buf[0])
	var err error
	r.c, err = abi.Verbs.RegMR.New(p.c, abi.Ref(&buf[0]), len(buf), uintptr(r.addr), int(d.regionAccess(cfg.Access)))
	if err != nil {
		r.pinner.Unpin()
		if errors.Is(err, syscall.EFAULT) {
			return nil, driver.ErrBadMemory
		}
		return nil, d.noMemory(fmt.Sprintf("a region of %d bytes", len(buf)), len(buf), err)
	}
	c := abi.At[abi.MR](r.c)
	r.lkey, r.rkey = c.LKey, c.RKey
	return r, nil
}

func (a *adapter) checkRegion(size int, cfg driver.MRConfig) error {
	if cfg.Key != 0 {
		return a.unsupported("chosen keys")
	}
	if cfg.Access&(driver.RemoteWrite|driver.RemoteAtomic) != 0 && cfg.Access&driver.LocalWrite == 0 {
		return driver.Invalid("RemoteWrite and RemoteAtomic need LocalWrite")
	}
	return driver.CheckLimit("Limits.RegionSize", int(min(a.attrs.Limits.RegionSize, math.MaxInt)), size)
}

// regionAccess returns the rights to ask the kernel for.
func (a *adapter) regionAccess(access driver.Access) driver.Access {
	if a.iWARP() && access&driver.LocalWrite != 0 {
		access |= driver.RemoteWrite // iWARP delivers a read's answer as a write
	}
	return access &^ driver.ZeroBased // the address says it
}

func (r *registration) release() error {
	if err := abi.Verbs.DeregMR.Do(r.c); errors.Is(err, syscall.EBUSY) || errors.Is(err, syscall.EINVAL) { // rxe says EINVAL
		return fmt.Errorf("%w: a window is bound to the region", driver.ErrBusy)
	} else if err != nil {
		return r.pd.dev.failed("deregistering a region", err)
	}
	r.pinner.Unpin()
	return nil
}

type mr struct {
	object
	reg       atomic.Pointer[registration]
	allocated []byte
}

func (p *pd) Register(cfg driver.MRConfig) (driver.MR, error) { return p.newMR(cfg, nil) }

func (p *pd) Alloc(size int, cfg driver.MRConfig) (driver.MR, error) {
	if size <= 0 {
		return nil, driver.Invalid("cannot allocate a region of %d bytes", size)
	}
	if err := p.dev.checkRegion(size, cfg); err != nil {
		return nil, err
	}
	// The memory starts as far into its page as the chosen address does.
	skew := 0
	if cfg.HasAddr {
		skew = int(cfg.Addr % uint64(os.Getpagesize()))
	}
	pages, err := mem.Map(skew + size)
	if err != nil {
		return nil, err
	}
	cfg.Buffers = [][]byte{pages[skew:]}
	m, err := p.newMR(cfg, pages)
	if err != nil {
		mem.Unmap(pages)
	}
	return m, err
}

func (p *pd) newMR(cfg driver.MRConfig, pages []byte) (driver.MR, error) {
	m := new(mr)
	if pages != nil {
		m.allocated = cfg.Buffers[0]
	}
	return made[driver.MR](m, p.dev.create(&m.object, kindMR, func() error {
		r, err := p.register(cfg)
		m.reg.Store(r)
		return err
	}, func() error {
		err := m.reg.Load().release()
		if err == nil && pages != nil {
			mem.Unmap(pages)
		}
		return err
	}, &p.object))
}

func (m *mr) Bytes() []byte { return m.allocated }
func (m *mr) Addr() uint64  { return m.reg.Load().addr }
func (m *mr) LKey() uint32  { return m.reg.Load().lkey }
func (m *mr) RKey() uint32  { return m.reg.Load().rkey }

// Reregister registers anew before it deregisters. Many devices lack
// ibv_rereg_mr, and the others lose the region when it fails.
func (m *mr) Reregister(to driver.PD, cfg driver.MRConfig) error {
	d := m.dev
	d.life.Lock()
	defer d.life.Unlock()
	old := m.reg.Load()
	p := old.pd
	if to != nil {
		if p, _ = to.(*pd); p == nil || p.dev != d {
			return driver.Invalid("the PD belongs to another device")
		}
	}
	if m.dead.Load() || p.dead.Load() {
		return driver.ErrClosed
	}
	if cfg.Buffers == nil {
		cfg.Buffers = [][]byte{old.buf}
	}
	r, err := p.register(cfg)
	if err != nil {
		return err
	}
	if err := old.release(); err != nil {
		return errors.Join(err, r.release())
	}
	m.reg.Store(r)
	d.graph.Lock()
	defer d.graph.Unlock()
	m.setParents(&p.object)
	return nil
}

func (m *mr) Revoke() error { return m.dev.unsupported("revoking remote access alone") }
