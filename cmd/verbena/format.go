package main

import (
	"fmt"
	"io"
	"strings"

	"github.com/verbena-rdma/verbena/internal/bench"
)

// scaled prints three digits of n, in the largest of the units that keeps it at 1 or above.
func scaled(n, base float64, units ...string) string {
	for ; n >= 999.5 && len(units) > 1; units = units[1:] {
		n /= base
	}
	decimals := 0
	if n != float64(int64(n)) && n < 99.95 {
		if decimals = 1; n < 9.995 {
			decimals = 2
		}
	}
	return strings.TrimSpace(fmt.Sprintf("%.*f %s", decimals, n, units[0]))
}

func formatSize[N int | int64 | uint64](n N) string {
	return scaled(float64(n), 1024, "B", "KiB", "MiB", "GiB", "TiB", "PiB")
}
func formatRate(n float64) string  { return scaled(n, 1000, "B/s", "kB/s", "MB/s", "GB/s") }
func formatCount(n float64) string { return scaled(n, 1000, "", "k", "M", "G") }
func formatNanos(n int64) string   { return scaled(float64(n), 1000, "ns", "µs", "ms", "s") }

// A benchTable prints each result as it comes.
type benchTable struct {
	device string
	rows   int
}

func (t *benchTable) print(w io.Writer, r bench.Result) error {
	const row = "%-5s %-7s %8s %11s %9s %9s %9s  %s\n"
	if t.rows++; t.rows == 1 {
		fmt.Fprintf(w, "device %s\n"+row, t.device, "link", "op", "size", "bandwidth", "ops/s", "p50", "p99", "data")
	}
	var p50, p99 string
	if r.Latency != nil {
		p50, p99 = formatNanos(r.P50), formatNanos(r.P99)
	}
	verdict := "verified"
	if !r.Verified {
		verdict = "WRONG"
	}
	_, err := fmt.Fprintf(w, row, r.Link, r.Op, formatSize(r.Size), formatRate(r.BytesPerSec), formatCount(r.OpsPerSec), p50, p99, verdict)
	if f := r.Footprint; f != nil && err == nil {
		_, err = fmt.Fprintf(w, "%s connects/s; the larger process peaked at %s resident, the larger pool at %s\n",
			formatCount(f.ConnectsPerSec), formatSize(f.RSSBytes), formatSize(f.PoolBytes))
	}
	return err
}

func plural(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}
