package host

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/roce"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

func (d *device) ports() int { return len(d.Fabric.(*fabric).openedPorts()) }

func TestEachPairOfLinks(t *testing.T) {
	for _, c := range []struct {
		a, b Link
		want link.Kind
	}{{Auto, Auto, link.SHM}, {Auto, SHM, link.SHM}, {SHM, SHM, link.SHM}, {Auto, UDP, link.UDP}, {UDP, Auto, link.UDP}, {UDP, UDP, link.UDP}} {
		for _, oneAddr := range []bool{false, true} {
			t.Run(fmt.Sprint(c.a, c.b, oneAddr), func(t *testing.T) {
				addrA, addrB := testenv.Loopback(), testenv.Loopback()
				if oneAddr {
					addrB = addrA
				}
				a, b := open(t, c.a, addrA), open(t, c.b, addrB)
				there, back := must(a.Route(addrA, addrB, b.qpn)), must(b.Route(addrB, addrA, a.qpn))
				for _, way := range []struct {
					path, reverse link.Path
					to            *device
				}{{there, back, b}, {back, there, a}} {
					send(way.path, way.to.qpn, "hello")
					from, info := way.to.expect("hello").from, way.path.Info()
					if info.Kind != c.want || from.Kind != c.want || from.Local != info.Remote || from.Remote != info.Local ||
						!from.Kin || !way.reverse.Info().From(&from) {
						t.Errorf("sent by %+v, got from %+v, and would answer by %+v", info, from, way.reverse.Info())
					}
				}
				if c.want == link.SHM && a.ports()+b.ports() != 0 {
					t.Error("a network socket is open")
				}
				if n := testing.AllocsPerRun(100, func() { must(a.Route(addrA, addrB, b.qpn)) }); n != 0 {
					t.Errorf("a known route takes %v allocations", n)
				}
			})
		}
	}
}

func TestRouteToSelf(t *testing.T) {
	for l, want := range map[Link]link.Kind{Auto: link.Self, SHM: link.Self, UDP: link.UDP} {
		addr := testenv.Loopback()
		d := open(t, l, addr)
		p := must(d.Route(addr, addr, d.qpn))
		send(p, d.qpn, "me")
		if from := d.expect("me").from; from.Kind != want || !p.Info().From(&from) || p.Info().Direct != (l != UDP) {
			t.Errorf("link %d: sent by %+v, got from %+v", l, p.Info(), from)
		}
	}
}

func TestClosedByDefault(t *testing.T) {
	d := open(t, Auto)
	if err := d.OpenDatagrams(); err != nil {
		t.Fatal(err)
	}
	addr := testenv.Loopback()
	p := must(d.Route(addr, addr, 5)) // nobody has block 0
	if !send(p, 5, "lost") || !p.Info().Lossy {
		t.Error("a path to nobody must lose its packets")
	}
	if _, err := d.Find(t.Context(), localhost, service(addr, 7471), false); !errors.Is(err, link.ErrNoListener) {
		t.Errorf("Find: %v", err)
	}
	if d.ports() != 0 {
		t.Error("a network socket is open")
	}

	given := open(t, Auto, addr)
	if given.ports() != 0 || given.OpenDatagrams() != nil || given.ports() != 1 {
		t.Error("a given address must be opened by OpenDatagrams, and not before")
	}
}

func TestSHMStaysOffTheNetwork(t *testing.T) {
	addr, far := testenv.Loopback(), netip.MustParseAddr("203.0.113.9")
	d, forced := open(t, SHM, addr), open(t, UDP, addr)
	d.listen(addr)
	_, errSource := d.Source(far)
	_, errRoute := d.Route(addr, far, 9)
	_, errFind := d.Find(t.Context(), addr, service(far, 1), false)
	_, errForced := d.Route(addr, addr, forced.qpn)
	for i, err := range []error{errSource, errRoute, errFind, errForced} {
		if !errors.Is(err, link.ErrNoRoute) {
			t.Errorf("call %d: %v", i, err)
		}
	}
	if d.OpenDatagrams() != nil || d.ports() != 0 {
		t.Error("a network socket is open")
	}
}

func TestAddrs(t *testing.T) {
	if _, err := New(Config{Addrs: []netip.Addr{netip.MustParseAddr("203.0.113.9")}}); err == nil || !strings.Contains(err.Error(), "203.0.113.9 is not an address of this host") {
		t.Errorf("a foreign address: %v", err)
	}
	addr := testenv.Loopback()
	if got := open(t, Auto, netip.AddrFrom16(addr.As16()), addr).Addrs(); len(got) != 1 || got[0].IP != addr || !got[0].Up || got[0].MTU != 4096 {
		t.Errorf("given %v, got %v", addr, got)
	}
	all := open(t, Auto).Addrs()
	if _, ok := find(all, localhost); !ok || !slices.IsSortedFunc(all, func(a, b link.Addr) int { return rank(a) - rank(b) }) {
		t.Errorf("the host's addresses are %v", all)
	}
}

func TestDialerTakesAnAddressOfItsOwn(t *testing.T) {
	addr := testenv.Loopback()
	server, client := open(t, Auto, addr), open(t, UDP)
	s := server.listen(addr)
	source := must(client.Source(addr))
	if _, listed := find(client.Addrs(), source.IP); !listed || !source.IP.IsLoopback() || source.IP == localhost {
		t.Fatalf("source %v, table %v", source, client.Addrs())
	}
	client.await("AddrsChanged", func() bool { return client.addrChanges > 0 })
	send(must(client.Find(t.Context(), source.IP, s, false)), server.qpn, "hello")
	if from := server.expect("hello").from; from.Remote != source.IP {
		t.Errorf("it came from %v", from.Remote)
	}
	if got := must(open(t, Auto).Source(addr)).IP; got != localhost {
		t.Errorf("over shared memory the source is %v", got)
	}
}

func TestServices(t *testing.T) {
	one, two, other := testenv.Loopback(), testenv.Loopback(), testenv.Loopback()
	a, b, c := open(t, SHM, one, two), open(t, SHM, one, two), open(t, SHM, other)
	const port = 7471
	listen := func(d *device, s link.Service, want error) func() {
		t.Helper()
		_, release, err := d.Listen(s)
		if !errors.Is(err, want) {
			t.Fatalf("Listen(%v): %v, want %v", s, err, want)
		}
		return release
	}
	wildcard := service(netip.IPv4Unspecified(), port)

	release := listen(a, service(two, port), nil)
	listen(a, service(two, port), link.ErrInUse)
	listen(b, wildcard, link.ErrInUse)
	listen(b, service(one, port), nil)() // the failure left nothing behind
	listen(b, link.Service{Space: 0x111, Addr: netip.AddrPortFrom(two, port)}, nil)
	listen(c, wildcard, nil) // it covers only that device's address
	listen(c, service(netip.MustParseAddr("203.0.113.9"), port), link.ErrNoRoute)
	send(must(c.Find(t.Context(), other, service(two, port), false)), a.qpn, "first")
	a.expect("first")

	release()
	release()
	if _, err := c.Find(t.Context(), other, service(two, port), true); !errors.Is(err, link.ErrNoListener) {
		t.Fatalf("after release: %v", err)
	}
	listen(b, wildcard, nil)
	listen(a, service(one, port), link.ErrInUse)
	p := must(c.Find(t.Context(), other, service(two, port), false))
	send(p, b.qpn, "second")
	b.expect("second")
	if p.Info().Peer != must(c.Route(other, two, b.qpn)).Info().Peer {
		t.Error("Find and Route disagree about the peer")
	}

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := c.Find(ctx, other, service(two, port), false); !errors.Is(err, context.Canceled) {
		t.Errorf("cancelled: %v", err)
	}
}

func TestPortHeldByAnotherProgram(t *testing.T) {
	addr := testenv.Loopback()
	other := must(net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, roce.Port))))
	defer other.Close()
	d := open(t, Auto, addr)
	if _, _, err := d.Listen(service(addr, 7471)); !errors.Is(err, link.ErrInUse) || !strings.Contains(err.Error(), "rxe") {
		t.Fatalf("Listen: %v", err)
	}

	// What holds the port may speak RoCE, so it is dialled over the network.
	dialer := open(t, Auto)
	send(must(dialer.Find(t.Context(), must(dialer.Source(addr)).IP, service(addr, 7471), false)), 1, "anybody?")
	b := make([]byte, 100)
	_ = other.SetReadDeadline(time.Now().Add(patience))
	if n := must(other.Read(b)); !strings.Contains(string(b[:n]), "anybody?") {
		t.Errorf("got %q", b[:n])
	}
}

func TestUnreachableAndNoOwner(t *testing.T) {
	addr, nobody := testenv.Loopback(), testenv.Loopback()
	d := open(t, UDP, addr)
	send(must(d.Route(addr, nobody, 9)), 9, "x")
	d.await("Unreachable", func() bool { return slices.Contains(d.unreachable, nobody) })
	send(must(d.Route(addr, addr, 9)), 9, "x")
	d.await("the drop", func() bool { return d.dropped[link.NoOwner] == 1 })
}

func TestPeerLostNamesOneDevice(t *testing.T) {
	addr := testenv.Loopback()
	a, b, c := open(t, Auto, addr), open(t, Auto, addr), open(t, Auto, addr)
	toB, toC := must(a.Route(addr, addr, b.qpn)), must(a.Route(addr, addr, c.qpn))
	b.close()
	a.await("PeerLost", func() bool { return len(a.lost) > 0 })
	send(toC, c.qpn, "alive")
	c.expect("alive")
	a.await("only b's loss", func() bool { return slices.Equal(a.lost, []uint64{toB.Info().Peer}) })
	for range 10000 {
		if !send(toB, b.qpn, "swallowed") {
			t.Fatal("the path to a lost peer is full")
		}
	}
	if info := must(a.Route(addr, addr, b.qpn)).Info(); info.Peer != 0 {
		t.Errorf("the lost peer is still routed to: %+v", info)
	}
}

func TestMulticast(t *testing.T) {
	groups := map[string]netip.Addr{
		"IPv4": netip.AddrFrom4([4]byte(append([]byte{239}, testenv.Loopback().AsSlice()[1:]...))),
		"GID":  netip.AddrFrom16([16]byte(append([]byte{0xff, 0x12, 0x40, 0x1b, 0, 0, 0, 0, 0, 0, 0, 0}, testenv.Loopback().AsSlice()...))),
	}
	for name, group := range groups {
		t.Run(name, func(t *testing.T) {
			var devices []*device
			var paths []link.Path
			var leaves []func()
			for _, l := range []Link{Auto, SHM, UDP, UDP} {
				addr := testenv.Loopback()
				d := open(t, l, addr)
				p := must(d.Route(addr, group, qpnMask))
				send(p, qpnMask, "before joining")
				for _, member := range devices {
					member.expect("before joining")
				}
				must(d.Join(addr, group))() // an extra join and leave changes nothing
				devices, paths, leaves = append(devices, d), append(paths, p), append(leaves, must(d.Join(addr, group)))
				must(d.Join(addr, group))()
			}
			everybodySends := func(members []*device) {
				for i, p := range paths {
					send(p, qpnMask, word(uint32(i)))
					for _, d := range members {
						if from := d.expect(word(uint32(i))).from; from.Local != group || from.Remote != p.Info().Local {
							t.Errorf("sender %d: got it from %+v", i, from)
						}
					}
				}
			}
			everybodySends(devices)
			everybodySends(devices) // a second copy would be in the way
			leaves[0]()
			leaves[3]()
			everybodySends(devices[1:3])
			for i, d := range devices {
				if d.within(10*time.Millisecond, func() bool { return len(d.packets) > 0 }) {
					t.Errorf("device %d got more: %+v", i, d.next())
				}
			}
			if group.Is4() && paths[2].Info().Kind != link.UDP {
				t.Error("a device that is forced to UDP sends no IP multicast")
			}
		})
	}
}

func TestSleep(t *testing.T) {
	f := must(New(Config{Link: SHM}))
	f.Start(&device{})
	f.Wake()
	f.Sleep(-1, false) // a Wake is kept for the next Sleep
	before := time.Now()
	if f.Sleep(20*time.Millisecond, false); time.Since(before) < 20*time.Millisecond {
		t.Error("one Wake ended two sleeps")
	}
	time.AfterFunc(time.Millisecond, f.Wake)
	f.Sleep(-1, false)
	time.AfterFunc(time.Millisecond, func() { _ = f.Close() })
	f.Sleep(-1, false)
	f.Sleep(-1, true)
	if _, err := f.ClaimBlock(); f.Close() != nil || f.Poll() != 0 {
		t.Errorf("after Close: %v", err)
	}
}
