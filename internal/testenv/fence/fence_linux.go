package fence

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

func allocate(t testing.TB, n int) []byte {
	page := os.Getpagesize()
	n = (n + page - 1) / page * page
	mem, err := unix.Mmap(-1, 0, n+2*page, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		t.Fatalf("mapping fenced memory: %v", err)
	}
	t.Cleanup(func() { _ = unix.Munmap(mem) })
	inner := mem[page : page+n : page+n]
	if err := unix.Mprotect(inner, unix.PROT_READ|unix.PROT_WRITE); err != nil {
		t.Fatalf("opening fenced memory: %v", err)
	}
	return inner
}
