package main

// A layout names the members of a C structure that the nic package uses.
type layout struct {
	name, cType string
	// prefix marks a structure that only the library allocates. It ends after
	// its last used member, since pthread types make its size vary by processor.
	prefix bool
	// fields holds "GoName GoType c.member" entries, separated by commas.
	fields string
}

var layouts = []layout{
	{"Device", "ibv_device", true, `Transport int32 transport_type, Name [64]byte name`},
	{"Context", "ibv_context", true, `Device uintptr device, AllocMW Func ops.alloc_mw, DeallocMW Func ops.dealloc_mw,
		PollCQ Func ops.poll_cq, ReqNotifyCQ Func ops.req_notify_cq, PostSRQRecv Func ops.post_srq_recv,
		PostSend Func ops.post_send, PostRecv Func ops.post_recv, AsyncFD int32 async_fd, Vectors int32 num_comp_vectors`},
	{"ExtendedContext", "verbs_context", true, `CreateCQEx Func create_cq_ex, QueryDeviceEx Func query_device_ex,
		Size uint64 sz, Context struct{} context`},
	{"DeviceAttr", "ibv_device_attr_ex", false, `Firmware [64]byte orig_attr.fw_ver, GUID [8]byte orig_attr.node_guid,
		MaxMRSize uint64 orig_attr.max_mr_size, VendorID uint32 orig_attr.vendor_id, PartID uint32 orig_attr.vendor_part_id,
		MaxQP int32 orig_attr.max_qp, MaxQPWR int32 orig_attr.max_qp_wr, Flags uint32 orig_attr.device_cap_flags,
		MaxSGE int32 orig_attr.max_sge, MaxReadSGE int32 orig_attr.max_sge_rd, MaxCQ int32 orig_attr.max_cq,
		MaxCQE int32 orig_attr.max_cqe, MaxMR int32 orig_attr.max_mr, MaxPD int32 orig_attr.max_pd,
		MaxResponderDepth int32 orig_attr.max_qp_rd_atom, MaxReadDepth int32 orig_attr.max_qp_init_rd_atom,
		Atomics int32 orig_attr.atomic_cap, MaxMW int32 orig_attr.max_mw, MaxGroups int32 orig_attr.max_mcast_grp,
		MaxGroupQPs int32 orig_attr.max_mcast_qp_attach, MaxAH int32 orig_attr.max_ah, MaxSRQ int32 orig_attr.max_srq,
		MaxSRQWR int32 orig_attr.max_srq_wr, MaxSRQSGE int32 orig_attr.max_srq_sge, Ports uint8 orig_attr.phys_port_cnt,
		TimestampMask uint64 completion_timestamp_mask, ClockKHz uint64 hca_core_clock`},
	{"PortAttr", "ibv_port_attr", false, `State int32 state, MaxMTU int32 max_mtu, MTU int32 active_mtu, GIDs int32 gid_tbl_len,
		MaxMessage uint32 max_msg_sz, LID uint16 lid, LinkLayer uint8 link_layer, Flags uint8 flags`},
	{"GIDEntry", "ibv_gid_entry", false, `GID [16]byte gid, Index uint32 gid_index, Port uint32 port_num, Type uint32 gid_type,
		Interface uint32 ndev_ifindex`},
	{"AsyncEvent", "ibv_async_event", false, `Element uintptr element, Type int32 event_type`},
	{"Channel", "ibv_comp_channel", true, `FD int32 fd`},
	{"MR", "ibv_mr", false, `Context uintptr context, PD uintptr pd, LKey uint32 lkey, RKey uint32 rkey`},
	{"MW", "ibv_mw", true, `RKey uint32 rkey`},
	{"CQ", "ibv_cq", true, `Size int32 cqe`},
	{"CQInit", "ibv_cq_init_attr_ex", false, `Size uint32 cqe, Channel uintptr channel, Vector uint32 comp_vector, Fields uint64 wc_flags`},
	{"PollAttr", "ibv_poll_cq_attr", false, `Mask uint32 comp_mask`},
	{"WC", "ibv_wc", false, `ID uint64 wr_id, Status uint32 status, Opcode uint32 opcode, VendorErr uint32 vendor_err,
		Len uint32 byte_len, Imm uint32 imm_data, QPN uint32 qp_num, SourceQPN uint32 src_qp, Flags uint32 wc_flags,
		SourceLID uint16 slid, ServiceLevel uint8 sl`},
	{"AHAttr", "ibv_ah_attr", false, `GID [16]byte grh.dgid, FlowLabel uint32 grh.flow_label, GIDIndex uint8 grh.sgid_index,
		HopLimit uint8 grh.hop_limit, TrafficClass uint8 grh.traffic_class, LID uint16 dlid, ServiceLevel uint8 sl,
		PathBits uint8 src_path_bits, Rate uint8 static_rate, Global uint8 is_global, Port uint8 port_num`},
	{"SRQAttr", "ibv_srq_attr", false, `Depth uint32 max_wr, SGEs uint32 max_sge, Limit uint32 srq_limit`},
	{"SRQInit", "ibv_srq_init_attr", false, `Attr SRQAttr attr`},
	{"QP", "ibv_qp", true, `Num uint32 qp_num`},
	{"QPInit", "ibv_qp_init_attr", false, `SendCQ uintptr send_cq, RecvCQ uintptr recv_cq, SRQ uintptr srq,
		SendDepth uint32 cap.max_send_wr, RecvDepth uint32 cap.max_recv_wr, SendSGEs uint32 cap.max_send_sge,
		RecvSGEs uint32 cap.max_recv_sge, Inline uint32 cap.max_inline_data, Type int32 qp_type`},
	{"QPAttr", "ibv_qp_attr", false, `State int32 qp_state, CurState int32 cur_qp_state, PathMTU int32 path_mtu, QKey uint32 qkey,
		RecvPSN uint32 rq_psn, SendPSN uint32 sq_psn, DestQPN uint32 dest_qp_num, Access uint32 qp_access_flags,
		Address AHAttr ah_attr, PKeyIndex uint16 pkey_index, NotifyDrained uint8 en_sqd_async_notify,
		Draining uint8 sq_draining, ReadDepth uint8 max_rd_atomic, ResponderDepth uint8 max_dest_rd_atomic,
		MinRNRTimer uint8 min_rnr_timer, Port uint8 port_num, Timeout uint8 timeout, RetryCount uint8 retry_cnt,
		RNRRetry uint8 rnr_retry`},
	{"SGE", "ibv_sge", false, `Addr uint64 addr, Len uint32 length, Key uint32 lkey`},
	{"RecvWR", "ibv_recv_wr", false, `ID uint64 wr_id, Next uintptr next, SGEs uintptr sg_list, NumSGEs int32 num_sge`},
	{"SendWR", "ibv_send_wr", false, `ID uint64 wr_id, Next uintptr next, SGEs uintptr sg_list, NumSGEs int32 num_sge,
		Opcode uint32 opcode, Flags uint32 send_flags, Imm uint32 imm_data, Addr uint64 wr.rdma.remote_addr, Key uint32 wr.rdma.rkey,
		Window uintptr bind_mw.mw, NewKey uint32 bind_mw.rkey, Region uintptr bind_mw.bind_info.mr,
		BindAddr uint64 bind_mw.bind_info.addr, BindLen uint64 bind_mw.bind_info.length,
		BindAccess uint32 bind_mw.bind_info.mw_access_flags`},
	{"AtomicWR", "ibv_send_wr", false, `Addr uint64 wr.atomic.remote_addr, CompareOrAdd uint64 wr.atomic.compare_add,
		Swap uint64 wr.atomic.swap, Key uint32 wr.atomic.rkey`},
	{"DatagramWR", "ibv_send_wr", false, `AH uintptr wr.ud.ah, QPN uint32 wr.ud.remote_qpn, QKey uint32 wr.ud.remote_qkey`},
	{"EventChannel", "rdma_event_channel", true, `FD int32 fd`},
	{"ID", "rdma_cm_id", true, `Context uintptr verbs, Source [128]byte route.addr.src_storage,
		Destination [128]byte route.addr.dst_storage, Port uint8 port_num`},
	{"ConnParam", "rdma_conn_param", false, `Data uintptr private_data, DataLen uint8 private_data_len,
		ResponderDepth uint8 responder_resources, ReadDepth uint8 initiator_depth, FlowControl uint8 flow_control,
		RetryCount uint8 retry_count, RNRRetry uint8 rnr_retry_count, SRQ uint8 srq, QPN uint32 qp_num`},
	{"CMEvent", "rdma_cm_event", false, `ID uintptr id, Listener uintptr listen_id, Type int32 event, Status int32 status,
		Conn ConnParam param.conn`},
	{"DatagramEvent", "rdma_cm_event", false, `Address AHAttr param.ud.ah_attr, QPN uint32 param.ud.qp_num, QKey uint32 param.ud.qkey`},
}

// Members that follow a pthread type. Their offsets are given from the end of
// that type, whose size is the one thing that differs between processors.
var tails = []struct {
	after string
	layout
}{
	{"mutex", layout{"ContextTail", "ibv_context", true, `Extended uintptr abi_compat`}},
	{"mutex", layout{"CQTail", "ibv_cq_ex", true, `Status uint32 status, ID uint64 wr_id, Start Func start_poll, Next Func next_poll,
		End Func end_poll, Opcode Func read_opcode, VendorErr Func read_vendor_err, Len Func read_byte_len, Imm Func read_imm_data,
		QPN Func read_qp_num, SourceQPN Func read_src_qp, Flags Func read_wc_flags, SourceLID Func read_slid,
		ServiceLevel Func read_sl, Timestamp Func read_completion_ts`}},
}

// constants holds "GoName C_EXPRESSION" entries, separated by commas.
const constants = `TransportIWARP IBV_TRANSPORT_IWARP, LinkEthernet IBV_LINK_LAYER_ETHERNET, PortNeedsGRH IBV_QPF_GRH_REQUIRED,
	HasWindows IBV_DEVICE_MEM_WINDOW, HasWindows2A IBV_DEVICE_MEM_WINDOW_TYPE_2A, HasWindows2B IBV_DEVICE_MEM_WINDOW_TYPE_2B,
	SendFence IBV_SEND_FENCE, SendSignaled IBV_SEND_SIGNALED, SendSolicited IBV_SEND_SOLICITED, SendInline IBV_SEND_INLINE,
	WCChecksumOK IBV_WC_IP_CSUM_OK, WCStandardFields IBV_WC_STANDARD_FLAGS, WCTimestamp IBV_WC_EX_WITH_COMPLETION_TIMESTAMP,
	SRQLimit IBV_SRQ_LIMIT, MTU256 IBV_MTU_256,
	ContextMutex offsetof(struct ibv_context;mutex), CQMutex offsetof(struct ibv_cq_ex;mutex),
	SpaceTCP RDMA_PS_TCP, SpaceUDP RDMA_PS_UDP, UDPQKey RDMA_UDP_QKEY,
	AddrResolved RDMA_CM_EVENT_ADDR_RESOLVED, AddrError RDMA_CM_EVENT_ADDR_ERROR, RouteResolved RDMA_CM_EVENT_ROUTE_RESOLVED,
	RouteError RDMA_CM_EVENT_ROUTE_ERROR, ConnectRequest RDMA_CM_EVENT_CONNECT_REQUEST,
	ConnectResponse RDMA_CM_EVENT_CONNECT_RESPONSE, ConnectError RDMA_CM_EVENT_CONNECT_ERROR,
	Unreachable RDMA_CM_EVENT_UNREACHABLE, Rejected RDMA_CM_EVENT_REJECTED, Established RDMA_CM_EVENT_ESTABLISHED,
	Disconnected RDMA_CM_EVENT_DISCONNECTED, DeviceRemoval RDMA_CM_EVENT_DEVICE_REMOVAL,
	MulticastJoin RDMA_CM_EVENT_MULTICAST_JOIN, AddrChange RDMA_CM_EVENT_ADDR_CHANGE, TimewaitExit RDMA_CM_EVENT_TIMEWAIT_EXIT`
