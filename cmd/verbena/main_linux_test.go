package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/stat"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

func TestHelpHasExamples(t *testing.T) {
	help := command(t, "").exits(0, "Commands:").stdout.String()
	names := regexp.MustCompile(`(?m)^  (\w[\w-]*)  `).FindAllStringSubmatch(help, -1)
	if len(names) < 10 {
		t.Errorf("found only %v in:\n%s", names, help)
	}
	for _, name := range names {
		command(t, "", name[1], "--help").exits(0, `(?s)Examples:.*verbena `+name[1]+`.*--device`)
	}
}

func TestBadCommandLines(t *testing.T) {
	for args, want := range map[string]string{
		"frobnicate":                          "frobnicate",
		"bench --op copy":                     `--op.*"copy"`,
		"bench --size 12q":                    `--size.*"12q"`,
		"bench --size 2g":                     "1 GiB",
		"bench --seconds 0":                   "--seconds",
		"bench --seconds nan":                 "--seconds",
		"bench --op atomic --size 16":         "atomic",
		"bench --key xts --size 100":          "4096",
		"bench --key xts --op atomic":         "--key",
		"bench --qps 0":                       "--qps",
		"bench --qps 4 --active 5":            "--active",
		"bench --active 5":                    "--qps",
		"bench --size 1m --working-set 4k":    "--working-set",
		"bench --link self 127.0.0.1:1":       "self",
		"bench --listen :1 --op read":         "client chooses",
		"bench --listen :1 127.0.0.1:1":       "not both",
		"cat":                                 "--listen",
		"cat 127.0.0.1":                       "127.0.0.1",
		"ping -c 0 127.0.0.1:1":               "--count",
		"ping --size 4 127.0.0.1:1":           "--size",
		"ping --listen 127.0.0.1:99999":       "99999",
		"ping --listen :1 --count 1":          "client chooses",
		"completion csh":                      "csh",
		"bench --size 1g --connections 100":   "8 GiB",
		"bench --qps 10 --latency --link shm": "--qps",
	} {
		command(t, "", strings.Fields(args)...).exits(exitUsage, want)
	}
}

func TestBadDeviceOrSetting(t *testing.T) {
	for _, args := range []string{"devices", "bench", "cat 127.0.0.1:1", "ping 127.0.0.1:1", "stat"} {
		command(t, "", strings.Fields(args+" --device absent0")...).exits(exitFailure, "absent0")
		if args != "stat" {
			command(t, "pigeon", strings.Fields(args)...).exits(exitFailure, "VERBENA_LINK.*pigeon")
		}
	}
}

func TestDevices(t *testing.T) {
	command(t, "", "devices").exits(0, `verbena0: software adapter \(default\)\n  port 1: active`)
	p := command(t, "", "devices", "--json", "--device", " Verbena0 ").exits(0, "")
	var r deviceReport
	if err := json.Unmarshal(p.stdout.Bytes(), &r); err != nil || !r.Default || !r.Usable || r.Ports[0].GIDs[0].Addr.String() != p.addr {
		t.Errorf("got %s, %v", &p.stdout, err)
	}
}

func TestVersion(t *testing.T) {
	command(t, "", "version").exits(0, `^verbena \S+ go\S+ linux/\w+\n$`)
}

func TestPing(t *testing.T) {
	eachLink(t, func(t *testing.T, link string) {
		server := command(t, link, "ping")
		address := server.listen()
		command(t, link, "ping", server.addr+":9").exits(1, "(?i)listen")
		command(t, link, "ping", "-c", "3", "--size", "5k", " "+address+" ").exits(0, `(?s)over `+link+`.*5120 bytes .* seq=3 .*3 pings verified`)
		server.exits(0, "answered 3 pings")
	})
}

func TestStatSeesAPingUntilInterrupted(t *testing.T) {
	server := command(t, "shm", "ping")
	client := command(t, "shm", "ping", server.listen())
	client.Stdout = nil
	lines := bufio.NewScanner(must(client.StdoutPipe()))
	client.start()
	for lines.Scan() && !strings.Contains(lines.Text(), "seq=1") {
	}

	var found []stat.Report
	for line := range strings.Lines(command(t, "", "stat", "--json").exits(0, "").stdout.String()) {
		var r stat.Report
		if err := json.Unmarshal([]byte(line), &r); err != nil {
			t.Fatal(err)
		}
		if r.PID == server.Process.Pid {
			found = append(found, r)
		}
	}
	if len(found) != 1 || found[0].QPCount != 1 || found[0].Counters.BytesSent < 64 || found[0].QPs[0].Peer.String() != client.addr {
		t.Errorf("stat found %+v", found)
	}
	command(t, "", "stat").exits(0, fmt.Sprintf(`pid %d .*1 QP.*\n.*total.*\n.*RTS +shm to %s`, server.Process.Pid, client.addr))

	watch := command(t, "", "stat", "--watch")
	watch.Stdout = nil
	rated := regexp.MustCompile(client.addr + `.*sent .*B/s\)`)
	screen := bufio.NewScanner(must(watch.StdoutPipe()))
	for watch.start(); !rated.MatchString(screen.Text()); {
		if !screen.Scan() {
			t.Fatal("stat --watch showed no rate")
		}
	}
	watch.kill()

	// Right after a ping, the next is a second away.
	for last := time.Now(); lines.Scan() && time.Since(last) < time.Second/10; {
		last = time.Now()
	}
	if err := client.Process.Signal(os.Interrupt); err != nil {
		t.Fatal(err)
	}
	client.exits(0, "")
	server.exits(0, "answered")
}

func TestTroubles(t *testing.T) {
	var r stat.Report
	r.Counters.BytesSent, r.Counters.Resends, r.Counters.NAKsSent.NotReady, r.Counters.Drops.BadICRC = 1, 2, 3, 4
	if got := troubles(r.Counters); got != "resends=2 naks_sent.not_ready=3 drops.bad_icrc=4" {
		t.Errorf("got %q", got)
	}
}

func TestFormats(t *testing.T) {
	got := []string{formatSize(0), formatSize(65536), formatSize(1536), formatRate(999.7e6), formatRate(35.24e9), formatCount(12), formatNanos(190)}
	if want := []string{"0 B", "64 KiB", "1.50 KiB", "1.00 GB/s", "35.2 GB/s", "12", "190 ns"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestWiresharkDecodesOurTraffic(t *testing.T) {
	tshark := testenv.Program(t, "tshark", "tshark")
	eachLink(t, func(t *testing.T, link string) {
		capture := filepath.Join(t.TempDir(), "all.pcap")
		for _, args := range []string{
			"ping -c 2 --size 9000", "cat",
			"bench --seconds 1us --op atomic --latency", "bench --seconds 1us --op send --size 0 --latency", "bench --seconds 1us --op read --size 1m",
		} {
			server := command(t, link, strings.Fields(args)[0])
			client := command(t, link, append(strings.Fields(args), server.listen())...)
			client.Stdin, client.Env = noise(1, 100_000), append(client.Env, "VERBENA_PCAP="+capture)
			client.exits(0, "")
			server.exits(0, "")
		}
		// Those two would take our payloads for messages of their own.
		out := string(must(exec.Command(tshark, "-n", "-r", capture, "--disable-protocol", "rpcordma", "--disable-protocol", "infiniband.eoib",
			"-T", "fields", "-e", "_ws.col.Info", "-e", "_ws.malformed").Output()))
		for _, want := range []string{"ConnectRequest", "ReadyToUse", "DisconnectRequest", "Send Only", "RDMA Write", "RDMA Read Response", "Fetch ?Add", "Acknowledge"} {
			if !regexp.MustCompile(want).MatchString(out) {
				t.Errorf("tshark saw no %s", want)
			}
		}
		if bad := regexp.MustCompile(`(?i).*malformed.*`).FindAllString(out, 5); bad != nil {
			t.Errorf("tshark says %q", bad)
		}
	})
}

func TestCompletion(t *testing.T) {
	script := func(shell string) string {
		return command(t, "", "completion", shell).exits(0, "working-set").stdout.String()
	}
	for _, shell := range []string{"bash", "zsh", "Fish"} {
		if strings.Contains(script(shell), "cpu-profile") {
			t.Errorf("%s completes a hidden flag", shell)
		}
	}
	bash, text := testenv.Program(t, "bash", "bash"), script("bash")
	for line, want := range map[string]string{
		"c":                     "cat completion",
		"bench --la":            "--latency",
		"bench --op s":          "send stream",
		"bench --link = s":      "shm self",
		"--device x ping --co":  "--count",
		"cat --device v":        "verbena0",
		"completion z":          "zsh",
		"run -- bench --latenc": "",
	} {
		complete := `COMP_WORDS=(verbena ` + line + `); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _verbena; echo -n "${COMPREPLY[*]}"`
		if got := must(exec.Command(bash, "-c", text+complete).CombinedOutput()); string(got) != want {
			t.Errorf("%q completes to %q, want %q", line, got, want)
		}
	}
}
