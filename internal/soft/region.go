package soft

import (
	"fmt"
	"io"
	"math"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/soft/keys"
)

// An MR is a registered region.
type MR struct {
	key uint32

	mu      sync.Mutex
	pd      *PD
	cfg     keys.RegionConfig
	segment *mem.Segment // the memory of an allocated region
	closed  bool
}

// Alloc implements driver.PD.
func (p *PD) Alloc(size int, cfg driver.MRConfig) (driver.MR, error) {
	if size <= 0 {
		return nil, driver.Invalid("cannot allocate %d bytes", size)
	}
	if err := driver.CheckLimit("Limits.RegionSize", int(min(limits.RegionSize, math.MaxInt)), size); err != nil {
		return nil, err
	}
	segment, err := mem.NewSegment(size, cfg.Access&driver.RemoteAccess != 0)
	if err != nil {
		return nil, err
	}
	cfg.Buffers = [][]byte{segment.Bytes}
	r, err := p.register(cfg, segment)
	if err != nil {
		segment.Close()
	}
	return r, err
}

// Register implements driver.PD.
func (p *PD) Register(cfg driver.MRConfig) (driver.MR, error) { return p.register(cfg, nil) }

func (p *PD) register(cfg driver.MRConfig, segment *mem.Segment) (driver.MR, error) {
	r := &MR{pd: p, segment: segment}
	var err error
	if r.cfg, err = p.regionConfig(cfg, segment); err != nil {
		return nil, err
	}
	err = p.dev.create(regions, func() (io.Closer, error) {
		r.key, err = p.dev.keys.AddRegion(r.cfg)
		return r, err
	}, &p.parent)
	if err != nil {
		return nil, err
	}
	return r, nil
}

// regionConfig checks a registration. Nothing is pinned, so this is the one
// chance to refuse memory that is missing or read-only.
func (p *PD) regionConfig(cfg driver.MRConfig, segment *mem.Segment) (keys.RegionConfig, error) {
	c := keys.RegionConfig{PD: p.num, Addr: cfg.Addr, Access: cfg.Access, Key: cfg.Key, Segment: segment}
	if len(cfg.Buffers) == 0 {
		return c, driver.Invalid("a region needs a buffer")
	}
	if err := driver.CheckLimit("Limits.RegionBuffers", limits.RegionBuffers, len(cfg.Buffers)); err != nil {
		return c, err
	}
	writable := cfg.Access&driver.LocalWrite != 0
	if cfg.Access&(driver.RemoteWrite|driver.RemoteAtomic) != 0 && !writable {
		return c, driver.Invalid("remote write and atomic access need local write access")
	}
	for _, b := range cfg.Buffers {
		if segment == nil && cfg.Access&driver.OnDemand == 0 {
			if err := mem.Probe(b, writable); err != nil {
				return c, fmt.Errorf("%w: %d bytes at %#x: %w", driver.ErrBadMemory, len(b), mem.Addr(b), err)
			}
		}
		c.Buffers = append(c.Buffers, b)
	}
	switch {
	case cfg.HasAddr:
	case cfg.Access&driver.ZeroBased != 0:
		c.Addr = 0
	default:
		c.Addr = mem.Addr(cfg.Buffers[0])
	}
	return c, nil
}

// Bytes implements driver.MR.
func (r *MR) Bytes() []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.segment == nil {
		return nil
	}
	return r.segment.Bytes
}

// Addr implements driver.MR.
func (r *MR) Addr() uint64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.cfg.Addr
}

// LKey implements driver.MR.
func (r *MR) LKey() uint32 { return r.key }

// RKey implements driver.MR.
func (r *MR) RKey() uint32 { return r.key }

// Reregister implements driver.MR. The key stays the same.
func (r *MR) Reregister(to driver.PD, cfg driver.MRConfig) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return driver.ErrClosed
	}
	pd, d := r.pd, r.pd.dev
	if to != nil {
		var ok bool
		if pd, ok = to.(*PD); !ok || pd.dev != d {
			return driver.Invalid("the PD belongs to another device")
		}
	}
	var segment *mem.Segment
	if cfg.Buffers == nil {
		cfg.Buffers, segment = r.cfg.Buffers, r.cfg.Segment
		if !cfg.HasAddr && (cfg.Access^r.cfg.Access)&driver.ZeroBased == 0 {
			cfg.Addr, cfg.HasAddr = r.cfg.Addr, true
		}
	}
	c, err := pd.regionConfig(cfg, segment)
	if err != nil {
		return err
	}
	if err := d.adopt(&pd.parent, 1); err != nil {
		return err
	}
	if err = d.keys.ReplaceRegion(r.key, c); err == nil {
		pd, r.pd, r.cfg = r.pd, pd, c
	}
	_ = d.adopt(&pd.parent, -1)
	return err
}

// adopt changes the number of an open parent's children.
func (d *Device) adopt(p *parent, n int) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if p.gone {
		return driver.ErrClosed
	}
	p.children += n
	return nil
}

// Revoke implements driver.MR.
func (r *MR) Revoke() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.closed {
		r.pd.dev.keys.RevokeRemote(r.key)
	}
	return nil
}

// Close implements driver.MR.
func (r *MR) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return nil
	}
	d := r.pd.dev
	if err := d.keys.Remove(r.key); err != nil {
		return err
	}
	if r.segment != nil {
		r.segment.Close()
	}
	r.closed, r.cfg.Buffers = true, nil
	d.destroy(regions, r, &r.pd.parent)
	return nil
}

// An MW is a memory window.
type MW struct {
	pd     *PD
	typ    driver.MWType
	key    uint32
	closed atomic.Bool
}

// NewMW implements driver.PD.
func (p *PD) NewMW(typ driver.MWType) (driver.MW, error) {
	if typ != driver.MWType1 && typ != driver.MWType2 {
		return nil, driver.Invalid("window type %d is neither 1 nor 2", typ)
	}
	w := &MW{pd: p, typ: typ}
	err := p.dev.create(windows, func() (_ io.Closer, err error) {
		w.key, err = p.dev.keys.AddWindow(p.num, typ)
		return w, err
	}, &p.parent)
	if err != nil {
		return nil, err
	}
	return w, nil
}

// Key implements driver.MW.
func (w *MW) Key() uint32 { return w.key }

// Close implements driver.MW.
func (w *MW) Close() error {
	if w.closed.Swap(true) {
		return nil
	}
	defer w.pd.dev.destroy(windows, w, &w.pd.parent)
	return w.pd.dev.keys.Remove(w.key)
}
