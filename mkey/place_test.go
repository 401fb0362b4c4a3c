package mkey_test

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/link/faults"
	"github.com/verbena-rdma/verbena/internal/link/sim"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/testenv/keyref"
	"github.com/verbena-rdma/verbena/mkey"
)

// Packets cut 520-byte units inside an AES block, so a resend would read bytes that have been replaced.
func TestInPlaceUnderLoss(t *testing.T) {
	c := &keyref.Case{HasCrypto: true, Key: keyref.Bytes(1, 64), Crypto: mlx5.CryptoBSF{BlockSize: 520}}
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			c.Fill(keyref.Bytes(2, 520*rapid.SampledFrom([]int{7, 64}).Draw(t, "units")))
			network := sim.NewNetwork(sim.Config{MTU: 1024})
			pd := simulated(t, network, "10.0.0.1")
			e, _ := connect(pd, pd, defaults)
			network.SetFaults(faults.Config{Drop: 0.1, Seed: rapid.Uint64().Draw(t, "seed")})

			buf := slices.Clone(c.Memory)
			plain := e.span(buf)
			_, keyed := e.key(t, mkey.Config{Spans: e.spans(buf), XTS: &mkey.XTS{DEK: must(mkey.NewDEK(pd, c.Key, nil)), BlockSize: 520}})
			for i, r := range []verbena.Request{
				read(plain, keyed.Remote()), read(keyed, plain.Remote()), write(keyed, plain.Remote()), write(plain, keyed.Remote()),
			} {
				is(t, e.do(verbena.Request{Op: verbena.OpSend}, r))
				equal(t, buf, [][]byte{c.Wire, c.Memory}[i%2])
			}
		})
	})
}

func TestReadOfAForbiddenLengthChangesNothing(t *testing.T) {
	for name, peer := range map[string]string{"self": "", "network": "10.0.0.2"} {
		t.Run(name, func(t *testing.T) {
			network := sim.NewNetwork(sim.Config{MTU: 1024})
			near := simulated(t, network, "10.0.0.1")
			far := near
			if peer != "" {
				far = simulated(t, network, peer)
			}
			a, b := connect(near, far, defaults)
			buf := make([]byte, 8*512)
			_, span := a.key(t, mkey.Config{Spans: a.spans(buf), XTS: &mkey.XTS{DEK: must(mkey.NewDEK(near, keyref.Bytes(1, 64), nil)), BlockSize: 512}})
			is(t, a.do(read(span.Slice(0, 6*512+7), b.span(keyref.Bytes(2, len(buf))).Remote())), verbena.StatusLocalProtection)
			equal(t, buf, make([]byte, len(buf)))
		})
	}
}
