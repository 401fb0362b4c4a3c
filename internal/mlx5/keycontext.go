package mlx5

// Rights are what a key allows.
type Rights uint8

// The rights, as in byte 2 of a key context.
const (
	MayReadLocal   Rights = 0x04
	MayWriteLocal  Rights = 0x08
	MayReadRemote  Rights = 0x10
	MayWriteRemote Rights = 0x20
	MayAtomic      Rights = 0x40

	allRights Rights = 0x7c
)

// NoQP is the QPN of a key that is bound to no QP.
const NoQP = 0xffffff

// ModeKLM is the Mode of a key whose entries name other keys.
const ModeKLM = 2

// A KeyContext describes a key. CREATE_MKEY sets all of it, and a UMR the part
// that its mask names.
type KeyContext struct {
	Start, Length uint64
	QPN, PD       uint32
	Rights        Rights
	Tag           uint8
	// Free means that the key carries no traffic.
	Free                      bool
	BSFEnable                 bool
	RemoteInvalidate          bool
	RelaxedRead, RelaxedWrite bool
	// SigErrorCount is the low bit of the count of signature errors that the
	// program has seen, plus one.
	SigErrorCount bool

	// These are fixed when the key is made.
	AllowUMR, Crypto            bool
	Mode                        uint8
	MaxEntries, MaxBSFOctowords uint32
}

const (
	keyContextSize = 64

	keyFree             flag = 0x1
	keyRelaxedWrite     flag = 0xd
	keyAllowUMR         flag = 0x10
	keyBSFEnable        flag = 0x61
	keySigErrorCount    flag = 0x65
	keyRemoteInvalidate flag = 0x67
	keyRelaxedRead      flag = 0x1d9
	keyCrypto           flag = 0x1e4
)

// put writes the context into zeroed bytes.
func (c *KeyContext) put(b []byte) {
	b = b[:keyContextSize]
	b[2] = byte(c.Rights&allRights) | c.Mode&3
	be.PutUint32(b[4:], c.QPN<<8|uint32(c.Tag))
	be.PutUint32(b[12:], c.PD&MaxIndex)
	be.PutUint64(b[16:], c.Start)
	be.PutUint64(b[24:], c.Length)
	be.PutUint32(b[32:], c.MaxBSFOctowords)
	be.PutUint32(b[52:], c.MaxEntries)
	keyFree.put(b, c.Free)
	keyRelaxedWrite.put(b, c.RelaxedWrite)
	keyAllowUMR.put(b, c.AllowUMR)
	keyBSFEnable.put(b, c.BSFEnable)
	keySigErrorCount.put(b, c.SigErrorCount)
	keyRemoteInvalidate.put(b, c.RemoteInvalidate)
	keyRelaxedRead.put(b, c.RelaxedRead)
	keyCrypto.put(b, c.Crypto)
}

func parseKeyContext(b []byte) KeyContext {
	b = b[:keyContextSize]
	return KeyContext{
		Rights: Rights(b[2]) & allRights, Mode: b[2] & 3,
		QPN: be.Uint32(b[4:]) >> 8, Tag: b[7], PD: be.Uint32(b[12:]) & MaxIndex,
		Start: be.Uint64(b[16:]), Length: be.Uint64(b[24:]),
		MaxBSFOctowords: be.Uint32(b[32:]), MaxEntries: be.Uint32(b[52:]),
		Free: keyFree.get(b), AllowUMR: keyAllowUMR.get(b), Crypto: keyCrypto.get(b),
		BSFEnable: keyBSFEnable.get(b), SigErrorCount: keySigErrorCount.get(b),
		RemoteInvalidate: keyRemoteInvalidate.get(b),
		RelaxedRead:      keyRelaxedRead.get(b), RelaxedWrite: keyRelaxedWrite.get(b),
	}
}

// A Mask names the fields of a KeyContext that a UMR changes.
type Mask uint64

// The fields.
const (
	MaskLength           Mask = 1 << 0
	MaskStart            Mask = 1 << 6
	MaskPD               Mask = 1 << 7
	MaskRemoteInvalidate Mask = 1 << 8
	MaskSigErrorCount    Mask = 1 << 9
	MaskBSFEnable        Mask = 1 << 12
	MaskTag              Mask = 1 << 13
	MaskQPN              Mask = 1 << 14
	MaskReadLocal        Mask = 1 << 17
	MaskWriteLocal       Mask = 1 << 18
	MaskReadRemote       Mask = 1 << 19
	MaskWriteRemote      Mask = 1 << 20
	MaskAtomic           Mask = 1 << 21
	MaskRelaxedWrite     Mask = 1 << 25
	MaskFree             Mask = 1 << 29
	MaskRelaxedRead      Mask = 1 << 47

	// MaskAccess is every right but local reading.
	MaskAccess = MaskWriteLocal | MaskReadRemote | MaskWriteRemote | MaskAtomic
)

// Apply copies the fields that m names from src.
func (c *KeyContext) Apply(src *KeyContext, m Mask) {
	take(m&MaskLength, &c.Length, src.Length)
	take(m&MaskStart, &c.Start, src.Start)
	take(m&MaskPD, &c.PD, src.PD)
	take(m&MaskRemoteInvalidate, &c.RemoteInvalidate, src.RemoteInvalidate)
	take(m&MaskSigErrorCount, &c.SigErrorCount, src.SigErrorCount)
	take(m&MaskBSFEnable, &c.BSFEnable, src.BSFEnable)
	take(m&MaskTag, &c.Tag, src.Tag)
	take(m&MaskQPN, &c.QPN, src.QPN)
	take(m&MaskRelaxedWrite, &c.RelaxedWrite, src.RelaxedWrite)
	take(m&MaskFree, &c.Free, src.Free)
	take(m&MaskRelaxedRead, &c.RelaxedRead, src.RelaxedRead)
	rights := Rights(m>>15) & allRights // the mask has them in the same order
	c.Rights = c.Rights&^rights | src.Rights&rights
}

func take[T any](wanted Mask, dst *T, v T) {
	if wanted != 0 {
		*dst = v
	}
}
