package cm

import (
	"context"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/faults"
	"github.com/verbena-rdma/verbena/internal/link/sim"
	"github.com/verbena-rdma/verbena/internal/mad"
	"github.com/verbena-rdma/verbena/internal/roce"
)

var (
	addrA  = netip.MustParseAddr("192.0.2.2")
	addrB  = netip.MustParseAddr("192.0.2.3")
	addrC  = netip.MustParseAddr("192.0.2.4")
	server = netip.AddrPortFrom(addrB, 7174)
	wishes = driver.ConnParams{ReadDepth: 4, ResponderDepth: 4, RetryCount: 7, RNRRetry: 7}
)

// A node is a manager on a simulated network. It stands between the two, as
// the fabric of one and the handler of the other.
type node struct {
	link.Fabric
	link.Handler // nil: the calls that are not below do not happen
	m            *Manager
	stop         func()

	malformed, freshFinds atomic.Int32
	full                  atomic.Bool
	mtu                   int
	// processes makes every peer look like a process, numbered by its address.
	processes bool

	mu     sync.Mutex
	paths  map[link.Path]*tappedPath
	filter func(*mad.Message) bool // false drops an arriving message
	got    []mad.Message
}

func newNode(t testing.TB, network *sim.Network, addr netip.Addr) *node {
	n := &node{Fabric: network.Attach(addr), mtu: 4096, paths: map[link.Path]*tappedPath{}}
	n.m = New(n, Config{GUID: 0x1234, Malformed: func() { n.malformed.Add(1) }})
	n.Start(n)
	var stopping atomic.Bool
	var wg sync.WaitGroup
	wg.Go(func() {
		for !stopping.Load() {
			n.Poll()
			n.Sleep(-1, true)
		}
	})
	n.stop = sync.OnceFunc(func() {
		n.m.Close()
		stopping.Store(true)
		n.Wake()
		wg.Wait()
		n.Close()
	})
	t.Cleanup(n.stop)
	return n
}

// pair runs a test in simulated time, with a dialer and a listening node.
func pair(t *testing.T, cfg sim.Config, test func(t *testing.T, a, b *node, l driver.Listener)) {
	synctest.Test(t, func(t *testing.T) {
		network := sim.NewNetwork(cfg)
		a, b := newNode(t, network, addrA), newNode(t, network, addrB)
		test(t, a, b, must(b.m.Listen(server, 0)))
	})
}

func lossy(seed uint64) sim.Config {
	return sim.Config{Faults: faults.Config{Drop: 0.1, Duplicate: 0.2, Reorder: 0.2, Delay: 40 * time.Millisecond, Seed: seed}}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func (n *node) process(a netip.Addr) uint64 {
	if n.processes {
		return uint64(a.As16()[15])
	}
	return 0
}

func (n *node) Deliver(from *link.Source, packets [][]byte) {
	source := *from
	source.Peer = n.process(from.Remote)
	for _, p := range packets {
		var h roce.Header
		payload := must(h.Parse(p))
		var msg mad.Message
		if err := msg.Parse(append([]byte(nil), payload...)); err != nil {
			panic(err)
		}
		n.mu.Lock()
		pass := n.filter == nil || n.filter(&msg)
		if len(n.got) < 10000 {
			n.got = append(n.got, msg)
		}
		n.mu.Unlock()
		if pass {
			n.m.Receive(&source, &h, payload)
		}
	}
}

func (n *node) Dropped(link.Drop, int)   {}
func (n *node) Unreachable(a netip.Addr) { n.m.Unreachable(a) }
func (n *node) AddrsChanged()            {}

// inject hands the manager a message as if it came from addr.
func (n *node) inject(addr netip.Addr, msg mad.Message) {
	var wire [mad.Size]byte
	msg.Put(&wire)
	n.injectBytes(addr, wire[:])
}

func (n *node) injectBytes(addr netip.Addr, payload []byte) {
	from := link.Source{Kind: link.Sim, Local: n.Addrs()[0].IP, Remote: addr, Peer: n.process(addr)}
	n.m.Receive(&from, &roce.Header{Opcode: roce.UD | roce.SendOnly, QKey: mad.QKey}, payload)
}

// drop loses the next count arriving messages of a kind, or of any kind if that is 0.
func (n *node) drop(kind mad.Kind, count int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.filter = func(m *mad.Message) bool {
		if kind != 0 && m.Kind != kind || count == 0 {
			return true
		}
		count--
		return false
	}
}

const forever = -1

// seen returns the messages of a kind that came, dropped or not.
func (n *node) seen(kind mad.Kind) (out []mad.Message) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, m := range n.got {
		if m.Kind == kind {
			out = append(out, m)
		}
	}
	return out
}

func (n *node) checkEmpty(t testing.TB) {
	t.Helper()
	n.m.mu.Lock()
	defer n.m.mu.Unlock()
	if m := n.m; len(m.peers)+len(m.accepting)+m.closing+m.out.total != 0 {
		t.Errorf("left behind: %d peers, %d accepting, %d closing, %d unsent", len(m.peers), len(m.accepting), m.closing, m.out.total)
	}
}

func (n *node) Addrs() []link.Addr {
	addrs := append([]link.Addr(nil), n.Fabric.Addrs()...)
	addrs[0].MTU = n.mtu
	return addrs
}

func (n *node) Source(netip.Addr) (link.Addr, error) { return n.Addrs()[0], nil }

func (n *node) Find(_ context.Context, local netip.Addr, s link.Service, fresh bool) (link.Path, error) {
	if fresh {
		n.freshFinds.Add(1)
	}
	return n.Route(local, s.Addr.Addr(), mad.QPN)
}

func (n *node) Route(local, remote netip.Addr, qpn uint32) (link.Path, error) {
	p, err := n.Fabric.Route(local, remote, qpn)
	if err != nil {
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.paths[p] == nil {
		n.paths[p] = &tappedPath{Path: p, n: n, info: *p.Info()}
		n.paths[p].info.Peer = n.process(remote)
	}
	return n.paths[p], nil
}

type tappedPath struct {
	link.Path
	n    *node
	info link.Info
}

func (p *tappedPath) Info() *link.Info { return &p.info }

func (p *tappedPath) Next(n int, datagram bool) []byte {
	if p.n.full.Load() {
		return nil
	}
	return p.Path.Next(n, datagram)
}

// A fakeQP takes the Modify calls that a real one would, and keeps their attributes.
type fakeQP struct {
	driver.QP
	num uint32
	typ driver.QPType

	mu       sync.Mutex
	state    driver.QPState
	rtr, rts driver.QPAttrs
}

var qpNumbers atomic.Uint32

func newQP() *fakeQP {
	return &fakeQP{num: qpNumbers.Add(1)%0xffff00 + 2, typ: driver.RC, state: driver.StateInit}
}

func (q *fakeQP) Num() uint32 { return q.num }

func (q *fakeQP) Modify(a *driver.QPAttrs, mask driver.QPMask) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := driver.CheckTransition(q.typ, q.state, a, mask); err != nil {
		return err
	}
	switch q.state = a.State; a.State {
	case driver.StateRTR:
		q.rtr = *a
	case driver.StateRTS:
		q.rts = *a
	}
	return nil
}

func (q *fakeQP) Query() (driver.QPAttrs, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	return driver.QPAttrs{State: q.state}, nil
}

func (q *fakeQP) check(t testing.TB, want driver.QPState) {
	t.Helper()
	if got := must(q.Query()).State; got != want {
		t.Errorf("QP is in %v, want %v", got, want)
	}
}

func checkJoined(t testing.TB, x, y *fakeQP) {
	t.Helper()
	for _, p := range [][2]*fakeQP{{x, y}, {y, x}} {
		q, peer := p[0], p[1]
		q.check(t, driver.StateRTS)
		if q.rtr.DestQPN != peer.num || q.rtr.RecvPSN != peer.rts.SendPSN || q.rtr.PathMTU != peer.rtr.PathMTU ||
			q.rts.ReadDepth > peer.rtr.ResponderDepth {
			t.Errorf("QPs disagree:\n%+v\n%+v\n%+v", q.rtr, q.rts, peer.rts)
		}
	}
}

// An end is the outcome of a Dial or an Accept.
type end struct {
	driver.Conn
	qp    *fakeQP
	err   error
	ended chan error
}

func start(call func(*fakeQP) (driver.Conn, error)) <-chan end {
	result := make(chan end, 1)
	go func() {
		e := end{qp: newQP(), ended: make(chan error, 2)}
		if e.Conn, e.err = call(e.qp); e.err == nil {
			e.OnEnd(func(err error) { e.ended <- err })
		}
		result <- e
	}()
	return result
}

func (n *node) dial(ctx context.Context, p driver.ConnParams) <-chan end {
	return start(func(qp *fakeQP) (driver.Conn, error) { return n.m.Dial(ctx, server, qp, p) })
}

func accept(l driver.Listener, p driver.ConnParams) <-chan end {
	return start(func(qp *fakeQP) (driver.Conn, error) {
		r, err := l.Next(context.Background())
		if err != nil {
			return nil, err
		}
		return r.Accept(context.Background(), qp, p)
	})
}

func connect(t testing.TB, a *node, l driver.Listener) (x, y end) {
	t.Helper()
	accepted := accept(l, wishes)
	if x = <-a.dial(context.Background(), wishes); x.err != nil {
		t.Fatal(x.err)
	}
	if y = <-accepted; y.err != nil {
		t.Fatal(y.err)
	}
	checkJoined(t, x.qp, y.qp)
	return x, y
}
