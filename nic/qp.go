//go:build linux && (amd64 || arm64)

package nic

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/nic/internal/abi"
)

type qp struct {
	object
	c              uintptr
	num            uint32
	typ            driver.QPType
	caps           driver.QPCaps
	pd             *pd
	sendCQ, recvCQ *cq
	srq            *srq

	// control orders changes of state and of groups.
	control sync.Mutex
	groups  map[group]struct{}

	send, recv ring
	// state is the last one that Modify set, under both rings' locks. The device
	// itself moves a QP only to states that take posts.
	state    driver.QPState
	sendWRs  []abi.SendWR
	recvWRs  []abi.RecvWR
	noRegion abi.MR
	bindings map[uint32]binding // by the key's index, under send.mu

	peer     atomic.Pointer[driver.Failure]
	answered atomic.Bool
}

type group struct {
	gid driver.GID
	lid uint16
}

func firstError(errs ...error) error { return cmp.Or(errs...) }

func (a *adapter) checkQP(cfg driver.QPConfig) error {
	switch f := a.attrs.Features; {
	case cfg.Type < driver.RC || cfg.Type > driver.UD:
		return driver.Invalid("unknown transport %v", cfg.Type)
	case cfg.Type == driver.UC && !f.UC, cfg.Type == driver.UD && !f.UD:
		return a.unsupported(cfg.Type.String())
	case cfg.Pooled:
		return a.unsupported("pooled queue memory")
	}
	l, c := a.attrs.Limits, cfg.Caps
	return firstError(
		driver.CheckLimit("Limits.QueueDepth", l.QueueDepth, c.SendDepth),
		driver.CheckLimit("Limits.QueueDepth", l.QueueDepth, c.RecvDepth),
		driver.CheckLimit("Limits.SGEs", l.SGEs, c.SendSGEs),
		driver.CheckLimit("Limits.SGEs", l.SGEs, c.RecvSGEs),
		driver.CheckLimit("Limits.Inline", l.Inline, c.Inline),
	)
}

func (p *pd) NewQP(cfg driver.QPConfig) (driver.QP, error) {
	d := p.dev
	if err := d.checkQP(cfg); err != nil {
		return nil, err
	}
	q := &qp{typ: cfg.Type, caps: cfg.Caps, pd: p}
	q.sendCQ, _ = cfg.SendCQ.(*cq)
	q.recvCQ, _ = cfg.RecvCQ.(*cq)
	q.srq, _ = cfg.SRQ.(*srq)
	if q.sendCQ == nil || q.recvCQ == nil || cfg.SRQ != nil && q.srq == nil {
		return nil, driver.Invalid("a QP needs CQs, and any SRQ, of its own device")
	}
	parents := []*object{&p.object, &q.sendCQ.object, &q.recvCQ.object}
	if q.srq != nil {
		parents = append(parents, &q.srq.object)
		q.caps.RecvDepth, q.caps.RecvSGEs = 0, 0
	}
	return made[driver.QP](q, d.create(&q.object, kindQP, func() error {
		c := q.caps
		init := abi.QPInit{
			SendCQ: abi.Addr(q.sendCQ.c), RecvCQ: abi.Addr(q.recvCQ.c), Type: int32(q.typ), Inline: uint32(c.Inline),
			SendDepth: uint32(max(c.SendDepth, 1)), SendSGEs: uint32(max(c.SendSGEs, 1)),
		}
		if q.srq != nil {
			init.SRQ = q.srq.c
		} else {
			init.RecvDepth, init.RecvSGEs = uint32(max(c.RecvDepth, 1)), uint32(max(c.RecvSGEs, 1))
		}
		object, err := abi.Verbs.CreateQP.New(p.c, abi.Ref(&init))
		if err != nil {
			return d.noMemory(fmt.Sprintf("a QP with %+v", c), 0, err)
		}
		q.init(d, object)
		d.route(object, eventTarget{dev: d, owner: cfg.Owner})
		return nil
	}, q.release, parents...))
}

// init keeps the sizes that were asked for, though the device may give more, so
// that a program meets the same limits on every device.
func (q *qp) init(d *device, c uintptr) {
	q.dev, q.c, q.num = d, c, abi.At[abi.QP](c).Num
	q.send.init(d, c, d.ctx.PostSend, "QPConfig.SendDepth", q.caps.SendDepth, q.caps.SendSGEs)
	q.recv.init(d, c, d.ctx.PostRecv, "QPConfig.RecvDepth", q.caps.RecvDepth, q.caps.RecvSGEs)
	q.sendWRs, q.recvWRs = make([]abi.SendWR, q.caps.SendDepth), make([]abi.RecvWR, q.caps.RecvDepth)
	q.peer.Store(new(driver.Failure))
	q.sendCQ.join(q)
	q.recvCQ.join(q)
}

// quiet runs f with both queues locked.
func (q *qp) quiet(f func() error) error {
	q.send.mu.Lock()
	defer q.send.mu.Unlock()
	q.recv.mu.Lock()
	defer q.recv.mu.Unlock()
	return f()
}

// forget drops the requests of a QP that was reset or destroyed. It runs under quiet.
func (q *qp) forget() {
	q.send.forget()
	q.recv.forget()
	q.answered.Store(false)
	if q.srq != nil {
		q.srq.abandoned()
	}
}

func (q *qp) release() error {
	for g := range q.groups {
		if err := q.multicast(abi.Verbs.DetachMcast, g); err != nil {
			return err
		}
		delete(q.groups, g)
	}
	err := q.destroyQueues()
	for _, all := range []bool{false, true} {
		if errors.Is(err, driver.ErrBusy) {
			q.closeWindows(all)
			err = q.destroyQueues()
		}
	}
	if err == nil {
		q.sendCQ.leave(q)
		q.recvCQ.leave(q)
	}
	return err
}

func (q *qp) destroyQueues() error {
	return q.quiet(func() error {
		if err := q.dev.destroyRouted(abi.Verbs.DestroyQP, q.c); err != nil {
			return q.dev.failed("freeing a QP", err)
		}
		q.send.c, q.recv.c = 0, 0
		q.forget()
		return nil
	})
}

func (q *qp) Num() uint32         { return q.num }
func (q *qp) Caps() driver.QPCaps { return q.caps }

// retire fills in what the QP knows of a completion. It returns false if the
// request is no longer outstanding.
func (q *qp) retire(id uint64, out *driver.Completion) bool {
	switch queue, ticket := uint32(id>>32), uint32(id); {
	case queue == q.send.id:
		return q.send.retire(ticket, out)
	case queue == q.recv.id:
		return q.recv.retire(ticket, out)
	case q.srq != nil && queue == q.srq.id:
		return q.srq.retire(ticket, out)
	}
	return false
}

func (q *qp) failure(status driver.Status, vendorErr uint32) *driver.Failure {
	f := *q.peer.Load()
	f.Answered = q.answered.Load()
	switch status {
	case driver.StatusRNRRetriesExceeded, driver.StatusRemoteAccess, driver.StatusRemoteInvalidRequest, driver.StatusRemoteOperation:
		f.Answered = true
	}
	if status != driver.StatusRetriesExceeded {
		f.Retries = 0
	}
	if vendorErr != 0 {
		f.Reason = fmt.Sprintf("vendor error %#x", vendorErr)
	}
	return &f
}

// controlled runs f on a QP that is open, and that nothing else changes.
func (q *qp) controlled(f func() error) error {
	return q.dev.use(func() error {
		q.control.Lock()
		defer q.control.Unlock()
		return f()
	}, &q.object)
}

func (q *qp) query(mask driver.QPMask) (*abi.QPAttr, error) {
	c, init := new(abi.QPAttr), new(abi.QPInit)
	return c, q.dev.failed("a QP query", abi.Verbs.QueryQP.Do(q.c, abi.Ref(c), int(mask), abi.Ref(init)))
}

func (q *qp) Query() (a driver.QPAttrs, err error) {
	err = q.controlled(func() error {
		c, err := q.query(driver.MaskDestQPN<<1 - 1)
		a = driver.QPAttrs{
			State: driver.QPState(c.State), Access: driver.Access(c.Access), PKeyIndex: c.PKeyIndex, Port: c.Port, QKey: c.QKey,
			Address: addressOf(&c.Address), DestQPN: c.DestQPN, RecvPSN: c.RecvPSN, SendPSN: c.SendPSN,
			ReadDepth: c.ReadDepth, ResponderDepth: c.ResponderDepth, Timeout: c.Timeout, RetryCount: c.RetryCount,
			RNRRetry: c.RNRRetry, MinRNRTimer: c.MinRNRTimer, NotifyDrained: c.NotifyDrained != 0, Draining: c.Draining != 0,
		}
		if c.PathMTU != 0 {
			a.PathMTU = mtuBytes(c.PathMTU)
		}
		return err
	})
	return a, err
}

func (q *qp) Modify(a *driver.QPAttrs, mask driver.QPMask) error {
	return q.controlled(func() error {
		now, err := q.query(driver.MaskState | driver.MaskPort)
		if err != nil {
			return err
		}
		if err := firstError(driver.CheckTransition(q.typ, driver.QPState(now.State), a, mask), q.dev.checkAttrs(a, mask)); err != nil {
			return err
		}
		c := &abi.QPAttr{
			State: int32(a.State), CurState: now.State, Access: uint32(a.Access & driver.RemoteAccess), PKeyIndex: a.PKeyIndex,
			Port: max(a.Port, 1), QKey: a.QKey, PathMTU: int32(bits.Len(uint(a.PathMTU)>>9)) + abi.MTU256,
			DestQPN: a.DestQPN, RecvPSN: a.RecvPSN, SendPSN: a.SendPSN, ReadDepth: a.ReadDepth, ResponderDepth: a.ResponderDepth,
			Timeout: a.Timeout, RetryCount: a.RetryCount, RNRRetry: a.RNRRetry, MinRNRTimer: a.MinRNRTimer,
			NotifyDrained: bit(a.NotifyDrained),
		}
		if mask&driver.MaskAddress != 0 {
			to := a.Address
			to.Port = cmp.Or(to.Port, now.Port)
			if c.Address, err = q.dev.path(to); err != nil {
				return err
			}
		}
		return q.apply(c, mask)
	})
}

func (a *adapter) checkAttrs(attrs *driver.QPAttrs, mask driver.QPMask) error {
	switch {
	case mask&driver.MaskState != 0 && attrs.State == driver.StateSQD && !a.attrs.Features.Drain:
		return a.unsupported("draining a send queue")
	case mask&(driver.MaskAltPath|driver.MaskPathMigState) != 0:
		return a.unsupported("alternate paths")
	case mask&driver.MaskAddress != 0 && a.iWARP():
		return a.unsupported("connecting a QP without Dial and Listen")
	case mask&driver.MaskReadDepth != 0 && int(attrs.ReadDepth) > a.attrs.Limits.ReadDepth:
		return driver.CheckLimit("Limits.ReadDepth", a.attrs.Limits.ReadDepth, int(attrs.ReadDepth))
	case mask&driver.MaskResponderDepth != 0 && int(attrs.ResponderDepth) > a.responderDepth:
		return driver.CheckLimit("Limits.ReadDepth", a.responderDepth, int(attrs.ResponderDepth))
	case mask&driver.MaskPort != 0:
		_, err := a.port(int(max(attrs.Port, 1)))
		return err
	}
	return nil
}

// apply needs q.control.
func (q *qp) apply(c *abi.QPAttr, mask driver.QPMask) error {
	to := driver.QPState(c.State)
	if q.dev.rxe() {
		c.RetryCount = min(c.RetryCount, 6) // rxe takes 7 for no limit, so a dead peer would never be noticed
	}
	return q.quiet(func() error {
		if err := abi.Verbs.ModifyQP.Do(q.c, abi.Ref(c), int(mask)); err != nil {
			return q.dev.failed(fmt.Sprintf("a QP change to %v with %v", to, mask), err)
		}
		peer := *q.peer.Load()
		if mask&driver.MaskDestQPN != 0 {
			peer.Peer, peer.PeerQPN = c.Address.GID, c.DestQPN
		}
		if mask&driver.MaskRetryCount != 0 {
			peer.Retries = int(c.RetryCount)
		}
		q.peer.Store(&peer)
		if mask&driver.MaskState != 0 {
			if q.state = to; to == driver.StateReset {
				q.forget()
			}
		}
		return nil
	})
}

func (q *qp) multicast(f abi.Func, g group) error {
	return q.dev.failed("multicast group "+g.gid.Addr().String(), f.Do(q.c, abi.Ref(&g.gid), int(g.lid)))
}

func (q *qp) Attach(gid driver.GID, lid uint16) error {
	if !q.dev.attrs.Features.Multicast {
		return q.dev.unsupported("multicast")
	}
	if q.typ != driver.UD || !gid.Addr().IsMulticast() {
		return driver.Invalid("attaching needs a UD QP and a multicast address, not %v and %v", q.typ, gid.Addr())
	}
	return q.controlled(func() error {
		g := group{gid, lid}
		if err := q.multicast(abi.Verbs.AttachMcast, g); err != nil {
			return err
		}
		if q.groups == nil {
			q.groups = map[group]struct{}{}
		}
		q.groups[g] = struct{}{}
		return nil
	})
}

func (q *qp) Detach(gid driver.GID, lid uint16) error {
	return q.controlled(func() error {
		g := group{gid, lid}
		if _, ok := q.groups[g]; !ok {
			return driver.Invalid("the QP is not attached to %v", gid.Addr())
		}
		if err := q.multicast(abi.Verbs.DetachMcast, g); err != nil {
			return err
		}
		delete(q.groups, g)
		return nil
	})
}
