package launch

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"

	"github.com/verbena-rdma/verbena/internal/libs"
)

// Libraries returns the directory of the drop-in libraries: one beside the
// executable, or else one in the cache, which it builds if need be.
func Libraries(ctx context.Context, progress io.Writer) (string, error) {
	if exe, err := os.Executable(); err == nil {
		if dir, err := beside(exe); dir != "" || err != nil {
			return dir, err
		}
	}
	source, err := findSource(ctx)
	if err != nil {
		return "", err
	}
	sum, err := sourceSum(source)
	if err != nil {
		return "", err
	}
	return cached("libs-"+runtime.GOARCH+"-"+sum, libs.Files(), func(dir string) error {
		if progress != nil {
			fmt.Fprintln(progress, "verbena: building the drop-in libraries; this happens once")
		}
		return libs.Build(ctx, source, dir)
	})
}

// beside returns "" if the executable came without libraries.
func beside(exe string) (string, error) {
	for _, relative := range []string{"../lib/verbena", "lib"} {
		dir := filepath.Join(filepath.Dir(exe), relative)
		if lacks(dir, []string{libs.CoreFile}) != "" {
			continue
		}
		if name := lacks(dir, libs.Files()); name != "" {
			return "", fmt.Errorf("%s has no %s; \"verbena build-libs %[1]s\" makes it", dir, name)
		}
		return dir, nil
	}
	return "", nil
}

// lacks returns the first of the files that is not in dir.
func lacks(dir string, files []string) string {
	for _, name := range files {
		if _, err := os.Stat(filepath.Join(dir, name)); err != nil {
			return name
		}
	}
	return ""
}

// Install builds the libraries into dir. Each file is replaced in one step, so
// running programs keep the old one.
func Install(ctx context.Context, dir string) error {
	source, err := findSource(ctx)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	staging, err := os.MkdirTemp(dir, ".new")
	if err != nil {
		return err
	}
	defer os.RemoveAll(staging)
	if err := libs.Build(ctx, source, staging); err != nil {
		return err
	}
	files, err := os.ReadDir(staging)
	for i := 0; err == nil && i < len(files); i++ {
		err = os.Rename(filepath.Join(staging, files[i].Name()), filepath.Join(dir, files[i].Name()))
	}
	return err
}
