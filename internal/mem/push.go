package mem

import "time"

// A Pusher copies into memory that another processor will read.
//
// If the two share a cache, ordinary stores are fastest. If not, each must first
// take its line back from the reader, and stores that go past the cache are over
// twice as fast. Nothing says which is so, and under a hypervisor it changes from
// second to second, so a Pusher times a few of its copies. The zero value is ready.
type Pusher struct {
	// pushed counts the bytes of the present round: a warm-up, a vote, and then
	// the rest, which goes the way that won.
	pushed int
	rounds uint32
	votes  int32
	bypass bool
	// bypassCost is the least that a copy past the cache has taken, in ns per MiB.
	bypassCost int64
}

// PushSize is the least that is worth a Pusher.
const PushSize = 8 << 10

const (
	warmUpEnd = 2 << 20
	voteEnd   = warmUpEnd + 512<<10
	// A round is longer while bypassing, since its first part is then the slow one.
	cachedRound = 16 << 20
	bypassRound = 64 << 20
)

// TryCopy is Copy under a Guard of its own, and reports whether it met no fault.
func (p *Pusher) TryCopy(dst, src []byte, inOrder bool) (ok bool) {
	var faulted bool
	defer Recover(Guard(), &faulted)
	p.Copy(dst, src, inOrder)
	return true
}

// Copy copies between slices of one length, as CopyInOrder does if inOrder is set.
func (p *Pusher) Copy(dst, src []byte, inOrder bool) {
	n := len(src)
	if inOrder {
		n = leadingPart(dst, src)
	}
	p.copy(dst[:n], src[:n])
	StoreFence()
	Copy(dst[n:], src[n:])
}

func (p *Pusher) copy(dst, src []byte) {
	if len(src) < PushSize/2 {
		Copy(dst, src)
		return
	}
	at := p.pushed
	p.pushed += len(src)
	switch {
	case at < warmUpEnd:
		Copy(dst, src)
	case at < voteEnd:
		start := time.Now()
		Copy(dst, src)
		p.vote(costSince(start, len(src)))
	default:
		p.finishRound(dst, src)
	}
}

func costSince(start time.Time, n int) int64 { return int64(time.Since(start)) << 20 / int64(n) }

func (p *Pusher) vote(cost int64) {
	if p.bypassCost != 0 && cost > 2*p.bypassCost {
		p.votes++
	} else {
		p.votes--
	}
	p.bypass = p.votes > 0
}

func (p *Pusher) finishRound(dst, src []byte) {
	ends := p.pushed >= bypassRound || !p.bypass && p.pushed >= cachedRound
	// A trial throws the target out of the cache, so after the first few they are rare.
	switch trial := ends && (p.rounds < 4 || p.rounds%32 == 0); {
	case trial:
		start := time.Now()
		copyBypassing(dst, src)
		if cost := costSince(start, len(src)); p.bypassCost == 0 || cost < p.bypassCost {
			p.bypassCost = cost
		}
	case p.bypass:
		copyBypassing(dst, src)
	default:
		Copy(dst, src)
	}
	if ends {
		p.pushed, p.votes, p.rounds = 0, 0, p.rounds+1
	}
}

func copyBypassing(dst, src []byte) {
	n := movePastCache(dst, src)
	Copy(dst[n:], src[n:])
}
