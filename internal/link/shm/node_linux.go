package shm

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/events"
)

// maxCallers bounds the connections that have yet to say who they are.
const maxCallers = 64

// ErrGone says that no device has the number that was asked for.
var ErrGone = errors.New("the device is gone")

// Config is what a Node needs.
type Config struct {
	// Events is where the node waits. Its Wait admits and buries peers.
	Events *events.Set
	// Forwarded takes the packets that peers passed to Peer.Forward.
	Forwarded func(*link.Source, [][]byte)
	// Lost is called when a peer is gone, after the Handler's PeerLost.
	Lost func()
	Log  *slog.Logger
}

// A Node is a device among the other devices of its user.
type Node struct {
	*Rings
	*Names
	events    *events.Set
	afterLoss func()
	log       *slog.Logger

	// serving is held while peers are admitted or buried, which calls the Handler.
	serving   sync.Mutex
	door      int // the listening socket
	doorWatch *events.Watch
	doorRetry *time.Timer
	callers   []*conn

	mu     sync.Mutex
	peers  []*Peer // oldest first; of those with one number, all but the last are gone
	lastID uint64
	closed bool
}

// Open takes the lowest free device number and listens under it.
func Open(cfg Config) (*Node, error) {
	names, err := newNames()
	if err != nil {
		return nil, err
	}
	n := &Node{Rings: NewRings(cfg.Events.Nudge), Names: names, events: cfg.Events, afterLoss: cfg.Lost, log: cfg.Log, lastID: selfPeer}
	n.forwarded = cfg.Forwarded
	n.serving.Lock()
	defer n.serving.Unlock()
	if err := n.listen(); err != nil {
		closeFile(n.door)
		names.releaseAll()
		return nil, err
	}
	return n, nil
}

func (n *Node) doorName(number int) string { return n.markName("device", number) }

func (n *Node) listen() (err error) {
	for ; ; n.number++ {
		if n.number == MaxDevices {
			return fmt.Errorf("this user has %d devices open, which is the limit", MaxDevices)
		}
		if n.door, err = bindSocket(unix.SOCK_SEQPACKET, n.doorName(n.number)); !errors.Is(err, link.ErrInUse) {
			break
		}
	}
	if err != nil {
		return err
	}
	if err = unix.Listen(n.door, 2*MaxDevices); err != nil {
		return os.NewSyscallError("listen", err)
	}
	n.doorWatch, err = n.events.AddOnce(n.door, func() { n.serve(n.answerDoor) })
	return err
}

// Number is the device's number, by which other devices reach it.
func (n *Node) Number() int { return n.number }

// serve runs f as the only one that admits and buries, unless the node is closed.
func (n *Node) serve(f func()) {
	n.serving.Lock()
	defer n.serving.Unlock()
	if n.door >= 0 {
		f()
	}
}

// Reach returns the device with a number. It may send to it at once.
func (n *Node) Reach(number int) (*Peer, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return nil, ErrClosed
	}
	for _, p := range slices.Backward(n.peers) {
		if p.number == number {
			if !p.out.hungUp() {
				return p, nil
			}
			p.cut() // the number may have a new owner by now
			break
		}
	}
	out, err := dial(n.doorName(number))
	var p *Peer
	if err == nil {
		p, err = n.newPeer(number, out)
	}
	switch {
	case errors.Is(err, unix.ECONNREFUSED), errors.Is(err, unix.ECONNRESET), errors.Is(err, unix.EPIPE):
		return nil, ErrGone
	case err != nil:
		return nil, fmt.Errorf("opening a shared-memory channel: %w", err)
	}
	n.peers = append(n.peers, p)
	return p, nil
}

func (n *Node) answerDoor() {
	if n.accept(maxCallers) {
		n.doorWatch.Rearm()
	} else {
		n.doorRetry = time.AfterFunc(50*time.Millisecond, n.doorWatch.Rearm)
	}
}

// accept takes up to limit connections. It reports false if resources ran out.
func (n *Node) accept(limit int) bool {
	for range limit {
		fd, _, err := unix.Accept4(n.door, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
		if errors.Is(err, unix.EAGAIN) {
			break
		} else if err != nil {
			n.log.Warn("cannot accept a shared-memory peer", "err", err)
			return false
		}
		c, err := newConn(fd)
		if err != nil {
			n.log.Warn("refused a shared-memory peer", "err", err)
			continue
		}
		if len(n.callers) == maxCallers {
			n.callers[0].close()
			n.callers = slices.Delete(n.callers, 0, 1)
		}
		n.callers = append(n.callers, c)
		if c.watchWith(n.events, func() { n.serve(func() { n.greet(c) }) }) != nil {
			c.cut()
		}
		n.greet(c)
	}
	return true
}

// greet admits a caller whose hello has come.
func (n *Node) greet(c *conn) {
	i := slices.Index(n.callers, c)
	if i < 0 {
		return
	}
	m, file, err := c.receive()
	if errors.Is(err, unix.EAGAIN) {
		return
	}
	n.callers = slices.Delete(n.callers, i, i+1)
	var ring *ring
	if err == nil {
		ring, err = n.helloRing(m, file)
		closeFile(file)
	}
	if err == nil {
		err = n.admit(c, int(m.arg), ring)
	}
	if err != nil {
		n.log.Warn("refused a shared-memory peer", "pid", c.pid, "err", err)
		c.close()
		if ring != nil {
			retireRing(ring)
		}
	}
}

func (n *Node) helloRing(m message, file int) (*ring, error) {
	if m.op != opHello || m.arg >= MaxDevices || int(m.arg) == n.number {
		return nil, errBadMessage
	}
	if size, _, err := inspect(file); err != nil || size != ringBytes {
		return nil, errUnsafeFile
	}
	return mapRing(file)
}

// admit starts to read a caller's ring. The caller's number is believed because
// the same process answers when it is called back.
func (n *Node) admit(c *conn, number int, ring *ring) error {
	p, err := (*Peer)(nil), ErrGone
	if !c.hungUp() {
		p, err = n.Reach(number)
	}
	switch {
	case errors.Is(err, ErrGone), err == nil && c.hungUp():
		n.readLastWords(c, number, ring)
		return nil
	case err != nil:
		return err
	case p.out.pid != c.pid || p.in.Load() != nil:
		return fmt.Errorf("it is not device %d, or has a channel already", number)
	}
	in := n.newInbound(c, ring, p.id)
	if err := c.watchWith(n.events, func() { p.serveInbound(in) }); err != nil {
		return err
	}
	p.in.Store(in)
	n.add(&in.reader)
	return nil
}

// readLastWords delivers the packets of a caller that has left already.
func (n *Node) readLastWords(c *conn, number int, ring *ring) {
	var id uint64
	n.mu.Lock()
	for _, p := range n.peers {
		if p.number == number && p.out.pid == c.pid && p.in.Load() == nil && id == 0 {
			id = p.id
		}
	}
	known := id != 0
	if !known {
		n.lastID++
		id = n.lastID
	}
	n.mu.Unlock()
	in := n.newInbound(c, ring, id)
	in.drain()
	in.close()
	if !known {
		n.handler.PeerLost(id)
	}
}

// bury delivers what a peer left, releases all that it held and reports it lost.
func (n *Node) bury(p *Peer) {
	n.mu.Lock()
	known := slices.Contains(n.peers, p)
	n.mu.Unlock()
	if !known {
		return
	}
	p.cut()
	if p.in.Load() == nil {
		// Its ring may still be waiting at the door.
		n.accept(2 * MaxDevices)
		for _, c := range slices.Clone(n.callers) {
			n.greet(c)
		}
	}
	if in := p.in.Load(); in != nil {
		in.drain()
	}
	n.mu.Lock()
	n.peers = slices.DeleteFunc(n.peers, func(o *Peer) bool { return o == p })
	n.mu.Unlock()
	p.close()
	n.log.Debug("lost a shared-memory peer", "pid", p.out.pid, "peer", p.id)
	n.handler.PeerLost(p.id)
	n.afterLoss()
}

// Close ends every channel and gives up every name. Peers still get the packets
// that were sent to them. It must not be called from the Handler.
func (n *Node) Close() {
	n.serve(func() {
		n.mu.Lock()
		peers := n.peers
		n.peers, n.closed = nil, true
		n.mu.Unlock()

		n.doorWatch.Remove()
		if n.doorRetry != nil {
			n.doorRetry.Stop()
		}
		_ = unix.Shutdown(n.door, unix.SHUT_RDWR)
		n.releaseAll()
		for _, c := range n.callers {
			c.close()
		}
		for _, p := range peers {
			p.lender.Revoke()
			p.close()
		}
		n.Rings.Close()
		// The number goes last, so that its next owner inherits nothing.
		closeFile(n.door)
		n.door = -1
	})
}
