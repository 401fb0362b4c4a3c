// Package fence catches assembly that strays outside its buffers.
package fence

import "testing"

// Bytes returns at least n zeroed bytes that last until the test ends. On Linux,
// touching the byte before or after them is a fault.
func Bytes(t testing.TB, n int) []byte { return allocate(t, n) }
