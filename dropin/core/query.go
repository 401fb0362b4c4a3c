//go:build dropin

package main

// #include "abi.h"
import "C"

import (
	"encoding/binary"
	"math"
	"math/bits"
	"net"
	"os"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/settings"
)

const (
	// Our own vendor number is an OUI from the range that nobody is assigned.
	ownVendor, ownPart = 0x025642, 1
	// The identity of a ConnectX-6 Dx, the first with crypto keys.
	mellanox, connectX6Dx = 0x02c9, 0x101d

	// gidTableLen leaves room for addresses that come later.
	gidTableLen = 64

	// The port claims four lanes of 25 Gb/s, and its link is up.
	width4X, speedEDR, physLinkUp = 2, 32, 5
	// ackDelay is n in 4.096 µs × 2^n.
	ackDelay = 15
	clockKHz = 1_000_000
)

func capped(n int) C.int { return C.int(min(n, math.MaxInt32)) }

func mtuCode(bytes int) uint32 { return uint32(max(0, bits.Len(uint(bytes))-8)) }

//export vb_query_device
func vb_query_device(out *C.struct_ibv_device_attr_ex) C.int {
	attrs := device.Attrs()
	attrs.VendorID, attrs.PartID = ownVendor, ownPart
	if config.Emulate == settings.EmulateConnectX {
		attrs.VendorID, attrs.PartID = mellanox, connectX6Dx
	}
	l, a := &attrs.Limits, &out.orig_attr
	*a = C.struct_ibv_device_attr{
		max_mr_size:   C.uint64_t(l.RegionSize),
		page_size_cap: -C.uint64_t(os.Getpagesize()),
		vendor_id:     C.uint32_t(attrs.VendorID), vendor_part_id: C.uint32_t(attrs.PartID),
		device_cap_flags: C.IBV_DEVICE_CURR_QP_STATE_MOD | C.IBV_DEVICE_PORT_ACTIVE_EVENT | C.IBV_DEVICE_SYS_IMAGE_GUID |
			C.IBV_DEVICE_RC_RNR_NAK_GEN | C.IBV_DEVICE_MEM_WINDOW | C.IBV_DEVICE_MEM_WINDOW_TYPE_2B | C.IBV_DEVICE_MEM_MGT_EXTENSIONS,
		atomic_cap: C.IBV_ATOMIC_GLOB,

		max_pd: capped(l.PDs), max_mr: capped(l.Regions), max_mw: capped(l.Windows), max_ah: capped(l.AddressHandles),
		max_cq: capped(l.CQs), max_cqe: capped(l.CQSize),
		max_qp: capped(l.QPs), max_qp_wr: capped(l.QueueDepth), max_sge: capped(l.SGEs), max_sge_rd: capped(l.SGEs),
		max_srq: capped(l.SRQs), max_srq_wr: capped(l.SRQDepth), max_srq_sge: capped(l.SGEs),
		max_qp_rd_atom: capped(l.ReadDepth), max_qp_init_rd_atom: capped(l.ReadDepth), max_res_rd_atom: capped(l.ReadDepth * l.QPs),
		max_mcast_grp: capped(l.MulticastGroups), max_mcast_qp_attach: capped(l.MulticastQPs),
		max_total_mcast_qp_attach: capped(l.MulticastGroups * l.MulticastQPs),
		max_pkeys:                 1, local_ca_ack_delay: ackDelay, phys_port_cnt: C.uint8_t(attrs.Ports),
	}
	copy(as[[len(a.fw_ver) - 1]byte](&a.fw_ver)[:], attrs.Firmware)
	binary.BigEndian.PutUint64(as[[8]byte](&a.node_guid)[:], attrs.GUID)
	a.sys_image_guid = a.node_guid

	// The adapter pins nothing, so all paging is on demand.
	const messages = C.IBV_ODP_SUPPORT_SEND | C.IBV_ODP_SUPPORT_RECV | C.IBV_ODP_SUPPORT_SRQ_RECV
	out.odp_caps.general_caps = C.IBV_ODP_SUPPORT | C.IBV_ODP_SUPPORT_IMPLICIT
	odp := &out.odp_caps.per_transport_caps
	odp.ud_odp_caps, odp.uc_odp_caps = messages, messages|C.IBV_ODP_SUPPORT_WRITE
	odp.rc_odp_caps = odp.uc_odp_caps | C.IBV_ODP_SUPPORT_READ | C.IBV_ODP_SUPPORT_ATOMIC

	out.completion_timestamp_mask, out.hca_core_clock = math.MaxUint64, clockKHz
	out.device_cap_flags_ex = C.uint64_t(a.device_cap_flags)
	out.max_dm_size, out.phys_port_cnt_ex = deviceMemorySize, C.uint32_t(attrs.Ports)
	return 0
}

//export vb_query_port
func vb_query_port(port C.uint32_t, out *C.struct_ibv_port_attr) C.int {
	p, err := device.Port(int(port))
	if err != nil {
		return errno(err)
	}
	gids, err := device.GIDs(int(port))
	*out = C.struct_ibv_port_attr{
		state: uint32(p.State), max_mtu: mtuCode(p.MaxMTU), active_mtu: mtuCode(p.MTU),
		gid_tbl_len: gidTableLen, pkey_tbl_len: 1, max_vl_num: 1,
		port_cap_flags: C.IBV_PORT_CM_SUP | C.IBV_PORT_IP_BASED_GIDS,
		max_msg_sz:     C.uint32_t(device.Attrs().Limits.MessageSize),
		active_width:   width4X, active_speed: speedEDR, phys_state: physLinkUp,
		link_layer: C.uint8_t(p.LinkLayer), flags: C.IBV_QPF_GRH_REQUIRED,
	}
	for _, g := range gids {
		out.gid_tbl_len = max(out.gid_tbl_len, C.int(g.Index+1))
	}
	return errno(err)
}

//export vb_query_gid
func vb_query_gid(port, index C.uint32_t, out *C.struct_ibv_gid_entry) C.int {
	gids, err := device.GIDs(int(port))
	if err != nil {
		return errno(err)
	}
	for _, g := range gids {
		if g.Index != int(index) {
			continue
		}
		*out = C.struct_ibv_gid_entry{gid: g.GID, gid_index: index, port_num: port, gid_type: C.uint32_t(g.Type)}
		if netdev, err := net.InterfaceByName(g.Interface); err == nil {
			out.ndev_ifindex = C.uint32_t(netdev.Index)
		}
		return 0
	}
	if index < gidTableLen {
		return C.ENODATA
	}
	return C.EINVAL
}

//export vb_query_clock
func vb_query_clock(ns *C.uint64_t) C.int {
	*ns = C.uint64_t(device.Timestamp())
	return 0
}

// findGID returns the first of the port's GIDs that matches.
func findGID(matches func(driver.GID) bool) (driver.GIDEntry, bool) {
	gids, _ := device.GIDs(1) // a closed device has none
	for _, g := range gids {
		if matches(g.GID) {
			return g, true
		}
	}
	return driver.GIDEntry{}, false
}
