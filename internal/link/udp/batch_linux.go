package udp

import (
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const (
	// The limits of one GSO send, on every kernel that has it.
	maxSegments   = 64
	maxGroupBytes = 65535 - 40 - 8

	// A batch is one system call. It is kept small enough to stay in the cache
	// between being filled and being sent.
	maxGroups  = 64
	batchBytes = 5 << 16
)

// A group is datagrams that leave in one send: all of one size, but for a
// shorter last one.
type group struct {
	start, end int // in the batch's buffer
	size       int
	count      int
	closed     bool
}

// A batch is the datagrams of one path that have yet to be sent.
type batch struct {
	groups     [maxGroups]group
	head, tail int // of the groups to send
	used       int // bytes of buf
	// plain says that the kernel refused GSO for this batch.
	plain bool
	buf   []byte

	messages [maxGroups]message
	iovecs   [maxGroups]unix.Iovec
	controls [maxGroups]segmentControl
}

// joins reports whether a datagram of n bytes can be part of the last group.
//
// Taking every datagram that fits gives the fewest sends. A long write is its
// first packet with the second, which is shorter, and then runs of the rest.
func (b *batch) joins(n int) bool {
	if b.head == b.tail {
		return false
	}
	g := &b.groups[b.tail-1]
	return !g.closed && n <= g.size && g.count < maxSegments && g.end-g.start+n <= maxGroupBytes
}

// hasRoom reports whether a new group could grow to its limit, so that the end
// of the buffer never cuts one in two.
func (b *batch) hasRoom() bool { return b.tail < maxGroups && b.used+maxGroupBytes <= len(b.buf) }

// add commits the n bytes after those in use, and returns their place in their
// group, which is their IPv4 ID.
func (b *batch) add(n int, gso bool) uint16 {
	if !b.joins(n) {
		b.groups[b.tail] = group{start: b.used, size: n}
		b.tail++
	}
	b.used += n
	g := &b.groups[b.tail-1]
	g.end, g.closed = b.used, n < g.size || !gso
	g.count++
	return uint16(g.count - 1)
}

// prepare returns a message for each unsent group.
func (b *batch) prepare(to *rawAddr) []message {
	groups := b.groups[b.head:b.tail]
	for i := range groups {
		g := &groups[i]
		var control []byte
		if g.count > 1 {
			control = b.controls[i].set(g.size)
		}
		b.iovecs[i] = iovec(b.buf[g.start:g.end])
		b.messages[i].set(to, &b.iovecs[i], control)
	}
	return b.messages[:len(groups)]
}

func (b *batch) reset() { b.head, b.tail, b.used, b.plain = 0, 0, 0, false }

// A batchPool lends batches to the paths that are sending. Unlike a sync.Pool it
// keeps them through collections.
type batchPool [16]atomic.Pointer[batch]

func (p *batchPool) get() *batch {
	for i := range p {
		if b := p[i].Load(); b != nil && p[i].CompareAndSwap(b, nil) {
			return b
		}
	}
	return &batch{buf: make([]byte, batchBytes)}
}

func (p *batchPool) put(b *batch) {
	for i := range p {
		if p[i].CompareAndSwap(nil, b) {
			return
		}
	}
}
