// Package systemtest has the tests that take several real processes on the
// public API: peers that die or stop, and processes that share an address.
package systemtest
