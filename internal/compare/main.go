// Compare makes the performance figures. It runs Verbena and its peers in turn,
// several times each, and prints the ratios of the medians as Markdown.
// Run it through scripts/compare.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/alecthomas/kong"
)

// sizesPart names the sweep over message sizes, which has no rows to choose from.
const sizesPart = "sizes"

type options struct {
	Rows    []string `arg:"" optional:"" help:"Rows or parts to measure. By default: peers."`
	Rounds  int      `short:"r" placeholder:"N" help:"Runs of each measurement. By default 5 for peers and 3 for the rest."`
	Seconds float64  `short:"s" default:"1" help:"The length of one run. A point of the size sweep takes a fifth of it."`
	Chart   string   `default:"docs/performance.svg" placeholder:"FILE" help:"Where the size sweep is drawn."`
	Verbena string   `placeholder:"FILE" help:"The executable to measure. By default it is built from this tree."`
	Quiet   bool     `short:"q" help:"Do not print each run's figures on standard error."`
}

func main() {
	var o options
	kong.Parse(&o, kong.Name("scripts/compare"), kong.Description(description()))
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := o.run(ctx, os.Stdout)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "compare:", err)
		os.Exit(1)
	}
}

func description() string {
	var b strings.Builder
	b.WriteString("Measure Verbena beside its peers. A missed target is reported; only a failed run is an error.\n\n")
	for _, p := range parts() {
		fmt.Fprintf(&b, "\t%s\n", p.name)
		for _, r := range p.rows {
			fmt.Fprintf(&b, "\t  %-18s %s\n", r.name, strings.ReplaceAll(r.work, "`", ""))
		}
	}
	fmt.Fprintf(&b, "\t  %-18s %s\n", sizesPart, "8 B to 1 GiB, and the chart")
	return b.String()
}

// choose returns the parts with only the named rows left, and whether to sweep the sizes.
func choose(names []string) (chosen []part, sweep bool, err error) {
	if len(names) == 0 {
		names = []string{"peers"}
	}
	known := []string{sizesPart}
	for _, p := range parts() {
		known = append(known, p.name)
		p.rows = slices.DeleteFunc(p.rows, func(r row) bool {
			known = append(known, r.name)
			return !slices.Contains(names, p.name) && !slices.Contains(names, r.name)
		})
		if len(p.rows) > 0 {
			chosen = append(chosen, p)
		}
	}
	for _, name := range names {
		if !slices.Contains(known, name) {
			return nil, false, fmt.Errorf("unknown row %q; there are: %s", name, strings.Join(known, ", "))
		}
	}
	return chosen, slices.Contains(names, sizesPart) || slices.Contains(names, "cliffs"), nil
}

func (o *options) run(ctx context.Context, out io.Writer) error {
	if o.Rounds < 0 || !(o.Seconds > 0) {
		return errors.New("--rounds and --seconds must be above 0")
	}
	chosen, sweep, err := choose(o.Rows)
	if err != nil {
		return err
	}
	l, err := newLab(ctx, o.Verbena)
	if err != nil {
		return err
	}
	defer l.close()
	if !o.Quiet {
		l.progress = os.Stderr
	}
	fmt.Fprintf(out, "%s\n", l.describe(ctx))

	length := time.Duration(o.Seconds * float64(time.Second))
	var failures []error
	measure := func(probes []probe, rounds int, length time.Duration) results {
		if o.Rounds > 0 {
			rounds = o.Rounds
		}
		found := l.measure(ctx, probes, rounds, length)
		if failures = append(failures, found.err()); ctx.Err() == nil {
			fmt.Fprintf(out, "\nMedians. Rounds: %d; length of a run: %v.\n\n", rounds, length)
		}
		return found
	}
	for _, p := range chosen {
		found := measure(p.probes(), p.rounds, length)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		writeRows(out, p.rows, found)
	}
	if sweep {
		panels := sweepPanels()
		found := measure(sweepProbes(panels), 3, length/5)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		writeSweep(out, panels, found)
		// A chart with holes must not replace a whole one.
		if found.err() == nil {
			failures = append(failures, os.WriteFile(o.Chart, drawChart(panels, found), 0o644))
		}
	}
	return errors.Join(failures...)
}
