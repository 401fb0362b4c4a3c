package soft

import (
	"net/netip"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link/host"
)

// These benchmarks drive both ends of a shared-memory link from one goroutine,
// so they show the adapter's own cost, without the processors' exchange of cache lines.

func newSharedPair(b *testing.B, size int) (x, y *end) {
	loopback := netip.MustParseAddr("127.0.0.1")
	ends := make([]*end, 2)
	for i := range ends {
		fabric, err := host.New(host.Config{Link: host.SHM, Addrs: []netip.Addr{loopback}})
		check(b, err)
		n := &node{t: b, addr: loopback, Device: must(Open(Config{Fabric: fabric}))}
		n.pd = must(n.NewPD())
		b.Cleanup(func() { check(b, n.Close()) })
		ends[i] = n.newEnd(driver.RC, size)
	}
	join(ends[0], ends[1], defaultAttrs())
	time.Sleep(10 * time.Millisecond) // the peers meet in the background
	return ends[0], ends[1]
}

func pollFor(b *testing.B, cq driver.CQ, done []driver.Completion) {
	for len(done) > 0 {
		n, err := cq.Poll(done)
		if err != nil || n > 0 && done[n-1].Status != driver.StatusSuccess {
			b.Fatal(err, done[:n])
		}
		done = done[n:]
	}
}

func benchmarkSends(b *testing.B, batch int) {
	x, y := newSharedPair(b, 8)
	sends, recvs, done := make([]driver.Request, batch), make([]driver.Receive, batch), make([]driver.Completion, batch)
	for i := range sends {
		sends[i] = driver.Request{Op: driver.OpSend, Inline: x.buf, Unsignaled: true}
		recvs[i] = driver.Receive{Local: y.span(0, 8)}
	}
	must(y.PostRecv(recvs))
	b.ReportAllocs()
	b.ResetTimer()
	for n := batch; n < b.N; n += batch {
		signaled := n%32 == 0
		sends[batch-1].Unsignaled = !signaled
		must(y.PostRecv(recvs))
		must(x.Post(sends))
		if pollFor(b, y.recvs, done); signaled {
			pollFor(b, x.sends, done[:1])
		}
	}
}

func BenchmarkSend(b *testing.B)        { benchmarkSends(b, 1) }
func BenchmarkSendBatched(b *testing.B) { benchmarkSends(b, 16) }

func BenchmarkEmptyPoll(b *testing.B) {
	x, _ := newSharedPair(b, 8)
	done := make([]driver.Completion, 1)
	for b.Loop() {
		must(x.sends.Poll(done))
	}
}

func BenchmarkOneCopyWrite(b *testing.B) {
	x, y := newSharedPair(b, 8)
	target := must(y.node.pd.Alloc(8, driver.MRConfig{Access: allAccess}))
	write := []driver.Request{{Op: driver.OpWrite, Local: x.span(0, 8), Remote: driver.Remote{Addr: target.Addr(), Key: target.RKey()}}}
	done := make([]driver.Completion, 1)
	b.ReportAllocs()
	for b.Loop() {
		must(x.Post(write))
		pollFor(b, x.sends, done)
	}
}
