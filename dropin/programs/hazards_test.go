//go:build programs

package programs

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/libs"
)

var verbsLibs = []string{"-libverbs", "-lrdmacm", "-lmlx5"}

// runEach runs the tests that one of our C programs lists.
func runEach(t *testing.T, name string, env ...string) {
	newLab(t)
	program := compile(t, "gcc", name, verbsLibs...)
	tests := strings.Fields(mustRun(t, program))
	if len(tests) == 0 {
		t.Fatal("no tests are listed")
	}
	for _, test := range tests {
		t.Run(test, func(t *testing.T) { newLab(t, env...).start(under(program + " " + test)).succeeds("^$") })
	}
}

func TestConventions(t *testing.T) { runEach(t, "conventions") }

func TestPostingAndPollingAllocateNothing(t *testing.T) {
	l := newLab(t)
	program := compile(t, "gcc", "conventions", verbsLibs...)
	l.start(under("env GOGC=1 GODEBUG=gctrace=1 " + program + " traffic_between_marks")).succeeds("(?s)^gc 1 .*start\nend\n")
}

func TestHazards(t *testing.T) {
	for _, link := range []string{"shm", "udp"} {
		t.Run(link, func(t *testing.T) { runEach(t, "hazards", "VERBENA_LINK="+link) })
	}
}

// Without the preload the hazards are real, so their tests can fail.
func TestHazardsNeedThePreload(t *testing.T) {
	l := newLab(t)
	program := compile(t, "gcc", "hazards", verbsLibs...)
	for _, test := range []string{"handler_after_load", "fault_handler_after_load"} {
		if l.start(under("env -u LD_PRELOAD "+program+" "+test)).status() == 0 {
			t.Errorf("%s passes without the preload", test)
		}
	}
}

func TestRunPassesEverythingOn(t *testing.T) {
	l := newLab(t)
	l.start(`verbena run printf '<%s>' --help '' 'a b' -- -d`).succeeds(`^<--help><><a b><--><-d>$`)
	l.start(under("sh -c 'sh -c ibv_devices'")).succeeds("verbena0")
	l.start(`sh -c 'eval "$(verbena env)" && ibv_devices && ls /sys/class/infiniband/verbena0/device/net'`).succeeds("(?s)verbena0.*lab0")
	l.start(`sh -c 'env $(verbena env --format plain --emulate connectx) ibv_devinfo'`).succeeds("0x02c9")
	l.start(under("verbena bench --op send --link shm --seconds 0.1")).succeeds("send")
	if out := l.start(under("verbena devices --json")).succeeds("(?s).*")[0]; strings.Count(out, `"verbena0"`) != 1 {
		t.Errorf("a Go program must see the adapter once, as its own:\n%s", out)
	}
	for command, want := range map[string]syscall.WaitStatus{
		"sh -c 'exit 42'": 42 << 8, "no-such-program": 127 << 8, "/etc/passwd": 126 << 8, "sh -c 'kill $$'": syscall.WaitStatus(syscall.SIGTERM),
	} {
		if got := l.start(under(command)).status(); got != want {
			t.Errorf("%s: wait status %#x, want %#x", command, got, want)
		}
	}

	server := l.serve(under(rping.server))
	if err := server.cmd.Process.Signal(syscall.SIGTERM); err != nil || server.status().Signal() != syscall.SIGTERM {
		t.Errorf("after SIGTERM: %v, %v", err, server.cmd.ProcessState)
	}
	bad := l.start("env VERBENA_LINK=pigeon " + under("true"))
	if bad.status() == 0 || !strings.Contains(bad.output.String(), "VERBENA_LINK") {
		t.Errorf("a bad setting gave %q", &bad.output)
	}
}

func TestPreloadAllBeatsRPATH(t *testing.T) {
	l := newLab(t)
	system := filepath.Dir(strings.TrimSpace(mustRun(t, "gcc", "-print-file-name=libibverbs.so")))
	program := filepath.Join(l.home, "rpath")
	mustRun(t, "gcc", append([]string{"-D_GNU_SOURCE", "-o", program, "testdata/hazards.c", "-Wl,--disable-new-dtags,-rpath," + system}, verbsLibs...)...)
	if l.start(under(program+" fork_before_use")).status() == 0 {
		t.Error("the program has no DT_RPATH to beat")
	}
	l.start("verbena run --preload-all " + program + " fork_before_use").succeeds("^$")
}

// Debian binds at load, so one missing symbol would stop a program that never calls it.
func TestExportsAreRdmaCores(t *testing.T) {
	newLab(t)
	exports := func(path string) map[string]bool {
		all := map[string]bool{}
		for _, symbol := range strings.Fields(mustRun(t, "nm", "-D", "--defined-only", "--just-symbols", path)) {
			all[symbol] = true
		}
		return all
	}
	for _, soname := range libs.Sonames() {
		system := strings.TrimSpace(mustRun(t, "gcc", "-print-file-name="+soname))
		if _, err := os.Stat(system); err != nil {
			t.Fatal(err)
		}
		ours, compared := exports(filepath.Join(prefix, "lib", "verbena", soname)), 0
		for symbol := range exports(system) {
			if strings.Contains(symbol, "@@") && !strings.Contains(symbol, "PRIVATE") {
				if compared++; !ours[symbol] {
					t.Errorf("%s lacks %s", soname, symbol)
				}
			}
		}
		if compared == 0 {
			t.Errorf("found no symbols in %s", system)
		}
	}
}
