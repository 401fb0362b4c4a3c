package sig

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv/fence"
	"github.com/verbena-rdma/verbena/internal/testenv/vectors"
	"pgregory.net/rapid"
)

func (p path) String() string { return [...]string{"portable", "clmul", "vclmul"}[p] }

func usePath(p path) {
	for _, c := range []*crc{ieee, crc32c, crc32n, crc64, t10dif} {
		c.path = p
	}
}

func eachPath(t *testing.T, test func(*testing.T)) {
	defer usePath(paths()[0])
	for _, p := range paths() {
		usePath(p)
		t.Run(p.String(), test)
	}
}

func random(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}

type updateFunc = func(reg uint64, p []byte) uint64

func bitwiseReflected(poly uint64) updateFunc {
	return func(reg uint64, p []byte) uint64 {
		for _, b := range p {
			reg ^= uint64(b)
			for range 8 {
				reg = reg>>1 ^ reg&1*poly
			}
		}
		return reg
	}
}

func bitwiseNormal(width int, poly uint64) updateFunc {
	return func(reg uint64, p []byte) uint64 {
		for _, b := range p {
			reg ^= uint64(b) << (width - 8)
			for range 8 {
				reg = reg<<1 ^ reg>>(width-1)*(1<<width|poly)
			}
		}
		return reg
	}
}

func bytewiseIP(reg uint64, p []byte) uint64 {
	sum := reg
	for i, b := range p {
		if sum += uint64(b) << (8 - i%2*8); sum > 0xffff {
			sum -= 0xffff
		}
	}
	return sum | uint64(len(p)%2)<<16
}

type checksum struct {
	name              string
	ones              uint64
	reference, update updateFunc
	copy              func(dst, src []byte, reg uint64) uint64
}

func typed(t Type, reference updateFunc) checksum {
	return checksum{t.String(), t.Seed(true), reference, t.Update, t.Copy}
}

func direct(name string, poly uint64, update func(uint32, []byte) uint32, cp func(dst, src []byte, reg uint32) uint32) checksum {
	return checksum{name, 0xffffffff, bitwiseReflected(poly),
		func(reg uint64, p []byte) uint64 { return uint64(update(uint32(reg), p)) },
		func(dst, src []byte, reg uint64) uint64 { return uint64(cp(dst, src, uint32(reg))) }}
}

var checksums = []checksum{
	direct("IEEE", crc32.IEEE, UpdateIEEE, CopyIEEE),
	direct("Castagnoli", crc32.Castagnoli, UpdateCRC32C, CopyCRC32C),
	typed(CRC32C, bitwiseReflected(0x82f63b78)),
	typed(CRC32, bitwiseNormal(32, 0x04c11db7)),
	typed(CRC64, bitwiseReflected(0x9a6c9329ac4bc9b5)),
	typed(T10DIF, bitwiseNormal(16, 0x8bb7)),
	typed(IPChecksum, bytewiseIP),
}

// TestEveryLength puts the input against both ends of fenced memory, so that a
// stray read faults.
func TestEveryLength(t *testing.T) {
	data := fence.Bytes(t, 700)
	copy(data, random(len(data)))
	eachPath(t, func(t *testing.T) {
		seeds := rand.New(rand.NewPCG(1, 2))
		for _, c := range checksums {
			for n := range 700 {
				for _, src := range [][]byte{data[:n], data[len(data)-n:]} {
					reg, at := seeds.Uint64()&c.ones, n%33
					want, dst := c.reference(reg, src), make([]byte, at+n+40)
					if got, copied := c.update(reg, src), c.copy(dst[at:], src, reg); got != want || copied != want {
						t.Fatalf("%s of %d bytes: %#x, and %#x while copying, want %#x", c.name, n, got, copied, want)
					}
					if !bytes.Equal(dst, slices.Concat(make([]byte, at), src, make([]byte, 40))) {
						t.Fatalf("%s of %d bytes: wrong copy", c.name, n)
					}
				}
			}
		}
	})
}

func TestCutsAndOverlaps(t *testing.T) {
	inputs := [][]byte{random(6000), bytes.Repeat([]byte{0xff}, 6000), make([]byte, 6000)}
	eachPath(t, rapid.MakeCheck(func(t *rapid.T) {
		n := rapid.IntRange(0, 5000).Draw(t, "length")
		cut := rapid.IntRange(0, n).Draw(t, "cut")
		from, to := rapid.IntRange(0, 1000).Draw(t, "from"), rapid.IntRange(0, 1000).Draw(t, "to")
		data, seed := inputs[rapid.IntRange(0, 2).Draw(t, "input")], rapid.Uint64().Draw(t, "seed")
		src := data[from:][:n]
		for _, c := range checksums {
			reg, moved := seed&c.ones, slices.Clone(data)
			want := c.reference(reg, src)
			if got := c.update(c.update(reg, src[:cut]), src[cut:]); got != want {
				t.Fatalf("%s in two parts: %#x, want %#x", c.name, got, want)
			}
			if got := c.copy(moved[to:], moved[from:][:n], reg); got != want || !bytes.Equal(moved[to:][:n], src) {
				t.Fatalf("%s within one buffer: %#x, want %#x, or a wrong copy", c.name, got, want)
			}
		}
	}))
}

func field(t *testing.T, typ Type, reg uint64) []byte {
	b := make([]byte, typ.Size())
	typ.PutField(b, reg)
	if got := typ.Field(b); got != typ.Sum(reg) {
		t.Errorf("%v field %x reads back as %#x, want %#x", typ, b, got, typ.Sum(reg))
	}
	return b
}

// TestAdapterValues has what rdma-core's users expect from a ConnectX.
func TestAdapterValues(t *testing.T) {
	data := bytes.Repeat([]byte{0xa5}, 512)
	for _, v := range []struct {
		typ  Type
		ones bool
		want string
	}{
		{CRC32C, false, "4207e6b4"},
		{CRC32, false, "699aca21"},
		{CRC64, false, "8c8adb450cce85aa"},
		{T10DIF, false, "9ec6"},
		{T10DIF, true, "ec7d"},
	} {
		if got := hex.EncodeToString(field(t, v.typ, v.typ.Update(v.typ.Seed(v.ones), data))); got != v.want {
			t.Errorf("%v, all-ones seed %t: %s, want %s", v.typ, v.ones, got, v.want)
		}
	}
}

func TestIPChecksumOfRFC1071(t *testing.T) {
	reg := IPChecksum.Update(0, []byte{0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7})
	if got := field(t, IPChecksum, reg); reg != 0xddf2 || !bytes.Equal(got, []byte{0x22, 0x0d}) {
		t.Errorf("sum %#x and field %x, want 0xddf2 and 220d", reg, got)
	}
}

func TestTransactionVectors(t *testing.T) {
	all := vectors.Load(t)
	chains := all.CRC32CChain
	for _, v := range all.CRC32C {
		chains = append(chains, vectors.CRC32CChain{
			Input: v.Input, Parts: []int{v.Length}, Seed: v.Seed, Registers: []uint32{v.Register}, Field: v.Field,
		})
	}
	eachPath(t, func(t *testing.T) {
		for _, v := range chains {
			reg, data := v.Seed, v.Data()
			for i, n := range v.Parts {
				if reg, data = UpdateCRC32C(reg, data[:n]), data[n:]; reg != v.Registers[i] {
					t.Errorf("%s part %d: %#x, want %#x", v.Name, i, reg, v.Registers[i])
				}
			}
			if got := field(t, CRC32C, uint64(reg)); !bytes.Equal(got, v.Field) {
				t.Errorf("%s: field %x, want %x", v.Name, got, v.Field)
			}
		}
	})
}

func TestBlockVectors(t *testing.T) {
	all := vectors.Load(t)
	eachPath(t, func(t *testing.T) {
		for _, v := range all.BlockCRC {
			typ := map[string]Type{"crc32": CRC32, "crc32c": CRC32C, "crc64": CRC64}[v.Type]
			for i, want := range v.Fields {
				reg := typ.Update(typ.Seed(v.SeedAllOnes), v.Data()[i*v.BlockSize:][:v.BlockSize])
				if got := field(t, typ, reg); !bytes.Equal(got, want) {
					t.Errorf("%s block %d: %x, want %x", v.Name, i, got, want)
				}
			}
		}
		for _, v := range all.T10DIF {
			var protected []byte
			dif := DIF{AppTag: v.AppTag, RefTag: v.RefTag}
			for i, want := range v.Guards {
				out := make([]byte, v.BlockSize+DIFSize)
				dif.Guard = uint16(T10DIF.Sum(T10DIF.Copy(out, v.Data()[i*v.BlockSize:][:v.BlockSize], uint64(v.Seed))))
				dif.Put(out[v.BlockSize:])
				if got := ParseDIF(out[v.BlockSize:]); got != dif || got.Guard != want {
					t.Errorf("%s block %d: %+v reads back as %+v, want guard %d", v.Name, i, dif, got, want)
				}
				protected = append(protected, out...)
				if v.RefIncrement {
					dif.RefTag++
				}
			}
			if err := v.Protected.Check(protected); err != nil {
				t.Errorf("%s: %v", v.Name, err)
			}
		}
	})
}

func TestShortOutputPanics(t *testing.T) {
	for _, c := range checksums {
		t.Run(c.name, func(t *testing.T) {
			dst := make([]byte, 64)
			defer func() {
				if recover() == nil || slices.Max(dst) != 0 {
					t.Error("want a panic, with nothing written")
				}
			}()
			c.copy(dst[:63], random(64), 0)
		})
	}
}

func TestNoAllocation(t *testing.T) {
	if n := testing.AllocsPerRun(200, func() {
		var dst, src [300]byte
		CRC64.Copy(dst[:], src[:], uint64(UpdateIEEE(CopyCRC32C(dst[:], src[:], 0), src[:])))
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func BenchmarkChecksum(b *testing.B) {
	defer usePath(paths()[0])
	for _, n := range []int{12, 20, 64, 512, 1024, 4096, 65536} {
		dst, src := make([]byte, n), random(n)
		run := func(name string, f func()) {
			b.Run(fmt.Sprint(name, "/", n), func(b *testing.B) {
				b.SetBytes(int64(n))
				for b.Loop() {
					f()
				}
			})
		}
		for name, poly := range map[string]uint32{"IEEE": crc32.IEEE, "Castagnoli": crc32.Castagnoli} {
			table := crc32.MakeTable(poly)
			run("stdlib/"+name+"/update", func() { crc32.Update(0, table, src) })
		}
		for _, p := range paths() {
			usePath(p)
			for _, c := range checksums {
				run(fmt.Sprint(p, "/", c.name, "/update"), func() { c.update(0, src) })
				run(fmt.Sprint(p, "/", c.name, "/copy"), func() { c.copy(dst, src, 0) })
			}
		}
	}
}
