package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/verbena-rdma/verbena/internal/launch"
	"github.com/verbena-rdma/verbena/internal/settings"
)

// launchFlags are those that run and env share.
type launchFlags struct {
	Emulate    string `placeholder:"connectx" help:"Give the adapter the vendor and part numbers of an NVIDIA ConnectX, which some programs demand."`
	PreloadAll bool   `help:"Preload all the libraries, for a program whose DT_RPATH leads to the system's."`
}

func (f *launchFlags) options(g *globals) launch.Options {
	return launch.Options{Device: g.Device, Emulate: f.Emulate, PreloadAll: f.PreloadAll, Progress: os.Stderr}
}

type runCmd struct {
	Launch  launchFlags `embed:""`
	Command []string    `arg:"" passthrough:"partial" name:"program" help:"The program and its arguments."`
}

func (*runCmd) Help() string {
	return `The program and its children find one device, verbena0, in place of the machine's.
It takes over this process, so signals and the exit status are its own.

Examples:

	verbena run -- ibv_devinfo
	verbena run -- make check
	VERBENA_FAULTS=drop=0.01 verbena run -- ib_send_bw
	verbena run --emulate connectx -- ./crypto_test`
}

func (c *runCmd) Run(ctx context.Context, g *globals) error {
	argv := c.Command
	if argv[0] == "--" {
		argv = argv[1:]
	}
	if len(argv) == 0 {
		fmt.Fprintln(os.Stderr, `verbena run: name a program, as in "verbena run -- ibv_devinfo"`)
		return exitStatus(exitUsage)
	}
	err := launch.Exec(ctx, c.Launch.options(g), argv)
	if failed, ok := errors.AsType[*launch.ExecError](err); ok {
		fmt.Fprintln(os.Stderr, "verbena run:", failed)
		return exitStatus(failed.Status())
	}
	return err
}

type envCmd struct {
	Launch launchFlags `embed:""`
	Format string      `default:"sh" placeholder:"sh|plain" help:"Commands for a POSIX shell (the default), or plain NAME=value lines."`
}

func (*envCmd) Help() string {
	return `Examples:

	eval "$(verbena env)"
	verbena env --format plain >> "$GITHUB_ENV"`
}

func (c *envCmd) Run(ctx context.Context, g *globals) error {
	format, err := settings.ParseChoice(c.Format, "sh", "plain")
	if err != nil {
		return fmt.Errorf("--format: %w", err)
	}
	vars, err := launch.Environment(ctx, c.Launch.options(g))
	for i := 0; err == nil && i < len(vars); i++ {
		if v := vars[i]; format == "sh" {
			_, err = fmt.Printf("export %s='%s'\n", v.Name, strings.ReplaceAll(v.Value, "'", `'\''`))
		} else {
			_, err = fmt.Printf("%s=%s\n", v.Name, v.Value)
		}
	}
	return err
}

type buildLibsCmd struct {
	Dir string `arg:"" optional:"" type:"path" help:"Where to put them. By default: the cache, unless they are there or beside the executable already."`
}

func (*buildLibsCmd) Help() string {
	return `It prints their directory. It needs Go, gcc, libibverbs-dev and librdmacm-dev.
An executable finds them in ../lib/verbena or ./lib, and then needs none of those.

Examples:

	verbena build-libs
	verbena build-libs /usr/local/lib/verbena`
}

func (c *buildLibsCmd) Run(ctx context.Context) (err error) {
	dir := c.Dir
	if dir == "" {
		dir, err = launch.Libraries(ctx, os.Stderr)
	} else {
		err = launch.Install(ctx, dir)
	}
	if err == nil {
		_, err = fmt.Println(dir)
	}
	return err
}
