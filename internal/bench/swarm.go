package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena"
)

const (
	swarmDepth = 256
	dialers    = 32
	// variants is how many different messages there are. It is prime, so that a slot sees them all.
	variants = 4093
)

// A swarm is a lane of many QPs, which take turns. A turn moves one message
// through one of Active slots, and every byte of it is compared: a write is read back.
type swarm struct {
	poller
	spec    *Spec
	leads   bool
	stride  int
	qps     []*verbena.QP // the client's
	srq     *verbena.SRQ  // the server's, for sends
	remote  verbena.Remote
	source  verbena.Span
	target  verbena.Span
	slots   []slot
	free    []int
	turn    uint64
	checked uint64 // messages that this side has compared in the round
}

// A slot is the state of a turn in progress.
type slot struct {
	turn, uses uint64
}

func (r *run) newSwarm(ctx context.Context, p pattern) (lane, error) {
	s := &swarm{spec: &r.Spec, leads: r.leads(), stride: roundUp(max(r.Size, 1), cacheLine), slots: make([]slot, r.Active)}
	for i := range s.slots {
		s.free = append(s.free, i)
	}
	cfg := verbena.ConnConfig{QP: verbena.QPConfig{
		SendDepth: swarmDepth, RecvDepth: swarmDepth, SendSGEs: 1, RecvSGEs: 1, Inline: -1, Pooled: r.Pooled,
	}}
	exposed, err := s.makeMemory(r, p)
	if err == nil {
		s.cq, err = r.newCQ(2*r.Active + 2)
		cfg.QP.SendCQ = s.cq
	}
	if err == nil && !s.leads && r.Op == OpSend {
		err = s.makeSRQ(r)
		cfg.QP.SRQ = s.srq
	}
	if err != nil {
		return nil, err
	}
	if s.leads {
		s.qps = make([]*verbena.QP, r.QPs)
	}
	var taken atomic.Int64
	return s, inParallel(ctx, min(dialers, r.QPs), func(ctx context.Context, _ int) error {
		for i := taken.Add(1) - 1; i < int64(r.QPs); i = taken.Add(1) - 1 {
			qp, remote, err := r.connect(ctx, cfg, exposed)
			if err != nil {
				return fmt.Errorf("connection %d: %w", i+1, err)
			}
			if s.leads {
				s.qps[i] = qp
			}
			if i == 0 {
				s.remote = remote
			}
		}
		return nil
	})
}

// makeMemory gives both sides the same source, so that each has something to compare with.
func (s *swarm) makeMemory(r *run, p pattern) (exposed verbena.Remote, err error) {
	var sourceRights, targetRights verbena.Access
	switch {
	case s.leads || r.Op == OpSend:
	case r.Op == OpRead:
		sourceRights = verbena.RemoteRead
	default:
		targetRights = verbena.RemoteRead | remoteRights[r.Op]
	}
	source, err := r.memory(r.Size+variants*8, sourceRights)
	if err != nil {
		return exposed, err
	}
	p.fill(source.Bytes(), 0)
	target, err := r.memory(s.receiveSlots()*s.stride, verbena.LocalWrite|targetRights)
	if err != nil {
		return exposed, err
	}
	s.source, s.target = source.Span(), target.Span()
	if sourceRights != 0 {
		return source.Remote(), nil
	} else if targetRights != 0 {
		return target.Remote(), nil
	}
	return exposed, nil
}

// receiveSlots leaves room for the next turns' sends while the last ones are being compared.
func (s *swarm) receiveSlots() int {
	if s.spec.Op == OpSend && !s.leads {
		return 2 * s.spec.Active
	}
	return s.spec.Active
}

func (s *swarm) makeSRQ(r *run) (err error) {
	s.srq, err = r.pd.NewSRQ(verbena.SRQConfig{Depth: s.receiveSlots(), SGEs: 1})
	for i := 0; i < s.receiveSlots() && err == nil; i++ {
		err = s.receive(i)
	}
	return err
}

func (s *swarm) receive(slot int) error {
	_, err := s.srq.PostRecv([]verbena.Receive{{ID: uint64(slot), Local: s.place(slot)}})
	return err
}

func (s *swarm) place(slot int) verbena.Span {
	return s.target.Slice(slot*s.stride, slot*s.stride+s.spec.Size)
}

func variantAt(turn uint64) int { return int(turn%variants) * 8 }

func (s *swarm) message(turn uint64) verbena.Span {
	return s.source.Slice(variantAt(turn), variantAt(turn)+s.spec.Size)
}

func (s *swarm) lead(ctx context.Context, p pace) (count uint64, took time.Duration, err error) {
	first, start := s.turn, time.Now()
	least := first + 1
	if p.warmUp {
		least = first + uint64(len(s.qps))
	}
	for more := true; more || len(s.free) < len(s.slots); {
		for more && len(s.free) > 0 {
			if err := s.begin(); errors.Is(err, verbena.ErrPoolFull) {
				break // idle QPs are about to give their pages back
			} else if err != nil {
				return 0, 0, err
			}
		}
		done, err := s.poll(ctx)
		for i := 0; i < len(done) && err == nil; i++ {
			err = s.end(int(done[i].ID))
		}
		if err != nil {
			return 0, 0, err
		}
		more = more && (len(done) == 0 || s.turn < least || time.Since(start) < p.time)
	}
	took = time.Since(start)
	if s.spec.Op == OpSend {
		err = s.mark(ctx)
	}
	return s.turn - first, took, err
}

// begin starts the next QP's turn in a free slot.
func (s *swarm) begin() error {
	i := s.free[len(s.free)-1]
	there := s.remote.Slice(i*s.stride, i*s.stride+s.spec.Size)
	last := verbena.Request{ID: uint64(i), Op: verbena.OpRead, Local: s.place(i), Remote: there}
	batch := make([]verbena.Request, 0, 2)
	switch s.spec.Op {
	case OpWrite:
		batch = append(batch, verbena.Request{Op: verbena.OpWrite, Unsignaled: true, Local: s.message(s.turn), Remote: there})
	case OpRead:
		last.Remote = s.remote.Slice(variantAt(s.turn), variantAt(s.turn)+s.spec.Size)
	case OpAtomic:
		last.Op, last.Value = verbena.OpFetchAdd, 1
	case OpSend:
		last.Op, last.Local, last.Imm = verbena.OpSendImm, s.message(s.turn), endMark+1+uint32(s.turn%variants)
	}
	if _, err := s.qps[s.turn%uint64(len(s.qps))].Post(append(batch, last)); err != nil {
		return err
	}
	s.free, s.slots[i].turn = s.free[:len(s.free)-1], s.turn
	s.turn++
	return nil
}

// end checks the turn that has completed in a slot.
func (s *swarm) end(i int) error {
	slot := &s.slots[i]
	s.free = append(s.free, i)
	slot.uses++
	switch s.spec.Op {
	case OpSend:
		return nil
	case OpAtomic:
		return checkWord("an atomic's result", s.place(i).Bytes(), slot.uses-1)
	}
	return s.compare(i, slot.turn)
}

func (s *swarm) compare(slot int, turn uint64) error {
	got := s.place(slot).Bytes()
	defer clear(got)
	s.checked++
	return same(turn, got, s.message(turn).Bytes(), 0)
}

func (s *swarm) mark(ctx context.Context) error {
	for posted := false; ; {
		if !posted {
			_, err := s.qps[0].Post([]verbena.Request{{Op: verbena.OpSendImm, Imm: endMark}})
			if posted = err == nil; !posted && !errors.Is(err, verbena.ErrPoolFull) {
				return err
			}
		}
		if done, err := s.poll(ctx); len(done) > 0 || err != nil {
			return err
		}
	}
}

func (s *swarm) follow(ctx context.Context) error {
	for marked := s.srq == nil; !marked; {
		done, err := s.poll(ctx)
		for i := 0; i < len(done) && err == nil; i++ {
			c := &done[i]
			if isMark(c) {
				marked = true
			} else if c.Len != s.spec.Size {
				err = fmt.Errorf("%w: a message has %d bytes, not %d", ErrMismatch, c.Len, s.spec.Size)
			} else {
				err = s.compare(int(c.ID), uint64(c.Imm-endMark-1))
			}
			err = cmp.Or(err, s.receive(int(c.ID)))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *swarm) check(count uint64) error {
	checked := s.checked
	if s.checked = 0; s.srq != nil && checked != count {
		return miscount(checked, count)
	}
	return nil
}
