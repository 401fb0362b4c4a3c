package testenv

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

const roleVariable = "TEST_CHILD_ROLE"

// PlayRole is for TestMain. In a process made by Spawn it runs the role and exits.
// The role talks to its parent in lines, by fmt.Scanln and fmt.Println.
func PlayRole(roles map[string]func(args []string)) {
	if role := roles[os.Getenv(roleVariable)]; role != nil {
		role(os.Args[1:])
		os.Exit(0)
	}
}

// A Child is the test binary, run again to play a role.
type Child struct {
	t    testing.TB
	cmd  *exec.Cmd
	in   io.Writer
	out  *os.File
	from *bufio.Reader
}

// Spawn starts a child in the new namespaces that cloneFlags name, if any. The
// child is killed when the test ends.
func Spawn(t testing.TB, cloneFlags uintptr, role string, args ...any) *Child {
	t.Helper()
	c := &Child{t: t, cmd: exec.Command("/proc/self/exe", strings.Fields(fmt.Sprintln(args...))...)}
	c.cmd.Env = append(os.Environ(), roleVariable+"="+role, "GORACE=atexit_sleep_ms=0")
	c.cmd.Stderr = os.Stderr
	c.cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: cloneFlags}
	c.in, _ = c.cmd.StdinPipe()
	out, _ := c.cmd.StdoutPipe()
	if err := c.cmd.Start(); err != nil {
		t.Fatal(err)
	}
	c.out, c.from = out.(*os.File), bufio.NewReader(out)
	t.Cleanup(c.Kill)
	return c
}

// Tell writes a line to the child.
func (c *Child) Tell(values ...any) {
	c.t.Helper()
	if _, err := fmt.Fprintln(c.in, values...); err != nil {
		c.t.Fatal(err)
	}
}

// Hear reads a line from the child into the given pointers.
func (c *Child) Hear(values ...any) {
	c.t.Helper()
	_ = c.out.SetReadDeadline(time.Now().Add(time.Minute))
	line, err := c.from.ReadString('\n')
	if err == nil {
		_, err = fmt.Sscan(line, values...)
	}
	if err != nil {
		c.t.Fatalf("the child said %q: %v", line, err)
	}
}

// Stop returns once the child is stopped by a signal.
func (c *Child) Stop() {
	_ = c.cmd.Process.Signal(unix.SIGSTOP)
	var info unix.Siginfo
	for unix.Waitid(unix.P_PID, c.cmd.Process.Pid, &info, unix.WSTOPPED, nil) == unix.EINTR {
	}
}

// Continue undoes Stop.
func (c *Child) Continue() { _ = c.cmd.Process.Signal(unix.SIGCONT) }

// Kill returns once the child is dead.
func (c *Child) Kill() {
	_ = c.cmd.Process.Kill()
	_ = c.cmd.Wait()
}

// BecomeNobody makes a child of root another user.
func BecomeNobody() {
	const nobody = 65534
	if err := syscall.Setuid(nobody); err != nil {
		panic("setuid " + strconv.Itoa(nobody) + ": " + err.Error())
	}
}

// Holdings returns how many descriptors this process has open, and how many
// mappings of memfds whose names start with prefix.
func Holdings(prefix string) (descriptors, mappings int) {
	fds, _ := os.ReadDir("/proc/self/fd")
	maps, _ := os.ReadFile("/proc/self/maps")
	return len(fds), strings.Count(string(maps), "/memfd:"+prefix)
}
