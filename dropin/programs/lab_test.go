//go:build programs

package programs

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testenv"
)

const (
	nobody = 65534
	// address is that of every lab's one interface, whose other end leads nowhere.
	address = "198.51.100.1"
	// patience ends a process that hangs.
	patience = time.Minute
)

// prefix holds the command in bin and the libraries in lib/verbena, as a release does.
var prefix string

func TestMain(m *testing.M) {
	var err error
	if prefix, err = os.MkdirTemp("", "verbena-programs"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(prefix)
	m.Run()
}

func verbena() string { return filepath.Join(prefix, "bin", "verbena") }

var install = sync.OnceValue(func() error {
	for _, args := range [][]string{
		{"go", "build", "-buildvcs=false", "-o", verbena(), "../../cmd/verbena"},
		{verbena(), "build-libs", filepath.Join(prefix, "lib", "verbena")},
		{"chmod", "-R", "a+rX", prefix},
	} {
		cmd := exec.Command(args[0], args[1:]...)
		cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "CFLAGS=-Werror")
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%v: %w\n%s", args, err, out)
		}
	}
	return nil
})

// compile returns the path of a program from testdata.
func compile(t testing.TB, compiler, name string, flags ...string) string {
	t.Helper()
	out := filepath.Join(prefix, name)
	if _, err := os.Stat(out); err != nil {
		args := []string{"-std=gnu2x", "-D_GNU_SOURCE", "-O2", "-Wall", "-Wextra", "-Werror", "-pthread", "-o", out, "testdata/" + name + ".c"}
		mustRun(t, compiler, append(args, flags...)...)
	}
	return out
}

func mustRun(t testing.TB, name string, args ...string) string {
	t.Helper()
	out, err := exec.Command(name, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", name, args, err, out)
	}
	return string(out)
}

// A lab is a network namespace with no way out, and a home for the ordinary user.
type lab struct {
	t         testing.TB
	home, pid string
	env       []string
	patience  time.Duration
}

func newLab(t testing.TB, env ...string) *lab {
	t.Helper()
	testenv.Root(t, "for a network namespace")
	testenv.Program(t, "ip", "iproute2")
	testenv.Program(t, "gcc", "gcc")
	if err := install(); err != nil {
		t.Fatal(err)
	}
	holder := exec.Command("sleep", "3600")
	holder.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Pdeathsig: syscall.SIGKILL}
	home, err := os.MkdirTemp(prefix, "home")
	if err == nil {
		err = os.Chown(home, nobody, nobody)
	}
	if err == nil {
		err = holder.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = holder.Process.Kill(), holder.Wait() })
	l := &lab{t: t, patience: patience, home: home, pid: strconv.Itoa(holder.Process.Pid)}
	l.env = append([]string{"HOME=" + home, "TMPDIR=" + home, "PATH=" + filepath.Dir(verbena()) + ":/usr/sbin:/usr/bin:/sbin:/bin"}, env...)
	mustRun(t, "nsenter", "-n", "-t", l.pid, "sh", "-ec", `
		ip link set lo up
		ip link add lab0 mtu 9000 type veth peer nowhere mtu 9000
		ip link set lab0 addrgenmode none up
		ip link set nowhere addrgenmode none up
		ip addr add `+address+`/24 dev lab0
		ip route add 224.0.0.0/4 dev lab0`)
	return l
}

// A process is a shell command that the ordinary user runs in a lab.
type process struct {
	lab     *lab
	command string
	output  bytes.Buffer
	cmd     *exec.Cmd
	done    chan struct{}
}

func (l *lab) start(command string) *process {
	l.t.Helper()
	ctx, cancel := context.WithTimeout(l.t.Context(), l.patience)
	id := strconv.Itoa(nobody)
	p := &process{lab: l, command: command, done: make(chan struct{})}
	p.cmd = exec.CommandContext(ctx, "nsenter", "-n", "-t", l.pid, "-S", id, "-G", id, "sh", "-c", "exec "+command)
	p.cmd.Dir, p.cmd.Env, p.cmd.Stdout, p.cmd.Stderr = l.home, l.env, &p.output, &p.output
	p.cmd.SysProcAttr, p.cmd.WaitDelay = &syscall.SysProcAttr{Setpgid: true}, 5*time.Second
	p.cmd.Cancel = func() error { return syscall.Kill(-p.cmd.Process.Pid, syscall.SIGKILL) }
	if err := p.cmd.Start(); err != nil {
		l.t.Fatal(err)
	}
	go func() {
		defer close(p.done)
		defer cancel()
		_ = p.cmd.Wait() // the state is kept
	}()
	l.t.Cleanup(func() {
		if <-p.done; l.t.Failed() {
			l.t.Logf("%s: %v\n%s", command, p.cmd.ProcessState, &p.output)
		}
	})
	return p
}

func (p *process) status() syscall.WaitStatus {
	<-p.done
	return p.cmd.ProcessState.Sys().(syscall.WaitStatus)
}

// succeeds waits for the process, whose output must match want, and returns the submatches.
func (p *process) succeeds(want string) []string {
	p.lab.t.Helper()
	if p.status() != 0 {
		p.lab.t.Fatalf("%s failed", p.command)
	}
	match := regexp.MustCompile(want).FindStringSubmatch(p.output.String())
	if match == nil {
		p.lab.t.Fatalf("%s printed nothing like %q", p.command, want)
	}
	return match
}

// listening matches a TCP listener, or a port of the connection manager.
var listening = regexp.MustCompile(`(?m)^ *\d+: \S+ \S+ 0A |@verbena/\S*port/`)

// serve starts the lab's server, and returns once it listens.
func (l *lab) serve(command string) *process {
	l.t.Helper()
	p := l.start(command)
	for ready := false; !ready; {
		for _, table := range []string{"tcp", "tcp6", "unix"} {
			sockets, _ := os.ReadFile("/proc/" + l.pid + "/net/" + table) // there may be no IPv6
			ready = ready || listening.Match(sockets)
		}
		// The last pause covers the moment between rdma_bind_addr and rdma_listen.
		select {
		case <-p.done:
			l.t.Fatalf("%s ended before it had a client", command)
		case <-time.After(100 * time.Millisecond):
		}
	}
	return p
}

func (l *lab) write(name, content string) string {
	l.t.Helper()
	path := filepath.Join(l.home, name)
	if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
		l.t.Fatal(err)
	}
	return path
}

// under returns the command that runs a program on the adapter. ADDR is the lab's address.
func under(command string) string {
	return "verbena run -- " + strings.ReplaceAll(command, "ADDR", address)
}
