package bench

import (
	"context"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena"
)

// This file has the timed loops of a flow.

const (
	// signalEvery is how often a ping-pong asks for a completion, to free its queue.
	signalEvery = 128
	// smallBatches is how many batches of small messages pass between looks at the clock.
	smallBatches = 8
)

func (f *flow) lead(ctx context.Context, p pace) (count uint64, took time.Duration, err error) {
	least := f.next.n + 1
	if p.warmUp {
		// The first pass may be what gets the peer's memory mapped, and the second touches it.
		least = f.next.n + 2*uint64(f.slots)
	}
	switch {
	case f.spec.pingPong():
		took, err = f.ping(ctx, p, least)
	case f.spec.Latency:
		took, err = f.oneAtATime(ctx, p, least)
	default:
		took, err = f.flood(ctx, p.time, least)
	}
	if err == nil && (f.spec.pingPong() || f.op == verbena.OpSend) {
		err = f.endRound(ctx)
	}
	return f.next.n - f.first, took, err
}

func (f *flow) endRound(ctx context.Context) error {
	marks, err := f.mark(ctx)
	for f.spec.pingPong() && marks == 0 && err == nil {
		marks, err = f.reap(ctx)
	}
	if err != nil {
		return err
	}
	return f.repost()
}

func (f *flow) follow(ctx context.Context) error {
	switch {
	case f.spec.pingPong():
		return f.pong(ctx)
	case f.op == verbena.OpSend:
		return f.absorb(ctx)
	}
	// One-sided work needs nothing from the program.
	return nil
}

// flood keeps the send queue full until the time is up and message least is reached.
func (f *flow) flood(ctx context.Context, d time.Duration, least uint64) (time.Duration, error) {
	start := time.Now()
	room := uint64(f.depth - f.batch)
	for n := 1; ; n++ {
		for f.posted-f.done > room {
			if _, err := f.reap(ctx); err != nil {
				return 0, err
			}
		}
		for i := range f.requests {
			f.aim(&f.requests[i])
		}
		if err := f.post(f.requests, true); err != nil {
			return 0, err
		}
		if (f.batch < maxBatch || n%smallBatches == 0) && f.next.n >= least && time.Since(start) >= d {
			_, err := f.drain(ctx)
			return time.Since(start), err
		}
	}
}

// absorb takes sends until the mark.
func (f *flow) absorb(ctx context.Context) error {
	for !f.marked {
		done, err := f.poll(ctx)
		if err != nil {
			return err
		}
		for i := range done {
			c := &done[i]
			if f.marked = isMark(c); f.marked {
				break
			}
			if err := f.inspect(c, &f.next); err != nil {
				return err
			}
			f.advance(&f.next)
		}
		if f.spent += len(done); f.spent >= f.batch {
			if err := f.repost(); err != nil {
				return err
			}
		}
	}
	return nil
}

// oneAtATime times reads or atomics from one post to the next.
func (f *flow) oneAtATime(ctx context.Context, p pace, least uint64) (time.Duration, error) {
	start := time.Now()
	for last := time.Duration(0); ; {
		f.aim(&f.requests[0])
		if err := f.post(f.requests, true); err != nil {
			return 0, err
		}
		if _, err := f.drain(ctx); err != nil {
			return 0, err
		}
		now := time.Since(start)
		p.samples.add(now - last)
		if last = now; now >= p.time && f.next.n >= least {
			return now, nil
		}
	}
}

// ping times round trips from one post to the next. All else that it has to do,
// it does while a message is under way.
func (f *flow) ping(ctx context.Context, p pace, least uint64) (time.Duration, error) {
	start := time.Now()
	awaited := f.next
	f.aim(&f.requests[0])
	for last := time.Duration(-1); ; {
		if err := f.post(f.requests, f.signalDue()); err != nil {
			return 0, err
		}
		now := time.Since(start)
		if last >= 0 {
			p.samples.add(now - last)
		}
		last = now
		final, following := now >= p.time && f.next.n >= least, f.next
		if !final {
			f.aim(&f.requests[0])
		}
		if _, err := f.await(ctx, &awaited); err != nil {
			return 0, err
		}
		if awaited = following; final {
			now = time.Since(start)
			if f.next.n == f.first+1 {
				p.samples.add(now)
			}
			return now, nil
		}
	}
}

// pong answers each message until the mark, and answers that too.
func (f *flow) pong(ctx context.Context) error {
	for {
		awaited := f.next
		f.aim(&f.requests[0])
		marked, err := f.await(ctx, &awaited)
		if err != nil {
			return err
		}
		if marked {
			f.next = awaited
			_, err := f.mark(ctx)
			return err
		}
		if err := f.post(f.requests, f.signalDue()); err != nil {
			return err
		}
	}
}

func (f *flow) signalDue() bool { return (f.posted+1)%uint64(f.depth/2) == 0 }

// await waits for the message at c or for a mark, and for room to post.
func (f *flow) await(ctx context.Context, at *cursor) (marked bool, err error) {
	if err := f.repost(); err != nil {
		return false, err
	}
	// A write shows itself by its last word, which is stored last.
	var word []byte
	var want uint64
	var late vigil
	if f.op == verbena.OpWrite {
		word, want = f.targetData[at.to+f.size-8:], load(f.sourceData[at.from()+f.size-8:])
	}
	for arrived := false; !arrived || f.posted-f.done >= uint64(f.depth); {
		done, err := f.poll(ctx)
		if err != nil {
			return false, err
		}
		for i := range done {
			c := &done[i]
			if !isReceive(c) {
				f.done = c.ID
				continue
			}
			f.spent++
			if arrived, marked = true, isMark(c); !marked {
				if err := f.inspect(c, at); err != nil {
					return false, err
				}
			}
		}
		if !arrived && word != nil {
			if arrived = load(word) == want; !arrived && late.overdue(f.size) {
				return false, fmt.Errorf("%w: message %d never ended in the word that was sent", ErrMismatch, at.n)
			}
		}
	}
	return marked, nil
}

// A vigil ends the wait for a write that arrived wrong, which nothing else would.
type vigil struct {
	spins uint32
	since time.Time
}

// patience is the wait for a small write. Each byte adds a microsecond.
var patience = time.Minute

func (v *vigil) overdue(size int) bool {
	v.spins++
	return v.spins%4096 == 0 && v.expired(size)
}

func (v *vigil) expired(size int) bool {
	if v.since.IsZero() {
		v.since = time.Now()
	}
	return time.Since(v.since) > patience+time.Duration(size)*time.Microsecond
}
