package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

// A metric is one of the figures that a run may give.
type metric int

const (
	bandwidth metric = iota // bytes a second
	rate                    // messages a second
	delay                   // nanoseconds: a message's median, one way, or a call's mean
	memory                  // bytes
	connects                // connections a second
	metrics
)

func (m metric) lessIsBetter() bool { return m == delay || m == memory }

// figures are what one run found; those that it did not measure are 0.
type figures [metrics]float64

func (f figures) String() string {
	var found []string
	for m, v := range f {
		if v > 0 {
			found = append(found, metric(m).format(v))
		}
	}
	return strings.Join(found, ", ")
}

// A probe is one way to measure. Probes with the same method are run as one.
type probe struct {
	name   string // in a table's cell
	method string // the command, as a reader would repeat it
	slow   bool   // one run only, whatever the number of rounds
	run    func(ctx context.Context, l *lab, length time.Duration) (figures, error)
}

func (p probe) once() probe { p.slow = true; return p }

func (p probe) as(name string) probe { p.name = name; return p }

// results has the outcome of each method.
type results map[string]*outcome

type outcome struct {
	runs []figures
	err  error
}

// measure runs every probe once in each round, so that a change in the machine's
// speed falls on both sides of a ratio. A probe that fails is not tried again.
func (l *lab) measure(ctx context.Context, probes []probe, rounds int, length time.Duration) results {
	found := results{}
	for round := range rounds {
		for _, p := range probes {
			if found[p.method] == nil {
				found[p.method] = new(outcome)
			}
			o := found[p.method]
			if o.err != nil || len(o.runs) > round || p.slow && round > 0 || ctx.Err() != nil {
				continue
			}
			f, err := p.run(ctx, l, length)
			if err != nil {
				o.err = fmt.Errorf("%s: %w", p.method, err)
				fmt.Fprintf(l.progress, "%d/%d  %s: failed\n", round+1, rounds, p.method)
				continue
			}
			o.runs = append(o.runs, f)
			fmt.Fprintf(l.progress, "%d/%d  %s: %v\n", round+1, rounds, p.method, f)
		}
	}
	return found
}

// values returns one figure of each run, or nothing if any run failed or lacks it.
func (r results) values(p probe, m metric) (all []float64) {
	o := r[p.method]
	if o == nil || o.err != nil {
		return nil
	}
	for _, f := range o.runs {
		if f[m] <= 0 {
			return nil
		}
		all = append(all, f[m])
	}
	return all
}

func (r results) err() error {
	var all []error
	for _, method := range slices.Sorted(maps.Keys(r)) {
		all = append(all, r[method].err)
	}
	return errors.Join(all...)
}

// median is 0 for no values.
func median(values []float64) float64 {
	n := len(values)
	if n == 0 {
		return 0
	}
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(n-1)/2] + sorted[n/2]) / 2
}
