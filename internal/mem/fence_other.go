//go:build !amd64

package mem

import "sync/atomic"

var fence atomic.Uint32

func storeFence() { fence.Add(1) }
