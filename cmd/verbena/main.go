// Verbena moves data by RDMA, measures it, and runs verbs programs on the
// software adapter. See "verbena --help".
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/alecthomas/kong"

	_ "github.com/verbena-rdma/verbena/nic"
)

// The exit statuses, besides 0.
const (
	exitFailure = 1
	exitUsage   = 2
)

// commandLine is the grammar. Each command's Run method may take a
// context.Context and *globals.
type commandLine struct {
	Globals globals `embed:""`

	Devices devicesCmd `cmd:"" help:"List the RDMA devices, and say why any is unusable."`
	Bench   benchCmd   `cmd:"" help:"Measure bandwidth and latency, on this host or between two."`
	Cat     catCmd     `cmd:"" help:"Join standard input and output to a peer's, as netcat does."`
	Ping    pingCmd    `cmd:"" help:"Check a connection, with the protocol of rping."`
	Stat    statCmd    `cmd:"" help:"Show the counters of your running processes."`

	Run       runCmd       `cmd:"" help:"Run an unmodified verbs program on the software adapter."`
	Env       envCmd       `cmd:"" help:"Print the environment that run gives a program."`
	BuildLibs buildLibsCmd `cmd:"" help:"Build the libraries that run needs."`

	Version    versionCmd    `cmd:"" help:"Print the version."`
	Completion completionCmd `cmd:"" help:"Print a shell's completion script."`
}

// globals are the flags that every command takes.
type globals struct {
	Device string `short:"d" placeholder:"NAME" help:"The device to use. By default: VERBENA_DEVICE, or an active adapter, or the software adapter verbena0."`
}

// An exitStatus is an error that ends the program with that status, silently.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

func main() { os.Exit(execute(os.Args[1:])) }

func execute(args []string) int {
	var line commandLine
	parser := kong.Must(&line,
		kong.Name("verbena"),
		kong.Description("RDMA on any Linux machine, with or without an adapter."),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true, WrapUpperBound: 100}),
		kong.Bind(&line.Globals),
		kong.BindTo(context.Background(), (*context.Context)(nil)),
	)
	if len(args) == 0 {
		args = []string{"--help"}
	}
	command, err := parser.Parse(args)
	if err != nil {
		fmt.Fprintf(os.Stderr, "verbena: %v\nSee \"verbena --help\".\n", err)
		return exitUsage
	}
	line.Globals.Device = strings.TrimSpace(line.Globals.Device)
	err = command.Run()
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "verbena %s: %s\n", command.Selected().Name, strings.TrimPrefix(err.Error(), "verbena: "))
		return exitFailure
	}
	return 0
}
