/* mlx5dv contexts, keys and crypto logins. */
#include "../layer.h"

struct mlx5dv_crypto_login_obj {
	struct ibv_context *context;
};

bool mlx5dv_is_supported(struct ibv_device *)
{
	return true;
}

/* Programs that use keys must ask for DevX, so that is granted. They get no DevX objects. */
struct ibv_context *mlx5dv_open_device(struct ibv_device *device, struct mlx5dv_context_attr *attr)
{
	if (attr && (attr->comp_mask || attr->flags & ~MLX5DV_CONTEXT_FLAGS_DEVX))
		return vb_null(EINVAL);
	return ibv_open_device(device);
}

int mlx5dv_query_device(struct ibv_context *, struct mlx5dv_context *attr)
{
	return vb_code(VB_ASK(query_mlx5, attr));
}

int mlx5dv_devx_general_cmd(struct ibv_context *, const void *in, size_t in_size, void *out, size_t out_size)
{
	return vb_code(VB_ASK(query_caps, (void *)in, in_size, out, out_size));
}

/* The other kinds of object would expose rings and doorbells. */
int mlx5dv_init_obj(struct mlx5dv_obj *obj, uint64_t kinds)
{
	if (kinds != MLX5DV_OBJ_PD)
		return vb_code(EOPNOTSUPP);
	obj->pd.out->comp_mask = 0;
	return vb_code(VB_CALL(obj->pd.in, pd_number, obj->pd.in, &obj->pd.out->pdn));
}

/* The options are about the format of a ring that only the adapter sees. */
struct ibv_cq_ex *mlx5dv_create_cq(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr,
				   struct mlx5dv_cq_init_attr *dv)
{
	return dv && dv->comp_mask ? vb_null(EOPNOTSUPP) : ibv_create_cq_ex(context, attr);
}

struct mlx5dv_mkey *mlx5dv_create_mkey(struct mlx5dv_mkey_init_attr *attr)
{
	struct vb_mkey *mkey = vb_new(sizeof(*mkey));

	if (!mkey)
		return NULL;
	mkey->updates_tag = attr->create_flags & MLX5DV_MKEY_INIT_ATTR_FLAGS_UPDATE_TAG;
	return vb_made(mkey, VB_CALL(attr->pd, create_mkey, &mkey->dv, attr));
}

int mlx5dv_destroy_mkey(struct mlx5dv_mkey *mkey)
{
	return vb_delete(mkey);
}

int _mlx5dv_mkey_check(struct mlx5dv_mkey *mkey, struct mlx5dv_mkey_err *err, size_t size)
{
	return vb_code(size < sizeof(*err) ? EINVAL : VB_CALL(mkey, check_mkey, mkey, err));
}

static int log_in(struct ibv_context *context, uint32_t ids, const void *credential, size_t length, uint64_t mask)
{
	/* The device has one credential and one import key, both numbered 0. */
	int err = mask || ids ? EINVAL : vb_context(context)->logged_in ? EEXIST :
		  VB_ASK(check_credential, (void *)credential, length);

	if (!err)
		vb_context(context)->logged_in = true;
	return vb_code(err);
}

int mlx5dv_crypto_login(struct ibv_context *context, struct mlx5dv_crypto_login_attr *attr)
{
	return log_in(context, attr->credential_id | attr->import_kek_id, attr->credential, sizeof(attr->credential),
		      attr->comp_mask);
}

int mlx5dv_crypto_login_query_state(struct ibv_context *context, enum mlx5dv_crypto_login_state *state)
{
	*state = vb_context(context)->logged_in ? MLX5DV_CRYPTO_LOGIN_STATE_VALID : MLX5DV_CRYPTO_LOGIN_STATE_NO_LOGIN;
	return 0;
}

int mlx5dv_crypto_logout(struct ibv_context *context)
{
	if (!vb_context(context)->logged_in)
		return vb_code(ENOENT);
	vb_context(context)->logged_in = false;
	return 0;
}

struct mlx5dv_crypto_login_obj *mlx5dv_crypto_login_create(struct ibv_context *context,
							   struct mlx5dv_crypto_login_attr_ex *attr)
{
	struct mlx5dv_crypto_login_obj *login = vb_new(sizeof(*login));

	if (!login)
		return NULL;
	login->context = context;
	return vb_made(login, log_in(context, attr->credential_id | attr->import_kek_id, attr->credential,
				     attr->credential_len, attr->comp_mask));
}

int mlx5dv_crypto_login_query(struct mlx5dv_crypto_login_obj *login, struct mlx5dv_crypto_login_query_attr *attr)
{
	return attr->comp_mask ? vb_code(EINVAL) : mlx5dv_crypto_login_query_state(login->context, &attr->state);
}

int mlx5dv_crypto_login_destroy(struct mlx5dv_crypto_login_obj *login)
{
	vb_context(login->context)->logged_in = false;
	vb_free(login);
	return 0;
}

struct mlx5dv_dek *mlx5dv_dek_create(struct ibv_context *context, struct mlx5dv_dek_init_attr *attr)
{
	bool valid = attr->pd && !(attr->comp_mask & ~(uint64_t)MLX5DV_DEK_INIT_ATTR_CRYPTO_LOGIN);
	bool wrapped = attr->comp_mask ? attr->crypto_login != NULL : vb_context(context)->logged_in;
	struct mlx5dv_dek *dek = valid ? vb_new(sizeof(*dek)) : vb_null(EINVAL);

	return dek ? vb_made(dek, VB_CALL(attr->pd, create_dek, dek, attr, wrapped)) : NULL;
}

int mlx5dv_dek_query(struct mlx5dv_dek *dek, struct mlx5dv_dek_attr *attr)
{
	return vb_code(attr->comp_mask ? EINVAL : VB_CALL(dek, query_dek, dek, attr));
}

int mlx5dv_dek_destroy(struct mlx5dv_dek *dek)
{
	return vb_delete(dek);
}
