package rping

import (
	"bytes"
	"errors"
	"testing"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/verbenatest"
)

func newPair(t *testing.T, faults verbena.Faults) *verbenatest.Pair {
	return verbenatest.NewPair(t, &verbenatest.Options{Conn: *ConnConfig(), Faults: faults})
}

func newClient(t *testing.T, p *verbenatest.Pair, size int) *Client {
	c, err := NewClient(p.Client.Conn, size)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestPings(t *testing.T) {
	for _, size := range []int{MinSize, DefaultSize, MaxSize} {
		p := newPair(t, verbena.Faults{Duplicate: 0.05, Reorder: 0.05, Seed: 1})
		c := newClient(t, p, size)
		go func() {
			defer p.Client.Conn.Close()
			for range 10 {
				if _, err := c.Ping(t.Context()); err != nil {
					t.Error(err)
				}
			}
		}()
		if n, err := Serve(t.Context(), p.Server.Conn); n != 10 || err != nil {
			t.Errorf("served %d pings of %d bytes: %v", n, size, err)
		}
	}
}

func TestText(t *testing.T) {
	text := make([]byte, MinSize)
	if compose(text, 50); string(text) != "rdma-ping-50: stuvwxyzABCDEFGHI\x00" {
		t.Errorf("got %q", text)
	}
}

func TestServerThatMovesNothing(t *testing.T) {
	p := newPair(t, verbena.Faults{})
	for range 2 {
		if err := goAhead(t.Context(), p.Server.Conn); err != nil {
			t.Fatal(err)
		}
	}
	if _, err := newClient(t, p, DefaultSize).Ping(t.Context()); !errors.Is(err, ErrMismatch) {
		t.Errorf("got %v", err)
	}
}

func TestBadClients(t *testing.T) {
	for name, c := range map[string]struct {
		message func(verbena.Remote) []byte
		want    error
	}{
		"short message": {func(verbena.Remote) []byte { return []byte("hello") }, ErrProtocol},
		"huge ping":     {func(r verbena.Remote) []byte { r.Len = 1 << 30; return putAdvert(r) }, ErrProtocol},
		"wrong key":     {func(r verbena.Remote) []byte { r.Key++; return putAdvert(r) }, verbena.StatusRemoteAccess},
		"leaves midway": {putAdvert, verbena.ErrDisconnected},
	} {
		t.Run(name, func(t *testing.T) {
			p := newPair(t, verbena.Faults{})
			if err := p.Client.Conn.Send(t.Context(), c.message(p.Client.Alloc(DefaultSize).Remote())); err != nil {
				t.Fatal(err)
			}
			if errors.Is(c.want, verbena.ErrDisconnected) {
				p.Client.Conn.Close()
				<-p.Server.Conn.Done()
			}
			if n, err := Serve(t.Context(), p.Server.Conn); n != 0 || !errors.Is(err, c.want) {
				t.Errorf("served %d: got %v, want %v", n, err, c.want)
			}
		})
	}
}

func FuzzAdvert(f *testing.F) {
	f.Add(putAdvert(verbena.Remote{Addr: 1, Key: 2, Len: 3}))
	f.Fuzz(func(t *testing.T, b []byte) {
		r, err := parseAdvert(b)
		if (err == nil) != (len(b) == advertSize) || err == nil && !bytes.Equal(putAdvert(r), b) {
			t.Errorf("% x gave %+v, %v", b, r, err)
		}
	})
}
