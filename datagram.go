package verbena

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/roce"
)

const (
	// GRHSize is the room for a network header at the start of each datagram's
	// receive buffer. The payload follows it.
	GRHSize = 40
	// DefaultQKey is the Q_Key that the RDMA connection manager gives to datagram
	// services and multicast groups.
	DefaultQKey uint32 = 0x01234567
	// MulticastQPN is the QP number in the destination of a multicast group.
	MulticastQPN uint32 = 0xffffff
)

// Activate takes a UD QP from StateReset or StateInit to StateRTS. It will
// receive the datagrams that carry qkey.
func (qp *QP) Activate(qkey uint32) error {
	if qp.typ != UD {
		return wrap("activate", driver.Invalid("a QP of type %v needs a peer: use Connect", qp.typ))
	}
	// A port that has no address yet is no reason to refuse.
	port, _, _ := qp.pd.dev.findPort(netip.Addr{})
	return wrap("activate", qp.bringUp(
		QPChange{Port: &port, PKeyIndex: new(0), QKey: &qkey}, QPChange{QKey: &qkey}, QPChange{SendPSN: new(randomPSN())}))
}

// A Destination is where a datagram goes: an address handle and a QP behind it.
// Keep it open until the requests that use it have completed.
type Destination struct {
	ah driver.AH
	// QPN and QKey are read by Post, and may be changed between posts.
	QPN, QKey uint32

	// The fields above are a driver.Destination.
	address Address
	leaf    leaf
}

// NewDestination returns the destination of the QP numbered qpn at a.
func (pd *PD) NewDestination(a Address, qpn, qkey uint32) (*Destination, error) {
	address, err := pd.dev.driverAddress(a)
	if err != nil {
		return nil, wrap("new destination", err)
	}
	d := &Destination{QPN: qpn, QKey: qkey, address: a}
	return made(d, "new destination", d.open(pd, address))
}

func (d *Destination) open(pd *PD, a driver.Address) error {
	return d.leaf.open(&pd.leaves, func() (destroy func() error, err error) {
		if d.ah, err = pd.drv.NewAH(a); err != nil {
			return nil, err
		}
		return d.ah.Close, nil
	})
}

// NewReply returns the destination of a datagram's sender, from the completion
// of the receive and the start of its buffer. qkey is the sender's.
func (pd *PD) NewReply(c Completion, buf []byte, qkey uint32) (*Destination, error) {
	a := Address{LID: c.SourceLID, ServiceLevel: c.ServiceLevel}
	if c.Status != StatusSuccess || c.Kind != KindReceive || c.Flags&HasGRH == 0 && c.SourceLID == 0 {
		return nil, wrap("new reply", driver.Invalid("the completion is not that of a datagram's receive"))
	}
	if c.Flags&HasGRH != 0 {
		from, to, ok := roce.ParseGRH(buf)
		if !ok {
			return nil, wrap("new reply", driver.Invalid("the buffer does not start with a datagram's %d-byte header", GRHSize))
		}
		// The reply leaves from the address that was written to, unless that was a group.
		a.GID = from
		if port, _, err := pd.dev.findPort(to); err == nil {
			a.Source, a.Port = to, port
		}
	}
	return pd.NewDestination(a, c.SourceQPN, qkey)
}

// Address returns the destination's address.
func (d *Destination) Address() Address { return d.address }

// Close frees the address handle. If [QP.Join] made it, the QP leaves the group.
func (d *Destination) Close() error { return wrap("close destination", d.leaf.close()) }

// An Announcement lets peers find a UD QP by host and port, with [PD.Resolve].
// The protocol is the connection manager's SIDR.
type Announcement struct {
	drv  driver.Announcement
	dev  *Device
	leaf leaf
}

// Announce tells whoever resolves address the QP's number and Q_Key, and up to
// 136 bytes of data. The address is as for [PD.Listen]. Activate the QP first.
func (qp *QP) Announce(address string, data []byte) (*Announcement, error) {
	if qp.typ != UD {
		return nil, wrap("announce", driver.Invalid("only a UD QP can be announced"))
	}
	at, err := resolve(qp.pd.closing, address)
	op := opAt("announce", address, at)
	if err != nil {
		return nil, wrap(op, err)
	}
	a := &Announcement{dev: qp.pd.dev}
	return made(a, op, a.leaf.open(&qp.ud.services, func() (destroy func() error, err error) {
		attrs, err := qp.drv.Query()
		if err != nil {
			return nil, err
		}
		if attrs.State == driver.StateReset {
			return nil, errNoQKey
		}
		if a.drv, err = qp.pd.dev.drv.Announce(at, qp.Num(), attrs.QKey, data); err != nil {
			return nil, err
		}
		return a.drv.Close, nil
	}))
}

var errNoQKey = fmt.Errorf("%w: a QP in RESET has no Q_Key yet", ErrState)

// Addr returns the announced address, as [Listener.Addr] does.
func (a *Announcement) Addr() netip.AddrPort { return a.dev.dialable(a.drv.Addr()) }

// Close ends the announcement.
func (a *Announcement) Close() error { return wrap("close announcement", a.leaf.close()) }

// Resolve finds the datagram service announced at host:port. It sends up to 180
// bytes of data, and returns the service's, padded with zeros.
func (pd *PD) Resolve(ctx context.Context, address string, data []byte) (*Destination, []byte, error) {
	var s driver.Service
	var to netip.AddrPort
	err := pd.whileOpen(ctx, func(ctx context.Context) (err error) {
		if to, err = pd.dev.resolvePeer(ctx, address); err == nil {
			s, err = pd.dev.drv.Resolve(ctx, to, data)
		}
		return err
	})
	d := &Destination{QPN: s.QPN, QKey: s.QKey, address: pd.dev.publicAddress(s.Address)}
	if err == nil {
		err = d.open(pd, s.Address)
	}
	if err != nil {
		return nil, nil, wrap(opAt("resolve", address, to), err)
	}
	return d, s.Data, nil
}
