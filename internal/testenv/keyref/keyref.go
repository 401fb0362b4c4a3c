// Package keyref is a slow, plain model of transforming keys, for tests. It
// shares no code with the adapter, and works on whole streams.
package keyref

import (
	"crypto/aes"
	"crypto/subtle"
	"encoding/binary"
	"math/rand/v2"
	"slices"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// A Case is a transform, with the two streams that it turns into each other.
type Case struct {
	HasCrypto, HasSignature bool
	// Crypto has a little-endian tweak and no DEK; Signature has no PSV.
	Crypto    mlx5.CryptoBSF
	Signature mlx5.SignatureBSF
	Key       []byte

	Memory, Wire []byte
}

// Bytes returns n bytes that depend only on the seed.
func Bytes(seed byte, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b)
	return b
}

var blockSizes = rapid.SampledFrom([]uint32{512, 512, 520, 520, 4048, 4096, 4160})

// Draw returns any valid transform over a few blocks.
func Draw(t *rapid.T) *Case {
	c := &Case{HasCrypto: rapid.Bool().Draw(t, "crypto")}
	s, step := &c.Signature, 1
	sides := []*mlx5.SigDomain{&s.Wire, &s.Memory}
	switch rapid.IntRange(0, 3).Draw(t, "signature") {
	case 1:
		*rapid.SampledFrom(sides).Draw(t, "side") = mlx5.SigDomain{Type: mlx5.TransactionCRC32C, Seed: drawSeed(t), Init: true, CheckGen: true}
	case 2:
		size := blockSizes.Draw(t, "block")
		*rapid.SampledFrom(sides).Draw(t, "side"), step = drawDomain(t, size), int(size)
	case 3:
		sizes := rapid.SampledFrom([][2]uint32{{512, 512}, {520, 520}, {512, 4096}, {4160, 520}}).Draw(t, "blocks")
		s.Wire, s.Memory, step = drawDomain(t, sizes[0]), drawDomain(t, sizes[1]), int(max(sizes[0], sizes[1]))
	}
	c.HasSignature = s.Wire.Signed() || s.Memory.Signed()
	s.CheckMask, s.CopyMask, s.DataLen = mlx5.FieldAll, s.DefaultCopyMask(), mlx5.WholeKey

	if c.HasCrypto {
		c.Key = Bytes(rapid.Byte().Draw(t, "key"), rapid.SampledFrom([]int{32, 64}).Draw(t, "key size"))
		c.Crypto = mlx5.CryptoBSF{
			Order: rapid.SampledFrom(orders(s)).Draw(t, "order"), BlockSize: blockSizes.Draw(t, "unit"),
			Tweak: mlx5.PutTweak(rapid.Uint64().Draw(t, "tweak"), rapid.Uint64().Draw(t, "tweak high"), false),
		}
	}
	n := step * rapid.IntRange(1, max(3, 10000/step)).Draw(t, "blocks")
	for c.HasCrypto && !c.legal(n) {
		n += step
	}
	if step == 1 && c.HasSignature {
		s.DataLen = uint32(n)
	}
	c.Fill(Bytes(rapid.Byte().Draw(t, "data"), n))
	return c
}

// orders returns the orders in which no signature is made or checked over the
// cipher's output when it is meant to be inside, or the reverse.
func orders(s *mlx5.SignatureBSF) []mlx5.Order {
	all := []mlx5.Order{mlx5.SignThenEncrypt, mlx5.DecryptThenSign}
	if !s.Memory.Signed() {
		all = append(all, mlx5.EncryptThenSign)
	}
	if !s.Wire.Signed() {
		all = append(all, mlx5.SignThenDecrypt)
	}
	return all
}

func drawSeed(t *rapid.T) uint32 { return rapid.SampledFrom([]uint32{0, 0xffffffff}).Draw(t, "seed") }

func drawDomain(t *rapid.T, size uint32) mlx5.SigDomain {
	d := mlx5.SigDomain{
		Type:      mlx5.SigType(rapid.IntRange(int(mlx5.BlockCRC32), int(mlx5.BlockT10DIFIP)).Draw(t, "type")),
		BlockSize: size, Seed: drawSeed(t),
	}
	if d.Type.IsDIF() {
		d.AppTag, d.RefTag = rapid.Uint16().Draw(t, "app"), rapid.Uint32().Draw(t, "ref")
		d.IncrementRef = rapid.Bool().Draw(t, "increment")
	}
	return d
}

func (c *Case) cipherAtWire() bool { return c.Crypto.Order == 0 || c.Crypto.Order == 3 }

// legal reports whether n bytes of data give the cipher a length that it takes.
func (c *Case) legal(n int) bool {
	d := &c.Signature.Memory
	if c.cipherAtWire() {
		d = &c.Signature.Wire
	}
	if d.BlockSize != 0 {
		n += n / int(d.BlockSize) * d.Type.FieldSize()
	} else {
		n += d.Type.FieldSize()
	}
	unit := int(c.Crypto.BlockSize)
	return n%unit == 0 || n%16 == 0 && n%unit >= 16 && n%unit <= unit-16
}

// Fill sets both streams from the data that the signature step sees.
func (c *Case) Fill(data []byte) {
	c.Memory, c.Wire = Sign(&c.Signature.Memory, data), Sign(&c.Signature.Wire, data)
	switch encryptsWire := c.Crypto.Order%2 == 0; {
	case !c.HasCrypto:
	case c.cipherAtWire():
		c.Wire = XTS(c.Key, c.Wire, int(c.Crypto.BlockSize), c.Crypto.Tweak, encryptsWire)
	default:
		c.Memory = XTS(c.Key, c.Memory, int(c.Crypto.BlockSize), c.Crypto.Tweak, !encryptsWire)
	}
}

// Sign returns data with the domain's fields.
func Sign(d *mlx5.SigDomain, data []byte) (out []byte) {
	if !d.Signed() {
		return slices.Clone(data)
	}
	size, ref, seed := int(d.BlockSize), d.RefTag, uint64(int32(d.Seed))
	if size == 0 {
		size = len(data)
	}
	be, le := binary.BigEndian, binary.LittleEndian
	for block := range slices.Chunk(data, size) {
		out = append(out, block...)
		switch d.Type {
		case mlx5.BlockCRC32:
			out = be.AppendUint32(out, ^uint32(forward(0x04c11db7<<32, seed<<32, block)>>32))
		case mlx5.BlockCRC64:
			out = le.AppendUint64(out, ^reflected(0x9a6c9329ac4bc9b5, seed, block))
		case mlx5.BlockT10DIF:
			out = be.AppendUint16(out, uint16(forward(0x8bb7<<48, seed<<48, block)>>48))
		case mlx5.BlockT10DIFIP:
			out = be.AppendUint16(out, ^ipSum(uint16(seed), block))
		default:
			out = le.AppendUint32(out, ^uint32(reflected(0x82f63b78, seed>>32, block)))
		}
		if d.Type.IsDIF() {
			if out = be.AppendUint32(be.AppendUint16(out, d.AppTag), ref); d.IncrementRef {
				ref++
			}
		}
	}
	return out
}

func forward(poly, reg uint64, data []byte) uint64 {
	for _, b := range data {
		reg ^= uint64(b) << 56
		for range 8 {
			reg = reg<<1 ^ poly*(reg>>63)
		}
	}
	return reg
}

func reflected(poly, reg uint64, data []byte) uint64 {
	for _, b := range data {
		reg ^= uint64(b)
		for range 8 {
			reg = reg>>1 ^ poly*(reg&1)
		}
	}
	return reg
}

func ipSum(seed uint16, data []byte) uint16 {
	sum := uint32(seed)
	for pair := range slices.Chunk(data, 2) {
		sum += uint32(binary.BigEndian.Uint16(pair))
		sum = sum&0xffff + sum>>16
	}
	return uint16(sum)
}

// XTS returns data encrypted or decrypted in units, from a little-endian tweak on.
func XTS(key, data []byte, unit int, tweak [16]byte, encrypt bool) []byte {
	dataKey, _ := aes.NewCipher(key[:len(key)/2])
	tweakKey, _ := aes.NewCipher(key[len(key)/2:])
	one := func(b []byte, mask [16]byte) {
		subtle.XORBytes(b, b[:16], mask[:])
		if encrypt {
			dataKey.Encrypt(b, b)
		} else {
			dataKey.Decrypt(b, b)
		}
		subtle.XORBytes(b, b[:16], mask[:])
	}
	out := slices.Clone(data)
	for b := range slices.Chunk(out, unit) {
		var mask [16]byte
		tweakKey.Encrypt(mask[:], tweak[:])
		for ; len(b) >= 32 || len(b) == 16; b, mask = b[16:], double(mask) {
			one(b, mask)
		}
		if len(b) > 0 { // ciphertext stealing
			first, second := mask, double(mask)
			if !encrypt {
				first, second = second, first
			}
			one(b, first)
			for i := 16; i < len(b); i++ {
				b[i], b[i-16] = b[i-16], b[i]
			}
			one(b, second)
		}
		for i := range tweak {
			if tweak[i]++; tweak[i] != 0 {
				break
			}
		}
	}
	return out
}

func double(m [16]byte) (d [16]byte) {
	d[0] = m[0]<<1 ^ 0x87*(m[15]>>7)
	for i := 1; i < 16; i++ {
		d[i] = m[i]<<1 | m[i-1]>>7
	}
	return d
}

// A Piece is a range of a buffer.
type Piece struct{ Offset, Len, Step int }

// A Layout scatters a stream over a buffer: each round takes Len bytes from
// every piece in turn, and moves it on by Step. A list has one round.
type Layout struct {
	Pieces []Piece
	Rounds int
	// Size is the length of the buffer.
	Size int
}

// DrawLayout returns a layout of n bytes whose pieces are out of order and have gaps.
func DrawLayout(t *rapid.T, n int) Layout {
	l := Layout{Rounds: 1}
	for rounds := rapid.IntRange(1, 12).Draw(t, "rounds"); rounds > 1 && l.Rounds == 1; rounds-- {
		if n%rounds == 0 && n/rounds < 60000 && rounds%3 != 1 {
			l.Rounds = rounds
		}
	}
	left := n / l.Rounds
	for more := rapid.IntRange(0, 6).Draw(t, "cuts"); left > 0; more-- {
		size := left
		if more > 0 {
			size = rapid.IntRange(1, left).Draw(t, "piece")
		}
		l.Pieces, left = append(l.Pieces, Piece{Len: size, Step: size + rapid.IntRange(0, 9).Draw(t, "gap")}), left-size
	}
	for i := range slices.Backward(l.Pieces) {
		l.Pieces[i].Offset = l.Size + 1
		l.Size += l.Pieces[i].Step*l.Rounds + 2
	}
	return l
}

// Scatter returns the buffer that holds a stream, with zeros in the gaps.
func (l Layout) Scatter(stream []byte) []byte {
	buf := make([]byte, l.Size)
	for round := range l.Rounds {
		for _, p := range l.Pieces {
			stream = stream[copy(buf[p.Offset+round*p.Step:][:p.Len], stream):]
		}
	}
	return buf
}
