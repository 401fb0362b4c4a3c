package xts

import (
	"bytes"
	"crypto/aes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv/fence"
	"github.com/verbena-rdma/verbena/internal/testenv/vectors"
	"golang.org/x/crypto/xts"
	"pgregory.net/rapid"
)

func (p path) String() string { return [...]string{"portable", "aesni", "vaes"}[p] }

func eachPath(t *testing.T, test func(*testing.T, path)) {
	for _, p := range paths() {
		t.Run(p.String(), func(t *testing.T) { test(t, p) })
	}
}

type fataler interface{ Fatalf(string, ...any) }

func mustCipher(t fataler, key []byte, p path) *Cipher {
	c, err := newCipher(key, p)
	if err != nil {
		t.Fatalf("%v", err)
	}
	return c
}

func random(seed uint64, n int) []byte {
	var key [32]byte
	binary.LittleEndian.PutUint64(key[:], seed)
	b := make([]byte, n)
	_, _ = rand.NewChaCha8(key).Read(b)
	return b
}

// reference encrypts as IEEE 1619 words it, a byte at a time.
func reference(key, src []byte, unit int, tweak Tweak) (out []byte) {
	data, _ := aes.NewCipher(key[:len(key)/2])
	tweaks, _ := aes.NewCipher(key[len(key)/2:])
	for u := range slices.Chunk(slices.Clone(src), unit) {
		mask := binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(nil, tweak.Lo), tweak.Hi)
		tweaks.Encrypt(mask, mask)
		step := func(b []byte) {
			for i := range b {
				b[i] ^= mask[i]
			}
			data.Encrypt(b, b)
			carry := mask[15] >> 7 * 0x87
			for i, m := range mask {
				b[i] ^= m
				mask[i], carry = m<<1^carry, m>>7
			}
		}
		whole := len(u) / 16 * 16
		for b := range slices.Chunk(u[:whole], 16) {
			step(b)
		}
		if whole < len(u) {
			for i := whole; i < len(u); i++ {
				u[i-16], u[i] = u[i], u[i-16]
			}
			step(u[whole-16 : whole])
		}
		out = append(out, u...)
		if tweak.Lo++; tweak.Lo == 0 {
			tweak.Hi++
		}
	}
	return out
}

// check runs every path both ways, apart and in place, and watches the bytes
// around the output.
func check(t fataler, key, plain []byte, unit int, tweak Tweak, offset int) {
	sealed := reference(key, plain, unit, tweak)
	framed := func(b []byte) []byte { return slices.Concat(make([]byte, offset), b, make([]byte, 300)) }
	for _, p := range paths() {
		c := mustCipher(t, key, p)
		for r, pair := range [][2][]byte{encrypting: {plain, sealed}, decrypting: {sealed, plain}} {
			apart, inPlace := framed(make([]byte, len(plain))), framed(pair[0])
			c.crypt(role(r), apart[offset:], pair[0], unit, tweak)
			c.crypt(role(r), inPlace[offset:], inPlace[offset:][:len(plain)], unit, tweak)
			if want := framed(pair[1]); !bytes.Equal(apart, want) || !bytes.Equal(inPlace, want) {
				t.Fatalf("%v, role %d, %d-byte key, %d bytes in units of %d: right apart %t, in place %t",
					p, r, len(key), len(plain), unit, bytes.Equal(apart, want), bytes.Equal(inPlace, want))
			}
		}
	}
}

func TestVectors(t *testing.T) {
	all := vectors.Load(t).XTS
	eachPath(t, func(t *testing.T, p path) {
		for _, v := range all {
			c, out := mustCipher(t, v.Key(), p), make([]byte, v.Length)
			c.Encrypt(out, v.Data(), v.BlockSize, Tweak(v.Tweak))
			if err := v.Encrypted.Check(out); err != nil {
				t.Errorf("%s encrypted: %v", v.Name, err)
			}
			c.Decrypt(out, v.Data(), v.BlockSize, Tweak(v.Tweak))
			if err := v.Decrypted.Check(out); err != nil {
				t.Errorf("%s decrypted: %v", v.Name, err)
			}
		}
	})
}

func TestAgreesWithXCrypto(t *testing.T) {
	eachPath(t, func(t *testing.T, p path) {
		for _, keySize := range []int{32, 64} {
			for _, unit := range []int{16, 512, 4048, 4096, 4160} {
				key, plain := random(1, keySize), random(2, 19*unit)
				peer, err := xts.NewCipher(aes.NewCipher, key)
				if err != nil {
					t.Fatal(err)
				}
				got := make([]byte, len(plain))
				mustCipher(t, key, p).Encrypt(got, plain, unit, Tweak{Lo: 250})
				for i := range 19 {
					peer.Decrypt(got[i*unit:], got[i*unit:][:unit], uint64(250+i))
				}
				if !bytes.Equal(got, plain) {
					t.Errorf("%d-byte key, units of %d: x/crypto/xts decrypts other bytes", keySize, unit)
				}
			}
		}
	})
}

func TestEveryUnitSize(t *testing.T) {
	for unit := BlockSize; unit <= 800; unit++ {
		seed := uint64(unit)
		check(t, random(seed, 32<<(unit/3%2)), random(^seed, 3*unit), unit, Tweak{seed, seed}, unit%33)
	}
}

func TestRandomRuns(t *testing.T) {
	edge := rapid.OneOf(rapid.Uint64(), rapid.Uint64Range(math.MaxUint64-40, math.MaxUint64))
	units := rapid.OneOf(rapid.SampledFrom([]int{512, 520, 4048, 4096, 4160}), rapid.IntRange(16, 2100))
	rapid.Check(t, func(t *rapid.T) {
		seed, unit := rapid.Uint64().Draw(t, "seed"), units.Draw(t, "unit")
		n := unit * rapid.IntRange(0, 2*groupSize+2).Draw(t, "units")
		if last := rapid.IntRange(0, unit-1).Draw(t, "last"); last >= BlockSize {
			n += last
		}
		key := random(seed, rapid.SampledFrom([]int{32, 64}).Draw(t, "key size"))
		tweak := Tweak{edge.Draw(t, "lo"), edge.Draw(t, "hi")}
		check(t, key, random(^seed, n), unit, tweak, rapid.IntRange(0, 32).Draw(t, "offset"))
	})
}

func TestStaysInsideItsBuffers(t *testing.T) {
	fenced := fence.Bytes(t, 1200)
	eachPath(t, func(t *testing.T, p path) {
		c := mustCipher(t, random(1, 64), p)
		for unit := BlockSize; unit <= 600; unit++ {
			for _, b := range [][]byte{fenced[:2*unit], fenced[len(fenced)-2*unit:]} {
				c.Encrypt(b, b, unit, Tweak{})
				c.Decrypt(b, b, unit, Tweak{})
			}
		}
		if slices.Max(fenced) != 0 {
			t.Error("round trips changed the data")
		}
	})
}

func TestSharedByGoroutines(t *testing.T) {
	key, plain := random(1, 64), random(2, 20*520)
	want := reference(key, plain, 520, Tweak{})
	eachPath(t, func(t *testing.T, p path) {
		c := mustCipher(t, key, p)
		var wg sync.WaitGroup
		for range 4 {
			wg.Go(func() {
				got := make([]byte, len(plain))
				for range 50 {
					if c.Encrypt(got, plain, 520, Tweak{}); !bytes.Equal(got, want) {
						t.Error("wrong ciphertext")
						return
					}
				}
			})
		}
		wg.Wait()
	})
}

func TestBadKeys(t *testing.T) {
	for _, n := range []int{0, 16, 31, 33, 40, 48, 72} {
		if _, err := New(random(1, n)); !errors.Is(err, ErrKeySize) {
			t.Errorf("%d bytes: got %v, want ErrKeySize", n, err)
		}
	}
	for _, n := range []int{16, 32} {
		if _, err := New(bytes.Repeat(random(1, n), 2)); !errors.Is(err, ErrEqualHalves) {
			t.Errorf("halves of %d bytes: got %v, want ErrEqualHalves", n, err)
		}
	}
}

func TestMisusePanicsBeforeWriting(t *testing.T) {
	c, wiped := mustCipher(t, random(1, 32), paths()[0]), mustCipher(t, random(1, 32), paths()[0])
	wiped.Wipe()
	dst, src := make([]byte, 1024), make([]byte, 1024)
	for want, misuse := range map[string]func(){
		"wiped":          func() { wiped.Encrypt(dst, src, 512, Tweak{}) },
		"output shorter": func() { c.Encrypt(dst[:1023], src, 512, Tweak{}) },
		"xts: data unit": func() { c.Encrypt(dst, src, 8, Tweak{}) },
		"last data unit": func() { c.Decrypt(dst, src[:528], 520, Tweak{}) },
	} {
		t.Run(want, func(t *testing.T) {
			defer func() {
				if got := fmt.Sprint(recover()); !strings.Contains(got, want) || slices.Max(dst) != 0 {
					t.Errorf("panic %q, output written %t", got, slices.Max(dst) != 0)
				}
			}()
			misuse()
		})
	}
}

// keyBytes counts the non-zero array elements that can be reached from v.
func keyBytes(v reflect.Value, inArray bool) (n int) {
	switch v.Kind() {
	case reflect.Pointer, reflect.Interface:
		return keyBytes(v.Elem(), false)
	case reflect.Struct:
		for i := range v.NumField() {
			n += keyBytes(v.Field(i), false)
		}
	case reflect.Array, reflect.Slice:
		for i := range v.Len() {
			n += keyBytes(v.Index(i), true)
		}
	default:
		if inArray && !v.IsZero() {
			n++
		}
	}
	return n
}

func TestWipe(t *testing.T) {
	eachPath(t, func(t *testing.T, p path) {
		c := mustCipher(t, random(1, 64), p)
		e := reflect.ValueOf(c.engine)
		before := keyBytes(e, false)
		c.Wipe()
		c.Wipe()
		if after := keyBytes(e, false); before == 0 || after != 0 {
			t.Errorf("%d words of key before Wipe and %d after", before, after)
		}
	})
}

func TestNeverPrinted(t *testing.T) {
	c := mustCipher(t, random(1, 64), paths()[0])
	for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%x", "%d", "%q"} {
		if got := fmt.Sprintf(verb+verb, c, *c); got != c.String()+c.GoString() {
			t.Errorf("%s prints %s", verb, got)
		}
		// In an unexported field, fmt cannot call the methods.
		if got := fmt.Sprintf(verb, struct{ c *Cipher }{c}); len(got) > 80 {
			t.Errorf("%s of a struct prints %s", verb, got)
		}
	}
}

func TestNoAllocation(t *testing.T) {
	eachPath(t, func(t *testing.T, p path) {
		c := mustCipher(t, random(1, 64), p)
		// Encryption with stealing takes the portable scratch block three times.
		// The race detector drops it one time in four, which averages under one.
		if n := testing.AllocsPerRun(500, func() {
			var b [1040]byte
			c.Encrypt(b[:], b[:], 520, Tweak{})
		}); n != 0 {
			t.Errorf("%v allocations", n)
		}
	})
}

func BenchmarkAES256(b *testing.B) {
	for _, p := range paths() {
		c := mustCipher(b, random(1, 64), p)
		for _, size := range [][2]int{{4096, 16}, {4096, 1}, {4160, 16}, {512, 128}, {512, 1}, {520, 128}} {
			unit, n := size[0], size[0]*size[1]
			dst, src := make([]byte, n), random(2, n)
			for r, name := range []string{encrypting: "encrypt", decrypting: "decrypt"} {
				b.Run(fmt.Sprintf("%v/%s/%dx%d", p, name, size[1], unit), func(b *testing.B) {
					b.SetBytes(int64(n))
					for b.Loop() {
						c.crypt(role(r), dst, src, unit, Tweak{})
					}
				})
			}
		}
	}
}
