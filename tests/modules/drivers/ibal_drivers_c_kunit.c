// SPDX-License-Identifier: GPL-2.0
/* What ibal does, and what it refuses, under each personality of the mock. The mock warns too. */

#include "conn/fixture.h"

#define IOVA	0x7000000000ULL
/* Past the first granule of its page. */
#define OFFSET	(3 * MOCK_SMALL_PAGE + 8)

/* The error with which each kind of object is refused, or 0. */
static const struct driver {
	const char *name;
	int pool, conn, fmr;
} drivers[] = {
	{ "plain" }, { "grh" }, { "small_pages" }, { "small_granule" }, { "unknown" },
	{ "bnxt_re" }, { "cxgb4" }, { "erdma" }, { "mlx5" }, { "qedr" },
	{ "hfi1", .fmr = -EOPNOTSUPP },
	{ "ocrdma", .conn = -EOPNOTSUPP, .fmr = -EOPNOTSUPP },
	{ "hns", -EOPNOTSUPP, -EOPNOTSUPP, -EOPNOTSUPP },
};

KUNIT_ARRAY_PARAM_DESC(driver, drivers, name);

static void open_as(struct kunit *test, const char *name)
{
	rig_open(test, MOCK_IOMMU);
	mock_personality(test, name);
	for (size_t i = 0; i < RIG_BYTES; i++)
		rig.memory[i] = i % 251;
}

static const struct driver *open_case(struct kunit *test)
{
	const struct driver *driver = test->param_value;

	open_as(test, driver->name);
	return driver;
}

static struct ibal_fast_reg_pool *create_pool(struct ibal_fast_reg_attr attr)
{
	attr.min = attr.min ?: 1;
	attr.max = attr.min;
	return ibal_fast_reg_pool_create(rig.domain, &attr);
}

static void expect_peer_reads(struct kunit *test, u64 iova, u32 rkey, size_t offset, u32 length)
{
	memset(rig.peer, 0, length);
	EXPECT(peer_copy(NULL, rig.pd, IB_WR_RDMA_READ, rig.peer, length, iova, rkey),
	       IB_WC_SUCCESS);
	EXPECT(memcmp(rig.peer, rig.memory + offset, length), 0);
}

static struct ibal_mr *map_at_offset(struct kunit *test, u32 access)
{
	struct ibal_mr_map_attr attr = {
		.pages = rig.pages, .count = RIG_PAGES, .offset = OFFSET, .length = 2 * PAGE_SIZE,
		.access = access,
	};
	struct ibal_mr *set = ibal_mr_get(the_pool, 3);

	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, set);
	ASSERT(ibal_mr_map(set, &attr), attr.length);
	return set;
}

/* The pool's one MR serves a peer, then twice as a source of ours, then the peer again. */
static void a_pool_reaches_the_right_bytes(struct kunit *test)
{
	const struct driver *driver = open_case(test);
	struct link *link = rig_link(test);

	the_pool = create_pool((struct ibal_fast_reg_attr){ .max_pages = 16 });
	ASSERT(PTR_ERR_OR_ZERO(the_pool), driver->pool);
	if (driver->pool)
		return;
	KEEP(the_pool);
	for (int round = 0; round < 4; round++) {
		bool remote = round % 3 == 0;
		struct ibal_mr *set = map_at_offset(test, remote ? PEER_MAY_READ : 0);
		struct ibal_mr_desc desc = describe(test, set);
		struct ib_sge from = { desc.address, 8, desc.lkey };
		struct ib_sge to = { rig_map_page(test, RIG_PAGES - 1), 8, rig.pd->local_dma_lkey };
		struct ib_recv_wr receive = {
			.wr_cqe = &rig.received.cqe, .sg_list = &to, .num_sge = 1,
		};
		struct ib_send_wr send = { .opcode = IB_WR_SEND, .sg_list = &from, .num_sge = 1 };

		ASSERT(register_set(test, link, set), IB_WC_SUCCESS);
		if (remote) {
			expect_peer_reads(test, desc.address, desc.rkey, OFFSET, desc.length);
		} else {
			ASSERT(ib_post_recv(link->qp, &receive, NULL), 0);
			ASSERT(link_run(link, &send, &send), 0);
			WAIT_FOR(&rig.received.done);
			KUNIT_EXPECT_MEMEQ(test, rig.memory + RIG_BYTES - PAGE_SIZE,
					   rig.memory + OFFSET, 8);
		}
		EXPECT(invalidate_set(test, link, set), 0);
		EXPECT(ibal_mr_put(set), 0);
		EXPECT(open_keys(), 0);
	}
}

static void a_connection_works(struct kunit *test)
{
	const struct driver *driver = open_case(test);
	struct ibal_conn_attr attr = { .done = on_done, .failed = on_failed, .max_mrs = 1 };
	struct link *link = rig_connect(test);

	if (driver->conn) {
		EXPECT(ibal_conn_open(link->qp, &attr), driver->conn);
		return;
	}
	open_on(test, link, (struct ibal_conn_attr){ .max_pages = 4 * MR_PAGES });
	for (int by_peer = 0; by_peer < 2; by_peer++) {
		struct test_request *request = new_request(test);

		ASSERT(map_range(request, OFFSET, PAGE_SIZE, PEER_MAY_READ), 1);
		ASSERT(send_request(request), 0);
		expect_peer_reads(test, request->descs[0].address, request->descs[0].rkey, OFFSET,
				  PAGE_SIZE);
		if (reply_to(test, request, by_peer ? request->descs[0].rkey : 0))
			EXPECT(outcome_of(test, request), 0);
		EXPECT(open_keys(), 0);
	}
}

static void an_fmr_reaches_the_right_bytes(struct kunit *test)
{
	const struct driver *driver = open_case(test);
	struct ibal_fmr_attr attr = { .max_pages = 2, .access = PEER_MAY_READ };
	struct ibal_fmr *fmr = ibal_fmr_create(rig.domain, &attr);
	u64 pages[] = { rig_map_page(test, 3), rig_map_page(test, 1) };
	struct ibal_fmr_mapping mapping;

	ASSERT(PTR_ERR_OR_ZERO(fmr), driver->fmr);
	if (driver->fmr)
		return;
	ASSERT(ibal_fmr_map(KEEP(fmr), pages, 2, IOVA, &mapping), 0);
	expect_peer_reads(test, IOVA, mapping.rkey, 3 * PAGE_SIZE, PAGE_SIZE);
	expect_peer_reads(test, IOVA + PAGE_SIZE, mapping.rkey, PAGE_SIZE, PAGE_SIZE);
}

static void regions_and_leases_reach_the_right_bytes(struct kunit *test)
{
	struct ibal_region_attr attr = { .access = PEER_MAY_READ };
	struct ibal_cache_owner *owner;
	struct ibal_region *region;
	struct ibal_lease lease;

	open_case(test);
	region = KEEP(ibal_region_kernel(rig.domain, rig.memory + OFFSET, 2 * PAGE_SIZE, &attr));
	ASSERT(ibal_region_query(region, &lease.extent), 0);
	expect_peer_reads(test, lease.extent.iova, lease.extent.rkey, OFFSET, 2 * PAGE_SIZE);
	ASSERT(ibal_destroy(region), 0);

	owner = KEEP(ibal_cache_owner_create(KEEP(ibal_cache_create(rig.domain,
								    &(struct ibal_cache_attr){}))));
	for (int round = 0; round < 2; round++) {
		ASSERT(ibal_lease_get(owner, IBAL_SPACE_KERNEL, (uintptr_t)rig.memory + OFFSET,
				      PAGE_SIZE, PEER_MAY_READ, &lease), 0);
		expect_peer_reads(test, lease.extent.iova, lease.extent.rkey, OFFSET, PAGE_SIZE);
		EXPECT(ibal_lease_release(owner, &lease), 0);
		EXPECT(open_keys(), 0);
	}
}

static void a_page_size_that_the_driver_gets_wrong_is_refused(struct kunit *test)
{
	static const struct { const char *driver; u32 size; } wrong[] = {
		{ "erdma", MOCK_LARGE_PAGE }, { "unknown", MOCK_LARGE_PAGE },
		{ "rxe", MOCK_SMALL_PAGE },
	};

	rig_open(test, MOCK_IOMMU);
	for (int i = 0; i < ARRAY_SIZE(wrong); i++) {
		struct ibal_fast_reg_attr pool = { .page_size = wrong[i].size };
		struct ibal_fmr_attr fmr = { .page_size = wrong[i].size };

		mock_personality(test, wrong[i].driver);
		KUNIT_ASSERT_TRUE(test, rig.ib_device->attrs.page_size_cap & wrong[i].size);
		EXPECT(create_pool(pool), -EINVAL);
		EXPECT(ibal_fmr_create(rig.domain, &fmr), -EINVAL);
	}
}

static void ocrdma_chooses_addresses_and_cannot_drain(struct kunit *test)
{
	struct ibal_mr_map_attr attr = {
		.pages = rig.pages, .count = 1, .address = IOVA, .flags = IBAL_MR_ADDRESS,
	};
	struct ibal_queue_attr loan = {};
	struct ibal_mr *set;

	open_as(test, "ocrdma");
	set = ibal_mr_get(KEEP(create_pool((struct ibal_fast_reg_attr){})), 1);
	EXPECT(ibal_mr_map(set, &attr), -EOPNOTSUPP);
	EXPECT(ibal_mr_put(set), 0);
	loan.qp = rig_connect(test)->qp;
	EXPECT(ibal_queue_lend(rig.domain, &loan), -EOPNOTSUPP);
}

/* One entry of four pages' length, which starts within a page, for MRs of three and four pages. */
static void an_entry_that_is_too_long_is_split(struct kunit *test)
{
	static const struct { const char *driver; u32 pages; } cases[] = {
		{ "bnxt_re", 3 }, { "qedr", 4 },
	};
	struct ibal_mr_map_attr attr = { .count = 1, .flags = IBAL_MR_DMA_MAPPED | IBAL_MR_PREFIX };
	struct scatterlist entry;
	struct ibal_mr *set;

	rig_open(test, MOCK_IOMMU);
	sg_init_table(&entry, 1);
	sg_dma_address(&entry) = IOVA + 8;
	sg_dma_len(&entry) = 4 * PAGE_SIZE;
	attr.sg = &entry;
	for (int i = 0; i < ARRAY_SIZE(cases); i++) {
		struct ibal_fast_reg_attr pool = { .max_pages = cases[i].pages };

		mock_personality(test, cases[i].driver);
		the_pool = KEEP(create_pool(pool));
		set = ibal_mr_get(the_pool, 3);
		EXPECT(ibal_mr_map(set, &attr), cases[i].pages * PAGE_SIZE - 8);
		EXPECT(ibal_mr_put(set), 0);
	}
	/* ibal maps this one itself, and first tries it whole. */
	attr = (struct ibal_mr_map_attr){
		.pages = rig.pages, .count = RIG_PAGES, .offset = 8, .length = 4 * PAGE_SIZE,
		.flags = IBAL_MR_PREFIX,
	};
	set = ibal_mr_get(the_pool, 3);
	EXPECT(ibal_mr_map(set, &attr), 4 * PAGE_SIZE - 8);
	EXPECT(ibal_mr_put(set), 0);
}

/* The request's send is unsignalled, so only an invalidation has the driver poll past the MR. */
static void qedr_invalidates_even_after_the_peer(struct kunit *test)
{
	struct test_request *request;

	open_as(test, "qedr");
	open_on(test, rig_connect(test), (struct ibal_conn_attr){});
	request = start_request(test, 1);
	EXPECT(reply_to(test, request, request->descs[0].rkey), 1);
	EXPECT(outcome_of(test, request), 0);
}

/* The core's drain would warn, and return at once. */
static void cxgb4_is_drained_once_it_has_terminated(struct kunit *test)
{
	struct ibal_queue_attr loan = {};

	open_as(test, "cxgb4");
	loan.qp = rig_connect(test)->qp;
	atomic_set(&ibal_mock.refuse_error_state, 3);
	EXPECT(ibal_destroy(KEEP(ibal_queue_lend(rig.domain, &loan))), 0);
	EXPECT(atomic_read(&ibal_mock.refuse_error_state), 0);

	open_on(test, rig_connect(test), (struct ibal_conn_attr){});
	atomic_set(&ibal_mock.refuse_error_state, 3);
	EXPECT(ibal_conn_close(no_free_ptr(ulp.conn)), 0);
	EXPECT(atomic_read(&ibal_mock.refuse_error_state), 0);
}

static struct kunit_case cases[] = {
	KUNIT_CASE_PARAM(a_pool_reaches_the_right_bytes, driver_gen_params),
	KUNIT_CASE_PARAM(a_connection_works, driver_gen_params),
	KUNIT_CASE_PARAM(an_fmr_reaches_the_right_bytes, driver_gen_params),
	KUNIT_CASE_PARAM(regions_and_leases_reach_the_right_bytes, driver_gen_params),
	KUNIT_CASE(a_page_size_that_the_driver_gets_wrong_is_refused),
	KUNIT_CASE(ocrdma_chooses_addresses_and_cannot_drain),
	KUNIT_CASE(an_entry_that_is_too_long_is_split),
	KUNIT_CASE(qedr_invalidates_even_after_the_peer),
	KUNIT_CASE(cxgb4_is_drained_once_it_has_terminated),
	{}
};

static struct kunit_suite suite = {
	.name = "ibal_drivers",
	.exit = conn_exit,
	.test_cases = cases,
};

kunit_test_suite(suite);

MODULE_DESCRIPTION("Tests of ibal under the ways of real drivers");
MODULE_LICENSE("GPL");
