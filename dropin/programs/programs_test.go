//go:build programs

package programs

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv"
)

// A pair is a server and its client, which must both succeed.
type pair struct {
	name, pkg      string
	server, client string
	// want is in the client's output.
	want string
	env  []string
}

func (p pair) run(t testing.TB) []string {
	t.Helper()
	testenv.Program(t, strings.Fields(p.server)[0], p.pkg)
	l := newLab(t, p.env...)
	server := l.serve(under(p.server))
	match := l.start(under(p.client)).succeeds(p.want)
	server.succeeds("")
	return match
}

// alike is a pair whose client is the server's command and an address.
func alike(name, pkg, command, want string, env ...string) pair {
	return pair{name, pkg, command, command + " ADDR", want, env}
}

// row matches perftest's results, of which it captures the third and fourth figures.
func row(size, iterations int) string {
	return fmt.Sprintf(`(?m)^ *%d\s+%d\s+([\d.]+)\s+([\d.]+)\s+([\d.]+)`, size, iterations)
}

func pingpongs() (pairs []pair) {
	for _, kind := range []string{"rc", "uc", "ud", "srq"} {
		command := "ibv_" + kind + "_pingpong -g 0 -c -n 200"
		pairs = append(pairs, alike(kind+"_pingpong", "ibverbs-utils", command, `200 iters in`),
			alike(kind+"_pingpong with events", "ibverbs-utils", command+" -e", `200 iters in`))
	}
	return append(pairs,
		alike("rc_pingpong with ibv_wr", "ibverbs-utils", "ibv_rc_pingpong -g 0 -c -n 200 -N -t", `200 iters in`),
		alike("rc_pingpong in device memory", "ibverbs-utils", "ibv_rc_pingpong -g 0 -c -n 200 -j", `200 iters in`),
		alike("rc_pingpong on demand", "ibverbs-utils", "ibv_rc_pingpong -g 0 -c -n 200 -O -P", `200 iters in`))
}

func perftests() (pairs []pair) {
	for _, op := range []string{"send", "write", "read", "atomic"} {
		for _, measure := range []string{"bw", "lat"} {
			name, size := "ib_"+op+"_"+measure, map[string]int{"bw": 65536, "lat": 2}[measure]
			if op == "atomic" {
				size = 8
			}
			command := name + " -F -n 200"
			pairs = append(pairs, alike(name, "perftest", command, row(size, 200)),
				alike(name+" -R", "perftest", command+" -R", row(size, 200)))
		}
	}
	return append(pairs,
		alike("ib_send_bw on UD", "perftest", "ib_send_bw -F -n 200 -c UD -s 1024", row(1024, 200)),
		alike("ib_write_bw by the clock", "perftest", "ib_write_bw -F -D 2 -f 0", `(?m)^ *65536 +[1-9]\d+ `),
		alike("ib_write_bw as a ConnectX", "perftest", "ib_write_bw -F -n 200 -q 2", `(?s)ibv_wr\* API +: ON.*`+row(65536, 400), "VERBENA_EMULATE=connectx"),
		alike("ib_read_bw over UDP", "perftest", "ib_read_bw -F -n 200 -R", row(65536, 200), "VERBENA_LINK=udp"))
}

var rping = pair{"rping", "rdmacm-utils", "rping -s -a ADDR -C 20 -V", "rping -c -a ADDR -C 20 -V -v", "rdma-ping-19:", nil}

func TestPairs(t *testing.T) {
	const ucx, fabric = "ucx_perftest -n 2000 -w 100 ", "fi_pingpong -c -I 50 -S 1024 "
	pairs := []pair{
		rping,
		{"rping with its own QP", "rdmacm-utils", rping.server + " -q", rping.client + " -q", rping.want, nil},
		{"ucmatose", "rdmacm-utils", "ucmatose -c 4 -m", "ucmatose -c 4 -m -s ADDR", "(?s)test complete.*return status 0", nil},
		{"udaddy", "rdmacm-utils", "udaddy -c 2", "udaddy -c 2 -s ADDR", "(?s)data transfers complete.*return status 0", nil},
		{"rdma_client", "rdmacm-utils", "rdma_server", "rdma_client -s ADDR", "rdma_client: end 0", nil},
		{"rdma_xclient", "rdmacm-utils", "rdma_xserver", "rdma_xclient -s ADDR", "rdma_xclient: end 0", nil},
		alike("fi_pingpong msg", "libfabric-bin", fabric+"-p verbs -e msg", `(?m)^1k +50 +=50`),
		alike("fi_pingpong rdm", "libfabric-bin", fabric+"-p 'verbs;ofi_rxm' -e rdm", `(?m)^1k +50 +=50`),
		alike("fi_pingpong dgram", "libfabric-bin", fabric+"-p verbs -e dgram", `(?m)^1k +50 +=50`),
		{"fi_pingpong on loopback", "libfabric-bin", fabric + "-p verbs -e msg", fabric + "-p verbs -e msg 127.0.0.1", `(?m)^1k +50 +=50`,
			[]string{"FI_VERBS_IFACE=lo", "VERBENA_ADDR=127.0.0.1"}},
		alike("ucx_perftest am_lat", "ucx-utils", ucx+"-t am_lat -x rc_verbs -d verbena0:1", `Final: +2000 `),
		alike("ucx_perftest put_bw", "ucx-utils", ucx+"-t put_bw -x rc_verbs -d verbena0:1 -D zcopy -s 65536", `Final: +2000 `),
		alike("ucx_perftest tag_bw", "ucx-utils", ucx+"-t tag_bw -s 65536", `Final: +2000 `, "UCX_TLS=rc_verbs,ud_verbs"),
		alike("ucx_perftest as a ConnectX", "ucx-utils", ucx+"-t tag_lat", `Final: +2000 `, "UCX_TLS=rc", "VERBENA_EMULATE=connectx"),
	}
	for _, p := range append(append(pairs, pingpongs()...), perftests()...) {
		t.Run(p.name, func(t *testing.T) { p.run(t) })
	}
}

func TestDevinfo(t *testing.T) {
	testenv.Program(t, "ibv_devinfo", "ibverbs-utils")
	l := newLab(t)
	l.start(under("ibv_devinfo -v")).succeeds(`(?s)verbena0.*vendor_id:\s+0x25642.*PORT_ACTIVE.*::ffff:` + address + `, RoCE v2`)
	l.start("verbena run --emulate ConnectX ibv_devinfo").succeeds(`vendor_id:\s+0x02c9\s+vendor_part_id:\s+4125`)
}

func TestQperf(t *testing.T) {
	testenv.Program(t, "qperf", "qperf")
	l := newLab(t)
	server := l.serve(under("qperf"))
	const figure = `\s+\w+ += +[1-9][\d.]* \S+\s+`
	for _, options := range []string{"", "-cm 1"} {
		l.start(under("qperf ADDR -t 1 " + options + " rc_bw rc_lat rc_rdma_read_bw")).
			succeeds("rc_bw:" + figure + "rc_lat:" + figure + "rc_rdma_read_bw:" + figure)
	}
	l.start(under("qperf ADDR quit")).succeeds("")
	server.succeeds("")
}

func TestFio(t *testing.T) {
	// fio asks for no RNR retries, so its server needs a receive for every send.
	const job = "fio --name=test --ioengine=rdma --port=8998 --bs=64k --size=4m "
	for _, verb := range []string{"send", "write", "read"} {
		t.Run(verb, func(t *testing.T) {
			pair{pkg: "fio", server: job + "--rw=read --iodepth=64", client: job + "--rw=write --iodepth=8 --hostname=ADDR --verb=" + verb, want: `(?s)err= 0.*io=4096KiB`}.run(t)
		})
	}
}

func TestOpenMPI(t *testing.T) {
	testenv.Program(t, "mpirun", "openmpi-bin")
	l := newLab(t, "UCX_TLS=rc_verbs,ud_verbs,self", "VERBENA_PCAP=ranks.pcap")
	ranks := compile(t, testenv.Program(t, "mpicc", "libopenmpi-dev"), "ranks")
	l.start(under("mpirun -n 2 --oversubscribe --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any " + ranks)).succeeds("(?m)^0 wrong words")
	// The largest message alone is 4 MiB each way.
	l.start("find ranks.pcap -size +8M").succeeds("ranks.pcap")
}

func TestCTalksToGo(t *testing.T) {
	testenv.Program(t, "rping", rping.pkg)
	for _, link := range []string{"shm", "udp"} {
		t.Run(link, func(t *testing.T) {
			l := newLab(t, "VERBENA_LINK="+link)
			server := l.serve("verbena ping --listen " + address + ":7174")
			l.start(under(rping.client)).succeeds(rping.want)
			server.succeeds("")

			server = l.serve(under(rping.server + " -v"))
			l.start("verbena ping -c 20 " + address + ":7174").succeeds("")
			server.succeeds("ping data")
		})
	}
}

func TestFaultsAndCapture(t *testing.T) {
	testenv.Program(t, "rping", rping.pkg)
	testenv.Program(t, "tshark", "tshark")
	l := newLab(t, "VERBENA_FAULTS=drop=0.05,seed=7", "VERBENA_PCAP=rping.pcap")
	server := l.serve(under(rping.server))
	l.start(under(rping.client)).succeeds(rping.want)
	server.succeeds("")
	l.start("tshark -r rping.pcap").succeeds(`(?s)ConnectRequest.*RDMA Read Request.*RDMA Write`)

	l = newLab(t, "VERBENA_FAULTS=qp-error-after=5")
	server = l.serve(under(rping.server))
	l.start(under(rping.client))
	if server.status() == 0 || !strings.Contains(server.output.String(), "completion failed status 2") {
		t.Error("rping did not see its QP fail")
	}
}

// BenchmarkAgainstUCX reports perftest's figures as ratios to UCX's. The targets
// are at least 1 for bandwidth and at most 0.25 for latency.
func BenchmarkAgainstUCX(b *testing.B) {
	figure := func(p pair, field int) float64 {
		n, err := strconv.ParseFloat(p.run(b)[field], 64)
		if err != nil {
			b.Fatal(err)
		}
		return n
	}
	// The figures after the count are: typical, average and overall µs; average and overall MiB/s.
	const final = `Final: +\d+ +(\S+) +(\S+) +(\S+) +(\S+) +(\S+)`
	var bandwidth, latency, ucxBandwidth, ucxLatency float64
	for b.Loop() {
		bandwidth += figure(alike("", "perftest", "ib_send_bw -F -N -s 65536 -n 100000", row(65536, 100000)), 2)
		ucxBandwidth += figure(alike("", "ucx-utils", "ucx_perftest -t tag_bw -s 65536 -n 100000", final, "UCX_TLS=sm,self"), 5)
		latency += figure(alike("", "perftest", "ib_send_lat -F -s 8 -n 100000", row(8, 100000)), 3)
		ucxLatency += figure(alike("", "ucx-utils", "ucx_perftest -t tag_lat -s 8 -n 100000", final, "UCX_TLS=tcp"), 1)
	}
	b.ReportMetric(bandwidth/float64(b.N), "send_bw-MiB/s")
	b.ReportMetric(latency/float64(b.N), "send_lat-µs")
	b.ReportMetric(bandwidth/ucxBandwidth, "send_bw/tag_bw")
	b.ReportMetric(latency/ucxLatency, "send_lat/tcp_tag_lat")
}
