package mlx5

import "fmt"

// A Command is the opcode of a DevX command.
type Command uint16

// The commands. The last three act on DEKs.
const (
	CmdQueryCaps     Command = 0x100
	CmdCreateKey     Command = 0x200
	CmdDestroyKey    Command = 0x202
	CmdCreatePSV     Command = 0x600
	CmdDestroyPSV    Command = 0x601
	CmdCreateObject  Command = 0xa00
	CmdQueryObject   Command = 0xa02
	CmdDestroyObject Command = 0xa03
)

// ObjectDEK is the object type of a data encryption key.
const ObjectDEK = 0x000c

// Sizes of commands and replies in bytes.
const (
	// HeaderSize is the size of the shortest command and of the shortest reply.
	HeaderSize = 16

	createKeySize = 272
	psvReplySize  = 32
	dekSize       = 272
	capsReplySize = 4112
)

// Sizes returns the least lengths of the command and of its reply, or zeros if it is unknown.
func (c Command) Sizes() (in, out int) {
	switch c {
	case CmdQueryCaps:
		return HeaderSize, capsReplySize
	case CmdCreateKey:
		return createKeySize, HeaderSize
	case CmdCreatePSV:
		return HeaderSize, psvReplySize
	case CmdCreateObject:
		return dekSize, HeaderSize
	case CmdQueryObject:
		return HeaderSize, dekSize
	case CmdDestroyKey, CmdDestroyPSV, CmdDestroyObject:
		return HeaderSize, HeaderSize
	}
	return 0, 0
}

// A Status is the outcome of a command. Any but StatusOK is an error.
type Status uint8

// The outcomes.
const (
	StatusOK           Status = 0x00
	StatusInternal     Status = 0x01
	StatusBadOpcode    Status = 0x02
	StatusBadParameter Status = 0x03
	StatusBadResource  Status = 0x05
	StatusBusy         Status = 0x06
	StatusLimit        Status = 0x08
	StatusBadState     Status = 0x09
	StatusNoResources  Status = 0x0f
	StatusBadInputLen  Status = 0x50
	StatusBadOutputLen Status = 0x51
)

var statusNames = map[Status]string{
	StatusInternal: "internal error", StatusBadOpcode: "bad opcode", StatusBadParameter: "bad parameter",
	StatusBadResource: "bad resource", StatusBusy: "resource busy", StatusLimit: "limit exceeded",
	StatusBadState: "bad resource state", StatusNoResources: "no resources",
	StatusBadInputLen: "bad input length", StatusBadOutputLen: "bad output length",
}

func (s Status) Error() string {
	if name, ok := statusNames[s]; ok {
		return "command failed: " + name
	}
	return fmt.Sprintf("command failed: status %#x", uint8(s))
}

var (
	cmdIndex      = field{0x48, 24}
	cmdObjectID   = field{0x40, 32}
	cmdEntryCount = field{0x300, 32}
	cmdPSVCount   = field{0x40, 4}
)

// An Input is the bytes of a command, at least HeaderSize of them. Its decoders
// need as many as Command.Sizes says.
type Input []byte

func newInput(c Command, modifier uint16, extra int) Input {
	size, _ := c.Sizes()
	in := make(Input, size+extra)
	be.PutUint16(in, uint16(c))
	be.PutUint16(in[6:], modifier)
	return in
}

// Command returns the opcode.
func (in Input) Command() Command { return Command(be.Uint16(in)) }

// Modifier returns the modifier or the object type.
func (in Input) Modifier() uint16 { return be.Uint16(in[6:]) }

// Index returns the key index or PSV that a command destroys.
func (in Input) Index() uint32 { return cmdIndex.get(in) }

// ObjectID returns the object that a command queries or destroys.
func (in Input) ObjectID() uint32 { return cmdObjectID.get(in) }

// NewOutput returns room for the reply.
func (in Input) NewOutput() Output {
	_, size := in.Command().Sizes()
	return make(Output, size)
}

// An Output is the bytes of a reply. Its encoders need them zeroed.
type Output []byte

// Err returns the Status of a command that failed, or nil.
func (out Output) Err() error {
	if s := Status(out[0]); s != StatusOK {
		return s
	}
	return nil
}

// PutStatus sets the outcome.
func (out Output) PutStatus(s Status) { out[0] = byte(s) }

// Key returns the key that CmdCreateKey made with the given tag.
func (out Output) Key(tag uint8) uint32 { return cmdIndex.get(out)<<8 | uint32(tag) }

// PutKey writes the reply to CmdCreateKey.
func (out Output) PutKey(key uint32) { cmdIndex.put(out, key>>8) }

// ObjectID returns the object that CmdCreateObject made.
func (out Output) ObjectID() uint32 { return cmdObjectID.get(out) }

// PutObjectID writes the reply to CmdCreateObject.
func (out Output) PutObjectID(id uint32) { cmdObjectID.put(out, id) }

// MaxPSVs is how many PSVs one command can make.
const MaxPSVs = 4

func psvIndex(i int) field { return field{0x88 + 0x20*uint(i), 24} }

// PSV returns the i'th PSV that CmdCreatePSV made.
func (out Output) PSV(i int) uint32 { return psvIndex(i).get(out) }

// PutPSV writes part of the reply to CmdCreatePSV.
func (out Output) PutPSV(i int, index uint32) { psvIndex(i).put(out, index) }

// PoolTag is the tag of the keys that PoolKey describes.
const PoolTag = 0x42

// PoolKey returns the context of a free indirect key, as SPDK's pools make them.
func PoolKey(pd uint32, crypto, signature bool, caps *Caps) KeyContext {
	return KeyContext{
		Free: true, AllowUMR: true, Mode: ModeKLM, QPN: NoQP, Tag: PoolTag, PD: pd, MaxEntries: 128,
		Rights:      MayReadLocal | MayWriteLocal | MayReadRemote | MayWriteRemote,
		RelaxedRead: caps.RelaxedRead, RelaxedWrite: caps.RelaxedWrite,
		BSFEnable: crypto || signature, Crypto: crypto,
		MaxBSFOctowords: bit[uint32](crypto, BSFOctowords) + bit[uint32](signature, BSFOctowords),
	}
}

// CreateKey returns the command that makes a key, with its first entries if any.
func CreateKey(c *KeyContext, entries []SGE) (Input, error) {
	if c.PD > MaxIndex || c.QPN > MaxIndex {
		return nil, invalid("a QP or PD number is wider than 24 bits")
	}
	in := newInput(CmdCreateKey, 0, pad4(len(entries))*Octoword)
	c.put(in[HeaderSize:])
	cmdEntryCount.put(in, uint32(len(entries)))
	for i, e := range entries {
		e.Put(in[createKeySize+i*Octoword:])
	}
	return in, nil
}

// CreateKey decodes CmdCreateKey, and reports whether its entries are all there.
func (in Input) CreateKey() (c KeyContext, entries []SGE, ok bool) {
	n, list := uint64(cmdEntryCount.get(in)), in[createKeySize:]
	if n*Octoword > uint64(len(list)) {
		return c, nil, false
	}
	return parseKeyContext(in[HeaderSize:]), parseEntries(make([]SGE, n), list), true
}

// DestroyKey returns the command that destroys a key.
func DestroyKey(key uint32) Input {
	in := newInput(CmdDestroyKey, 0, 0)
	cmdIndex.put(in, key>>8)
	return in
}

// CreatePSV returns the command that makes n PSVs.
func CreatePSV(pd uint32, n int) (Input, error) {
	if pd > MaxIndex || n < 1 || n > MaxPSVs {
		return nil, invalid("%d PSVs in PD %#x", n, pd)
	}
	in := newInput(CmdCreatePSV, 0, 0)
	cmdPSVCount.put(in, uint32(n))
	cmdIndex.put(in, pd)
	return in, nil
}

// CreatePSV decodes CmdCreatePSV.
func (in Input) CreatePSV() (pd uint32, n int) { return cmdIndex.get(in), int(cmdPSVCount.get(in)) }

// DestroyPSV returns the command that destroys a PSV.
func DestroyPSV(index uint32) Input {
	in := newInput(CmdDestroyPSV, 0, 0)
	cmdIndex.put(in, index)
	return in
}
