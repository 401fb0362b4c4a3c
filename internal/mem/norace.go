//go:build !race

package mem

// Race says that the race detector is on.
const Race = false

// Unwatched returns b, or under the race detector a private copy made by Copy,
// for code that the detector watches to work on.
func Unwatched(b []byte) []byte { return b }
