package launch

import (
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/verbena-rdma/verbena/internal/libs"
	"github.com/verbena-rdma/verbena/internal/settings"
)

func touch(t *testing.T, dir string, names ...string) {
	t.Helper()
	for _, name := range names {
		path := filepath.Join(dir, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(name), 0o644)); err != nil {
			t.Fatal(err)
		}
	}
}

func TestVariablesKeepTheUsersAndNest(t *testing.T) {
	env := map[string]string{"LD_LIBRARY_PATH": "/mine", "LD_PRELOAD": "a.so b.so", "ASAN_OPTIONS": "x=1"}
	want := []Variable{
		{"LD_LIBRARY_PATH", "/v:/mine"}, {"LD_PRELOAD", "a.so:b.so:/v/libverbena-preload.so"},
		{"ASAN_OPTIONS", "verify_asan_link_order=0:x=1"}, {"VERBENA_SYSFS", "/tree"}, {"VERBENA_EMULATE", "connectx"},
	}
	for range 2 {
		got, err := variables("/v", "/tree", "connectx", false, func(name string) string { return env[name] })
		if err != nil || !slices.Equal(got, want) {
			t.Fatalf("got %v, %v; want %v", got, err, want)
		}
		for _, v := range got {
			env[v.Name] = v.Value
		}
	}
}

func TestAwkwardDirectories(t *testing.T) {
	empty := func(string) string { return "" }
	if got, err := variables("/a b", "", "", false, empty); err != nil || got[1].Value != libs.PreloadFile {
		t.Errorf("a space gave %v, %v", got, err)
	}
	if _, err := variables("/a:b", "", "", false, empty); err == nil {
		t.Error("a colon was accepted")
	}
}

func TestBadOptionsAreNamed(t *testing.T) {
	for want, o := range map[string]Options{"--emulate": {Emulate: "abacus"}, "rxe0": {Device: "rxe0"}} {
		if _, err := Environment(t.Context(), o); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: %v", o, err)
		}
	}
}

func TestBeside(t *testing.T) {
	for _, relative := range []string{"lib/verbena", "bin/lib"} {
		root := t.TempDir()
		exe, want := filepath.Join(root, "bin/verbena"), filepath.Join(root, relative)
		if dir, err := beside(exe); dir != "" || err != nil {
			t.Errorf("with no libraries: %q, %v", dir, err)
		}
		touch(t, want, libs.CoreFile)
		if _, err := beside(exe); err == nil || !strings.Contains(err.Error(), "libibverbs.so.1") {
			t.Errorf("with some missing: %v", err)
		}
		touch(t, want, libs.Files()...)
		if dir, err := beside(exe); dir != want || err != nil {
			t.Errorf("got %q, %v; want %s", dir, err, want)
		}
	}
}

func TestCacheFillsOnceAndMendsItself(t *testing.T) {
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	var fills atomic.Int32
	get := func() string {
		dir, err := cached("entry", []string{"file"}, func(dir string) error {
			fills.Add(1)
			return os.WriteFile(filepath.Join(dir, "file"), nil, 0o644)
		})
		if err != nil || lacks(dir, []string{"file"}) != "" {
			t.Errorf("got %q, %v", dir, err)
		}
		return dir
	}
	if _, err := cached("entry", []string{"file"}, func(dir string) error { touch(t, dir, "file"); return os.ErrInvalid }); !errors.Is(err, os.ErrInvalid) {
		t.Fatalf("a failed fill gave %v", err)
	}
	var all sync.WaitGroup
	for range 8 {
		all.Go(func() { get() })
	}
	if all.Wait(); fills.Load() != 1 {
		t.Errorf("filled %d times", fills.Load())
	}
	if err := os.Remove(filepath.Join(get(), "file")); err != nil {
		t.Fatal(err)
	}
	if get(); fills.Load() != 2 {
		t.Errorf("filled %d times after a file went", fills.Load())
	}
}

func TestCacheWithoutAHome(t *testing.T) {
	t.Setenv("TMPDIR", t.TempDir())
	t.Setenv("XDG_CACHE_HOME", os.DevNull)
	dir, err := cacheDir()
	if err != nil || filepath.Dir(dir) != os.TempDir() {
		t.Fatalf("got %q, %v", dir, err)
	}
	if err := os.Chmod(dir, 0o777); err != nil {
		t.Fatal(err)
	}
	if _, err := cacheDir(); err == nil {
		t.Error("a directory that anyone can write was accepted")
	}
}

func TestSourceSumFollowsWhatIsBuilt(t *testing.T) {
	root := t.TempDir()
	sum := func(names ...string) string {
		touch(t, root, names...)
		s, err := sourceSum(root)
		if err != nil {
			t.Fatal(err)
		}
		return s
	}
	first := sum("go.mod", "dropin/core/abi.h", "internal/a/a.go")
	if sum("internal/a/a_test.go", "dropin/testdata/x", "README.md") != first || sum("dropin/c/b.c") == first {
		t.Error("the sum must change with the source, and only with it")
	}
	if got := moduleAbove(filepath.Join(root, "internal/a")); got != root {
		t.Errorf("the module is at %q", got)
	}
}

func TestSysfsShowsTheGIDs(t *testing.T) {
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	tree, err := sysfsTree(settings.Settings{Addrs: []netip.Addr{netip.MustParseAddr("127.1.2.3")}})
	if err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]string{
		"gids/0": "0000:0000:0000:0000:0000:ffff:7f01:0203\n", "gid_attrs/types/0": "RoCE v2\n", "gid_attrs/ndevs/0": "lo\n",
	} {
		if got, err := os.ReadFile(filepath.Join(tree, "infiniband/verbena0/ports/1", name)); string(got) != want {
			t.Errorf("%s: %q, %v", name, got, err)
		}
	}
}
