package host

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/cache"
	"github.com/verbena-rdma/verbena/internal/link/events"
	"github.com/verbena-rdma/verbena/internal/link/shm"
)

// blockCount is how many blocks of QP numbers there are.
const blockCount = 1 << 24 / link.BlockSize

var (
	errNoBlocks  = errors.New("every block of QP numbers is taken")
	errNeedLinux = fmt.Errorf("reaching another device needs Linux: %w", errors.ErrUnsupported)
)

// alone is the fabric of a device that can reach nothing but itself.
type alone struct {
	*shm.Rings
	sleeper
	table *table
	paths cache.Map[[2]netip.Addr, link.Path]

	mu       sync.Mutex
	blocks   []int // unclaimed
	services []*link.Service
}

func newAlone(cfg Config) (link.Fabric, error) {
	if cfg.Link == UDP {
		return nil, errNeedLinux
	}
	table, err := newTable(cfg)
	if err != nil {
		return nil, err
	}
	set, err := events.New()
	if err != nil {
		return nil, err
	}
	f := &alone{Rings: shm.NewRings(set.Nudge), table: table, blocks: rand.Perm(blockCount - 2)}
	f.events, f.arm, f.disarm = set, f.Arm, f.Disarm
	return f, nil
}

func (f *alone) Addrs() []link.Addr { return f.table.addrs() }

func (f *alone) Source(remote netip.Addr) (link.Addr, error) { return f.table.nearest(plain(remote)) }

func (f *alone) ClaimBlock() (uint32, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.blocks) == 0 {
		return 0, errNoBlocks
	}
	block := uint32(1 + f.blocks[0])
	f.blocks = f.blocks[1:]
	return block, nil
}

func (f *alone) Route(local, remote netip.Addr, _ uint32) (link.Path, error) {
	key := [2]netip.Addr{plain(local), plain(remote)}
	if p, ok := f.paths.Get(key); ok {
		return p, nil
	}
	if !f.table.isLocal(key[1]) && !key[1].IsMulticast() {
		return nil, fmt.Errorf("%w to %v: %w", link.ErrNoRoute, remote, errNeedLinux)
	}
	p, err := f.SelfPath(key[0], key[1])
	if err != nil {
		return nil, err
	}
	return f.paths.Add(key, p), nil
}

func (f *alone) OpenDatagrams() error { return nil }

func (f *alone) Join(_, _ netip.Addr) (func(), error) { return func() {}, nil }

// taken reports whether s overlaps a service that has a listener, with mu held.
func (f *alone) taken(s link.Service) bool {
	return slices.ContainsFunc(f.services, func(o *link.Service) bool {
		a, b := plain(s.Addr.Addr()), plain(o.Addr.Addr())
		return s.Space == o.Space && s.Addr.Port() == o.Addr.Port() && (covers(a, b) || covers(b, a))
	})
}

func (f *alone) Listen(s link.Service) (uint16, func(), error) {
	if addr := plain(s.Addr.Addr()); !isWildcard(addr) {
		if _, _, err := f.table.adopt(addr); err != nil {
			return 0, nil, err
		}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	port, err := pickPort(s, func(try link.Service) error {
		if s = try; f.taken(s) {
			return link.ErrInUse
		}
		return nil
	})
	if err != nil {
		return 0, nil, err
	}
	f.services = append(f.services, &s)
	return port, func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.services = slices.DeleteFunc(f.services, func(o *link.Service) bool { return o == &s })
	}, nil
}

// pickPort claims s, or if it has no port, s with a free one.
func pickPort(s link.Service, claim func(link.Service) error) (port uint16, err error) {
	for range 1000 {
		try := s
		if port = s.Addr.Port(); port == 0 {
			port = randomPort()
			try.Addr = netip.AddrPortFrom(s.Addr.Addr(), port)
		}
		if err = claim(try); try == s || !errors.Is(err, link.ErrInUse) {
			break
		}
	}
	return port, err
}

func (f *alone) Find(_ context.Context, local netip.Addr, s link.Service, _ bool) (link.Path, error) {
	p, err := f.Route(local, s.Addr.Addr(), 0)
	f.mu.Lock()
	defer f.mu.Unlock()
	if err == nil && !f.taken(s) {
		return nil, link.ErrNoListener
	}
	return p, err
}

func (f *alone) Close() error {
	if !f.closed.Swap(true) {
		f.Wake()
		f.Rings.Close()
		f.events.Close()
	}
	return nil
}
