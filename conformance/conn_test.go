//go:build linux

package conformance

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"testing"
	"time"

	v "github.com/verbena-rdma/verbena"
)

var cardIP = flag.String("ip", "", "an IP address of the card under test, for InfiniBand and iWARP, whose GID tables have none")

// ip returns an address at which the connection manager finds the device.
func (s *side) ip() netip.Addr {
	if *cardIP != "" && !s.r.Software {
		return must(netip.ParseAddr(*cardIP))
	}
	s.r.need(must(s.dev.Port(1)).LinkLayer == v.Ethernet && s.r.Transport != "iWARP" && !s.addr.IsLinkLocalUnicast(),
		"an IP address: give one with -ip")
	return s.addr
}

func (s *side) anyPort() string { return netip.AddrPortFrom(s.ip(), 0).String() }

func (r *rig) connect(l *v.Listener, dial, accept *v.ConnConfig) (client, server *v.Conn) {
	address := netip.AddrPortFrom(r.b.ip(), l.Addr().Port()).String()
	r.together(func() (err error) {
		client, err = r.a.pd.Dial(r.ctx, address, dial)
		return err
	}, func() (err error) {
		ctx, cancel := context.WithTimeout(r.ctx, patience)
		defer cancel()
		server, err = l.Accept(ctx, accept)
		return err
	})
	return client, server
}

func (r *rig) conns() (client, server *v.Conn) {
	cfg := new(v.ConnConfig)
	if r.faults != nil {
		cfg.Retry.Timeout = 30 * time.Millisecond
	}
	return r.connect(must(r.b.pd.Listen(r.b.anyPort())), cfg, cfg)
}

func (r *rig) exchange(from, to *v.Conn, size int) {
	r.Helper()
	want, got := r.pattern(size), make([]byte, size+1)
	check(from.Send(r.ctx, want))
	r.same("message", got[:must(to.Receive(r.ctx, got))], want)
}

func TestDialAndListen(t *testing.T) {
	each(t, func(r *rig) {
		l := must(r.b.pd.Listen(r.b.anyPort()))
		r.is(failed(r.b.pd.Listen(l.Addr().String())), v.ErrAddrInUse)
		hello, welcome := r.pattern(56), r.pattern(196)
		client, server := r.connect(l, &v.ConnConfig{Data: hello, ReadDepth: 4}, &v.ConnConfig{Data: welcome, ReadDepth: 2})
		r.same("the dialer's data", server.Data(), hello)
		r.same("the listener's data", client.Data(), welcome)
		equal(r, "the client's peer", client.RemoteAddr(), l.Addr())
		equal(r, "the server's address", server.LocalAddr(), l.Addr())
		equal(r, "the server's peer", server.RemoteAddr(), client.LocalAddr())
		for c, peer := range map[*v.Conn]*v.Conn{client: server, server: client} {
			q := must(c.QP().Query())
			equal(r, "the state, peer, read depth and MTU",
				[4]int{int(q.State), int(q.DestQPN), q.ReadDepth, q.PathMTU}, [4]int{int(v.StateRTS), int(peer.QP().Num()), 2, r.a.mtu()})
			equal(r, "the link", string(c.QP().Link()), r.path)
		}
		check(l.Close()) // connections outlive their listener
		r.is(failed(l.Next(r.ctx)), v.ErrClosed)
		r.exchange(server, client, 0)
		r.exchange(client, server, 65536)
	})
}

func TestListenOnEveryAddress(t *testing.T) {
	each(t, func(r *rig) {
		client, server := r.connect(must(r.b.pd.Listen(":0")), nil, nil)
		equal(r, "the server's address", server.LocalAddr().Addr(), r.b.ip())
		r.exchange(client, server, 10)
	})
}

func TestBlockingCallsFromManyGoroutines(t *testing.T) {
	each(t, func(r *rig) {
		const workers, rounds, size = 6, 10, 3000
		client, server := r.conns()
		there, counter := r.b.alloc(workers*size, everything), r.b.heap(16, everything)
		clear(counter.Bytes())
		var work []func() error
		for w := range workers {
			out, in, slot := r.a.heap(rounds*size, 0), r.a.heap(size, v.LocalWrite), there.Remote().Slice(w*size, (w+1)*size)
			work = append(work, func() (err error) {
				for i := 0; i < rounds && err == nil; i++ {
					data := out.Slice(i*size, (i+1)*size)
					err = errors.Join(client.Write(r.ctx, data, slot), client.Read(r.ctx, in.Span(), slot), client.Send(r.ctx, []byte{byte(w), byte(i)}))
					if err == nil && !bytes.Equal(in.Bytes(), data.Bytes()) {
						err = errors.New("a read differs from the write before it")
					}
					if r.Features.Atomics {
						err = errors.Join(err, failed(client.FetchAdd(r.ctx, counter.Remote(), 1)))
					}
				}
				return err
			})
		}
		r.together(append(work, func() error {
			var next [workers]byte
			for range workers * rounds {
				var m [2]byte
				if _, err := server.Receive(r.ctx, m[:]); err != nil || m[1] != next[m[0]] {
					return errors.Join(err, fmt.Errorf("got message %v after %v", m, next))
				}
				next[m[0]]++
			}
			return nil
		})...)
		if r.Features.Atomics {
			equal(r, "the counter", must(client.CompareSwap(r.ctx, counter.Remote(), workers*rounds, 7)), workers*rounds)
			equal(r, "the swapped word", word(counter, 0), 7)
		}
	})
}

func TestDisconnect(t *testing.T) {
	each(t, func(r *rig) {
		for _, clientCloses := range []bool{true, false} {
			closer, peer := r.conns()
			if !clientCloses {
				closer, peer = peer, closer
			}
			check(closer.Send(r.ctx, []byte("last words")))
			check(closer.Close())
			buf := make([]byte, 100)
			r.same("the last message", buf[:must(peer.Receive(r.ctx, buf))], []byte("last words"))
			r.is(failed(peer.Receive(r.ctx, buf)), v.ErrDisconnected)
			r.is(peer.Send(r.ctx, buf), v.ErrDisconnected)
			r.is(closer.Send(r.ctx, buf), v.ErrClosed)
			equal(r, "the peer's state", must(peer.QP().Query()).State, v.StateError)
			check(peer.Close())
		}
	})
}

func TestFailedRequestEndsBothSides(t *testing.T) {
	each(t, func(r *rig) {
		r.lossless()
		client, server := r.conns()
		r.is(client.Write(r.ctx, r.a.heap(8, 0).Span(), r.b.heap(8, v.RemoteRead).Remote()), v.StatusRemoteAccess)
		r.is(client.Err(), v.StatusRemoteAccess)
		if _, err := server.Receive(r.ctx, nil); err == nil || r.ctx.Err() != nil || server.Err() == nil {
			r.Errorf("the server's Receive gave %v, and Err %v", err, server.Err())
		}
	})
}

// only checks that a dial failed in one of the three ways, and in neither other.
func (r *rig) only(err, want error) {
	r.Helper()
	for _, cause := range []error{v.ErrNoListener, v.ErrRejected, v.ErrNoAnswer} {
		if errors.Is(err, cause) != errors.Is(want, cause) {
			r.Fatalf("got %v, want just %v", err, want)
		}
	}
}

func TestDialFindsNoListener(t *testing.T) {
	each(t, func(r *rig) {
		l := must(r.b.pd.Listen(r.b.anyPort()))
		must(r.b.pd.Listen(r.b.anyPort())) // keeps the host answering
		check(l.Close())
		r.only(failed(r.a.pd.Dial(r.ctx, l.Addr().String(), nil)), v.ErrNoListener)
		r.limit(failed(r.a.pd.Dial(r.ctx, l.Addr().String(), &v.ConnConfig{Data: make([]byte, 57)})), v.ErrLimit, "Data", 56)
	})
}

func TestDialIsRejected(t *testing.T) {
	each(t, func(r *rig) {
		r.lossless()
		l, why := must(r.b.pd.Listen(r.b.anyPort())), r.pattern(148)
		dialed := make(chan error, 1)
		go func() {
			dialed <- failed(r.a.pd.Dial(r.ctx, l.Addr().String(), &v.ConnConfig{Data: []byte("let me in")}))
		}()
		req := must(l.Next(r.ctx))
		r.same("the dialer's data", bytes.TrimRight(req.Data(), "\x00"), []byte("let me in"))
		r.is(req.Reject(make([]byte, 149)), v.ErrLimit)
		check(req.Reject(why))
		err := <-dialed
		r.only(err, v.ErrRejected)
		rejection, _ := errors.AsType[*v.RejectError](err)
		equal(r, "the reason", rejection.Reason, 28)
		r.same("the listener's data", rejection.Data, why)
		if failed(req.Accept(r.ctx, nil)) == nil {
			r.Error("a rejected request was accepted")
		}
		client, server := r.connect(l, nil, nil)
		r.exchange(client, server, 1)
	})
}

func TestDialMeetsSilence(t *testing.T) {
	t.Parallel() // it only waits
	each(t, func(r *rig) {
		r.need(r.Software, "fault injection, to silence a peer")
		r.need(r.name == "udp4", "a link on which a peer can be silent")
		r.need(!testing.Short(), "the time that the connection manager's retries take")
		l := must(r.b.pd.Listen(r.b.anyPort()))
		check(r.b.dev.SetFaults(v.Faults{Down: true}))
		r.only(failed(r.a.pd.Dial(r.ctx, l.Addr().String(), nil)), v.ErrNoAnswer)
	}, withFaults)
}

func TestDialCanBeCancelled(t *testing.T) {
	each(t, func(r *rig) {
		l := must(r.b.pd.Listen(r.b.anyPort()))
		ctx, cancel := context.WithCancel(r.ctx)
		defer cancel()
		dialed := make(chan error, 1)
		go func() { dialed <- failed(r.a.pd.Dial(ctx, l.Addr().String(), nil)) }()
		req := must(l.Next(r.ctx))
		cancel()
		r.is(<-dialed, context.Canceled)
		if failed(req.Accept(r.ctx, nil)) == nil {
			r.Error("a dialer that had left was accepted")
		}
		r.is(failed(l.Next(ctx)), context.Canceled)
	})
}

func TestDisconnectFlushesTheCallersQueues(t *testing.T) {
	each(t, func(r *rig) {
		r.lossless()
		cq := must(r.a.dev.NewCQ(v.CQConfig{}))
		client, server := r.connect(must(r.b.pd.Listen(r.b.anyPort())), &v.ConnConfig{QP: v.QPConfig{SendCQ: cq}}, nil)
		must(client.QP().PostRecv([]v.Receive{{Local: r.a.heap(8, v.LocalWrite).Span()}}))
		check(client.QP().Conn().Disconnect())
		r.is(r.next(cq).Err(), v.StatusFlushed)
		r.is(client.Err(), v.ErrClosed)
		r.is(failed(server.Receive(r.ctx, nil)), v.ErrDisconnected)
	})
}

func TestSendSucceedsIfTheReceiverClosesAtOnce(t *testing.T) {
	each(t, func(r *rig) {
		r.lossless()
		r.need(r.Software, "a promise that the acknowledgement leaves before the receive completes")
		l, cfg := must(r.b.pd.Listen(r.b.anyPort())), &v.ConnConfig{MaxMessage: 1}
		for range 100 {
			client, server := r.connect(l, cfg, cfg)
			r.together(
				func() error { return errors.Join(failed(server.Receive(r.ctx, nil)), server.Close()) },
				func() error { return client.Send(r.ctx, nil) },
			)
			check(client.Close())
		}
	})
}
