// Package verbenatest gives a Go test two connected software adapters, and
// faults to put between them:
//
//	p := verbenatest.NewPair(t, nil)
//	p.SetFaults(verbena.Faults{Drop: 0.1, Seed: 7})
//	err := p.Client.Conn.Send(t.Context(), []byte("hello"))
//
// A cut link takes about four seconds to fail a request. To be quicker, lower
// Retry.Timeout in Options.Conn.
//
// It needs no hardware and no root, and stays on loopback addresses of its own,
// so tests that use it can run in parallel.
package verbenatest

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/settings"
)

// Options configure a [Pair]. A nil one is all defaults. What it leaves unset
// follows the environment, so VERBENA_LINK, VERBENA_FAULTS, VERBENA_LOG and
// VERBENA_PCAP work on any test.
type Options struct {
	// Link is how the two devices reach each other; shared memory by default.
	Link verbena.Link
	// Faults apply both ways from the moment that the pair is connected.
	Faults verbena.Faults
	// FullSpeed leaves out the fault injector, so that shared memory takes the
	// short cuts that it takes in production. There can then be no faults.
	FullSpeed bool
	// Conn configures both ends. It cannot name CQs, since the devices do not
	// exist yet: use Configure for that.
	Conn verbena.ConnConfig
	// Configure, if set, completes each end's copy of Conn. The end has its Device and PD by then.
	Configure func(end *End, cfg *verbena.ConnConfig)
	// Logger hears from both devices why they refuse packets and requests.
	Logger *slog.Logger
}

// A Pair is two devices with a connection between them.
type Pair struct {
	Client, Server *End

	t testing.TB
}

// An End is one side of a [Pair].
type End struct {
	Device *verbena.Device
	PD     *verbena.PD
	Conn   *verbena.Conn
	// Addr is the device's only address. For a further connection, call
	// PD.Listen(":0") on one end, and dial that listener's Addr from the other.
	Addr netip.Addr

	t testing.TB
}

const connectTimeout = time.Minute

// NewPair returns a connected pair, which closes when the test ends. It fails
// the test if it cannot.
func NewPair(t testing.TB, o *Options) *Pair {
	t.Helper()
	if o == nil {
		o = new(Options)
	}
	if o.FullSpeed && o.Faults != (verbena.Faults{}) {
		t.Fatalf("verbenatest: Options has both FullSpeed and Faults")
	}
	p := &Pair{Client: newEnd(t, o), Server: newEnd(t, o), t: t}
	if err := p.connect(o.connConfig(p.Client), o.connConfig(p.Server)); err != nil {
		t.Fatalf("verbenatest: %v", err)
	}
	if o.Faults != (verbena.Faults{}) {
		p.SetFaults(o.Faults)
	}
	return p
}

func (o *Options) connConfig(e *End) *verbena.ConnConfig {
	cfg := o.Conn
	if o.Configure != nil {
		o.Configure(e, &cfg)
	}
	return &cfg
}

func newEnd(t testing.TB, o *Options) *End {
	t.Helper()
	e := &End{Addr: netip.AddrFrom4([4]byte{127, byte(1 + rand.N(254)), byte(rand.N(256)), byte(1 + rand.N(254))}), t: t}
	open := verbena.Options{Link: o.Link, Addrs: []netip.Addr{e.Addr}, Logger: o.Logger}
	// Open reports a bad environment. Faults from a good one bring the injector with them.
	if env, _ := settings.FromEnv(); !o.FullSpeed && env.Faults == nil {
		open.Faults = new(verbena.Faults)
	}
	var err error
	if e.Device, err = verbena.OpenWith(verbena.Software, open); err != nil {
		t.Fatalf("verbenatest: %v", err)
	}
	t.Cleanup(func() {
		if err := e.Device.Close(); err != nil {
			t.Errorf("verbenatest: %v", err)
		}
	})
	if e.PD, err = e.Device.NewPD(); err != nil {
		t.Fatalf("verbenatest: %v", err)
	}
	return e
}

func (p *Pair) connect(client, server *verbena.ConnConfig) error {
	l, err := p.Server.PD.Listen(":0")
	if err != nil {
		return err
	}
	defer l.Close()
	ctx, cancel := context.WithTimeout(context.Background(), connectTimeout)
	defer cancel()
	accepted := make(chan error, 1)
	go func() {
		var err error
		p.Server.Conn, err = l.Accept(ctx, server)
		accepted <- err
	}()
	if p.Client.Conn, err = p.Client.PD.Dial(ctx, l.Addr().String(), client); err != nil {
		cancel()
	}
	return errors.Join(err, <-accepted)
}

// SetFaults replaces the faults in both directions; the zero value ends them.
// For one direction, call SetFaults on the Device that sends.
func (p *Pair) SetFaults(f verbena.Faults) {
	p.t.Helper()
	// With one seed, both directions would meet the same fate in step.
	back := f
	back.Seed = ^f.Seed
	if err := errors.Join(p.Client.Device.SetFaults(f), p.Server.Device.SetFaults(back)); err != nil {
		p.t.Fatalf("verbenatest: %v", err)
	}
}

// Alloc returns a region of zeros that the peer may read, write and run atomics on.
func (e *End) Alloc(size int) *verbena.Region {
	e.t.Helper()
	r, err := e.PD.Alloc(size, verbena.RemoteRead|verbena.RemoteWrite|verbena.RemoteAtomic)
	if err != nil {
		e.t.Fatalf("verbenatest: %v", err)
	}
	return r
}
