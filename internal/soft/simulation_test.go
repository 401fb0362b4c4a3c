package soft

import (
	"encoding/binary"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/dca"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link/faults"
	"github.com/verbena-rdma/verbena/internal/link/sim"
)

var (
	simSeed = flag.Uint64("sim.seed", 0, "run the simulation with this seed only")
	simOps  = flag.Int("sim.ops", 3000, "requests to complete in each run of the simulation")
)

// A simulation drives random requests, keys, faults and closes over several
// connections, and holds every completion and byte against the model.
type simulation struct {
	*rig
	*rand.Rand
	seed  uint64
	pairs []*pair
	trace uint64 // a hash of all completions and their times

	done, refusals, rebuilds, poolFull int
}

type pair struct {
	flows [2]*flow
	// doomed says that something has been done that breaks the connection.
	doomed   bool
	doomedAt time.Duration
	// exact is a flow that ended at its bad request, so all before it happened and nothing after.
	exact *flow
}

func (s *simulation) fatalf(format string, args ...any) {
	s.t.Helper()
	s.t.Fatalf("%s\nafter %d requests; replay with -sim.seed=%d -sim.ops=%d", fmt.Sprintf(format, args...), s.done, s.seed, *simOps)
}

func simulate(t *testing.T, seed uint64, ops int) *simulation {
	s := &simulation{seed: seed, Rand: rand.New(rand.NewPCG(seed, 0))}
	network := sim.Config{Faults: faults.Config{Seed: seed}, Foreign: seed%4 == 3, Capacity: []int{0, 7, 64}[seed%3]}
	// The first node's pool has room for about three send queues. The second's has
	// no limit, or senders that wait for each other's receives could fill both.
	pool := PoolConfig{Unit: 16 << 10, Min: 1, Max: 80 << 10, Age: 2 * time.Millisecond}
	unlimited := pool
	unlimited.Max = 0
	s.rig = newRig(t, network, Config{Seed: seed << 8, Pool: pool}, Config{Seed: seed << 8, Pool: unlimited})
	for range 6 {
		p := new(pair)
		s.build(p, s.newEnd(0), s.newEnd(1))
		s.pairs = append(s.pairs, p)
	}
	s.changeFaults()
	for lastDone, lastAt := 0, s.now; s.done < ops; {
		s.act(s.pairs[s.IntN(len(s.pairs))])
		if s.done != lastDone {
			lastDone, lastAt = s.done, s.now
		} else if s.now-lastAt > time.Minute {
			s.fatalf("nothing has completed for a minute")
		}
	}
	for _, p := range s.pairs {
		s.drain(p)
		s.checkArena(p, p.flows[0])
		s.checkArena(p, p.flows[1])
		p.flows[0].from.moveTo(driver.StateError)
		p.flows[1].from.moveTo(driver.StateError)
	}
	s.runFor(time.Second)
	for _, n := range s.nodes {
		if stats := n.PoolStats(); stats.Active != 0 || stats.Total > pool.Unit {
			s.fatalf("an idle pool holds %+v", stats)
		}
	}
	return s
}

func (s *simulation) newEnd(node int) *end {
	return s.nodes[node].newEnd(driver.RC, simBuffer, func(c *driver.QPConfig) {
		c.Pooled, c.Caps.SendDepth, c.Caps.RecvDepth = s.IntN(3) > 0, simDepth, simDepth
	})
}

func (s *simulation) build(p *pair, a, b *end) {
	attrs := defaultAttrs()
	attrs.PathMTU = 256 << s.IntN(5)
	attrs.ReadDepth = uint8(1 + s.IntN(8))
	attrs.ResponderDepth, attrs.MinRNRTimer = attrs.ReadDepth, uint8(1+s.IntN(14))
	if attrs.SendPSN = s.Uint32() >> 8; s.IntN(2) == 0 {
		attrs.SendPSN = 1<<24 - 1 - s.Uint32N(200) // about to wrap
	}
	attrs.RecvPSN = attrs.SendPSN
	join(a, b, attrs)
	*p = pair{flows: [2]*flow{{from: a, to: b}, {from: b, to: a}}}
	for _, f := range p.flows {
		f.arena = slices.Clone(f.to.buf[:arenaLen])
		s.rekey(f)
	}
}

func (s *simulation) changeFaults() {
	level := []float64{0, 0.01, 0.1}[s.IntN(3)]
	s.net.SetFaults(faults.Config{
		Drop: level, Duplicate: level, Reorder: level, Corrupt: level / 10,
		Delay: time.Duration(s.IntN(3)) * 40 * time.Microsecond, Seed: s.Uint64() | 1,
	})
}

func (s *simulation) act(p *pair) {
	f := p.flows[s.IntN(2)]
	switch n := s.IntN(4000); {
	case p.doomed && (p.exact != nil || s.now-p.doomedAt > 20*time.Millisecond):
		s.rebuild(p)
	case n < 900:
		s.postSome(p, f)
	case n < 1400:
		s.postReceives(f, 1+s.IntN(4))
	case n < 2400:
		s.poll(p)
	case n < 3940:
		s.step(s.now + 100*time.Microsecond)
	case n < 3970:
		s.checkPages()
	case n < 3985:
		if len(f.pending) == 0 && !p.doomed {
			s.checkArena(p, f)
			s.rekey(f)
		}
	case n < 3990:
		s.drain(p) // and so let its queues age
	case n < 3994:
		s.runFor(5 * time.Millisecond)
	case n < 3998:
		s.changeFaults()
	case n < 3999:
		s.doom(p)
		f.from.moveTo(driver.StateError)
	default:
		s.doom(p)
		s.rebuild(p)
	}
}

func (s *simulation) doom(p *pair) {
	if !p.doomed {
		p.doomed, p.doomedAt = true, s.now
	}
}

// rekey opens a flow's arena under a new key, and revokes the old one: a region
// of one buffer or of several, or a window.
func (s *simulation) rekey(f *flow) {
	f.stale = f.target.Key
	f.closeKeys(s.t)
	arena, cut := f.to.buf[:arenaLen], 8*(1+s.IntN(arenaLen/8-1))
	cfg := driver.MRConfig{Buffers: [][]byte{arena}, Access: allAccess}
	if s.IntN(2) == 0 {
		cfg.Buffers, cfg.HasAddr, cfg.Addr = [][]byte{arena[:cut], arena[cut:]}, true, 8<<s.IntN(40)
	}
	f.region = must(f.to.node.pd.Register(cfg))
	f.target = driver.Remote{Addr: f.region.Addr(), Key: f.region.RKey()}
	if s.IntN(3) > 0 {
		return
	}
	// A QP of its own binds the window, so that the flows' completions stay theirs.
	binder := f.to.node.newEnd(driver.RC, 8)
	binder.connect(binder.node.addr, binder.num, defaultAttrs())
	f.window = must(binder.node.pd.NewMW(driver.MWType1))
	f.target.Key = f.window.Key() ^ 1
	binder.post(driver.Request{Op: driver.OpBindWindow, Key: &driver.KeyWork{
		Window: f.window, Region: f.region, Access: driver.RemoteAccess, NewKey: f.target.Key,
		Range: driver.Span{Addr: f.target.Addr, Len: arenaLen, Key: f.region.LKey()},
	}})
	s.await(binder.sends, driver.StatusSuccess)
	binder.destroy()
}

func (f *flow) closeKeys(t testing.TB) {
	if f.window != nil {
		check(t, f.window.Close())
	}
	if f.region != nil {
		check(t, f.region.Close())
	}
	f.window, f.region = nil, nil
}

func (e *end) destroy() {
	for _, c := range []interface{ Close() error }{e.QP, e.sends, e.recvs, e.mr} {
		check(e.node.t, c.Close())
	}
}

// spans cuts a range of an end's buffer into up to four pieces.
func (s *simulation) spans(e *end, off, n int) (driver.Span, []driver.Span) {
	var list []driver.Span
	for pieces := max(1, s.IntN(7)-2); pieces > 1; pieces-- {
		size := s.IntN(n + 1)
		list, off, n = append(list, e.span(off, size)), off+size, n-size
	}
	list = append(list, e.span(off, n))
	return list[0], list[1:]
}

var simOpcodes = []driver.Opcode{
	driver.OpWrite, driver.OpWriteImm, driver.OpSend, driver.OpSendImm, driver.OpRead, driver.OpRead,
	driver.OpCompareSwap, driver.OpFetchAdd,
}

func (s *simulation) newOp(f *flow, id uint64, earlier []*op) *op {
	o := &op{n: []int{0, 8, s.IntN(128), 256 << s.IntN(5), s.IntN(maxOp), s.IntN(maxOp)}[s.IntN(6)]}
	o.ID, o.Op, o.Imm, o.Unsignaled = id, simOpcodes[s.IntN(len(simOpcodes))], s.Uint32(), s.IntN(3) == 0 && id%8 != 0
	o.off = s.IntN(arenaLen - o.n + 1)
	slot := slotOf(sendSlots, id)
	switch o.Op {
	case driver.OpCompareSwap, driver.OpFetchAdd:
		o.n, o.off, o.Value = 8, 8*s.IntN(8), s.Uint64()
		o.Local, o.Compare = f.from.span(slot, 8), binary.NativeEndian.Uint64(f.arena[o.off:])
	case driver.OpRead:
		o.Local, o.More = s.spans(f.from, slot, o.n)
	default:
		o.data = make([]byte, o.n)
		if fill(o.data, s.Uint64()); o.n <= 128 && s.IntN(2) == 0 {
			o.Inline = o.data
		} else {
			copy(f.from.buf[slot:], o.data)
			o.Local, o.More = s.spans(f.from, slot, o.n)
		}
	}
	o.Remote = driver.Remote{Addr: f.target.Addr + uint64(o.off), Key: f.target.Key}
	// Without a fence, a read that has to be repeated may see what comes after it.
	o.Fence = o.changesArena() && slices.ContainsFunc(earlier, func(r *op) bool {
		return r.Op == driver.OpRead && r.off < o.off+o.n && o.off < r.off+r.n
	})
	if o.n > 0 && s.IntN(400) == 0 {
		s.spoil(f, o)
	}
	return o
}

// spoil makes a request bad.
func (s *simulation) spoil(f *flow, o *op) {
	switch remote := o.Op != driver.OpSend && o.Op != driver.OpSendImm; {
	case remote && s.IntN(3) == 0:
		o.Remote.Key, o.fails = f.stale, driver.StatusRemoteAccess
	case remote && s.IntN(2) == 0:
		o.Remote.Addr, o.fails = f.target.Addr+uint64(arenaLen-o.n+8)&^7, driver.StatusRemoteAccess
	case o.Local.Len > 0 && s.IntN(2) == 0:
		o.Local.Key ^= 1
		o.fails = driver.StatusLocalProtection
	case len(o.More) > 0 && o.More[len(o.More)-1].Len > 0:
		o.More[len(o.More)-1].Key ^= 1
		o.fails = driver.StatusLocalProtection
	}
}

func (s *simulation) postSome(p *pair, f *flow) {
	ops := slices.Clip(f.pending)
	var requests []driver.Request
	for n := min(1+s.IntN(6), simDepth-len(ops)); len(requests) < n; {
		o := s.newOp(f, f.posted+uint64(len(requests)), ops)
		ops, requests = append(ops, o), append(requests, o.Request)
	}
	s.submit(p, f, ops, requests)
}

// submit posts requests, which are the last of ops.
func (s *simulation) submit(p *pair, f *flow, ops []*op, requests []driver.Request) {
	if _, err := f.from.Post(requests); s.retryable(err) {
		return
	}
	for _, o := range ops[len(f.pending):] {
		if o.message() {
			f.messages = append(f.messages, o)
		}
		if o.fails != 0 {
			s.doom(p)
		}
	}
	f.pending, f.posted = ops, f.posted+uint64(len(requests))
}

func (s *simulation) postReceives(f *flow, n int) {
	// No more than there are messages for: pooled receives must be able to drain.
	for ; n > 0 && f.recvPosted-f.recvDone < uint64(min(simDepth, len(f.messages))); n-- {
		r := driver.Receive{ID: f.recvPosted}
		r.Local, r.More = s.spans(f.to, slotOf(recvSlots, r.ID), maxOp)
		if _, err := f.to.PostRecv([]driver.Receive{r}); s.retryable(err) {
			return
		}
		f.recvPosted++
	}
}

func (s *simulation) poll(p *pair) {
	var buf [5]driver.Completion
	for _, f := range p.flows {
		for _, c := range buf[:must(f.from.sends.Poll(buf[:]))] {
			s.trace = s.trace*31 + c.ID + uint64(c.Status) + uint64(s.now)
			s.completed(p, f, c)
		}
		for _, c := range buf[:must(f.to.recvs.Poll(buf[:]))] {
			s.arrived(p, f, c)
		}
	}
}

// drain runs a connection until every request has completed and every message has arrived.
func (s *simulation) drain(p *pair) {
	for start := s.now; ; s.step(s.now + time.Millisecond) {
		if p.doomed {
			s.rebuild(p)
		}
		busy := false
		for _, f := range p.flows {
			if n := len(f.pending); n > 0 && n < simDepth && f.pending[n-1].Unsignaled {
				o := &op{Request: driver.Request{ID: f.posted, Op: driver.OpWrite}}
				s.submit(p, f, append(slices.Clip(f.pending), o), []driver.Request{o.Request})
			}
			busy = busy || len(f.pending) > 0 || len(f.messages) > 0
		}
		if !busy {
			return
		}
		if s.now-start > time.Minute {
			s.fatalf("a request was lost")
		}
		// The others go on too, since they may hold the pages that this one needs.
		for _, other := range s.pairs {
			s.postReceives(other.flows[0], simDepth)
			s.postReceives(other.flows[1], simDepth)
			s.poll(other)
		}
	}
}

// rebuild ends a doomed connection, by flushing it or by closing it under
// traffic, and makes a new one from the same QPs or from new ones.
func (s *simulation) rebuild(p *pair) {
	s.rebuilds++
	a, b := p.flows[0].from, p.flows[1].from
	if s.IntN(4) > 0 {
		a.moveTo(driver.StateError)
		b.moveTo(driver.StateError)
		for range 2 * simDepth {
			s.poll(p)
		}
		for _, f := range p.flows {
			// What is left succeeded without a completion.
			if f.recvDone != f.recvPosted || slices.ContainsFunc(f.pending, func(o *op) bool { return !o.Unsignaled || f.broken }) {
				s.fatalf("the error state left requests or receives without a completion")
			}
		}
	}
	reuse := s.IntN(2) == 0
	for _, e := range []*end{a, b} {
		if reuse {
			e.moveTo(driver.StateReset)
		} else {
			e.destroy()
		}
	}
	for _, f := range p.flows {
		s.checkArena(p, f)
		f.closeKeys(s.t)
	}
	if reuse {
		s.runFor(20 * time.Millisecond) // the verbs' time-wait: let the old packets die
	} else {
		a, b = s.newEnd(0), s.newEnd(1)
	}
	s.build(p, a, b)
}

// checkPages checks that no page has two owners, and that the pool's books agree with the QPs.
func (s *simulation) checkPages() {
	for _, n := range s.nodes {
		seen, want := map[*dca.Page]bool{}, map[dca.Owner]int{}
		own := func(owner dca.Owner, m *queueMemory) {
			for _, page := range m.borrowed.Pages {
				if seen[page] {
					s.fatalf("a page has two owners")
				}
				seen[page] = true
				want[owner]++
			}
		}
		n.qps.each(func(q *QP) bool {
			if q.sender != nil {
				own(dca.SendQueue(q.num), &q.sender.memory)
			}
			if q.receives != nil {
				own(dca.ReceiveQueue(q.num), &q.receives.memory)
			}
			return true
		})
		n.WalkPool(func(p dca.PageInfo) bool {
			if p.State != dca.Free {
				want[p.ID.Owner()]--
			}
			return true
		})
		for owner, extra := range want {
			if extra != 0 {
				s.fatalf("QP %#x has %d pages more than the pool thinks", owner.QPN(), extra)
			}
		}
	}
}

func TestSimulation(t *testing.T) {
	seeds := []uint64{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}
	if *simSeed != 0 {
		seeds = []uint64{*simSeed}
	}
	var refusals, rebuilds, poolFull, resends, shrinks int
	for _, seed := range seeds {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			s := simulate(t, seed, *simOps)
			refusals, rebuilds, poolFull = refusals+s.refusals, rebuilds+s.rebuilds, poolFull+s.poolFull
			resends += int(s.nodes[0].Counters().Resends)
			shrinks += int(s.nodes[0].PoolStats().Shrinks)
		})
	}
	covered := fmt.Sprintf("%d refusals, %d rebuilds, %d full pools, %d shrinks, %d resends", refusals, rebuilds, poolFull, shrinks, resends)
	if t.Log(covered); *simSeed == 0 && min(refusals, rebuilds, poolFull, resends, shrinks) == 0 {
		t.Error("the runs missed a kind of event")
	}
}

func TestSimulationReplaysItsSeed(t *testing.T) {
	first, again, other := simulate(t, 21, 500), simulate(t, 21, 500), simulate(t, 22, 500)
	if first.trace != again.trace || first.trace == other.trace {
		t.Errorf("traces: seed 21 gave %#x and %#x, seed 22 %#x", first.trace, again.trace, other.trace)
	}
}
