// SPDX-License-Identifier: GPL-2.0
/* Requests on a connection that stays up. */

#include <linux/bvec.h>
#include <linux/prandom.h>

#include "fixture.h"

/* Behind this, the peer's side has seen the registrations. */
static void pass_through_send_queue(struct kunit *test)
{
	struct ib_rdma_wr empty = {
		.wr = { .wr_cqe = &rig.sent.cqe, .opcode = IB_WR_RDMA_WRITE,
			.send_flags = IB_SEND_SIGNALED },
	};

	ASSERT(ibal_io_send(ulp.conn, NULL, &empty.wr), 0);
	WAIT_FOR(&rig.sent.done);
	ASSERT(rig.sent.wc.status, IB_WC_SUCCESS);
}

static void the_peer_has_each_mapping_from_the_send_until_done(struct kunit *test)
{
	struct test_request *request = new_request(test);
	size_t length = MR_BYTES + PAGE_SIZE, moved = 0;

	OPEN();
	get_random_bytes(rig.peer, RIG_BYTES);
	ASSERT(map_range(request, 0, length, PEER_MAY_WRITE), 2);
	ASSERT(map_range(request, length, 100, PEER_MAY_WRITE), 1);
	ASSERT(send_request(request), 0);
	pass_through_send_queue(test);
	for (int i = 0; i < 3; i++) {
		ASSERT(peer_access(test, ulp.link, IB_WR_RDMA_WRITE, request->descs[i], moved), 0);
		moved += request->descs[i].length;
	}
	EXPECT(moved, length + 100);
	KUNIT_EXPECT_NE(test, request->descs[0].id, request->descs[1].id);

	EXPECT(reply_to(test, request, 0), 3);
	EXPECT(outcome_of(test, request), 0);
	KUNIT_EXPECT_MEMEQ(test, rig.memory, rig.peer, moved);
	KUNIT_EXPECT_NULL(test, memchr_inv(rig.memory + moved, 0, RIG_BYTES - moved));
	for (int i = 0; i < 3; i++)
		expect_refused(test, IB_WR_RDMA_WRITE, request->descs[i]);
	expect_connection_works(test);
	EXPECT(atomic_read(&request->dones), 1);
}

static void a_remote_invalidation_saves_a_local_one_except_on_iwarp(struct kunit *test)
{
	OPEN();
	for (int mrs = 1; mrs <= 2; mrs++) {
		struct test_request *request = start_request(test, mrs);

		pass_through_send_queue(test);
		EXPECT(reply_to(test, request, request->descs[0].rkey), mrs - (rig.on != SIW));
		EXPECT(outcome_of(test, request), 0);
		for (int i = 0; i < mrs; i++)
			expect_refused(test, IB_WR_RDMA_READ, request->descs[i]);
	}
}

/* Returns the number of local invalidations. */
static int run_requests(struct kunit *test, int count, bool peer_invalidates)
{
	struct test_request *request = new_request(test);
	int local = 0;

	while (count--) {
		ASSERT(map_range(request, 0, 64, PEER_MAY_READ), 1);
		ASSERT(send_request(request), 0);
		local += reply_to(test, request, peer_invalidates ? request->descs[0].rkey : 0);
		poll_sends();
		ASSERT(outcome_of(test, request), 0);
	}
	return local;
}

/* As for the NFS client, whose sends and receives have a CQ each. */
static void remote_invalidations_are_trusted_again_after_the_keys_wrap(struct kunit *test)
{
	int capacity;

	rig_open(test, MOCK_BOUNCE);
	rig.cq = rig_defer(test, rig_free_cq,
			   ib_alloc_cq(rig.ib_device, NULL, 128, 0, IB_POLL_WORKQUEUE));
	capacity = 2 * rig.cq->cqe + 16;
	open_on(test, connect_with_polled_sends(test, 0), (struct ibal_conn_attr){ .max_mrs = 32 });
	EXPECT(run_requests(test, 300, true), 0);
	EXPECT(run_requests(test, 300, false), 300);
	/* The first starts the count, and the last proves that the CQ has been emptied. */
	EXPECT(run_requests(test, capacity + 300, true) <= capacity + 2, true);
}

static void expect_cost(struct kunit *test, int doorbells, int completions)
{
	EXPECT(atomic_xchg(&ibal_mock.doorbells, 0), doorbells);
	EXPECT(atomic_xchg(&ibal_mock.completions, 0), completions);
}

static void a_request_costs_one_doorbell_and_completion_each_way(struct kunit *test)
{
	static struct ib_cqe ignored = { .done = ignore_completion };
	struct ib_rdma_wr unsignalled = { { .wr_cqe = &ignored, .opcode = IB_WR_RDMA_WRITE } };
	struct test_request *request;

	OPEN(.max_mrs = MAX_DESCS);
	atomic_set(&ibal_mock.doorbells, 0);
	atomic_set(&ibal_mock.completions, 0);
	for (int mrs = 0; mrs <= MAX_DESCS; mrs++) {
		request = start_request(test, mrs);
		expect_cost(test, mrs > 16 ? 2 : 1, 1);
		EXPECT(open_keys(), mrs);
		EXPECT(ibal_io_finish(ulp.conn, &request->io, NULL), mrs);
		EXPECT(outcome_of(test, request), 0);
		expect_cost(test, DIV_ROUND_UP(mrs, 16), !!mrs);
		EXPECT(open_keys(), 0);
	}

	ASSERT(map_range(request, 0, 64, PEER_MAY_READ), 1);
	ASSERT(ibal_io_send(ulp.conn, &request->io, &unsignalled.wr), 0);
	expect_cost(test, 1, 0);
	KUNIT_EXPECT_PTR_EQ(test, unsignalled.wr.wr_cqe, &ignored);
	EXPECT(ibal_io_cancel(&request->io), 0);
}

static void a_reply_that_overtakes_its_send_waits_for_it(struct kunit *test)
{
	rig_open(test, MOCK_BOUNCE);
	open_on(test, connect_with_polled_sends(test, 0), (struct ibal_conn_attr){});
	for (int mrs = 0; mrs <= 1; mrs++) {
		struct test_request *request = start_request(test, mrs);

		EXPECT(reply_to(test, request, request->descs[0].rkey), 0);
		EXPECT(atomic_read(&request->dones), 0);
		EXPECT(send_request(request), -EBUSY);
		EXPECT(poll_sends(), 1);
		EXPECT(atomic_read(&request->dones), 1);
		EXPECT(request->error, 0);
	}
}

static void a_request_is_woken_when_all_its_mappings_fit(struct kunit *test)
{
	struct test_request *waiting = new_request(test), *first, *second;

	OPEN();
	first = start_request(test, 1);
	second = start_request(test, POOL_MRS - 2);
	ASSERT(map_range(waiting, 0, 64, PEER_MAY_READ), 1);
	EXPECT(map_range(waiting, 0, 2 * MR_BYTES, PEER_MAY_READ), -EAGAIN);
	EXPECT(ibal_io_release(&waiting->io), 0);

	/* Two are free then, and it needs three. */
	EXPECT(reply_to(test, first, 0), 1);
	EXPECT(outcome_of(test, first), 0);
	KUNIT_EXPECT_FALSE(test, completion_done(&ulp.woken));
	EXPECT(reply_to(test, second, 0), POOL_MRS - 2);
	WAIT_FOR(&ulp.woken);
	EXPECT(outcome_of(test, second), 0);
	expect_connection_works(test);
}

static void a_wake_up_is_not_lost_if_mrs_return_before_the_release(struct kunit *test)
{
	struct test_request *waiting = new_request(test), *busy;

	OPEN();
	busy = start_request(test, POOL_MRS);
	EXPECT(map_range(waiting, 0, 64, PEER_MAY_READ), -EAGAIN);
	EXPECT(ibal_io_cancel(&busy->io), 0);
	EXPECT(ibal_io_release(&waiting->io), 0);
	WAIT_FOR(&ulp.woken);
	expect_connection_works(test);
}

static void the_minimum_serves_requests_when_no_mr_can_be_allocated(struct kunit *test)
{
	struct test_request *waiting = new_request(test), *busy;

	OPEN(.min_mrs = 1, .max_mrs = POOL_MRS);
	WRITE_ONCE(ibal_mock.no_new_mrs, true);
	busy = start_request(test, 1);
	EXPECT(map_range(waiting, 0, 64, PEER_MAY_READ), -EAGAIN);
	EXPECT(ibal_io_release(&waiting->io), 0);
	EXPECT(reply_to(test, busy, 0), 1);
	WAIT_FOR(&ulp.woken);
	busy = start_request(test, 1);

	/* With memory, the pool grows for the request. */
	WRITE_ONCE(ibal_mock.no_new_mrs, false);
	while (map_range(waiting, 0, 2 * MR_BYTES, PEER_MAY_READ) == -EAGAIN) {
		EXPECT(ibal_io_release(&waiting->io), 0);
		WAIT_FOR(&ulp.woken);
	}
	EXPECT(waiting->mrs, 2);
	EXPECT(ibal_io_release(&waiting->io), 0);
	EXPECT(ibal_io_cancel(&busy->io), 0);
}

static void a_cancel_kills_the_keys_and_keeps_the_connection(struct kunit *test)
{
	struct test_request *request;

	OPEN();
	request = start_request(test, 2);
	EXPECT(ibal_io_release(&request->io), -EBUSY);
	EXPECT(ibal_io_cancel(&request->io), 0);
	expect_refused(test, IB_WR_RDMA_READ, request->descs[0]);
	expect_refused(test, IB_WR_RDMA_READ, request->descs[1]);
	EXPECT(reply_to(test, request, 0), -EINVAL);
	EXPECT(ibal_io_cancel(&request->io), 0);

	ASSERT(map_range(request, 0, 64, PEER_MAY_READ), 1);
	EXPECT(ibal_io_cancel(&request->io), 0);
	expect_connection_works(test);
	EXPECT(atomic_read(&request->dones), 0);
}

struct racing_reply {
	struct work_struct work;
	struct test_request *request;
	u32 delay;
};

static void finish_soon(struct work_struct *work)
{
	struct racing_reply *reply = container_of(work, struct racing_reply, work);

	udelay(reply->delay);
	reply->request->invalidations = ibal_io_finish(ulp.conn, &reply->request->io, NULL);
}

static void done_follows_exactly_the_finishes_that_beat_a_cancel(struct kunit *test)
{
	struct racing_reply *reply = rig_zalloc(test, sizeof(*reply));
	struct rnd_state random;

	OPEN();
	prandom_seed_state(&random, 18);
	INIT_WORK(&reply->work, finish_soon);
	for (int round = 0; round < 300; round++) {
		struct test_request *request = start_request(test, prandom_u32_state(&random) % 3);

		reply->request = request;
		reply->delay = prandom_u32_state(&random) % 200;
		queue_work_on(cpumask_any_but(cpu_online_mask, raw_smp_processor_id()) % nr_cpu_ids,
			      system_percpu_wq, &reply->work);
		udelay(prandom_u32_state(&random) % 600);
		EXPECT(ibal_io_cancel(&request->io), 0);
		EXPECT(open_keys(), 0);
		flush_work(&reply->work);
		if (request->invalidations >= 0)
			EXPECT(outcome_of(test, request), 0);
		ASSERT(atomic_read(&request->dones), request->invalidations >= 0);
	}
	expect_connection_works(test);
}

static void whole_request(void *context)
{
	struct test_request *request = context;

	request->invalidations = min(map_range(request, 0, 64, PEER_MAY_READ), 0) ?:
				 min(map_range(request, 0, 2 * MR_BYTES, PEER_MAY_READ), 0) ?:
				 send_request(request) ?:
				 ibal_io_finish(ulp.conn, &request->io, NULL);
}

static void a_request_needs_neither_a_task_nor_memory(struct kunit *test)
{
	struct test_request *request = new_request(test);

	OPEN();
	rig_in_hardirq(test, whole_request, request);
	EXPECT(request->invalidations, 3);
	EXPECT(outcome_of(test, request), 0);
#ifdef CONFIG_FAILSLAB
	/* Each allocation counts this down. The softirqs of a CQ would not. */
	WRITE_ONCE(current->fail_nth, 1000);
	whole_request(request);
	EXPECT(xchg(&current->fail_nth, 0), 1000);
	EXPECT(outcome_of(test, request), 0);
#endif
}

static void an_iterator_is_mapped_as_far_as_its_descriptors_go(struct kunit *test)
{
	struct test_request *request = new_request(test);
	struct bio_vec parts[3];
	struct iov_iter iter;
	struct ibal_mr_map_attr attr = { .iter = &iter, .access = PEER_MAY_READ };

	OPEN();
	get_random_bytes(rig.memory, RIG_BYTES);
	for (int i = 0; i < 3; i++)
		bvec_set_page(&parts[i], rig.pages[i], 100, 8);
	iov_iter_bvec(&iter, ITER_SOURCE, parts, 3, 300);
	EXPECT(ibal_io_map(ulp.conn, &request->io, &attr, request->descs, 2), -E2BIG);
	attr.flags = IBAL_MR_PREFIX;
	ASSERT(ibal_io_map(ulp.conn, &request->io, &attr, request->descs, 2), 2);
	ASSERT(ibal_io_send(ulp.conn, &request->io, NULL), 0);
	for (int i = 0; i < 2; i++) {
		EXPECT(request->descs[i].length, 100);
		EXPECT(peer_access(test, ulp.link, IB_WR_RDMA_READ, request->descs[i], 0), 0);
		KUNIT_EXPECT_MEMEQ(test, rig.peer, rig.memory + i * PAGE_SIZE + 8, 100);
	}
	EXPECT(ibal_io_cancel(&request->io), 0);
}

/* On mock_iommu, the list is mapped in place only if it is fit for one MR as it is. */
static void a_scatterlist_is_checked_before_it_is_mapped_in_place(struct kunit *test)
{
	static const struct { u32 first, second_offset, second, mrs; } lists[] = {
		{ PAGE_SIZE, 0, 100, 1 },
		{ 100, 0, 100, 2 },
		{ PAGE_SIZE, 8, 100, 2 },
		{ 0, 0, 100, 1 },
		{ PAGE_SIZE, 0, 0, 1 },
		{ PAGE_SIZE, 0, MR_BYTES, 2 },
	};
	struct test_request *request = new_request(test);
	struct scatterlist sg[2];
	struct ibal_mr_map_attr attr = { .sg = sg, .count = 2, .access = PEER_MAY_READ };

	rig_open(test, MOCK_IOMMU);
	open_on(test, rig_connect(test), (struct ibal_conn_attr){});
	get_random_bytes(rig.memory, RIG_BYTES);
	expect_connection_works(test);
	for (int i = 0; i < ARRAY_SIZE(lists); i++) {
		u8 *second = rig.memory + 2 * PAGE_SIZE + lists[i].second_offset;
		size_t moved = 0;

		sg_init_table(sg, 2);
		sg_set_buf(&sg[0], rig.memory, lists[i].first);
		sg_set_buf(&sg[1], second, lists[i].second);
		ASSERT(ibal_io_map(ulp.conn, &request->io, &attr, request->descs, 2), lists[i].mrs);
		ASSERT(ibal_io_send(ulp.conn, &request->io, NULL), 0);
		for (int mr = 0; mr < lists[i].mrs; moved += request->descs[mr++].length)
			EXPECT(peer_access(test, ulp.link, IB_WR_RDMA_READ, request->descs[mr],
					   moved), 0);
		EXPECT(moved, lists[i].first + lists[i].second);
		EXPECT(memcmp(rig.peer, rig.memory, lists[i].first), 0);
		EXPECT(memcmp(rig.peer + lists[i].first, second, lists[i].second), 0);
		EXPECT(ibal_io_cancel(&request->io), 0);
		if (i)
			EXPECT(sg_dma_address(&sg[0]), 0);
	}
}

static void put_folio(void *folio)
{
	folio_put(folio);
}

static void limit_segments(void *device)
{
	dma_set_max_seg_size(device, MOCK_MAX_SEGMENT);
}

/* The peer reads the first and the last bytes of @sg. Returns the MR's page size. */
static u32 page_size_for(struct kunit *test, struct scatterlist *sg, int count, u32 flags)
{
	struct ibal_mr_map_attr attr = {
		.sg = sg, .count = count, .access = PEER_MAY_READ, .flags = flags,
		.address = SZ_1G + sg->offset % PAGE_SIZE,
	};
	struct test_request *request = new_request(test);
	struct ibal_mr_desc end;

	ASSERT(ibal_io_map(ulp.conn, &request->io, &attr, &end, 1), 1);
	ASSERT(ibal_io_send(ulp.conn, &request->io, NULL), 0);
	request->descs[0] = end;
	request->descs[0].length = 64;
	end.address += end.length - 64;
	end.length = 64;
	EXPECT(peer_access(test, ulp.link, IB_WR_RDMA_READ, request->descs[0], 0), 0);
	EXPECT(peer_access(test, ulp.link, IB_WR_RDMA_READ, end, 64), 0);
	KUNIT_EXPECT_MEMEQ(test, rig.peer, sg_virt(sg), 64);
	KUNIT_EXPECT_MEMEQ(test, rig.peer + 64, sg_virt(&sg[count - 1]) + sg[count - 1].length - 64,
			   64);
	EXPECT(ibal_io_cancel(&request->io), 0);
	return READ_ONCE(ibal_mock.page_size);
}

#define LARGE MOCK_LARGE_PAGE

/* The mock's bounce buffers keep no more than a page's alignment. */
static void a_contiguous_range_gets_large_pages_where_the_driver_honours_them(struct kunit *test)
{
	struct folio *folio = folio_alloc(GFP_KERNEL, get_order(4 * LARGE));
	struct ibal_conn_attr attr = { .max_pages = 4 * LARGE / PAGE_SIZE };
	struct scatterlist one, two[2];

	rig_open(test, MOCK_IOMMU);
	dma_set_max_seg_size(rig_defer(test, limit_segments, rig.ib_device->dma_device), UINT_MAX);
	get_random_bytes(folio_address(rig_defer(test, put_folio, folio)), 4 * LARGE);
	sg_init_one(&one, folio_address(folio) + PAGE_SIZE + 904, 2 * LARGE + 100);
	sg_init_table(two, 2);
	sg_set_buf(&two[0], folio_address(folio) + 2 * LARGE, LARGE + PAGE_SIZE);
	sg_set_buf(&two[1], folio_address(folio), LARGE);

	open_on(test, rig_connect(test), attr);
	EXPECT(page_size_for(test, &one, 1, 0), PAGE_SIZE);

	mock_personality(test, "mlx5");
	open_on(test, rig_connect(test), attr);
	EXPECT(page_size_for(test, &one, 1, 0), LARGE);
	/* The IOMMU joins the two. */
	EXPECT(page_size_for(test, two, 2, 0), LARGE);
	EXPECT(page_size_for(test, &one, 1, IBAL_MR_ADDRESS), PAGE_SIZE);
	one.length = 64;
	EXPECT(page_size_for(test, &one, 1, 0), PAGE_SIZE);
}

static void a_gap_within_a_large_page_keeps_the_pages_small(struct kunit *test)
{
	static const struct { u64 second; u32 first_length, page_size; } lists[] = {
		{ 32 * LARGE, LARGE, LARGE },
		{ 32 * LARGE, LARGE / 2, PAGE_SIZE },
		{ 32 * LARGE + PAGE_SIZE, LARGE, PAGE_SIZE },
		{ 16 * LARGE + LARGE / 2, LARGE / 2, LARGE },
	};
	struct test_request *request = new_request(test);
	struct scatterlist sg[2];
	struct ibal_mr_map_attr attr = {
		.sg = sg, .count = 2, .access = PEER_MAY_READ, .flags = IBAL_MR_DMA_MAPPED,
	};

	rig_open(test, MOCK_BOUNCE);
	mock_personality(test, "mlx5");
	open_on(test, rig_connect(test), (struct ibal_conn_attr){ .max_pages = 64 });
	sg_init_table(sg, 2);
	for (int i = 0; i < ARRAY_SIZE(lists); i++) {
		sg_dma_address(&sg[0]) = 16 * LARGE;
		sg_dma_len(&sg[0]) = lists[i].first_length;
		sg_dma_address(&sg[1]) = lists[i].second;
		sg_dma_len(&sg[1]) = 2 * PAGE_SIZE;
		ASSERT(ibal_io_map(ulp.conn, &request->io, &attr, request->descs, 1), 1);
		EXPECT(request->descs[0].length, lists[i].first_length + 2 * PAGE_SIZE);
		EXPECT(ibal_mock.page_size, lists[i].page_size);
		EXPECT(ibal_io_release(&request->io), 0);
	}
}

static void an_integrity_status_comes_only_with_an_invalidation(struct kunit *test)
{
	struct test_request *request = new_request(test);
	struct ib_sig_attrs checks = { .check_mask = IB_SIG_CHECK_GUARD };
	struct ib_mr_status status = { .fail_status = ~0 };
	struct scatterlist data;
	struct ibal_mr_integrity_attr attr = {
		.data = &data, .data_count = 1, .sig_attrs = &checks, .access = PEER_MAY_READ,
	};

	OPEN();
	sg_init_one(&data, rig.memory, 512);
	sg_dma_address(&data) = rig_map_page(test, 0);
	sg_dma_len(&data) = 512;
	EXPECT(ibal_io_map_integrity(ulp.conn, &request->io, &attr, request->descs, &status),
	       -EINVAL);
	EXPECT(ibal_io_release(&request->io), 0);

	open_on(test, connect_with_polled_sends(test, IB_QP_CREATE_INTEGRITY_EN),
		(struct ibal_conn_attr){});
	for (int revoked = 0; revoked <= 1; revoked++) {
		ASSERT(ibal_io_map_integrity(ulp.conn, &request->io, &attr, request->descs,
					     &status), 0);
		EXPECT(status.fail_status, 0);
		EXPECT(map_range(request, 0, 64, PEER_MAY_READ), -EINVAL);
		ASSERT(send_request(request), 0);
		ibal_mock.mr_status.fail_status = IB_MR_CHECK_SIG_STATUS;
		if (revoked)
			ASSERT(move_qp(ulp.link->qp, &(struct ib_qp_attr){}, IB_QPS_ERR, 0), 0);
		EXPECT(ibal_io_finish(ulp.conn, &request->io, NULL), 1);
		poll_sends();
		EXPECT(outcome_of(test, request), revoked ? -ECONNABORTED : 0);
		EXPECT(status.fail_status, revoked ? 0 : IB_MR_CHECK_SIG_STATUS);
	}
}

static struct kunit_case cases[] = {
	ON_EACH_DEVICE(the_peer_has_each_mapping_from_the_send_until_done),
	ON_EACH_DEVICE(a_remote_invalidation_saves_a_local_one_except_on_iwarp),
	KUNIT_CASE(remote_invalidations_are_trusted_again_after_the_keys_wrap),
	KUNIT_CASE(a_request_costs_one_doorbell_and_completion_each_way),
	KUNIT_CASE(a_reply_that_overtakes_its_send_waits_for_it),
	KUNIT_CASE(a_request_is_woken_when_all_its_mappings_fit),
	KUNIT_CASE(a_wake_up_is_not_lost_if_mrs_return_before_the_release),
	KUNIT_CASE(the_minimum_serves_requests_when_no_mr_can_be_allocated),
	ON_EACH_DEVICE(a_cancel_kills_the_keys_and_keeps_the_connection),
	KUNIT_CASE(done_follows_exactly_the_finishes_that_beat_a_cancel),
	KUNIT_CASE(a_request_needs_neither_a_task_nor_memory),
	KUNIT_CASE(an_iterator_is_mapped_as_far_as_its_descriptors_go),
	KUNIT_CASE(a_scatterlist_is_checked_before_it_is_mapped_in_place),
	KUNIT_CASE(a_contiguous_range_gets_large_pages_where_the_driver_honours_them),
	KUNIT_CASE(a_gap_within_a_large_page_keeps_the_pages_small),
	KUNIT_CASE(an_integrity_status_comes_only_with_an_invalidation),
	{}
};

static struct kunit_suite suite = {
	.name = "ibal_conn_requests",
	.exit = conn_exit,
	.test_cases = cases,
};

kunit_test_suite(suite);

MODULE_DESCRIPTION("KUnit cases for ibal's request API");
MODULE_LICENSE("GPL");
