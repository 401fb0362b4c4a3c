//go:build !amd64

package mem

import "sync/atomic"

var fence atomic.Uint32

// StoreFence orders earlier stores before later ones.
func StoreFence() { fence.Add(1) }
