/* What the files of libibverbs share. */
#pragma once

#include "../layer.h"

/* The header wraps these in macros. */
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

/* Each fills its part of a context's tables. */
void vb_query_ops(struct verbs_context *verbs);
void vb_memory_ops(struct verbs_context *verbs);
void vb_cq_ops(struct verbs_context *verbs);
void vb_qp_ops(struct verbs_context *verbs);

/* Returns ENOMEM if the named mlx5 variable demands huge pages of a host that has none. */
int vb_check_alloc_type(const char *variable);

int vb_batch_init(struct vb_qp *qp);
void vb_batch_free(struct vb_qp *qp);

/* Guards the load of the core and the list of contexts; a fork takes it too. */
extern pthread_mutex_t vb_process_mutex;

/* Closes, in the child of a fork, the sockets of the parent's adapter. */
void vb_close_adapter_sockets(void);
