package bench

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/verbena-rdma/verbena"
)

const (
	maxBatch   = 64
	batchBytes = 512 << 10 // a batch of large messages is cut to this
	batches    = 8         // in flight at once
	maxInline  = 64
	// endMark is the immediate data of the empty send that ends a round.
	endMark = 1
)

var opcodes = map[string]verbena.Opcode{
	OpWrite: verbena.OpWrite, OpRead: verbena.OpRead, OpSend: verbena.OpSend, OpAtomic: verbena.OpFetchAdd,
}

// remoteRights are what the passive side of each operation must allow.
var remoteRights = map[string]verbena.Access{
	OpWrite: verbena.RemoteWrite, OpRead: verbena.RemoteRead, OpAtomic: verbena.RemoteAtomic,
}

// A flow is a lane of one QP.
type flow struct {
	poller
	layout
	spec    *Spec
	pattern pattern
	leads   bool
	qp      *verbena.QP
	op      verbena.Opcode
	inline  bool
	// stamps says that a received message stays in place until it has been looked at.
	stamps bool

	// A side has a source, a target or both. For atomics the server's target is
	// the counter, and the client's takes the old values.
	source, target         verbena.Span
	sourceData, targetData []byte
	remote                 verbena.Remote
	keyed                  []verbena.Span // see keyIndex

	batch, depth, receiveDepth int
	requests                   []verbena.Request
	receives                   []verbena.Receive

	first        uint64 // the round's first message
	next         cursor // the next message to post or to expect
	nextReceive  cursor
	posted, done uint64 // requests
	spent        int    // receives that completed and were not posted again
	marked       bool   // the round ended with a mark, which used up a number
}

func (r *run) newFlow(ctx context.Context, p pattern) (lane, error) {
	f := &flow{spec: &r.Spec, pattern: p, leads: r.leads(), op: opcodes[r.Op]}
	f.plan(r.dev.Attrs().Limits)
	exposed, err := f.makeMemory(r)
	if err != nil {
		return nil, err
	}
	cfg := verbena.ConnConfig{QP: verbena.QPConfig{
		SendDepth: f.depth, RecvDepth: max(f.receiveDepth, 1), SendSGEs: 1, RecvSGEs: 1, Pooled: r.Pooled,
	}}
	if f.cq, err = r.newCQ(cfg.QP.SendDepth + cfg.QP.RecvDepth); err != nil {
		return nil, err
	}
	cfg.QP.SendCQ = f.cq
	cfg.Prepare = func(qp *verbena.QP) error {
		f.qp, f.spent = qp, f.receiveDepth
		return f.repost()
	}
	if _, f.remote, err = r.connect(ctx, cfg, exposed); err != nil {
		return nil, err
	}
	carriesData := r.Op == OpSend || r.Op == OpWrite
	f.inline = carriesData && r.Key == "" && r.Size <= min(maxInline, f.qp.Config().Inline)
	f.requests = make([]verbena.Request, f.batch)
	for i := range f.requests {
		f.requests[i] = verbena.Request{Op: f.op, Unsignaled: true, Value: 1}
	}
	if r.Key != "" && (f.leads || r.pingPong()) {
		err = f.makeKeys(ctx, r.pd)
	}
	return f, err
}

// plan sizes the queues and lays out the memory, alike on both sides.
func (f *flow) plan(limits verbena.Limits) {
	s := f.spec
	f.batch = min(max(batchBytes/max(s.Size, 1), 1), maxBatch)
	f.depth = f.batch * batches
	if s.Size > 16*batchBytes {
		f.depth = 2
	}
	switch {
	case s.Latency:
		f.batch, f.depth = 1, 2*signalEvery
		if s.pingPong() {
			f.receiveDepth = 16
		}
		if s.Op == OpWrite && (s.Size < 8 || s.Key != "") {
			// There is no known last word to watch for.
			f.op = verbena.OpWriteImm
		}
	case s.Op == OpSend:
		f.receiveDepth = 2*f.depth + 2
	}

	slots := 1
	if s.Op == OpAtomic {
		slots = f.depth
	} else if s.Op == OpSend && !s.Latency && s.Size <= cacheLine {
		slots = f.receiveDepth
	}
	size := s.Size
	if s.Key == KeyCRC32C {
		size += crcSize
	}
	f.layout = newLayout(size, slots, s.WorkingSet)
	f.stamps = s.Key == "" && (s.Latency || f.slots >= f.receiveDepth)

	f.depth = max(min(f.depth, limits.QueueDepth), f.batch)
	if f.receiveDepth = min(f.receiveDepth, limits.QueueDepth); f.leads && !s.pingPong() {
		f.receiveDepth = 0
	}
}

// makeMemory makes this side's source and target, and returns the one that the peer reaches into.
func (f *flow) makeMemory(r *run) (exposed verbena.Remote, err error) {
	var rights verbena.Access
	if !f.leads || r.pingPong() {
		rights = remoteRights[r.Op]
	}
	gives := f.leads != (r.Op == OpRead)
	if r.Op != OpAtomic && (gives || r.pingPong()) {
		region, err := r.memory(f.sourceLen(), rights&verbena.RemoteRead)
		if err != nil {
			return exposed, err
		}
		f.source, f.sourceData = region.Span(), region.Bytes()
		f.pattern.fill(f.sourceData, 0)
		if rights == verbena.RemoteRead {
			exposed = f.source.Remote()
		}
	}
	if r.Op == OpAtomic || !gives || r.pingPong() {
		region, err := r.memory(f.targetLen(), verbena.LocalWrite|rights)
		if err != nil {
			return exposed, err
		}
		f.target, f.targetData = region.Span(), region.Bytes()
		if rights != 0 {
			exposed = region.Remote()
		}
	}
	return exposed, nil
}

// aim points a request at the next message, and moves on.
func (f *flow) aim(r *verbena.Request) {
	from, to := f.next.from(), f.next.to
	switch f.op {
	case verbena.OpRead:
		r.Local, r.Remote = f.target.Slice(to, to+f.size), f.remote.Slice(from, from+f.size)
	case verbena.OpFetchAdd:
		r.Local, r.Remote = f.target.Slice(to, to+f.size), f.remote
	case verbena.OpWrite, verbena.OpWriteImm:
		r.Remote = f.remote.Slice(to, to+f.size)
		fallthrough
	default:
		if f.inline {
			r.Inline = f.sourceData[from : from+f.size]
		} else {
			r.Local = f.source.Slice(from, from+f.size)
		}
	}
	if f.keyed != nil {
		r.Local = f.keyed[f.keyIndex(&f.next)]
	}
	f.advance(&f.next)
}

// post posts a batch. If it is signalled, its completion tells how many requests are done.
func (f *flow) post(batch []verbena.Request, signal bool) error {
	f.posted += uint64(len(batch))
	last := &batch[len(batch)-1]
	last.ID, last.Unsignaled = f.posted, !signal
	_, err := f.qp.Post(batch)
	return err
}

// repost posts the spent receives again.
func (f *flow) repost() error {
	if f.spent == 0 {
		return nil
	}
	if len(f.receives) < f.spent {
		f.receives = make([]verbena.Receive, f.spent)
	}
	batch := f.receives[:f.spent]
	for i := range batch {
		to := f.nextReceive.to
		batch[i].Local = f.target.Slice(to, to+f.size)
		f.advance(&f.nextReceive)
	}
	f.spent = 0
	_, err := f.qp.PostRecv(batch)
	return err
}

func isReceive(c *verbena.Completion) bool {
	return c.Kind == verbena.KindReceive || c.Kind == verbena.KindReceiveWriteImm
}

func isMark(c *verbena.Completion) bool { return c.Flags&verbena.HasImm != 0 && c.Imm == endMark }

// inspect checks the length and the stamps of a message that has just arrived.
func (f *flow) inspect(c *verbena.Completion, at *cursor) error {
	if c.Len != f.size {
		return fmt.Errorf("%w: message %d has %d bytes, not %d", ErrMismatch, at.n, c.Len, f.size)
	}
	if got := f.targetData[at.to : at.to+f.size]; f.stamps && !f.pattern.stamped(got, at.from()) {
		return fmt.Errorf("%w: message %d is not the one that was sent", ErrMismatch, at.n)
	}
	return nil
}

// mark tells the peer that the round is over, and waits until all requests are
// done. It returns how many marks came back meanwhile.
func (f *flow) mark(ctx context.Context) (marks int, err error) {
	f.marked = true
	if err := f.post([]verbena.Request{{Op: verbena.OpSendImm, Imm: endMark}}, true); err != nil {
		return 0, err
	}
	return f.drain(ctx)
}

// drain waits for the last request, which must be signalled, and counts the receives that complete meanwhile.
func (f *flow) drain(ctx context.Context) (received int, err error) {
	for f.done != f.posted && err == nil {
		var n int
		n, err = f.reap(ctx)
		received += n
	}
	return received, err
}

// reap polls once, and counts the receives.
func (f *flow) reap(ctx context.Context) (received int, err error) {
	done, err := f.poll(ctx)
	for i := range done {
		if c := &done[i]; isReceive(c) {
			received++
		} else {
			f.done = c.ID
		}
	}
	f.spent += received
	return received, err
}

func (f *flow) check(count uint64) error {
	end := f.first + count
	if counts := f.leads || f.receiveDepth > 0; counts && f.next.n != end {
		return miscount(f.next.n-f.first, count)
	}
	err := f.checkTarget(end-min(count, uint64(f.slots)), end)
	if f.marked {
		end++
	}
	f.first, f.next, f.marked = end, f.at(end), false
	return err
}

// checkTarget compares and wipes the messages in [n, end), which have a slot each.
func (f *flow) checkTarget(n, end uint64) (err error) {
	if f.op == verbena.OpFetchAdd && !f.leads {
		return checkWord("the counter", f.targetData, end)
	}
	if f.targetData == nil {
		return nil
	}
	for c := f.at(n); c.n < end && err == nil; f.advance(&c) {
		got := f.targetData[c.to : c.to+f.size]
		switch {
		case f.op == verbena.OpFetchAdd:
			err = checkWord("an atomic's result", got, c.n)
		case f.spec.Key != "":
			err = f.compareKeyed(&c, got)
		default:
			err = f.pattern.compare(c.n, got, c.from())
		}
		clear(got)
	}
	return err
}

func checkWord(what string, b []byte, want uint64) error {
	if got := binary.NativeEndian.Uint64(b); got != want {
		return fmt.Errorf("%w: %s is %d, not %d", ErrMismatch, what, got, want)
	}
	return nil
}
