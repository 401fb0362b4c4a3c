package soft

import (
	"cmp"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/roce"
	"github.com/verbena-rdma/verbena/internal/soft/keys"
)

// A QP is a queue pair. It holds only what must outlast idleness: all that
// serves work in progress is in its sender, receives and responder, which a
// pooled QP has only while it is busy.
type QP struct {
	dev            *Device
	pd             *PD
	sendCQ, recvCQ *CQ
	srq            *SRQ
	owner          any
	caps           driver.QPCaps
	user           keys.User
	num            uint32
	typ            driver.QPType
	pooled         bool

	// Pollers use these without the lock. life changes at each reset, and tells
	// the QP's completions from those of its past and its number's.
	life       atomic.Uint32
	recvPolled atomic.Uint32
	sendPolled atomic.Uint64 // a receipt
	failure    atomic.Pointer[driver.Failure]

	// So do this device's other QPs, to reach its memory without packets.
	opening  atomic.Uint64
	visitors atomic.Int32

	mu    sync.Mutex
	attrs driver.QPAttrs // RecvPSN and SendPSN are as last set
	path  link.Path
	link  *link.Info
	mtu   uint32

	sender    *sender
	receives  *recvQueue
	responder *responder

	// The queues' counters carry on when their memory changes.
	sendPosted uint32
	recvPosted uint32
	sendPI     uint16
	attaches   uint8

	sendPSN roce.PSN // of the next new request packet
	recvPSN roce.PSN // that is expected next
	msn     uint32
	// replies are the newest reads and atomics served, oldest first. They stay,
	// since the peer may repeat one however long ago it was answered.
	replies []reply

	closed     bool
	noEcho     bool // it skips its own multicast
	answered   bool // the peer has sent a packet
	kin        bool // the peer is a software adapter
	ownPeer    bool // the peer is a QP of this device
	offered    bool // the peer has been granted memory through this QP
	overran    bool // a completion was lost
	backlogged bool
	watched    bool  // a tick is due within checkEvery
	fatalNAK   uint8 // the answer to the request that broke the QP
	groups     uint16
	sinceFault uint32

	traffic traffic
	rare    *driver.Counters

	// The timers' mutex guards these. timerIndex counts from 1.
	timerIndex int32
	timerAt    time.Duration
}

// NewQP implements driver.PD.
func (p *PD) NewQP(cfg driver.QPConfig) (driver.QP, error) {
	d := p.dev
	q := &QP{dev: d, pd: p, owner: cfg.Owner, typ: cfg.Type, caps: cfg.Caps, pooled: cfg.Pooled}
	if err := q.configure(&cfg); err != nil {
		return nil, err
	}
	err := d.create(qps, func() (_ io.Closer, err error) {
		if q.num, err = d.qps.draw(d); err != nil {
			return nil, err
		}
		q.user = keys.User{PD: p.num, QPN: q.num}
		q.life.Store(d.newLife())
		if err := q.ownQueues(); err != nil {
			d.qps.set(q.num, nil)
			return nil, err
		}
		d.qps.set(q.num, q)
		return nil, nil
	}, q.parents()...)
	if err != nil {
		return nil, err
	}
	return q, nil
}

func (d *Device) newLife() uint32 { return d.lives.Add(1) & 0xffffff }

func (q *QP) configure(cfg *driver.QPConfig) error {
	if q.typ != driver.RC && q.typ != driver.UC && q.typ != driver.UD {
		return &driver.UnsupportedError{Device: q.dev.name, Feature: "QP type " + q.typ.String()}
	}
	q.sendCQ, _ = cfg.SendCQ.(*CQ)
	q.recvCQ, _ = cfg.RecvCQ.(*CQ)
	if q.sendCQ == nil || q.recvCQ == nil || q.sendCQ.dev != q.dev || q.recvCQ.dev != q.dev {
		return driver.Invalid("a QP needs a send CQ and a receive CQ of its own device")
	}
	if cfg.SRQ != nil {
		if q.srq, _ = cfg.SRQ.(*SRQ); q.srq == nil || q.srq.pd.dev != q.dev {
			return driver.Invalid("the SRQ belongs to another device")
		}
		q.caps.RecvDepth, q.caps.RecvSGEs = 0, 0
	}
	c := &q.caps
	return cmp.Or(
		driver.CheckLimit("Limits.QueueDepth", limits.QueueDepth, c.SendDepth),
		driver.CheckLimit("Limits.QueueDepth", limits.QueueDepth, c.RecvDepth),
		driver.CheckLimit("Limits.SGEs", limits.SGEs, c.SendSGEs),
		driver.CheckLimit("Limits.SGEs", limits.SGEs, c.RecvSGEs),
		driver.CheckLimit("Limits.Inline", limits.Inline, c.Inline),
		q.checkPool(),
	)
}

func (q *QP) parents() []*parent {
	parents := []*parent{&q.pd.parent, &q.sendCQ.parent, &q.recvCQ.parent}
	if q.srq != nil {
		parents = append(parents, &q.srq.parent)
	}
	return parents
}

// Num implements driver.QP.
func (q *QP) Num() uint32 { return q.num }

// Caps implements driver.QP.
func (q *QP) Caps() driver.QPCaps { return q.caps }

// Link implements driver.Linked.
func (q *QP) Link() string {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.link == nil {
		return ""
	}
	return q.link.Kind.String()
}

// Close implements driver.QP.
func (q *QP) Close() error {
	d := q.dev
	q.mu.Lock()
	if q.closed {
		q.mu.Unlock()
		return nil
	}
	joined := q.groups > 0
	if joined && !d.closed.Load() {
		q.mu.Unlock()
		return driver.ErrBusy
	}
	q.reset()
	q.closed = true
	q.dropSender()
	q.dropReceives()
	d.timers.cancel(q)
	d.totals.update(q.addCounters)
	q.traffic, q.rare = traffic{}, nil
	q.mu.Unlock()

	if joined {
		d.groups.leaveAll(q)
	}
	if q.pooled {
		d.pool.Shrink()
	}
	d.mu.Lock()
	d.qps.set(q.num, nil)
	d.mu.Unlock()
	d.destroy(qps, nil, q.parents()...)
	return nil
}

// settle does whatever the last event made possible. Every holder of the lock
// that changed something calls it before unlocking.
func (q *QP) settle() {
	if q.owesResponse() || q.hasRequests() {
		q.transmit()
	}
	// Acknowledgements have left by now: the program may exit on seeing these.
	q.showReceived()
	if q.overran {
		if q.overran = false; q.attrs.State != driver.StateError {
			q.dev.event(driver.EventQPFatal, q.owner)
			q.enterError()
			q.overran = false
		}
	}
}

func (q *QP) owesResponse() bool {
	r := q.responder
	return r != nil && (r.owed != owesNothing || r.replying)
}

func (q *QP) hasRequests() bool {
	s := q.sender
	return s != nil && (s.cur != s.sq.PI || s.creditDue)
}

// transmit sends the responses and then the requests that the path has room for.
func (q *QP) transmit() {
	out := burst{qp: q, path: q.path, budget: burstBytes}
	if q.owesResponse() {
		q.respond(&out)
	}
	if q.hasRequests() {
		q.request(&out)
	}
	out.end()
	if out.blocked {
		q.dev.backlog.add(q, out.path)
	}
}
