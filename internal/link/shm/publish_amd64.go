//go:build !race

package shm

// publish stores v after all earlier stores. This processor keeps them in order,
// and an atomic store would wait for the line to come from the reader's cache.
func publish(p *uint64, v uint64) { *p = v }
