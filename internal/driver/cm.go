package driver

import (
	"context"
	"net/netip"
)

// Room for private data in the connection manager's messages.
const (
	MaxConnectData = 56
	MaxAcceptData  = 196
	MaxRejectData  = 148
	MaxResolveData = 180
	MaxServiceData = 136
)

// A Connector is a device's connection manager.
type Connector interface {
	// Dial connects qp, an RC QP in StateInit, and leaves it in StateRTS.
	Dial(ctx context.Context, to netip.AddrPort, qp QP, p ConnParams) (Conn, error)
	// Listen takes connection requests. An unspecified address means all of
	// the device's, and port 0 a free one.
	Listen(at netip.AddrPort, backlog int) (Listener, error)
	// Resolve asks for the datagram service at an address (SIDR).
	Resolve(ctx context.Context, to netip.AddrPort, data []byte) (Service, error)
	// Announce answers Resolve with a UD QP until it is closed.
	Announce(at netip.AddrPort, qpn, qkey uint32, data []byte) (Announcement, error)
	// Join makes the traffic of a multicast group reach the port that has the
	// local address, or any port if that is invalid. The caller attaches its QPs.
	Join(ctx context.Context, local, group netip.Addr) (Membership, error)
}

// ConnParams are one side's wishes for a connection. The driver applies no defaults.
type ConnParams struct {
	Data                      []byte
	ReadDepth, ResponderDepth uint8
	RetryCount, RNRRetry      uint8
	// Timeout is as in QPAttrs, except that 0 leaves the choice to the device.
	Timeout uint8
}

// A Listener receives connection requests.
type Listener interface {
	Next(ctx context.Context) (ConnRequest, error)
	Addr() netip.AddrPort
	// Close rejects the requests that Next has not returned.
	Close() error
}

// A ConnRequest waits for exactly one of Accept and Reject.
type ConnRequest interface {
	// Params are the dialer's. The wire pads Data with zeros.
	Params() ConnParams
	LocalAddr() netip.AddrPort
	RemoteAddr() netip.AddrPort
	// Accept connects qp, an RC QP in StateInit, and returns once it is established.
	Accept(ctx context.Context, qp QP, p ConnParams) (Conn, error)
	Reject(data []byte) error
}

// A Conn is an established connection.
type Conn interface {
	LocalAddr() netip.AddrPort
	RemoteAddr() netip.AddrPort
	// Data is the private data that the peer sent, padded with zeros.
	Data() []byte
	// OnEnd sets a function that is called once, without device locks, after the
	// peer ended the connection and the QP moved to StateError: with
	// ErrDisconnected if it said so, and with ErrPeerLost if it vanished. If that
	// has happened already, it is called at once.
	OnEnd(func(error))
	// Close moves the QP to StateError and tells the peer. It does not wait.
	Close() error
}

// A Service is a resolved datagram service.
type Service struct {
	Address   Address
	QPN, QKey uint32
	Data      []byte
}

// An Announcement is a datagram service that peers can resolve.
type Announcement interface {
	Addr() netip.AddrPort
	Close() error
}

// A Membership is a joined multicast group.
type Membership interface {
	// Group gives the address to send to, whose GID and LID are also those to attach.
	Group() Service
	Close() error
}
