//go:build linux && interop

package interop

import (
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	v "github.com/verbena-rdma/verbena"
)

// alone returns a peer for a test that only the guest runs.
func alone(t *testing.T) *peer {
	if !guest {
		t.Skip("the guest runs this")
	}
	return &peer{T: t, ctx: t.Context(), mine: guestAddrs[0]}
}

func TestConformanceOnRXE(t *testing.T) {
	p := alone(t)
	out := p.shell(filepath.Join(tools, "conformance.test") + " -test.v -test.run /rxe0 -test.timeout 8m | grep -v '^=== '; exit ${PIPESTATUS[0]}")
	// A device that went missing, or lost a feature, would show only as skips.
	var skipped []string
	for line := range strings.Lines(out) {
		if name, ok := strings.CutPrefix(strings.TrimSpace(line), "--- SKIP: Test"); ok {
			name, _, _ = strings.Cut(name, "/")
			skipped = append(skipped, name)
		}
	}
	slices.Sort(skipped)
	want := []string{
		"ControlledQKeyMeansTheQPsOwn", "CountLimits", "DialMeetsSilence", "Drain", "FullPoolCanBeRetried", "MulticastLimits",
		"PoolIsVisible", "PortEvents", "SendSucceedsIfTheReceiverClosesAtOnce", "Timestamps", "WindowOpensItsRange",
	}
	if skipped = slices.Compact(skipped); !slices.Equal(skipped, want) {
		t.Errorf("skipped in whole or part: %v, want %v", skipped, want)
	}
	t.Logf("%d passes", strings.Count(out, "--- PASS"))
}

func TestOpenPrefersTheAdapter(t *testing.T) {
	p := alone(t)
	for env, want := range map[string]string{"": "rxe0", v.Software: v.Software} {
		t.Setenv("VERBENA_DEVICE", env)
		dev, err := v.Open("")
		if p.ok(err); dev.Name() != want {
			t.Errorf("with VERBENA_DEVICE=%s, Open chose %s", env, dev.Name())
		}
		p.ok(dev.Close())
	}
}

func TestRXEHoldsThePort(t *testing.T) {
	p := alone(t)
	dev, err := v.Open(v.Software)
	p.ok(err)
	defer dev.Close()
	pd, err := dev.NewPD()
	p.ok(err)
	_, dialErr := pd.Dial(p.ctx, netip.AddrPortFrom(hostAddrs[0], 7471).String(), nil)
	_, listenErr := pd.Listen(netip.AddrPortFrom(p.mine, 7471).String())
	for _, err := range []error{dialErr, listenErr} {
		p.says(fmt.Sprint(err), "4791", "rxe", "nic")
	}
}

func TestMemlockLimit(t *testing.T) {
	p := alone(t)
	p.open(v.Options{})
	// Capabilities belong to the thread, which ends with this test.
	runtime.LockOSThread()
	header, caps := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	p.ok(unix.Capget(&header, &caps[0]))
	caps[0].Effective &^= 1 << unix.CAP_IPC_LOCK
	p.ok(unix.Capset(&header, &caps[0]))
	const limit = 64 << 10
	p.ok(unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: unix.RLIM_INFINITY}))
	defer func() {
		p.ok(unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}))
	}()

	_, err := p.pd.Alloc(1<<20, 0)
	if e, ok := errors.AsType[*v.LimitError](err); !ok || e.Limit != limit || e.Asked != 1<<20 {
		t.Fatalf("got %v, want a LimitError", err)
	}
	p.says(err.Error(), "65536", "1048576", "ulimit -l")
	p.region(make([]byte, 4096))
	p.says(fmt.Sprint(v.Devices()[0].Problem), "memlock", "ulimit -l")
}

func TestDevicesSaysWhyAnAdapterIsUnusable(t *testing.T) {
	p := alone(t)
	// The guest's changes to files are its own.
	p.shell("install -m 755 " + filepath.Join(tools, "verbena") + " /dev/shm/verbena")
	p.says(p.shell("/dev/shm/verbena devices"), "rxe0", p.mine.String())
	p.says(p.shell(`trap 'chmod 666 /dev/infiniband/uverbs0' EXIT; chmod 600 /dev/infiniband/uverbs0
		setpriv --reuid 65534 /dev/shm/verbena devices`), "rxe0", "no permission", v.Software)
	p.says(p.shell(`mkdir /dev/shm/lib; : >/dev/shm/lib/libibverbs.so.1
		LD_LIBRARY_PATH=/dev/shm/lib /dev/shm/verbena devices`), "rxe0", "library missing", v.Software)
}

// Both kinds of device, each on its own side of the link.
func TestAddressAndPortEvents(t *testing.T) {
	p := meet(t, 0)
	p.open(v.Options{})
	dev, link := p.pd.Device(), "br0"
	if guest {
		link = "eth0"
	}
	expect := func(want v.EventType) {
		t.Helper()
		for {
			select {
			case e := <-dev.Events():
				if e.Type == want && e.Port == 1 {
					return
				}
			case <-p.ctx.Done():
				t.Fatalf("no event %v", want)
			}
		}
	}
	has := func(addr netip.Addr) bool {
		gids, err := dev.GIDs(1)
		p.ok(err)
		return slices.ContainsFunc(gids, func(g v.GID) bool { return g.Addr == addr && g.Interface == link })
	}
	added := netip.MustParseAddr("198.51.100.9")
	p.shell(fmt.Sprintf("ip addr add %v/32 dev %s", added, link))
	expect(v.EventGIDChange)
	if !has(added) {
		t.Errorf("%v is not a GID", added)
	}
	p.shell(fmt.Sprintf("ip addr del %v/32 dev %s", added, link))
	if p.sync(); guest {
		p.shell("sysctl -qw net.ipv6.conf.eth0.keep_addr_on_down=1; ip link set eth0 down")
		expect(v.EventPortDown)
		p.says(fmt.Sprint(v.Devices()[0].Problem), "port 1 is down")
		p.shell("ip link set eth0 up")
		expect(v.EventPortActive)
		for _, addr := range guestAddrs { // later tests need them back
			for !has(addr) {
				expect(v.EventGIDChange)
			}
		}
	}
	p.sync()
}
