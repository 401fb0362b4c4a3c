package testenv

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// OwnNetwork runs the calling test again in a new network namespace, and returns
// nil outside it. Inside it returns a function that runs ip(8).
func OwnNetwork(t *testing.T) (ip func(args string)) {
	Root(t, "to make a network namespace")
	program := Program(t, "ip", "iproute2")
	run := func(cmd *exec.Cmd) {
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v: %v\n%s", cmd, err, out)
		}
	}
	if os.Getenv("TEST_OWN_NETWORK") == t.Name() {
		return func(args string) { run(exec.Command(program, strings.Fields(args)...)) }
	}
	cmd := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$", "-test.timeout=3m")
	cmd.Env = append(os.Environ(), "TEST_OWN_NETWORK="+t.Name())
	cmd.SysProcAttr = &unix.SysProcAttr{Cloneflags: unix.CLONE_NEWNET}
	run(cmd)
	return nil
}
