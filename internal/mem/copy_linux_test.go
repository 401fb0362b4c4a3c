package mem

import (
	"testing"

	"golang.org/x/sys/unix"
)

func TestCopyStaysInsideItsSlicesAndSurvivesAFault(t *testing.T) {
	const size = 64 << 10 // a whole number of pages everywhere
	area, err := Map(3 * size)
	if err != nil {
		t.Fatal(err)
	}
	defer Unmap(area)
	if unix.Mprotect(area[:size], unix.PROT_NONE) != nil || unix.Mprotect(area[2*size:], unix.PROT_NONE) != nil {
		t.Fatal("cannot make guard pages")
	}
	for _, n := range []int{1, 8, 2303, 2304, 5001, size} {
		other := make([]byte, n)
		for _, edge := range [][]byte{area[size:][:n], area[2*size-n : 2*size]} {
			if !TryCopy(other, edge, false) || !TryCopy(edge, other, true) {
				t.Errorf("a copy of %d bytes strayed into a guard page", n)
			}
		}
		if over := area[2*size-n+1:][:n]; TryCopy(other, over, false) || TryCopy(over, other, true) {
			t.Errorf("a copy of %d bytes did not report its fault", n)
		}
	}
}
