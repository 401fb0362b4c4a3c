//go:build linux && (amd64 || arm64)

package nic

import (
	"errors"
	"fmt"
	"math/bits"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/nic/internal/abi"
)

// maxPoll bounds the completions that one foreign call returns.
const maxPoll = 4096

// workID is the ID that the device carries: a queue's number, and a ticket by
// which that queue finds the program's ID and the memory to let go of.
func workID(queue, ticket uint32) uint64 { return uint64(queue)<<32 | uint64(ticket) }

type cq struct {
	object
	notify     func()
	timestamps bool
	armed      atomic.Bool
	overran    atomic.Bool

	// The watcher's goroutine owns these.
	channel   uintptr
	watcher   *watcher
	eventArgs abi.Args
	event     [2]uintptr

	mu       sync.Mutex
	c        *abi.CQ // nil once closed
	args     abi.Args
	pollAttr abi.PollAttr
	raw      []abi.WC
	qps      map[uint32]*qp
}

func (d *device) NewCQ(cfg driver.CQConfig) (driver.CQ, error) {
	if err := d.checkCQSize(cfg.Size); err != nil {
		return nil, err
	}
	if cfg.Timestamps && !d.attrs.Features.Timestamps {
		return nil, d.unsupported("completion timestamps")
	}
	q := &cq{notify: cfg.Notify, timestamps: cfg.Timestamps, qps: map[uint32]*qp{}}
	return made[driver.CQ](q, d.create(&q.object, kindCQ, func() error {
		if err := q.build(d, cfg.Size); err != nil {
			return errors.Join(d.noMemory("a CQ", 0, err), q.free(d))
		}
		d.route(abi.Addr(q.c), eventTarget{d, cfg.Owner, q})
		return nil
	}, func() error { return q.free(d) }))
}

func (a *adapter) checkCQSize(size int) error {
	if size == 0 {
		return driver.Invalid("a CQ needs room for a completion")
	}
	return driver.CheckLimit("Limits.CQSize", a.attrs.Limits.CQSize, size)
}

func (q *cq) build(d *device, size int) (err error) {
	if q.channel, err = abi.Verbs.CreateChannel.New(abi.Ref(d.ctx)); err != nil {
		return err
	}
	// Spread the interrupts of successive CQs over the device's vectors.
	vector := d.queueIDs.Add(1) % uint32(max(d.ctx.Vectors, 1))
	var c uintptr
	if q.timestamps {
		init := abi.CQInit{Size: uint32(size), Channel: q.channel, Vector: vector, Fields: abi.WCStandardFields | abi.WCTimestamp}
		c, err = d.ctx.Extended().CreateCQEx.New(abi.Ref(d.ctx), abi.Ref(&init))
	} else {
		c, err = abi.Verbs.CreateCQ.New(abi.Ref(d.ctx), size, 0, q.channel, int(vector))
	}
	if err != nil {
		return err
	}
	q.c = abi.At[abi.CQ](c)
	q.raw = make([]abi.WC, min(q.c.Size, maxPoll))
	q.watcher, err = watch(abi.At[abi.Channel](q.channel).FD, q.nextEvent)
	return err
}

func (q *cq) free(d *device) error {
	if q.watcher != nil {
		q.watcher.stop()
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.c != nil {
		if err := d.destroyRouted(abi.Verbs.DestroyCQ, abi.Addr(q.c)); err != nil {
			return d.failed("freeing a CQ", err)
		}
		q.c = nil
	}
	if q.channel == 0 {
		return nil
	}
	return d.failed("freeing a completion channel", abi.Verbs.DestroyChannel.Do(q.channel))
}

func (q *cq) nextEvent() bool {
	if int32(q.eventArgs.Call(abi.Verbs.GetCQEvent, q.channel, abi.Addr(&q.event[0]), abi.Addr(&q.event[1]))) != 0 {
		return false
	}
	q.eventArgs.Call(abi.Verbs.AckCQEvents, q.event[0], 1, 0)
	q.wake()
	return true
}

func (q *cq) wake() {
	if q.armed.Swap(false) && q.notify != nil {
		q.notify()
	}
}

func (q *cq) Arm(solicitedOnly bool) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.c == nil {
		return driver.ErrClosed
	}
	q.armed.Store(true)
	return q.dev.failed("arming a CQ", abi.Status(q.args.Call(q.dev.ctx.ReqNotifyCQ, abi.Addr(q.c), uintptr(bit(solicitedOnly)), 0)))
}

func bit(b bool) uint8 {
	if b {
		return 1
	}
	return 0
}

func (q *cq) Poll(out []driver.Completion) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.c == nil {
		return 0, driver.ErrClosed
	}
	overran := q.overran.Load() // read first: whatever came before the overrun is then in the queue
	poll := q.pollPlain
	if q.timestamps {
		poll = q.pollStamped
	}
	n, err := poll(out)
	switch {
	case n > 0 || len(out) == 0:
		return n, nil
	case overran:
		return 0, driver.ErrOverrun
	}
	return 0, q.dev.failed("polling a CQ", err)
}

func (q *cq) pollPlain(out []driver.Completion) (n int, err error) {
	for n < len(out) {
		want := min(len(out)-n, len(q.raw))
		got := int(int32(q.args.Call(q.dev.ctx.PollCQ, abi.Addr(q.c), uintptr(want), abi.Addr(&q.raw[0]))))
		if got < 0 {
			return n, fmt.Errorf("the provider returned %d", got)
		}
		for i := range got {
			if q.translate(&q.raw[i], &out[n]) {
				n++
			}
		}
		if got < want {
			break
		}
	}
	return n, nil
}

// translate turns a work completion into out, unless its queue is gone.
func (q *cq) translate(wc *abi.WC, out *driver.Completion) bool {
	owner := q.qps[wc.QPN]
	*out = driver.Completion{Status: driver.Status(wc.Status), QPN: wc.QPN}
	if owner == nil || !owner.retire(wc.ID, out) {
		return false
	}
	if out.Status != driver.StatusSuccess { // the device set no other field
		out.Len = 0
		if out.Status != driver.StatusFlushed {
			out.Failure = owner.failure(out.Status, wc.VendorErr)
		}
		return true
	}
	if out.Kind != driver.KindBindWindow && out.Kind != driver.KindLocalInvalidate && !owner.answered.Load() {
		owner.answered.Store(true)
	}
	if out.Kind == driver.KindReceive {
		if received(wc, owner.typ, out); out.Flags&driver.HasInvalidated != 0 {
			owner.send.mu.Lock()
			owner.invalidated(out.Imm)
			owner.send.mu.Unlock()
		}
	}
	return true
}

func received(wc *abi.WC, typ driver.QPType, out *driver.Completion) {
	out.Kind, out.Len = driver.Kind(wc.Opcode), int(wc.Len)
	out.Flags = driver.CompletionFlags(wc.Flags) & (driver.HasImm | driver.HasInvalidated)
	if typ == driver.UD {
		out.Flags |= driver.CompletionFlags(wc.Flags) & driver.HasGRH
		out.SourceQPN, out.SourceLID, out.ServiceLevel = wc.SourceQPN, wc.SourceLID, wc.ServiceLevel
	} else if wc.Flags&abi.WCChecksumOK != 0 {
		// rxe passes on the kernel's flag for an invalidation, which has this value.
		out.Flags |= driver.HasInvalidated
	}
	if out.Flags&driver.HasImm != 0 {
		out.Imm = bits.ReverseBytes32(wc.Imm)
	} else if out.Flags&driver.HasInvalidated != 0 {
		out.Imm = wc.Imm
	}
}

func (q *cq) Size() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.c == nil {
		return 0
	}
	return int(q.c.Size)
}

func (q *cq) Resize(size int) error {
	d := q.dev
	if !d.attrs.Features.ResizeCQ {
		return d.unsupported("resizing a CQ")
	}
	if err := d.checkCQSize(size); err != nil {
		return err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.c == nil {
		return driver.ErrClosed
	}
	if err := abi.Verbs.ResizeCQ.Do(abi.Ref(q.c), size); err != nil {
		return d.noMemory(fmt.Sprintf("resizing a CQ to %d, which must hold what is pending", size), 0, err)
	}
	q.raw = make([]abi.WC, min(q.c.Size, maxPoll))
	return nil
}

// join makes a QP's completions known.
func (q *cq) join(owner *qp) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.qps[owner.num] = owner
}

func (q *cq) leave(owner *qp) {
	q.mu.Lock()
	defer q.mu.Unlock()
	delete(q.qps, owner.num)
}
