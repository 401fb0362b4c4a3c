package verbena

import (
	"math"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/roce"
)

// QPAttrs are a QP's state and attributes.
type QPAttrs struct {
	State    QPState
	Draining bool // in StateSQD, requests are still in flight

	Access    Access // the remote operations that the QP allows at all
	Port      int
	PKeyIndex int
	QKey      uint32 // what a datagram must carry to be received

	Address          Address // the peer's port
	DestQPN          uint32  // the peer's QP
	PathMTU          int     // 256, 512, 1024, 2048 or 4096
	SendPSN, RecvPSN uint32  // packet sequence numbers, of 24 bits

	ReadDepth      int // reads and atomics that this QP has in flight
	ResponderDepth int // those that it takes from the peer

	Timeout     time.Duration // the wait for an acknowledgement, rounded up to 4.096 µs × 2ⁿ; 0 is for ever
	RetryCount  int           // resends after a timeout or a loss, up to 7
	RNRRetry    int           // resends to a peer with no receive posted; 7 is for ever
	MinRNRTimer time.Duration // the wait that this QP asks for when it has no receive posted
}

// A QPChange holds the attributes that [QP.Modify] is to set; see [QPAttrs] for
// their meaning. Fields left nil stay as they are:
//
//	qp.Modify(StateInit, QPChange{Port: new(1), PKeyIndex: new(0), Access: new(RemoteWrite)})
type QPChange struct {
	Access    *Access
	Port      *int
	PKeyIndex *int
	QKey      *uint32

	Address          *Address
	DestQPN          *uint32
	PathMTU          *int
	SendPSN, RecvPSN *uint32

	ReadDepth, ResponderDepth *int

	Timeout              *time.Duration
	RetryCount, RNRRetry *int
	MinRNRTimer          *time.Duration

	// NotifyDrained, on the way to StateSQD, asks for EventSQDrained.
	NotifyDrained bool
}

// Modify moves the QP to a state, which may be its present one, by the rules of
// the verbs. A refusal names the attributes that are missing or not allowed,
// and changes nothing. Moving to StateError flushes all work, and moving to
// StateReset discards it so that the QP can be connected again.
func (qp *QP) Modify(to QPState, c QPChange) error { return wrap("modify QP", qp.modify(to, c)) }

func (qp *QP) modify(to QPState, c QPChange) error {
	b := changeBuilder{attrs: driver.QPAttrs{State: driver.QPState(to), NotifyDrained: c.NotifyDrained}, mask: driver.MaskState}
	a := &b.attrs
	if c.NotifyDrained {
		b.mask |= driver.MaskNotifyDrained
	}
	setNumber(&b, driver.MaskAccess, &a.Access, c.Access)
	setNumber(&b, driver.MaskPort, &a.Port, c.Port)
	setNumber(&b, driver.MaskPKeyIndex, &a.PKeyIndex, c.PKeyIndex)
	setNumber(&b, driver.MaskQKey, &a.QKey, c.QKey)
	setNumber(&b, driver.MaskDestQPN, &a.DestQPN, c.DestQPN)
	setNumber(&b, driver.MaskPathMTU, &a.PathMTU, c.PathMTU)
	setNumber(&b, driver.MaskSendPSN, &a.SendPSN, c.SendPSN)
	setNumber(&b, driver.MaskRecvPSN, &a.RecvPSN, c.RecvPSN)
	setNumber(&b, driver.MaskReadDepth, &a.ReadDepth, c.ReadDepth)
	setNumber(&b, driver.MaskResponderDepth, &a.ResponderDepth, c.ResponderDepth)
	setNumber(&b, driver.MaskRetryCount, &a.RetryCount, c.RetryCount)
	setNumber(&b, driver.MaskRNRRetry, &a.RNRRetry, c.RNRRetry)
	b.setDuration(driver.MaskTimeout, &a.Timeout, c.Timeout, timeoutCode)
	b.setDuration(driver.MaskMinRNRTimer, &a.MinRNRTimer, c.MinRNRTimer, rnrCode)
	if c.Address != nil && b.err == nil {
		b.mask |= driver.MaskAddress
		a.Address, b.err = qp.pd.dev.driverAddress(*c.Address)
	}
	if b.err != nil {
		return b.err
	}
	return qp.drv.Modify(a, b.mask)
}

type changeBuilder struct {
	attrs driver.QPAttrs
	mask  driver.QPMask
	err   error
}

func setNumber[To ~uint8 | ~uint16 | ~uint32 | ~int, From ~uint32 | ~int](b *changeBuilder, attr driver.QPMask, to *To, from *From) {
	if from == nil {
		return
	}
	b.mask |= attr
	if *to = To(*from); From(*to) != *from {
		b.err = driver.Invalid("%v is %d, which is out of range", attr, *from)
	}
}

func (b *changeBuilder) setDuration(attr driver.QPMask, to *uint8, from *time.Duration, encode func(time.Duration) (uint8, bool)) {
	if from == nil {
		return
	}
	b.mask |= attr
	var ok bool
	if *to, ok = encode(*from); !ok {
		b.err = driver.Invalid("%v is %v, which is out of range", attr, *from)
	}
}

func timeoutCode(d time.Duration) (code uint8, ok bool) {
	if d == 0 {
		return 0, true
	}
	return roundUp(d, roce.AckTimeout)
}

func rnrCode(d time.Duration) (code uint8, ok bool) { return roundUp(d, roce.RNRDelay) }

// roundUp returns the five-bit code of the shortest wait that is at least d.
func roundUp(d time.Duration, decode func(uint8) time.Duration) (code uint8, ok bool) {
	best := time.Duration(math.MaxInt64)
	for c := range uint8(32) {
		if wait := decode(c); wait >= d && wait > 0 && wait < best {
			best, code, ok = wait, c, true
		}
	}
	return code, ok && d >= 0
}

// Query returns the QP's state and attributes.
func (qp *QP) Query() (QPAttrs, error) {
	a, err := qp.drv.Query()
	if err != nil {
		return QPAttrs{}, wrap("query QP", err)
	}
	attrs := QPAttrs{
		State: QPState(a.State), Draining: a.Draining,
		Access: Access(a.Access), Port: int(a.Port), PKeyIndex: int(a.PKeyIndex), QKey: a.QKey,
		Address: qp.pd.dev.publicAddress(a.Address), DestQPN: a.DestQPN, PathMTU: a.PathMTU,
		SendPSN: a.SendPSN, RecvPSN: a.RecvPSN,
		ReadDepth: int(a.ReadDepth), ResponderDepth: int(a.ResponderDepth),
		RetryCount: int(a.RetryCount), RNRRetry: int(a.RNRRetry), MinRNRTimer: roce.RNRDelay(a.MinRNRTimer),
	}
	if a.Timeout != 0 {
		attrs.Timeout = roce.AckTimeout(a.Timeout)
	}
	return attrs, nil
}
