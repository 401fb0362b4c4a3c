package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/verbena-rdma/verbena/internal/bench"
)

var errNoFigures = errors.New("no figures in the output")

// parseWith adapts a parser to what a command returns.
func parseWith(parse func(string) (figures, error)) func(string, error) (figures, error) {
	return func(out string, err error) (figures, error) {
		if err != nil {
			return figures{}, err
		}
		f, err := parse(out)
		if err == nil && f == (figures{}) {
			err = errNoFigures
		}
		if err != nil {
			return f, fmt.Errorf("%w:\n%s", err, out)
		}
		return f, nil
	}
}

// parseBench reads the one line of verbena bench --json.
func parseBench(out string) (figures, error) {
	var r bench.Result
	if err := json.Unmarshal([]byte(out), &r); err != nil {
		return figures{}, err
	}
	if !r.Verified {
		return figures{}, errors.New("the data was not verified")
	}
	f := figures{bandwidth: r.BytesPerSec, rate: r.OpsPerSec}
	if r.Latency != nil {
		f[delay] = float64(r.P50)
	}
	if r.Footprint != nil {
		f[memory], f[connects] = float64(r.RSSBytes), r.ConnectsPerSec
	}
	return f, nil
}

// columns returns, by heading, the last line that has one number for each heading
// of the line that starts with first.
func columns(out, first string, separator *regexp.Regexp) map[string]float64 {
	var headings []string
	var last map[string]float64
	for line := range strings.Lines(out) {
		fields := separator.Split(strings.TrimSpace(line), -1)
		if fields[0] == first {
			headings = fields
			continue
		}
		row := map[string]float64{}
		for i := 0; len(fields) == len(headings) && i < len(fields); i++ {
			if v, err := strconv.ParseFloat(fields[i], 64); err == nil {
				row[headings[i]] = v
			}
		}
		if len(row) > 0 && len(row) == len(headings) {
			last = row
		}
	}
	return last
}

// parseUCX reads ucx_perftest -f -v. Its MB is 2^20 bytes. In a latency test its
// times, in microseconds, and its rate are those of half a round trip.
func parseUCX(out string, latency bool) (figures, error) {
	c := columns(out, "iterations", regexp.MustCompile(`,\s*`))
	f := figures{bandwidth: c["overall_bw"] * mib, rate: c["overall_mr"]}
	if latency {
		f[delay] = c["50.0_percentile_lat"] * 1e3
	}
	return f, nil
}

// parsePerftest reads ib_send_bw or ib_send_lat. Their MB is 2^20 bytes too, and
// t_typical is the median of half a round trip.
func parsePerftest(out string) (figures, error) {
	c := columns(strings.ReplaceAll(out, " #", "  #"), "#bytes", regexp.MustCompile(`\s{2,}|\t`))
	if mean := c["t_avg[usec]"]; mean > 0 {
		return figures{delay: c["t_typical[usec]"] * 1e3, rate: 1e6 / mean}, nil
	}
	return figures{bandwidth: (c["BW average[MB/sec]"] + c["BW average[MiB/sec]"]) * mib, rate: c["MsgRate[Mpps]"] * 1e6}, nil
}

// parseIperf reads iperf3 -J, and counts what arrived.
func parseIperf(out string) (figures, error) {
	var report struct {
		End struct {
			Received struct {
				Bits float64 `json:"bits_per_second"`
			} `json:"sum_received"`
		}
	}
	err := json.Unmarshal([]byte(out), &report)
	return figures{bandwidth: report.End.Received.Bits / 8}, err
}

// parseOpenSSL reads openssl speed -mr, which gives bytes a second.
func parseOpenSSL(out string) (figures, error) {
	return captured(out, `(?m)^\+F:\d+:[^:]+:([\d.]+)$`, bandwidth)
}

func parseGoBenchmark(out string) (figures, error) { return captured(out, `([\d.]+) ns/op`, delay) }

func captured(out, pattern string, m metric) (f figures, err error) {
	if match := regexp.MustCompile(pattern).FindStringSubmatch(out); match != nil {
		f[m], err = strconv.ParseFloat(match[1], 64)
	}
	return f, err
}
