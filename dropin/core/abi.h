/* What the C layer and the Go core share: the objects, and the calls into Go. */
#pragma once

#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdlib.h>

#define VB_DEVICE_NAME "verbena0"

/* A head lies just before every struct that a program is given. */
struct vb_head {
	void *core; /* the pinned Go object */
	/* Which load of the core made it; 0 once that core has let go of it. */
	uint32_t generation;
	/* Events handed to the program, which must acknowledge them all. */
	uint32_t async_events, channel_events;
} __attribute__((aligned(32)));

static inline struct vb_head *vb_head(const void *object)
{
	return (struct vb_head *)object - 1;
}

static inline void *vb_new(size_t size)
{
	struct vb_head *head = aligned_alloc(32, (sizeof(*head) + size + 31) & ~(size_t)31);

	if (!head)
		return NULL;
	memset(head, 0, sizeof(*head) + size);
	return head + 1;
}

static inline void vb_free(void *object)
{
	free(vb_head(object));
}

/* Names for the members of unions, which cgo sees as bytes. */
#define VB_MEMBER(type, member) __typeof__(((struct type *)0)->member)
typedef VB_MEMBER(ibv_send_wr, wr.rdma) vb_wr_rdma;
typedef VB_MEMBER(ibv_send_wr, wr.atomic) vb_wr_atomic;
typedef VB_MEMBER(ibv_send_wr, wr.ud) vb_wr_ud;
typedef VB_MEMBER(ibv_send_wr, bind_mw) vb_wr_bind;

enum vb_key_part {
	VB_KEY_ACCESS = 1 << 0,
	VB_KEY_LIST = 1 << 1,
	VB_KEY_INTERLEAVED = 1 << 2,
	VB_KEY_SIGNATURE = 1 << 3,
	VB_KEY_CRYPTO = 1 << 4,
	VB_KEY_RESET_SIGNATURE = 1 << 5,
};

/* More entries than one request can carry. */
#define VB_KEY_ENTRIES 64

struct vb_sig_domain {
	bool present;
	enum mlx5dv_sig_type sig_type;
	enum mlx5dv_block_size block_size;
	struct mlx5dv_sig_t10dif dif;
	struct mlx5dv_sig_crc crc;
};

struct mlx5dv_dek {
	char unused; /* It is all in the core. */
};

struct vb_mkey {
	struct mlx5dv_mkey dv;
	bool updates_tag;
};

/* A copy of what the mlx5dv setters were given. It takes the place of the
 * sg_list in a request with opcode IBV_WR_DRIVER1. */
struct vb_key_work {
	struct mlx5dv_mkey *mkey;
	uint32_t key, parts, access, repeat, count;
	struct vb_sig_domain mem, wire;
	uint32_t sig_flags;
	uint8_t check_mask, copy_mask;
	struct mlx5dv_crypto_attr crypto;
	struct mlx5dv_mr_interleaved entries[VB_KEY_ENTRIES];
};

struct vb_cm_event {
	struct rdma_cm_event event;
	uint8_t private_data[256];
};

struct vb_id {
	struct rdma_cm_id id;
	struct ibv_sa_path_rec path;
	/* A synchronous id owns its channel, and waits for each call's event. */
	bool sync;
	/* What rdma_create_ep keeps for the QPs of a listener's requests. */
	bool makes_qps;
	struct ibv_qp_init_attr qp_init_attr;
	pthread_mutex_t mutex;
	pthread_cond_t cond;
	uint32_t events_completed;
};

/* Every call returns 0 or an errno, unless it counts something: then it returns
 * the count or a negated errno. A context is named by its verbs_context. */
#define VB_CORE_CALLS(X) \
	X(start, (uint32_t generation, char **env)) \
	X(stop, (void)) \
	X(destroy, (void *object)) \
	X(forget, (void *object)) \
	X(import, (struct verbs_context *context, int kind, uint32_t handle, void *object)) \
	X(open_context, (struct verbs_context *context)) \
	X(next_async_event, (struct verbs_context *context, struct ibv_async_event *event)) \
	X(query_device, (struct ibv_device_attr_ex *attr)) \
	X(query_port, (uint32_t port, struct ibv_port_attr *attr)) \
	X(query_gid, (uint32_t port, uint32_t index, struct ibv_gid_entry *entry)) \
	X(query_clock, (uint64_t *ns)) \
	X(alloc_pd, (struct verbs_context *context, struct ibv_pd *pd, struct ibv_pd *base)) \
	X(reg_mr, (struct ibv_mr *mr, uint64_t iova, uint32_t access, struct ibv_dm *dm)) \
	X(rereg_mr, (struct ibv_mr *mr, int flags, struct ibv_pd *pd, uintptr_t addr, size_t length, uint32_t access)) \
	X(advise_mr, (struct ibv_pd *pd, struct ibv_sge *sge, uint32_t count, int write)) \
	X(alloc_mw, (struct ibv_mw *mw)) \
	X(alloc_dm, (struct verbs_context *context, struct ibv_dm *dm, size_t length)) \
	X(copy_dm, (struct ibv_dm *dm, uint64_t offset, void *host, size_t length, int to_device)) \
	X(create_channel, (void *channel, int fd)) \
	X(next_cq_event, (struct ibv_comp_channel *channel, struct ibv_cq **cq)) \
	X(create_cq, (struct verbs_context *context, struct ibv_cq *cq, int timestamps)) \
	X(resize_cq, (struct ibv_cq *cq, int size)) \
	X(arm_cq, (struct ibv_cq *cq, int solicited_only)) \
	X(poll_cq, (struct ibv_cq *cq, int count, struct ibv_wc *wc, uint64_t *timestamps)) \
	X(create_srq, (struct ibv_srq *srq, struct ibv_srq_attr *attr)) \
	X(limit_srq, (struct ibv_srq *srq, uint32_t limit)) \
	X(query_srq, (struct ibv_srq *srq, struct ibv_srq_attr *attr)) \
	X(create_qp, (struct ibv_qp *qp, struct ibv_qp_cap *cap, int signal_all, int no_echo)) \
	X(modify_qp, (struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)) \
	X(query_qp, (struct ibv_qp *qp, struct ibv_qp_attr *attr)) \
	X(attach_qp, (struct ibv_qp *qp, void *gid, uint16_t lid, int attach)) \
	X(post_send, (struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad, int built)) \
	X(post_recv, (void *queue, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)) \
	X(create_ah, (struct ibv_ah *ah, struct ibv_ah_attr *attr)) \
	X(reply_path, (struct ibv_grh *grh, struct ibv_ah_attr *attr)) \
	X(query_mlx5, (struct mlx5dv_context *attr)) \
	X(query_caps, (void *in, size_t in_size, void *out, size_t out_size)) \
	X(pd_number, (struct ibv_pd *pd, uint32_t *number)) \
	X(pipeline_qp, (struct ibv_qp *qp)) \
	X(cancel_sends, (struct ibv_qp *qp, uint64_t id)) \
	X(create_mkey, (struct mlx5dv_mkey *mkey, struct mlx5dv_mkey_init_attr *attr)) \
	X(check_mkey, (struct mlx5dv_mkey *mkey, struct mlx5dv_mkey_err *err)) \
	X(check_credential, (void *credential, size_t length)) \
	X(create_dek, (struct mlx5dv_dek *dek, struct mlx5dv_dek_init_attr *attr, int wrapped)) \
	X(query_dek, (struct mlx5dv_dek *dek, struct mlx5dv_dek_attr *attr)) \
	X(cm_create_id, (struct vb_id *id)) \
	X(cm_next_event, (struct rdma_event_channel *channel, struct vb_cm_event *event)) \
	X(cm_migrate, (struct vb_id *id, struct rdma_event_channel *channel)) \
	X(cm_bind, (struct vb_id *id, struct sockaddr *addr)) \
	X(cm_resolve_addr, (struct vb_id *id, struct sockaddr *src, struct sockaddr *dst)) \
	X(cm_resolve_route, (struct vb_id *id)) \
	X(cm_listen, (struct vb_id *id, int backlog)) \
	X(cm_connect, (struct vb_id *id, struct rdma_conn_param *param)) \
	X(cm_accept, (struct vb_id *id, struct rdma_conn_param *param)) \
	X(cm_reject, (struct vb_id *id, void *data, uint8_t length)) \
	X(cm_establish, (struct vb_id *id)) \
	X(cm_notify, (struct vb_id *id)) \
	X(cm_disconnect, (struct vb_id *id)) \
	X(cm_qp_attr, (struct vb_id *id, struct ibv_qp_attr *attr, int *mask)) \
	X(cm_set_option, (struct vb_id *id, int name, int value)) \
	X(cm_join, (struct vb_id *id, struct sockaddr *group, int send_only, uintptr_t context)) \
	X(cm_leave, (struct vb_id *id, struct sockaddr *group))

/* The compiler holds Go's exports to these prototypes. */
#define VB_DECLARE(name, parameters) int vb_##name parameters;
VB_CORE_CALLS(VB_DECLARE)

/* What vb_import looks for. */
enum vb_kind { VB_PD, VB_MR, VB_DM };
