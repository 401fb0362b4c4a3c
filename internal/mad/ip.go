package mad

import (
	"encoding/binary"
	"errors"
	"net/netip"
)

// The port spaces, with the values of enum rdma_port_space.
const (
	SpaceIPoIB = 0x0002
	SpaceTCP   = 0x0106
	SpaceUDP   = 0x0111
	SpaceIB    = 0x013f
)

// IPHeaderSize is how much of a request's private data the IPHeader takes.
const IPHeaderSize = 36

// ErrNotIP is the error for a request that is not addressed by IP and port.
var ErrNotIP = errors.New("request has no IP addressing")

// A Service is what a request asks for. It converts to link.Service.
type Service struct {
	Space uint16
	Addr  netip.AddrPort
}

// ID returns the service ID.
func (s Service) ID() uint64 { return uint64(s.Space)<<16 | uint64(s.Addr.Port()) }

// An IPHeader names the two ends of a request. The service ID has the other port.
type IPHeader struct {
	From netip.AddrPort
	To   netip.Addr
}

// Append adds the header to b. Both addresses must be of one family.
func (h IPHeader) Append(b []byte) []byte {
	from, to, version := h.From.Addr().As16(), h.To.As16(), byte(6)
	if h.To.Is4() {
		clear(from[:12])
		clear(to[:12])
		version = 4
	}
	b = binary.BigEndian.AppendUint16(append(b, 0, version<<4), h.From.Port())
	return append(append(b, from[:]...), to[:]...)
}

// Request takes a parsed REQ or SIDR request apart: the service that it wants,
// who asks, and the private data that is the program's own.
func (m *Message) Request() (s Service, from netip.AddrPort, data []byte, err error) {
	d := m.Data
	if m.Kind != REQ && m.Kind != SIDRREQ || m.ServiceID>>32 != 0 || len(d) < IPHeaderSize || d[0] != 0 {
		return s, from, nil, ErrNotIP
	}
	var src, dst netip.Addr
	switch d[1] >> 4 {
	case 4:
		src, dst = netip.AddrFrom4([4]byte(d[16:])), netip.AddrFrom4([4]byte(d[32:]))
	case 6:
		src, dst = netip.AddrFrom16([16]byte(d[4:])).Unmap(), netip.AddrFrom16([16]byte(d[20:])).Unmap()
	default:
		return s, from, nil, ErrNotIP
	}
	s = Service{Space: uint16(m.ServiceID >> 16), Addr: netip.AddrPortFrom(dst, uint16(m.ServiceID))}
	return s, netip.AddrPortFrom(src, binary.BigEndian.Uint16(d[2:])), d[IPHeaderSize:], nil
}

// Owner says whom a datagram is for, given the payload of a packet to QP 1. A
// request is for the listener of s, and commID is then the sender's. Any other
// message is for the holder of commID; that is zero in the REJ of a dialer that
// gave up before it heard anything. If ok is false, the datagram is nobody's.
func Owner(payload []byte) (s Service, commID uint32, isRequest, ok bool) {
	var m Message
	if m.Parse(payload) != nil {
		return s, 0, false, false
	}
	if m.Kind != REQ && m.Kind != SIDRREQ {
		return s, m.RemoteID, false, true
	}
	s, _, _, err := m.Request()
	return s, m.LocalID, true, err == nil
}
