/* What completion channels and the connection manager's channels have in common.
 *
 * Programs such as rping destroy a channel while a thread still asks it for
 * events. With the kernel that thread waits for ever, and so it does here. */
#include <stdatomic.h>

#include "ibverbs.h"

/* Destroyed channels stay readable for a while, for those threads' sake. */
#define LINGERING 256

int verbena_open_channel(void *channel, int *fd)
{
	int err;

	if ((*fd = vb_event_fd()) < 0)
		return errno;
	err = VB_ASK(create_channel, channel, *fd);
	if (err)
		close(*fd);
	return err;
}

int verbena_wait_channel(void *channel, int fd)
{
	int err = vb_live(channel) ? vb_wait_event(fd) : EIO;

	return vb_head(channel)->generation ? err : (pause(), EINTR);
}

void verbena_close_channel(void *channel, int fd)
{
	static void *_Atomic lingering[LINGERING];
	static atomic_uint next;
	void *oldest;

	vb_release(channel);
	close(fd);
	if ((oldest = atomic_exchange(&lingering[next++ % LINGERING], channel)))
		vb_free(oldest);
}
