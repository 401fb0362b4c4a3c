package launch

import (
	"fmt"
	"os"
	"path/filepath"
)

// cacheDir is under the user's cache directory or, for a user who has none,
// under the temporary one.
func cacheDir() (string, error) {
	if base, err := os.UserCacheDir(); err == nil {
		if dir := filepath.Join(base, "verbena"); os.MkdirAll(dir, 0o755) == nil && checkOwn(dir) == nil {
			return dir, nil
		}
	}
	dir := filepath.Join(os.TempDir(), fmt.Sprint("verbena-", os.Geteuid()))
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	return dir, checkOwn(dir)
}

// cached returns the named directory of the cache. If that lacks any of files,
// fill makes it anew, in one process at a time.
func cached(name string, files []string, fill func(dir string) error) (string, error) {
	cache, err := cacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, name)
	if lacks(dir, files) == "" {
		return dir, nil
	}
	unlock, err := lock(cache)
	if err != nil {
		return "", err
	}
	defer unlock()
	if lacks(dir, files) == "" {
		return dir, nil
	}
	staging := dir + ".new"
	defer os.RemoveAll(staging)
	for _, step := range []func() error{
		func() error { return os.RemoveAll(staging) },
		func() error { return os.Mkdir(staging, 0o755) },
		func() error { return fill(staging) },
		func() error { return os.RemoveAll(dir) },
		func() error { return os.Rename(staging, dir) },
	} {
		if err := step(); err != nil {
			return "", err
		}
	}
	return dir, nil
}
