package keys

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// A Right is what an access needs of its key.
type Right uint8

// The rights.
const (
	LocalRead    = Right(mlx5.MayReadLocal)
	LocalWrite   = Right(mlx5.MayWriteLocal)
	RemoteRead   = Right(mlx5.MayReadRemote)
	RemoteWrite  = Right(mlx5.MayWriteRemote)
	RemoteAtomic = Right(mlx5.MayAtomic)
	// LocalFill is LocalWrite for a transfer that, unlike a receive, cannot end
	// sooner. No key has its extra bit.
	LocalFill = LocalWrite | 0x80
)

func (r Right) writes() bool { return r&(LocalRead|RemoteRead) == 0 }
func (r Right) remote() bool { return r&(LocalRead|LocalWrite) == 0 }

// An Access is an open transfer through a key. It belongs to one goroutine.
type Access struct {
	plain   []byte  // the memory, if a region has it in one piece
	region  *region // pinned
	addr, n uint64

	// These are for a window or an indirect key.
	key      *key
	table    *Table
	sigError *mlx5.SigError
	user     User
	id       uint32
	epoch    uint32 // the key's, when the transfer was checked
	right    Right
}

// Open checks a whole transfer of n > 0 bytes. If it returns nil, the caller
// must Close a; until then a region cannot be removed, replaced or revoked.
func (t *Table) Open(a *Access, key uint32, addr, n uint64, r Right, u User) *Fault {
	reg := t.regions.get(key)
	if reg != nil && !reg.pin() {
		reg = t.pinRegion(key)
	}
	if reg == nil {
		*a = Access{addr: addr, n: n, table: t, user: u, id: key, right: r}
		return a.openKey()
	}
	if f := reg.check(addr, n, mlx5.Rights(r), u.PD); f != nil {
		reg.unpin()
		return f
	}
	a.region, a.key, a.sigError, a.addr, a.n = reg, nil, nil, addr, n
	if off := addr - reg.addr; len(reg.buffers) == 1 {
		a.plain = reg.buffers[0][off : off+n]
	} else if a.plain = nil; n > 0 {
		if p := reg.piece(off, n); uint64(len(p)) == n {
			a.plain = p
		}
	}
	return nil
}

func (a *Access) openKey() *Fault {
	k := a.table.keys.get(a.id >> 8)
	if k == nil {
		return faultUnknown
	}
	k.mu.RLock()
	defer k.mu.RUnlock()
	f := a.check(k, nil)
	if f == nil {
		a.key = k
	}
	return f
}

// Close ends the access. It is safe twice.
func (a *Access) Close() {
	if a.region != nil {
		a.region.unpin()
		a.region = nil
	}
}

// Read fills dst with the transfer's bytes from off on, at any boundaries. A
// repeat gives the same bytes as before, and enters no CRC again.
func (a *Access) Read(dst []byte, off uint64, repeat bool) *Fault {
	switch {
	case a.plain != nil && within(off, uint64(len(dst)), a.n):
		return memoryFault(!mem.TryCopy(dst, a.plain[off:], false))
	case repeat:
		return a.move(opRepeat, dst, off, nil)
	}
	return a.move(opRead, dst, off, nil)
}

// Write stores src as the transfer's bytes from off on. Calls come in order,
// each byte once, with one Carry. The transfer's last bytes are stored last.
func (a *Access) Write(src []byte, off uint64, c *Carry) *Fault {
	if n := uint64(len(src)); a.plain != nil && within(off, n, a.n) {
		return memoryFault(!mem.TryCopy(a.plain[off:off+n], src, off+n == a.n))
	}
	return a.move(opWrite, src, off, c)
}

func memoryFault(faulted bool) *Fault {
	if faulted {
		return faultMemory
	}
	return nil
}

// Finish ends a transfer that turned out to have only end bytes.
func (a *Access) Finish(end uint64, c *Carry) *Fault {
	if a.key == nil || end == 0 || end == a.n {
		return nil
	}
	return a.move(opFinish, nil, end, c)
}

type operation uint8

const (
	opRead operation = iota
	opRepeat
	opWrite
	opFinish
)

func (a *Access) move(op operation, b []byte, off uint64, c *Carry) *Fault {
	if !within(off, uint64(len(b)), a.n) {
		return faultRange
	}
	f, faulted := a.moveGuarded(op, b, off, c)
	if faulted {
		return faultMemory
	}
	return f
}

func (a *Access) moveGuarded(op operation, b []byte, off uint64, c *Carry) (f *Fault, faulted bool) {
	defer mem.Recover(mem.Guard(), &faulted)
	if a.key != nil {
		return a.moveKey(op, b, off, c), false
	}
	a.moveVector(op, b, off)
	return nil, false
}

// store copies between slices of one length.
func store(dst, src []byte, last bool) {
	if last {
		mem.CopyInOrder(dst, src)
	} else {
		mem.Copy(dst, src)
	}
}

func (a *Access) moveVector(op operation, b []byte, off uint64) {
	for len(b) > 0 {
		p := a.region.piece(a.addr-a.region.addr+off, uint64(len(b)))
		off += uint64(len(p))
		if op == opWrite {
			store(p, b[:len(p)], off == a.n)
		} else {
			mem.Copy(b, p)
		}
		b = b[len(p):]
	}
}

func (a *Access) moveKey(op operation, b []byte, off uint64, c *Carry) *Fault {
	m := mover{walker: a.walker(), k: a.key}
	m.k.mu.RLock()
	defer m.k.mu.RUnlock()
	if f := a.recheck(); f != nil {
		return f
	}
	defer m.release()
	start := a.addr - m.k.ctx.Start
	switch {
	case m.k.transforms():
		return m.transform(a, op, b, off, c)
	case op == opWrite:
		m.memoryEnd = start + a.n
		return m.writeMemory(b, start+off, nil)
	}
	return m.readMemory(b, start+off, nil)
}

// recheck checks the transfer again if its key has changed since it was opened.
func (a *Access) recheck() *Fault {
	if a.epoch == a.key.epoch {
		return nil
	}
	return a.check(a.key, nil)
}

// Atomic does a compare-and-swap or a fetch-and-add on a transfer of 8 bytes.
func (a *Access) Atomic(compareSwap bool, compare, value uint64) (old uint64, f *Fault) {
	old, f, faulted := a.atomicGuarded(compareSwap, compare, value)
	if faulted {
		return 0, faultMemory
	}
	return old, f
}

func (a *Access) atomicGuarded(compareSwap bool, compare, value uint64) (old uint64, f *Fault, faulted bool) {
	defer mem.Recover(mem.Guard(), &faulted)
	word := a.plain
	if k := a.key; k != nil {
		w := a.walker()
		k.mu.RLock()
		defer k.mu.RUnlock()
		defer w.release()
		if f = a.recheck(); f == nil && !k.transforms() {
			word, f = w.piece(k, a.addr-k.ctx.Start, a.n)
		}
	}
	switch {
	case f != nil:
	case len(word) != 8:
		f = faultAtomic
	case compareSwap:
		old = mem.CompareSwap(word, compare, value)
	default:
		old = mem.FetchAdd(word, value)
	}
	return old, f, false
}

// Plain returns the transfer's memory if it is one piece of a region, and
// otherwise nil. It is nil for a window, which may be unbound while open.
func (a *Access) Plain() []byte { return a.plain }

// Overlaps reports whether b may share memory with the transfer.
func (a *Access) Overlaps(b []byte) bool {
	if a.key == nil {
		return a.region.overlaps(a.addr-a.region.addr, a.n, b)
	}
	a.key.mu.RLock()
	defer a.key.mu.RUnlock()
	return len(b) > 0 && a.check(a.key, b) == foundOverlap
}

func (r *region) overlaps(off, n uint64, b []byte) bool {
	for n > 0 {
		p := r.piece(off, n)
		if overlap(p, b) {
			return true
		}
		off, n = off+uint64(len(p)), n-uint64(len(p))
	}
	return false
}

func overlap(a, b []byte) bool {
	return len(a) > 0 && len(b) > 0 &&
		(mem.Addr(a)-mem.Addr(b) < uint64(len(b)) || mem.Addr(b)-mem.Addr(a) < uint64(len(a)))
}

// Shareable describes the whole region behind the access, if a peer may map it.
// Otherwise seg is nil.
func (a *Access) Shareable() (seg *mem.Segment, addr, length uint64, rights driver.Access) {
	if r := a.region; r != nil && r.shareable {
		return r.segment, r.addr, r.length, r.access
	}
	return nil, 0, 0, 0
}

// TakeSigError returns the signature error that Read, Write or Finish found, once.
func (a *Access) TakeSigError() *mlx5.SigError {
	e := a.sigError
	if e != nil {
		a.sigError = nil
	}
	return e
}
