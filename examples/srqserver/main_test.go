package main

import (
	"context"
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/verbenatest"
)

func TestMoreClientsThanBuffers(t *testing.T) {
	for _, link := range []verbena.Link{verbena.LinkSHM, verbena.LinkUDP} {
		t.Run(string(link), func(t *testing.T) {
			p := verbenatest.NewPair(t, &verbenatest.Options{Link: link, FullSpeed: true})
			l, err := p.Server.PD.Listen(netip.AddrPortFrom(p.Server.Addr, 0).String())
			if err != nil {
				t.Fatal(err)
			}
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
			served := make(chan error)
			go func() { served <- serve(ctx, p.Server.PD, l) }()

			// Clients that break the rules, or leave with answers due, cost the server no buffer.
			for i := range 3 * slots {
				conn, err := p.Client.PD.Dial(ctx, l.Addr().String(), &verbena.ConnConfig{MaxMessage: 2 * maxMessage})
				if err != nil {
					t.Fatal(err)
				}
				tooLong := i % 2
				if err := conn.Send(ctx, make([]byte, maxMessage+tooLong)); (err != nil) != (tooLong == 1) {
					t.Errorf("client %d: %v", i, err)
				}
				_ = conn.Close()
			}
			if err := runClients(ctx, p.Client.PD, l.Addr().String(), 3*slots); err != nil {
				t.Error(err)
			}
			cancel()
			if err := <-served; !errors.Is(err, context.Canceled) {
				t.Error(err)
			}
		})
	}
}
