// Package launch starts unmodified verbs programs on the software adapter: it
// finds or builds the drop-in libraries, and makes the environment that loads them.
package launch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/assemble"
	"github.com/verbena-rdma/verbena/internal/libs"
	"github.com/verbena-rdma/verbena/internal/settings"
)

// Options say how programs are to see the adapter.
type Options struct {
	// Device, if set, takes the place of VERBENA_DEVICE.
	Device string
	// Emulate, if set, takes the place of VERBENA_EMULATE.
	Emulate string
	// PreloadAll loads the libraries into every process, which wins over a DT_RPATH.
	PreloadAll bool
	// Progress is told when a build begins.
	Progress io.Writer
}

// A Variable is one entry of an environment.
type Variable struct{ Name, Value string }

// Environment returns the variables to set, given those of this process. Bad
// settings fail here, where the program's own message would hide the cause.
func Environment(ctx context.Context, o Options) ([]Variable, error) {
	s, err := settings.FromEnv()
	if err != nil {
		return nil, err
	}
	if o.Device != "" {
		s.Device = o.Device
	}
	if s.Device != "" && !strings.EqualFold(s.Device, assemble.Name) {
		return nil, fmt.Errorf("programs run on %s only; for %s, start the program by itself", assemble.Name, s.Device)
	}
	if o.Emulate != "" {
		if s.Emulate, err = settings.ParseChoice(o.Emulate, settings.EmulateConnectX); err != nil {
			return nil, fmt.Errorf("--emulate: %w", err)
		}
	}
	sysfs, err := sysfsTree(s)
	if err != nil {
		return nil, err
	}
	dir, err := Libraries(ctx, o.Progress)
	if err != nil {
		return nil, err
	}
	return variables(dir, sysfs, s.Emulate, o.PreloadAll, os.Getenv)
}

func variables(dir, sysfs, emulate string, preloadAll bool, getenv func(string) string) ([]Variable, error) {
	if strings.ContainsAny(dir, ":;$") {
		return nil, fmt.Errorf("the dynamic loader cannot search %s, which has one of : ; $ in its name", dir)
	}
	preloads := []string{libs.PreloadFile}
	if preloadAll {
		preloads = append(preloads, libs.Sonames()...)
	}
	// LD_PRELOAD is also split at spaces. A bare name is found through LD_LIBRARY_PATH.
	for i := 0; i < len(preloads) && !strings.Contains(dir, " "); i++ {
		preloads[i] = filepath.Join(dir, preloads[i])
	}
	vars := []Variable{
		{"LD_LIBRARY_PATH", join([]string{dir}, filepath.SplitList(getenv("LD_LIBRARY_PATH")))},
		{"LD_PRELOAD", join(strings.Fields(strings.ReplaceAll(getenv("LD_PRELOAD"), ":", " ")), preloads)},
		// AddressSanitizer refuses to start behind any preload unless told.
		{"ASAN_OPTIONS", join([]string{"verify_asan_link_order=0"}, filepath.SplitList(getenv("ASAN_OPTIONS")))},
		{"VERBENA_SYSFS", sysfs},
	}
	if emulate != "" {
		vars = append(vars, Variable{"VERBENA_EMULATE", emulate})
	}
	return vars, nil
}

// join makes a colon-separated list with nothing twice, so that runs can nest.
func join(first, second []string) string {
	second = slices.DeleteFunc(second, func(s string) bool { return slices.Contains(first, s) })
	return strings.Join(append(first, second...), ":")
}

// An ExecError is a program that could not be started.
type ExecError struct {
	Program string
	Err     error
}

func (e *ExecError) Error() string { return fmt.Sprintf("%s: %v", e.Program, e.Err) }

func (e *ExecError) Unwrap() error { return e.Err }

// Status is the exit status that a shell would give.
func (e *ExecError) Status() int {
	if errors.Is(e.Err, exec.ErrNotFound) || errors.Is(e.Err, os.ErrNotExist) {
		return 127
	}
	return 126
}

// Exec makes this process the program, so that signals, descriptors and the exit
// status need no passing on. It returns only if that fails.
func Exec(ctx context.Context, o Options, argv []string) error {
	path, err := exec.LookPath(argv[0])
	if e, ok := errors.AsType[*exec.Error](err); ok && !errors.Is(err, exec.ErrDot) {
		if inner := errors.Unwrap(e.Err); inner != nil {
			return &ExecError{argv[0], inner}
		}
		return &ExecError{argv[0], e.Err}
	}
	vars, err := Environment(ctx, o)
	if err != nil {
		return err
	}
	env := os.Environ()
	for _, v := range vars {
		env = slices.DeleteFunc(env, func(entry string) bool {
			name, _, _ := strings.Cut(entry, "=")
			return name == v.Name || strings.HasPrefix(v.Name, "VERBENA_") && strings.EqualFold(name, v.Name)
		})
		env = append(env, v.Name+"="+v.Value)
	}
	if err = syscall.Exec(path, argv, env); errors.Is(err, syscall.ENOEXEC) {
		// A script without a #! line, which execvp gives to the shell.
		err = syscall.Exec("/bin/sh", append([]string{"sh", path}, argv[1:]...), env)
	}
	return &ExecError{argv[0], err}
}
