//go:build race && (amd64 || arm64)

package mem

// exchange stores swap in *word if that equals compare, and returns its old value.
// It is in assembly, unseen by the race detector for the same reason as Copy.
//
//go:noescape
func exchange(word *uint64, compare, swap uint64) (old uint64)

func fetchAdd(word *uint64, add uint64) (old uint64) {
	for {
		seen := exchange(word, old, old+add)
		if seen == old {
			return old
		}
		old = seen
	}
}
