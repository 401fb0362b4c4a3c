package mlx5

// A field is a run of bits in a command or context. Bit 0 is the most
// significant bit of byte 0. No field crosses a 32-bit word.
type field struct{ offset, width uint }

func (f field) place() (word, shift uint, mask uint32) {
	return f.offset / 32 * 4, 32 - f.offset%32 - f.width, uint32(1<<f.width - 1)
}

func (f field) get(b []byte) uint32 {
	word, shift, mask := f.place()
	return be.Uint32(b[word:]) >> shift & mask
}

// put stores v in bits that are still zero.
func (f field) put(b []byte, v uint32) {
	word, shift, mask := f.place()
	be.PutUint32(b[word:], be.Uint32(b[word:])|v&mask<<shift)
}

// A flag is a field of one bit.
type flag uint

func (f flag) get(b []byte) bool { return b[f/8]&(0x80>>(f%8)) != 0 }

func (f flag) put(b []byte, v bool) {
	if v {
		b[f/8] |= 0x80 >> (f % 8)
	}
}

// MaxIndex is the largest number of a key, PSV, DEK, PD or QP.
const MaxIndex = 1<<24 - 1
