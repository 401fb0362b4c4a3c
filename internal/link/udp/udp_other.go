//go:build !linux

package udp

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/link"
)

var errUnsupported = fmt.Errorf("RoCEv2 over UDP needs Linux: %w", errors.ErrUnsupported)

// A Socket exists only on Linux.
type Socket struct{}

// Open returns an error that matches errors.ErrUnsupported.
func Open(Config) (*Socket, error) { return nil, errUnsupported }

// Join returns an error that matches errors.ErrUnsupported.
func Join(Config, netip.Addr) (*Socket, error) { return nil, errUnsupported }

// Path returns an error that matches errors.ErrUnsupported.
func (*Socket) Path(netip.Addr) (link.Path, error) { return nil, errUnsupported }

// Close does nothing.
func (*Socket) Close() error { return nil }
