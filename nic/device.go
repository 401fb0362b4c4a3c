//go:build linux && (amd64 || arm64)

package nic

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A device is one Open of an adapter, and owns what is made through it.
type device struct {
	*adapter
	manager
	onEvent atomic.Pointer[func(driver.Event)]
	// queueIDs numbers the work queues, for completions to name them by.
	queueIDs atomic.Uint32

	// life is held shared by every call that uses a C object off the data path,
	// and exclusively to destroy one. The data path has its objects' own locks.
	life   sync.RWMutex
	closed bool
	// lingering holds the closed address handles that requests still use.
	lingering map[*ah]struct{}

	graph   sync.Mutex
	objects map[*object]struct{}
	counts  [kinds]int
}

// A kind is a sort of object. An object depends only on later kinds.
type kind int

const (
	kindQP kind = iota
	kindAH
	kindSRQ
	kindMW
	kindMR
	kindCQ
	kindPD
	kinds
)

// An object is the life of one C object.
type object struct {
	dev     *device
	kind    kind
	parents []*object
	destroy func() error

	users int // guarded by dev.graph
	// dead is set with dev.life held exclusively.
	dead atomic.Bool
}

func (d *device) limit(k kind) (name string, most int) {
	l := &d.attrs.Limits
	names := [kinds]string{"QPs", "AddressHandles", "SRQs", "Windows", "Regions", "CQs", "PDs"}
	return "Limits." + names[k], [kinds]int{l.QPs, l.AddressHandles, l.SRQs, l.Windows, l.Regions, l.CQs, l.PDs}[k]
}

// use runs f while the objects cannot be destroyed.
func (d *device) use(f func() error, objects ...*object) error {
	d.life.RLock()
	defer d.life.RUnlock()
	if d.closed {
		return driver.ErrClosed
	}
	for _, o := range objects {
		if o.dev != d {
			return driver.Invalid("the object belongs to another device")
		} else if o.dead.Load() {
			return driver.ErrClosed
		}
	}
	return f()
}

// create runs build, and records o as its result, which destroy undoes.
func (d *device) create(o *object, k kind, build, destroy func() error, parents ...*object) error {
	return d.use(func() error {
		d.graph.Lock()
		count := d.counts[k]
		d.graph.Unlock()
		if name, most := d.limit(k); count >= most {
			return driver.CheckLimit(name, most, count+1)
		}
		if err := build(); err != nil {
			return err
		}
		o.dev, o.kind, o.destroy = d, k, destroy
		d.graph.Lock()
		defer d.graph.Unlock()
		d.objects[o] = struct{}{}
		d.counts[k]++
		o.setParents(parents...)
		return nil
	}, parents...)
}

// setParents needs dev.graph.
func (o *object) setParents(parents ...*object) {
	for _, p := range o.parents {
		p.users--
	}
	for _, p := range parents {
		p.users++
	}
	o.parents = parents
}

// Close destroys the object, unless others depend on it.
func (o *object) Close() error {
	o.dev.life.Lock()
	defer o.dev.life.Unlock()
	return o.close()
}

// close needs dev.life exclusively.
func (o *object) close() error {
	if o.dead.Load() {
		return nil
	}
	if o.users > 0 {
		return fmt.Errorf("%w: %d objects depend on it", driver.ErrBusy, o.users)
	}
	if err := o.destroy(); err != nil {
		return err
	}
	o.dead.Store(true)
	d := o.dev
	d.graph.Lock()
	defer d.graph.Unlock()
	delete(d.objects, o)
	d.counts[o.kind]--
	o.setParents()
	return nil
}

func (a *adapter) open() (driver.Device, error) {
	d := &device{adapter: a, objects: map[*object]struct{}{}, lingering: map[*ah]struct{}{}}
	d.manager = manager{dev: d}
	if err := a.subscribe(d); err != nil {
		return nil, err
	}
	return d, nil
}

func (d *device) Attrs() driver.DeviceAttrs { return d.attrs }

func (d *device) Port(port int) (attrs driver.PortAttrs, err error) {
	err = d.use(func() error {
		c, err := d.port(port)
		if err == nil {
			attrs = portAttrs(c)
		}
		return err
	})
	return attrs, err
}

func (d *device) GIDs(port int) (table []driver.GIDEntry, err error) {
	err = d.use(func() error {
		c, err := d.port(port)
		if err == nil {
			table, err = d.gids(port, c)
		}
		return err
	})
	return table, err
}

func (d *device) OnEvent(f func(driver.Event)) { d.onEvent.Store(&f) }

func (d *device) emit(e driver.Event) {
	if f := d.onEvent.Load(); f != nil && *f != nil {
		(*f)(e)
	}
}

func (d *device) Close() error {
	d.shutdown()
	d.life.Lock()
	defer d.life.Unlock()
	if d.closed {
		return nil
	}
	d.closed = true
	var errs []error
	for _, o := range slices.SortedFunc(maps.Keys(d.objects), func(a, b *object) int { return int(a.kind - b.kind) }) {
		errs = append(errs, o.close())
	}
	d.unsubscribe(d)
	return errors.Join(errs...)
}
