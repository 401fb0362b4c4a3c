//go:build linux && (amd64 || arm64)

package nic

import (
	"errors"
	"math"
	"slices"
	"syscall"
	"testing"

	"github.com/ebitengine/purego"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/nic/internal/abi"
)

// A fake is a provider's data path, reached through real foreign calls.
type fake struct {
	qp *qp
	cq *cq

	calls   int
	posted  []abi.SendWR
	sges    []abi.SGE
	refuse  int // the request, counted from 1, to refuse with ENOMEM
	pending []abi.WC
}

func callback(f any) abi.Func { return abi.Func(purego.NewCallback(f)) }

func (f *fake) postSend(_, wr, bad uintptr) int32 {
	for f.calls++; wr != 0; wr = abi.At[abi.SendWR](wr).Next {
		if len(f.posted)+1 == f.refuse {
			*abi.At[uintptr](bad) = wr
			return int32(syscall.ENOMEM)
		}
		w := abi.At[abi.SendWR](wr)
		f.posted = append(f.posted, *w)
		f.sges = append(f.sges, abi.Slice[abi.SGE](w.SGEs, int(w.NumSGEs))...)
	}
	return 0
}

func (f *fake) pollCQ(_ uintptr, n int32, wc uintptr) int32 {
	f.calls++
	got := copy(abi.Slice[abi.WC](wc, int(n)), f.pending)
	f.pending = f.pending[got:]
	return int32(got)
}

// complete queues the completion of the i-th posted request.
func (f *fake) complete(i int, status driver.Status) {
	f.pending = append(f.pending, abi.WC{ID: f.posted[i].ID, Status: uint32(status), QPN: f.qp.num})
}

var fakeQP = &abi.QP{Num: 77}

func newFake() *fake {
	f := new(fake)
	d := &device{adapter: &adapter{ctx: &abi.Context{PostSend: callback(f.postSend), PollCQ: callback(f.pollCQ)}, readSGEs: 2}}
	d.attrs = driver.DeviceAttrs{Name: "fake0", Limits: driver.Limits{MessageSize: 1 << 30}, Features: driver.Features{Atomics: true}}
	f.cq = &cq{object: object{dev: d}, c: new(abi.CQ), raw: make([]abi.WC, 64), qps: map[uint32]*qp{}}
	f.qp = &qp{typ: driver.RC, caps: driver.QPCaps{SendDepth: 32, SendSGEs: 4, Inline: 16}, sendCQ: f.cq, recvCQ: f.cq, state: driver.StateRTS}
	f.qp.init(d, abi.Addr(fakeQP))
	return f
}

func writes(n int, m *driver.Memory) []driver.Request {
	batch := make([]driver.Request, n)
	for i := range batch {
		batch[i] = driver.Request{ID: uint64(100 + i), Op: driver.OpWrite, Local: driver.Span{Mem: m, Addr: 4096, Len: 8, Key: 5}}
	}
	return batch
}

func TestOneForeignCallForEachBatch(t *testing.T) {
	f := newFake()
	if n, err := f.qp.Post(writes(32, nil)); n != 32 || err != nil || f.calls != 1 || len(f.posted) != 32 {
		t.Fatalf("Post = %d, %v in %d calls", n, err, f.calls)
	}
	for i := range 32 {
		f.complete(i, driver.StatusSuccess)
	}
	out := make([]driver.Completion, 40)
	if n, err := f.cq.Poll(out); n != 32 || err != nil || f.calls != 2 {
		t.Fatalf("Poll = %d, %v after %d calls", n, err, f.calls)
	}
	if want := (driver.Completion{ID: 131, Kind: driver.KindWrite, QPN: 77}); out[31] != want {
		t.Errorf("got %+v, want %+v", out[31], want)
	}
}

func TestEmptySpansDoNotReachTheDevice(t *testing.T) {
	f := newFake()
	more := []driver.Span{{Addr: 1, Len: 2, Key: 3}, {Addr: 9}, {Addr: 4, Len: 5, Key: 6}}
	if _, err := f.qp.Post([]driver.Request{{Op: driver.OpSend, Local: driver.Span{Addr: 8}, More: more}}); err != nil {
		t.Fatal(err)
	}
	if want := []abi.SGE{{Addr: 1, Len: 2, Key: 3}, {Addr: 4, Len: 5, Key: 6}}; !slices.Equal(f.sges, want) {
		t.Errorf("got %v, want %v", f.sges, want)
	}
}

func TestRegionIsHeldUntilItsLastCompletion(t *testing.T) {
	f, m, released := newFake(), new(driver.Memory), make(chan struct{})
	m.Init(nil, func() { close(released) })
	f.refuse = 4
	if n, err := f.qp.Post(writes(5, m)); n != 3 || !errors.Is(err, driver.ErrQueueFull) {
		t.Fatalf("Post = %d, %v; the provider took 3", n, err)
	}
	m.Close()
	if n, err := f.qp.Post(writes(1, m)); n != 0 || !errors.Is(err, driver.ErrClosed) {
		t.Errorf("Post on a closed region = %d, %v", n, err)
	}
	out := make([]driver.Completion, 4)
	for i, busy := range []bool{true, false} {
		f.complete(i+1, driver.StatusSuccess) // the first was unsignalled
		if n, _ := f.cq.Poll(out); n != 1 || m.Busy() != busy {
			t.Fatalf("after completion %d: polled %d, held %v", i+1, n, m.Busy())
		}
	}
	<-released
}

func TestCompletionsFromBeforeAResetAreDropped(t *testing.T) {
	f := newFake()
	_, _ = f.qp.Post(writes(2, nil))
	f.qp.forget()
	_, _ = f.qp.Post(writes(3, nil)[2:])
	f.complete(0, driver.StatusFlushed)
	f.complete(1, driver.StatusFlushed)
	f.complete(2, driver.StatusSuccess)
	out := make([]driver.Completion, 1)
	if n, err := f.cq.Poll(out); n != 1 || err != nil || out[0].ID != 102 {
		t.Errorf("Poll = %d, %v: %+v", n, err, out[0])
	}
}

func TestTimestampsComeThroughTheIterator(t *testing.T) {
	f := newFake()
	f.cq.timestamps, f.cq.dev.clockKHz = true, 156250
	f.cq.c = abi.At[abi.CQ](abi.Addr(extendedCQ))
	x, ends := f.cq.c.Tail(), 0
	next := callback(func() int32 {
		if len(f.pending) == 0 {
			return int32(syscall.ENOENT)
		}
		x.ID, x.Status, f.pending = f.pending[0].ID, f.pending[0].Status, f.pending[1:]
		return 0
	})
	constant := func(v uintptr) abi.Func { return callback(func() uintptr { return v }) }
	x.Start, x.Next, x.End = next, next, callback(func() { ends++ })
	x.QPN, x.Opcode, x.Timestamp, x.VendorErr = constant(77), constant(1), constant(156250), constant(0x88)

	_, _ = f.qp.Post(writes(3, nil))
	f.complete(0, driver.StatusSuccess)
	f.complete(1, driver.StatusSuccess)
	f.complete(2, driver.StatusRemoteAccess)
	out := make([]driver.Completion, 2)
	if n, err := f.cq.Poll(out); n != 2 || err != nil || out[1].ID != 101 || out[1].Timestamp != 1e6 {
		t.Errorf("Poll = %d, %v: %+v", n, err, out)
	}
	if n, err := f.cq.Poll(out); n != 1 || err != nil || out[0].Failure.Reason != "vendor error 0x88" {
		t.Errorf("Poll = %d, %v: %+v", n, err, out[0])
	}
	if n, err := f.cq.Poll(out); n != 0 || err != nil || ends != 2 {
		t.Errorf("empty Poll = %d, %v; %d iterations were ended, want 2", n, err, ends)
	}
	if got := nanoseconds(math.MaxUint64, 1e6); got != math.MaxUint64 {
		t.Errorf("a 1 GHz clock's last tick is %d ns", got)
	}
}

var extendedCQ = new([64]uint64)

func TestIWARPRules(t *testing.T) {
	f := newFake()
	a := f.qp.dev.adapter
	if got := a.regionAccess(driver.LocalWrite); got != driver.LocalWrite {
		t.Errorf("InfiniBand registers LocalWrite as %v", got)
	}
	a.attrs.Transport, a.attrs.Features.Atomics, a.readSGEs = "iWARP", false, 1
	if got := a.regionAccess(driver.LocalWrite); got != driver.LocalWrite|driver.RemoteWrite {
		t.Errorf("iWARP registers LocalWrite as %v", got)
	}
	if got := a.regionAccess(driver.RemoteRead); got != driver.RemoteRead {
		t.Errorf("iWARP registers RemoteRead as %v", got)
	}
	word := driver.Span{Len: 8}
	for _, c := range []struct {
		r    driver.Request
		want error
	}{
		{driver.Request{Op: driver.OpSendImm}, driver.ErrUnsupported},
		{driver.Request{Op: driver.OpFetchAdd, Local: word}, driver.ErrUnsupported},
		{driver.Request{Op: driver.OpConfigureKey, Key: new(driver.KeyWork)}, driver.ErrUnsupported},
		{driver.Request{Op: driver.OpRead, Local: word, More: []driver.Span{word}}, driver.ErrTooManySGEs},
	} {
		if n, err := f.qp.Post([]driver.Request{c.r}); n != 0 || !errors.Is(err, c.want) || f.calls != 0 {
			t.Errorf("%v: Post = %d, %v after %d calls; want %v", c.r.Op, n, err, f.calls, c.want)
		}
	}
}
