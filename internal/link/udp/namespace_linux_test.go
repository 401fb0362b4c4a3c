package udp

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/linktest"
	"github.com/verbena-rdma/verbena/internal/roce"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

var addr = netip.MustParseAddr

// isolate moves the test's goroutine to a network namespace of its own, and runs
// commands of iproute2 there. The thread, and the namespace, end with the test.
func isolate(t *testing.T, commands ...string) {
	t.Helper()
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		testenv.Missing(t, "the right to make a network namespace: "+err.Error())
	}
	run(t, append([]string{"ip link set lo up"}, commands...)...)
}

func run(t *testing.T, commands ...string) {
	t.Helper()
	for _, c := range commands {
		args := strings.Fields(c)
		if out, err := exec.Command(testenv.Program(t, args[0], "iproute2"), args[1:]...).CombinedOutput(); err != nil {
			t.Fatalf("%s: %v: %s", c, err, out)
		}
	}
}

// veth is two interfaces with a cable between them.
var veth = []string{
	"ip link add va type veth peer name vb", "ip link set va up", "ip link set vb up",
	"ip address add 10.9.0.1/24 dev va",
	"ip address add fe80::a/64 dev va nodad", "ip address add fe80::b/64 dev vb nodad",
}

// A receiver solves for the ID, so only the IP header can show that it was right.
func TestICRCHasTheRealID(t *testing.T) {
	isolate(t, "ip link set lo gso_max_segs 1") // segment as for a wire
	raw := must(unix.Socket(unix.AF_INET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_UDP))
	defer unix.Close(raw)
	setOption(t, raw, unix.SOL_SOCKET, unix.SO_RCVBUF, 1<<20)
	for _, refuse := range []int{0, 1} {
		a, b := openSocket(t, Config{}), openSocket(t, Config{})
		setOption(t, a.FD(), unix.SOL_SOCKET, unix.SO_NO_CHECK, refuse)
		packets := append(write(64<<10), linktest.Packets(3, 8)...)
		linktest.Send(must(a.Path(b.Addr())), packets...)
		expect(t, b, packets...)

		flow := roce.NewFlow(netip.AddrPortFrom(a.Addr(), roce.Port), netip.AddrPortFrom(b.Addr(), roce.Port))
		buf, highest := make([]byte, 1<<16), uint16(0)
		for i := range packets {
			n, _, err := unix.Recvfrom(raw, buf, unix.MSG_DONTWAIT)
			if err != nil {
				t.Fatal(err)
			}
			want := binary.BigEndian.Uint16(buf[4:])
			if id, ok := flow.Verify(buf[28:n], 0); !ok || id != want || buf[6] != 0x40 {
				t.Errorf("packet %d: the ICRC is for ID %d (%v); the header is %x", i, id, ok, buf[:20])
			}
			highest = max(highest, want)
		}
		if (highest == 0) != (refuse == 1) {
			t.Errorf("refuse=%d: the highest ID is %d", refuse, highest)
		}
	}
}

func TestIPv6(t *testing.T) {
	isolate(t, "ip address add fd09::1/128 dev lo nodad", "ip address add fd09::2/128 dev lo nodad")
	a, b := openSocket(t, Config{Addr: addr("fd09::1")}), openSocket(t, Config{Addr: addr("fd09::2")})
	p, packets := must(a.Path(b.Addr())), write(64<<10)
	linktest.Send(p, packets...)
	expect(t, b, packets...)
	checkECN(t, a, b)
	checkUnreachable(t, a, b, netip.IPv6Loopback())

	setOption(t, a.FD(), unix.SOL_UDP, unix.UDP_NO_CHECK6_TX, 1) // as rxe sends
	linktest.Send(p, packets...)
	expect(t, b, packets...)
}

func TestLinkLocal(t *testing.T) {
	isolate(t, veth...)
	a := openSocket(t, Config{Addr: addr("fe80::a%va")})
	b := openSocket(t, Config{Addr: addr("fe80::b"), Interface: "vb"})
	there, back := must(a.Path(addr("fe80::b%va"))), must(b.Path(addr("fe80::a")))
	packets := linktest.Packets(20, 1024)
	linktest.Send(there, packets...)
	if from := expect(t, b, packets...).Sources[0]; !back.Info().From(&from) {
		t.Errorf("%+v is not the other end of %+v", from, back.Info())
	}
	linktest.Send(back, packets...)
	if from := expect(t, a, packets...).Sources[0]; !there.Info().From(&from) {
		t.Errorf("%+v is not the other end of %+v", from, there.Info())
	}
}

func TestMTUComesFromTheRoute(t *testing.T) {
	isolate(t, append(veth, "ip route add 10.9.1.0/24 dev va mtu 700")...)
	s := openSocket(t, Config{Addr: addr("10.9.0.1")})
	check := func(remote string, want int) {
		t.Helper()
		if got := must(s.Path(addr(remote))).Info().MTU; got != want {
			t.Errorf("the MTU to %s is %d, want %d", remote, got, want)
		}
	}
	check("10.9.0.1", 4096)
	check("10.9.0.2", 1024)
	check("10.9.1.2", 512)
	run(t, "ip link set va mtu 9000")
	s.ForgetRoutes()
	check("10.9.0.2", 4096)
	run(t, "ip link set va mtu 1500")
	linktest.Send(must(s.Path(addr("10.9.0.2"))), linktest.Packets(3, 4096)...)
	check("10.9.0.2", 1024)
	if _, err := s.Path(addr("10.8.0.1")); !errors.Is(err, link.ErrNoRoute) {
		t.Errorf("with no route: %v", err)
	}
}

func TestMulticastStaysOnItsInterface(t *testing.T) {
	isolate(t, append(veth, "ip route add default dev va")...)
	join := func(local, group netip.Addr) *Socket {
		s := must(Join(Config{Addr: local}, group))
		t.Cleanup(func() { s.Close() })
		return s
	}
	group, group6 := addr("239.9.9.9"), addr("ff0e::9")
	inner, outer := openSocket(t, Config{}), openSocket(t, Config{Addr: addr("10.9.0.1")})
	members := []*Socket{join(inner.Addr(), group), join(testenv.Loopback(), group)}
	outsider := join(outer.Addr(), group)
	packets := linktest.Packets(3, 256)
	for range 2 {
		linktest.Send(must(inner.Path(group)), packets[:2]...)
		linktest.Send(must(outer.Path(group)), packets[2])
		for _, m := range members {
			if from := expect(t, m, packets[:2]...).Sources[0]; from.Local != group || from.Remote != inner.Addr() {
				t.Errorf("source is %+v", from)
			}
		}
		expect(t, outsider, packets[2])
	}

	member := join(addr("fe80::b%vb"), group6)
	if p, err := openSocket(t, Config{Addr: netip.IPv6Loopback()}).Path(group6); err == nil {
		linktest.Send(p, packets[0])
	}
	linktest.Send(must(openSocket(t, Config{Addr: addr("fe80::a%va")}).Path(group6)), packets[1:]...)
	expect(t, member, packets[1:]...)
}

func TestFullSocketDelaysAndLosesNothing(t *testing.T) {
	isolate(t, "tc qdisc add dev lo root tbf rate 200mbit burst 70k limit 10m")
	wakes := 0
	a, b := openSocket(t, Config{Wake: func() { wakes++ }}), openSocket(t, Config{})
	setOption(t, a.FD(), unix.SOL_SOCKET, unix.SO_SNDBUF, 16<<10)
	p, packets := must(a.Path(b.Addr())), linktest.Packets(400, 4096)
	r, sent, refusals := new(linktest.Recorder), 0, 0
	await(t, b, r, func() bool {
		if a.Poll(r); sent < len(packets) && !a.Stalled() {
			if sent += linktest.Send(p, packets[sent:]...); sent < len(packets) {
				refusals++
			}
		}
		return len(r.Packets) == len(packets)
	})
	if !linktest.Equal(r.Packets, packets) || refusals == 0 || wakes < 2 || a.Stalled() {
		t.Errorf("%d refusals, %d wakes, PSNs %v", refusals, wakes, r.PSNs())
	}
}
