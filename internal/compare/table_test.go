package main

import (
	"bytes"
	"context"
	"encoding/xml"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"time"
)

// scripted gives the values in turn, as every metric, and fails once they run out.
func scripted(name string, calls *[]string, values ...float64) probe {
	return probe{name: name, method: name, run: func(context.Context, *lab, time.Duration) (f figures, _ error) {
		if *calls = append(*calls, name); len(values) == 0 {
			return f, errors.New("broken")
		}
		for m := range f {
			f[m] = values[0]
		}
		values = values[1:]
		return f, nil
	}}
}

func TestTable(t *testing.T) {
	var calls []string
	a, b := scripted("a", &calls, 900, 100, 300), scripted("b", &calls, 200, 200, 100)
	broken, slow := scripted("x", &calls, 5), scripted("s", &calls, 3*mib).once()
	p := part{rows: []row{
		{"", "faster", bandwidth, a, b, 1.5},
		{"", "not enough", rate, a, b, 1.6},
		{"", "slower", delay, a, b, 1},
		{"", "quicker", delay, b, a, 1},
		{"", "no peer", delay, a, broken, 1},
		{"", "limit", memory, slow, probe{}, 2 * mib},
	}}
	found := (&lab{progress: io.Discard}).measure(t.Context(), p.probes(), 3, 0)
	if got := strings.Join(calls, ""); got != "abxs"+"abx"+"ab" {
		t.Errorf("the probes ran in the order %s", got)
	}
	if err := found.err(); err == nil || err.Error() != "x: broken" {
		t.Errorf("the error is %v", err)
	}
	var out bytes.Buffer
	writeRows(&out, p.rows, found)
	want := `| faster | 300 B/s | b: 200 B/s | 1.50 (0.50–4.50) | ≥ 1.5 | met |
| not enough | 300/s | b: 200/s | 1.50 (0.50–4.50) | ≥ 1.6 | **missed** |
| slower | 300 ns | b: 200 ns | 1.50 (0.50–4.50) | ≤ 1 | **missed** |
| quicker | 200 ns | a: 300 ns | 0.67 (0.22–2.00) | ≤ 1 | met |
| no peer | 300 ns | x: failed |  | ≤ 1 | **not measured** |
| limit | 3 MiB |  |  | ≤ 2 MiB | **missed** |
`
	if !strings.Contains(out.String(), want) {
		t.Errorf("got\n%s\nwant\n%s", &out, want)
	}
}

func TestFormat(t *testing.T) {
	for got, want := range map[string]string{
		bandwidth.format(35.14e9): "35.1 GB/s", bandwidth.format(999.7e6): "1 GB/s", bandwidth.format(1500e9): "1500 GB/s",
		delay.format(131): "131 ns", delay.format(8049): "8.05 µs", rate.format(11.06e6): "11.1 M/s",
		formatSize(8): "8 B", formatSize(512): "512 B", formatSize(gib): "1 GiB",
	} {
		if got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestCountedRunsLongEnough(t *testing.T) {
	var counts []int
	p := counted("", "", 8, func(_ context.Context, _ *lab, n int) (figures, error) {
		counts = append(counts, n)
		return figures{rate: 2e6, delay: 500}, nil
	})
	for range 2 {
		if _, err := p.run(t.Context(), nil, time.Second); err != nil {
			t.Fatal(err)
		}
	}
	if want := []int{1e3, 1e5, 1e6, 1e6}; !slices.Equal(counts, want) {
		t.Errorf("ran %v iterations, want %v", counts, want)
	}
}

func TestChoose(t *testing.T) {
	chosen, sweep, err := choose([]string{"pooled", "xts"})
	if err != nil || sweep || len(chosen) != 2 || len(chosen[0].rows) != 1 || chosen[0].rows[0].name != "xts" {
		t.Errorf("got %v, %v, %v", chosen, sweep, err)
	}
	if _, _, err := choose([]string{"wrte"}); err == nil || !strings.Contains(err.Error(), `"wrte"`) {
		t.Errorf("an unknown row gave %v", err)
	}
}

func TestChartHasEveryPoint(t *testing.T) {
	panels, found := sweepPanels(), results{}
	probes := sweepProbes(panels)
	for i, p := range probes {
		found[p.method] = &outcome{runs: []figures{{bandwidth: float64(i+1) * 1e8, delay: float64(i+1) * 100}}}
	}
	var svg struct {
		Lines []struct {
			Points string `xml:"points,attr"`
		} `xml:"g>polyline"`
	}
	if err := xml.Unmarshal(drawChart(panels, found), &svg); err != nil {
		t.Fatal(err)
	}
	points := 0
	for _, l := range svg.Lines {
		points += len(strings.Fields(l.Points))
	}
	if points != len(probes) {
		t.Errorf("%d points for %d measurements", points, len(probes))
	}
}
