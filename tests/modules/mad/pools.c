// SPDX-License-Identifier: GPL-2.0
/* Tests of MAD pools, keys and elements, through the C API. They need an RDMA device. */

#include <kunit/test.h>
#include <linux/cpu.h>
#include <linux/irq_work.h>
#include <linux/sched/signal.h>
#include <rdma/ibal.h>

#include "common/steady_state.h"

#define PATIENCE (60 * HZ)

struct rig {
	struct ibal_client *client;
	struct ibal_device *device;
	struct ib_device *ib_device;
	struct ibal_domain *domain;
};

KUNIT_DEFINE_ACTION_WRAPPER(put_handle, ibal_put, void *);
KUNIT_DEFINE_ACTION_WRAPPER(close_client, ibal_client_close, struct ibal_client *);

/* Checks a new handle, and puts it when the case ends. */
static void *keep(struct kunit *test, void *handle)
{
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, handle);
	KUNIT_ASSERT_EQ(test, kunit_add_action_or_reset(test, put_handle, handle), 0);
	return handle;
}

static void add_device(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	struct rig *rig = context;

	if (!rig->device && rdma_ib_or_roce(ib_device, rdma_start_port(ib_device))) {
		rig->device = device;
		rig->ib_device = ib_device;
	}
}

static int rig_init(struct kunit *test)
{
	struct rig *rig = kunit_kzalloc(test, sizeof(*rig), GFP_KERNEL);
	struct ibal_client_attr attr = { .name = "mad_test", .context = rig, .add = add_device };

	KUNIT_ASSERT_NOT_NULL(test, rig);
	rig->client = ibal_client_open(&attr);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, rig->client);
	KUNIT_ASSERT_EQ(test, kunit_add_action_or_reset(test, close_client, rig->client), 0);
	rig->domain = keep(test, ibal_domain_create(rig->device));
	test->priv = rig;
	return 0;
}

static struct ibal_mad_pool *new_pool(struct kunit *test, u32 min, u32 max)
{
	struct ibal_mad_pool_attr attr = { .min = min, .max = max };
	struct rig *rig = test->priv;

	return keep(test, ibal_mad_pool_create(rig->client, &attr));
}

static struct ibal_pool_key *new_key(struct kunit *test, struct ibal_mad_pool *pool)
{
	struct rig *rig = test->priv;

	return keep(test, ibal_pool_key_create(pool, rig->domain));
}

static struct ibal_mad *get(struct kunit *test, struct ibal_pool_key *key)
{
	struct ibal_mad *mad = ibal_mad_get_wait(key, jiffies_to_msecs(PATIENCE));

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

	KUNIT_ASSERT_GT_MSG(test, cpu, 0, "needs two CPUs");
	/* Enough rounds for the pool to go back to its per-CPU caches. */
	for (int round = 0; round < 4; round++)
		KUNIT_EXPECT_EQ(test, work_on_cpu(cpu, cycle_all, key), CYCLED);
	KUNIT_ASSERT_EQ(test, remove_cpu(cpu), 0);
	KUNIT_EXPECT_EQ(test, cycle_all(key), CYCLED);
	KUNIT_ASSERT_EQ(test, add_cpu(cpu), 0);
	KUNIT_EXPECT_EQ(test, work_on_cpu(cpu, cycle_all, key), CYCLED);
}

static void a_fatal_signal_ends_a_wait(struct kunit *test)
{
	struct ibal_pool_key *key = new_key(test, new_pool(test, 1, 1));
	struct ibal_mad *only = get(test, key), *second;

	allow_signal(SIGKILL);
	send_sig(SIGKILL, current, 1);
	second = ibal_mad_get_wait(key, 5000);
	flush_signals(current);
	disallow_signal(SIGKILL);
	KUNIT_EXPECT_EQ(test, PTR_ERR(second), -EINTR);
	ibal_mad_put(only);
	ibal_mad_put(get(test, key));
}

static void bad_input_is_refused(struct kunit *test)
{
	struct ibal_mad_pool_attr upside_down = { .min = 2, .max = 1 };
	struct ibal_mad_pool_attr endless = { .max = U32_MAX };
	struct ibal_mad_pool_attr huge = { .min = 1 << 24 };
	struct ibal_mad_pool *pool = new_pool(test, 1, 1);
	struct ibal_pool_key *key = new_key(test, pool);
	struct ibal_mad *mad = get(test, key);
	struct rig *rig = test->priv;

	KUNIT_EXPECT_EQ(test, PTR_ERR(ibal_mad_pool_create(rig->client, &upside_down)), -EINVAL);
	KUNIT_EXPECT_EQ(test, PTR_ERR(ibal_mad_pool_create(rig->client, &endless)), -EINVAL);
	if (totalram_pages() < (SZ_16G >> PAGE_SHIFT))
		KUNIT_EXPECT_EQ(test, PTR_ERR(ibal_mad_pool_create(rig->client, &huge)), -ENOMEM);
	KUNIT_EXPECT_EQ(test, PTR_ERR(ibal_pool_key_create(pool, NULL)), -EINVAL);
	KUNIT_EXPECT_EQ(test, PTR_ERR(ibal_mad_get((void *)pool)), -EINVAL);
	KUNIT_EXPECT_EQ(test, ibal_mad_send_sge(mad, NULL), -EINVAL);
	KUNIT_EXPECT_NULL(test, ibal_mad_data(ERR_PTR(-EAGAIN)));

	/* The pool's minimum keeps the element in memory, where the second put is caught. */
	ibal_mad_put(mad);
	ibal_mad_put(mad);
	mad = get(test, key);
	KUNIT_EXPECT_EQ(test, PTR_ERR(ibal_mad_get(key)), -EAGAIN);
	ibal_mad_put(mad);
}

static void max_holds_across_keys(struct kunit *test)
{
	struct ibal_mad_pool *pool = new_pool(test, 3, 40);
	struct rig *rig = test->priv;
	struct ibal_domain *alias = keep(test, ibal_domain_shared(rig->device));
	struct ibal_pool_key *keys[] = {
		new_key(test, pool),
		keep(test, ibal_pool_key_create(pool, alias)),
	};

	KUNIT_EXPECT_EQ(test, ibal_mad_pool_allocated(pool), 3);
	for (int turn = 0; turn < 4; turn++) {
		struct ibal_pool_key *key = keys[turn % 2], *other = keys[!(turn % 2)];
		struct ibal_mad *chain = get(test, key);

		for (int i = 1; i < 40; i++) {
			struct ibal_mad *mad = get(test, key);

			KUNIT_ASSERT_EQ(test, ibal_mad_chain(mad, chain), 0);
			chain = mad;
		}
		KUNIT_EXPECT_EQ(test, PTR_ERR(ibal_mad_get(other)), -EAGAIN);
		KUNIT_EXPECT_EQ(test, PTR_ERR(ibal_mad_get_wait(key, 1)), -ETIMEDOUT);
		KUNIT_EXPECT_EQ(test, ibal_pool_key_outstanding(key), 40);
		KUNIT_EXPECT_EQ(test, ibal_pool_key_outstanding(other), 0);
		ibal_mad_put(chain);
	}
	KUNIT_EXPECT_EQ(test, ibal_mad_pool_allocated(pool), 40);
	KUNIT_EXPECT_EQ(test, ibal_try_destroy(pool), -EBUSY);
	KUNIT_EXPECT_EQ(test, ibal_try_destroy(keys[0]), 0);
	KUNIT_EXPECT_EQ(test, ibal_try_destroy(keys[1]), 0);
	KUNIT_EXPECT_EQ(test, ibal_mad_pool_allocated(pool), 40);
	KUNIT_EXPECT_EQ(test, ibal_try_destroy(pool), 0);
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

		KUNIT_EXPECT_EQ(test, ibal_mad_send_sge(mad, &send), 0);
		KUNIT_EXPECT_EQ(test, ibal_mad_complete(mad, NULL), 0);
		KUNIT_EXPECT_EQ(test, ibal_mad_recv_sge(mad, &recv), 0);
		KUNIT_EXPECT_EQ(test, send.addr, recv.addr + 40);
		KUNIT_EXPECT_EQ(test, send.length, 256);
		KUNIT_EXPECT_EQ(test, recv.length, 296);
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
		KUNIT_EXPECT_EQ(test, ibal_mad_resize(mad, 0), -EINVAL);
		KUNIT_EXPECT_EQ(test, ibal_mad_resize(mad, IBAL_MAD_MAX_SIZE + 1), -EMSGSIZE);
		KUNIT_EXPECT_EQ(test, ibal_mad_size(mad), old);
		KUNIT_ASSERT_EQ(test, ibal_mad_resize(mad, size), 0);
		data = ibal_mad_data(mad);
		KUNIT_EXPECT_NULL(test, memchr_inv(data, i + 1, kept));
		KUNIT_EXPECT_NULL(test, memchr_inv(data + kept, 0, max(size, 256UL) - kept));
		KUNIT_EXPECT_EQ(test, ibal_mad_send_sge(mad, &sge), size > 256 ? -EMSGSIZE : 0);
		ibal_mad_complete(mad, NULL);
	}
	ibal_mad_put(mad);
}

static void chains_cannot_tangle(struct kunit *test)
{
	struct ibal_pool_key *key = new_key(test, new_pool(test, 3, 3));
	struct ibal_mad *a = get(test, key), *b = get(test, key), *c = get(test, key);

	KUNIT_EXPECT_EQ(test, ibal_mad_chain(a, a), -EINVAL);
	KUNIT_ASSERT_EQ(test, ibal_mad_chain(a, b), 0);
	KUNIT_EXPECT_EQ(test, ibal_mad_chain(a, c), -EBUSY);
	KUNIT_EXPECT_EQ(test, ibal_mad_chain(c, b), -EBUSY);
	KUNIT_ASSERT_EQ(test, ibal_mad_chain(b, c), 0);
	KUNIT_EXPECT_EQ(test, ibal_mad_chain(c, a), -ELOOP);
	KUNIT_EXPECT_PTR_EQ(test, ibal_mad_next(b), c);
	ibal_mad_put(b);
	KUNIT_EXPECT_EQ(test, ibal_pool_key_outstanding(key), 3);
	KUNIT_EXPECT_PTR_EQ(test, ibal_mad_unchain(a), b);
	ibal_mad_put(b);
	KUNIT_EXPECT_EQ(test, ibal_pool_key_outstanding(key), 1);
	ibal_mad_put(a);
}

static void signal_completion(void *done)
{
	complete(done);
}

static void elements_hold_their_key(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct ibal_pool_key *key = ibal_pool_key_create(new_pool(test, 0, 0), rig->domain);
	struct ibal_mad *mad = get(test, key);
	DECLARE_COMPLETION_ONSTACK(released);
	struct ib_sge sge;

	KUNIT_ASSERT_EQ(test, ibal_when_released(key, signal_completion, &released), 0);
	ibal_put(key);
	KUNIT_EXPECT_EQ(test, ibal_try_destroy(rig->domain), -EBUSY);
	KUNIT_EXPECT_EQ(test, ibal_mad_send_sge(mad, &sge), 0);
	ibal_mad_put(mad);
	KUNIT_EXPECT_NE(test, wait_for_completion_timeout(&released, PATIENCE), 0);
	KUNIT_EXPECT_EQ(test, ibal_try_destroy(rig->domain), 0);
	ibal_destroy(rig->domain);
}

struct in_irq {
	struct irq_work work;
	struct ibal_pool_key *key;
	struct ibal_mad *large;
	bool was_hardirq;
	int got;
};

static void use_in_irq(struct irq_work *work)
{
	struct in_irq *in = container_of(work, struct in_irq, work);
	struct ibal_mad *mads[8];

	in->was_hardirq = in_hardirq();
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
	struct in_irq in = {
		.work = IRQ_WORK_INIT(use_in_irq),
		.key = new_key(test, new_pool(test, 5, 5)),
	};

	in.large = get(test, in.key);
	KUNIT_EXPECT_EQ(test, ibal_mad_resize(in.large, SZ_8M), 0);
	irq_work_queue(&in.work);
	irq_work_sync(&in.work);
	KUNIT_EXPECT_TRUE(test, in.was_hardirq);
	KUNIT_EXPECT_EQ(test, in.got, 5);
	KUNIT_EXPECT_EQ(test, ibal_pool_key_outstanding(in.key), 0);
}

struct receive {
	struct ib_cqe cqe;
	struct ibal_mad *mad;
};

static void receive_done(struct ib_cq *cq, struct ib_wc *wc)
{
	ibal_mad_complete(container_of(wc->wr_cqe, struct receive, cqe)->mad, wc);
}

KUNIT_DEFINE_ACTION_WRAPPER(free_pd, ib_dealloc_pd, struct ib_pd *);
KUNIT_DEFINE_ACTION_WRAPPER(free_cq, ib_free_cq, struct ib_cq *);
KUNIT_DEFINE_ACTION_WRAPPER(free_qp, ib_destroy_qp, struct ib_qp *);

static struct ib_qp *new_ud_qp(struct kunit *test, struct ib_device *device)
{
	struct ib_qp_attr state = { .qp_state = IB_QPS_INIT, .port_num = rdma_start_port(device) };
	int mask = IB_QP_STATE | IB_QP_PKEY_INDEX | IB_QP_PORT | IB_QP_QKEY;
	struct ib_qp_init_attr attr = {
		.cap = { .max_send_wr = 2, .max_recv_wr = 2, .max_send_sge = 1, .max_recv_sge = 1 },
		.qp_type = IB_QPT_UD,
	};
	struct ib_pd *pd = ib_alloc_pd(device, 0);
	struct ib_qp *qp;

	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, pd);
	KUNIT_ASSERT_EQ(test, kunit_add_action_or_reset(test, free_pd, pd), 0);
	attr.send_cq = ib_alloc_cq_any(device, NULL, 4, IB_POLL_WORKQUEUE);
	attr.recv_cq = attr.send_cq;
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, attr.send_cq);
	KUNIT_ASSERT_EQ(test, kunit_add_action_or_reset(test, free_cq, attr.send_cq), 0);
	qp = ib_create_qp(pd, &attr);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, qp);
	KUNIT_ASSERT_EQ(test, kunit_add_action_or_reset(test, free_qp, qp), 0);
	KUNIT_ASSERT_EQ(test, ib_modify_qp(qp, &state, mask), 0);
	return qp;
}

static void stop_receiving(void *qp)
{
	ib_drain_rq(qp);
}

static void destroying_a_pool_drains_and_revokes(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct ib_qp *qp = new_ud_qp(test, rig->ib_device);
	struct ibal_queue_attr loan = { .qp = qp, .stop = stop_receiving, .context = qp };
	struct ibal_domain *domain = keep(test, ibal_domain_lend(rig->device, loan.qp->pd));
	struct ibal_queue *queue = keep(test, ibal_queue_lend(domain, &loan));
	struct ibal_mad_pool *pool = new_pool(test, 4, 4);
	struct ibal_pool_key *key = keep(test, ibal_pool_key_create(pool, domain));
	struct ibal_pool_key *idle = keep(test, ibal_pool_key_create(pool, domain));
	struct receive receive = { .cqe.done = receive_done, .mad = get(test, key) };
	struct ib_sge sge;
	struct ib_recv_wr wr = { .wr_cqe = &receive.cqe, .sg_list = &sge, .num_sge = 1 };

	memset(ibal_mad_data(receive.mad), 0x5a, 256);
	KUNIT_EXPECT_EQ(test, ibal_mad_recv_sge(receive.mad, &sge), 0);
	KUNIT_EXPECT_EQ(test, sge.lkey, loan.qp->pd->local_dma_lkey);
	KUNIT_EXPECT_EQ(test, ib_post_recv(loan.qp, &wr, NULL), 0);

	ibal_mad_put(get(test, idle));
	KUNIT_EXPECT_EQ(test, ibal_destroy(idle), 0);
	KUNIT_EXPECT_EQ(test, ibal_try_destroy(key), -EBUSY);
	KUNIT_EXPECT_TRUE(test, ibal_is_live(queue));

	KUNIT_EXPECT_EQ(test, ibal_destroy(pool), 0);
	KUNIT_EXPECT_FALSE(test, ibal_is_live(key));
	KUNIT_EXPECT_FALSE(test, ibal_is_live(queue));
	KUNIT_EXPECT_EQ(test, ibal_mad_info_of(receive.mad)->status, -ECANCELED);
	KUNIT_EXPECT_NULL(test, memchr_inv(ibal_mad_data(receive.mad), 0x5a, 256));
	KUNIT_EXPECT_EQ(test, ibal_mad_recv_sge(receive.mad, &sge), -ENODEV);
	KUNIT_EXPECT_EQ(test, PTR_ERR(ibal_mad_get(key)), -ENODEV);
	ibal_destroy(domain);
	ibal_mad_put(receive.mad);
	KUNIT_EXPECT_EQ(test, ibal_mad_pool_allocated(pool), 0);
}

static int get_and_put(void *key)
{
	struct ibal_mad *mad = ibal_mad_get(key);

	if (IS_ERR(mad))
		return PTR_ERR(mad);
	ibal_mad_put(mad);
	return 0;
}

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
	{}
};

static struct kunit_suite mad_suite = {
	.name = "ibal_mad",
	.init = rig_init,
	.test_cases = mad_cases,
};

kunit_test_suite(mad_suite);

MODULE_DESCRIPTION("Tests of ibal's MAD pools in C");
MODULE_LICENSE("GPL");
