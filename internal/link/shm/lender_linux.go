package shm

import (
	"bytes"
	"errors"
	"os"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mem"
)

const (
	// maxSegments is how many segments one peer may have another map.
	maxSegments = 1024
	// revokePatience is how long a peer that can run may take to finish a copy.
	revokePatience = 2 * time.Second
)

// A grantRecord opens a segment whose memfd went over the socket before it.
type grantRecord struct {
	segment, epoch      uint64
	addr, length        uint64
	qpn, key            uint32
	read, write, atomic uint8
	_                   [5]byte
}

const grantBytes = 48

// A lender is the owner's side of the one-copy path to one peer.
//
// The peer counts itself into ring.busy and then checks ring.epoch; Revoke
// advances the epoch and then waits for busy to be zero. No grant is made
// meanwhile, so the count cannot be kept up by new copies.
type lender struct {
	peer *Peer
	// granted says that a grant of the present epoch may be in use.
	granted atomic.Bool

	mu        sync.Mutex // taken before the writer's
	epoch     uint64
	segments  map[*mem.Segment]uint64
	lastID    uint64
	forgotten []uint64 // IDs that the socket had no room for yet
	retry     *time.Timer
	refusing  bool // no more grants
}

// Offer implements link.Sharer.
func (l *lender) Offer(qpn uint32, terms link.Terms, seg *mem.Segment) {
	l.mu.Lock()
	defer l.mu.Unlock()
	id := l.introduce(seg)
	if id == 0 {
		return
	}
	w := &l.peer.writer
	w.mu.Lock()
	defer w.end()
	if b := w.next(grantBytes, kindGrant); b != nil {
		l.granted.Store(true)
		*mem.As[grantRecord](b) = grantRecord{
			segment: id, epoch: l.epoch, addr: terms.Addr, length: terms.Len, qpn: qpn, key: terms.Key,
			read: flag(terms.Read), write: flag(terms.Write), atomic: flag(terms.Atomic),
		}
	}
}

// introduce returns the peer's ID for seg, or zero if it cannot have it.
func (l *lender) introduce(seg *mem.Segment) uint64 {
	if l.refusing || seg.FD < 0 {
		return 0
	}
	if id, ok := l.segments[seg]; ok {
		return id
	}
	if len(l.segments)+len(l.forgotten) >= maxSegments || l.peer.out.send(message{op: opSegment, arg: l.lastID + 1}, seg.FD) != nil {
		return 0
	}
	if l.segments == nil {
		l.segments = map[*mem.Segment]uint64{}
	}
	l.lastID++
	l.segments[seg] = l.lastID
	seg.AddHolder(l)
	return l.lastID
}

// Revoke implements link.Sharer and mem.Holder.
func (l *lender) Revoke() {
	if l.granted.Load() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.revoke()
	}
}

func (l *lender) revoke() {
	if !l.granted.Load() {
		return
	}
	// Cleared last, so that a concurrent Revoke waits too.
	defer l.granted.Store(false)
	ring := l.peer.writer.ring
	l.epoch++
	ring.epoch.Store(l.epoch)
	for start := time.Now(); ring.busy.Load() != 0; {
		waited := time.Since(start)
		if waited < 100*time.Microsecond {
			runtime.Gosched()
			continue
		}
		if l.peerHalted() {
			return
		}
		if waited > revokePatience {
			l.peer.node.log.Warn("a peer did not finish a copy in time, and gets no more direct access", "pid", l.peer.out.pid)
			l.refusing = true
			return
		}
		time.Sleep(200 * time.Microsecond)
	}
}

// peerHalted reports whether the peer is stopped or dead, so that it is no use waiting.
func (l *lender) peerHalted() bool {
	out := l.peer.out
	stat, err := os.ReadFile("/proc/" + strconv.Itoa(int(out.pid)) + "/stat")
	i := bytes.LastIndexByte(stat, ')') + 2 // the state follows the name
	if err != nil || i >= len(stat) || stat[i] == 'Z' || stat[i] == 'X' {
		return out.hungUp()
	}
	return stat[i] == 'T' || stat[i] == 't'
}

// Forget implements mem.Holder.
func (l *lender) Forget(seg *mem.Segment) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if id, ok := l.segments[seg]; ok {
		delete(l.segments, seg)
		seg.RemoveHolder(l)
		l.forgotten = append(l.forgotten, id)
		l.sendForgotten()
	}
}

func (l *lender) sendForgotten() {
	for len(l.forgotten) > 0 && !errors.Is(l.peer.out.send(message{op: opForget, arg: l.forgotten[0]}, -1), unix.EAGAIN) {
		l.forgotten = l.forgotten[1:]
	}
	if len(l.forgotten) > 0 && l.retry == nil {
		l.retry = time.AfterFunc(20*time.Millisecond, func() {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.retry = nil
			l.sendForgotten()
		})
	}
}

func (l *lender) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.revoke()
	for seg := range l.segments {
		seg.RemoveHolder(l)
	}
	if l.retry != nil {
		l.retry.Stop()
	}
	l.refusing, l.segments, l.forgotten = true, nil, nil
}
