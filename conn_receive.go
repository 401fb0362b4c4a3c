package verbena

import (
	"context"
	"fmt"
	"io"

	"github.com/verbena-rdma/verbena/internal/driver"
)

const (
	defaultMaxMessage = 64 << 10
	defaultReceives   = 8
	// maxReceiveMemory turns a mistaken configuration into an error, not an allocation that ends the program.
	maxReceiveMemory = 4 << 30
)

// A receiver keeps buffers of its own posted, and copies messages out of them.
// A posted receive cannot be taken back, so the caller's buffer would not do.
type receiver struct {
	half
	depth, size int

	// The turn guards the rest.
	next    [1]Completion
	waiting bool // next is a message that has not been handed out, or the failure
	repost  [1]Receive
}

func newReceiver(c *Conn, pd *PD, depth, size int) (*receiver, error) {
	if depth > maxReceiveMemory/size {
		return nil, &LimitError{Name: "the room for RecvDepth × MaxMessage", Limit: maxReceiveMemory, Asked: depth * size}
	}
	r := &receiver{depth: depth, size: size}
	if err := r.open(c, pd, depth, depth*size); err != nil {
		return nil, err
	}
	return r, nil
}

func (r *receiver) fill() error {
	for slot := range r.depth {
		if err := r.post(slot); err != nil {
			return err
		}
	}
	return nil
}

func (r *receiver) post(slot int) error {
	r.repost[0] = Receive{ID: uint64(slot), Local: r.region.Slice(slot*r.size, (slot+1)*r.size)}
	_, err := r.conn.qp.drv.PostRecv(driverReceives(r.repost[:]))
	return err
}

// Receive copies the next message into p and returns its length. If p is too
// short, it returns that length and [io.ErrShortBuffer], and the message stays
// for the next call, as it does when ctx ends.
//
// After the peer has closed, the messages that it sent come first, and then [ErrDisconnected].
func (c *Conn) Receive(ctx context.Context, p []byte) (int, error) {
	got, err := c.ReceiveCompletion(ctx, p)
	if got.Kind == KindReceiveWriteImm {
		return 0, err
	}
	return got.Len, err
}

// ReceiveCompletion is Receive that also tells of immediate data and invalidated keys.
func (c *Conn) ReceiveCompletion(ctx context.Context, p []byte) (Completion, error) {
	if c.receiver == nil {
		return Completion{}, wrap("receive", driver.Invalid("the caller runs this Conn's receive queue, since ConnConfig.QP has a CQ"))
	}
	if c.receiver.depth == 0 {
		return Completion{}, wrap("receive", driver.Invalid("this Conn has no receive buffers, since ConnConfig.QP.RecvDepth is negative"))
	}
	got, err := c.receiver.receive(ctx, p)
	return got, wrap("receive", err)
}

func (r *receiver) receive(ctx context.Context, p []byte) (Completion, error) {
	if err := r.takeTurn(ctx); err != nil {
		return Completion{}, err
	}
	defer r.endTurn()
	if r.cq.life.closed.Load() {
		return Completion{}, ErrClosed
	}
	if !r.waiting {
		if _, err := r.cq.Wait(ctx, r.next[:]); err != nil {
			return Completion{}, err
		}
		r.waiting = true
	}
	got := r.next[0]
	if got.Status != StatusSuccess {
		return Completion{}, r.conn.explain(got)
	}
	slot := int(got.ID)
	got.ID = 0
	if got.Kind != KindReceiveWriteImm {
		if got.Len > len(p) {
			return got, fmt.Errorf("%w: a message of %d bytes, and room for %d", io.ErrShortBuffer, got.Len, len(p))
		}
		copy(p, r.buf[slot*r.size:][:got.Len])
	}
	r.waiting = false
	if err := r.post(slot); err != nil {
		// This message is whole, and so are those behind it; the next call after them has the error.
		r.conn.abort(err)
	}
	return got, nil
}
