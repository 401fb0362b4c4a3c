// Package faults makes any link lose, repeat, reorder, delay and corrupt the
// packets that are sent on it, and takes it down. It has no goroutine, and the
// same seed gives the same packets of a path the same fate.
package faults

import "time"

// Config says what goes wrong. The zero value is a sound link.
type Config struct {
	// The chance of each fault, for each packet sent, from 0 to 1. A reordered
	// packet is overtaken by up to three others, or else is a little late. A
	// corrupted one arrives and fails its ICRC.
	Drop, Duplicate, Reorder, Corrupt float64
	// Delay is added to the journey of every packet sent.
	Delay time.Duration
	// Down cuts the link in both directions. DownAfter, if positive, does so that
	// long after the Config takes effect.
	Down      bool
	DownAfter time.Duration
	Seed      uint64
}

// harmless reports whether a link that is up leaves every packet alone.
func (c *Config) harmless() bool {
	return c.Drop <= 0 && c.Duplicate <= 0 && c.Reorder <= 0 && c.Corrupt <= 0 && c.Delay <= 0
}
