package mem

import _ "unsafe" // for linkname

//go:linkname procPin runtime.procPin
func procPin() int

//go:linkname procUnpin runtime.procUnpin
func procUnpin()

// Processor returns the number of the scheduler's processor that runs the
// caller. It may be stale at once, so it serves only to pick a cache.
func Processor() int {
	n := procPin()
	procUnpin()
	return n
}
