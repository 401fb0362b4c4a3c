package verbena_test

import (
	"errors"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"

	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/assemble"
	"github.com/verbena-rdma/verbena/internal/bridge"
	"github.com/verbena-rdma/verbena/internal/link/sim"
	"github.com/verbena-rdma/verbena/internal/settings"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const remoteAll = verbena.RemoteRead | verbena.RemoteWrite | verbena.RemoteAtomic

// must ends the test binary on an error, and so can wrap a call with two results.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func ok(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func errOf[T any](_ T, err error) error { return err }

// refused wants err to match cause and to hold each phrase.
func refused(t testing.TB, err, cause error, phrases ...string) {
	t.Helper()
	if !errors.Is(err, cause) {
		t.Fatalf("got %v, want %v", err, cause)
	}
	for _, p := range phrases {
		if !strings.Contains(err.Error(), p) {
			t.Errorf("%q does not say %q", err, p)
		}
	}
}

// A host is a software adapter with one address and a PD.
type host struct {
	*verbena.PD
	dev  *verbena.Device
	addr netip.Addr
}

// simulate runs f with two hosts, in simulated time.
func simulate(t *testing.T, f func(t *testing.T, a, b host)) { simulateOn(t, sim.Config{}, f) }

func simulateOn(t *testing.T, cfg sim.Config, f func(t *testing.T, a, b host)) {
	synctest.Test(t, func(t *testing.T) {
		network := sim.NewNetwork(cfg)
		attach := func(addr netip.Addr) host {
			dev := bridge.NewDevice(must(assemble.OpenOn(network.Attach(addr), settings.Settings{Faults: new(settings.Faults)})))
			t.Cleanup(func() { ok(t, dev.Close()) })
			return host{must(dev.NewPD()), dev, addr}
		}
		f(t, attach(netip.MustParseAddr("10.0.0.1")), attach(netip.MustParseAddr("10.0.0.2")))
	})
}

// loopbackHost opens a device as a program does.
func loopbackHost(t testing.TB) host {
	addr := testenv.Loopback()
	dev := must(verbena.OpenWith("", verbena.Options{Addrs: []netip.Addr{addr}}))
	t.Cleanup(func() { ok(t, dev.Close()) })
	return host{must(dev.NewPD()), dev, addr}
}

// dial connects a to b through the connection manager.
func dial(t *testing.T, a, b host, cfgA, cfgB *verbena.ConnConfig) (client, server *verbena.Conn) {
	l := must(b.Listen(b.addr.String() + ":0"))
	defer l.Close()
	accepted := background(func() (err error) {
		server, err = l.Accept(t.Context(), cfgB)
		return err
	})
	client = must(a.Dial(t.Context(), l.Addr().String(), cfgA))
	ok(t, <-accepted)
	return client, server
}

func background(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return done
}

// newQP makes a QP with a CQ of its own.
func (h host) newQP(cfg verbena.QPConfig) (*verbena.QP, *verbena.CQ) {
	cfg.SendCQ = must(h.dev.NewCQ(verbena.CQConfig{}))
	return must(h.NewQP(cfg)), cfg.SendCQ
}

// connect joins two QPs by hand.
func connect(t testing.TB, a, b *verbena.QP) {
	t.Helper()
	ea, eb := must(a.Endpoint(netip.Addr{})), must(b.Endpoint(netip.Addr{}))
	ok(t, a.Connect(ea, eb, verbena.Retry{}))
	ok(t, b.Connect(eb, ea, verbena.Retry{}))
}

func post(qp *verbena.QP, reqs ...verbena.Request) error { return errOf(qp.Post(reqs)) }

func postRecv(qp *verbena.QP, spans ...verbena.Span) error {
	var recvs []verbena.Receive
	for i, s := range spans {
		recvs = append(recvs, verbena.Receive{ID: uint64(i), Local: s})
	}
	return errOf(qp.PostRecv(recvs))
}

func next(t testing.TB, cq *verbena.CQ) verbena.Completion {
	t.Helper()
	var c [1]verbena.Completion
	ok(t, errOf(cq.Wait(t.Context(), c[:])))
	return c[0]
}
