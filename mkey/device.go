package mkey

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/bridge"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mlx5"
)

// A device is a PD that takes commands.
type device struct {
	driver.Commander
	pd   *verbena.PD
	caps mlx5.Caps
}

// openDevice checks that pd's device has what keys of a kind need.
func openDevice(pd *verbena.PD, kind Kind) (*device, error) {
	switch {
	case pd == nil:
		return nil, invalid("no PD")
	case kind > CryptoAndSignature:
		return nil, invalid("unknown kind %d", kind)
	}
	d := &device{pd: pd}
	var ok bool
	if d.Commander, ok = bridge.PD(pd).(driver.Commander); !ok {
		return nil, d.lacks("indirect keys")
	}
	for _, page := range []mlx5.CapsPage{mlx5.GeneralCaps, mlx5.CryptoCaps} {
		if page == mlx5.CryptoCaps && !d.caps.Crypto {
			break
		}
		out, err := d.run(mlx5.QueryCaps(page), nil)
		if err != nil {
			return nil, err
		}
		out.Caps(page, &d.caps)
	}
	switch c := &d.caps; {
	case kind.encrypts() && (!c.Crypto || !c.XTSLittleEndian && !c.XTSBigEndian):
		return nil, d.lacks("keys that encrypt")
	case kind.signs() && (!c.Signature || !c.CRC32C):
		return nil, d.lacks("keys with signatures")
	}
	return d, nil
}

func (d *device) lacks(feature string) error {
	return &verbena.UnsupportedError{Device: d.pd.Device().Name(), Feature: feature}
}

// run runs the result of one of package mlx5's encoders, and then wipes it.
func (d *device) run(in mlx5.Input, err error) (mlx5.Output, error) {
	if err != nil {
		return nil, invalid("%w", err)
	}
	defer clear(in)
	out := in.NewOutput()
	if err := d.Command(in, out); err != nil {
		return nil, err
	}
	if err = out.Err(); errors.Is(err, mlx5.StatusLimit) {
		err = fmt.Errorf("%w: the device has no room for another key", verbena.ErrLimit)
	}
	return out, err
}

func (d *device) destroy(in mlx5.Input) error {
	_, err := d.run(in, nil)
	return err
}

// adopt ties an object's life to the PD's, and returns its Close. If the PD has
// closed, it destroys the object.
func (d *device) adopt(what string, destroy func() error) (func() error, error) {
	closeOnce, err := bridge.Adopt(d.pd, func() error { return bridge.Error("close "+what, destroy()) })
	if err != nil {
		_ = destroy()
	}
	return closeOnce, err
}
