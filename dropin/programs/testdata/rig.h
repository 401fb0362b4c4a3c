/* What the test programs share: one end of an RC connection, and checks that exit. */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) \
	do { \
		if (!(condition)) { \
			fprintf(stderr, "%s:%d: not so: %s (errno: %m)\n", __FILE__, __LINE__, #condition); \
			_exit(1); \
		} \
	} while (0)

#define SIZE 65536
#define DEPTH 8
#define ALL (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)

struct card {
	uint32_t qpn, rkey;
	uint64_t addr;
	union ibv_gid gid;
};

struct end {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	char *buf;
	struct card peer;
};

static inline struct ibv_context *open_device(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	struct ibv_context *context;

	CHECK(list && list[0] && (context = ibv_open_device(list[0])));
	ibv_free_device_list(list);
	return context;
}

static inline struct ibv_qp_init_attr_ex qp_attr(struct end *e)
{
	return (struct ibv_qp_init_attr_ex){
		.send_cq = e->cq, .recv_cq = e->cq, .cap = { DEPTH, DEPTH, 2, 2, 64 }, .qp_type = IBV_QPT_RC, .pd = e->pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_SEND,
	};
}

static inline struct end new_end(struct ibv_context *context)
{
	struct end e = { .context = context, .buf = calloc(1, SIZE) };

	CHECK(e.pd = ibv_alloc_pd(context));
	CHECK(e.channel = ibv_create_comp_channel(context));
	CHECK(e.cq = ibv_create_cq(context, 4 * DEPTH, NULL, e.channel, 0));
	CHECK(e.mr = ibv_reg_mr(e.pd, e.buf, SIZE, ALL));
	struct ibv_qp_init_attr_ex attr = qp_attr(&e);
	CHECK(e.qp = ibv_create_qp_ex(context, &attr));
	return e;
}

static inline struct card card_of(struct end *e)
{
	struct card card = { .qpn = e->qp->qp_num, .rkey = e->mr->rkey, .addr = (uintptr_t)e->buf };

	CHECK(!ibv_query_gid(e->context, 1, 0, &card.gid));
	return card;
}

static inline void connect_to(struct end *e, struct card peer)
{
	struct ibv_qp_attr a = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer.qpn,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh = { .dgid = peer.gid, .hop_limit = 1 } },
		.max_dest_rd_atomic = 1, .max_rd_atomic = 1, .min_rnr_timer = 12, .timeout = 17, .retry_cnt = 7, .rnr_retry = 7,
	};

	e->peer = peer;
	CHECK(!ibv_modify_qp(e->qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	a.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(e->qp, &a, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	a.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(e->qp, &a, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
					 IBV_QP_MAX_QP_RD_ATOMIC));
}

static inline void join(struct end *a, struct end *b)
{
	connect_to(a, card_of(b));
	connect_to(b, card_of(a));
}

static inline void new_pair(struct end *a, struct end *b)
{
	*a = new_end(open_device());
	*b = new_end(a->context);
	join(a, b);
}

/* Returns once the process at the other end of the socket has called it too. */
static inline void meet(int socket)
{
	char byte = 0;

	CHECK(write(socket, &byte, 1) == 1 && read(socket, &byte, 1) == 1);
}

static inline void connect_over(struct end *e, int socket)
{
	struct card own = card_of(e), peer;

	CHECK(write(socket, &own, sizeof(own)) == sizeof(own) && read(socket, &peer, sizeof(peer)) == sizeof(peer));
	connect_to(e, peer);
	meet(socket);
}

/* Forks, and gives each side its end of a socket pair. */
static inline pid_t split(int *socket)
{
	int pair[2];
	pid_t child;

	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair) && (child = fork()) >= 0);
	*socket = pair[!child];
	close(pair[!!child]);
	return child;
}

static inline int status_of(pid_t child)
{
	int status;

	CHECK(waitpid(child, &status, 0) == child);
	return status;
}

static inline struct ibv_sge sge_of(struct end *e, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)e->buf, length, e->mr->lkey };
}

static inline int post(struct end *e, enum ibv_wr_opcode opcode, struct ibv_sge sge)
{
	struct ibv_send_wr *bad, wr = {
		.opcode = opcode, .sg_list = &sge, .num_sge = 1, .send_flags = IBV_SEND_SIGNALED, .wr.rdma = { e->peer.addr, e->peer.rkey },
	};

	return ibv_post_send(e->qp, &wr, &bad);
}

static inline int post_recv(struct end *e, struct ibv_sge sge)
{
	struct ibv_recv_wr *bad, wr = { .sg_list = &sge, .num_sge = 1 };

	return ibv_post_recv(e->qp, &wr, &bad);
}

static inline struct ibv_wc next(struct end *e)
{
	struct ibv_wc wc;
	int n;

	while (!(n = ibv_poll_cq(e->cq, 1, &wc)))
		;
	CHECK(n == 1);
	return wc;
}

static inline bool filled(const char *buf, char byte, size_t length)
{
	return buf[0] == byte && !memcmp(buf, buf + 1, length - 1);
}

static inline void give(struct end *e, char byte)
{
	memset(e->buf, byte, SIZE);
	CHECK(!post(e, IBV_WR_SEND, sge_of(e, SIZE)) && next(e).status == IBV_WC_SUCCESS);
}

static inline void take(struct end *e, char byte)
{
	CHECK(next(e).status == IBV_WC_SUCCESS && filled(e->buf, byte, SIZE));
}

static inline void exchange(struct end *from, struct end *to, char byte)
{
	CHECK(!post_recv(to, sge_of(to, SIZE)));
	give(from, byte);
	take(to, byte);
}

struct test {
	const char *name;
	void (*run)(void);
};

#define TEST(name) { #name, name }

/* Runs the test that the argument names or, with none, lists them. */
#define MAIN(...) \
	int main(int argc, char **argv) \
	{ \
		struct test tests[] = { __VA_ARGS__ }; \
		for (size_t i = 0; i < sizeof(tests) / sizeof(*tests); i++) { \
			if (argc < 2) \
				puts(tests[i].name); \
			else if (!strcmp(argv[1], tests[i].name)) \
				return tests[i].run(), 0; \
		} \
		return argc > 1; \
	}
