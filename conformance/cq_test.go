//go:build linux

package conformance

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	v "github.com/verbena-rdma/verbena"
)

func TestOverrunIsNeverSilent(t *testing.T) {
	each(t, func(r *rig) {
		cq := must(r.a.dev.NewCQ(v.CQConfig{Size: 4}))
		size := cq.Size()
		a, _ := r.wire(r.a.newEnd(v.QPConfig{SendCQ: cq, SendDepth: 4 * size}), r.b.newEnd(v.QPConfig{}), wiring{})
		for i := range 4 * size {
			a.post(v.Request{ID: uint64(i), Op: v.OpWrite})
		}
		a.event(v.Event{Type: v.EventCQOverrun, CQ: cq})
		if !r.rxe("an overrun leaves the CQ's QPs running") {
			a.event(v.Event{Type: v.EventQPFatal, QP: a.qp})
			a.reaches(v.StateError)
		}
		out := make([]v.Completion, 1)
		for i := 0; ; i++ {
			if _, err := cq.Wait(r.ctx, out); err != nil {
				r.is(err, v.ErrOverrun)
				equal(r, "whether the completions that fitted came first", i >= size, true)
				break
			} else if i < size {
				equal(r, "the ID", out[0].ID, uint64(i))
			}
		}
		r.is(failed(cq.Poll(out)), v.ErrOverrun)
	})
}

func TestQPsShareACQ(t *testing.T) {
	each(t, func(r *rig) {
		cq := must(r.b.dev.NewCQ(v.CQConfig{}))
		want := map[uint32]uint64{}
		for i := range uint64(5) {
			a, b := r.wire(r.a.newEnd(v.QPConfig{}), r.b.newEnd(v.QPConfig{SendCQ: cq, RecvCQ: cq}), wiring{})
			want[b.qp.Num()] = i
			b.postRecv(i, v.Span{})
			a.post(v.Request{Op: v.OpSendImm, Imm: uint32(i)})
		}
		for len(want) > 0 {
			c := r.next(cq)
			if id, ok := want[c.QPN]; !ok || c.ID != id || c.Imm != uint32(id) {
				r.Fatalf("got %+v, want one of %v", c, want)
			}
			delete(want, c.QPN)
		}
	})
}

func TestTimestamps(t *testing.T) {
	each(t, func(r *rig) {
		r.need(r.Features.Timestamps, "completion timestamps")
		cq := must(r.a.dev.NewCQ(v.CQConfig{Timestamps: true}))
		a, b := r.wire(r.a.newEnd(v.QPConfig{SendCQ: cq, RecvCQ: cq}), r.b.newEnd(v.QPConfig{}), wiring{})
		start := time.Now()
		first := a.do(v.Request{Op: v.OpWrite}).Timestamp
		time.Sleep(20 * time.Millisecond)
		a.postRecv(1, v.Span{})
		b.do(v.Request{Op: v.OpSend})
		gap := time.Duration(a.received(1).Timestamp - first)
		if most := time.Since(start) * 101 / 100; gap < 19*time.Millisecond || gap > most {
			r.Errorf("the timestamps are %v apart, want between 20ms and %v", gap, most)
		}
	})
}

func TestResizeUnderTraffic(t *testing.T) {
	each(t, func(r *rig) {
		r.need(r.Features.ResizeCQ, "resizing a CQ")
		const batch, total = 32, 1600
		a, b := r.rc()
		r.limit(a.sendCQ.Resize(r.Limits.CQSize+1), v.ErrLimit, "CQSize", r.Limits.CQSize)
		stop, result := make(chan struct{}), make(chan error)
		go func() {
			for i := 0; ; i++ {
				size := []int{batch, 500, 70, 2000}[i%4]
				err := errors.Join(a.sendCQ.Resize(size), b.recvCQ.Resize(size))
				select {
				case <-time.After(100 * time.Microsecond):
					if err == nil {
						continue
					}
				case <-stop:
				}
				result <- err
				return
			}
		}()
		defer func() {
			close(stop)
			check(<-result)
		}()
		for first := uint64(0); first < total; first += batch {
			for id := first; id < first+batch; id++ {
				b.postRecv(id, v.Span{})
				a.post(v.Request{ID: id, Op: v.OpSendImm, Imm: uint32(id)})
			}
			for id := first; id < first+batch; id++ {
				a.sent(id)
				equal(r, "the immediate data", b.received(id).Imm, uint32(id))
			}
		}
	})
}

func TestResizeKeepsWhatIsPending(t *testing.T) {
	each(t, func(r *rig) {
		r.need(r.Features.ResizeCQ, "resizing a CQ")
		const pending = 40
		a, b := r.rc()
		for id := range uint64(pending) {
			b.postRecv(id, v.Span{})
			a.post(v.Request{Op: v.OpSend, Unsignaled: id < pending-1})
		}
		a.sent(0)
		settle()
		if err := b.recvCQ.Resize(4); err == nil {
			r.Errorf("a CQ with %d completions shrank to 4", pending)
		} else if r.Software {
			r.is(err, v.ErrInvalid)
		}
		for _, size := range []int{3000, pending} {
			check(b.recvCQ.Resize(size))
			equal(r, "whether the size is enough", b.recvCQ.Size() >= size, true)
		}
		for id := range uint64(pending) {
			b.received(id)
		}
		r.idle(b.recvCQ)
	})
}

func (r *rig) notified(ready <-chan struct{}, want bool) {
	r.Helper()
	wait := 20 * time.Millisecond
	if want {
		wait = patience
	}
	got := false
	select {
	case <-ready:
		got = true
	case <-time.After(wait):
	}
	equal(r, "whether the CQ's channel has a value", got, want)
}

func TestArming(t *testing.T) {
	each(t, func(r *rig) {
		a, b := r.rc()
		send := func(op v.Opcode, solicited bool) {
			b.postRecv(0, v.Span{})
			a.do(v.Request{Op: op, Solicited: solicited})
		}
		ready := must(b.recvCQ.Arm(false))
		r.notified(ready, false)
		send(v.OpSend, false)
		r.notified(ready, true)
		send(v.OpSend, true) // one value for each arming
		r.notified(ready, false)

		drain := func() { must(b.recvCQ.Poll(make([]v.Completion, 8))) }
		for _, op := range []v.Opcode{v.OpSend, v.OpWriteImm} {
			drain()
			must(b.recvCQ.Arm(true))
			send(op, false)
			r.notified(ready, false)
			send(op, true)
			r.notified(ready, true)
		}

		drain()
		must(b.recvCQ.Arm(false))
		must(b.recvCQ.Arm(true)) // does not narrow it
		send(v.OpSend, false)
		r.notified(ready, true)

		drain()
		b.postRecv(0, v.Span{})
		must(b.recvCQ.Arm(true))
		check(b.qp.Modify(v.StateError, v.QPChange{}))
		if !r.rxe("a flushed receive does not count as solicited") {
			r.notified(ready, true)
		}
	})
}

func TestWaitMissesNothing(t *testing.T) {
	each(t, func(r *rig) {
		const waiters, messages = 4, 25
		a, b := r.rc()
		ctx, cancel := context.WithTimeout(r.ctx, 5*time.Millisecond)
		defer cancel()
		r.is(failed(b.recvCQ.Wait(ctx, make([]v.Completion, 1))), context.DeadlineExceeded)

		must(b.qp.PostRecv(make([]v.Receive, waiters*messages)))
		wait := func() (err error) {
			for i := 0; i < messages && err == nil; i++ {
				_, err = b.recvCQ.Wait(r.ctx, make([]v.Completion, 1))
			}
			return err
		}
		r.together(append(slices.Repeat([]func() error{wait}, waiters), func() (err error) {
			for i := 0; i < waiters*messages && err == nil; i++ {
				time.Sleep(time.Duration(i%5) * 40 * time.Microsecond) // around the time for which Wait spins
				_, err = a.qp.Post([]v.Request{{Op: v.OpSend}})
			}
			return err
		})...)
	})
}

func threads() (n int) {
	_, rest, _ := strings.Cut(string(must(os.ReadFile("/proc/self/status"))), "Threads:")
	must(fmt.Sscan(rest, &n))
	return n
}

func TestWaitersParkNoThreads(t *testing.T) {
	each(t, func(r *rig) {
		waiters := 4*runtime.GOMAXPROCS(0) + 40
		ctx, cancel := context.WithCancel(r.ctx)
		before := threads()
		var wg sync.WaitGroup
		defer wg.Wait()
		defer cancel()
		for range waiters {
			cq := must(r.a.dev.NewCQ(v.CQConfig{Size: 1}))
			wg.Go(func() { _, _ = cq.Wait(ctx, make([]v.Completion, 1)) })
			time.Sleep(time.Millisecond)
		}
		settle()
		if more := threads() - before; more > waiters/2 {
			r.Errorf("%d waiters took %d threads", waiters, more)
		}
	})
}
