// Package libs builds the libraries that let unmodified verbs programs use the
// software adapter.
//
// The four that stand in for rdma-core's are a thin layer of C (dropin/c) over a
// core in Go (dropin/core), which they load on first use in each process. A fifth,
// the preload, guards the core from the program's signal handlers and shows the
// device under /sys.
package libs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
)

// The files that are not rdma-core's.
const (
	CoreFile    = "libverbena-core.so"
	PreloadFile = "libverbena-preload.so"
)

// ErrMissingTool is the cause of a build that lacks a compiler or a header.
var ErrMissingTool = errors.New("cannot build the drop-in libraries")

// Sonames are the libraries that programs link, each after those that it needs.
func Sonames() []string {
	return []string{"libibverbs.so.1", "librdmacm.so.1", "libmlx5.so.1", "libefa.so.1"}
}

// Files are what a directory needs to serve programs.
func Files() []string { return append(Sonames(), CoreFile, PreloadFile) }

type builder struct {
	ctx                 context.Context
	source, out, tmpDir string
	cc                  []string
}

// Build writes the libraries into the directory out. source is the root of this module.
func Build(ctx context.Context, source, out string) error {
	all, err := parseTable(table)
	if err != nil {
		return err
	}
	b := builder{ctx: ctx, source: source, cc: strings.Fields(os.Getenv("CC"))}
	if b.out, err = filepath.Abs(out); err != nil {
		return err
	}
	if err := b.findTools(); err != nil {
		return err
	}
	if b.tmpDir, err = os.MkdirTemp("", "verbena-build"); err != nil {
		return err
	}
	defer os.RemoveAll(b.tmpDir)

	core := make(chan error, 1)
	go func() { core <- b.core() }()
	err = b.compile("preload", PreloadFile)
	for i := 0; err == nil && i < len(all); i++ {
		err = b.library(&all[i])
	}
	return errors.Join(err, <-core)
}

// findTools names all that is missing at once.
func (b *builder) findTools() error {
	if runtime.GOOS != "linux" {
		return fmt.Errorf("%w: they are for Linux", ErrMissingTool)
	}
	var missing, packages []string
	if _, err := exec.LookPath("go"); err != nil {
		missing = append(missing, "go is not in PATH (install Go 1.26 or later)")
	}
	if len(b.cc) == 0 {
		b.cc = []string{"gcc"}
	}
	_, noCompiler := exec.LookPath(b.cc[0])
	if noCompiler != nil {
		missing, packages = append(missing, "there is no "+b.cc[0]), append(packages, "gcc")
	}
	for _, h := range [][2]string{
		{"stdlib.h", "libc6-dev"}, {"infiniband/mlx5dv.h", "libibverbs-dev"}, {"rdma/rdma_cma.h", "librdmacm-dev"},
	} {
		_, err := os.Stat("/usr/include/" + h[0])
		if noCompiler == nil {
			err = b.run(nil, append(slices.Clone(b.cc), "-E", "-o", os.DevNull, "-include", h[0], "-xc", os.DevNull)...)
		}
		if err != nil {
			missing, packages = append(missing, "<"+h[0]+"> is missing"), append(packages, h[1])
		}
	}
	if len(packages) > 0 {
		missing = append(missing, "on Debian or Ubuntu: apt-get install "+strings.Join(packages, " "))
	}
	if len(missing) > 0 {
		return fmt.Errorf("%w: %s", ErrMissingTool, strings.Join(missing, "; "))
	}
	return nil
}

func (b *builder) core() error {
	env := []string{"CGO_ENABLED=1", "GOOS=linux", "GOARCH=" + runtime.GOARCH, "GOWORK=off", "GOFLAGS=", "CC=" + strings.Join(b.cc, " ")}
	if cache, err := os.UserCacheDir(); os.Getenv("GOCACHE") == "" && (err != nil || os.MkdirAll(cache, 0o755) != nil) {
		env = append(env, "GOCACHE="+filepath.Join(b.tmpDir, "go")) // a user with no home
	}
	// Go's preemption signal would end the program's system calls with EINTR.
	const ldflags = "-ldflags=-w -X=runtime.godebugDefault=asyncpreemptoff=1"
	out := filepath.Join(b.out, CoreFile)
	if err := b.run(env, "go", "build", "-buildmode=c-shared", "-buildvcs=false", "-tags=dropin,netgo,osusergo", ldflags, "-o", out, "./dropin/core"); err != nil {
		return err
	}
	return os.Remove(strings.TrimSuffix(out, ".so") + ".h")
}

func (b *builder) library(l *library) error {
	script, generated := filepath.Join(b.tmpDir, l.name+".map"), filepath.Join(b.tmpDir, l.name+".c")
	if err := errors.Join(os.WriteFile(script, []byte(l.versionScript()), 0o644),
		os.WriteFile(generated, []byte(l.generatedC()), 0o644)); err != nil {
		return err
	}
	// Once loaded they stay, as the core does: its threads cannot be stopped.
	args := []string{generated, "-Wl,--version-script=" + script + ",--no-undefined-version,-z,nodelete"}
	if base := Sonames()[0]; l.soname() != base {
		args = append(args, filepath.Join(b.out, base), "-Wl,--enable-new-dtags,-rpath,$ORIGIN")
	}
	if err := b.compile(l.name, l.soname(), args...); err != nil {
		return err
	}
	// Some programs dlopen the name without a version first.
	link := filepath.Join(b.out, strings.TrimSuffix(l.soname(), ".1"))
	_ = os.Remove(link) // Symlink reports whatever matters
	return os.Symlink(l.soname(), link)
}

func (b *builder) compile(dir, soname string, extra ...string) error {
	args := append(slices.Clone(b.cc), "-std=gnu2x", "-D_GNU_SOURCE", "-O2", "-Wall", "-Wextra", "-fPIC", "-shared",
		"-pthread", "-Wl,-z,defs,-soname,"+soname, "-o", filepath.Join(b.out, soname))
	// The tests add -Werror here. A warning from a newer compiler must not stop a user.
	args = append(args, strings.Fields(os.Getenv("CFLAGS"))...)
	entries, _ := os.ReadDir(filepath.Join(b.source, "dropin", "c", dir)) // libefa has no sources
	for _, e := range entries {
		if filepath.Ext(e.Name()) == ".c" {
			args = append(args, filepath.Join("dropin", "c", dir, e.Name()))
		}
	}
	return b.run(nil, append(append(args, extra...), "-ldl")...)
}

func (b *builder) run(env []string, args ...string) error {
	cmd := exec.CommandContext(b.ctx, args[0], args[1:]...)
	cmd.Dir = b.source
	cmd.Env = append(cmd.Environ(), env...)
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("building the drop-in libraries: %s: %w\n%s", args[0], err, bytes.TrimSpace(out))
	}
	return nil
}
