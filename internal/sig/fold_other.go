//go:build !amd64 || purego

package sig

import (
	"hash/crc32"
	"sync"
)

// folding is empty where there is no assembly.
type folding struct{}

func (folding) init(uint64, bool) {}

func paths() []path { return []path{pathPortable} }

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// minStandard is the shortest input that is worth handing to hash/crc32, which
// has processor instructions for two of the polynomials.
const minStandard = 128

// Whatever is passed to hash/crc32 escapes. Giving it a copy lets callers keep
// their buffers on the stack, as they can with the assembly.
var scratch = sync.Pool{New: func() any { return new([4096]byte) }}

func (c *crc) update(reg uint64, p []byte) uint64 {
	if len(p) < minStandard || (c != ieee && c != crc32c) {
		return c.updatePortable(reg, p)
	}
	table := crc32.IEEETable
	if c == crc32c {
		table = castagnoli
	}
	buf, sum := scratch.Get().(*[4096]byte), ^uint32(reg)
	for len(p) > 0 {
		n := copy(buf[:], p)
		sum, p = crc32.Update(sum, table, buf[:n]), p[n:]
	}
	scratch.Put(buf)
	return uint64(^sum)
}

func (c *crc) copy(dst, src []byte, reg uint64) uint64 { return c.update(reg, copyAll(dst, src)) }
