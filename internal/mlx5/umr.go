package mlx5

import "fmt"

// Checks are the conditions under which a UMR fails.
type Checks uint8

// The checks, as in the first byte of the UMR control segment.
const (
	FailIfFree     Checks = 0x40
	FailUnlessFree Checks = 0x20
	// TranslationOffset says that the WQE has no BSF. The offset is always zero.
	TranslationOffset Checks = 0x10
	// FailIfOtherQP passes a key that is unbound or bound to the posting QP.
	FailIfOtherQP Checks = 0x08

	umrInline = 0x80
)

// Limits of a UMR.
const (
	// MaxEntries is how many translation entries fit in a WQE. Each BSF takes
	// the room of four, and the header of an interleaved layout that of one.
	MaxEntries = MaxOctowords/4*4 - umrHeaderOctowords
	// MaxEntryLen is the most bytes in one entry of a list.
	MaxEntryLen = 1 << 31
	// MaxStride is the largest count and step of an interleaved entry.
	MaxStride = 1<<16 - 1

	// Interleaved, in the place of a key, marks the header of an interleaved
	// layout. No memory has it.
	Interleaved = 0x400

	umrHeaderOctowords = 8
)

// A Stride is an entry of an interleaved layout. Round r takes Count bytes at
// Addr + r*Step.
type Stride struct {
	Addr        uint64
	Key         uint32
	Count, Step uint32
}

// A UMR is a request to change a key: to configure, bind or invalidate it.
//
// SPDK's form has the mask MaskFree|MaskLength, plus MaskSigErrorCount with a
// signature. rdma-core's has MaskFree|MaskTag and whatever else is being set,
// with the key's tag and NoQP in the context.
type UMR struct {
	Key     uint32
	Checks  Checks
	Mask    Mask
	Context KeyContext

	// Entries, or Rounds rounds of Strides, replace the key's layout.
	Entries []SGE
	Strides []Stride
	Rounds  uint32

	// If either BSF is present, they replace both of the key's.
	HasSignature, HasCrypto bool
	Signature               SignatureBSF
	Crypto                  CryptoBSF
}

// InvalidateUMR returns the request that frees a key.
func InvalidateUMR(key uint32) UMR {
	return UMR{
		Key: key, Checks: TranslationOffset | FailIfOtherQP, Mask: MaskFree | MaskTag | MaskQPN,
		Context: KeyContext{Free: true, QPN: NoQP},
	}
}

// A Bind opens a range of a region through a window. An empty range unbinds it.
type Bind struct {
	Type2 bool
	// Key is the window's key, whose tag becomes that of NewKey. QPN is the posting QP.
	Key, NewKey, QPN                           uint32
	Range                                      SGE
	RemoteRead, RemoteWrite, Atomic, ZeroBased bool
}

// BindUMR sets u to the request for b. It keeps the range in entry.
func BindUMR(u *UMR, b Bind, entry *[1]SGE) {
	entry[0] = b.Range
	*u = b.umr()
	if b.Range.Len != 0 {
		u.Entries = entry[:]
	}
}

func (b Bind) umr() UMR {
	u := UMR{
		Key: b.Key, Checks: TranslationOffset, Mask: MaskFree | MaskTag,
		Context: KeyContext{QPN: NoQP, Tag: uint8(b.NewKey), Free: b.Range.Len == 0},
	}
	c := &u.Context
	if b.Type2 {
		u.Checks, u.Mask, c.QPN = u.Checks|FailUnlessFree, u.Mask|MaskQPN, b.QPN
	}
	if c.Free {
		return u
	}
	u.Mask |= MaskLength | MaskStart | MaskAccess
	c.Length = uint64(b.Range.Len)
	if !b.ZeroBased {
		c.Start = b.Range.Addr
	}
	c.Rights = bit(b.RemoteRead, MayReadRemote) | bit(b.RemoteWrite, MayWriteRemote) | bit(b.Atomic, MayAtomic)
	return u
}

func bit[T ~uint8 | ~uint32](set bool, v T) T {
	if set {
		return v
	}
	return 0
}

// EntryCount returns the translation entries, without padding.
func (u *UMR) EntryCount() int {
	if len(u.Strides) > 0 {
		return 1 + len(u.Strides)
	}
	return len(u.Entries)
}

// BSFOctowords returns the size of the BSFs.
func (u *UMR) BSFOctowords() int {
	return int(bit[uint8](u.HasSignature, BSFOctowords) + bit[uint8](u.HasCrypto, BSFOctowords))
}

// Octowords returns the size of the WQE.
func (u *UMR) Octowords() int { return umrHeaderOctowords + pad4(u.EntryCount()) + u.BSFOctowords() }

func pad4(n int) int { return (n + 3) &^ 3 }

// LayoutLen returns the bytes that the layout covers.
func (u *UMR) LayoutLen() (n uint64) {
	for _, e := range u.Entries {
		n += uint64(e.Len)
	}
	return n + uint64(u.roundLen())*uint64(u.Rounds)
}

func (u *UMR) roundLen() (n uint32) {
	for _, s := range u.Strides {
		n += s.Count
	}
	return n
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

// Validate returns ErrInvalid or ErrTooBig, with the cause, for a request that
// no queue can take.
func (u *UMR) Validate() error {
	if err := u.checkFields(); err != nil {
		return err
	}
	if u.Octowords() > MaxOctowords {
		return fmt.Errorf("%w: %d, and %d fit", ErrTooBig, u.EntryCount(), MaxEntries-u.BSFOctowords())
	}
	return nil
}

func (u *UMR) checkFields() error {
	for _, e := range u.Entries {
		if e.Len > MaxEntryLen || e.Key == Interleaved {
			return invalid("an entry of %d bytes under key %#x", e.Len, e.Key)
		}
	}
	for _, s := range u.Strides {
		if s.Count > MaxStride || s.Step > MaxStride {
			return invalid("a count of %d or a stride of %d is above %d", s.Count, s.Step, MaxStride)
		}
	}
	switch {
	case len(u.Entries) > 0 && len(u.Strides) > 0:
		return invalid("both a list and an interleaved layout")
	case u.Mask&MaskLength != 0 && u.EntryCount() == 0:
		return invalid("a layout with no entries")
	case u.Mask&MaskLength != 0 && u.Context.Length != u.LayoutLen():
		return invalid("the length is %d, and the entries cover %d", u.Context.Length, u.LayoutLen())
	case u.Context.QPN > MaxIndex || u.Context.PD > MaxIndex:
		return invalid("a QP or PD number is wider than 24 bits")
	case u.Checks&TranslationOffset != 0 && u.BSFOctowords() != 0:
		return invalid("both a translation offset and a BSF")
	}
	if u.HasSignature {
		if err := u.Signature.validate(); err != nil {
			return err
		}
	}
	if !u.HasCrypto {
		return nil
	}
	if s := &u.Signature; u.HasSignature && s.Wire.Signed() && s.Memory.Signed() && !u.Crypto.Order.SignatureInside() {
		return invalid("a signature outside the encryption cannot be in both domains")
	}
	return u.Crypto.validate()
}

// put writes the WQE after its control segment.
func (u *UMR) put(w []byte) {
	clear(w[Octoword:])
	entries := pad4(u.EntryCount())
	w[16] = umrInline | byte(u.Checks)
	be.PutUint32(w[20:], uint32(entries)<<16|uint32(u.BSFOctowords()))
	be.PutUint64(w[24:], uint64(u.Mask))
	u.Context.put(w[BlockSize:])

	list := w[umrHeaderOctowords*Octoword:]
	for i, e := range u.Entries {
		e.Put(list[i*Octoword:])
	}
	if len(u.Strides) > 0 {
		SGE{Len: u.roundLen(), Key: Interleaved, Addr: uint64(u.Rounds)<<32 | uint64(len(u.Strides))}.Put(list)
	}
	for i, s := range u.Strides {
		SGE{Len: s.Step<<16 | s.Count, Key: s.Key, Addr: s.Addr}.Put(list[(i+1)*Octoword:])
	}

	bsf := list[entries*Octoword:]
	if u.HasSignature {
		u.Signature.put(bsf, u.HasCrypto)
		bsf = bsf[bsfSize:]
	}
	if u.HasCrypto {
		u.Crypto.put(bsf, u.HasSignature)
	}
}

// PostUMR adds a UMR to the ring. A full ring is reported before too many
// entries, so a caller that retries must Validate first.
func (q *SendQueue) PostUMR(u *UMR, flags Flags, id uint64, scratch *[MaxWQE]byte) (*Slot, error) {
	if err := u.checkFields(); err != nil {
		return nil, err
	}
	w, err := q.Reserve(u.Octowords(), scratch)
	if err != nil {
		return nil, err
	}
	if q.MaxEntries != 0 && u.EntryCount() > q.MaxEntries {
		return nil, ErrTooBig
	}
	u.put(w)
	return q.Commit(w, OpUMR, flags, u.Key, id), nil
}

// Encode returns a valid u as a WQE that is in no ring.
func (u *UMR) Encode() WQE {
	w := make(WQE, u.Octowords()*Octoword)
	w[3], w[7] = byte(OpUMR), byte(u.Octowords())
	be.PutUint32(w[12:], u.Key)
	u.put(w)
	return w
}

// A LayoutBuffer holds the layout of a decoded UMR.
type LayoutBuffer struct {
	entries [MaxEntries]SGE
	strides [MaxEntries]Stride
}

// UMR decodes w, and reports whether it is a well-formed UMR with inline
// entries. Padding is dropped from the layout, which points into buf.
func (w WQE) UMR(buf *LayoutBuffer) (u UMR, ok bool) {
	const header = umrHeaderOctowords * Octoword
	if w.Opcode() != OpUMR || len(w) < header || w[16]&umrInline == 0 {
		return u, false
	}
	u.Key, u.Checks, u.Mask = w.Imm(), Checks(w[16]&^umrInline), Mask(be.Uint64(w[24:]))
	u.Context = parseKeyContext(w[BlockSize:])
	entries, bsfs := int(be.Uint16(w[20:])), int(be.Uint16(w[22:]))
	if entries > MaxEntries || entries%4 != 0 || len(w) != header+(entries+bsfs)*Octoword ||
		u.Checks&TranslationOffset != 0 && bsfs != 0 {
		return u, false
	}

	list, bsf := w[header:header+entries*Octoword], w[header+entries*Octoword:]
	if entries > 0 && ParseSGE(list).Key == Interleaved {
		head := ParseSGE(list)
		n := int(uint16(head.Addr))
		if n == 0 || n >= entries {
			return u, false
		}
		u.Strides, u.Rounds = buf.strides[:n], uint32(head.Addr>>32)
		for i := range u.Strides {
			e := ParseSGE(list[(i+1)*Octoword:])
			u.Strides[i] = Stride{Addr: e.Addr, Key: e.Key, Count: e.Len & MaxStride, Step: e.Len >> 16}
		}
		if u.roundLen() != head.Len {
			return u, false
		}
	} else if entries > 0 {
		u.Entries = parseEntries(buf.entries[:entries], list)
	}

	switch {
	case bsfs == 0:
		return u, true
	case bsfs == BSFOctowords && isCryptoBSF(bsf):
		u.HasCrypto = true
		return u, u.Crypto.parse(bsf)
	case bsfs == BSFOctowords:
		u.HasSignature = true
		return u, u.Signature.parse(bsf)
	}
	u.HasSignature, u.HasCrypto = true, true
	return u, bsfs == 2*BSFOctowords && u.Signature.parse(bsf) && u.Crypto.parse(bsf[bsfSize:])
}

// parseEntries fills entries from list, and returns them without their padding.
func parseEntries(entries []SGE, list []byte) []SGE {
	n := min(1, len(entries))
	for i := range entries {
		if entries[i] = ParseSGE(list[i*Octoword:]); entries[i] != (SGE{}) {
			n = i + 1
		}
	}
	return entries[:n]
}
