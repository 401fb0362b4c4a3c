//go:build dropin

package main

import (
	"encoding/binary"
	"sync"

	"golang.org/x/sys/unix"
)

// A queue holds events until the program asks for them. Its descriptor, an
// eventfd in semaphore mode, holds a token for each. The C layer takes a token
// and then pops.
type queue[T any] struct {
	fd int
	// async says which of an object's two counts of delivered events is this queue's.
	async bool

	mu      sync.Mutex
	closed  bool
	entries []entry[T]
	next    int
}

type entry[T any] struct {
	about *object // nil for the port
	event T
}

var oneToken = binary.NativeEndian.AppendUint64(nil, 1)

// push never blocks. It reports whether anyone can still get the event.
func (q *queue[T]) push(about *object, event T) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed || exiting.Load() || about != nil && about.gone.Load() {
		return false
	}
	if q.next > len(q.entries)/2 {
		q.entries, q.next = q.entries[:copy(q.entries, q.entries[q.next:])], 0
	}
	q.entries = append(q.entries, entry[T]{about, event})
	_, _ = unix.Write(q.fd, oneToken) // fails only if the program closed the descriptor
	return true
}

// pop counts the event against its object, whose destruction waits for the acknowledgement.
// q is nil if another thread has just destroyed the channel.
func (q *queue[T]) pop() (about *object, event T, ok bool) {
	if q == nil {
		return nil, event, false
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.next == len(q.entries) {
		return nil, event, false
	}
	e := q.entries[q.next]
	q.entries[q.next] = entry[T]{}
	q.next++
	switch {
	case e.about == nil:
	case q.async:
		head(e.about.c).async_events++
	default:
		head(e.about.c).channel_events++
	}
	return e.about, e.event, true
}

// purge removes and returns the events about an object.
func (q *queue[T]) purge(about *object) (removed []T) {
	q.mu.Lock()
	defer q.mu.Unlock()
	kept := q.entries[:0]
	for _, e := range q.entries[q.next:] {
		if e.about != about {
			kept = append(kept, e)
			continue
		}
		removed = append(removed, e.event)
		if !q.closed {
			// If a reader has the token, it finds no event and waits again.
			_, _ = unix.Preadv2(q.fd, [][]byte{make([]byte, len(oneToken))}, -1, unix.RWF_NOWAIT)
		}
	}
	clear(q.entries[len(kept):])
	q.entries, q.next = kept, 0
	return removed
}

// close comes before the descriptor's, after which its number may be another file's.
func (q *queue[T]) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
}
