package udp

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/link/linktest"
)

// These bound what a transport can reach on loopback. They need two cores.

func BenchmarkStream64KiB(b *testing.B) {
	from, to := openSocket(b, Config{}), openSocket(b, Config{})
	p, packets := must(from.Path(to.Addr())), write(64<<10)
	// So many writes fit in the receive buffer, with the kernel's overhead.
	window := int64(min(8, must(unix.GetsockoptInt(to.FD(), unix.SOL_SOCKET, unix.SO_RCVBUF))>>17))
	var received atomic.Int64
	var receiver sync.WaitGroup
	b.SetBytes(64 << 10)
	receiver.Go(func() {
		for c := new(counter); c.n < b.N*len(packets); {
			if to.Poll(c) != 0 {
				received.Store(int64(c.n / len(packets)))
			}
		}
	})
	for i := range int64(b.N) {
		for i-received.Load() >= window {
			runtime.Gosched()
		}
		linktest.Send(p, packets...)
	}
	receiver.Wait()
}

func BenchmarkOneWay8B(b *testing.B) {
	ends := [2]*Socket{openSocket(b, Config{}), openSocket(b, Config{})}
	pkt := linktest.Packet(0, 8)
	var players sync.WaitGroup
	for side, s := range ends {
		players.Go(func() {
			p, c := must(s.Path(ends[1-side].Addr())), new(counter)
			for turn := side; turn < b.N; turn += 2 {
				for c.n < (turn+1)/2 {
					s.Poll(c)
				}
				linktest.Send(p, pkt)
			}
		})
	}
	players.Wait()
}

func BenchmarkEmptyPoll(b *testing.B) {
	s, c := openSocket(b, Config{}), new(counter)
	for b.Loop() {
		s.Poll(c)
	}
}
