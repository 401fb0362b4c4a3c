//go:build !linux

package launch

import (
	"runtime"

	"github.com/verbena-rdma/verbena/internal/driver"
)

var errNotLinux = &driver.UnsupportedError{Device: runtime.GOOS, Feature: "the drop-in libraries"}

func checkOwn(string) error { return errNotLinux }

func lock(string) (func(), error) { return nil, errNotLinux }
