package verbena_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/link/sim"
	"github.com/verbena-rdma/verbena/verbenatest"
)

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func receive(t *testing.T, c *verbena.Conn, want string) {
	t.Helper()
	buf := make([]byte, 100)
	if n, err := c.Receive(t.Context(), buf); err != nil || string(buf[:n]) != want {
		t.Fatalf("received %q, %v; want %q", buf[:min(n, len(buf))], err, want)
	}
}

func TestCancelledReceiveLosesNothing(t *testing.T) {
	simulate(t, func(t *testing.T, a, b host) {
		client, server := dial(t, a, b, nil, nil)
		abandoned := make([]byte, 5)
		refused(t, errOf(server.Receive(within(t, time.Second), abandoned)), context.DeadlineExceeded)
		ok(t, client.Send(t.Context(), []byte("hello")))
		n, err := server.Receive(t.Context(), abandoned[:4])
		refused(t, err, io.ErrShortBuffer)
		receive(t, server, "hello")
		if n != 5 || !bytes.Equal(abandoned, make([]byte, 5)) {
			t.Errorf("needed %d bytes; the abandoned buffer holds %q", n, abandoned)
		}
	})
}

func TestCancelledSendSaysWhetherItWillArrive(t *testing.T) {
	simulate(t, func(t *testing.T, a, b host) {
		client, server := dial(t, a, b, nil, &verbena.ConnConfig{QP: verbena.QPConfig{RecvDepth: 1}, Retry: verbena.Retry{RNRDelay: 50 * time.Millisecond}})
		local, target := must(a.Alloc(1, 0)), must(b.Alloc(1, remoteAll))
		ok(t, client.Send(t.Context(), []byte("first")))

		message := []byte("second")
		err := client.Send(within(t, time.Second), message)
		refused(t, err, context.DeadlineExceeded)
		refused(t, err, verbena.ErrInFlight)
		clear(message)
		// Work that would be stuck behind it is not posted, and so cancels cleanly.
		for _, err := range []error{
			client.Send(within(t, time.Second), []byte("never")),
			client.Write(within(t, time.Second), local.Span(), target.Remote()),
		} {
			if !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, verbena.ErrInFlight) {
				t.Errorf("got %v", err)
			}
		}
		receive(t, server, "first")
		receive(t, server, "second")
		ok(t, client.Send(t.Context(), []byte("third")))
		receive(t, server, "third")
	})
}

func TestCancelledRequestReportsItsRealOutcome(t *testing.T) {
	simulate(t, func(t *testing.T, a, b host) {
		client, _ := dial(t, a, b, nil, nil)
		word := must(b.Alloc(8, remoteAll)).Remote()
		ok(t, a.dev.SetFaults(verbena.Faults{Delay: 100 * time.Millisecond}))
		ok(t, errOf(client.FetchAdd(within(t, time.Millisecond), word, 1)))
		refused(t, errOf(client.FetchAdd(within(t, 0), word, 10)), context.DeadlineExceeded)
		if got := must(client.CompareSwap(t.Context(), word, 0, 0)); got != 1 {
			t.Errorf("the word is %d", got)
		}
	})
}

func TestCancelledReadNeverWritesLater(t *testing.T) {
	simulate(t, func(t *testing.T, a, b host) {
		client, _ := dial(t, a, b, nil, nil)
		sink, source := must(a.Alloc(4, verbena.LocalWrite)), must(b.Register([]byte("late"), verbena.RemoteRead))
		ok(t, b.dev.SetFaults(verbena.Faults{Delay: 2 * time.Second}))
		start := time.Now()
		refused(t, client.Read(within(t, time.Millisecond), sink.Span(), source.Remote()), context.DeadlineExceeded, "closed")
		if took := time.Since(start); took > 1100*time.Millisecond {
			t.Errorf("took %v", took)
		}
		copy(sink.Bytes(), "mine")
		time.Sleep(5 * time.Second)
		if got := string(sink.Bytes()); got != "mine" {
			t.Errorf("the buffer holds %q", got)
		}
		refused(t, client.Err(), verbena.ErrClosed, "cancelled")
	})
}

func TestDisconnectComesAfterTheLastMessage(t *testing.T) {
	simulate(t, func(t *testing.T, a, b host) {
		client, server := dial(t, a, b, nil, nil)
		ok(t, errors.Join(client.Send(t.Context(), []byte("bye")), client.Send(t.Context(), nil), server.Err(), client.Close()))
		<-server.Done()
		receive(t, server, "bye")
		receive(t, server, "")
		for range 2 {
			refused(t, errOf(server.Receive(t.Context(), nil)), verbena.ErrDisconnected)
			refused(t, server.Send(t.Context(), nil), verbena.ErrDisconnected)
			refused(t, client.Send(t.Context(), nil), verbena.ErrClosed)
		}
	})
}

func TestFailureEndsBothSidesWithItsCause(t *testing.T) {
	simulate(t, func(t *testing.T, a, b host) {
		client, server := dial(t, a, b, nil, nil)
		receiving := background(func() error { return errOf(client.Receive(t.Context(), nil)) })
		local, readOnly := must(a.Alloc(8, 0)), must(b.Alloc(8, verbena.RemoteRead))
		err := client.Write(t.Context(), local.Span(), readOnly.Remote())
		refused(t, err, verbena.StatusRemoteAccess, "write")
		if e, _ := errors.AsType[*verbena.CompletionError](err); e == nil || e.Kind != verbena.KindWrite || e.QPN != client.QP().Num() {
			t.Errorf("got %#v", e)
		}
		refused(t, <-receiving, verbena.StatusRemoteAccess)
		refused(t, client.Send(t.Context(), nil), verbena.StatusRemoteAccess)
		if _, err := server.Receive(t.Context(), nil); err == nil || server.Err() == nil {
			t.Errorf("the server got %v", err)
		}
	})
}

func TestSilentPeerIsNamedWithinTheRetryBudget(t *testing.T) {
	simulate(t, func(t *testing.T, a, b host) {
		client, server := dial(t, a, b, nil, nil)
		ok(t, errors.Join(server.Send(t.Context(), nil), b.dev.SetFaults(verbena.Faults{Down: true})))
		start := time.Now()
		refused(t, client.Send(t.Context(), nil), verbena.StatusRetriesExceeded, "10.0.0.2", "stopped answering")
		if took := time.Since(start); took < 3*time.Second || took > 6*time.Second {
			t.Errorf("took %v", took)
		}
	})
}

func TestRefusedCallsLeaveTheConnUsable(t *testing.T) {
	simulate(t, func(t *testing.T, a, b host) {
		ctx := t.Context()
		cfg := &verbena.ConnConfig{MaxMessage: 10, QP: verbena.QPConfig{SendDepth: 2}}
		client, server := dial(t, a, b, cfg, cfg)
		local, remote := must(a.Alloc(8, verbena.LocalWrite)), must(b.Alloc(8, remoteAll)).Remote()
		refused(t, client.Send(ctx, make([]byte, 11)), verbena.ErrLimit, "MaxMessage")
		refused(t, client.Read(ctx, local.Span(), remote.Slice(1, 8)), verbena.ErrInvalid, "8 bytes", "Remote.Len is 7")
		refused(t, client.Write(ctx, local.Span(), remote.Slice(8, 16)), verbena.ErrInvalid)
		refused(t, client.Do(ctx, make([]verbena.Request, 3)...), verbena.ErrLimit, "SendDepth")
		refused(t, post(client.QP(), verbena.Request{}), verbena.ErrInvalid, "Conn.Do")
		refused(t, postRecv(client.QP(), local.Span()), verbena.ErrInvalid, "Conn.Receive")

		// Of a batch, what comes before the refused request is done.
		imm := verbena.Request{Op: verbena.OpWriteImm, Imm: 7, Local: local.Span(), Remote: remote}
		refused(t, client.Do(ctx, imm, verbena.Request{Op: 99}), verbena.ErrInvalid)
		if got := must(server.ReceiveCompletion(ctx, nil)); got.Imm != 7 || got.Len != 8 || got.Kind != verbena.KindReceiveWriteImm {
			t.Errorf("got %+v", got)
		}
		ok(t, errors.Join(client.Do(ctx), client.Write(ctx, verbena.Span{}, verbena.Remote{}), client.Send(ctx, []byte("still here"))))
		receive(t, server, "still here")
	})
}

// With no receive posted, no flush would tell such a call of the connection's end.
func TestReceiveWithoutBuffersIsRefused(t *testing.T) {
	simulate(t, func(t *testing.T, a, b host) {
		client, server := dial(t, a, b, &verbena.ConnConfig{QP: verbena.QPConfig{RecvDepth: -1}}, nil)
		ok(t, errors.Join(client.Send(t.Context(), nil), server.Close()))
		refused(t, errOf(client.Receive(within(t, time.Minute), nil)), verbena.ErrInvalid, "RecvDepth")
	})
}

func TestDialOutcomes(t *testing.T) {
	simulate(t, func(t *testing.T, a, b host) {
		ctx := t.Context()
		l := must(b.Listen(" :7471 "))
		refused(t, errOf(a.Dial(ctx, "10.0.0.2:7472", nil)), verbena.ErrNoListener, "10.0.0.2:7472")
		refused(t, errOf(a.Dial(ctx, "10.0.0.3:7471", nil)), verbena.ErrNoAnswer)
		refused(t, errOf(a.Dial(within(t, time.Millisecond), "10.0.0.3:7471", nil)), context.DeadlineExceeded)
		refused(t, errOf(a.Dial(ctx, "10.0.0.2", nil)), verbena.ErrInvalid, "host:7471")
		for _, cfg := range []verbena.ConnConfig{
			{Data: make([]byte, 57)}, {ReadDepth: 256}, {Retry: verbena.Retry{Count: 8}}, {MaxMessage: 1 << 30}, {QP: verbena.QPConfig{SendDepth: 1 << 30}},
		} {
			if _, isLimit := errors.AsType[*verbena.LimitError](errOf(a.Dial(ctx, "10.0.0.2:7471", &cfg))); !isLimit {
				t.Errorf("%+v was not over a limit", cfg)
			}
		}

		dialed := background(func() error { return errOf(a.Dial(ctx, "10.0.0.2:7471", nil)) })
		r := must(l.Next(ctx))
		if r.RemoteAddr().Addr() != a.addr {
			t.Errorf("request from %v", r.RemoteAddr())
		}
		ok(t, r.Reject(nil))
		if err := <-dialed; !errors.Is(err, verbena.ErrRejected) {
			t.Errorf("a rejected dial: %v", err)
		}

		// An Accept that fails does not leave the dialer waiting.
		dialed = background(func() error { return errOf(a.Dial(ctx, "10.0.0.2:7471", nil)) })
		refused(t, errOf(l.Accept(ctx, &verbena.ConnConfig{Prepare: func(*verbena.QP) error { return io.EOF }})), io.EOF)
		refused(t, <-dialed, verbena.ErrRejected)
	})
}

func TestCallerRunsTheQueues(t *testing.T) {
	simulate(t, func(t *testing.T, a, b host) {
		cq, buf := must(b.dev.NewCQ(verbena.CQConfig{})), must(b.Alloc(8, verbena.LocalWrite))
		client, server := dial(t, a, b, nil, &verbena.ConnConfig{
			QP:      verbena.QPConfig{SendCQ: cq, Pooled: true},
			Prepare: func(qp *verbena.QP) error { return postRecv(qp, buf.Span()) },
		})
		refused(t, server.Send(t.Context(), nil), verbena.ErrInvalid)
		refused(t, errOf(server.Receive(t.Context(), nil)), verbena.ErrInvalid)
		ok(t, client.Send(t.Context(), []byte("verbs")))
		if got := next(t, cq); string(buf.Bytes()[:got.Len]) != "verbs" || got.QPN != server.QP().Num() {
			t.Errorf("got %+v", got)
		}
		done := server.Done()
		ok(t, client.Close())
		synctest.Wait()
		<-done
		refused(t, server.Err(), verbena.ErrDisconnected)
	})
}

// The handshake's last message is lost for good, so only the dialer's first one can end Accept.
func TestServerMayAnswerBeforeAcceptReturns(t *testing.T) {
	lossy := sim.Config{Filter: func(p *sim.Packet) bool {
		const attributeID, rtu = 16, 0x14
		return p.DestQP != 1 || binary.BigEndian.Uint16(p.Payload[attributeID:]) != rtu
	}}
	simulateOn(t, lossy, func(t *testing.T, a, b host) {
		l, cq, prepared := must(b.Listen(":7471")), must(b.dev.NewCQ(verbena.CQConfig{})), make(chan *verbena.QP, 1)
		accepted := background(func() error {
			return errOf(l.Accept(t.Context(), &verbena.ConnConfig{QP: verbena.QPConfig{SendCQ: cq}, Prepare: func(qp *verbena.QP) error {
				prepared <- qp
				return postRecv(qp, verbena.Span{})
			}}))
		})
		client, qp := must(a.Dial(t.Context(), "10.0.0.2:7471", nil)), <-prepared
		synctest.Wait()
		if state := must(qp.Query()).State; state != verbena.StateRTS || len(accepted) != 0 {
			t.Errorf("the QP is in %v; Accept has returned: %v", state, len(accepted) != 0)
		}
		ok(t, errors.Join(client.Send(t.Context(), nil), <-accepted))
	})
}

func TestSilentDialerDoesNotHoldUpAccept(t *testing.T) {
	// The first dialer's REQ is its last word.
	var firstID []byte
	stops := sim.Config{Filter: func(p *sim.Packet) bool {
		const attributeID, localID, req = 16, 24, 0x10
		if p.DestQP != 1 || p.From.String() != "10.0.0.1" {
			return true
		}
		id := p.Payload[localID:][:4]
		if firstID == nil && binary.BigEndian.Uint16(p.Payload[attributeID:]) == req {
			firstID = bytes.Clone(id)
			return true
		}
		return !bytes.Equal(id, firstID)
	}}
	simulateOn(t, stops, func(t *testing.T, a, b host) {
		l, start := must(b.Listen(":7471")), time.Now()
		for _, name := range []string{"silent", "sound"} {
			go func() { _, _ = a.Dial(t.Context(), "10.0.0.2:7471", &verbena.ConnConfig{Data: []byte(name)}) }()
			synctest.Wait()
		}
		c := must(l.Accept(t.Context(), nil))
		if took := time.Since(start); !bytes.HasPrefix(c.Data(), []byte("sound")) || took > 3*time.Second {
			t.Errorf("accepted %q after %v", c.Data(), took)
		}
	})
}

func TestConnFromManyGoroutines(t *testing.T) {
	const workers, rounds, size = 8, 100, 3000
	for name, o := range map[string]verbenatest.Options{
		"shm":   {FullSpeed: true},
		"udp":   {Link: verbena.LinkUDP, FullSpeed: true},
		"lossy": {Faults: verbena.Faults{Drop: 0.01, Duplicate: 0.02, Reorder: 0.02, Seed: 1}},
	} {
		t.Run(name, func(t *testing.T) {
			o.Conn.QP.SendDepth = 4
			p, ctx := verbenatest.NewPair(t, &o), t.Context()
			conn, local, remote := p.Client.Conn, p.Client.Alloc(2*workers*size), p.Server.Alloc(8+workers*size).Remote()
			var wg sync.WaitGroup
			var sums sync.Map
			for w := range workers {
				wg.Go(func() {
					out, in := local.Slice(2*w*size, (2*w+1)*size), local.Slice((2*w+1)*size, (2*w+2)*size)
					mine := remote.Slice(8+w*size, 8+(w+1)*size)
					for i := range rounds {
						copy(out.Bytes(), bytes.Repeat([]byte{byte(w), byte(i)}, size/2))
						old, err := conn.FetchAdd(ctx, remote, 1)
						err = errors.Join(err, conn.Write(ctx, out, mine), conn.Read(ctx, in, mine), conn.Send(ctx, fmt.Append(nil, w, i)))
						if _, seen := sums.LoadOrStore(old, true); err != nil || seen || !bytes.Equal(in.Bytes(), out.Bytes()) {
							t.Errorf("worker %d, round %d: sum %d (seen: %v), %v", w, i, old, seen, err)
							_ = conn.Close()
							return
						}
					}
				})
			}
			defer wg.Wait()
			var due [workers]int
			for range workers * rounds {
				buf := make([]byte, 16)
				n, err := p.Server.Conn.Receive(ctx, buf)
				ok(t, err)
				var w, i int
				if must(fmt.Sscan(string(buf[:n]), &w, &i)); i != due[w] {
					t.Errorf("worker %d: got message %d, not %d", w, i, due[w])
				}
				due[w]++
			}
		})
	}
}

// The connection is within one device, so that no link's wake-ups are counted.
func TestConnCallsDoNotAllocate(t *testing.T) {
	h, ctx := loopbackHost(t), t.Context()
	conn, server := dial(t, h, h, nil, nil)
	local, remote := must(h.Alloc(4096, verbena.LocalWrite)).Span(), must(h.Alloc(4096, remoteAll)).Remote()
	buf := make([]byte, 1000)
	if n := testing.AllocsPerRun(200, func() {
		ok(t, conn.Write(ctx, local, remote))
		ok(t, conn.Read(ctx, local, remote))
		must(conn.FetchAdd(ctx, remote, 1))
		ok(t, conn.Send(ctx, buf))
		must(server.Receive(ctx, buf))
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func BenchmarkConnWrite(b *testing.B) {
	p := verbenatest.NewPair(b, &verbenatest.Options{FullSpeed: true})
	local, remote := p.Client.Alloc(8).Span(), p.Server.Alloc(8).Remote()
	for b.Loop() {
		if err := p.Client.Conn.Write(b.Context(), local, remote); err != nil {
			b.Fatal(err)
		}
	}
}

// The acknowledgement that a receiver owes must leave before its goodbye.
