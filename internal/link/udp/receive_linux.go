package udp

import (
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/roce"
)

const (
	// A slot takes the largest GRO buffer. The odd size spreads the slots over
	// the sets of the cache.
	slots     = 16
	slotBytes = 1<<16 + 5*64
	// Above longBuffer bytes only longSlots are read at once, to stay in the cache.
	longBuffer = 16 << 10
	longSlots  = 4

	maxDelivery = 256 // packets
	maxErrors   = 256 // in one Poll
)

type receiver struct {
	mu   sync.Mutex
	want int // slots to read next

	// The sender of the last packet, and that packet's IPv4 ID.
	peer netip.AddrPort
	flow roce.Flow
	id   uint16

	from    link.Source
	packets [][]byte // not yet delivered, all of them from from

	buf      []byte
	messages [slots]message
	iovecs   [slots]unix.Iovec
	names    [slots]rawAddr
	controls [slots]controlBuffer
}

func (r *receiver) init(local netip.Addr) {
	r.want = 1
	r.from = link.Source{Kind: link.UDP, Local: local}
	r.packets = make([][]byte, 0, maxDelivery)
	r.buf = make([]byte, slots*slotBytes)
	for i := range slots {
		r.iovecs[i] = iovec(r.buf[i*slotBytes:][:slotBytes])
		r.arm(i)
	}
}

// arm makes a slot ready for the kernel, which overwrites its lengths.
func (r *receiver) arm(i int) { r.messages[i].set(&r.names[i], &r.iovecs[i], r.controls[i].b[:]) }

// Poll sends what was stalled, and hands one batch of packets and errors to the
// Receiver. It returns how many there were, counting dropped packets. Zero means
// that the socket is empty or that another call is reading it.
func (s *Socket) Poll(to Receiver) int {
	r := &s.rx
	if !r.mu.TryLock() {
		return 0
	}
	defer r.mu.Unlock()
	if s.Stalled() {
		s.resume()
	}
	n, errno := s.receive(r.messages[:r.want], 0)
	count, longest := 0, 0
	for i := range n {
		longest = max(longest, int(r.messages[i].n))
		count += r.split(i, to)
		r.arm(i)
	}
	r.deliver(to)

	switch {
	case n == 0:
		r.want = 1 // looking for a second packet would delay a lone one
	case longest > longBuffer:
		r.want = longSlots
	default:
		r.want = slots
	}
	if fromICMP(errno) {
		return max(1, s.drainErrors(to)) // packets may wait behind the error
	}
	if s.failed.Load() {
		count += s.drainErrors(to)
	}
	return count
}

// split checks the datagrams in a slot, queues them, and returns their number.
func (r *receiver) split(slot int, to Receiver) (count int) {
	m := &r.messages[slot]
	data := r.buf[slot*slotBytes:][:m.n]
	size, congested := len(data), false
	for control := r.controls[slot].b[:m.Controllen]; len(control) >= unix.SizeofCmsghdr; {
		level, typ, value, rest := nextControl(control)
		switch control = rest; {
		case level == unix.SOL_UDP && typ == unix.UDP_GRO && len(value) == 4:
			size = int(native.Uint32(value))
		case level == unix.SOL_IP && typ == unix.IP_TOS && len(value) >= 1:
			congested = value[0]&ecnMask == ecnMask
		case level == unix.SOL_IPV6 && typ == unix.IPV6_TCLASS && len(value) == 4:
			congested = native.Uint32(value)&ecnMask == ecnMask
		}
	}
	if size == 0 || m.Flags&unix.MSG_TRUNC != 0 {
		to.Dropped(link.Malformed, 1)
		return 1
	}

	if peer := r.names[slot].addrPort(); peer != r.peer || congested != r.from.Congested {
		r.deliver(to)
		r.peer, r.flow = peer, roce.NewFlow(peer, netip.AddrPortFrom(r.from.Local, roce.Port))
		r.from.Remote, r.from.Kin, r.from.Congested = peer.Addr(), peer.Port() == roce.Port, congested
	}
	// Our own kind starts each send at ID 0. Others count on.
	guess := r.id + 1
	if r.from.Kin {
		guess = 0
	}
	for ; len(data) > 0; count++ {
		datagram := data[:min(size, len(data))]
		data = data[len(datagram):]
		n := len(datagram) - roce.ICRCLen
		if n < roce.BTHLen || n%4 != 0 {
			to.Dropped(link.Malformed, 1)
		} else if id, ok := r.flow.Verify(datagram, guess); !ok {
			to.Dropped(link.BadICRC, 1)
		} else {
			r.id, guess = id, id
			if r.packets = append(r.packets, datagram[:n:n]); len(r.packets) == maxDelivery {
				r.deliver(to)
			}
		}
		guess++
	}
	return count
}

func (r *receiver) deliver(to Receiver) {
	if len(r.packets) > 0 {
		to.Deliver(&r.from, r.packets)
		r.packets = r.packets[:0]
	}
}

// drainErrors reads the error queue, and reports the hosts that have nothing on
// the port.
func (s *Socket) drainErrors(to Receiver) (count int) {
	r := &s.rx
	s.failed.Store(false)
	s.draining.Store(true)
	defer s.draining.Store(false)
	var last netip.AddrPort
	for ; count < maxErrors; count++ {
		if n, _ := s.receive(r.messages[:1], unix.MSG_ERRQUEUE); n == 0 {
			return count
		}
		peer, refused := r.names[0].addrPort(), false
		for control := r.controls[0].b[:r.messages[0].Controllen]; len(control) >= unix.SizeofCmsghdr; {
			level, typ, value, rest := nextControl(control)
			if control = rest; level == s.ipLevel() && typ == s.pick(unix.IP_RECVERR, unix.IPV6_RECVERR) && len(value) >= 4 {
				refused = unix.Errno(native.Uint32(value)) == unix.ECONNREFUSED
			}
		}
		r.arm(0)
		if refused && peer.Port() == roce.Port && peer != last {
			last = peer
			to.Unreachable(peer.Addr())
		}
	}
	s.failed.Store(true)
	return count
}
