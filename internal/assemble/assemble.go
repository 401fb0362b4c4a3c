// Package assemble is the one place that turns settings into a software adapter.
package assemble

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/faults"
	"github.com/verbena-rdma/verbena/internal/link/host"
	"github.com/verbena-rdma/verbena/internal/link/pcap"
	"github.com/verbena-rdma/verbena/internal/settings"
	"github.com/verbena-rdma/verbena/internal/soft"
	"github.com/verbena-rdma/verbena/internal/stat"
)

// Name is the software adapter's name.
const Name = "verbena0"

// A Device is a software adapter with all that its settings asked for.
type Device struct {
	*soft.Device
	faults   *faults.Fabric // nil unless asked for
	stopStat func()
}

var links = map[string]host.Link{"": host.Auto, settings.LinkAuto: host.Auto, settings.LinkSHM: host.SHM, settings.LinkUDP: host.UDP}

// Open makes a device on this host's links. s.Device is the caller's to judge.
// Each adjust may set what the settings have no word for.
func Open(s settings.Settings, adjust ...func(*soft.Config)) (*Device, error) {
	fabric, err := host.New(host.Config{Link: links[s.Link], Addrs: s.Addrs, Log: s.Log})
	if errors.Is(err, link.ErrNoRoute) && len(s.Addrs) > 0 {
		return nil, fmt.Errorf("%w: VERBENA_ADDR or Options.Addrs: %w", driver.ErrInvalid, err)
	} else if err != nil {
		return nil, err
	}
	d, err := OpenOn(fabric, s, adjust...)
	if err != nil {
		return nil, err
	}
	// A sandbox that forbids the socket is no reason to go without RDMA.
	if d.stopStat, err = stat.Serve(d.Device); err != nil && s.Log != nil {
		s.Log.Warn("verbena stat will not see this device", "error", err)
	}
	return d, nil
}

// OpenOn makes a device on any fabric, such as a simulated one, and takes the
// fabric over. It ignores s.Link and s.Addrs, and opens no socket.
func OpenOn(fabric link.Fabric, s settings.Settings, adjust ...func(*soft.Config)) (*Device, error) {
	d := new(Device)
	cfg := soft.Config{Name: Name, Fabric: fabric, Log: s.Log, Pool: soft.PoolConfig(s.Pool)}
	var err error
	if s.Capture != "" {
		if cfg.Fabric, err = pcap.Wrap(fabric, s.Capture); err != nil {
			return nil, errors.Join(err, fabric.Close())
		}
	}
	if s.Faults != nil {
		d.faults = faults.Wrap(cfg.Fabric, linkFaults(*s.Faults))
		cfg.Fabric, cfg.QPErrorAfter = d.faults, s.Faults.QPErrorAfter
	}
	for _, f := range adjust {
		f(&cfg)
	}
	if d.Device, err = soft.Open(cfg); err != nil {
		return nil, err
	}
	return d, nil
}

func linkFaults(f settings.Faults) faults.Config {
	return faults.Config{
		Drop: f.Drop, Duplicate: f.Duplicate, Reorder: f.Reorder, Corrupt: f.Corrupt,
		Delay: f.Delay, Down: f.Down, DownAfter: f.DownAfter, Seed: f.Seed,
	}
}

// SetFaults replaces the faults. The injector closes the ways around packets,
// so a device has it only if it was opened with faults.
func (d *Device) SetFaults(f settings.Faults) error {
	if d.faults == nil {
		return driver.Invalid("the device was opened without faults: set Options.Faults, if only to &Faults{}")
	}
	if err := f.Check(); err != nil {
		return driver.Invalid("%v", err)
	}
	d.faults.Set(linkFaults(f))
	d.SetQPErrorAfter(f.QPErrorAfter)
	return nil
}

// Close closes the device.
func (d *Device) Close() error {
	if d.stopStat != nil {
		d.stopStat()
	}
	return d.Device.Close()
}
