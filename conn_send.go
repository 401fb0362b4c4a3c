package verbena

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

const (
	atomicSlots = 32
	// cancelGrace is how long posted work may go on after its context has ended.
	cancelGrace = time.Second
)

// A sender runs a Conn's send queue. It numbers the requests from 1. They all
// signal and complete in order, so one counter tells each caller how its own
// stands. Whichever caller waits first polls for all.
//
// Nothing is posted behind a send that is still outstanding. A send can wait
// for a receive without end, and work that is stuck behind it could not be cancelled.
type sender struct {
	half              // buf holds the atomics' results, then the message being sent
	depth      uint64 // requests in flight, at most
	maxMessage int
	inline     int        // the longest message to send inline
	slots      chan uint8 // free places for an atomic's result

	// The turn guards these.
	batch            []Request
	posted, lastSend uint64

	mu        sync.Mutex
	completed uint64
	failed    Completion // the first failure; its ID is 0 if there is none
	polling   bool
	progress  chan struct{} // if not nil, closed when the poller returns
	polled    [16]Completion
}

func newSender(c *Conn, pd *PD, depth, maxMessage int) (*sender, error) {
	s := &sender{depth: uint64(depth), maxMessage: maxMessage, slots: make(chan uint8, atomicSlots)}
	if err := s.open(c, pd, depth, 8*atomicSlots+maxMessage); err != nil {
		return nil, err
	}
	for slot := range uint8(atomicSlots) {
		s.slots <- slot
	}
	return s, nil
}

var errNoSender = driver.Invalid("the caller runs this Conn's send queue, since ConnConfig.QP has a SendCQ")

// Write copies local to the start of remote.
func (c *Conn) Write(ctx context.Context, local Span, remote Remote) error {
	return wrap("write", c.sender.do(ctx, Request{Op: OpWrite, Local: local, Remote: remote}))
}

// Read fills local, whose region needs LocalWrite, from the start of remote.
func (c *Conn) Read(ctx context.Context, local Span, remote Remote) error {
	return wrap("read", c.sender.do(ctx, Request{Op: OpRead, Local: local, Remote: remote}))
}

// Do posts any requests as one batch, and waits for them all. It is for what
// the other calls leave out: lists of spans, immediate data, binds and keys. It
// ignores their ID and Unsignaled fields, and returns the first failure.
func (c *Conn) Do(ctx context.Context, reqs ...Request) error {
	return wrap("do", c.sender.do(ctx, reqs...))
}

// FetchAdd adds n to the 8-byte word at the start of remote, and returns its old
// value. The word must be aligned, and is in the peer's own byte order.
func (c *Conn) FetchAdd(ctx context.Context, remote Remote, n uint64) (old uint64, err error) {
	old, err = c.sender.atomic(ctx, Request{Op: OpFetchAdd, Remote: remote, Value: n})
	return old, wrap("fetch-and-add", err)
}

// CompareSwap stores value in the 8-byte word at the start of remote if that
// equals compare. Either way it returns the word's old value.
func (c *Conn) CompareSwap(ctx context.Context, remote Remote, compare, value uint64) (old uint64, err error) {
	old, err = c.sender.atomic(ctx, Request{Op: OpCompareSwap, Remote: remote, Compare: compare, Value: value})
	return old, wrap("compare-and-swap", err)
}

// Send sends p, of up to ConnConfig.MaxMessage bytes, as one message. It returns
// once that is in one of the peer's receive buffers. If ctx ends first, the
// message is never delivered, unless the error also matches [ErrInFlight].
func (c *Conn) Send(ctx context.Context, p []byte) error { return wrap("send", c.sender.send(ctx, p)) }

func (s *sender) send(ctx context.Context, p []byte) error {
	if s == nil {
		return errNoSender
	}
	if err := driver.CheckLimit("ConnConfig.MaxMessage", s.maxMessage, len(p)); err != nil {
		return err
	}
	if err := s.begin(ctx, 1); err != nil {
		return err
	}
	// The last send is complete, so its buffer is free.
	const at = 8 * atomicSlots
	message := s.buf[at:][:copy(s.buf[at:], p)]
	r := Request{Op: OpSend}
	if len(p) <= s.inline {
		r.Inline = message
	} else {
		r.Local = s.region.Slice(at, at+len(p))
	}
	s.batch = append(s.batch[:0], r)
	last, err := s.post(ctx)
	if err != nil {
		return err
	}
	if err := s.await(ctx, last); err != nil {
		if errors.Is(err, ctx.Err()) {
			return fmt.Errorf("%w, but %w", err, ErrInFlight)
		}
		return err
	}
	return s.outcome(last)
}

func (s *sender) atomic(ctx context.Context, r Request) (uint64, error) {
	if s == nil {
		return 0, errNoSender
	}
	var slot uint8
	select {
	case slot = <-s.slots:
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	defer func() { s.slots <- slot }()
	at := 8 * int(slot)
	r.Local = s.region.Slice(at, at+8)
	if err := s.do(ctx, r); err != nil {
		return 0, err
	}
	return binary.NativeEndian.Uint64(s.buf[at:]), nil
}

func (s *sender) do(ctx context.Context, reqs ...Request) error {
	if s == nil {
		return errNoSender
	}
	if err := s.begin(ctx, len(reqs)); err != nil {
		return err
	}
	s.batch = append(s.batch[:0], reqs...)
	last, refusal := s.post(ctx)
	if last == 0 {
		return refusal
	}
	if err := s.settle(ctx, last); err != nil {
		return err
	}
	return refusal
}

// begin takes the turn and waits until n requests may be posted.
func (s *sender) begin(ctx context.Context, n int) error {
	if err := driver.CheckLimit("QPConfig.SendDepth", int(s.depth), n); err != nil {
		return err
	}
	if err := s.takeTurn(ctx); err != nil {
		return err
	}
	roomAfter := max(s.posted+uint64(n), s.depth) - s.depth
	err := s.await(ctx, max(s.lastSend, roomAfter))
	if err == nil {
		err = s.conn.Err()
	}
	if err != nil {
		s.endTurn()
	}
	return err
}

// post posts the batch and ends the turn. It returns the number of the last
// request that was accepted, or 0 for none, and the error of the next.
func (s *sender) post(ctx context.Context) (last uint64, err error) {
	defer s.endTurn()
	defer clear(s.batch)
	for i := range s.batch {
		s.batch[i].ID, s.batch[i].Unsignaled = s.posted+1+uint64(i), false
	}
	drained := false
	for rest := s.batch; ; drained = true {
		n, err := s.conn.qp.post(rest)
		for _, r := range rest[:n] {
			s.posted, last = r.ID, r.ID
			if r.Op.takesReceive() {
				s.lastSend = r.ID
			}
		}
		// A request that configures a key can take several places in the queue.
		if rest = rest[n:]; err == nil || !errors.Is(err, ErrQueueFull) || drained && n == 0 {
			return last, err
		}
		if err := s.await(ctx, s.posted); err != nil {
			return last, err
		}
	}
}

func (o Opcode) takesReceive() bool {
	return o == OpSend || o == OpSendImm || o == OpSendInvalidate || o == OpWriteImm
}

// settle returns only once the device is done with the requests up to last.
func (s *sender) settle(ctx context.Context, last uint64) error {
	err := s.await(ctx, last)
	if err != nil && errors.Is(err, ctx.Err()) {
		grace, cancel := context.WithTimeout(context.Background(), cancelGrace)
		defer cancel()
		if err = s.await(grace, last); errors.Is(err, context.DeadlineExceeded) {
			s.conn.abort(errAbandoned)
			if err = s.await(context.Background(), last); err == nil && s.outcome(last) != nil {
				return fmt.Errorf("%w, and %w", ctx.Err(), errAbandoned)
			}
		}
	}
	if err != nil {
		return err
	}
	return s.outcome(last)
}

var errAbandoned = fmt.Errorf("the connection was %w to stop a cancelled request", ErrClosed)

// outcome is the result of the completed requests up to last.
func (s *sender) outcome(last uint64) error {
	s.mu.Lock()
	failed := s.failed
	s.mu.Unlock()
	if failed.ID == 0 || failed.ID > last {
		return nil
	}
	return s.conn.explain(failed)
}

// await waits until the requests up to last have completed, well or not.
func (s *sender) await(ctx context.Context, last uint64) error {
	s.mu.Lock()
	for s.completed < last {
		var err error
		if s.polling {
			err = s.follow(ctx)
		} else {
			err = s.lead(func() (int, error) { return s.cq.Wait(ctx, s.polled[:]) })
		}
		if err != nil && s.completed < last {
			s.mu.Unlock()
			return err
		}
	}
	s.mu.Unlock()
	return nil
}

// collect takes in the completions that nobody waits for: those of cancelled sends.
func (s *sender) collect() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.polling {
		_ = s.lead(func() (int, error) { return s.cq.Poll(s.polled[:]) })
	}
}

// lead polls for every waiter. Like follow, it gives up s.mu meanwhile.
func (s *sender) lead(poll func() (int, error)) error {
	s.polling = true
	s.mu.Unlock()
	n, err := poll()
	s.mu.Lock()
	s.polling = false
	for _, c := range s.polled[:n] {
		s.completed = c.ID
		if c.Status != StatusSuccess && s.failed.ID == 0 {
			s.failed = c
			if c.Status != StatusFlushed {
				s.conn.end(c.Err())
			}
		}
	}
	if s.progress != nil {
		close(s.progress)
		s.progress = nil
	}
	return err
}

func (s *sender) follow(ctx context.Context) error {
	if s.progress == nil {
		s.progress = make(chan struct{})
	}
	progress := s.progress
	s.mu.Unlock()
	defer s.mu.Lock()
	select {
	case <-progress:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
