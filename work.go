package verbena

import "github.com/verbena-rdma/verbena/internal/driver"

// A Request is an entry for a QP's send queue. Post copies it, so it can be
// reused at once; the memory of its spans belongs to the device until it completes.
type Request struct {
	ID uint64 // comes back in the completion
	Op Opcode

	// Unsignaled leaves out the completion if the request succeeds. Its place in
	// the queue is freed by the completion of a later one, so signal some.
	Unsignaled bool
	// Solicited wakes a peer whose CQ is armed for solicited completions.
	Solicited bool
	// Fence holds the request back until earlier reads and atomics are complete.
	Fence bool

	// Imm is the immediate data. On the wire it is big-endian, so a C peer needs ntohl.
	Imm uint32
	// Local and then More are the data of a send or a write, or the buffer for a
	// read. For an atomic, Local is the 8 bytes that get the word's old value.
	Local Span
	More  []Span
	// Inline is the data of a small send or write, in place of Local. Post copies
	// it, so it needs no region. QPConfig.Inline limits its length.
	Inline []byte
	// Remote is the target of a write, a read or an atomic, whose word must be
	// aligned to 8 bytes. An invalidation uses only its Key.
	Remote Remote
	// Compare and Value are the operands of an atomic.
	Compare, Value uint64
	// To is the destination of a datagram.
	To *Destination

	key *driver.KeyWork
}

// A Receive is an entry for a receive queue: the buffer for one message.
type Receive struct {
	ID    uint64 // comes back in the completion
	Local Span
	More  []Span // filled after Local
}

// A Completion is the outcome of a [Request] or a [Receive]. If it failed, only
// ID, Status and QPN are sure to be set.
type Completion struct {
	ID           uint64
	Status       Status
	Kind         Kind
	Flags        CompletionFlags
	ServiceLevel uint8
	Imm          uint32 // the immediate data or the invalidated key, as Flags say
	Len          int    // the bytes of a receive, a read or an atomic; a datagram's include GRHSize
	QPN          uint32 // the local QP
	SourceQPN    uint32 // the sender of a datagram
	SourceLID    uint16 // the sender of a datagram on InfiniBand
	Timestamp    uint64 // the device's clock in nanoseconds, with CQConfig.Timestamps

	failure *driver.Failure
}

// Err returns nil for a success, and otherwise a [*CompletionError].
func (c Completion) Err() error {
	if c.Status == StatusSuccess {
		return nil
	}
	return c.err()
}

func (c Completion) err() error {
	e := &CompletionError{ID: c.ID, Status: c.Status, Kind: c.Kind, QPN: c.QPN}
	if f := c.failure; f != nil {
		e.Peer, e.PeerQPN, e.Answered, e.Retries, e.Reason = publicGID(f.Peer), f.PeerQPN, f.Answered, f.Retries, f.Reason
	}
	return e
}

const oneSided = 1<<OpWrite | 1<<OpWriteImm | 1<<OpRead | 1<<OpCompareSwap | 1<<OpFetchAdd

// overrunsRemote reports whether r would move more than its Remote has room for.
func (r *Request) overrunsRemote() bool {
	return uint32(oneSided)>>r.Op&1 != 0 && r.Remote.Len < uint64(max(0, r.driver().Size()))
}

// Post adds requests to the send queue with one doorbell, and returns how many
// it accepted. If that is not all, the error is about reqs[n], and the QP is
// still usable. A wrong key is not found here: that request completes in error.
func (qp *QP) Post(reqs []Request) (n int, err error) {
	if qp.ownsSendCQ {
		return 0, wrap("post", driver.Invalid("the Conn polls this send queue: use Conn.Do, or set ConnConfig.QP.SendCQ"))
	}
	if n, err = qp.post(reqs); err != nil {
		err = wrapPost("post", err)
	}
	return n, err
}

func (qp *QP) post(reqs []Request) (n int, err error) {
	for i := range reqs {
		if r := &reqs[i]; r.overrunsRemote() {
			if n, err = qp.post(reqs[:i]); err != nil {
				return n, err
			}
			return n, driver.Invalid("%v of %d bytes, but Remote.Len is %d", r.Op, r.driver().Size(), r.Remote.Len)
		}
	}
	return qp.drv.Post(driverRequests(reqs))
}

// PostRecv adds buffers to the receive queue, and reports as Post does. Messages fill them in order.
func (qp *QP) PostRecv(recvs []Receive) (n int, err error) {
	if qp.ownsRecvCQ {
		return 0, wrap("post receive", driver.Invalid("the Conn fills this receive queue: use Conn.Receive, or set ConnConfig.QP.RecvCQ"))
	}
	if n, err = qp.drv.PostRecv(driverReceives(recvs)); err != nil {
		err = wrapPost("post receive", err)
	}
	return n, err
}
