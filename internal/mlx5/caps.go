package mlx5

// A CapsPage is a group of capabilities that one command returns.
type CapsPage uint16

// The pages.
const (
	GeneralCaps CapsPage = 0
	CryptoCaps  CapsPage = 0x1a
)

// Caps are the capabilities that concern keys.
type Caps struct {
	RelaxedWrite, RelaxedRead           bool
	RelaxedWriteOnPCI                   bool
	RelaxedWriteByUMR, RelaxedReadByUMR bool

	Signature, CRC32C, CRC64, Block4048 bool

	Crypto bool
	// The forms of XTS: one block to a key, or many with a tweak in either byte order.
	XTSSingleBlock, XTSBigEndian, XTSLittleEndian bool

	// KeyNesting is how deep indirect keys may nest.
	KeyNesting uint8

	// WrappedDEKs, from the crypto page, says that key material must come wrapped.
	WrappedDEKs bool
}

var capsNesting = field{0x100, 8}

func (c *Caps) flags(page CapsPage) map[flag]*bool {
	if page == CryptoCaps {
		return map[flag]*bool{0x1d: &c.WrappedDEKs}
	}
	return map[flag]*bool{
		0x70: &c.RelaxedWriteOnPCI, 0xd0: &c.RelaxedWriteByUMR, 0xd1: &c.RelaxedReadByUMR,
		0xe8: &c.RelaxedWrite, 0xe9: &c.RelaxedRead,
		0x147: &c.CRC64, 0x148: &c.CRC32C, 0x1f0: &c.Block4048, 0x217: &c.Signature,
		0x3f1: &c.XTSSingleBlock, 0x3f2: &c.XTSBigEndian, 0x468: &c.XTSLittleEndian, 0x469: &c.Crypto,
	}
}

// QueryCaps returns the command that asks for the current values of a page.
func QueryCaps(page CapsPage) Input { return newInput(CmdQueryCaps, uint16(page)<<1|1, 0) }

// CapsPage decodes CmdQueryCaps, and reports whether the page is a known one.
func (in Input) CapsPage() (CapsPage, bool) {
	page := CapsPage(in.Modifier() >> 1)
	return page, page == GeneralCaps || page == CryptoCaps
}

// PutCaps writes the reply to QueryCaps.
func (out Output) PutCaps(page CapsPage, c *Caps) {
	for f, v := range c.flags(page) {
		f.put(out[HeaderSize:], *v)
	}
	if page == GeneralCaps {
		capsNesting.put(out[HeaderSize:], uint32(c.KeyNesting))
	}
}

// Caps decodes the reply to QueryCaps into that page's fields of c.
func (out Output) Caps(page CapsPage, c *Caps) {
	for f, v := range c.flags(page) {
		*v = f.get(out[HeaderSize:])
	}
	if page == GeneralCaps {
		c.KeyNesting = uint8(capsNesting.get(out[HeaderSize:]))
	}
}
