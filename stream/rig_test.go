package stream

import (
	"context"
	"errors"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/assemble"
	"github.com/verbena-rdma/verbena/internal/bridge"
	"github.com/verbena-rdma/verbena/internal/link/sim"
	"github.com/verbena-rdma/verbena/internal/settings"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func wantErr(t testing.TB, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("got error %v, want %v", got, want)
	}
}

// A rig is a listener, and the means to dial it.
type rig struct {
	client, server Config
	*Listener
}

func newPD(t testing.TB, dev *verbena.Device) *verbena.PD {
	t.Cleanup(func() { wantErr(t, dev.Close(), nil) })
	return must(dev.NewPD())
}

func openAt(t testing.TB, addr netip.Addr, o verbena.Options) *verbena.PD {
	o.Addrs = []netip.Addr{addr}
	return newPD(t, must(verbena.OpenWith(verbena.Software, o)))
}

func newRig(t testing.TB, client, server Config, at netip.Addr) *rig {
	r := &rig{client, server, must(server.Listen(netip.AddrPortFrom(at, 0).String()))}
	t.Cleanup(func() { wantErr(t, r.Close(), nil) })
	return r
}

// links are the ways for two streams to meet.
var links = []struct {
	name, link string
	options    verbena.Options
	window     int
}{
	{"self", "self", verbena.Options{}, 0},
	{"shm", "shm", verbena.Options{Link: verbena.LinkSHM}, 0},
	{"udp", "udp", verbena.Options{Link: verbena.LinkUDP}, 0},
	{"shm-small", "shm", verbena.Options{Link: verbena.LinkSHM}, 5000},
	{"udp-small", "udp", verbena.Options{Link: verbena.LinkUDP}, 5000},
	{"shm-packets", "shm", verbena.Options{Link: verbena.LinkSHM, Faults: &verbena.Faults{}}, 0},
}

func eachLink(t *testing.T, test func(*testing.T, *rig)) {
	for _, l := range links {
		t.Run(l.name, func(t *testing.T) {
			at := testenv.Loopback()
			server := openAt(t, at, l.options)
			client := server
			if l.link != "self" {
				client = openAt(t, testenv.Loopback(), l.options)
			}
			r := newRig(t, Config{PD: client, Window: l.window, keepAlive: time.Hour}, Config{PD: server, keepAlive: time.Hour}, at)
			if a, _ := r.pair(t); string(a.Link()) != l.link {
				t.Fatalf("the link is %q", a.Link())
			}
			test(t, r)
		})
	}
}

// simulate runs a test over a simulated network, in simulated time.
func simulate(t *testing.T, test func(*testing.T, *rig, *sim.Network)) {
	synctest.Test(t, func(t *testing.T) {
		network := sim.NewNetwork(sim.Config{})
		attach := func(addr netip.Addr) Config {
			dev := must(assemble.OpenOn(network.Attach(addr), settings.Settings{}))
			return Config{PD: newPD(t, bridge.NewDevice(dev)), Window: 64 << 10}
		}
		at := netip.MustParseAddr("198.51.100.1")
		test(t, newRig(t, attach(at.Next()), attach(at), at), network)
	})
}

func (r *rig) connect() (a, b *Conn, err error) {
	if a, err = r.client.Dial(context.Background(), r.Addr().String()); err == nil {
		b, err = r.AcceptContext(context.Background())
	}
	return a, b, err
}

func (r *rig) pair(t testing.TB) (a, b *Conn) {
	t.Helper()
	a, b, err := r.connect()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { wantErr(t, errors.Join(a.Abort(), b.Abort()), nil) })
	return a, b
}
