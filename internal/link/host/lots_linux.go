package host

import (
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/shm"
)

// A claim costs two descriptors, so blocks of QP numbers are claimed in lots.
// Lots are exclusive among all users, so that a QP number names its device.
const (
	lotBlocks = 4
	lotCount  = blockCount / lotBlocks
	lotShift  = 14
	qpnMask   = 1<<24 - 1
)

func lotOf(qpn uint32) uint32 { return qpn & qpnMask >> lotShift }

// lots are the QP numbers of a device.
type lots struct {
	owned [lotCount]atomic.Bool

	mu    sync.Mutex
	spare []uint32 // blocks
}

func (f *fabric) ClaimBlock() (uint32, error) {
	l := &f.lots
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.spare) == 0 {
		lot, err := f.claimLot()
		if err != nil {
			return 0, err
		}
		for _, i := range rand.Perm(lotBlocks) {
			l.spare = append(l.spare, lot*lotBlocks+uint32(i))
		}
		l.owned[lot].Store(true)
		f.resteer()
	}
	block := l.spare[0]
	l.spare = l.spare[1:]
	return block, nil
}

func (f *fabric) claimLot() (uint32, error) {
	for _, i := range rand.Perm(lotCount - 2) {
		lot := uint32(1 + i)
		if _, err := f.node.Claim(topicLot(lot), shm.PerHost); !errors.Is(err, link.ErrInUse) {
			return lot, err
		}
	}
	return 0, errNoBlocks
}
