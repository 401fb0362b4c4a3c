package keys

import (
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// A cachedUnit is the last data unit that a read wanted only part of. It saves
// small packets from each transforming the whole unit.
type cachedUnit struct {
	start, n uint64
	data     *[mlx5.MaxBlockSize]byte
	dirty    bool
}

func (c *cachedUnit) wipe() {
	if c.dirty {
		clear(c.data[:])
	}
	c.n, c.dirty = 0, false
}

// crypt transforms the data units that start at an offset of the cipher's stream.
func (m *mover) crypt(dst, src []byte, at uint64, leaving bool) {
	if dst = dst[:len(src)]; mem.Addr(dst) != mem.Addr(src) && overlap(dst, src) {
		mem.Copy(dst, src)
		src = dst
	}
	if mem.Race {
		src = mem.Unwatched(src)
		defer mem.Copy(dst, src)
		dst = src
	}
	c := &m.x.crypto
	tweak := m.x.tweak.Add(at / uint64(c.BlockSize))
	if c.Order.EncryptsWire() == leaving {
		m.cipher.Encrypt(dst, src, int(c.BlockSize), tweak)
	} else {
		m.cipher.Decrypt(dst, src, int(c.BlockSize), tweak)
	}
}

// unitAt returns the start and the length of the data unit around an offset.
func (m *mover) unitAt(at uint64) (start, n uint64) {
	size := uint64(m.x.crypto.BlockSize)
	start = at - at%size
	return start, min(size, m.cipherEnd-start)
}

// wholeUnits returns how many of n bytes, from the start of a unit, make whole units.
func (m *mover) wholeUnits(at uint64, n int) int {
	if at+uint64(n) == m.cipherEnd {
		return n
	}
	return n - n%int(m.x.crypto.BlockSize)
}

// readCipher pulls from the wire side of the cipher.
func (m *mover) readCipher(dst []byte, at uint64) *Fault {
	for len(dst) > 0 {
		var n int
		var f *Fault
		if start, unit := m.unitAt(at); at == start && uint64(len(dst)) >= unit {
			n, f = m.readUnits(dst[:m.wholeUnits(at, len(dst))], at)
		} else if f = m.cacheUnit(start, unit); f == nil {
			n = mem.Copy(dst, m.x.cached.data[at-start:unit])
		}
		if f != nil {
			return f
		}
		dst, at = dst[n:], at+uint64(n)
	}
	return nil
}

// readUnits fills the start of dst, which is whole units, with at least one.
func (m *mover) readUnits(dst []byte, at uint64) (n int, f *Fault) {
	if m.x.cipherAtWire {
		const run = 4 // units that stay in the cache between the two steps
		dst = dst[:min(len(dst), run*int(m.x.crypto.BlockSize))]
		f = m.readSigned(dst, at)
	} else {
		var p []byte
		if p, f = m.piece(m.k, at, uint64(len(dst))); f != nil {
			return 0, f
		}
		if n = m.wholeUnits(at, len(p)); n > 0 {
			m.crypt(dst, p[:n], at, true)
			return n, nil
		}
		dst = dst[:min(len(dst), int(m.x.crypto.BlockSize))]
		f = m.readMemory(dst, at, nil)
	}
	if f == nil {
		m.crypt(dst, dst, at, true)
	}
	return len(dst), f
}

func (m *mover) cacheUnit(start, n uint64) *Fault {
	c := &m.x.cached
	if c.start == start && c.n == n {
		return nil
	}
	if c.data == nil {
		c.data = new([mlx5.MaxBlockSize]byte)
	}
	c.n, c.dirty = 0, true
	_, f := m.readUnits(c.data[:n], start)
	if f == nil {
		c.start, c.n = start, n
	}
	return f
}

// writeCipher pushes into the wire side of the cipher.
func (m *mover) writeCipher(src []byte, at uint64) *Fault {
	c := m.carry
	for len(src) > 0 {
		start, unit := m.unitAt(at)
		// The last unit goes through the carry, so that its end is stored last.
		n := int(min(uint64(len(src)), m.cipherEnd-at-1))
		if size := int(m.x.crypto.BlockSize); at == start && n >= size && m.x.cipherAtMemory {
			p, f := m.piece(m.k, at, uint64(n))
			if f != nil {
				return f
			}
			if n = len(p) - len(p)%size; n > 0 {
				m.crypt(p, src[:n], at, false)
				src, at = src[n:], at+uint64(n)
				continue
			}
		}
		if c.from == c.to {
			c.from = at
		}
		n = mem.Copy(c.unit[at-start:unit], src)
		src, at = src[n:], at+uint64(n)
		if c.to = at; at == start+unit {
			if f := m.flushUnit(); f != nil {
				return f
			}
		}
	}
	return nil
}

// flushUnit transforms the data unit in the carry and passes it on.
func (m *mover) flushUnit() *Fault {
	c := m.carry
	start, n := m.unitAt(c.from)
	if n < uint64(m.x.crypto.BlockSize) && (!m.legal || c.from-start > n&^15-16) {
		return faultLength
	}
	unit, at := c.unit[:n], c.from
	c.from = c.to
	m.crypt(unit, unit, start, false)
	if m.x.cipherAtWire {
		return m.writeSigned(unit[at-start:], at)
	}
	return m.writeMemory(unit[at-start:], at, nil)
}
