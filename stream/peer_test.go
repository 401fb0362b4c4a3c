package stream

import (
	"bytes"
	"context"
	"errors"
	"io"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/link/faults"
	"github.com/verbena-rdma/verbena/internal/link/sim"
)

func TestCutLink(t *testing.T) {
	for idle := time.Second; idle < 7*time.Second; idle += 700 * time.Millisecond {
		simulate(t, func(t *testing.T, r *rig, network *sim.Network) {
			a, b := r.pair(t)
			must(a.Write([]byte("last words")))
			time.Sleep(idle)
			network.SetFaults(faults.Config{Down: true})
			cut := time.Now()
			_, err := io.ReadAll(a)
			wantErr(t, err, verbena.StatusRetriesExceeded)
			got, err := io.ReadAll(b)
			wantErr(t, err, verbena.StatusRetriesExceeded)
			if string(got) != "last words" || time.Since(cut) > 15*time.Second {
				t.Errorf("read %q after %v", got, time.Since(cut))
			}
		})
	}
}

func TestCloseReportsLoss(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig, network *sim.Network) {
		a, _ := r.pair(t)
		network.SetFaults(faults.Config{Down: true})
		must(a.Write([]byte("lost")))
		wantErr(t, a.Close(), verbena.StatusRetriesExceeded)
	})
}

func TestIdleStreamIsQuiet(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig, network *sim.Network) {
		a, b := r.pair(t)
		time.Sleep(time.Hour)
		if n := network.Stats().Sent; n > 3600 {
			t.Errorf("%d packets in an hour", n)
		}
		exchange(t, a, b, 1000)
	})
}

func TestListenerIsNoStream(t *testing.T) {
	newer := hello(acceptor, verbena.Remote{})
	newer[len(magic)]++
	simulate(t, func(t *testing.T, r *rig, _ *sim.Network) {
		l := must(r.server.PD.Listen(":7471"))
		for want, answer := range map[string]func(*verbena.ConnRequest){
			"not a stream": func(req *verbena.ConnRequest) { _, _ = req.Accept(t.Context(), &verbena.ConnConfig{Data: req.Data()}) },
			"version 2":    func(req *verbena.ConnRequest) { _ = req.Reject(newer) },
			"of 0 bytes": func(req *verbena.ConnRequest) {
				_, _ = req.Accept(t.Context(), &verbena.ConnConfig{Data: hello(acceptor, verbena.Remote{})})
			},
		} {
			go func() { answer(must(l.Next(t.Context()))) }()
			_, err := r.client.Dial(t.Context(), "198.51.100.1:7471")
			if !errors.Is(err, ErrHandshake) || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want %q", err, want)
			}
		}
	})
}

// rawDial connects with a valid hello, and then says nothing.
func (r *rig) rawDial(ctx context.Context) (*verbena.Conn, error) {
	inbox := must(r.client.PD.Alloc(boardSize+minWindow, verbena.RemoteWrite))
	return r.client.PD.Dial(ctx, r.Addr().String(), &verbena.ConnConfig{Data: hello(dialer, inbox.Remote()), MaxMessage: slotSize})
}

func TestDialersCannotStallTheListener(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig, _ *sim.Network) {
		_, err := r.client.PD.Dial(t.Context(), r.Addr().String(), nil)
		if rej, ok := errors.AsType[*verbena.RejectError](err); !ok || !bytes.HasPrefix(rej.Data, []byte(magic)) {
			t.Errorf("a dialer that is no stream got %v", err)
		}
		start := time.Now()
		var last *verbena.Conn
		for range maxPending + 10 {
			last = must(r.rawDial(t.Context()))
		}
		a, b := r.pair(t)
		if d := time.Since(start); d > time.Second {
			t.Errorf("the listener stalled for %v", d)
		}
		exchange(t, a, b, 1000)
		<-last.Done()
		if d := time.Since(start); d > handshakeTimeout+time.Second {
			t.Errorf("a silent dialer was kept for %v", d)
		}
	})
}

func encode(s status) []byte {
	b := make([]byte, statusSize)
	s.put(b)
	return b
}

func TestFalseNotices(t *testing.T) {
	for name, notices := range map[string][][]byte{
		"sent too much":    {encode(status{sent: minWindow + 1})},
		"read too much":    {encode(status{consumed: 1})},
		"counted too many": {encode(status{notices: 5})},
		"ended too early":  {encode(status{sent: 2}), encode(status{sent: 1, flags: flagFinished})},
		"short":            {[]byte("x")},
		"damaged":          {noise(1, statusSize)},
	} {
		simulate(t, func(t *testing.T, r *rig, _ *sim.Network) {
			raw := must(r.rawDial(t.Context()))
			wantErr(t, raw.Send(t.Context(), encode(status{})), nil)
			c := must(r.Accept())
			defer c.Close()
			for _, n := range notices {
				_ = raw.Send(t.Context(), n) // the disconnection may overtake the ACK
			}
			if got, err := io.ReadAll(c); !errors.Is(err, ErrProtocol) || len(got) > 2 {
				t.Errorf("%s: read %d bytes, then %v", name, len(got), err)
			}
			<-raw.Done()
		})
	}
}

func TestFalseBoard(t *testing.T) {
	eachLink(t, func(t *testing.T, r *rig) {
		a, b := r.pair(t)
		if !b.near {
			return
		}
		// Holding the lock keeps the honest peer from writing the board again.
		a.mu.Lock()
		defer a.mu.Unlock()
		for a.outstanding() > 0 {
			a.reap()
		}
		b.mu.Lock()
		copy(b.board, encode(status{sent: 1 << 40}))
		b.mu.Unlock()
		_, err := b.Read(make([]byte, 1))
		wantErr(t, err, ErrProtocol)
	})
}

func TestHalfWrittenStatusIsRefused(t *testing.T) {
	gen := rapid.Custom(func(t *rapid.T) status {
		w := rapid.SliceOfN(rapid.Uint64(), 5, 5).Draw(t, "words")
		return status{w[0], w[1], w[2], w[3], uint32(w[4]), uint32(w[4] >> 32)}
	})
	rapid.Check(t, func(t *rapid.T) {
		old, next := gen.Draw(t, "old"), gen.Draw(t, "next")
		b := [statusSize]byte(encode(old))
		n := copy(b[:rapid.IntRange(0, statusSize).Draw(t, "written")], encode(next))
		if got, whole := parseStatus(&b); whole && got != old && got != next || n == statusSize && (!whole || got != next) {
			t.Fatalf("parsed %+v, %v", got, whole)
		}
	})
}

func FuzzPeer(f *testing.F) {
	f.Add(hello(dialer, verbena.Remote{Len: 1 << 20}))
	f.Add(append(encode(status{sent: 5, consumed: 7, flags: flagFinished}), encode(status{sent: 6})...))
	f.Fuzz(func(t *testing.T, b []byte) {
		if inbox, err := parseHello(dialer, b); err == nil && (inbox.Len < boardSize+minWindow || inbox.Len > boardSize+maxWindow) {
			t.Errorf("accepted %+v", inbox)
		}
		var peer status
		most := limits{sent: 100, consumed: 100, notices: 3}
		for ; len(b) >= statusSize; b = b[statusSize:] {
			was := peer
			s, _ := parseStatus((*[statusSize]byte)(b))
			err := peer.merge(s, most)
			if err != nil && peer != was || peer.sent < was.sent || peer.sent > most.sent || peer.consumed < was.consumed ||
				peer.consumed > most.consumed || peer.notices < was.notices || peer.notices > most.notices {
				t.Fatalf("%+v and %+v gave %+v, %v", was, s, peer, err)
			}
		}
	})
}
