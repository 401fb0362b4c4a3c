package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv"
)

func benchmark(t *testing.T, link, args string) *process {
	return command(t, link, append([]string{"bench", "--seconds", "0.01"}, strings.Fields(args)...)...)
}

func jsonLines(t *testing.T, p *process) (all []map[string]any) {
	t.Helper()
	for line := range strings.Lines(p.stdout.String()) {
		var object map[string]any
		if err := json.Unmarshal([]byte(line), &object); err != nil {
			t.Fatalf("%v in %q", err, line)
		}
		all = append(all, object)
	}
	return all
}

func TestBenchTable(t *testing.T) {
	rows := func(link string) string {
		return fmt.Sprintf(`(%s +\w+ +\d+ \w*B .*B/s .* verified\n){%d}`, link, len(tableRows))
	}
	benchmark(t, "", "").exits(0, `^device verbena0\nlink .*\n`+rows("shm")+rows("udp")+"$")
	benchmark(t, "udp", "").exits(0, `^device verbena0\nlink .*\n`+rows("udp")+"$")
}

func TestBenchJSON(t *testing.T) {
	for _, c := range []struct{ args, want, more string }{
		{"--op WRITE --size 64KiB --memory Heap", "write shm 65536", ""},
		{"--latency --link udp", "send udp 8", "p50_ns p99_ns"},
		{"--op atomic --link self", "atomic self 8", ""},
		{"--op stream", "stream shm 131072", ""},
		{"--key xts --link self --size 64k", "read self 65536", ""},
		{"--op send --size 0 --connections 2 --queues pooled --working-set 1m", "send shm 0", ""},
		{"--qps 300 --active 8 --link udp", "write udp 4096", "rss_bytes pool_bytes connects_per_sec"},
	} {
		lines := jsonLines(t, benchmark(t, "", "--json "+c.args).exits(0, ""))
		if len(lines) != 1 {
			t.Fatalf("%s printed %v", c.args, lines)
		}
		r, fields := lines[0], strings.Fields("op link size bytes_per_sec ops_per_sec verified "+c.more)
		if slices.Sort(fields); !slices.Equal(slices.Sorted(maps.Keys(r)), fields) ||
			fmt.Sprint(r["op"], " ", r["link"], " ", r["size"]) != c.want || r["verified"] != true {
			t.Errorf("%s printed %v", c.args, r)
		}
		for _, field := range strings.Fields("ops_per_sec " + c.more) {
			if n, _ := r[field].(float64); n <= 0 {
				t.Errorf("%s: %s is %v", c.args, field, r[field])
			}
		}
	}
}

func TestBenchBetweenTwoCommands(t *testing.T) {
	eachLink(t, func(t *testing.T, link string) {
		server := command(t, link, "bench")
		address := server.listen()
		command(t, link, "ping", "-c", "1", address).exits(1, "rejected")
		if lines := jsonLines(t, benchmark(t, link, "--json "+address).exits(0, `"link":"`+link)); len(lines) != len(tableRows) {
			t.Errorf("got %v", lines)
		}
		server.exits(0, "^$")
	})
}

func TestBenchOnOneCore(t *testing.T) {
	taskset := testenv.Program(t, "taskset", "util-linux")
	_, allowed, _ := strings.Cut(string(must(os.ReadFile("/proc/self/status"))), "Cpus_allowed_list:")
	var core int
	must(fmt.Sscanf(strings.TrimSpace(allowed), "%d", &core))
	p := benchmark(t, "shm", "")
	p.Path, p.Args = taskset, append([]string{taskset, "-c", fmt.Sprint(core)}, p.Args...)
	p.exits(0, "verified")
}

func TestBenchFailsWithItsLink(t *testing.T) {
	p := benchmark(t, "shm", "--op send --seconds 60")
	p.Env = append(p.Env, "VERBENA_FAULTS=qp_error_after=500")
	if p.exits(1, "verbena bench: "); p.stdout.Len() > 0 {
		t.Errorf("it printed %q", &p.stdout)
	}
}

func TestBenchChildDiesWithItsParent(t *testing.T) {
	parent := benchmark(t, "shm", "--latency --seconds 100")
	parent.Stdout, parent.Stderr = nil, nil
	parent.start()
	var child string
	running := func(stat string) (alive bool, parent string) {
		text, _ := os.ReadFile(stat)
		fields := strings.Fields(string(text[strings.LastIndexByte(string(text), ')')+1:]))
		if len(fields) < 2 {
			return false, ""
		}
		return fields[0] != "Z", fields[1]
	}
	eventually(t, "the child runs", func() bool {
		for _, child = range must(filepath.Glob("/proc/[0-9]*/stat")) {
			if _, ppid := running(child); ppid == fmt.Sprint(parent.Process.Pid) {
				return true
			}
		}
		return false
	})
	parent.kill()
	eventually(t, "the child is gone", func() bool { alive, _ := running(child); return !alive })
}

func TestBenchProfilesBothProcesses(t *testing.T) {
	file := filepath.Join(t.TempDir(), "cpu")
	benchmark(t, "shm", "--op send --cpu-profile "+file).exits(0, "verified")
	for _, name := range []string{file, file + ".peer"} {
		if must(os.Stat(name)).Size() == 0 {
			t.Errorf("%s is empty", name)
		}
	}
}
