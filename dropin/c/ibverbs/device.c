/* The device, its contexts and their asynchronous events. */
#include <fcntl.h>
#include <limits.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "ibverbs.h"

/* Listing it does not load the core, so a program may fork after that at no cost. */
static struct ibv_device device = {
	.node_type = IBV_NODE_CA,
	.transport_type = IBV_TRANSPORT_IB,
	.name = VB_DEVICE_NAME,
	.dev_name = "uverbs0",
	.dev_path = "/sys/class/infiniband_verbs/uverbs0",
	.ibdev_path = "/sys/class/infiniband/" VB_DEVICE_NAME,
};

static struct vb_context *contexts;

struct ibv_device **ibv_get_device_list(int *count)
{
	struct ibv_device **list = calloc(2, sizeof(*list));

	if (list)
		list[0] = &device;
	if (count)
		*count = list ? 1 : 0;
	return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
	free(list);
}

const char *ibv_get_device_name(struct ibv_device *dev)
{
	return dev->name;
}

int ibv_get_device_index(struct ibv_device *)
{
	return 0;
}

__be64 ibv_get_device_guid(struct ibv_device *)
{
	struct ibv_device_attr_ex attr = { 0 };

	vb_code(VB_ASK(query_device, &attr));
	return attr.orig_attr.node_guid;
}

/* An inherited descriptor still counts the parent's events. */
static int renew_async_fd(struct ibv_context *context)
{
	int fd = vb_event_fd(), err = 0;

	if (fd < 0)
		return errno;
	if (context->async_fd < 0) {
		context->async_fd = fd;
		return 0;
	}
	if (fcntl(fd, F_SETFL, fcntl(context->async_fd, F_GETFL)) < 0 || dup3(fd, context->async_fd, O_CLOEXEC) < 0)
		err = errno;
	close(fd);
	return err;
}

int verbena_attach(struct ibv_context *context)
{
	struct vb_context *c = vb_context(context);
	int err = verbena_load();

	if (err)
		return err;
	pthread_mutex_lock(&vb_process_mutex);
	if (!vb_live(c))
		err = renew_async_fd(context) ?: verbena_core.open_context(&c->verbs);
	pthread_mutex_unlock(&vb_process_mutex);
	return err;
}

/* On success the context owns cmd_fd. */
static struct ibv_context *open_context(int cmd_fd)
{
	struct vb_context *c = vb_new(sizeof(*c));
	struct ibv_context *context;
	int err;

	if (!c)
		return NULL;
	context = &c->verbs.context;
	c->verbs.sz = sizeof(c->verbs);
	context->abi_compat = __VERBS_ABI_IS_EXTENDED;
	context->device = &device;
	context->cmd_fd = cmd_fd;
	context->async_fd = -1;
	context->num_comp_vectors = sysconf(_SC_NPROCESSORS_CONF);
	pthread_mutex_init(&context->mutex, NULL);
	vb_query_ops(&c->verbs);
	vb_memory_ops(&c->verbs);
	vb_cq_ops(&c->verbs);
	vb_qp_ops(&c->verbs);

	err = verbena_attach(context);
	if (err) {
		if (context->async_fd >= 0)
			close(context->async_fd);
		return vb_made(c, err);
	}
	pthread_mutex_lock(&vb_process_mutex);
	c->next = contexts;
	contexts = c;
	pthread_mutex_unlock(&vb_process_mutex);
	return context;
}

struct ibv_context *ibv_open_device(struct ibv_device *dev)
{
	struct ibv_context *context;
	int cmd_fd, err;

	if (dev != &device)
		return vb_null(ENODEV);
	/* It takes no commands. Its inode names the context to ibv_import_device. */
	cmd_fd = memfd_create(VB_DEVICE_NAME, MFD_CLOEXEC);
	if (cmd_fd < 0)
		return NULL;
	context = open_context(cmd_fd);
	if (context)
		return context;
	err = errno;
	close(cmd_fd);
	return vb_null(err);
}

/* An adapter lives inside one process, so only that process can import from it. */
struct ibv_context *ibv_import_device(int cmd_fd)
{
	struct stat wanted, own;
	bool found = false;

	if (fstat(cmd_fd, &wanted))
		return NULL;
	pthread_mutex_lock(&vb_process_mutex);
	for (struct vb_context *c = contexts; c && !found; c = c->next)
		found = vb_live(c) && !fstat(c->verbs.context.cmd_fd, &own) && own.st_dev == wanted.st_dev &&
			own.st_ino == wanted.st_ino;
	pthread_mutex_unlock(&vb_process_mutex);
	return found ? open_context(cmd_fd) : vb_null(EOPNOTSUPP);
}

int ibv_close_device(struct ibv_context *context)
{
	struct vb_context *c = vb_context(context), **link = &contexts;

	pthread_mutex_lock(&vb_process_mutex);
	while (*link != c)
		link = &(*link)->next;
	*link = c->next;
	pthread_mutex_unlock(&vb_process_mutex);

	vb_release(c);
	close(context->cmd_fd);
	close(context->async_fd);
	vb_free(c);
	return 0;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	int err = verbena_attach(context);

	/* ENOMSG: the event went with its object. */
	while (!err && !(err = vb_wait_event(context->async_fd)) &&
	       (err = verbena_core.next_async_event(&vb_context(context)->verbs, event)) == ENOMSG)
		err = 0;
	return vb_minus(err);
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
	struct ibv_cq *cq = event->element.cq;
	struct ibv_qp *qp = event->element.qp;
	struct ibv_srq *srq = event->element.srq;

	switch (event->event_type) {
	case IBV_EVENT_CQ_ERR:
		vb_ack(&cq->mutex, &cq->cond, &cq->async_events_completed, 1);
		break;
	case IBV_EVENT_QP_FATAL ... IBV_EVENT_PATH_MIG_ERR:
	case IBV_EVENT_QP_LAST_WQE_REACHED:
		vb_ack(&qp->mutex, &qp->cond, &qp->events_completed, 1);
		break;
	case IBV_EVENT_SRQ_ERR:
	case IBV_EVENT_SRQ_LIMIT_REACHED:
		vb_ack(&srq->mutex, &srq->cond, &srq->events_completed, 1);
		break;
	default:
		break;
	}
}

/* The preload shows the device under /sys. */
const char *ibv_get_sysfs_path(void)
{
	return "/sys";
}

int ibv_read_sysfs_file(const char *dir, const char *file, char *buf, size_t size)
{
	char path[PATH_MAX];
	ssize_t n;
	int fd;

	if (snprintf(path, sizeof(path), "%s/%s", dir, file) >= (int)sizeof(path))
		return vb_minus(ENAMETOOLONG);
	fd = open(path, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return -1;
	n = read(fd, buf, size);
	close(fd);
	if (n > 0 && buf[n - 1] == '\n')
		n--;
	if (n < 0 || (size_t)n == size)
		return n < 0 ? -1 : vb_minus(EOVERFLOW);
	buf[n] = '\0';
	return n;
}
