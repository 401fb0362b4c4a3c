package mem_test

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/internal/mem"
)

func TestCopiesAgreeWithTheBuiltIn(t *testing.T) {
	pattern := make([]byte, 24<<10)
	_, _ = rand.NewChaCha8([32]byte{}).Read(pattern)
	check := func(t rapid.TB, to, from, n int) {
		want := slices.Clone(pattern)
		copy(want[to:][:n], want[from:])
		for name, f := range map[string]func(dst, src []byte){
			"Copy": func(dst, src []byte) { mem.Copy(dst, src) }, "CopyInOrder": mem.CopyInOrder,
		} {
			got := slices.Clone(pattern)
			if f(got[to:][:n], got[from:][:n]); !bytes.Equal(got, want) {
				t.Fatalf("%s of %d bytes from %d to %d differs", name, n, from, to)
			}
		}
	}
	// Every length around the start of the bulk copy, at changing alignments.
	for n := 2200; n < 2700; n++ {
		check(t, n%37, 8<<10+n%5, n)
	}
	place := rapid.IntRange(0, 12<<10)
	rapid.Check(t, func(t *rapid.T) { check(t, place.Draw(t, "to"), place.Draw(t, "from"), place.Draw(t, "n")) })
}
