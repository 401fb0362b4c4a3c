/* QPs that configure keys. The setters copy their arguments; the core makes the UMR. */
#include "../layer.h"

#define QP(mqp) container_of(mqp, struct vb_qp, dv)

#define KNOWN_MASK (MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS | MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS)
#define KNOWN_OPS (MLX5DV_QP_EX_WITH_MR_INTERLEAVED | MLX5DV_QP_EX_WITH_MR_LIST | MLX5DV_QP_EX_WITH_MKEY_CONFIGURE)
#define KNOWN_FLAGS \
	(MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE | MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE | MLX5DV_QP_CREATE_SIG_PIPELINING)

static void configure(struct mlx5dv_qp_ex *mqp, struct mlx5dv_mkey *mkey, uint8_t setters, struct mlx5dv_mkey_conf_attr *attr)
{
	struct vb_qp *qp = QP(mqp);
	struct vb_slot *slot;

	if (!(qp->ex.wr_flags & IBV_SEND_INLINE) || attr->comp_mask || attr->conf_flags & ~MLX5DV_MKEY_CONF_FLAG_RESET_SIG_ATTR)
		vb_batch_fail(qp, EOPNOTSUPP);
	if (!(slot = verbena_batch_add(qp, IBV_WR_DRIVER1)))
		return;
	if (!slot->key && !(slot->key = malloc(sizeof(*slot->key)))) {
		vb_batch_fail(qp, ENOMEM);
		return;
	}
	memset(slot->key, 0, offsetof(struct vb_key_work, entries));
	if (((struct vb_mkey *)mkey)->updates_tag)
		mkey->lkey = mkey->rkey = ibv_inc_rkey(mkey->lkey);
	slot->key->mkey = mkey;
	slot->key->key = mkey->lkey;
	slot->key->parts = attr->conf_flags ? VB_KEY_RESET_SIGNATURE : 0;
	slot->wr.sg_list = (struct ibv_sge *)slot->key;
	qp->batch.setters = setters;
}

/* Returns the work that a setter adds its part to, or NULL if the batch has failed. */
static struct vb_key_work *set(struct mlx5dv_qp_ex *mqp, enum vb_key_part part, bool valid)
{
	uint32_t layouts = VB_KEY_LIST | VB_KEY_INTERLEAVED;
	struct vb_batch *batch = &QP(mqp)->batch;

	if (batch->err)
		return NULL;
	if (!valid || !batch->setters || batch->last->key->parts & (part & layouts ? layouts : part)) {
		batch->err = EINVAL;
		return NULL;
	}
	batch->setters--;
	batch->last->key->parts |= part;
	return batch->last->key;
}

static void set_access(struct mlx5dv_qp_ex *mqp, uint32_t access)
{
	struct vb_key_work *work = set(mqp, VB_KEY_ACCESS, true);

	if (work)
		work->access = access;
}

static struct vb_key_work *set_layout(struct mlx5dv_qp_ex *mqp, enum vb_key_part part, uint16_t count)
{
	struct vb_key_work *work;

	if (count > VB_KEY_ENTRIES)
		vb_batch_fail(QP(mqp), ENOMEM);
	if ((work = set(mqp, part, count > 0)))
		work->count = count;
	return work;
}

static void set_list(struct mlx5dv_qp_ex *mqp, uint16_t count, const struct ibv_sge *sge)
{
	struct vb_key_work *work = set_layout(mqp, VB_KEY_LIST, count);

	for (int i = 0; work && i < count; i++)
		work->entries[i] = (struct mlx5dv_mr_interleaved){ sge[i].addr, sge[i].length, 0, sge[i].lkey };
}

static void set_interleaved(struct mlx5dv_qp_ex *mqp, uint32_t repeat, uint16_t count, const struct mlx5dv_mr_interleaved *data)
{
	struct vb_key_work *work = set_layout(mqp, VB_KEY_INTERLEAVED, count);

	if (!work)
		return;
	work->repeat = repeat;
	memcpy(work->entries, data, count * sizeof(*data));
}

static bool valid_domain(const struct mlx5dv_sig_block_domain *domain)
{
	return !domain || (!domain->comp_mask && domain->sig.dif && domain->sig_type <= MLX5DV_SIG_TYPE_CRC);
}

static void copy_domain(struct vb_sig_domain *to, const struct mlx5dv_sig_block_domain *from)
{
	if (!from)
		return;
	*to = (struct vb_sig_domain){ .present = true, .sig_type = from->sig_type, .block_size = from->block_size };
	if (from->sig_type == MLX5DV_SIG_TYPE_CRC)
		to->crc = *from->sig.crc;
	else
		to->dif = *from->sig.dif;
}

static void set_signature(struct mlx5dv_qp_ex *mqp, const struct mlx5dv_sig_block_attr *attr)
{
	struct vb_key_work *work = set(mqp, VB_KEY_SIGNATURE, !attr->comp_mask && valid_domain(attr->mem) && valid_domain(attr->wire));

	if (!work)
		return;
	copy_domain(&work->mem, attr->mem);
	copy_domain(&work->wire, attr->wire);
	work->sig_flags = attr->flags;
	work->check_mask = attr->check_mask;
	work->copy_mask = attr->copy_mask;
}

static void set_crypto(struct mlx5dv_qp_ex *mqp, const struct mlx5dv_crypto_attr *attr)
{
	struct vb_key_work *work = set(mqp, VB_KEY_CRYPTO, !attr->comp_mask);

	if (work)
		work->crypto = *attr;
}

static void mr_list(struct mlx5dv_qp_ex *mqp, struct mlx5dv_mkey *mkey, uint32_t access, uint16_t count, struct ibv_sge *sge)
{
	configure(mqp, mkey, 2, &(struct mlx5dv_mkey_conf_attr){ 0 });
	set_access(mqp, access);
	set_list(mqp, count, sge);
}

static void mr_interleaved(struct mlx5dv_qp_ex *mqp, struct mlx5dv_mkey *mkey, uint32_t access, uint32_t repeat,
			   uint16_t count, struct mlx5dv_mr_interleaved *data)
{
	configure(mqp, mkey, 2, &(struct mlx5dv_mkey_conf_attr){ 0 });
	set_access(mqp, access);
	set_interleaved(mqp, repeat, count, data);
}

struct ibv_qp *mlx5dv_create_qp(struct ibv_context *, struct ibv_qp_init_attr_ex *attr, struct mlx5dv_qp_init_attr *dv)
{
	uint64_t mask = dv ? dv->comp_mask : 0;
	uint64_t ops = mask & MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS ? dv->send_ops_flags : 0;
	uint32_t flags = mask & MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS ? dv->create_flags : 0;
	struct ibv_qp *qp;
	int err;

	if (mask & ~(uint64_t)KNOWN_MASK || ops & ~(uint64_t)KNOWN_OPS || flags & ~KNOWN_FLAGS || (ops && attr->qp_type == IBV_QPT_UD))
		return vb_null(EOPNOTSUPP);
	qp = verbena_create_qp(attr, ops);
	if (qp && flags & MLX5DV_QP_CREATE_SIG_PIPELINING && (err = verbena_core.pipeline_qp(qp))) {
		ibv_destroy_qp(qp);
		return vb_null(err);
	}
	if (qp && ops)
		((struct vb_qp *)qp)->dv = (struct mlx5dv_qp_ex){
			.wr_mr_list = mr_list,
			.wr_mr_interleaved = mr_interleaved,
			.wr_mkey_configure = configure,
			.wr_set_mkey_access_flags = set_access,
			.wr_set_mkey_layout_list = set_list,
			.wr_set_mkey_layout_interleaved = set_interleaved,
			.wr_set_mkey_sig_block = set_signature,
			.wr_set_mkey_crypto = set_crypto,
		};
	return qp;
}

struct mlx5dv_qp_ex *mlx5dv_qp_ex_from_ibv_qp_ex(struct ibv_qp_ex *qp)
{
	return &((struct vb_qp *)qp)->dv;
}

int mlx5dv_qp_cancel_posted_send_wrs(struct mlx5dv_qp_ex *mqp, uint64_t id)
{
	struct ibv_qp *qp = &QP(mqp)->ex.qp_base;

	return vb_live(qp) ? verbena_core.cancel_sends(qp, id) : -EIO;
}
