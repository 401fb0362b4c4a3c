package soft

import (
	"time"

	"github.com/verbena-rdma/verbena/internal/roce"
)

// maxInFlight keeps every unacknowledged PSN within half the circle.
const maxInFlight = 1 << 23

// The window's bounds in bytes. A receiver's socket has 208 KiB by default, and
// the kernel charges about twice a packet's size for one that arrives alone.
const (
	firstWindow = 16 << 10
	safeWindow  = 96 << 10 // reached quickly; beyond it the window creeps
	maxWindow   = 1 << 20
	minPackets  = 4
)

// A window limits the packets in flight on a lossy link: it grows while they
// arrive, and shrinks on loss or congestion. Its zero value sets no limit.
type window struct {
	size, threshold, max uint32
	// ceiling is the size at which packets were last lost.
	ceiling uint32
	acked   uint32 // since size last grew

	// After a cut, signs of congestion are ignored until the packets then in
	// flight have been acknowledged.
	calm uint32

	rtt      time.Duration // smoothed; zero before the first sample
	timing   bool
	timedPSN roce.PSN
	timedAt  time.Duration
}

// packetsFor converts bytes of window to packets. Small ones cost a receiver as much as those of 1 KiB.
func packetsFor(bytes, mtu uint32) uint32 { return max(bytes/max(mtu, 1024), minPackets) }

// freeResponses is how many responses to a read request may be sent without credit.
func freeResponses(mtu uint32) uint32 { return packetsFor(64<<10, mtu) }

func (w *window) open(mtu uint32) {
	*w = window{size: packetsFor(firstWindow, mtu), threshold: packetsFor(safeWindow, mtu), max: packetsFor(maxWindow, mtu)}
}

func (w *window) limit() uint32 {
	if w.size == 0 {
		return maxInFlight
	}
	return w.size
}

// grow accounts for n packets that arrived, of so many in flight.
func (w *window) grow(n, inFlight uint32) {
	w.calm -= min(w.calm, n)
	if w.size == 0 || w.calm > 0 || inFlight < w.size/2 {
		return // a window that is not used proves nothing
	}
	if w.size < w.threshold {
		w.size = min(w.size+n, w.threshold)
		return
	}
	// Near the size that failed, probe slowly: go-back-N pays a window for each loss.
	cost := w.size
	if gap := int(w.ceiling) - int(w.size); gap >= -int(w.ceiling/8) && gap <= int(w.ceiling/8) {
		cost *= 32
	}
	for w.acked += n; w.acked >= cost && w.size < w.max; w.acked -= cost {
		w.size++
	}
	w.acked %= cost
}

// cut shrinks the window after a loss or a congestion notice, once per round trip.
func (w *window) cut(inFlight uint32) {
	if w.size == 0 || w.calm > 0 {
		return
	}
	w.ceiling, w.calm, w.acked = w.size, max(min(inFlight, w.size), 1), 0
	w.size = max(w.size*3/4, minPackets)
	w.threshold = w.size
}

// collapse starts the window again after a timeout.
func (w *window) collapse() {
	if w.size != 0 {
		w.threshold, w.size, w.calm = max(w.size*3/4, w.threshold/2, minPackets), minPackets, 0
	}
}

func (w *window) startTiming(psn roce.PSN, now time.Duration) {
	w.timing, w.timedPSN, w.timedAt = true, psn, now
}

func (w *window) endTiming(now time.Duration) {
	sample := max(now-w.timedAt, 1)
	if w.timing = false; w.rtt == 0 {
		w.rtt = sample
	}
	w.rtt += (sample - w.rtt) / 8
}
