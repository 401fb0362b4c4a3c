package bench

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/stream"
)

// A lane moves messages on one goroutine. A round is lead on the client beside
// follow on the server, and then check on both.
type lane interface {
	// lead works for about pace.time, and returns how many messages it completed in how long.
	lead(ctx context.Context, p pace) (count uint64, took time.Duration, err error)
	follow(ctx context.Context) error
	// check verifies and wipes what the round's messages left on this side.
	check(count uint64) error
}

// A pace says how a round is to go.
type pace struct {
	time time.Duration
	// warmUp goes on until all memory and all connections have been used.
	warmUp  bool
	samples *histogram // of round trips; nil without Spec.Latency
}

// A run is one side of one measurement.
type run struct {
	Spec
	seed  uint64
	dev   *verbena.Device
	pd    *verbena.PD
	lanes []lane
	owned []io.Closer

	// The client has the address to dial, and the server the listener.
	server   netip.AddrPort
	listener *verbena.Listener
	streams  *stream.Listener
}

func newRun(dev *verbena.Device, spec Spec, seed uint64) (*run, error) {
	pd, err := dev.NewPD()
	return &run{Spec: spec, seed: seed, dev: dev, pd: pd}, err
}

func (r *run) leads() bool { return r.server.IsValid() }

// listen prepares the server for the client's lanes, and returns their port.
func (r *run) listen(at netip.Addr) (port uint16, err error) {
	address := netip.AddrPortFrom(at, 0).String()
	if r.Op == OpStream {
		return r.listenStream(address)
	}
	if r.listener, err = r.pd.Listen(address); err != nil {
		return 0, err
	}
	return r.listener.Addr().Port(), nil
}

// open connects the lanes, in the same order on both sides.
func (r *run) open(ctx context.Context) error {
	newLane := r.newFlow
	if r.Op == OpStream {
		newLane = r.newStream
	} else if r.QPs > 0 {
		newLane = r.newSwarm
	}
	for i := range r.Spec.lanes() {
		l, err := newLane(ctx, pattern(r.seed+uint64(i)<<40))
		if err != nil {
			return err
		}
		r.lanes = append(r.lanes, l)
	}
	return nil
}

// connect makes one connection, and swaps the memory that each side opens to the other.
func (r *run) connect(ctx context.Context, cfg verbena.ConnConfig, mine verbena.Remote) (*verbena.QP, verbena.Remote, error) {
	var (
		conn   *verbena.Conn
		theirs verbena.Remote
		err    error
	)
	cfg.Data, _ = mine.MarshalBinary()
	if r.leads() {
		conn, err = r.pd.Dial(ctx, r.server.String(), &cfg)
	} else {
		conn, err = r.listener.Accept(ctx, &cfg)
	}
	if err != nil {
		return nil, theirs, err
	}
	return conn.QP(), theirs, theirs.UnmarshalBinary(conn.Data())
}

// memory returns a region of the kind that the Spec asks for, with its pages in place.
func (r *run) memory(size int, access verbena.Access) (region *verbena.Region, err error) {
	if r.Heap {
		region, err = r.pd.Register(make([]byte, roundUp(size, cacheLine)), access)
	} else {
		region, err = r.pd.Alloc(size, access)
	}
	if err == nil {
		clear(region.Bytes())
	}
	return region, err
}

func (r *run) newCQ(size int) (*verbena.CQ, error) {
	cq, err := r.dev.NewCQ(verbena.CQConfig{Size: size})
	if err == nil {
		r.owned = append(r.owned, cq)
	}
	return cq, err
}

func (r *run) check(counts []uint64) error {
	if len(counts) != len(r.lanes) {
		return errors.New("the client has another number of connections")
	}
	for i, l := range r.lanes {
		if err := l.check(counts[i]); err != nil {
			return err
		}
	}
	return nil
}

func (r *run) footprint() *Footprint {
	return &Footprint{RSSBytes: peakRSS(), PoolBytes: r.dev.PoolStats().Peak}
}

func (r *run) close() {
	for _, c := range slices.Backward(r.owned) {
		c.Close()
	}
	r.pd.Close()
}

// inParallel runs f on n goroutines. The first error cancels the rest, and is the result.
func inParallel(ctx context.Context, n int, f func(ctx context.Context, i int) error) error {
	if n == 1 {
		return f(ctx, 0)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var (
		wg    sync.WaitGroup
		mu    sync.Mutex
		first error
	)
	for i := range n {
		wg.Go(func() {
			if err := f(ctx, i); err != nil {
				mu.Lock()
				defer mu.Unlock()
				first = cmp.Or(first, err)
				cancel()
			}
		})
	}
	wg.Wait()
	return first
}

// A poller busy-polls a CQ, and looks at its context only now and then.
type poller struct {
	cq    *verbena.CQ
	ready [maxBatch]verbena.Completion
	empty uint32
}

// poll returns the completions that are ready. A failed one is an error.
func (p *poller) poll(ctx context.Context) ([]verbena.Completion, error) {
	n, err := p.cq.Poll(p.ready[:])
	if n == 0 {
		if p.empty++; err == nil && p.empty%1024 == 0 {
			err = ctx.Err()
		}
		return nil, err
	}
	done := p.ready[:n]
	for i := range done {
		if done[i].Status != verbena.StatusSuccess {
			return nil, firstCause(done[i:])
		}
	}
	return done, err
}

// firstCause prefers the failure that broke a QP to the flushes that it caused.
func firstCause(done []verbena.Completion) error {
	i := slices.IndexFunc(done, func(c verbena.Completion) bool {
		return c.Status != verbena.StatusSuccess && c.Status != verbena.StatusFlushed
	})
	return done[max(i, 0)].Err()
}
