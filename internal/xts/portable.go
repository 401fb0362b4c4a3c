package xts

import (
	"crypto/aes"
	"crypto/cipher"
	"reflect"
	"sync"
)

// A path is one implementation.
type path uint8

const (
	pathPortable path = iota
	pathAESNI
	pathVAES
)

// portable is the engine on crypto/aes.
type portable struct{ data, tweak cipher.Block }

// Whatever is passed to a cipher.Block escapes, so the block in hand cannot be
// on the stack. Nor can it be in dst, where a peer might see it half done.
var scratch = sync.Pool{New: func() any { return new(block) }}

func (p *portable) init(dataKey, tweakKey []byte) (err error) {
	if p.data, err = aes.NewCipher(dataKey); err != nil {
		return err
	}
	p.tweak, err = aes.NewCipher(tweakKey)
	return err
}

// wipe zeroes the structs in which crypto/aes keeps its round keys, since it
// has no call for that.
func (p *portable) wipe() {
	for _, b := range []cipher.Block{p.data, p.tweak} {
		if v := reflect.ValueOf(b); v.Kind() == reflect.Pointer {
			v.Elem().SetZero()
		}
	}
}

func (p *portable) block(r role, b *block) {
	switch r {
	case encrypting:
		p.data.Encrypt(b[:], b[:])
	case decrypting:
		p.data.Decrypt(b[:], b[:])
	case tweaking:
		p.tweak.Encrypt(b[:], b[:])
	}
}

// blocks runs plain AES in place over at least the first n blocks of g.
func (p *portable) blocks(r role, g *group, n int) {
	b := scratch.Get().(*block)
	for i := range n {
		*b = g[i]
		p.block(r, b)
		g[i] = *b
	}
	*b = block{}
	scratch.Put(b)
}

// units runs XTS over the whole blocks of n data units, given the first mask of
// each.
func (p *portable) units(r role, dst, src []byte, masks *group, n, unit int) {
	b := scratch.Get().(*block)
	for i := range n {
		mask := load(masks[i][:])
		for at := i * unit; at+BlockSize <= (i+1)*unit; at += BlockSize {
			load(src[at:]).xor(mask).put(b[:])
			p.block(r, b)
			load(b[:]).xor(mask).put(dst[at:])
			mask = mask.double()
		}
	}
	*b = block{}
	scratch.Put(b)
}
