package mkey_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/bridge"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/soft"
	"github.com/verbena-rdma/verbena/internal/testenv/keyref"
	"github.com/verbena-rdma/verbena/mkey"
)

// shut wants a peer's read to be refused. That ends a connection, so it makes its own.
func (e end) shut(t *testing.T, remote verbena.Remote) {
	t.Helper()
	peer, _ := connect(e.PD, e.PD, defaults)
	is(t, peer.do(read(peer.span(make([]byte, remote.Len)), remote)), verbena.StatusRemoteAccess)
}

func TestWaysToEndAccess(t *testing.T) {
	type exposed struct {
		end
		*mkey.Key
		region *verbena.Region
		remote verbena.Remote
	}
	for name, finish := range map[string]func(x exposed) error{
		"reset":        func(x exposed) error { return x.Reset() },
		"close":        func(x exposed) error { return x.Close() },
		"close region": func(x exposed) error { return x.region.Close() },
		"invalidate":   func(x exposed) error { return x.do(x.Invalidate()) },
		"remote invalidate": func(x exposed) error {
			return x.do(verbena.Request{Op: verbena.OpSendInvalidate, Remote: x.remote})
		},
		"configure again": func(x exposed) error {
			configure, _, err := x.Configure(mkey.Config{Spans: x.spans(make([]byte, 8)), Access: readWrite})
			return errors.Join(err, x.do(configure))
		},
	} {
		t.Run(name, func(t *testing.T) {
			e := loop(t)
			x := exposed{end: e, Key: must(mkey.New(e.PD, mkey.Plain)), region: must(e.Register([]byte("a secret"), 0))}
			cfg := mkey.Config{Spans: []verbena.Span{x.region.Span()}, Access: verbena.RemoteRead, RemoteInvalidate: true}
			x.remote = e.configure(t, x.Key, cfg).Remote()
			equal(t, e.fetch(t, x.remote), []byte("a secret"))
			is(t, finish(x))
			e.shut(t, x.remote)
			if !strings.HasPrefix(name, "close") {
				equal(t, e.fetch(t, e.configure(t, x.Key, cfg).Remote()), []byte("a secret"))
			}
		})
	}
}

func TestAccessIsTheKeys(t *testing.T) {
	e := loop(t)
	k, word := must(mkey.New(e.PD, mkey.Plain)), must(e.Alloc(8, readWrite))
	cfg := mkey.Config{Spans: []verbena.Span{word.Span()}, Access: verbena.RemoteAtomic}
	remote := e.configure(t, k, cfg).Remote()
	e.shut(t, remote)
	must(e.conn.FetchAdd(t.Context(), remote, 5))
	equal(t, word.Bytes(), binary.NativeEndian.AppendUint64(nil, 5))
	if err := e.do(verbena.Request{Op: verbena.OpSendInvalidate, Remote: remote}); err == nil {
		t.Error("a peer invalidated a key that does not allow it")
	}
}

func TestKeyKeepsItsRegions(t *testing.T) { synctest.Test(t, keyKeepsItsRegions) }

func keyKeepsItsRegions(t *testing.T) {
	e := loop(t)
	region, out := must(e.Alloc(4, 0)), e.span(make([]byte, 4))
	copy(region.Bytes(), "kept")
	inner, innerSpan := e.key(t, mkey.Config{Spans: []verbena.Span{region.Span()}})
	outer, span := e.key(t, mkey.Config{Spans: []verbena.Span{innerSpan.Slice(2, 4), innerSpan.Slice(0, 2)}})
	is(t, region.Close())
	is(t, e.do(write(span, out.Remote())))
	equal(t, out.Bytes(), []byte("ptke"))

	is(t, inner.Reset(), verbena.ErrBusy)
	is(t, outer.Reset())
	is(t, inner.Reset())
	is(t, e.do(write(span, out.Remote())), verbena.ErrClosed)
	synctest.Wait() // for the region's release
	is(t, e.do(write(verbena.KeySpan(region.Span().Key(), region.Span().Addr(), 4), out.Remote())), verbena.StatusLocalProtection)
}

// One key serves several transfers that are all outstanding at once.
func TestPostedConfigurationsStay(t *testing.T) {
	pd := newPD(t)
	e, cq := end{PD: pd}, must(pd.Device().NewCQ(verbena.CQConfig{}))
	qp := must(pd.NewQP(verbena.QPConfig{SendCQ: cq}))
	self := must(qp.Endpoint(netip.Addr{}))
	is(t, qp.Connect(self, self, verbena.Retry{}))

	k, out := must(mkey.New(pd, mkey.Plain)), e.span(make([]byte, 3))
	must(qp.Post([]verbena.Request{{Op: verbena.OpSend}})) // holds the rest back until there is a receive
	var configure verbena.Request
	for i, letter := range []byte("abc") {
		var span verbena.Span
		var err error
		configure, span, err = k.Configure(mkey.Config{Spans: e.spans([]byte{letter})})
		is(t, err)
		must(qp.Post([]verbena.Request{configure, write(span, out.Slice(i, i+1).Remote())}))
	}
	is(t, k.Reset(), verbena.ErrBusy)
	must(qp.PostRecv([]verbena.Receive{{}}))
	for range 8 {
		var done [1]verbena.Completion
		must(cq.Wait(t.Context(), done[:]))
		is(t, done[0].Err())
	}
	equal(t, out.Bytes(), []byte("abc"))
	is(t, k.Reset())
	is(t, errOf(qp.Post([]verbena.Request{configure})), verbena.ErrClosed)
}

func TestSignatureErrors(t *testing.T) {
	e, data := loop(t), keyref.Bytes(1, 512)
	crc := uint64(crc32.Checksum(data, crc32.MakeTable(crc32.Castagnoli)))
	a5 := slices.Repeat([]byte{0xa5}, 512)
	dif := mkey.Field{Type: mkey.T10DIF, BlockSize: 512, AppTag: 0x0102, RefTag: 0x03040506}
	for name, tc := range map[string]struct {
		cfg         mkey.Config
		data, field []byte
		want        *mkey.SignatureError
	}{
		"CRC": {mkey.Config{CRC: &mkey.CRC{Side: mkey.Memory}}, data, []byte{1, 2, 3, 4}, &mkey.SignatureError{Expected: crc, Actual: 0x04030201}},
		"CRC64": {
			mkey.Config{Blocks: &mkey.Blocks{Memory: mkey.Field{Type: mkey.CRC64, BlockSize: 512, Seed: mkey.ZeroSeed}}},
			a5, []byte{1, 0, 0, 0, 0, 0, 0, 2}, &mkey.SignatureError{Expected: 0xaa85ce0c45db8a8c, Actual: 2<<56 | 1},
		},
		"guard": {mkey.Config{Blocks: &mkey.Blocks{Memory: dif}}, a5, []byte("ggaarrrr"), &mkey.SignatureError{Expected: 0x9ec6, Actual: 0x6767}},
		"application tag": {
			mkey.Config{Blocks: &mkey.Blocks{Memory: dif, IgnoreChecksum: true}},
			a5, []byte("ggaarrrr"), &mkey.SignatureError{Part: mkey.AppTag, Expected: 0x0102, Actual: 0x6161},
		},
		"reference tag": {
			mkey.Config{Blocks: &mkey.Blocks{Memory: dif, IgnoreChecksum: true, IgnoreAppTag: true}},
			a5, []byte("ggaarrrr"), &mkey.SignatureError{Part: mkey.RefTag, Expected: 0x03040506, Actual: 0x72727272},
		},
		"all ignored": {
			mkey.Config{Blocks: &mkey.Blocks{Memory: dif, IgnoreChecksum: true, IgnoreAppTag: true, IgnoreRefTag: true}}, a5, []byte("ggaarrrr"), nil,
		},
	} {
		t.Run(name, func(t *testing.T) {
			tc.cfg.Spans = e.spans(tc.data, tc.field)
			k, span := e.key(t, tc.cfg)
			if tc.want != nil {
				tc.want.Side, tc.want.Offset = mkey.Memory, int64(511+len(tc.field))
			}
			// More rounds than the peer's CQ, which nobody polls, has room for.
			for range 200 {
				equal(t, e.fetch(t, span.Remote()), tc.data)
				err := k.Check()
				if got, _ := errors.AsType[*mkey.SignatureError](err); (got == nil) != (tc.want == nil) || got != nil && *got != *tc.want {
					t.Fatalf("got %v, want %v", err, tc.want)
				}
				is(t, k.Check())
			}
			// A signature key also serves without one.
			equal(t, e.fetch(t, e.configure(t, k, mkey.Config{Spans: tc.cfg.Spans, Access: readWrite}).Remote()), slices.Concat(tc.data, tc.field))
		})
	}
}

func TestMismatchesNeverOverrunACQ(t *testing.T) {
	pd := newPD(t)
	e, peer := connect(pd, pd, func(*verbena.PD) *verbena.ConnConfig { return &verbena.ConnConfig{QP: verbena.QPConfig{SendDepth: 4}} })
	var keys []*mkey.Key
	for range 10 {
		k, span := e.key(t, mkey.Config{Spans: e.spans(make([]byte, 8)), CRC: &mkey.CRC{}})
		is(t, peer.do(write(peer.span(make([]byte, 12)), span.Remote())))
		keys = append(keys, k)
	}
	for _, k := range keys {
		_, span := peer.key(t, mkey.Config{Spans: e.spans(make([]byte, 8)), CRC: &mkey.CRC{}})
		is(t, e.do(write(peer.span(make([]byte, 12)), span.Remote())))
		defer func() { is(t, k.Check(), mkey.ErrSignature) }()
	}
	is(t, peer.do(slices.Repeat([]verbena.Request{{Op: verbena.OpWrite}}, 4)...))
	is(t, e.conn.Close())
}

func TestBadConfigurationsChangeNothing(t *testing.T) {
	e, other := loop(t), newPD(t)
	tag, data := []byte("8 bytes!"), keyref.Bytes(1, 1040)
	dek, closedDEK := must(mkey.NewDEK(e.PD, keyref.Bytes(2, 32), tag)), must(mkey.NewDEK(e.PD, keyref.Bytes(2, 32), nil))
	closed := must(e.Alloc(8, 0))
	is(t, errors.Join(closedDEK.Close(), closed.Close()))
	all := e.spans(data)[0]
	good := mkey.Config{Spans: []verbena.Span{all}, XTS: &mkey.XTS{DEK: dek, Tag: tag, BlockSize: 520}, Access: readWrite}
	k := must(mkey.New(e.PD, mkey.CryptoAndSignature))
	span, crc := e.configure(t, k, good), mkey.Field{Type: mkey.CRC32C, BlockSize: 520}
	_, transforming := e.key(t, good)

	type config = *mkey.Config
	for cause, changes := range map[error][]func(config){
		mkey.ErrTag: {func(c config) { c.XTS.Tag = nil }, func(c config) { c.XTS.Tag = []byte("8 bytes?") }},
		mkey.ErrSeed: {
			func(c config) { c.CRC = &mkey.CRC{Seed: 3} },
			func(c config) {
				c.Blocks = &mkey.Blocks{Wire: mkey.Field{Type: mkey.CRC32, BlockSize: 520, Seed: 0xff}}
			},
		},
		mkey.ErrLength: {
			func(c config) { c.Spans[0] = all.Slice(0, 512) },
			func(c config) { c.Spans[0] = all.Slice(0, 528) },
			func(c config) { c.Spans[0], c.XTS.BlockSize = all.Slice(0, 47), 512 },
			func(c config) { c.CRC, c.XTS.SignatureInside = &mkey.CRC{}, true },
			func(c config) { c.Blocks = &mkey.Blocks{Memory: crc} },
			func(c config) { c.Blocks = &mkey.Blocks{Wire: mkey.Field{Type: mkey.CRC32, BlockSize: 512}} },
		},
		verbena.ErrClosed:      {func(c config) { c.XTS.DEK = closedDEK }, func(c config) { c.Spans = append(c.Spans, closed.Span()) }},
		verbena.ErrTooManySGEs: {func(c config) { c.Spans = slices.Repeat(c.Spans, 49) }},
		verbena.ErrInvalid: {
			func(c config) { c.XTS = nil },
			func(c config) { c.XTS.DEK = nil },
			func(c config) { c.XTS.DEK = must(mkey.NewDEK(other, keyref.Bytes(2, 32), nil)) },
			func(c config) { c.XTS.BlockSize = 1040 },
			func(c config) { c.XTS.Encrypted = 2 },
			func(c config) { c.Access = verbena.WindowBind },
			func(c config) { c.Spans = nil },
			func(c config) { c.Spans[0] = verbena.Span{} },
			func(c config) { c.Spans[0] = span },
			func(c config) { c.Spans[0] = transforming },
			func(c config) { c.Rounds = 2 },
			func(c config) { c.Spans, c.Strides, c.Rounds = nil, []mkey.Stride{{Span: all, Len: 520, Skip: 1}}, 2 },
			func(c config) {
				c.Spans, c.Strides, c.Rounds = nil, []mkey.Stride{{Span: all, Len: 520, Skip: 65016}}, 1
			},
			func(c config) { c.CRC = &mkey.CRC{Chain: must(mkey.NewChain(other))} },
			func(c config) { c.CRC, c.Blocks = &mkey.CRC{}, &mkey.Blocks{Wire: crc} },
			func(c config) { c.Blocks = &mkey.Blocks{} },
			func(c config) { c.Blocks = &mkey.Blocks{Wire: mkey.Field{Type: mkey.CRC32, BlockSize: 520, RefTag: 1}} },
			func(c config) { c.Spans[0], c.Blocks = all.Slice(0, 524), &mkey.Blocks{Wire: crc, Memory: crc} },
		},
	} {
		for i, change := range changes {
			cfg := good
			cfg.Spans, cfg.XTS = slices.Clone(good.Spans), new(*good.XTS)
			change(&cfg)
			request, _, err := k.Configure(cfg)
			if !errors.Is(err, cause) || e.do(request) == nil {
				t.Errorf("change %d: got %v, want %v and a request that cannot be posted", i, err, cause)
			}
		}
	}
	want := keyref.XTS(keyref.Bytes(2, 32), data, 520, [16]byte{}, true)
	equal(t, e.fetch(t, span.Remote()), want)

	// The longest list fits, and a part of a key is judged when it moves.
	good.Spans = slices.Repeat(good.Spans, 48)
	span = e.configure(t, k, good)
	equal(t, e.fetch(t, span.Remote())[:1040], want)
	e.shut(t, span.Slice(0, 512).Remote())
	is(t, dek.Close())
	e.shut(t, span.Remote())
}

func TestDEKs(t *testing.T) {
	pd, key := newPD(t), keyref.Bytes(1, 64)
	for _, n := range []int{0, 16, 40, 48, 63} {
		is(t, errOf(mkey.NewDEK(pd, key[:n], nil)), mkey.ErrKeySize, verbena.ErrInvalid)
	}
	is(t, errOf(mkey.NewDEK(pd, slices.Repeat(key[:32], 2), nil)), mkey.ErrEqualHalves, verbena.ErrInvalid)
	is(t, errOf(mkey.NewDEK(pd, key, key[:7])), verbena.ErrInvalid)
	dek := must(mkey.NewDEK(pd, key, key[:8]))
	for _, verb := range []string{"%v", "%+v", "%#v", "%x", "%s"} {
		equal(t, fmt.Appendf(nil, verb, dek), []byte("mkey.DEK(redacted)"))
	}

	k, chain := must(mkey.New(pd, mkey.Signature)), must(mkey.NewChain(pd))
	is(t, pd.Close())
	is(t, errors.Join(dek.Close(), k.Close(), chain.Close()))
	is(t, k.Check(), verbena.ErrClosed)
	is(t, errOf(mkey.NewDEK(pd, key, nil)), verbena.ErrClosed)
}

// A card is a device whose PDs take no commands.
type card struct{ driver.Device }

func (c card) NewPD() (driver.PD, error) {
	pd, err := c.Device.NewPD()
	return struct{ driver.PD }{pd}, err
}

func TestUnsupported(t *testing.T) {
	dev := bridge.NewDevice(card{bridge.Device(newPD(t).Device())})
	defer dev.Close()
	pd := must(dev.NewPD())
	for _, err := range []error{
		errOf(mkey.New(pd, mkey.Plain)), errOf(mkey.NewChain(pd)), errOf(mkey.NewPool(pd, mkey.PoolConfig{Keys: 1})),
		errOf(mkey.NewDEK(pd, keyref.Bytes(1, 32), nil)),
		errOf(mkey.NewDEK(newPD(t, func(c *soft.Config) { c.Keys.WrappedDEKs = true }), keyref.Bytes(1, 32), nil)),
	} {
		if e, ok := errors.AsType[*verbena.UnsupportedError](err); !ok || e.Device != dev.Name() {
			t.Errorf("got %v, want an UnsupportedError", err)
		}
	}
}
