package faults

import (
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/roce"
)

// Never is the time of something that is not going to happen.
const Never = time.Duration(math.MaxInt64)

const (
	// A reordered packet waits for up to maxOvertakers others, for patience at most.
	maxOvertakers = 3
	patience      = 200 * time.Microsecond
	// A line that holds maxHeld bytes loses further packets.
	maxHeld = 64 << 20
	// unprotected is the byte of the BTH that the ICRC leaves out.
	unprotected = 4
)

// After returns now+d, or the last time before Never.
func After(now, d time.Duration) time.Duration { return now + min(max(d, 0), Never-1-now) }

// A Packet is a packet on a Line.
type Packet struct {
	Data     []byte
	Datagram bool
	// Corrupt says that bit number Bit of Data is to arrive flipped.
	Corrupt bool
	Bit     int
	// Due is when the packet leaves the line.
	Due time.Duration

	overtakers int
}

var packets = sync.Pool{New: func() any { return new(Packet) }}

// NewPacket returns a packet with room for n bytes.
func NewPacket(n int, datagram bool) *Packet {
	p := packets.Get().(*Packet)
	*p = Packet{Data: slices.Grow(p.Data[:0], n)[:n], Datagram: datagram}
	return p
}

// Clone returns a new packet with the same contents.
func (p *Packet) Clone() *Packet {
	q := NewPacket(len(p.Data), p.Datagram)
	copy(q.Data, p.Data)
	q.Corrupt, q.Bit = p.Corrupt, p.Bit
	return q
}

// Free ends the use of p.
func (p *Packet) Free() { packets.Put(p) }

// A Line is one direction of a faulty link: packets go in, and those that
// survive come out when they are due. It knows nothing of Down and DownAfter,
// and is not safe for concurrent use.
type Line struct {
	cfg    Config
	stream uint64
	rng    *rand.Rand
	queue  []*Packet // from head on, in the order in which they leave
	head   int
	late   []*Packet // waiting to be overtaken
	held   int       // bytes
}

// NewLine returns an empty line. Lines with one seed and different streams meet
// different faults.
func NewLine(cfg Config, stream uint64) *Line {
	return &Line{cfg: cfg, stream: stream, rng: rand.New(rand.NewPCG(cfg.Seed, stream))}
}

// Set changes the faults. A shorter delay also applies to the packets in transit.
func (l *Line) Set(now time.Duration, cfg Config) {
	if cfg.Seed != l.cfg.Seed {
		l.rng = rand.New(rand.NewPCG(cfg.Seed, l.stream))
	}
	l.cfg = cfg
	due := After(now, cfg.Delay)
	for _, p := range l.queue[l.head:] {
		p.Due = min(p.Due, due)
	}
	for _, p := range l.late {
		p.Due = min(p.Due, After(due, patience))
	}
}

func (l *Line) happens(chance float64) bool { return chance > 0 && l.rng.Float64() < chance }

// Put takes over p, and reports whether it survives.
func (l *Line) Put(now time.Duration, p *Packet) bool {
	if l.happens(l.cfg.Drop) || l.held >= maxHeld {
		p.Free()
		return false
	}
	if l.happens(l.cfg.Duplicate) {
		l.hold(now, p.Clone())
	}
	l.hold(now, p)
	return true
}

func (l *Line) hold(now time.Duration, p *Packet) {
	l.held += len(p.Data)
	if l.happens(l.cfg.Corrupt) && len(p.Data) >= roce.BTHLen {
		p.Corrupt, p.Bit = true, l.rng.IntN(8*(len(p.Data)-1))
		if p.Bit >= 8*unprotected {
			p.Bit += 8
		}
	}
	due := After(now, l.cfg.Delay)
	l.release(func(q *Packet) bool { return q.Due <= due }, due)
	if l.happens(l.cfg.Reorder) {
		// Counting a packet that is itself late keeps the list short.
		p.Due, p.overtakers = After(due, patience), 2+l.rng.IntN(maxOvertakers)
		l.late = append(l.late, p)
	} else {
		p.Due = due
		l.enqueue(p)
	}
	l.release(func(q *Packet) bool { q.overtakers--; return q.overtakers == 0 }, due)
}

// release queues the late packets that are ready, to leave by due.
func (l *Line) release(ready func(*Packet) bool, due time.Duration) {
	kept := l.late[:0]
	for _, p := range l.late {
		if ready(p) {
			p.Due = min(p.Due, due)
			l.enqueue(p)
		} else {
			kept = append(kept, p)
		}
	}
	clear(l.late[len(kept):])
	l.late = kept
}

func (l *Line) enqueue(p *Packet) {
	if l.head > len(l.queue)/2 {
		l.queue, l.head = slices.Delete(l.queue, 0, l.head), 0
	}
	l.queue = append(l.queue, p)
}

// Peek returns the packet that leaves next, due or not, or nil if there is none.
func (l *Line) Peek() *Packet {
	switch {
	case l.head < len(l.queue):
		return l.queue[l.head]
	case len(l.late) > 0:
		return l.late[0]
	}
	return nil
}

// Due returns when the next packet leaves, or Never.
func (l *Line) Due() time.Duration {
	if p := l.Peek(); p != nil {
		return p.Due
	}
	return Never
}

// Pop takes out the packet that Peek returns, and hands it to the caller.
func (l *Line) Pop() *Packet {
	p := l.Peek()
	if l.head < len(l.queue) {
		l.queue[l.head] = nil
		l.head++
	} else {
		l.late = slices.Delete(l.late, 0, 1)
	}
	l.held -= len(p.Data)
	return p
}

// Len returns the number of packets on the line.
func (l *Line) Len() int { return len(l.queue) - l.head + len(l.late) }
