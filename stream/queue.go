package stream

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena"
)

const (
	sendDepth = 128
	// reservedSends is room in the send queue that data leaves to statuses.
	reservedSends = 8

	// The outbox has a slot for each receive, one for each entry of the send
	// queue, and then the staged data.
	slotSize     = 64
	stagingStart = (noticeDepth + sendDepth) * slotSize

	// receiveBit marks the IDs of receives, which are their slots. The ID of a
	// request is its number, from 1.
	receiveBit = 1 << 63
)

// A queue is the state of a stream's work requests. The Conn's mutex guards it.
//
// A status reaches the peer in two ways. A notice is a send, which wakes the
// peer. With a near peer the status is written to its board instead, and a notice
// follows only if the peer asked for one before it slept. No wake-up is lost,
// because each side reads the other's status after its own write has completed;
// a write that does not complete at once is followed by a notice regardless.
type queue struct {
	posted, completed uint64
	lastData          uint64 // the newest request that carries data
	finish            uint64 // the first notice with flagFinished

	batch       []verbena.Request
	completions [16]verbena.Completion
	receives    []verbena.Receive

	shown, told  status // our last on the peer's board, and in a notice
	noticesSent  uint32
	noticesTaken uint32
	seen         [statusSize]byte // the board, when it was last whole
	torn         bool             // it was not, at the last look

	due   bool // a notice is to be sent
	probe bool // the board is to be written even if nothing changed
	mute  bool // the dialer has not spoken yet

	armed, armedForAll bool // what the pump is waiting for
}

func (q *queue) outstanding() int { return int(q.posted - q.completed) }

func (c *Conn) receive(slot uint64) verbena.Receive {
	at := int(slot) * slotSize
	return verbena.Receive{ID: receiveBit | slot, Local: c.outbox.Slice(at, at+slotSize)}
}

func (c *Conn) postReceives(qp *verbena.QP) error {
	all := make([]verbena.Receive, noticeDepth)
	for i := range all {
		all[i] = c.receive(uint64(i))
	}
	_, err := qp.PostRecv(all)
	return err
}

// add appends a request to the batch. The send queue must have room.
func (c *Conn) add(op verbena.Opcode, local verbena.Span, remote verbena.Remote) {
	c.posted++
	c.batch = append(c.batch, verbena.Request{
		ID: c.posted, Op: op, Local: local, Remote: remote, Unsignaled: true, Solicited: op == verbena.OpSend,
	})
}

// addStatus appends a write to the peer's board, or a notice.
func (c *Conn) addStatus(op verbena.Opcode) status {
	s, at := c.mine, (noticeDepth+int(c.posted%sendDepth))*slotSize
	s.notices = c.noticesTaken
	s.put(c.out[at:])
	c.add(op, c.outbox.Slice(at, at+statusSize), c.remote.Slice(0, statusSize))
	return s
}

// post sends off the batch.
func (c *Conn) post() {
	if len(c.batch) == 0 {
		return
	}
	c.batch[len(c.batch)-1].Unsignaled = false
	if _, err := c.conn.QP().Post(c.batch); err != nil {
		c.fail(err)
	}
	clear(c.batch)
	c.batch = c.batch[:0]
}

// progress takes in what has happened, and sends what that calls for.
func (c *Conn) progress() {
	c.reap()
	c.flush()
}

// flush posts the batch, and tells the peer what it needs to know, as far as the
// queues allow. The pump sees to the rest.
func (c *Conn) flush() {
	if c.broken || c.mute {
		return
	}
	if c.heldIsDue() {
		c.addHeld()
	}
	if (c.probe || c.near && c.mine != c.shown) && c.outstanding() < sendDepth {
		c.addStatus(verbena.OpWrite)
		c.shown, c.probe = c.mine, false
		if c.near {
			c.post()
			c.reap()
		}
	}
	if s := &c.staging; s.measuring {
		s.instant, s.measuring = c.dataDone(), false
	}
	// That reap may have made room. Held bytes go before any status that ends the stream.
	if c.heldIsDue() {
		c.flush()
		return
	}
	if c.due = c.due || c.needsNotice(); c.due && c.mayNotify() {
		c.told, c.due = c.addStatus(verbena.OpSend), false
		c.noticesSent++
		if c.finish == 0 && c.told.flags&flagFinished != 0 {
			c.finish = c.posted
		}
	}
	c.post()
	if c.due && !c.armed || (c.outstanding() == sendDepth || c.staging.held > 0) && !c.armedForAll {
		signal(c.kick)
	}
}

func (c *Conn) needsNotice() bool {
	mine, told, peer := &c.mine, &c.told, &c.peer
	switch {
	case mine.flags != told.flags || c.owesReceives():
		return true
	case mine.sent == told.sent && mine.consumed == told.consumed:
		return false
	case !c.near || peer.flags&flagWatching == 0 || c.torn || c.outstanding() > 0:
		return true
	}
	return told.sent < peer.wakeData && peer.wakeData <= mine.sent ||
		told.consumed < peer.wakeRoom && peer.wakeRoom <= mine.consumed
}

// owesReceives reports whether the peer should hear that it may send more notices.
func (c *Conn) owesReceives() bool { return c.noticesTaken-c.told.notices >= noticeDepth/2 }

// mayNotify never lets a notice meet an empty receive queue, which iWARP does
// not survive. The last two receives are kept for returning receives.
func (c *Conn) mayNotify() bool {
	free := noticeDepth - (c.noticesSent - c.peer.notices)
	return !c.broken && c.outstanding() < sendDepth && (free > 2 || free > 0 && c.owesReceives())
}

// reap takes the completions and the board, and wakes the callers that they help.
func (c *Conn) reap() {
	if c.err != nil {
		return
	}
	// The bound is all that can have been queued, so a flood cannot hold us here.
	for range (sendDepth+noticeDepth)/len(c.completions) + 1 {
		n, err := c.cq.Poll(c.completions[:])
		if err != nil {
			c.fail(err)
		}
		for i := range n {
			c.complete(&c.completions[i])
		}
		if n < len(c.completions) {
			break
		}
	}
	if len(c.receives) > 0 && !c.broken {
		if _, err := c.conn.QP().PostRecv(c.receives); err != nil {
			c.fail(err)
		}
		c.noticesTaken += uint32(len(c.receives))
	}
	c.receives = c.receives[:0]
	if c.near {
		c.readBoard()
	}
	c.rouse()
}

func (c *Conn) readBoard() {
	board := [statusSize]byte(c.board) // the peer may be writing it
	if c.torn = false; board == c.seen {
		return
	}
	s, whole := parseStatus(&board)
	if c.torn = !whole; whole {
		c.seen = board
		c.believe(s)
	}
}

func (c *Conn) complete(wc *verbena.Completion) {
	switch {
	case wc.Status == verbena.StatusFlushed:
		c.fail(nil)
	case wc.Status != verbena.StatusSuccess:
		c.fail(wc.Err())
	case wc.ID&receiveBit == 0:
		c.completed = wc.ID
	default:
		slot := wc.ID &^ receiveBit
		s, whole := parseStatus((*[statusSize]byte)(c.out[slot*slotSize:]))
		if !whole || wc.Kind != verbena.KindReceive || wc.Len != statusSize {
			c.fail(fmt.Errorf("%w: it sent a message that is no notice", ErrProtocol))
			return
		}
		c.believe(s)
		c.mute = false
		c.receives = append(c.receives, c.receive(slot))
	}
}

func (c *Conn) believe(s status) {
	if c.cause != nil && errors.Is(c.cause, ErrProtocol) {
		return
	}
	most := limits{sent: c.mine.consumed + uint64(c.window), consumed: c.mine.sent, notices: c.noticesSent}
	if err := c.peer.merge(s, most); err != nil {
		c.fail(err)
	}
}

// fail breaks the stream. The cause is nil if it is not known yet.
func (c *Conn) fail(cause error) {
	c.broken = true
	if c.cause == nil {
		c.cause = cause
	}
	signal(c.kick)
}

func (c *Conn) abandon(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.fail(cause)
}
