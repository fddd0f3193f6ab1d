// SPDX-License-Identifier: GPL-2.0
/* One connection's callbacks sleep, and the others go on. */

#include <linux/kthread.h>
#include <linux/sched/signal.h>

#include "sleepers.h"

/* More than a pool of workers or a batch of threads, but few enough to be real connections. */
#define CROWD 70

/* A second client, for the cases that need one. */
static struct ibal_client *other;

/* A callback's context: what it does first, and that it has ended. */
struct call {
	void (*action)(void *unused);
	struct completion ended;
	struct link *link;
	int result;
};

static struct call *new_call(struct kunit *test, void (*action)(void *unused))
{
	struct call *call = rig_zalloc(test, sizeof(*call));

	call->action = action;
	init_completion(&call->ended);
	return call;
}

static void on_revoked(void *context, int error)
{
	struct call *call = context;

	if (call->action)
		call->action(NULL);
	call->result = error;
	complete(&call->ended);
}

static void on_released(void *call)
{
	on_revoked(call, 0);
}

static void on_available(void *call, struct ibal_mr *set)
{
	on_revoked(call, PTR_ERR_OR_ZERO(set));
	ibal_mr_put(set);
}

static void on_stop(void *context)
{
	struct call *call = context;

	call->action(NULL);
	link_stop(call->link);
}

/* Like rig_link(), with a stop that does @action first. */
static struct link *link_with(struct kunit *test, void (*action)(void *unused))
{
	struct call *call = new_call(test, action);
	struct link *link = rig_zalloc(test, sizeof(*link));
	struct ibal_queue_attr loan = { rig_qp(test, IB_QPT_RC), on_stop, call };

	call->link = link;
	link->qp = loan.qp;
	link->peer = loan.qp;
	ASSERT(connect_to_self(link->qp), 0);
	link->queue = KEEP(ibal_queue_lend(rig.domain, &loan));
	return link;
}

/* A set that the peer of @link can write to, and that a request on it may still name. */
static struct ibal_mr *expose(struct kunit *test, struct link *link)
{
	struct ibal_mr *set = map_set(test, PAGE_SIZE, PEER_MAY_WRITE);

	ASSERT(register_set(test, link, set), IB_WC_SUCCESS);
	return set;
}

static struct call *revoke(struct kunit *test, struct ibal_mr *set, void (*action)(void *unused))
{
	struct call *call = new_call(test, action);

	ASSERT(ibal_mr_revoke_async(set, on_revoked, call), 0);
	return call;
}

static struct call *watch(struct kunit *test, void *object, void (*action)(void *unused))
{
	struct call *call = new_call(test, action);

	ASSERT(ibal_when_released(object, on_released, call), 0);
	return call;
}

/* Joins the line of an empty @pool, for one MR. */
static struct ibal_mr_waiter *ask(struct kunit *test, struct ibal_fast_reg_pool *pool,
				  struct call *call)
{
	struct ibal_mr_waiter *waiter = KEEP(ibal_mr_waiter_create(pool, on_available, call));

	ASSERT(ibal_mr_get_or_call(waiter, 0, 1), NULL);
	return waiter;
}

static struct ibal_fast_reg_pool *pool_of(struct kunit *test, struct ibal_domain *domain, u32 size)
{
	struct ibal_fast_reg_attr attr = { size, size, .max_pages = 1 };

	return KEEP(ibal_fast_reg_pool_create(domain, &attr));
}

static void expect_ended(struct kunit *test, struct call *call)
{
	WAIT_FOR(&call->ended);
	EXPECT(call->result, 0);
}

static void expect_revocation(struct kunit *test, struct link *link, struct ibal_mr *set)
{
	struct ibal_mr_desc key = describe(test, set);

	expect_ended(test, revoke(test, set, NULL));
	EXPECT(link->stops, 1);
	expect_refused(test, IB_WR_RDMA_WRITE, key);
}

static void a_slow_stop_delays_no_other_revocation(struct kunit *test)
{
	struct link *link = set_up_link(test, NULL);
	struct ibal_mr *set = expose(test, link);
	struct call *slow = revoke(test, expose(test, link_with(test, fall_asleep)), NULL);

	WAIT_ASLEEP(1);
	expect_revocation(test, link, set);
	KUNIT_EXPECT_FALSE(test, completion_done(&slow->ended));
	wake_sleepers();
	expect_ended(test, slow);
}

static void a_slow_done_delays_no_other_revocation(struct kunit *test)
{
	struct link *link = set_up_link(test, NULL);

	revoke(test, expose(test, rig_link(test)), fall_asleep);
	WAIT_ASLEEP(1);
	expect_revocation(test, link, expose(test, link));
}

static void a_slow_waiter_delays_no_other(struct kunit *test)
{
	struct ibal_fast_reg_pool *pool = set_up(test, NULL);
	struct ibal_mr *all = ibal_mr_get_many(pool, 0, POOL_MRS);
	struct call *slow = new_call(test, fall_asleep), *quick = new_call(test, NULL);
	struct ibal_mr_waiter *first = ask(test, pool, slow), *second = ask(test, pool, quick);

	EXPECT(ibal_mr_put(all), 0);
	WAIT_ASLEEP(1);
	expect_ended(test, quick);

	/* A waiter's own callbacks do not overlap: the later request passes this one. */
	WAIT_UNTIL(pool_info(test).out == 1);
	all = ibal_mr_get_many(pool, 0, POOL_MRS - 1);
	ASSERT(ibal_mr_get_or_call(first, 0, 1), NULL);
	ASSERT(ibal_mr_get_or_call(second, 0, 1), NULL);
	EXPECT(ibal_mr_put(all), 0);
	expect_ended(test, quick);
	EXPECT(ibal_destroy(second), 0);
	EXPECT(atomic_read(&sleepers.asleep), 1);
	wake_sleepers();
	expect_ended(test, slow);
	expect_ended(test, slow);
}

static void count_and_wake(void *asleep)
{
	*(int *)asleep = atomic_read(&sleepers.asleep);
	wake_sleepers();
}

/* The second request gets its ENODEV from the destroy, but not while the first callback runs. */
static void a_waiter_s_last_callback_overlaps_no_other(struct kunit *test)
{
	struct ibal_fast_reg_pool *pool = set_up(test, NULL);
	struct ibal_mr *one = ibal_mr_get(pool, 0);
	struct ibal_mr *rest = ibal_mr_get_many(pool, 0, POOL_MRS - 1);
	struct call *slow = new_call(test, fall_asleep);
	struct ibal_mr_waiter *waiter = ask(test, pool, slow);
	struct work_struct *waker;
	int asleep;

	EXPECT(ibal_mr_put(one), 0);
	WAIT_ASLEEP(1);
	ASSERT(ibal_mr_get_or_call(waiter, 0, 2), NULL);
	waker = rig_when_asleep(test, count_and_wake, &asleep);
	EXPECT(ibal_destroy(waiter), 0);
	flush_work(waker);
	EXPECT(asleep, 1);
	EXPECT(slow->result, -ENODEV);
	EXPECT(ibal_mr_put(rest), 0);
}

/* What a connection needs of ibal's threads: growth, a waiter's answer, revocation and teardown. */
static void expect_service(struct kunit *test, struct ibal_fast_reg_pool *growing,
			   struct link *link, struct ibal_mr *set)
{
	struct call *answer = new_call(test, NULL), *released = watch(test, link->queue, NULL);

	ask(test, growing, answer);
	expect_ended(test, answer);
	expect_revocation(test, link, set);
	EXPECT(ibal_destroy_async(link->queue), 0);
	expect_ended(test, released);
}

static struct ibal_fast_reg_pool *growing_pool(struct kunit *test, struct ibal_mr **only)
{
	struct ibal_fast_reg_attr attr = { .min = 1, .max = 2, .max_pages = 1 };
	struct ibal_fast_reg_pool *pool = KEEP(ibal_fast_reg_pool_create(rig.domain, &attr));

	*only = ibal_mr_get(pool, 0);
	return pool;
}

/* Has @count callbacks of each lane fall asleep, as far as there are threads. */
static void crowd_in(struct kunit *test, struct ibal_domain *domain, int count)
{
	struct ibal_fast_reg_pool *pool = pool_of(test, domain, count);
	struct ibal_mr *all = ibal_mr_get_many(pool, 0, count);
	struct ibal_domain *usual = rig.domain;

	rig.domain = domain;
	for (int i = 0; i < count; i++) {
		ask(test, pool, new_call(test, fall_asleep));
		ibal_destroy_async(link_with(test, fall_asleep)->queue);
	}
	rig.domain = usual;
	EXPECT(ibal_mr_put(all), 0);
}

static void a_crowd_of_sleepers_delays_nothing(struct kunit *test)
{
	struct link *link = set_up_link(test, NULL);
	struct ibal_mr *only;

	crowd_in(test, rig.domain, CROWD);
	WAIT_ASLEEP(2 * CROWD);
	expect_service(test, growing_pool(test, &only), link, expose(test, link));
	EXPECT(ibal_mr_put(only), 0);
}

static int teardown_threads(void)
{
	struct task_struct *task;
	int count = 0;

	guard(rcu)();
	for_each_process(task)
		count += !!str_has_prefix(task->comm, "ibal_teardown/");
	return count;
}

static void there_is_no_ceiling(struct kunit *test)
{
	struct call *released;

	rig_open(test, MOCK_BOUNCE);
	for (int i = 0; i < WQ_MAX_ACTIVE; i++) {
		struct ibal_domain *domain = ibal_domain_lend(rig.device, rig.pd);

		ASSERT(ibal_when_released(domain, fall_asleep, NULL), 0);
		ibal_put(domain);
	}
	WAIT_ASLEEP(WQ_MAX_ACTIVE);
	released = watch(test, rig.domain, NULL);
	EXPECT(ibal_destroy_async(rig.domain), 0);
	expect_ended(test, released);

	KUNIT_EXPECT_GT(test, teardown_threads(), WQ_MAX_ACTIVE);
	wake_sleepers();
	WAIT_UNTIL(teardown_threads() < CROWD);
}

static int no_thread(void *unused)
{
	return 0;
}

static struct task_struct *thread_maker;

/* The script has every allocation fail in a task that is marked. */
static void mark_thread_maker(bool fails)
{
#ifdef CONFIG_FAULT_INJECTION
	WRITE_ONCE(thread_maker->make_it_fail, fails);
#endif
}

static void on_deadline(struct timer_list *timer)
{
	mark_thread_maker(false);
}

/* KUnit needs a new thread to clean up after a case that has failed. */
static DEFINE_TIMER(deadline, on_deadline);

/* Returns whether they were still forbidden. */
static bool allow_new_threads(void)
{
	mark_thread_maker(false);
	return timer_delete_sync(&deadline);
}

static void forbid_new_threads(struct kunit *test)
{
	struct task_struct *thread;

	/* A case is a kernel thread, and so a child of the task that makes them all. */
	thread_maker = rcu_dereference_protected(current->real_parent, true);
	mod_timer(&deadline, jiffies + TIME_LIMIT / 2);
	mark_thread_maker(true);
	thread = kthread_create(no_thread, NULL, "ibal test");
	if (IS_ERR(thread))
		return;
	kthread_stop(thread);
	allow_new_threads();
	kunit_skip(test, "needs failslab");
}

static void without_memory_each_client_has_its_threads(struct kunit *test)
{
	struct ibal_client_attr attr = { .name = "other" };
	struct link *link = set_up_link(test, NULL);
	struct ibal_device *device;
	struct ibal_mr *only;

	other = ibal_client_open(&attr);
	device = KEEP(ibal_device_get(other, rig.ib_device));
	forbid_new_threads(test);
	crowd_in(test, KEEP(ibal_domain_lend(device, rig.pd)), 4);
	WAIT_UNTIL(atomic_read(&sleepers.asleep) >= 2);
	expect_service(test, growing_pool(test, &only), link, expose(test, link));
	KUNIT_EXPECT_TRUE(test, allow_new_threads());
	EXPECT(ibal_mr_put(only), 0);
}

/* The slow queue is the newest, so its turn comes first. */
static void a_domain_stops_and_revokes_around_a_slow_stop(struct kunit *test)
{
	struct link *link = set_up_link(test, NULL), *slow = link_with(test, fall_asleep);
	struct ibal_mr *sets[] = { expose(test, link), expose(test, slow) };
	struct call *queue = watch(test, link->queue, NULL), *pool = watch(test, the_pool, NULL);

	EXPECT(ibal_destroy_async(rig.domain), 0);
	WAIT_ASLEEP(1);
	expect_ended(test, queue);
	EXPECT(link->stops, 1);
	/* The MR that the slow queue may still name stays, and so does its pool. */
	WAIT_UNTIL(mock_mrs() == 1);
	KUNIT_EXPECT_FALSE(test, completion_done(&pool->ended));
	wake_sleepers();
	expect_ended(test, pool);
	for (int i = 0; i < ARRAY_SIZE(sets); i++)
		EXPECT(ibal_mr_put(sets[i]), 0);
}

/* Whichever queue the pool finds first sleeps, and so does the next. */
static void a_pool_revokes_around_slow_stops(struct kunit *test)
{
	struct link *link = set_up_link(test, NULL);
	struct ibal_mr *sets[] = {
		expose(test, link_with(test, fall_asleep)),
		expose(test, link),
		expose(test, link_with(test, fall_asleep)),
	};
	struct ibal_mr_desc key = describe(test, sets[1]);

	EXPECT(ibal_destroy_async(the_pool), 0);
	WAIT_ASLEEP(2);
	WAIT_UNTIL(mock_mrs() == 2);
	expect_refused(test, IB_WR_RDMA_WRITE, key);
	wake_sleepers();
	EXPECT(ibal_destroy(the_pool), 0);
	for (int i = 0; i < ARRAY_SIZE(sets); i++)
		EXPECT(ibal_mr_put(sets[i]), 0);
}

/* The SGE may be on any lent queue. The quick one comes after a slow one in either order. */
static void a_pool_key_stops_queues_around_slow_stops(struct kunit *test)
{
	struct ibal_mad_pool *pool;
	struct ibal_pool_key *key;
	struct call *released;
	struct ibal_mad *mad;
	struct link *link;
	struct ib_sge sge;

	rig_open(test, MOCK_BOUNCE);
	link_with(test, fall_asleep);
	link = rig_link(test);
	link_with(test, fall_asleep);
	pool = KEEP(ibal_mad_pool_create(rig.client, NULL));
	key = KEEP(ibal_pool_key_create(pool, rig.domain));
	mad = ibal_mad_get_wait(key, TIME_LIMIT_MS);
	ASSERT(ibal_mad_send_sge(mad, &sge), 0);
	released = watch(test, key, NULL);

	EXPECT(ibal_destroy_async(key), 0);
	WAIT_ASLEEP(2);
	WAIT_UNTIL(READ_ONCE(link->stops) == 1);
	KUNIT_EXPECT_FALSE(test, completion_done(&released->ended));
	wake_sleepers();
	expect_ended(test, released);
	ibal_mad_put(mad);
}

static void a_pool_revokes_around_a_slow_waiter(struct kunit *test)
{
	struct link *link = set_up_link(test, NULL);
	struct ibal_mr *set = expose(test, link);
	struct ibal_mr *rest = ibal_mr_get_many(the_pool, 0, POOL_MRS - 1);
	struct ibal_mr_desc key = describe(test, set);

	ask(test, the_pool, new_call(test, fall_asleep));
	EXPECT(ibal_mr_put(rest), 0);
	WAIT_ASLEEP(1);
	EXPECT(ibal_destroy_async(the_pool), 0);
	WAIT_UNTIL(mock_mrs() == 0);
	expect_refused(test, IB_WR_RDMA_WRITE, key);
	wake_sleepers();
	EXPECT(ibal_destroy(the_pool), 0);
	EXPECT(ibal_mr_put(set), 0);
}

/* The callbacks of one mapping's release sleep, while another mapping is leased. */
static void an_fmr_pool_revokes_around_slow_callbacks(struct kunit *test)
{
	struct ibal_fmr_pool_attr attr = {
		.fmr = { .max_pages = 1, .access = PEER_MAY_WRITE },
		.size = 2, .min = 2, .flushed = fall_asleep,
	};
	struct call *slow = new_call(test, fall_asleep);
	struct ibal_fmr_mapping released, leased;
	struct ibal_fmr_pool *pool;
	u64 page;

	rig_open(test, MOCK_BOUNCE);
	pool = KEEP(ibal_fmr_pool_create(rig.domain, &attr));
	page = rig_map_page(test, 0);
	ASSERT(ibal_fmr_pool_map(pool, &page, 1, 0, &released), 0);
	ASSERT(ibal_fmr_pool_map(pool, &page, 1, 0, &leased), 0);
	ASSERT(ibal_fmr_pool_release_async(pool, &released, on_revoked, slow), 0);
	WAIT_ASLEEP(2);
	EXPECT(ibal_destroy_async(pool), 0);
	WAIT_UNTIL(mock_mrs() == 0);
	wake_sleepers();
	expect_ended(test, slow);
	EXPECT(ibal_fmr_pool_release(pool, &leased), 0);
}

static void a_domain_releases_around_a_slow_notice(struct kunit *test)
{
	struct call *older = watch(test, set_up(test, NULL), NULL);
	struct call *domain = watch(test, rig.domain, NULL);

	watch(test, pool_of(test, rig.domain, 1), fall_asleep);
	EXPECT(ibal_destroy_async(rig.domain), 0);
	WAIT_ASLEEP(1);
	expect_ended(test, older);
	KUNIT_EXPECT_FALSE(test, completion_done(&domain->ended));
}

static void callbacks_may_flush_ordinary_work(struct kunit *test)
{
	struct ibal_fast_reg_pool *pool = set_up(test, NULL);
	struct ibal_mr *all = ibal_mr_get_many(pool, 0, POOL_MRS);
	struct link *link = link_with(test, flush_ordinary_work);

	ask(test, pool, new_call(test, flush_ordinary_work));
	EXPECT(ibal_mr_put(all), 0);
	revoke(test, expose(test, link_with(test, flush_ordinary_work)), flush_ordinary_work);
	watch(test, link->queue, flush_ordinary_work);
	EXPECT(ibal_destroy_async(link->queue), 0);
	WAIT_UNTIL(atomic_read(&sleepers.flushed) == 5);
	EXPECT(atomic_read(&sleepers.forbidden), 0);
}

static void fmr_callbacks_may_flush_ordinary_work(struct kunit *test)
{
	struct call *done = new_call(test, flush_ordinary_work);
	struct call *flushed = new_call(test, flush_ordinary_work);
	struct ibal_fmr_pool_attr attr = {
		.fmr = { .max_pages = 1, .access = PEER_MAY_WRITE },
		.size = 1, .flushed = on_released, .context = flushed,
	};
	struct ibal_fmr_mapping *mapping = rig_zalloc(test, sizeof(*mapping));
	struct ibal_fmr_pool *pool;
	struct ibal_fmr *fmr;
	u64 page;

	rig_open(test, MOCK_BOUNCE);
	page = rig_map_page(test, 0);
	fmr = KEEP(ibal_fmr_create(rig.domain, &attr.fmr));
	ASSERT(ibal_fmr_map_async(fmr, &page, 1, 0, mapping, on_revoked, done), 0);
	expect_ended(test, done);
	ASSERT(ibal_fmr_unmap_async(fmr, on_revoked, done), 0);
	expect_ended(test, done);

	pool = KEEP(ibal_fmr_pool_create(rig.domain, &attr));
	ASSERT(ibal_fmr_pool_map_async(pool, &page, 1, 0, mapping, on_revoked, done), 0);
	expect_ended(test, done);
	ASSERT(ibal_fmr_pool_release_async(pool, mapping, on_revoked, done), 0);
	expect_ended(test, done);
	expect_ended(test, flushed);
	EXPECT(atomic_read(&sleepers.forbidden), 0);
}

static void a_lease_s_callback_may_flush_ordinary_work(struct kunit *test)
{
	struct call *done = new_call(test, flush_ordinary_work);
	struct ibal_cache_owner *owner;
	struct ibal_cache *cache;
	struct ibal_lease lease;

	rig_open(test, MOCK_IOMMU);
	cache = KEEP(ibal_cache_create(rig.domain, NULL));
	owner = KEEP(ibal_cache_owner_create(cache));
	ASSERT(ibal_lease_get(owner, IBAL_SPACE_KERNEL, (unsigned long)rig.memory, PAGE_SIZE,
			      PEER_MAY_READ, &lease), 0);
	ASSERT(ibal_lease_release_async(owner, &lease, on_revoked, done), 0);
	expect_ended(test, done);
	EXPECT(atomic_read(&sleepers.forbidden), 0);
}

static void tear_down(struct kunit *test)
{
	wake_sleepers();
	ibal_client_close(no_free_ptr(other));
	rig_exit(test);
}

static struct kunit_case cases[] = {
	KUNIT_CASE(without_memory_each_client_has_its_threads),
	KUNIT_CASE(a_slow_stop_delays_no_other_revocation),
	KUNIT_CASE(a_slow_done_delays_no_other_revocation),
	KUNIT_CASE(a_slow_waiter_delays_no_other),
	KUNIT_CASE(a_waiter_s_last_callback_overlaps_no_other),
	KUNIT_CASE(a_domain_stops_and_revokes_around_a_slow_stop),
	KUNIT_CASE(a_pool_revokes_around_slow_stops),
	KUNIT_CASE(a_pool_key_stops_queues_around_slow_stops),
	KUNIT_CASE(a_pool_revokes_around_a_slow_waiter),
	KUNIT_CASE(an_fmr_pool_revokes_around_slow_callbacks),
	KUNIT_CASE(a_domain_releases_around_a_slow_notice),
	KUNIT_CASE(callbacks_may_flush_ordinary_work),
	KUNIT_CASE(fmr_callbacks_may_flush_ordinary_work),
	KUNIT_CASE(a_lease_s_callback_may_flush_ordinary_work),
	KUNIT_CASE_SLOW(a_crowd_of_sleepers_delays_nothing),
	KUNIT_CASE_SLOW(there_is_no_ceiling),
	{}
};

static struct kunit_suite suite = {
	.name = "ibal_slow_connection", .init = sleepers_init, .exit = tear_down,
	.test_cases = cases,
};

kunit_test_suite(suite);

MODULE_DESCRIPTION("Tests that a slow callback holds up no neighbour");
MODULE_LICENSE("GPL");
