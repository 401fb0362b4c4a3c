package main

import (
	"context"
	"fmt"
	"hash/crc32"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/verbena-rdma/verbena/internal/roce"
)

func verbenaBench(flags string) probe {
	return probe{method: "`verbena bench " + flags + "`", run: func(ctx context.Context, l *lab, length time.Duration) (figures, error) {
		return parseWith(parseBench)(l.output(ctx, l.bench(flags, length)...))
	}}
}

func benchOnOneCore(flags string) probe {
	return probe{method: "`taskset -c CPU verbena bench " + flags + "`", run: func(ctx context.Context, l *lab, length time.Duration) (figures, error) {
		cpu := strings.FieldsFunc(procField("/proc/self/status", "Cpus_allowed_list")+",0", func(r rune) bool { return r == ',' || r == '-' })[0]
		return parseWith(parseBench)(l.output(ctx, append([]string{"taskset", "-c", cpu}, l.bench(flags, length)...)...))
	}}
}

func benchOverVeth(flags string) probe {
	method := "`verbena bench " + flags + " ADDR`" + veth.note
	return probe{method: method, run: func(ctx context.Context, l *lab, length time.Duration) (figures, error) {
		server, client, err := veth.ends(ctx, l)
		if err != nil {
			return figures{}, err
		}
		address := server.addr + ":7471"
		on := func(e end, argv ...string) []string {
			return e.command(append([]string{"env", "VERBENA_LINK=udp", "VERBENA_ADDR=" + e.addr}, argv...)...)
		}
		return parseWith(parseBench)(l.pair(ctx, "udp", roce.Port,
			on(server, l.verbena, "bench", "--listen", address), on(client, append(l.bench(flags, length), address)...)))
	}}
}

// A ucxTransport is the environment that keeps UCX to one kind of link.
type ucxTransport struct{ name, env string }

var (
	overSHM = ucxTransport{"", "UCX_TLS=sm,self"}
	overTCP = ucxTransport{" over TCP", "UCX_TLS=tcp UCX_NET_DEVICES=lo"}
)

func ucx(over ucxTransport, test string, size int) probe {
	flags, latency := fmt.Sprintf("-t %s -s %d", test, size), strings.HasSuffix(test, "_lat")
	return counted("UCX `"+test+"`"+over.name, "`"+over.env+" ucx_perftest "+flags+"`", size,
		func(ctx context.Context, l *lab, n int) (figures, error) {
			port, err := freePort()
			if err != nil {
				return figures{}, err
			}
			server := strings.Fields(fmt.Sprintf("env %s ucx_perftest -p %d", over.env, port))
			client := slices.Concat(server, strings.Fields(fmt.Sprintf("127.0.0.1 %s -n %d -w %d -f -v", flags, n, n/10+1)))
			return parseWith(func(out string) (figures, error) { return parseUCX(out, latency) })(l.pair(ctx, "tcp", port, server, client))
		})
}

func perftest(program string, size int) probe {
	command := fmt.Sprintf("run -- %s -s %d", program, size)
	return counted("", "`verbena "+command+"`", size, func(ctx context.Context, l *lab, n int) (figures, error) {
		if err := l.buildLibraries(ctx); err != nil {
			return figures{}, err
		}
		port, err := freePort()
		if err != nil {
			return figures{}, err
		}
		server := slices.Concat([]string{"env", "VERBENA_LINK=shm", "VERBENA_ADDR=127.0.0.1", l.verbena},
			strings.Fields(fmt.Sprintf("%s -F -n %d -p %d", command, n, port)))
		if strings.HasSuffix(program, "_bw") {
			server = append(server, "--noPeak") // finding the peak takes quadratic time
		}
		return parseWith(parsePerftest)(l.pair(ctx, "tcp", port, server, append(slices.Clone(server), "127.0.0.1")))
	})
}

// counted makes a probe of a program that takes a number of iterations and not a
// time. It raises the number until a run lasts at least half the length asked for.
func counted(name, method string, size int, run func(ctx context.Context, l *lab, n int) (figures, error)) probe {
	const fewest, growth = 10, 100
	n, pilot := max(fewest, min(1000, 16*mib/size)), true
	return probe{name: name, method: method, run: func(ctx context.Context, l *lab, length time.Duration) (figures, error) {
		for {
			f, err := run(ctx, l, n)
			if err != nil {
				return f, err
			}
			perSecond := f[rate]
			if f[delay] > 0 {
				perSecond /= 2 // an iteration is a round trip
			}
			enough := perSecond * length.Seconds()
			// One stall can make the short first run last long, and the peer look slow.
			longEnough := !pilot && float64(n) >= enough/2
			if n, pilot = max(fewest, int(min(enough, float64(n)*growth))), false; longEnough {
				return f, nil
			}
		}
	}}
}

// wholeSeconds is for programs that take no fraction.
func wholeSeconds(length time.Duration) string { return strconv.Itoa(int(math.Ceil(length.Seconds()))) }

func iperf(over network) probe {
	return probe{name: "iperf3", method: "`iperf3 -c ADDR`" + over.note, run: func(ctx context.Context, l *lab, length time.Duration) (figures, error) {
		server, client, err := over.ends(ctx, l)
		if err != nil {
			return figures{}, err
		}
		port, err := freePort()
		if err != nil {
			return figures{}, err
		}
		return parseWith(parseIperf)(l.pair(ctx, "tcp", port,
			server.command("iperf3", "-s", "-1", "-B", server.addr, "-p", strconv.Itoa(port)),
			client.command("iperf3", "-c", server.addr, "-p", strconv.Itoa(port), "-t", wholeSeconds(length), "-J")))
	}}
}

func opensslXTS() probe {
	const command = "openssl speed -elapsed -bytes 4096 -evp aes-256-xts"
	return probe{name: "OpenSSL", method: "`" + command + "`", run: func(ctx context.Context, l *lab, length time.Duration) (figures, error) {
		return parseWith(parseOpenSSL)(l.output(ctx, append(strings.Fields(command), "-mr", "-seconds", wholeSeconds(length))...))
	}}
}

// goBenchmark uses one processor, since a parallel benchmark divides its time among them.
func goBenchmark(pkg, name string) probe {
	command := fmt.Sprintf("go test ./%s -run NONE -bench Benchmark%s$ -cpu 1", pkg, name)
	return probe{method: "`" + command + "`", run: func(ctx context.Context, _ *lab, length time.Duration) (figures, error) {
		return parseWith(parseGoBenchmark)(output(ctx, buildLimit, append(strings.Fields(command), "-benchtime", length.String())...))
	}}
}

func bareCRC() probe {
	return probe{name: "`hash/crc32`", method: "`crc32.Update`, Castagnoli, on 64 KiB", run: func(_ context.Context, _ *lab, length time.Duration) (figures, error) {
		table, data, sum := crc32.MakeTable(crc32.Castagnoli), touched(64*kib), uint32(0)
		return timed(length, len(data), func() { sum = crc32.Update(sum, table, data) }), nil
	}}
}

func bareCopy(size, workingSet int) probe {
	method := fmt.Sprintf("Go's `copy`, %s at a time through %s", formatSize(size), formatSize(workingSet))
	return probe{name: "`copy`", method: method, run: func(_ context.Context, _ *lab, length time.Duration) (figures, error) {
		from, to, at := touched(workingSet), touched(workingSet), 0
		return timed(length, size, func() { at = (at + copy(to[at:at+size], from[at:])) % workingSet }), nil
	}}
}

// touched returns memory whose pages are in place, and are not all the one zero page.
func touched(size int) []byte { return slices.Repeat([]byte{1}, size) }

func timed(length time.Duration, size int, step func()) figures {
	const between = 64 // steps for each look at the clock
	start, steps := time.Now(), 0
	for ; steps == 0 || time.Since(start) < length; steps += between {
		for range between {
			step()
		}
	}
	return figures{bandwidth: float64(steps) * float64(size) / time.Since(start).Seconds()}
}
