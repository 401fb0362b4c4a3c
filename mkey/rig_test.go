package mkey_test

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"testing"

	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/assemble"
	"github.com/verbena-rdma/verbena/internal/bridge"
	"github.com/verbena-rdma/verbena/internal/link/sim"
	"github.com/verbena-rdma/verbena/internal/settings"
	"github.com/verbena-rdma/verbena/internal/soft"
	"github.com/verbena-rdma/verbena/mkey"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// tb is what testing.TB and rapid.T share.
type tb interface {
	Helper()
	Fatalf(string, ...any)
	Cleanup(func())
}

const readWrite = verbena.RemoteRead | verbena.RemoteWrite

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func errOf[T any](_ T, err error) error { return err }

// is wants err to match every cause, and to be nil if there are none.
func is(t tb, err error, causes ...error) {
	t.Helper()
	if len(causes) == 0 {
		causes = []error{nil}
	}
	for _, cause := range causes {
		if !errors.Is(err, cause) {
			t.Fatalf("got %v, want %v", err, cause)
		}
	}
}

func equal(t tb, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Fatalf("got %d bytes %.24x…, want %d bytes %.24x…", len(got), got, len(want), want)
	}
}

// An end is one side of a connection.
type end struct {
	*verbena.PD
	conn *verbena.Conn
}

// simulated returns a PD of a new device on a network.
func simulated(t tb, network *sim.Network, addr string, adjust ...func(*soft.Config)) *verbena.PD {
	dev := bridge.NewDevice(must(assemble.OpenOn(network.Attach(netip.MustParseAddr(addr)), settings.Settings{}, adjust...)))
	t.Cleanup(func() { is(t, dev.Close()) })
	return must(dev.NewPD())
}

func newPD(t tb, adjust ...func(*soft.Config)) *verbena.PD {
	return simulated(t, sim.NewNetwork(sim.Config{}), "10.0.0.1", adjust...)
}

// connect joins a to b, which may be the same.
func connect(a, b *verbena.PD, cfg func(*verbena.PD) *verbena.ConnConfig) (client, server end) {
	l := must(b.Listen(netip.AddrPortFrom(must(b.Device().GIDs(1))[0].Addr, 0).String()))
	defer l.Close()
	accepted := make(chan *verbena.Conn)
	go func() { accepted <- must(l.Accept(context.Background(), cfg(b))) }()
	return end{a, must(a.Dial(context.Background(), l.Addr().String(), cfg(a)))}, end{b, <-accepted}
}

func defaults(*verbena.PD) *verbena.ConnConfig { return nil }

// loop returns a connection within one PD.
func loop(t tb, adjust ...func(*soft.Config)) end {
	pd := newPD(t, adjust...)
	e, _ := connect(pd, pd, defaults)
	return e
}

func (e end) do(reqs ...verbena.Request) error { return e.conn.Do(context.Background(), reqs...) }

// span registers b, open to peers.
func (e end) span(b []byte) verbena.Span { return must(e.Register(b, readWrite)).Span() }

// spans registers each buffer, closed to peers.
func (e end) spans(buffers ...[]byte) (spans []verbena.Span) {
	for _, b := range buffers {
		spans = append(spans, must(e.Register(b, verbena.LocalWrite)).Span())
	}
	return spans
}

func kindFor(cfg mkey.Config) mkey.Kind {
	switch signs := cfg.CRC != nil || cfg.Blocks != nil; {
	case signs && cfg.XTS != nil:
		return mkey.CryptoAndSignature
	case signs:
		return mkey.Signature
	case cfg.XTS != nil:
		return mkey.Crypto
	}
	return mkey.Plain
}

// configure gives k the configuration, and waits.
func (e end) configure(t tb, k *mkey.Key, cfg mkey.Config) verbena.Span {
	t.Helper()
	request, span, err := k.Configure(cfg)
	is(t, err)
	is(t, e.do(request))
	return span
}

// key makes and configures a key with every right.
func (e end) key(t tb, cfg mkey.Config) (*mkey.Key, verbena.Span) {
	t.Helper()
	k := must(mkey.New(e.PD, kindFor(cfg)))
	cfg.Access = readWrite
	return k, e.configure(t, k, cfg)
}

func read(local verbena.Span, remote verbena.Remote) verbena.Request {
	return verbena.Request{Op: verbena.OpRead, Local: local, Remote: remote}
}

func write(local verbena.Span, remote verbena.Remote) verbena.Request {
	return verbena.Request{Op: verbena.OpWrite, Local: local, Remote: remote}
}

// fetch reads a range of the peer.
func (e end) fetch(t tb, remote verbena.Remote) []byte {
	t.Helper()
	b := make([]byte, remote.Len)
	is(t, e.do(read(e.span(b), remote)))
	return b
}
