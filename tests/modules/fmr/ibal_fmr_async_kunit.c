// SPDX-License-Identifier: GPL-2.0
/* FMRs from C: releases that kill the key, the calls with a callback, and the QP behind them. */

#include "fixture.h"

#define BAD_IOVA (3 * IOVA)

/* One call with a callback, on an FMR or else on a pool. */
struct call {
	struct ibal_fmr *fmr;
	struct ibal_fmr_pool *pool;
	u64 iova;
	struct ibal_fmr_mapping mapping;
	int started, result, calls;
	bool in_task;
	struct completion done;
	/* If set, the callback sleeps for it. */
	struct completion *hold;
};

static struct call *new_call(struct kunit *test, struct ibal_fmr *fmr, struct ibal_fmr_pool *pool)
{
	struct call *call = rig_zalloc(test, sizeof(*call));

	*call = (struct call){ .fmr = fmr, .pool = pool, .iova = IOVA };
	init_completion(&call->done);
	return call;
}

static void call_done(void *context, int err)
{
	struct call *call = context;
	struct completion *hold = call->hold;

	call->result = err;
	call->in_task = in_task();
	call->calls++;
	complete(&call->done);
	if (hold)
		wait_for_completion_timeout(hold, 2 * TIME_LIMIT);
}

static void start_map(void *context)
{
	struct call *call = context;
	/* The list is gone when the call returns. */
	u64 page = dma_pages[5];

	if (call->fmr)
		call->started = ibal_fmr_map_async(call->fmr, &page, 1, call->iova, &call->mapping,
						   call_done, call);
	else
		call->started = ibal_fmr_pool_map_async(call->pool, &page, 1, call->iova,
							&call->mapping, call_done, call);
}

static void start_unmap(void *context)
{
	struct call *call = context;

	if (call->fmr)
		call->started = ibal_fmr_unmap_async(call->fmr, call_done, call);
	else
		call->started = ibal_fmr_pool_release_async(call->pool, &call->mapping, call_done,
							    call);
}

static int result_of(struct kunit *test, struct call *call)
{
	ASSERT(call->started, 0);
	WAIT_FOR(&call->done);
	return call->result;
}

static int in_interrupt_until_done(struct kunit *test, void (*start)(void *), struct call *call)
{
	rig_in_hardirq(test, start, call);
	return result_of(test, call);
}

static struct ibal_fmr_pool *make_pool(struct kunit *test, struct ibal_fmr_pool_attr attr)
{
	attr.fmr.access = ALL_RIGHTS;
	attr.min = 1;
	return KEEP(ibal_fmr_pool_create(rig.domain, &attr));
}

#define POOL(...) make_pool(test, (struct ibal_fmr_pool_attr){ __VA_ARGS__ })

static struct call *mapped(struct kunit *test, struct ibal_fmr_pool *pool)
{
	struct call *call = new_call(test, NULL, pool);

	ASSERT(ibal_fmr_pool_map(pool, dma_pages, 1, IOVA, &call->mapping), 0);
	return call;
}

static void a_release_shuts_the_peer_out(struct kunit *test)
{
	struct ibal_fmr_pool *pool = POOL(.flushed = rig_called);
	struct call *first = mapped(test, pool), *second = mapped(test, pool);
	struct ibal_fmr_mapping copy = first->mapping;

	EXPECT_ALIVE(first->mapping);
	EXPECT(ibal_fmr_pool_release(pool, &first->mapping), 0);
	EXPECT_DEAD(first->mapping);
	WAIT_FOR(&rig.called);
	EXPECT(ibal_fmr_pool_release(pool, &first->mapping), -EINVAL);
	EXPECT(ibal_fmr_pool_release(pool, &copy), -EINVAL);
	EXPECT(ibal_fmr_pool_release_async(pool, &copy, call_done, first), -EINVAL);

	EXPECT(ibal_fmr_pool_release_async(pool, &second->mapping, NULL, NULL), -EINVAL);
	EXPECT_ALIVE(second->mapping);
	EXPECT(in_interrupt_until_done(test, start_unmap, second), 0);
	EXPECT(second->in_task, true);
	EXPECT_DEAD(second->mapping);
	EXPECT(ibal_try_destroy(pool), 0);
	EXPECT(first->calls, 0);
	EXPECT(second->calls, 1);
}

static void release_now(void *context)
{
	struct call *call = context;

	call->result = ibal_fmr_pool_release(call->pool, &call->mapping);
}

static void only_local_keys_and_those_who_ask_are_lazy(struct kunit *test)
{
	struct ibal_fmr_pool_attr local = { .fmr.access = IB_ACCESS_LOCAL_WRITE, .min = 1 };
	struct ibal_fmr_pool *pools[] = {
		POOL(.cache = true), POOL(.dirty_watermark = 9), POOL(.max_age_ms = LONGEST_AGE_MS),
		KEEP(ibal_fmr_pool_create(rig.domain, &local)),
	};

	/* A lazy release is over when the call returns, even in an interrupt. */
	for (int i = 0; i < ARRAY_SIZE(pools); i++) {
		struct call *plain = mapped(test, pools[i]), *called = mapped(test, pools[i]);

		rig_in_hardirq(test, release_now, plain);
		EXPECT(plain->result, 0);
		EXPECT(in_interrupt_until_done(test, start_unmap, called), 0);
		EXPECT(called->in_task, false);
		if (i == 2)
			EXPECT_ALIVE(called->mapping);
	}
}

static void a_release_needs_neither_memory_nor_a_working_qp(struct kunit *test)
{
	struct ibal_fmr_pool *pool = POOL();
	struct call *first = mapped(test, pool), *second = mapped(test, pool);

	WRITE_ONCE(ibal_mock.no_new_mrs, true);
	atomic_set(&ibal_mock.fail_send_wr, 1);
	EXPECT(ibal_fmr_pool_release(pool, &first->mapping), 0);
	EXPECT_DEAD(first->mapping);
	atomic_set(&ibal_mock.fail_create_qp, 1);
	EXPECT(in_interrupt_until_done(test, start_unmap, second), 0);
	EXPECT_DEAD(second->mapping);
	EXPECT(mock_mrs(), 0);
	EXPECT(in_interrupt_until_done(test, start_map, first), -ENOMEM);
	WRITE_ONCE(ibal_mock.no_new_mrs, false);
	EXPECT(in_interrupt_until_done(test, start_map, first), 0);
	EXPECT_ALIVE(first->mapping);
}

/* The third mapping needs a new MR. */
static void an_fmr_maps_and_unmaps_from_an_interrupt(struct kunit *test)
{
	struct ibal_fmr_attr attr = { .access = ALL_RIGHTS, .max_maps = 2 };
	struct call *call = new_call(test, KEEP(ibal_fmr_create(rig.domain, &attr)), NULL);
	struct ibal_fmr_mapping old;

	for (int i = 0; i < 3; i++) {
		old = call->mapping;
		ASSERT(in_interrupt_until_done(test, start_map, call), 0);
		EXPECT(call->in_task, true);
		if (i)
			EXPECT_DEAD(old);
		EXPECT_ALIVE(call->mapping);
		KUNIT_EXPECT_NULL(test, memchr_inv(rig.peer, 5, PAGE_SIZE));
	}
	EXPECT(ibal_fmr_map_async(call->fmr, dma_pages, 1, 1, &old, call_done, call), -EINVAL);
	EXPECT(ibal_fmr_map_async(call->fmr, dma_pages, 1, 0, NULL, call_done, call), -EINVAL);
	EXPECT(ibal_fmr_map_async(call->fmr, dma_pages, 1, 0, &old, NULL, call), -EINVAL);
	EXPECT_ALIVE(call->mapping);
	EXPECT(in_interrupt_until_done(test, start_unmap, call), 0);
	EXPECT_DEAD(call->mapping);
	EXPECT(ibal_fmr_unmap_async(call->fmr, call_done, call), -EINVAL);
	EXPECT(ibal_destroy(call->fmr), 0);
	EXPECT(ibal_fmr_map_async(call->fmr, dma_pages, 1, 0, &old, call_done, call), -ENODEV);
	EXPECT(call->calls, 4);
}

/* The MR still has the last mapping's pages and length, which must not pass for this one's. */
static void a_driver_that_maps_nothing_fails_the_mapping(struct kunit *test)
{
	struct call *call = new_call(test, make_fmr(test), NULL);

	ASSERT(ibal_fmr_map(call->fmr, dma_pages, 1, IOVA, &call->mapping), 0);
	atomic_set(&ibal_mock.fail_map_mr_silently, 1);
	EXPECT(ibal_fmr_map(call->fmr, &dma_pages[1], 1, IOVA, &call->mapping), -ENOMEM);
	atomic_set(&ibal_mock.fail_map_mr_silently, 1);
	EXPECT(in_interrupt_until_done(test, start_map, call), -ENOMEM);
	EXPECT(ibal_mock_open_keys(NULL, 0), 0);
}

static void invalidate_elsewhere(struct kunit *test, const struct ibal_fmr_mapping *mapping)
{
	struct ib_send_wr wr = { .opcode = IB_WR_LOCAL_INV, .ex.invalidate_rkey = mapping->rkey };

	ASSERT(link_run(rig_link(test), &wr, &wr), 0);
	EXPECT_DEAD(*mapping);
}

/* ibal does not see that, as it would not see a peer's send with invalidate. */
static void somebody_else_may_invalidate_a_key(struct kunit *test)
{
	struct call *call = mapped(test, POOL(.size = 1));

	invalidate_elsewhere(test, &call->mapping);
	EXPECT(ibal_fmr_pool_release(call->pool, &call->mapping), 0);
	call = mapped(test, call->pool);
	EXPECT_ALIVE(call->mapping);
}

static void start_maps(void *calls)
{
	for (struct call **call = calls; *call; call++)
		start_map(*call);
}

static void a_pool_grows_and_reuses_from_an_interrupt(struct kunit *test)
{
	struct ibal_fmr_pool *pool = POOL(.size = 3, .cache = true, .dirty_watermark = 9,
					  .max_age_ms = LONGEST_AGE_MS);
	struct call *calls[5] = {}, *hit = new_call(test, NULL, pool);

	for (int i = 0; i < 4; i++) {
		calls[i] = new_call(test, NULL, pool);
		calls[i]->iova += i * SZ_1M;
	}
	rig_in_hardirq(test, start_maps, calls);
	EXPECT(calls[3]->started, -EAGAIN);
	for (int i = 0; i < 3; i++) {
		ASSERT(result_of(test, calls[i]), 0);
		EXPECT_ALIVE(calls[i]->mapping);
	}
	EXPECT(in_interrupt_until_done(test, start_map, hit), 0);
	EXPECT(hit->mapping.rkey, calls[0]->mapping.rkey);

	EXPECT(ibal_fmr_pool_release(pool, &calls[1]->mapping), 0);
	EXPECT(in_interrupt_until_done(test, start_map, calls[3]), 0);
	EXPECT_DEAD(calls[1]->mapping);
	EXPECT_ALIVE(calls[3]->mapping);
	EXPECT(calls[3]->calls, 1);
}

static void start_maps_and_unmap(void *context)
{
	struct call **calls = context;

	start_maps(calls + 1);
	start_unmap(calls[0]);
}

/* The mock fails the QP within the first post, so it flushes those that follow. */
static void a_bad_request_fails_alone(struct kunit *test)
{
	struct call *calls[6] = { mapped(test, POOL()) };

	for (int i = 1; i < 5; i++)
		calls[i] = new_call(test, make_fmr(test), NULL);
	calls[1]->iova = BAD_IOVA;
	calls[3]->iova = BAD_IOVA;
	WRITE_ONCE(ibal_mock.bad_iova, BAD_IOVA);
	rig_in_hardirq(test, start_maps_and_unmap, calls);
	for (int i = 0; i < 5; i++)
		EXPECT(result_of(test, calls[i]), i % 2 ? -EIO : 0);
	EXPECT_DEAD(calls[0]->mapping);
	EXPECT_ALIVE(calls[2]->mapping);
	EXPECT_ALIVE(calls[4]->mapping);
	EXPECT(ibal_fmr_map(calls[1]->fmr, dma_pages, 1, BAD_IOVA, &calls[1]->mapping), -EIO);
	EXPECT(ibal_fmr_map(calls[1]->fmr, dma_pages, 1, IOVA, &calls[1]->mapping), 0);
	EXPECT(mock_mrs(), 5);
}

static void a_lost_request_holds_up_no_other_and_ends_with_the_domain(struct kunit *test)
{
	struct call *lost = new_call(test, make_fmr(test), NULL);
	struct call *other = new_call(test, make_fmr(test), NULL);

	atomic_set(&ibal_mock.lose_send_wr, 1);
	start_map(lost);
	EXPECT(in_interrupt_until_done(test, start_map, other), 0);
	EXPECT(ibal_fmr_unmap(lost->fmr), -EBUSY);
	EXPECT(ibal_try_destroy(lost->fmr), -EBUSY);
	EXPECT(lost->calls, 0);
	rig_shorten(test, &ibal_timeouts.flush);
	EXPECT(ibal_destroy(rig.domain), 0);
	EXPECT(lost->calls, 1);
	EXPECT(result_of(test, lost), -ENODEV);
}

static void lost_requests_time_out(struct kunit *test)
{
	struct call *unmap = mapped(test, POOL()), *map = new_call(test, make_fmr(test), NULL);

	rig_shorten(test, &ibal_timeouts.flush);
	atomic_set(&ibal_mock.lose_send_wr, 1);
	start_map(map);
	atomic_set(&ibal_mock.lose_send_wr, 1);
	start_unmap(unmap);
	rig_shorten(test, &ibal_timeouts.registration);
	EXPECT(result_of(test, map), -EIO);
	EXPECT(result_of(test, unmap), 0);
	EXPECT_DEAD(unmap->mapping);
	rig_hold_timeout(&ibal_timeouts.registration);
	EXPECT(in_interrupt_until_done(test, start_map, map), 0);
}

static struct completion held;

static int run_when_let_go(void *link, struct ib_send_wr *first, struct ib_send_wr *last)
{
	rig_called(NULL);
	wait_for_completion_timeout(&held, 2 * TIME_LIMIT);
	return link_run(link, first, last);
}

static void a_sleeping_run_or_callback_holds_up_nobody_else(struct kunit *test)
{
	struct link *link = rig_link(test);
	struct ibal_fmr_pool *lent = POOL(.fmr.via = { link->queue, run_when_let_go, link });
	struct ibal_fmr_pool *pool = POOL();
	struct call *in_run = new_call(test, NULL, lent), *in_done = new_call(test, NULL, pool);
	struct call *other = new_call(test, NULL, pool);

	init_completion(&held);
	rig_in_hardirq(test, start_map, in_run);
	WAIT_FOR(&rig.called);
	in_done->hold = &held;
	EXPECT(in_interrupt_until_done(test, start_map, in_done), 0);

	EXPECT(in_interrupt_until_done(test, start_map, other), 0);
	EXPECT(in_interrupt_until_done(test, start_unmap, other), 0);
	EXPECT(ibal_fmr_pool_release(pool, &in_done->mapping), 0);
	EXPECT(in_run->calls, 0);
	complete_all(&held);
	EXPECT(result_of(test, in_run), 0);
	EXPECT_ALIVE(in_run->mapping);
	EXPECT(in_interrupt_until_done(test, start_unmap, in_run), 0);
	EXPECT_DEAD(in_run->mapping);
}

static void map_again(void *context)
{
	struct call *call = context;

	if (call->started == -EAGAIN)
		start_map(call);
}

static void flushed_tells_when_a_refused_map_can_succeed(struct kunit *test)
{
	struct link *link = rig_link(test);
	struct call *refused = new_call(test, NULL, NULL), *first;

	refused->pool = POOL(.fmr.via = { link->queue, run_when_let_go, link }, .size = 1,
			     .flushed = map_again, .context = refused);
	/* The registration passes, and the invalidation is held. */
	init_completion(&held);
	complete(&held);
	first = mapped(test, refused->pool);
	rig_in_hardirq(test, start_unmap, first);
	rig_in_hardirq(test, start_map, refused);
	EXPECT(refused->started, -EAGAIN);
	complete_all(&held);
	EXPECT(result_of(test, first), 0);
	WAIT_FOR(&refused->done);
	EXPECT(refused->result, 0);
	EXPECT_ALIVE(refused->mapping);
}

/* As a ULP does that ends its I/O when its queue is stopped. */
static void release_on_stop(void *context)
{
	struct call **calls = context;

	release_now(calls[0]);
	calls[0]->started = peer_reads(&calls[0]->mapping);
	start_unmap(calls[1]);
	wait_for_completion_timeout(&calls[1]->done, TIME_LIMIT);
	calls[1]->started = peer_reads(&calls[1]->mapping);
}

static void a_release_works_during_and_after_a_teardown(struct kunit *test)
{
	struct ibal_fmr_pool *pool = POOL();
	struct call *calls[4];
	struct ibal_queue_attr loan = {
		.qp = rig_qp(test, IB_QPT_RC), .stop = release_on_stop, .context = calls,
	};

	for (int i = 0; i < 4; i++)
		calls[i] = mapped(test, pool);
	KEEP(ibal_queue_lend(rig.domain, &loan));
	EXPECT(ibal_destroy(rig.domain), 0);
	EXPECT(calls[1]->calls, 1);
	for (int i = 0; i < 2; i++) {
		EXPECT(calls[i]->result, 0);
		EXPECT(calls[i]->started, IB_WC_REM_ACCESS_ERR);
	}
	EXPECT_DEAD(calls[2]->mapping);
	EXPECT(ibal_fmr_pool_release(pool, &calls[2]->mapping), 0);
	EXPECT(in_interrupt_until_done(test, start_unmap, calls[3]), 0);
}

static void a_key_that_outlives_its_teardown_is_reported(struct kunit *test)
{
	struct call *call = mapped(test, POOL());
	struct ibal_fmr *fmr = make_fmr(test);
	struct ibal_fmr_mapping mapping;

	ibal_mock_keep_next_mr();
	EXPECT(ibal_destroy(call->pool), 0);
	EXPECT_ALIVE(call->mapping);
	EXPECT(ibal_fmr_pool_release(call->pool, &call->mapping), -ENOTRECOVERABLE);
	EXPECT(ibal_fmr_pool_flush(call->pool), -ENOTRECOVERABLE);
	EXPECT(ibal_mock_free_kept_mr(), 0);

	ASSERT(ibal_fmr_map(fmr, dma_pages, 1, IOVA, &mapping), 0);
	ibal_mock_keep_next_mr();
	EXPECT(ibal_destroy(fmr), 0);
	EXPECT(ibal_fmr_unmap(fmr), -ENOTRECOVERABLE);
	EXPECT(ibal_mock_free_kept_mr(), 0);
}

static struct kunit_case cases[] = {
	ON_EACH_BUT_SIW(a_release_shuts_the_peer_out),
	KUNIT_CASE(only_local_keys_and_those_who_ask_are_lazy),
	KUNIT_CASE(a_release_needs_neither_memory_nor_a_working_qp),
	ON_EACH_BUT_SIW(an_fmr_maps_and_unmaps_from_an_interrupt),
	KUNIT_CASE(a_driver_that_maps_nothing_fails_the_mapping),
	ON_EACH_BUT_SIW(somebody_else_may_invalidate_a_key),
	ON_EACH_BUT_SIW(a_pool_grows_and_reuses_from_an_interrupt),
	KUNIT_CASE(a_bad_request_fails_alone),
	KUNIT_CASE(a_lost_request_holds_up_no_other_and_ends_with_the_domain),
	KUNIT_CASE(lost_requests_time_out),
	KUNIT_CASE(a_sleeping_run_or_callback_holds_up_nobody_else),
	KUNIT_CASE(flushed_tells_when_a_refused_map_can_succeed),
	KUNIT_CASE(a_release_works_during_and_after_a_teardown),
	KUNIT_CASE(a_key_that_outlives_its_teardown_is_reported),
	{}
};

RIG_SUITE("ibal_fmr_async", set_up, cases);

MODULE_DESCRIPTION("Tests of ibal's FMR releases and callbacks from C");
MODULE_LICENSE("GPL");
