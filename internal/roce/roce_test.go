package roce_test

import (
	"bytes"
	"errors"
	"net/netip"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/internal/roce"
)

func validOpcodes() (ops []roce.Opcode) {
	for op := range 256 {
		if roce.Opcode(op).Traits() != 0 {
			ops = append(ops, roce.Opcode(op))
		}
	}
	return ops
}

func TestOpcodes(t *testing.T) {
	if n := len(validOpcodes()); n != 23+12+2+2 {
		t.Errorf("%d valid opcodes", n)
	}
	for op, want := range map[roce.Opcode]string{
		0x17: "RC SendOnlyInvalidate", 0x2b: "UC WriteOnlyImm", 0x65: "UD SendOnlyImm",
		0x81: "CNP", 0xc0: "ReadCredit", 0x15: "opcode 0x15", 0x2c: "opcode 0x2c",
	} {
		if op.String() != want {
			t.Errorf("%#x is %q, want %q", uint8(op), op, want)
		}
	}
}

func drawHeader(t *rapid.T) roce.Header {
	u24, u32, u64 := rapid.Uint32Max(1<<24-1), rapid.Uint32(), rapid.Uint64()
	h := roce.Header{
		Opcode:    rapid.SampledFrom(validOpcodes()).Draw(t, "opcode"),
		Solicited: rapid.Bool().Draw(t, "solicited"),
		MigReq:    rapid.Bool().Draw(t, "migreq"),
		AckReq:    rapid.Bool().Draw(t, "ackreq"),
		DestQP:    u24.Draw(t, "qp"),
		PSN:       roce.PSN(u24.Draw(t, "psn")),
	}
	has := func(traits roce.Traits) bool { return h.Opcode.Traits()&traits != 0 }
	if has(roce.HasRETH | roce.IsAtomic) {
		h.Addr, h.RKey = u64.Draw(t, "addr"), u32.Draw(t, "rkey")
	}
	if has(roce.HasRETH) {
		h.DMALen = u32.Draw(t, "length")
	}
	if has(roce.IsAtomic | roce.IsAtomicAck) {
		h.Value = u64.Draw(t, "value")
	}
	if has(roce.IsAtomic) {
		h.Compare = u64.Draw(t, "compare")
	}
	if has(roce.HasAETH) {
		h.Syndrome, h.MSN = rapid.Byte().Draw(t, "syndrome"), u24.Draw(t, "msn")
	}
	if has(roce.HasImm | roce.HasIETH) {
		h.Imm = u32.Draw(t, "imm")
	}
	if has(roce.HasDETH) {
		h.QKey, h.SrcQP = u32.Draw(t, "qkey"), u24.Draw(t, "source")
	}
	return h
}

func TestHeaderRoundTrip(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		h := drawHeader(t)
		var payload []byte
		if h.Opcode.Traits()&roce.HasPayload != 0 {
			payload = rapid.SliceOf(rapid.Byte()).Draw(t, "payload")
		}
		size := h.Size(len(payload))
		pkt, dirty := make([]byte, size), bytes.Repeat([]byte{0xff}, size)
		copy(h.Put(pkt, len(payload)), payload)
		copy(h.Put(dirty, len(payload)), payload)
		if !bytes.Equal(pkt, dirty) {
			t.Fatalf("Put left bytes unwritten: %x", dirty)
		}
		var got roce.Header
		p, err := got.Parse(pkt)
		if err != nil || got != h || !bytes.Equal(p, payload) || roce.DestQP(pkt) != h.DestQP {
			t.Fatalf("got %+v, %x, %v", got, p, err)
		}
	})
}

func TestParseRefuses(t *testing.T) {
	pkt := func(op roce.Opcode, flags byte, pkey uint16, n int) []byte {
		return append([]byte{byte(op), flags, byte(pkey >> 8), byte(pkey)}, make([]byte, n-4)...)
	}
	for i, c := range []struct {
		pkt  []byte
		want error
	}{
		{nil, roce.ErrShort},
		{pkt(roce.WriteOnly, 0, 0xffff, 24), roce.ErrShort},
		{pkt(roce.UD|roce.SendFirst, 0, 0xffff, 64), roce.ErrOpcode},
		{pkt(roce.SendOnly, 1, 0xffff, 12), roce.ErrVersion},
		{pkt(roce.SendOnly, 0, 0x8001, 12), roce.ErrPKey},
		{pkt(roce.SendOnly, 0, 0x7fff, 12), nil},
		{pkt(roce.SendOnly, 0x10, 0xffff, 12), roce.ErrPadding},
		{pkt(roce.SendOnly, 0, 0xffff, 13), roce.ErrPadding},
		{pkt(roce.Ack, 0, 0xffff, 20), roce.ErrPayload},
	} {
		if _, err := new(roce.Header).Parse(c.pkt); !errors.Is(err, c.want) {
			t.Errorf("case %d: got %v, want %v", i, err, c.want)
		}
	}
}

func TestPSN(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := roce.PSN(rapid.Uint32Max(1<<24-1).Draw(t, "psn"))
		d := rapid.Int32Range(-1<<23, 1<<23-1).Draw(t, "distance")
		if q := p.Add(uint32(d)); q >= 1<<24 || q.Sub(p) != d {
			t.Fatalf("%#x is %d from the start", q, q.Sub(p))
		}
	})
}

func TestTimes(t *testing.T) {
	for code, µs := range map[uint8]time.Duration{0: 655360, 1: 10, 2: 20, 3: 30, 4: 40, 5: 60, 12: 640, 13: 960, 0x3a: 81920, 31: 491520} {
		if got := roce.RNRDelay(code); got != µs*time.Microsecond {
			t.Errorf("RNRDelay(%d) = %v, want %d µs", code, got, µs)
		}
	}
	for code, want := range map[uint8]time.Duration{0: 0, 1: 8192, 14: 67108864, 31: 8796093022208} {
		if got := roce.AckTimeout(code); got != want {
			t.Errorf("AckTimeout(%d) = %v, want %v", code, got, want)
		}
	}
}

func TestPathMTU(t *testing.T) {
	for _, c := range [][3]int{{68, 256, 256}, {1088, 1024, 512}, {1087, 512, 512}, {1500, 1024, 1024}, {4180, 4096, 4096}, {65536, 4096, 4096}} {
		if v4, v6 := roce.PathMTU(c[0], false), roce.PathMTU(c[0], true); v4 != c[1] || v6 != c[2] {
			t.Errorf("PathMTU(%d) = %d and %d, want %d", c[0], v4, v6, c[1:])
		}
	}
}

func drawAddrs(t *rapid.T) (src, dst netip.Addr) {
	n := rapid.SampledFrom([]int{4, 16}).Draw(t, "family")
	src, _ = netip.AddrFromSlice(rapid.SliceOfN(rapid.Byte(), n, n).Draw(t, "src"))
	dst, _ = netip.AddrFromSlice(rapid.SliceOfN(rapid.Byte(), n, n).Draw(t, "dst"))
	return src.Unmap(), dst.Unmap()
}

func TestGRH(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		src, dst := drawAddrs(t)
		var grh [40]byte
		roce.PutGRH(&grh, src, dst, 4*rapid.IntRange(5, 1030).Draw(t, "words"))
		if s, d, ok := roce.ParseGRH(grh[:]); !ok || s != src || d != dst {
			t.Fatalf("got %v, %v, %v", s, d, ok)
		}
	})

	// The first header of rc-send.pcap, with its checksum adjusted for ID 0.
	want := [40]byte{20: 0x45, 0, 0x04, 0x2c, 0, 0, 0x40, 0, 0x40, 0x11, 0xb2, 0xbb, 192, 0, 2, 2, 192, 0, 2, 3}
	src := netip.MustParseAddr("192.0.2.2")
	var grh [40]byte
	if roce.PutGRH(&grh, src, src.Next(), 12+1024); grh != want {
		t.Errorf("got %x, want %x", grh, want)
	}
	grh[0] = 0x60
	if s, _, _ := roce.ParseGRH(grh[:]); s != src {
		t.Errorf("with rubbish before the IPv4 header, the source is %v", s)
	}
	if _, _, ok := roce.ParseGRH(make([]byte, 40)); ok {
		t.Error("zeros are a GRH")
	}
}

func TestVerifySolvesForID(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		src, dst := drawAddrs(t)
		flow := roce.NewFlow(netip.AddrPortFrom(src, rapid.Uint16().Draw(t, "port")), netip.AddrPortFrom(dst, roce.Port))
		d := bytes.Repeat(rapid.SliceOfN(rapid.Byte(), 4, 4).Draw(t, "word"), rapid.IntRange(4, 16000).Draw(t, "words"))
		id := rapid.Uint16().Draw(t, "id")
		flow.Seal(d, id)
		if got, ok := flow.Verify(d, rapid.Uint16().Draw(t, "guess")); !ok || src.Is4() && got != id {
			t.Fatalf("got %#x, %v", got, ok)
		}
	})
}

func BenchmarkPutParse(b *testing.B) {
	h := roce.Header{Opcode: roce.WriteOnly, DMALen: 8}
	pkt := make([]byte, h.Size(8))
	for b.Loop() {
		h.Put(pkt, 8)
		if _, err := h.Parse(pkt); err != nil {
			b.Fatal(err)
		}
	}
}

func BenchmarkVerify(b *testing.B) {
	end := netip.MustParseAddrPort("127.0.0.1:4791")
	flow := roce.NewFlow(end, end)
	for _, c := range []struct {
		name  string
		size  int
		guess uint16
	}{{"8", 8, 0}, {"8/solve", 8, 1}, {"4096", 4096, 0}, {"4096/solve", 4096, 1}} {
		b.Run(c.name, func(b *testing.B) {
			d := make([]byte, roce.BTHLen+c.size+roce.ICRCLen)
			flow.Seal(d, 0)
			b.ReportAllocs()
			for b.Loop() {
				if _, ok := flow.Verify(d, c.guess); !ok {
					b.Fatal("bad ICRC")
				}
			}
		})
	}
}
