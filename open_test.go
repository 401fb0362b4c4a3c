package verbena_test

import (
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/assemble"
	"github.com/verbena-rdma/verbena/internal/bridge"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/settings"
	"github.com/verbena-rdma/verbena/internal/soft"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

// cards is a provider whose adapters are software ones that hide their extras.
type cards []driver.Listing

func (c cards) List() ([]driver.Listing, error) { return c, nil }

func (cards) Open(name string) (driver.Device, error) {
	d, err := assemble.Open(settings.Settings{Addrs: []netip.Addr{testenv.Loopback()}}, func(c *soft.Config) { c.Name = name })
	return struct{ driver.Device }{d}, err
}

func cleanEnvironment(t *testing.T) {
	for _, name := range settings.Variables() {
		t.Setenv(name, "")
	}
	t.Setenv("VERBENA_ADDR", testenv.Loopback().String())
}

func open(t *testing.T, name string, o verbena.Options) *verbena.Device {
	t.Helper()
	dev, err := verbena.OpenWith(name, o)
	ok(t, err)
	t.Cleanup(func() { ok(t, dev.Close()) })
	return dev
}

func TestWhichDeviceOpens(t *testing.T) {
	cleanEnvironment(t)
	opens := func(want, name string, o verbena.Options) {
		t.Helper()
		if got := open(t, name, o).Name(); got != want {
			t.Errorf("opened %s, not %s", got, want)
		}
	}
	opens(verbena.Software, "", verbena.Options{})
	defer driver.Register("cards", cards{
		{Name: "locked0", Active: true, Problem: os.ErrPermission}, {Name: "down0"}, {Name: "card0", Active: true},
	})()
	opens("card0", "", verbena.Options{})
	opens("down0", " DOWN0 ", verbena.Options{})
	opens(verbena.Software, "", verbena.Options{Faults: new(verbena.Faults)})
	if all := verbena.Devices(); len(all) != 4 || !errors.Is(all[0].Problem, os.ErrPermission) || all[3].Name != verbena.Software {
		t.Errorf("got %+v", all)
	}

	_, err := verbena.Open("mlx5_0")
	refused(t, err, verbena.ErrNoDevice, `"mlx5_0"`, "locked0 (permission denied)", "card0", verbena.Software)
	if e, _ := errors.AsType[*verbena.NoDeviceError](err); e == nil || len(e.Devices) != 4 {
		t.Errorf("got %#v", e)
	}
	refused(t, errOf(verbena.OpenWith("card0", verbena.Options{Capture: "x"})), verbena.ErrUnsupported, "card0", "capture")
	card := open(t, "card0", verbena.Options{})
	refused(t, errOf(card.Counters()), verbena.ErrUnsupported)
	refused(t, card.SetFaults(verbena.Faults{}), verbena.ErrUnsupported)

	t.Setenv("VERBENA_LINK", "shm")
	opens(verbena.Software, "", verbena.Options{})
	t.Setenv("VERBENA_DEVICE", "down0")
	opens("down0", "", verbena.Options{})
	opens(verbena.Software, verbena.Software, verbena.Options{})
}

func TestOptionsOverrideTheEnvironment(t *testing.T) {
	cleanEnvironment(t)
	dir, addr := t.TempDir(), testenv.Loopback()
	t.Setenv("VERBENA_PCAP", filepath.Join(dir, "env"))
	dev := open(t, "", verbena.Options{Addrs: []netip.Addr{addr}, Capture: filepath.Join(dir, "option")})
	if gids := must(dev.GIDs(1)); len(gids) != 1 || gids[0].Addr != addr {
		t.Errorf("got %+v", gids)
	}
	if files := must(filepath.Glob(filepath.Join(dir, "*"))); !slices.Equal(files, []string{filepath.Join(dir, "option")}) {
		t.Errorf("captured to %v", files)
	}
	refused(t, dev.SetFaults(verbena.Faults{}), verbena.ErrInvalid, "Options.Faults")
}

func TestBadSettingsAreNamed(t *testing.T) {
	cleanEnvironment(t)
	for phrase, o := range map[string]verbena.Options{
		"Options.Link":  {Link: "tcp"},
		"Options.Addrs": {Addrs: []netip.Addr{{}}},
		"drop is 1.5":   {Faults: &verbena.Faults{Drop: 1.5}},
	} {
		refused(t, errOf(verbena.OpenWith("", o)), verbena.ErrInvalid, phrase)
	}
	t.Setenv("VERBENA_FAULT", "drop=0.1")
	refused(t, errOf(verbena.Open("")), verbena.ErrInvalid, "VERBENA_FAULT;")
}

func TestDriverErrorsHavePublicTypes(t *testing.T) {
	err := bridge.Error("test", errors.Join(&driver.UnsupportedError{Feature: "keys"}, &driver.LimitError{Limit: 3}))
	unsupported, _ := errors.AsType[*verbena.UnsupportedError](err)
	limit, _ := errors.AsType[*verbena.LimitError](err)
	if _, rejected := errors.AsType[*verbena.RejectError](err); unsupported.Feature != "keys" || limit.Limit != 3 || rejected {
		t.Errorf("got %v, %v, %v", unsupported, limit, rejected)
	}
}
