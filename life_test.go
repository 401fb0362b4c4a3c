package verbena_test

import (
	"errors"
	"io"
	"math/rand/v2"
	"net/netip"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/bridge"
)

// everything makes one of each object on a, all in use, and blocks callers on them.
func everything(t *testing.T, a, b host) (objects []io.Closer, blocked []<-chan error) {
	ctx := t.Context()
	region := must(a.Alloc(4096, remoteAll|verbena.WindowBind))
	srq := must(a.NewSRQ(verbena.SRQConfig{}))
	must(srq.PostRecv([]verbena.Receive{{Local: region.Span()}}))
	recvCQ := must(a.dev.NewCQ(verbena.CQConfig{}))
	qp, sendCQ := a.newQP(verbena.QPConfig{RecvCQ: recvCQ, SRQ: srq})
	peer, _ := b.newQP(verbena.QPConfig{})
	connect(t, qp, peer)
	window := must(a.NewWindow(verbena.WindowType1))
	bind, _, err := window.Bind(region.Span(), verbena.RemoteRead)
	ok(t, errors.Join(err, post(qp, bind), next(t, sendCQ).Err()))

	ud, udCQ := a.newQP(verbena.QPConfig{Type: verbena.UD})
	ok(t, ud.Activate(verbena.DefaultQKey))
	conn, _ := dial(t, a, b, nil, nil)
	listener := must(a.Listen(":0"))
	objects = []io.Closer{
		a.dev, a.PD, region, srq, recvCQ, sendCQ, qp, window, ud, udCQ, conn, listener,
		must(ud.Join(ctx, netip.MustParseAddr("239.1.2.3"), netip.Addr{})),
		must(ud.Announce(":0", nil)),
		must(a.NewDestination(verbena.Address{GID: b.addr}, 2, 3)),
	}
	blocked = []<-chan error{
		background(func() error { return errOf(recvCQ.Wait(ctx, make([]verbena.Completion, 1))) }),
		background(func() error { return errOf(recvCQ.Wait(ctx, make([]verbena.Completion, 1))) }),
		background(func() error { return errOf(conn.Receive(ctx, nil)) }),
		background(func() error { return errOf(conn.Receive(ctx, nil)) }),
		background(func() error { return errOf(listener.Accept(ctx, nil)) }),
		background(func() error { return errOf(a.Dial(ctx, "10.9.9.9:1", nil)) }),
	}
	synctest.Wait()
	return objects, blocked
}

func TestCloseInAnyOrder(t *testing.T) {
	for seed := range uint64(60) {
		simulate(t, func(t *testing.T, a, b host) {
			objects, blocked := everything(t, a, b)
			// The device's second Close is left to the clean-up: the first sleeps, and a
			// goroutine that waits for it on a mutex would stop simulated time.
			objects = append(objects, objects[1:]...)
			rand.New(rand.NewPCG(seed, 0)).Shuffle(len(objects), func(i, j int) { objects[i], objects[j] = objects[j], objects[i] })
			var wg sync.WaitGroup
			for _, o := range objects {
				wg.Go(func() {
					if err := o.Close(); err != nil {
						t.Errorf("seed %d: %T: %v", seed, o, err)
					}
				})
				// Odd seeds close everything at once.
				if seed%2 == 0 {
					wg.Wait()
				}
			}
			wg.Wait()
			for i, done := range blocked {
				if err := <-done; !errors.Is(err, verbena.ErrClosed) {
					t.Errorf("seed %d: blocked call %d: %v", seed, i, err)
				}
			}
		})
	}
}

func TestClosedParentsRefuseChildren(t *testing.T) {
	simulate(t, func(t *testing.T, a, _ host) {
		qp, cq := a.newQP(verbena.QPConfig{})
		ok(t, cq.Close())
		refused(t, errOf(qp.Query()), verbena.ErrClosed)
		refused(t, errOf(a.NewQP(verbena.QPConfig{SendCQ: cq})), verbena.ErrClosed)
		ok(t, a.dev.Close())
		for _, err := range []error{
			errOf(a.dev.NewPD()), errOf(a.dev.NewCQ(verbena.CQConfig{})), errOf(a.Alloc(1, 0)),
			errOf(a.NewSRQ(verbena.SRQConfig{})), errOf(a.NewWindow(verbena.WindowType2)),
			errOf(a.Listen(":0")), errOf(a.Dial(t.Context(), "10.0.0.2:1", nil)),
		} {
			refused(t, err, verbena.ErrClosed)
		}
		if _, open := <-a.dev.Events(); open {
			t.Error("the events did not end")
		}
	})
}

func TestMakingRacesWithClosing(t *testing.T) {
	simulate(t, func(t *testing.T, a, _ host) {
		for range 100 {
			pd, cq := must(a.dev.NewPD()), must(a.dev.NewCQ(verbena.CQConfig{}))
			var results []<-chan error
			for range 3 {
				results = append(results,
					background(func() error { return errOf(pd.NewQP(verbena.QPConfig{SendCQ: cq})) }),
					background(func() error { return errOf(pd.Alloc(1, 0)) }))
			}
			// The driver would refuse either of these if a child slipped through.
			cqClosed := background(cq.Close)
			ok(t, errors.Join(pd.Close(), <-cqClosed))
			for _, done := range results {
				if err := <-done; err != nil {
					refused(t, err, verbena.ErrClosed)
				}
			}
		}
	})
}

func TestClosedRegionOutlivesItsRequests(t *testing.T) {
	simulate(t, func(t *testing.T, a, b host) {
		qa, cqA := a.newQP(verbena.QPConfig{})
		qb, cqB := b.newQP(verbena.QPConfig{})
		connect(t, qa, qb)
		source, sink := must(a.Alloc(5, verbena.RemoteRead)), must(b.Alloc(5, verbena.LocalWrite))
		copy(source.Bytes(), "hello")
		remote, mr := source.Remote(), bridge.MR(source)

		// The send waits for a receive, with its region closed.
		ok(t, post(qa, verbena.Request{Op: verbena.OpSend, Local: source.Span()}))
		ok(t, source.Close())
		refused(t, post(qa, verbena.Request{Op: verbena.OpSend, Local: source.Span()}), verbena.ErrClosed)
		if source.Bytes() != nil || mr.Bytes() == nil {
			t.Fatal("the memory should be hidden, but still there")
		}
		ok(t, postRecv(qb, sink.Span()))
		ok(t, errors.Join(next(t, cqB).Err(), next(t, cqA).Err()))
		synctest.Wait()
		if got := string(sink.Bytes()); got != "hello" || mr.Bytes() != nil {
			t.Fatalf("got %q; freed: %v", got, mr.Bytes() == nil)
		}
		ok(t, post(qb, verbena.Request{Op: verbena.OpRead, Local: sink.Span(), Remote: remote}))
		refused(t, next(t, cqB).Err(), verbena.StatusRemoteAccess)
	})
}

func TestRegionClosesOnlyTheWindowsStillOverIt(t *testing.T) {
	simulate(t, func(t *testing.T, a, b host) {
		ctx := t.Context()
		client, server := dial(t, a, b, nil, nil)
		sink := must(a.Alloc(4, verbena.LocalWrite))
		for _, typ := range []verbena.WindowType{verbena.WindowType1, verbena.WindowType2} {
			window := must(b.NewWindow(typ))
			for _, unbind := range []bool{true, false} {
				region := must(b.Alloc(16, verbena.WindowBind))
				copy(region.Bytes(), "....open....")
				bind, remote, err := window.Bind(region.Slice(4, 8), verbena.RemoteRead)
				ok(t, errors.Join(err, server.Do(ctx, bind), client.Read(ctx, sink.Span(), remote)))
				if got := string(sink.Bytes()); got != "open" {
					t.Errorf("%v: read %q", typ, got)
				}
				if unbind {
					ok(t, server.Do(ctx, window.Unbind()))
				}
				ok(t, region.Close())
			}
			_, _, err := window.Bind(must(b.Alloc(1, verbena.WindowBind)).Span(), verbena.RemoteRead)
			refused(t, err, verbena.ErrClosed)
		}
	})
}

func TestReregisterMovesARegion(t *testing.T) {
	simulate(t, func(t *testing.T, a, b host) {
		client, _ := dial(t, a, b, nil, nil)
		other := must(b.dev.NewPD())
		region := must(other.Alloc(8, 0))
		refused(t, region.Reregister(nil, verbena.RegionConfig{Buffers: [][]byte{{1}}}), verbena.ErrInvalid, "allocated")
		ok(t, region.Reregister(b.PD, verbena.RegionConfig{Access: remoteAll, Value: "moved"}))
		ok(t, other.Close())
		must(client.FetchAdd(t.Context(), region.Remote(), 5))
		if old := must(client.FetchAdd(t.Context(), region.Remote(), 0)); old != 5 || region.Value() != "moved" {
			t.Errorf("got %d and %v", old, region.Value())
		}
		ok(t, b.Close())
		refused(t, region.Reregister(nil, verbena.RegionConfig{}), verbena.ErrClosed)
	})
}

func TestAdoptedObjectsCloseWithTheirPD(t *testing.T) {
	simulate(t, func(t *testing.T, a, _ host) {
		calls := 0
		count := func() error { calls++; return nil }
		early, late := must(bridge.Adopt(a.PD, count)), must(bridge.Adopt(a.PD, count))
		ok(t, errors.Join(early(), a.Close(), early(), late()))
		if calls != 2 {
			t.Errorf("%d calls", calls)
		}
		refused(t, errOf(bridge.Adopt(a.PD, count)), verbena.ErrClosed)
	})
}
