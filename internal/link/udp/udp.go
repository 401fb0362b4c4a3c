// Package udp carries RoCEv2 packets over unprivileged UDP sockets.
//
// The ICRC covers the IPv4 ID, which a socket can neither set nor see. But an
// unconnected socket with IP_PMTUDISC_DO sends ID 0, and numbers the segments
// of a UDP_SEGMENT (GSO) send 0, 1, 2 and so on; and a receiver can solve for it.
//
// A Socket has no goroutine and never blocks. Its owner calls Poll: in a loop,
// or whenever FD is readable, has an error, or, while Stalled, is writable.
package udp

import (
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/link"
)

// Config describes a socket.
type Config struct {
	// Addr is the local address. A link-local one needs a zone or Interface.
	Addr netip.Addr
	// Interface names the interface that has Addr. If empty, it is looked up.
	Interface string
	// Wake, if set, is called when Stalled changes or a sender leaves work for
	// Poll. It must not block, send or poll.
	Wake func()
	// NoGSO and NoGRO act as if the kernel had refused these offloads.
	NoGSO, NoGRO bool
}

// A Receiver takes what a socket receives. A link.Handler is one; to inspect or
// divert packets, pass something that stands before it. Deliver may rearrange
// the slice that it is given. No address has a zone but that of Config.Addr.
type Receiver interface {
	Deliver(from *link.Source, packets [][]byte)
	Dropped(cause link.Drop, n int)
	Unreachable(remote netip.Addr)
}
