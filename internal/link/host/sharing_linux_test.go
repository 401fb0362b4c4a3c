package host

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mad"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

func TestMain(m *testing.M) {
	testenv.PlayRole(map[string]func([]string){"echo": playEcho, "blocks": playBlocks})
	os.Exit(m.Run())
}

// playEcho listens on an address, and sends each packet's payload back to a QP,
// with its own QP number in front.
func playEcho(args []string) {
	if len(args) > 2 {
		testenv.BecomeNobody()
	}
	addr, replyTo := netip.MustParseAddr(args[0]), uint32(must(strconv.Atoi(args[1])))
	d := open(&testing.T{}, Auto, addr)
	d.record(func() {
		d.onPacket = func(r received) {
			send(must(d.Route(r.from.Local, r.from.Remote, replyTo)), replyTo, word(d.qpn)+string(r.payload))
		}
	})
	fmt.Println(d.qpn, d.listen(addr).Addr.Port())
	_, _ = fmt.Scanln()
}

// An echo is a device in another process.
type echo struct {
	*testenv.Child
	qpn  uint32
	port uint16
}

func spawnEcho(t *testing.T, args ...any) *echo {
	e := &echo{Child: testenv.Spawn(t, 0, "echo", args...)}
	e.Hear(&e.qpn, &e.port)
	return e
}

type addressed struct {
	qpn     uint32
	payload string
}

// everyKindFor returns a packet for each way in which a packet names its owner.
func everyKindFor(qpn uint32, s link.Service, serial uint64) []addressed {
	all := []addressed{{qpn, word(uint32(serial))}}
	for _, kind := range []mad.Kind{mad.REQ, mad.SIDRREQ, mad.REP, mad.DREQ, mad.SIDRREP} {
		m := mad.Message{Kind: kind, Transaction: serial, RemoteID: 0xab<<24 | qpn}
		if kind == mad.REQ || kind == mad.SIDRREQ {
			m.RemoteID, m.ServiceID = 0, mad.Service(s).ID()
			m.Data = mad.IPHeader{From: netip.AddrPortFrom(localhost, 1), To: s.Addr.Addr()}.Append(nil)
		}
		var b [mad.Size]byte
		m.Put(&b)
		all = append(all, addressed{mad.QPN, string(b[:])})
	}
	return all
}

func TestMisdirectedPacketsAreForwarded(t *testing.T) {
	addr, far := testenv.Loopback(), testenv.Loopback()
	first, second, client := open(t, Auto, addr), open(t, UDP, addr), open(t, UDP, far)
	own, other := first.listen(addr), second.listen(addr)
	for _, d := range []*device{first, second} {
		d.Fabric.(*fabric).openedPort(addr).steering.close()
	}
	toFirst := []unix.SockFilter{{Code: unix.BPF_RET}}
	if err := attach(first.Fabric.(*fabric).openedPort(addr).FD(), toFirst); err != nil {
		t.Fatal(err)
	}
	closed := open(t, Auto, addr) // it has not opened the port
	p := must(client.Route(far, addr, 0))
	for to, packets := range map[*device][]addressed{
		second: everyKindFor(second.qpn, other, 1),
		// What is nobody's goes to whoever got it, to be rejected.
		first: slices.Concat(everyKindFor(first.qpn, own, 2), everyKindFor(closed.qpn, service(addr, 1), 3)[1:]),
	} {
		for _, packet := range packets {
			send(p, packet.qpn, packet.payload)
			if got, want := to.expect(packet.payload).from, (link.Source{Kind: link.UDP, Local: addr, Remote: far, Kin: true}); got != want {
				t.Errorf("it came from %+v, want %+v", got, want)
			}
		}
	}
	send(p, closed.qpn, "unasked")
	first.await("the drop", func() bool { return first.dropped[link.NoOwner] == 1 })
}

func TestSharedPortOutlivesItsMembers(t *testing.T) {
	addr, far := testenv.Loopback(), testenv.Loopback()
	client := open(t, UDP, far)
	// The kernel's own choice depends on the source, so some of these would miss.
	var paths []link.Path
	for range 32 {
		paths = append(paths, must(client.Route(testenv.Loopback(), addr, 0)))
	}
	serial := uint64(0)
	answers := func(e *echo, p link.Path) bool {
		serial++
		for _, packet := range everyKindFor(e.qpn, service(addr, e.port), serial) {
			send(p, packet.qpn, packet.payload)
			if !client.within(time.Second, func() bool {
				return slices.ContainsFunc(client.packets, func(r received) bool { return string(r.payload) == word(e.qpn)+packet.payload })
			}) {
				return false
			}
		}
		client.record(func() { client.packets = nil })
		return true
	}
	allAnswer := func(when string, echoes ...*echo) {
		t.Helper()
		for _, e := range echoes {
			for start := time.Now(); slices.ContainsFunc(paths, func(p link.Path) bool { return !answers(e, p) }); {
				if time.Since(start) > patience {
					t.Fatalf("%s: QP %#x does not answer", when, e.qpn)
				}
			}
		}
	}
	join := func() *echo { return spawnEcho(t, addr, client.qpn) }

	a, b, c, d := join(), join(), join(), join()
	allAnswer("at first", a, b, c, d)
	b.Stop()
	allAnswer("with one stopped", a, c, d)
	a.Kill()
	allAnswer("after the first was killed", d, c)
	e := join()
	allAnswer("after one more joined", e, c, d)
	d.Tell()
	e.Stop()
	allAnswer("after one exited and the last was stopped", c)
	b.Continue()
	e.Continue()
	allAnswer("after all went on", b, c, e)
}

func TestAnotherUserIsReachedOverUDP(t *testing.T) {
	testenv.Root(t, "to be two users")
	addr, d := testenv.Loopback(), open(t, Auto)
	e := spawnEcho(t, addr, d.qpn, "nobody")
	local := must(d.Source(addr)).IP
	for _, p := range []link.Path{must(d.Find(t.Context(), local, service(addr, e.port), false)), must(d.Route(local, addr, e.qpn))} {
		send(p, e.qpn, "hello")
		if from := d.expect(word(e.qpn) + "hello").from; from.Kind != link.UDP || !p.Info().From(&from) {
			t.Errorf("sent by %+v, answered from %+v", p.Info(), from)
		}
	}
	if _, _, err := d.Listen(service(addr, 1)); !errors.Is(err, link.ErrInUse) || !strings.Contains(err.Error(), "another user") {
		t.Errorf("Listen: %v", err)
	}
}

// playBlocks claims a million QP numbers.
func playBlocks([]string) {
	_ = unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 256, Max: 256})
	d := open(&testing.T{}, SHM)
	for range 256 {
		fmt.Println(must(d.ClaimBlock()))
	}
	_, _ = fmt.Scanln()
}

func TestAMillionQPsShareOneChannel(t *testing.T) {
	d, child := open(t, SHM), testenv.Spawn(t, 0, "blocks")
	blocks, peers := map[uint32]bool{}, map[uint64]bool{}
	for range 256 {
		var block uint32
		if child.Hear(&block); block == 0 || block >= blockCount-1 {
			t.Fatalf("block %d", block)
		}
		blocks[block] = true
	}
	child.Stop()
	for block := range blocks {
		peers[must(d.Route(localhost, localhost, block*link.BlockSize)).Info().Peer] = true
	}
	if _, rings := testenv.Holdings("verbena-ring"); len(blocks) != 256 || len(peers) != 1 || peers[0] || rings != 1 {
		t.Errorf("%d blocks, peers %v, %d rings", len(blocks), peers, rings)
	}
}

func TestCloseLeavesNothing(t *testing.T) {
	cycle := func(t *testing.T) {
		addr := testenv.Loopback()
		group := netip.AddrFrom4([4]byte(append([]byte{239}, addr.AsSlice()[1:]...)))
		a, b := open(t, Auto, addr), open(t, UDP, addr)
		for _, d := range []*device{a, b} {
			d.listen(addr)
			must(d.Join(addr, group))
		}
		send(must(a.Route(addr, group, qpnMask)), qpnMask, "all")
		a.expect("all")
		b.expect("all")
	}
	t.Run("first", cycle)
	before, _ := testenv.Holdings("")
	t.Run("second", cycle)
	if fds, maps := testenv.Holdings("verbena"); fds != before || maps != 0 {
		t.Errorf("%d descriptors, were %d; %d mappings", fds, before, maps)
	}
}

func TestQuietSocketsAreNotPolled(t *testing.T) {
	addr := testenv.Loopback()
	d := open(t, UDP, addr)
	for range 2 {
		send(must(d.Route(addr, addr, d.qpn)), d.qpn, "x")
		d.expect("x")
		for start := time.Now(); d.Fabric.(*fabric).sockets.hot.Load() != nil; time.Sleep(100 * time.Microsecond) {
			if d.Poll(); time.Since(start) > patience {
				t.Fatal("the socket stays hot")
			}
		}
	}
}

func TestAddressesComeAndGo(t *testing.T) {
	ip := testenv.OwnNetwork(t)
	if ip == nil {
		return
	}
	v4, v6, later := netip.MustParseAddr("10.9.0.1"), netip.MustParseAddr("fd09::1"), netip.MustParseAddr("10.9.1.1")
	for _, args := range []string{
		"link set lo up", "link add one type veth peer name two", "addr add fd09::1/64 dev one nodad",
		"addr add 10.9.0.1/24 dev one", "link set one up", "link set two up",
	} {
		ip(args)
	}
	d, forced := open(t, Auto), open(t, UDP)
	table := func(want ...netip.Addr) {
		t.Helper()
		d.await(fmt.Sprint("the table ", want), func() bool {
			return slices.EqualFunc(d.Addrs(), want, func(a link.Addr, ip netip.Addr) bool { return a.IP == ip && a.Up == ip.IsValid() })
		})
	}
	table(v4, v6, localhost, netip.IPv6Loopback())
	if a := must(d.Source(netip.MustParseAddr("10.9.0.77"))); a != (link.Addr{IP: v4, Interface: "one", MTU: 1024, Up: true}) {
		t.Errorf("the source is %+v", a)
	}
	if _, err := d.Source(netip.MustParseAddr("10.8.0.1")); !errors.Is(err, link.ErrNoRoute) {
		t.Errorf("no route: %v", err)
	}

	// A routable address sends IP multicast too, and its members get one copy.
	for local, group := range map[netip.Addr]string{v4: "239.1.2.3", v6: "ff0e::5"} {
		group, quiet := netip.MustParseAddr(group), open(t, SHM)
		members := map[*device]link.Kind{d: link.UDP, forced: link.UDP, quiet: link.SHM}
		for member := range members {
			must(member.Join(local, group))
		}
		for _, payload := range []string{"one", "two"} {
			send(must(d.Route(local, group, qpnMask)), qpnMask, payload)
			for member, kind := range members {
				if got := member.expect(payload).from.Kind; got != kind {
					t.Errorf("%v came by %v, want %v", group, got, kind)
				}
			}
		}
	}

	port := d.listen(netip.IPv6Unspecified()).Addr.Port()
	ip("addr add 10.9.1.1/24 dev two")
	ip("addr del 10.9.0.1/24 dev one")
	table(netip.Addr{}, v6, localhost, netip.IPv6Loopback(), later)
	d.await("the wildcard to cover it", func() bool { return d.Fabric.(*fabric).openedPort(later) != nil })
	forced.await("the new address", func() bool { return len(forced.Addrs()) == 5 })
	for _, addr := range []netip.Addr{later, v6} {
		send(must(forced.Find(t.Context(), addr, service(addr, port), false)), d.qpn, "hello")
		d.expect("hello")
	}
	ip("addr add 10.9.0.1/24 dev one")
	table(v4, v6, localhost, netip.IPv6Loopback(), later)
}
