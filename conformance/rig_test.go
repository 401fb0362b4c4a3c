//go:build linux

package conformance

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	v "github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/testenv"
	_ "github.com/verbena-rdma/verbena/nic"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// patience bounds every wait for something that must happen.
const patience = 30 * time.Second

// A target is a kind of device, with the link between two of them.
type target struct {
	name   string
	device string
	link   v.Link
	// path is what QP.Link must say.
	path   string
	addr   netip.Addr // a random loopback address if not set
	faults *v.Faults
}

var targets = sync.OnceValue(func() []target {
	all := []target{
		{name: "self", device: v.Software, link: v.LinkAuto, path: "self"},
		{name: "shm", device: v.Software, link: v.LinkSHM, path: "shm"},
		{name: "udp4", device: v.Software, link: v.LinkUDP, path: "udp"},
		{name: "udp6", device: v.Software, link: v.LinkUDP, path: "udp", addr: netip.IPv6Loopback()},
		{name: "lossy", device: v.Software, link: v.LinkSHM, path: "shm", faults: &v.Faults{Drop: 0.02, Duplicate: 0.02, Reorder: 0.02, Seed: 1}},
	}
	for _, d := range v.Devices() {
		if d.Name != v.Software {
			all = append(all, target{name: d.Name, device: d.Name})
		}
	}
	return all
})

// A rig is one test on one target, with a device for each side.
type rig struct {
	*testing.T
	target
	ctx  context.Context
	a, b *side
	v.DeviceAttrs
	random *rand.ChaCha8
}

// A side is an open device with a PD.
type side struct {
	r    *rig
	dev  *v.Device
	pd   *v.PD
	addr netip.Addr
}

// each runs test on every target. tune may change the software adapter's options.
func each(t *testing.T, test func(*rig), tune ...func(*v.Options)) {
	for _, target := range targets() {
		t.Run(target.name, func(t *testing.T) {
			defer report(t)
			r := &rig{T: t, target: target, random: rand.NewChaCha8([32]byte{1})}
			r.begin()
			if target.addr.Is6() {
				probe, err := net.ListenPacket("udp6", "[::1]:0")
				r.need(err == nil, "IPv6 on the loopback interface")
				_ = probe.Close()
			}
			r.a = r.open(tune...)
			if r.b = r.a; target.path != "self" {
				r.b = r.open(tune...)
			}
			r.DeviceAttrs = r.a.dev.Attrs()
			test(r)
		})
	}
}

func (r *rig) begin() {
	ctx, cancel := context.WithTimeout(r.Context(), 3*patience)
	r.Cleanup(cancel)
	r.ctx = ctx
}

// run is a subtest on the same devices.
func (r *rig) run(name string, test func(*rig)) {
	r.Run(name, func(t *testing.T) {
		defer report(t)
		sub, a, b := *r, *r.a, *r.b
		sub.T, sub.a, sub.b, a.r, b.r = t, &a, &b, &sub, &sub
		sub.begin()
		for len(a.dev.Events())+len(b.dev.Events()) > 0 { // those of earlier subtests
			select {
			case <-a.dev.Events():
			case <-b.dev.Events():
			}
		}
		test(&sub)
	})
}

func (r *rig) open(tune ...func(*v.Options)) *side {
	var o v.Options
	if r.device == v.Software {
		o = v.Options{Link: r.link, Faults: r.faults, Addrs: []netip.Addr{cmp.Or(r.addr, testenv.Loopback())}}
		for _, f := range tune {
			f(&o)
		}
	}
	for _, d := range v.Devices() {
		if d.Name == r.device && !d.Active {
			r.Skipf("needs a usable device: %v", d.Problem)
		}
	}
	s := &side{r: r, dev: must(v.OpenWith(r.device, o))}
	r.Cleanup(func() {
		if err := s.dev.Close(); err != nil {
			r.Errorf("closing the device: %v", err)
		}
	})
	s.pd = must(s.dev.NewPD())
	probe := must(s.pd.NewQP(v.QPConfig{SendCQ: must(s.dev.NewCQ(v.CQConfig{Size: 1})), SendDepth: 1, RecvDepth: 1}))
	s.addr = must(probe.Endpoint(netip.Addr{})).GID
	check(probe.Config().SendCQ.Close())
	return s
}

// withFaults lets a test call SetFaults.
func withFaults(o *v.Options) { o.Faults = cmp.Or(o.Faults, new(v.Faults)) }

// need skips a test for want of a capability.
func (r *rig) need(have bool, capability string) {
	r.Helper()
	if !have {
		r.Skipf("needs %s", capability)
	}
}

// lossless stops the injected faults, for what the protocol does not send twice:
// unreliable messages, and the last word of a responder that fails.
func (r *rig) lossless() {
	if r.faults != nil {
		check(r.a.dev.SetFaults(v.Faults{}))
		check(r.b.dev.SetFaults(v.Faults{}))
	}
}

// rxe reports whether the device is Linux's rxe, and if so logs how that departs
// from the specification.
func (r *rig) rxe(departure string) bool {
	r.Helper()
	if r.Software || r.VendorID != 0xffffff {
		return false
	}
	r.Logf("known exception: on rxe, %s", departure)
	return true
}

// skipRXE ends a test that cannot go on on rxe.
func (r *rig) skipRXE(departure string) {
	r.Helper()
	if r.rxe(departure) {
		r.SkipNow()
	}
}

// pattern returns n bytes that no other call returns.
func (r *rig) pattern(n int) []byte {
	b := make([]byte, n)
	_, _ = r.random.Read(b)
	return b
}

func (r *rig) is(err error, want ...error) {
	r.Helper()
	for _, w := range want {
		if !errors.Is(err, w) {
			r.Fatalf("got error %v, want %v", err, w)
		}
	}
}

// limit checks that err names a limit and gives its value.
func (r *rig) limit(err, cause error, name string, limit int) {
	r.Helper()
	r.is(err, v.ErrLimit, cause)
	if e, ok := errors.AsType[*v.LimitError](err); !ok || e.Limit != limit || e.Asked <= limit || !strings.Contains(err.Error(), name) {
		r.Fatalf("got %v, want a LimitError about %s, which is %d", err, name, limit)
	}
}

func (r *rig) unsupported(err error) {
	r.Helper()
	if e, ok := errors.AsType[*v.UnsupportedError](err); !ok || e.Device != r.a.dev.Name() || e.Feature == "" {
		r.Fatalf("got %v, want an UnsupportedError", err)
	}
}

func (r *rig) same(what string, got, want []byte) {
	r.Helper()
	if len(got) != len(want) {
		r.Fatalf("%s: %d bytes, want %d", what, len(got), len(want))
	}
	if !bytes.Equal(got, want) {
		i := 0
		for got[i] == want[i] {
			i++
		}
		r.Fatalf("%s: byte %d of %d is %#x, want %#x", what, i, len(got), got[i], want[i])
	}
}

func equal[T comparable](r *rig, what string, got, want T) {
	r.Helper()
	if got != want {
		r.Fatalf("%s is %+v, want %+v", what, got, want)
	}
}

func (r *rig) eventually(what string, done func() bool) {
	r.Helper()
	for start := time.Now(); !done(); time.Sleep(time.Millisecond) {
		if time.Since(start) > patience {
			r.Fatalf("waited in vain until %s", what)
		}
	}
}

// settle gives something that must not happen the time to.
func settle() { time.Sleep(20 * time.Millisecond) }

// An unexpected error unwinds a test to report.
type unexpected struct{ error }

func check(err error) {
	if err != nil {
		panic(unexpected{err})
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func failed[T any](_ T, err error) error { return err }

func report(t *testing.T) {
	switch p := recover().(type) {
	case nil:
	case unexpected:
		stack := make([]byte, 4096)
		t.Fatalf("%v\n%s", p.error, stack[:runtime.Stack(stack, false)])
	default:
		panic(p)
	}
}

// together runs functions at once, and waits for them.
func (r *rig) together(fs ...func() error) {
	errs := make([]error, len(fs))
	var wg sync.WaitGroup
	for i, f := range fs {
		wg.Go(func() { errs[i] = f() })
	}
	wg.Wait()
	check(errors.Join(errs...))
}
