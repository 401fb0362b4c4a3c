//go:build dropin

// Command core is the Go half of the drop-in libraries, built as a C shared
// library. It turns the structs of the C verbs into calls on the software
// adapter. abi.h declares what it exports.
//
// No export waits for an event: the C layer does that, on a descriptor.
package main

// #cgo CFLAGS: -D_GNU_SOURCE
// #include "abi.h"
import "C"

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/assemble"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/settings"
	"github.com/verbena-rdma/verbena/internal/soft"
)

// These are set once, by vb_start. Every context of the process shares the device.
var (
	device     *assemble.Device
	config     settings.Settings
	generation C.uint32_t
)

// exiting keeps the device's closing from the threads that still run.
var exiting atomic.Bool

func main() {}

//export vb_start
func vb_start(gen C.uint32_t, env **C.char) C.int {
	// Go's own copy of the environment is the one that the process began with.
	var environ []string
	for ; env != nil && *env != nil; env = (**C.char)(unsafe.Add(unsafe.Pointer(env), unsafe.Sizeof(*env))) {
		environ = append(environ, C.GoString(*env))
	}
	var err error
	if config, err = settings.Parse(environ); err == nil {
		device, err = assemble.Open(config, func(c *soft.Config) {
			c.Keys.WrappedDEKs, c.Keys.ImportKey = config.ImportKey != nil, config.ImportKey
		})
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "verbena:", err)
		return C.ENODEV
	}
	generation = gen
	device.ReportNetworkType()
	device.OnEvent(onAsyncEvent)
	return 0
}

//export vb_stop
func vb_stop() C.int {
	exiting.Store(true)
	err := device.Close()
	if err != nil {
		fmt.Fprintln(os.Stderr, "verbena:", err) // such as a capture that lost packets
	}
	return errno(err)
}

// errnos has the more exact causes first.
var errnos = []struct {
	cause error
	errno C.int
}{
	{driver.ErrQueueFull, C.ENOMEM},
	{driver.ErrPoolFull, C.ENOMEM},
	{driver.ErrBusy, C.EBUSY},
	{driver.ErrUnsupported, C.EOPNOTSUPP},
	{driver.ErrBadMemory, C.EFAULT},
	{driver.ErrOverrun, C.EOVERFLOW},
	{driver.ErrKeyInUse, C.EEXIST},
	{driver.ErrAddrInUse, C.EADDRINUSE},
	{link.ErrInUse, C.EADDRINUSE},
	{link.ErrNoRoute, C.ENETUNREACH},
	{mlx5.ErrTooBig, C.ENOMEM},
	{mlx5.StatusBusy, C.EBUSY},
	{mlx5.StatusLimit, C.ENOMEM},
	{mlx5.StatusNoResources, C.ENOMEM},
}

// errno turns an error into a number. The log gets what the number cannot say.
func errno(err error) C.int {
	if err == nil {
		return 0
	}
	if config.Log != nil {
		config.Log.Info("a verbs call failed", "err", err)
	}
	for _, e := range errnos {
		if errors.Is(err, e.cause) {
			return e.errno
		}
	}
	if n, ok := errors.AsType[syscall.Errno](err); ok {
		return C.int(n)
	}
	return C.EINVAL
}

// flag converts a C truth value.
func flag[T ~int32 | ~uint32 | ~uint8](v T) bool { return v != 0 }

// pick returns v if set, and zero otherwise.
func pick[T any](set bool, v T) (zero T) {
	if set {
		return v
	}
	return zero
}

// as views a member of a C union, or any other C memory, as a T.
func as[T, U any](p *U) *T { return (*T)(unsafe.Pointer(p)) }

// memory returns the program's bytes at an address.
func memory(addr uintptr, n int) []byte { return unsafe.Slice(*as[*byte](&addr), n) }
