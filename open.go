package verbena

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/settings"
)

// Software is the name of the software adapter. Each Open of it makes a device of its own.
const Software = "verbena0"

// DeviceInfo describes a device that is not open.
type DeviceInfo struct {
	Name   string
	Active bool // it has an active port
	// Problem says why the device is unusable, or is nil. If package nic cannot
	// look for adapters at all, one entry stands for them and has the reason here.
	Problem error
}

// Devices lists the real adapters, if package nic is imported, and then the software adapter.
func Devices() []DeviceInfo { return describe(driver.List()) }

func describe(adapters []driver.Listing) []DeviceInfo {
	var all []DeviceInfo
	for _, a := range adapters {
		all = append(all, DeviceInfo{Name: a.Name, Active: a.Active, Problem: a.Problem})
	}
	return append(all, DeviceInfo{Name: Software, Active: true})
}

// Options configure the software adapter. A field that is set overrides the
// environment variable named beside it.
type Options struct {
	Link    Link         // VERBENA_LINK
	Addrs   []netip.Addr // VERBENA_ADDR: the device's addresses; by default, all of the host's
	Faults  *Faults      // VERBENA_FAULTS: if set, even to no faults, Device.SetFaults works
	Capture string       // VERBENA_PCAP: a file for a capture of every packet, on any link
	Logger  *slog.Logger // VERBENA_LOG: told why packets and requests are refused
	Pool    PoolConfig
}

// A Link is a way for the software adapter to reach its peers.
type Link string

// The links.
const (
	LinkAuto Link = "auto" // shared memory within the host, and UDP beyond it; the default
	LinkSHM  Link = "shm"  // shared memory only
	LinkUDP  Link = "udp"  // RoCEv2 over UDP only
	LinkSelf Link = "self" // within one device, whatever Options.Link is; only QP.Link gives it
)

// PoolConfig sizes the pool that QPs with QPConfig.Pooled borrow their queue
// memory from. Sizes are in bytes.
type PoolConfig struct {
	Unit int           // the step in which the pool grows and shrinks; 64 KiB by default
	Min  int           // free memory that it keeps, 1 MiB by default; negative keeps all
	Max  int           // the limit on its size, rounded up to Unit; none if zero or negative
	Age  time.Duration // how long an idle queue keeps its pages; a second by default
}

// Faults are failures that the software adapter brings on itself, so that a
// program's error paths can be tested. They work on every link.
type Faults struct {
	// The probabilities, from 0 to 1, of each mishap to a packet that the device sends.
	Drop, Duplicate, Reorder, Corrupt float64

	Delay        time.Duration // added to each packet that the device sends
	Down         bool          // the link is cut, both ways
	DownAfter    time.Duration // the link is cut this long after the faults are set
	QPErrorAfter int           // each QP enters StateError after this many requests
	Seed         uint64        // makes the draws repeatable
}

// Open opens the named device. With no name it opens the one that
// VERBENA_DEVICE names, or else an active real adapter, or else the software
// adapter; [Device.Name] tells which. A setting that only the software adapter
// can honour (a link, faults or a capture) chooses the software adapter.
//
// An unknown or malformed VERBENA_* variable is an error.
func Open(name string) (*Device, error) { return OpenWith(name, Options{}) }

// OpenWith is [Open] with options. Any but Logger chooses the software adapter
// if there is no name, and is an [UnsupportedError] on a real adapter.
func OpenWith(name string, o Options) (*Device, error) {
	s, err := settings.FromEnv()
	if err == nil {
		err = o.override(&s)
	}
	if err != nil {
		return nil, wrap("open", invalid(err))
	}
	drv, err := openDriver(cmp.Or(strings.TrimSpace(name), s.Device), s, o.softwareOnly(s))
	if err != nil {
		return nil, wrap("open", err)
	}
	d := newDevice(drv)
	if d.attrs.Name == Software && len(s.Addrs) == 1 {
		d.onlyAddr = s.Addrs[0]
	}
	return d, nil
}

func (o *Options) override(s *settings.Settings) (err error) {
	if o.Link != "" {
		if s.Link, err = settings.ParseLink(string(o.Link)); err != nil {
			return fmt.Errorf("Options.Link: %w", err)
		}
	}
	if len(o.Addrs) > 0 {
		if s.Addrs, err = settings.CleanAddrs(o.Addrs); err != nil {
			return fmt.Errorf("Options.Addrs: %w", err)
		}
	}
	if o.Faults != nil {
		s.Faults = new(settings.Faults(*o.Faults))
		if err := s.Faults.Check(); err != nil {
			return fmt.Errorf("Options.Faults: %w", err)
		}
	}
	s.Capture, s.Log, s.Pool = cmp.Or(o.Capture, s.Capture), cmp.Or(o.Logger, s.Log), settings.Pool(o.Pool)
	return nil
}

// softwareOnly names a setting that a real adapter would have to ignore, if
// there is one. VERBENA_LINK and VERBENA_ADDR are not among them: they describe
// the software adapter, and a program may well open both kinds.
func (o *Options) softwareOnly(s settings.Settings) string {
	switch {
	case s.Faults != nil:
		return "fault injection"
	case s.Capture != "":
		return "packet capture"
	case o.Link != "":
		return "Options.Link"
	case len(o.Addrs) > 0:
		return "Options.Addrs"
	case o.Pool != PoolConfig{}:
		return "Options.Pool"
	}
	return ""
}

func openDriver(name string, s settings.Settings, softwareOnly string) (driver.Device, error) {
	forcedLink := s.Link != "" && s.Link != settings.LinkAuto
	if strings.EqualFold(name, Software) || name == "" && (softwareOnly != "" || forcedLink) {
		return openSoftware(s)
	}
	adapters := driver.List()
	if name == "" {
		for _, a := range adapters {
			if a.Active && a.Problem == nil {
				return a.Provider.Open(a.Name)
			}
		}
		return openSoftware(s)
	}
	i := slices.IndexFunc(adapters, func(a driver.Listing) bool { return a.Name == name })
	if i < 0 {
		i = slices.IndexFunc(adapters, func(a driver.Listing) bool { return strings.EqualFold(a.Name, name) })
	}
	if i < 0 || adapters[i].Provider == nil {
		return nil, &NoDeviceError{Name: name, Devices: describe(adapters), softwareOnly: !driver.HasProviders()}
	}
	if softwareOnly != "" {
		return nil, &UnsupportedError{Device: adapters[i].Name, Feature: softwareOnly}
	}
	return adapters[i].Provider.Open(adapters[i].Name)
}
