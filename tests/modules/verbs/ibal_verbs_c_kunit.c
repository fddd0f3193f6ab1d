// SPDX-License-Identifier: GPL-2.0
/* Tests of the C API's core: handles, IDs and loans. They need an rxe link. */

#include <kunit/test.h>
#include <linux/delay.h>
#include <linux/irq_work.h>

#include "common/lent_qp.h"

#define EXPECT_ERR(test, errno, pointer) KUNIT_EXPECT_EQ(test, PTR_ERR_OR_ZERO(pointer), errno)

struct rig {
	struct ibal_client *client;
	struct ibal_device *device;
	struct ib_device *ib_device;
	struct ibal_domain *domain;
	struct ibal_queue *queue;
	struct lent_qp own;
	atomic_t stops;
	struct completion released;
	struct irq_work interrupt;
	bool in_hardirq;
};

static void rig_add(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	struct rig *rig = context;

	if (!rig->device && ib_device->ops.driver_id == RDMA_DRIVER_RXE) {
		rig->device = ibal_get(device);
		rig->ib_device = ib_device;
	}
}

static void rig_stop(void *context)
{
	struct rig *rig = context;

	atomic_inc(&rig->stops);
	ib_drain_qp(rig->own.qp);
}

static void rig_released(void *context)
{
	complete(&((struct rig *)context)->released);
}

static int rig_init(struct kunit *test)
{
	struct rig *rig = kunit_kzalloc(test, sizeof(*rig), GFP_KERNEL);
	struct ibal_client_attr attr = { .name = "capi_test", .context = rig, .add = rig_add };

	KUNIT_ASSERT_NOT_NULL(test, rig);
	test->priv = rig;
	init_completion(&rig->released);
	rig->client = ibal_client_open(&attr);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, rig->client);
	KUNIT_ASSERT_NOT_NULL(test, rig->device);
	KUNIT_ASSERT_EQ(test, lent_qp_make(&rig->own, rig->ib_device), 0);
	rig->domain = ibal_domain_lend(rig->device, rig->own.pd);
	return PTR_ERR_OR_ZERO(rig->domain);
}

static void rig_exit(struct kunit *test)
{
	struct rig *rig = test->priv;

	if (!rig)
		return;
	ibal_client_close(rig->client);
	lent_qp_free(&rig->own);
	ibal_put(rig->queue);
	ibal_put(rig->domain);
	ibal_put(rig->device);
}

static void lend_queue(struct kunit *test, void (*stop)(void *context))
{
	struct rig *rig = test->priv;
	struct ibal_queue_attr attr = { .qp = rig->own.qp, .stop = stop, .context = rig };

	rig->queue = ibal_queue_lend(rig->domain, &attr);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, rig->queue);
}

static void what_is_no_handle_is_an_error(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct ibal_queue_attr attr = { .qp = rig->own.qp };
	u64 id, zeros[8] = {};
	void *bad[] = { NULL, ERR_PTR(-ENOMEM), zeros };

	for (int i = 0; i < ARRAY_SIZE(bad); i++) {
		EXPECT_ERR(test, -EINVAL, ibal_get(bad[i]));
		KUNIT_EXPECT_FALSE(test, ibal_is_live(bad[i]));
		KUNIT_EXPECT_EQ(test, ibal_destroy(bad[i]), -EINVAL);
		KUNIT_EXPECT_EQ(test, ibal_try_destroy(bad[i]), -EINVAL);
		KUNIT_EXPECT_EQ(test, ibal_destroy_async(bad[i]), -EINVAL);
		KUNIT_EXPECT_EQ(test, ibal_when_released(bad[i], rig_released, rig), -EINVAL);
		KUNIT_EXPECT_EQ(test, ibal_id(bad[i], &id), -EINVAL);
		EXPECT_ERR(test, -EINVAL, ibal_find(bad[i], IBAL_TYPE_DOMAIN, 1));
		EXPECT_ERR(test, -EINVAL, ibal_device_get(bad[i], rig->ib_device));
		EXPECT_ERR(test, -EINVAL, ibal_domain_create(bad[i]));
		EXPECT_ERR(test, -EINVAL, ibal_domain_shared(bad[i]));
		EXPECT_ERR(test, -EINVAL, ibal_domain_lend(bad[i], rig->own.pd));
		EXPECT_ERR(test, -EINVAL, ibal_queue_lend(bad[i], &attr));
		KUNIT_EXPECT_EQ(test, ibal_queue_enter(bad[i]), -EINVAL);
		ibal_queue_leave(bad[i]);
		ibal_put(bad[i]);
		ibal_client_close(bad[i]);
	}
}

static void a_handle_of_the_wrong_type_is_an_error(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct ibal_queue_attr attr = { .qp = rig->own.qp };
	void *domain = rig->domain, *device = rig->device;

	EXPECT_ERR(test, -EINVAL, ibal_find(domain, IBAL_TYPE_DOMAIN, 1));
	EXPECT_ERR(test, -EINVAL, ibal_device_get(device, rig->ib_device));
	EXPECT_ERR(test, -EINVAL, ibal_domain_create(domain));
	EXPECT_ERR(test, -EINVAL, ibal_queue_lend(device, &attr));
	KUNIT_EXPECT_EQ(test, ibal_queue_enter(domain), -EINVAL);
	KUNIT_EXPECT_EQ(test, ibal_destroy(device), -EPERM);
	ibal_client_close(domain);
	KUNIT_EXPECT_TRUE(test, ibal_is_live(domain));
}

static void bad_attributes_are_an_error(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct ibal_client_attr unnamed = {}, forged = { .name = "x\nclient id=1" };
	struct ibal_queue_attr no_qp = {}, attr = { .qp = rig->own.qp };
	struct ibal_domain *others[3];
	struct lent_qp second = {};

	EXPECT_ERR(test, -EINVAL, ibal_client_open(NULL));
	EXPECT_ERR(test, -EINVAL, ibal_client_open(&unnamed));
	EXPECT_ERR(test, -EINVAL, ibal_client_open(&forged));
	EXPECT_ERR(test, -EINVAL, ibal_device_get(rig->client, NULL));
	EXPECT_ERR(test, -EINVAL, ibal_domain_lend(rig->device, NULL));
	EXPECT_ERR(test, -EINVAL, ibal_queue_lend(rig->domain, NULL));
	EXPECT_ERR(test, -EINVAL, ibal_queue_lend(rig->domain, &no_qp));
	KUNIT_EXPECT_EQ(test, ibal_id(rig->domain, NULL), -EINVAL);
	KUNIT_EXPECT_EQ(test, ibal_when_released(rig->domain, NULL, rig), -EINVAL);

	KUNIT_ASSERT_EQ(test, lent_qp_make(&second, rig->ib_device), 0);
	others[0] = ibal_domain_create(rig->device);
	others[1] = ibal_domain_shared(rig->device);
	others[2] = ibal_domain_lend(rig->device, second.pd);
	for (int i = 0; i < ARRAY_SIZE(others); i++) {
		EXPECT_ERR(test, -EINVAL, ibal_queue_lend(others[i], &attr));
		KUNIT_EXPECT_EQ(test, ibal_try_destroy(others[i]), 0);
		ibal_put(others[i]);
	}
	lent_qp_free(&second);
	KUNIT_EXPECT_EQ(test, atomic_read(&rig->own.flushed), 0);
}

static void the_ready_made_stop_refuses_a_qp_that_it_cannot_drain(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct ib_qp_init_attr init = {
		.send_cq = rig->own.cq,
		.recv_cq = rig->own.cq,
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
		.qp_type = IB_QPT_UD,
	};
	struct ibal_queue_attr attr = { .qp = ib_create_qp(rig->own.pd, &init) };

	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, attr.qp);
	EXPECT_ERR(test, -EINVAL, ibal_queue_lend(rig->domain, &attr));
	ib_destroy_qp(attr.qp);
}

static void ids_are_checked(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct ibal_client_attr attr = { .name = "stranger" };
	struct ibal_client *stranger = ibal_client_open(&attr);
	void *found;
	u64 id = 0;

	KUNIT_EXPECT_EQ(test, ibal_id(rig->domain, &id), 0);
	found = ibal_find(rig->client, IBAL_TYPE_DOMAIN, id);
	KUNIT_EXPECT_PTR_EQ(test, found, rig->domain);
	ibal_put(found);
	EXPECT_ERR(test, -ENOENT, ibal_find(rig->client, IBAL_TYPE_QUEUE, id));
	EXPECT_ERR(test, -ENOENT, ibal_find(rig->client, 0, id));
	EXPECT_ERR(test, -ENOENT, ibal_find(rig->client, IBAL_TYPE_DOMAIN, 0));
	EXPECT_ERR(test, -ENOENT, ibal_find(stranger, IBAL_TYPE_DOMAIN, id));
	KUNIT_EXPECT_EQ(test, ibal_destroy(rig->domain), 0);
	EXPECT_ERR(test, -ENOENT, ibal_find(rig->client, IBAL_TYPE_DOMAIN, id));
	ibal_client_close(stranger);
}

static void an_ended_loan_may_be_freed_under_its_handles(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct ibal_device *same = ibal_device_get(rig->client, rig->ib_device);
	u64 id;

	KUNIT_EXPECT_PTR_EQ(test, same, rig->device);
	ibal_put(same);
	lend_queue(test, rig_stop);
	KUNIT_EXPECT_EQ(test, ibal_try_destroy(rig->domain), -EBUSY);
	KUNIT_EXPECT_EQ(test, atomic_read(&rig->stops), 0);
	KUNIT_EXPECT_EQ(test, ibal_destroy(rig->domain), 0);
	KUNIT_EXPECT_EQ(test, atomic_read(&rig->own.flushed), 1);
	lent_qp_free(&rig->own);

	KUNIT_EXPECT_FALSE(test, ibal_is_live(rig->queue));
	KUNIT_EXPECT_EQ(test, ibal_queue_enter(rig->queue), -ENODEV);
	KUNIT_EXPECT_EQ(test, ibal_id(rig->queue, &id), -ENODEV);
	KUNIT_EXPECT_EQ(test, ibal_destroy(rig->queue), 0);
	KUNIT_EXPECT_EQ(test, atomic_read(&rig->stops), 1);
}

static void the_ready_made_stop_waits_for_the_gate_and_drains(struct kunit *test)
{
	struct rig *rig = test->priv;

	lend_queue(test, NULL);
	KUNIT_ASSERT_EQ(test, ibal_queue_enter(rig->queue), 0);
	KUNIT_EXPECT_EQ(test, ibal_try_destroy(rig->queue), -EBUSY);
	KUNIT_EXPECT_EQ(test, ibal_when_released(rig->queue, rig_released, rig), 0);
	KUNIT_EXPECT_EQ(test, ibal_when_released(rig->queue, rig_released, rig), -EALREADY);
	KUNIT_EXPECT_EQ(test, ibal_destroy_async(rig->queue), 0);
	KUNIT_EXPECT_EQ(test, ibal_queue_enter(rig->queue), -ENODEV);
	msleep(100);
	KUNIT_EXPECT_EQ(test, atomic_read(&rig->own.flushed), 0);
	ibal_queue_leave(rig->queue);
	wait_for_completion(&rig->released);
	KUNIT_EXPECT_EQ(test, atomic_read(&rig->own.flushed), 1);
}

static void let_go(struct irq_work *work)
{
	struct rig *rig = container_of(work, struct rig, interrupt);

	rig->in_hardirq = in_hardirq();
	ibal_when_released(rig->domain, rig_released, rig);
	ibal_destroy_async(rig->queue);
	ibal_put(xchg(&rig->domain, NULL));
	ibal_put(xchg(&rig->queue, NULL));
}

static void handles_go_in_a_hard_interrupt(struct kunit *test)
{
	struct rig *rig = test->priv;

	lend_queue(test, rig_stop);
	init_irq_work(&rig->interrupt, let_go);
	irq_work_queue(&rig->interrupt);
	wait_for_completion(&rig->released);
	irq_work_sync(&rig->interrupt);
	KUNIT_EXPECT_TRUE(test, rig->in_hardirq);
	KUNIT_EXPECT_EQ(test, atomic_read(&rig->stops), 1);
}

static void a_made_up_lease_is_an_error(struct kunit *test)
{
	struct ibal_cache *cache = ibal_cache_create(((struct rig *)test->priv)->domain, NULL);
	struct ibal_cache_owner *owner = ibal_cache_owner_create(cache);
	struct ibal_lease leases[3] = { {}, { .serial = 1 } };

	memset(&leases[2], 0xff, sizeof(leases[2]));
	EXPECT_ERR(test, 0, owner);
	for (int i = 0; i < ARRAY_SIZE(leases); i++) {
		KUNIT_EXPECT_TRUE(test, ibal_lease_is_stale(owner, &leases[i]));
		KUNIT_EXPECT_EQ(test, ibal_lease_release(owner, &leases[i]), -EINVAL);
	}
	KUNIT_EXPECT_EQ(test, ibal_try_destroy(owner), 0);
	ibal_put(owner);
	ibal_put(cache);
}

static struct kunit_case cases[] = {
	KUNIT_CASE(what_is_no_handle_is_an_error),
	KUNIT_CASE(a_handle_of_the_wrong_type_is_an_error),
	KUNIT_CASE(bad_attributes_are_an_error),
	KUNIT_CASE(the_ready_made_stop_refuses_a_qp_that_it_cannot_drain),
	KUNIT_CASE(ids_are_checked),
	KUNIT_CASE(a_made_up_lease_is_an_error),
	KUNIT_CASE(an_ended_loan_may_be_freed_under_its_handles),
	KUNIT_CASE(the_ready_made_stop_waits_for_the_gate_and_drains),
	KUNIT_CASE(handles_go_in_a_hard_interrupt),
	{}
};

static struct kunit_suite suite = {
	.name = "ibal_capi",
	.init = rig_init,
	.exit = rig_exit,
	.test_cases = cases,
};

kunit_test_suite(suite);

MODULE_DESCRIPTION("Tests of the core of ibal's C API");
MODULE_LICENSE("GPL");
