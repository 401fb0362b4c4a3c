// Package events lets one goroutine wait in Go's poller for any number of
// descriptors, a deadline and a nudge.
package events
