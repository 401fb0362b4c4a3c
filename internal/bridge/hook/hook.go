// Package hook lets package verbena hand its private parts to package bridge,
// which imports it. Package verbena sets every function, and only bridge calls them.
package hook

import "github.com/verbena-rdma/verbena/internal/driver"

// The functions behind those of package bridge. An any is a type of package verbena.
var (
	Driver    func(public any) any
	NewDevice func(driver.Device) any
	Adopt     func(pd any, destroy func() error) (closeOnce func() error, err error)
	Error     func(op string, err error) error
)
