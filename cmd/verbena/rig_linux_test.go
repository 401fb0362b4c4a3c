package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testenv"
)

// beCommand makes the test binary the command, also for the processes that it starts itself.
const beCommand = "TEST_BE_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(beCommand) != "" {
		main()
	}
	os.Exit(m.Run())
}

const processLimit = 3 * time.Minute

// A process is one run of the command, on the software adapter at a loopback address of its own.
type process struct {
	*exec.Cmd
	t              *testing.T
	addr           string
	stdout, stderr bytes.Buffer
	logged         chan struct{} // closed when stderr is complete, for a listener
}

func command(t *testing.T, link string, args ...string) *process {
	ctx, cancel := context.WithTimeout(t.Context(), processLimit)
	p := &process{Cmd: exec.CommandContext(ctx, must(os.Executable()), args...), t: t, addr: testenv.Loopback().String()}
	p.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "VERBENA_") })
	p.Env = append(p.Env, beCommand+"=1", "VERBENA_DEVICE=verbena0", "VERBENA_LINK="+link, "VERBENA_ADDR="+p.addr, "GORACE=atexit_sleep_ms=0")
	p.Stdout, p.Stderr, p.WaitDelay = &p.stdout, &p.stderr, time.Second
	t.Cleanup(func() {
		if cancel(); p.Process != nil && p.ProcessState == nil {
			_ = p.Wait()
		}
	})
	return p
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func (p *process) start() *process {
	p.t.Helper()
	if err := p.Start(); err != nil {
		p.t.Fatal(err)
	}
	return p
}

// listen starts p as a listener, and returns its address.
func (p *process) listen() string {
	p.t.Helper()
	r, w, err := os.Pipe()
	if err != nil {
		p.t.Fatal(err)
	}
	p.Args, p.Stderr, p.logged = append(p.Args, "--listen", p.addr+":0"), w, make(chan struct{})
	p.start()
	w.Close()
	lines := bufio.NewReader(r)
	first, _ := lines.ReadString('\n')
	go func() {
		defer close(p.logged)
		defer r.Close()
		_, _ = io.Copy(&p.stderr, lines)
	}()
	if !strings.HasPrefix(first, "listening at ") {
		p.t.Fatalf("%v said %q", p.Args[1:], first)
	}
	return strings.Fields(first)[2]
}

// exits runs p unless it is running, checks its status, and looks for a pattern in its two outputs.
func (p *process) exits(status int, pattern string) *process {
	p.t.Helper()
	if p.Process == nil {
		p.start()
	}
	err := p.Wait()
	if _, ok := errors.AsType[*exec.ExitError](err); err != nil && !ok {
		p.t.Fatal(err)
	}
	if p.logged != nil {
		<-p.logged
	}
	output := p.stdout.String() + p.stderr.String()
	if got := p.ProcessState.ExitCode(); got != status || !regexp.MustCompile(pattern).MatchString(output) {
		p.t.Errorf("%v: status %d, want %d and %q:\n%s", p.Args[1:], got, status, pattern, output)
	}
	return p
}

func (p *process) kill() {
	p.t.Helper()
	if err := p.Process.Kill(); err != nil {
		p.t.Fatal(err)
	}
	p.exits(-1, "")
}

func eachLink(t *testing.T, test func(t *testing.T, link string)) {
	for _, link := range []string{"shm", "udp"} {
		t.Run(link, func(t *testing.T) { test(t, link) })
	}
}

// eventually waits for something in another process.
func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for start := time.Now(); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Since(start) > time.Minute {
			t.Fatal("gave up waiting until", what)
		}
	}
}
