package memmap

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena"
)

var sharedPDs struct {
	sync.Mutex
	all []*sharedPD
}

type sharedPD struct {
	dev   *verbena.Device
	pd    *verbena.PD
	hooks *Hooks
	users int
}

// listDevices is replaced by tests, since no device can be unplugged in one.
var listDevices = verbena.Devices

// GetPD returns the one PD that all callers share on dev, so that they can share
// their maps too. Give it back with [PutPD], and do not close it. hooks may be nil.
func GetPD(dev *verbena.Device, hooks *Hooks) (*verbena.PD, error) {
	if dev == nil {
		return nil, invalid("GetPD needs a device")
	}
	sharedPDs.Lock()
	defer sharedPDs.Unlock()
	devices := listDevices()
	sweep(devices)
	if err := checkPresent(dev, devices); err != nil {
		return nil, err
	}
	i := slices.IndexFunc(sharedPDs.all, func(s *sharedPD) bool { return s.dev == dev })
	if i < 0 {
		pd, err := newPD(dev, hooks.forPDs())
		if err != nil {
			return nil, err
		}
		i, sharedPDs.all = len(sharedPDs.all), append(sharedPDs.all, &sharedPD{dev: dev, pd: pd, hooks: hooks.forPDs()})
	}
	s := sharedPDs.all[i]
	if s.hooks != hooks.forPDs() {
		return nil, ErrHooksDiffer
	}
	s.users++
	return s.pd, nil
}

func newPD(dev *verbena.Device, hooks *Hooks) (*verbena.PD, error) {
	if hooks == nil {
		return dev.NewPD()
	}
	pd, err := hooks.GetPD(dev)
	switch {
	case err != nil:
		return nil, fmt.Errorf("memmap: get a PD for %s: %w", dev.Name(), err)
	case pd == nil:
		return nil, invalid("Hooks.GetPD gave no PD")
	case pd.Device() != dev:
		hooks.putPD(pd)
		return nil, invalid("Hooks.GetPD gave a PD of another device")
	}
	return pd, nil
}

func (h *Hooks) putPD(pd *verbena.PD) {
	if h.PutPD != nil {
		h.PutPD(pd)
	}
}

// PutPD undoes one [GetPD], and ignores a PD that is not from there. A PD without
// users stays, with all that is in it, until its device is closed or unplugged;
// one from a hook goes back to the program.
func PutPD(pd *verbena.PD) {
	sharedPDs.Lock()
	defer sharedPDs.Unlock()
	for _, s := range sharedPDs.all {
		if s.pd == pd && s.users > 0 {
			s.users--
		}
	}
	sweep(listDevices())
}

// sweep lets go of the PDs that have no users and no reason to stay.
func sweep(devices []verbena.DeviceInfo) {
	sharedPDs.all = slices.DeleteFunc(sharedPDs.all, func(s *sharedPD) bool {
		switch {
		case s.users > 0:
			return false
		case s.hooks != nil:
			s.hooks.putPD(s.pd)
		case checkPresent(s.dev, devices) == nil:
			return false
		default:
			_ = s.pd.Close() // its device is past caring
		}
		return true
	})
}

func checkPresent(dev *verbena.Device, devices []verbena.DeviceInfo) error {
	if _, err := dev.Port(1); errors.Is(err, verbena.ErrClosed) {
		return err
	}
	if !slices.ContainsFunc(devices, func(d verbena.DeviceInfo) bool { return d.Name == dev.Name() }) {
		return &verbena.NoDeviceError{Name: dev.Name(), Devices: devices}
	}
	return nil
}
