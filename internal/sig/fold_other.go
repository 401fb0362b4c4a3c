//go:build !amd64 || purego

package sig

import "hash/crc32"

// folding is empty where there is no assembly.
type folding struct{}

func (folding) init(uint64, bool) {}

func paths() []path { return []path{pathPortable} }

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func (c *crc) update(reg uint64, p []byte) uint64 {
	// The standard library has processor instructions for these two.
	switch c {
	case ieee:
		return uint64(^crc32.Update(^uint32(reg), crc32.IEEETable, p))
	case crc32c:
		return uint64(^crc32.Update(^uint32(reg), castagnoli, p))
	}
	return c.updatePortable(reg, p)
}

func (c *crc) copy(dst, src []byte, reg uint64) uint64 { return c.update(reg, copyAll(dst, src)) }
