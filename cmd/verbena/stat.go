package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"reflect"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/stat"
)

type statCmd struct {
	JSON  bool `help:"Print one JSON object a line, for each open device."`
	Watch bool `short:"w" help:"Print again every second, with rates, until interrupted."`
}

func (*statCmd) Help() string {
	return `It shows the software adapters in your own processes, also those under "verbena run",
and their busiest QPs. Counts of trouble, such as resends and drops, show once they are not zero.

Examples:

	verbena stat --watch
	verbena stat --json | jq .counters.drops`
}

const (
	watchEvery = time.Second
	shownQPs   = 8
)

func (c *statCmd) Run(ctx context.Context, g *globals) error {
	if g.Device != "" && !strings.EqualFold(g.Device, verbena.Software) {
		return fmt.Errorf("only %s keeps these counters; for %s, see \"rdma statistic\"", verbena.Software, g.Device)
	}
	var view statView
	for {
		reports, err := stat.ReadAll(ctx)
		if err != nil {
			return err
		}
		if c.JSON {
			for i := 0; i < len(reports) && err == nil; i++ {
				err = json.NewEncoder(os.Stdout).Encode(reports[i])
			}
		} else {
			if c.Watch && isTerminal(os.Stdout) {
				fmt.Print("\x1b[H\x1b[2J")
			} else if !view.at.IsZero() {
				fmt.Println()
			}
			err = view.print(os.Stdout, reports, time.Now())
		}
		if err != nil || !c.Watch || !pause(ctx, watchEvery) {
			return err
		}
	}
}

// A statView prints reports, and remembers the last ones to give rates.
type statView struct {
	at   time.Time
	last map[string]driver.Counters
}

func (v *statView) print(out io.Writer, reports []stat.Report, now time.Time) error {
	last, elapsed := v.last, now.Sub(v.at).Seconds()
	v.at, v.last = now, map[string]driver.Counters{}
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	if len(reports) == 0 {
		fmt.Fprintln(w, "no process of yours has the software adapter open")
	}
	traffic := func(id string, c driver.Counters) string {
		v.last[id] = c
		sent, received := formatSize(c.BytesSent), formatSize(c.BytesReceived)
		if was, ok := last[id]; ok && c.BytesSent >= was.BytesSent && c.BytesReceived >= was.BytesReceived {
			sent += " (" + formatRate(float64(c.BytesSent-was.BytesSent)/elapsed) + ")"
			received += " (" + formatRate(float64(c.BytesReceived-was.BytesReceived)/elapsed) + ")"
		}
		return fmt.Sprintf("sent %s\treceived %s\t%s", sent, received, troubles(c))
	}
	for _, r := range reports {
		if r.Error != "" {
			fmt.Fprintf(w, "pid %d: %s\n", r.PID, r.Error)
			continue
		}
		fmt.Fprintf(w, "pid %d (%s): %s, %s, pool %s of %s in use\n", r.PID, r.Program, r.Device,
			plural(r.QPCount, "QP"), formatSize(r.Pool.ActiveBytes), formatSize(r.Pool.TotalBytes))
		fmt.Fprintf(w, "  total\t\t\t%s\n", traffic(r.ID, r.Counters))
		for _, qp := range r.QPs[:min(len(r.QPs), shownQPs)] {
			var peer string
			if qp.Peer.IsValid() {
				peer = fmt.Sprintf("%s to %v QP %#x", qp.Link, qp.Peer, qp.PeerQPN)
			}
			fmt.Fprintf(w, "  QP %#x\t%s\t%s\t%s\n", qp.QPN, qp.State, peer, traffic(fmt.Sprint(r.ID, " ", qp.QPN), qp.Counters))
		}
	}
	return w.Flush()
}

// troubles lists the counts of things gone wrong that are not zero, under their JSON names.
func troubles(c driver.Counters) string {
	var list []string
	add := func(name string, n uint64) {
		if n > 0 {
			list = append(list, fmt.Sprint(name, "=", n))
		}
	}
	addCauses := func(prefix string, causes any) {
		for field, value := range reflect.ValueOf(causes).Fields() {
			add(prefix+"."+field.Tag.Get("json"), value.Uint())
		}
	}
	add("resends", c.Resends)
	add("timeouts", c.Timeouts)
	add("cnps_sent", c.CNPsSent)
	add("cnps_received", c.CNPsReceived)
	addCauses("naks_sent", c.NAKsSent)
	addCauses("naks_received", c.NAKsReceived)
	addCauses("drops", c.Drops)
	return strings.Join(list, " ")
}
