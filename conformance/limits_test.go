//go:build linux

package conformance

import (
	"flag"
	"fmt"
	"io"
	"math"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	v "github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mkey"
)

func TestDeviceDescribesItself(t *testing.T) {
	each(t, func(r *rig) {
		equal(r, "the name", r.a.dev.Name(), r.device)
		equal(r, "Software", r.Software, r.device == v.Software)
		if port := must(r.a.dev.Port(1)); r.GUID == 0 || port.MTU < 256 || port.MTU > port.MaxMTU || port.MaxMTU > 4096 || port.LinkLayer == 0 {
			r.Errorf("got GUID %#x and port %+v", r.GUID, port)
		}
		if gids := must(r.a.dev.GIDs(1)); !slices.ContainsFunc(gids, func(g v.GID) bool { return g.Addr == r.a.addr }) {
			r.Errorf("%v is not among %v", r.a.addr, gids)
		}
		for _, port := range []int{0, r.Ports + 1} {
			r.is(failed(r.a.dev.Port(port)), v.ErrInvalid)
			r.is(failed(r.a.dev.GIDs(port)), v.ErrInvalid)
		}
		_, err := v.Open("no_such_card")
		if r.is(err, v.ErrNoDevice); !strings.Contains(err.Error(), r.device) {
			r.Errorf("%q does not list %s", err, r.device)
		}
	})
}

func TestThreePostErrors(t *testing.T) {
	each(t, func(r *rig) {
		a, b := r.pair(v.QPConfig{SendDepth: 4, RecvDepth: 4, SendSGEs: 2, RecvSGEs: 2, Inline: 16})
		cfg, one := a.qp.Config(), r.a.heap(1, v.LocalWrite).Span()

		r.limit(a.refuse(v.Request{Op: v.OpSend, More: slices.Repeat([]v.Span{one}, cfg.SendSGEs+1)}), v.ErrTooManySGEs, "SGE", cfg.SendSGEs)
		r.limit(failed(a.qp.PostRecv([]v.Receive{{More: slices.Repeat([]v.Span{one}, cfg.RecvSGEs+1)}})), v.ErrTooManySGEs, "SGE", cfg.RecvSGEs)

		// A batch stops at its first bad request, and what came before stands.
		n, err := a.qp.Post([]v.Request{{ID: 1, Op: v.OpWrite}, {Op: v.OpSend, Inline: make([]byte, cfg.Inline+1)}, {ID: 3, Op: v.OpWrite}})
		equal(r, "the number accepted", n, 1)
		r.limit(err, v.ErrInlineTooLong, "Inline", cfg.Inline)
		a.sent(1)

		n, err = a.qp.Post(make([]v.Request, cfg.SendDepth+1))
		equal(r, "the number accepted", n, cfg.SendDepth)
		r.limit(err, v.ErrQueueFull, "SendDepth", cfg.SendDepth)
		for range n {
			a.sent(0)
		}
		n, err = a.qp.PostRecv(make([]v.Receive, cfg.RecvDepth+1))
		equal(r, "the number accepted", n, cfg.RecvDepth)
		r.limit(err, v.ErrQueueFull, "RecvDepth", cfg.RecvDepth)
		b.do(v.Request{Op: v.OpSend})
		a.received(0)
		a.postRecv(0, v.Span{})

		r.is(a.refuse(v.Request{Op: 99}), v.ErrInvalid)
		r.works(a, b)
		r.idle(a.sendCQ)
	})
}

func TestSizeLimits(t *testing.T) {
	each(t, func(r *rig) {
		l, dev, pd := r.Limits, r.a.dev, r.a.pd
		cq := must(dev.NewCQ(v.CQConfig{Size: 4}))
		qp := func(cfg v.QPConfig) error {
			cfg.SendCQ = cq
			return failed(pd.NewQP(cfg))
		}
		r.limit(failed(dev.NewCQ(v.CQConfig{Size: l.CQSize + 1})), v.ErrLimit, "CQSize", l.CQSize)
		r.is(failed(dev.NewCQ(v.CQConfig{Size: -1})), v.ErrInvalid)
		r.limit(qp(v.QPConfig{SendDepth: l.QueueDepth + 1}), v.ErrLimit, "QueueDepth", l.QueueDepth)
		r.limit(qp(v.QPConfig{RecvDepth: l.QueueDepth + 1}), v.ErrLimit, "QueueDepth", l.QueueDepth)
		r.limit(qp(v.QPConfig{SendSGEs: l.SGEs + 1}), v.ErrLimit, "SGEs", l.SGEs)
		r.limit(qp(v.QPConfig{RecvSGEs: l.SGEs + 1}), v.ErrLimit, "SGEs", l.SGEs)
		r.limit(qp(v.QPConfig{Inline: l.Inline + 1}), v.ErrLimit, "Inline", l.Inline)
		check(qp(v.QPConfig{SendDepth: 1, Inline: l.Inline}))
		check(qp(v.QPConfig{RecvDepth: 1, RecvSGEs: l.SGEs}))
		if r.Features.SRQ {
			r.limit(failed(pd.NewSRQ(v.SRQConfig{Depth: l.SRQDepth + 1})), v.ErrLimit, "SRQDepth", l.SRQDepth)
			r.is(failed(pd.NewSRQ(v.SRQConfig{SGEs: l.SGEs + 1})), v.ErrLimit)
		}
		if l.RegionSize < math.MaxInt {
			r.limit(failed(pd.Alloc(int(l.RegionSize)+1, 0)), v.ErrLimit, "RegionSize", int(l.RegionSize))
		}

		a, b := r.rc()
		half := v.KeySpan(1, 0, l.MessageSize/2+1)
		r.limit(a.refuse(v.Request{Op: v.OpSend, Local: half, More: []v.Span{half}}), v.ErrLimit, "MessageSize", l.MessageSize)
		r.works(a, b)
		if l.ReadDepth < 255 {
			e := r.a.newEnd(v.QPConfig{})
			deep := e.endpoint(wiring{readDepth: l.ReadDepth + 1})
			r.limit(e.qp.Connect(deep, deep, v.Retry{}), v.ErrLimit, "ReadDepth", l.ReadDepth)
		}
	})
}

var countLimit = flag.Int("objects", 1<<16, "the most objects of one kind to make on the software adapter, to reach a limit")

func TestCountLimits(t *testing.T) {
	each(t, func(r *rig) {
		r.need(r.path == "self" || !r.Software, "a device whose limits the target self has not covered")
		l, buf := r.Limits, make([]byte, 8)
		most := *countLimit
		if !r.Software {
			most = 1 << 10 // the kernel's objects are shared with the rest of the machine
		}
		for _, c := range []struct {
			name   string
			limit  int
			create func(*side) (io.Closer, error)
		}{
			{"PDs", l.PDs, func(s *side) (io.Closer, error) { return s.dev.NewPD() }},
			{"CQs", l.CQs, func(s *side) (io.Closer, error) { return s.dev.NewCQ(v.CQConfig{Size: 1}) }},
			{"Regions", l.Regions, func(s *side) (io.Closer, error) { return s.pd.Register(buf, 0) }},
			{"Windows", l.Windows, func(s *side) (io.Closer, error) { return s.pd.NewWindow(v.WindowType2) }},
			{"SRQs", l.SRQs, func(s *side) (io.Closer, error) { return s.pd.NewSRQ(v.SRQConfig{Depth: 1}) }},
			{"AddressHandles", l.AddressHandles, func(s *side) (io.Closer, error) { return s.pd.NewDestination(s.address(), 2, 0) }},
		} {
			r.run(c.name, func(r *rig) {
				r.need(c.limit > 0 && c.limit <= most, fmt.Sprintf("room for %d objects", c.limit))
				s := r.open()
				var last io.Closer
				for made := 0; ; made++ {
					object, err := c.create(s)
					if err != nil {
						r.limit(err, v.ErrLimit, c.name, c.limit)
						equal(r, "whether the limit was reached", made >= c.limit-1, true) // the side has a PD
						break
					}
					equal(r, "whether the limit holds", made < c.limit, true)
					last = object
				}
				check(last.Close())
				must(c.create(s))
			})
		}
	})
}

func TestMulticastLimits(t *testing.T) {
	each(t, func(r *rig) {
		r.need(r.Features.Multicast && r.a.addr.Is4(), "IPv4 multicast")
		net := testenv.Loopback().As4()[1]
		join := func(e *end, i int) error {
			return failed(e.qp.Join(r.ctx, netip.AddrFrom4([4]byte{239, net, byte(i >> 8), byte(i)}), netip.Addr{}))
		}
		r.need(r.Software, "groups that the rest of the machine does not share")
		r.need(r.path == "self", "a device whose limits the target self has not covered")
		first := r.a.ud(v.DefaultQKey)
		for i := range r.Limits.MulticastGroups {
			check(join(first, i))
		}
		r.limit(join(first, r.Limits.MulticastGroups), v.ErrLimit, "MulticastGroups", r.Limits.MulticastGroups)
		for range r.Limits.MulticastQPs - 1 {
			check(join(r.a.ud(v.DefaultQKey), 0))
		}
		r.limit(join(r.a.ud(v.DefaultQKey), 0), v.ErrLimit, "MulticastQPs", r.Limits.MulticastQPs)
	})
}

// A feature either works, as other tests show, or is refused with a typed error.
func TestFeaturesAreAsReported(t *testing.T) {
	each(t, func(r *rig) {
		f, dev, pd := r.Features, r.a.dev, r.a.pd
		cq := must(dev.NewCQ(v.CQConfig{Size: 4}))
		for name, c := range map[string]struct {
			has bool
			err error
		}{
			"UC":             {f.UC, failed(pd.NewQP(v.QPConfig{Type: v.UC, SendCQ: cq}))},
			"UD":             {f.UD, failed(pd.NewQP(v.QPConfig{Type: v.UD, SendCQ: cq}))},
			"pooled queues":  {f.PooledQueues, failed(pd.NewQP(v.QPConfig{Pooled: true, SendCQ: cq}))},
			"SRQ":            {f.SRQ, failed(pd.NewSRQ(v.SRQConfig{}))},
			"type 1 windows": {f.WindowsType1, failed(pd.NewWindow(v.WindowType1))},
			"type 2 windows": {f.WindowsType2, failed(pd.NewWindow(v.WindowType2))},
			"timestamps":     {f.Timestamps, failed(dev.NewCQ(v.CQConfig{Timestamps: true}))},
			"resize":         {f.ResizeCQ, cq.Resize(100)},
			"indirect keys":  {f.IndirectKeys, failed(mkey.NewPool(pd, mkey.PoolConfig{Kind: mkey.Plain, Keys: 1}))},
			"crypto":         {f.Crypto, failed(mkey.NewDEK(pd, r.pattern(64), nil))},
			"signatures":     {f.Signature, failed(mkey.NewPool(pd, mkey.PoolConfig{Kind: mkey.Signature, Keys: 1}))},
			"counters":       {r.Software, failed(dev.Counters())},
		} {
			if c.has != (c.err == nil) {
				r.Errorf("%s: reported as %v, but got %v", name, c.has, c.err)
			} else if !c.has {
				r.unsupported(c.err)
			}
		}
	})
}

func TestFullPoolCanBeRetried(t *testing.T) {
	each(t, func(r *rig) {
		r.need(r.Features.PooledQueues, "pooled queue memory")
		var pairs [][2]*end
		for full := false; !full; {
			a, b := r.wire(r.a.newEnd(v.QPConfig{Pooled: true}), r.b.newEnd(v.QPConfig{}), wiring{})
			pairs = append(pairs, [2]*end{a, b})
			// With no receive posted, the send keeps its queue busy.
			if n, err := a.qp.Post([]v.Request{{Op: v.OpSend}}); n == 0 {
				r.is(err, v.ErrPoolFull, v.ErrLimit)
				full = true
			}
			equal(r, "whether the pool keeps to its limit", len(pairs) < 100, true)
		}
		busy, refused := pairs[0], pairs[len(pairs)-1]
		busy[1].postRecv(0, v.Span{})
		busy[0].sent(0)
		r.eventually("the pool has room", func() bool { return failed(refused[0].qp.Post([]v.Request{{ID: 5, Op: v.OpWrite}})) == nil })
		refused[0].sent(5)
		r.works(refused[0], refused[1])
	}, func(o *v.Options) { o.Pool = v.PoolConfig{Unit: 64 << 10, Max: 64 << 10, Age: time.Millisecond} })
}

func TestPoolIsVisible(t *testing.T) {
	each(t, func(r *rig) {
		r.need(r.Features.PooledQueues, "pooled queue memory")
		a, _ := r.wire(r.a.newEnd(v.QPConfig{Pooled: true}), r.b.newEnd(v.QPConfig{}), wiring{})
		a.postRecv(1, v.Span{})
		total, active := 0, 0
		for page := range r.a.dev.PoolPages() {
			if total += 4096; page.State == v.PageActive && page.QPN == a.qp.Num() && page.Receive {
				active += 4096
			}
		}
		if s := r.a.dev.PoolStats(); active == 0 || s.Active != active || s.Total != total || s.Attaches != 1 {
			r.Errorf("%d of %d bytes are active, but the pool says %+v", active, total, s)
		}
	})
}
