package keys

import (
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// Load and Store are Open, one move and Close in a single call, for the commonest
// key: a local one of a region in one piece. They report false for any other key
// and for any fault, which the caller then learns from Open.

// Load fills dst from the start of e, the last bytes last.
func (t *Table) Load(dst []byte, e mlx5.SGE, pd uint32) bool {
	return t.movePlain(dst, e, mlx5.MayReadLocal, pd)
}

// Store puts src at the start of e, the last bytes last.
func (t *Table) Store(src []byte, e mlx5.SGE, pd uint32) bool {
	return t.movePlain(src, e, mlx5.MayWriteLocal, pd)
}

func (t *Table) movePlain(b []byte, e mlx5.SGE, need mlx5.Rights, pd uint32) (ok bool) {
	r := t.regions.get(e.Key)
	if r == nil || len(r.buffers) != 1 || len(b) > int(e.Len) || r.check(e.Addr, uint64(e.Len), need, pd) != nil || !r.pin() {
		return false
	}
	dst, src := r.buffers[0][e.Addr-r.addr:][:len(b)], b
	if need == mlx5.MayReadLocal {
		dst, src = src, dst
	}
	ok = mem.TryCopy(dst, src, true)
	r.unpin()
	return ok
}
