package mlx5

import "errors"

// Why a WQE is refused. A refused WQE changes nothing.
var (
	ErrInvalid = errors.New("invalid work request")
	ErrFull    = errors.New("send ring is full")
	ErrTooBig  = errors.New("too many entries in one work request")
)

// A SignalMode says which WQEs make a CQE.
type SignalMode uint8

// The modes.
const (
	SignalFlags SignalMode = iota // those that ask
	SignalAll                     // all but those that ask for errors only
	SignalLast                    // the last one before each doorbell
	SignalVerbs                   // those that ask, and every one that fails or is flushed
)

// signalling gives the CQE bits for each mode and each wish of the caller.
var signalling = [...][4]Flags{
	SignalFlags: {CQEOnFirstError, CQEOnFirstError, CQEAlways, CQEAndEvent},
	SignalAll:   {CQEAlways, CQEOnFirstError, CQEAlways, CQEAndEvent},
	SignalLast:  {CQEOnFirstError, CQEOnFirstError, CQEOnFirstError, CQEAndEvent},
	SignalVerbs: {CQEOnError, CQEOnFirstError, CQEAlways, CQEAndEvent},
}

// A Slot is the record of the WQE that starts at one block.
type Slot struct {
	ID uint64
	// Release is how many blocks this WQE's completion frees.
	Release uint32
	// Tag is for the poster to use.
	Tag uint32
	// PSN and Packets are for the device to use.
	PSN, Packets uint32
	_            uint64
}

// SlotSize is the size of a Slot in bytes.
const SlotSize = 32

// A SendQueue writes WQEs into a ring and accounts for its space. The ring's
// memory may be replaced whenever the queue is empty; the counters carry on.
type SendQueue struct {
	Ring Ring
	// Slots has SlotSize bytes for each block of Ring.
	Slots  Ring
	QPN    uint32
	MaxSGE int
	Mode   SignalMode
	// MaxEntries limits the translation entries of a UMR. Zero allows all that fit.
	MaxEntries int

	// PI counts the blocks ever posted.
	PI uint16
	// Available is the free blocks, and Unsignaled those posted since the last
	// WQE that will make a CQE.
	Available, Unsignaled uint32
	// Record is the doorbell record; its second half is the send counter.
	Record [8]byte

	newest uint16
	fresh  bool // something was posted since the last doorbell
}

// Slot returns the record of the WQE with the given counter.
func (q *SendQueue) Slot(counter uint16) *Slot {
	return At[Slot](&q.Slots, uint32(counter)*SlotSize)
}

// Reserve returns room for the next WQE: in the ring if that is contiguous, and
// otherwise in scratch. The caller fills in all but the control segment and calls Commit.
func (q *SendQueue) Reserve(octowords int, scratch *[MaxWQE]byte) ([]byte, error) {
	if octowords <= BlockSize/Octoword && q.Available > 0 {
		return q.Ring.Block(q.PI)[:octowords*Octoword], nil
	}
	if uint32(Blocks(octowords)) > q.Available {
		return nil, ErrFull
	}
	if octowords > MaxOctowords {
		return nil, ErrTooBig
	}
	size := octowords * Octoword
	if b := q.Ring.From(uint32(q.PI) * BlockSize); size <= len(b) {
		return b[:size], nil
	}
	return scratch[:size], nil
}

// Commit finishes the WQE that Reserve returned, and returns its record.
func (q *SendQueue) Commit(w []byte, op Opcode, flags Flags, imm uint32, id uint64) *Slot {
	flags = flags&^cqeMask | signalling[q.Mode&3][flags&cqeMask>>2]
	octowords := uint32(len(w)) / Octoword
	_ = w[Octoword-1]
	be.PutUint64(w, uint64(q.PI)<<40|uint64(op)<<32|uint64(q.QPN)<<8|uint64(octowords))
	putWord(w[8:], uint64(flags)<<32|uint64(imm))
	blocks := (octowords + 3) / 4
	if blocks > 1 && &q.Ring.Block(q.PI)[0] != &w[0] {
		q.Ring.Write(uint32(q.PI)*BlockSize, w)
	}

	slot := q.Slot(q.PI)
	slot.ID, slot.Release = id, 0
	if q.Unsignaled += blocks; flags.Signaled() {
		slot.Release, q.Unsignaled = q.Unsignaled, 0
	}
	q.newest, q.fresh = q.PI, true
	q.PI += uint16(blocks)
	q.Available -= blocks
	return slot
}

// Doorbell submits what was posted: it updates the record and returns the value
// for the doorbell register. With nothing new it does nothing and returns false.
func (q *SendQueue) Doorbell() (register [8]byte, ok bool) {
	if !q.fresh {
		return register, false
	}
	q.fresh = false
	w := q.Ring.Block(q.newest)[:]
	if q.Mode == SignalLast && !WQE(w).Flags().Signaled() {
		w[11] = w[11]&^byte(cqeMask) | byte(CQEAlways)
		q.Slot(q.newest).Release, q.Unsignaled = q.Unsignaled, 0
	}
	be.PutUint32(q.Record[4:], uint32(q.PI))
	return [8]byte(w), true
}

// Submitted returns the send counter in the doorbell record. A device reads no further.
func (q *SendQueue) Submitted() uint16 { return be.Uint16(q.Record[6:]) }

// FreeTo frees every block before a counter. Unlike the sum of the Release
// counts, this is also right after an error on an unsignalled WQE.
func (q *SendQueue) FreeTo(counter uint16) {
	used := uint32(q.PI - counter)
	q.Available = q.Ring.Size/BlockSize - used
	q.Unsignaled = min(q.Unsignaled, used)
}
