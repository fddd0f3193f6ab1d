// SPDX-License-Identifier: GPL-2.0
/* Sizing a pool, and the ways to get from it. */

#include <linux/delay.h>
#include <linux/sched/mm.h>

#include "common/steady_state.h"
#include "fixture.h"

struct answer {
	struct completion came;
	struct ibal_mr *set;
};

static void on_available(void *context, struct ibal_mr *set)
{
	struct answer *answer = context;

	answer->set = set;
	complete(&answer->came);
}

static void attributes_are_checked_and_can_be_read_back(struct kunit *test)
{
	struct ibal_fast_reg_attr attr = {
		.min = 1, .max_pages = 9999, .page_size = SZ_64K, .size_classes = { 2 },
		.flags = IBAL_FAST_REG_SG_GAPS,
	};
	struct ibal_fast_reg_attr bad[] = {
		{ .min = 2, .max = 1 }, { .page_size = SZ_8K }, { .page_size = 5000 },
		{ .flags = 1 << 20 }, { .max = U32_MAX },
		{ .flags = IBAL_FAST_REG_NUMA_NODE, .numa_node = nr_node_ids },
	};
	struct rig *rig = rig_open(test, &attr);
	struct ibal_fast_reg_info info = rig_info(test);
	struct ibal_mr *small = ibal_mr_get_wait(rig->pool, 2, 2, NULL, 5000);

	EXPECT(info.max_pages, MOCK_MAX_PAGES);
	EXPECT(info.page_size, SZ_64K);
	EXPECT(info.sg_gaps, false);
	EXPECT(info.allocated, 1);
	EXPECT(info.slots_per_mr, 3);
	EXPECT(ibal_mr_put(small), 0);
	EXPECT(ibal_mr_get(rig->pool, MOCK_MAX_PAGES + 1), -E2BIG);
	EXPECT(ibal_mr_get_many(rig->pool, 0, 0), -EINVAL);
	for (int i = 0; i < ARRAY_SIZE(bad); i++)
		EXPECT(ibal_fast_reg_pool_create(rig->domain, &bad[i]), -EINVAL);
}

static void the_default_page_size_is_one_that_the_device_has(struct kunit *test)
{
	struct rig *rig = rig_open(test, NULL);
	u64 *sizes = &rig->ib_device->attrs.page_size_cap, usual = *sizes;
	struct ibal_fast_reg_info info = {};
	struct ibal_fast_reg_pool *pool;

	*sizes = PAGE_SIZE / 4 | PAGE_SIZE / 2 | SZ_2M;
	pool = ibal_fast_reg_pool_create(rig->domain, NULL);
	*sizes = usual;
	EXPECT(ibal_fast_reg_pool_query(pool, &info), 0);
	EXPECT(info.page_size, PAGE_SIZE / 2);
	ibal_put(pool);
}

/* The mock marks each list as an IOMMU does when it bounces, and refuses one that is marked. */
static void a_list_keeps_no_dma_flags_from_its_last_use(struct kunit *test)
{
	rig_open(test, &(struct ibal_fast_reg_attr){ .min = 1, .max = 1 });
	for (int i = 0; i < 2; i++) {
		struct ibal_mr *set;

		WRITE_ONCE(ibal_mock.marks_lists, true);
		set = rig_map(test, PAGE_SIZE, PEER_MAY_READ);
		WRITE_ONCE(ibal_mock.marks_lists, false);
		EXPECT(ibal_mr_put(set), 0);
	}
}

static void a_waiter_is_answered_exactly_once(struct kunit *test)
{
	struct rig *rig = rig_open(test, NULL);
	struct answer answer;
	struct ibal_mr_waiter *waiter = ibal_mr_waiter_create(rig->pool, on_available, &answer);
	struct ibal_mr *held = ibal_mr_get_or_call(waiter, 0, RIG_MRS - 1);

	init_completion(&answer.came);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, held);
	EXPECT(ibal_mr_get_many(rig->pool, 0, 2), -EAGAIN);
	EXPECT(rig_info(test).out, RIG_MRS - 1);
	EXPECT(ibal_mr_get_or_call(waiter, 0, RIG_MRS), NULL);
	EXPECT(ibal_mr_get_or_call(waiter, 0, 1), -EBUSY);
	EXPECT(ibal_mr_put(held), 0);
	wait_for_completion(&answer.came);
	held = answer.set;
	EXPECT(rig_info(test).out, RIG_MRS);

	EXPECT(ibal_mr_get_or_call(waiter, 0, 1), NULL);
	EXPECT(ibal_destroy(waiter), 0);
	KUNIT_EXPECT_TRUE(test, try_wait_for_completion(&answer.came));
	EXPECT(answer.set, -ENODEV);
	EXPECT(ibal_mr_put(held), 0);
	KUNIT_EXPECT_FALSE(test, try_wait_for_completion(&answer.came));
	ibal_put(waiter);
}

struct requester {
	struct delayed_work work;
	struct rig *rig;
	u32 count;
	int finished;
};

static void request_often(struct work_struct *work)
{
	struct requester *requester = container_of(work, struct requester, work.work);

	for (int round = 0; round < 20; round++) {
		struct ibal_mr *set;

		set = ibal_mr_get_wait(requester->rig->pool, 0, requester->count, NULL, 20000);
		usleep_range(100, 200);
		requester->finished += !ibal_mr_put(set);
	}
}

static void f9_requests_for_several_mrs_all_finish(struct kunit *test)
{
	struct requester *requesters = kunit_kcalloc(test, 6, sizeof(*requesters), GFP_KERNEL);
	struct rig *rig = rig_open(test, NULL);

	KUNIT_ASSERT_NOT_NULL(test, requesters);
	for (int i = 0; i < 6; i++) {
		requesters[i].rig = rig;
		requesters[i].count = 1 + i % RIG_MRS;
		INIT_DELAYED_WORK(&requesters[i].work, request_often);
		queue_delayed_work(system_long_wq, &requesters[i].work, 0);
	}
	for (int i = 0; i < 6; i++) {
		flush_delayed_work(&requesters[i].work);
		EXPECT(requesters[i].finished, 20);
	}
}

static void destroy_first_queue(struct work_struct *work)
{
	ibal_destroy(container_of(work, struct requester, work.work)->rig->links[0].queue);
}

static void a_wait_ends_with_its_time_or_its_queue(struct kunit *test)
{
	struct requester *killer = kunit_kzalloc(test, sizeof(*killer), GFP_KERNEL);
	struct rig *rig = rig_open(test, NULL);
	struct ibal_mr *all = ibal_mr_get_many(rig->pool, 0, RIG_MRS);
	struct link *link = rig_link(test);

	KUNIT_ASSERT_NOT_NULL(test, killer);
	EXPECT(ibal_mr_get_wait(rig->pool, 0, 1, link->queue, 10), -ETIMEDOUT);
	killer->rig = rig;
	INIT_DELAYED_WORK(&killer->work, destroy_first_queue);
	queue_delayed_work(system_long_wq, &killer->work, HZ / 20);
	EXPECT(ibal_mr_get_wait(rig->pool, 0, 1, link->queue, 20000), -ECONNABORTED);
	flush_delayed_work(&killer->work);
	EXPECT(ibal_mr_put(all), 0);
}

/* Under fs_reclaim_acquire(), lockdep treats the gets and puts as it would in reclaim. */
static void f10_a_reserve_makes_progress_when_nothing_can_be_allocated(struct kunit *test)
{
	struct ibal_fast_reg_attr attr = { .min = 1, .max = 8, .max_pages = MR_PAGES };
	struct rig *rig = rig_open(test, &attr);
	struct ibal_fast_reg_pool *reserve = ibal_fast_reg_reserve(rig->pool, 1);
	struct ibal_mr_map_attr memory = { .pages = rig->pages, .count = 1 };
	struct ibal_mr *hoard = ibal_mr_get(rig->pool, 0);
	struct link *link = rig_link(test);

	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, reserve);
	EXPECT(ibal_fast_reg_reserve(reserve, 1), -EINVAL);
	EXPECT(ibal_fast_reg_reserve(rig->pool, 7), -EINVAL);
	WRITE_ONCE(ibal_mock.no_new_mrs, true);
	EXPECT(ibal_mr_get_wait(rig->pool, 0, 1, NULL, 30), -ETIMEDOUT);
	for (int round = 0; round < 8; round++) {
		struct ibal_mr *set;

		fs_reclaim_acquire(GFP_KERNEL);
		set = ibal_mr_get_wait(reserve, 0, 1, link->queue, 5000);
		EXPECT(ibal_mr_map(set, &memory), PAGE_SIZE);
		EXPECT(rig_register(test, link, set), IB_WC_SUCCESS);
		EXPECT(rig_invalidate(test, link, set), 0);
		EXPECT(ibal_mr_put(set), 0);
		fs_reclaim_release(GFP_KERNEL);
	}
	WRITE_ONCE(ibal_mock.no_new_mrs, false);
	EXPECT(ibal_mr_put(ibal_mr_get_wait(reserve, 0, 3, NULL, 20000)), 0);
	EXPECT(ibal_mr_put(hoard), 0);
	EXPECT(ibal_try_destroy(reserve), 0);
	ibal_put(reserve);
}

static int get_and_put(void *pool)
{
	struct ibal_mr *mr = ibal_mr_get(pool, 0);

	return PTR_ERR_OR_ZERO(mr) ?: ibal_mr_put(mr);
}

static void the_steady_state_takes_no_lock(struct kunit *test)
{
	expect_no_lock_or_allocation(test, get_and_put, rig_open(test, NULL)->pool);
}

static struct kunit_case cases[] = {
	KUNIT_CASE(attributes_are_checked_and_can_be_read_back),
	KUNIT_CASE(the_default_page_size_is_one_that_the_device_has),
	KUNIT_CASE(a_list_keeps_no_dma_flags_from_its_last_use),
	KUNIT_CASE(a_waiter_is_answered_exactly_once),
	KUNIT_CASE(f9_requests_for_several_mrs_all_finish),
	KUNIT_CASE(a_wait_ends_with_its_time_or_its_queue),
	KUNIT_CASE(f10_a_reserve_makes_progress_when_nothing_can_be_allocated),
	KUNIT_CASE(the_steady_state_takes_no_lock),
	{}
};

static struct kunit_suite suite = {
	.name = "ibal_mr_getting",
	.exit = rig_exit,
	.test_cases = cases,
};

kunit_test_suite(suite);
