package keys

import (
	"hash/crc32"
	"testing"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/testenv/keyref"
	"github.com/verbena-rdma/verbena/internal/xts"
)

func (r rig) readOnce(key uint32, dst []byte) {
	var a Access
	if r.Open(&a, key, 0, uint64(len(dst)), LocalRead, me) != nil || a.Read(dst, 0, false) != nil {
		r.Fatalf("read refused")
	}
	a.Close()
}

func TestDataPathAllocatesNothing(t *testing.T) {
	if mem.Race {
		t.Skip("transforms work on private copies under the race detector")
	}
	buf := make([]byte, 4096)
	r, umrs := fuzzRig(t, buf)
	region, dst := r.region(0, buf), make([]byte, 2080)
	var carry Carry
	for _, u := range umrs[:3] {
		wqe := r.encode(u)
		if n := testing.AllocsPerRun(10, func() {
			var a Access
			if r.Execute(wqe, me) != nil || r.Open(&a, u.Key, 0, 2080, LocalWrite, me) != nil || a.Write(dst, 0, &carry) != nil {
				t.Fatal("write refused")
			}
			r.readOnce(u.Key, dst)
			r.readOnce(region, dst)
		}); n != 0 {
			t.Errorf("%v allocations", n)
		}
	}
}

func BenchmarkRegion8(b *testing.B) {
	r, dst := newRig(b, Config{}), make([]byte, 8)
	key := r.region(0, make([]byte, 8))
	for b.Loop() {
		r.readOnce(key, dst)
	}
}

// BenchmarkRead64K has each transforming key next to the bare routine.
func BenchmarkRead64K(b *testing.B) {
	const n = 64 << 10
	r, c, dst := newRig(b, Config{}), xtsCase(mlx5.EncryptThenSign, 4096, keyref.Bytes(1, n)), make([]byte, n+4)
	cipher, err := xts.New(c.Key)
	r.must(err)
	encrypting, signing := r.configured(c, c.Memory), r.configured(crcCase(0, true, true, n), c.Memory)
	run := func(name string, f func()) {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(n)
			for b.Loop() {
				f()
			}
		})
	}
	run("xts/key", func() { r.readOnce(encrypting, dst[:n]) })
	run("xts/bare", func() { cipher.Encrypt(dst, c.Memory, 4096, xts.Tweak{}) })
	run("crc32c/key", func() { r.readOnce(signing, dst) })
	run("crc32c/bare", func() { crc32.Checksum(c.Memory, castagnoli) })
}
