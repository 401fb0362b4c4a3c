//go:build !linux

package mem

// Map returns n zeroed bytes. Off Linux they come from the Go heap.
func Map(n int) ([]byte, error) { return make([]byte, n), nil }

// Unmap leaves the result of Map to the collector.
func Unmap([]byte) {}

// NewSegment allocates n bytes, which cannot be shared off Linux.
func NewSegment(n int, _ bool) (*Segment, error) {
	return &Segment{Bytes: make([]byte, n), FD: -1}, nil
}

func (s *Segment) free() { s.Bytes = nil }

// Probe has no means to check memory off Linux.
func Probe([]byte, bool) error { return nil }

// Yield does nothing off Linux.
func Yield() {}
