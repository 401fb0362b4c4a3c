//go:build dropin

package main

// #include "abi.h"
import "C"

import (
	"sync"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// The batches are a queue's scratch space for turning a C list into one Post.
// They grow to the longest list seen, and then posting allocates nothing. When a
// slice grows, what points into its old array stays good.

type sendBatch struct {
	mu           sync.Mutex
	requests     []driver.Request
	spans        spans
	inline       []byte
	destinations []driver.Destination
	keys         []keyWork
}

type receiveBatch struct {
	mu       sync.Mutex
	post     func([]driver.Receive) (int, error)
	receives []driver.Receive
	spans    spans
}

// extend adds an element, which may hold an earlier batch's values.
func extend[T any](s *[]T) *T {
	if n := len(*s); n < cap(*s) {
		*s = (*s)[:n+1]
	} else {
		var zero T
		*s = append(*s, zero)
	}
	return &(*s)[len(*s)-1]
}

// maxSGEs is above any limit of the device's, and bounds the work on a bad count.
const maxSGEs = 1 << 10

func sgeList(list *C.struct_ibv_sge, n C.int) ([]C.struct_ibv_sge, error) {
	if n < 0 || n > maxSGEs || n > 0 && list == nil {
		return nil, driver.Invalid("num_sge is %d", n)
	}
	return unsafe.Slice(list, n), nil
}

type spans []driver.Span

func span(sge *C.struct_ibv_sge) driver.Span {
	return driver.Span{Addr: uint64(sge.addr), Len: int(sge.length), Key: uint32(sge.lkey)}
}

func (s *spans) convert(list []C.struct_ibv_sge) (first driver.Span, more []driver.Span) {
	if len(list) == 0 {
		return first, nil
	}
	start := len(*s)
	for i := 1; i < len(list); i++ {
		*s = append(*s, span(&list[i]))
	}
	return span(&list[0]), (*s)[start:]
}

//export vb_post_recv
func vb_post_recv(c unsafe.Pointer, wr *C.struct_ibv_recv_wr, bad **C.struct_ibv_recv_wr) C.int {
	var b *receiveBatch
	switch q := objectOf(c).value.(type) {
	case *queuePair:
		b = &q.receives
	case *sharedQueue:
		b = &q.receives
	}
	var refusal error
	b.mu.Lock()
	b.receives, b.spans = b.receives[:0], b.spans[:0]
	for w := wr; w != nil; w = w.next {
		var list []C.struct_ibv_sge
		if list, refusal = sgeList(w.sg_list, w.num_sge); refusal != nil {
			break
		}
		r := extend(&b.receives)
		r.ID = uint64(w.wr_id)
		r.Local, r.More = b.spans.convert(list)
	}
	n, err := b.post(b.receives)
	b.mu.Unlock()
	if err == nil {
		if err = refusal; err == nil {
			return 0
		}
	}
	for range n {
		wr = wr.next
	}
	*bad = wr
	return errno(err)
}

// A list that the ibv_wr_ interface built may configure keys.
//
//export vb_post_send
func vb_post_send(c *C.struct_ibv_qp, wr *C.struct_ibv_send_wr, bad **C.struct_ibv_send_wr, built C.int) C.int {
	qp := find[*queuePair](c)
	b := &qp.sends
	var refusal error
	b.mu.Lock()
	b.requests, b.spans, b.inline, b.destinations, b.keys = b.requests[:0], b.spans[:0], b.inline[:0], b.destinations[:0], b.keys[:0]
	for w := wr; w != nil; w = w.next {
		if refusal = qp.convert(extend(&b.requests), w, flag(built)); refusal != nil {
			b.requests = b.requests[:len(b.requests)-1]
			break
		}
	}
	n, err := 0, refusal
	if !flag(built) {
		n, err = qp.Post(b.requests)
	} else if refusal == nil {
		n, err = qp.PostAll(b.requests)
	}
	if err == nil {
		err = refusal
	}
	if err != nil {
		b.undoKeys(n)
	}
	b.mu.Unlock()
	if err == nil {
		return 0
	}
	for range n {
		wr = wr.next
	}
	*bad = wr
	return errno(err)
}

func (qp *queuePair) convert(r *driver.Request, w *C.struct_ibv_send_wr, built bool) error {
	b := &qp.sends
	*r = driver.Request{
		ID: uint64(w.wr_id), Op: driver.Opcode(w.opcode),
		Unsignaled: w.send_flags&C.IBV_SEND_SIGNALED == 0 && !qp.signalAll,
		Solicited:  w.send_flags&C.IBV_SEND_SOLICITED != 0, Fence: w.send_flags&C.IBV_SEND_FENCE != 0,
	}
	imm, inline := *as[uint32](&w.anon0), w.send_flags&C.IBV_SEND_INLINE != 0
	switch w.opcode {
	case C.IBV_WR_SEND:
	case C.IBV_WR_SEND_WITH_IMM:
		r.Imm = bigEndian(imm)
	case C.IBV_WR_SEND_WITH_INV:
		r.Remote.Key = imm
	case C.IBV_WR_RDMA_WRITE, C.IBV_WR_RDMA_WRITE_WITH_IMM, C.IBV_WR_RDMA_READ:
		rdma := as[C.vb_wr_rdma](&w.wr)
		r.Remote.Addr, r.Remote.Key = uint64(rdma.remote_addr), uint32(rdma.rkey)
		r.Imm, inline = pick(r.Op == driver.OpWriteImm, bigEndian(imm)), inline && r.Op != driver.OpRead
	case C.IBV_WR_ATOMIC_CMP_AND_SWP, C.IBV_WR_ATOMIC_FETCH_AND_ADD:
		a := as[C.vb_wr_atomic](&w.wr)
		r.Remote.Addr, r.Remote.Key, r.Value, inline = uint64(a.remote_addr), uint32(a.rkey), uint64(a.compare_add), false
		if r.Op == driver.OpCompareSwap {
			r.Compare, r.Value = r.Value, uint64(a.swap)
		}
	case C.IBV_WR_ATOMIC_WRITE:
		rdma := as[C.vb_wr_rdma](&w.wr)
		if !built || rdma.remote_addr%8 != 0 {
			return driver.Invalid("an atomic write needs ibv_wr_atomic_write and an aligned address")
		}
		r.Remote.Addr, r.Remote.Key = uint64(rdma.remote_addr), uint32(rdma.rkey)
	case C.IBV_WR_LOCAL_INV:
		r.Remote.Key = imm
		return nil
	case C.IBV_WR_BIND_MW:
		return b.bind(r, as[C.vb_wr_bind](&w.anon1))
	case C.IBV_WR_DRIVER1:
		if built {
			return b.configure(r, as[C.struct_vb_key_work](w.sg_list))
		}
		fallthrough
	default:
		return driver.Invalid("opcode %d is not supported", w.opcode)
	}

	if qp.datagram {
		ud := as[C.vb_wr_ud](&w.wr)
		var ah *addressHandle
		if r.Op == driver.OpSend || r.Op == driver.OpSendImm { // otherwise the union holds something else
			ah = find[*addressHandle](ud.ah)
		}
		if ah == nil {
			return driver.Invalid("a UD QP only sends, and needs an address handle")
		}
		r.To = extend(&b.destinations)
		*r.To = driver.Destination{AH: ah.AH, QPN: uint32(ud.remote_qpn), QKey: uint32(ud.remote_qkey)}
	}
	list, err := sgeList(w.sg_list, w.num_sge)
	if err == nil && inline {
		r.Inline, err = b.gather(list, qp.maxInline)
	} else {
		r.Local, r.More = b.spans.convert(list)
	}
	return err
}

// gather returns inline data, which needs no key.
func (b *sendBatch) gather(list []C.struct_ibv_sge, limit int) ([]byte, error) {
	start := len(b.inline)
	for i := range list {
		n := int(list[i].length)
		if total := len(b.inline) - start + n; total > limit {
			return nil, &driver.LimitError{Err: driver.ErrInlineTooLong, Name: "max_inline_data", Limit: limit, Asked: total}
		}
		if n == 0 {
			continue
		}
		if list[i].addr == 0 {
			return nil, driver.ErrBadMemory
		}
		data := memory(uintptr(list[i].addr), n)
		if len(list) == 1 {
			return data, nil
		}
		b.inline = append(b.inline, data...)
	}
	return b.inline[start:], nil
}

func (b *sendBatch) bind(r *driver.Request, w *C.vb_wr_bind) error {
	info := &w.bind_info
	window, mr := find[driver.MW](w.mw), find[*region](info.mr)
	if window == nil || mr == nil && info.length != 0 {
		return errStale
	}
	k := b.addKeyWork(r)
	k.KeyWork = driver.KeyWork{
		Window: window, NewKey: uint32(w.rkey),
		Access: driver.Access(info.mw_access_flags) & (driver.RemoteAccess | driver.ZeroBased),
	}
	if mr != nil {
		k.Region, k.Range = mr.MR, driver.Span{Addr: uint64(info.addr), Len: int(info.length), Key: mr.LKey()}
	}
	return nil
}
