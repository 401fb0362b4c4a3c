package soft

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/roce"
)

// burstBytes is how much a QP sends before it lets others have the path.
const burstBytes = 1 << 20

// A burst is one QP's turn on a path. It locks the path at its first packet.
type burst struct {
	qp       *QP
	path     link.Path
	budget   int
	datagram bool
	begun    bool
	// blocked says that a packet found no room, or no budget.
	blocked bool
}

// packet writes a packet's headers and returns the place for its payload.
func (b *burst) packet(h *roce.Header, payload int) ([]byte, bool) {
	if b.budget <= 0 {
		b.blocked = true
		return nil, false
	}
	if !b.begun {
		b.path.Begin()
		b.begun = true
	}
	size := h.Size(payload)
	pkt := b.path.Next(size, b.datagram)
	if pkt == nil {
		b.blocked = true
		return nil, false
	}
	b.budget -= size
	b.qp.traffic.packetsSent++
	return h.Put(pkt, payload), true
}

// cancel withdraws the newest packet.
func (b *burst) cancel() {
	b.path.Cancel()
	b.qp.traffic.packetsSent--
}

// end sends the packets so far and unlocks the path. The burst may go on after it.
func (b *burst) end() {
	if b.begun {
		b.begun = false
		b.path.End()
	}
}

// A backlog is the QPs that wait for their turn on a path. Each path has its own
// line, so a peer that has stopped reading costs the others one try per poll.
type backlog struct {
	waiting atomic.Int32
	running sync.Mutex

	mu    sync.Mutex
	lines []*line
	spare []*line
}

type line struct {
	path link.Path
	qps  []*QP
	head int
	// stalledAt is when the path was first found full, or zero if it has moved since.
	stalledAt time.Duration
}

func (b *backlog) find(path link.Path) *line {
	for _, l := range b.lines {
		if l.path == path {
			return l
		}
	}
	return nil
}

// add puts q, whose lock the caller holds, at the end of a path's line.
func (b *backlog) add(q *QP, path link.Path) {
	if q.backlogged {
		return
	}
	q.backlogged = true
	b.mu.Lock()
	l := b.find(path)
	if l == nil {
		if n := len(b.spare); n > 0 {
			l, b.spare = b.spare[n-1], b.spare[:n-1]
		} else {
			l = new(line)
		}
		l.path, l.stalledAt = path, 0
		b.lines = append(b.lines, l)
	}
	if l.head > len(l.qps)/2 {
		l.qps, l.head = slices.Delete(l.qps, 0, l.head), 0
	}
	l.qps = append(l.qps, q)
	b.waiting.Add(1)
	b.mu.Unlock()
	q.watch()
	q.dev.wakeSleeper()
}

// stalledFor returns how long a path has had no room.
func (b *backlog) stalledFor(path link.Path, now time.Duration) time.Duration {
	b.mu.Lock()
	defer b.mu.Unlock()
	if l := b.find(path); l != nil && l.stalledAt != 0 {
		return now - l.stalledAt
	}
	return 0
}

// run gives the first QP of every line a turn, and reports whether any got on.
func (b *backlog) run(d *Device) (moved bool) {
	if b.waiting.Load() == 0 || !b.running.TryLock() {
		return false
	}
	defer b.running.Unlock()
	b.mu.Lock()
	defer b.mu.Unlock()
	for i := 0; i < len(b.lines); i++ {
		l := b.lines[i]
		q := l.qps[l.head]
		l.qps[l.head] = nil
		l.head++
		b.mu.Unlock()

		q.mu.Lock()
		before := q.traffic.packetsSent
		q.backlogged = false
		q.settle()
		sent, stuck := q.traffic.packetsSent != before, q.backlogged
		q.mu.Unlock()

		b.mu.Lock()
		b.waiting.Add(-1)
		if sent {
			l.stalledAt = 0
		} else if stuck && l.stalledAt == 0 {
			l.stalledAt = d.now()
		}
		moved = moved || sent || !stuck
		if l.head == len(l.qps) {
			l.path, l.qps, l.head = nil, l.qps[:0], 0
			b.lines, b.spare = slices.Delete(b.lines, i, i+1), append(b.spare, l)
			i--
		}
	}
	return moved
}
