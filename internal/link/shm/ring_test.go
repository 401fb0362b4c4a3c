package shm

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"unsafe"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mem"
)

var here, there = netip.MustParseAddr("127.0.0.1"), netip.MustParseAddr("::1")

// A handler calls the functions that are set.
type handler struct {
	deliver func(*link.Source, [][]byte)
	granted func(uint32, *link.Grant)
	lost    func(uint64)
}

func (h *handler) Deliver(from *link.Source, packets [][]byte) {
	if h.deliver != nil {
		h.deliver(from, packets)
	}
}

func (h *handler) Granted(_ *link.Source, qpn uint32, g *link.Grant) {
	if h.granted != nil {
		h.granted(qpn, g)
	}
}

func (h *handler) PeerLost(peer uint64) {
	if h.lost != nil {
		h.lost(peer)
	}
}

func (*handler) Dropped(link.Drop, int) {}
func (*handler) Unreachable(netip.Addr) {}
func (*handler) AddrsChanged()          {}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func send(p link.Path, packet []byte) bool {
	p.Begin()
	b := p.Next(len(packet), false)
	mem.Copy(b, packet)
	p.End()
	return b != nil
}

func loop(h *handler, wake func()) (*Rings, link.Path) {
	s := NewRings(wake)
	s.Start(h)
	return s, must(s.SelfPath(here, there))
}

func TestLayout(t *testing.T) {
	var r *ring
	for name, c := range map[string][2]uintptr{
		"ring": {unsafe.Sizeof(*r), ringBytes}, "slots": {unsafe.Offsetof(r.slots), page}, "slot": {unsafe.Sizeof(slot{}), line},
		"envelope": {unsafe.Sizeof(envelope{}), envelopeBytes},
	} {
		if c[0] != c[1] {
			t.Errorf("%s: %d, want %d", name, c[0], c[1])
		}
	}
}

func TestRingAgainstAQueue(t *testing.T) {
	type packet struct {
		bytes  []byte
		remote netip.Addr // of a datagram
	}
	noise := make([]byte, 2*MTU)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	rapid.Check(t, func(t *rapid.T) {
		var queue []packet
		s, p := loop(&handler{deliver: func(from *link.Source, packets [][]byte) {
			for _, got := range packets {
				if len(queue) == 0 || !bytes.Equal(got, queue[0].bytes) || from.Remote != queue[0].remote {
					t.Fatalf("got %d wrong bytes from %+v", len(got), from)
				}
				queue = queue[1:]
			}
		}}, func() {})
		defer s.Close()
		paths := []link.Path{p, must(s.SelfPath(there, here))}
		// The counters wrap within the run.
		start := rapid.SampledFrom([]uint64{0, 1<<32 - slotCount}).Draw(t, "start")
		s.self.head, s.self.announced, s.self.tail, s.selfEnd.state = start, start, uint32(start), start<<stateBits
		s.self.dataHead, s.self.dataTail, s.selfEnd.dataTail = uint32(start), uint32(start), uint32(start)
		s.self.ring.consumed.Store(start<<32 | start)
		for i := range slotCount {
			s.self.ring.slots[i].word = uint64(lapsBefore(start))
		}
		size := rapid.OneOf(rapid.IntRange(1, 2*line), rapid.IntRange(1, MTU+line))
		t.Repeat(map[string]func(*rapid.T){
			"send": func(t *rapid.T) {
				p := rapid.SampledFrom(paths).Draw(t, "path")
				n, datagram := size.Draw(t, "size"), rapid.Bool().Draw(t, "datagram")
				cancel := rapid.IntRange(0, 20).Draw(t, "cancel")
				p.Begin()
				defer p.End()
				for i := range rapid.IntRange(1, 700).Draw(t, "count") {
					b := p.Next(n, datagram)
					if b == nil && len(queue) == 0 || b != nil && len(b) != n {
						t.Fatalf("asked for %d bytes behind %d packets, got %d", n, len(queue), len(b))
					} else if b == nil {
						return
					}
					sent := packet{bytes: noise[i : i+n]}
					if copy(b, sent.bytes); datagram {
						sent.remote = p.Info().Local
					}
					if i == cancel {
						p.Cancel()
					} else {
						queue = append(queue, sent)
					}
				}
			},
			"poll": func(t *rapid.T) {
				for range rapid.IntRange(1, 50).Draw(t, "polls") {
					if before, n := len(queue), s.Poll(); n != before-len(queue) || n == 0 && before > 0 || n > batchRecords {
						t.Fatalf("Poll returned %d, and took %d of %d", n, before-len(queue), before)
					}
				}
			},
		})
		for s.Poll() > 0 {
		}
		if len(queue) > 0 {
			t.Fatalf("%d packets never came", len(queue))
		}
	})
}

func TestOldPayloadIsNeverARecord(t *testing.T) {
	s, p := loop(&handler{}, func() {})
	defer s.Close()
	for i := range 5 * slotCount {
		// Every word of the payload looks like a record of this lap or the next.
		word := binary.NativeEndian.AppendUint64(nil, 8<<40|uint64(i/slotCount+1+i%2))
		send(p, bytes.Repeat(word, 1+i%40))
		if first, second := s.Poll(), s.Poll(); first != 1 || second != 0 {
			t.Fatalf("packet %d: polls found %d and %d", i, first, second)
		}
	}
}

func TestPlacement(t *testing.T) {
	s, p := loop(&handler{}, func() {})
	defer s.Close()
	p.Begin()
	defer p.End()
	if small := p.Next(slotBytes, false); mem.Addr(small)%line != 8 {
		t.Error("a small packet is not on the line of its word")
	}
	for _, headers := range []int{12, 16, 28, 32} {
		if mem.Addr(p.Next(headers+MTU, false)[headers:])%line != 0 {
			t.Errorf("a payload behind %d bytes of headers is not aligned", headers)
		}
	}
}

func TestDoorbellOnlyForASleeper(t *testing.T) {
	bells := 0
	s, p := loop(&handler{}, func() { bells++ })
	defer s.Close()
	step := func(what string, want int, f func()) {
		t.Helper()
		bells = 0
		if f(); bells != want {
			t.Fatalf("%s: %d bells, want %d", what, bells, want)
		}
	}
	fill := func() {
		for send(p, make([]byte, 100)) {
		}
	}
	drain := func() {
		for s.Poll() > 0 {
		}
	}
	step("awake", 0, func() { fill(); drain() })
	if !s.Arm() || s.Arm() {
		t.Fatal("room after a full path must end exactly one sleep")
	}
	step("records for a sleeper", 1, fill)
	step("room for a sleeper", 1, drain)
	s.Disarm()
	step("awake again", 0, fill)
	if !s.Arm() {
		t.Fatal("Arm missed the records")
	}
}

func TestDataPathAllocatesNothing(t *testing.T) {
	s, p := loop(&handler{}, func() {})
	defer s.Close()
	if n := testing.AllocsPerRun(100, func() {
		p.Begin()
		p.Next(20, false)
		p.Next(MTU, true)
		p.End()
		for s.Poll() > 0 {
		}
		s.Arm()
		s.Disarm()
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

type cutCounter struct{ cuts int }

func (*cutCounter) bell()  {}
func (c *cutCounter) cut() { c.cuts++ }

// FuzzRing has a peer write words of its choice between the steps of both ends.
func FuzzRing(f *testing.F) {
	op := func(where uint16, word uint64) []byte {
		return binary.NativeEndian.AppendUint64(binary.NativeEndian.AppendUint16(nil, where), word)
	}
	f.Add(slices.Concat(op(0, 20<<40|1), op(1, MTU<<40|1<<32|1), op(2, 48<<40|3<<32|1)))
	f.Add(slices.Concat(op(0, 1<<63|1), op(slotCount, 1<<40)))
	f.Add(slices.Concat(op(slotCount+1, MTU), op(slotCount, 99), op(slotCount+1, MTU), op(0, 2<<32|7)))
	f.Fuzz(func(t *testing.T, script []byte) {
		r, far := must(mapRing(-1)), &cutCounter{}
		defer retireRing(r)
		start := uint64(uintptr(unsafe.Pointer(&r.slots)))
		check := func(_ *link.Source, packets [][]byte) {
			for _, b := range packets {
				if cap(b) > 0 && (mem.Addr(b) < start || mem.Addr(b)+uint64(cap(b)) > start+ringBytes-page || len(b) > maxRecord) {
					t.Fatalf("a packet of %d bytes is outside the ring", len(b))
				}
			}
		}
		s := NewRings(func() {})
		s.Start(&handler{deliver: check})
		s.forwarded = check
		w, rd := &writer{ring: r, rings: s, far: far}, &reader{ring: r, rings: s, far: far}
		p := newPath(w, link.Info{}, here, there)
		for ; len(script) >= 10; script = script[10:] {
			where, word := binary.NativeEndian.Uint16(script)%(slotCount+2), binary.NativeEndian.Uint64(script[2:])
			switch where {
			case slotCount:
				r.consumed.Store(word)
			case slotCount + 1:
				p.Begin()
				for range 40 {
					check(nil, [][]byte{p.Next(int(word%(MTU+1)), word>>32&1 != 0)})
				}
				p.End()
			default:
				r.slots[where].word = word
			}
			if rd.drain(); rd.pending() || rd.state&stopped != 0 && far.cuts == 0 {
				t.Fatal("the reader neither took a record nor cut the channel")
			}
		}
	})
}
