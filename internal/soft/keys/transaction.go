package keys

import (
	"encoding/binary"
	"math/bits"
	"sync"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/sig"
)

const crcSize = 4

// trailer returns the bytes of CRC that follow the key's data in d.
func trailer(d *mlx5.SigDomain) uint64 {
	if d.CheckGen {
		return crcSize
	}
	return 0
}

// A link is a key's place in a chain of keys that share one CRC.
type link struct {
	chain    uint64 // counts how often the PSV was loaded or initialised
	position uint32
}

// A psv passes a CRC's register from one key of a chain to the next.
type psv struct {
	pd uint32

	mu     sync.Mutex
	reg    uint32
	writer link
}

func (t *Table) psv(index, pd uint32) *psv {
	if p := t.psvs.get(index); p != nil && p.pd == pd {
		return p
	}
	return nil
}

func (p *psv) load(reg uint32) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.reg, p.writer = reg, link{chain: p.writer.chain + 1}
}

// A transaction is the progress of a key's CRC. It goes by position, not by
// call, so each byte enters the register once however it is fetched.
type transaction struct {
	running    bool
	done       uint64 // data bytes entered
	first, reg uint32 // the register before the first of them, and now
	link       link
	found      [crcSize]byte
}

// begin starts a pass over the key's data.
func (m *mover) begin() {
	t, p, d := &m.x.crc, m.psv, m.x.total
	if d.Init {
		p.load(d.Seed)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	// A key that is moved again within one chain starts where it did before.
	if t.link.position == 0 || t.link.chain != p.writer.chain || p.writer.position < t.link.position {
		t.first, t.link = p.reg, link{p.writer.chain, p.writer.position + 1}
	}
	t.running, t.done, t.reg = true, 0, t.first
}

// catchUp enters the data before an offset that no call has moved, and returns the register.
func (m *mover) catchUp(to uint64) (checksum, *Fault) {
	t := &m.x.crc
	if !t.running {
		m.begin()
	}
	sum := checksum{typ: sig.CRC32C, reg: uint64(t.reg)}
	if t.done >= to {
		return sum, nil
	}
	f := m.pullInto(&sum, t.done, to-t.done)
	if f == nil {
		m.entered(to, &sum)
	}
	return sum, f
}

// entered records that sum covers the data up to an offset.
func (m *mover) entered(done uint64, sum *checksum) {
	t, p := &m.x.crc, m.psv
	t.done, t.reg = done, uint32(sum.reg)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.writer.chain == t.link.chain {
		p.reg, p.writer = t.reg, t.link
	}
}

// storesCRC reports whether the data is all entered and its CRC is in memory.
func (x *transform) storesCRC() bool {
	return x.crc.done == x.dataLen && x.total == &x.signature.Memory && x.total.CheckGen
}

func (x *transform) crcField() []byte {
	sig.CRC32C.PutField(x.field[:], uint64(x.crc.reg))
	return x.field[:crcSize]
}

func (m *mover) verifyCRC() {
	x := m.x
	want, found := sig.CRC32C.Sum(uint64(x.crc.reg)), uint64(binary.LittleEndian.Uint32(x.crc.found[:]))
	if (want^found)&bits.ReverseBytes64(byteMask(x.signature.CheckMask)) != 0 {
		m.report(mlx5.SigError{
			Syndrome: mlx5.BadGuard, Transaction: true, Memory: x.total == &x.signature.Memory,
			Expected: want << 32, Actual: found << 32, Offset: x.dataLen + crcSize - 1,
		})
	}
}

func (m *mover) readTransaction(dst []byte, at uint64) *Fault {
	x, t := m.x, &m.x.crc
	from, to := min(at, x.dataLen), min(at+uint64(len(dst)), x.dataLen)
	sum, f := m.catchUp(from)
	if f != nil {
		return f
	}
	again := min(t.done, to) - from
	if f := m.pull(dst[:again], from, nil); f != nil {
		return f
	}
	if t.done < to {
		if f := m.pull(dst[again:to-from], t.done, &sum); f != nil {
			return f
		}
		if m.entered(to, &sum); x.storesCRC() {
			if f := m.pull(t.found[:], to, nil); f != nil {
				return f
			}
			m.verifyCRC()
		}
	}
	if rest := dst[to-from:]; len(rest) > 0 {
		mem.Copy(rest, x.crcField()[max(at, to)-to:])
	}
	return nil
}

func (m *mover) writeTransaction(src []byte, at uint64) *Fault {
	x, t := m.x, &m.x.crc
	from, to := min(at, x.dataLen), min(at+uint64(len(src)), x.dataLen)
	if t.done > from { // bytes in the register are being replaced
		t.running = false
	}
	sum, f := m.catchUp(from)
	if f != nil {
		return f
	}
	if from < to {
		if f := m.push(src[:to-from], from, &sum); f != nil {
			return f
		}
		if m.entered(to, &sum); x.storesCRC() {
			return m.push(x.crcField(), to, nil)
		}
	}
	if rest := src[to-from:]; len(rest) > 0 {
		if mem.Copy(t.found[max(at, to)-to:], rest); at+uint64(len(src)) == x.wireLen {
			m.verifyCRC()
		}
	}
	return nil
}
