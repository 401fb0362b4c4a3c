package pcap_test

import (
	"bytes"
	"errors"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/faults"
	"github.com/verbena-rdma/verbena/internal/link/linktest"
	"github.com/verbena-rdma/verbena/internal/link/pcap"
	"github.com/verbena-rdma/verbena/internal/link/sim"
	"github.com/verbena-rdma/verbena/internal/roce"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

var addrA, addrB = netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")

func tempFile(t *testing.T) string { return filepath.Join(t.TempDir(), "capture.pcap") }

func wrap(t *testing.T, inner link.Fabric, name string) link.Fabric {
	t.Helper()
	f, err := pcap.Wrap(inner, name)
	if err != nil {
		t.Fatal(err)
	}
	return f
}

// read returns the packets of a capture that have a valid ICRC, the source of
// each, and the number of other frames.
func read(t *testing.T, name string) (packets [][]byte, sources []netip.Addr, bad int) {
	t.Helper()
	data, _ := os.ReadFile(name)
	r, err := pcapgo.NewReader(bytes.NewReader(data))
	for err == nil {
		if data, _, err = r.ReadPacketData(); err != nil {
			break
		}
		p := gopacket.NewPacket(data, r.LinkType(), gopacket.Default)
		udp, ends := p.TransportLayer().(*layers.UDP), p.NetworkLayer().NetworkFlow()
		from := netip.AddrPortFrom(netip.MustParseAddr(ends.Src().String()), uint16(udp.SrcPort))
		flow := roce.NewFlow(from, netip.AddrPortFrom(netip.MustParseAddr(ends.Dst().String()), roce.Port))
		if id, ok := flow.Verify(udp.Payload, 0); !ok || id != 0 {
			bad++
			continue
		}
		packets, sources = append(packets, udp.Payload[:len(udp.Payload)-roce.ICRCLen]), append(sources, from.Addr())
	}
	if !errors.Is(err, io.EOF) {
		t.Fatal(err)
	}
	return packets, sources, bad
}

func TestBothDirections(t *testing.T) {
	for _, kind := range []link.Kind{link.Sim, link.SHM} {
		name, net := tempFile(t), sim.NewNetwork(sim.Config{Foreign: true})
		var inner link.Fabric = net.Attach(addrA)
		if kind == link.SHM {
			inner = &linktest.Local{Fabric: inner, Kind: kind}
		}
		a, b := wrap(t, inner, name), net.Attach(addrB)
		atA, atB := linktest.Start(t, a), linktest.Start(t, b)
		p, packets := linktest.Route(t, a, b), linktest.Packets(3, 33)
		p.Begin()
		p.Next(12, false)
		p.Cancel()
		p.End()
		linktest.Send(p, packets[:2]...)
		linktest.Send(linktest.Route(t, b, a), packets[2])
		a.Poll()
		b.Poll()
		got, sources, bad := read(t, name)
		if !linktest.Equal(got, packets) || bad != 0 || !slices.Equal(sources, []netip.Addr{addrA, addrA, addrB}) {
			t.Errorf("%v: %d packets from %v, and %d bad ones", kind, len(got), sources, bad)
		}
		if !linktest.Equal(append(atB.Packets, atA.Packets...), packets) {
			t.Errorf("%v: delivered %v and %v", kind, atB.PSNs(), atA.PSNs())
		}
		if local, ok := inner.(*linktest.Local); ok {
			if local.Handler.Granted(nil, 0, nil); atA.Grants != 0 || p.Info().Direct || p.Info().Sharer != nil {
				t.Errorf("data can pass unseen: %d grants, %+v", atA.Grants, p.Info())
			}
		}
	}
}

func TestTalkingToItself(t *testing.T) {
	for _, kind := range []link.Kind{link.Sim, link.Self} {
		name, net := tempFile(t), sim.NewNetwork(sim.Config{})
		var inner link.Fabric = net.Attach(addrA)
		if kind == link.Self {
			inner = &linktest.Local{Fabric: inner, Kind: kind}
		}
		a := wrap(t, inner, name)
		linktest.Start(t, a)
		want := slices.Repeat(linktest.Packets(2, 8), 2)
		linktest.Send(linktest.Route(t, a, a), want...)
		if kind == link.Sim { // another process with the same address
			want = append(want, linktest.Packet(9, 8))
			net.Inject(addrA, addrA, want[4])
		}
		a.Poll()
		if got, _, _ := read(t, name); !linktest.Equal(got, want) {
			t.Errorf("%v: %d packets, want %d", kind, len(got), len(want))
		}
	}
}

func TestCorruptionShows(t *testing.T) {
	name, net := tempFile(t), sim.NewNetwork(sim.Config{})
	a, b := faults.Wrap(wrap(t, net.Attach(addrA), name), faults.Config{Corrupt: 0.5}), net.Attach(addrB)
	linktest.Start(t, a)
	atB := linktest.Start(t, b)
	linktest.Send(linktest.Route(t, a, b), linktest.Packets(400, 0)...)
	b.Poll()
	if got, _, bad := read(t, name); !linktest.Equal(got, atB.Packets) || bad == 0 || bad != atB.Drops[link.BadICRC] {
		t.Errorf("%d good and %d bad in the capture; %d and %v arrived", len(got), bad, len(atB.Packets), atB.Drops)
	}
}

func TestProcessesShareAFile(t *testing.T) {
	const processes, count = 4, 300
	packets := linktest.Packets(count, 4096)
	if name := os.Getenv("TEST_CAPTURE"); name != "" {
		a := wrap(t, sim.NewNetwork(sim.Config{}).Attach(addrA), name)
		a.Start(new(linktest.Recorder))
		p, _ := a.Route(addrA, addrB, 0)
		linktest.Send(p, packets...)
		return // without Close
	}
	name := tempFile(t)
	var children []*exec.Cmd
	for range processes {
		c := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		c.Env = append(os.Environ(), "TEST_CAPTURE="+name)
		if err := c.Start(); err != nil {
			t.Fatal(err)
		}
		children = append(children, c)
	}
	for _, c := range children {
		if err := c.Wait(); err != nil {
			t.Error(err)
		}
	}
	if got, _, bad := read(t, name); len(got) != processes*count || bad != 0 {
		t.Errorf("%d good and %d bad packets", len(got), bad)
	}
}

func TestRefusesOtherFiles(t *testing.T) {
	name := tempFile(t)
	if err := os.WriteFile(name, []byte("notes"), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, name := range []string{name, filepath.Join(name, "below"), t.TempDir()} {
		if _, err := pcap.Wrap(nil, name); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("%s: %v", name, err)
		}
	}
	if data, _ := os.ReadFile(name); string(data) != "notes" {
		t.Errorf("the file now holds %q", data)
	}
}

func TestTsharkDecodesEveryOpcode(t *testing.T) {
	tshark, name := testenv.Program(t, "tshark", "tshark"), tempFile(t)
	var want []string
	for _, local := range []netip.Addr{addrA, netip.MustParseAddr("fd09::1")} {
		a := wrap(t, sim.NewNetwork(sim.Config{}).Attach(local), name)
		linktest.Start(t, a)
		p, _ := a.Route(local, local.Next(), 0)
		for op := range 256 {
			h := roce.Header{Opcode: roce.Opcode(op), DestQP: 0x1001, SrcQP: 0x2002}
			sizes := []int{0}
			if traits := h.Opcode.Traits(); traits == 0 {
				continue
			} else if traits&roce.HasPayload != 0 {
				sizes = []int{0, 101, 32 << 10}
			}
			for _, size := range sizes {
				h.PSN = roce.PSN(len(want))
				linktest.Send(p, linktest.Encode(h, size))
				want = append(want, strconv.Itoa(op)+","+strconv.Itoa(len(want))+",1,,")
			}
		}
	}
	// These two guess at payloads, and take a short one for a broken message of theirs.
	out, err := exec.Command(tshark, "-n", "-r", name, "--disable-protocol", "rpcordma", "--disable-protocol", "infiniband.eoib",
		"-o", "ip.check_checksum:TRUE", "-o", "udp.check_checksum:TRUE", "-T", "fields", "-E", "separator=,",
		"-e", "infiniband.bth.opcode", "-e", "infiniband.bth.psn", "-e", "udp.checksum.status",
		"-e", "_ws.malformed", "-e", "_ws.expert.message").Output()
	got := strings.Split(strings.TrimSpace(string(out)), "\n")
	if err != nil || len(got) != len(want) {
		t.Fatalf("%d frames, want %d: %v", len(got), len(want), err)
	}
	for i := range want {
		if got[i] != want[i] {
			t.Errorf("got %q, want %q", got[i], want[i])
		}
	}
}
