package faults

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/cache"
)

// A Fabric is another fabric with faults. All its paths are lossy, and none
// offers a way around packets.
type Fabric struct {
	link.Fabric
	now     func() time.Duration
	handler link.Handler
	state   atomic.Pointer[state]
	paths   cache.Map[link.Path, *path]
	streams atomic.Uint64

	// A path may not call the Handler, so these wait for Poll or Sleep.
	lost     atomic.Int64
	toldDown atomic.Bool

	due        atomic.Int64 // of the next call of service; written under mu
	mu         sync.Mutex
	holding    []*path       // the paths with packets on their line
	sleepUntil time.Duration // 0 if nobody sleeps
}

type state struct {
	Config
	downAt time.Duration
}

// An Option changes how Wrap works.
type Option func(*Fabric)

// WithClock replaces real time. The clock must not be negative or go back.
func WithClock(now func() time.Duration) Option { return func(f *Fabric) { f.now = now } }

// Wrap returns inner with faults.
func Wrap(inner link.Fabric, cfg Config, options ...Option) *Fabric {
	start := time.Now()
	f := &Fabric{Fabric: inner, now: func() time.Duration { return time.Since(start) }}
	for _, o := range options {
		o(f)
	}
	f.store(cfg)
	f.toldDown.Store(cfg.Down)
	f.due.Store(int64(f.downDue()))
	return f
}

func (f *Fabric) store(cfg Config) {
	s := &state{Config: cfg, downAt: Never}
	if cfg.DownAfter > 0 {
		s.downAt = After(f.now(), cfg.DownAfter)
	}
	f.state.Store(s)
}

// Config returns the faults that were last set.
func (f *Fabric) Config() Config { return f.state.Load().Config }

// Set changes the faults, at any time after Start. It may call the Handler.
func (f *Fabric) Set(cfg Config) {
	f.store(cfg)
	f.service()
}

func (f *Fabric) down() bool {
	s := f.state.Load()
	return s.Down || s.downAt != Never && f.now() >= s.downAt
}

// downDue returns when the Handler is to hear that DownAfter has passed.
func (f *Fabric) downDue() time.Duration {
	if f.toldDown.Load() {
		return Never
	}
	return f.state.Load().downAt
}

// Due returns when Poll next has work of this wrapper's, or Never.
func (f *Fabric) Due() time.Duration { return time.Duration(f.due.Load()) }

// schedule asks for service by due, which is to include p unless that is nil.
func (f *Fabric) schedule(p *path, due time.Duration) {
	f.mu.Lock()
	if p != nil && !p.listed {
		p.listed = true
		f.holding = append(f.holding, p)
	}
	f.due.Store(int64(min(f.Due(), due)))
	wake := due < f.sleepUntil
	if wake {
		f.sleepUntil = 0
	}
	f.mu.Unlock()
	if wake {
		f.Wake()
	}
}

// takeHolding empties the list of paths, which put themselves back if need be.
func (f *Fabric) takeHolding(into []*path) []*path {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, p := range f.holding {
		p.listed = false
	}
	into = append(into, f.holding...)
	f.holding = slices.Delete(f.holding, 0, len(f.holding))
	f.due.Store(int64(Never))
	return into
}

// service sends the packets that are due, and tells the Handler the news.
func (f *Fabric) service() {
	var few [16]*path
	for _, p := range f.takeHolding(few[:0]) {
		p.Begin()
		p.End()
	}
	if down := f.down(); f.toldDown.Swap(down) != down {
		f.handler.AddrsChanged()
	}
	f.schedule(nil, f.downDue())
	if n := f.lost.Swap(0); n > 0 {
		f.handler.Dropped(link.Injected, int(n))
	}
}

func (f *Fabric) serviceIfDue() {
	if due := f.Due(); due != Never && (f.lost.Load() != 0 || f.now() >= due) {
		f.service()
	}
}

// Start implements link.Fabric.
func (f *Fabric) Start(h link.Handler) {
	f.handler = h
	f.Fabric.Start(&handler{h, f})
}

// Poll implements link.Fabric.
func (f *Fabric) Poll() int {
	f.serviceIfDue()
	return f.Fabric.Poll()
}

// Sleep implements link.Fabric. It ends early to send the packets that are held.
func (f *Fabric) Sleep(d time.Duration, forPackets bool) {
	f.serviceIfDue()
	now := f.now()
	f.mu.Lock()
	if due := f.Due(); due != Never && (d < 0 || due-now < d) {
		d = max(due-now, 0)
	}
	if f.sleepUntil = Never; d >= 0 {
		f.sleepUntil = After(now, d)
	}
	f.mu.Unlock()

	f.Fabric.Sleep(d, forPackets)

	f.mu.Lock()
	f.sleepUntil = 0
	f.mu.Unlock()
	f.serviceIfDue()
}

// Close implements link.Fabric. Packets that were only late are sent first.
func (f *Fabric) Close() error {
	for _, p := range f.takeHolding(nil) {
		p.Begin()
		p.now = Never - 1
		p.End()
	}
	return f.Fabric.Close()
}

// Addrs implements link.Fabric.
func (f *Fabric) Addrs() []link.Addr {
	addrs := f.Fabric.Addrs()
	if f.down() {
		addrs = slices.Clone(addrs)
		for i := range addrs {
			addrs[i].Up = false
		}
	}
	return addrs
}

// Source implements link.Fabric.
func (f *Fabric) Source(remote netip.Addr) (link.Addr, error) {
	a, err := f.Fabric.Source(remote)
	a.Up = a.Up && !f.down()
	return a, err
}

// Route implements link.Fabric.
func (f *Fabric) Route(local, remote netip.Addr, qpn uint32) (link.Path, error) {
	return f.wrap(f.Fabric.Route(local, remote, qpn))
}

// Find implements link.Fabric.
func (f *Fabric) Find(ctx context.Context, local netip.Addr, s link.Service, fresh bool) (link.Path, error) {
	return f.wrap(f.Fabric.Find(ctx, local, s, fresh))
}

func (f *Fabric) wrap(inner link.Path, err error) (link.Path, error) {
	if err != nil {
		return nil, err
	}
	if p, ok := f.paths.Get(inner); ok {
		return p, nil
	}
	return f.paths.Add(inner, newPath(f, inner)), nil
}

// A handler stands between the inner fabric and the adapter.
type handler struct {
	link.Handler
	f *Fabric
}

func (h *handler) Deliver(from *link.Source, packets [][]byte) {
	if h.f.down() {
		h.Dropped(link.Injected, len(packets))
		return
	}
	for len(packets) > 0 {
		n := slices.IndexFunc(packets, marked)
		if n < 0 {
			h.Handler.Deliver(from, packets)
			return
		}
		if n > 0 {
			h.Handler.Deliver(from, packets[:n])
		}
		h.Dropped(link.BadICRC, 1)
		packets = packets[n+1:]
	}
}

// Granted ignores the offer, which would let data pass without packets.
func (h *handler) Granted(*link.Source, uint32, *link.Grant) {}

func (h *handler) PeerLost(peer uint64) {
	h.f.paths.DeleteFunc(func(_ link.Path, p *path) bool { return p.info.Peer == peer })
	h.Handler.PeerLost(peer)
}

func (h *handler) Unreachable(remote netip.Addr) {
	if !h.f.down() {
		h.Handler.Unreachable(remote)
	}
}
