package cm

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link/sim"
	"github.com/verbena-rdma/verbena/internal/mad"
)

func wantErr(t testing.TB, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("got error %v, want %v", got, want)
	}
}

func wantRejected(t testing.TB, err error, reason int) (data []byte) {
	t.Helper()
	rej, ok := errors.AsType[*driver.RejectError](err)
	if !ok || rej.Reason != reason {
		t.Fatalf("got %v, want a rejection with reason %d", err, reason)
	}
	return rej.Data
}

func padded(s string, n int) []byte { return append([]byte(s), make([]byte, n-len(s))...) }

func TestConnectSettlesParameters(t *testing.T) {
	pair(t, sim.Config{}, func(t *testing.T, a, b *node, l driver.Listener) {
		b.mtu = 1024
		accepted := accept(l, driver.ConnParams{Data: []byte("welcome"), ReadDepth: 16, ResponderDepth: 2, RNRRetry: 3})
		x := <-a.dial(t.Context(), driver.ConnParams{Data: []byte("hello"), ReadDepth: 8, ResponderDepth: 4, RetryCount: 5, RNRRetry: 6, Timeout: 12})
		y := <-accepted
		if err := errors.Join(x.err, y.err); err != nil {
			t.Fatal(err)
		}
		checkJoined(t, x.qp, y.qp)
		got := [...]int{x.qp.rtr.PathMTU, int(x.qp.rts.ReadDepth), int(y.qp.rts.ReadDepth),
			int(x.qp.rts.RNRRetry), int(y.qp.rts.RNRRetry), int(y.qp.rts.RetryCount), int(y.qp.rts.Timeout)}
		if want := [...]int{1024, 2, 4, 3, 6, 5, 12}; got != want {
			t.Errorf("settled on %v, want %v", got, want)
		}
		if !bytes.Equal(x.Data(), padded("welcome", driver.MaxAcceptData)) || !bytes.Equal(y.Data(), padded("hello", driver.MaxConnectData)) {
			t.Errorf("private data is %q and %q", x.Data(), y.Data())
		}
		if x.RemoteAddr() != server || y.LocalAddr() != server || x.LocalAddr() != y.RemoteAddr() || y.qp.rtr.Address.GID.Addr() != addrA {
			t.Errorf("addresses are %v-%v and %v-%v", x.LocalAddr(), x.RemoteAddr(), y.LocalAddr(), y.RemoteAddr())
		}
		x.Close()
		x.Close()
		wantErr(t, <-y.ended, driver.ErrDisconnected)
		x.qp.check(t, driver.StateError)
		y.qp.check(t, driver.StateError)
		var late error
		y.OnEnd(func(err error) { late = err })
		wantErr(t, late, driver.ErrDisconnected)
		time.Sleep(time.Second)
		if len(x.ended)+len(y.ended) != 0 {
			t.Error("OnEnd was called for our own Close, or twice")
		}
		a.checkEmpty(t)
		b.checkEmpty(t)
	})
}

func TestEveryMessageMayBeLost(t *testing.T) {
	for _, kind := range []mad.Kind{mad.REQ, mad.REP, mad.RTU, mad.DREQ, mad.DREP} {
		t.Run(kind.String(), func(t *testing.T) {
			pair(t, sim.Config{}, func(t *testing.T, a, b *node, l driver.Listener) {
				a.drop(kind, 5)
				b.drop(kind, 5)
				x, y := connect(t, a, l)
				x.Close()
				wantErr(t, <-y.ended, driver.ErrDisconnected)
				time.Sleep(patience / 2)
				if n := len(a.seen(kind)) + len(b.seen(kind)); n < 6 {
					t.Errorf("sent %d times", n)
				}
				a.checkEmpty(t)
				b.checkEmpty(t)
			})
		})
	}
}

func TestBadNetwork(t *testing.T) {
	for seed := range uint64(20) {
		pair(t, lossy(seed), func(t *testing.T, a, b *node, l driver.Listener) {
			for i := range 30 {
				x, y := connect(t, a, l)
				if i%2 == 0 {
					x, y = y, x
				}
				if x.Close(); i%3 == 0 {
					y.Close() // the DREQs cross
				} else {
					wantErr(t, <-y.ended, driver.ErrDisconnected)
				}
			}
			time.Sleep(patience)
			a.checkEmpty(t)
			b.checkEmpty(t) // also: no copy of a request became a new one
		})
	}
}

func TestLostRTU(t *testing.T) {
	pair(t, sim.Config{}, func(t *testing.T, a, b *node, l driver.Listener) {
		b.drop(mad.RTU, forever)
		accepted := accept(l, wishes)
		x := <-a.dial(t.Context(), wishes)
		b.m.Established(x.qp.rtr.DestQPN)
		checkJoined(t, x.qp, (<-accepted).qp)

		// A dialer that leaves at once may still have delivered something.
		accepted = accept(l, wishes)
		(<-a.dial(t.Context(), wishes)).Close()
		y := <-accepted
		if y.err != nil {
			t.Fatal(y.err)
		}
		wantErr(t, <-y.ended, driver.ErrDisconnected)
		y.qp.check(t, driver.StateError)

		accepted = accept(l, wishes)
		x = <-a.dial(t.Context(), wishes)
		wantErr(t, (<-accepted).err, driver.ErrNoAnswer)
		wantErr(t, <-x.ended, driver.ErrDisconnected)
	})
}

func TestSlowAcceptor(t *testing.T) {
	pair(t, sim.Config{}, func(t *testing.T, a, b *node, l driver.Listener) {
		dialed := a.dial(t.Context(), wishes)
		time.Sleep(5 * time.Minute)
		y := <-accept(l, wishes)
		checkJoined(t, (<-dialed).qp, y.qp)
		if len(a.seen(mad.MRA)) == 0 {
			t.Error("no MRA")
		}
	})
}

func TestSilentPeer(t *testing.T) {
	pair(t, sim.Config{}, func(t *testing.T, a, b *node, l driver.Listener) {
		dialed := a.dial(t.Context(), wishes)
		time.Sleep(time.Minute)
		b.drop(0, forever)
		cut := time.Now()
		x := <-dialed
		wantErr(t, x.err, driver.ErrNoAnswer)
		x.qp.check(t, driver.StateInit)
		if d := time.Since(cut); d < 9*time.Second || d > 11*time.Second {
			t.Errorf("gave up after %v", d)
		}
		time.Sleep(decisionPatience)
		a.checkEmpty(t)
		b.checkEmpty(t)
		if n := len(l.(*listener).queue); n != 0 {
			t.Errorf("%d dead requests are queued", n)
		}
	})
}

func TestRefusals(t *testing.T) {
	pair(t, sim.Config{}, func(t *testing.T, a, b *node, l driver.Listener) {
		a.drop(mad.REJ, 2)
		dialed := a.dial(t.Context(), wishes)
		r := must(l.Next(t.Context()))
		wantErr(t, r.Reject(make([]byte, driver.MaxRejectData+1)), driver.ErrLimit)
		wantErr(t, r.Reject([]byte("busy")), nil)
		wantErr(t, r.Reject(nil), driver.ErrInvalid)
		if data := wantRejected(t, (<-dialed).err, mad.RejectConsumer); !bytes.Equal(data, padded("busy", driver.MaxRejectData)) {
			t.Errorf("rejected with %q", data)
		}
		wantErr(t, (<-a.dial(t.Context(), driver.ConnParams{Data: make([]byte, driver.MaxConnectData+1)})).err, driver.ErrLimit)
		_, err := b.m.Listen(server, 0)
		wantErr(t, err, driver.ErrAddrInUse)

		dialed = a.dial(t.Context(), wishes)
		time.Sleep(time.Second)
		l.Close()
		wantRejected(t, (<-dialed).err, mad.RejectConsumer)
		wantErr(t, (<-accept(l, wishes)).err, driver.ErrClosed)

		wantErr(t, (<-a.dial(t.Context(), wishes)).err, driver.ErrNoListener)
		if n := a.freshFinds.Load(); n != 1 {
			t.Errorf("looked afresh %d times", n)
		}

		b.drop(0, forever)
		dialed = a.dial(t.Context(), wishes)
		synctest.Wait()
		a.m.Unreachable(addrB)
		wantErr(t, (<-dialed).err, driver.ErrNoListener)
		a.checkEmpty(t)
		b.checkEmpty(t)
	})
}

func TestDialerGivesUp(t *testing.T) {
	for _, after := range []time.Duration{firstRepeat / 2, time.Second} { // before and after an MRA
		pair(t, sim.Config{}, func(t *testing.T, a, b *node, l driver.Listener) {
			ctx, cancel := context.WithTimeout(t.Context(), after)
			defer cancel()
			dialed := a.dial(ctx, wishes)
			r := must(l.Next(ctx))
			wantErr(t, (<-dialed).err, context.DeadlineExceeded)
			time.Sleep(time.Second)
			b.checkEmpty(t)
			qp := newQP()
			_, err := r.Accept(t.Context(), qp, wishes)
			wantRejected(t, err, mad.RejectTimeout)
			qp.check(t, driver.StateInit)
		})
	}
}

func TestBacklog(t *testing.T) {
	pair(t, sim.Config{}, func(t *testing.T, a, b *node, l driver.Listener) {
		l.Close()
		l = must(b.m.Listen(netip.AddrPortFrom(netip.IPv6Unspecified(), server.Port()), 2))
		first, second := a.dial(t.Context(), wishes), a.dial(t.Context(), wishes)
		time.Sleep(time.Second)
		before := time.Now()
		wantRejected(t, (<-a.dial(t.Context(), wishes)).err, mad.RejectNoResources)
		if d := time.Since(before); d >= firstRepeat {
			t.Errorf("the refusal took %v", d)
		}
		y, z := accept(l, wishes), accept(l, wishes)
		wantErr(t, errors.Join((<-y).err, (<-z).err, (<-first).err, (<-second).err), nil)
		connect(t, a, l)
	})
}

func TestOnlyThePeerIsHeard(t *testing.T) {
	pair(t, sim.Config{}, func(t *testing.T, a, b *node, l driver.Listener) {
		_, y := connect(t, a, l)
		dreq := b.seen(mad.RTU)[0]
		dreq.Kind, dreq.QPN = mad.DREQ, y.qp.num
		wrongQP, wrongID := dreq, dreq
		wrongQP.QPN++
		wrongID.LocalID++
		b.inject(addrC, dreq)
		b.inject(addrA, wrongQP)
		b.inject(addrA, wrongID)
		b.injectBytes(addrA, make([]byte, mad.Size))
		b.injectBytes(addrA, nil)
		y.qp.check(t, driver.StateRTS)
		if n := b.malformed.Load(); n != 2 {
			t.Errorf("%d malformed packets", n)
		}
		b.inject(addrA, dreq)
		wantErr(t, <-y.ended, driver.ErrDisconnected)
	})
}

func TestReusedCommunicationID(t *testing.T) {
	pair(t, sim.Config{}, func(t *testing.T, a, b *node, l driver.Listener) {
		_, y := connect(t, a, l)
		req := b.seen(mad.REQ)[0]
		b.inject(addrA, req)
		y.qp.check(t, driver.StateRTS)
		req.Transaction++
		b.inject(addrA, req)
		wantErr(t, <-y.ended, driver.ErrPeerLost)
		must(l.Next(t.Context()))
	})
}

func TestPeerLost(t *testing.T) {
	pair(t, sim.Config{}, func(t *testing.T, a, b *node, l driver.Listener) {
		a.processes, b.processes = true, true
		x, y := connect(t, a, l)
		a.drop(0, forever)
		accepted := accept(l, wishes)
		a.dial(t.Context(), wishes)
		time.Sleep(time.Second)
		b.m.PeerLost(b.process(addrC))
		y.qp.check(t, driver.StateRTS)
		b.m.PeerLost(b.process(addrA))
		wantErr(t, <-y.ended, driver.ErrPeerLost)
		wantErr(t, (<-accepted).err, driver.ErrPeerLost)
		y.qp.check(t, driver.StateError)
		b.checkEmpty(t)
		x.Close()
	})
}

func TestFullPath(t *testing.T) {
	pair(t, sim.Config{}, func(t *testing.T, a, b *node, l driver.Listener) {
		dialed := a.dial(t.Context(), wishes)
		r := must(l.Next(t.Context()))
		b.drop(0, forever) // so that only the one REJ can reach the dialer
		b.full.Store(true)
		wantErr(t, r.Reject(nil), nil)
		time.Sleep(time.Second)
		b.full.Store(false)
		wantRejected(t, (<-dialed).err, mad.RejectConsumer)

		b.full.Store(true)
		for range 3 * outboxPerPath {
			b.inject(addrA, mad.Message{Kind: mad.DREQ})
		}
		b.m.mu.Lock()
		if b.m.out.total != outboxPerPath {
			t.Errorf("%d messages are held", b.m.out.total)
		}
		b.m.mu.Unlock()
		time.Sleep(2 * patience)
		b.checkEmpty(t)
	})
}

func TestCloseTellsEveryPeer(t *testing.T) {
	pair(t, sim.Config{}, func(t *testing.T, a, b *node, l driver.Listener) {
		var ends []end
		for range 5 * disconnectWindow {
			_, y := connect(t, a, l)
			ends = append(ends, y)
		}
		dialed := a.dial(t.Context(), wishes)
		time.Sleep(time.Second)
		b.drop(mad.DREQ, 3)
		a.stop()
		for _, y := range ends {
			wantErr(t, <-y.ended, driver.ErrDisconnected)
		}
		wantErr(t, (<-dialed).err, driver.ErrClosed)
		wantErr(t, (<-a.dial(t.Context(), wishes)).err, driver.ErrClosed)
		a.checkEmpty(t)
		b.checkEmpty(t)
	})
}

func TestDisconnectFromSilentPeer(t *testing.T) {
	pair(t, sim.Config{}, func(t *testing.T, a, b *node, l driver.Listener) {
		var ends []end
		for range 5 * disconnectWindow {
			x, _ := connect(t, a, l)
			ends = append(ends, x)
		}
		b.drop(0, forever)
		for _, x := range ends {
			x.Close()
		}
		time.Sleep(patience + time.Second)
		a.checkEmpty(t)
	})
}

// quietQP keeps nothing, so that what a connection holds can be measured.
type quietQP struct{ driver.QP }

func (quietQP) Num() uint32                                 { return 2 }
func (quietQP) Modify(*driver.QPAttrs, driver.QPMask) error { return nil }

// connector returns a function that makes a connection.
func connector(t testing.TB, a *node, l driver.Listener) func() {
	done := make(chan struct{})
	go func() {
		for r, err := l.Next(t.Context()); err == nil; r, err = l.Next(t.Context()) {
			must(r.Accept(t.Context(), quietQP{}, wishes))
			done <- struct{}{}
		}
	}()
	return func() {
		must(a.m.Dial(t.Context(), server, quietQP{}, wishes))
		<-done
	}
}

func TestConnectionsAreSmall(t *testing.T) {
	pair(t, sim.Config{}, func(t *testing.T, a, b *node, l driver.Listener) {
		next := connector(t, a, l)
		heapAfter := func(n int) int {
			for range n {
				next()
			}
			time.Sleep(time.Minute) // lets stopped timers go
			runtime.GC()
			var s runtime.MemStats
			runtime.ReadMemStats(&s)
			return int(s.HeapAlloc)
		}
		const n = 15000
		before, goroutines := heapAfter(10000), runtime.NumGoroutine()
		if each := (heapAfter(n) - before) / n / 2; each > 300 || runtime.NumGoroutine() > goroutines {
			t.Errorf("one end holds %d bytes; goroutines went from %d to %d", each, goroutines, runtime.NumGoroutine())
		} else {
			t.Logf("one end holds %d bytes", each)
		}
	})
}

func BenchmarkConnect(b *testing.B) {
	network := sim.NewNetwork(sim.Config{})
	next := connector(b, newNode(b, network, addrA), must(newNode(b, network, addrB).m.Listen(server, 0)))
	b.ReportAllocs()
	for b.Loop() {
		next()
	}
}
