/* The life of the Go core inside a C process: loading it on first use, loading
 * another after a fork, and stopping it at exit. */
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/sendfile.h>

#include "../preload/preload.h"
#include "ibverbs.h"

#define CORE_FILE "libverbena-core.so"
#define AT_RANDOM_SIZE 16
#define STOP_PATIENCE_S 1

/* Without the preload, the libraries still serve a program that has no signal handlers. */
#pragma weak verbena_before_core
#pragma weak verbena_after_core

struct vb_core verbena_core;
uint32_t verbena_generation = 1;
pthread_mutex_t vb_process_mutex = PTHREAD_MUTEX_INITIALIZER;

static char core_path[PATH_MAX];
static atomic_int load_result = -1; /* an errno, once a load was tried */
static bool inherited;              /* an ancestor's dead runtime is mapped here */
static pid_t owner;

static int complain(const char *what, const char *why)
{
	fprintf(stderr, "verbena: %s: %s\n", what, why);
	return ENODEV;
}

/* A Go runtime does not survive a fork, and dlopen would return the dead one for
 * the same file. A copy is another library. */
static void *open_copy(void)
{
	int from = open(core_path, O_RDONLY | O_CLOEXEC), to = memfd_create(CORE_FILE, MFD_CLOEXEC);
	char name[PATH_MAX], slashes[PATH_MAX / 2];
	ssize_t n = -1;
	void *core;

	while (from >= 0 && to >= 0 && (n = sendfile(to, from, NULL, 1 << 30)) > 0)
		;
	if (n < 0) {
		complain("cannot copy " CORE_FILE " after a fork", strerror(errno));
		close(from);
		close(to);
		return NULL;
	}
	close(from);
	/* Go seeds itself from these bytes, which siblings share. The C library is done with them. */
	if (getrandom((void *)getauxval(AT_RANDOM), AT_RANDOM_SIZE, 0) < 0)
		complain("cannot seed the adapter after a fork", strerror(errno));
	/* dlopen also goes by name, and an ancestor's copy may have had this number. */
	memset(slashes, '/', sizeof(slashes));
	snprintf(name, sizeof(name), "/proc/self/fd/%.*s%d", (int)(verbena_generation % sizeof(slashes)), slashes, to);
	core = dlopen(name, RTLD_NOW | RTLD_LOCAL);
	close(to);
	return core;
}

static int find_text(struct dl_phdr_info *info, size_t size, void *out)
{
	uintptr_t inside = (uintptr_t)verbena_core.start;

	(void)size;
	for (int i = 0; i < info->dlpi_phnum; i++) {
		const ElfW(Phdr) *segment = &info->dlpi_phdr[i];
		uintptr_t start = info->dlpi_addr + segment->p_vaddr;

		if (segment->p_type == PT_LOAD && inside - start < segment->p_memsz) {
			*(struct vb_text *)out = (struct vb_text){ start, segment->p_memsz };
			return 1;
		}
	}
	return 0;
}

static int open_core(void)
{
	void *core = inherited ? open_copy() : dlopen(core_path, RTLD_NOW | RTLD_LOCAL);

	if (!core)
		return complain("cannot load the adapter", dlerror() ?: core_path);
#define VB_FIND(name, parameters) \
	if (!(verbena_core.name = dlsym(core, "vb_" #name))) \
		return complain(core_path, "not built with these libraries");
	VB_CORE_CALLS(VB_FIND)
	return 0;
}

static int load(void)
{
	struct vb_text text = { 0 };
	struct rlimit files;
	sigset_t all, mask;
	int err, cancel;

	/* Go's threads inherit this mask, so they take none of the program's signals. */
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &mask);
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel);
	getrlimit(RLIMIT_NOFILE, &files);

	if (verbena_before_core)
		verbena_before_core();
	err = open_core();
	if (!err) {
		dl_iterate_phdr(find_text, &text);
		err = verbena_core.start(verbena_generation, environ);
	}
	if (verbena_after_core)
		verbena_after_core(text);
	owner = getpid();

	/* Go raises the limit, which would endanger a program that uses select. */
	setrlimit(RLIMIT_NOFILE, &files);
	pthread_setcancelstate(cancel, NULL);
	pthread_sigmask(SIG_SETMASK, &mask, NULL);
	return err;
}

int verbena_load(void)
{
	if (load_result < 0) {
		pthread_mutex_lock(&vb_process_mutex);
		if (load_result < 0)
			load_result = load();
		pthread_mutex_unlock(&vb_process_mutex);
	}
	return load_result;
}

static void before_fork(void)
{
	pthread_mutex_lock(&vb_process_mutex);
}

static void in_parent(void)
{
	pthread_mutex_unlock(&vb_process_mutex);
}

static void in_child(void)
{
	int saved = errno;

	if (load_result >= 0) {
		vb_close_adapter_sockets();
		inherited = true;
		load_result = -1;
		verbena_generation++;
	}
	pthread_mutex_unlock(&vb_process_mutex);
	errno = saved;
}

__attribute__((constructor)) static void init(void)
{
	char self[PATH_MAX];
	Dl_info info;

	/* Found now, since the path may be relative to a directory that the program leaves. */
	if (dladdr(core_path, &info) && realpath(info.dli_fname, self))
		snprintf(core_path, sizeof(core_path), "%.*s/" CORE_FILE, (int)(strrchr(self, '/') - self), self);
	pthread_atfork(before_fork, in_parent, in_child);
}

static void *stop(void *unused)
{
	verbena_core.stop();
	return unused;
}

/* Lets owed acknowledgements and disconnections leave. exit may have been called
 * by a signal handler that interrupted the core, so another thread does the work,
 * and is given up on if that left a lock held. */
__attribute__((destructor)) static void fini(void)
{
	struct timespec deadline;
	sigset_t all, mask;
	pthread_t thread;

	if (load_result != 0 || owner != getpid())
		return;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &mask);
	if (pthread_create(&thread, NULL, stop, NULL) == 0) {
		clock_gettime(CLOCK_REALTIME, &deadline);
		deadline.tv_sec += STOP_PATIENCE_S;
		pthread_timedjoin_np(thread, NULL, &deadline);
	}
	pthread_sigmask(SIG_SETMASK, &mask, NULL);
}

/* Nothing is pinned, so a fork cannot take pages from under the adapter. */

int ibv_fork_init(void)
{
	return 0;
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
	return IBV_FORK_UNNEEDED;
}
