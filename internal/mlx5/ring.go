// Package mlx5 encodes and decodes the work queue entries (WQEs), completion
// queue entries (CQEs) and commands of ConnectX adapters, and keeps the books
// of their rings. All integers are big-endian.
package mlx5

import (
	"encoding/binary"
	"math/bits"
	"unsafe"
)

var be = binary.BigEndian

// putWord is be.PutUint64 for a value with bytes that the compiler knows to be
// zero. It would store those one by one, and stall the load that follows.
func putWord(b []byte, v uint64) { binary.LittleEndian.PutUint64(b, bits.ReverseBytes64(v)) }

// Sizes in bytes.
const (
	PageSize  = 4096
	BlockSize = 64
	Octoword  = 16
	// MaxOctowords is the size of the largest WQE.
	MaxOctowords = 63
	// MaxWQE is the room that any WQE fits in.
	MaxWQE = 1024
)

// A Page is one piece of a ring.
type Page = [PageSize]byte

// A Ring is a circular buffer whose pages need not be adjacent.
type Ring struct {
	Pages []*Page
	// Size is the ring's length in bytes, a power of two.
	Size uint32
}

// From returns the bytes from an offset, which wraps, to the end of their page
// or of the ring.
func (r *Ring) From(offset uint32) []byte {
	offset &= r.Size - 1
	return r.Pages[offset/PageSize][offset%PageSize : min(r.Size, PageSize)]
}

// At views the ring at an offset, which wraps, as a T. The size of T must be a
// power of two that divides the offset and is no larger than the ring or a page.
// Unlike From it checks none of that, which small messages notice.
func At[T any](r *Ring, offset uint32) *T {
	offset &= r.Size - 1
	return (*T)(unsafe.Add(unsafe.Pointer(r.Pages[offset/PageSize]), offset%PageSize))
}

// Block returns the block with the given counter.
func (r *Ring) Block(counter uint16) *[BlockSize]byte {
	return At[[BlockSize]byte](r, uint32(counter)*BlockSize)
}

// Write copies b in at an offset, wrapping.
func (r *Ring) Write(offset uint32, b []byte) {
	for len(b) > 0 {
		n := copy(r.From(offset), b)
		offset, b = offset+uint32(n), b[n:]
	}
}

// WQE returns the send WQE whose first block has the given counter. One that
// crosses a page or the ring's end is joined in scratch.
func (r *Ring) WQE(counter uint16, scratch *[MaxWQE]byte) WQE {
	first := r.Block(counter)
	size := max(1, WQE(first[:]).Octowords()) * Octoword
	if size <= BlockSize {
		return first[:size]
	}
	offset := uint32(counter) * BlockSize
	if b := r.From(offset); size <= len(b) {
		return b[:size]
	}
	for n := 0; n < size; {
		n += copy(scratch[n:size], r.From(offset+uint32(n)))
	}
	return scratch[:size]
}
