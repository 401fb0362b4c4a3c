package mkey

import (
	"errors"
	"fmt"
	"runtime"
	"sync"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/bridge"
	"github.com/verbena-rdma/verbena/internal/mem"
)

// PoolConfig describes a pool.
type PoolConfig struct {
	// Kind is Plain, Crypto or Signature.
	Kind Kind
	// Keys is how many keys the pool has. They are all made at once.
	Keys int
	// Cache is how many idle keys each processor keeps to itself. The default,
	// and the most, is half of the keys shared out evenly, up to 512.
	Cache int
}

// A Pool lends keys of one kind. A PD has at most one pool of each kind, which
// its users share through [Acquire]. It is safe for concurrent use.
type Pool struct {
	id      poolID
	byIndex map[uint32]*Key
	close   func() error
	refs    int // guarded by pools.mu

	// Idle keys are in the caches, one for each processor, or in spare. Locks are
	// taken in that order.
	caches    []shelf
	cacheSize int
	spare     shelf
	closed    bool // set under all those locks
}

type shelf struct {
	mu   sync.Mutex
	keys []*Key
	_    [96]byte // a cache line pair of its own
}

type poolID struct {
	pd   *verbena.PD
	kind Kind
}

var pools = struct {
	mu  sync.Mutex
	all map[poolID]*Pool // nil while it is being made
}{all: map[poolID]*Pool{}}

const maxCache = 512

// NewPool makes pd's pool of a kind. If there is one already, it fails with [ErrPoolExists].
func NewPool(pd *verbena.PD, cfg PoolConfig) (*Pool, error) {
	p := &Pool{id: poolID{pd, cfg.Kind}, byIndex: map[uint32]*Key{}, caches: make([]shelf, runtime.GOMAXPROCS(0))}
	return made(p, "new pool", p.create(cfg))
}

func (p *Pool) create(cfg PoolConfig) error {
	switch {
	case cfg.Kind > Signature:
		return invalid("a pool cannot hold keys of kind %v: make those with New", cfg.Kind)
	case cfg.Keys <= 0:
		return invalid("PoolConfig.Keys is %d, and must be at least 1", cfg.Keys)
	case cfg.Cache < 0:
		return invalid("PoolConfig.Cache is %d, and cannot be negative", cfg.Cache)
	}
	dev, err := openDevice(p.id.pd, cfg.Kind)
	if err != nil {
		return err
	}
	pools.mu.Lock()
	_, exists := pools.all[p.id]
	if !exists {
		pools.all[p.id] = nil
	}
	pools.mu.Unlock()
	if exists {
		return ErrPoolExists
	}

	if p.cacheSize = min(cfg.Keys/2/len(p.caches), maxCache); cfg.Cache != 0 {
		p.cacheSize = min(p.cacheSize, cfg.Cache)
	}
	for range cfg.Keys {
		k, err := newKey(dev, cfg.Kind)
		if err != nil {
			_ = p.destroy()
			return err
		}
		k.pool = p
		k.state.Store(idle)
		p.byIndex[k.index], p.spare.keys = k, append(p.spare.keys, k)
	}
	for i := range p.caches {
		p.caches[i].keys = make([]*Key, 0, p.cacheSize+16) // the excess keeps neighbours off its cache lines
	}
	if p.close, err = dev.adopt("pool", p.destroy); err != nil {
		return err
	}
	pools.mu.Lock()
	defer pools.mu.Unlock()
	if _, open := pools.all[p.id]; open {
		pools.all[p.id] = p
	}
	return nil
}

// Acquire returns pd's pool of a kind, or [ErrNoPool]. The pool cannot be closed
// until each Acquire has had its [Pool.Release].
func Acquire(pd *verbena.PD, kind Kind) (*Pool, error) {
	pools.mu.Lock()
	defer pools.mu.Unlock()
	p := pools.all[poolID{pd, kind}]
	if p == nil {
		return nil, bridge.Error("acquire pool", ErrNoPool)
	}
	p.refs++
	return p, nil
}

// Release undoes one [Acquire]. It never closes the pool.
func (p *Pool) Release() error {
	pools.mu.Lock()
	defer pools.mu.Unlock()
	if p.refs == 0 {
		return bridge.Error("release pool", invalid("more releases than acquisitions"))
	}
	p.refs--
	return nil
}

var errExhausted = bridge.Error("get keys", ErrExhausted)

// Get fills keys with idle keys. If there are too few it takes none, and fails
// with [ErrExhausted].
func (p *Pool) Get(keys []*Key) error {
	c := p.cache()
	c.mu.Lock()
	if short := len(keys) - len(c.keys); short > 0 {
		p.spare.mu.Lock()
		if short <= len(p.spare.keys) {
			p.spare.move(c, short+p.cacheSize/2)
		}
		p.spare.mu.Unlock()
	}
	ok := c.lend(keys)
	c.mu.Unlock()
	if ok {
		return nil
	}

	// The keys may be in the other processors' caches.
	p.gather()
	defer p.unlock()
	switch {
	case p.closed:
		return bridge.Error("get keys", verbena.ErrClosed)
	case !p.spare.lend(keys):
		return errExhausted
	}
	return nil
}

func (p *Pool) cache() *shelf {
	i := mem.Processor()
	if i >= len(p.caches) { // GOMAXPROCS has grown
		i %= len(p.caches)
	}
	return &p.caches[i]
}

// lend fills keys, or does nothing.
func (s *shelf) lend(keys []*Key) bool {
	left := len(s.keys) - len(keys)
	if left < 0 {
		return false
	}
	for i, k := range s.keys[left:] {
		k.state.CompareAndSwap(idle, taken)
		keys[i] = k
	}
	s.keys = s.keys[:left]
	return true
}

// move passes on up to n keys.
func (s *shelf) move(to *shelf, n int) {
	left := max(0, len(s.keys)-n)
	to.keys, s.keys = append(to.keys, s.keys[left:]...), s.keys[:left]
}

// gather takes every lock, and moves all idle keys to spare.
func (p *Pool) gather() {
	for i := range p.caches {
		p.caches[i].mu.Lock()
	}
	p.spare.mu.Lock()
	for i := range p.caches {
		p.caches[i].move(&p.spare, len(p.byIndex))
	}
}

func (p *Pool) unlock() {
	p.spare.mu.Unlock()
	for i := range p.caches {
		p.caches[i].mu.Unlock()
	}
}

// Put resets keys as [Key.Reset] does, so that no peer can reach their buffers,
// and gives them back. If it refuses one, it takes none: a key that is already
// back gives [ErrNotTaken], and one that requests still use [verbena.ErrBusy].
func (p *Pool) Put(keys ...*Key) error {
	configured := false
	for i, k := range keys {
		if err := p.claim(k, &configured); err != nil {
			for _, k := range keys[:i] {
				k.state.CompareAndSwap(idle, taken)
			}
			return bridge.Error("put keys", err)
		}
	}
	if configured {
		resetAll(keys)
	}
	c := p.cache()
	c.mu.Lock()
	if len(keys) == 1 { // spares the usual case a call
		c.keys = append(c.keys, keys[0])
	} else {
		c.keys = append(c.keys, keys...)
	}
	if len(c.keys) > p.cacheSize {
		p.spare.mu.Lock()
		c.move(&p.spare, len(c.keys)-p.cacheSize/2)
		p.spare.mu.Unlock()
	}
	c.mu.Unlock()
	return nil
}

// claim makes a key idle, though it is on no shelf yet.
func (p *Pool) claim(k *Key, configured *bool) (err error) {
	if k == nil || k.pool != p {
		return invalid("a key is not of this pool")
	}
	if k.current.Load() != nil {
		*configured = true
		k.mu.Lock()
		err = k.checkUnused()
		k.mu.Unlock()
	}
	for err == nil && !k.state.CompareAndSwap(taken, idle) {
		err = k.usable()
	}
	return err
}

func resetAll(keys []*Key) {
	for _, k := range keys {
		k.mu.Lock()
		if k.current.Load() != nil {
			_ = k.reset() // fails only if the PD has closed, and the key with it
		}
		k.mu.Unlock()
	}
}

// Lookup returns the pool's key, taken or idle, that has or had the given number:
// that of a span, of a Remote, or of a completion that invalidated it. It
// returns nil if there is none.
func (p *Pool) Lookup(key uint32) *Key { return p.byIndex[key>>8] }

// Close frees the pool and its keys. It fails with [ErrPoolInUse] while the pool
// is acquired or any key is taken. Closing the PD closes the pool regardless.
func (p *Pool) Close() error {
	if err := p.seal(); err != nil {
		return bridge.Error("close pool", err)
	}
	return p.close()
}

// seal stops the pool from being acquired and from lending, if nobody uses it.
func (p *Pool) seal() error {
	pools.mu.Lock()
	defer pools.mu.Unlock()
	p.gather()
	defer p.unlock()
	if p.closed {
		return nil
	}
	if out := len(p.byIndex) - len(p.spare.keys); p.refs != 0 || out != 0 {
		return fmt.Errorf("%w: acquired %d times, with %d keys taken", ErrPoolInUse, p.refs, out)
	}
	p.shut()
	return nil
}

// shut needs every lock.
func (p *Pool) shut() {
	if !p.closed {
		p.closed, p.spare.keys = true, nil
		delete(pools.all, p.id)
	}
}

func (p *Pool) destroy() (err error) {
	pools.mu.Lock()
	p.gather()
	p.shut()
	p.unlock()
	pools.mu.Unlock()
	for _, k := range p.byIndex {
		err = errors.Join(err, k.destroy())
	}
	return err
}
