package soft

import (
	"fmt"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/link"
)

// A qpTable finds a QP by its number without a lock. The device's mutex guards changes.
type qpTable struct {
	blocks [1 << 24 / link.BlockSize]atomic.Pointer[qpBlock]
	free   []uint32
}

type qpBlock [link.BlockSize]atomic.Pointer[QP]

// minFreeQPNs keeps the next number hard to guess, and a freed one from coming straight back.
const minFreeQPNs = 256

func (t *qpTable) get(qpn uint32) *QP {
	if b := t.blocks[qpn&0xffffff/link.BlockSize].Load(); b != nil {
		return b[qpn%link.BlockSize].Load()
	}
	return nil
}

// draw takes an unused number at random.
func (t *qpTable) draw(d *Device) (uint32, error) {
	if len(t.free) < minFreeQPNs {
		block, err := d.fabric.ClaimBlock()
		if err != nil {
			return 0, fmt.Errorf("claiming QP numbers: %w", err)
		}
		t.blocks[block].Store(new(qpBlock))
		for i := range uint32(link.BlockSize) {
			t.free = append(t.free, block*link.BlockSize+i)
		}
	}
	i, last := int(d.random())%len(t.free), len(t.free)-1
	qpn := t.free[i]
	t.free[i], t.free = t.free[last], t.free[:last]
	return qpn, nil
}

// set gives a drawn number to q, or frees it if q is nil.
func (t *qpTable) set(qpn uint32, q *QP) {
	t.blocks[qpn/link.BlockSize].Load()[qpn%link.BlockSize].Store(q)
	if q == nil {
		t.free = append(t.free, qpn)
	}
}

func (t *qpTable) each(visit func(*QP) bool) {
	for i := range t.blocks {
		b := t.blocks[i].Load()
		for j := 0; b != nil && j < len(b); j++ {
			if q := b[j].Load(); q != nil && !visit(q) {
				return
			}
		}
	}
}
