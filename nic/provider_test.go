//go:build linux && (amd64 || arm64)

package nic

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestListSaysWhyAnAdapterIsUnusable(t *testing.T) {
	root := t.TempDir()
	write := func(name, text string) {
		t.Helper()
		name = filepath.Join(root, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(name), 0o755), os.WriteFile(name, []byte(text), 0o444)); err != nil {
			t.Fatal(err)
		}
	}
	loadErr := errors.New("libibverbs.so.1: cannot open shared object file")
	p := &provider{root: root, load: func() error { return loadErr }}
	expect := func(want string) {
		t.Helper()
		all, err := p.List()
		if err != nil || len(all) != 1 || all[0].Name != "mlx5_0" || all[0].Active || !strings.Contains(all[0].Problem.Error(), want) {
			t.Fatalf("List = %v, %v; want a problem with %q", all, err, want)
		}
		if _, err := p.Open("mlx5_0"); err == nil || !strings.Contains(err.Error(), want) {
			t.Fatalf("Open = %v, want %q", err, want)
		}
	}

	if all, err := p.List(); all != nil || err != nil {
		t.Fatalf("with no adapter, List = %v, %v", all, err)
	}
	write("sys/class/infiniband/mlx5_0/node_type", "1: CA\n")
	expect("library missing")
	loadErr = nil
	expect("ib_uverbs")
	write("sys/class/infiniband_verbs/uverbs3/ibdev", "mlx5_0\n")
	expect("container")
	if os.Geteuid() != 0 { // root may open anything
		write("dev/infiniband/uverbs3", "")
		expect("no permission")
	}
}
