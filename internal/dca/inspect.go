package dca

import "slices"

// An Owner is one queue of a QP: the 24-bit QP number, and above it a bit that
// is set for the receive queue.
type Owner uint32

const (
	receiveBit Owner = 1 << 24
	qpnMask          = uint32(receiveBit - 1)
	ownerBits        = 25
	ownerMask        = 1<<ownerBits - 1
	tagMask          = 1<<7 - 1
	idPresent  ID    = 1 << 32
)

// SendQueue names the send queue of a QP.
func SendQueue(qpn uint32) Owner { return Owner(qpn & qpnMask) }

// ReceiveQueue names the receive queue of a QP.
func ReceiveQueue(qpn uint32) Owner { return SendQueue(qpn) | receiveBit }

// QPN returns the QP number.
func (o Owner) QPN() uint32 { return uint32(o) & qpnMask }

// IsReceive reports whether o is a receive queue.
func (o Owner) IsReceive() bool { return o&receiveBit != 0 }

// An ID names one attachment: the owner in bits 0 to 24 and the tag in bits 25
// to 31. Bit 32 is set, so that only a free page has ID 0.
type ID uint64

func newID(o Owner, tag uint8) ID {
	return idPresent | ID(tag&tagMask)<<ownerBits | ID(o&ownerMask)
}

// Owner returns the queue that attached.
func (id ID) Owner() Owner { return Owner(id & ownerMask) }

// Tag returns the owner's count of earlier attaches, modulo 128.
func (id ID) Tag() uint8 { return uint8(id >> ownerBits & tagMask) }

// A State says what a page is doing.
type State uint8

// The states of a page.
const (
	Free   State = iota // available
	Locked              // reserved by an attach in progress
	Active              // in use by a queue
)

// String returns the state's name.
func (s State) String() string { return [...]string{"free", "locked", "active"}[s] }

// PageInfo describes one page.
type PageInfo struct {
	Chunk int // position of its chunk in the pool
	Index int // position in the chunk
	State State
	Head  bool // first page of a contiguous run, whatever its state
	ID    ID   // 0 if free
}

// Counts are the events since a pool was made.
type Counts struct {
	Attaches, Detaches uint64 // buffers
	Grows, Shrinks     uint64 // chunks
	Refusals           uint64 // attaches that gave ErrFull
}

// Stats is the state of a pool at one moment.
type Stats struct {
	Total, Free, Locked, Active int // bytes; Total is the sum of the others
	Peak                        int // the highest Total so far
	Chunks                      int
	Counts
}

// Stats returns the pool's sizes and counts.
func (p *Pool) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := Stats{Peak: p.peak * PageSize, Counts: p.counts}
	if !p.closed {
		s.Total, s.Free, s.Locked = p.list.total*PageSize, p.list.free*PageSize, p.locked*PageSize
		s.Active = s.Total - s.Free - s.Locked
		s.Chunks = p.list.count
	}
	return s
}

// Walk calls visit for each page in search order, until it returns false. It
// walks a snapshot, so visit may be slow and may use the pool.
func (p *Pool) Walk(visit func(PageInfo) bool) {
	p.mu.Lock()
	chunks := make([][]pageState, 0, p.list.count)
	for c := range p.list.all {
		chunks = append(chunks, slices.Clone(c.pages))
	}
	p.mu.Unlock()
	for n, pages := range chunks {
		for i, page := range pages {
			if !visit(PageInfo{Chunk: n, Index: i, State: page.state, Head: i == 0, ID: page.id}) {
				return
			}
		}
	}
}
