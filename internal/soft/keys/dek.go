package keys

import (
	"crypto/aes"
	"crypto/subtle"
	"encoding/binary"

	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/xts"
)

// A dek is a data encryption key.
type dek struct {
	pins
	attrs  mlx5.DEK
	tag    [mlx5.KeyTagSize]byte
	cipher *xts.Cipher
}

// admits checks that a key with the BSF may use d, which may be nil.
func (d *dek) admits(c *mlx5.CryptoBSF, pd uint32) *Fault {
	switch {
	case d == nil || d.attrs.PD != pd:
		return faultDEK
	case d.attrs.HasTag && subtle.ConstantTimeCompare(d.tag[:], c.KeyTag[:]) != 1:
		return faultKeyTag
	}
	return nil
}

func (d *dek) destroy() {
	d.retire()
	d.cipher.Wipe()
}

// newDEK expands the key material of a command, or returns nil if it is no key.
func (t *Table) newDEK(attrs mlx5.DEK, material []byte) *dek {
	if t.cfg.WrappedDEKs {
		var ok bool
		if material, ok = Unwrap(t.cfg.ImportKey, material); !ok {
			return nil
		}
		defer clear(material)
	}
	cipher, err := xts.New(material[:attrs.KeyLen()])
	if err != nil {
		return nil
	}
	attrs.Failed = false
	d := &dek{attrs: attrs, cipher: cipher}
	copy(d.tag[:], material[attrs.KeyLen():attrs.MaterialLen()])
	return d
}

// Unwrap undoes AES key wrap (RFC 3394), and reports whether wrapped was made with kek.
func Unwrap(kek, wrapped []byte) (plain []byte, ok bool) {
	block, err := aes.NewCipher(kek)
	if err != nil || len(wrapped) < 24 || len(wrapped)%8 != 0 {
		return nil, false
	}
	var work [aes.BlockSize]byte
	defer clear(work[:])
	check, n := binary.BigEndian.Uint64(wrapped), len(wrapped)/8-1
	plain = append(plain, wrapped[8:]...)
	for step := 6 * n; step > 0; step-- {
		part := plain[(step-1)%n*8:][:8]
		binary.BigEndian.PutUint64(work[:], check^uint64(step))
		copy(work[8:], part)
		block.Decrypt(work[:], work[:])
		check = binary.BigEndian.Uint64(work[:])
		copy(part, work[8:])
	}
	if check != 0xa6a6a6a6a6a6a6a6 {
		clear(plain)
		return nil, false
	}
	return plain, true
}
