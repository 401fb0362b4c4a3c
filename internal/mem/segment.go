package mem

import "sync"

// A Segment is zeroed memory outside the Go heap that other processes may map.
type Segment struct {
	Bytes []byte
	// FD is the sealed memfd behind Bytes, or -1 if the memory cannot be shared.
	FD int

	mu      sync.Mutex
	holders map[Holder]struct{}
}

// A Holder is a peer that has been given a segment.
type Holder interface {
	// Revoke stops the peer's access.
	Revoke()
	// Forget tells the peer to unmap the segment.
	Forget(*Segment)
}

// AddHolder records h, and reports whether it is new.
func (s *Segment) AddHolder(h Holder) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, ok := s.holders[h]; ok {
		return false
	}
	if s.holders == nil {
		s.holders = map[Holder]struct{}{}
	}
	s.holders[h] = struct{}{}
	return true
}

// RemoveHolder forgets a peer that is gone.
func (s *Segment) RemoveHolder(h Holder) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.holders, h)
}

func (s *Segment) eachHolder(f func(Holder)) {
	s.mu.Lock()
	holders := make([]Holder, 0, len(s.holders))
	for h := range s.holders {
		holders = append(holders, h)
	}
	s.mu.Unlock()
	for _, h := range holders {
		f(h)
	}
}

// Revoke stops every holder's access.
func (s *Segment) Revoke() { s.eachHolder(Holder.Revoke) }

// Close revokes the segment and frees it.
func (s *Segment) Close() {
	s.Revoke()
	s.eachHolder(func(h Holder) { h.Forget(s) })
	s.free()
}
