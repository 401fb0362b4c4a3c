package verbena

import (
	"cmp"
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// An Endpoint is what one side of a connection must know about the other. Two
// programs that have their own way to talk swap Endpoints and call [QP.Connect].
type Endpoint struct {
	GID       netip.Addr `json:"gid"`
	LID       uint16     `json:"lid"`
	QPN       uint32     `json:"qpn"`
	PSN       uint32     `json:"psn"`        // the first that it will send
	MTU       int        `json:"mtu"`        // the smaller side's is used
	ReadDepth int        `json:"read_depth"` // the smaller side's is used
}

// Retry says how long an RC QP perseveres. A zero field is the default, and a
// negative count means none. By default a silent peer is given about four
// seconds, and one that has no receive posted is waited for without end.
type Retry struct {
	Timeout time.Duration // the wait for an acknowledgement; 537 ms by default
	Count   int           // resends after a timeout; 7 by default, and at most

	// RNRCount, up to 6, limits resends to a peer that has no receive posted.
	// Dial and Accept pass it to the peer, so it governs the sends to this side.
	RNRCount int
	// RNRDelay is the wait that this side asks for when it has no receive posted.
	RNRDelay time.Duration
}

const (
	defaultTimeout   = 4096 << 17 * time.Nanosecond
	defaultRNRDelay  = 160 * time.Microsecond
	defaultReadDepth = 16
	maxRetries       = 7
)

// settle fills in the defaults and checks the rest.
func (r Retry) settle() (Retry, error) {
	r = Retry{
		Timeout: cmp.Or(r.Timeout, defaultTimeout), Count: sizeOr(r.Count, maxRetries),
		RNRCount: sizeOr(r.RNRCount, maxRetries), RNRDelay: cmp.Or(r.RNRDelay, defaultRNRDelay),
	}
	if _, ok := timeoutCode(r.Timeout); !ok {
		return r, driver.Invalid("Retry.Timeout is %v, which is out of range", r.Timeout)
	}
	if _, ok := rnrCode(r.RNRDelay); !ok {
		return r, driver.Invalid("Retry.RNRDelay is %v, which is out of range", r.RNRDelay)
	}
	return r, cmp.Or(
		driver.CheckLimit("the largest Retry.Count", maxRetries, r.Count),
		driver.CheckLimit("the largest Retry.RNRCount", maxRetries, r.RNRCount))
}

// Endpoint describes the QP at one of its device's addresses, with a new random
// PSN. The zero address picks the one that most peers can reach.
func (qp *QP) Endpoint(local netip.Addr) (Endpoint, error) {
	dev := qp.pd.dev
	port, gid, err := dev.findPort(local)
	if err != nil {
		return Endpoint{}, wrap("endpoint", err)
	}
	attrs, err := dev.Port(port)
	if err != nil {
		return Endpoint{}, err
	}
	return Endpoint{
		GID: gid.Addr, LID: attrs.LID, QPN: qp.Num(), PSN: randomPSN(),
		MTU: attrs.MTU, ReadDepth: min(defaultReadDepth, dev.attrs.Limits.ReadDepth),
	}, nil
}

func randomPSN() uint32 { return rand.Uint32N(1 << 24) }

// Connect takes an RC or UC QP from StateReset or StateInit to StateRTS. local
// is the Endpoint that the peer was given, and remote the peer's.
func (qp *QP) Connect(local, remote Endpoint, retry Retry) error {
	return wrap("connect", qp.connect(local, remote, retry))
}

func (qp *QP) connect(local, remote Endpoint, retry Retry) error {
	retry, err := retry.settle()
	switch {
	case err != nil:
		return err
	case qp.typ == UD:
		return driver.Invalid("a UD QP has no peer: use Activate")
	case local.QPN != qp.Num():
		return driver.Invalid("the local Endpoint is of QP %#x, not of this one, %#x", local.QPN, qp.Num())
	}
	port, _, err := qp.pd.dev.findPort(local.GID)
	if err != nil {
		return err
	}
	rtr := QPChange{
		Address: &Address{GID: remote.GID, LID: remote.LID, Source: local.GID, Port: port},
		PathMTU: new(min(local.MTU, remote.MTU)), DestQPN: &remote.QPN, RecvPSN: &remote.PSN,
	}
	rts := QPChange{SendPSN: &local.PSN}
	if qp.typ == RC {
		depth := min(local.ReadDepth, remote.ReadDepth)
		rtr.ResponderDepth, rtr.MinRNRTimer = &depth, &retry.RNRDelay
		rts.ReadDepth, rts.Timeout, rts.RetryCount, rts.RNRRetry = &depth, &retry.Timeout, &retry.Count, &retry.RNRCount
	}
	return qp.bringUp(qp.initChange(port), rtr, rts)
}

// initChange allows every remote operation: the regions' rights decide.
func (qp *QP) initChange(port int) QPChange {
	access := RemoteWrite | RemoteRead
	if qp.pd.dev.attrs.Features.Atomics {
		access |= RemoteAtomic
	}
	return QPChange{Port: &port, PKeyIndex: new(0), Access: &access}
}

// bringUp leaves alone the attributes of a QP that its user has moved to StateInit.
func (qp *QP) bringUp(initial, rtr, rts QPChange) error {
	attrs, err := qp.drv.Query()
	if err == nil && attrs.State != driver.StateInit {
		err = qp.modify(StateInit, initial)
	}
	if err == nil {
		err = qp.modify(StateRTR, rtr)
	}
	if err == nil {
		err = qp.modify(StateRTS, rts)
	}
	return err
}

// EndpointSize is the length of a marshalled [Endpoint].
const EndpointSize = 30

const endpointVersion = 1

// AppendBinary appends e in a format that will not change: the version byte 1,
// the 16 bytes of GID, then LID (2 bytes), QPN (4), PSN (4), MTU (2) and ReadDepth (1), big-endian.
func (e Endpoint) AppendBinary(b []byte) ([]byte, error) {
	if e.MTU != int(uint16(e.MTU)) || e.ReadDepth != int(uint8(e.ReadDepth)) {
		return b, wrap("marshal Endpoint", driver.Invalid("MTU %d or ReadDepth %d is out of range", e.MTU, e.ReadDepth))
	}
	gid := driverGID(e.GID)
	b = append(append(b, endpointVersion), gid[:]...)
	b = binary.BigEndian.AppendUint16(b, e.LID)
	b = binary.BigEndian.AppendUint32(b, e.QPN)
	b = binary.BigEndian.AppendUint32(b, e.PSN)
	b = binary.BigEndian.AppendUint16(b, uint16(e.MTU))
	return append(b, byte(e.ReadDepth)), nil
}

// MarshalBinary returns what AppendBinary appends.
func (e Endpoint) MarshalBinary() ([]byte, error) {
	return e.AppendBinary(make([]byte, 0, EndpointSize))
}

// UnmarshalBinary reads a marshalled Endpoint. Zeros may follow it.
func (e *Endpoint) UnmarshalBinary(b []byte) error {
	if err := checkMarshalled(b, endpointVersion, EndpointSize); err != nil {
		return wrap("unmarshal Endpoint", err)
	}
	*e = Endpoint{
		GID: publicGID(driver.GID(b[1:])), LID: binary.BigEndian.Uint16(b[17:]),
		QPN: binary.BigEndian.Uint32(b[19:]), PSN: binary.BigEndian.Uint32(b[23:]),
		MTU: int(binary.BigEndian.Uint16(b[27:])), ReadDepth: int(b[29]),
	}
	return nil
}
