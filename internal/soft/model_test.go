package soft

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// The reference model of one direction of a connection. It knows nothing of
// packets: requests take effect one at a time, in the order of posting.

const (
	simDepth = 24
	maxOp    = 6000
	arenaLen = 3 * maxOp
	// An end's buffer is its arena, which the peer reads and writes, then a slot
	// for each request and one for each receive.
	sendSlots = arenaLen
	recvSlots = sendSlots + simDepth*maxOp
	simBuffer = recvSlots + simDepth*maxOp
)

type op struct {
	driver.Request
	off, n int // in the peer's arena
	data   []byte
	// fails is the status that the request must end with, if it is a bad one.
	fails driver.Status
}

func (o *op) message() bool {
	return o.Op == driver.OpSend || o.Op == driver.OpSendImm || o.Op == driver.OpWriteImm
}

func (o *op) changesArena() bool {
	return o.Op != driver.OpRead && o.Op != driver.OpSend && o.Op != driver.OpSendImm
}

// A flow is the requests of one end and the receives of its peer.
type flow struct {
	from, to *end
	// target is the arena's present key, and stale one that it used to have.
	target driver.Remote
	stale  uint32
	region driver.MR
	window driver.MW

	arena    []byte // after the requests that have completed
	posted   uint64
	pending  []*op
	unsure   []*op // ended in error, so they may have happened in part
	messages []*op // not yet received
	broken   bool  // a request has failed

	recvPosted, recvDone uint64
	recvBroken           bool
}

func slotOf(base int, id uint64) int { return base + int(id%simDepth)*maxOp }

// completed checks a send completion, and the unsignalled requests that it covers.
func (s *simulation) completed(p *pair, f *flow, c driver.Completion) {
	for {
		if len(f.pending) == 0 {
			s.fatalf("completion %+v has no request", c)
		}
		o := f.pending[0]
		f.pending = f.pending[1:]
		if o.ID == c.ID {
			s.ended(p, f, o, c)
			return
		}
		if !o.Unsignaled || f.broken {
			s.fatalf("request %d was skipped by completion %+v", o.ID, c)
		}
		s.succeeded(f, o)
	}
}

func (s *simulation) ended(p *pair, f *flow, o *op, c driver.Completion) {
	switch {
	case c.Status == driver.StatusSuccess && !f.broken && !o.Unsignaled:
		s.succeeded(f, o)
		return
	case c.Status == driver.StatusSuccess, f.broken && c.Status != driver.StatusFlushed:
		s.fatalf("request %d: status %v, unsignalled %v, after a failure %v", o.ID, c.Status, o.Unsignaled, f.broken)
	case !p.doomed:
		s.fatalf("request %d failed with %v (%+v) on a sound connection", o.ID, c.Status, c.Failure)
	case f.broken:
	case o.fails != 0 && c.Status == o.fails:
		s.refusals++
		p.exact = f
	case c.Status != driver.StatusFlushed && c.Status != driver.StatusRetriesExceeded:
		s.fatalf("request %d: status %v, want %v", o.ID, c.Status, o.fails)
	}
	// Nothing runs behind a bad request.
	if !slices.ContainsFunc(f.unsure, func(o *op) bool { return o.fails != 0 }) {
		f.unsure = append(f.unsure, o)
	}
	f.broken = true
}

func (s *simulation) succeeded(f *flow, o *op) {
	if o.fails != 0 {
		s.fatalf("request %d succeeded, want %v", o.ID, o.fails)
	}
	s.done++
	there, here := f.arena[o.off:][:o.n], f.from.buf[slotOf(sendSlots, o.ID):][:o.n]
	switch o.Op {
	case driver.OpWrite, driver.OpWriteImm:
		copy(there, o.data)
	case driver.OpRead, driver.OpCompareSwap, driver.OpFetchAdd:
		if !bytes.Equal(here, there) {
			s.fatalf("request %d (%v of %d bytes) fetched wrong bytes", o.ID, o.Op, o.n)
		}
	}
	if o.Op == driver.OpFetchAdd {
		binary.NativeEndian.PutUint64(there, binary.NativeEndian.Uint64(there)+o.Value)
	} else if o.Op == driver.OpCompareSwap && binary.NativeEndian.Uint64(there) == o.Compare {
		binary.NativeEndian.PutUint64(there, o.Value)
	}
}

// arrived checks a receive completion.
func (s *simulation) arrived(p *pair, f *flow, c driver.Completion) {
	if c.ID != f.recvDone {
		s.fatalf("receive %d completed, want %d", c.ID, f.recvDone)
	}
	f.recvDone++
	if c.Status != driver.StatusSuccess {
		if f.recvBroken = true; !p.doomed {
			s.fatalf("receive %d failed with %v on a sound connection", c.ID, c.Status)
		}
		return
	}
	if f.recvBroken || len(f.messages) == 0 {
		s.fatalf("receive %d took a message that it should not have: %+v", c.ID, c)
	}
	o := f.messages[0]
	f.messages = f.messages[1:]
	hasImm := o.Op != driver.OpSend
	if o.fails != 0 || c.Len != o.n || hasImm != (c.Flags&driver.HasImm != 0) || hasImm && c.Imm != o.Imm ||
		(o.Op == driver.OpWriteImm) != (c.Kind == driver.KindReceiveWriteImm) {
		s.fatalf("receive %+v does not match request %d (%v of %d bytes)", c, o.ID, o.Op, o.n)
	}
	if o.Op != driver.OpWriteImm && !bytes.Equal(f.to.buf[slotOf(recvSlots, c.ID):][:o.n], o.data) {
		s.fatalf("receive %d holds wrong bytes", c.ID)
	}
}

// checkArena compares the peer's memory with the model, wherever that is certain.
func (s *simulation) checkArena(p *pair, f *flow) {
	actual := f.to.buf[:arenaLen]
	for _, o := range slices.Concat(f.unsure, f.pending) {
		if p.exact != f && o.fails == 0 && o.changesArena() {
			copy(f.arena[o.off:][:o.n], actual[o.off:])
		}
	}
	if !bytes.Equal(actual, f.arena) {
		s.fatalf("the target's memory differs from the model")
	}
}

// retryable reports whether a post was refused for lack of pages, and fails on anything else.
func (s *simulation) retryable(err error) bool {
	if errors.Is(err, driver.ErrPoolFull) {
		s.poolFull++
		return true
	}
	if err != nil {
		s.fatalf("post: %v", err)
	}
	return false
}
