//go:build !linux

package stat

import (
	"context"
	"runtime"

	"github.com/verbena-rdma/verbena/internal/driver"
)

var errNoSockets = &driver.UnsupportedError{Device: runtime.GOOS, Feature: "reading the counters of other processes"}

// Serve needs Linux's abstract sockets.
func Serve(Device) (stop func(), err error) { return nil, errNoSockets }

// ReadAll needs Linux's abstract sockets.
func ReadAll(context.Context) ([]Report, error) { return nil, errNoSockets }
