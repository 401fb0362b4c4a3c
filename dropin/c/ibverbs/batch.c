/* The ibv_wr_ interface. It builds an ordinary list of requests, which
 * ibv_wr_complete posts with one call into Go. */
#include <sys/param.h>

#include "ibverbs.h"

#define QP(ex) ((struct vb_qp *)(ex))

static struct vb_slot *slot_at(struct vb_batch *batch, uint32_t i)
{
	return (struct vb_slot *)((char *)batch->slots + i * batch->slot_size);
}

struct vb_slot *verbena_batch_add(struct vb_qp *qp, enum ibv_wr_opcode opcode)
{
	struct vb_batch *batch = &qp->batch;
	struct vb_slot *slot;

	if (batch->setters)
		vb_batch_fail(qp, EINVAL);
	if (batch->count == qp->cap.max_send_wr)
		vb_batch_fail(qp, ENOMEM);
	if (batch->err)
		return NULL;
	slot = slot_at(batch, batch->count++);
	batch->used = MAX(batch->used, batch->count);
	slot->wr = (struct ibv_send_wr){
		.wr_id = qp->ex.wr_id,
		.sg_list = (struct ibv_sge *)(slot + 1),
		.opcode = opcode,
		.send_flags = qp->ex.wr_flags & ~IBV_SEND_INLINE,
	};
	if (batch->last)
		batch->last->wr.next = &slot->wr;
	return batch->last = slot;
}

/* After a failure, the builders write to a request that nobody reads. */
static __thread struct ibv_send_wr discarded;

static struct ibv_send_wr *add(struct ibv_qp_ex *ex, enum ibv_wr_opcode opcode)
{
	struct vb_slot *slot = verbena_batch_add(QP(ex), opcode);

	return slot ? &slot->wr : &discarded;
}

/* Returns the request that a setter is about. */
static struct ibv_send_wr *current(struct ibv_qp_ex *ex)
{
	struct vb_batch *batch = &QP(ex)->batch;

	if (!batch->last || batch->last->wr.opcode == IBV_WR_DRIVER1)
		vb_batch_fail(QP(ex), EINVAL);
	return batch->err ? NULL : &batch->last->wr;
}

static void start(struct ibv_qp_ex *ex)
{
	struct vb_batch *batch = &QP(ex)->batch;

	pthread_mutex_lock(&batch->mutex);
	batch->last = NULL;
	batch->count = batch->setters = batch->err = 0;
}

static void abandon(struct ibv_qp_ex *ex)
{
	pthread_mutex_unlock(&QP(ex)->batch.mutex);
}

static int complete(struct ibv_qp_ex *ex)
{
	struct vb_batch *batch = &QP(ex)->batch;
	struct ibv_send_wr *bad;
	int err = batch->err ?: batch->setters ? EINVAL : 0;

	if (!err && batch->count)
		err = VB_CALL(ex, post_send, &ex->qp_base, &batch->slots->wr, &bad, true);
	abandon(ex);
	return vb_code(err);
}

static void send_plain(struct ibv_qp_ex *ex)
{
	add(ex, IBV_WR_SEND);
}

static void send_imm(struct ibv_qp_ex *ex, __be32 imm)
{
	add(ex, IBV_WR_SEND_WITH_IMM)->imm_data = imm;
}

static void send_inv(struct ibv_qp_ex *ex, uint32_t key)
{
	add(ex, IBV_WR_SEND_WITH_INV)->invalidate_rkey = key;
}

static void local_inv(struct ibv_qp_ex *ex, uint32_t key)
{
	add(ex, IBV_WR_LOCAL_INV)->invalidate_rkey = key;
}

static void rdma_read(struct ibv_qp_ex *ex, uint32_t key, uint64_t addr)
{
	add(ex, IBV_WR_RDMA_READ)->wr.rdma = (vb_wr_rdma){ addr, key };
}

static void rdma_write(struct ibv_qp_ex *ex, uint32_t key, uint64_t addr)
{
	add(ex, IBV_WR_RDMA_WRITE)->wr.rdma = (vb_wr_rdma){ addr, key };
}

static void rdma_write_imm(struct ibv_qp_ex *ex, uint32_t key, uint64_t addr, __be32 imm)
{
	struct ibv_send_wr *wr = add(ex, IBV_WR_RDMA_WRITE_WITH_IMM);

	wr->wr.rdma = (vb_wr_rdma){ addr, key };
	wr->imm_data = imm;
}

static void compare_swap(struct ibv_qp_ex *ex, uint32_t key, uint64_t addr, uint64_t compare, uint64_t swap)
{
	add(ex, IBV_WR_ATOMIC_CMP_AND_SWP)->wr.atomic = (vb_wr_atomic){ addr, compare, swap, key };
}

static void fetch_add(struct ibv_qp_ex *ex, uint32_t key, uint64_t addr, uint64_t addend)
{
	add(ex, IBV_WR_ATOMIC_FETCH_AND_ADD)->wr.atomic = (vb_wr_atomic){ addr, addend, 0, key };
}

static void bind_mw(struct ibv_qp_ex *ex, struct ibv_mw *mw, uint32_t key, const struct ibv_mw_bind_info *info)
{
	add(ex, IBV_WR_BIND_MW)->bind_mw = (vb_wr_bind){ mw, key, *info };
}

static void set_ud_addr(struct ibv_qp_ex *ex, struct ibv_ah *ah, uint32_t qpn, uint32_t qkey)
{
	struct ibv_send_wr *wr = current(ex);

	if (wr)
		wr->wr.ud = (vb_wr_ud){ ah, qpn, qkey };
}

static void set_sge_list(struct ibv_qp_ex *ex, size_t count, const struct ibv_sge *list)
{
	struct ibv_send_wr *wr;

	if (count > MAX(QP(ex)->cap.max_send_sge, 1))
		vb_batch_fail(QP(ex), EINVAL);
	if (!(wr = current(ex)))
		return;
	for (wr->num_sge = 0; (size_t)wr->num_sge < count; wr->num_sge++)
		wr->sg_list[wr->num_sge] = list[wr->num_sge];
}

static void set_sge(struct ibv_qp_ex *ex, uint32_t key, uint64_t addr, uint32_t length)
{
	set_sge_list(ex, 1, &(struct ibv_sge){ addr, length, key });
}

/* The caller may reuse its buffers at once, so they are copied behind the one SGE. */
static void set_inline_data_list(struct ibv_qp_ex *ex, size_t count, const struct ibv_data_buf *list)
{
	struct ibv_send_wr *wr = current(ex);
	size_t length = 0;
	char *data;

	if (!wr)
		return;
	data = (char *)(wr->sg_list + 1);
	for (size_t i = 0; i < count; i++) {
		if (list[i].length > QP(ex)->cap.max_inline_data - length) {
			vb_batch_fail(QP(ex), EINVAL);
			return;
		}
		if (list[i].length)
			memcpy(data + length, list[i].addr, list[i].length);
		length += list[i].length;
	}
	wr->sg_list[0] = (struct ibv_sge){ (uintptr_t)data, length, 0 };
	wr->num_sge = 1;
	wr->send_flags |= IBV_SEND_INLINE;
}

static void set_inline_data(struct ibv_qp_ex *ex, void *addr, size_t length)
{
	set_inline_data_list(ex, 1, &(struct ibv_data_buf){ addr, length });
}

static void atomic_write(struct ibv_qp_ex *ex, uint32_t key, uint64_t addr, const void *word)
{
	add(ex, IBV_WR_ATOMIC_WRITE)->wr.rdma = (vb_wr_rdma){ addr, key };
	set_inline_data(ex, (void *)word, sizeof(uint64_t));
}

int vb_batch_init(struct vb_qp *qp)
{
	struct vb_batch *batch = &qp->batch;
	struct ibv_qp_ex *ex = &qp->ex;
	size_t sges = qp->cap.max_send_sge * sizeof(struct ibv_sge);
	size_t data = sizeof(struct ibv_sge) + roundup(qp->cap.max_inline_data, 8);

	batch->slot_size = sizeof(struct vb_slot) + MAX(sges, data);
	batch->slots = calloc(qp->cap.max_send_wr + 1, batch->slot_size);
	if (!batch->slots)
		return ENOMEM;
	pthread_mutex_init(&batch->mutex, NULL);
	ex->wr_start = start;
	ex->wr_complete = complete;
	ex->wr_abort = abandon;
	ex->wr_send = send_plain;
	ex->wr_send_imm = send_imm;
	ex->wr_send_inv = send_inv;
	ex->wr_local_inv = local_inv;
	ex->wr_rdma_read = rdma_read;
	ex->wr_rdma_write = rdma_write;
	ex->wr_rdma_write_imm = rdma_write_imm;
	ex->wr_atomic_cmp_swp = compare_swap;
	ex->wr_atomic_fetch_add = fetch_add;
	ex->wr_atomic_write = atomic_write;
	ex->wr_bind_mw = bind_mw;
	ex->wr_set_ud_addr = set_ud_addr;
	ex->wr_set_sge = set_sge;
	ex->wr_set_sge_list = set_sge_list;
	ex->wr_set_inline_data = set_inline_data;
	ex->wr_set_inline_data_list = set_inline_data_list;
	return 0;
}

void vb_batch_free(struct vb_qp *qp)
{
	for (uint32_t i = 0; i < qp->batch.used; i++)
		free(slot_at(&qp->batch, i)->key);
	free(qp->batch.slots);
}
