//go:build linux && interop

package interop

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"testing"
	"time"

	v "github.com/verbena-rdma/verbena"
)

func (p *peer) listen() *v.Listener {
	l, err := p.pd.Listen(netip.AddrPortFrom(p.mine, 0).String())
	p.ok(err)
	return l
}

// connect has the leader dial.
func (p *peer) connect(retry v.Retry) (c *v.Conn) {
	var err error
	if p.leads {
		c, err = p.pd.Dial(p.ctx, swap(p, ""), &v.ConnConfig{Data: pattern(1, 56), Retry: retry})
		p.ok(err)
		p.same("the listener's data", c.Data(), pattern(2, 196))
	} else {
		l := p.listen()
		swap(p, l.Addr().String())
		c, err = l.Accept(p.ctx, &v.ConnConfig{Data: pattern(2, 196), Retry: retry})
		p.ok(err)
		p.same("the dialer's data", c.Data(), pattern(1, 56))
	}
	if other := swap(p, c.LocalAddr()); other != c.RemoteAddr() || other.Addr() != p.theirs {
		p.Fatalf("the peer is at %v, but seems to be at %v", other, c.RemoteAddr())
	}
	return c
}

// everyOperation has both sides make requests at once.
func (p *peer) everyOperation(c *v.Conn, sizes ...int) {
	seed := func(leads bool, n int) int {
		if leads {
			return n + 100
		}
		return n
	}
	for _, size := range sizes {
		written, readable := p.region(make([]byte, size+1)), p.region(pattern(seed(p.leads, 3), size+1))
		remote := swap(p, [2]v.Remote{written.Remote(), readable.Remote()})
		local := p.region(pattern(seed(p.leads, 4), size+1))
		p.ok(c.Do(p.ctx, v.Request{Op: v.OpWriteImm, Local: local.Slice(0, size), Remote: remote[0], Imm: 0x01020304}))
		got, err := c.ReceiveCompletion(p.ctx, nil)
		if p.ok(err); got.Kind != v.KindReceiveWriteImm || got.Imm != 0x01020304 || got.Len != size {
			p.Fatalf("a write of %d bytes gave %+v", size, got)
		}
		p.same("write", written.Bytes(), append(pattern(seed(!p.leads, 4), size+1)[:size], 0))

		p.ok(c.Read(p.ctx, local.Slice(0, size), remote[1]))
		p.same("read", local.Bytes()[:size], pattern(seed(!p.leads, 3), size+1)[:size])

		size = min(size, 64<<10)
		p.ok(c.Send(p.ctx, pattern(seed(p.leads, 5), size)))
		n, err := c.Receive(p.ctx, local.Bytes())
		p.ok(err)
		p.same("send", local.Bytes()[:n], pattern(seed(!p.leads, 5), size))
	}

	const start, adds = 0x0102030405060708, 40
	word := p.region(binary.NativeEndian.AppendUint64(make([]byte, 0, 16), start))
	remote := swap(p, word.Remote())
	expect := func(want uint64) func(uint64, error) {
		return func(old uint64, err error) {
			if p.ok(err); old != want {
				p.Fatalf("the word was %#x, want %#x", old, want)
			}
		}
	}
	for i := range uint64(adds) {
		expect(start + i)(c.FetchAdd(p.ctx, remote, 1))
	}
	expect(start + adds)(c.CompareSwap(p.ctx, remote, start, 1))
	expect(start + adds)(c.CompareSwap(p.ctx, remote, start+adds, 0xfeed))
	p.sync()
	expect(0xfeed)(binary.NativeEndian.Uint64(word.Bytes()), nil)
}

func TestConnection(t *testing.T) {
	bothWays(t, true, func(p *peer) {
		p.open(v.Options{})
		c := p.connect(v.Retry{})
		p.everyOperation(c, 0, 3, 1024, 2501, 500_001)
		if p.sync(); p.leads {
			p.ok(c.Close())
		} else {
			_, err := c.Receive(p.ctx, nil)
			p.is(err, v.ErrDisconnected)
		}
	})
}

func TestLoss(t *testing.T) {
	bothWays(t, false, func(p *peer) {
		p.open(v.Options{Faults: new(v.Faults)})
		c := p.connect(v.Retry{Timeout: 130 * time.Millisecond})
		if !guest {
			p.ok(p.pd.Device().SetFaults(v.Faults{Drop: 0.01, Duplicate: 0.01, Reorder: 0.01, Seed: 1}))
			p.shell(`nft 'add table inet loss; add chain inet loss in { type filter hook input priority 0; };
				add rule inet loss in udp dport 4791 numgen inc mod 100 50 drop'`)
			defer p.shell("nft delete table inet loss")
		}
		p.everyOperation(c, 2501, 100_000)
		if n, _ := p.pd.Device().Counters(); !guest && (n.Resends == 0 || n.NAKsSent.Sequence+n.Drops.OutOfOrder+n.Drops.Duplicate == 0) {
			p.Errorf("nothing was lost: %+v", n)
		}
	})
}

func TestRefusedConnections(t *testing.T) {
	bothWays(t, false, func(p *peer) {
		p.open(v.Options{})
		if !p.leads {
			l := p.listen()
			swap(p, l.Addr())
			r, err := l.Next(p.ctx)
			p.ok(err)
			p.ok(r.Reject(pattern(1, 148)))
			return
		}
		at := swap(p, netip.AddrPort{})
		_, err := p.pd.Dial(p.ctx, at.String(), nil)
		p.is(err, v.ErrRejected)
		rejection, _ := errors.AsType[*v.RejectError](err)
		p.same("the reason", rejection.Data, pattern(1, 148))
		_, err = p.pd.Dial(p.ctx, netip.AddrPortFrom(at.Addr(), 9).String(), nil)
		p.is(err, v.ErrNoListener)
		if guest { // nothing on the guest's link has this address
			_, err = p.pd.Dial(p.ctx, "192.0.2.77:7471", nil)
			p.is(err, v.ErrNoAnswer)
		}
	})
}

func TestSendWithInvalidate(t *testing.T) {
	bothWays(t, false, func(p *peer) {
		p.open(v.Options{})
		c := p.connect(v.Retry{})
		if p.leads {
			remote, data := swap(p, v.Remote{}), p.region(pattern(1, 3000))
			p.ok(c.Write(p.ctx, data.Span(), remote))
			p.ok(c.Do(p.ctx, v.Request{Op: v.OpSendInvalidate, Local: data.Slice(0, 1500), Remote: remote}))
			p.sync()
			p.is(c.Write(p.ctx, p.region(pattern(2, 3000)).Span(), remote), v.StatusRemoteAccess)
			p.sync()
			return
		}
		m := p.region(make([]byte, 3000))
		w, err := p.pd.NewWindow(v.WindowType2)
		p.ok(err)
		bind, remote, err := w.Bind(m.Span(), v.RemoteWrite)
		p.ok(errors.Join(err, c.Do(p.ctx, bind)))
		swap(p, remote)
		message := make([]byte, 3000)
		got, err := c.ReceiveCompletion(p.ctx, message)
		if p.ok(err); got.Flags != v.HasInvalidated || got.Imm != remote.Key {
			p.Fatalf("got %+v, want key %#x invalidated", got, remote.Key)
		}
		p.same("message", message[:got.Len], pattern(1, 3000)[:1500])
		p.sync()
		p.sync()
		p.same("the window", m.Bytes(), pattern(1, 3000))
	})
}
