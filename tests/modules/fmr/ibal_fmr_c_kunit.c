// SPDX-License-Identifier: GPL-2.0
/* FMRs from C: bytes on each device, and doorbells, MRs and failures on the mock provider. */

#include "fixture.h"

static void both_keys_work_at_once_and_die_with_the_mapping(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct ibal_fmr *fmr = make_fmr(test, 0);
	u64 scattered[] = { rig->pages[5], rig->pages[1], rig->pages[3] };
	struct ibal_fmr_mapping first, second;

	ASSERT_OK(ibal_fmr_map(fmr, scattered, 3, IOVA, &first));
	EXPECT(IOVA, first.iova);
	EXPECT(3 * PAGE_SIZE, first.length);
	EXPECT_ALIVE(first);
	EXPECT(true, page_is(rig, PAGES, 5));
	EXPECT(0, as_peer(rig, IB_WR_RDMA_WRITE, first.lkey, IOVA + PAGE_SIZE, first.rkey,
			  IOVA + 2 * PAGE_SIZE));
	EXPECT(true, page_is(rig, 3, 1));
	EXPECT(-EBUSY, ibal_try_destroy(fmr));

	ASSERT_OK(ibal_fmr_map(fmr, &rig->pages[7], 1, IOVA, &second));
	EXPECT_DEAD(first);
	EXPECT_ALIVE(second);
	EXPECT(true, page_is(rig, PAGES, 7));
	EXPECT(0, ibal_fmr_unmap(fmr));
	EXPECT_DEAD(second);
	EXPECT(-EINVAL, ibal_fmr_unmap(fmr));

	ASSERT_OK(ibal_fmr_map(fmr, rig->pages, 1, 0, &first));
	EXPECT_ALIVE(first);
	EXPECT(0, ibal_destroy(fmr));
	EXPECT_DEAD(first);
	EXPECT(-ENODEV, ibal_fmr_map(fmr, rig->pages, 1, 0, &first));
}

static void an_mr_is_replaced_before_a_key_repeats(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct ibal_fmr *fmr = make_fmr(test, 0);
	struct ibal_fmr_mapping first, mapping;
	DECLARE_BITMAP(seen, 256) = {};

	for (int i = 0; i < 255; i++) {
		ASSERT_OK(ibal_fmr_map(fmr, rig->pages, 1, IOVA, &mapping));
		if (!i)
			first = mapping;
		EXPECT(first.rkey >> 8, mapping.rkey >> 8);
		EXPECT(false, __test_and_set_bit(mapping.rkey & 0xff, seen));
	}
	atomic_set(&ibal_mock.fail_alloc_mr, 1);
	EXPECT(-ENOMEM, ibal_fmr_map(fmr, rig->pages, 1, IOVA, &first));
	EXPECT_ALIVE(mapping);
	ASSERT_OK(ibal_fmr_map(fmr, rig->pages, 1, IOVA, &first));
	KUNIT_EXPECT_NE(test, first.rkey >> 8, mapping.rkey >> 8);
	EXPECT_DEAD(mapping);
	EXPECT_ALIVE(first);
	EXPECT(1, mrs(rig));
}

static void bad_attributes_cost_no_mr(struct kunit *test)
{
	static const struct ibal_fmr_pool_attr bad[] = {
		{ .fmr.max_pages = MOCK_MAX_PAGES + 1 },
		{ .fmr.page_size = 3 * SZ_4K },
		{ .fmr.page_size = SZ_8K },
		{ .fmr.access = IB_ACCESS_REMOTE_WRITE },
		{ .fmr.access = IB_ACCESS_MW_BIND },
		{ .fmr.max_maps = 256 },
		{ .size = SZ_64K + 1 },
		{ .size = 2, .min = 3 },
		{ .max_age_ms = AN_HOUR_MS + 1 },
	};
	struct rig *rig = test->priv;

	for (int i = 0; i < ARRAY_SIZE(bad); i++) {
		EXPECT_ERR(-EINVAL, ibal_fmr_pool_create(rig->domain, &bad[i]));
		if (!bad[i].size && !bad[i].max_age_ms)
			EXPECT_ERR(-EINVAL, ibal_fmr_create(rig->domain, &bad[i].fmr));
	}
	EXPECT_ERR(-EINVAL, ibal_fmr_create(NULL, NULL));
	atomic_set(&ibal_mock.fail_alloc_mr, 3);
	EXPECT_ERR(-ENOMEM, ibal_fmr_pool_create(rig->domain, NULL));
	EXPECT(0, mrs(rig));
	keep(test, ibal_fmr_pool_create(rig->domain, NULL));
	EXPECT(16, mrs(rig));
}

static void bad_lists_change_nothing(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct ibal_fmr *fmr = make_fmr(test, 0);
	struct ibal_fmr_pool *pool = make_pool(test, (struct ibal_fmr_pool_attr){
		.size = 1, .cache = true });
	u64 misaligned[] = { rig->pages[0], rig->pages[1] + 512 };
	const struct { const u64 *pages; u32 count; u64 iova; int errno; } bad[] = {
		{ rig->pages, 0, IOVA, -EINVAL },
		{ NULL, 1, IOVA, -EINVAL },
		{ rig->pages, 5, IOVA, -E2BIG },
		{ misaligned, 2, IOVA, -EINVAL },
		{ rig->pages, 1, IOVA + 1, -EINVAL },
		{ rig->pages, 2, -(u64)PAGE_SIZE, -EINVAL },
	};
	struct ibal_fmr_mapping good, unused;

	ASSERT_OK(ibal_fmr_map(fmr, rig->pages, 4, IOVA, &good));
	doorbells();
	for (int i = 0; i < ARRAY_SIZE(bad); i++) {
		EXPECT(bad[i].errno,
		       ibal_fmr_map(fmr, bad[i].pages, bad[i].count, bad[i].iova, &unused));
		EXPECT(bad[i].errno,
		       ibal_fmr_pool_map(pool, bad[i].pages, bad[i].count, bad[i].iova, &unused));
	}
	EXPECT(-EINVAL, ibal_fmr_map(fmr, rig->pages, 1, IOVA, NULL));
	EXPECT(-EINVAL, ibal_fmr_map((void *)pool, rig->pages, 1, IOVA, &unused));
	EXPECT(-EINVAL, ibal_fmr_pool_release(pool, &good));
	EXPECT(-EINVAL, ibal_fmr_pool_release(pool, NULL));
	EXPECT(0, doorbells());
	EXPECT_ALIVE(good);
	EXPECT(0, ibal_fmr_pool_map(pool, rig->pages, 1, IOVA, &unused));
	EXPECT(2, mrs(rig));
}

static void a_batch_is_one_doorbell_or_nothing(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct ibal_fmr *fmrs[] = { make_fmr(test, 0), make_fmr(test, 0), make_fmr(test, 0), NULL };
	struct ibal_fmr *foreign =
		keep(test, ibal_fmr_create(keep(test, ibal_domain_create(rig->device)), NULL));
	struct ibal_fmr_mapping mappings[4];

	ASSERT_OK(ibal_fmr_map(foreign, rig->pages, 1, IOVA, &mappings[3]));
	for (int i = 0; i < 3; i++) {
		EXPECT(-EINVAL, ibal_fmr_unmap_all(fmrs, 3));
		ASSERT_OK(ibal_fmr_map(fmrs[i], &rig->pages[i], 1, IOVA, &mappings[i]));
	}
	doorbells();
	EXPECT(-EINVAL, ibal_fmr_unmap_all(fmrs, 4));
	fmrs[3] = foreign;
	EXPECT(-EINVAL, ibal_fmr_unmap_all(fmrs, 4));
	fmrs[3] = fmrs[1];
	EXPECT(-EBUSY, ibal_fmr_unmap_all(fmrs, 4));
	EXPECT(0, ibal_fmr_unmap_all(fmrs, 3));
	EXPECT(1, doorbells());
	for (int i = 0; i < 3; i++)
		EXPECT_DEAD(mappings[i]);
}

static void a_failing_device_leaves_an_fmr_usable(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct ibal_fmr *fmr = make_fmr(test, 0), *bystander = make_fmr(test, 0);
	struct ibal_fmr_mapping before, after, other;

	ASSERT_OK(ibal_fmr_map(bystander, rig->pages, 1, IOVA, &other));
	ASSERT_OK(ibal_fmr_map(fmr, rig->pages, 1, IOVA, &before));
	atomic_set(&ibal_mock.fail_map_mr, 1);
	EXPECT(-EIO, ibal_fmr_map(fmr, rig->pages, 1, IOVA, &after));
	EXPECT_DEAD(before);
	atomic_set(&ibal_mock.fail_send_wr, 1);
	EXPECT(-EIO, ibal_fmr_map(fmr, rig->pages, 1, IOVA, &after));
	ASSERT_OK(ibal_fmr_map(fmr, rig->pages, 1, IOVA, &after));
	KUNIT_EXPECT_NE(test, before.rkey >> 8, after.rkey >> 8);
	EXPECT_ALIVE(after);

	atomic_set(&ibal_mock.fail_send_wr, 1);
	EXPECT(0, ibal_fmr_unmap(fmr));
	EXPECT_DEAD(after);
	EXPECT_ALIVE(other);
	EXPECT(2, mrs(rig));
}

static void a_hit_is_shared_counted_and_free(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct ibal_fmr_pool *pool = make_pool(test, (struct ibal_fmr_pool_attr){
		.size = 8, .dirty_watermark = 8, .cache = true });
	u64 same_ends[] = { rig->pages[0], rig->pages[7], rig->pages[2] };
	struct ibal_fmr_mapping first, second, others[3];

	ASSERT_OK(ibal_fmr_pool_map(pool, rig->pages, 3, IOVA, &first));
	ASSERT_OK(ibal_fmr_pool_map(pool, same_ends, 3, IOVA, &others[0]));
	ASSERT_OK(ibal_fmr_pool_map(pool, rig->pages, 2, IOVA, &others[1]));
	ASSERT_OK(ibal_fmr_pool_map(pool, rig->pages, 3, 2 * IOVA, &others[2]));
	for (int i = 0; i < 3; i++)
		KUNIT_EXPECT_NE(test, others[i].rkey, first.rkey);

	doorbells();
	ASSERT_OK(ibal_fmr_pool_map(pool, rig->pages, 3, IOVA, &second));
	EXPECT(0, ibal_fmr_pool_release(pool, &first));
	EXPECT(-EINVAL, ibal_fmr_pool_release(pool, &first));
	EXPECT(0, ibal_fmr_pool_flush(pool));
	EXPECT(0, ibal_fmr_pool_release(pool, &second));
	ASSERT_OK(ibal_fmr_pool_map(pool, rig->pages, 3, IOVA, &second));
	EXPECT(0, ibal_fmr_pool_flush(pool));
	EXPECT(0, doorbells());
	EXPECT(first.rkey, second.rkey);

	EXPECT(0, ibal_fmr_pool_release(pool, &second));
	EXPECT_ALIVE(second);
	EXPECT(0, ibal_fmr_pool_flush(pool));
	EXPECT_DEAD(second);
	ASSERT_OK(ibal_fmr_pool_map(pool, rig->pages, 3, IOVA, &second));
	KUNIT_EXPECT_NE(test, first.rkey, second.rkey);
	EXPECT(-EBUSY, ibal_try_destroy(pool));
	EXPECT(0, ibal_destroy(pool));
	EXPECT_DEAD(second);
	EXPECT(-ENODEV, ibal_fmr_pool_map(pool, rig->pages, 3, IOVA, &first));
	EXPECT(-ENODEV, ibal_fmr_pool_flush(pool));
	EXPECT(0, ibal_fmr_pool_release(pool, &second));
}

static void release_in_interrupt(struct irq_work *work)
{
	struct rig *rig = container_of(work, struct rig, interrupt);

	rig->released = in_hardirq() ? ibal_fmr_pool_release(rig->pool, &rig->mapping) : 1;
}

static void the_watermark_flushes_with_one_doorbell(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct ibal_fmr_mapping mappings[11];

	rig->pool = make_pool(test, (struct ibal_fmr_pool_attr){
		.min = 1, .dirty_watermark = 12 });
	for (int i = 0; i < ARRAY_SIZE(mappings); i++) {
		ASSERT_OK(ibal_fmr_pool_map(rig->pool, rig->pages, 1, IOVA, &mappings[i]));
		ASSERT_OK(ibal_fmr_pool_release(rig->pool, &mappings[i]));
	}
	ASSERT_OK(ibal_fmr_pool_map(rig->pool, rig->pages, 1, IOVA, &rig->mapping));
	EXPECT(12, mrs(rig));
	EXPECT_ALIVE(mappings[0]);
	doorbells();
	init_irq_work(&rig->interrupt, release_in_interrupt);
	irq_work_queue(&rig->interrupt);
	irq_work_sync(&rig->interrupt);
	EXPECT(0, rig->released);
	KUNIT_ASSERT_TRUE(test, wait_for_completion_timeout(&rig->flushed, PATIENCE));
	EXPECT(1, doorbells());
	EXPECT_DEAD(mappings[0]);
	EXPECT_DEAD(mappings[10]);
	EXPECT_DEAD(rig->mapping);
}

static void a_released_key_dies_of_age(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct ibal_fmr_pool *pool = make_pool(test, (struct ibal_fmr_pool_attr){
		.min = 1, .max_age_ms = 10, .cache = true });
	struct ibal_fmr_mapping held, mapping;

	ASSERT_OK(ibal_fmr_pool_map(pool, rig->pages, 2, IOVA, &held));
	for (int i = 0; i < 2; i++) {
		ASSERT_OK(ibal_fmr_pool_map(pool, rig->pages, 1, IOVA, &mapping));
		ASSERT_OK(ibal_fmr_pool_release(pool, &mapping));
		KUNIT_ASSERT_TRUE(test, wait_for_completion_timeout(&rig->flushed, PATIENCE));
		EXPECT_DEAD(mapping);
	}
	EXPECT_ALIVE(held);
}

static void an_empty_pool_reclaims_and_a_failed_flush_still_kills(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct ibal_fmr_pool *pool = make_pool(test, (struct ibal_fmr_pool_attr){
		.size = 3, .min = 1, .dirty_watermark = 100 });
	struct ibal_fmr_mapping mappings[3], spare;

	ASSERT_OK(ibal_fmr_pool_map(pool, rig->pages, 1, IOVA, &spare));
	ASSERT_OK(ibal_fmr_pool_release(pool, &spare));
	atomic_set(&ibal_mock.fail_alloc_mr, 1);
	for (int i = 0; i < 3; i++) {
		ASSERT_OK(ibal_fmr_pool_map(pool, rig->pages, 1, IOVA, &mappings[i]));
		EXPECT(i + 1, mrs(rig));
	}
	EXPECT_DEAD(spare);
	EXPECT(-EAGAIN, ibal_fmr_pool_map(pool, rig->pages, 1, IOVA, &spare));
	for (int i = 0; i < 10; i++) {
		ASSERT_OK(ibal_fmr_pool_release(pool, &mappings[0]));
		ASSERT_OK(ibal_fmr_pool_map(pool, rig->pages, 1, IOVA, &mappings[0]));
	}

	for (int i = 0; i < 3; i++)
		ASSERT_OK(ibal_fmr_pool_release(pool, &mappings[i]));
	atomic_set(&ibal_mock.fail_send_wr, 2);
	EXPECT(0, ibal_fmr_pool_flush(pool));
	EXPECT(0, atomic_read(&ibal_mock.fail_send_wr));
	for (int i = 0; i < 3; i++)
		EXPECT_DEAD(mappings[i]);
	ASSERT_OK(ibal_fmr_pool_map(pool, rig->pages, 1, IOVA, &spare));
	EXPECT_ALIVE(spare);
	EXPECT(3, mrs(rig));
}

static int run_on_lent(void *context, struct ib_send_wr *first, struct ib_send_wr *last)
{
	struct rig *rig = context;
	int length = 0;

	for (struct ib_send_wr *wr = first; wr; wr = wr->next)
		length++;
	rig->longest_chain = max(rig->longest_chain, length);
	if (first->opcode == IB_WR_REG_MR)
		rig->last_mr = reg_wr(first)->mr;
	return rig->fail_run ? -EIO : loopback_run(&rig->lent, first, last);
}

/* run_on_lent() leaves nothing queued. */
static void stop_lent(void *context)
{
}

static struct ibal_fmr_attr lend_queue(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct ibal_queue_attr attr = { .stop = stop_lent };

	ASSERT_OK(loopback_make(&rig->lent, rig->pd));
	attr.qp = rig->lent.qp;
	return (struct ibal_fmr_attr){
		.via.queue = keep(test, ibal_queue_lend(rig->domain, &attr)),
		.via.run = run_on_lent,
		.via.context = rig,
		.via.max_chain = 2,
	};
}

static void a_lent_queue_serves_until_it_ends(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct ibal_fmr_attr attr = lend_queue(test);
	struct ibal_fmr_pool *pool = make_pool(test, (struct ibal_fmr_pool_attr){
		.fmr = attr, .min = 1 });
	struct ibal_fmr_mapping mappings[5];

	EXPECT_ERR(-EINVAL, ibal_fmr_create(keep(test, ibal_domain_create(rig->device)), &attr));
	attr.via.run = NULL;
	EXPECT_ERR(-EINVAL, ibal_fmr_create(rig->domain, &attr));

	for (int i = 0; i < 5; i++)
		ASSERT_OK(ibal_fmr_pool_map(pool, rig->pages, 1, IOVA, &mappings[i]));
	for (int i = 0; i < 3; i++)
		ASSERT_OK(ibal_fmr_pool_release(pool, &mappings[i]));
	EXPECT(0, ibal_fmr_pool_flush(pool));
	EXPECT(2, rig->longest_chain);
	for (int i = 0; i < 3; i++)
		EXPECT_DEAD(mappings[i]);

	ASSERT_OK(ibal_destroy(attr.via.queue));
	EXPECT(-ENODEV, ibal_fmr_pool_map(pool, rig->pages, 1, IOVA, &mappings[0]));
	ASSERT_OK(ibal_fmr_pool_release(pool, &mappings[3]));
	EXPECT(0, ibal_fmr_pool_flush(pool));
	EXPECT_DEAD(mappings[3]);
	EXPECT_ALIVE(mappings[4]);
}

static void a_key_that_cannot_be_killed_is_reported(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct ibal_fmr_pool *pool = make_pool(test, (struct ibal_fmr_pool_attr){
		.fmr = lend_queue(test), .min = 1 });
	struct ibal_fmr_mapping mapping;

	ASSERT_OK(ibal_fmr_pool_map(pool, rig->pages, 1, IOVA, &mapping));
	ASSERT_OK(ibal_fmr_pool_release(pool, &mapping));
	rig->fail_run = true;
	atomic_set(&ibal_mock.fail_dereg_mr, 1);
	KUNIT_ASSERT_EQ(test, ibal_fmr_pool_flush(pool), -ENOTRECOVERABLE);
	EXPECT(-ENOTRECOVERABLE, ibal_fmr_pool_flush(pool));
	EXPECT_ALIVE(mapping);
	EXPECT(0, ib_dereg_mr(rig->last_mr));
}

static void a_device_without_fast_registration_still_has_mad_pools(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct ibal_fmr_pool_attr attr = { .fmr.max_pages = 1 };
	struct ibal_mad_pool *mads = keep(test, ibal_mad_pool_create(rig->client, NULL));
	struct ibal_region_attr rights = {};
	struct ibal_pool_key *key;

	rig->ib_device->attrs.device_cap_flags &= ~IB_DEVICE_MEM_MGT_EXTENSIONS;
	EXPECT_ERR(-EOPNOTSUPP, ibal_fast_reg_pool_create(rig->domain, NULL));
	EXPECT_ERR(-EOPNOTSUPP, ibal_fmr_create(rig->domain, &attr.fmr));
	EXPECT_ERR(-EOPNOTSUPP, ibal_fmr_pool_create(rig->domain, &attr));
	EXPECT_ERR(-EOPNOTSUPP, ibal_region_kernel(rig->domain, rig->bytes[0], 1, &rights));
	key = ibal_pool_key_create(mads, rig->domain);
	rig->ib_device->attrs.device_cap_flags |= IB_DEVICE_MEM_MGT_EXTENSIONS;
	keep(test, key);
	keep(test, ibal_fmr_create(rig->domain, &attr.fmr));
}

static struct kunit_case cases[] = {
	KUNIT_CASE_PARAM(both_keys_work_at_once_and_die_with_the_mapping, each_device_gen_params),
	KUNIT_CASE(an_mr_is_replaced_before_a_key_repeats),
	KUNIT_CASE(bad_attributes_cost_no_mr),
	KUNIT_CASE(bad_lists_change_nothing),
	KUNIT_CASE(a_batch_is_one_doorbell_or_nothing),
	KUNIT_CASE(a_failing_device_leaves_an_fmr_usable),
	KUNIT_CASE(a_hit_is_shared_counted_and_free),
	KUNIT_CASE(the_watermark_flushes_with_one_doorbell),
	KUNIT_CASE_PARAM(a_released_key_dies_of_age, each_device_gen_params),
	KUNIT_CASE(an_empty_pool_reclaims_and_a_failed_flush_still_kills),
	KUNIT_CASE_PARAM(a_lent_queue_serves_until_it_ends, each_device_gen_params),
	KUNIT_CASE(a_key_that_cannot_be_killed_is_reported),
	KUNIT_CASE(a_device_without_fast_registration_still_has_mad_pools),
	{}
};

static struct kunit_suite suite = {
	.name = "ibal_fmr",
	.init = rig_init,
	.exit = rig_exit,
	.test_cases = cases,
};

kunit_test_suite(suite);

MODULE_DESCRIPTION("Tests of ibal's FMRs from C");
MODULE_LICENSE("GPL");
