package main

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
)

// format gives three significant digits and a unit.
func (m metric) format(v float64) string {
	switch m {
	case bandwidth:
		return scaled(v, 1000, " B/s", " kB/s", " MB/s", " GB/s")
	case delay:
		return scaled(v, 1000, " ns", " µs", " ms", " s")
	case memory:
		return scaled(v, 1024, " B", " KiB", " MiB", " GiB")
	default:
		return scaled(v, 1000, "/s", " k/s", " M/s")
	}
}

func formatSize(size int) string { return memory.format(float64(size)) }

func scaled(v, step float64, units ...string) string {
	for len(units) > 1 && v >= step-0.5 {
		v, units = v/step, units[1:]
	}
	decimals := 2 - int(math.Floor(math.Log10(max(1, min(v, 100)))))
	rounded := math.Round(v*math.Pow10(decimals)) / math.Pow10(decimals)
	return strconv.FormatFloat(rounded, 'f', -1, 64) + units[0]
}

func writeLine(w io.Writer, cells ...string) { fmt.Fprintf(w, "| %s |\n", strings.Join(cells, " | ")) }

func writeHead(w io.Writer, cells ...string) {
	writeLine(w, cells...)
	fmt.Fprintf(w, "|%s\n", strings.Repeat("---|", len(cells)))
}

// writeRows prints the figures, and then how each was taken.
func writeRows(w io.Writer, rows []row, found results) {
	writeHead(w, "Work", "Verbena", "Beside", "Ratio (range by round)", "Target", "Result")
	for _, r := range rows {
		writeLine(w, r.cells(found)...)
	}
	fmt.Fprintln(w)
	writeHead(w, "Row", "Verbena", "Beside")
	for _, r := range rows {
		method := r.ours.method
		if r.ours.slow {
			method += ", run once"
		}
		writeLine(w, "`"+r.name+"`", method, r.peer.method)
	}
}

const failed = "failed"

func (r row) cell(values []float64) string {
	if len(values) == 0 {
		return failed
	}
	return r.metric.format(median(values))
}

func (r row) cells(found results) []string {
	ours := found.values(r.ours, r.metric)
	judged, measured := median(ours), len(ours) > 0
	var beside, ratio, target, result string
	bound := r.metric.format(r.target)
	if r.peer.run != nil {
		theirs := found.values(r.peer, r.metric)
		beside, bound = r.peer.name+": "+r.cell(theirs), fmt.Sprint(r.target)
		if measured = measured && len(theirs) > 0; measured {
			judged /= median(theirs)
			ratio = fmt.Sprintf("%.2f%s", judged, ratioRange(ours, theirs))
		}
	}
	if r.target > 0 {
		met := judged >= r.target
		if target = "≥ " + bound; r.metric.lessIsBetter() {
			target, met = "≤ "+bound, judged <= r.target
		}
		if result = "**missed**"; met {
			result = "met"
		}
	}
	if !measured {
		result = "**not measured**"
	}
	return []string{r.work, r.cell(ours), beside, ratio, target, result}
}

func ratioRange(ours, theirs []float64) string {
	ratios := make([]float64, min(len(ours), len(theirs)))
	if len(ratios) < 2 {
		return ""
	}
	for i := range ratios {
		ratios[i] = ours[i] / theirs[i]
	}
	return fmt.Sprintf(" (%.2f–%.2f)", slices.Min(ratios), slices.Max(ratios))
}

func writeSweep(w io.Writer, panels []panel, found results) {
	for _, p := range panels {
		head, largest := []string{p.title}, 0
		for _, s := range p.series {
			head, largest = append(head, s.name), max(largest, s.largest)
		}
		writeHead(w, head...)
		for _, size := range sizes(largest) {
			cells, note := make([]string, 1+len(p.series)), ""
			for i, s := range p.series {
				if size > s.largest {
					continue
				}
				cells[1+i] = row{metric: p.metric}.cell(found.values(s.at(size), p.metric))
				if s.at(size).slow {
					note = " (run once)"
				}
			}
			cells[0] = formatSize(size) + note
			writeLine(w, cells...)
		}
		fmt.Fprintln(w)
	}
	writeHead(w, "Column", "Command, at 8 B")
	for _, p := range panels {
		for _, s := range p.series {
			writeLine(w, p.title+": "+s.name, s.at(8).method)
		}
	}
}
