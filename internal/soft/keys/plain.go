package keys

import (
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// A Cursor is a short way through the gate for the commonest key: that of a
// region in one piece. It stays on the region while the key stays the same, and
// serves one right and one PD. Its zero value is ready, and it must be closed.
type Cursor struct {
	region *region // pinned
	memory []byte
	addr   uint64
	key    uint32
}

// Open makes the checks of Table.Open and returns e's memory, which lasts until
// the next call. For any other key and for any fault it returns nil; Table.Open
// then says which. The caller guards against memory faults.
func (c *Cursor) Open(t *Table, e mlx5.SGE, need Right, pd uint32) []byte {
	if c.key != e.Key || c.region == nil {
		c.Close()
		r := t.regions.get(e.Key)
		if r == nil || len(r.buffers) != 1 || r.check(e.Addr, uint64(e.Len), mlx5.Rights(need), pd) != nil || !r.pin() {
			return nil
		}
		c.region, c.key, c.memory, c.addr = r, e.Key, r.buffers[0], r.addr
		if r.floor != 0 {
			c.memory, c.addr = c.memory[r.floor:], c.addr+r.floor
		}
	}
	if off := e.Addr - c.addr; within(off, uint64(e.Len), uint64(len(c.memory))) {
		return c.memory[off : off+uint64(e.Len)]
	}
	return nil
}

// Close leaves the region.
func (c *Cursor) Close() {
	if c.region != nil {
		c.region.unpin()
		c.region = nil
	}
}

// Load fills dst from e, starting off bytes in, if a Cursor can. If another
// processor is to read dst, push may be set; inOrder is as for mem.TryCopy.
func (t *Table) Load(dst []byte, e mlx5.SGE, off uint64, pd uint32, push *mem.Pusher, inOrder bool) (ok bool) {
	var c Cursor
	if src := c.Open(t, e, LocalRead, pd); src != nil && within(off, uint64(len(dst)), uint64(len(src))) {
		if src = src[off:][:len(dst)]; push != nil && len(dst) >= mem.PushSize {
			ok = push.TryCopy(dst, src, inOrder)
		} else {
			ok = mem.TryCopy(dst, src, inOrder)
		}
	}
	c.Close()
	return ok
}
