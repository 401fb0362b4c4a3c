package soft

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// The Tag of a WQE's slot is the kind of its completion, plus tagMore on every
// WQE of a request but the last.
const tagMore = 1 << 8

var operations = [...]struct {
	wqe  mlx5.Opcode
	kind driver.Kind
}{
	driver.OpWrite:           {mlx5.OpWrite, driver.KindWrite},
	driver.OpWriteImm:        {mlx5.OpWriteImm, driver.KindWrite},
	driver.OpAtomicWrite:     {mlx5.OpWrite, driver.KindAtomicWrite}, // the responder stores 8 bytes at once
	driver.OpSend:            {mlx5.OpSend, driver.KindSend},
	driver.OpSendImm:         {mlx5.OpSendImm, driver.KindSend},
	driver.OpSendInvalidate:  {mlx5.OpSendInvalidate, driver.KindSend},
	driver.OpRead:            {mlx5.OpRead, driver.KindRead},
	driver.OpCompareSwap:     {mlx5.OpCompareSwap, driver.KindCompareSwap},
	driver.OpFetchAdd:        {mlx5.OpFetchAdd, driver.KindFetchAdd},
	driver.OpLocalInvalidate: {mlx5.OpUMR, driver.KindLocalInvalidate},
	driver.OpBindWindow:      {mlx5.OpUMR, driver.KindBindWindow},
	driver.OpConfigureKey:    {mlx5.OpUMR, driver.KindConfigureKey},
}

var errRegionClosed = fmt.Errorf("the request's region is %w", driver.ErrClosed)

// Post implements driver.QP. It writes the requests into the send ring, rings
// the doorbell once, and executes as many as it can.
func (q *QP) Post(requests []driver.Request) (int, error) { return q.post(requests, false) }

// PostAll is Post, except that it accepts all of the requests or none.
func (q *QP) PostAll(requests []driver.Request) (int, error) { return q.post(requests, true) }

func (q *QP) post(requests []driver.Request, whole bool) (n int, err error) {
	if len(requests) == 0 {
		return 0, nil
	}
	q.mu.Lock()
	if q.attrs.State < driver.StateRTS {
		err = q.wrongState("send")
	} else if q.sender == nil {
		err = q.attachSender()
	}
	if err != nil {
		q.mu.Unlock()
		return 0, err
	}
	s := q.sender
	polled := receipt(q.sendPolled.Load())
	s.sq.FreeTo(polled.blocks())
	room := q.caps.SendDepth - int(q.sendPosted-polled.requests())
	if fitting := requests[:max(0, min(len(requests), room))]; !whole || len(requests) == 1 {
		switch requests[0].Op {
		case driver.OpSend, driver.OpSendImm:
			n = q.sendExpress(s, fitting)
		case driver.OpWrite:
			n = q.writeExpress(s, fitting)
		}
	}
	if n < len(requests) {
		n, err = q.encodeFrom(n, requests, room, whole)
	}
	// This comes first, since a failure gives a pooled QP's sender to another QP.
	if err != nil && s.tail == s.sq.PI {
		s.holds.Clear()
	}
	if n > 0 {
		s.sq.Doorbell()
		q.sendPI = s.sq.PI
		q.traffic.requests += uint64(n)
		q.traffic.doorbells++
		if q.attrs.State >= driver.StateSQE {
			q.flushSends()
		}
		q.settle()
	}
	if q.pooled && q.sender != nil {
		s.use.seen = true
		q.watch()
	}
	q.mu.Unlock()
	return n, err
}

// encodeFrom writes the WQEs of requests from number n on, and returns the number
// of the first that it refused. If whole is set, a refusal takes them all back.
func (q *QP) encodeFrom(n int, requests []driver.Request, room int, whole bool) (int, error) {
	s, first := q.sender, n
	var before mlx5.SendQueue
	if whole {
		before = s.sq
	}
	for ; n < len(requests); n++ {
		if err := q.encode(s, &requests[n], n < room); err != nil {
			if whole {
				s.sq, q.sendPosted, n = before, q.sendPosted-uint32(n-first), first
			}
			return n, err
		}
		q.sendPosted++
	}
	return n, nil
}

func flagsOf(r *driver.Request) (flags mlx5.Flags) {
	if !r.Unsignaled {
		flags |= mlx5.CQEAlways
	}
	if r.Solicited {
		flags |= mlx5.Solicited
	}
	if r.Fence {
		flags |= mlx5.FenceReads
	}
	return flags
}

func (q *QP) wrongState(what string) error {
	if q.closed {
		return driver.ErrClosed
	}
	return fmt.Errorf("%w: cannot %s in state %v", driver.ErrState, what, q.attrs.State)
}

func queueFull(name string, depth int) error {
	return &driver.LimitError{Err: driver.ErrQueueFull, Name: name, Limit: depth, Asked: depth + 1}
}

func (s *sender) ringFull(blocks int) error {
	size := int(s.sq.Ring.Size / mlx5.BlockSize)
	return &driver.LimitError{
		Err: driver.ErrQueueFull, Name: "the send ring, in 64-byte blocks,",
		Limit: size, Asked: size - int(s.sq.Available) + blocks,
	}
}

func (q *QP) encode(s *sender, r *driver.Request, room bool) error {
	spans, length, err := driver.CheckRequest(q.typ, &q.caps, r)
	if err != nil {
		return err
	}
	if length > limits.MessageSize { // a data segment has 31 bits for its length
		return driver.CheckLimit("Limits.MessageSize", limits.MessageSize, length)
	}
	if !room {
		return queueFull("SendDepth", q.caps.SendDepth)
	}
	op, flags := operations[r.Op], flagsOf(r)
	if op.wqe == mlx5.OpUMR {
		return q.encodeKeyWork(s, r, flags, op.kind)
	}

	head := 1 // octowords before the data
	var av mlx5.AV
	switch {
	case q.typ == driver.UD:
		if av, err = q.addressVector(r.To); err != nil {
			return err
		}
		head += mlx5.AVOctowords
	case op.wqe.IsAtomic():
		head += 2
	case op.wqe.HasRemote():
		head++
	}
	size := head + spans
	if len(r.Inline) > 0 {
		size = head + mlx5.InlineOctowords(len(r.Inline))
	}
	w, err := s.sq.Reserve(size, &s.scratch)
	if err != nil {
		return s.ringFull(mlx5.Blocks(size))
	}
	if data := w[head*mlx5.Octoword:]; len(r.Inline) > 0 {
		mlx5.PutInline(data, r.Inline)
	} else if s.holds.AddSpans(&r.Local, r.More, q.sendPosted) {
		putSpans(data, &r.Local, r.More)
	} else {
		return errRegionClosed
	}
	if q.typ == driver.UD {
		av.Put(w[mlx5.Octoword:])
	} else if head > 1 {
		mlx5.PutRemote(w[mlx5.Octoword:], r.Remote.Addr, r.Remote.Key)
		if head > 2 {
			mlx5.PutAtomic(w[2*mlx5.Octoword:], r.Value, r.Compare)
		}
	}
	var imm uint32
	switch r.Op {
	case driver.OpSendImm, driver.OpWriteImm:
		imm = r.Imm
	case driver.OpSendInvalidate:
		imm = r.Remote.Key
	}
	s.sq.Commit(w, op.wqe, flags, imm, r.ID).Tag = uint32(op.kind)
	return nil
}

// putSpans writes the spans that are not empty as data segments, and returns what is left of b.
func putSpans(b []byte, first *driver.Span, more []driver.Span) []byte {
	b = putSpan(b, first)
	for i := range more {
		b = putSpan(b, &more[i])
	}
	return b
}

func putSpan(b []byte, s *driver.Span) []byte {
	if s.Len == 0 {
		return b
	}
	sgeOf(s).Put(b)
	return b[mlx5.Octoword:]
}

func sgeOf(s *driver.Span) mlx5.SGE { return mlx5.SGE{Addr: s.Addr, Len: uint32(s.Len), Key: s.Key} }

func (q *QP) addressVector(to *driver.Destination) (mlx5.AV, error) {
	h, _ := to.AH.(*AH)
	switch {
	case h == nil || h.pd != q.pd:
		return mlx5.AV{}, driver.Invalid("the address handle belongs to another PD")
	case h.closed.Load():
		return mlx5.AV{}, fmt.Errorf("the address handle is %w", driver.ErrClosed)
	}
	av := h.av
	av.QPN, av.QKey = to.QPN&0xffffff, to.QKey
	return av, nil
}

// encodeKeyWork writes a UMR and the SET_PSVs behind it: all of them, or none.
func (q *QP) encodeKeyWork(s *sender, r *driver.Request, flags mlx5.Flags, kind driver.Kind) error {
	var (
		own   mlx5.UMR
		entry [1]mlx5.SGE
		psvs  []mlx5.SetPSV
	)
	umr := &own
	switch r.Op {
	case driver.OpLocalInvalidate:
		own = mlx5.InvalidateUMR(r.Remote.Key)
	case driver.OpBindWindow:
		bind, err := q.windowBind(r.Key)
		if err != nil {
			return err
		}
		mlx5.BindUMR(&own, bind, &entry)
	default:
		umr, psvs = r.Key.UMR, r.Key.PSVs
	}
	blocks := len(psvs)
	if umr != nil {
		if err := umr.Validate(); err != nil {
			return fmt.Errorf("%w: %w", driver.ErrInvalid, err)
		}
		blocks += mlx5.Blocks(umr.Octowords())
	}
	if blocks == 0 {
		return driver.Invalid("the request configures nothing")
	}
	if blocks > int(s.sq.Available) {
		return s.ringFull(blocks)
	}
	if r.Op != driver.OpLocalInvalidate && !s.holds.Add(r.Key.Range.Mem, q.sendPosted) {
		return errRegionClosed
	}

	// flagsFor keeps the completion for the WQE that has none left behind it.
	flagsFor := func(left int) (mlx5.Flags, uint32) {
		if left > 0 {
			return flags &^ mlx5.CQEAlways, uint32(kind) | tagMore
		}
		return flags, uint32(kind)
	}
	before := s.sq
	var err error
	var slot *mlx5.Slot
	if umr != nil {
		f, tag := flagsFor(len(psvs))
		if slot, err = s.sq.PostUMR(umr, f, r.ID, &s.scratch); err == nil {
			slot.Tag = tag
		}
	}
	for i := 0; i < len(psvs) && err == nil; i++ {
		f, tag := flagsFor(len(psvs) - i - 1)
		if slot, err = s.sq.PostSetPSV(psvs[i], f, r.ID, &s.scratch); err == nil {
			slot.Tag = tag
		}
	}
	if err != nil {
		s.sq = before
		if errors.Is(err, mlx5.ErrTooBig) {
			return fmt.Errorf("%w: %w", driver.ErrTooManySGEs, err)
		}
		return fmt.Errorf("%w: %w", driver.ErrInvalid, err)
	}
	return nil
}

func (q *QP) windowBind(k *driver.KeyWork) (mlx5.Bind, error) {
	w, _ := k.Window.(*MW)
	switch {
	case w == nil || w.pd.dev != q.dev:
		return mlx5.Bind{}, driver.Invalid("the window belongs to another device")
	case w.closed.Load():
		return mlx5.Bind{}, fmt.Errorf("the window is %w", driver.ErrClosed)
	case k.NewKey>>8 != w.key>>8:
		return mlx5.Bind{}, driver.Invalid("a bind may change only the low byte of key %#x, not make it %#x", w.key, k.NewKey)
	}
	// One entry of an indirect key covers at most 2 GiB.
	if err := driver.CheckLimit("the length of a window", limits.MessageSize, k.Range.Len); err != nil {
		return mlx5.Bind{}, err
	}
	return mlx5.Bind{
		Type2: w.typ == driver.MWType2, Key: w.key, NewKey: k.NewKey, QPN: q.num, Range: sgeOf(&k.Range),
		RemoteRead: k.Access&driver.RemoteRead != 0, RemoteWrite: k.Access&driver.RemoteWrite != 0,
		Atomic: k.Access&driver.RemoteAtomic != 0, ZeroBased: k.Access&driver.ZeroBased != 0,
	}, nil
}
