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

// push adds completions, and reports false if one was lost to an overrun.
func (c *CQ) push(done ...mlx5.Completion) bool {
	var now uint64
	if c.stamp {
		now = c.dev.Timestamp()
	}
	c.mu.Lock()
	for i := range done {
		e, w := c.claim(), &done[i]
		if e == nil {
			c.mu.Unlock()
			return false
		}
		w.Timestamp = now
		e.Put(w)
		c.publish(w.Solicited || w.Syndrome != 0)
	}
	c.mu.Unlock()
	return true
}

func (c *CQ) full() bool { return int(c.tail-c.head) == len(c.ring)/mlx5.BlockSize }

func (c *CQ) claim() *mlx5.CQE {
	if c.err == nil && c.full() && !c.takeSigErrors() {
		c.err, c.stopped = driver.ErrOverrun, true
		c.dev.refused("completion", "the CQ overran", "size", c.size)
		c.dev.event(driver.EventCQOverrun, c.owner)
		c.fire()
	}
	if c.err != nil {
		return nil
	}
	return c.ring.At(c.tail)
}

func (c *CQ) publish(solicited bool) {
	c.ring.Publish(c.tail)
	c.tail++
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
		w mlx5.Completion
		q *QP
	)
	for ; n < len(out) && c.head != c.tail && c.ring.Ready(c.head); c.head++ {
		e := c.ring.At(c.head)
		if e.Opcode() == mlx5.CQESigError {
			c.dev.reportSigError(e.SigError())
			continue
		}
		e.Parse(&w)
		if q == nil || q.num != w.QPN {
			q = c.dev.qps.get(w.QPN)
		}
		if q == nil || q.life.Load() != w.UserIndex {
			continue // the QP has been destroyed or reset since
		}
		q.polled(&w, &out[n])
		n++
	}
	return n
}

// A receipt is the second private word of a CQE. It gives the kind of request,
// and how far its queue is free once the completion has been polled.
type receipt uint64

func newReceipt(kind driver.Kind, blocks uint16, requests uint32) receipt {
	return receipt(kind)<<48 | receipt(blocks)<<32 | receipt(requests)
}

func (r receipt) kind() driver.Kind { return driver.Kind(r >> 48) }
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

// polled turns a CQE into a completion and frees the room of its request.
func (q *QP) polled(w *mlx5.Completion, out *driver.Completion) {
	r := receipt(w.Private[1])
	out.ID, out.Status, out.Kind = w.Private[0], statuses[w.Syndrome], r.kind()
	out.Flags, out.ServiceLevel, out.Imm, out.Len = receiveFlags[w.Opcode], w.ServiceLevel, w.Imm, int(w.Len)
	out.QPN, out.SourceQPN, out.SourceLID, out.Timestamp = w.QPN, w.SourceQPN, 0, w.Timestamp
	out.Failure = nil
	if w.GRH {
		out.Flags |= driver.HasGRH
	}
	if w.Syndrome != 0 && w.Syndrome != mlx5.Flushed {
		out.Failure = q.failure.Load()
	}
	if out.Kind == driver.KindReceive || out.Kind == driver.KindReceiveWriteImm {
		q.recvPolled.Store(r.requests())
	} else {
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
	c.takeSigErrors()
	mem.Unmap(c.ring)
	c.ring, c.head, c.err, c.stopped = nil, c.tail, driver.ErrClosed, true
	c.mu.Unlock()
	c.dev.destroy(cqs, c)
	return nil
}
