/* What the libraries share. All state lives in libibverbs, which exports the
 * verbena_ names to the others. */
#pragma once

#include <errno.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "../core/abi.h"

#define container_of(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

struct vb_core {
#define VB_POINTER(name, parameters) __typeof__(vb_##name) *name;
	VB_CORE_CALLS(VB_POINTER)
};

extern struct vb_core verbena_core;

/* It changes in the child of a fork, where the parent's core is dead. */
extern uint32_t verbena_generation;

/* Loads the core if this process has none. Returns 0 or an errno. */
int verbena_load(void);

static inline bool vb_live(const void *object)
{
	return vb_head(object)->generation == verbena_generation;
}

/* Calls the core about an object, unless a fork or its context's end took it. */
#define VB_CALL(object, call, ...) (vb_live(object) ? verbena_core.call(__VA_ARGS__) : EIO)

/* Calls the core about the device. */
#define VB_ASK(call, ...) (verbena_load() ?: verbena_core.call(__VA_ARGS__))

/* The three ways in which the libraries report an errno. */
static inline int vb_code(int err)
{
	if (err)
		errno = err;
	return err;
}

static inline int vb_minus(int err)
{
	return vb_code(err) ? -1 : 0;
}

static inline void *vb_null(int err)
{
	errno = err;
	return NULL;
}

/* Ends a constructor: returns the object, or frees it and fails. */
static inline void *vb_made(void *object, int err)
{
	if (!err)
		return object;
	vb_free(object);
	return vb_null(err);
}

/* Destroys the core's side of an object, if there still is one. */
static inline int vb_release(void *object)
{
	return vb_live(object) ? verbena_core.destroy(object) : 0;
}

static inline int vb_delete(void *object)
{
	int err = vb_release(object);

	if (!err)
		vb_free(object);
	return vb_code(err);
}

/* An event descriptor counts the events that the core has queued. Waiting is a
 * plain read, so that signals, cancellation and O_NONBLOCK act as they should. */
static inline int vb_event_fd(void)
{
	return eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
}

static inline int vb_wait_event(int fd)
{
	uint64_t one;

	return read(fd, &one, sizeof(one)) < 0 ? errno : 0;
}

/* A channel is a completion channel or an event channel. Open and wait return 0 or an errno. */
int verbena_open_channel(void *channel, int *fd);
int verbena_wait_channel(void *channel, int fd);
void verbena_close_channel(void *channel, int fd);

static inline void vb_ack(pthread_mutex_t *mutex, pthread_cond_t *cond, uint32_t *acked, uint32_t count)
{
	pthread_mutex_lock(mutex);
	*acked += count;
	pthread_cond_broadcast(cond);
	pthread_mutex_unlock(mutex);
}

static inline void vb_await_acks(pthread_mutex_t *mutex, pthread_cond_t *cond, uint32_t *acked, uint32_t count)
{
	pthread_mutex_lock(mutex);
	while ((int32_t)(count - *acked) > 0)
		pthread_cond_wait(cond, mutex);
	pthread_mutex_unlock(mutex);
}

struct vb_context {
	struct verbs_context verbs;
	struct vb_context *next;
	bool logged_in; /* by mlx5dv_crypto_login */
};

static inline struct vb_context *vb_context(struct ibv_context *context)
{
	return container_of(context, struct vb_context, verbs.context);
}

/* Gives the core a context that it does not know yet: a new or an inherited one. */
int verbena_attach(struct ibv_context *context);

#define VB_CONTEXT_CALL(context, call, ...) \
	(verbena_attach(context) ?: verbena_core.call(&vb_context(context)->verbs, __VA_ARGS__))

/* The requests between ibv_wr_start and ibv_wr_complete. */
struct vb_batch {
	pthread_mutex_t mutex;
	struct vb_slot {
		struct ibv_send_wr wr;
		struct vb_key_work *key; /* made on first need */
		/* Then the SGEs, and then the inline data. */
	} *slots, *last;
	size_t slot_size;
	uint32_t count, used; /* slots in this batch; in the longest */
	uint32_t setters;     /* that the last key request still expects */
	int err;
};

struct vb_qp {
	struct ibv_qp_ex ex;
	struct mlx5dv_qp_ex dv;
	struct ibv_qp_cap cap;
	int sq_sig_all;
	struct vb_batch batch;
};

static inline void vb_batch_fail(struct vb_qp *qp, int err)
{
	if (!qp->batch.err)
		qp->batch.err = err;
}

/* Starts the batch's next request. Returns NULL once the batch has failed. */
struct vb_slot *verbena_batch_add(struct vb_qp *qp, enum ibv_wr_opcode opcode);

/* Makes a QP, with the ibv_wr_ interface if attr or extended asks for it. */
struct ibv_qp *verbena_create_qp(struct ibv_qp_init_attr_ex *attr, bool extended);
