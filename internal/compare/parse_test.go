package main

import (
	"math"
	"testing"
)

const ucxHead = "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr\n"

func parseUCXLatency(out string) (figures, error)   { return parseUCX(out, true) }
func parseUCXBandwidth(out string) (figures, error) { return parseUCX(out, false) }

// The inputs are in the layout that each program prints.
var outputs = []struct {
	name  string
	parse func(string) (figures, error)
	out   string
	want  figures
}{
	{"bench", parseBench, `{"op":"write","link":"shm","size":8,"bytes_per_sec":80,"ops_per_sec":10,"verified":true}` + "\n",
		figures{bandwidth: 80, rate: 10}},
	{"bench latency", parseBench, `{"bytes_per_sec":80,"ops_per_sec":10,"verified":true,"p50_ns":190,"p99_ns":900}`,
		figures{bandwidth: 80, rate: 10, delay: 190}},
	{"bench QPs", parseBench, `{"ops_per_sec":10,"verified":true,"rss_bytes":5000,"pool_bytes":70,"connects_per_sec":3}`,
		figures{rate: 10, memory: 5000, connects: 3}},
	// 1736 messages of 64 KiB are 108.5 times 2^20 bytes.
	{"UCX bandwidth", parseUCXBandwidth, ucxHead + "2000,0.090,487.000,576.115,128.34,108.49,2053,1736\n",
		figures{bandwidth: 1736 * 65536, rate: 1736}},
	{"UCX latency", parseUCXLatency, "[1.2] [host:7:0] sock.c:1 UCX  WARN  one, two\n" + ucxHead + " 200,0.131,0.140,0.150,54.50,50.86,7142857,6666667\n",
		figures{bandwidth: 8 * 6666667, rate: 6666667, delay: 131}},
	{"ib_send_bw", parsePerftest, " TX depth        : 128\n-----\n" +
		" #bytes     #iterations    BW peak[MB/sec]    BW average[MB/sec]   MsgRate[Mpps]\n" +
		" 65536      1000             0.00               1234.56\t\t   0.019753\n-----\n",
		figures{bandwidth: 19753 * 65536, rate: 19753}},
	{"ib_send_lat", parsePerftest,
		" #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec] \n" +
			" 8       1000          0.80           3.20         0.90     \t       1.25        \t0.05   \t\t1.10    \t\t3.20   \n",
		figures{rate: 800000, delay: 900}},
	{"iperf3", parseIperf, `{"end":{"sum_sent":{"bits_per_second":9e9},"sum_received":{"bits_per_second":8e9}}}`, figures{bandwidth: 1e9}},
	{"go test", parseGoBenchmark, "cpu: X\nBenchmarkTranslate \t81234567\t        14.25 ns/op\t       0 B/op\nPASS\n", figures{delay: 14.25}},
	{"openssl", parseOpenSSL, "+H:4096\n+F:25:AES-256-XTS:2041758669.31\n", figures{bandwidth: 2041758669.31}},
}

func TestParsers(t *testing.T) {
	for _, c := range outputs {
		got, err := parseWith(c.parse)(c.out, nil)
		for m := range got {
			if err != nil || math.Abs(got[m]-c.want[m]) > c.want[m]/1000 {
				t.Errorf("%s: got %v, %v; want %v", c.name, got, err, c.want)
				break
			}
		}
		for _, bad := range []string{"", "{}", "Couldn't connect\n", ucxHead, ucxHead + "1,2,3\n", `{"bytes_per_sec":80,"verified":false}`} {
			if got, err := parseWith(c.parse)(bad, nil); err == nil {
				t.Errorf("%s: %q gave %v", c.name, bad, got)
			}
		}
	}
}

func FuzzParsers(f *testing.F) {
	for _, c := range outputs {
		f.Add(c.out)
	}
	f.Fuzz(func(t *testing.T, out string) {
		for _, c := range outputs {
			if got, err := parseWith(c.parse)(out, nil); err == nil && got == (figures{}) {
				t.Errorf("%s accepted %q, and found nothing", c.name, out)
			}
		}
	})
}
