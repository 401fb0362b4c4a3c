package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/klauspost/cpuid/v2"
)

// A lab runs programs, and owns the files and namespaces that they need.
type lab struct {
	verbena    string
	dir        string
	progress   io.Writer
	libraries  bool
	namespaces []string
}

const (
	runLimit   = 2 * time.Minute
	buildLimit = 15 * time.Minute
)

// newLab builds the command unless it is given one.
func newLab(ctx context.Context, verbena string) (*lab, error) {
	dir, err := os.MkdirTemp("", "verbena-compare")
	if err != nil {
		return nil, err
	}
	l := &lab{verbena: cmp.Or(verbena, filepath.Join(dir, "verbena")), dir: dir, progress: io.Discard}
	if verbena == "" {
		if _, err := output(ctx, buildLimit, "env", "CGO_ENABLED=0", "go", "build", "-o", l.verbena, "./cmd/verbena"); err != nil {
			l.close()
			return nil, err
		}
	}
	return l, nil
}

func (l *lab) close() {
	for _, name := range l.namespaces {
		if _, err := l.output(context.Background(), "ip", "netns", "delete", name); err != nil {
			fmt.Fprintln(os.Stderr, "compare:", err)
		}
	}
	os.RemoveAll(l.dir)
}

// buildLibraries keeps the compiler out of the first measurement. Beside our own
// executable they also stay the same while the tree is edited.
func (l *lab) buildLibraries(ctx context.Context) (err error) {
	if l.libraries {
		return nil
	}
	argv := []string{l.verbena, "build-libs"}
	if filepath.Dir(l.verbena) == l.dir {
		argv = append(argv, filepath.Join(l.dir, "lib"))
	}
	_, err = output(ctx, buildLimit, argv...)
	l.libraries = err == nil
	return err
}

func (l *lab) bench(flags string, length time.Duration) []string {
	return append([]string{l.verbena, "bench", "--json", "--seconds", fmt.Sprint(length.Seconds())}, strings.Fields(flags)...)
}

func (l *lab) output(ctx context.Context, argv ...string) (string, error) {
	return output(ctx, runLimit, argv...)
}

func command(ctx context.Context, argv []string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Env = append(cmd.Environ(), "VERBENA_DEVICE=verbena0", "LC_ALL=C")
	cmd.WaitDelay = time.Second
	return cmd
}

func output(ctx context.Context, limit time.Duration, argv ...string) (string, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("no result in %v", limit))
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := command(ctx, argv)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil {
		return "", failure(cmp.Or(context.Cause(ctx), err), stdout.String()+stderr.String())
	}
	return stdout.String(), nil
}

func failure(err error, said string) error {
	if said = strings.TrimSpace(said); said == "" {
		return err
	}
	return fmt.Errorf("%w: %s", err, said)
}

// pair starts a server, runs a client once the server has its port, and returns the client's output.
func (l *lab) pair(ctx context.Context, protocol string, port int, server, client []string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, runLimit)
	defer cancel()
	var said bytes.Buffer
	cmd := command(ctx, server)
	cmd.Stdout, cmd.Stderr = &said, &said
	if err := cmd.Start(); err != nil {
		return "", err
	}
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()
	// These servers take one client only, so a trial connection would use them up.
	for !listens(cmd.Process.Pid, protocol, port) {
		select {
		case err := <-ended:
			return "", failure(fmt.Errorf("the server ended before it listened (%w)", cmp.Or(err, errors.New("exit status 0"))), said.String())
		case <-time.After(10 * time.Millisecond):
		}
	}
	out, err := l.output(ctx, client...)
	if err != nil {
		cancel()
	}
	if served := <-ended; err == nil && served != nil {
		err = fmt.Errorf("the server: %w", served)
	}
	if err != nil {
		return "", failure(err, said.String())
	}
	return out, nil
}

// listens reports whether a port is open in the network namespace of a process.
func listens(pid int, protocol string, port int) bool {
	if own, _ := os.Readlink("/proc/self/ns/net"); protocol == "udp" {
		// Until the server has entered its namespace, the port seen would be another program's.
		if theirs, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/net", pid)); theirs == own {
			return false
		}
	}
	state := map[string]string{"tcp": "0A", "udp": "07"}[protocol]
	open := regexp.MustCompile(fmt.Sprintf(`:%04X 0+:0000 %s `, port, state))
	return slices.ContainsFunc([]string{protocol, protocol + "6"}, func(file string) bool {
		table, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", pid, file))
		return open.Match(table)
	})
}

func freePort() (int, error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return 0, err
	}
	return l.Addr().(*net.TCPAddr).Port, l.Close()
}

// An end is where one of two programs runs.
type end struct{ namespace, addr string }

func (e end) command(argv ...string) []string {
	if e.namespace == "" {
		return argv
	}
	return append([]string{"ip", "netns", "exec", e.namespace}, argv...)
}

// A network joins two ends.
type network struct {
	note string
	ends func(context.Context, *lab) (server, client end, err error)
}

var (
	loopback = network{" on loopback", func(context.Context, *lab) (server, client end, err error) {
		return end{addr: "127.0.0.1"}, end{addr: "127.0.0.1"}, nil
	}}
	veth = network{" over a veth pair with MTU 1500", vethEnds}
)

// vethEnds makes two namespaces that reach only each other, once.
func vethEnds(ctx context.Context, l *lab) (server, client end, err error) {
	name := filepath.Base(l.dir)
	server, client = end{name + "-a", "198.51.100.1"}, end{name + "-b", "198.51.100.2"}
	if len(l.namespaces) == 2 {
		return server, client, nil
	}
	if os.Geteuid() != 0 {
		return server, client, errors.New("needs root, to make network namespaces")
	}
	ip := func(format string, args ...any) bool {
		if err == nil {
			_, err = l.output(ctx, strings.Fields("ip "+fmt.Sprintf(format, args...))...)
		}
		return err == nil
	}
	for _, e := range []end{server, client} {
		if ip("netns add %s", e.namespace) {
			l.namespaces = append(l.namespaces, e.namespace)
		}
	}
	ip("link add wire mtu 1500 netns %s type veth peer name wire mtu 1500 netns %s", server.namespace, client.namespace)
	for _, e := range []end{server, client} {
		ip("-n %s address add %s/24 dev wire", e.namespace, e.addr)
		ip("-n %s link set lo up", e.namespace)
		ip("-n %s link set wire up", e.namespace)
	}
	return server, client, err
}

// procField returns the first value of a "name: value" line.
func procField(file, name string) string {
	text, _ := os.ReadFile(file)
	for line := range strings.Lines(string(text)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == name {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// describe names the machine and the peers' versions.
func (l *lab) describe(ctx context.Context) string {
	vaes := "without"
	if cpuid.CPU.Supports(cpuid.VAES) {
		vaes = "with"
	}
	software := []string{runtime.Version()}
	for _, v := range [][2]string{{"Linux", "uname -r"}, {"UCX", "ucx_info -v"}, {"iperf", "iperf3 --version"}, {"OpenSSL", "openssl version"}} {
		out, _ := l.output(ctx, strings.Fields(v[1])...)
		if version := regexp.MustCompile(`\d+(\.\d+)+`).FindString(out); version != "" {
			software = append(software, v[0]+" "+version)
		}
	}
	return fmt.Sprintf("%s, %d cores, %s VAES; %s. GB is 10^9 bytes.",
		cmp.Or(procField("/proc/cpuinfo", "model name"), runtime.GOARCH), runtime.NumCPU(), vaes, strings.Join(software, ", "))
}
