/* SPDX-License-Identifier: GPL-2.0 */
/* A ULP on the request API, which counts its callbacks, and the peer's replies to it. */

#ifndef IBAL_TESTS_CONN_FIXTURE_H
#define IBAL_TESTS_CONN_FIXTURE_H

#include "fast_reg/fixture.h"

#define MR_BYTES	(MR_PAGES * PAGE_SIZE)
#define MAX_DESCS	20

struct test_request {
	struct ibal_io io;
	struct ibal_mr_desc descs[MAX_DESCS];
	int mrs;
	struct ib_cqe reply;
	/* What ibal_io_finish() returned, once "replied" is complete. */
	int invalidations;
	struct completion replied, ended;
	atomic_t dones;
	int error;
};

static struct {
	struct ibal_conn *conn;
	struct link *link;
	struct completion failed, woken;
	atomic_t failures;
	enum ib_wc_status status;
} ulp;

static inline void on_done(struct ibal_io *io, int err)
{
	struct test_request *request = container_of(io, struct test_request, io);

	request->error = err;
	atomic_inc(&request->dones);
	complete(&request->ended);
}

static inline void on_failed(struct ib_cq *cq, struct ib_wc *wc)
{
	WARN_ON(wc->qp != ulp.link->qp || cq != wc->qp->send_cq);
	ulp.status = wc->status;
	atomic_inc(&ulp.failures);
	complete(&ulp.failed);
}

static inline void on_wake(void *context)
{
	complete(context);
}

static inline void on_reply(struct ib_cq *cq, struct ib_wc *wc)
{
	struct test_request *request = container_of(wc->wr_cqe, struct test_request, reply);

	request->invalidations = ibal_io_finish(ulp.conn, &request->io, wc);
	complete(&request->replied);
}

/* Where @attr has zeroes, the connection has POOL_MRS of MR_PAGES. */
static inline void open_on(struct kunit *test, struct link *link, struct ibal_conn_attr attr)
{
	struct ibal_conn *conn;

	attr.done = on_done;
	attr.failed = on_failed;
	attr.wake = attr.wake ?: on_wake;
	attr.context = &ulp.woken;
	attr.max_mrs = attr.max_mrs ?: POOL_MRS;
	attr.min_mrs = attr.min_mrs ?: attr.max_mrs;
	attr.max_pages = attr.max_pages ?: MR_PAGES;
	ASSERT(ibal_conn_close(ulp.conn), 0);
	memset(&ulp, 0, sizeof(ulp));
	ulp.link = link;
	init_completion(&ulp.failed);
	init_completion(&ulp.woken);
	conn = ibal_conn_open(link->qp, &attr);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, conn);
	ulp.conn = conn;
}

#define OPEN(...) ({								\
	rig_open(test, rig_case_device(test, MOCK_BOUNCE));			\
	open_on(test, rig_connect(test), (struct ibal_conn_attr){ __VA_ARGS__ });	\
})

/* A mock QP whose send completions wait for poll_sends(). */
static inline struct link *connect_with_polled_sends(struct kunit *test, u32 create_flags)
{
	struct ib_qp_init_attr init = qp_init_attr(IB_QPT_RC, rig.cq, RIG_DEPTH);
	struct link *link = rig_zalloc(test, sizeof(*link));

	init.create_flags = create_flags;
	init.send_cq = rig_defer(test, rig_free_cq,
				 ib_alloc_cq(rig.ib_device, NULL, RIG_DEPTH, 0, IB_POLL_DIRECT));
	link->qp = rig_defer(test, rig_free_qp, ib_create_qp(rig.pd, &init));
	link->peer = link->qp;
	ASSERT(connect_to_self(link->qp), 0);
	return link;
}

static inline int poll_sends(void)
{
	return ib_process_cq_direct(ulp.link->qp->send_cq, -1);
}

static inline void conn_exit(struct kunit *test)
{
	EXPECT(ibal_conn_close(no_free_ptr(ulp.conn)), 0);
	rig_exit(test);
}

static inline struct test_request *new_request(struct kunit *test)
{
	struct test_request *request = rig_zalloc(test, sizeof(*request));

	request->reply.done = on_reply;
	init_completion(&request->replied);
	init_completion(&request->ended);
	return request;
}

/* Adds a mapping of the rig's pages, and returns what ibal_io_map() does. */
static inline int map_range(struct test_request *request, size_t offset, size_t length, u32 access)
{
	struct ibal_mr_map_attr attr = {
		.pages = rig.pages, .count = RIG_PAGES, .offset = offset, .length = length,
		.access = access,
	};
	int count = ibal_io_map(ulp.conn, &request->io, &attr, request->descs + request->mrs,
				MAX_DESCS - request->mrs);

	request->mrs += max(count, 0);
	return count;
}

/* The message is an empty write, which needs no receive. ibal takes its completion. */
static inline int send_request(struct test_request *request)
{
	struct ib_rdma_wr message = { .wr.opcode = IB_WR_RDMA_WRITE };

	return ibal_io_send(ulp.conn, &request->io, &message.wr);
}

/* Sends a request with @mrs mappings, which the peer may read. */
static inline struct test_request *start_request(struct kunit *test, int mrs)
{
	struct test_request *request = new_request(test);

	for (int i = 0; i < mrs; i++)
		ASSERT(map_range(request, i * 64, 64, PEER_MAY_READ), 1);
	ASSERT(send_request(request), 0);
	return request;
}

/* The peer replies, and invalidates @rkey unless it is 0. Returns what ibal_io_finish() does. */
static inline int reply_to(struct kunit *test, struct test_request *request, u32 rkey)
{
	static struct ib_cqe ignored = { .done = ignore_completion };
	struct ib_recv_wr receive = { .wr_cqe = &request->reply };
	struct ib_send_wr send = {
		.wr_cqe = &ignored, .opcode = rkey ? IB_WR_SEND_WITH_INV : IB_WR_SEND,
		.ex.invalidate_rkey = rkey,
	};

	ASSERT(ib_post_recv(ulp.link->qp, &receive, NULL), 0);
	ASSERT(ib_post_send(ulp.link->peer, &send, NULL), 0);
	WAIT_FOR(&request->replied);
	return request->invalidations;
}

/* Returns the error that "done" got. */
static inline int outcome_of(struct kunit *test, struct test_request *request)
{
	WAIT_FOR(&request->ended);
	request->mrs = 0;
	return request->error;
}

static inline int open_keys(void)
{
	return ibal_mock_open_keys(NULL, 0);
}

/* One request with every MR, so that a missing or unfit one shows. */
static inline void expect_connection_works(struct kunit *test)
{
	struct test_request *request = start_request(test, POOL_MRS);

	EXPECT(reply_to(test, request, 0), POOL_MRS);
	EXPECT(outcome_of(test, request), 0);
	EXPECT(atomic_read(&ulp.failures), 0);
}

#endif /* IBAL_TESTS_CONN_FIXTURE_H */
