/* Event channels, and the device context that all ids share. */
#include <rdma/rsocket.h>

#include "rdmacm.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct ibv_context *shared_context;
static struct ibv_pd *shared_pd;

/* A child of fork starts afresh, whatever another thread was doing. */
static void in_child(void)
{
	pthread_mutex_init(&mutex, NULL);
	shared_context = NULL;
	shared_pd = NULL;
}

__attribute__((constructor)) static void init(void)
{
	pthread_atfork(NULL, NULL, in_child);
}

static int open_shared(void)
{
	struct ibv_device **list;
	int err;

	pthread_mutex_lock(&mutex);
	if (!shared_context && (list = ibv_get_device_list(NULL))) {
		shared_context = ibv_open_device(list[0]);
		ibv_free_device_list(list);
	}
	if (shared_context && !shared_pd)
		shared_pd = ibv_alloc_pd(shared_context);
	err = shared_pd ? 0 : errno;
	pthread_mutex_unlock(&mutex);
	return err;
}

int vb_adopt(struct rdma_cm_id *id)
{
	int err = id->verbs || !id->port_num ? 0 : open_shared();

	if (!err && id->port_num) {
		id->verbs = shared_context;
		id->pd = id->pd ?: shared_pd;
	}
	return err;
}

struct ibv_context **rdma_get_devices(int *count)
{
	struct ibv_context **list = vb_code(open_shared()) ? NULL : calloc(2, sizeof(*list));

	if (list)
		list[0] = shared_context;
	if (count)
		*count = list ? 1 : 0;
	return list;
}

void rdma_free_devices(struct ibv_context **list)
{
	free(list);
}

struct rdma_event_channel *rdma_create_event_channel(void)
{
	struct rdma_event_channel *channel = vb_new(sizeof(*channel));

	return channel ? vb_made(channel, verbena_open_channel(channel, &channel->fd)) : NULL;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
	verbena_close_channel(channel, channel->fd);
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **out)
{
	struct vb_cm_event found, *kept;
	struct rdma_cm_event *event = &found.event;
	int err;

	/* ENOMSG: the event went with its id. */
	do {
		memset(&found, 0, sizeof(found));
		err = !out ? EINVAL : verbena_wait_channel(channel, channel->fd) ?: verbena_core.cm_next_event(channel, &found);
	} while (err == ENOMSG);
	if (err)
		return vb_minus(err);

	err = vb_adopt(event->id);
	if (!err && event->listen_id && ID(event->listen_id)->sync && rdma_migrate_id(event->id, NULL))
		err = errno;
	/* Allocated after the wait, which a thread may be cancelled in. */
	kept = err ? NULL : malloc(sizeof(*kept));
	if (!kept) {
		struct vb_id *id = ID(event->listen_id ?: event->id);

		vb_ack(&id->mutex, &id->cond, &id->events_completed, 1);
		if (event->listen_id)
			rdma_destroy_id(event->id);
		return vb_minus(err ?: ENOMEM);
	}
	*kept = found;
	/* Both kinds of parameters start with the private data. */
	if (event->param.conn.private_data_len)
		kept->event.param.conn.private_data = kept->private_data;
	*out = &kept->event;
	return 0;
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
	struct vb_id *id;

	if (!event)
		return vb_minus(EINVAL);
	id = ID(event->listen_id ?: event->id);
	vb_ack(&id->mutex, &id->cond, &id->events_completed, 1);
	free(event);
	return 0;
}

void vb_drop_event(struct rdma_cm_id *id)
{
	if (id->event)
		rdma_ack_cm_event(id->event);
	id->event = NULL;
}

int vb_finish(struct rdma_cm_id *id, int err)
{
	if (err || !ID(id)->sync)
		return vb_minus(err);
	vb_drop_event(id);
	if (rdma_get_cm_event(id->channel, &id->event))
		return -1;
	return vb_minus(id->event->event == RDMA_CM_EVENT_REJECTED ? ECONNREFUSED : abs(id->event->status));
}

const char *rdma_event_str(enum rdma_cm_event_type event)
{
#define NAME(name) [RDMA_CM_EVENT_##name] = "RDMA_CM_EVENT_" #name
	static const char *const names[] = {
		NAME(ADDR_RESOLVED), NAME(ADDR_ERROR), NAME(ROUTE_RESOLVED), NAME(ROUTE_ERROR),
		NAME(CONNECT_REQUEST), NAME(CONNECT_RESPONSE), NAME(CONNECT_ERROR), NAME(UNREACHABLE),
		NAME(REJECTED), NAME(ESTABLISHED), NAME(DISCONNECTED), NAME(DEVICE_REMOVAL),
		NAME(MULTICAST_JOIN), NAME(MULTICAST_ERROR), NAME(ADDR_CHANGE), NAME(TIMEWAIT_EXIT),
	};

	return event < sizeof(names) / sizeof(*names) ? names[event] : "UNKNOWN EVENT";
}

/* There are no rsockets, so every descriptor is an ordinary one. */

int rpoll(struct pollfd *fds, nfds_t count, int timeout)
{
	return poll(fds, count, timeout);
}

int rselect(int count, fd_set *readable, fd_set *writable, fd_set *failed, struct timeval *timeout)
{
	return select(count, readable, writable, failed, timeout);
}
