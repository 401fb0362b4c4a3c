/* Questions about the device and its port. The core answers with the structs of
 * these headers; a caller built with others gets as much as it has room for. */
#include <sys/param.h>

#include "ibverbs.h"

#define DEFAULT_PKEY 0xffff
#define SYSFS_GID_TYPE_ROCE_V2 1

static int answer(int err, void *to, size_t room, const void *from, size_t size)
{
	if (!err) {
		memset(to, 0, room);
		memcpy(to, from, MIN(room, size));
	}
	return vb_code(err);
}

static int query_device_ex(struct ibv_context *, const struct ibv_query_device_ex_input *input,
			   struct ibv_device_attr_ex *attr, size_t room)
{
	struct ibv_device_attr_ex all = { 0 };

	if (input && input->comp_mask)
		return vb_code(EINVAL);
	return answer(VB_ASK(query_device, &all), attr, room, &all, sizeof(all));
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
	return query_device_ex(context, NULL, (struct ibv_device_attr_ex *)attr, sizeof(*attr));
}

static int query_port(struct ibv_context *, uint8_t port, struct ibv_port_attr *attr, size_t room)
{
	struct ibv_port_attr all = { 0 };

	return answer(VB_ASK(query_port, port, &all), attr, room, &all, sizeof(all));
}

/* The exported function fills the struct as it was before port_cap_flags2. */
int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr)
{
	return query_port(context, port, (struct ibv_port_attr *)attr, offsetof(struct ibv_port_attr, port_cap_flags2));
}

int _ibv_query_gid_ex(struct ibv_context *, uint32_t port, uint32_t index, struct ibv_gid_entry *entry,
		      uint32_t flags, size_t room)
{
	struct ibv_gid_entry all = { 0 };

	if (flags)
		return vb_code(EINVAL);
	return answer(VB_ASK(query_gid, port, index, &all), entry, room, &all, sizeof(all));
}

/* An unused index has the zero GID. */
int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
	struct ibv_gid_entry entry = { 0 };
	int err = ibv_query_gid_ex(context, port, index, &entry, 0);

	if (err && err != ENODATA)
		return -1;
	*gid = entry.gid;
	return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t max,
			     uint32_t flags, size_t entry_size)
{
	struct ibv_port_attr port;
	struct ibv_gid_entry entry;
	int err = flags ? EINVAL : query_port(context, 1, &port, sizeof(port));
	size_t n = 0;

	for (int i = 0; !err && i < port.gid_tbl_len; i++) {
		if (ibv_query_gid_ex(context, 1, i, &entry, 0))
			continue;
		if (n == max)
			return -EINVAL;
		answer(0, (char *)entries + n++ * entry_size, entry_size, &entry, sizeof(entry));
	}
	return err ? -err : (ssize_t)n;
}

/* Private to rdma-core, whose own tools call it. */
int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned int index, int *type)
{
	struct ibv_gid_entry entry;
	int err = ibv_query_gid_ex(context, port, index, &entry, 0);

	if (err && err != ENODATA)
		return -1;
	*type = err ? 0 : SYSFS_GID_TYPE_ROCE_V2;
	return 0;
}

int ibv_query_pkey(struct ibv_context *, uint8_t port, int index, __be16 *pkey)
{
	if (port != 1 || index != 0)
		return vb_minus(EINVAL);
	*pkey = DEFAULT_PKEY;
	return 0;
}

int ibv_get_pkey_index(struct ibv_context *, uint8_t port, __be16 pkey)
{
	return vb_minus(port != 1 ? EINVAL : pkey != DEFAULT_PKEY ? ENOENT : 0);
}

static int query_rt_values(struct ibv_context *, struct ibv_values_ex *values)
{
	uint64_t ns = 0;
	int err = values->comp_mask & ~IBV_VALUES_MASK_RAW_CLOCK ? EINVAL : VB_ASK(query_clock, &ns);

	/* As with hardware, the clock's whole count is in tv_nsec. */
	if (!err && values->comp_mask)
		values->raw_clock = (struct timespec){ .tv_nsec = ns };
	return vb_code(err);
}

void vb_query_ops(struct verbs_context *verbs)
{
	verbs->context.ops._compat_query_device = ibv_query_device;
	verbs->context.ops._compat_query_port = ibv_query_port;
	verbs->query_device_ex = query_device_ex;
	verbs->query_port = query_port;
	verbs->query_rt_values = query_rt_values;
}
