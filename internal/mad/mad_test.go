package mad

import (
	"bytes"
	"errors"
	"net/netip"
	"os"
	"reflect"
	"slices"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"
	"pgregory.net/rapid"
)

var captures = map[string][]Kind{
	"cm-rping":            {REQ, REP, RTU, DREQ, DREP},
	"ipv6-cm-rping":       {REQ, REP, RTU, DREQ, DREP},
	"cm-reject":           {REQ, REJ},
	"cm-sidr":             {SIDRREQ, SIDRREP},
	"cm-sidr-no-listener": {SIDRREQ, SIDRREP},
}

// datagrams returns the management datagrams in a capture of Linux's traffic.
func datagrams(t testing.TB, name string) (out [][]byte) {
	f, err := os.Open("../../testdata/wire/" + name + ".pcap")
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	r, err := pcapgo.NewReader(f)
	if err != nil {
		t.Fatal(err)
	}
	const headers, icrc = 20, 4
	for frame, _, err := r.ReadPacketData(); err == nil; frame, _, err = r.ReadPacketData() {
		p := gopacket.NewPacket(frame, layers.LayerTypeEthernet, gopacket.Default).TransportLayer().LayerPayload()
		if len(p) == headers+Size+icrc {
			out = append(out, p[headers:headers+Size])
		}
	}
	return out
}

func parse(t interface{ Fatal(...any) }, b []byte) (m Message) {
	if err := m.Parse(b); err != nil {
		t.Fatal(err)
	}
	return m
}

func TestCapturesEncodeToTheSameBytes(t *testing.T) {
	for name, want := range captures {
		var got []Kind
		for _, b := range datagrams(t, name) {
			m := parse(t, b)
			got = append(got, m.Kind)
			if s, from, data, err := m.Request(); err == nil {
				m.ServiceID, m.Data = s.ID(), append(IPHeader{from, s.Addr.Addr()}.Append(nil), data...)
			}
			var again [Size]byte
			if m.Put(&again); !bytes.Equal(again[:], b) {
				t.Errorf("%s %v:\n got %x\nwant %x", name, m.Kind, again, b)
			}
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s has %v, want %v", name, got, want)
		}
	}
}

// The expected values are those that tshark shows, but for the flow label,
// where it has an offset wrong.
func TestCapturedFields(t *testing.T) {
	const tid, dialer, listener = 0x2bc6525cc, 0xcc2565bc, 0x15cd38d6
	for _, c := range []struct {
		file  string
		index int
		want  Message
	}{
		{"cm-rping", 0, Message{Kind: REQ, Transaction: tid, LocalID: dialer, ServiceID: 0x1061c06, GUID: 0xfffe000002,
			QPN: 0x21, PSN: 0xe62804, PKey: 0xffff, ResponderDepth: 1, ReadDepth: 1, RetryCount: 7, RNRRetry: 7, MTU: 3,
			LocalTimeout: 20, RemoteTimeout: 20, MaxRetries: 15, Path: Path{LocalLID: 0xffff, RemoteLID: 0xffff,
				LocalGID: netip.MustParseAddr("192.0.2.2").As16(), RemoteGID: netip.MustParseAddr("192.0.2.3").As16(),
				FlowLabel: 0x910ee, HopLimit: 64, AckTimeout: 19}}},
		{"cm-rping", 1, Message{Kind: REP, Transaction: tid, LocalID: listener, RemoteID: dialer, QPN: 0x21, PSN: 0xbf2228,
			ResponderDepth: 1, ReadDepth: 1, AckDelay: 15, RNRRetry: 7, GUID: 0xfffe000003}},
		{"cm-rping", 3, Message{Kind: DREQ, Transaction: tid, LocalID: dialer, RemoteID: listener, QPN: 0x21}},
		{"cm-reject", 1, Message{Kind: REJ, Transaction: tid + 1, RemoteID: 0xcd2565bc, Reason: RejectInvalidServiceID}},
		{"cm-sidr", 1, Message{Kind: SIDRREP, Transaction: tid + 2, RemoteID: 0xce2565bc, ServiceID: 0x1111c06, QPN: 0x22, QKey: 0x01234567}},
		{"cm-sidr-no-listener", 1, Message{Kind: SIDRREP, Transaction: tid + 3, RemoteID: 0xcf2565bc, ServiceID: 0x1111c06, Reason: StatusUnsupported}},
	} {
		got := parse(t, datagrams(t, c.file)[c.index])
		if got.Data = nil; !reflect.DeepEqual(got, c.want) {
			t.Errorf("%s %d:\n got %+v\nwant %+v", c.file, c.index, got, c.want)
		}
	}
}

func TestOwner(t *testing.T) {
	at := netip.MustParseAddrPort
	for _, c := range []struct {
		file    string
		index   int
		service Service
		id      uint32
	}{
		{"cm-rping", 0, Service{SpaceTCP, at("192.0.2.3:7174")}, 0xcc2565bc},
		{"ipv6-cm-rping", 0, Service{SpaceTCP, at("[2001:db8::3]:7174")}, 0xc82565bc},
		{"cm-sidr", 0, Service{SpaceUDP, at("192.0.2.3:7174")}, 0xce2565bc},
		{"cm-rping", 1, Service{}, 0xcc2565bc},
		{"cm-rping", 2, Service{}, 0x15cd38d6},
		{"cm-sidr", 1, Service{}, 0xce2565bc},
	} {
		s, id, isRequest, ok := Owner(datagrams(t, c.file)[c.index])
		if !ok || s != c.service || id != c.id || isRequest != (c.index == 0) {
			t.Errorf("%s %d: %v %#x %v %v", c.file, c.index, s, id, isRequest, ok)
		}
	}
}

func TestRefusals(t *testing.T) {
	req := datagrams(t, "cm-rping")[0]
	with := func(i int, v byte) []byte { b := slices.Clone(req); b[i] = v; return b }
	for i, c := range []struct {
		b    []byte
		want error
	}{
		{req[:Size-1], ErrSize}, {with(1, 3), ErrClass}, {with(17, 0x19), ErrKind},
		{with(32, 1), ErrNotIP}, {with(164, 1), ErrNotIP}, {with(165, 0x50), ErrNotIP},
	} {
		var m Message
		err := m.Parse(c.b)
		if err == nil {
			_, _, _, err = m.Request()
		}
		if _, _, _, ok := Owner(c.b); ok || !errors.Is(err, c.want) {
			t.Errorf("case %d: owned %v, error %v, want %v", i, ok, err, c.want)
		}
	}
}

func TestMTUCodes(t *testing.T) {
	for n, want := range map[int]int{0: 256, 256: 256, 1023: 512, 1024: 1024, 4096: 4096, 65536: 4096} {
		if got := MTUBytes(MTUCode(n)); got != want {
			t.Errorf("MTU within %d is %d, want %d", n, got, want)
		}
	}
}

// checkStable checks that a datagram that parses survives being encoded again,
// which sets no bit that it did not have.
func checkStable(t interface{ Fatal(...any) }, b []byte) {
	var m Message
	if Owner(b); m.Parse(b) != nil {
		return
	}
	var again [Size]byte
	m.Put(&again)
	if got := parse(t, again[:]); !reflect.DeepEqual(got, m) {
		t.Fatal(got, "is not", m)
	}
	for i := range again {
		if again[i]&^b[i] != 0 {
			t.Fatal("invented bits in byte", i)
		}
	}
}

func TestAnyBodyIsStable(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var b [Size]byte
		(&Message{Kind: Kind(rapid.IntRange(int(REQ), int(SIDRREP)).Draw(t, "kind"))}).Put(&b)
		copy(b[headerSize:], rapid.SliceOfN(rapid.Byte(), Size, Size).Draw(t, "body"))
		checkStable(t, b[:])
	})
}

func FuzzParse(f *testing.F) {
	for name := range captures {
		for _, b := range datagrams(f, name) {
			f.Add(b)
		}
	}
	f.Fuzz(func(t *testing.T, b []byte) { checkStable(t, b) })
}
