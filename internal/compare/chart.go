package main

import (
	"bytes"
	"fmt"
	"html"
	"math"
	"strings"
)

// The layout of one panel, in pixels.
const (
	panelWidth, panelHeight = 490, 430
	plotLeft, plotRight     = 78, 465
	plotTop, plotBottom     = 42, 310
)

// drawChart returns the panels side by side, as SVG. Both axes are logarithmic.
func drawChart(panels []panel, found results) []byte {
	var b bytes.Buffer
	fmt.Fprintf(&b, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" `+
		`font-family="sans-serif" font-size="12" fill="#222" role="img">`+"\n", panelWidth*len(panels), panelHeight)
	b.WriteString("<title>Bandwidth and latency against message size</title>\n")
	b.WriteString(`<rect width="100%" height="100%" fill="#fff"/>` + "\n")
	for i, p := range panels {
		fmt.Fprintf(&b, `<g transform="translate(%d)">`+"\n", i*panelWidth)
		drawPanel(&b, p, found)
		b.WriteString("</g>\n")
	}
	b.WriteString("</svg>\n")
	return b.Bytes()
}

// An axis maps values from lo to hi onto pixels.
type axis struct{ lo, hi, from, to float64 }

func (a axis) at(v float64) float64 {
	return a.from + (a.to-a.from)*math.Log(v/a.lo)/math.Log(a.hi/a.lo)
}

type point struct{ size, value float64 }

func drawPanel(b *bytes.Buffer, p panel, found results) {
	lines, largest := make([][]point, len(p.series)), 0
	lo, hi := math.Inf(1), 0.0
	for i, s := range p.series {
		largest = max(largest, s.largest)
		for _, size := range sizes(s.largest) {
			if v := median(found.values(s.at(size), p.metric)); v > 0 {
				lines[i], lo, hi = append(lines[i], point{float64(size), v}), min(lo, v), max(hi, v)
			}
		}
	}
	if hi == 0 {
		return
	}
	first, last := int(math.Floor(math.Log10(lo))), int(math.Floor(math.Log10(hi)))+1
	x := axis{8, float64(largest), plotLeft, plotRight}
	y := axis{math.Pow10(first), math.Pow10(last), plotBottom, plotTop}

	text := func(x, y float64, attributes, s string) {
		fmt.Fprintf(b, `<text x="%.1f" y="%.1f" %s>%s</text>`+"\n", x, y, attributes, html.EscapeString(strings.ReplaceAll(s, "`", "")))
	}
	better := " (higher is better)"
	if p.metric.lessIsBetter() {
		better = " (lower is better)"
	}
	text(plotLeft, plotTop-16, `font-size="14" font-weight="bold"`, p.title+better)
	for decade := first; decade <= last; decade++ {
		at := y.at(math.Pow10(decade))
		fmt.Fprintf(b, `<path d="M%d %.1fH%d" stroke="#ddd"/>`+"\n", plotLeft, at, plotRight)
		text(plotLeft-8, at+4, `text-anchor="end"`, p.metric.format(math.Pow10(decade)))
	}
	for _, size := range sizes(largest) {
		at := x.at(float64(size))
		fmt.Fprintf(b, `<path d="M%.1f %dV%d" stroke="#eee"/>`+"\n", at, plotTop, plotBottom)
		number, unit, _ := strings.Cut(formatSize(size), " ")
		text(at, plotBottom+17, `text-anchor="middle"`, number)
		text(at, plotBottom+31, `text-anchor="middle"`, unit)
	}

	var entries [2]int // of the legend's columns: ours, and the peers'
	for i, s := range p.series {
		stroke, column := fmt.Sprintf(`fill="none" stroke="%s" stroke-width="2.2"`, s.colour), 0
		if s.peer {
			stroke, column = fmt.Sprintf(`fill="none" stroke="%s" stroke-width="1.4" stroke-dasharray="5 4"`, s.colour), 1
		}
		var points []string
		for _, pt := range lines[i] {
			points = append(points, fmt.Sprintf("%.1f,%.1f", x.at(pt.size), y.at(pt.value)))
			if !s.peer {
				fmt.Fprintf(b, `<circle cx="%.1f" cy="%.1f" r="3" fill="%s"/>`+"\n", x.at(pt.size), y.at(pt.value), s.colour)
			}
		}
		fmt.Fprintf(b, `<polyline points="%s" %s/>`+"\n", strings.Join(points, " "), stroke)

		left, top := float64(plotLeft+190*column), float64(plotBottom+60+19*entries[column])
		entries[column]++
		fmt.Fprintf(b, `<path d="M%.0f %.0fh24" %s/>`+"\n", left, top-4, stroke)
		text(left+31, top, `text-anchor="start"`, s.name)
	}
}
