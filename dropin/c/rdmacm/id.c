/* Communication identifiers. */
#include "rdmacm.h"

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **out, void *context, enum rdma_port_space ps)
{
	struct vb_id *id = vb_new(sizeof(*id));
	int err;

	if (!id)
		return -1;
	id->sync = !channel;
	id->id = (struct rdma_cm_id){
		.channel = channel ?: rdma_create_event_channel(),
		.context = context,
		.ps = ps,
		.qp_type = ps == RDMA_PS_UDP || ps == RDMA_PS_IPOIB ? IBV_QPT_UD : IBV_QPT_RC,
	};
	err = id->id.channel ? VB_CALL(id->id.channel, cm_create_id, id) : errno;
	if (err && id->sync && id->id.channel)
		rdma_destroy_event_channel(id->id.channel);
	if (!vb_made(id, err))
		return -1;
	*out = &id->id;
	return 0;
}

int rdma_destroy_id(struct rdma_cm_id *public)
{
	struct vb_id *id = ID(public);

	vb_drop_event(public);
	if (vb_live(id)) {
		verbena_core.destroy(id);
		vb_await_acks(&id->mutex, &id->cond, &id->events_completed, vb_head(id)->channel_events);
	}
	if (id->sync)
		rdma_destroy_event_channel(public->channel);
	vb_free(id);
	return 0;
}

int rdma_migrate_id(struct rdma_cm_id *id, struct rdma_event_channel *to)
{
	struct rdma_event_channel *from = id->channel, *channel;
	int err;

	if (ID(id)->sync && !to)
		return vb_minus(EINVAL);
	channel = to ?: rdma_create_event_channel();
	if (!channel)
		return -1;
	err = CM_CALL(id, cm_migrate, channel);
	if (err) {
		if (!to)
			rdma_destroy_event_channel(channel);
		return vb_minus(err);
	}
	id->channel = channel;
	if (ID(id)->sync) {
		vb_drop_event(id);
		rdma_destroy_event_channel(from);
	}
	ID(id)->sync = !to;
	return 0;
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr)
{
	return vb_minus(CM_CALL(id, cm_bind, addr) ?: vb_adopt(id));
}

int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *src, struct sockaddr *dst, int)
{
	return vb_finish(id, CM_CALL(id, cm_resolve_addr, src, dst) ?: vb_adopt(id));
}

int rdma_resolve_route(struct rdma_cm_id *id, int)
{
	return vb_finish(id, CM_CALL(id, cm_resolve_route));
}

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
	return vb_minus(CM_CALL(id, cm_listen, backlog));
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *param)
{
	return vb_finish(id, CM_CALL(id, cm_connect, param));
}

/* No event follows the answer to a datagram service's request. */
int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *param)
{
	int err = CM_CALL(id, cm_accept, param);

	return id->qp_type == IBV_QPT_UD ? vb_minus(err) : vb_finish(id, err);
}

int rdma_reject(struct rdma_cm_id *id, const void *data, uint8_t length)
{
	return vb_minus(CM_CALL(id, cm_reject, (void *)data, length));
}

int rdma_establish(struct rdma_cm_id *id)
{
	return vb_minus(id->qp ? EINVAL : CM_CALL(id, cm_establish));
}

int rdma_notify(struct rdma_cm_id *id, enum ibv_event_type event)
{
	return vb_minus(event == IBV_EVENT_COMM_EST ? CM_CALL(id, cm_notify) : EINVAL);
}

int rdma_disconnect(struct rdma_cm_id *id)
{
	return vb_finish(id, CM_CALL(id, cm_disconnect));
}

int rdma_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *attr, int *mask)
{
	return vb_minus(CM_CALL(id, cm_qp_attr, attr, mask));
}

int rdma_set_option(struct rdma_cm_id *id, int level, int name, void *value, size_t size)
{
	bool small = name == RDMA_OPTION_ID_TOS || name == RDMA_OPTION_ID_ACK_TIMEOUT;

	if (level != RDMA_OPTION_ID || name < RDMA_OPTION_ID_TOS || name > RDMA_OPTION_ID_ACK_TIMEOUT)
		return vb_minus(ENOSYS);
	if (size != (small ? sizeof(uint8_t) : sizeof(int)))
		return vb_minus(EINVAL);
	return vb_minus(CM_CALL(id, cm_set_option, name, small ? *(uint8_t *)value : *(int *)value));
}

int rdma_join_multicast(struct rdma_cm_id *id, struct sockaddr *group, void *context)
{
	return vb_finish(id, CM_CALL(id, cm_join, group, false, (uintptr_t)context));
}

int rdma_join_multicast_ex(struct rdma_cm_id *id, struct rdma_cm_join_mc_attr_ex *attr, void *context)
{
	if (attr->comp_mask >= RDMA_CM_JOIN_MC_ATTR_RESERVED)
		return vb_minus(ENOTSUP);
	if (attr->comp_mask != (RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS) ||
	    attr->join_flags >= RDMA_MC_JOIN_FLAG_RESERVED)
		return vb_minus(EINVAL);
	return vb_finish(id, CM_CALL(id, cm_join, attr->addr, attr->join_flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER,
				     (uintptr_t)context));
}

int rdma_leave_multicast(struct rdma_cm_id *id, struct sockaddr *group)
{
	return vb_minus(CM_CALL(id, cm_leave, group));
}

/* The port is in the same place under IPv4 and IPv6. */

__be16 rdma_get_src_port(struct rdma_cm_id *id)
{
	return id->route.addr.src_sin.sin_port;
}

__be16 rdma_get_dst_port(struct rdma_cm_id *id)
{
	return id->route.addr.dst_sin.sin_port;
}
