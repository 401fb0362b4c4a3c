package soft

import (
	"io"
	"maps"
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/soft/keys"
)

const maxMTU = 4096

var limits = driver.Limits{
	PDs: 1 << 16, Regions: keys.MaxKeys / 2, Windows: keys.MaxKeys / 4, CQs: 1 << 21, QPs: 1 << 21,
	SRQs: 1 << 16, AddressHandles: 1 << 20,

	RegionSize: 1 << 62, RegionBuffers: keys.MaxBuffers,
	CQSize: 1 << 22, QueueDepth: 1 << 15, SRQDepth: 1 << 20,
	SGEs: 32, Inline: 896, // each fits a WQE beside an address vector
	ReadDepth:   64,
	MessageSize: 1<<31 - 1,

	MulticastGroups: 256, MulticastQPs: 256,
	KeyNesting: keys.MaxNesting,
}

var features = driver.Features{
	Atomics: true, UC: true, UD: true, Multicast: true, SRQ: true,
	WindowsType1: true, WindowsType2: true, Reregister: true, ChosenAddress: true, ChosenKey: true,
	ResizeCQ: true, Timestamps: true, Drain: true, PooledQueues: true,
	IndirectKeys: true, Crypto: true, Signature: true,
}

// A resource is a kind of object that the device has a limited number of.
type resource int

const (
	pds resource = iota
	regions
	windows
	cqs
	qps
	srqs
	addressHandles
	numResources
)

var resourceLimits = [numResources]struct {
	name string
	max  int
}{
	pds:            {"Limits.PDs", limits.PDs},
	regions:        {"Limits.Regions", limits.Regions},
	windows:        {"Limits.Windows", limits.Windows},
	cqs:            {"Limits.CQs", limits.CQs},
	qps:            {"Limits.QPs", limits.QPs},
	srqs:           {"Limits.SRQs", limits.SRQs},
	addressHandles: {"Limits.AddressHandles", limits.AddressHandles},
}

// A parent is an object that cannot close while others depend on it. The
// device's mutex guards it.
type parent struct {
	children int
	gone     bool
}

// create enters an object in the books, if its parents are open, its limit
// allows it and build succeeds. Build returns the object if the device must
// close it at its own end.
func (d *Device) create(r resource, build func() (io.Closer, error), parents ...*parent) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed.Load() || slices.ContainsFunc(parents, func(p *parent) bool { return p.gone }) {
		return driver.ErrClosed
	}
	if err := driver.CheckLimit(resourceLimits[r].name, resourceLimits[r].max, d.counts[r]+1); err != nil {
		return err
	}
	object, err := build()
	if err != nil {
		return err
	}
	if object != nil {
		d.objects[object] = struct{}{}
	}
	d.counts[r]++
	for _, p := range parents {
		p.children++
	}
	return nil
}

// destroy undoes create.
func (d *Device) destroy(r resource, object io.Closer, parents ...*parent) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.objects, object)
	d.counts[r]--
	for _, p := range parents {
		p.children--
	}
}

// retire marks a parent closed, and reports whether this call did it.
func (d *Device) retire(p *parent) (bool, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if p.gone {
		return false, nil
	}
	if p.children > 0 && !d.closed.Load() {
		return false, driver.ErrBusy
	}
	p.gone = true
	return true, nil
}

// closeObjects closes what the program left open. Regions refuse while windows
// are bound to them, so it takes two rounds.
func (d *Device) closeObjects() {
	for range 2 {
		d.mu.Lock()
		open := slices.Collect(maps.Keys(d.objects))
		d.mu.Unlock()
		for _, object := range open {
			_ = object.Close()
		}
	}
}
