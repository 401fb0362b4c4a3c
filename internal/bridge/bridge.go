// Package bridge gives the project's other packages the driver objects behind
// the public ones, without making them public.
package bridge

import (
	"unsafe"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/bridge/hook"
	"github.com/verbena-rdma/verbena/internal/driver"
)

// Device returns the driver's device behind d.
func Device(d *verbena.Device) driver.Device { return hook.Driver(d).(driver.Device) }

// PD returns the driver's PD behind pd. The software adapter's is a driver.Commander.
func PD(pd *verbena.PD) driver.PD { return hook.Driver(pd).(driver.PD) }

// MR returns the driver's region behind r.
func MR(r *verbena.Region) driver.MR { return hook.Driver(r).(driver.MR) }

// QP returns the driver's QP behind qp.
func QP(qp *verbena.QP) driver.QP { return hook.Driver(qp).(driver.QP) }

// NewDevice puts the public API over a device that the caller opened, such as
// one on a simulated link. The result owns d.
func NewDevice(d driver.Device) *verbena.Device { return hook.NewDevice(d).(*verbena.Device) }

// Adopt has pd call destroy when it closes: after its QPs, and before its
// windows and regions, newest first. The result calls destroy earlier instead.
// Either way destroy runs once, and must not call the result. Adopt fails if pd is closed.
func Adopt(pd *verbena.PD, destroy func() error) (closeOnce func() error, err error) {
	return hook.Adopt(pd, destroy)
}

// Error prefixes err, which may be nil, as package verbena does, and makes the
// driver's error types inside it match the public ones.
func Error(op string, err error) error { return hook.Error(op, err) }

// The public types have the driver's layout, which package verbena tests.

// Span returns s as a public span. If s.Mem is set, requests hold it.
func Span(s driver.Span) verbena.Span { return *(*verbena.Span)(unsafe.Pointer(&s)) }

// DriverSpan is the inverse of Span. For a region's span, Mem.Owner is the *verbena.Region.
func DriverSpan(s verbena.Span) driver.Span { return *(*driver.Span)(unsafe.Pointer(&s)) }

// KeyRequest returns the request that does w, with op OpConfigureKey or OpBindWindow.
func KeyRequest(op verbena.Opcode, w *driver.KeyWork) verbena.Request {
	r := verbena.Request{Op: op}
	(*driver.Request)(unsafe.Pointer(&r)).Key = w
	return r
}
