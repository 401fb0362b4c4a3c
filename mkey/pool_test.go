package mkey_test

import (
	"errors"
	"sync"
	"testing"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/mkey"
)

func TestPoolLife(t *testing.T) {
	pd := newPD(t)
	for _, cfg := range []mkey.PoolConfig{{}, {Keys: -1}, {Keys: 1, Kind: mkey.CryptoAndSignature}, {Keys: 1, Kind: 9}, {Keys: 1, Cache: -1}} {
		is(t, errOf(mkey.NewPool(pd, cfg)), verbena.ErrInvalid)
	}
	is(t, errOf(mkey.NewPool(nil, mkey.PoolConfig{Keys: 1})), verbena.ErrInvalid)
	cfg := mkey.PoolConfig{Kind: mkey.Crypto, Keys: 2}
	p, keys := must(mkey.NewPool(pd, cfg)), make([]*mkey.Key, 1)
	is(t, errOf(mkey.NewPool(pd, cfg)), mkey.ErrPoolExists)
	is(t, errOf(mkey.Acquire(pd, mkey.Plain)), mkey.ErrNoPool)
	if must(mkey.Acquire(pd, mkey.Crypto)) != p {
		t.Fatal("acquired another pool")
	}
	is(t, p.Close(), mkey.ErrPoolInUse)
	is(t, p.Release())
	is(t, p.Release(), verbena.ErrInvalid)
	is(t, p.Get(keys))
	is(t, p.Close(), mkey.ErrPoolInUse)
	is(t, keys[0].Close(), verbena.ErrInvalid)
	is(t, p.Put(keys...))
	is(t, p.Close())
	is(t, p.Get(keys), verbena.ErrClosed)
	is(t, errOf(mkey.Acquire(pd, mkey.Crypto)), mkey.ErrNoPool)

	next := must(mkey.NewPool(pd, cfg))
	is(t, p.Close()) // leaves its successor alone
	is(t, must(mkey.Acquire(pd, mkey.Crypto)).Get(keys))
	is(t, pd.Close())
	is(t, next.Put(keys...), verbena.ErrClosed)
	is(t, errors.Join(next.Release(), next.Close()))
	is(t, errOf(mkey.NewPool(pd, cfg)), verbena.ErrClosed)
}

func TestAllOrNothing(t *testing.T) {
	pd := newPD(t)
	p, keys := must(mkey.NewPool(pd, mkey.PoolConfig{Keys: 100})), make([]*mkey.Key, 101)
	is(t, p.Get(keys), mkey.ErrExhausted)
	if keys[0] != nil {
		t.Error("a refused Get gave a key")
	}
	is(t, p.Get(keys[:100]))
	is(t, p.Put(keys[0]))
	for _, bad := range []*mkey.Key{nil, must(mkey.New(pd, mkey.Plain))} {
		is(t, p.Put(keys[1], bad), verbena.ErrInvalid)
	}
	is(t, p.Put(keys[1], keys[0]), mkey.ErrNotTaken)
	is(t, p.Put(keys[1], keys[1]), mkey.ErrNotTaken)
	_, _, err := keys[0].Configure(mkey.Config{})
	is(t, err, mkey.ErrNotTaken)
	is(t, p.Get(make([]*mkey.Key, 2)), mkey.ErrExhausted)
	is(t, p.Put(keys[1:100]...))
	is(t, p.Close())
}

func TestPutExposesNothing(t *testing.T) {
	e := loop(t)
	p, keys := must(mkey.NewPool(e.PD, mkey.PoolConfig{Kind: mkey.Signature, Keys: 1})), make([]*mkey.Key, 1)
	for range 3 {
		is(t, p.Get(keys))
		is(t, keys[0].Check()) // the last user's mismatch is gone
		span := e.configure(t, keys[0], mkey.Config{Spans: e.spans([]byte("a secret")), Access: readWrite, CRC: &mkey.CRC{Side: mkey.Memory}})
		if p.Lookup(span.Key()) != keys[0] || p.Lookup(span.Key()+256) != nil {
			t.Error("Lookup is wrong")
		}
		e.fetch(t, span.Remote())
		is(t, keys[0].Check(), mkey.ErrSignature)
		outer, _ := e.key(t, mkey.Config{Spans: []verbena.Span{e.configure(t, keys[0], mkey.Config{Spans: e.spans([]byte{1})})}})
		is(t, p.Put(keys...), verbena.ErrBusy)
		is(t, outer.Close())

		remote := e.configure(t, keys[0], mkey.Config{Spans: e.spans([]byte("a secret")), Access: readWrite, CRC: &mkey.CRC{Side: mkey.Memory}}).Remote()
		e.fetch(t, remote)
		is(t, p.Put(keys...))
		e.shut(t, remote)
		remote.Key &^= 0xff // the tag that an invalidation leaves
		e.shut(t, remote)
	}
}

// With exactly enough keys, no Get fails for keys in another cache, and no key has two owners.
func TestPoolAcrossGoroutines(t *testing.T) {
	const workers, each = 8, 5
	p := must(mkey.NewPool(newPD(t), mkey.PoolConfig{Keys: workers * each}))
	var owners sync.Map
	var wg sync.WaitGroup
	for range workers {
		wg.Go(func() {
			for i := range 2000 {
				keys := make([]*mkey.Key, 1+i%each)
				err := p.Get(keys)
				for _, k := range keys {
					if _, twice := owners.LoadOrStore(k, nil); twice {
						t.Error("a key has two owners")
					}
				}
				for _, k := range keys {
					owners.Delete(k)
				}
				if err := errors.Join(err, p.Put(keys...)); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	wg.Wait()
	is(t, p.Close())
}

func TestGetAndPutAllocateNothing(t *testing.T) {
	p := must(mkey.NewPool(newPD(t), mkey.PoolConfig{Keys: 64}))
	if n := testing.AllocsPerRun(100, func() {
		var keys [4]*mkey.Key
		if p.Get(keys[:]) != nil || p.Put(keys[:]...) != nil {
			t.Fatal("refused")
		}
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func BenchmarkPoolGetPut(b *testing.B) {
	p := must(mkey.NewPool(newPD(b), mkey.PoolConfig{Keys: 2047}))
	b.ResetTimer()
	b.RunParallel(func(pb *testing.PB) {
		var keys [1]*mkey.Key
		for pb.Next() {
			if p.Get(keys[:]) != nil || p.Put(keys[0]) != nil {
				b.Error("refused")
			}
		}
	})
}

// BenchmarkPoolCycle is a key's whole life for one transfer, without the transfer.
func BenchmarkPoolCycle(b *testing.B) {
	e := loop(b)
	p, keys := must(mkey.NewPool(e.PD, mkey.PoolConfig{Keys: 2047})), make([]*mkey.Key, 1)
	cfg := mkey.Config{Spans: e.spans(make([]byte, 8), make([]byte, 8)), Access: readWrite}
	b.ReportAllocs()
	for b.Loop() {
		err := p.Get(keys)
		configure, _, refusal := keys[0].Configure(cfg)
		if err := errors.Join(err, refusal, e.do(configure), p.Put(keys...)); err != nil {
			b.Fatal(err)
		}
	}
}
