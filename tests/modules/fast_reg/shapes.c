// SPDX-License-Identifier: GPL-2.0
/* MRs of other shapes: small classes, large pages and gaps; and FMRs on a lent iWARP queue. */

#include "fixture.h"

static void small_io_gets_a_small_mr(struct kunit *test)
{
	struct ibal_fast_reg_attr attr = {
		.min = 1, .max = 2, .max_pages = MR_PAGES, .size_classes = { 1 },
	};
	struct rig *rig = rig_open(test, &attr);
	struct ibal_mr_map_attr memory = {
		.pages = rig->pages, .count = MR_PAGES, .flags = IBAL_MR_PREFIX,
	};
	struct ibal_mr *large = ibal_mr_get(rig->pool, 2);
	struct ibal_mr *small = ibal_mr_get_wait(rig->pool, 1, 1, NULL, 20000);

	EXPECT(ibal_mr_put(large), 0);
	EXPECT(ibal_mr_put(small), 0);
	small = ibal_mr_get(rig->pool, 1);
	large = ibal_mr_get(rig->pool, 0);
	EXPECT(ibal_mr_map(small, &memory), PAGE_SIZE);
	EXPECT(ibal_mr_map(large, &memory), MR_PAGES * PAGE_SIZE);
	EXPECT(ibal_mr_put(small), 0);
	EXPECT(ibal_mr_put(large), 0);
}

static void one_large_page_covers_many_small_ones(struct kunit *test)
{
	struct ibal_fast_reg_attr attr = { .min = 1, .max_pages = 1, .page_size = SZ_64K };
	struct rig *rig = rig_open_on(test, "rxe0", &attr);
	struct ibal_mr_map_attr memory = {
		.pages = rig->pages, .count = RIG_PAGES, .offset = 7, .access = PEER_MAY_READ,
	};
	struct ibal_mr *set = ibal_mr_get(rig->pool, 0);

	get_random_bytes(rig->memory, RIG_BYTES);
	ASSERT(ibal_mr_map(set, &memory), RIG_BYTES - 7);
	EXPECT(rig_transfer(test, rig_link(test), set, IB_WR_RDMA_READ), RIG_BYTES - 7);
	EXPECT(memcmp(rig->peer, rig->memory + 7, RIG_BYTES - 7), 0);
	EXPECT(ibal_mr_put(set), 0);
}

static void f5_with_sg_gaps_one_mr_covers_ragged_fragments(struct kunit *test)
{
	struct ibal_fast_reg_attr attr = {
		.min = 1, .max_pages = 3, .flags = IBAL_FAST_REG_SG_GAPS,
	};
	struct rig *rig = rig_open_on(test, "mock_iommu", &attr);
	struct ibal_mr *set = ibal_mr_get(rig->pool, 0);
	struct scatterlist sg[4];
	struct ibal_mr_map_attr memory = { .sg = sg, .count = 4, .access = PEER_MAY_READ };

	get_random_bytes(rig->memory, RIG_BYTES);
	sg_init_table(sg, 4);
	for (int i = 0; i < 4; i++)
		sg_set_buf(&sg[i], rig->memory + (4 - i) * (PAGE_SIZE + 11), 50);
	EXPECT(rig_info(test).sg_gaps, true);
	EXPECT(ibal_mr_map(set, &memory), -E2BIG);
	memory.count = 3;
	ASSERT(ibal_mr_map(set, &memory), 150);
	EXPECT(rig_transfer(test, rig_link(test), set, IB_WR_RDMA_READ), 150);
	for (int i = 0; i < 3; i++)
		EXPECT(memcmp(rig->peer + i * 50, sg_virt(&sg[i]), 50), 0);
	EXPECT(ibal_mr_put(set), 0);
}

static void only_iwarp_opens_the_sink_of_a_read(struct kunit *test)
{
	struct rig *rig = rig_open(test, NULL);
	struct ibal_mr_map_attr sink = {
		.pages = rig->pages, .count = 1,
		.access = IB_ACCESS_LOCAL_WRITE, .flags = IBAL_MR_READ_SINK,
	};
	struct ibal_mr *set = ibal_mr_get(rig->pool, 0);
	struct link *link = rig_link(test);
	struct ibal_mr_desc desc;

	ASSERT(ibal_mr_map(set, &sink), PAGE_SIZE);
	desc = rig_describe(test, set);
	ASSERT(rig_register(test, link, set), IB_WC_SUCCESS);
	if (rig->iwarp)
		EXPECT(peer_access(test, link, IB_WR_RDMA_WRITE, desc, 0), IB_WC_SUCCESS);
	else
		expect_refused(test, IB_WR_RDMA_WRITE, desc);
	EXPECT(rig_invalidate(test, link, set), 0);
	expect_refused(test, IB_WR_RDMA_WRITE, desc);
	EXPECT(ibal_mr_put(set), 0);
}

static int run_on_first_link(void *context, struct ib_send_wr *first, struct ib_send_wr *last)
{
	struct rig *rig = context;

	last->wr_cqe = &rig->sent.cqe;
	last->send_flags |= IB_SEND_SIGNALED;
	if (ib_post_send(rig->links[0].qp, first, NULL))
		return -EIO;
	wait_for_completion(&rig->sent.done);
	return rig->sent.wc.status ? -EIO : 0;
}

static struct ibal_mr_desc seen_by_peer(struct ibal_fmr_mapping mapping)
{
	return (struct ibal_mr_desc){ mapping.iova, mapping.length, .rkey = mapping.rkey };
}

static void on_iwarp_fmrs_work_through_a_lent_queue(struct kunit *test)
{
	struct rig *rig = rig_open_on(test, SIW_LINK, NULL);
	struct ibal_fmr_pool_attr attr = {
		.fmr = { .max_pages = 2, .access = PEER_MAY_WRITE },
		.min = 1, .max_age_ms = 60 * 60 * MSEC_PER_SEC,
	};
	struct link *link = rig_link(test);
	struct ibal_fmr_mapping single, pooled[2];
	struct ibal_fmr_pool *pool;
	struct ibal_fmr *fmr;
	u64 pages[2];

	/* siw's DMA is virtual, so there is nothing to unmap or sync. */
	for (int i = 0; i < 2; i++)
		pages[i] = ib_dma_map_page(rig->ib_device, rig->pages[3 - 2 * i], 0, PAGE_SIZE,
					   DMA_FROM_DEVICE);
	EXPECT(ibal_fmr_create(rig->domain, &attr.fmr), -EOPNOTSUPP);
	attr.fmr.via.queue = link->queue;
	attr.fmr.via.run = run_on_first_link;
	attr.fmr.via.context = rig;
	fmr = ibal_fmr_create(rig->domain, &attr.fmr);
	pool = ibal_fmr_pool_create(rig->domain, &attr);

	get_random_bytes(rig->peer, RIG_BYTES);
	EXPECT(ibal_fmr_map(fmr, pages, 2, SZ_1G, &single), 0);
	EXPECT(peer_access(test, link, IB_WR_RDMA_WRITE, seen_by_peer(single), 0), 0);
	EXPECT(ibal_fmr_unmap(fmr), 0);
	EXPECT(memcmp(rig->memory + 3 * PAGE_SIZE, rig->peer, PAGE_SIZE), 0);
	EXPECT(memcmp(rig->memory + PAGE_SIZE, rig->peer + PAGE_SIZE, PAGE_SIZE), 0);
	expect_refused(test, IB_WR_RDMA_WRITE, seen_by_peer(single));

	for (int i = 0; i < 2; i++) {
		EXPECT(ibal_fmr_pool_map(pool, &pages[i], 1, SZ_2G, &pooled[i]), 0);
		EXPECT(ibal_fmr_pool_release(pool, &pooled[i]), 0);
		EXPECT(peer_access(test, link, IB_WR_RDMA_WRITE, seen_by_peer(pooled[i]), 0), 0);
	}
	EXPECT(ibal_fmr_pool_flush(pool), 0);
	for (int i = 0; i < 2; i++)
		expect_refused(test, IB_WR_RDMA_WRITE, seen_by_peer(pooled[i]));
	EXPECT(link->stops, 0);
	ibal_put(pool);
	ibal_put(fmr);
}

static struct kunit_case cases[] = {
	KUNIT_CASE(small_io_gets_a_small_mr),
	KUNIT_CASE(one_large_page_covers_many_small_ones),
	KUNIT_CASE(f5_with_sg_gaps_one_mr_covers_ragged_fragments),
	ON_EACH_DEVICE(only_iwarp_opens_the_sink_of_a_read),
	KUNIT_CASE(on_iwarp_fmrs_work_through_a_lent_queue),
	{}
};

static struct kunit_suite suite = {
	.name = "ibal_mr_shapes",
	.exit = rig_exit,
	.test_cases = cases,
};

kunit_test_suite(suite);
