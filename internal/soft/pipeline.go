package soft

import (
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// Signature pipelining lets a program post a transfer and its good answer
// together: if the signature is wrong, the QP stops before the answer leaves.

// DrainOnSignatureError makes a signature error move the QP to StateSQD, with
// EventSQDrained. It has no effect on a pooled QP.
func (q *QP) DrainOnSignatureError() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.sender != nil && !q.pooled {
		q.sender.pipelined = true
	}
}

func (q *QP) drainIfPipelined() {
	if a := &q.attrs; q.sender != nil && q.sender.pipelined && a.State == driver.StateRTS {
		a.State, a.Draining, a.NotifyDrained = driver.StateSQD, true, true
		q.checkDrained()
	}
}

// Cancel makes the waiting requests with that ID do nothing but complete, and
// returns their number. The QP must be in StateSQD.
func (q *QP) Cancel(id uint64) (n int, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.attrs.State != driver.StateSQD {
		return 0, fmt.Errorf("%w: cannot cancel in state %v", driver.ErrState, q.attrs.State)
	}
	s := q.sender
	if s == nil {
		return 0, nil
	}
	for at := s.fresh; at != s.sq.PI; at = after(at, s.control(at)) {
		if w, slot := s.control(at), s.sq.Slot(at); slot.ID == id && w.Opcode() != mlx5.OpNop {
			w.Cancel()
			if slot.Tag&tagMore == 0 {
				n++
			}
		}
	}
	return n, nil
}
