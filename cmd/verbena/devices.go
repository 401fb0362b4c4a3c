package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/verbena-rdma/verbena"
)

type devicesCmd struct {
	JSON bool `help:"Print one JSON object a line."`
}

func (*devicesCmd) Help() string {
	return `The device that the other commands would use is marked as the default.

Examples:

	verbena devices
	verbena devices --json --device rxe0`
}

type deviceReport struct {
	Name      string       `json:"name"`
	Default   bool         `json:"default"`
	Software  bool         `json:"software"`
	Usable    bool         `json:"usable"`
	Problem   string       `json:"problem,omitempty"`
	Transport string       `json:"transport,omitempty"`
	GUID      string       `json:"guid,omitempty"`
	Firmware  string       `json:"firmware,omitempty"`
	Ports     []portReport `json:"ports"`
}

type portReport struct {
	Port      int         `json:"port"`
	State     string      `json:"state"`
	LinkLayer string      `json:"link_layer"`
	MTU       int         `json:"mtu"`
	LID       uint16      `json:"lid,omitempty"`
	GIDs      []gidReport `json:"gids"`
}

type gidReport struct {
	Index     int        `json:"index"`
	Addr      netip.Addr `json:"addr"`
	Type      string     `json:"type"`
	Interface string     `json:"interface,omitempty"`
}

func (c *devicesCmd) Run(g *globals) error {
	// A bad choice or setting is an error, but the list is still what the user needs.
	var chosen string
	dev, choiceErr := verbena.Open(g.Device)
	if choiceErr == nil {
		chosen = dev.Name()
		dev.Close()
	}
	infos := verbena.Devices()
	if g.Device != "" {
		infos = slices.DeleteFunc(infos, func(i verbena.DeviceInfo) bool {
			return i.Name != chosen && !strings.EqualFold(i.Name, g.Device)
		})
	}
	for _, info := range infos {
		report := describe(info)
		report.Default = info.Name == chosen
		if !c.JSON {
			report.print(os.Stdout)
		} else if err := json.NewEncoder(os.Stdout).Encode(report); err != nil {
			return err
		}
	}
	return choiceErr
}

func describe(info verbena.DeviceInfo) deviceReport {
	r := deviceReport{Name: info.Name, Software: info.Name == verbena.Software, Ports: []portReport{}}
	problem := r.query()
	if info.Problem != nil {
		problem = info.Problem
	}
	if r.Usable = problem == nil; !r.Usable {
		r.Problem = problem.Error()
	}
	return r
}

// query fills in what only an open device tells.
func (r *deviceReport) query() error {
	dev, err := verbena.Open(r.Name)
	if err != nil {
		return err
	}
	defer dev.Close()
	attrs := dev.Attrs()
	r.Transport, r.GUID, r.Firmware = attrs.Transport, fmt.Sprintf("%016x", attrs.GUID), attrs.Firmware
	for n := 1; n <= attrs.Ports; n++ {
		port, err := dev.Port(n)
		if err != nil {
			return err
		}
		gids, err := dev.GIDs(n)
		if err != nil {
			return err
		}
		p := portReport{n, port.State.String(), port.LinkLayer.String(), port.MTU, port.LID, []gidReport{}}
		for _, gid := range gids {
			p.GIDs = append(p.GIDs, gidReport{gid.Index, gid.Addr, gid.Type.String(), gid.Interface})
		}
		r.Ports = append(r.Ports, p)
	}
	return nil
}

func (r *deviceReport) print(w io.Writer) {
	kind := "kernel adapter"
	if r.Software {
		kind = "software adapter"
	}
	if r.Default {
		kind += " (default)"
	}
	fmt.Fprintf(w, "%s: %s\n", r.Name, kind)
	if !r.Usable {
		fmt.Fprintf(w, "  unusable: %s\n", r.Problem)
	}
	for _, p := range r.Ports {
		fmt.Fprintf(w, "  port %d: %s, %s, MTU %d", p.Port, p.State, p.LinkLayer, p.MTU)
		if p.LID != 0 {
			fmt.Fprintf(w, ", LID %d", p.LID)
		}
		fmt.Fprintln(w)
		for _, gid := range p.GIDs {
			fmt.Fprintln(w, strings.TrimRight(fmt.Sprintf("    GID %-2d %-28s %-10s %s", gid.Index, gid.Addr, gid.Type, gid.Interface), " "))
		}
	}
}
