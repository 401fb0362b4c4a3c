//go:build linux && (amd64 || arm64)

package nic

import (
	"fmt"
	"math/bits"
	"runtime"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/nic/internal/abi"
)

var kindOf = [...]driver.Kind{
	driver.OpWrite: driver.KindWrite, driver.OpWriteImm: driver.KindWrite, driver.OpRead: driver.KindRead,
	driver.OpSend: driver.KindSend, driver.OpSendImm: driver.KindSend, driver.OpSendInvalidate: driver.KindSend,
	driver.OpCompareSwap: driver.KindCompareSwap, driver.OpFetchAdd: driver.KindFetchAdd,
	driver.OpLocalInvalidate: driver.KindLocalInvalidate, driver.OpBindWindow: driver.KindBindWindow,
}

func (q *qp) Post(requests []driver.Request) (int, error) {
	for i := range requests {
		if requests[i].Op == driver.OpBindWindow {
			// A bind names C objects, and changes the key in one of them.
			q.dev.life.Lock()
			defer q.dev.life.Unlock()
			break
		}
	}
	s := &q.send
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.c == 0 {
		return 0, driver.ErrClosed
	}
	if q.state < driver.StateRTS && len(requests) > 0 {
		return 0, fmt.Errorf("%w: a QP in %v cannot send", driver.ErrState, q.state)
	}
	posted := 0
	for {
		n, err := q.postChain(requests[posted:])
		if posted += n; err != nil || posted == len(requests) {
			runtime.KeepAlive(requests)
			return posted, err
		}
	}
}

// postChain posts requests in one call. It stops after a bind, since the next
// bind of that window must carry the key that this one gives it.
func (q *qp) postChain(requests []driver.Request) (n int, err error) {
	s := &q.send
	s.sges = s.sges[:0]
	var bound *driver.KeyWork
	for ; n < len(requests) && bound == nil; n++ {
		if err = q.encode(n, &requests[n]); err != nil {
			break
		}
		if n > 0 {
			q.sendWRs[n-1].Next = abi.Addr(&q.sendWRs[n])
		}
		if requests[n].Op == driver.OpBindWindow {
			bound = requests[n].Key
		}
	}
	if n > 0 {
		if taken, refused := s.submit(q.dev.adapter, abi.Addr(&q.sendWRs[0]), n, abi.Sizeof[abi.SendWR]()); refused != nil {
			n, err = taken, refused
		} else if bound != nil {
			q.bound(bound.Window.(*mw), bound.NewKey)
		}
	}
	s.advance(n)
	return n, err
}

// encode makes r the i-th request of the batch.
func (q *qp) encode(i int, r *driver.Request) error {
	spans, size, err := driver.CheckRequest(q.typ, &q.caps, r)
	if err != nil {
		return err
	}
	if err := q.dev.checkOp(r.Op, spans, size); err != nil {
		return err
	}
	s := &q.send
	if i == s.room() {
		return s.full()
	}
	seq := s.tail + uint32(i)
	if !s.holds.AddSpans(&r.Local, r.More, seq) {
		return errRegionClosed
	}
	wr := &q.sendWRs[i]
	*wr = abi.SendWR{
		ID: workID(s.id, seq), Opcode: uint32(r.Op), NumSGEs: int32(spans),
		Flags: uint32(bit(!r.Unsignaled)*abi.SendSignaled | bit(r.Fence)*abi.SendFence | bit(r.Solicited)*abi.SendSolicited),
	}
	if len(r.Inline) > 0 { // the provider copies it during the call
		wr.SGEs, wr.NumSGEs = s.gather(&driver.Span{Addr: mem.Addr(r.Inline), Len: len(r.Inline)}, nil), 1
		wr.Flags |= abi.SendInline
	} else {
		wr.SGEs = s.gather(&r.Local, r.More)
	}
	slot := s.at(seq)
	slot.id, slot.kind, slot.len = r.ID, kindOf[r.Op], 0

	switch r.Op {
	case driver.OpSendImm:
		wr.Imm = bits.ReverseBytes32(r.Imm)
	case driver.OpWrite, driver.OpWriteImm:
		wr.Addr, wr.Key, wr.Imm = r.Remote.Addr, r.Remote.Key, bits.ReverseBytes32(r.Imm)
	case driver.OpRead:
		wr.Addr, wr.Key, slot.len = r.Remote.Addr, r.Remote.Key, uint32(size)
	case driver.OpCompareSwap:
		a := wr.Atomic()
		a.Addr, a.Key, a.CompareOrAdd, a.Swap, slot.len = r.Remote.Addr, r.Remote.Key, r.Compare, r.Value, 8
	case driver.OpFetchAdd:
		a := wr.Atomic()
		a.Addr, a.Key, a.CompareOrAdd, slot.len = r.Remote.Addr, r.Remote.Key, r.Value, 8
	case driver.OpSendInvalidate:
		wr.Imm = r.Remote.Key
	case driver.OpLocalInvalidate:
		wr.Imm = r.Remote.Key
		q.invalidated(r.Remote.Key)
	case driver.OpBindWindow:
		return q.encodeBind(wr, r.Key, seq)
	}
	if q.typ == driver.UD {
		return q.encodeDestination(wr.Datagram(), r.To, seq)
	}
	return nil
}

// checkOp refuses what the device cannot do. Providers differ in whether they
// refuse it, fail it later or do something else.
func (a *adapter) checkOp(op driver.Opcode, spans, size int) error {
	switch op {
	case driver.OpConfigureKey:
		return a.unsupported("indirect keys")
	case driver.OpCompareSwap, driver.OpFetchAdd:
		if !a.attrs.Features.Atomics {
			return a.unsupported("atomics")
		}
	case driver.OpSendImm, driver.OpWriteImm:
		if a.iWARP() {
			return a.unsupported("immediate data")
		}
	case driver.OpRead:
		if most := max(a.readSGEs, 1); spans > most {
			return &driver.LimitError{Err: driver.ErrTooManySGEs, Name: "the device's SGE count for reads", Limit: most, Asked: spans}
		}
	}
	if most := a.attrs.Limits.MessageSize; size > most {
		return driver.CheckLimit("Limits.MessageSize", most, size)
	}
	return nil
}

func (q *qp) encodeDestination(wr *abi.DatagramWR, to *driver.Destination, seq uint32) error {
	h, _ := to.AH.(*ah)
	if h == nil || h.pd != q.pd {
		return driver.Invalid("the address handle belongs to another PD")
	}
	if !q.send.holds.Add(&h.uses, seq) {
		return errRegionClosed
	}
	wr.AH, wr.QPN, wr.QKey = h.c, to.QPN, to.QKey
	return nil
}

// encodeBind serves both types: a provider's ibv_bind_mw posts this same
// request, but would not let the caller choose the key.
func (q *qp) encodeBind(wr *abi.SendWR, k *driver.KeyWork, seq uint32) error {
	w, _ := k.Window.(*mw)
	m, _ := k.Region.(*mr)
	switch {
	case w == nil || w.dev != q.dev || k.Region != nil && (m == nil || m.dev != q.dev):
		return driver.Invalid("the window or region belongs to another device")
	case w.dead.Load():
		return fmt.Errorf("the window is %w", driver.ErrClosed)
	case m == nil && k.Range.Len != 0:
		return driver.Invalid("a bind needs a region")
	case m != nil && m.dead.Load() || !q.send.holds.Add(k.Range.Mem, seq):
		return errRegionClosed
	}
	// Providers read the region even to unbind.
	q.noRegion = abi.MR{Context: abi.Addr(q.dev.ctx), PD: q.pd.c}
	wr.Region = abi.Addr(&q.noRegion)
	if m != nil {
		wr.Region = m.reg.Load().c
	}
	wr.Window, wr.NewKey = abi.Addr(w.c), k.NewKey
	wr.BindAddr, wr.BindLen, wr.BindAccess = k.Range.Addr, uint64(k.Range.Len), uint32(k.Access)
	return nil
}

func (q *qp) PostRecv(receives []driver.Receive) (int, error) {
	r := &q.recv
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.c == 0:
		return 0, driver.ErrClosed
	case q.srq != nil:
		return 0, driver.Invalid("the QP takes its receives from an SRQ")
	case q.state == driver.StateReset && len(receives) > 0:
		return 0, fmt.Errorf("%w: a QP in %v cannot receive", driver.ErrState, q.state)
	}
	n, err := r.chainReceives(q.recvWRs[:r.room()], receives, q.caps.RecvSGEs, func(i int, rc *driver.Receive) (uint32, bool) {
		seq := r.tail + uint32(i)
		*r.at(seq) = slot{id: rc.ID, kind: driver.KindReceive}
		return seq, r.holds.AddSpans(&rc.Local, rc.More, seq)
	})
	n, err = r.submitReceives(q.dev.adapter, q.recvWRs[:n], err)
	r.advance(n)
	return n, err
}
