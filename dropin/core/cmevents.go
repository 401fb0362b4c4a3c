//go:build dropin

package main

// #include "abi.h"
import "C"

import (
	"errors"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/soft/cm"
)

// A cmEvent waits in a channel. A request counts as its listener's event.
type cmEvent struct {
	kind   uint32
	status C.int
	peer   cm.Params
	// address reaches a datagram service.
	address driver.Address
	child   *identifier
	// group is what was joined, and user the program's pointer for it.
	group netip.Addr
	user  uintptr
}

// Handle takes the events of the identifier, and the requests to it.
func (id *identifier) Handle(about *cm.ID, e cm.Event) {
	ev := &cmEvent{kind: uint32(e.Type), status: eventStatus(&e), peer: e.Peer, address: e.Address}
	if e.Type == cm.EventRequest {
		ev.child = &identifier{ID: about, request: e.Peer}
		about.SetHandler(ev.child)
	}
	id.post(ev)
}

// eventStatus is the peer's reason, or else a negated errno.
func eventStatus(e *cm.Event) C.int {
	const noSuchService = 8
	switch {
	case e.Reason != 0:
		return C.int(e.Reason)
	case e.Type == cm.EventRejected && errors.Is(e.Err, driver.ErrNoListener):
		return noSuchService
	case e.Type == cm.EventRejected:
		return -C.ECONNREFUSED
	case e.Type == cm.EventUnreachable:
		return -C.ETIMEDOUT
	case e.Type == cm.EventConnectError:
		return -errno(e.Err)
	}
	return 0
}

func (id *identifier) post(ev *cmEvent) {
	id.mu.Lock()
	defer id.mu.Unlock()
	id.deliver(ev)
}

func (id *identifier) deliver(ev *cmEvent) {
	if id.channel == nil && !id.closed {
		id.early = append(id.early, ev)
	} else if (id.closed || !id.channel.push(&id.object, ev)) && ev.child != nil {
		go ev.child.Close() // refuses the request
	}
}

// moveTo sends the identifier's events, those that wait included, to another channel.
func (id *identifier) moveTo(ch *channel) {
	id.mu.Lock()
	defer id.mu.Unlock()
	waiting := id.early
	if id.channel != nil {
		waiting = id.channel.purge(&id.object)
	}
	id.channel, id.early = ch, nil
	for _, ev := range waiting {
		id.deliver(ev)
	}
}

//export vb_cm_next_event
func vb_cm_next_event(c *C.struct_rdma_event_channel, out *C.struct_vb_cm_event) C.int {
	ch := find[*channel](c)
	about, ev, ok := ch.pop()
	if !ok {
		return C.ENOMSG
	}
	id, e := about.value.(*identifier), &out.event
	e.id, e.event, e.status = id.c(), ev.kind, ev.status
	if ev.child != nil {
		child := (*C.struct_vb_id)(C.vb_new(C.sizeof_struct_vb_id))
		if child == nil {
			ev.child.Close()
			e.event, e.status = C.RDMA_CM_EVENT_CONNECT_ERROR, -C.ENOMEM
			return 0
		}
		// The context is any number that the program likes, and so no pointer for Go to hold.
		*as[uintptr](&child.id.context) = *as[uintptr](&e.id.context)
		child.id.channel, child.id.ps, child.id.qp_type = c, e.id.ps, uint32(ev.child.Type())
		e.listen_id, e.id, id = e.id, &child.id, ev.child
		id.adopt(child, ch)
		id.putAddrs()
		id.putRoute()
		id.Taken()
	}
	switch {
	case ev.group.IsValid():
		return id.putJoin(e, ev)
	case id.Type() == driver.UD:
		*as[C.struct_rdma_ud_param](&e.param) = C.struct_rdma_ud_param{
			ah_attr: addressAttr(&ev.address), qp_num: C.uint32_t(ev.peer.QPN), qkey: C.uint32_t(ev.peer.QKey),
		}
	default:
		p := &ev.peer
		*as[C.struct_rdma_conn_param](&e.param) = C.struct_rdma_conn_param{
			responder_resources: C.uint8_t(p.ReadDepth), initiator_depth: C.uint8_t(p.ResponderDepth),
			retry_count: C.uint8_t(p.RetryCount), rnr_retry_count: C.uint8_t(p.RNRRetry), qp_num: C.uint32_t(p.QPN),
			flow_control: pick[C.uint8_t](p.FlowControl, 1), srq: pick[C.uint8_t](p.SRQ, 1),
		}
	}
	if ev.kind == C.RDMA_CM_EVENT_ESTABLISHED {
		id.putQPState()
	}
	n := copy(as[[len(out.private_data) - 1]byte](&out.private_data)[:], ev.peer.Data)
	as[C.struct_rdma_conn_param](&e.param).private_data_len = C.uint8_t(n)
	return 0
}

// putJoin attaches the identifier's QP, which librdmacm does as it hands over the event.
func (id *identifier) putJoin(e *C.struct_rdma_cm_event, ev *cmEvent) C.int {
	ud := as[C.struct_rdma_ud_param](&e.param)
	*as[uintptr](&ud.private_data) = ev.user
	id.mu.Lock()
	g := id.groups[ev.group]
	id.mu.Unlock()
	if g == nil {
		e.event, e.status = C.RDMA_CM_EVENT_MULTICAST_ERROR, -C.ECANCELED
		return 0
	}
	ud.ah_attr, ud.qp_num, ud.qkey = addressAttr(&g.Address), C.uint32_t(g.QPN), C.uint32_t(g.QKey)
	if qp := find[*queuePair](e.id.qp); qp != nil && !g.sendOnly {
		if err := qp.Attach(g.Address.GID, 0); err != nil {
			e.event, e.status = C.RDMA_CM_EVENT_MULTICAST_ERROR, -errno(err)
			return 0
		}
		g.attached = qp.QP
	}
	return 0
}
