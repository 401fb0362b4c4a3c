/* The conventions of the C verbs that rdma-core's own suite does not look at. */
#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/mlx5dv.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rsocket.h>

#include "rig.h"

static bool readable(int fd, int ms)
{
	return poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, ms) == 1;
}

static void busy_objects_stay(void)
{
	struct end a, b;

	new_pair(&a, &b);
	CHECK(ibv_destroy_cq(a.cq) == EBUSY && errno == EBUSY);
	CHECK(ibv_dealloc_pd(a.pd) == EBUSY && ibv_destroy_comp_channel(a.channel) == EBUSY);
	exchange(&a, &b, 'b');
	CHECK(!ibv_destroy_qp(a.qp) && !ibv_destroy_cq(a.cq) && !ibv_destroy_comp_channel(a.channel));
	CHECK(ibv_dealloc_pd(a.pd) == EBUSY && !ibv_dereg_mr(a.mr) && !ibv_dealloc_pd(a.pd));
}

static void closing_ends_access(void)
{
	struct end a = new_end(open_device()), b = new_end(open_device());

	join(&a, &b);
	CHECK(!ibv_close_device(b.context));
	memset(a.buf, 'c', SIZE);
	CHECK(!post(&a, IBV_WR_RDMA_WRITE, sge_of(&a, SIZE)) && next(&a).status == IBV_WC_RETRY_EXC_ERR);
	CHECK(filled(b.buf, 0, SIZE));
}

static void bad_wr_is_the_first_refused(void)
{
	struct ibv_send_wr *bad, wr[DEPTH + 2];
	struct ibv_recv_wr *bad_recv, recv[DEPTH + 1];
	struct end a = new_end(open_device()), b = new_end(a.context);
	struct ibv_sge sge[3] = { sge_of(&a, 1), sge_of(&a, 1), sge_of(&a, 1) };

	for (int i = 0; i < DEPTH + 2; i++)
		wr[i] = (struct ibv_send_wr){ i, i <= DEPTH ? &wr[i + 1] : NULL, sge, 1, IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED,
					      .wr.rdma = { (uintptr_t)b.buf, b.mr->rkey } };
	CHECK(ibv_post_send(a.qp, wr, &bad) == EINVAL && bad == wr);
	join(&a, &b);

	wr[1].num_sge = 3;
	CHECK(ibv_post_send(a.qp, wr, &bad) == EINVAL && bad == &wr[1] && next(&a).wr_id == 0);
	wr[1].num_sge = 1;
	wr[1].opcode = IBV_WR_DRIVER1;
	CHECK(ibv_post_send(a.qp, wr, &bad) == EINVAL && bad == &wr[1] && next(&a).wr_id == 0);
	wr[1].opcode = IBV_WR_RDMA_WRITE;
	CHECK(ibv_post_send(a.qp, wr, &bad) == ENOMEM && bad == &wr[DEPTH]);
	for (uint64_t id = 0; id < DEPTH; id++)
		CHECK(next(&a).wr_id == id);

	for (int i = 0; i <= DEPTH; i++)
		recv[i] = (struct ibv_recv_wr){ i, i < DEPTH ? &recv[i + 1] : NULL, sge, 1 };
	CHECK(ibv_post_recv(a.qp, recv, &bad_recv) == ENOMEM && bad_recv == &recv[DEPTH]);
}

static void inline_data_and_immediates(void)
{
	char one[] = "in", two[] = "line";
	struct ibv_sge sge[2] = { { (uintptr_t)one, 2, 0 }, { (uintptr_t)two, 5, 0 } };
	struct ibv_send_wr *bad, wr = { .sg_list = sge, .num_sge = 2, .opcode = IBV_WR_SEND_WITH_IMM,
					.send_flags = IBV_SEND_INLINE, .imm_data = htobe32(0x01020304) };
	struct end a, b;
	struct ibv_wc wc;

	new_pair(&a, &b);
	CHECK(!ibv_post_send(a.qp, &wr, &bad));
	one[0] = two[0] = '?';
	CHECK(!post_recv(&b, sge_of(&b, SIZE)));
	wc = next(&b);
	CHECK(wc.byte_len == 7 && !strcmp(b.buf, "inline") && wc.wc_flags == IBV_WC_WITH_IMM && be32toh(wc.imm_data) == 0x01020304);
	sge[1] = sge_of(&a, 63);
	CHECK(ibv_post_send(a.qp, &wr, &bad) == EINVAL);
}

static int send_batch(struct end *e, int count)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);

	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	for (int i = 0; i < count; i++) {
		qp->wr_id = count;
		ibv_wr_send(qp);
		ibv_wr_set_inline_data(qp, &count, sizeof(count));
	}
	return ibv_wr_complete(qp);
}

static void batches_are_whole(void)
{
	struct end a, b;

	new_pair(&a, &b);
	CHECK(!send_batch(&a, DEPTH - 2) && send_batch(&a, 3) == ENOMEM && !send_batch(&a, 2));
	for (int i = 0; i < DEPTH; i++) {
		int batch = i < DEPTH - 2 ? DEPTH - 2 : 2;

		CHECK(!post_recv(&b, sge_of(&b, SIZE)) && !next(&b).status && *(int *)b.buf == batch);
		CHECK(next(&a).wr_id == (uint64_t)batch);
	}
}

static void *destroy_cq(void *cq)
{
	return (void *)(intptr_t)ibv_destroy_cq(cq);
}

static void channels_are_descriptors(void)
{
	struct end a, b;
	struct ibv_cq *cq;
	pthread_t thread;
	void *out;

	new_pair(&a, &b);
	CHECK(!fcntl(b.channel->fd, F_SETFL, O_NONBLOCK));
	CHECK(ibv_get_cq_event(b.channel, &cq, &out) == -1 && errno == EAGAIN);
	CHECK(!ibv_req_notify_cq(b.cq, 0) && !readable(b.channel->fd, 0));
	exchange(&a, &b, 1);
	CHECK(readable(b.channel->fd, 10000) && !ibv_get_cq_event(b.channel, &cq, &out) && cq == b.cq);

	/* Destruction takes the unread event away, and waits for the read one to be acknowledged. */
	CHECK(!ibv_req_notify_cq(b.cq, 0));
	exchange(&a, &b, 2);
	CHECK(!ibv_destroy_qp(b.qp) && !pthread_create(&thread, NULL, destroy_cq, cq));
	usleep(50000);
	CHECK(pthread_tryjoin_np(thread, &out) == EBUSY);
	ibv_ack_cq_events(cq, 1);
	CHECK(!pthread_join(thread, &out) && !out && !readable(b.channel->fd, 0));
}

static void events_reach_their_context(void)
{
	struct end a = new_end(open_device()), b = new_end(open_device());
	struct ibv_async_event event;

	join(&a, &b);
	a.peer.rkey ^= 1;
	CHECK(!post(&a, IBV_WR_RDMA_WRITE, sge_of(&a, 8)) && next(&a).status == IBV_WC_REM_ACCESS_ERR);
	CHECK(!ibv_get_async_event(b.context, &event) && event.event_type == IBV_EVENT_QP_ACCESS_ERR && event.element.qp == b.qp);
	ibv_ack_async_event(&event);
	CHECK(!readable(a.context->async_fd, 0) && !ibv_destroy_qp(b.qp));
}

static void timestamps_follow_the_clock(void)
{
	struct end a = new_end(open_device()), b = new_end(a.context);
	struct ibv_cq_init_attr_ex attr = { .cqe = 4, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP };
	struct ibv_values_ex before = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK }, after = before;
	struct ibv_cq_ex *cq = ibv_create_cq_ex(a.context, &attr);

	CHECK(a.cq = ibv_cq_ex_to_cq(cq));
	struct ibv_qp_init_attr_ex init = qp_attr(&a);
	CHECK(a.qp = ibv_create_qp_ex(a.context, &init));
	join(&a, &b);
	CHECK(!ibv_query_rt_values_ex(a.context, &before) && !post(&a, IBV_WR_RDMA_WRITE, sge_of(&a, 8)));
	while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }) == ENOENT)
		;
	long stamp = ibv_wc_read_completion_ts(cq);
	CHECK(ibv_wc_read_opcode(cq) == IBV_WC_RDMA_WRITE && ibv_next_poll(cq) == ENOENT);
	ibv_end_poll(cq);
	CHECK(!ibv_query_rt_values_ex(a.context, &after) && before.raw_clock.tv_nsec < stamp && stamp < after.raw_clock.tv_nsec);
}

static void unsupported_calls_say_so(void)
{
	struct end e = new_end(open_device());

	CHECK(!ibv_reg_dmabuf_mr(e.pd, 0, 1, 0, 0, 0) && errno == EOPNOTSUPP);
	CHECK(ibv_query_ece(e.qp, &(struct ibv_ece){ 0 }) == EOPNOTSUPP);
	errno = 0;
	CHECK(rsocket(AF_INET, SOCK_STREAM, 0) == -1 && errno == EOPNOTSUPP);
}

static int dial(struct sockaddr_in *to, struct rdma_cm_id **id)
{
	struct ibv_qp_init_attr attr = { .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC };

	CHECK(!rdma_create_id(NULL, id, NULL, RDMA_PS_TCP) && !rdma_resolve_addr(*id, NULL, (struct sockaddr *)to, 1000));
	CHECK(!rdma_resolve_route(*id, 1000) && !rdma_create_qp(*id, NULL, &attr));
	return rdma_connect(*id, NULL);
}

static void *refuse_late(void *at)
{
	struct rdma_cm_id *listener, *id;

	CHECK(!rdma_create_id(NULL, &listener, NULL, RDMA_PS_TCP));
	usleep(10000);
	CHECK(!rdma_bind_addr(listener, at));
	usleep(10000);
	CHECK(!rdma_listen(listener, 1) && !rdma_get_request(listener, &id) && !rdma_reject(id, "no", 3));
	CHECK(!rdma_destroy_id(id) && !rdma_destroy_id(listener));
	return NULL;
}

static void refusals_give_their_reason(void)
{
	struct sockaddr_in at = { .sin_family = AF_INET, .sin_port = htons(7471), .sin_addr = { htonl(INADDR_LOOPBACK) } };
	struct rdma_cm_id *id;
	pthread_t thread;

	CHECK(dial(&at, &id) == -1 && errno == ECONNREFUSED && id->event->status == 8);
	CHECK(!pthread_create(&thread, NULL, refuse_late, &at));
	CHECK(dial(&at, &id) == -1 && errno == ECONNREFUSED && id->event->status == 28);
	CHECK(!strcmp(id->event->param.conn.private_data, "no") && !pthread_join(thread, NULL));
}

static void join_group(struct end *e, const union ibv_gid *group, uint32_t flags)
{
	struct ibv_qp_init_attr_ex init = qp_attr(e);
	struct ibv_qp_attr a = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = 1 };

	init.qp_type = IBV_QPT_UD;
	init.comp_mask |= IBV_QP_INIT_ATTR_CREATE_FLAGS;
	init.create_flags = flags;
	CHECK(e->qp = ibv_create_qp_ex(e->context, &init));
	CHECK(!ibv_modify_qp(e->qp, &a, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_QKEY));
	CHECK((a.qp_state = IBV_QPS_RTR, !ibv_modify_qp(e->qp, &a, IBV_QP_STATE)));
	CHECK((a.qp_state = IBV_QPS_RTS, !ibv_modify_qp(e->qp, &a, IBV_QP_STATE | IBV_QP_SQ_PSN)));
	CHECK(!ibv_attach_mcast(e->qp, group, 0) && !post_recv(e, sge_of(e, SIZE)) && !post_recv(e, sge_of(e, SIZE)));
}

static void own_multicast_can_be_blocked(void)
{
	struct ibv_ah_attr to = { .is_global = 1, .port_num = 1, .grh.dgid.raw = { [10] = 0xff, 0xff, 239, 1, 2, 3 } };
	struct end a = new_end(open_device()), b = new_end(a.context), *senders[] = { &a, &b };

	join_group(&a, &to.grh.dgid, IBV_QP_CREATE_BLOCK_SELF_MCAST_LB);
	join_group(&b, &to.grh.dgid, 0);
	for (int i = 0; i < 2; i++) {
		struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_SEND, .wr.ud = { ibv_create_ah(senders[i]->pd, &to), 0xffffff, 1 } };

		CHECK(!ibv_post_send(senders[i]->qp, &wr, &bad) && next(&b).src_qp == senders[i]->qp->qp_num);
	}
	CHECK(next(&a).src_qp == b.qp->qp_num);
}

/* Between the marks, a collector with a hair trigger must find no cause to run. */
static void traffic_between_marks(void)
{
	struct end a, b;

	new_pair(&a, &b);
	for (int i = 0; i < 200000; i++) {
		if (i == 1000) {
			usleep(300000);
			CHECK(!getenv("GOGC") || fputs("start\n", stderr) >= 0);
		}
		CHECK(!post_recv(&b, sge_of(&b, 64)) && !post_recv(&b, sge_of(&b, 64)));
		CHECK(!post(&a, IBV_WR_SEND, sge_of(&a, 64)) && !send_batch(&a, 1));
		CHECK(!next(&a).status && !next(&a).status && !next(&b).status && !next(&b).status);
	}
	CHECK(!getenv("GOGC") || fputs("end\n", stderr) >= 0);
}

/* NCCL finds the library this way. */
static void dlopen_finds_the_device(void)
{
	struct ibv_device **(*list)(int *) = dlvsym(dlopen("libibverbs.so", RTLD_NOW), "ibv_get_device_list", "IBVERBS_1.1");
	int count;

	CHECK(list && !strcmp(list(&count)[0]->name, "verbena0") && count == 1);
	CHECK(dlvsym(RTLD_DEFAULT, "ibv_query_gid_type", "IBVERBS_PRIVATE_59"));
}

static void configure_dif(struct end *e, struct mlx5dv_mkey *key, uint32_t ref_tag)
{
	struct mlx5dv_sig_t10dif dif = { MLX5DV_SIG_T10DIF_CRC, 0, 0x5678, ref_tag, MLX5DV_SIG_T10DIF_FLAG_REF_REMAP };
	struct mlx5dv_sig_block_domain wire = { MLX5DV_SIG_TYPE_T10DIF, .sig.dif = &dif, MLX5DV_BLOCK_SIZE_512 };
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);
	struct mlx5dv_qp_ex *dv = mlx5dv_qp_ex_from_ibv_qp_ex(qp);
	struct ibv_sge sge = sge_of(e, 1024);

	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED;
	mlx5dv_wr_mkey_configure(dv, key, 3, &(struct mlx5dv_mkey_conf_attr){ 0 });
	mlx5dv_wr_set_mkey_access_flags(dv, IBV_ACCESS_LOCAL_WRITE);
	mlx5dv_wr_set_mkey_layout_list(dv, 1, &sge);
	mlx5dv_wr_set_mkey_sig_block(dv, &(struct mlx5dv_sig_block_attr){ .wire = &wire, .check_mask = 0xff });
	CHECK(!ibv_wr_complete(qp) && next(e).opcode == IBV_WC_DRIVER1);
}

static void signatures_are_made_and_checked(void)
{
	struct end a = new_end(open_device()), b = new_end(a.context);
	struct ibv_qp_init_attr_ex init = qp_attr(&a);
	struct mlx5dv_mkey_init_attr attr = { a.pd, MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT | MLX5DV_MKEY_INIT_ATTR_FLAGS_BLOCK_SIGNATURE |
						    MLX5DV_MKEY_INIT_ATTR_FLAGS_UPDATE_TAG, 1 };
	struct mlx5dv_mkey *key = mlx5dv_create_mkey(&attr);
	struct mlx5dv_mkey_err err;

	CHECK(a.qp = mlx5dv_create_qp(a.context, &init, &(struct mlx5dv_qp_init_attr){
		MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS, .send_ops_flags = MLX5DV_QP_EX_WITH_MKEY_CONFIGURE }));
	join(&a, &b);
	memset(a.buf, 0xa5, 1024);
	configure_dif(&a, key, 0x100);
	CHECK(!post(&a, IBV_WR_RDMA_WRITE, (struct ibv_sge){ 0, 1040, key->lkey }) && !next(&a).status);
	CHECK(!memcmp(b.buf + 1032, "\x9e\xc6\x56\x78\0\0\1\1", 8));

	/* The second error shows that configuring the key armed it again. */
	for (uint32_t wrong = 0x200; wrong <= 0x300; wrong += 0x100) {
		uint32_t old = key->lkey;

		configure_dif(&a, key, wrong);
		CHECK(key->lkey == ibv_inc_rkey(old));
		CHECK(!post(&a, IBV_WR_RDMA_READ, (struct ibv_sge){ 0, 1040, key->lkey }) && !next(&a).status);
		CHECK(!mlx5dv_mkey_check(key, &err) && err.err_type == MLX5DV_MKEY_SIG_BLOCK_BAD_REFTAG);
		CHECK(err.err.sig.actual_value == 0x100 && err.err.sig.expected_value == wrong && err.err.sig.offset == 519);
		CHECK(!mlx5dv_mkey_check(key, &err) && err.err_type == MLX5DV_MKEY_NO_ERR);
	}
	CHECK(!mlx5dv_destroy_mkey(key));
}

MAIN(TEST(busy_objects_stay), TEST(closing_ends_access), TEST(bad_wr_is_the_first_refused), TEST(inline_data_and_immediates),
     TEST(batches_are_whole), TEST(channels_are_descriptors), TEST(events_reach_their_context),
     TEST(timestamps_follow_the_clock), TEST(unsupported_calls_say_so), TEST(dlopen_finds_the_device),
     TEST(traffic_between_marks),
     TEST(own_multicast_can_be_blocked),
     TEST(refusals_give_their_reason), TEST(signatures_are_made_and_checked))
