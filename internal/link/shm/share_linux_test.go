package shm

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

// lending returns an owner's Sharer for a peer, and a segment to offer.
func lending(t testing.TB) (link.Sharer, *testNode, *mem.Segment) {
	owner, user := drivenNode(t), drivenNode(t)
	seg := must(mem.NewSegment(2*page, true))
	t.Cleanup(seg.Close)
	return owner.pathTo(user.Number()).Info().Sharer, user, seg
}

func TestGrants(t *testing.T) {
	if unsafe.Sizeof(grantRecord{}) != grantBytes || unsafe.Sizeof(message{}) != messageBytes {
		t.Fatal("the sizes of the records are wrong")
	}
	sharer, user, seg := lending(t)
	seg.Bytes[5000] = 7
	terms := link.Terms{Key: 9, Addr: 1 << 40, Len: 5001, Read: true}
	sharer.Offer(1, terms, seg)
	readable := take(t, user.grants)
	region, faulted := readable.Enter(), false
	func() {
		defer mem.Recover(mem.Guard(), &faulted)
		region[0] = 1
	}()
	if readable.Terms != terms || cap(region) != 5001 || region[5000] != 7 || !faulted {
		t.Errorf("terms %+v, %d bytes, and a write faulted: %v", readable.Terms, cap(region), faulted)
	}
	readable.Leave()

	seg.Revoke()
	terms.Write = true
	sharer.Offer(1, terms, seg)
	writable := take(t, user.grants)
	writable.Enter()[1] = 8
	writable.Leave()
	if _, maps := testenv.Holdings("verbena-region"); readable.Enter() != nil || seg.Bytes[1] != 8 || maps != 2 {
		t.Errorf("after a revocation and a new grant: byte %d, %d mappings", seg.Bytes[1], maps)
	}

	if seg.Close(); writable.Enter() != nil {
		t.Error("a closed segment is open")
	}
	eventually(t, "the peer has unmapped it", func() bool {
		_, maps := testenv.Holdings("verbena-region")
		return maps == 0
	})
}

func TestNoAccessAfterRevoke(t *testing.T) {
	sharer, user, seg := lending(t)
	counter := mem.As[atomic.Uint64](seg.Bytes)
	for range 50 {
		sharer.Offer(1, link.Terms{Len: page, Write: true}, seg)
		g := take(t, user.grants)
		var users, revokers sync.WaitGroup
		for range 3 { // between them they keep the gate busy
			users.Go(func() {
				for region := g.Enter(); region != nil; region = g.Enter() {
					runtime.Gosched()
					mem.As[atomic.Uint64](region).Add(1)
					g.Leave()
				}
			})
		}
		for start := counter.Load(); counter.Load() == start; {
			runtime.Gosched()
		}
		var seen [2]uint64
		for i := range seen {
			revokers.Go(func() {
				sharer.Revoke()
				seen[i] = counter.Load()
			})
		}
		revokers.Wait()
		if users.Wait(); seen[0] != counter.Load() || seen[1] != seen[0] {
			t.Fatalf("the counter went from %v to %d after Revoke", seen, counter.Load())
		}
	}
}

func TestRevokeGivesUpOnAPeerInACopy(t *testing.T) {
	for _, stopped := range []bool{true, false} {
		n := drivenNode(t)
		child, number := spawnPeer(t, 0, n)
		seg := must(mem.NewSegment(page, true))
		defer seg.Close()
		seg.Bytes[0] = 3
		l := n.pathTo(number).Info().Sharer.(*lender)
		l.Offer(1, link.Terms{Len: page, Write: true}, seg)
		if got := do(child, "enter", 4); got != 3 || seg.Bytes[0] != 4 {
			t.Fatalf("the peer read %d and wrote %d", got, seg.Bytes[0])
		}
		if stopped {
			child.Stop()
		}
		before := time.Now()
		// Only a peer that could have finished is waited for in full, and only once.
		if l.Revoke(); l.refusing == stopped || !stopped && time.Since(before) < revokePatience {
			t.Errorf("stopped %v: refusing is %v after %v", stopped, l.refusing, time.Since(before))
		}
	}
}

func TestPeerMapsBoundedMemory(t *testing.T) {
	owner, user := drivenNode(t), drivenNode(t)
	p := must(owner.Reach(user.Number()))
	huge, small := must(mem.SealedFile("bounded", maxPeerBytes+page)), must(mem.SealedFile("bounded", page))
	defer func() { closeFile(huge); closeFile(small) }()
	_ = p.out.send(message{opSegment, 1}, huge)
	for id := range uint64(maxSegments + 10) {
		eventually(t, "the socket has room", func() bool { return p.out.send(message{opSegment, 2 + id}, small) == nil })
	}
	eventually(t, "the socket has room", func() bool { return p.out.send(message{opForget, 2}, -1) == nil })
	eventually(t, "the peer has mapped its limit and forgotten one", func() bool {
		in := must(user.Reach(owner.Number())).in.Load()
		in.mu.Lock()
		defer in.mu.Unlock()
		return in.segments[2] == nil && in.mapped == (maxSegments-1)*page
	})
}
