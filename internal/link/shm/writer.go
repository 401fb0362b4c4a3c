package shm

import (
	"net/netip"
	"sync"

	"github.com/verbena-rdma/verbena/internal/link"
)

// A farEnd is how one end of a ring reaches the other. Neither method blocks.
type farEnd interface {
	bell()
	// cut ends a channel whose ring makes no sense.
	cut()
}

// A writer is the sending end of a ring.
type writer struct {
	mu   sync.Mutex
	ring *ring
	// head counts committed records, and dataHead their bytes in ring.data.
	head, announced uint64
	dataHead        uint32
	// The tails are the reader's positions when last looked at.
	tail, dataTail uint32
	// open is the word of the record being filled, or zero.
	open     uint64
	openData uint32

	wanted int    // the size that last found no room, or zero
	void   []byte // where records go once the ring is gone
	rings  *Rings
	far    farEnd
}

// next commits the open record and opens one of n bytes, if there is room.
func (w *writer) next(n int, k kind) []byte {
	w.commit()
	if w.void != nil {
		return w.void[:n]
	}
	b, dataEnd := w.place(n)
	if !w.fits(dataEnd) && !w.lookForRoom(dataEnd) && !w.starve(n) {
		return nil
	}
	w.open = uint64(n)<<40 | uint64(k)<<32 | uint64(lapsBefore(w.head)+1)
	w.openData = dataEnd
	return b
}

func (w *writer) place(n int) (b []byte, dataEnd uint32) {
	if n <= slotBytes {
		return w.ring.slots[w.head%slotCount].bytes[:n:n], w.dataHead
	}
	if n > maxRecord {
		panic("shm: packet exceeds the MTU")
	}
	return w.ring.place(w.dataHead, n)
}

func (w *writer) commit() {
	if w.open != 0 {
		publish(&w.ring.slots[w.head%slotCount].word, w.open)
		w.head++
		w.dataHead, w.open = w.openData, 0
	}
}

func (w *writer) fits(dataEnd uint32) bool {
	return uint32(w.head)-w.tail < slotCount && dataEnd-w.dataTail <= dataBytes
}

func (w *writer) lookForRoom(dataEnd uint32) bool {
	consumed := w.ring.consumed.Load()
	tail, dataTail := uint32(consumed>>32), uint32(consumed)
	if tail-w.tail > uint32(w.head)-w.tail || dataTail-w.dataTail > w.dataHead-w.dataTail {
		w.far.cut()
		return false
	}
	w.tail, w.dataTail = tail, dataTail
	return w.fits(dataEnd)
}

// starve notes that n bytes found no room, and reports whether they now do. The
// reader is asked for the doorbell only if somebody is asleep to hear it.
func (w *writer) starve(n int) bool {
	if w.wanted == 0 {
		w.rings.addStarved(w)
	}
	w.wanted = max(n, 1)
	return w.rings.asleep.Load() && w.awaitRoom()
}

// awaitRoom reports whether there is room by now, and if not asks for the doorbell.
func (w *writer) awaitRoom() bool {
	_, dataEnd := w.place(w.wanted)
	if w.lookForRoom(dataEnd) {
		return true
	}
	w.ring.starved.Store(1)
	return w.lookForRoom(dataEnd)
}

// end commits, unlocks, and wakes a sleeping reader.
func (w *writer) end() {
	w.commit()
	sent := w.head != w.announced
	w.announced = w.head
	// Unlocking is the fence between the last record and the look at asleep. The
	// ring may be retired by then, but can still be read.
	w.mu.Unlock()
	if sent && w.ring.asleep.Load() != 0 {
		w.mu.Lock()
		if w.void == nil && w.ring.asleep.Swap(0) != 0 {
			w.far.bell()
		}
		w.mu.Unlock()
	}
}

// stop makes the writer swallow records, and leave its ring and far end alone.
func (w *writer) stop() {
	w.mu.Lock()
	w.void = make([]byte, maxRecord)
	w.mu.Unlock()
	w.rings.removeStarved(w)
}

// A path is a writer under one pair of addresses.
type path struct {
	w        *writer
	info     link.Info
	envelope envelope
}

func newPath(w *writer, info link.Info, local, remote netip.Addr) *path {
	info.Local, info.Remote, info.MTU = local, remote, MTU
	return &path{w: w, info: info, envelope: envelope{to: remote.As16(), from: local.As16(), kin: 1}}
}

func (p *path) Info() *link.Info { return &p.info }
func (p *path) Begin()           { p.w.mu.Lock() }
func (p *path) Cancel()          { p.w.open = 0 }
func (p *path) End()             { p.w.end() }

func (p *path) Next(n int, datagram bool) []byte {
	if !datagram {
		return p.w.next(n, kindPacket)
	}
	b := p.w.next(envelopeBytes+n, kindDatagram)
	if b == nil {
		return nil
	}
	return p.envelope.put(b)
}
