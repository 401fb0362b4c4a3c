package main

import (
	"context"
	"encoding/binary"
	"hash/crc32"
	"sync"

	"github.com/verbena-rdma/verbena"
)

const (
	// slots is the number of receive buffers, however many clients there are. A
	// message that finds none is held back by its sender's adapter, not lost.
	slots = 64
	// unanswered is how many answers one client may have on their way.
	unanswered = 4
	// answerID marks the completions of sends. A receive's ID is its slot.
	answerID = slots
)

type server struct {
	cq      *verbena.CQ
	srq     *verbena.SRQ
	buffers *verbena.Region
	qps     sync.Map // QP number -> *verbena.QP
	ended   chan *verbena.Conn
}

// serve runs until ctx ends or the device fails.
func serve(ctx context.Context, pd *verbena.PD, l *verbena.Listener) (err error) {
	s := &server{ended: make(chan *verbena.Conn)}
	if s.cq, err = pd.Device().NewCQ(verbena.CQConfig{Size: 1 << 16}); err != nil {
		return err
	}
	defer s.cq.Close() // and so every connection
	if s.srq, err = pd.NewSRQ(verbena.SRQConfig{Depth: slots}); err != nil {
		return err
	}
	defer s.srq.Close()
	if s.buffers, err = pd.Alloc(slots*maxMessage, verbena.LocalWrite); err != nil {
		return err
	}
	defer s.buffers.Close()
	for slot := range slots {
		if err := s.post(slot); err != nil {
			return err
		}
	}

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() { cancel(s.accept(ctx, l, pd.Device().Attrs().Features.PooledQueues)) }()
	return s.poll(ctx)
}

func (s *server) accept(ctx context.Context, l *verbena.Listener, pooled bool) error {
	cfg := &verbena.ConnConfig{
		QP: verbena.QPConfig{SendCQ: s.cq, SRQ: s.srq, SendDepth: unanswered, Pooled: pooled},
	}
	for {
		// A client's first message can complete before Accept returns.
		var qp *verbena.QP
		cfg.Prepare = func(next *verbena.QP) error {
			if qp != nil {
				s.qps.CompareAndDelete(qp.Num(), qp) // its dialer left during the handshake
			}
			qp = next
			s.qps.Store(qp.Num(), qp)
			return nil
		}
		conn, err := l.Accept(ctx, cfg)
		if err != nil {
			return err
		}
		go func() {
			<-conn.Done()
			select {
			case s.ended <- conn:
			case <-ctx.Done():
			}
		}()
	}
}

func (s *server) poll(ctx context.Context) error {
	var ended *verbena.Conn
	for {
		// Arm before draining, so that nothing arrives unseen in between.
		ready, err := s.cq.Arm(false)
		if err == nil {
			err = s.drain()
		}
		if err != nil {
			return err
		}
		// Closing a QP discards its completions, and with them the buffers that
		// they name. So a connection is closed only after a drain.
		if ended != nil {
			s.qps.Delete(ended.QP().Num())
			_ = ended.Close()
		}
		select {
		case <-ready:
			ended = nil
		case ended = <-s.ended:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (s *server) drain() error {
	var done [slots]verbena.Completion
	for {
		n, err := s.cq.Poll(done[:])
		if n == 0 {
			return err
		}
		for _, c := range done[:n] {
			if err := s.handle(c); err != nil {
				return err
			}
		}
	}
}

func (s *server) handle(c verbena.Completion) error {
	err := c.Err()
	found, known := s.qps.Load(c.QPN)
	if known && err == nil && c.ID != answerID {
		sum := crc32.ChecksumIEEE(s.slot(int(c.ID)).Bytes()[:c.Len])
		answer := verbena.Request{ID: answerID, Op: verbena.OpSend, Inline: binary.BigEndian.AppendUint32(nil, sum)}
		_, err = found.(*verbena.QP).Post([]verbena.Request{answer})
	}
	if known && err != nil && c.Status != verbena.StatusFlushed {
		// One client's trouble is not the server's.
		_ = found.(*verbena.QP).Conn().Disconnect()
	}
	if c.ID == answerID {
		return nil
	}
	return s.post(int(c.ID))
}

func (s *server) slot(i int) verbena.Span { return s.buffers.Slice(i*maxMessage, (i+1)*maxMessage) }

func (s *server) post(slot int) error {
	_, err := s.srq.PostRecv([]verbena.Receive{{ID: uint64(slot), Local: s.slot(slot)}})
	return err
}
