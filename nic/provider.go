//go:build linux && (amd64 || arm64)

package nic

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/nic/internal/abi"
)

func init() {
	driver.Register("nic", &provider{root: "/", load: abi.LoadVerbs})
}

// minMemlock is the limit under which a connection's queues and buffers cannot be pinned.
const minMemlock = 1 << 20

// A provider finds the kernel's devices in sysfs, so that it can name even those
// that rdma-core cannot open, and say why.
type provider struct {
	root string
	load func() error

	mu       sync.Mutex
	adapters map[string]*adapter
}

func (p *provider) List() ([]driver.Listing, error) {
	entries, err := os.ReadDir(filepath.Join(p.root, "sys/class/infiniband"))
	if errors.Is(err, os.ErrNotExist) {
		err = nil
	}
	var all []driver.Listing
	for _, e := range entries {
		l := driver.Listing{Name: e.Name()}
		var a *adapter
		if a, l.Problem = p.adapter(l.Name); l.Problem == nil {
			l.Active, l.Problem = a.health()
		}
		all = append(all, l)
	}
	return all, err
}

func (p *provider) Open(name string) (driver.Device, error) {
	a, err := p.adapter(name)
	if err != nil {
		return nil, err
	}
	return a.open()
}

func (a *adapter) health() (active bool, problem error) {
	problem = errors.New("it has no port")
	for port := a.attrs.Ports; port > 0 && !active; port-- {
		var c *abi.PortAttr
		if c, problem = a.queryPort(port); problem != nil {
			continue
		}
		switch portAttrs(c).State {
		case driver.PortActive:
			active = true
		case driver.PortInit, driver.PortArmed:
			problem = fmt.Errorf("port %d is down: it waits for a subnet manager", port)
		default:
			problem = fmt.Errorf("port %d is down", port)
		}
	}
	if limit, _ := memlock(); active && limit < minMemlock && !mayLockMemory() {
		problem = fmt.Errorf("the memlock limit is too low: %w; %s",
			&driver.LimitError{Name: "RLIMIT_MEMLOCK", Limit: limit, Asked: minMemlock}, memlockRemedy)
	}
	return active, problem
}

func mayLockMemory() bool {
	var caps [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0])
	return err == nil && caps[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0
}

func (p *provider) adapter(name string) (*adapter, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	a := p.adapters[name]
	if a != nil {
		if _, err := a.queryPort(1); err != nil { // removed, and perhaps added again
			a = nil
		}
	}
	if a == nil {
		context, noCM, err := p.context(name)
		if err != nil {
			return nil, err
		}
		if a, err = newAdapter(context, noCM); err != nil {
			return nil, err
		}
		if p.adapters == nil {
			p.adapters = map[string]*adapter{}
		}
		p.adapters[name] = a
	}
	if !a.probed {
		if err := a.probe(); err != nil {
			return nil, err
		}
		a.probed = true
	}
	return a, nil
}

// context returns librdmacm's context for a device, since its connections belong
// to that one. Failing that, it opens one for verbs alone, and noCM says why.
func (p *provider) context(name string) (context uintptr, noCM, err error) {
	if err := p.load(); err != nil {
		return 0, nil, fmt.Errorf("library missing: install rdma-core (Debian: libibverbs1, librdmacm1, ibverbs-providers): %w", err)
	}
	if err := p.accessible(name); err != nil {
		return 0, nil, err
	}
	named := func(device uintptr) bool { return abi.String(abi.At[abi.Device](device).Name[:]) == name }
	if noCM = abi.LoadCM(); noCM == nil {
		noCM = each(abi.CM.GetDevices, abi.CM.FreeDevices, func(c uintptr) {
			if named(abi.At[abi.Context](c).Device) {
				context = c
			}
		})
		if context != 0 {
			return context, nil, nil
		}
		noCM = errors.Join(errors.New("librdmacm does not list the device; is the rdma_ucm module loaded?"), noCM)
	}
	err = errors.New("library missing: libibverbs has no provider for the device (Debian: ibverbs-providers)")
	listErr := each(abi.Verbs.GetDeviceList, abi.Verbs.FreeDeviceList, func(device uintptr) {
		if named(device) {
			context, err = abi.Verbs.OpenDevice.New(device)
		}
	})
	return context, noCM, firstError(listErr, err)
}

// each visits the entries of a list that get returns and free takes back.
func each(get, free abi.Func, visit func(uintptr)) error {
	var n int32
	list, err := get.New(abi.Ref(&n))
	if err != nil {
		return fmt.Errorf("listing devices: %w", err)
	}
	defer free.Run(list)
	for _, entry := range abi.Slice[uintptr](list, int(n)) {
		visit(entry)
	}
	return nil
}

// accessible checks the device's node, whose faults rdma-core reports as a missing device.
func (p *provider) accessible(name string) error {
	files, _ := filepath.Glob(filepath.Join(p.root, "sys/class/infiniband_verbs/*/ibdev")) // the pattern is well formed
	for _, file := range files {
		if owner, err := os.ReadFile(file); err != nil || strings.TrimSpace(string(owner)) != name {
			continue
		}
		node := filepath.Join(p.root, "dev/infiniband", filepath.Base(filepath.Dir(file)))
		switch err := unix.Access(node, unix.R_OK|unix.W_OK); {
		case errors.Is(err, os.ErrPermission):
			return fmt.Errorf("no permission to open %s: %w", node, err)
		case err != nil:
			return fmt.Errorf("%s: %w; a container must be given /dev/infiniband", node, err)
		}
		return nil
	}
	return errors.New("the kernel offers it to no program; is the ib_uverbs module loaded?")
}
