package main

import (
	"fmt"
	"runtime"
	"runtime/debug"
)

// version is set by a release build, with -ldflags "-X main.version=v1.2.3".
var version string

type versionCmd struct{}

func (*versionCmd) Help() string { return "Examples:\n\n\tverbena version" }

func (*versionCmd) Run() error {
	v := version
	if info, ok := debug.ReadBuildInfo(); ok && v == "" {
		v = info.Main.Version
	}
	_, err := fmt.Printf("verbena %s %s %s/%s\n", v, runtime.Version(), runtime.GOOS, runtime.GOARCH)
	return err
}
