package bench

import (
	"math/bits"
	"time"
)

// A histogram counts durations: exactly up to 2 µs, and then to a thousandth.
type histogram [(maxBits - precision + 1) << precision]uint64

const (
	precision = 10
	maxBits   = 42 // over an hour
)

func (h *histogram) add(d time.Duration) {
	ns := min(uint64(max(d, 0)), 1<<maxBits-1)
	shift := max(0, bits.Len64(ns)-precision-1)
	h[shift<<precision+int(ns>>shift)]++
}

func (h *histogram) merge(other *histogram) {
	for i, n := range other {
		h[i] += n
	}
}

// percentile returns the least duration that p percent of the samples do not exceed.
func (h *histogram) percentile(p uint64) time.Duration {
	var total, seen uint64
	for _, n := range h {
		total += n
	}
	for i, n := range h {
		if seen += n; seen*100 >= total*p {
			shift := max(0, i>>precision-1)
			return time.Duration(i-shift<<precision) << shift
		}
	}
	return 0
}
