package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

type lineFunc func(string)

func (f lineFunc) Write(p []byte) (int, error) {
	f(string(p))
	return len(p), nil
}

func TestRollCall(t *testing.T) {
	for _, link := range []verbena.Link{verbena.LinkSHM, verbena.LinkUDP} {
		t.Run(string(link), func(t *testing.T) {
			start := func() *node {
				n, err := open(verbena.Options{Link: link, Addrs: []netip.Addr{testenv.Loopback()}})
				if err != nil {
					t.Fatal(err)
				}
				t.Cleanup(func() { _ = n.dev.Close() })
				return n
			}
			group := netip.AddrFrom4([4]byte{239, 74, byte(rand.N(256)), byte(rand.N(256))})
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			var members sync.WaitGroup
			defer members.Wait()
			defer cancel()
			var want, got []string
			for _, name := range []string{"ada", "bob"} {
				n := start()
				want = append(want, fmt.Sprintf("%q at %v\n", name, n.addr))
				members.Go(func() {
					if err := n.answer(ctx, group, name); err != nil {
						t.Error(err)
						cancel()
					}
				})
			}
			err := start().call(ctx, group, lineFunc(func(line string) {
				if got = append(got, line); len(got) == len(want) {
					cancel()
				}
			}))
			if slices.Sort(got); err != nil || !slices.Equal(got, want) {
				t.Errorf("got %q, %v; want %q", got, err, want)
			}
		})
	}
}
