/* Shows the device where programs look for one: /sys/class/infiniband* leads to
 * the tree that VERBENA_SYSFS names, and its character device to /dev/null. */
#undef _FORTIFY_SOURCE /* It turns some of these functions into inline ones. */

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <limits.h>
#include <net/if.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "preload.h"

#define CLASS "/sys/class/"
#define STARTS(path, prefix) (!strncmp(path, prefix, sizeof(prefix) - 1))
#define ROOM 1024

/* The path is volatile because some callers pass NULL although the headers forbid it. */
static const char *redirect(const char *volatile given, char room[ROOM])
{
	const char *path = given, *tree;

	if (!path)
		return path;
	if (STARTS(path, "/dev/infiniband/uverbs") || !strcmp(path, "/dev/infiniband/rdma_cm"))
		return "/dev/null";
	if (!STARTS(path, CLASS "infiniband") || !(tree = getenv("VERBENA_SYSFS")))
		return path;
	return snprintf(room, ROOM, "%s/%s", tree, path + strlen(CLASS)) < ROOM ? room : path;
}

#define PATH redirect(path, room)

#define WRAP(type, name, parameters, arguments) \
	type name parameters; \
	type name parameters \
	{ \
		char room[ROOM]; \
		return VB_NEXT(name) arguments; \
	}

#define WRAP_OPEN(name, parameters, ...) \
	int name parameters \
	{ \
		char room[ROOM]; \
		mode_t mode = 0; \
		va_list rest; \
		va_start(rest, flags); \
		if (flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE) \
			mode = va_arg(rest, mode_t); \
		va_end(rest); \
		return VB_NEXT(name)(__VA_ARGS__, flags, mode); \
	}

/* Each of these has a twin for large files. */
#define WRAP_SIZED(bits) \
	WRAP_OPEN(open##bits, (const char *path, int flags, ...), PATH) \
	WRAP_OPEN(openat##bits, (int dir, const char *path, int flags, ...), dir, PATH) \
	WRAP(int, __open##bits##_2, (const char *path, int flags), (PATH, flags)) \
	WRAP(int, __openat##bits##_2, (int dir, const char *path, int flags), (dir, PATH, flags)) \
	WRAP(FILE *, fopen##bits, (const char *path, const char *mode), (PATH, mode)) \
	WRAP(int, stat##bits, (const char *path, struct stat##bits *out), (PATH, out)) \
	WRAP(int, lstat##bits, (const char *path, struct stat##bits *out), (PATH, out)) \
	WRAP(int, fstatat##bits, (int dir, const char *path, struct stat##bits *out, int flags), (dir, PATH, out, flags)) \
	WRAP(int, __xstat##bits, (int version, const char *path, struct stat##bits *out), (version, PATH, out)) \
	WRAP(int, __lxstat##bits, (int version, const char *path, struct stat##bits *out), (version, PATH, out)) \
	WRAP(int, scandir##bits, \
	     (const char *path, struct dirent##bits ***out, int (*keep)(const struct dirent##bits *), \
	      int (*order)(const struct dirent##bits **, const struct dirent##bits **)), \
	     (PATH, out, keep, order))

WRAP_SIZED()
WRAP_SIZED(64)
WRAP(DIR *, opendir, (const char *path), (PATH))
WRAP(int, access, (const char *path, int mode), (PATH, mode))
WRAP(int, faccessat, (int dir, const char *path, int mode, int flags), (dir, PATH, mode, flags))
WRAP(int, statx, (int dir, const char *path, int flags, unsigned int mask, struct statx *out), (dir, PATH, flags, mask, out))
WRAP(ssize_t, readlink, (const char *path, char *out, size_t size), (PATH, out, size))
WRAP(char *, realpath, (const char *path, char *out), (PATH, out))
WRAP(char *, __realpath_chk, (const char *path, char *out, size_t size), (PATH, out, size))

/* libfabric passes over a loopback interface even when told to use it. */
int getifaddrs(struct ifaddrs **list)
{
	const char *chosen = getenv("FI_VERBS_IFACE");
	int result = VB_NEXT(getifaddrs)(list);

	for (struct ifaddrs *a = result || !chosen ? NULL : *list; a; a = a->ifa_next)
		if (!strcmp(a->ifa_name, chosen))
			a->ifa_flags &= ~IFF_LOOPBACK;
	return result;
}
