package keys

import (
	"encoding/binary"
	"math"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/sig"
)

// A checksum is a running register. A nil one sums nothing.
type checksum struct {
	typ sig.Type
	reg uint64
	// whole says that it has run from the start of its block.
	whole bool
}

func (c *checksum) update(b []byte) {
	if c != nil {
		c.reg = c.typ.Update(c.reg, mem.Unwatched(b))
	}
}

func (c *checksum) copy(dst, src []byte) {
	if c != nil && !mem.Race {
		c.reg = c.typ.Copy(dst, src, c.reg)
		return
	}
	c.update(src)
	mem.Copy(dst, src)
}

// both returns the checksums that are worth continuing, nil ones last.
func both(a, b *checksum) (first, second *checksum) {
	if !b.whole {
		b = nil
	}
	if !a.whole {
		return b, nil
	}
	return a, b
}

// A domain is a stream in which a field follows each block of data. The zero
// value is a stream of data alone. Data offsets leave the fields out.
type domain struct {
	*mlx5.SigDomain
	typ          sig.Type
	block, field uint64
}

var checksumTypes = [...]sig.Type{
	mlx5.BlockCRC32: sig.CRC32, mlx5.BlockCRC32C: sig.CRC32C, mlx5.BlockCRC64: sig.CRC64,
	mlx5.BlockT10DIF: sig.T10DIF, mlx5.BlockT10DIFIP: sig.IPChecksum,
}

func newDomain(d *mlx5.SigDomain) domain {
	return domain{d, checksumTypes[d.Type], uint64(d.BlockSize), uint64(d.Type.FieldSize())}
}

// offset returns the place in the stream of a data offset.
func (d *domain) offset(data uint64) uint64 {
	if d.block == 0 {
		return data
	}
	return data + data/d.block*d.field
}

// locate returns the data before a place in the stream, and how far into a
// field that place is, or -1.
func (d *domain) locate(at uint64) (data uint64, inField int) {
	if d.block == 0 {
		return at, -1
	}
	blocks, rest := at/(d.block+d.field), at%(d.block+d.field)
	if rest < d.block {
		return blocks*d.block + rest, -1
	}
	return (blocks + 1) * d.block, int(rest - d.block)
}

// dataIn returns the data in a stream of n bytes, without a block whose field is cut off.
func (d *domain) dataIn(n uint64) uint64 {
	data, inField := d.locate(n)
	if inField >= 0 {
		return data - d.block
	}
	return data
}

func (d *domain) startsAt(data uint64) bool { return d.block == 0 || data%d.block == 0 }
func (d *domain) endsAt(data uint64) bool   { return d.block != 0 && data%d.block == 0 }

// advance starts sum afresh if a block starts at a data offset, and returns the
// data left in that block.
func (d *domain) advance(data uint64, sum *checksum) uint64 {
	if d.block == 0 {
		sum.whole = false
		return math.MaxUint64
	}
	done := data % d.block
	if done == 0 {
		*sum = checksum{d.typ, d.typ.Seed(d.Seed != 0), true}
	}
	return d.block - done
}

// A field is held as a number whose top byte is the field's first.

// fieldFor returns the field of the block that ends at a data offset.
func (d *domain) fieldFor(end uint64, sum *checksum) uint64 {
	var b [8]byte
	if d.Type.IsDIF() {
		dif := sig.DIF{Guard: uint16(d.typ.Sum(sum.reg)), AppTag: d.AppTag, RefTag: d.RefTag}
		if d.IncrementRef {
			dif.RefTag += uint32(end/d.block - 1)
		}
		dif.Put(b[:])
	} else {
		d.typ.PutField(b[:], sum.reg)
	}
	return binary.BigEndian.Uint64(b[:])
}

// reported returns a field as a signature-error CQE gives it.
func (d *domain) reported(field uint64) uint64 {
	if d.Type.IsDIF() {
		return field
	}
	var b [8]byte
	binary.BigEndian.PutUint64(b[:], field)
	return d.typ.Field(b[:]) << (64 - 8*d.field)
}

// byteMask widens each bit of a check mask or copy mask to a byte.
func byteMask(mask uint8) uint64 {
	spread := uint64(mask) * 0x0101010101010101 & 0x8040201008040201
	return (spread + 0x7f7f7f7f7f7f7f7f) >> 7 & 0x0101010101010101 * 0xff
}

// verify checks the field found after the block that ends at a data offset.
func (m *mover) verify(d *domain, end uint64, sum *checksum, found uint64) {
	want := d.fieldFor(end, sum)
	wrong := (want ^ found) & byteMask(m.x.signature.CheckMask) &^ (math.MaxUint64 >> (8 * d.field))
	const guard, appTag, refTag = 0xffff << 48, 0xffff << 32, 0xffffffff
	if d.Escape == mlx5.AppEscape && found&appTag == appTag ||
		d.Escape == mlx5.AppRefEscape && found&^guard == appTag|refTag {
		wrong &= appTag
	}
	if wrong == 0 {
		return
	}
	e := mlx5.SigError{
		Syndrome: mlx5.BadRefTag, Memory: d == &m.x.memory, Offset: d.offset(end) - 1,
		Expected: d.reported(want), Actual: d.reported(found),
	}
	if !d.Type.IsDIF() || wrong&guard != 0 {
		e.Syndrome = mlx5.BadGuard
	} else if wrong&appTag != 0 {
		e.Syndrome = mlx5.BadAppTag
	}
	m.report(e)
}

// generate leaves in x.field the field to insert after the block that ends at a
// data offset. The copy mask's bytes come from the other domain's field.
func (m *mover) generate(d *domain, end uint64, sum *checksum, other uint64) []byte {
	copied := byteMask(m.x.signature.CopyMask)
	binary.BigEndian.PutUint64(m.x.field[:], d.fieldFor(end, sum)&^copied|other&copied)
	return m.x.field[:d.field]
}

// complete makes sum that of d's block that ends at a data offset, by reading
// the block again if this call began inside it.
func (m *mover) complete(d *domain, end uint64, sum *checksum) *Fault {
	if sum.whole {
		return nil
	}
	var unused checksum
	data := end - d.block
	for d.advance(data, sum); data < end; {
		n := min(end-data, m.x.memory.advance(data, &unused))
		if f := m.pullInto(sum, m.x.memory.offset(data), n); f != nil {
			return f
		}
		data += n
	}
	return nil
}

// storedField reads the field in memory after the block that ends at a data offset.
func (m *mover) storedField(end uint64) (uint64, *Fault) {
	x := m.x
	x.field = [8]byte{}
	f := m.pull(x.field[:x.memory.field], x.memory.offset(end)-x.memory.field, nil)
	return binary.BigEndian.Uint64(x.field[:]), f
}

// readBlocks checks and removes memory's fields, and inserts the wire's.
func (m *mover) readBlocks(dst []byte, at uint64) *Fault {
	var in, out checksum
	for len(dst) > 0 {
		var n int
		var f *Fault
		if data, inField := m.x.wire.locate(at); inField < 0 {
			n, f = m.readData(dst, data, &in, &out)
		} else {
			n, f = m.readField(dst, data, inField, &out)
		}
		if f != nil {
			return f
		}
		dst, at = dst[n:], at+uint64(n)
	}
	return nil
}

func (m *mover) readData(dst []byte, data uint64, in, out *checksum) (int, *Fault) {
	wire, memory := &m.x.wire, &m.x.memory
	dst = dst[:min(uint64(len(dst)), memory.advance(data, in), wire.advance(data, out))]
	first, second := both(in, out)
	if f := m.pull(dst, memory.offset(data), first); f != nil {
		return 0, f
	}
	second.update(dst)
	if end := data + uint64(len(dst)); memory.endsAt(end) {
		if f := m.complete(memory, end, in); f != nil {
			return 0, f
		}
		found, f := m.storedField(end)
		if f != nil {
			return 0, f
		}
		m.verify(memory, end, in, found)
	}
	return len(dst), nil
}

func (m *mover) readField(dst []byte, end uint64, from int, out *checksum) (int, *Fault) {
	var stored uint64
	f := m.complete(&m.x.wire, end, out)
	if f == nil && m.x.signature.CopyMask != 0 {
		stored, f = m.storedField(end)
	}
	if f != nil {
		return 0, f
	}
	return mem.Copy(dst, m.generate(&m.x.wire, end, out, stored)[from:]), nil
}

// writeBlocks checks and removes the wire's fields, and inserts memory's.
func (m *mover) writeBlocks(src []byte, at uint64) *Fault {
	c, wire, memory := m.carry, &m.x.wire, &m.x.memory
	for len(src) > 0 {
		var n int
		var found uint64
		var blockDone bool
		data, inField := wire.locate(at)
		if inField < 0 {
			n = int(min(uint64(len(src)), wire.advance(data, &c.in), memory.advance(data, &c.out)))
			first, second := both(&c.in, &c.out)
			second.update(src[:n])
			if f := m.push(src[:n], memory.offset(data), first); f != nil {
				return f
			}
			data += uint64(n)
			blockDone = !wire.endsAt(data)
		} else if n = mem.Copy(c.field[inField:wire.field], src); inField+n == int(wire.field) {
			found, blockDone = binary.BigEndian.Uint64(c.field[:]), true
			m.verify(wire, data, &c.in, found)
		}
		if blockDone && memory.endsAt(data) {
			if f := m.push(m.generate(memory, data, &c.out, found), memory.offset(data)-memory.field, nil); f != nil {
				return f
			}
		}
		src, at = src[n:], at+uint64(n)
	}
	return nil
}
