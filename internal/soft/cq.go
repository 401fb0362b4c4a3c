package soft

import (
	"io"
	"math/bits"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// A CQ is a completion queue.
type CQ struct {
	dev    *Device
	notify func()
	owner  any
	stamp  bool
	parent

	mu         sync.Mutex
	ring       mlx5.CQRing
	size       int
	head, tail uint32 // completions polled and made
	armed      arming
	// err is why Poll has nothing more to give: an overrun or Close.
	err error

	// Pollers share these without a lock: they only pace the polling.
	stopped    bool
	emptyPolls uint32
}

type arming uint8

const (
	unarmed arming = iota
	armedSolicited
	armedAll
)

// NewCQ implements driver.Device.
func (d *Device) NewCQ(cfg driver.CQConfig) (driver.CQ, error) {
	c := &CQ{dev: d, notify: cfg.Notify, owner: cfg.Owner, stamp: cfg.Timestamps, size: cfg.Size}
	err := d.create(cqs, func() (_ io.Closer, err error) {
		c.ring, err = newCQRing(cfg.Size)
		return c, err
	})
	if err != nil {
		return nil, err
	}
	return c, nil
}

func newCQRing(size int) (mlx5.CQRing, error) {
	if size < 1 {
		return nil, driver.Invalid("a CQ's size must be at least 1, not %d", size)
	}
	if err := driver.CheckLimit("Limits.CQSize", limits.CQSize, size); err != nil {
		return nil, err
	}
	ring, err := mem.Map(int(ceilPow2(max(size, 4))) * mlx5.BlockSize)
	mlx5.CQRing(ring).Init()
	return ring, err
}

func ceilPow2(n int) uint32 { return 1 << bits.Len(uint(max(n, 1)-1)) }

// Timestamp reads the clock of completions, in nanoseconds. It is never zero.
func (d *Device) Timestamp() uint64 { return uint64(d.now()) + 1 }

func (c *CQ) timestamp() uint64 {
	if !c.stamp {
		return 0
	}
	return c.dev.Timestamp()
}

// push adds completions, and reports false if one was lost to an overrun.
func (c *CQ) push(done ...mlx5.Completion) bool {
	now, ok := c.timestamp(), true
	c.mu.Lock()
	for i := range done {
		done[i].Timestamp = now
		ok = c.add(&done[i]) && ok
	}
	c.mu.Unlock()
	return ok
}

// add is push of one completion, for a caller that holds the lock.
func (c *CQ) add(w *mlx5.Completion) bool {
	if (c.err != nil || c.full()) && !c.makeRoom() {
		return false
	}
	c.ring.Push(c.tail, w)
	if c.tail++; c.armed != unarmed {
		c.announce(w.Solicited || w.Syndrome != 0)
	}
	return true
}

func (c *CQ) full() bool { return int(c.tail-c.head) == len(c.ring)/mlx5.BlockSize }

// makeRoom reports whether a full queue has room after all, and otherwise that it overran.
func (c *CQ) makeRoom() bool {
	if c.err == nil && c.full() && !c.compact() {
		c.err, c.stopped = driver.ErrOverrun, true
		c.dev.refused("completion", "the CQ overran", "size", c.size)
		c.dev.event(driver.EventCQOverrun, c.owner)
		c.fire()
	}
	return c.err == nil
}

func (c *CQ) announce(solicited bool) {
	if c.armed == armedAll || c.armed == armedSolicited && solicited {
		c.fire()
	}
}

func (c *CQ) fire() {
	if c.armed != unarmed && c.notify != nil {
		c.notify()
	}
	c.armed = unarmed
}

// Poll implements driver.CQ. It drives the device only when the queue is empty,
// so a receiver that falls behind holds its senders back.
func (c *CQ) Poll(out []driver.Completion) (int, error) {
	if c.seemsEmpty() {
		busy := c.dev.poll()
		if c.seemsEmpty() {
			c.dev.pause(c.countEmpty(busy))
		}
		// A pause can be long, and "empty" must not be older than other events.
		if c.seemsEmpty() {
			return 0, nil
		}
		c.countEmpty(true)
	}
	c.mu.Lock()
	n := c.take(out)
	var err error
	if n == 0 && c.head == c.tail {
		err = c.err
	}
	c.mu.Unlock()
	return n, err
}

// seemsEmpty peeks without the lock. A stale answer only delays a completion to
// the next Poll; after Arm, which takes the lock, it is exact.
//
//go:norace
func (c *CQ) seemsEmpty() bool { return c.head == c.tail && !c.stopped }

//go:norace
func (c *CQ) countEmpty(reset bool) uint32 {
	if c.emptyPolls++; reset {
		c.emptyPolls = 0
	}
	return c.emptyPolls
}

func (c *CQ) take(out []driver.Completion) (n int) {
	var (
		w    mlx5.Completion
		q    *QP
		owed receipt   // q's newest, which it has yet to be given
		last *mlx5.CQE // the one behind out[n-1], if q is set
	)
	for ; n < len(out) && c.head != c.tail; c.head++ {
		e := c.ring.At(c.head)
		if r := receipt(e.Private(1)); q != nil && r.kind() == owed.kind() && e.Repeats(last) {
			o := &out[n]
			*o = out[n-1]
			o.ID, o.Len, owed = e.Private(0), int(e.Len()), r
			n++
			continue
		}
		if e.Opcode() == mlx5.CQESigError {
			c.dev.reportSigError(e.SigError())
			continue
		}
		e.Parse(&w)
		r := receipt(w.Private[1])
		if q == nil || q.num != w.QPN || q.life.Load() != w.UserIndex || r.isReceive() != owed.isReceive() {
			q.free(owed)
			if q = c.dev.ownerOf(&w); q == nil {
				continue
			}
		}
		owed, last = r, e
		o := &out[n]
		n++
		o.ID, o.Status, o.Kind = w.Private[0], statuses[w.Syndrome], r.kind()
		o.Flags, o.ServiceLevel, o.Imm, o.Len = receiveFlags[w.Opcode&15], w.ServiceLevel, w.Imm, int(w.Len)
		o.QPN, o.SourceQPN, o.SourceLID, o.Timestamp = w.QPN, w.SourceQPN, 0, w.Timestamp
		if w.GRH {
			o.Flags |= driver.HasGRH
		}
		if w.Syndrome != 0 && w.Syndrome != mlx5.Flushed {
			o.Failure = q.failure.Load()
		} else if o.Failure != nil {
			o.Failure = nil
		}
	}
	q.free(owed)
	return n
}

// ownerOf returns a completion's QP, or nil if that has been destroyed or reset since.
func (d *Device) ownerOf(w *mlx5.Completion) *QP {
	if q := d.qps.get(w.QPN); q != nil && q.life.Load() == w.UserIndex {
		return q
	}
	return nil
}

// A receipt is the second private word of a CQE. It gives the kind of request,
// and how far its queue is free once the completion has been polled.
type receipt uint64

func newReceipt(kind driver.Kind, blocks uint16, requests uint32) receipt {
	return receipt(kind)<<48 | receipt(blocks)<<32 | receipt(requests)
}

func (r receipt) kind() driver.Kind { return driver.Kind(r >> 48) }
func (r receipt) isReceive() bool   { return r.kind()&^1 == driver.KindReceive }
func (r receipt) blocks() uint16    { return uint16(r >> 32) }
func (r receipt) requests() uint32  { return uint32(r) }

var statuses = [256]driver.Status{
	mlx5.LocalLength:          driver.StatusLocalLength,
	mlx5.LocalQPOperation:     driver.StatusLocalQPOperation,
	mlx5.LocalProtection:      driver.StatusLocalProtection,
	mlx5.Flushed:              driver.StatusFlushed,
	mlx5.WindowBind:           driver.StatusWindowBind,
	mlx5.BadResponse:          driver.StatusBadResponse,
	mlx5.LocalAccess:          driver.StatusLocalAccess,
	mlx5.RemoteInvalidRequest: driver.StatusRemoteInvalidRequest,
	mlx5.RemoteAccess:         driver.StatusRemoteAccess,
	mlx5.RemoteOperation:      driver.StatusRemoteOperation,
	mlx5.RetriesExceeded:      driver.StatusRetriesExceeded,
	mlx5.RNRRetriesExceeded:   driver.StatusRNRRetriesExceeded,
	mlx5.RemoteAbort:          driver.StatusRemoteAbort,
}

var receiveFlags = [16]driver.CompletionFlags{
	mlx5.CQERecvWriteImm:       driver.HasImm,
	mlx5.CQERecvSendImm:        driver.HasImm,
	mlx5.CQERecvSendInvalidate: driver.HasInvalidated,
}

// free gives a QP, if there is one, the room of the requests that have been polled.
func (q *QP) free(r receipt) {
	switch {
	case q == nil:
	case r.isReceive():
		q.recvPolled.Store(r.requests())
	default:
		q.sendPolled.Store(uint64(r))
	}
}

// Arm implements driver.CQ.
func (c *CQ) Arm(solicitedOnly bool) error {
	want := armedAll
	if solicitedOnly {
		want = armedSolicited
	}
	c.mu.Lock()
	c.armed = max(c.armed, want)
	closed := c.ring == nil
	c.mu.Unlock()
	if closed {
		return driver.ErrClosed
	}
	c.dev.handOver()
	return nil
}

// Size implements driver.CQ.
func (c *CQ) Size() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.size
}

// Resize implements driver.CQ.
func (c *CQ) Resize(size int) error {
	ring, err := newCQRing(size)
	if err != nil {
		return err
	}
	defer func() { mem.Unmap(ring) }()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return c.err
	}
	c.compact()
	if pending := int(c.tail - c.head); size < pending {
		return driver.Invalid("cannot resize a CQ to %d while it holds %d completions", size, pending)
	}
	// Completions keep their numbers. Every other entry must look unwritten,
	// which the invalid opcode sees to whatever its owner bit.
	for n := c.head; n != c.tail; n++ {
		*ring.At(n) = *c.ring.At(n)
		ring.Publish(n)
	}
	ring, c.ring, c.size = c.ring, ring, size
	return nil
}

// barrier waits for a Poll in progress.
func (c *CQ) barrier() {
	c.mu.Lock()
	defer c.mu.Unlock()
}

// Close implements driver.CQ.
func (c *CQ) Close() error {
	if first, err := c.dev.retire(&c.parent); !first {
		return err
	}
	c.mu.Lock()
	c.compact()
	mem.Unmap(c.ring)
	c.ring, c.head, c.err, c.stopped = nil, c.tail, driver.ErrClosed, true
	c.mu.Unlock()
	c.dev.destroy(cqs, c)
	return nil
}
