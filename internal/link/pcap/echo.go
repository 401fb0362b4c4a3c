package pcap

import (
	"hash/maphash"
	"net/netip"
	"sync"
)

// generation is how many packets an echoes remembers at least.
const generation = 1 << 14

var seed = maphash.MakeSeed()

// echoes recognises the packets that a device has sent to itself over a network.
// Their address cannot, since other processes may have it too.
type echoes struct {
	mu sync.Mutex
	// Packets for those processes never come back, and go with the old map.
	recent, old map[echo]int
}

type echo struct {
	from netip.Addr
	hash uint64
}

func echoOf(from netip.Addr, pkt []byte) echo {
	return echo{from.WithZone(""), maphash.Bytes(seed, pkt)}
}

func (e *echoes) expect(from netip.Addr, pkt []byte) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.recent == nil || len(e.recent) == generation {
		e.recent, e.old = map[echo]int{}, e.recent
	}
	e.recent[echoOf(from, pkt)]++
}

// match reports whether pkt was expected, and then expects it once less.
func (e *echoes) match(from netip.Addr, pkt []byte) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(e.recent)+len(e.old) == 0 {
		return false
	}
	k := echoOf(from, pkt)
	for _, m := range [...]map[echo]int{e.old, e.recent} {
		if m[k] > 0 {
			if m[k]--; m[k] == 0 {
				delete(m, k)
			}
			return true
		}
	}
	return false
}
