package verbena

import (
	"github.com/verbena-rdma/verbena/internal/bridge/hook"
	"github.com/verbena-rdma/verbena/internal/driver"
)

// Package internal/bridge explains these.
func init() {
	hook.Error = wrap
	hook.NewDevice = func(d driver.Device) any { return newDevice(d) }
	hook.Driver = func(public any) any {
		switch p := public.(type) {
		case *Device:
			return p.drv
		case *PD:
			return p.drv
		case *Region:
			return p.drv
		}
		return public.(*QP).drv
	}
	hook.Adopt = func(pd any, destroy func() error) (func() error, error) {
		l := new(leaf)
		return l.close, l.open(&pd.(*PD).leaves, func() (func() error, error) { return destroy, nil })
	}
}
