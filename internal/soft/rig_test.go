package soft

import (
	"net/netip"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link/sim"
	"github.com/verbena-rdma/verbena/internal/roce"
)

const allAccess = driver.LocalWrite | driver.RemoteAccess | driver.WindowBind

// A rig is devices on a simulated network, under a clock that only it moves.
type rig struct {
	t     testing.TB
	now   time.Duration
	net   *sim.Network
	nodes []*node
}

type node struct {
	*Device
	t      testing.TB
	addr   netip.Addr
	pd     driver.PD
	events []driver.Event
}

func newRig(t testing.TB, network sim.Config, devices ...Config) *rig {
	r := &rig{t: t, now: time.Second}
	network.Clock = func() time.Duration { return r.now }
	r.net = sim.NewNetwork(network)
	for i, device := range devices {
		n := &node{t: t, addr: netip.AddrFrom4([4]byte{198, 51, 100, byte(i + 1)})}
		device.Name, device.Fabric, device.Clock = "sim", r.net.Attach(n.addr), network.Clock
		device.Seed += uint64(i + 1)
		n.Device = must(Open(device))
		n.OnEvent(func(e driver.Event) { n.events = append(n.events, e) })
		n.pd = must(n.NewPD())
		t.Cleanup(func() { check(t, n.Close()) })
		r.nodes = append(r.nodes, n)
	}
	return r
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// step does what is due, or else moves the clock to the next event, but no further than limit.
func (r *rig) step(limit time.Duration) {
	moved, next := false, min(limit, r.net.Due())
	for _, n := range r.nodes {
		moved = n.Step() || moved
		if at, ok := n.NextDeadline(); ok {
			next = min(next, at)
		}
	}
	if !moved {
		r.now = max(r.now+1, next)
	}
}

func (r *rig) runFor(d time.Duration) {
	for end := r.now + d; r.now < end; {
		r.step(end)
	}
}

// An end is a QP with its CQs and a region.
type end struct {
	*QP
	node         *node
	sends, recvs driver.CQ
	buf          []byte
	mr           driver.MR
}

func (n *node) newEnd(typ driver.QPType, size int, edit ...func(*driver.QPConfig)) *end {
	e := &end{node: n, buf: make([]byte, size)}
	e.sends, e.recvs = must(n.NewCQ(driver.CQConfig{Size: 256})), must(n.NewCQ(driver.CQConfig{Size: 256}))
	cfg := driver.QPConfig{
		Type: typ, SendCQ: e.sends, RecvCQ: e.recvs,
		Caps: driver.QPCaps{SendDepth: 64, RecvDepth: 64, SendSGEs: 4, RecvSGEs: 4, Inline: 128},
	}
	for _, f := range edit {
		f(&cfg)
	}
	e.QP = must(n.pd.NewQP(cfg)).(*QP)
	e.mr = n.register(e.buf, allAccess)
	return e
}

func (n *node) register(b []byte, access driver.Access) driver.MR {
	return must(n.pd.Register(driver.MRConfig{Buffers: [][]byte{b}, Access: access}))
}

func (e *end) span(off, n int) driver.Span {
	return driver.Span{Addr: e.mr.Addr() + uint64(off), Len: n, Key: e.mr.LKey()}
}

func (e *end) remote(off int) driver.Remote {
	return driver.Remote{Addr: e.mr.Addr() + uint64(off), Key: e.mr.RKey()}
}

func defaultAttrs() driver.QPAttrs {
	return driver.QPAttrs{
		Port: 1, Access: driver.RemoteAccess, PathMTU: 1024, SendPSN: 100, RecvPSN: 100,
		ReadDepth: 4, ResponderDepth: 4, Timeout: 14, RetryCount: 7, RNRRetry: 7, MinRNRTimer: 12,
	}
}

func (e *end) connect(to netip.Addr, qpn uint32, a driver.QPAttrs) {
	e.node.t.Helper()
	a.Address, a.DestQPN = driver.Address{GID: driver.GIDOf(to)}, qpn
	masks := []driver.QPMask{
		driver.MaskPKeyIndex | driver.MaskPort | driver.MaskAccess,
		driver.MaskAddress | driver.MaskPathMTU | driver.MaskDestQPN | driver.MaskRecvPSN,
		driver.MaskSendPSN,
	}
	if e.typ == driver.RC {
		masks[1] |= driver.MaskResponderDepth | driver.MaskMinRNRTimer
		masks[2] |= driver.MaskTimeout | driver.MaskRetryCount | driver.MaskRNRRetry | driver.MaskReadDepth
	}
	for i, mask := range masks {
		a.State = driver.StateInit + driver.QPState(i)
		check(e.node.t, e.Modify(&a, mask|driver.MaskState))
	}
}

func join(a, b *end, attrs driver.QPAttrs) {
	a.connect(b.node.addr, b.num, attrs)
	b.connect(a.node.addr, a.num, attrs)
}

// newPair connects two RC QPs on two nodes. The first one's buffer holds a pattern.
func newPair(t testing.TB, network sim.Config, size int, edit ...func(*driver.QPAttrs)) (r *rig, a, b *end) {
	r = newRig(t, network, Config{}, Config{})
	a, b = r.nodes[0].newEnd(driver.RC, size), r.nodes[1].newEnd(driver.RC, size)
	fill(a.buf, 1)
	attrs := defaultAttrs()
	for _, f := range edit {
		f(&attrs)
	}
	join(a, b, attrs)
	return r, a, b
}

// fill writes bytes that depend on their place and on seed.
func fill(b []byte, seed uint64) {
	x := seed*0x9e3779b97f4a7c15 | 1
	for i := range b {
		if i%8 == 0 {
			x ^= x << 13
			x ^= x >> 7
			x ^= x << 17
		}
		b[i] = byte(x >> (i % 8 * 8))
	}
}

func (e *end) post(requests ...driver.Request) {
	e.node.t.Helper()
	_, err := e.Post(requests)
	check(e.node.t, err)
}

func (e *end) postRecv(id uint64, span driver.Span) {
	e.node.t.Helper()
	_, err := e.PostRecv([]driver.Receive{{ID: id, Local: span}})
	check(e.node.t, err)
}

func (e *end) moveTo(state driver.QPState) {
	e.node.t.Helper()
	check(e.node.t, e.Modify(&driver.QPAttrs{State: state}, driver.MaskState))
}

// await runs the rig until cq has a completion, which must have the given status.
func (r *rig) await(cq driver.CQ, want driver.Status) driver.Completion {
	r.t.Helper()
	var c [1]driver.Completion
	for end := r.now + time.Minute; must(cq.Poll(c[:])) == 0; r.step(end) {
		if r.now >= end {
			r.t.Fatal("no completion in a minute")
		}
	}
	if c[0].Status != want {
		r.t.Fatalf("request %d: status %v (%+v), want %v", c[0].ID, c[0].Status, c[0].Failure, want)
	}
	return c[0]
}

// record keeps the header of every packet sent, and loses those that drop picks.
func (r *rig) record(drop func(p *sim.Packet, seen []roce.Header) bool) *[]roce.Header {
	seen := new([]roce.Header)
	r.net.SetFilter(func(p *sim.Packet) bool {
		lose := drop != nil && drop(p, *seen)
		*seen = append(*seen, p.Header)
		return !lose
	})
	return seen
}

// dropFirst loses the first packet with an opcode and a PSN.
func dropFirst(op roce.Opcode, psn roce.PSN) func(*sim.Packet, []roce.Header) bool {
	done := false
	return func(p *sim.Packet, _ []roce.Header) bool {
		hit := !done && p.Opcode == op && p.PSN == psn
		done = done || hit
		return hit
	}
}

func (e *end) write(to *end, n int) driver.Request {
	return driver.Request{Op: driver.OpWrite, Local: e.span(0, n), Remote: to.remote(0)}
}

func (e *end) read(from *end, n int) driver.Request {
	return driver.Request{Op: driver.OpRead, Local: e.span(0, n), Remote: from.remote(0)}
}
