package mlx5

// Sizes of the parts of a DEK's material in bytes.
const (
	KeyTagSize = 8
	// WrapOverhead is what AES key wrap adds.
	WrapOverhead = 8
)

// A DEK describes a data encryption key for AES-XTS.
type DEK struct {
	PD             uint32
	AES256, HasTag bool
	// Opaque is the program's own, and comes back from a query.
	Opaque [8]byte
	// Failed is set by a query for a key in the error state.
	Failed bool
}

var (
	dekState   = field{0x40, 8}
	dekKeySize = field{0x54, 4}
	dekPurpose = field{0x5c, 4}
	dekPD      = field{0x68, 24}
)

const (
	dekHasTag flag = 0x58

	dekOpaque   = 0x180 / 8
	dekMaterial = 0x200 / 8
	purposeXTS  = 3
)

// KeyLen returns the length of the data key and the tweak key together.
func (d *DEK) KeyLen() int { return 32 << bit[uint8](d.AES256, 1) }

// MaterialLen returns the length of the keys and the tag, before any wrapping.
func (d *DEK) MaterialLen() int { return d.KeyLen() + int(bit[uint8](d.HasTag, KeyTagSize)) }

// DEKFor describes plain material of n bytes, which must be 32, 40, 64 or 72.
func DEKFor(pd uint32, n int) (DEK, error) {
	d := DEK{PD: pd, AES256: n >= 64, HasTag: n%32 != 0}
	if n != d.MaterialLen() {
		return d, invalid("key material of %d bytes", n)
	}
	return d, nil
}

func (d *DEK) put(b []byte) {
	dekState.put(b, bit[uint32](d.Failed, 1))
	dekKeySize.put(b, bit[uint32](d.AES256, 1))
	dekHasTag.put(b, d.HasTag)
	dekPurpose.put(b, purposeXTS)
	dekPD.put(b, d.PD)
	copy(b[dekOpaque:], d.Opaque[:])
}

func parseDEK(b []byte) (DEK, bool) {
	return DEK{
		PD: dekPD.get(b), AES256: dekKeySize.get(b) == 1, HasTag: dekHasTag.get(b),
		Opaque: [8]byte(b[dekOpaque:]), Failed: dekState.get(b) != 0,
	}, dekKeySize.get(b) <= 1 && dekPurpose.get(b) == purposeXTS
}

// CreateDEK returns the command that makes a DEK from plain or wrapped
// material: data key, tweak key and tag. The caller clears it after use.
func CreateDEK(d *DEK, material []byte) (Input, error) {
	if n := d.MaterialLen(); d.PD > MaxIndex || len(material) != n && len(material) != n+WrapOverhead {
		return nil, invalid("key material of %d bytes in PD %#x", len(material), d.PD)
	}
	in := newInput(CmdCreateObject, ObjectDEK, 0)
	d.put(in[HeaderSize:])
	copy(in[HeaderSize+dekMaterial:], material)
	return in, nil
}

// CreateDEK decodes CmdCreateObject, and reports whether it is for an XTS key.
// The material points into the command, and has the length of the wrapped form.
func (in Input) CreateDEK() (d DEK, material []byte, ok bool) {
	d, ok = parseDEK(in[HeaderSize:])
	return d, in[HeaderSize+dekMaterial:][:d.MaterialLen()+WrapOverhead], ok
}

// QueryDEK returns the command that describes a DEK.
func QueryDEK(id uint32) Input { return dekCommand(CmdQueryObject, id) }

// DestroyDEK returns the command that destroys a DEK.
func DestroyDEK(id uint32) Input { return dekCommand(CmdDestroyObject, id) }

func dekCommand(c Command, id uint32) Input {
	in := newInput(c, ObjectDEK, 0)
	cmdObjectID.put(in, id)
	return in
}

// PutDEK writes the reply to QueryDEK.
func (out Output) PutDEK(d *DEK) { d.put(out[HeaderSize:]) }

// DEK decodes the reply to QueryDEK.
func (out Output) DEK() DEK {
	d, _ := parseDEK(out[HeaderSize:])
	return d
}
