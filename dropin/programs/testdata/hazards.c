/* What a C program can do that a Go runtime inside it would not survive unaided. */
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>

#include "rig.h"

static volatile sig_atomic_t on_alternate_stack, on_goroutine_stack;
static char *own_stack;

static void note_stack(int)
{
	char here;
	stack_t alternate;

	sigaltstack(NULL, &alternate);
	if (alternate.ss_flags & SS_ONSTACK)
		on_alternate_stack++;
	else if ((uintptr_t)own_stack - (uintptr_t)&here > 1 << 20)
		on_goroutine_stack++;
}

static void traffic_under_alarms(struct end *a, struct end *b)
{
	char top;

	own_stack = &top;
	CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 200 }, { 0, 200 } }, NULL));
	for (int i = 0; on_alternate_stack < 500 && !on_goroutine_stack; i++)
		exchange(a, b, i);
	CHECK(!on_goroutine_stack);
	CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL));
	own_stack = NULL;
}

static void handler_before_load(void)
{
	struct end a, b;

	signal(SIGALRM, note_stack);
	new_pair(&a, &b);
	traffic_under_alarms(&a, &b);
}

static void handler_after_load(void)
{
	struct end a, b;

	new_pair(&a, &b);
	CHECK(!sigaction(SIGALRM, &(struct sigaction){ .sa_handler = note_stack }, NULL));
	traffic_under_alarms(&a, &b);
}

/* A thread of Go's that took the signal would end the process. */
static void sigwait_gets_signals(void)
{
	struct end a, b;
	sigset_t set;
	int got;

	new_pair(&a, &b);
	sigemptyset(&set);
	sigaddset(&set, SIGTERM);
	sigprocmask(SIG_BLOCK, &set, NULL);
	for (int i = 0; i < 100; i++) {
		exchange(&a, &b, i);
		CHECK(!kill(getpid(), SIGTERM) && !sigwait(&set, &got) && got == SIGTERM);
	}
}

static volatile sig_atomic_t signals;

static void count(int)
{
	signals++;
}

/* Making objects makes Go collect garbage, for which it would preempt threads. */
static void no_preemption_signals(void)
{
	struct end a, b;

	new_pair(&a, &b);
	signal(SIGURG, count);
	for (int i = 0; i < 20000; i++) {
		struct ibv_cq *cq = ibv_create_cq(a.context, 1, NULL, NULL, 0);

		CHECK(cq && !ibv_destroy_cq(cq));
	}
	CHECK(signals == 0);
}

static void *wait_for_event(void *end)
{
	struct ibv_cq *cq;
	void *context;

	return (void *)(intptr_t)ibv_get_cq_event(((struct end *)end)->channel, &cq, &context);
}

static void waits_can_be_ended(void)
{
	struct end a, b;
	pthread_t thread;
	void *result;

	new_pair(&a, &b);
	CHECK(!pthread_create(&thread, NULL, wait_for_event, &a) && !pthread_cancel(thread));
	CHECK(!pthread_join(thread, &result) && result == PTHREAD_CANCELED);
	CHECK(!sigaction(SIGALRM, &(struct sigaction){ .sa_handler = count }, NULL));
	ualarm(20000, 20000);
	CHECK(wait_for_event(&a) && errno == EINTR);
}

static void file_limit_stays(void)
{
	struct rlimit files;

	CHECK(!getrlimit(RLIMIT_NOFILE, &files));
	files.rlim_cur = 512;
	CHECK(!setrlimit(RLIMIT_NOFILE, &files));
	open_device();
	CHECK(!getrlimit(RLIMIT_NOFILE, &files) && files.rlim_cur == 512);
}

/* The parent sends, and the child receives and checks. */
static void talk(pid_t child, int socket, struct ibv_context *context)
{
	struct end e = new_end(context);

	connect_over(&e, socket);
	if (child) {
		give(&e, 'f');
		CHECK(status_of(child) == 0);
	} else {
		CHECK(!post_recv(&e, sge_of(&e, SIZE)));
		take(&e, 'f');
	}
}

static void fork_before_use(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	int socket;
	pid_t child = split(&socket);

	talk(child, socket, ibv_open_device(list[0]));
}

/* Each child talks to its parent through the inherited context, and forks in turn. */
static void fork_after_use(void)
{
	struct end a, b;
	struct ibv_wc wc;
	int socket;

	new_pair(&a, &b);
	for (int generation = 0; generation < 5; generation++) {
		pid_t child = split(&socket);

		talk(child, socket, a.context);
		if (child) {
			exchange(&a, &b, 'p');
			return;
		}
		CHECK(post(&a, IBV_WR_SEND, sge_of(&a, 1)) == EIO && ibv_poll_cq(a.cq, 1, &wc) < 0);
		CHECK(!ibv_reg_mr(a.pd, a.buf, 1, 0) && errno == EIO);
		CHECK(!ibv_destroy_qp(a.qp) && !ibv_destroy_cq(a.cq) && !ibv_dereg_mr(a.mr) && !ibv_dealloc_pd(a.pd));
		a = new_end(a.context);
		b = new_end(a.context);
		join(&a, &b);
	}
}

/* Siblings that drew the same numbers would be taken for each other. */
static void forks_draw_their_own_numbers(void)
{
	struct ibv_context *context = open_device();
	uint32_t ranges[8], repeats = 0;

	for (int i = 0; i < 8; i++) {
		int socket;
		pid_t child = split(&socket);

		if (!child) {
			ranges[i] = new_end(context).qp->qp_num >> 14;
			_exit(write(socket, &ranges[i], sizeof(*ranges)) < 0);
		}
		CHECK(read(socket, &ranges[i], sizeof(*ranges)) == sizeof(*ranges) && status_of(child) == 0);
		for (int j = 0; j < i; j++)
			repeats += ranges[j] == ranges[i];
	}
	CHECK(repeats < 3);
}

static int listen_on_7471(void)
{
	struct sockaddr_in any = { .sin_family = AF_INET, .sin_port = htons(7471) };
	struct rdma_cm_id *id;

	return rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) || rdma_bind_addr(id, (struct sockaddr *)&any) || rdma_listen(id, 1);
}

/* A child that lives on must not hold its dead parent's port. */
static void fork_keeps_no_socket(void)
{
	int socket, inner;
	pid_t child = split(&socket);

	if (!child) {
		CHECK(!listen_on_7471());
		if (!split(&inner)) {
			meet(inner);
			poll(&(struct pollfd){ .fd = socket }, 1, -1); /* until the test ends */
			_exit(0);
		}
		meet(inner);
		meet(socket);
		meet(socket);
		_exit(0);
	}
	meet(socket);
	CHECK(listen_on_7471() && errno == EADDRINUSE);
	meet(socket);
	CHECK(status_of(child) == 0 && !listen_on_7471());
}

/* The target makes no call while it waits, and finds each write whole. */
static void spins_on_memory(void)
{
	int socket;
	pid_t child = split(&socket);
	struct end e = new_end(open_device());

	connect_over(&e, socket);
	for (char round = 1; round <= 50; round++) {
		if (child) {
			memset(e.buf, round, SIZE);
			CHECK(!post(&e, IBV_WR_RDMA_WRITE, sge_of(&e, SIZE)) && next(&e).status == IBV_WC_SUCCESS);
		} else {
			while (__atomic_load_n(&e.buf[SIZE - 1], __ATOMIC_ACQUIRE) != round)
				;
			CHECK(filled(e.buf, round, SIZE));
		}
		meet(socket);
	}
	CHECK(!child || status_of(child) == 0);
}

/* The sender still gets its acknowledgement, and the receiver its message. */
static void leave_at_once(void (*leave)(int))
{
	struct ibv_context *context = open_device();

	for (int round = 0; round < 20; round++) {
		int socket;
		pid_t child = split(&socket);
		struct end e = new_end(context);

		connect_over(&e, socket);
		if ((child == 0) == round % 2) {
			give(&e, 'x');
		} else {
			CHECK(!post_recv(&e, sge_of(&e, SIZE)));
			take(&e, 'x');
		}
		if (!child)
			leave(0);
		CHECK(status_of(child) == 0);
	}
}

static void exits_at_once(void)
{
	leave_at_once(exit);
}

/* Each side has an address of its own. On a shared UDP port, a process that dies
 * can take with it packets that it had yet to pass on. */
static void exits_without_cleanup(void)
{
	setenv("VERBENA_ADDR", "127.0.0.2", 1);
	open_device();
	setenv("VERBENA_ADDR", "127.0.0.3", 1);
	leave_at_once(_exit);
}

static void leave_now(int)
{
	exit(0);
}

static void exits_from_handler(void)
{
	struct end a, b;

	new_pair(&a, &b);
	signal(SIGALRM, leave_now);
	ualarm(20000, 0);
	for (;;)
		exchange(&a, &b, 'h');
}

static struct ibv_sge unmapped_buffer(struct end *e)
{
	char *buf = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_mr *mr = ibv_reg_mr(e->pd, buf, SIZE, ALL);

	/* Unlike munmap, this keeps other mappings out of the hole. */
	CHECK(mr && mmap(buf, SIZE, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == buf);
	CHECK(!ibv_reg_mr(e->pd, buf, SIZE, ALL) && errno == EFAULT);
	return (struct ibv_sge){ (uintptr_t)buf, SIZE, mr->lkey };
}

static void buffer_unmapped(void)
{
	struct end a, b;
	struct ibv_sge gone;

	new_pair(&a, &b);
	CHECK(!post(&a, IBV_WR_RDMA_WRITE, unmapped_buffer(&a)) && next(&a).status == IBV_WC_LOC_PROT_ERR);

	new_pair(&a, &b);
	CHECK(!post_recv(&b, unmapped_buffer(&b)) && !post(&a, IBV_WR_SEND, sge_of(&a, SIZE)));
	CHECK(next(&b).status == IBV_WC_LOC_PROT_ERR && next(&a).status == IBV_WC_REM_OP_ERR);

	new_pair(&a, &b);
	gone = unmapped_buffer(&b);
	a.peer = (struct card){ .rkey = gone.lkey, .addr = gone.addr };
	CHECK(!post(&a, IBV_WR_RDMA_READ, sge_of(&a, SIZE)) && next(&a).status == IBV_WC_REM_ACCESS_ERR);
}

static sigjmp_buf recovery;

static void recover(int)
{
	signals++;
	siglongjmp(recovery, 1);
}

/* The adapter's faults stay the adapter's, and the program's the program's. */
static void fault_handler_after_load(void)
{
	struct end e = new_end(open_device());
	volatile char *gone = (char *)(uintptr_t)unmapped_buffer(&e).addr;
	int socket;
	pid_t child = split(&socket);

	if (!child) {
		setrlimit(RLIMIT_CORE, &(struct rlimit){ 0 });
		open_device();
		_exit(*gone);
	}
	CHECK(WTERMSIG(status_of(child)) == SIGSEGV);

	CHECK(signal(SIGSEGV, recover) == SIG_DFL);
	if (!sigsetjmp(recovery, 1))
		*gone = 1;
	CHECK(signals == 1);
	buffer_unmapped();
	CHECK(signals == 1);
}

MAIN(TEST(handler_before_load), TEST(handler_after_load), TEST(sigwait_gets_signals), TEST(no_preemption_signals),
     TEST(waits_can_be_ended), TEST(file_limit_stays), TEST(fork_before_use), TEST(fork_after_use),
     TEST(forks_draw_their_own_numbers), TEST(fork_keeps_no_socket),
     TEST(spins_on_memory), TEST(exits_at_once), TEST(exits_without_cleanup),
     TEST(exits_from_handler), TEST(buffer_unmapped), TEST(fault_handler_after_load))
