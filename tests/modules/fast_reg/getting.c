// SPDX-License-Identifier: GPL-2.0
/* Sizing a pool, and the ways to get from it. */

#include <linux/sched/mm.h>

#include "fixture.h"

static struct ibal_mr *answer;

static void on_available(void *context, struct ibal_mr *set)
{
	answer = set;
	complete(&rig.called);
}

static void attributes_are_checked_and_can_be_read_back(struct kunit *test)
{
	struct ibal_fast_reg_attr attr = {
		.min = 1, .max = U32_MAX, .max_pages = 9999, .page_size = MOCK_LARGE_PAGE,
		.size_classes = { 2 }, .flags = IBAL_FAST_REG_SG_GAPS,
	};
	struct ibal_fast_reg_attr bad[] = {
		{ .min = 2, .max = 1 }, { .page_size = 2 * PAGE_SIZE }, { .page_size = 5000 },
		{ .flags = 1 << 20 }, { .min = U32_MAX },
		{ .flags = IBAL_FAST_REG_NUMA_NODE, .numa_node = nr_node_ids },
	};
	struct ibal_fast_reg_pool *pool = set_up(test, &attr);
	struct ibal_fast_reg_info info = pool_info(test);
	struct ibal_mr *small = ibal_mr_get_wait(pool, 2, 2, NULL, TIME_LIMIT_MS);

	EXPECT(info.max_pages, MOCK_MAX_PAGES);
	EXPECT(info.page_size, MOCK_LARGE_PAGE);
	EXPECT(info.sg_gaps, false);
	EXPECT(info.allocated, 1);
	EXPECT(info.slots_per_mr, 3);
	EXPECT(info.remote_slots_per_mr, 2);
	EXPECT(ibal_mr_put(small), 0);
	EXPECT(ibal_mr_get(pool, MOCK_MAX_PAGES + 1), -E2BIG);
	EXPECT(ibal_mr_get_many(pool, 0, 0), -EINVAL);
	for (int i = 0; i < ARRAY_SIZE(bad); i++)
		EXPECT(ibal_fast_reg_pool_create(rig.domain, &bad[i]), -EINVAL);
}

static void the_cpus_page_is_made_of_the_devices_next_smaller_ones(struct kunit *test)
{
	struct ibal_fast_reg_info info = {};
	struct ibal_fast_reg_pool *pool;
	u64 *sizes, usual;

	rig_open(test, MOCK_BOUNCE);
	sizes = &rig.ib_device->attrs.page_size_cap;
	usual = *sizes;
	*sizes = PAGE_SIZE / 4 | PAGE_SIZE / 2 | SZ_2M;
	pool = ibal_fast_reg_pool_create(rig.domain, NULL);
	*sizes = usual;
	EXPECT(ibal_fast_reg_pool_query(pool, &info), 0);
	EXPECT(info.page_size, PAGE_SIZE);
	EXPECT(info.max_pages, MOCK_MAX_PAGES / 2);
	ibal_put(pool);
}

/* The mock marks each list as an IOMMU does when it bounces, and refuses one that is marked. */
static void a_list_keeps_no_dma_flags_from_its_last_use(struct kunit *test)
{
	set_up(test, &(struct ibal_fast_reg_attr){ .min = 1, .max = 1 });
	for (int i = 0; i < 2; i++) {
		struct ibal_mr *set;

		WRITE_ONCE(ibal_mock.marks_lists, true);
		set = map_set(test, PAGE_SIZE, PEER_MAY_READ);
		WRITE_ONCE(ibal_mock.marks_lists, false);
		EXPECT(ibal_mr_put(set), 0);
	}
}

static void a_waiter_is_answered_exactly_once(struct kunit *test)
{
	struct ibal_fast_reg_pool *pool = set_up(test, NULL);
	struct ibal_mr_waiter *waiter = ibal_mr_waiter_create(pool, on_available, NULL);
	struct ibal_mr *held = ibal_mr_get_or_call(waiter, 0, POOL_MRS - 1);

	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, held);
	EXPECT(ibal_mr_get_many(pool, 0, 2), -EAGAIN);
	EXPECT(pool_info(test).out, POOL_MRS - 1);
	EXPECT(ibal_mr_get_or_call(waiter, 0, POOL_MRS), NULL);
	EXPECT(ibal_mr_get_or_call(waiter, 0, 1), -EBUSY);
	EXPECT(ibal_mr_put(held), 0);
	WAIT_FOR(&rig.called);
	held = answer;
	EXPECT(pool_info(test).out, POOL_MRS);

	EXPECT(ibal_mr_get_or_call(waiter, 0, 1), NULL);
	EXPECT(ibal_destroy(waiter), 0);
	KUNIT_EXPECT_TRUE(test, try_wait_for_completion(&rig.called));
	EXPECT(answer, -ENODEV);
	EXPECT(ibal_mr_put(held), 0);
	KUNIT_EXPECT_FALSE(test, try_wait_for_completion(&rig.called));
	ibal_put(waiter);
}

struct requester {
	struct work_struct work;
	u32 count;
	int finished;
};

static void request_often(struct work_struct *work)
{
	struct requester *requester = container_of(work, struct requester, work);

	for (int round = 0; round < 20; round++) {
		struct ibal_mr *set;

		set = ibal_mr_get_wait(the_pool, 0, requester->count, NULL, TIME_LIMIT_MS);
		/* Sleep with the MRs, so that the others have to queue. */
		usleep_range(100, 200);
		requester->finished += !ibal_mr_put(set);
	}
}

static void competing_requests_for_several_mrs_all_finish(struct kunit *test)
{
	struct requester *requesters = rig_zalloc(test, 6 * sizeof(*requesters));

	set_up(test, NULL);
	for (int i = 0; i < 6; i++) {
		requesters[i].count = 1 + i % POOL_MRS;
		INIT_WORK(&requesters[i].work, request_often);
		queue_work(system_long_wq, &requesters[i].work);
	}
	for (int i = 0; i < 6; i++) {
		flush_work(&requesters[i].work);
		EXPECT(requesters[i].finished, 20);
	}
}

static void destroy(void *queue)
{
	ibal_destroy(queue);
}

static void a_wait_ends_with_its_time_or_its_queue(struct kunit *test)
{
	struct ibal_fast_reg_pool *pool = set_up(test, NULL);
	struct ibal_mr *all = ibal_mr_get_many(pool, 0, POOL_MRS);
	struct link *link = rig_link(test);
	struct work_struct *killer;

	EXPECT(ibal_mr_get_wait(pool, 0, 1, link->queue, 10), -ETIMEDOUT);
	killer = rig_when_asleep(test, destroy, link->queue);
	EXPECT(ibal_mr_get_wait(pool, 0, 1, link->queue, TIME_LIMIT_MS), -ECONNABORTED);
	flush_work(killer);
	EXPECT(ibal_mr_put(all), 0);
}

/* Under fs_reclaim_acquire(), lockdep treats the gets and puts as it would in reclaim. */
static void a_reserve_makes_progress_when_nothing_can_be_allocated(struct kunit *test)
{
	struct ibal_fast_reg_attr attr = { .min = 1, .max = 8, .max_pages = MR_PAGES };
	struct ibal_fast_reg_pool *pool = set_up(test, &attr);
	struct ibal_fast_reg_pool *reserve = ibal_fast_reg_reserve(pool, 1);
	struct ibal_mr_map_attr memory = { .pages = rig.pages, .count = 1 };
	struct link *link = rig_link(test);
	struct ibal_mr *hoard;

	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, reserve);
	EXPECT(ibal_fast_reg_reserve(reserve, 1), -EINVAL);
	EXPECT(ibal_fast_reg_reserve(pool, 0), -EINVAL);
	WRITE_ONCE(ibal_mock.no_new_mrs, true);
	hoard = ibal_mr_get(pool, 0);
	EXPECT(ibal_mr_get_wait(pool, 0, 1, NULL, 30), -ETIMEDOUT);
	for (int round = 0; round < 8; round++) {
		struct ibal_mr *set;

		fs_reclaim_acquire(GFP_KERNEL);
		set = ibal_mr_get_wait(reserve, 0, 1, link->queue, TIME_LIMIT_MS);
		EXPECT(ibal_mr_map(set, &memory), PAGE_SIZE);
		EXPECT(register_set(test, link, set), IB_WC_SUCCESS);
		EXPECT(invalidate_set(test, link, set), 0);
		EXPECT(ibal_mr_put(set), 0);
		fs_reclaim_release(GFP_KERNEL);
	}
	WRITE_ONCE(ibal_mock.no_new_mrs, false);
	EXPECT(ibal_mr_put(ibal_mr_get_wait(reserve, 0, 3, NULL, TIME_LIMIT_MS)), 0);
	EXPECT(ibal_mr_put(hoard), 0);
	EXPECT(ibal_try_destroy(reserve), 0);
	ibal_put(reserve);
}

static void reserves_need_no_room_in_the_pool(struct kunit *test)
{
	struct ibal_fast_reg_pool *pool = set_up(test, NULL);
	struct ibal_mr *all = ibal_mr_get_many(pool, 0, POOL_MRS);
	struct ibal_fast_reg_pool *reserve = KEEP(ibal_fast_reg_reserve(pool, 2 * POOL_MRS));

	EXPECT(pool_info(test).allocated, 3 * POOL_MRS);
	EXPECT(ibal_mr_get(pool, 0), -EAGAIN);
	EXPECT(ibal_mr_put(ibal_mr_get_many(reserve, 0, 2 * POOL_MRS)), 0);
	EXPECT(ibal_mr_put(all), 0);
	EXPECT(ibal_mr_put(ibal_mr_get_many(reserve, 0, 3 * POOL_MRS)), 0);
	EXPECT(ibal_mr_get_many(reserve, 0, 3 * POOL_MRS + 1), -EINVAL);
}

static int get_and_put(void *pool)
{
	struct ibal_mr *mr = ibal_mr_get(pool, 0);

	return PTR_ERR_OR_ZERO(mr) ?: ibal_mr_put(mr);
}

/* No test sees a write to a shared cache line; the benchmark's mr_scaling does. */
static void the_steady_state_takes_no_lock(struct kunit *test)
{
	expect_no_lock_or_allocation(test, get_and_put, set_up(test, NULL));
}

static struct kunit_case cases[] = {
	KUNIT_CASE(attributes_are_checked_and_can_be_read_back),
	KUNIT_CASE(the_cpus_page_is_made_of_the_devices_next_smaller_ones),
	KUNIT_CASE(a_list_keeps_no_dma_flags_from_its_last_use),
	KUNIT_CASE(a_waiter_is_answered_exactly_once),
	KUNIT_CASE(competing_requests_for_several_mrs_all_finish),
	KUNIT_CASE(a_wait_ends_with_its_time_or_its_queue),
	KUNIT_CASE(a_reserve_makes_progress_when_nothing_can_be_allocated),
	KUNIT_CASE(reserves_need_no_room_in_the_pool),
	KUNIT_CASE(the_steady_state_takes_no_lock),
	{}
};

RIG_SUITE("ibal_mr_getting", NULL, cases);

MODULE_DESCRIPTION("Tests of ibal's fast registration from C");
MODULE_LICENSE("GPL");
