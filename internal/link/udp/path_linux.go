package udp

import (
	"net/netip"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/roce"
)

const (
	// maxStalled bounds the batches that wait for room. Further ones are lost.
	maxStalled = 64
	// maxTries is how often a send must fail before its error is taken to be its
	// own, and maxInterruptions how often others' errors may delay it in one go.
	maxTries         = 4
	maxInterruptions = 64
)

type path struct {
	socket *Socket
	info   link.Info
	to     rawAddr
	flow   roce.Flow

	mu      sync.Mutex
	gso     bool
	batch   *batch // only while sending or stalled
	pending int    // length of the datagram that Next last returned, or 0
	damage  int    // one more than the bit of it to flip, or 0
	listed  bool   // in socket.stalled
}

func newPath(s *Socket, remote netip.Addr, mtu int) *path {
	return &path{
		socket: s,
		info:   link.Info{Kind: link.UDP, Local: s.addr, Remote: remote, MTU: mtu, Lossy: true},
		to:     rawAddrOf(remote, s.ifindex),
		flow:   roce.NewFlow(netip.AddrPortFrom(s.addr, roce.Port), netip.AddrPortFrom(remote, roce.Port)),
		gso:    s.gso,
	}
}

func (p *path) Info() *link.Info { return &p.info }

func (p *path) Begin() { p.mu.Lock() }

func (p *path) Next(n int, _ bool) []byte {
	if p.batch == nil {
		p.batch = p.socket.batches.get()
	}
	p.commit()
	b, size := p.batch, n+roce.ICRCLen
	if !b.joins(size) && !b.hasRoom() && !p.flush() {
		return nil
	}
	p.pending = size
	return b.buf[b.used : b.used+n : b.used+n]
}

func (p *path) Cancel() { p.pending, p.damage = 0, 0 }

// Corrupt flips a bit of the packet that Next last returned, once it has its ICRC.
func (p *path) Corrupt(bit int) bool {
	p.damage = bit + 1
	return true
}

func (p *path) End() {
	if p.batch != nil {
		p.commit()
		p.finish()
	}
	p.mu.Unlock()
}

func (p *path) commit() {
	if p.pending == 0 {
		return
	}
	b := p.batch
	datagram := b.buf[b.used : b.used+p.pending]
	p.flow.Seal(datagram, b.add(p.pending, p.gso))
	if bit := p.damage - 1; bit >= 0 {
		datagram[bit/8] ^= 1 << (bit % 8)
	}
	p.Cancel()
}

// finish sends the batch and gives it back, or leaves it for Poll to send.
func (p *path) finish() {
	if !p.flush() {
		if p.listed = p.listed || p.socket.stall(p); p.listed {
			return
		}
		p.batch.reset()
	}
	p.socket.batches.put(p.batch)
	p.batch = nil
}

// flush sends the batch. It reports false if some of it has to wait.
func (p *path) flush() bool {
	b, s := p.batch, p.socket
	tries, interruptions := 0, 0
	for b.head < b.tail {
		g := &b.groups[b.head]
		errno := p.send()
		switch {
		case errno == 0:
			tries, interruptions = 0, 0
			continue
		case errno == unix.EAGAIN:
			return false
		case (errno == unix.EINVAL || errno == unix.EIO) && g.count > 1 && !b.plain:
			b.plain = true
			continue
		case fromICMP(errno):
			// An ICMP error about any peer fails the socket's next send, unsent, and
			// so does each one that is still queued when another is read.
			s.noteFailure()
			if errno == unix.ECONNREFUSED || s.draining.Load() {
				if interruptions++; interruptions == maxInterruptions {
					return false
				}
				continue
			}
			if tries++; tries < maxTries {
				continue
			}
			if errno == unix.EMSGSIZE {
				s.paths.DeleteFunc(func(_ netip.Addr, q *path) bool { return q == p }) // its MTU is stale
			}
		}
		// A firewall, a full queue or a lost route: a loss like any other.
		b.head++
		tries = 0
	}
	b.reset()
	return true
}

// send makes one system call, and moves the batch past what it sent.
func (p *path) send() unix.Errno {
	b, s := p.batch, p.socket
	g := &b.groups[b.head]
	if !b.plain && (g.count > 1 || b.tail-b.head > 1) {
		n, errno := s.mmsg(unix.SYS_SENDMMSG, b.prepare(&p.to), 0)
		if b.head += n; n > 0 && b.head < b.tail {
			s.noteFailure() // sendmmsg has swallowed an error
		}
		return errno
	}

	datagram := b.buf[g.start:min(g.start+g.size, g.end)]
	if b.plain {
		g.closed = true
		// Alone, it will have ID 0. One that was corrupted must stay so.
		if _, ok := p.flow.Verify(datagram, 0); ok {
			p.flow.Seal(datagram, 0)
		}
	}
	if errno := s.sendto(datagram, &p.to); errno != 0 {
		return errno
	}
	if b.plain && g.count > 1 {
		p.gso = false // nothing else was wrong
	}
	g.start += len(datagram)
	if g.count--; g.count == 0 {
		b.head++
	}
	return 0
}

// fromICMP reports whether the kernel turns some ICMP message into errno.
func fromICMP(errno unix.Errno) bool {
	switch errno {
	case unix.ECONNREFUSED, unix.EHOSTUNREACH, unix.ENETUNREACH, unix.EHOSTDOWN, unix.ENONET,
		unix.EMSGSIZE, unix.ENOPROTOOPT, unix.EOPNOTSUPP, unix.EPROTO, unix.EACCES:
		return true
	}
	return false
}

func (s *Socket) noteFailure() {
	if !s.failed.Swap(true) {
		s.wake()
	}
}

// stalledPaths is a queue of the paths whose batch found the socket full.
type stalledPaths struct {
	mu    sync.Mutex
	n     atomic.Int32
	paths [maxStalled]*path
}

// Stalled reports whether packets wait for room in the socket's send buffer.
func (s *Socket) Stalled() bool { return s.stalled.n.Load() != 0 }

func (s *Socket) stall(p *path) bool {
	q := &s.stalled
	q.mu.Lock()
	n := q.n.Load()
	if n < maxStalled {
		q.paths[n] = p
		q.n.Add(1)
	}
	q.mu.Unlock()
	if n == 0 {
		s.wake()
	}
	return n < maxStalled
}

// resume sends for stalled paths, oldest first, until the socket is full again.
// Only the holder of the receiver's lock calls it.
func (s *Socket) resume() {
	q := &s.stalled
	for s.Stalled() {
		p := q.paths[0]
		if !p.mu.TryLock() {
			return
		}
		if p.batch != nil {
			p.finish()
		}
		done := p.batch == nil
		if done {
			p.listed = false
			q.mu.Lock()
			n := q.n.Add(-1)
			copy(q.paths[:n], q.paths[1:])
			q.paths[n] = nil
			q.mu.Unlock()
		}
		p.mu.Unlock()
		if !done {
			return
		}
		s.wake()
	}
}
