package mlx5

import (
	"encoding/binary"
	"slices"
)

// BSFOctowords is the size of one BSF, the description of a key's transform.
const BSFOctowords = 4

const (
	bsfSize = BSFOctowords * Octoword

	// The size codes in a BSF's first byte.
	bsfShort    = 0x40
	bsfAlone    = 0x80
	bsfCombined = 0xc0

	bsfCrypto        = 0x01
	bsfSameStructure = 0x10
)

// WholeKey is the DataLen of a BSF that covers its key, however long.
const WholeKey = 0xffffffff

// blockSizes gives the bytes for each selector.
var blockSizes = [...]uint32{1: 512, 2: 520, 3: 4096, 4: 4160, 6: 4048}

// MaxBlockSize is the largest block of a signature or a cipher.
const MaxBlockSize = 4160

// ValidBlockSize reports whether a BSF can name blocks of n bytes.
func ValidBlockSize(n uint32) bool { return n != 0 && slices.Contains(blockSizes[:], n) }

func selector(size uint32) byte { return byte(slices.Index(blockSizes[:], size)) }

func blockSize(selector byte) uint32 {
	if int(selector) >= len(blockSizes) {
		return 0
	}
	return blockSizes[selector]
}

// An Order says which side of a key is encrypted, and where a signature goes.
type Order uint8

// The orders, named for what happens to data that leaves memory.
const (
	SignThenEncrypt Order = iota
	DecryptThenSign
	EncryptThenSign
	SignThenDecrypt
)

// EncryptsWire reports whether the wire is encrypted and memory plain.
func (o Order) EncryptsWire() bool { return o == SignThenEncrypt || o == EncryptThenSign }

// SignatureInside reports whether a signature is encrypted with its data.
func (o Order) SignatureInside() bool { return o == SignThenEncrypt || o == DecryptThenSign }

// CipherAtWire reports whether the cipher is between the signature step and the wire.
func (o Order) CipherAtWire() bool { return o == SignThenEncrypt || o == SignThenDecrypt }

// A CryptoBSF describes AES-XTS.
type CryptoBSF struct {
	Order              Order
	DataLen, BlockSize uint32
	// Tweak is the first block's number, in the device's byte order.
	Tweak  [16]byte
	DEK    uint32
	KeyTag [8]byte
}

// XTSCanEnd reports whether a transfer of n bytes may end at an offset of a
// stream that is encrypted in blocks of a size: after a whole block, or after a
// short one that needs nothing of the rest.
func XTSCanEnd(n, end, blockSize uint64) bool {
	const aes = 16
	last := end % blockSize
	return last == 0 || n%aes == 0 && last >= aes && last <= blockSize-aes
}

// PutTweak returns the Tweak field for a 128-bit number.
func PutTweak(lo, hi uint64, bigEndian bool) (t [16]byte) {
	binary.LittleEndian.PutUint64(t[:], lo)
	binary.LittleEndian.PutUint64(t[8:], hi)
	if bigEndian {
		slices.Reverse(t[:])
	}
	return t
}

// ParseTweak is the inverse of PutTweak.
func ParseTweak(t [16]byte, bigEndian bool) (lo, hi uint64) {
	if bigEndian {
		slices.Reverse(t[:])
	}
	return binary.LittleEndian.Uint64(t[:]), binary.LittleEndian.Uint64(t[8:])
}

func (c *CryptoBSF) validate() error {
	switch {
	case c.Order > SignThenDecrypt:
		return invalid("unknown encryption order %d", c.Order)
	case !ValidBlockSize(c.BlockSize):
		return invalid("unknown block size %d", c.BlockSize)
	case c.DEK > MaxIndex:
		return invalid("DEK %#x is wider than 24 bits", c.DEK)
	}
	return nil
}

func (c *CryptoBSF) put(b []byte, combined bool) {
	b[0], b[1], b[8] = bsfAlone|bit[uint8](combined, bsfCombined)|bsfCrypto, byte(c.Order), selector(c.BlockSize)
	be.PutUint32(b[4:], c.DataLen)
	copy(b[16:], c.Tweak[:])
	be.PutUint32(b[32:], c.DEK)
	copy(b[40:], c.KeyTag[:])
}

func isCryptoBSF(b []byte) bool { return b[0]&0x0f == bsfCrypto }

func (c *CryptoBSF) parse(b []byte) bool {
	*c = CryptoBSF{
		Order: Order(b[1]), DataLen: be.Uint32(b[4:]), BlockSize: blockSize(b[8]),
		Tweak: [16]byte(b[16:]), DEK: be.Uint32(b[32:]) & MaxIndex, KeyTag: [8]byte(b[40:]),
	}
	return isCryptoBSF(b) && b[3] == 0 && c.Order <= SignThenDecrypt && c.BlockSize != 0
}

// A SigType is what one domain of a signature holds.
type SigType uint8

// The types.
const (
	Unsigned SigType = iota
	// TransactionCRC32C is one CRC after all the data. The others follow each block.
	TransactionCRC32C
	BlockCRC32
	BlockCRC32C
	BlockCRC64
	BlockT10DIF   // with a CRC as its guard
	BlockT10DIFIP // with an IP checksum as its guard
)

// sigFormats gives the format byte for a seed of all ones. Seed zero adds 1.
var sigFormats = [...]byte{TransactionCRC32C: 0x40, BlockCRC32: 0x22, BlockCRC32C: 0x42, BlockCRC64: 0x52}

// IsDIF reports whether the field is a T10-DIF.
func (t SigType) IsDIF() bool { return t == BlockT10DIF || t == BlockT10DIFIP }

// FieldSize returns the bytes in one field.
func (t SigType) FieldSize() int {
	switch {
	case t == Unsigned:
		return 0
	case t == BlockCRC64 || t.IsDIF():
		return 8
	}
	return 4
}

// An Escape says which T10-DIF blocks go unchecked.
type Escape uint8

// The escapes.
const (
	NoEscape     Escape = iota
	AppEscape           // the application tag is all ones
	AppRefEscape        // both tags are all ones
)

// The parts of a check mask or a copy mask. Bit 7 is the field's first byte.
const (
	FieldGuard  = 0xc0
	FieldAppTag = 0x30
	FieldRefTag = 0x0f
	FieldCRC32  = 0xf0
	FieldAll    = 0xff
)

// A SigDomain describes the signature on one side of a key.
type SigDomain struct {
	Type SigType
	// Seed is 0 or 0xffffffff, which stands for all ones in any width.
	Seed uint32
	PSV  uint32

	// Init starts a transaction at this key, and CheckGen ends it here.
	Init, CheckGen bool

	// BlockSize is the data bytes before each field of a per-block type.
	BlockSize uint32

	// These are for T10-DIF.
	AppTag       uint16
	RefTag       uint32
	IncrementRef bool
	Escape       Escape
}

// Signed reports whether the domain has a signature.
func (d *SigDomain) Signed() bool { return d.Type != Unsigned }

// StartPSV returns the SET_PSV that readies the domain's PSV.
func (d *SigDomain) StartPSV() SetPSV {
	seed := uint64(d.Seed) << 32
	switch {
	case d.Type == BlockCRC64:
		seed |= uint64(d.Seed)
	case d.Type.IsDIF():
		seed = seed>>48<<48 | uint64(d.AppTag)<<32 | uint64(d.RefTag)
	}
	return SetPSV{Index: d.PSV, Value: seed}
}

// A SignatureBSF describes a transaction CRC in one domain, or per-block
// signatures in one or both.
type SignatureBSF struct {
	Wire, Memory SigDomain
	// DataLen is the key's data bytes without the CRC for a transaction, and otherwise WholeKey.
	DataLen uint32
	// CheckMask picks the bytes of a field that are compared, and CopyMask those
	// that pass unchanged. The latter needs SameStructure.
	CheckMask, CopyMask uint8
}

// SameStructure reports whether both domains have like fields after blocks of one size.
func (s *SignatureBSF) SameStructure() bool {
	w, m := &s.Wire, &s.Memory
	return w.BlockSize != 0 && w.BlockSize == m.BlockSize && (w.Type == m.Type || w.Type.IsDIF() && m.Type.IsDIF())
}

// DefaultCopyMask returns the parts that both domains configure alike.
func (s *SignatureBSF) DefaultCopyMask() uint8 {
	w, m := &s.Wire, &s.Memory
	sameSum := w.Type == m.Type && w.Seed == m.Seed
	switch {
	case !s.SameStructure():
		return 0
	case w.Type.IsDIF():
		return bit[uint8](sameSum, FieldGuard) | bit[uint8](w.AppTag == m.AppTag, FieldAppTag) |
			bit[uint8](w.RefTag == m.RefTag && w.IncrementRef == m.IncrementRef, FieldRefTag)
	case w.Type == BlockCRC64:
		return bit[uint8](sameSum, FieldAll)
	}
	return bit[uint8](sameSum, FieldCRC32)
}

func (s *SignatureBSF) transaction() bool {
	return s.Wire.Type == TransactionCRC32C || s.Memory.Type == TransactionCRC32C
}

func (s *SignatureBSF) validate() error {
	for _, d := range [...]*SigDomain{&s.Wire, &s.Memory} {
		switch {
		case d.Type > BlockT10DIFIP || d.Escape > AppRefEscape:
			return invalid("unknown signature type %d or escape %d", d.Type, d.Escape)
		case d.Seed != 0 && d.Seed != 0xffffffff:
			return invalid("seed %#x is neither zero nor all ones", d.Seed)
		case d.PSV > MaxIndex:
			return invalid("PSV %#x is wider than 24 bits", d.PSV)
		case d.Type > TransactionCRC32C && !ValidBlockSize(d.BlockSize),
			d.Type <= TransactionCRC32C && d.BlockSize != 0:
			return invalid("block size %d does not suit signature type %d", d.BlockSize, d.Type)
		}
	}
	switch {
	case s.transaction() && s.Wire.Signed() && s.Memory.Signed():
		return invalid("a transaction CRC needs the other domain unsigned")
	case s.CopyMask != 0 && !s.SameStructure():
		return invalid("a copy mask needs the same signature type and block size in both domains")
	}
	return nil
}

// domainPlaces says where a domain's parts are in the BSF.
type domainPlaces struct {
	selector, blockPSV, transactionPSV, dif int
	init, checkGen                          flag
}

var (
	wirePlaces   = domainPlaces{selector: 2, blockPSV: 8, transactionPSV: 24, dif: 32, init: 130, checkGen: 131}
	memoryPlaces = domainPlaces{selector: 3, blockPSV: 12, transactionPSV: 28, dif: 48, init: 134, checkGen: 135}
)

const (
	difSeedOnes     = 0x08
	difIncrementRef = 0x40
)

func (s *SignatureBSF) put(b []byte, combined bool) {
	switch {
	case combined:
		b[0] = bsfCombined
	case s.transaction():
		b[0] = bsfShort
	default:
		b[0] = bsfAlone
	}
	b[1] = s.CheckMask
	be.PutUint32(b[4:], s.DataLen)
	s.Wire.put(b, &wirePlaces)
	s.Memory.put(b, &memoryPlaces)
	if s.SameStructure() {
		b[0], b[wirePlaces.selector] = b[0]|bsfSameStructure, s.CopyMask
	}
}

func (d *SigDomain) put(b []byte, at *domainPlaces) {
	if !d.Signed() {
		return
	}
	psv := d.PSV
	if !d.Type.IsDIF() {
		psv |= uint32(sigFormats[d.Type]+bit[uint8](d.Seed == 0, 1)) << 24
	}
	if d.Type == TransactionCRC32C {
		at.init.put(b, d.Init)
		at.checkGen.put(b, d.CheckGen)
		be.PutUint32(b[at.transactionPSV:], psv)
		return
	}
	b[at.selector] = selector(d.BlockSize)
	be.PutUint32(b[at.blockPSV:], psv)
	if dif := b[at.dif:]; d.Type.IsDIF() {
		be.PutUint64(dif, 0xc000<<48|uint64(d.AppTag)<<32|uint64(d.RefTag))
		dif[8], dif[9] = byte(d.Type-BlockT10DIF+1), 0x80|bit[uint8](d.Seed != 0, difSeedOnes)
		dif[13] = bit[uint8](d.IncrementRef, difIncrementRef) | byte(d.Escape)
		be.PutUint16(dif[14:], 0xffff)
	}
}

func (s *SignatureBSF) parse(b []byte) bool {
	*s = SignatureBSF{CheckMask: b[1], DataLen: be.Uint32(b[4:])}
	wireSelector, same := b[wirePlaces.selector], b[0]&bsfSameStructure != 0
	if same {
		s.CopyMask, wireSelector = wireSelector, b[memoryPlaces.selector]
	}
	return b[0]&0x0f == 0 &&
		s.Wire.parse(b, &wirePlaces, wireSelector) && s.Memory.parse(b, &memoryPlaces, b[memoryPlaces.selector]) &&
		(!same || s.SameStructure()) && s.validate() == nil
}

func (d *SigDomain) parse(b []byte, at *domainPlaces, selector byte) bool {
	psv := be.Uint32(b[at.transactionPSV:])
	transaction := psv != 0
	switch {
	case transaction:
		d.Init, d.CheckGen = at.init.get(b), at.checkGen.get(b)
	case selector == 0:
		return true
	default:
		psv, d.BlockSize = be.Uint32(b[at.blockPSV:]), blockSize(selector)
	}
	d.PSV = psv & MaxIndex
	if format := byte(psv >> 24); format != 0 || transaction {
		t := slices.Index(sigFormats[:], format&^1)
		d.Type, d.Seed = SigType(t), bit[uint32](format&1 == 0, 0xffffffff)
		return t > 0 && transaction == (d.Type == TransactionCRC32C)
	}
	dif := b[at.dif:]
	d.Type, d.Seed = BlockT10DIF+SigType(dif[8]-1), bit[uint32](dif[9]&difSeedOnes != 0, 0xffffffff)
	d.AppTag, d.RefTag = be.Uint16(dif[2:]), be.Uint32(dif[4:])
	d.IncrementRef, d.Escape = dif[13]&difIncrementRef != 0, Escape(dif[13]&3)
	return d.Type.IsDIF()
}
