//go:build dropin

package main

// #include "abi.h"
import "C"

import (
	"cmp"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/roce"
	"github.com/verbena-rdma/verbena/internal/soft"
)

// leastInline fits any request's first block. Programs count on some, as cards give it.
const leastInline = 28

type queuePair struct {
	*soft.QP
	datagram, signalAll bool
	maxInline           int
	sends               sendBatch
	receives            receiveBatch
}

type sharedQueue struct {
	driver.SRQ
	receives receiveBatch
}

//export vb_create_qp
func vb_create_qp(c *C.struct_ibv_qp, caps *C.struct_ibv_qp_cap, signalAll, noEcho C.int) C.int {
	send := find[*completionQueue](cmp.Or(c.send_cq, c.recv_cq))
	recv := find[*completionQueue](cmp.Or(c.recv_cq, c.send_cq))
	srq := find[*sharedQueue](c.srq)
	if send == nil || recv == nil || srq == nil && c.srq != nil {
		return errno(errStale)
	}
	qp := &queuePair{datagram: c.qp_type == C.IBV_QPT_UD, signalAll: flag(signalAll)}
	o := &object{value: qp, rank: rankQP}
	cfg := driver.QPConfig{Type: driver.QPType(c.qp_type), SendCQ: send.CQ, RecvCQ: recv.CQ, Owner: o, Caps: driver.QPCaps{
		SendDepth: max(1, int(caps.max_send_wr)), SendSGEs: max(1, int(caps.max_send_sge)),
		Inline: max(int(caps.max_inline_data), leastInline),
	}}
	if srq != nil {
		cfg.SRQ = srq.SRQ
	} else {
		cfg.Caps.RecvDepth, cfg.Caps.RecvSGEs = int(caps.max_recv_wr), max(1, int(caps.max_recv_sge))
	}
	if c.qp_type < C.IBV_QPT_RC || c.qp_type > C.IBV_QPT_UD {
		// As in the kernel, sizes are judged first.
		l := device.Attrs().Limits
		if max(cfg.Caps.SendDepth, cfg.Caps.RecvDepth) > l.QueueDepth || max(cfg.Caps.SendSGEs, cfg.Caps.RecvSGEs) > l.SGEs {
			return C.EINVAL
		}
		return C.EOPNOTSUPP
	}
	made, err := find[*domain](c.pd).NewQP(cfg)
	if err != nil {
		return errno(err)
	}
	if qp.QP = made.(*soft.QP); flag(noEcho) {
		qp.SkipOwnMulticast()
	}
	got := qp.Caps()
	*caps = C.struct_ibv_qp_cap{
		max_send_wr: C.uint32_t(got.SendDepth), max_send_sge: C.uint32_t(got.SendSGEs), max_inline_data: C.uint32_t(got.Inline),
		max_recv_wr: C.uint32_t(got.RecvDepth), max_recv_sge: C.uint32_t(got.RecvSGEs),
	}
	o.close, qp.receives.post, qp.maxInline = qp.Close, qp.PostRecv, got.Inline
	c.qp_num, c.handle = C.uint32_t(qp.Num()), own(c.pd, c, o)
	return 0
}

//export vb_modify_qp
func vb_modify_qp(c *C.struct_ibv_qp, a *C.struct_ibv_qp_attr, mask C.int) C.int {
	const psnBits = 1<<24 - 1 // the kernel drops the rest too
	attrs := driver.QPAttrs{
		State: driver.QPState(min(a.qp_state, C.IBV_QPS_UNKNOWN)), Access: driver.Access(a.qp_access_flags) & (driver.LocalWrite | driver.RemoteAccess),
		PKeyIndex: uint16(a.pkey_index), Port: uint8(a.port_num), QKey: uint32(a.qkey),
		Address: address(&a.ah_attr), PathMTU: 128 << min(a.path_mtu, 8), DestQPN: uint32(a.dest_qp_num),
		RecvPSN: uint32(a.rq_psn) & psnBits, SendPSN: uint32(a.sq_psn) & psnBits,
		ReadDepth: uint8(a.max_rd_atomic), ResponderDepth: uint8(a.max_dest_rd_atomic),
		Timeout: uint8(a.timeout), RetryCount: uint8(a.retry_cnt), RNRRetry: uint8(a.rnr_retry),
		MinRNRTimer: uint8(a.min_rnr_timer), NotifyDrained: flag(a.en_sqd_async_notify),
	}
	if mask&C.IBV_QP_AV != 0 && !flag(a.ah_attr.is_global) {
		// A program written for InfiniBand gives only a LID. Its peer's QP number
		// is enough to find the peer on this host.
		own, _ := findGID(func(driver.GID) bool { return true })
		attrs.Address = driver.Address{GID: own.GID, GIDIndex: own.Index, Port: attrs.Address.Port}
	}
	return errno(find[*queuePair](c).Modify(&attrs, driver.QPMask(mask)))
}

//export vb_query_qp
func vb_query_qp(c *C.struct_ibv_qp, out *C.struct_ibv_qp_attr) C.int {
	attrs, err := find[*queuePair](c).Query()
	putQPAttrs(out, &attrs)
	return errno(err)
}

func putQPAttrs(out *C.struct_ibv_qp_attr, a *driver.QPAttrs) {
	*out = C.struct_ibv_qp_attr{
		qp_state: uint32(a.State), cur_qp_state: uint32(a.State), qp_access_flags: C.uint(a.Access),
		pkey_index: C.uint16_t(a.PKeyIndex), port_num: C.uint8_t(a.Port), qkey: C.uint32_t(a.QKey),
		ah_attr: addressAttr(&a.Address), path_mtu: mtuCode(a.PathMTU), dest_qp_num: C.uint32_t(a.DestQPN),
		rq_psn: C.uint32_t(a.RecvPSN), sq_psn: C.uint32_t(a.SendPSN),
		max_rd_atomic: C.uint8_t(a.ReadDepth), max_dest_rd_atomic: C.uint8_t(a.ResponderDepth),
		timeout: C.uint8_t(a.Timeout), retry_cnt: C.uint8_t(a.RetryCount), rnr_retry: C.uint8_t(a.RNRRetry),
		min_rnr_timer:       C.uint8_t(a.MinRNRTimer),
		en_sqd_async_notify: pick[C.uint8_t](a.NotifyDrained, 1), sq_draining: pick[C.uint8_t](a.Draining, 1),
	}
}

//export vb_attach_qp
func vb_attach_qp(c *C.struct_ibv_qp, gid unsafe.Pointer, lid C.uint16_t, attach C.int) C.int {
	qp, group := find[*queuePair](c), *(*driver.GID)(gid)
	if flag(attach) {
		return errno(qp.Attach(group, uint16(lid)))
	}
	return errno(qp.Detach(group, uint16(lid)))
}

//export vb_create_srq
func vb_create_srq(c *C.struct_ibv_srq, a *C.struct_ibv_srq_attr) C.int {
	srq := &sharedQueue{}
	o := &object{value: srq, rank: rankQueue}
	var err error
	srq.SRQ, err = find[*domain](c.pd).NewSRQ(driver.SRQConfig{Depth: max(1, int(a.max_wr)), SGEs: max(1, int(a.max_sge)), Owner: o})
	if err != nil {
		return errno(err)
	}
	o.close, srq.receives.post = srq.Close, srq.PostRecv
	c.handle = own(c.pd, c, o)
	limit := a.srq_limit // creation ignores it
	vb_query_srq(c, a)
	a.srq_limit = limit
	return 0
}

//export vb_limit_srq
func vb_limit_srq(c *C.struct_ibv_srq, limit C.uint32_t) C.int {
	return errno(find[*sharedQueue](c).SetLimit(int(limit)))
}

//export vb_query_srq
func vb_query_srq(c *C.struct_ibv_srq, out *C.struct_ibv_srq_attr) C.int {
	depth, sges, limit, err := find[*sharedQueue](c).Query()
	*out = C.struct_ibv_srq_attr{max_wr: C.uint32_t(depth), max_sge: C.uint32_t(sges), srq_limit: C.uint32_t(limit)}
	return errno(err)
}

func address(a *C.struct_ibv_ah_attr) driver.Address {
	return driver.Address{
		GID: a.grh.dgid, GIDIndex: int(a.grh.sgid_index), Port: uint8(a.port_num), ServiceLevel: uint8(a.sl),
		TrafficClass: uint8(a.grh.traffic_class), HopLimit: uint8(a.grh.hop_limit),
		FlowLabel: uint32(a.grh.flow_label) & C.IB_GRH_FLOWLABEL_MASK,
	}
}

func addressAttr(a *driver.Address) C.struct_ibv_ah_attr {
	return C.struct_ibv_ah_attr{
		is_global: pick[C.uint8_t](a.GID != driver.GID{}, 1), port_num: C.uint8_t(max(1, a.Port)), sl: C.uint8_t(a.ServiceLevel),
		grh: C.struct_ibv_global_route{
			dgid: a.GID, sgid_index: C.uint8_t(max(0, a.GIDIndex)), flow_label: C.uint32_t(a.FlowLabel),
			hop_limit: C.uint8_t(a.HopLimit), traffic_class: C.uint8_t(a.TrafficClass),
		},
	}
}

// An addressHandle has a type of its own, which is quicker to check than an interface.
type addressHandle struct{ driver.AH }

//export vb_create_ah
func vb_create_ah(c *C.struct_ibv_ah, a *C.struct_ibv_ah_attr) C.int {
	if !flag(a.is_global) || a.port_num == 0 {
		return errno(driver.Invalid("on Ethernet an address handle needs a port, and is_global with a GID"))
	}
	ah, err := find[*domain](c.pd).NewAH(address(a))
	if err != nil {
		return errno(err)
	}
	c.handle = own(c.pd, c, &object{value: &addressHandle{ah}, rank: rankQueue, close: ah.Close})
	return 0
}

//export vb_reply_path
func vb_reply_path(grh *C.struct_ibv_grh, out *C.struct_ibv_ah_attr) C.int {
	from, to, ok := roce.ParseGRH(as[[driver.GRHSize]byte](grh)[:])
	own, found := findGID(func(g driver.GID) bool {
		return g == driver.GIDOf(to) || to.IsMulticast() && g.Addr().Is4() == to.Is4()
	})
	if !ok || !found {
		return errno(driver.Invalid("the header is not that of a datagram to this port"))
	}
	*out = addressAttr(&driver.Address{GID: driver.GIDOf(from), GIDIndex: own.Index, Port: uint8(out.port_num), HopLimit: 0xff})
	return 0
}
