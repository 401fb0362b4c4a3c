package shm

import (
	"runtime"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mem"
)

// One read takes at most so many records, and stops after so many bytes. The
// writer gets its room back after each, so that the two copies overlap.
const (
	batchRecords = 64
	batchBytes   = 64 << 10
)

// The low bits of reader.state.
const (
	locked = 1 << iota
	stopped
	stateBits = iota
)

// A reader is the receiving end of a ring.
type reader struct {
	// state holds the position of the next record, so that a poller needs one
	// load to know where to look and one more to see that nothing is there.
	state uint64
	ring  *ring

	// These belong to whoever set locked.
	dataTail uint32
	origin   link.Source // of packets without an envelope
	from     link.Source
	batch    [batchRecords][]byte
	// grant takes a grant record, and reports whether it was well formed.
	grant func([]byte) bool

	rings *Rings
	far   farEnd

	// These belong to Rings.mu.
	hot   bool
	swept uint64 // state at the last sweep
}

// pending reports whether there may be a record, even one that is being read.
func (r *reader) pending() bool {
	state := atomic.LoadUint64(&r.state)
	pos := state >> stateBits
	return state&stopped == 0 && uint32(atomic.LoadUint64(&r.ring.slots[pos%slotCount].word)) != lapsBefore(pos)
}

// read delivers one batch of records, unless somebody else is doing so.
func (r *reader) read() int {
	state := atomic.LoadUint64(&r.state)
	if state&(locked|stopped) != 0 || !atomic.CompareAndSwapUint64(&r.state, state, state|locked) {
		return 0
	}
	pos := state >> stateBits
	n, sound := r.deliver(pos)
	pos += uint64(n)
	state = pos << stateBits
	r.ring.consumed.Store(pos<<32 | uint64(r.dataTail))
	if !sound {
		state |= stopped
		r.far.cut()
		r.rings.handler.Dropped(link.Malformed, 1)
	} else if r.ring.starved.Load() != 0 && r.ring.starved.Swap(0) != 0 {
		r.far.bell()
	}
	publish(&r.state, state)
	return n
}

// deliver hands over records from pos on. A batch is plain packets, or packets
// with one envelope, or one grant.
func (r *reader) deliver(pos uint64) (n int, sound bool) {
	var first kind
	var envelope envelope
	sound = true
	for bytes := 0; n < batchRecords && bytes < batchBytes; n, pos = n+1, pos+1 {
		s := &r.ring.slots[pos%slotCount]
		word := atomic.LoadUint64(&s.word)
		if uint32(word) == lapsBefore(pos) {
			break
		}
		k, size := kind(word>>32), int(word>>40)
		if uint32(word) != lapsBefore(pos)+1 || size > maxRecord || k != kindPacket && (k > kindGrant || size < envelopeBytes) {
			sound = false
			break
		}
		if n == 0 {
			first = k
		} else if k != first {
			break
		}
		b, dataEnd := s.bytes[:min(size, slotBytes)], r.dataTail
		if size > slotBytes {
			b, dataEnd = r.ring.place(dataEnd, size)
		}
		if k == kindGrant {
			r.dataTail = dataEnd
			return 1, r.grant != nil && r.grant(b)
		}
		if k != kindPacket {
			if !sameEnvelope(&envelope, b, n == 0) {
				break
			}
			b = b[envelopeBytes:]
		}
		r.batch[n], r.dataTail = b, dataEnd
		bytes += size
	}
	switch {
	case n == 0:
	case first == kindPacket:
		r.rings.handler.Deliver(&r.origin, r.batch[:n])
	case first == kindDatagram:
		r.from = envelope.source(r.origin.Kind, r.origin.Peer)
		r.rings.handler.Deliver(&r.from, r.batch[:n])
	case r.rings.forwarded != nil:
		r.from = envelope.source(link.UDP, 0)
		r.rings.forwarded(&r.from, r.batch[:n])
	}
	return n, sound
}

// sameEnvelope reports whether record starts with *e, which it first sets if asked to.
func sameEnvelope(e *envelope, record []byte, set bool) bool {
	if set {
		*e = *mem.As[envelope](record)
		return true
	}
	return *e == *mem.As[envelope](record)
}

// drain delivers what the ring holds now. A writer that goes on cannot prolong it.
func (r *reader) drain() {
	end := atomic.LoadUint64(&r.state)>>stateBits + slotCount
	for r.pending() && atomic.LoadUint64(&r.state)>>stateBits < end {
		if r.read() == 0 {
			runtime.Gosched()
		}
	}
}

// stop waits for a read in progress and prevents further ones.
func (r *reader) stop() {
	for {
		state := atomic.LoadUint64(&r.state)
		if state&locked == 0 && atomic.CompareAndSwapUint64(&r.state, state, state|stopped) {
			return
		}
		runtime.Gosched()
	}
}
