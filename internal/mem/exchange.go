//go:build !race || !(amd64 || arm64)

package mem

import "sync/atomic"

// exchange stores swap in *word if that equals compare, and returns its old value.
func exchange(word *uint64, compare, swap uint64) (old uint64) {
	for {
		if old = atomic.LoadUint64(word); old != compare || atomic.CompareAndSwapUint64(word, compare, swap) {
			return old
		}
	}
}

func fetchAdd(word *uint64, add uint64) (old uint64) { return atomic.AddUint64(word, add) - add }
