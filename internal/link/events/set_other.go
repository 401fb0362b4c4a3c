//go:build !linux

package events

import "time"

// A Set has no descriptors off Linux.
type Set struct{ nudged chan struct{} }

// New returns an empty set.
func New() (*Set, error) { return &Set{nudged: make(chan struct{}, 1)}, nil }

// Wait blocks until the deadline, which is never if it is zero, or a Nudge.
func (s *Set) Wait(deadline time.Time) {
	var expired <-chan time.Time
	if !deadline.IsZero() {
		timer := time.NewTimer(time.Until(deadline))
		defer timer.Stop()
		expired = timer.C
	}
	select {
	case <-s.nudged:
	case <-expired:
	}
}

// Nudge ends the current Wait, or the next one.
func (s *Set) Nudge() {
	select {
	case s.nudged <- struct{}{}:
	default:
	}
}

// Close has nothing to release.
func (s *Set) Close() {}
