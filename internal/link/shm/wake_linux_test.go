package shm

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/link/events"
)

func TestSleepingAndWakingAllocateNothing(t *testing.T) {
	fds := must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0))
	near, far, set := must(newConn(fds[0])), must(newConn(fds[1])), must(events.New())
	defer set.Close()
	defer near.close()
	defer far.close()
	bells := 0
	if err := far.watchWith(set, func() {
		if m, _, err := far.receive(); err == nil && m.op == opBell {
			bells++
		}
	}); err != nil {
		t.Fatal(err)
	}
	const runs = 20
	allocs := testing.AllocsPerRun(runs, func() {
		near.bell()
		set.Wait(time.Time{})
		set.Nudge()
		set.Wait(time.Time{})
		set.Wait(time.Now().Add(time.Microsecond))
	})
	if allocs != 0 || bells != runs+1 {
		t.Errorf("%v allocations a run, and %d bells heard; want 0 and %d", allocs, bells, runs+1)
	}
}
