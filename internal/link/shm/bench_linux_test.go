package shm

import (
	"fmt"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

const (
	headers     = 12
	wantsAnswer = 1 // in a packet's first byte
)

// spin polls until cond holds.
func (n *testNode) spin(cond func() bool) {
	for i := 1; !cond(); i++ {
		if n.Poll() == 0 && i%(1<<14) == 0 {
			n.events.Wait(time.Now())
			mem.Yield()
		}
	}
}

// playBench copies out what it gets, and answers when asked.
func playBench(args []string) {
	n := newTestNode()
	p := n.pathTo(must(strconv.Atoi(args[0])))
	sink, at := make([]byte, 64<<10), 0
	n.deliver = func(_ *link.Source, packets [][]byte) {
		for _, b := range packets {
			if at+len(b)-headers > len(sink) {
				at = 0
			}
			if at += copy(sink[at:], b[headers:]); b[0] == wantsAnswer {
				send(p, b[:headers+8])
			}
		}
	}
	n.lost = func(uint64) { os.Exit(0) }
	fmt.Println(n.Number())
	n.spin(func() bool { return false })
}

func BenchmarkBetweenProcesses(b *testing.B) {
	n, number, answered := idleNode(b), 0, false
	n.deliver = func(*link.Source, [][]byte) { answered = true }
	testenv.Spawn(b, 0, "bench", n.Number()).Hear(&number)
	p, question := n.pathTo(number), append([]byte{wantsAnswer}, make([]byte, headers+7)...)
	roundTrip := func() {
		answered = false
		n.spin(func() bool { return send(p, question) })
		n.spin(func() bool { return answered })
	}
	roundTrip()
	b.Run("round trip", func(b *testing.B) {
		for b.Loop() {
			roundTrip()
		}
	})
	for _, c := range []struct{ size, batch int }{{8, 1}, {8, 16}, {1 << 10, 1}, {64 << 10, 1}} {
		b.Run(fmt.Sprintf("%d bytes in batches of %d", c.size, c.batch), func(b *testing.B) {
			b.SetBytes(int64(c.size))
			message := make([]byte, c.size)
			p.Begin()
			for i := range b.N {
				for rest := message; len(rest) > 0; {
					if packet := p.Next(headers+min(len(rest), MTU), false); packet != nil {
						packet[0] = 0
						rest = rest[copy(packet[headers:], rest):]
					}
				}
				if i%c.batch == 0 {
					p.End()
					p.Begin()
				}
			}
			p.End()
			roundTrip()
		})
	}
}

func BenchmarkEmptyPoll(b *testing.B) {
	for _, peers := range []int{1, 100} {
		b.Run(fmt.Sprint(peers, " peers"), func(b *testing.B) {
			hub := idleNode(b)
			crowd(b, hub, peers)
			for b.Loop() {
				hub.Poll()
			}
		})
	}
}

func BenchmarkGate(b *testing.B) {
	sharer, user, seg := lending(b)
	sharer.Offer(1, link.Terms{Len: page, Read: true}, seg)
	g := take(b, user.grants)
	for b.Loop() {
		g.Enter()
		g.Leave()
	}
}
