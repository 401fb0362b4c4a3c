package verbena

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A CQ is a completion queue. Any number of QPs may share one.
type CQ struct {
	drv    driver.CQ
	dev    *Device
	life   life
	member member[*CQ]
	qps    family[*QP]

	// One token in wake rouses one parked waiter, who hands it on when it leaves.
	wake   chan struct{}
	parked atomic.Int32

	mu    sync.Mutex
	ready chan struct{} // Arm's channel
	armed bool
	ended bool // ready is closed
}

// CQConfig describes a completion queue.
type CQConfig struct {
	// Size is how many completions it holds, 1,024 by default. Make room for all
	// the work that its queues can have outstanding, or it may overrun.
	Size int
	// Timestamps sets Completion.Timestamp.
	Timestamps bool
}

// NewCQ makes a completion queue.
func (d *Device) NewCQ(cfg CQConfig) (*CQ, error) {
	cq := &CQ{dev: d, wake: make(chan struct{}, 1)}
	err := d.cqs.adopt(&cq.member, cq, &cq.life, func() (err error) {
		size := cmp.Or(cfg.Size, min(1024, d.attrs.Limits.CQSize))
		cq.drv, err = d.drv.NewCQ(driver.CQConfig{Size: size, Timestamps: cfg.Timestamps, Notify: cq.notify, Owner: cq})
		return err
	})
	return made(cq, "new CQ", err)
}

// Poll fills out with the completions that are ready, and returns their number.
// It neither blocks nor allocates. A failed request is not an error here: see
// [Completion.Err]. A queue that overran gives what it held, then [ErrOverrun].
func (cq *CQ) Poll(out []Completion) (n int, err error) {
	if n, err = cq.drv.Poll(driverCompletions(out)); err != nil {
		err = wrap("poll", err)
	}
	return n, err
}

// Wait is Poll, but blocks until there is at least one completion. It spins for
// some tens of microseconds, then sleeps. It cannot miss a wake-up, however many
// goroutines wait, and takes nothing from the queue when it returns ctx's error.
func (cq *CQ) Wait(ctx context.Context, out []Completion) (int, error) {
	if len(out) == 0 {
		return 0, wrap("wait", driver.Invalid("no room for a completion"))
	}
	if n, err := cq.spin(ctx, out); n > 0 || err != nil {
		return n, err
	}
	cq.parked.Add(1)
	defer func() {
		// The wake-up that this call used may have stood for more than it took.
		if cq.parked.Add(-1) > 0 {
			signal(cq.wake)
		}
	}()
	for {
		if err := cq.drv.Arm(false); err != nil {
			return 0, wrap("wait", err)
		}
		// What arrived before the arming raises no notification.
		if n, err := cq.Poll(out); n > 0 || err != nil {
			return n, err
		}
		select {
		case <-cq.wake:
		case <-ctx.Done():
			return 0, ctx.Err()
		}
		if n, err := cq.Poll(out); n > 0 || err != nil {
			return n, err
		}
	}
}

// The count bounds a spin where the clock stands still, as under testing/synctest,
// and the clock bounds it where a poll is a system call.
const (
	spinRounds    = 64
	pollsPerRound = 32
	spinTime      = 50 * time.Microsecond
)

func (cq *CQ) spin(ctx context.Context, out []Completion) (int, error) {
	var start time.Time
	for round := range spinRounds {
		for range pollsPerRound {
			if n, err := cq.Poll(out); n > 0 || err != nil {
				return n, err
			}
		}
		if err := ctx.Err(); err != nil {
			return 0, err
		}
		if round == 0 {
			start = time.Now()
		} else if time.Since(start) > spinTime {
			break
		}
	}
	return 0, nil
}

// Arm asks for one value on the returned channel, at the next completion or,
// with solicitedOnly, at the next that is a solicited receive or a failure.
// Completions that are already queued do not count, so Poll after Arm, and only
// then select. A value may also come early if Wait is in use.
//
// The channel is always the same one, and closes with the queue.
func (cq *CQ) Arm(solicitedOnly bool) (<-chan struct{}, error) {
	cq.mu.Lock()
	if cq.ready == nil && !cq.ended {
		cq.ready = make(chan struct{}, 1)
	}
	ready := cq.ready
	cq.armed = true
	cq.mu.Unlock()
	return ready, wrap("arm", cq.drv.Arm(solicitedOnly))
}

// notify runs under the driver's locks.
func (cq *CQ) notify() {
	if cq.parked.Load() > 0 {
		signal(cq.wake)
	}
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.armed && !cq.ended {
		cq.armed = false
		signal(cq.ready)
	}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// Size returns how many completions the queue holds, which may be more than was asked for.
func (cq *CQ) Size() int { return cq.drv.Size() }

// Resize changes the queue's size, under traffic too, without losing or
// reordering a completion. It refuses a size below the number that are queued.
func (cq *CQ) Resize(size int) error { return wrap("resize CQ", cq.drv.Resize(size)) }

// Close closes the queue and the QPs that use it.
func (cq *CQ) Close() error {
	return errors.Join(cq.qps.closeAll((*QP).Close), cq.life.end(func() error {
		defer cq.dev.cqs.remove(&cq.member)
		err := cq.drv.Close()
		signal(cq.wake)
		cq.mu.Lock()
		defer cq.mu.Unlock()
		cq.ended = true
		if cq.ready != nil {
			close(cq.ready)
		}
		return wrap("close CQ", err)
	}))
}
