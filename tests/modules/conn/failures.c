// SPDX-License-Identifier: GPL-2.0
/* Connections that end, and misuse. */

#include "fixture.h"

static void fail_qp(struct kunit *test)
{
	ASSERT(move_qp(ulp.link->qp, &(struct ib_qp_attr){}, IB_QPS_ERR, 0), 0);
}

/* It is reported once, and takes no more requests. */
static void expect_failure(struct kunit *test, enum ib_wc_status status)
{
	struct test_request *late = new_request(test);

	WAIT_FOR(&ulp.failed);
	EXPECT(ulp.status, status);
	EXPECT(ibal_conn_stop(ulp.conn), 0);
	EXPECT(map_range(late, 0, 64, PEER_MAY_READ), -ENODEV);
	EXPECT(send_request(late), -ENODEV);
	EXPECT(ibal_io_release(&late->io), 0);
	EXPECT(atomic_read(&ulp.failures), 1);
}

static void a_stop_revokes_all_requests_and_reports_nothing(struct kunit *test)
{
	struct test_request *unsent = new_request(test), *released, *cancelled;

	OPEN();
	released = start_request(test, 2);
	cancelled = start_request(test, 1);
	ASSERT(map_range(unsent, 0, 64, PEER_MAY_READ), 1);
	EXPECT(ibal_conn_stop(ulp.conn), 0);
	EXPECT(ibal_conn_stop(ulp.conn), 0);
	expect_refused(test, IB_WR_RDMA_READ, released->descs[1]);
	EXPECT(send_request(unsent), -ENODEV);
	EXPECT(ibal_conn_close(no_free_ptr(ulp.conn)), 0);
	EXPECT(ibal_io_release(&released->io), 0);
	EXPECT(ibal_io_release(&unsent->io), 0);
	EXPECT(ibal_io_cancel(&cancelled->io), 0);
	EXPECT(atomic_read(&ulp.failures), 0);
	EXPECT(atomic_read(&released->dones) + atomic_read(&cancelled->dones), 0);

	open_on(test, rig_connect(test), (struct ibal_conn_attr){});
	ASSERT(map_range(released, 0, 64, PEER_MAY_READ), 1);
	ASSERT(send_request(released), 0);
	EXPECT(reply_to(test, released, 0), 1);
	EXPECT(outcome_of(test, released), 0);
}

static void a_flushed_invalidation_ends_in_done_once_the_key_is_revoked(struct kunit *test)
{
	struct test_request *request, *other;

	OPEN();
	request = start_request(test, 2);
	other = start_request(test, 1);
	fail_qp(test);
	KUNIT_EXPECT_GE(test, ibal_io_finish(ulp.conn, &request->io, NULL), 0);
	EXPECT(outcome_of(test, request), -ECONNABORTED);
	expect_refused(test, IB_WR_RDMA_READ, request->descs[0]);
	expect_refused(test, IB_WR_RDMA_READ, request->descs[1]);
	WAIT_FOR(&ulp.failed);

	/* A reply can still be in its CQ. */
	EXPECT(ibal_io_finish(ulp.conn, &other->io, NULL), 0);
	EXPECT(outcome_of(test, other), -ECONNABORTED);
	expect_refused(test, IB_WR_RDMA_READ, other->descs[0]);
	EXPECT(ibal_conn_stop(ulp.conn), 0);
	EXPECT(atomic_read(&request->dones), 1);
	EXPECT(atomic_read(&ulp.failures), 1);
}

static void a_failed_registration_is_reported_with_its_completion(struct kunit *test)
{
	struct test_request *request = new_request(test);

	OPEN();
	ASSERT(map_range(request, 0, 64, PEER_MAY_READ), 1);
	WRITE_ONCE(ibal_mock.bad_iova, request->descs[0].address);
	EXPECT(send_request(request), 0);
	expect_failure(test, IB_WC_MW_BIND_ERR);
	EXPECT(ibal_io_release(&request->io), 0);
}

static void a_refused_post_can_be_repeated(struct kunit *test)
{
	struct test_request *request = new_request(test);

	OPEN();
	for (int mrs = 1; mrs <= 2; mrs++) {
		ASSERT(map_range(request, 0, mrs * MR_BYTES, PEER_MAY_READ), mrs);
		atomic_set(&ibal_mock.fail_send_wr, 1);
		EXPECT(send_request(request), -EIO);
		EXPECT(send_request(request), 0);
		EXPECT(reply_to(test, request, 0), mrs);
		EXPECT(outcome_of(test, request), 0);
	}
	ASSERT(map_range(request, 0, 64, PEER_MAY_READ), 1);
	atomic_set(&ibal_mock.fail_send_wr, 1);
	EXPECT(send_request(request), -EIO);
	EXPECT(ibal_io_release(&request->io), 0);
	expect_connection_works(test);
}

static void a_post_that_fails_halfway_ends_the_connection(struct kunit *test)
{
	rig_open(test, MOCK_BOUNCE);
	/* The second registration, the message, and each invalidation. */
	for (int refused = 2; refused <= 5; refused++) {
		struct test_request *request;

		open_on(test, rig_connect(test), (struct ibal_conn_attr){});
		atomic_set(&ibal_mock.fail_send_wr, refused);
		request = start_request(test, 2);
		if (refused > 3) {
			EXPECT(ibal_io_finish(ulp.conn, &request->io, NULL), 0);
			EXPECT(outcome_of(test, request), -ECONNABORTED);
			EXPECT(open_keys(), 0);
		}
		expect_failure(test, IB_WC_GENERAL_ERR);
		EXPECT(open_keys(), 0);
		EXPECT(ibal_io_release(&request->io), 0);
	}
}

static void a_reply_that_invalidates_another_request_ends_the_connection(struct kunit *test)
{
	struct test_request *request, *other;

	OPEN();
	request = start_request(test, 1);
	other = start_request(test, 1);
	EXPECT(reply_to(test, request, other->descs[0].rkey), 0);
	EXPECT(outcome_of(test, request), -ECONNABORTED);
	EXPECT(open_keys(), 0);
	expect_failure(test, IB_WC_GENERAL_ERR);
	EXPECT(ibal_io_release(&other->io), 0);
}

static void a_cancel_that_the_device_ignores_ends_the_connection(struct kunit *test)
{
	OPEN();
	for (int finished = 0; finished <= 1; finished++) {
		struct test_request *request;

		open_on(test, rig_connect(test), (struct ibal_conn_attr){});
		request = start_request(test, 1);
		rig_shorten(test, &ibal_timeouts.registration);
		atomic_set(&ibal_mock.lose_send_wr, 1);
		if (finished)
			EXPECT(ibal_io_finish(ulp.conn, &request->io, NULL), 1);
		EXPECT(ibal_io_cancel(&request->io), 0);
		EXPECT(open_keys(), 0);
		EXPECT(atomic_read(&request->dones), finished);
		EXPECT(request->error, finished ? -ECONNABORTED : 0);
		expect_failure(test, IB_WC_GENERAL_ERR);
	}
}

static void stop_connection(void *unused)
{
	WARN_ON(ibal_conn_close(ulp.conn));
}

static void a_cancel_outlives_its_connection(struct kunit *test)
{
	struct test_request *request;
	struct work_struct *closer;

	rig_open(test, MOCK_BOUNCE);
	/* Only the drain polls this CQ, so the cancel sleeps until then. */
	open_on(test, connect_with_polled_sends(test, 0), (struct ibal_conn_attr){});
	request = start_request(test, 1);
	closer = rig_when_asleep(test, stop_connection, NULL);
	EXPECT(ibal_io_cancel(&request->io), 0);
	EXPECT(open_keys(), 0);
	flush_work(closer);
	ulp.conn = NULL;
}

static void memory_under_a_key_that_cannot_be_killed_is_not_returned(struct kunit *test)
{
	rig_open(test, MOCK_IOMMU);
	for (int finished = 0; finished <= 1; finished++) {
		struct test_request *request;

		open_on(test, rig_connect(test), (struct ibal_conn_attr){ .max_mrs = 1 });
		request = start_request(test, 1);
		ibal_mock_keep_next_mr();
		if (finished) {
			fail_qp(test);
			EXPECT(ibal_io_finish(ulp.conn, &request->io, NULL), 1);
			EXPECT(outcome_of(test, request), -EIO);
		}
		EXPECT(ibal_conn_stop(ulp.conn), 0);
		EXPECT(ibal_io_release(&request->io), finished ? 0 : -EIO);
		/* The mock warns of DMA to an address that is not mapped. */
		EXPECT(peer_access(test, rig_link(test), IB_WR_RDMA_READ, request->descs[0], 0), 0);
		EXPECT(ibal_mock_free_kept_mr(), 0);
	}
}

static struct test_request *victim;
static int results[2];

static void wait_in_wake(void *woken)
{
	results[0] = ibal_io_cancel(&victim->io);
	results[1] = ibal_conn_close(ulp.conn);
	complete(woken);
}

static void cancel_victim(void *unused)
{
	results[0] = ibal_io_cancel(&victim->io);
}

static void a_wait_for_its_own_caller_is_refused(struct kunit *test)
{
	struct test_request *waiting = new_request(test), *busy;

	OPEN(.wake = wait_in_wake);
	victim = start_request(test, 1);
	rig_in_hardirq(test, cancel_victim, NULL);
	EXPECT(xchg(&results[0], 0), -EDEADLK);

	busy = start_request(test, POOL_MRS - 1);
	EXPECT(map_range(waiting, 0, 64, PEER_MAY_READ), -EAGAIN);
	EXPECT(ibal_io_release(&waiting->io), 0);
	EXPECT(reply_to(test, busy, 0), POOL_MRS - 1);
	WAIT_FOR(&ulp.woken);
	EXPECT(results[0], -EDEADLK);
	EXPECT(results[1], -EDEADLK);
	EXPECT(ibal_conn_stop(ulp.conn), 0);
	EXPECT(ibal_io_release(&victim->io), 0);
	EXPECT(open_keys(), 0);
}

static void stop_in_handler(struct ib_cq *cq, struct ib_wc *wc)
{
	results[0] = ibal_conn_stop(ulp.conn);
	complete(&rig.called);
}

static void a_handler_cannot_stop_its_connection_even_once_that_has_failed(struct kunit *test)
{
	static struct ib_cqe cqe = { .done = stop_in_handler };
	struct ib_recv_wr receive = { .wr_cqe = &cqe };
	struct test_request *request;

	OPEN();
	request = start_request(test, 1);
	fail_qp(test);
	/* The first call starts the teardown, and the others follow it. */
	for (int round = 0; round < 3; round++) {
		ASSERT(ib_post_recv(ulp.link->qp, &receive, NULL), 0);
		WAIT_FOR(&rig.called);
		EXPECT(xchg(&results[0], 0), -EDEADLK);
		EXPECT(ibal_io_cancel(&request->io), 0);
		WAIT_UNTIL(!mock_mrs());
	}
}

static void a_bad_connection_is_not_opened(struct kunit *test)
{
	struct ibal_conn_attr good = { .done = on_done, .failed = on_failed }, bad[5];
	struct ib_qp *qp;

	rig_open(test, MOCK_BOUNCE);
	qp = rig_qp(test, IB_QPT_RC);
	for (int i = 0; i < ARRAY_SIZE(bad); i++)
		bad[i] = good;
	bad[0].done = NULL;
	bad[1].failed = NULL;
	bad[2].flags = IBAL_FAST_REG_UNSAFE_LAZY_REMOTE;
	bad[3].page_size = 5000;
	bad[4].min_mrs = 2;
	bad[4].max_mrs = 1;
	for (int i = 0; i < ARRAY_SIZE(bad); i++)
		EXPECT(ibal_conn_open(qp, &bad[i]), -EINVAL);
	EXPECT(ibal_conn_open(qp, NULL), -EINVAL);
	EXPECT(ibal_conn_open(NULL, &good), -EINVAL);
	EXPECT(ibal_conn_open(rig_qp(test, IB_QPT_UD), &good), -EINVAL);
	atomic_set(&ibal_mock.fail_alloc_mr, 3);
	EXPECT(ibal_conn_open(qp, &good), -ENOMEM);
	EXPECT(ibal_conn_close(ERR_PTR(-ENOMEM)), 0);
	EXPECT(ibal_conn_stop((void *)rig.domain), -EINVAL);
}

static void misuse_of_a_request_changes_nothing(struct kunit *test)
{
	struct ibal_conn_attr attr = { .done = on_done, .failed = on_failed };
	struct test_request *request = new_request(test);
	struct ib_send_wr no_cqe = { .opcode = IB_WR_SEND };
	struct ib_wc wc = { .opcode = IB_WC_RECV };
	struct ibal_conn *other;

	OPEN();
	other = ibal_conn_open(rig_connect(test)->qp, &attr);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, other);
	EXPECT(ibal_io_finish(ulp.conn, &request->io, NULL), -EINVAL);
	EXPECT(ibal_io_map(ulp.conn, &request->io, NULL, request->descs, 1), -EINVAL);
	EXPECT(ibal_io_send(NULL, &request->io, NULL), -EINVAL);
	EXPECT(ibal_io_send(ulp.conn, NULL, &no_cqe), -EINVAL);
	EXPECT(ibal_io_cancel(NULL), -EINVAL);
	EXPECT(map_range(request, 0, 64, IB_ACCESS_LOCAL_WRITE), -EINVAL);
	EXPECT(map_range(request, RIG_BYTES, 64, PEER_MAY_READ), -EINVAL);
	for (int i = 0; i < POOL_MRS; i++)
		EXPECT(map_range(request, 0, 64, PEER_MAY_READ), 1);
	EXPECT(map_range(request, 0, 64, PEER_MAY_READ), -E2BIG);
	EXPECT(ibal_io_finish(ulp.conn, &request->io, NULL), -EINVAL);
	EXPECT(ibal_io_send(other, &request->io, NULL), -EINVAL);

	EXPECT(send_request(request), 0);
	EXPECT(send_request(request), -EBUSY);
	EXPECT(map_range(request, 0, 64, PEER_MAY_READ), -EBUSY);
	EXPECT(ibal_io_finish(other, &request->io, NULL), -EINVAL);
	EXPECT(ibal_io_finish(ulp.conn, &request->io, &wc), -EINVAL);
	wc.qp = ulp.link->qp;
	wc.status = IB_WC_WR_FLUSH_ERR;
	EXPECT(ibal_io_finish(ulp.conn, &request->io, &wc), -EINVAL);
	EXPECT(ibal_conn_close(other), 0);

	EXPECT(reply_to(test, request, 0), POOL_MRS);
	EXPECT(reply_to(test, request, 0), -EINVAL);
	EXPECT(outcome_of(test, request), 0);
	expect_connection_works(test);
	EXPECT(atomic_read(&request->dones), 1);
}

static struct kunit_case cases[] = {
	ON_EACH_DEVICE(a_stop_revokes_all_requests_and_reports_nothing),
	ON_EACH_BUT_SIW(a_flushed_invalidation_ends_in_done_once_the_key_is_revoked),
	KUNIT_CASE(a_failed_registration_is_reported_with_its_completion),
	KUNIT_CASE(a_refused_post_can_be_repeated),
	KUNIT_CASE(a_post_that_fails_halfway_ends_the_connection),
	KUNIT_CASE(a_reply_that_invalidates_another_request_ends_the_connection),
	KUNIT_CASE(a_cancel_that_the_device_ignores_ends_the_connection),
	KUNIT_CASE(a_cancel_outlives_its_connection),
	KUNIT_CASE(memory_under_a_key_that_cannot_be_killed_is_not_returned),
	KUNIT_CASE(a_wait_for_its_own_caller_is_refused),
	KUNIT_CASE(a_handler_cannot_stop_its_connection_even_once_that_has_failed),
	KUNIT_CASE(a_bad_connection_is_not_opened),
	KUNIT_CASE(misuse_of_a_request_changes_nothing),
	{}
};

static struct kunit_suite suite = {
	.name = "ibal_conn_failures",
	.exit = conn_exit,
	.test_cases = cases,
};

kunit_test_suite(suite);
