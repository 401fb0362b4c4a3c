//go:build programs

package programs

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv"
)

// Both ends run testdata/rxe.sh: Linux's rxe in the guest, and the adapter on the host.
func TestAgainstRXE(t *testing.T) {
	if runtime.GOARCH != "amd64" {
		t.Skip("rxe-vm is for x86-64")
	}
	testenv.Program(t, "qemu-system-x86_64", "qemu-system-x86")
	l := newLab(t)
	text, err := os.ReadFile("testdata/rxe.sh")
	if err != nil {
		t.Fatal(err)
	}
	script := l.write("rxe.sh", string(text))
	host := "setpriv --reuid 65534 --regid 65534 --clear-groups env HOME=" + l.home + " XDG_CACHE_HOME= VERBENA_ADDR=192.0.2.1 " +
		verbena() + " run -- bash " + script + " host"
	vm, _ := filepath.Abs("../../scripts/rxe-vm")
	cmd := exec.Command(vm, "--host", host, "--", "bash", script, "guest")
	cmd.Dir = l.home
	out, err := cmd.CombinedOutput()
	// Each side is each program's client once, and perftest's server prints its results too.
	pings, rows := regexp.MustCompile(rping.want).FindAll(out, -1), regexp.MustCompile(row(65536, 50)).FindAll(out, -1)
	if err != nil || len(pings) != 2 || len(rows) != 8 {
		t.Errorf("%v; %d of 2 pings, %d of 8 rows\n%s", err, len(pings), len(rows), out)
	}
}
