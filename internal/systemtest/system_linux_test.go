package systemtest

import (
	"errors"
	"flag"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

var cycles = flag.Int("cycles", 20, "peers to connect, use and kill on each link")

type holdings struct{ descriptors, mappings, goroutines int }

func held() (h holdings) {
	h.descriptors, h.mappings = testenv.Holdings("verbena")
	h.goroutines = runtime.NumGoroutine()
	return h
}

func (h holdings) within(limit holdings) bool {
	return h.descriptors <= limit.descriptors && h.mappings <= limit.mappings && h.goroutines <= limit.goroutines
}

func TestKilledPeersLeaveNothingBehind(t *testing.T) {
	eachLink(t, func(t *testing.T, s *server) {
		// A device claims QP numbers, a socket for each block, when it first needs them.
		s.connectToItself()
		before, areas := held(), mappedAreas()
		for range *cycles {
			p := s.spawn(testenv.Loopback())
			p.exchange()
			p.Tell("transfer") // so that it dies at work
			p.Kill()
			p.close()
		}
		// The survivor learns of a death from the kernel, a moment later.
		for start := time.Now(); !held().within(before); time.Sleep(10 * time.Millisecond) {
			if time.Since(start) > 30*time.Second {
				t.Fatalf("after %d peers the survivor holds %+v, and before them %+v:\n%s", *cycles, held(), before, descriptors())
			}
		}
		// The runtime maps a little for itself; a leak would map something for each peer.
		if grown := mappedAreas() - areas; *cycles >= 500 && grown > *cycles/5 {
			t.Errorf("%d more memory areas after %d peers", grown, *cycles)
		}
	})
}

func mappedAreas() int { return strings.Count(string(must(os.ReadFile("/proc/self/maps"))), "\n") }

func TestWorkForAKilledPeerFails(t *testing.T) {
	eachLink(t, func(t *testing.T, s *server) {
		p := s.spawn(testenv.Loopback())
		p.exchange()
		p.Kill()
		var err error
		for start := time.Now(); err == nil && time.Since(start) < time.Minute; {
			err = p.transfer(t.Context()) // one-copy writes go on until the kernel has told of the death
		}
		if !errors.Is(err, verbena.ErrPeerLost) && !errors.Is(err, verbena.StatusRetriesExceeded) {
			t.Errorf("got %v, want a lost peer or exceeded retries", err)
		}
	})
}

func TestStoppedPeerBlocksNobodyElse(t *testing.T) {
	eachLink(t, func(t *testing.T, s *server) {
		stopped, well := s.spawn(testenv.Loopback()), s.spawn(testenv.Loopback())
		stopped.exchange()
		stopped.Stop()
		// More than its ring or its window holds.
		stuck := make(chan error, 8)
		for range cap(stuck) {
			go func() { stuck <- stopped.conn.Send(t.Context(), make([]byte, 64<<10)) }()
		}
		for range 10 {
			well.exchange()
		}
		for range cap(stuck) {
			if err := <-stuck; err == nil {
				t.Error("a stopped peer acknowledged a send")
			}
		}
		stopped.close()
		well.exchange()
	})
}

func TestProcessesShareAnAddress(t *testing.T) {
	s, addr := newServer(t, "udp"), testenv.Loopback()
	var peers []*peer
	for range 5 {
		peers = append(peers, s.spawn(addr))
	}
	// The first to go is the one that bound the port first.
	for len(peers) > 0 {
		for _, p := range peers {
			p.exchange()
		}
		peers[0].Kill()
		peers = peers[1:]
	}
}

func descriptors() (targets []string) {
	for _, fd := range must(os.ReadDir("/proc/self/fd")) {
		target, _ := os.Readlink("/proc/self/fd/" + fd.Name())
		targets = append(targets, target)
	}
	return targets
}
