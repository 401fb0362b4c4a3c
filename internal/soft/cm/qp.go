package cm

import (
	"cmp"
	"math/rand/v2"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mad"
)

const (
	// defaultTimeout is 0.54 s. With seven retries it outlasts a peer on a busy
	// machine, and still finds a cut link within five seconds.
	defaultTimeout = 17
	minRNRTimer    = 12 // 0.64 ms
)

func newPSN() uint32 { return rand.Uint32() & 0xffffff }

// take records the wishes that mean the same on both sides.
func (id *ID) take(p *Params) {
	if id.qp, id.qpn = p.QP, p.QPN; p.QP != nil {
		id.qpn = p.QP.Num()
	}
	id.timeout = min(cmp.Or(p.Timeout, id.timeout, defaultTimeout), 31)
}

// describe fills in what a REQ and a REP have in common. As the standard has it,
// RNRRetry is for the peer's QP: it is our receives that the peer would wait for.
func (id *ID) describe(msg *mad.Message, p *Params) {
	msg.GUID, msg.QPN, msg.PSN = id.m.cfg.GUID, id.qpn, id.psn
	msg.ReadDepth, msg.ResponderDepth, msg.RNRRetry = id.readDepth, id.responderDepth, min(p.RNRRetry, 7)
	msg.SRQ, msg.FlowControl = bit(p.SRQ), bit(p.FlowControl)
}

func (id *ID) settleDepths(read, responder uint8) {
	id.readDepth, id.responderDepth = min(id.readDepth, read), min(id.responderDepth, responder)
}

// QPAttrs returns the arguments of the Modify that takes the ID's QP to a
// state, as rdma_init_qp_attr does. For a connection, StateRTR and StateRTS need
// the peer's request or reply.
func (id *ID) QPAttrs(to driver.QPState) (driver.QPAttrs, driver.QPMask, error) {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	a, mask := driver.QPAttrs{State: to}, driver.MaskState
	known := id.remoteQPN != 0 || id.passive
	switch {
	case to < driver.StateInit || to > driver.StateRTS:
		return a, 0, driver.Invalid("the connection manager has no attributes for QP state %d", to)
	case id.typ == driver.UD && to == driver.StateInit:
		a.Port, a.QKey = 1, DatagramQKey
		mask |= driver.MaskPort | driver.MaskPKeyIndex | driver.MaskQKey
	case id.typ == driver.UD && to == driver.StateRTS:
		mask |= driver.MaskSendPSN
	case id.typ == driver.UD:
	case to == driver.StateInit:
		if a.Port = 1; known {
			a.Access = id.access()
		}
		mask |= driver.MaskPort | driver.MaskPKeyIndex | driver.MaskAccess
	case !known:
		return a, 0, driver.Invalid("the peer's QP is not known yet")
	case to == driver.StateRTR:
		a.Address, a.PathMTU, a.DestQPN, a.RecvPSN = id.route.address(), mad.MTUBytes(id.mtu), id.remoteQPN, id.psn
		mask |= driver.MaskAddress | driver.MaskPathMTU | driver.MaskDestQPN | driver.MaskRecvPSN
		if id.typ != driver.UC {
			a.ResponderDepth, a.MinRNRTimer = id.responderDepth, minRNRTimer
			mask |= driver.MaskResponderDepth | driver.MaskMinRNRTimer
		}
	default:
		a.SendPSN = id.remotePSN
		mask |= driver.MaskSendPSN
		if id.typ != driver.UC {
			a.ReadDepth, a.Timeout, a.RetryCount, a.RNRRetry = id.readDepth, id.timeout, id.retryCount, id.rnrRetry
			mask |= driver.MaskReadDepth | driver.MaskTimeout | driver.MaskRetryCount | driver.MaskRNRRetry
		}
	}
	return a, mask, nil
}

func (id *ID) access() driver.Access {
	if id.responderDepth == 0 || id.typ == driver.UC {
		return driver.RemoteWrite
	}
	return driver.RemoteAccess
}

// move takes a QP through the given states.
func (id *ID) move(qp driver.QP, states ...driver.QPState) error {
	for _, s := range states {
		attrs, mask, err := id.QPAttrs(s)
		if err == nil {
			err = qp.Modify(&attrs, mask)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// ready gives a QP the access that the connection calls for, and connects it.
func (id *ID) ready(qp driver.QP) error {
	return id.move(qp, driver.StateInit, driver.StateRTR, driver.StateRTS)
}

func breakQP(qp driver.QP) {
	_ = qp.Modify(&driver.QPAttrs{State: driver.StateError}, driver.MaskState) // fails only if it is closed
}
