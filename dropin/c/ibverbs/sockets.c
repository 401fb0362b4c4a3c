/* The child of a fork must not keep the adapter's sockets open, or peers would
 * miss the parent's death and its ports would stay taken. Go opens them without
 * the C library, so they are known by their addresses. Only system calls are
 * made here, since the parent had other threads. */
#include <dirent.h>
#include <fcntl.h>
#include <sys/un.h>

#include "ibverbs.h"

#define ROCE_PORT 4791
#define ABSTRACT_PREFIX "\0verbena/"

static bool names_adapter(int (*get)(int, __SOCKADDR_ARG, socklen_t *), int fd, bool local)
{
	union {
		struct sockaddr any;
		struct sockaddr_in in; /* The port is in the same place under IPv6. */
		struct sockaddr_un un;
	} addr = { 0 };
	socklen_t size = sizeof(addr), type_size = sizeof(int);
	int type;

	if (get(fd, &addr.any, &size))
		return false;
	if (addr.any.sa_family == AF_UNIX)
		return !memcmp(addr.un.sun_path, ABSTRACT_PREFIX, sizeof(ABSTRACT_PREFIX) - 1);
	return local && (addr.any.sa_family == AF_INET || addr.any.sa_family == AF_INET6) &&
	       addr.in.sin_port == htons(ROCE_PORT) && !getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &type_size) &&
	       type == SOCK_DGRAM;
}

void vb_close_adapter_sockets(void)
{
	int dir = open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	char entries[2048] __attribute__((aligned(8)));
	struct dirent64 *entry;
	ssize_t n;

	if (dir < 0)
		return;
	while ((n = getdents64(dir, entries, sizeof(entries))) > 0)
		for (ssize_t at = 0; at < n; at += entry->d_reclen) {
			entry = (struct dirent64 *)(entries + at);
			int fd = entry->d_name[0] == '.' ? -1 : atoi(entry->d_name);

			if (names_adapter(getsockname, fd, true) || names_adapter(getpeername, fd, false))
				close(fd);
		}
	close(dir);
}
