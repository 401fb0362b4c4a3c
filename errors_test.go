package verbena_test

import (
	"context"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena"
)

func TestErrorsSayEachThingOnce(t *testing.T) {
	simulate(t, func(t *testing.T, a, b host) {
		ctx := t.Context()
		client, _ := dial(t, a, b, nil, nil)
		local, readOnly := must(a.Alloc(8, 0)).Span(), must(b.Alloc(8, verbena.RemoteRead)).Remote()
		l := must(b.Listen(":7"))
		rejected := background(func() error { return must(l.Next(ctx)).Reject(nil) })
		for _, c := range []struct {
			err   error
			start string
		}{
			{errOf(a.Listen("7471")), `verbena: listen: invalid argument: "7471" is not an address`},
			{errOf(b.Listen(":7")), "verbena: listen :7: address is in use"},
			{errOf(a.Dial(ctx, " 10.0.0.2:1 ", nil)), "verbena: dial 10.0.0.2:1: nothing listens there"},
			{errOf(a.Dial(ctx, ":1", nil)), "verbena: dial :1 (10.0.0.1): nothing listens there"},
			{errOf(a.Dial(ctx, "10.0.0.2:7", nil)), "verbena: dial 10.0.0.2:7: connection rejected by the listening program"},
			{errOf(a.Dial(ctx, "10.0.0.2:7", &verbena.ConnConfig{MaxMessage: -1})), "verbena: dial 10.0.0.2:7: invalid argument: ConnConfig.MaxMessage"},
			{new(verbena.Remote).UnmarshalBinary(client.Data()), "verbena: unmarshal Remote: invalid argument: unknown version 0, as when the peer sent no"},
			{client.Write(ctx, local, verbena.Remote{}), "verbena: write: invalid argument: write of 8 bytes"},
			{client.Write(ctx, local, readOnly), "verbena: write on QP "},
			{client.Send(ctx, nil), "verbena: send: write on QP "},
		} {
			if c.err == nil || !strings.HasPrefix(c.err.Error(), c.start) {
				t.Errorf("got %v, want %s...", c.err, c.start)
			}
		}
		ok(t, <-rejected)
	})
}

func TestTimeoutsAreSeenAsSuch(t *testing.T) {
	simulate(t, func(t *testing.T, a, b host) {
		if err := errOf(a.Dial(t.Context(), "10.0.0.2:1", nil)); err == nil || os.IsTimeout(err) {
			t.Errorf("a refusal: %v", err)
		}
		ok(t, b.dev.SetFaults(verbena.Faults{Down: true}))
		brief, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		for _, ctx := range []context.Context{brief, t.Context()} {
			if err := errOf(a.Dial(ctx, "10.0.0.2:1", nil)); !os.IsTimeout(err) {
				t.Errorf("not a timeout: %v", err)
			}
		}
	})
}

func TestOpenNamesTheRemedy(t *testing.T) {
	cleanEnvironment(t)
	refused(t, errOf(verbena.Open("mlx5_0")), verbena.ErrNoDevice, "package nic")
	refused(t, errOf(verbena.OpenWith("", verbena.Options{Link: verbena.LinkSelf})), verbena.ErrInvalid, "Options.Link")
	refused(t, errOf(verbena.OpenWith("", verbena.Options{Pool: verbena.PoolConfig{Unit: 1 << 62}})), verbena.ErrInvalid, "Unit")
	t.Setenv("VERBENA_ADDR", "203.0.113.9")
	refused(t, errOf(verbena.Open("")), verbena.ErrInvalid, "VERBENA_ADDR", "not an address of this host")
}

func TestWildcardListenerCanBeDialled(t *testing.T) {
	a, b := loopbackHost(t), loopbackHost(t)
	l := must(b.Listen(":0"))
	if want := netip.AddrPortFrom(b.addr, l.Addr().Port()); l.Addr() != want {
		t.Fatalf("the listener is at %v, not %v", l.Addr(), want)
	}
	accepted := background(func() error { return errOf(l.Accept(t.Context(), nil)) })
	ok(t, errOf(a.Dial(t.Context(), l.Addr().String(), nil)))
	ok(t, <-accepted)
}
