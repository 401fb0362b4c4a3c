package stat

import (
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/dca"
	"github.com/verbena-rdma/verbena/internal/driver"
)

var loopback = netip.MustParseAddr("127.0.0.1")

// QP number n of a fakeDevice has sent n bytes.
type fakeDevice struct{ qps int }

func (fakeDevice) Counters() driver.Counters { return driver.Counters{Resends: 7} }
func (fakeDevice) Attrs() driver.DeviceAttrs { return driver.DeviceAttrs{Name: "fake"} }
func (fakeDevice) PoolStats() dca.Stats      { return dca.Stats{Total: 8192} }
func (fakeDevice) GIDs(int) ([]driver.GIDEntry, error) {
	return []driver.GIDEntry{{GID: driver.GIDOf(loopback)}}, nil
}

func (d fakeDevice) EachQP(visit func(driver.QP) bool) {
	for n := range d.qps {
		visit(fakeQP{n: uint32(n)})
	}
}

type fakeQP struct {
	driver.QP
	n uint32
}

func (q fakeQP) Num() uint32               { return q.n }
func (q fakeQP) Link() string              { return "shm" }
func (q fakeQP) Counters() driver.Counters { return driver.Counters{BytesSent: uint64(q.n)} }
func (q fakeQP) Query() (driver.QPAttrs, error) {
	return driver.QPAttrs{State: driver.StateRTS, DestQPN: 9, Address: driver.Address{GID: driver.GIDOf(loopback)}}, nil
}

// ours reads only this process's devices: other tests may have theirs open.
func ours(t *testing.T, before []string) []Report {
	t.Helper()
	ids, err := find()
	if err != nil {
		t.Fatal(err)
	}
	reports, err := read(t.Context(), slices.DeleteFunc(ids, func(id string) bool { return slices.Contains(before, id) }))
	if err != nil {
		t.Fatal(err)
	}
	return slices.DeleteFunc(reports, func(r Report) bool { return r.PID != os.Getpid() })
}

func TestServeAndRead(t *testing.T) {
	defer goleak.VerifyNone(t)
	before, _ := find()
	stop, err := Serve(fakeDevice{qps: 1000})
	if err != nil {
		t.Fatal(err)
	}
	reports := ours(t, before)
	stop()
	if len(reports) != 1 {
		t.Fatalf("got %d reports", len(reports))
	}
	r := reports[0]
	if r.Device != "fake" || r.Program == "" || r.Error != "" || r.Counters.Resends != 7 || r.Pool.TotalBytes != 8192 ||
		!slices.Equal(r.Addrs, []netip.Addr{loopback}) || r.QPCount != 1000 || len(r.QPs) != MaxQPs {
		t.Fatalf("got %+v", r)
	}
	if want := (QP{QPN: 999, State: "RTS", Link: "shm", Peer: loopback, PeerQPN: 9, Counters: driver.Counters{BytesSent: 999}}); r.QPs[0] != want {
		t.Errorf("the busiest QP is %+v", r.QPs[0])
	}
	if left, err := read(t.Context(), []string{r.ID}); len(left) != 0 || err != nil {
		t.Errorf("after stop: %+v, %v", left, err)
	}
}

func TestSilentDeviceIsReported(t *testing.T) {
	id := "silent" + strconv.Itoa(os.Getpid())
	l, err := net.Listen("unix", namePrefix()+id)
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	reports, err := read(t.Context(), []string{id})
	if err != nil || len(reports) != 1 || reports[0].PID != os.Getpid() || !strings.Contains(reports[0].Error, "no answer") {
		t.Errorf("got %+v, %v", reports, err)
	}
}
