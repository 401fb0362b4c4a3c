/* Completion queues, with both polling interfaces, and their channels. */
#include "ibverbs.h"

#define FETCH 16

struct vb_cq {
	struct ibv_cq_ex ex;
	/* The extended interface shows one completion at a time, but fetches several
	 * per call into Go: wc[next..count) wait, and wc[next-1] is being read. */
	pthread_mutex_t polling;
	int next, count;
	struct ibv_wc wc[FETCH];
	uint64_t timestamps[FETCH];
};

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	struct ibv_comp_channel *channel = vb_new(sizeof(*channel));

	if (!channel)
		return NULL;
	channel->context = context;
	return vb_made(channel, verbena_open_channel(channel, &channel->fd));
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	if (vb_live(channel) && __atomic_load_n(&channel->refcnt, __ATOMIC_ACQUIRE))
		return vb_code(EBUSY);
	verbena_close_channel(channel, channel->fd);
	return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
	int err;

	/* ENOMSG: the event went with its CQ. */
	do
		err = verbena_wait_channel(channel, channel->fd) ?: verbena_core.next_cq_event(channel, cq);
	while (err == ENOMSG);
	if (!err)
		*cq_context = (*cq)->cq_context;
	return vb_minus(err);
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned int count)
{
	vb_ack(&cq->mutex, &cq->cond, &cq->comp_events_completed, count);
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
	return vb_code(VB_CALL(cq, arm_cq, cq, solicited_only));
}

static int poll_cq(struct ibv_cq *ibv, int room, struct ibv_wc *wc)
{
	struct vb_cq *cq = (struct vb_cq *)ibv;
	int n = 0;

	if (!vb_live(cq))
		return -vb_code(EIO);
	if (cq->next != cq->count) {
		pthread_mutex_lock(&cq->polling);
		while (n < room && cq->next < cq->count)
			wc[n++] = cq->wc[cq->next++];
		pthread_mutex_unlock(&cq->polling);
	}
	if (n == 0 && (n = verbena_core.poll_cq(ibv, room, wc, NULL)) < 0)
		errno = -n;
	return n;
}

static int next_poll(struct ibv_cq_ex *ex)
{
	struct vb_cq *cq = (struct vb_cq *)ex;

	if (cq->next == cq->count) {
		int n = verbena_core.poll_cq(ibv_cq_ex_to_cq(ex), FETCH, cq->wc, cq->timestamps);

		if (n <= 0)
			return n ? -n : ENOENT;
		cq->next = 0;
		cq->count = n;
	}
	ex->wr_id = cq->wc[cq->next].wr_id;
	ex->status = cq->wc[cq->next++].status;
	return 0;
}

static void end_poll(struct ibv_cq_ex *ex)
{
	pthread_mutex_unlock(&((struct vb_cq *)ex)->polling);
}

static int start_poll(struct ibv_cq_ex *ex, struct ibv_poll_cq_attr *attr)
{
	int err;

	if (attr && attr->comp_mask)
		return EINVAL;
	if (!vb_live(ex))
		return EIO;
	pthread_mutex_lock(&((struct vb_cq *)ex)->polling);
	err = next_poll(ex);
	if (err)
		end_poll(ex);
	return err;
}

#define FIELDS(X) \
	X(enum ibv_wc_opcode, opcode) \
	X(uint32_t, vendor_err) \
	X(uint32_t, byte_len) \
	X(__be32, imm_data) \
	X(uint32_t, qp_num) \
	X(uint32_t, src_qp) \
	X(unsigned int, wc_flags) \
	X(uint32_t, slid) \
	X(uint8_t, sl) \
	X(uint8_t, dlid_path_bits)

#define READER(type, field) \
	static type read_##field(struct ibv_cq_ex *ex) \
	{ \
		struct vb_cq *cq = (struct vb_cq *)ex; \
		return cq->wc[cq->next - 1].field; \
	}
FIELDS(READER)

static uint64_t read_completion_ts(struct ibv_cq_ex *ex)
{
	struct vb_cq *cq = (struct vb_cq *)ex;

	return cq->timestamps[cq->next - 1];
}

static int check_cq_attr(struct ibv_context *context, const struct ibv_cq_init_attr_ex *attr)
{
	uint32_t flags = attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS ? attr->flags : 0;

	if (attr->comp_mask & ~(IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD) || (int)attr->cqe < 1 ||
	    attr->comp_vector >= (uint32_t)context->num_comp_vectors)
		return EINVAL;
	if (flags & ~(IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN) ||
	    attr->wc_flags & ~(uint64_t)(IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP))
		return EOPNOTSUPP;
	return vb_check_alloc_type("MLX_CQ_ALLOC_TYPE");
}

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
	struct vb_cq *cq = vb_code(check_cq_attr(context, attr)) ? NULL : vb_new(sizeof(*cq));
	int err;

	if (!cq)
		return NULL;
#define SET_READER(type, field) .read_##field = read_##field,
	cq->ex = (struct ibv_cq_ex){
		.context = context,
		.channel = attr->channel,
		.cq_context = attr->cq_context,
		.cqe = attr->cqe,
		.mutex = PTHREAD_MUTEX_INITIALIZER,
		.cond = PTHREAD_COND_INITIALIZER,
		.start_poll = start_poll,
		.next_poll = next_poll,
		.end_poll = end_poll,
		.read_completion_ts = read_completion_ts,
		FIELDS(SET_READER)
	};
	pthread_mutex_init(&cq->polling, NULL);
	err = VB_CONTEXT_CALL(context, create_cq, ibv_cq_ex_to_cq(&cq->ex),
			      !!(attr->wc_flags & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP));
	if (!err && attr->channel)
		__atomic_add_fetch(&attr->channel->refcnt, 1, __ATOMIC_RELEASE);
	return vb_made(cq, err);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *cq_context,
			     struct ibv_comp_channel *channel, int vector)
{
	struct ibv_cq_init_attr_ex attr = { .cqe = size, .cq_context = cq_context, .channel = channel, .comp_vector = vector };

	return ibv_cq_ex_to_cq(create_cq_ex(context, &attr));
}

int ibv_resize_cq(struct ibv_cq *cq, int size)
{
	return vb_code(size < 1 ? EINVAL : VB_CALL(cq, resize_cq, cq, size));
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	if (vb_live(cq)) {
		if (vb_code(verbena_core.destroy(cq)))
			return errno;
		vb_await_acks(&cq->mutex, &cq->cond, &cq->comp_events_completed, vb_head(cq)->channel_events);
		vb_await_acks(&cq->mutex, &cq->cond, &cq->async_events_completed, vb_head(cq)->async_events);
	}
	if (cq->channel)
		__atomic_sub_fetch(&cq->channel->refcnt, 1, __ATOMIC_RELEASE);
	vb_free(cq);
	return 0;
}

void vb_cq_ops(struct verbs_context *verbs)
{
	verbs->create_cq_ex = create_cq_ex;
	verbs->context.ops.poll_cq = poll_cq;
	verbs->context.ops.req_notify_cq = req_notify_cq;
}
