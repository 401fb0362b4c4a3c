package soft

import (
	"cmp"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/roce"
)

// Query implements driver.QP.
func (q *QP) Query() (driver.QPAttrs, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return driver.QPAttrs{}, driver.ErrClosed
	}
	a := q.attrs
	a.SendPSN, a.RecvPSN = uint32(q.sendPSN), uint32(q.recvPSN)
	return a, nil
}

// Modify implements driver.QP. A refused change changes nothing.
func (q *QP) Modify(a *driver.QPAttrs, mask driver.QPMask) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return driver.ErrClosed
	}
	from := q.attrs.State
	if err := driver.CheckTransition(q.typ, from, a, mask); err != nil {
		return err
	}
	next := merge(q.attrs, a, mask)
	if err := q.checkAttrs(&next, mask); err != nil {
		return err
	}
	switch next.State {
	case driver.StateReset:
		q.reset()
		return nil
	case driver.StateError:
		q.enterError()
		q.settle()
		return nil
	}
	if err := q.connect(&next, mask); err != nil {
		return err
	}
	if next.Access != q.attrs.Access {
		q.shut()
	}
	q.attrs = next
	if mask&driver.MaskSendPSN != 0 {
		q.sendPSN = roce.PSN(next.SendPSN)
		if q.sender != nil {
			q.sender.restart(q)
		}
	}
	if mask&driver.MaskRecvPSN != 0 {
		q.recvPSN = roce.PSN(next.RecvPSN)
	}
	if next.State == driver.StateSQD && from == driver.StateRTS {
		q.attrs.NotifyDrained = mask&driver.MaskNotifyDrained != 0 && a.NotifyDrained
		q.attrs.Draining = true
		q.checkDrained()
	}
	q.open()
	q.settle()
	if q.pooled && q.sender != nil {
		q.watch() // what waited in SQD may have drained it
	}
	return nil
}

// merge returns old with the masked attributes of a.
func merge(old driver.QPAttrs, a *driver.QPAttrs, mask driver.QPMask) driver.QPAttrs {
	set(mask&driver.MaskState, &old.State, a.State)
	set(mask&driver.MaskAccess, &old.Access, a.Access)
	set(mask&driver.MaskPKeyIndex, &old.PKeyIndex, a.PKeyIndex)
	set(mask&driver.MaskPort, &old.Port, a.Port)
	set(mask&driver.MaskQKey, &old.QKey, a.QKey)
	set(mask&driver.MaskAddress, &old.Address, a.Address)
	set(mask&driver.MaskPathMTU, &old.PathMTU, a.PathMTU)
	set(mask&driver.MaskDestQPN, &old.DestQPN, a.DestQPN&0xffffff)
	set(mask&driver.MaskRecvPSN, &old.RecvPSN, a.RecvPSN&0xffffff)
	set(mask&driver.MaskSendPSN, &old.SendPSN, a.SendPSN&0xffffff)
	set(mask&driver.MaskReadDepth, &old.ReadDepth, a.ReadDepth)
	set(mask&driver.MaskResponderDepth, &old.ResponderDepth, a.ResponderDepth)
	set(mask&driver.MaskTimeout, &old.Timeout, a.Timeout)
	set(mask&driver.MaskRetryCount, &old.RetryCount, a.RetryCount)
	set(mask&driver.MaskRNRRetry, &old.RNRRetry, a.RNRRetry)
	set(mask&driver.MaskMinRNRTimer, &old.MinRNRTimer, a.MinRNRTimer)
	return old
}

func set[T any](masked driver.QPMask, field *T, value T) {
	if masked != 0 {
		*field = value
	}
}

func (q *QP) checkAttrs(a *driver.QPAttrs, mask driver.QPMask) error {
	switch {
	case mask&(driver.MaskAltPath|driver.MaskPathMigState) != 0:
		return &driver.UnsupportedError{Device: q.dev.name, Feature: "alternate paths"}
	case mask&driver.MaskCaps != 0:
		return &driver.UnsupportedError{Device: q.dev.name, Feature: "resizing a QP"}
	case a.PKeyIndex != 0:
		return driver.Invalid("P_Key index %d: the table has only entry 0", a.PKeyIndex)
	case a.Port > 1:
		return checkPort(int(a.Port))
	case q.attrs.Draining && a.State != driver.StateError && a.State != driver.StateReset:
		return fmt.Errorf("%w: the send queue is still draining", driver.ErrState)
	}
	return cmp.Or(
		driver.CheckLimit("Limits.ReadDepth", limits.ReadDepth, int(a.ReadDepth)),
		driver.CheckLimit("Limits.ReadDepth", limits.ReadDepth, int(a.ResponderDepth)),
	)
}

// connect finds the path of a QP that is given an address.
func (q *QP) connect(a *driver.QPAttrs, mask driver.QPMask) error {
	d := q.dev
	if q.typ == driver.UD {
		if a.State == driver.StateRTR {
			return d.fabric.OpenDatagrams()
		}
		return nil
	}
	if mask&driver.MaskAddress == 0 {
		return nil
	}
	local, index, err := d.source(&a.Address)
	if err != nil {
		return err
	}
	remote := a.Address.GID.Addr()
	if remote.IsMulticast() {
		return driver.Invalid("a connected QP cannot have the multicast address %v", remote)
	}
	path, err := d.fabric.Route(local, remote, a.DestQPN)
	if err != nil {
		return fmt.Errorf("reaching %v: %w", remote, err)
	}
	info, mtu := path.Info(), a.PathMTU
	if !onNetwork(info.Kind) {
		mtu = info.MTU
	} else if mtu > info.MTU {
		return &driver.LimitError{Name: "the path MTU to " + remote.String(), Limit: info.MTU, Asked: mtu}
	}
	q.shut()
	if q.sender != nil {
		q.sender.grants = grants{} // they are the old peer's
	}
	q.path, q.link, q.mtu, a.Address.GIDIndex = path, info, uint32(mtu), index
	q.ownPeer = info.Kind == link.Self || onNetwork(info.Kind) && d.hasAddr(remote) && d.qps.get(a.DestQPN) != nil
	return nil
}

func onNetwork(k link.Kind) bool { return k == link.UDP || k == link.Sim }

func (q *QP) checkDrained() {
	if s := q.sender; !q.attrs.Draining || s != nil && s.tail != s.fresh {
		return
	}
	if q.attrs.Draining = false; q.attrs.NotifyDrained {
		q.dev.event(driver.EventSQDrained, q.owner)
	}
}

// quiesce stops serving the peer, after a last try to acknowledge what arrived.
func (q *QP) quiesce() {
	q.shut()
	q.attrs.Draining = false
	r := q.responder
	if r == nil {
		return
	}
	if r.unacked {
		r.owe(owesAck)
	}
	out := burst{qp: q, path: q.path, budget: burstBytes}
	q.respond(&out)
	out.end()
	if r.replying {
		// An acknowledgement would claim that the unfinished reads were served.
		r.replying, r.owed = false, owesNothing
	} else if out.blocked {
		q.dev.backlog.add(q, q.path)
	}
	q.showReceived()
}

// enterError moves the QP to the error state and flushes its queues.
func (q *QP) enterError() {
	if q.attrs.State == driver.StateError {
		return
	}
	q.quiesce()
	q.attrs.State = driver.StateError
	q.flushSends()
	q.flushReceives()
	if q.srq != nil {
		q.dev.event(driver.EventLastWQE, q.owner)
	}
	q.returnPages()
}

// fail completes the oldest request with an error. That ends a reliable QP; an
// unreliable one stops sending and goes on receiving.
func (q *QP) fail(syndrome mlx5.Syndrome, reason string) {
	s := q.sender
	q.recordFailure(reason, int(s.timeouts+s.rnrRetries))
	q.dev.refused("request", reason, "qp", q.num, "status", statuses[syndrome])
	q.complete(syndrome, 0)
	if q.typ == driver.RC {
		q.enterError()
		return
	}
	q.attrs.State, q.attrs.Draining = driver.StateSQE, false
	q.flushSends()
}

func (q *QP) recordFailure(reason string, retries int) {
	q.failure.Store(&driver.Failure{
		Peer: q.attrs.Address.GID, PeerQPN: q.attrs.DestQPN,
		Answered: q.answered, Retries: retries, Reason: reason,
	})
}

func (q *QP) flushSends() {
	s := q.sender
	if s == nil {
		return
	}
	for s.tail != s.sq.PI {
		q.complete(mlx5.Flushed, 0)
	}
	s.restart(q)
}

// reset returns the QP to its first state. Its requests vanish, and so do its
// completions that have not been polled.
func (q *QP) reset() {
	q.quiesce()
	q.life.Store(q.dev.newLife())
	q.sendCQ.barrier()
	q.recvCQ.barrier()
	q.attrs, q.path, q.link = driver.QPAttrs{}, nil, nil
	q.sendPSN, q.recvPSN, q.msn, q.replies = 0, 0, 0, nil
	q.answered, q.kin, q.overran, q.sinceFault = false, false, false, 0
	q.fatalNAK = 0
	q.failure.Store(nil)

	if r := q.responder; r != nil {
		if r.holding && q.srq != nil {
			q.srq.finish(r.receive.seq)
		}
		q.dropResponder()
	}
	if s := q.sender; s != nil {
		s.tail, s.retired = s.sq.PI, q.sendPosted
		s.restart(q)
	}
	if r := q.receives; r != nil {
		r.taken = q.recvPosted
		r.holds.Clear()
	}
	q.sendPolled.Store(uint64(newReceipt(0, q.sendPI, q.sendPosted)))
	q.recvPolled.Store(q.recvPosted)
	q.returnPages()
}
