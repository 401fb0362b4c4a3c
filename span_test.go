package verbena_test

import (
	"bytes"
	"encoding"
	"encoding/hex"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena"
)

// These bytes are promised to every program that has stored or sent them.
const (
	goldenRemote   = "01" + "0102030405060708" + "1112131415161718" + "21222324"
	goldenEndpoint = "01" + "00000000000000000000ffff0a000001" + "0203" + "00040506" + "00070809" + "1000" + "10"
)

type marshalled[T any] interface {
	*T
	encoding.BinaryMarshaler
	encoding.BinaryUnmarshaler
}

func checkGolden[T comparable, P marshalled[T]](t *testing.T, want T, golden string, size int) {
	b := must(P(&want).MarshalBinary())
	if hex.EncodeToString(b) != golden || len(b) != size {
		t.Errorf("%T is marshalled as %x", want, b)
	}
	var got T
	ok(t, P(&got).UnmarshalBinary(append(b, 0, 0)))
	refused(t, P(&got).UnmarshalBinary(b[:size-1]), verbena.ErrInvalid, "bytes")
	refused(t, P(&got).UnmarshalBinary(append(b, 0, 1)), verbena.ErrInvalid, "follows")
	refused(t, P(&got).UnmarshalBinary(make([]byte, size)), verbena.ErrInvalid, "version 0")
	if got != want {
		t.Errorf("got %+v", got)
	}
}

func TestMarshalledFormats(t *testing.T) {
	checkGolden(t, verbena.Remote{Addr: 0x0102030405060708, Len: 0x1112131415161718, Key: 0x21222324}, goldenRemote, verbena.RemoteSize)
	checkGolden(t, verbena.Endpoint{
		GID: netip.MustParseAddr("10.0.0.1"), LID: 0x0203, QPN: 0x040506, PSN: 0x070809, MTU: 4096, ReadDepth: 16,
	}, goldenEndpoint, verbena.EndpointSize)
	refused(t, errOf(verbena.Endpoint{MTU: 1 << 16}.MarshalBinary()), verbena.ErrInvalid)
}

func roundTrip[T any, P marshalled[T]](t *testing.T, b []byte) {
	if v := P(new(T)); v.UnmarshalBinary(b) == nil && !bytes.HasPrefix(b, must(v.MarshalBinary())) {
		t.Errorf("%x was read as %+v", b, v)
	}
}

func FuzzUnmarshal(f *testing.F) {
	f.Add(must(hex.DecodeString(goldenRemote)))
	f.Add(must(hex.DecodeString(goldenEndpoint)))
	f.Fuzz(func(t *testing.T, b []byte) {
		roundTrip[verbena.Remote](t, b)
		roundTrip[verbena.Endpoint](t, b)
	})
}

func TestSliceBounds(t *testing.T) {
	span, remote := verbena.KeySpan(7, 100, 10), verbena.Remote{Addr: 100, Len: 10, Key: 7}
	want := verbena.Remote{Addr: 102, Len: 8, Key: 7}
	if a, b := span.Slice(2, 10).Remote(), remote.Slice(2, 10); a != want || b != want {
		t.Errorf("got %+v and %+v", a, b)
	}
	for _, bounds := range [][2]int{{-1, 2}, {3, 2}, {0, 11}} {
		if got := remote.Slice(bounds[0], bounds[1]); got != (verbena.Remote{}) {
			t.Errorf("%v: got %+v", bounds, got)
		}
		func() {
			defer func() {
				if text := fmt.Sprint(recover()); !strings.Contains(text, "out of range with length 10") {
					t.Errorf("%v: recovered %s", bounds, text)
				}
			}()
			span.Slice(bounds[0], bounds[1])
		}()
	}
}

func TestRegionForms(t *testing.T) {
	simulate(t, func(t *testing.T, a, _ host) {
		vector := must(a.RegisterVector([][]byte{[]byte("abc"), []byte("defg")}, verbena.RemoteWrite|verbena.ZeroBased))
		if vector.Len() != 7 || vector.Span().Addr() != 0 || vector.Access()&verbena.LocalWrite == 0 {
			t.Errorf("%d bytes at %#x with %v", vector.Len(), vector.Span().Addr(), vector.Access())
		}
		for bounds, want := range map[[2]int]string{{0, 3}: "abc", {3, 7}: "defg", {4, 6}: "ef", {2, 4}: "", {0, 7}: ""} {
			if got := vector.Slice(bounds[0], bounds[1]).Bytes(); string(got) != want {
				t.Errorf("%v: got %q", bounds, got)
			}
		}
		cfg := verbena.RegionConfig{Size: 10, Addr: 0x5000, Key: 0x123400, Value: t}
		chosen := must(a.NewRegion(cfg))
		if chosen.Remote() != (verbena.Remote{Addr: 0x5000, Len: 10, Key: 0x123400}) || chosen.Value() != t || len(chosen.Bytes()) != 10 {
			t.Errorf("got %+v", chosen.Remote())
		}
		for _, bad := range []verbena.RegionConfig{
			{}, {Size: -1}, {Size: 1, Buffers: [][]byte{{1}}}, {Size: 1, Access: 1 << 9}, {Size: 1, Addr: 8, Access: verbena.ZeroBased},
		} {
			refused(t, errOf(a.NewRegion(bad)), verbena.ErrInvalid)
		}
	})
}
