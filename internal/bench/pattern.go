package bench

import (
	"bytes"
	"encoding/binary"
	"fmt"
)

// A pattern is an endless run of bytes that both sides can work out from its
// seed. Offsets into it are multiples of 8.
type pattern uint64

func (p pattern) word(off int) uint64 {
	x := (uint64(p) + uint64(off)) * 0x9e3779b97f4a7c15
	return x ^ x>>29
}

// fill sets b to the bytes from off on.
func (p pattern) fill(b []byte, off int) {
	for ; len(b) >= 8; b, off = b[8:], off+8 {
		binary.LittleEndian.PutUint64(b, p.word(off))
	}
	var last [8]byte
	binary.LittleEndian.PutUint64(last[:], p.word(off))
	copy(b, last[:])
}

// stamped reports whether b's first and last whole words are those from off on.
func (p pattern) stamped(b []byte, off int) bool {
	last := len(b)&^7 - 8
	return last < 0 || load(b) == p.word(off) && load(b[last:]) == p.word(off+last)
}

// load reads a word that a peer may be writing.
//
//go:norace
func load(b []byte) uint64 {
	_ = b[7]
	return uint64(b[0]) | uint64(b[1])<<8 | uint64(b[2])<<16 | uint64(b[3])<<24 |
		uint64(b[4])<<32 | uint64(b[5])<<40 | uint64(b[6])<<48 | uint64(b[7])<<56
}

// compare checks all of message n against the bytes from off on.
func (p pattern) compare(n uint64, got []byte, off int) error {
	block := make([]byte, min(len(got), 4096))
	for at := 0; at < len(got); at += len(block) {
		want := block[:min(len(block), len(got)-at)]
		p.fill(want, off+at)
		if err := same(n, got[at:at+len(want)], want, at); err != nil {
			return err
		}
	}
	return nil
}

// same compares the part of message n that starts at byte at.
func same(n uint64, got, want []byte, at int) error {
	if bytes.Equal(got, want) {
		return nil
	}
	i := 0
	for i < len(got)-1 && got[i] == want[i] {
		i++
	}
	return fmt.Errorf("%w: byte %d of message %d is %#02x, not %#02x", ErrMismatch, at+i, n, got[i], want[i])
}

// A layout says where each message comes from and goes to. Messages take the
// slots in turn. On each pass their source moves along by a step, so that a
// message never looks like the one it replaces, though nothing writes to the source.
type layout struct {
	size, stride, slots int
	step, steps         int
}

const cacheLine = 64

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// newLayout gives messages of size bytes at least so many slots and so much memory.
func newLayout(size, slots, memory int) layout {
	l := layout{size: size, stride: roundUp(size, cacheLine), step: cacheLine, steps: 13}
	if size < cacheLine {
		l.stride = roundUp(max(size, 1), 8)
	}
	l.slots = max(1, slots, memory/l.stride)
	return l
}

func (l *layout) targetLen() int { return l.slots * l.stride }
func (l *layout) sourceLen() int { return l.targetLen() + (l.steps-1)*l.step }

// A cursor is the place of message n.
type cursor struct {
	n         uint64
	to, shift int
}

func (c *cursor) from() int { return c.to + c.shift }

func (l *layout) at(n uint64) cursor {
	slots := uint64(l.slots)
	return cursor{n, int(n%slots) * l.stride, int(n/slots%uint64(l.steps)) * l.step}
}

// advance is at(c.n+1) without the divisions.
func (l *layout) advance(c *cursor) {
	c.n++
	if c.to += l.stride; c.to == l.slots*l.stride {
		c.to = 0
		if c.shift += l.step; c.shift == l.steps*l.step {
			c.shift = 0
		}
	}
}

func miscount(got, want uint64) error {
	return fmt.Errorf("%w: %d messages arrived, not %d", ErrMismatch, got, want)
}
