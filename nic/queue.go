//go:build linux && (amd64 || arm64)

package nic

import (
	"errors"
	"fmt"
	"math/bits"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/nic/internal/abi"
)

var errRegionClosed = fmt.Errorf("a region or address handle of the request is %w", driver.ErrClosed)

// A poster is what every work queue needs to hand a chain of requests to the provider.
type poster struct {
	id    uint32
	depth int
	// limit names depth in errors.
	limit string

	mu   sync.Mutex
	c    uintptr // the QP or SRQ; 0 once closed
	post abi.Func
	args abi.Args
	bad  uintptr
	sges []abi.SGE
}

// gather appends a scatter/gather list to the batch's, and returns its address.
func (p *poster) gather(first *driver.Span, more []driver.Span) uintptr {
	start := len(p.sges)
	p.addSpan(first)
	for i := range more {
		p.addSpan(&more[i])
	}
	if start == len(p.sges) {
		return 0
	}
	return abi.Addr(&p.sges[start])
}

func (p *poster) addSpan(s *driver.Span) {
	if s.Len != 0 { // to a card, a length of 0 means 2 GiB
		p.sges = p.sges[:len(p.sges)+1]
		p.sges[len(p.sges)-1] = abi.SGE{Addr: s.Addr, Len: uint32(s.Len), Key: s.Key}
	}
}

// submit posts the n linked requests that lie stride bytes apart from first, and
// says how many the provider took.
func (p *poster) submit(a *adapter, first uintptr, n, stride int) (int, error) {
	p.bad = first
	err := abi.Status(p.args.Call(p.post, p.c, first, abi.Addr(&p.bad)))
	if err == nil {
		return n, nil
	}
	if taken := (p.bad - first) / uintptr(stride); taken < uintptr(n) {
		n = int(taken)
	} else {
		n = 0 // rxe clears the pointer when its doorbell fails
	}
	if errors.Is(err, syscall.ENOMEM) {
		return n, p.full()
	}
	return n, a.failed("a work request", err)
}

func (p *poster) full() error {
	return &driver.LimitError{Err: driver.ErrQueueFull, Name: p.limit, Limit: p.depth, Asked: p.depth + 1}
}

// A slot is an outstanding request.
type slot struct {
	id   uint64
	len  uint32
	kind driver.Kind
}

// A ring tracks a queue whose requests complete in order. A completion also
// retires the unsignalled requests before it.
type ring struct {
	poster
	slots      []slot
	head, tail uint32
	holds      driver.Holds
}

func (r *ring) init(d *device, c uintptr, post abi.Func, limit string, depth, sges int) {
	r.id, r.c, r.post, r.limit, r.depth = d.queueIDs.Add(1), c, post, limit, depth
	r.slots = make([]slot, 1<<bits.Len(uint(max(depth, 1)-1)))
	r.sges = make([]abi.SGE, 0, depth*max(sges, 1))
}

func (r *ring) at(seq uint32) *slot { return &r.slots[seq&uint32(len(r.slots)-1)] }

func (r *ring) room() int { return r.depth - int(r.tail-r.head) }

// advance records n accepted requests.
func (r *ring) advance(n int) {
	if r.tail += uint32(n); r.head == r.tail {
		r.holds.Clear()
	}
}

func (r *ring) retire(seq uint32, out *driver.Completion) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if seq-r.head >= r.tail-r.head {
		return false // from before a reset
	}
	s := r.at(seq)
	out.ID, out.Kind, out.Len = s.id, s.kind, int(s.len)
	r.head = seq + 1
	r.holds.Retire(r.head)
	r.advance(0)
	return true
}

// forget drops every outstanding request. It needs r.mu.
func (r *ring) forget() {
	r.head = r.tail
	r.holds.Clear()
}

// chainReceives fills wrs from receives until one is refused. track records a
// receive and returns its ticket.
func (p *poster) chainReceives(wrs []abi.RecvWR, receives []driver.Receive, maxSGEs int,
	track func(i int, r *driver.Receive) (uint32, bool),
) (int, error) {
	p.sges = p.sges[:0]
	for i := range receives {
		r := &receives[i]
		spans, err := driver.CheckReceive(maxSGEs, r)
		if err != nil {
			return i, err
		}
		if i == len(wrs) {
			return i, p.full()
		}
		ticket, ok := track(i, r)
		if !ok {
			return i, errRegionClosed
		}
		wrs[i] = abi.RecvWR{ID: workID(p.id, ticket), SGEs: p.gather(&r.Local, r.More), NumSGEs: int32(spans)}
		if i > 0 {
			wrs[i-1].Next = abi.Addr(&wrs[i])
		}
	}
	return len(receives), nil
}

// submitReceives posts wrs. refused is the error about the receive after them.
func (p *poster) submitReceives(a *adapter, wrs []abi.RecvWR, refused error) (int, error) {
	if len(wrs) == 0 {
		return 0, refused
	}
	n, err := p.submit(a, abi.Addr(&wrs[0]), len(wrs), abi.Sizeof[abi.RecvWR]())
	if err == nil {
		err = refused
	}
	return n, err
}
