package soft

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link/faults"
	"github.com/verbena-rdma/verbena/internal/link/sim"
	"github.com/verbena-rdma/verbena/internal/roce"
)

func equalBuffers(t *testing.T, a, b *end, n int) {
	t.Helper()
	if !bytes.Equal(a.buf[:n], b.buf[:n]) {
		t.Fatal("the bytes that arrived differ")
	}
}

func count(seen []roce.Header, op roce.Opcode) (n int) {
	for _, h := range seen {
		if h.Opcode == op {
			n++
		}
	}
	return n
}

// inject makes a packet arrive at e as if from its peer.
func (r *rig) inject(from, to *end, h roce.Header, payload []byte) {
	h.DestQP = to.num
	pkt := make([]byte, h.Size(len(payload)))
	copy(h.Put(pkt, len(payload)), payload)
	r.net.Inject(from.node.addr, to.node.addr, pkt)
}

func TestSegmentsAtEveryMTUAcrossTheWrap(t *testing.T) {
	for mtu := 256; mtu <= 4096; mtu *= 2 {
		t.Run(fmt.Sprint(mtu), func(t *testing.T) {
			r, a, b := newPair(t, sim.Config{}, 3*mtu, func(a *driver.QPAttrs) {
				a.PathMTU, a.SendPSN, a.RecvPSN = mtu, 0xfffffe, 0xfffffe
			})
			seen := r.record(nil)
			a.post(a.write(b, 2*mtu+1))
			r.await(a.sends, driver.StatusSuccess)
			equalBuffers(t, a, b, 2*mtu+1)
			var got []string
			for _, h := range *seen {
				got = append(got, fmt.Sprintf("%d@%x", h.Opcode, uint32(h.PSN)))
			}
			// One ACK covers the three packets.
			if want := []string{"6@fffffe", "7@ffffff", "8@0", "17@0"}; !slices.Equal(got, want) {
				t.Errorf("packets %v, want %v", got, want)
			}
		})
	}
}

func TestLossIsRepairedLongBeforeTheTimeout(t *testing.T) {
	cases := []struct {
		name string
		read bool
		op   roce.Opcode
		psn  roce.PSN
	}{
		{"first packet", false, roce.WriteFirst, 100},
		{"middle packet", false, roce.WriteMiddle, 102},
		{"last packet", false, roce.WriteLast, 104},
		{"acknowledgement", false, roce.Ack, 104},
		{"read request", true, roce.ReadRequest, 100},
		{"middle response", true, roce.ReadResponseMiddle, 101},
		{"last response", true, roce.ReadResponseLast, 104},
	}
	for _, c := range cases {
		for _, foreign := range []bool{false, true} {
			t.Run(fmt.Sprint(c.name, "/foreign=", foreign), func(t *testing.T) {
				r, a, b := newPair(t, sim.Config{Foreign: foreign}, 5000)
				r.record(dropFirst(c.op, c.psn))
				request := a.write(b, 5000)
				if c.read {
					fill(b.buf, 2)
					request = a.read(b, 5000)
				}
				a.post(request)
				r.await(a.sends, driver.StatusSuccess)
				equalBuffers(t, a, b, 5000)
				if n := a.Counters(); r.net.Stats().Filtered != 1 || n.Resends == 0 || n.Timeouts != 0 {
					t.Errorf("%d lost, %d resends, %d timeouts", r.net.Stats().Filtered, n.Resends, n.Timeouts)
				}
			})
		}
	}
}

func TestAtomicRunsOnceWhenItsAnswerIsLost(t *testing.T) {
	r, a, b := newPair(t, sim.Config{}, 8)
	binary.NativeEndian.PutUint64(b.buf, 5)
	seen := r.record(dropFirst(roce.AtomicAck, 100))
	a.post(driver.Request{Op: driver.OpFetchAdd, Local: a.span(0, 8), Remote: b.remote(0), Value: 16})
	r.await(a.sends, driver.StatusSuccess)
	old, now := binary.NativeEndian.Uint64(a.buf), binary.NativeEndian.Uint64(b.buf)
	if sent := count(*seen, roce.FetchAdd); sent != 2 || old != 5 || now != 21 {
		t.Errorf("sent %d times, fetched %d, left %d; want 2, 5, 21", sent, old, now)
	}
}

func TestReadDepthBoundsRequestsInFlight(t *testing.T) {
	r, a, b := newPair(t, sim.Config{}, 8, func(a *driver.QPAttrs) { a.ReadDepth = 2 })
	seen := r.record(nil)
	a.post(slices.Repeat([]driver.Request{a.read(b, 8)}, 5)...)
	if n := count(*seen, roce.ReadRequest); n != 2 {
		t.Errorf("%d reads went out at once, want 2", n)
	}
	for range 5 {
		r.await(a.sends, driver.StatusSuccess)
	}
}

// rxe opens the answer to a repeated, partial read with a middle packet.
func TestRepeatedReadMayBeginWithAMiddlePacket(t *testing.T) {
	r, a, b := newPair(t, sim.Config{Foreign: true}, 3000)
	r.record(func(p *sim.Packet, _ []roce.Header) bool { return p.From == a.node.addr })
	fill(b.buf, 2)
	a.post(a.read(b, 3000))
	r.inject(b, a, roce.Header{Opcode: roce.ReadResponseFirst, PSN: 100}, b.buf[:1024])
	r.runFor(100 * time.Millisecond)
	r.inject(b, a, roce.Header{Opcode: roce.ReadResponseMiddle, PSN: 101}, b.buf[1024:2048])
	r.inject(b, a, roce.Header{Opcode: roce.ReadResponseLast, PSN: 102}, b.buf[2048:])
	r.await(a.sends, driver.StatusSuccess)
	equalBuffers(t, a, b, 3000)
}

func TestRetriesExceeded(t *testing.T) {
	for _, answered := range []bool{false, true} {
		r, a, b := newPair(t, sim.Config{}, 8, func(a *driver.QPAttrs) { a.RetryCount = 3 })
		if answered {
			a.post(a.write(b, 8))
			r.await(a.sends, driver.StatusSuccess)
		}
		r.net.SetFaults(faults.Config{Down: true})
		start := r.now
		a.post(a.write(b, 8), driver.Request{ID: 1, Op: driver.OpSend, Unsignaled: true})
		f := r.await(a.sends, driver.StatusRetriesExceeded).Failure
		if f.Peer.Addr() != b.node.addr || f.PeerQPN != b.num || f.Answered != answered || f.Retries != 3 {
			t.Errorf("failure %+v, want peer %v, answered %v, 3 retries", f, b.node.addr, answered)
		}
		if took, want := r.now-start, 4*roce.AckTimeout(14); took < want || took > want+5*time.Millisecond {
			t.Errorf("failed after %v, want %v", took, want)
		}
		if c := r.await(a.sends, driver.StatusFlushed); c.ID != 1 {
			t.Errorf("flushed request %d, want 1", c.ID)
		}
	}
}

func TestReceiverNotReady(t *testing.T) {
	const code = 26 // 81.92 ms
	edit := func(a *driver.QPAttrs) { a.RNRRetry, a.MinRNRTimer = 2, code }
	t.Run("gives up", func(t *testing.T) {
		r, a, _ := newPair(t, sim.Config{}, 8, edit)
		start := r.now
		a.post(driver.Request{Op: driver.OpSend})
		r.await(a.sends, driver.StatusRNRRetriesExceeded)
		if naks, took := a.Counters().NAKsReceived.NotReady, r.now-start; naks != 3 || took/roce.RNRDelay(code) != 2 {
			t.Errorf("%d NAKs in %v, want 3 in two delays", naks, took)
		}
	})
	t.Run("resumes at once between software adapters", func(t *testing.T) {
		r, a, b := newPair(t, sim.Config{}, 5000, edit)
		a.post(driver.Request{Op: driver.OpSend, Local: a.span(0, 5000)})
		r.runFor(time.Millisecond)
		start := r.now
		b.postRecv(0, b.span(0, 5000))
		r.await(b.recvs, driver.StatusSuccess)
		if equalBuffers(t, a, b, 5000); r.now-start > time.Millisecond {
			t.Errorf("the send waited %v for a posted receive", r.now-start)
		}
	})
}

func TestAcknowledgementLeavesBeforeTheReceiveShows(t *testing.T) {
	r, a, b := newPair(t, sim.Config{}, 8)
	b.postRecv(0, b.span(0, 8))
	a.post(driver.Request{Op: driver.OpSend})
	shown := false
	r.record(func(*sim.Packet, []roce.Header) bool {
		shown = shown || !b.recvCQ.seemsEmpty()
		return false
	})
	r.await(b.recvs, driver.StatusSuccess)
	if r.await(a.sends, driver.StatusSuccess); shown {
		t.Error("the completion was visible while the ACK was still being sent")
	}
}

func TestUnsignalledSendIsAcknowledgedLateAndNeverResent(t *testing.T) {
	r, a, b := newPair(t, sim.Config{}, 8)
	a.post(a.write(b, 8))
	r.await(a.sends, driver.StatusSuccess)
	seen := r.record(nil)
	b.postRecv(0, b.span(0, 8))
	a.post(driver.Request{Op: driver.OpSend, Unsignaled: true})
	r.await(b.recvs, driver.StatusSuccess)
	if len(*seen) != 1 {
		t.Errorf("%d packets by the time it arrived, want 1", len(*seen))
	}
	r.runFor(time.Second)
	_, aWaits := a.node.NextDeadline()
	_, bWaits := b.node.NextDeadline()
	if len(*seen) != 2 || aWaits || bWaits {
		t.Errorf("%d packets in all, timers %v and %v; want 2 and none", len(*seen), aWaits, bWaits)
	}
}

func TestLostFatalNAKIsRepeated(t *testing.T) {
	r, a, b := newPair(t, sim.Config{}, 8)
	r.record(dropFirst(roce.Ack, 100))
	bad := a.write(b, 8)
	bad.Remote.Key ^= 1
	a.post(bad)
	r.await(a.sends, driver.StatusRemoteAccess)
}

func TestMalformedSequencesBreakOnlyTheirQP(t *testing.T) {
	full := make([]byte, 1024)
	type packet struct {
		op      roce.Opcode
		length  uint32
		payload []byte
	}
	for name, packets := range map[string][]packet{
		"middle without first":    {{roce.WriteMiddle, 0, full}},
		"first twice":             {{roce.WriteFirst, 3000, full}, {roce.WriteFirst, 3000, full}},
		"send continues a write":  {{roce.WriteFirst, 3000, full}, {roce.SendLast, 0, full}},
		"short first":             {{roce.WriteFirst, 3000, full[:512]}},
		"more than its length":    {{roce.WriteOnly, 4, full}},
		"less than its length":    {{roce.WriteOnly, 2000, full}},
		"longer than the MTU":     {{roce.WriteOnly, 2048, make([]byte, 2048)}},
		"read in a write's midst": {{roce.WriteFirst, 3000, full}, {roce.ReadRequest, 8, nil}},
	} {
		t.Run(name, func(t *testing.T) {
			r, a, b := newPair(t, sim.Config{}, 4096)
			for i, p := range packets {
				r.inject(a, b, roce.Header{Opcode: p.op, PSN: roce.PSN(100 + i), Addr: b.mr.Addr(), RKey: b.mr.RKey(), DMALen: p.length}, p.payload)
			}
			r.runFor(time.Millisecond)
			events := b.node.events
			if b.Counters().NAKsSent.InvalidRequest != 1 || len(events) != 1 || events[0].Type != driver.EventQPInvalidRequest {
				t.Errorf("NAKs %+v, events %v", b.Counters().NAKsSent, events)
			}
		})
	}
}

func TestStrayPacketsAreCountedAndDropped(t *testing.T) {
	r := newRig(t, sim.Config{}, Config{}, Config{}, Config{})
	a, b, stranger := r.nodes[0].newEnd(driver.RC, 8), r.nodes[1].newEnd(driver.RC, 8), r.nodes[2].newEnd(driver.RC, 8)
	join(a, b, defaultAttrs())
	write := roce.Header{Opcode: roce.WriteOnly, PSN: 100, Addr: b.mr.Addr(), RKey: b.mr.RKey(), DMALen: 4}
	r.inject(stranger, b, write, []byte("evil"))
	r.net.Inject(a.node.addr, b.node.addr, []byte("short"))
	r.inject(a, &end{QP: &QP{num: b.num ^ 1}, node: b.node}, write, []byte("lost"))
	r.runFor(time.Millisecond)
	if got, want := b.node.Counters().Drops, (driver.Drops{WrongPeer: 1, Malformed: 1, UnknownQP: 1}); got != want {
		t.Errorf("drops %+v, want %+v", got, want)
	}
	if !bytes.Equal(b.buf, make([]byte, 8)) {
		t.Errorf("memory changed to %q", b.buf)
	}
}

func TestUnreliableConnectionLosesOnlyTheDamagedMessage(t *testing.T) {
	r := newRig(t, sim.Config{}, Config{}, Config{})
	a, b := r.nodes[0].newEnd(driver.UC, 6000), r.nodes[1].newEnd(driver.UC, 3000)
	fill(a.buf, 1)
	join(a, b, defaultAttrs())
	r.record(dropFirst(roce.UC|roce.SendMiddle, 101))
	b.postRecv(0, b.span(0, 3000))
	a.post(driver.Request{Op: driver.OpSend, Local: a.span(3000, 3000)}, driver.Request{Op: driver.OpSend, Local: a.span(0, 2500)})
	if c := r.await(b.recvs, driver.StatusSuccess); c.Len != 2500 {
		t.Errorf("received %d bytes, want the second message's 2500", c.Len)
	}
	equalBuffers(t, a, b, 2500)
}

// FuzzPackets sends a connected QP any packets from its peer's address. They may
// break that QP, and must leave memory outside its keys and the other QP alone.
func FuzzPackets(f *testing.F) {
	for op := range roce.Opcode(0x18) {
		h := roce.Header{Opcode: op, PSN: 100, RKey: fuzzKey, DMALen: 16}
		if op.Traits() != 0 {
			pkt := make([]byte, h.Size(16))
			h.Put(pkt, 16)
			f.Add(uint8(op), pkt, pkt[:h.Size(0)])
		}
	}
	f.Fuzz(func(t *testing.T, setup uint8, first, second []byte) {
		r, a, b := newPair(t, sim.Config{Foreign: setup&1 != 0}, 4096)
		must(b.node.pd.Register(driver.MRConfig{Buffers: [][]byte{b.buf[1024:2048]}, Access: allAccess | driver.ZeroBased, Key: fuzzKey}))
		b.postRecv(0, b.span(1024, 512))
		r.record(func(p *sim.Packet, _ []roce.Header) bool { return p.DestQP == a.num })
		ops := [...]driver.Opcode{driver.OpRead, driver.OpFetchAdd, driver.OpSend, driver.OpWrite}
		b.post(driver.Request{Op: ops[setup>>1&3], Local: b.span(1024, 8)}, driver.Request{Op: driver.OpRead, Local: b.span(1024, 1024)})
		for _, pkt := range [][]byte{first, second, first} {
			if pkt = slices.Clone(pkt); len(pkt) >= 8 {
				binary.BigEndian.PutUint32(pkt[4:], b.num)
			}
			r.net.Inject(a.node.addr, b.node.addr, pkt)
			r.runFor(time.Duration(setup>>3) * time.Millisecond)
		}
		c, d := a.node.newEnd(driver.RC, 8), b.node.newEnd(driver.RC, 8)
		join(c, d, defaultAttrs())
		c.post(c.write(d, 8))
		r.await(c.sends, driver.StatusSuccess)
		if outside := slices.Concat(b.buf[:1024], b.buf[2048:]); !bytes.Equal(outside, make([]byte, len(outside))) {
			t.Error("memory outside the key changed")
		}
	})
}

const fuzzKey = 0x12345

// The length 1<<31 would read as an empty inline segment.
func TestMessageOfTwoGiBIsRefused(t *testing.T) {
	_, a, _ := newPair(t, sim.Config{}, 8)
	n, err := a.Post([]driver.Request{{Op: driver.OpSend, Local: a.span(0, 1<<31)}})
	if n != 0 || !errors.Is(err, driver.ErrLimit) {
		t.Errorf("Post = %d, %v; want ErrLimit", n, err)
	}
}

// The refusal has to wait for the read's responses, so the packet is executed twice.
func TestBadInvalidationBehindAReadKeepsItsStatus(t *testing.T) {
	for _, size := range []int{8, 1500} {
		r, a, b := newPair(t, sim.Config{Capacity: 3}, 16<<10)
		b.postRecv(0, b.span(8<<10, size))
		a.post(a.read(b, 8<<10), driver.Request{Op: driver.OpSendInvalidate, Local: a.span(8<<10, size), Remote: b.remote(0)})
		r.await(a.sends, driver.StatusSuccess)
		r.await(a.sends, driver.StatusRemoteAccess)
		r.await(b.recvs, driver.StatusLocalAccess)
	}
}

func TestRetriesRunOutThoughEachResendWaitsForRoom(t *testing.T) {
	r, a, b := newPair(t, sim.Config{Capacity: 1, Faults: faults.Config{Delay: time.Millisecond}}, 64<<10)
	b.moveTo(driver.StateError)
	a.post(a.write(b, 64<<10))
	r.await(a.sends, driver.StatusRetriesExceeded)
}
