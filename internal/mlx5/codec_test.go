package mlx5_test

import (
	"bytes"
	"encoding/hex"
	"errors"
	"reflect"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	. "github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/testenv/keyref"
)

var (
	index = rapid.Uint32Range(0, MaxIndex)

	anySGE = rapid.Custom(func(t *rapid.T) SGE {
		return SGE{
			Addr: rapid.Uint64().Draw(t, "addr"), Len: rapid.Uint32Range(0, 1<<31-1).Draw(t, "len"),
			Key: rapid.Uint32Min(Interleaved+1).Draw(t, "key"),
		}
	})

	anyContext = rapid.Map(rapid.Make[KeyContext](), func(c KeyContext) KeyContext {
		c.QPN, c.PD, c.Rights, c.Mode = c.QPN&MaxIndex, c.PD&MaxIndex, c.Rights&0x7c, c.Mode&3
		return c
	})
)

func same[T any](t interface{ Fatalf(string, ...any) }, got, want T) {
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got  %+v\nwant %+v", got, want)
	}
}

// encode returns the WQE that u becomes at a place in a ring of two pages.
func encode(u *UMR, pi uint16) (WQE, error) {
	q := newQueue(128, pi)
	if _, err := q.PostUMR(u, 0, 0, new([MaxWQE]byte)); err != nil {
		return nil, err
	}
	return q.Ring.WQE(pi, new([MaxWQE]byte)), nil
}

func TestUMRRoundTrip(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c := keyref.Draw(t)
		u := UMR{
			Key: rapid.Uint32().Draw(t, "key"), Checks: Checks(rapid.Byte().Draw(t, "checks")) & 0x68,
			Mask: Mask(rapid.Uint64().Draw(t, "mask")), Context: anyContext.Draw(t, "context"),
			HasCrypto: c.HasCrypto, HasSignature: c.HasSignature, Crypto: c.Crypto,
		}
		if c.HasSignature {
			u.Signature = c.Signature
		}
		entries := rapid.SliceOfN(anySGE, 1, MaxEntries-9).Draw(t, "entries")
		if u.Entries = entries; rapid.Bool().Draw(t, "strided") {
			u.Entries, u.Rounds = nil, rapid.Uint32().Draw(t, "rounds")
			for _, e := range entries {
				u.Strides = append(u.Strides, Stride{Addr: e.Addr, Key: e.Key, Count: e.Len & MaxStride, Step: e.Len >> 16})
			}
		}
		u.Context.Length = u.LayoutLen()
		w, err := encode(&u, rapid.Uint16().Draw(t, "counter"))
		same(t, err, nil)
		got, ok := w.UMR(new(LayoutBuffer))
		same(t, ok, true)
		same(t, got, u)
	})
}

// These are the bytes that rdma-core's layouts call for.
func TestRDMACoreForms(t *testing.T) {
	var type1, type2 UMR
	bind := Bind{Key: 0xaabbcc01, NewKey: 0xaabbcc02, QPN: 0x123456, Range: SGE{Addr: 0x1000, Len: 0x20, Key: 0x777}, RemoteWrite: true}
	BindUMR(&type1, bind, new([1]SGE))
	bind.Type2, bind.ZeroBased = true, true
	BindUMR(&type2, bind, new([1]SGE))
	dif := SigDomain{Type: BlockT10DIF, BlockSize: 4096, Seed: 0xffffffff, PSV: 5, AppTag: 0xabcd, RefTag: 0x01234567, IncrementRef: true, Escape: AppRefEscape}
	for name, tc := range map[string]struct {
		u    UMR
		want map[int]string
	}{
		"invalidate": {InvalidateUMR(0xaabbcc01), map[int]string{7: "08", 12: "aabbcc01 98", 24: "00000000 20006000", 64: "40000000 ffffff00"}},
		"type 1":     {type1, map[int]string{16: "90000000 00040000 00000000 203c2041", 64: "00002000 ffffff02", 80: "0000000000001000 0000000000000020"}},
		"type 2":     {type2, map[int]string{16: "b0000000 00040000 00000000 203c6041", 68: "12345602", 80: "0000000000000000", 128: "00000020 00000777"}},
		"interleaved": {
			UMR{Strides: []Stride{{Addr: 1, Key: 2, Count: 512, Step: 520}, {Count: 8, Step: 8}}, Rounds: 3},
			map[int]string{128: "00000208 00000400 00000003 00000002 0208 0200 00000002 0000000000000001"},
		},
		"signature and crypto": {
			UMR{
				HasSignature: true, HasCrypto: true, Crypto: CryptoBSF{BlockSize: 4048},
				Signature: SignatureBSF{Wire: dif, Memory: SigDomain{Type: BlockCRC32C, BlockSize: 512, PSV: 6}, CheckMask: 0xff, DataLen: WholeKey},
			},
			map[int]string{22: "0008", 128: "c0ff0301 ffffffff 00000005 43000006", 160: "c000abcd 01234567 01880000 0042ffff", 192: "c1", 200: "06"},
		},
		"like domains": {
			UMR{HasSignature: true, Signature: SignatureBSF{Wire: dif, Memory: dif, CopyMask: FieldAppTag}},
			map[int]string{128: "90003003", 176: "c000abcd"},
		},
	} {
		w, err := encode(&tc.u, 0)
		same(t, err, nil)
		for at, text := range tc.want {
			if want, _ := hex.DecodeString(strings.ReplaceAll(text, " ", "")); !bytes.HasPrefix(w[at:], want) {
				t.Errorf("%s: byte %d on is %x, want %x", name, at, w[at:at+len(want)], want)
			}
		}
	}
}

func TestRefusedUMRsChangeNothing(t *testing.T) {
	crc := SigDomain{Type: BlockCRC32, BlockSize: 512}
	for name, u := range map[string]UMR{
		"length":     {Mask: MaskLength, Entries: []SGE{{Len: 1}}},
		"long entry": {Entries: []SGE{{Len: MaxEntryLen + 1}}},
		"stride":     {Strides: []Stride{{Step: MaxStride + 1}}},
		"seed":       {HasSignature: true, Signature: SignatureBSF{Wire: SigDomain{Type: TransactionCRC32C, Seed: 1}}},
		"PSV":        {HasSignature: true, Signature: SignatureBSF{Wire: SigDomain{Type: TransactionCRC32C, PSV: 1 << 24}}},
		"DEK":        {HasCrypto: true, Crypto: CryptoBSF{BlockSize: 512, DEK: 1 << 24}},
		"block size": {HasCrypto: true, Crypto: CryptoBSF{BlockSize: 1024}},
		"order":      {HasCrypto: true, Crypto: CryptoBSF{BlockSize: 512, Order: EncryptThenSign}, HasSignature: true, Signature: SignatureBSF{Wire: crc, Memory: crc}},
		"too big":    {Entries: make([]SGE, MaxEntries+1)},
	} {
		q, want := newQueue(64, 0), ErrInvalid
		if name == "too big" {
			want = ErrTooBig
		}
		if _, err := q.PostUMR(&u, 0, 0, new([MaxWQE]byte)); !errors.Is(err, want) || !errors.Is(u.Validate(), want) {
			t.Errorf("%s: %v and %v", name, err, u.Validate())
		}
		same(t, q, newQueue(64, 0))
	}
}

// However posts and doorbells are mixed, completions give the whole ring back.
func TestRingSpaceIsNeverLost(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		q := newQueue(256, rapid.Uint16().Draw(t, "counter"))
		q.Mode, q.MaxSGE = SignalMode(rapid.IntRange(0, 2).Draw(t, "mode")), 16
		var counters []uint16
		post := func(flags Flags, list []SGE) {
			counters = append(counters, q.PI)
			same(t, postRDMA(q, OpWrite, flags, 0, 1, 2, list), nil)
			var got Transfer
			same(t, q.Ring.WQE(counters[len(counters)-1], new([MaxWQE]byte)).Transfer(&got, false), true)
			for i, s := range list {
				same(t, ParseSGE(got.Data[i*Octoword:]), s)
			}
		}
		for _, step := range rapid.SliceOfN(rapid.IntRange(0, 5), 0, 40).Draw(t, "steps") {
			if step < 4 {
				post(Flags(step<<2), rapid.SliceOfN(anySGE, 0, 16).Draw(t, "list"))
			} else {
				q.Doorbell()
			}
		}
		post(CQEAlways, nil)
		q.Doorbell()
		same(t, q.Submitted(), q.PI)
		free := q.Available
		for _, counter := range counters {
			if q.Ring.WQE(counter, new([MaxWQE]byte)).Flags().Signaled() {
				free += q.Slot(counter).Release
			}
		}
		same(t, free, 256)
	})
}

func TestCommandRoundTrip(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		ctx, entries := anyContext.Draw(t, "context"), rapid.SliceOfN(anySGE, 1, 9).Draw(t, "entries")
		in, err := CreateKey(&ctx, entries)
		same(t, err, nil)
		gotCtx, gotEntries, _ := in.CreateKey()
		same(t, []any{gotCtx, gotEntries, len(in) % BlockSize}, []any{ctx, entries, 16})

		dek := rapid.Make[DEK]().Draw(t, "DEK")
		dek.PD &= MaxIndex
		material := keyref.Bytes(1, dek.MaterialLen())
		in, err = CreateDEK(&dek, material)
		same(t, err, nil)
		gotDEK, gotMaterial, _ := in.CreateDEK()
		out := QueryDEK(1).NewOutput()
		out.PutDEK(&dek)
		same(t, []any{gotDEK, out.DEK(), gotMaterial[:len(material)]}, []any{dek, dek, material})

		id := index.Draw(t, "id")
		same(t, []uint32{DestroyKey(id<<8 | 1).Index(), DestroyPSV(id).Index(), DestroyDEK(id).ObjectID()}, []uint32{id, id, id})

		var got Caps
		caps := rapid.Make[Caps]().Draw(t, "caps")
		for _, page := range []CapsPage{GeneralCaps, CryptoCaps} {
			out := QueryCaps(page).NewOutput()
			out.PutCaps(page, &caps)
			out.Caps(page, &got)
		}
		same(t, got, caps)
	})
	same(t, []uint16{QueryCaps(GeneralCaps).Modifier(), QueryCaps(CryptoCaps).Modifier()}, []uint16{0x01, 0x35})
	for n := range 100 {
		_, err := DEKFor(0, n)
		same(t, err == nil, slices.Contains([]int{32, 40, 64, 72}, n))
	}
}

func TestCQRingOwnership(t *testing.T) {
	r := make(CQRing, 4*BlockSize)
	r.Init()
	for n := range uint32(13) {
		same(t, r.Ready(n), false)
		e := SigError{Key: n, Syndrome: BadRefTag, Memory: true, Expected: 1<<32 | 2, Actual: 3<<32 | 4, Offset: 519}
		r.At(n).PutSigError(&e)
		r.Publish(n)
		same(t, []any{r.Ready(n), r.At(n).Opcode(), r.At(n).SigError()}, []any{true, CQESigError, e})
	}
	same(t, hex.EncodeToString(r.At(12)[16:48]), "00000001000000030000000200000004080000010000000c0000000000000207")
}

// FuzzWQE checks that whatever decodes stays inside the WQE, and survives another encoding.
func FuzzWQE(f *testing.F) {
	for _, v := range loadVectors(f).WQE {
		var w []byte
		for _, block := range v.Expect.Ring {
			w = append(w, block.Hex...)
		}
		f.Add(w, v.Queue.PI)
	}
	f.Fuzz(func(t *testing.T, b []byte, counter uint16) {
		ring := newRing(2 * PageSize)
		ring.Write(uint32(counter)*BlockSize, b)
		w := ring.WQE(counter, new([MaxWQE]byte))
		w.SetPSV()
		ListLen(ReceiveList(w))
		for _, datagram := range []bool{false, true} {
			var x Transfer
			if !w.Transfer(&x, datagram) {
				continue
			}
			if datagram {
				ParseAV(x.AV)
			}
			if x.Inline && x.Len != uint64(len(x.Data)) || !x.Inline && len(x.Data)%Octoword != 0 {
				t.Fatalf("inconsistent transfer %+v", x)
			}
		}
		if u, ok := w.UMR(new(LayoutBuffer)); ok && u.Validate() == nil {
			again, err := encode(&u, 0)
			same(t, err, nil)
			got, _ := again.UMR(new(LayoutBuffer))
			same(t, got, u)
		}
	})
}

func FuzzCQE(f *testing.F) {
	for op := range byte(16) {
		f.Add(append(keyref.Bytes(op, BlockSize-1), op<<4))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var e, again CQE
		var first, second Completion
		copy(e[:], b)
		e.Parse(&first)
		again.Put(&first)
		again.Parse(&second)
		same(t, second, first)
		// An entry repeats another only if all their other fields agree.
		other := again
		other[24+int(e[0])%40] ^= 1 << (e[1] % 8)
		other.Parse(&second)
		second.Len, second.Counter = first.Len, first.Counter
		if other.Repeats(&again) {
			same(t, second, first)
		}
		second = first
		second.Len, second.Counter, second.Private = ^first.Len, ^first.Counter, [2]uint64{1, 2}
		other.Put(&second)
		same(t, other.Repeats(&again), true)
		again.PutSigError(new(e.SigError()))
		same(t, again.SigError(), e.SigError())
	})
}
