package verbena

import (
	"cmp"
	"errors"
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A Region is memory that a device may use.
type Region struct {
	mem    driver.Memory // counts the posted requests that use the region
	drv    driver.MR
	pd     *PD
	life   life
	member *member[*Region] // a new one for each PD that the region is in
	// released is the outcome of the release that mem ran.
	released error

	buffers    [][]byte
	size       int
	addr       uint64
	lkey, rkey uint32
	access     Access
	value      any
}

// RegionConfig describes a region in full.
type RegionConfig struct {
	// Buffers are joined in order, up to Limits.RegionBuffers of them.
	Buffers [][]byte
	// Size, in place of Buffers, allocates the memory as PD.Alloc does.
	Size   int
	Access Access
	// Addr, if not zero, is the address of the region's first byte in requests.
	// By default that is its virtual address, or zero with ZeroBased.
	Addr uint64
	// Key, if not zero, is the key that the region must get.
	Key uint32
	// Value is the caller's own, and comes back from Region.Value.
	Value any
}

// Alloc makes a region of size zeroed bytes outside the Go heap. It is the
// fastest kind: a peer on the same host reads and writes it with one copy.
func (pd *PD) Alloc(size int, access Access) (*Region, error) {
	if size <= 0 {
		return nil, wrap("new region", driver.Invalid("a region cannot have %d bytes", size))
	}
	return pd.NewRegion(RegionConfig{Size: size, Access: access})
}

// Register makes a region of any memory, on the Go heap or mapped. A mapping
// must stay in place until the region is closed.
func (pd *PD) Register(buf []byte, access Access) (*Region, error) {
	return pd.RegisterVector([][]byte{buf}, access)
}

// RegisterVector makes one region of several buffers, which requests see as contiguous.
func (pd *PD) RegisterVector(bufs [][]byte, access Access) (*Region, error) {
	return pd.NewRegion(RegionConfig{Buffers: bufs, Access: access})
}

// NewRegion makes a region by its attributes.
func (pd *PD) NewRegion(cfg RegionConfig) (*Region, error) {
	r := &Region{pd: pd, member: new(member[*Region])}
	r.mem.Init(r, func() { r.released = r.release() })
	err := pd.regions.adopt(r.member, r, &r.life, func() error {
		mr, err := cfg.driver()
		switch {
		case err != nil:
		case cfg.Size < 0:
			err = driver.Invalid("a region cannot have %d bytes", cfg.Size)
		case (cfg.Size == 0) == (len(cfg.Buffers) == 0):
			err = driver.Invalid("a region needs either Buffers or a Size")
		case cfg.Size > 0:
			if r.drv, err = pd.drv.Alloc(cfg.Size, mr); err == nil {
				mr.Buffers = [][]byte{r.drv.Bytes()[:cfg.Size:cfg.Size]}
			}
		default:
			r.drv, err = pd.drv.Register(mr)
		}
		if err == nil {
			r.describe(mr, cfg.Value)
		}
		return err
	})
	return made(r, "new region", err)
}

const allAccess = LocalWrite | RemoteWrite | RemoteRead | RemoteAtomic | WindowBind | ZeroBased | OnDemand | RelaxedOrdering

func (cfg *RegionConfig) driver() (driver.MRConfig, error) {
	mr := driver.MRConfig{
		Access: driver.Access(cfg.Access), Key: cfg.Key,
		Addr: cfg.Addr, HasAddr: cfg.Addr != 0 || cfg.Access&ZeroBased != 0,
	}
	if len(cfg.Buffers) > 0 {
		mr.Buffers = slices.Clone(cfg.Buffers)
	}
	if cfg.Access&(RemoteWrite|RemoteAtomic) != 0 {
		mr.Access |= driver.LocalWrite
	}
	if unknown := cfg.Access &^ allAccess; unknown != 0 {
		return mr, driver.Invalid("unknown access bits %v", unknown)
	}
	if cfg.Addr != 0 && cfg.Access&ZeroBased != 0 {
		return mr, driver.Invalid("a ZeroBased region cannot also have Addr %#x", cfg.Addr)
	}
	return mr, nil
}

// describe records what the driver has just accepted.
func (r *Region) describe(mr driver.MRConfig, value any) {
	if mr.Buffers != nil {
		r.buffers, r.size = mr.Buffers, 0
		for _, b := range r.buffers {
			r.size += len(b)
		}
	}
	r.addr, r.lkey, r.rkey = r.drv.Addr(), r.drv.LKey(), r.drv.RKey()
	r.access, r.value = Access(mr.Access), value
}

// Bytes returns the region's memory, or nil if it is made of several buffers or
// is closed. Allocated memory is unmapped by Close: touching it afterwards is a fault.
func (r *Region) Bytes() []byte { return r.Span().Bytes() }

// Len returns the region's size in bytes.
func (r *Region) Len() int { return r.size }

// Access returns the region's rights.
func (r *Region) Access() Access { return r.access }

// Value returns RegionConfig.Value.
func (r *Region) Value() any { return r.value }

// Span returns the whole region, for local use.
func (r *Region) Span() Span { return Span{mem: &r.mem, addr: r.addr, len: r.size, key: r.lkey} }

// Slice returns the span of Bytes()[i:j]. Like that expression, it panics if the bounds are out of range.
func (r *Region) Slice(i, j int) Span { return r.Span().Slice(i, j) }

// Remote returns the whole region, for a peer's use.
func (r *Region) Remote() Remote { return r.Span().Remote() }

// Reregister gives the region new attributes, and moves it to pd unless that is
// nil. Without Buffers it keeps its memory, as an allocated region must. Spans
// and Remotes from before are stale, since the keys may change.
//
// It fails with [ErrBusy] while posted requests or bound windows use the region,
// and must not run at the same time as the region's other methods.
func (r *Region) Reregister(pd *PD, cfg RegionConfig) error {
	return wrap("reregister", r.reregister(cmp.Or(pd, r.pd), cfg))
}

func (r *Region) reregister(pd *PD, cfg RegionConfig) error {
	r.life.mu.Lock()
	defer r.life.mu.Unlock()
	mr, err := cfg.driver()
	switch {
	case r.mem.Closed() || r.life.closed.Load():
		return ErrClosed
	case err != nil:
		return err
	case pd.dev != r.pd.dev:
		return driver.Invalid("the PD belongs to another device")
	case cfg.Size != 0 || mr.Buffers != nil && r.drv.Bytes() != nil:
		return driver.Invalid("allocated memory cannot be replaced")
	case r.mem.Busy():
		return ErrBusy
	}
	m := new(member[*Region])
	if !pd.regions.add(m, r) {
		return ErrClosed
	}
	var moveTo driver.PD
	if pd != r.pd {
		moveTo = pd.drv
	}
	if err := r.drv.Reregister(moveTo, mr); err != nil {
		pd.regions.remove(m)
		return err
	}
	r.pd.regions.remove(r.member)
	r.pd, r.member = pd, m
	r.describe(mr, cfg.Value)
	return nil
}

// Close ends peers' access at once, and refuses new requests. Requests and
// receives that are already posted keep the memory until they complete or their
// queue is closed. Windows that are still bound over it are then closed.
//
// A real adapter cannot end remote access alone, so there a region with remote
// rights closes outright, and posted work that uses it fails.
func (r *Region) Close() error {
	if r.mem.Close() {
		return r.released
	}
	err := r.drv.Revoke()
	switch {
	case errors.Is(err, ErrClosed):
		// The last request finished meanwhile. Wait for the release that it began.
		return r.release()
	case errors.Is(err, ErrUnsupported) && r.access&(RemoteWrite|RemoteRead|RemoteAtomic|WindowBind) == 0:
		return nil
	case err != nil:
		return r.release()
	}
	return nil
}

// closeNow is Close for a PD whose queues are closed.
func (r *Region) closeNow() error {
	if r.mem.Close() {
		return r.released
	}
	return r.release()
}

// release deregisters the region and frees what was allocated.
func (r *Region) release() error {
	return r.life.end(func() error {
		defer r.pd.regions.remove(r.member)
		err := r.drv.Close()
		// Only the device knows whether a window is still bound: a peer may have invalidated it.
		if errors.Is(err, ErrBusy) {
			for _, w := range r.pd.windows.children() {
				if w.mayCover(r) {
					_ = w.Close()
				}
			}
			err = r.drv.Close()
		}
		return wrap("close region", err)
	})
}
