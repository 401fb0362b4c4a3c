//go:build !linux

package shm

func mapRing(int) (*ring, error) { return new(ring), nil }

func retireRing(*ring) {}
