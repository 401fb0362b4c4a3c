//go:build linux && (amd64 || arm64)

package abi

import (
	"errors"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv"
)

// A member is where Go and C put one field.
type member struct {
	name                             string
	goOffset, cOffset, goSize, cSize uintptr
}

func TestGoPutsEveryFieldWhereCDoes(t *testing.T) {
	for _, m := range members {
		if m.goOffset != m.cOffset || m.goSize != m.cSize {
			t.Errorf("%s: Go has %d bytes at %d, C has %d at %d", m.name, m.goSize, m.goOffset, m.cSize, m.cOffset)
		}
	}
}

func TestEverySymbolExists(t *testing.T) {
	for _, load := range []func() error{LoadVerbs, LoadCM} {
		if err := load(); err != nil && strings.Contains(err.Error(), "cannot open") {
			testenv.Missing(t, "rdma-core (package librdmacm1)")
		} else if err != nil {
			t.Error(err)
		}
	}
}

func TestLoadNamesWhatIsMissing(t *testing.T) {
	var table struct {
		F Func `c:"no_such_function"`
	}
	for library, want := range map[string]string{"libnosuch.so.1": "libnosuch.so.1", "libc.so.6": "no_such_function"} {
		if err := Load(library, &table); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Load(%s) = %v, want a mention of %s", library, err, want)
		}
	}
}

func TestCalls(t *testing.T) {
	var libc struct {
		Close  Func `c:"close"`
		Getpid Func `c:"getpid"`
		Memset Func `c:"memset"`
	}
	if err := Load("libc.so.6", &libc); err != nil {
		t.Fatal(err)
	}
	if err := libc.Close.Do(-1); !errors.Is(err, syscall.EBADF) {
		t.Errorf("close(-1) = %v, want EBADF", err)
	}
	var word uint32
	if _, err := libc.Memset.New(Ref(&word), 7, 4); err != nil || word != 0x07070707 {
		t.Errorf("memset gave %#x, %v", word, err)
	}
	args, pid := new(Args), uintptr(0)
	if n := testing.AllocsPerRun(1000, func() { pid = args.Call(libc.Getpid, 0, 0, 0) }); n != 0 || int(pid) != os.Getpid() {
		t.Errorf("getpid gave %d with %v allocations", pid, n)
	}
}
