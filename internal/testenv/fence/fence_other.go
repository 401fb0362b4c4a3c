//go:build !linux

package fence

import "testing"

func allocate(_ testing.TB, n int) []byte { return make([]byte, n) }
