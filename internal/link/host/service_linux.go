package host

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/shm"
)

// A listener claims its port at each address that it covers. So a wildcard is no
// special case for those who look for it, and it covers only the GID table.
type listener struct {
	service link.Service
	claims  map[link.Service]*shm.Name
}

func at(s link.Service, addr netip.Addr) link.Service {
	return link.Service{Space: s.Space, Addr: netip.AddrPortFrom(plain(addr), s.Addr.Port())}
}

func (f *fabric) Listen(s link.Service) (uint16, func(), error) {
	s = at(s, s.Addr.Addr())
	bound := s.Addr.Addr()
	if !isWildcard(bound) {
		if _, err := f.adopt(bound); err != nil {
			return 0, nil, err
		}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	l := &listener{claims: map[link.Service]*shm.Name{}}
	port, err := pickPort(s, func(s link.Service) error {
		l.service = s
		err := f.claimAll(l)
		if err != nil {
			f.releaseAll(l)
		}
		return err
	})
	if err == nil && len(l.claims) == 0 {
		err = fmt.Errorf("%w: the device has no address that %v covers", link.ErrNoRoute, bound)
	}
	if err == nil && f.link != SHM {
		err = f.openPorts(bound)
	}
	if err != nil {
		f.releaseAll(l)
		return 0, nil, err
	}
	f.listeners[l] = struct{}{}
	f.resteer()
	return port, func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.releaseAll(l)
	}, nil
}

// claimAll claims what l covers and lacks, with mu held.
func (f *fabric) claimAll(l *listener) (first error) {
	for _, a := range f.table.addrs() {
		s := at(l.service, a.IP)
		if !a.IP.IsValid() || !covers(l.service.Addr.Addr(), a.IP) || l.claims[s] != nil {
			continue
		}
		name, err := f.node.Claim(topicService(s), shm.PerUser)
		if err == nil {
			l.claims[s] = name
			f.listening.Store(s, nil)
		} else if first == nil {
			first = fmt.Errorf("%v: %w", s.Addr, err)
		}
	}
	return first
}

func (f *fabric) releaseAll(l *listener) {
	for s, name := range l.claims {
		f.listening.Delete(s)
		name.Release()
	}
	clear(l.claims)
	delete(f.listeners, l)
}

// openPorts opens the RoCE port of each address that bound covers, with mu held.
// A wildcard bears with addresses that cannot be bound yet.
func (f *fabric) openPorts(bound netip.Addr) (err error) {
	opened := false
	for _, a := range f.table.addrs() {
		if !a.IP.IsValid() || !covers(bound, a.IP) {
			continue
		}
		if _, err = f.openPort(a); errors.Is(err, link.ErrInUse) {
			return err
		} else if err != nil {
			f.log.Warn("cannot receive at an address", "addr", a.IP, "err", err)
		}
		opened = opened || err == nil
	}
	if opened {
		return nil
	}
	return err
}

// extendWildcards has listeners and datagram QPs follow the table.
func (f *fabric) extendWildcards() {
	f.mu.Lock()
	defer f.mu.Unlock()
	var errs []error
	for l := range f.listeners {
		if errs = append(errs, f.claimAll(l)); f.link != SHM {
			errs = append(errs, f.openPorts(l.service.Addr.Addr()))
		}
	}
	if f.datagrams {
		errs = append(errs, f.openPorts(netip.Addr{}))
	}
	if err := errors.Join(errs...); err != nil {
		f.log.Warn("cannot listen at a new address", "err", err)
	}
}

func (f *fabric) OpenDatagrams() error {
	if f.link == SHM || f.link == Auto && !f.table.fixed {
		return nil
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	err := f.openPorts(netip.Addr{})
	f.datagrams = f.datagrams || err == nil
	return err
}

// Find needs neither to wait nor to cache: the kernel answers in microseconds.
func (f *fabric) Find(ctx context.Context, local netip.Addr, s link.Service, _ bool) (link.Path, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	s = at(s, s.Addr.Addr())
	local, remote := plain(local), s.Addr.Addr()
	if f.link == UDP || !f.table.isLocal(remote) {
		return f.networkPath(local, remote)
	}
	if number, ok := f.node.Owner(topicService(s), shm.PerUser); ok {
		path, err := f.pathToDevice(number, local, remote)
		if !errors.Is(err, shm.ErrGone) && !errors.Is(err, shm.ErrForeign) {
			return path, err
		}
	}
	if f.link == Auto && f.strangerAt(remote) {
		return f.networkPath(local, remote)
	}
	return nil, link.ErrNoListener
}

// pathToDevice is toDevice, except that a device has one path however often it is found.
func (f *fabric) pathToDevice(number int, local, remote netip.Addr) (link.Path, error) {
	r, err := f.toDevice(number, local, remote)
	if err != nil {
		return nil, err
	}
	key := routeKey{local: local, remote: remote, lot: lotCount + uint32(number)}
	if old, ok := f.routes.Get(key); ok && *old.path.Info() == *r.path.Info() {
		return old.path, nil
	}
	f.routes.Set(key, r)
	return r.path, nil
}
