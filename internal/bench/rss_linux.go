package bench

import (
	"bytes"
	"fmt"
	"os"
)

// peakRSS returns the most memory that this process has had resident. The
// figure from getrusage will not do: a child inherits its parent's.
func peakRSS() int {
	status, _ := os.ReadFile("/proc/self/status")
	_, rest, _ := bytes.Cut(status, []byte("VmHWM:"))
	var kib int
	_, _ = fmt.Sscan(string(rest), &kib)
	return kib << 10
}
