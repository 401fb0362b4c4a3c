package host

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/roce"
)

// patience only bounds a test that has failed.
const patience = 60 * time.Second

// A received is a packet as a device got it.
type received struct {
	from    link.Source
	qpn     uint32
	payload []byte
}

// A device is a fabric that is driven only by its wake-ups, and records what happens.
type device struct {
	link.Fabric
	t    testing.TB
	qpn  uint32
	done chan struct{}

	mu          sync.Mutex
	changed     chan struct{}
	packets     []received
	lost        []uint64
	dropped     map[link.Drop]int
	unreachable []netip.Addr
	addrChanges int
	onPacket    func(received) // instead of recording it
}

func start(t testing.TB, f link.Fabric, err error) *device {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
	d := &device{Fabric: f, t: t, done: make(chan struct{}), changed: make(chan struct{}, 1), dropped: map[link.Drop]int{}}
	f.Start(d)
	var driver sync.WaitGroup
	driver.Go(func() {
		for {
			select {
			case <-d.done:
				return
			default:
			}
			if f.Poll() == 0 {
				f.Sleep(-1, true)
			}
		}
	})
	t.Cleanup(func() {
		d.close()
		driver.Wait()
	})
	d.qpn = must(f.ClaimBlock())*link.BlockSize + 7
	return d
}

func open(t testing.TB, l Link, addrs ...netip.Addr) *device {
	t.Helper()
	f, err := New(Config{Link: l, Addrs: addrs})
	return start(t, f, err)
}

func (d *device) close() {
	select {
	case <-d.done:
	default:
		close(d.done)
		_ = d.Close()
	}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func (d *device) record(f func()) {
	d.mu.Lock()
	f()
	d.mu.Unlock()
	select {
	case d.changed <- struct{}{}:
	default:
	}
}

func (d *device) Deliver(from *link.Source, packets [][]byte) {
	for _, packet := range packets {
		var h roce.Header
		r := received{from: *from, payload: slices.Clone(must(h.Parse(packet)))}
		r.qpn = h.DestQP
		d.mu.Lock()
		handle := d.onPacket
		d.mu.Unlock()
		if handle != nil {
			handle(r)
		} else {
			d.record(func() { d.packets = append(d.packets, r) })
		}
	}
}

func (d *device) Dropped(cause link.Drop, n int)            { d.record(func() { d.dropped[cause] += n }) }
func (d *device) Granted(*link.Source, uint32, *link.Grant) {}
func (d *device) PeerLost(peer uint64)                      { d.record(func() { d.lost = append(d.lost, peer) }) }
func (d *device) AddrsChanged()                             { d.record(func() { d.addrChanges++ }) }
func (d *device) Unreachable(a netip.Addr) {
	d.record(func() { d.unreachable = append(d.unreachable, a) })
}

// within reports whether cond, which runs under mu, comes to hold in time.
func (d *device) within(limit time.Duration, cond func() bool) bool {
	for timeout := time.After(limit); ; {
		d.mu.Lock()
		ok := cond()
		d.mu.Unlock()
		if ok {
			return true
		}
		select {
		case <-d.changed:
		case <-timeout:
			return false
		}
	}
}

func (d *device) await(what string, cond func() bool) {
	d.t.Helper()
	if !d.within(patience, cond) {
		d.t.Fatalf("timed out waiting for %s", what)
	}
}

// next returns the oldest packet that it has not yet returned.
func (d *device) next() (r received) {
	d.t.Helper()
	d.await("a packet", func() bool {
		if len(d.packets) == 0 {
			return false
		}
		r, d.packets = d.packets[0], d.packets[1:]
		return true
	})
	return r
}

// expect checks that the next packet has a certain payload.
func (d *device) expect(payload string) received {
	d.t.Helper()
	r := d.next()
	if string(r.payload) != payload {
		d.t.Fatalf("got %q from %+v, want %q", r.payload, r.from, payload)
	}
	return r
}

// send sends a datagram, and reports whether the path had room.
func send(p link.Path, qpn uint32, payload string) bool {
	h := roce.Header{Opcode: roce.UD | roce.SendOnly, DestQP: qpn}
	p.Begin()
	defer p.End()
	b := p.Next(h.Size(len(payload)), true)
	if b != nil {
		copy(h.Put(b, len(payload)), payload)
	}
	return b != nil
}

// word is a payload that holds a number.
func word(v uint32) string { return string(binary.BigEndian.AppendUint32(nil, v)) }

func service(addr netip.Addr, port uint16) link.Service {
	return link.Service{Space: 0x106, Addr: netip.AddrPortFrom(addr, port)}
}

// listen returns the service that d now has at addr.
func (d *device) listen(addr netip.Addr) link.Service {
	d.t.Helper()
	port, _, err := d.Listen(service(addr, 0))
	if err != nil {
		d.t.Fatal(err)
	}
	return service(addr, port)
}
