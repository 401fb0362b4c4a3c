package launch

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
)

var errNoSource = errors.New("cannot find Verbena's source to build the drop-in libraries from: " +
	"run this from inside a clone, or use a release archive, which has them built")

// findSource returns the root of this module: where the executable was built, or
// its version in the module cache, or a clone that holds the working directory.
func findSource(ctx context.Context) (string, error) {
	if _, file, _, ok := runtime.Caller(0); ok && filepath.IsAbs(file) {
		if root := moduleAbove(file); root != "" {
			return root, nil
		}
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Sum != "" {
		var module struct{ Dir, Sum string }
		cmd := exec.CommandContext(ctx, "go", "mod", "download", "-json", info.Main.Path+"@"+info.Main.Version)
		cmd.Dir = "/"
		if out, err := cmd.Output(); err == nil && json.Unmarshal(out, &module) == nil && module.Sum == info.Main.Sum {
			return module.Dir, nil
		}
	}
	if dir, err := os.Getwd(); err == nil && moduleAbove(dir) != "" {
		return moduleAbove(dir), nil
	}
	return "", errNoSource
}

func moduleAbove(dir string) string {
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if lacks(dir, []string{"go.mod", "dropin/core/abi.h"}) == "" {
			return dir
		}
	}
	return ""
}

// sourceSum names the files that the libraries are built from, so that a clone's
// edits get a new build.
func sourceSum(root string) (string, error) {
	tree, sum := os.DirFS(root), sha256.New()
	for _, top := range []string{"go.mod", "dropin", "internal"} {
		err := fs.WalkDir(tree, top, func(name string, d fs.DirEntry, err error) error {
			switch {
			case err != nil:
				return err
			case d.IsDir() && d.Name() == "testdata":
				return fs.SkipDir
			case !d.Type().IsRegular() || strings.HasSuffix(name, "_test.go") || strings.HasPrefix(path.Base(name), "."):
				return nil
			}
			content, err := fs.ReadFile(tree, name)
			fmt.Fprintf(sum, "%s %d %s", name, len(content), content)
			return err
		})
		if err != nil {
			return "", fmt.Errorf("reading the source in %s: %w", root, err)
		}
	}
	return fmt.Sprintf("%.8x", sum.Sum(nil)), nil
}
