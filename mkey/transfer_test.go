package mkey_test

import (
	"context"
	"runtime"
	"testing"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/link/faults"
	"github.com/verbena-rdma/verbena/internal/link/sim"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/internal/testenv/keyref"
	"github.com/verbena-rdma/verbena/mkey"
	"github.com/verbena-rdma/verbena/verbenatest"
)

func fieldFor(d mlx5.SigDomain) mkey.Field {
	if !d.Signed() {
		return mkey.Field{}
	}
	return mkey.Field{
		Type: map[mlx5.SigType]mkey.FieldType{
			mlx5.BlockCRC32: mkey.CRC32, mlx5.BlockCRC32C: mkey.CRC32C, mlx5.BlockCRC64: mkey.CRC64,
			mlx5.BlockT10DIF: mkey.T10DIF, mlx5.BlockT10DIFIP: mkey.T10DIFIP,
		}[d.Type],
		BlockSize: int(d.BlockSize), Seed: seed(d.Seed != 0),
		AppTag: d.AppTag, RefTag: d.RefTag, FixedRefTag: d.Type.IsDIF() && !d.IncrementRef,
	}
}

// configFor says a case of the reference model in this package's words.
func (e end) configFor(c *keyref.Case, l keyref.Layout, buf []byte) (cfg mkey.Config) {
	all := e.spans(buf)[0]
	for _, p := range l.Pieces {
		if l.Rounds == 1 {
			cfg.Spans = append(cfg.Spans, all.Slice(p.Offset, p.Offset+p.Len))
		} else {
			cfg.Strides, cfg.Rounds = append(cfg.Strides, mkey.Stride{Span: all.Slice(p.Offset, l.Size), Len: p.Len, Skip: p.Step - p.Len}), l.Rounds
		}
	}
	switch s := c.Signature; {
	case s.Wire.Type == mlx5.TransactionCRC32C:
		cfg.CRC = &mkey.CRC{Seed: seed(s.Wire.Seed != 0)}
	case s.Memory.Type == mlx5.TransactionCRC32C:
		cfg.CRC = &mkey.CRC{Side: mkey.Memory, Seed: seed(s.Memory.Seed != 0)}
	case c.HasSignature:
		cfg.Blocks = &mkey.Blocks{Wire: fieldFor(s.Wire), Memory: fieldFor(s.Memory)}
	}
	if c.HasCrypto {
		cfg.XTS = &mkey.XTS{
			DEK: must(mkey.NewDEK(e.PD, c.Key, nil)), BlockSize: int(c.Crypto.BlockSize),
			Encrypted: [...]mkey.Side{mkey.Wire, mkey.Memory}[c.Crypto.Order%2], SignatureInside: c.Crypto.Order < 2,
		}
		cfg.XTS.Tweak, cfg.XTS.TweakHigh = mlx5.ParseTweak(c.Crypto.Tweak, false)
	}
	return cfg
}

// transfers moves a random case in and out of a key of a, in every way that a
// key can be named.
func transfers(t *rapid.T, a, b end) {
	c := keyref.Draw(t)
	l := keyref.DrawLayout(t, len(c.Memory))
	buf, plain := make([]byte, l.Size), b.span(make([]byte, len(c.Wire)))
	k, span := a.key(t, a.configFor(c, l, buf))
	send := func(from, to end, src, dst verbena.Span) error {
		must(to.conn.QP().PostRecv([]verbena.Receive{{Local: dst}}))
		is(t, from.do(verbena.Request{Op: verbena.OpSend, Local: src}))
		var done [1]verbena.Completion
		must(to.conn.QP().Config().RecvCQ.Wait(context.Background(), done[:]))
		return done[0].Err()
	}

	for _, in := range []func() error{
		func() error { return a.do(read(span, plain.Remote())) },
		func() error { return b.do(write(plain, span.Remote())) },
		func() error { return send(b, a, plain, span) },
	} {
		clear(buf)
		copy(plain.Bytes(), c.Wire)
		is(t, in())
		equal(t, buf, l.Scatter(c.Memory))
	}
	for _, out := range []func(span, plain verbena.Span) error{
		func(span, plain verbena.Span) error { return a.do(write(span, plain.Remote())) },
		func(span, plain verbena.Span) error { return b.do(read(plain, span.Remote())) },
		func(span, plain verbena.Span) error { return send(a, b, span, plain) },
	} {
		from := rapid.OneOf(rapid.Just(0), rapid.IntRange(0, len(c.Wire)-1)).Draw(t, "offset")
		if c.HasCrypto {
			from &^= 15
		}
		clear(plain.Bytes())
		is(t, out(span.Slice(from, len(c.Wire)), plain.Slice(from, len(c.Wire))))
		equal(t, plain.Bytes()[from:], c.Wire[from:])
	}
	is(t, k.Check())

	// A peer's bad signature is known by the time that it could say it is done.
	if w := c.Signature.Wire; w.Signed() && (!w.Type.IsDIF() || !c.HasCrypto) {
		copy(plain.Bytes(), c.Wire)
		plain.Bytes()[rapid.IntRange(0, len(c.Wire)-1).Draw(t, "flip")] ^= 1
		is(t, b.do(write(plain, span.Remote())))
		is(t, k.Check(), mkey.ErrSignature)
	}
	is(t, k.Close())
}

// ownReceives leaves the receive queues to the test.
func ownReceives(pd *verbena.PD) *verbena.ConnConfig {
	return &verbena.ConnConfig{QP: verbena.QPConfig{RecvCQ: must(pd.Device().NewCQ(verbena.CQConfig{}))}}
}

// overLossyLinks runs check over simulated links of any MTU that lose, repeat and reorder packets.
func overLossyLinks(t *testing.T, check func(t *rapid.T, a, b end)) {
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			network := sim.NewNetwork(sim.Config{
				MTU: rapid.SampledFrom([]int{256, 512, 1024, 2048, 4096}).Draw(t, "MTU"), Foreign: rapid.Bool().Draw(t, "foreign"),
			})
			a, b := connect(simulated(t, network, "10.0.0.1"), simulated(t, network, "10.0.0.2"), ownReceives)
			rate := rapid.SampledFrom([]float64{0.05, 0.02, 0}).Draw(t, "fault rate")
			network.SetFaults(faults.Config{Drop: rate, Duplicate: rate, Reorder: rate, Seed: rapid.Uint64().Draw(t, "seed")})
			check(t, a, b)
		})
	})
}

func TestAnyLayoutMTUAndLoss(t *testing.T) { overLossyLinks(t, transfers) }

// The same keys carry new data each time, so a register left by a resend or an earlier pass would show.
func TestChainUnderLoss(t *testing.T) {
	overLossyLinks(t, func(t *rapid.T, a, b end) {
		chain, sizes := must(mkey.NewChain(a.PD)), rapid.SliceOfN(rapid.IntRange(1, 9000), 1, 5).Draw(t, "sizes")
		data, plain := make([]byte, 5*9000), b.span(make([]byte, 5*9000+4))
		var pushes, pulls, fills []verbena.Request
		var last *mkey.Key
		n := 0
		for i, size := range sizes {
			k, span := a.key(t, mkey.Config{Spans: a.spans(data[n : n+size]), CRC: &mkey.CRC{Chain: chain, First: i == 0, Last: i == len(sizes)-1}})
			part := plain.Slice(n, n+span.Len())
			pushes, pulls = append(pushes, write(span, part.Remote())), append(pulls, read(part, span.Remote()))
			fills, last, n = append(fills, write(part, span.Remote())), k, n+size
		}
		for pass := range byte(6) {
			fresh := keyref.Bytes(pass, n)
			want := keyref.Sign(&mlx5.SigDomain{Type: mlx5.TransactionCRC32C, Seed: 0xffffffff}, fresh)
			switch copy(data, fresh); pass % 3 {
			case 0:
				is(t, a.do(pushes...))
			case 1:
				is(t, b.do(pulls...))
			default:
				clear(data)
				copy(plain.Bytes(), want)
				is(t, b.do(fills...))
			}
			equal(t, plain.Bytes()[:n+4], want)
			equal(t, data[:n], fresh)
			is(t, last.Check())
		}
	})
}

func TestEveryLink(t *testing.T) {
	t.Run("self", func(t *testing.T) {
		pd := newPD(t)
		a, b := connect(pd, pd, ownReceives)
		rapid.Check(t, func(t *rapid.T) { transfers(t, a, b) })
	})
	for _, link := range []verbena.Link{verbena.LinkSHM, verbena.LinkUDP} {
		t.Run(string(link), func(t *testing.T) {
			if runtime.GOOS != "linux" {
				testenv.Missing(t, "Linux")
			}
			p := verbenatest.NewPair(t, &verbenatest.Options{Link: link, FullSpeed: true})
			a, b := connect(p.Client.PD, p.Server.PD, ownReceives)
			rapid.Check(t, func(t *rapid.T) { transfers(t, a, b) })

			// Allocated memory, which a peer on this host could map, is reached only through the cipher.
			c := &keyref.Case{HasCrypto: true, Key: keyref.Bytes(1, 64), Crypto: mlx5.CryptoBSF{BlockSize: 520}}
			c.Fill(keyref.Bytes(2, 2000*520))
			mine, theirs := p.Client.Alloc(len(c.Wire)), p.Server.Alloc(len(c.Wire))
			copy(mine.Bytes(), c.Memory)
			x := &mkey.XTS{DEK: must(mkey.NewDEK(a.PD, c.Key, nil)), BlockSize: 520}
			_, span := a.key(t, mkey.Config{Spans: []verbena.Span{mine.Span()}, XTS: x})
			for range 3 {
				clear(theirs.Bytes())
				is(t, a.do(write(span, theirs.Remote())))
				equal(t, theirs.Bytes(), c.Wire)
				equal(t, b.fetch(t, span.Remote()), c.Wire)
				clear(mine.Bytes())
				is(t, a.do(read(span, theirs.Remote())))
				equal(t, mine.Bytes(), c.Memory)
			}
		})
	}
}
