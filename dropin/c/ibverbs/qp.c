/* Queue pairs, shared receive queues and address handles. */
#include "ibverbs.h"

#define SEND_OPS (IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM)
#define UC_OPS \
	(SEND_OPS | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_LOCAL_INV | \
	 IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_SEND_WITH_INV)
#define RC_OPS \
	(UC_OPS | IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD | \
	 IBV_QP_EX_WITH_ATOMIC_WRITE)

static uint32_t create_flags(const struct ibv_qp_init_attr_ex *attr)
{
	return attr->comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS ? attr->create_flags : 0;
}

static int check_qp_attr(const struct ibv_qp_init_attr_ex *attr)
{
	uint32_t known = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
	uint64_t ops = attr->qp_type == IBV_QPT_RC ? RC_OPS : attr->qp_type == IBV_QPT_UC ? UC_OPS : SEND_OPS;

	if (attr->comp_mask & ~known || create_flags(attr) & ~IBV_QP_CREATE_BLOCK_SELF_MCAST_LB ||
	    (attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS && attr->send_ops_flags & ~ops))
		return EOPNOTSUPP;
	return attr->comp_mask & IBV_QP_INIT_ATTR_PD && attr->pd ? vb_check_alloc_type("MLX_QP_ALLOC_TYPE") : EINVAL;
}

struct ibv_qp *verbena_create_qp(struct ibv_qp_init_attr_ex *attr, bool extended)
{
	struct vb_qp *qp = vb_code(check_qp_attr(attr)) ? NULL : vb_new(sizeof(*qp));
	int err;

	if (!qp)
		return NULL;
	qp->ex.qp_base = (struct ibv_qp){
		.context = attr->pd->context,
		.qp_context = attr->qp_context,
		.pd = attr->pd,
		.send_cq = attr->send_cq,
		.recv_cq = attr->recv_cq,
		.srq = attr->srq,
		.qp_type = attr->qp_type,
		.mutex = PTHREAD_MUTEX_INITIALIZER,
		.cond = PTHREAD_COND_INITIALIZER,
	};
	qp->cap = attr->cap;
	qp->sq_sig_all = attr->sq_sig_all;
	err = VB_CALL(attr->pd, create_qp, &qp->ex.qp_base, &qp->cap, attr->sq_sig_all, create_flags(attr));
	if (!err && (extended || attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) && (err = vb_batch_init(qp)))
		vb_release(qp);
	if (!err)
		attr->cap = qp->cap;
	return vb_made(qp, err);
}

static struct ibv_qp *create_qp_ex(struct ibv_context *, struct ibv_qp_init_attr_ex *attr)
{
	return verbena_create_qp(attr, false);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct ibv_qp_init_attr_ex ex = { 0 };
	struct ibv_qp *qp;

	memcpy(&ex, attr, sizeof(*attr));
	ex.comp_mask = IBV_QP_INIT_ATTR_PD;
	ex.pd = pd;
	qp = verbena_create_qp(&ex, false);
	attr->cap = ex.cap;
	return qp;
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp)
{
	struct ibv_qp_ex *ex = (struct ibv_qp_ex *)qp;

	return ex->wr_start ? ex : NULL;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	if (vb_live(qp)) {
		if (vb_code(verbena_core.destroy(qp)))
			return errno;
		vb_await_acks(&qp->mutex, &qp->cond, &qp->events_completed, vb_head(qp)->async_events);
	}
	vb_batch_free((struct vb_qp *)qp);
	vb_free(qp);
	return 0;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	int err = VB_CALL(qp, modify_qp, qp, attr, mask);

	if (!err && mask & IBV_QP_STATE)
		qp->state = attr->qp_state;
	return vb_code(err);
}

int ibv_query_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init)
{
	struct vb_qp *qp = (struct vb_qp *)ibv;

	if (vb_code(VB_CALL(qp, query_qp, ibv, attr)))
		return errno;
	attr->cap = qp->cap;
	if (mask & IBV_QP_STATE)
		ibv->state = attr->qp_state;
	*init = (struct ibv_qp_init_attr){ ibv->qp_context, ibv->send_cq, ibv->recv_cq, ibv->srq,
					   qp->cap, ibv->qp_type, qp->sq_sig_all };
	return 0;
}

/* Only a message's last bytes are sure to be stored last. */
int ibv_query_qp_data_in_order(struct ibv_qp *, enum ibv_wr_opcode, uint32_t)
{
	return 0;
}

int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	return vb_code(VB_CALL(qp, attach_qp, qp, (void *)gid, lid, true));
}

int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	return vb_code(VB_CALL(qp, attach_qp, qp, (void *)gid, lid, false));
}

/* The core moves *bad only if it fails further down the list. */
#define POST(queue, call, wr, bad, ...) \
	({ \
		__typeof__(wr) failed = wr; \
		int err = VB_CALL(queue, call, queue, wr, &failed, ##__VA_ARGS__); \
		if (err && bad) \
			*bad = failed; \
		vb_code(err); \
	})

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	return POST(qp, post_send, wr, bad, false);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	return POST(qp, post_recv, wr, bad);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	return POST(srq, post_recv, wr, bad);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
	struct ibv_srq *srq = vb_code(vb_check_alloc_type("MLX_SRQ_ALLOC_TYPE")) ? NULL : vb_new(sizeof(*srq));

	if (!srq)
		return NULL;
	*srq = (struct ibv_srq){
		.context = pd->context,
		.srq_context = attr->srq_context,
		.pd = pd,
		.mutex = PTHREAD_MUTEX_INITIALIZER,
		.cond = PTHREAD_COND_INITIALIZER,
	};
	return vb_made(srq, VB_CALL(pd, create_srq, srq, &attr->attr));
}

/* The device does not claim IBV_DEVICE_SRQ_RESIZE. */
int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask)
{
	if (mask & ~IBV_SRQ_LIMIT)
		return vb_code(EINVAL);
	return mask ? vb_code(VB_CALL(srq, limit_srq, srq, attr->srq_limit)) : 0;
}

int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr)
{
	return vb_code(VB_CALL(srq, query_srq, srq, attr));
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
	if (vb_live(srq)) {
		if (vb_code(verbena_core.destroy(srq)))
			return errno;
		vb_await_acks(&srq->mutex, &srq->cond, &srq->events_completed, vb_head(srq)->async_events);
	}
	vb_free(srq);
	return 0;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
	struct ibv_ah *ah = vb_new(sizeof(*ah));

	if (!ah)
		return NULL;
	*ah = (struct ibv_ah){ .context = pd->context, .pd = pd };
	return vb_made(ah, VB_CALL(pd, create_ah, ah, attr));
}

int ibv_init_ah_from_wc(struct ibv_context *, uint8_t port, struct ibv_wc *wc, struct ibv_grh *grh,
			struct ibv_ah_attr *attr)
{
	*attr = (struct ibv_ah_attr){ .dlid = wc->slid, .port_num = port };
	return vb_minus(wc->wc_flags & IBV_WC_GRH ? VB_ASK(reply_path, grh, attr) : 0);
}

struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc, struct ibv_grh *grh, uint8_t port)
{
	struct ibv_ah_attr attr;

	return ibv_init_ah_from_wc(pd->context, port, wc, grh, &attr) ? NULL : ibv_create_ah(pd, &attr);
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
	return vb_delete(ah);
}

void vb_qp_ops(struct verbs_context *verbs)
{
	verbs->create_qp_ex = create_qp_ex;
	verbs->context.ops.post_send = post_send;
	verbs->context.ops.post_recv = post_recv;
	verbs->context.ops.post_srq_recv = post_srq_recv;
}
