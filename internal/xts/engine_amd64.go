//go:build !purego

package xts

import (
	"encoding/binary"
	"math/bits"

	"github.com/klauspost/cpuid/v2"
)

//go:generate go run -C ../asmgen . -kernels xts -pkg xts -out ../xts/aes_amd64.s -stubs ../xts/aes_amd64.go

// paths lists what this processor can run, fastest first.
func paths() (list []path) {
	if cpuid.CPU.Supports(cpuid.AESNI, cpuid.VAES, cpuid.AVX2) {
		list = append(list, pathVAES)
	}
	if cpuid.CPU.Supports(cpuid.AESNI) {
		list = append(list, pathAESNI)
	}
	return append(list, pathPortable)
}

// A schedule holds round keys in order of use, except that the last is always
// at the end, whatever the key size.
type schedule = [15]block

// An engine has the methods of portable, and runs them on its path.
type engine struct {
	keys     [tweaking + 1]schedule // by role
	rounds   int
	path     path
	portable portable
}

func newEngine(dataKey, tweakKey []byte, p path) (*engine, error) {
	e := &engine{path: p, rounds: len(dataKey)/4 + 6}
	if p == pathPortable {
		return e, e.portable.init(dataKey, tweakKey)
	}
	enc, dec := &e.keys[encrypting], &e.keys[decrypting]
	expand(enc, dataKey, e.rounds)
	expand(&e.keys[tweaking], tweakKey, e.rounds)
	dec[0], dec[len(dec)-1] = enc[e.rounds], enc[0]
	for i := 1; i < e.rounds; i++ {
		dec[i] = enc[e.rounds-i]
		invMixColumns(&dec[i])
	}
	return e, nil
}

// expand is the key expansion of FIPS 197, on little-endian words.
func expand(s *schedule, key []byte, rounds int) {
	word := func(i int) []byte { return s[i/4][i%4*4:][:4] }
	n := len(key) / 4
	for i := range n {
		copy(word(i), key[4*i:])
	}
	rcon := uint32(1)
	for i := n; i < 4*(rounds+1); i++ {
		w := binary.LittleEndian.Uint32(word(i - 1))
		if i%4 == 0 {
			w = subWord(uint64(w))
		}
		if i%n == 0 {
			w = bits.RotateLeft32(w, -8) ^ rcon
			rcon = rcon<<1 ^ rcon>>7*0x11b
		}
		binary.LittleEndian.PutUint32(word(i), w^binary.LittleEndian.Uint32(word(i-n)))
	}
	s[len(s)-1] = s[rounds]
}

func (e *engine) wipe() {
	clear(e.keys[:])
	e.portable.wipe()
}

// The kernels are called by name because arguments escape through a func value.

func (e *engine) blocks(r role, g *group, n int) {
	keys, blocks := &e.keys[r], (*[len(g)]block)(g)
	switch {
	case e.path == pathPortable:
		e.portable.blocks(r, g, n)
	case e.path == pathVAES && r == decrypting:
		decryptBlocksVAES(keys, e.rounds, blocks, n)
	case e.path == pathVAES:
		encryptBlocksVAES(keys, e.rounds, blocks, n)
	case r == decrypting:
		decryptBlocksAESNI(keys, e.rounds, blocks, n)
	default:
		encryptBlocksAESNI(keys, e.rounds, blocks, n)
	}
}

func (e *engine) units(r role, dst, src []byte, masks *group, n, unit int) {
	keys, first := &e.keys[r], (*[len(masks)]block)(masks)
	switch {
	case e.path == pathPortable:
		e.portable.units(r, dst, src, masks, n, unit)
	case e.path == pathVAES && r == decrypting:
		decryptUnitsVAES(keys, e.rounds, &dst[0], &src[0], first, n, unit)
	case e.path == pathVAES:
		encryptUnitsVAES(keys, e.rounds, &dst[0], &src[0], first, n, unit)
	case r == decrypting:
		decryptUnitsAESNI(keys, e.rounds, &dst[0], &src[0], first, n, unit)
	default:
		encryptUnitsAESNI(keys, e.rounds, &dst[0], &src[0], first, n, unit)
	}
}
