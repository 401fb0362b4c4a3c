//go:build linux && (amd64 || arm64)

package nic

import (
	"errors"
	"fmt"
	"math"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
)

const memlockRemedy = "raise it with `ulimit -l unlimited`, LimitMEMLOCK=infinity in a systemd unit, or --ulimit memlock=-1 for a container"

// memlock returns how many bytes the process may pin and has pinned.
func memlock() (limit, pinned int) {
	var r unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &r) != nil {
		return math.MaxInt, 0
	}
	status, _ := os.ReadFile("/proc/self/status") // without it, the size alone is judged
	if _, rest, ok := strings.Cut(string(status), "VmPin:"); ok {
		_, _ = fmt.Sscan(rest, &pinned)
	}
	return int(min(r.Cur, math.MaxInt)), pinned << 10
}

// noMemory is failed for a call that pins size bytes, or an unknown amount if
// size is 0. It names the memlock limit where that is the cause.
func (a *adapter) noMemory(what string, size int, err error) error {
	if errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EPERM) {
		limit, pinned := memlock()
		// The kernel counts whole pages, at both ends.
		if pinned+size > limit-2*os.Getpagesize() {
			return fmt.Errorf("%s on %s, with %d bytes pinned already: %w; %s", what, a.attrs.Name, pinned,
				&driver.LimitError{Name: "RLIMIT_MEMLOCK", Limit: limit, Asked: max(pinned+size, limit+1)}, memlockRemedy)
		}
		if size == 0 && limit != math.MaxInt {
			return fmt.Errorf("%w; if the memlock limit of %d bytes is the cause, %s", a.failed(what, err), limit, memlockRemedy)
		}
	}
	return a.failed(what, err)
}
