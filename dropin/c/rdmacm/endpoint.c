/* The conveniences that make an id's queues for it. */
#include "rdmacm.h"

#define RESOLVE_TIMEOUT_MS 2000

static int make_cq(struct rdma_cm_id *id, struct ibv_comp_channel **channel, struct ibv_cq **cq, uint32_t size)
{
	if (*cq || !size)
		return 0;
	*channel = ibv_create_comp_channel(id->verbs);
	*cq = *channel ? ibv_create_cq(id->verbs, size, id, *channel, 0) : NULL;
	return *cq ? 0 : errno;
}

static void destroy_cq(struct ibv_comp_channel **channel, struct ibv_cq **cq)
{
	if (*cq)
		ibv_destroy_cq(*cq);
	if (*channel)
		ibv_destroy_comp_channel(*channel);
	*cq = NULL;
	*channel = NULL;
}

static int move_qp(struct rdma_cm_id *id, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = { .qp_state = state };
	int mask;

	return CM_CALL(id, cm_qp_attr, &attr, &mask) ?: ibv_modify_qp(id->qp, &attr, mask);
}

static int make_qp(struct rdma_cm_id *id, struct ibv_qp_init_attr_ex *attr)
{
	int err = make_cq(id, &id->recv_cq_channel, &id->recv_cq, attr->recv_cq ? 0 : attr->cap.max_recv_wr) ?:
		  make_cq(id, &id->send_cq_channel, &id->send_cq, attr->send_cq ? 0 : attr->cap.max_send_wr);

	if (err)
		return err;
	attr->recv_cq = attr->recv_cq ?: id->recv_cq;
	attr->send_cq = attr->send_cq ?: id->send_cq;
	attr->srq = attr->srq ?: id->srq;
	id->qp = ibv_create_qp_ex(id->verbs, attr);
	if (!id->qp)
		return errno;
	err = move_qp(id, IBV_QPS_INIT);
	if (!err && id->qp->qp_type == IBV_QPT_UD)
		err = move_qp(id, IBV_QPS_RTR) ?: move_qp(id, IBV_QPS_RTS);
	return err;
}

int rdma_create_qp_ex(struct rdma_cm_id *id, struct ibv_qp_init_attr_ex *attr)
{
	int err;

	if (id->qp || !id->verbs)
		return vb_minus(EINVAL);
	if (!(attr->comp_mask & IBV_QP_INIT_ATTR_PD) || !attr->pd) {
		attr->comp_mask |= IBV_QP_INIT_ATTR_PD;
		attr->pd = id->pd;
	}
	err = attr->pd->context == id->verbs ? make_qp(id, attr) : EINVAL;
	if (err)
		rdma_destroy_qp(id);
	else
		id->pd = attr->pd;
	return vb_minus(err);
}

int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct ibv_qp_init_attr_ex ex = { 0 };

	memcpy(&ex, attr, sizeof(*attr));
	ex.comp_mask = IBV_QP_INIT_ATTR_PD;
	ex.pd = pd;
	if (rdma_create_qp_ex(id, &ex))
		return -1;
	memcpy(attr, &ex, sizeof(*attr));
	return 0;
}

void rdma_destroy_qp(struct rdma_cm_id *id)
{
	if (id->qp)
		ibv_destroy_qp(id->qp);
	id->qp = NULL;
	destroy_cq(&id->recv_cq_channel, &id->recv_cq);
	destroy_cq(&id->send_cq_channel, &id->send_cq);
}

int rdma_create_srq_ex(struct rdma_cm_id *id, struct ibv_srq_init_attr_ex *attr)
{
	if (id->srq || !id->verbs)
		return vb_minus(EINVAL);
	if (!(attr->comp_mask & IBV_SRQ_INIT_ATTR_PD) || !attr->pd) {
		attr->comp_mask |= IBV_SRQ_INIT_ATTR_PD;
		attr->pd = id->pd;
	}
	id->srq = attr->pd->context == id->verbs ? ibv_create_srq_ex(id->verbs, attr) : vb_null(EINVAL);
	if (!id->srq)
		return -1;
	id->pd = attr->pd;
	return 0;
}

int rdma_create_srq(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
	struct ibv_srq_init_attr_ex ex = { attr->srq_context, attr->attr, IBV_SRQ_INIT_ATTR_PD, .pd = pd };
	int result = rdma_create_srq_ex(id, &ex);

	attr->attr = ex.attr;
	return result;
}

void rdma_destroy_srq(struct rdma_cm_id *id)
{
	if (id->srq)
		ibv_destroy_srq(id->srq);
	id->srq = NULL;
}

static int prepare_ep(struct rdma_cm_id *id, struct rdma_addrinfo *res, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	if (attr)
		attr->qp_type = id->qp_type;
	if (!(res->ai_flags & RAI_PASSIVE))
		return rdma_resolve_addr(id, res->ai_src_addr, res->ai_dst_addr, RESOLVE_TIMEOUT_MS) ||
		       rdma_resolve_route(id, RESOLVE_TIMEOUT_MS) || (attr && rdma_create_qp(id, pd, attr));
	id->pd = pd;
	if ((ID(id)->makes_qps = attr))
		ID(id)->qp_init_attr = *attr;
	return rdma_bind_addr(id, res->ai_src_addr);
}

int rdma_create_ep(struct rdma_cm_id **out, struct rdma_addrinfo *res, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct rdma_cm_id *id;
	int err;

	if (rdma_create_id(NULL, &id, NULL, res->ai_port_space))
		return -1;
	if (prepare_ep(id, res, pd, attr)) {
		err = errno;
		rdma_destroy_ep(id);
		return vb_minus(err);
	}
	*out = id;
	return 0;
}

void rdma_destroy_ep(struct rdma_cm_id *id)
{
	rdma_destroy_qp(id);
	rdma_destroy_srq(id);
	rdma_destroy_id(id);
}

int rdma_get_request(struct rdma_cm_id *listener, struct rdma_cm_id **out)
{
	struct ibv_qp_init_attr attr = ID(listener)->qp_init_attr;
	struct rdma_cm_id *id;
	int err;

	if (vb_finish(listener, ID(listener)->sync ? 0 : EINVAL))
		return -1;
	if (listener->event->event != RDMA_CM_EVENT_CONNECT_REQUEST)
		return vb_minus(EINVAL);
	id = listener->event->id;
	id->event = listener->event;
	listener->event = NULL;
	if (ID(listener)->makes_qps && rdma_create_qp(id, listener->pd, &attr)) {
		err = errno;
		rdma_destroy_id(id);
		return vb_minus(err);
	}
	*out = id;
	return 0;
}
