package memmap

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/verbena-rdma/verbena"
)

// A Map knows the keys of all registered memory, for one PD and one set of rights.
type Map struct {
	// table is nil once this handle is closed.
	table  atomic.Pointer[table]
	shared *shared
}

// shared is what the handles of a map have in common. The registry's lock guards it.
type shared struct {
	table   *table
	pd      *verbena.PD
	access  verbena.Access
	hooks   *Hooks
	domain  *Domain
	handles []*Map
}

// Open returns a map of pd with the given rights, and registers every region
// that has been announced. Maps of the same PD and rights share those
// registrations, which last until the last of them is closed. hooks may be nil.
//
// The regions also get [verbena.RelaxedOrdering], and on iWARP, whose reads need
// it, [verbena.RemoteWrite].
func Open(pd *verbena.PD, access verbena.Access, hooks *Hooks) (*Map, error) {
	if pd == nil || access&verbena.ZeroBased != 0 {
		return nil, invalid("a map needs a PD, and cannot be ZeroBased")
	}
	access = effective(access, pd.Device().Attrs().Transport)
	registry.Lock()
	defer registry.Unlock()
	i := slices.IndexFunc(registry.maps, func(s *shared) bool { return s.pd == pd && s.access == access })
	if i < 0 {
		s := &shared{table: new(table), pd: pd, access: access, hooks: hooks.forKeys(), domain: GetDomain(pd)}
		i, registry.maps = len(registry.maps), append(registry.maps, s)
		for _, region := range registry.regions {
			if err := s.add(region); err != nil {
				return nil, errors.Join(err, s.retire())
			}
		}
	}
	s := registry.maps[i]
	if s.hooks != hooks.forKeys() {
		return nil, ErrHooksDiffer
	}
	m := &Map{shared: s}
	m.table.Store(s.table)
	s.handles = append(s.handles, m)
	return m, nil
}

// effective returns the rights that a map's regions really have.
func effective(access verbena.Access, transport string) verbena.Access {
	if transport == "iWARP" {
		access |= verbena.RemoteWrite
	}
	if access&(verbena.RemoteWrite|verbena.RemoteAtomic) != 0 {
		access |= verbena.LocalWrite
	}
	return access | verbena.RelaxedOrdering
}

// Translate returns the span of buf, which must lie within one registered region.
// The span has the local key, and its Remote the remote one. It lasts until the
// region is unregistered or the map's last handle is closed.
//
// Translate takes no lock and allocates nothing, even when it fails.
func (m *Map) Translate(buf []byte) (verbena.Span, error) {
	t := m.table.Load()
	if t == nil {
		return verbena.Span{}, errMapClosed
	}
	if len(buf) == 0 {
		return verbena.Span{}, nil
	}
	addr := addrOf(buf)
	e := t.find(addr)
	if e == nil {
		return verbena.Span{}, ErrNotRegistered
	}
	if uint64(len(buf)) > e.end-addr {
		return t.join(e, addr, len(buf))
	}
	off := int(addr - e.start)
	return e.span.Slice(off, off+len(buf)), nil
}

// join translates a range that runs on from first, which takes a hook's value that all its regions share.
func (t *table) join(first *entry, addr uint64, n int) (verbena.Span, error) {
	for e := first; e.end < addr+uint64(n); {
		if e = t.find(e.end); e == nil || e.region != nil || e.value != first.value {
			return verbena.Span{}, ErrCrossesRegion
		}
	}
	return verbena.KeySpan(uint32(first.value), addr, n), nil
}

// Close gives up this handle. It is safe twice, and on a nil Map.
func (m *Map) Close() error {
	if m == nil {
		return nil
	}
	registry.Lock()
	defer registry.Unlock()
	if m.table.Swap(nil) == nil {
		return nil
	}
	s := m.shared
	if s.handles = slices.DeleteFunc(s.handles, func(h *Map) bool { return h == m }); len(s.handles) > 0 {
		return nil
	}
	return s.retire()
}

func (s *shared) add(region []byte) (err error) {
	e := &entry{start: addrOf(region), end: endOf(region)}
	if s.hooks != nil {
		e.value, err = s.hooks.GetKey(s.pd, region, s.access)
		e.span = verbena.KeySpan(uint32(e.value), e.start, len(region))
	} else if e.region, err = s.pd.Register(region, s.access); err == nil {
		e.span = e.region.Span()
	}
	if err != nil {
		return fmt.Errorf("memmap: register %d bytes at %#x with %s: %w", len(region), e.start, s.pd.Device().Name(), err)
	}
	s.table.set(e.start, e.end, e)
	return nil
}

// remove does nothing for a region that was never added.
func (s *shared) remove(region []byte) error {
	e := s.table.find(addrOf(region))
	if e == nil {
		return nil
	}
	s.table.set(e.start, e.end, nil)
	if e.region != nil {
		return e.region.Close()
	}
	if s.hooks.PutKey != nil {
		s.hooks.PutKey(e.value)
	}
	return nil
}

// retire closes the map's handles, and gives back all that it holds.
func (s *shared) retire() (err error) {
	for _, m := range s.handles {
		m.table.Store(nil)
	}
	registry.maps = slices.DeleteFunc(registry.maps, func(other *shared) bool { return other == s })
	for _, region := range registry.regions {
		err = errors.Join(err, s.remove(region))
	}
	return errors.Join(err, PutDomain(s.domain))
}
