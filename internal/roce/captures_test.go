package roce_test

import (
	"bytes"
	"errors"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/verbena-rdma/verbena/internal/roce"
)

const captures = "../../testdata/wire"

// A frame is a packet that was recorded beside the kernel's rxe.
type frame struct {
	flow     roce.Flow
	id       uint16
	datagram []byte
}

func (f frame) packet() []byte { return f.datagram[:len(f.datagram)-roce.ICRCLen] }

func readCapture(t testing.TB, name string) (frames []frame) {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(captures, name))
	if err != nil {
		t.Fatal(err)
	}
	r, err := pcapgo.NewReader(bytes.NewReader(data))
	if err != nil {
		t.Fatal(err)
	}
	for {
		data, _, err := r.ReadPacketData()
		if errors.Is(err, io.EOF) {
			return frames
		} else if err != nil {
			t.Fatal(err)
		}
		p := gopacket.NewPacket(data, layers.LayerTypeEthernet, gopacket.Default)
		udp := p.Layer(layers.LayerTypeUDP).(*layers.UDP)
		from, to := p.NetworkLayer().NetworkFlow().Endpoints()
		src, _ := netip.AddrFromSlice(from.Raw())
		dst, _ := netip.AddrFromSlice(to.Raw())
		f := frame{datagram: udp.Payload}
		f.flow = roce.NewFlow(netip.AddrPortFrom(src, uint16(udp.SrcPort)), netip.AddrPortFrom(dst, uint16(udp.DstPort)))
		if ip, ok := p.NetworkLayer().(*layers.IPv4); ok {
			f.id = ip.Id
		}
		frames = append(frames, f)
	}
}

func allFrames(t testing.TB) (frames []frame) {
	names, _ := filepath.Glob(captures + "/*.pcap")
	for _, name := range names {
		frames = append(frames, readCapture(t, filepath.Base(name))...)
	}
	if len(frames) < 184 {
		t.Fatalf("found %d captured packets, want at least 184", len(frames))
	}
	return frames
}

func TestCapturesDecodeAndEncodeAlike(t *testing.T) {
	for i, f := range allFrames(t) {
		var h roce.Header
		payload, err := h.Parse(f.packet())
		if err != nil {
			t.Fatalf("packet %d: %v", i, err)
		}
		if id, ok := f.flow.Verify(f.datagram, 0); !ok || id != f.id {
			t.Errorf("packet %d: Verify = %#x, %v; want ID %#x", i, id, ok, f.id)
		}
		again := bytes.Repeat([]byte{0xa5}, h.Size(len(payload))+roce.ICRCLen)
		copy(h.Put(again[:h.Size(len(payload))], len(payload)), payload)
		f.flow.Seal(again, f.id)
		if !bytes.Equal(again, f.datagram) {
			t.Errorf("packet %d (%v):\n got %x\nwant %x", i, h.Opcode, again, f.datagram)
		}
	}
}

// A round trip would not notice two fields that changed places.
func TestCapturedFields(t *testing.T) {
	for _, c := range []struct {
		file string
		op   roce.Opcode
		is   func(h roce.Header, payload []byte) bool
	}{
		{"rc-send", roce.SendOnlyImm, func(h roce.Header, p []byte) bool {
			return h.Imm == 0xdeadbeef && h.Solicited && h.AckReq && !h.MigReq && len(p) == 3
		}},
		{"rc-write", roce.WriteFirst, func(h roce.Header, p []byte) bool { return h.DMALen == 2501 && len(p) == 1024 }},
		{"rc-write", roce.WriteOnlyImm, func(h roce.Header, _ []byte) bool { return h.DMALen == 3 && h.Imm == 0xdeadbeef }},
		{"rc-atomic", roce.FetchAdd, func(h roce.Header, _ []byte) bool { return h.Value == 0x10 }},
		{"rc-atomic", roce.AtomicAck, func(h roce.Header, _ []byte) bool { return h.Value == 0x0102030405060708 }},
		{"rc-atomic", roce.CompareSwap, func(h roce.Header, _ []byte) bool { return h.Compare == 0x0102030405060718 }},
		{"rc-psn-wrap", roce.WriteFirst, func(h roce.Header, _ []byte) bool { return h.PSN == 0xfffffe }},
		{"nak-rnr", roce.Ack, func(h roce.Header, _ []byte) bool { return h.Syndrome == roce.SyndromeRNR|26 }},
		{"nak-remote-access", roce.Ack, func(h roce.Header, _ []byte) bool { return h.Syndrome == roce.NakRemoteAccess }},
		{"ud", roce.UD | roce.SendOnly, func(h roce.Header, p []byte) bool { return h.QKey == 0x11223344 && len(p) == 101 }},
		{"cm-rping", roce.UD | roce.SendOnly, func(h roce.Header, _ []byte) bool { return h.DestQP == 1 && h.SrcQP == 1 }},
	} {
		if !slices.ContainsFunc(readCapture(t, c.file+".pcap"), func(f frame) bool {
			var h roce.Header
			payload, err := h.Parse(f.packet())
			return err == nil && h.Opcode == c.op && c.is(h, payload)
		}) {
			t.Errorf("%s has no %v with the recorded values", c.file, c.op)
		}
	}
}

func TestNoFlippedBitPasses(t *testing.T) {
	for _, name := range []string{"rc-write.pcap", "ipv6-rc.pcap"} {
		for _, f := range readCapture(t, name) {
			for bit := range 8 * len(f.datagram) {
				f.datagram[bit/8] ^= 1 << (bit % 8)
				// Switches mark congestion in byte 4, so the ICRC leaves it out.
				if _, ok := f.flow.Verify(f.datagram, f.id); ok != (bit/8 == 4) {
					t.Fatalf("%s: with bit %d flipped, Verify = %v", name, bit, ok)
				}
				f.datagram[bit/8] ^= 1 << (bit % 8)
			}
		}
	}
}

func FuzzParse(f *testing.F) {
	frames := allFrames(f)
	for _, fr := range frames {
		f.Add(fr.packet())
	}
	f.Fuzz(func(t *testing.T, pkt []byte) {
		frames[0].flow.Verify(pkt, 0)
		roce.ParseGRH(pkt)
		var h, h2 roce.Header
		payload, err := h.Parse(pkt)
		if err != nil {
			return
		}
		again := make([]byte, h.Size(len(payload)))
		copy(h.Put(again, len(payload)), payload)
		payload2, err := h2.Parse(again)
		if err != nil || h2 != h || len(again) != len(pkt) || !bytes.Equal(payload, payload2) {
			t.Fatalf("%+v became %+v, %v", h, h2, err)
		}
	})
}
