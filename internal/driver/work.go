package driver

// The public API declares Span, Remote, Request, Receive and Completion again
// with the same layout, and passes its slices through without copying.

// A Span is a range of local memory under a key.
type Span struct {
	// Mem keeps the memory registered while a request uses it. It is nil when
	// the caller answers for the key's lifetime, as C programs do.
	Mem  *Memory
	Addr uint64
	Len  int
	Key  uint32
}

// A Remote is a range of a peer's memory. Drivers ignore Len.
type Remote struct {
	Addr uint64
	Len  uint64
	Key  uint32
}

// A Request is an entry for a send queue.
type Request struct {
	ID uint64
	Op Opcode

	Unsignaled, Solicited, Fence bool

	// Imm is the immediate data, as the big-endian number on the wire.
	Imm uint32
	// Local and then More are the scatter/gather list. Empty spans are skipped.
	Local Span
	More  []Span
	// Inline, if not empty, is copied into the request in place of the list.
	Inline []byte
	// Remote is the target of a one-sided operation. Its Key alone is the key
	// of OpSendInvalidate and OpLocalInvalidate.
	Remote Remote
	// Value is the addend, or the value swapped in if the word equals Compare.
	Compare, Value uint64
	// To is the destination of a datagram.
	To *Destination
	// Key is the work of OpBindWindow and OpConfigureKey.
	Key *KeyWork
}

// A Destination is where a datagram goes.
type Destination struct {
	AH        AH
	QPN, QKey uint32
}

// A Receive is an entry for a receive queue.
type Receive struct {
	ID    uint64
	Local Span
	More  []Span
}

// A Completion is the outcome of a request or a receive. Poll sets every field.
type Completion struct {
	ID           uint64
	Status       Status
	Kind         Kind
	Flags        CompletionFlags
	ServiceLevel uint8
	// Imm is the immediate data or the invalidated key, as Flags say.
	Imm uint32
	// Len is the byte count of a receive, a read or an atomic.
	Len       int
	QPN       uint32
	SourceQPN uint32
	SourceLID uint16
	// Timestamp is the device's clock in nanoseconds, if the CQ asked for it.
	Timestamp uint64
	// Failure is set, where the device knows more, on the completion that broke a QP.
	Failure *Failure
}

// A Failure is what a device knows about an error beyond its status.
type Failure struct {
	Peer    GID
	PeerQPN uint32
	// Answered says whether the peer ever sent this QP a packet.
	Answered bool
	Retries  int
	// Reason is a phrase such as "unknown local key 0x1234".
	Reason string
}

// Size returns the bytes that the request moves.
func (r *Request) Size() int {
	n := r.Local.Len + len(r.Inline)
	for i := range r.More {
		n += r.More[i].Len
	}
	return n
}

// CountSpans returns the number of spans in a list that are not empty.
func CountSpans(first *Span, more []Span) int {
	n := 0
	if first.Len != 0 {
		n++
	}
	for i := range more {
		if more[i].Len != 0 {
			n++
		}
	}
	return n
}
