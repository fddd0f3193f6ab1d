// SPDX-License-Identifier: GPL-2.0
/* Tests of MAD pools, keys and elements, through the C API. */

#include <linux/cpu.h>
#include <linux/sched/signal.h>

#include "common/rig.h"

/* Its PD is ibal's own, unlike that of the rig's domain. */
static struct ibal_domain *domain;

static int set_up(struct kunit *test)
{
	rig_open(test, UNDER_TEST);
	domain = KEEP(ibal_domain_create(rig.device));
	return 0;
}

static struct ibal_mad_pool *new_pool(struct kunit *test, u32 min, u32 max)
{
	struct ibal_mad_pool_attr attr = { .min = min, .max = max };

	return KEEP(ibal_mad_pool_create(rig.client, &attr));
}

static struct ibal_pool_key *new_key(struct kunit *test, struct ibal_mad_pool *pool)
{
	return KEEP(ibal_pool_key_create(pool, domain));
}

static struct ibal_mad *get(struct kunit *test, struct ibal_pool_key *key)
{
	struct ibal_mad *mad = ibal_mad_get_wait(key, TIME_LIMIT_MS);

	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, mad);
	return mad;
}

#define CYCLED 32

/* Gets all of a pool of CYCLED without waiting, and leaves them in this CPU's cache. */
static long cycle_all(void *key)
{
	struct ibal_mad *mads[CYCLED];
	long got = 0;

	for (int i = 0; i < CYCLED; i++) {
		mads[i] = ibal_mad_get(key);
		got += !IS_ERR(mads[i]);
	}
	for (int i = 0; i < CYCLED; i++)
		ibal_mad_put(mads[i]);
	return got;
}

static void an_offline_cpu_keeps_no_element(struct kunit *test)
{
	struct ibal_pool_key *key = new_key(test, new_pool(test, CYCLED, CYCLED));
	unsigned int cpu = cpumask_last(cpu_online_mask);

	if (!cpu || !cpu_is_hotpluggable(cpu))
		kunit_skip(test, "needs a second CPU that can go offline");
	/* Enough rounds for the pool to go back to its per-CPU caches. */
	for (int round = 0; round < 4; round++)
		EXPECT(work_on_cpu(cpu, cycle_all, key), CYCLED);
	ASSERT(remove_cpu(cpu), 0);
	EXPECT(cycle_all(key), CYCLED);
	ASSERT(add_cpu(cpu), 0);
	EXPECT(work_on_cpu(cpu, cycle_all, key), CYCLED);
}

static void a_fatal_signal_ends_a_wait(struct kunit *test)
{
	struct ibal_pool_key *key = new_key(test, new_pool(test, 1, 1));
	struct ibal_mad *only = get(test, key), *second;

	allow_signal(SIGKILL);
	send_sig(SIGKILL, current, 1);
	second = ibal_mad_get_wait(key, TIME_LIMIT_MS);
	flush_signals(current);
	disallow_signal(SIGKILL);
	EXPECT(second, -EINTR);
	ibal_mad_put(only);
	ibal_mad_put(get(test, key));
}

static void bad_input_is_refused(struct kunit *test)
{
	struct ibal_mad_pool_attr upside_down = { .min = 2, .max = 1 };
	struct ibal_mad_pool_attr endless = { .min = U32_MAX };
	struct ibal_mad_pool_attr huge = { .min = 1 << 24 };
	struct ibal_mad_pool *pool = new_pool(test, 1, 1);
	struct ibal_pool_key *key = new_key(test, pool);
	struct ibal_mad *mad = get(test, key);

	EXPECT(ibal_mad_pool_create(rig.client, &upside_down), -EINVAL);
	EXPECT(ibal_mad_pool_create(rig.client, &endless), -EINVAL);
	if (totalram_pages() < (SZ_16G >> PAGE_SHIFT))
		EXPECT(ibal_mad_pool_create(rig.client, &huge), -ENOMEM);
	EXPECT(ibal_pool_key_create(pool, NULL), -EINVAL);
	EXPECT(ibal_mad_get((void *)pool), -EINVAL);
	EXPECT(ibal_mad_send_sge(mad, NULL), -EINVAL);
	KUNIT_EXPECT_NULL(test, ibal_mad_data(ERR_PTR(-EAGAIN)));

	/* The pool's minimum keeps the element in memory, where the second put is caught. */
	ibal_mad_put(mad);
	ibal_mad_put(mad);
	mad = get(test, key);
	EXPECT(ibal_mad_get(key), -EAGAIN);
	ibal_mad_put(mad);
}

static void max_holds_across_keys(struct kunit *test)
{
	struct ibal_mad_pool *pool = new_pool(test, 3, 40);
	struct ibal_domain *alias = KEEP(ibal_domain_shared(rig.device));
	struct ibal_pool_key *keys[] = {
		new_key(test, pool),
		KEEP(ibal_pool_key_create(pool, alias)),
	};

	EXPECT(ibal_mad_pool_allocated(pool), 3);
	for (int turn = 0; turn < 4; turn++) {
		struct ibal_pool_key *key = keys[turn % 2], *other = keys[!(turn % 2)];
		struct ibal_mad *chain = get(test, key);

		for (int i = 1; i < 40; i++) {
			struct ibal_mad *mad = get(test, key);

			ASSERT(ibal_mad_chain(mad, chain), 0);
			chain = mad;
		}
		EXPECT(ibal_mad_get(other), -EAGAIN);
		EXPECT(ibal_mad_get_wait(key, 1), -ETIMEDOUT);
		EXPECT(ibal_pool_key_outstanding(key), 40);
		EXPECT(ibal_pool_key_outstanding(other), 0);
		ibal_mad_put(chain);
	}
	EXPECT(ibal_mad_pool_allocated(pool), 40);
	EXPECT(ibal_try_destroy(pool), -EBUSY);
	EXPECT(ibal_try_destroy(keys[0]), 0);
	EXPECT(ibal_try_destroy(keys[1]), 0);
	EXPECT(ibal_mad_pool_allocated(pool), 40);
	EXPECT(ibal_try_destroy(pool), 0);
}

static void elements_are_placed_and_blank(struct kunit *test)
{
	struct ibal_pool_key *key = new_key(test, new_pool(test, 1, 1));

	for (int turn = 0; turn < 2; turn++) {
		struct ibal_mad *mad = get(test, key);
		u8 *grh = (u8 *)ibal_mad_grh(mad);
		struct ib_sge send, recv;

		KUNIT_EXPECT_PTR_EQ(test, ibal_mad_data(mad), (void *)(grh + 40));
		KUNIT_EXPECT_TRUE(test, IS_ALIGNED((unsigned long)grh, 128));
		KUNIT_EXPECT_LE(test, offset_in_page(grh) + 296, PAGE_SIZE);
		KUNIT_EXPECT_NULL(test, memchr_inv(grh, 0, 296));
		KUNIT_EXPECT_NULL(test, ibal_mad_info_of(mad)->context);
		memset(grh, 0xff, 296);
		ibal_mad_info_of(mad)->context = test;

		EXPECT(ibal_mad_send_sge(mad, &send), 0);
		EXPECT(ibal_mad_complete(mad, NULL), 0);
		EXPECT(ibal_mad_recv_sge(mad, &recv), 0);
		EXPECT(send.addr, recv.addr + 40);
		EXPECT(send.length, 256);
		EXPECT(recv.length, 296);
		ibal_mad_put(mad);
	}
}

static void resizing_keeps_and_zeroes(struct kunit *test)
{
	struct ibal_mad *mad = get(test, new_key(test, new_pool(test, 1, 1)));
	static const size_t sizes[] = { 100, 256, 257, 5000, IBAL_MAD_MAX_SIZE, 300, 1, 256 };
	size_t old = 256;
	struct ib_sge sge;

	for (int i = 0; i < ARRAY_SIZE(sizes); old = sizes[i++]) {
		size_t size = sizes[i], kept = min(old, size);
		u8 *data;

		memset(ibal_mad_data(mad), i + 1, old);
		EXPECT(ibal_mad_resize(mad, 0), -EINVAL);
		EXPECT(ibal_mad_resize(mad, IBAL_MAD_MAX_SIZE + 1), -EMSGSIZE);
		EXPECT(ibal_mad_size(mad), old);
		ASSERT(ibal_mad_resize(mad, size), 0);
		data = ibal_mad_data(mad);
		KUNIT_EXPECT_NULL(test, memchr_inv(data, i + 1, kept));
		KUNIT_EXPECT_NULL(test, memchr_inv(data + kept, 0, max(size, 256UL) - kept));
		EXPECT(ibal_mad_send_sge(mad, &sge), size > 256 ? -EMSGSIZE : 0);
		ibal_mad_complete(mad, NULL);
	}
	ibal_mad_put(mad);
}

static void chains_cannot_tangle(struct kunit *test)
{
	struct ibal_pool_key *key = new_key(test, new_pool(test, 3, 3));
	struct ibal_mad *a = get(test, key), *b = get(test, key), *c = get(test, key);

	EXPECT(ibal_mad_chain(a, a), -EINVAL);
	ASSERT(ibal_mad_chain(a, b), 0);
	EXPECT(ibal_mad_chain(a, c), -EBUSY);
	EXPECT(ibal_mad_chain(c, b), -EBUSY);
	ASSERT(ibal_mad_chain(b, c), 0);
	EXPECT(ibal_mad_chain(c, a), -ELOOP);
	KUNIT_EXPECT_PTR_EQ(test, ibal_mad_next(b), c);
	ibal_mad_put(b);
	EXPECT(ibal_pool_key_outstanding(key), 3);
	KUNIT_EXPECT_PTR_EQ(test, ibal_mad_unchain(a), b);
	ibal_mad_put(b);
	EXPECT(ibal_pool_key_outstanding(key), 1);
	ibal_mad_put(a);
}

static void elements_hold_their_key(struct kunit *test)
{
	struct ibal_pool_key *key = ibal_pool_key_create(new_pool(test, 0, 0), domain);
	struct ibal_mad *mad = get(test, key);
	struct ib_sge sge;

	ASSERT(ibal_when_released(key, rig_called, NULL), 0);
	ibal_put(key);
	EXPECT(ibal_try_destroy(domain), -EBUSY);
	EXPECT(ibal_mad_send_sge(mad, &sge), 0);
	ibal_mad_put(mad);
	WAIT_FOR(&rig.called);
	EXPECT(ibal_try_destroy(domain), 0);
	ibal_destroy(domain);
}

struct in_irq {
	struct ibal_pool_key *key;
	struct ibal_mad *large;
	int got;
};

static void use_in_irq(void *context)
{
	struct in_irq *in = context;
	struct ibal_mad *mads[8];

	ibal_mad_put(in->large);
	for (int i = 0; i < ARRAY_SIZE(mads); i++) {
		mads[i] = ibal_mad_get(in->key);
		in->got += !IS_ERR(mads[i]);
	}
	for (int i = 0; i < ARRAY_SIZE(mads); i++)
		ibal_mad_put(mads[i]);
}

static void works_in_hard_irq(struct kunit *test)
{
	struct in_irq in = { .key = new_key(test, new_pool(test, 5, 5)) };

	in.large = get(test, in.key);
	EXPECT(ibal_mad_resize(in.large, SZ_8M), 0);
	rig_in_hardirq(test, use_in_irq, &in);
	EXPECT(in.got, 5);
	EXPECT(ibal_pool_key_outstanding(in.key), 0);
}

struct receive {
	struct ib_cqe cqe;
	struct ibal_mad *mad;
};

static void receive_done(struct ib_cq *cq, struct ib_wc *wc)
{
	ibal_mad_complete(container_of(wc->wr_cqe, struct receive, cqe)->mad, wc);
}

static void stop_receiving(void *qp)
{
	ib_drain_rq(qp);
}

static void destroying_a_pool_drains_and_revokes(struct kunit *test)
{
	struct ib_qp *qp = rig_qp(test, IB_QPT_UD);
	struct ib_qp_attr init = { .port_num = 1 };
	struct ibal_queue_attr loan = { .qp = qp, .stop = stop_receiving, .context = qp };
	struct ibal_queue *queue = KEEP(ibal_queue_lend(rig.domain, &loan));
	struct ibal_mad_pool *pool = new_pool(test, 4, 4);
	struct ibal_pool_key *key = KEEP(ibal_pool_key_create(pool, rig.domain));
	struct ibal_pool_key *idle = KEEP(ibal_pool_key_create(pool, rig.domain));
	struct receive receive = { .cqe.done = receive_done, .mad = get(test, key) };
	struct ib_sge sge;
	struct ib_recv_wr wr = { .wr_cqe = &receive.cqe, .sg_list = &sge, .num_sge = 1 };

	ASSERT(move_qp(qp, &init, IB_QPS_INIT, IB_QP_PKEY_INDEX | IB_QP_PORT | IB_QP_QKEY), 0);
	memset(ibal_mad_data(receive.mad), 0x5a, 256);
	EXPECT(ibal_mad_recv_sge(receive.mad, &sge), 0);
	EXPECT(sge.lkey, loan.qp->pd->local_dma_lkey);
	EXPECT(ib_post_recv(loan.qp, &wr, NULL), 0);

	ibal_mad_put(get(test, idle));
	EXPECT(ibal_destroy(idle), 0);
	EXPECT(ibal_try_destroy(key), -EBUSY);
	KUNIT_EXPECT_TRUE(test, ibal_is_live(queue));

	EXPECT(ibal_destroy(pool), 0);
	KUNIT_EXPECT_FALSE(test, ibal_is_live(key));
	KUNIT_EXPECT_FALSE(test, ibal_is_live(queue));
	EXPECT(ibal_mad_info_of(receive.mad)->status, -ECANCELED);
	KUNIT_EXPECT_NULL(test, memchr_inv(ibal_mad_data(receive.mad), 0x5a, 256));
	EXPECT(ibal_mad_recv_sge(receive.mad, &sge), -ENODEV);
	EXPECT(ibal_mad_get(key), -ENODEV);
	ibal_destroy(rig.domain);
	ibal_mad_put(receive.mad);
	EXPECT(ibal_mad_pool_allocated(pool), 0);
}

/* Destroys a key that has one element out, on which @use has been called. */
static void destroy_key_after(struct kunit *test, struct ibal_mad_pool *pool,
			      void (*use)(struct kunit *test, struct ibal_mad *mad))
{
	struct ibal_pool_key *key = KEEP(ibal_pool_key_create(pool, rig.domain));
	struct ibal_mad *mad = get(test, key);

	if (use)
		use(test, mad);
	EXPECT(ibal_destroy(key), 0);
	ibal_mad_put(mad);
}

static void take_sge(struct kunit *test, struct ibal_mad *mad)
{
	struct ib_sge sge;

	EXPECT(ibal_mad_send_sge(mad, &sge), 0);
}

static void take_sge_and_complete(struct kunit *test, struct ibal_mad *mad)
{
	take_sge(test, mad);
	EXPECT(ibal_mad_resize(mad, 100), -EBUSY);
	EXPECT(ibal_mad_complete(mad, NULL), 0);
	EXPECT(ibal_mad_resize(mad, 100), 0);
}

static void fail_to_take_sge(struct kunit *test, struct ibal_mad *mad)
{
	struct ib_sge sge;

	EXPECT(ibal_mad_resize(mad, 300), 0);
	EXPECT(ibal_mad_recv_sge(mad, &sge), -EMSGSIZE);
}

static void discard(void *context, struct ibal_mad_endpoint *endpoint, struct ibal_mad *mad)
{
	ibal_mad_put(mad);
}

/* The neighbour's endpoint is in the same domain, and one of its elements has its SGE out. */
static void a_key_stops_only_queues_that_may_name_its_elements(struct kunit *test)
{
	struct ibal_mad_endpoint_attr attr = { .port = 1, .recv_depth = 1, .receive = discard };
	struct ibal_mad_pool *pool = new_pool(test, 3, 3);
	struct ibal_pool_key *neighbour = KEEP(ibal_pool_key_create(pool, rig.domain));
	struct ibal_mad_endpoint *endpoint = KEEP(ibal_mad_endpoint_open(neighbour, &attr));
	struct ibal_mad *mad = get(test, neighbour), *put;
	struct link *link = rig_link(test);

	take_sge(test, mad);
	/* The pool has one element left, so each key below gets the one that is put here. */
	put = get(test, neighbour);
	take_sge(test, put);
	ibal_mad_put(put);

	destroy_key_after(test, pool, NULL);
	destroy_key_after(test, pool, take_sge_and_complete);
	destroy_key_after(test, pool, fail_to_take_sge);
	EXPECT(link->stops, 0);
	destroy_key_after(test, pool, take_sge);
	EXPECT(link->stops, 1);

	/* An endpoint whose queue has stopped has given its receive back. */
	ibal_mad_put(mad);
	EXPECT(ibal_pool_key_outstanding(neighbour), 1);
	KUNIT_EXPECT_TRUE(test, ibal_is_live(endpoint));
}

static int get_and_put(void *key)
{
	struct ibal_mad *mad = ibal_mad_get(key);

	if (IS_ERR(mad))
		return PTR_ERR(mad);
	ibal_mad_put(mad);
	return 0;
}

/* No test sees a write to a shared cache line; the benchmark's mr_scaling does. */
static void the_steady_state_takes_no_lock(struct kunit *test)
{
	expect_no_lock_or_allocation(test, get_and_put, new_key(test, new_pool(test, 64, 64)));
}

static struct kunit_case mad_cases[] = {
	KUNIT_CASE(bad_input_is_refused),
	KUNIT_CASE(max_holds_across_keys),
	KUNIT_CASE(elements_are_placed_and_blank),
	KUNIT_CASE_SLOW(resizing_keeps_and_zeroes),
	KUNIT_CASE(chains_cannot_tangle),
	KUNIT_CASE(elements_hold_their_key),
	KUNIT_CASE(works_in_hard_irq),
	KUNIT_CASE(the_steady_state_takes_no_lock),
	KUNIT_CASE_SLOW(an_offline_cpu_keeps_no_element),
	KUNIT_CASE(a_fatal_signal_ends_a_wait),
	KUNIT_CASE(destroying_a_pool_drains_and_revokes),
	KUNIT_CASE(a_key_stops_only_queues_that_may_name_its_elements),
	{}
};

RIG_SUITE("ibal_mad", set_up, mad_cases);

MODULE_DESCRIPTION("Tests of ibal's MAD pools in C");
MODULE_LICENSE("GPL");
