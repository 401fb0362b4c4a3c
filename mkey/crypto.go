package mkey

import (
	"crypto/subtle"
	"fmt"
	"io"
	"slices"
	"sync/atomic"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/xts"
)

// A DEK is a data encryption key, held by the device. Its material cannot be
// read back or printed. It is safe for concurrent use.
type DEK struct {
	pd     *verbena.PD
	id     uint32
	tag    []byte
	closed atomic.Bool
	close  func() error
}

// NewDEK loads an AES-XTS key: the data key and then the tweak key, 32 bytes in
// all for AES-128 and 64 for AES-256. It keeps no copy in this package, and the
// caller may clear key at once.
//
// tag is nil or 8 bytes. A DEK with a tag works only where [XTS.Tag] repeats it,
// which guards against a mix-up of keys.
func NewDEK(pd *verbena.PD, key, tag []byte) (*DEK, error) {
	d := &DEK{pd: pd, tag: slices.Clone(tag)}
	return made(d, "new DEK", d.create(key))
}

func (d *DEK) create(key []byte) error {
	dev, err := openDevice(d.pd, Crypto)
	switch {
	case err != nil:
		return err
	case dev.caps.WrappedDEKs:
		return dev.lacks("DEKs that are not wrapped")
	case len(d.tag) != 0 && len(d.tag) != mlx5.KeyTagSize:
		return invalid("a tag has %d bytes, not %d", mlx5.KeyTagSize, len(d.tag))
	}
	// The device would say only that a parameter is bad.
	trial, err := xts.New(key)
	if err != nil {
		return invalid("%w", err)
	}
	trial.Wipe()
	material := slices.Concat(key, d.tag)
	defer clear(material)
	attrs, err := mlx5.DEKFor(dev.Number(), len(material))
	if err != nil {
		return invalid("%w", err)
	}
	out, err := dev.run(mlx5.CreateDEK(&attrs, material))
	if err != nil {
		return err
	}
	d.id = out.ObjectID()
	d.close, err = dev.adopt("DEK", func() error {
		d.closed.Store(true)
		return dev.destroy(mlx5.DestroyDEK(d.id))
	})
	return err
}

// Close wipes the key from the device. Later transfers that need it fail.
func (d *DEK) Close() error { return d.close() }

// Format prints a fixed text for every verb.
func (d *DEK) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, "mkey.DEK(redacted)") }

// XTS makes a key encrypt and decrypt with AES-XTS (IEEE 1619). XTS hides data,
// but does not authenticate it: a changed block decrypts to garbage, with no error.
//
// A transfer is whole blocks, or else a multiple of 16 bytes whose last block
// has at least 16 bytes and lacks at least 16.
type XTS struct {
	DEK *DEK
	// Tag must be the DEK's, if that has one.
	Tag []byte
	// BlockSize is the size of a data unit: 512, 520, 4048, 4096 or 4160.
	BlockSize int
	// Tweak is the number of the key's first block, and TweakHigh the upper 64
	// of its 128 bits. Each later block has the next number.
	Tweak, TweakHigh uint64
	// Encrypted is the side that has the ciphertext; the wire by default.
	Encrypted Side
	// SignatureInside encrypts a signature on the Encrypted side together with
	// its data. Without it that signature is over the ciphertext, and can be
	// checked without the DEK. A key with signatures on both sides must set it.
	SignatureInside bool
}

// encode adds the cipher to u, which has its layout and signature.
func (x *XTS) encode(dev *device, u *mlx5.UMR, wireLen uint64) error {
	switch d := x.DEK; {
	case d == nil || d.pd != dev.pd:
		return invalid("XTS.DEK must be a DEK of the key's PD")
	case d.closed.Load():
		return fmt.Errorf("the DEK is %w", verbena.ErrClosed)
	case len(d.tag) != 0 && subtle.ConstantTimeCompare(d.tag, x.Tag) != 1:
		return invalid("%w", ErrTag)
	}
	if err := dev.checkBlockSize("XTS.BlockSize", x.BlockSize); err != nil {
		return err
	}
	encrypted, plain, n := &u.Signature.Wire, &u.Signature.Memory, wireLen
	inside, outside := mlx5.SignThenEncrypt, mlx5.EncryptThenSign
	switch x.Encrypted {
	case Wire:
	case Memory:
		encrypted, plain, n = plain, encrypted, u.Context.Length
		inside, outside = mlx5.DecryptThenSign, mlx5.SignThenDecrypt
	default:
		return invalid("unknown side %d", x.Encrypted)
	}

	c := &u.Crypto
	switch {
	case x.SignatureInside || !encrypted.Signed():
		c.Order = inside
	case plain.Signed():
		return invalid("signatures on both sides need XTS.SignatureInside")
	default:
		c.Order, n = outside, dataIn(encrypted, n)
	}
	if !mlx5.XTSCanEnd(n, n, uint64(x.BlockSize)) {
		return invalid("%w: %d bytes in XTS blocks of %d", ErrLength, n, x.BlockSize)
	}
	c.DataLen, c.BlockSize, c.DEK = mlx5.WholeKey, uint32(x.BlockSize), x.DEK.id
	c.Tweak = mlx5.PutTweak(x.Tweak, x.TweakHigh, dev.caps.XTSBigEndian)
	copy(c.KeyTag[:], x.DEK.tag)
	u.HasCrypto = true
	return nil
}

func (d *device) checkBlockSize(field string, n int) error {
	switch {
	case n < 0 || n > mlx5.MaxBlockSize || !mlx5.ValidBlockSize(uint32(n)):
		return invalid("%s is %d, not 512, 520, 4048, 4096 or 4160", field, n)
	case n == 4048 && !d.caps.Block4048:
		return d.lacks("blocks of 4048 bytes")
	}
	return nil
}
