package mem

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestPusherCopiesAlikeInEveryPhase(t *testing.T) {
	pattern := make([]byte, 3*PushSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(pattern)
	for _, start := range []Pusher{{}, {pushed: warmUpEnd}, {pushed: voteEnd, bypass: true}, {pushed: cachedRound}} {
		for i := range 200 {
			// The last source overlaps its target.
			for _, from := range []int{PushSize + 300 + i%7, 1} {
				to, n, p := i%67, PushSize+i, start
				got, want := slices.Clone(pattern), slices.Clone(pattern)
				copy(want[to:][:n], want[from:])
				if !p.TryCopy(got[to:][:n], got[from:][:n], i%2 == 0) || !bytes.Equal(got, want) {
					t.Fatalf("%+v: %d bytes from %d to %d differ", start, n, from, to)
				}
			}
		}
	}
}

func TestPusherBypassesOnlyWhenThatIsMuchFaster(t *testing.T) {
	for _, c := range []struct {
		costs []int64
		want  bool
	}{{[]int64{90, 110, 150}, false}, {[]int64{90, 5000, 90}, false}, {[]int64{300, 90, 300}, true}} {
		p := Pusher{bypassCost: 100}
		for _, cost := range c.costs {
			p.vote(cost)
		}
		if p.bypass != c.want {
			t.Errorf("after costs %v against 100, bypass is %v", c.costs, p.bypass)
		}
	}
}
