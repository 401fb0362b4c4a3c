//go:build linux && (amd64 || arm64)

package main

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv"
)

func TestLayoutsMatchTheInstalledHeaders(t *testing.T) {
	testenv.Program(t, "cc", "gcc")
	if _, err := os.Stat("/usr/include/rdma/rdma_cma.h"); err != nil {
		testenv.Missing(t, "rdma-core's headers (package librdmacm-dev)")
	}
	files, err := generate()
	if err != nil {
		t.Fatal(err)
	}
	for name, want := range files {
		got, err := os.ReadFile(filepath.Join("..", name))
		if err != nil {
			t.Fatal(err)
		}
		if !bytes.Equal(got, want) {
			t.Errorf("%s differs from the headers: run go generate ./nic/...", name)
		}
	}
}
