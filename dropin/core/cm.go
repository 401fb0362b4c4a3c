//go:build dropin

package main

// #include "abi.h"
import "C"

import (
	"context"
	"encoding/binary"
	"net/netip"
	"sync"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/soft/cm"
)

// An identifier is an rdma_cm_id.
type identifier struct {
	*cm.ID
	object object

	mu      sync.Mutex
	closed  bool
	channel *channel
	// early holds the events of a request that the program has not yet taken.
	early  []*cmEvent
	groups map[netip.Addr]*group

	// These are the program's to change, one call at a time.
	timeout uint8
	// request is what the dialer asked for, which are the defaults of rdma_accept.
	request cm.Params
}

// A group is a multicast group that an identifier has joined.
type group struct {
	driver.Service
	membership driver.Membership
	sendOnly   bool
	attached   driver.QP
}

func (id *identifier) c() *C.struct_rdma_cm_id { return (*C.struct_rdma_cm_id)(id.object.c) }

// adopt ties the identifier to its C struct, and lets its events flow.
func (id *identifier) adopt(c *C.struct_vb_id, ch *channel) {
	id.object.value, id.object.close = id, id.close
	adopt(c, &id.object)
	id.moveTo(ch)
}

//export vb_cm_create_id
func vb_cm_create_id(c *C.struct_vb_id) C.int {
	switch c.id.ps {
	case C.RDMA_PS_TCP, C.RDMA_PS_UDP, C.RDMA_PS_IB, C.RDMA_PS_IPOIB:
	default:
		return C.EINVAL
	}
	id := &identifier{}
	id.ID = device.CM().NewID(uint16(c.id.ps), driver.QPType(c.id.qp_type), id)
	id.adopt(c, find[*channel](c.id.channel))
	return 0
}

func (id *identifier) close() error {
	id.Close()
	id.mu.Lock()
	id.closed = true
	events, groups := id.channel.purge(&id.object), id.groups
	id.mu.Unlock()
	for _, ev := range events {
		if ev.child != nil {
			ev.child.Close()
		}
	}
	for _, g := range groups {
		g.leave()
	}
	return nil
}

//export vb_cm_migrate
func vb_cm_migrate(c *C.struct_vb_id, to *C.struct_rdma_event_channel) C.int {
	ch := find[*channel](to)
	if ch == nil {
		return errno(errStale)
	}
	find[*identifier](c).moveTo(ch)
	return 0
}

// parseAddr returns an invalid address for a null pointer or AF_UNSPEC.
func parseAddr(sa *C.struct_sockaddr) (netip.AddrPort, C.int) {
	if sa == nil || sa.sa_family == C.AF_UNSPEC {
		return netip.AddrPort{}, 0
	}
	in := as[C.struct_sockaddr_in](sa)
	port := binary.BigEndian.Uint16(as[[2]byte](&in.sin_port)[:])
	switch sa.sa_family {
	case C.AF_INET:
		return netip.AddrPortFrom(netip.AddrFrom4(*as[[4]byte](&in.sin_addr)), port), 0
	case C.AF_INET6:
		return netip.AddrPortFrom(netip.AddrFrom16(*as[[16]byte](&as[C.struct_sockaddr_in6](sa).sin6_addr)).Unmap(), port), 0
	}
	return netip.AddrPort{}, C.EAFNOSUPPORT
}

func putAddr(out *C.struct_sockaddr_in6, a netip.AddrPort) {
	*out = C.struct_sockaddr_in6{}
	switch in := as[C.struct_sockaddr_in](out); {
	case a.Addr().Is4():
		in.sin_family, *as[[4]byte](&in.sin_addr) = C.AF_INET, a.Addr().As4()
	case a.Addr().Is6():
		out.sin6_family, *as[[16]byte](&out.sin6_addr) = C.AF_INET6, a.Addr().As16()
	}
	binary.BigEndian.PutUint16(as[[2]byte](&out.sin6_port)[:], a.Port())
}

// putAddrs shows the program the identifier's addresses. One with a particular
// local address gets a port, and from the C layer a device.
func (id *identifier) putAddrs() {
	local, remote, c := id.LocalAddr(), id.RemoteAddr(), id.c()
	putAddr(as[C.struct_sockaddr_in6](&c.route.addr.anon0), local)
	putAddr(as[C.struct_sockaddr_in6](&c.route.addr.anon1), remote)
	if local.IsValid() && !local.Addr().IsUnspecified() {
		c.port_num = 1
		*as[C.struct_rdma_ib_addr](&c.route.addr.addr) = C.struct_rdma_ib_addr{
			sgid: local.Addr().As16(), dgid: remote.Addr().As16(), pkey: defaultPKey,
		}
	}
}

const defaultPKey = 0xffff

func (id *identifier) putRoute() {
	const exactly, hopLimit, packetLife = 2, 64, 16
	c, port := (*C.struct_vb_id)(id.object.c), C.struct_ibv_port_attr{}
	vb_query_port(1, &port)
	ib := as[C.struct_rdma_ib_addr](&c.id.route.addr.addr)
	c.path = C.struct_ibv_sa_path_rec{
		sgid: ib.sgid, dgid: ib.dgid, pkey: defaultPKey, reversible: 1, numb_path: 1, hop_limit: hopLimit,
		mtu_selector: exactly, mtu: C.uint8_t(port.active_mtu), rate_selector: exactly, rate: C.IBV_RATE_100_GBPS,
		packet_life_time_selector: exactly, packet_life_time: packetLife,
	}
	c.id.route.path_rec, c.id.route.num_paths = &c.path, 1
}

//export vb_cm_bind
func vb_cm_bind(c *C.struct_vb_id, sa *C.struct_sockaddr) C.int {
	at, bad := parseAddr(sa)
	if !at.IsValid() {
		return max(bad, C.EINVAL)
	}
	id := find[*identifier](c)
	if err := id.Bind(at); err != nil {
		return addrErrno(err)
	}
	id.putAddrs()
	return 0
}

// addrErrno is errno for a call that fails when given another host's address.
func addrErrno(err error) C.int {
	if n := errno(err); n != C.ENETUNREACH {
		return n
	}
	return C.EADDRNOTAVAIL
}

//export vb_cm_listen
func vb_cm_listen(c *C.struct_vb_id, backlog C.int) C.int {
	id := find[*identifier](c)
	err := id.Listen(int(backlog))
	id.putAddrs()
	return errno(err)
}

//export vb_cm_resolve_addr
func vb_cm_resolve_addr(c *C.struct_vb_id, src, dst *C.struct_sockaddr) C.int {
	from, badFrom := parseAddr(src)
	to, badTo := parseAddr(dst)
	if badFrom != 0 || !to.IsValid() {
		return max(badFrom, badTo, C.EINVAL)
	}
	id := find[*identifier](c)
	if from.Port() != 0 && !id.LocalAddr().IsValid() {
		if err := id.Bind(from); err != nil {
			return addrErrno(err)
		}
	}
	switch n := errno(id.Resolve(from.Addr(), to)); n {
	case 0:
		id.putAddrs()
		id.post(&cmEvent{kind: C.RDMA_CM_EVENT_ADDR_RESOLVED})
	case C.EINVAL:
		return n
	default:
		id.post(&cmEvent{kind: C.RDMA_CM_EVENT_ADDR_ERROR, status: -n})
	}
	return 0
}

//export vb_cm_resolve_route
func vb_cm_resolve_route(c *C.struct_vb_id) C.int {
	id := find[*identifier](c)
	if !id.RemoteAddr().IsValid() {
		return C.EINVAL
	}
	id.putRoute()
	id.post(&cmEvent{kind: C.RDMA_CM_EVENT_ROUTE_RESOLVED})
	return 0
}

// params merges the program's wishes, if any, into defaults.
func (id *identifier) params(p cm.Params, wish *C.struct_rdma_conn_param) (cm.Params, error) {
	p.Timeout, p.QKey = id.timeout, cm.DatagramQKey
	if wish != nil {
		p.Data = privateData(wish.private_data, wish.private_data_len)
		p.RetryCount, p.RNRRetry = uint8(wish.retry_count), uint8(wish.rnr_retry_count)
		p.QPN, p.SRQ, p.FlowControl = uint32(wish.qp_num), flag(wish.srq), flag(wish.flow_control)
		if wish.initiator_depth != C.RDMA_MAX_INIT_DEPTH {
			p.ReadDepth = uint8(wish.initiator_depth)
		}
		if wish.responder_resources != C.RDMA_MAX_RESP_RES {
			p.ResponderDepth = uint8(wish.responder_resources)
		}
	}
	if c := id.c().qp; c != nil {
		qp := find[*queuePair](c)
		if qp == nil {
			return p, errStale
		}
		p.QPN, p.SRQ = qp.Num(), c.srq != nil
		if !qp.datagram {
			p.QP = qp.QP
		}
	}
	if id.Type() == driver.UD {
		return p, nil
	}
	return p, driver.CheckLimit("max_qp_rd_atom", device.Attrs().Limits.ReadDepth, int(max(p.ReadDepth, p.ResponderDepth)))
}

func privateData(p unsafe.Pointer, n C.uint8_t) []byte {
	if p == nil {
		return nil
	}
	return C.GoBytes(p, C.int(n))
}

// defaults are those of librdmacm: as many retries and reads as there can be.
func defaults(read, responder uint8) cm.Params {
	most := uint8(min(device.Attrs().Limits.ReadDepth, C.RDMA_MAX_RESP_RES-1))
	return cm.Params{ConnParams: driver.ConnParams{
		ReadDepth: min(read, most), ResponderDepth: min(responder, most), RetryCount: 7, RNRRetry: 7,
	}}
}

// knocks gives a listener a quarter of a second to appear. Programs such as
// perftest connect as their peer starts to listen, and count on the kernel's
// address resolution taking longer.
const knocks = 25

//export vb_cm_connect
func vb_cm_connect(c *C.struct_vb_id, wish *C.struct_rdma_conn_param) C.int {
	id := find[*identifier](c)
	p, err := id.params(defaults(C.RDMA_MAX_INIT_DEPTH, C.RDMA_MAX_RESP_RES), wish)
	if err == nil {
		p.Knocks = knocks
		err = id.Connect(p)
	}
	return errno(err)
}

//export vb_cm_accept
func vb_cm_accept(c *C.struct_vb_id, wish *C.struct_rdma_conn_param) C.int {
	id := find[*identifier](c)
	p, err := id.params(defaults(id.request.ResponderDepth, id.request.ReadDepth), wish)
	if err == nil {
		err = id.Accept(p)
	}
	id.putQPState()
	return errno(err)
}

// putQPState updates the state that a program may read from the QP's struct.
func (id *identifier) putQPState() {
	c := id.c().qp
	if qp := find[*queuePair](c); qp != nil {
		if attrs, err := qp.Query(); err == nil {
			c.state = uint32(attrs.State)
		}
	}
}

//export vb_cm_reject
func vb_cm_reject(c *C.struct_vb_id, data unsafe.Pointer, n C.uint8_t) C.int {
	return errno(find[*identifier](c).Reject(privateData(data, n)))
}

//export vb_cm_establish
func vb_cm_establish(c *C.struct_vb_id) C.int { return errno(find[*identifier](c).Establish()) }

// The adapter has told its connection manager already.
//
//export vb_cm_notify
func vb_cm_notify(c *C.struct_vb_id) C.int {
	return pick[C.int](!find[*identifier](c).RemoteAddr().IsValid(), C.EINVAL)
}

//export vb_cm_disconnect
func vb_cm_disconnect(c *C.struct_vb_id) C.int {
	id := find[*identifier](c)
	err := id.Disconnect()
	id.putQPState()
	return errno(err)
}

//export vb_cm_qp_attr
func vb_cm_qp_attr(c *C.struct_vb_id, out *C.struct_ibv_qp_attr, mask *C.int) C.int {
	id := find[*identifier](c)
	attrs, m, err := id.QPAttrs(driver.QPState(min(out.qp_state, C.IBV_QPS_UNKNOWN)))
	if err != nil {
		return errno(err)
	}
	if id.timeout != 0 {
		attrs.Timeout = id.timeout
	}
	putQPAttrs(out, &attrs)
	*mask = C.int(m)
	return 0
}

// The other options change nothing here: a port is free as soon as it is closed.
//
//export vb_cm_set_option
func vb_cm_set_option(c *C.struct_vb_id, name, value C.int) C.int {
	if id := find[*identifier](c); name == C.RDMA_OPTION_ID_ACK_TIMEOUT {
		if id.Type() == driver.UD || value > 31 {
			return C.EINVAL
		}
		id.timeout = uint8(value)
	}
	return 0
}

//export vb_cm_join
func vb_cm_join(c *C.struct_vb_id, sa *C.struct_sockaddr, sendOnly C.int, user C.uintptr_t) C.int {
	id := find[*identifier](c)
	at, bad := parseAddr(sa)
	if !at.IsValid() || c.id.port_num == 0 || id.Type() != driver.UD {
		return max(bad, C.EINVAL)
	}
	membership, err := device.CM().Join(context.Background(), id.LocalAddr().Addr(), at.Addr())
	if err != nil {
		return errno(err)
	}
	g := &group{Service: membership.Group(), membership: membership, sendOnly: flag(sendOnly)}
	id.mu.Lock()
	twice := id.groups[at.Addr()] != nil
	if id.groups == nil {
		id.groups = map[netip.Addr]*group{}
	}
	if !twice {
		id.groups[at.Addr()] = g
	}
	id.mu.Unlock()
	if twice {
		g.leave()
		return C.EADDRINUSE
	}
	id.post(&cmEvent{kind: C.RDMA_CM_EVENT_MULTICAST_JOIN, group: at.Addr(), user: uintptr(user)})
	return 0
}

//export vb_cm_leave
func vb_cm_leave(c *C.struct_vb_id, sa *C.struct_sockaddr) C.int {
	id := find[*identifier](c)
	at, _ := parseAddr(sa)
	id.mu.Lock()
	g := id.groups[at.Addr()]
	delete(id.groups, at.Addr())
	id.mu.Unlock()
	if g == nil {
		return C.EADDRNOTAVAIL
	}
	g.leave()
	return 0
}

func (g *group) leave() {
	if g.attached != nil {
		_ = g.attached.Detach(g.Address.GID, 0) // the program may have done so, or destroyed the QP
	}
	_ = g.membership.Close() // it cannot fail
}
