package mkey

import (
	"fmt"
	"math"
	"sync/atomic"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/bridge"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// A Seed is the value that a checksum's register starts from.
type Seed uint8

// The seeds.
const (
	StandardSeed Seed = iota // all ones for a CRC, and zero for a T10-DIF guard
	ZeroSeed
	OnesSeed
)

func (s Seed) encode(d *mlx5.SigDomain) error {
	switch {
	case s > OnesSeed:
		return invalid("%w %d", ErrSeed, s)
	case s == OnesSeed || s == StandardSeed && !d.Type.IsDIF():
		d.Seed = math.MaxUint32
	}
	return nil
}

// CRC puts one CRC32C, 4 bytes in little-endian order, after all of a key's data
// on one side. Data that leaves that side has its CRC checked and removed; data
// that reaches it gains one. The check is made when the last byte has moved.
type CRC struct {
	// Side is where the CRC is. On the wire, the default, it makes the key's
	// span 4 bytes longer than the layout. In memory, it is the layout's last 4 bytes.
	Side Side
	Seed Seed

	// Chain, if set, makes the key one of several that share a CRC. The First
	// starts from Seed, and only the Last has the 4 bytes. Their data must move
	// in that order.
	Chain       *Chain
	First, Last bool
}

func (c *CRC) encode(k *Key, u *mlx5.UMR) error {
	d := mlx5.SigDomain{Type: mlx5.TransactionCRC32C, PSV: k.psvs[0], Init: true, CheckGen: true}
	switch chain := c.Chain; {
	case chain == nil:
	case chain.pd != k.dev.pd:
		return invalid("CRC.Chain belongs to another PD")
	case chain.closed.Load():
		return fmt.Errorf("the chain is %w", verbena.ErrClosed)
	default:
		d.PSV, d.Init, d.CheckGen = chain.psv, c.First, c.Last
	}
	if err := c.Seed.encode(&d); err != nil {
		return err
	}
	s := &u.Signature
	switch c.Side {
	case Wire:
		s.Wire = d
	case Memory:
		s.Memory = d
	default:
		return invalid("unknown side %d", c.Side)
	}
	data := dataIn(&s.Memory, u.Context.Length)
	if data == 0 || data > math.MaxUint32 {
		return invalid("a CRC covers from 1 byte to under 4 GiB of a key's data, and the layout has %d bytes", u.Context.Length)
	}
	s.DataLen, s.CheckMask = uint32(data), mlx5.FieldAll
	return nil
}

// A Chain carries a CRC's register from one key to the next. It serves one CRC at a time.
type Chain struct {
	pd     *verbena.PD
	psv    uint32
	closed atomic.Bool
	close  func() error
}

// NewChain makes a chain for keys of pd.
func NewChain(pd *verbena.PD) (*Chain, error) {
	c := &Chain{pd: pd}
	return made(c, "new chain", c.create())
}

func (c *Chain) create() error {
	dev, err := openDevice(c.pd, Signature)
	if err != nil {
		return err
	}
	out, err := dev.run(mlx5.CreatePSV(dev.Number(), 1))
	if err != nil {
		return err
	}
	c.psv = out.PSV(0)
	c.close, err = dev.adopt("chain", func() error {
		c.closed.Store(true)
		return dev.destroy(mlx5.DestroyPSV(c.psv))
	})
	return err
}

// Resume returns the request that makes the chain go on from crc, the CRC32C of
// earlier data, as [hash/crc32.Update] does. No key is then the First.
func (c *Chain) Resume(crc uint32) verbena.Request {
	return bridge.KeyRequest(verbena.OpConfigureKey, &driver.KeyWork{PSVs: []mlx5.SetPSV{{Index: c.psv, Value: uint64(^crc) << 32}}})
}

// Close frees the chain. Later transfers that need it fail.
func (c *Chain) Close() error { return c.close() }

// Blocks puts a field after each block of data, on one side or both. Data that
// leaves a side has its fields checked and removed; data that reaches one gains
// them. What both sides configure alike passes through unchanged.
type Blocks struct {
	Wire, Memory Field
	// These leave a part of the fields unchecked.
	IgnoreChecksum, IgnoreAppTag, IgnoreRefTag bool
}

// A FieldType is a kind of per-block signature.
type FieldType uint8

// The field types.
const (
	NoField  FieldType = iota
	CRC32              // 4 bytes, big-endian: polynomial 0x04c11db7, not reflected
	CRC32C             // 4 bytes, little-endian: Castagnoli, as in iSCSI
	CRC64              // 8 bytes, little-endian: XP10, as in NVMe
	T10DIF             // 8 bytes, big-endian: a CRC as guard, AppTag and RefTag
	T10DIFIP           // T10DIF with an IP checksum as guard
)

var fieldTypes = [...]mlx5.SigType{
	CRC32: mlx5.BlockCRC32, CRC32C: mlx5.BlockCRC32C, CRC64: mlx5.BlockCRC64,
	T10DIF: mlx5.BlockT10DIF, T10DIFIP: mlx5.BlockT10DIFIP,
}

// An Escape says which T10-DIF blocks have their guard and RefTag left unchecked.
type Escape uint8

// The escapes.
const (
	NoEscape     Escape = iota
	AppEscape           // those whose AppTag is all ones
	AppRefEscape        // those whose two tags are all ones
)

// A Field describes the signature on one side. The zero value is none.
type Field struct {
	Type FieldType
	// BlockSize is the data bytes before each field: 512, 520, 4048, 4096 or 4160.
	BlockSize int
	Seed      Seed

	// These are for T10-DIF. RefTag is that of the key's first block; it rises
	// by one for each block unless FixedRefTag is set.
	AppTag      uint16
	RefTag      uint32
	FixedRefTag bool
	Escape      Escape
}

func (f *Field) encode(dev *device, d *mlx5.SigDomain, psv uint32) error {
	switch {
	case *f == Field{}:
		return nil
	case f.Type == NoField || f.Type > T10DIFIP || f.Escape > AppRefEscape:
		return invalid("a field cannot have type %d and escape %d", f.Type, f.Escape)
	case f.Type == CRC64 && !dev.caps.CRC64:
		return dev.lacks("CRC64 signatures")
	}
	if err := dev.checkBlockSize("Field.BlockSize", f.BlockSize); err != nil {
		return err
	}
	*d = mlx5.SigDomain{Type: fieldTypes[f.Type], BlockSize: uint32(f.BlockSize), PSV: psv}
	if d.Type.IsDIF() {
		d.AppTag, d.RefTag, d.IncrementRef, d.Escape = f.AppTag, f.RefTag, !f.FixedRefTag, mlx5.Escape(f.Escape)
	} else if *f != (Field{Type: f.Type, BlockSize: f.BlockSize, Seed: f.Seed}) {
		return invalid("only a T10-DIF field has tags and escapes")
	}
	return f.Seed.encode(d)
}

func (b *Blocks) encode(k *Key, u *mlx5.UMR) error {
	s := &u.Signature
	if err := b.Memory.encode(k.dev, &s.Memory, k.psvs[0]); err != nil {
		return err
	}
	if err := b.Wire.encode(k.dev, &s.Wire, k.psvs[1]); err != nil {
		return err
	}
	if !s.Wire.Signed() && !s.Memory.Signed() {
		return invalid("Blocks has a field on neither side")
	}
	data := dataIn(&s.Memory, u.Context.Length)
	for _, d := range [...]*mlx5.SigDomain{&s.Memory, &s.Wire} {
		if d.Signed() && (data%uint64(d.BlockSize) != 0 || withFields(&s.Memory, data) != u.Context.Length) {
			return invalid("%w: a layout of %d bytes is not whole blocks of %d", ErrLength, u.Context.Length, d.BlockSize)
		}
	}
	s.DataLen, s.CopyMask, s.CheckMask = mlx5.WholeKey, s.DefaultCopyMask(), mlx5.FieldAll
	return b.ignore(s)
}

// ignore clears the check mask's bytes. One mask serves both sides, and a CRC
// takes the bytes that T10-DIF gives to its tags.
func (b *Blocks) ignore(s *mlx5.SignatureBSF) error {
	isCRC := func(d *mlx5.SigDomain) bool { return d.Signed() && !d.Type.IsDIF() }
	if isCRC(&s.Wire) || isCRC(&s.Memory) {
		hasTags := s.Wire.Type.IsDIF() || s.Memory.Type.IsDIF()
		if hasTags && (b.IgnoreChecksum != b.IgnoreAppTag || b.IgnoreChecksum != b.IgnoreRefTag) {
			return invalid("with a CRC on one side and T10-DIF on the other, ignore every part or none")
		}
		if b.IgnoreChecksum {
			s.CheckMask = 0
		}
		return nil
	}
	if b.IgnoreChecksum {
		s.CheckMask &^= mlx5.FieldGuard
	}
	if b.IgnoreAppTag {
		s.CheckMask &^= mlx5.FieldAppTag
	}
	if b.IgnoreRefTag {
		s.CheckMask &^= mlx5.FieldRefTag
	}
	return nil
}

// withFields returns the length of so much data on a side.
func withFields(d *mlx5.SigDomain, data uint64) uint64 {
	size := uint64(d.Type.FieldSize())
	switch {
	case d.BlockSize != 0:
		return data + data/uint64(d.BlockSize)*size
	case d.CheckGen:
		return data + size
	}
	return data
}

// dataIn is the inverse of withFields.
func dataIn(d *mlx5.SigDomain, n uint64) uint64 {
	size := uint64(d.Type.FieldSize())
	switch {
	case d.BlockSize != 0:
		return n - n/(uint64(d.BlockSize)+size)*size
	case d.CheckGen:
		return n - min(n, size)
	}
	return n
}
