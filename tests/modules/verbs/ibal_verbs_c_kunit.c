// SPDX-License-Identifier: GPL-2.0
/* Tests of the C API's core: handles, IDs and loans. */

#include "common/rig.h"

static atomic_t stops;

static void stop(void *context)
{
	atomic_inc(&stops);
	ib_drain_qp(rig.own.qp);
}

static int set_up(struct kunit *test)
{
	rig_open(test, UNDER_TEST);
	atomic_set(&stops, 0);
	return loopback_make_idle(&rig.own, rig.pd);
}

static struct ibal_queue *lend_queue(struct kunit *test, void (*stop)(void *context))
{
	struct ibal_queue_attr attr = { .qp = rig.own.qp, .stop = stop };

	return KEEP(ibal_queue_lend(rig.domain, &attr));
}

static void what_is_no_handle_is_an_error(struct kunit *test)
{
	struct ibal_queue_attr attr = { .qp = rig.own.qp };
	u64 id, zeros[8] = {};
	void *bad[] = { NULL, ERR_PTR(-ENOMEM), zeros };

	for (int i = 0; i < ARRAY_SIZE(bad); i++) {
		EXPECT(ibal_get(bad[i]), -EINVAL);
		KUNIT_EXPECT_FALSE(test, ibal_is_live(bad[i]));
		EXPECT(ibal_destroy(bad[i]), -EINVAL);
		EXPECT(ibal_try_destroy(bad[i]), -EINVAL);
		EXPECT(ibal_destroy_async(bad[i]), -EINVAL);
		EXPECT(ibal_when_released(bad[i], rig_called, NULL), -EINVAL);
		EXPECT(ibal_id(bad[i], &id), -EINVAL);
		EXPECT(ibal_find(bad[i], IBAL_TYPE_DOMAIN, 1), -EINVAL);
		EXPECT(ibal_device_get(bad[i], rig.ib_device), -EINVAL);
		EXPECT(ibal_domain_create(bad[i]), -EINVAL);
		EXPECT(ibal_domain_shared(bad[i]), -EINVAL);
		EXPECT(ibal_domain_lend(bad[i], rig.pd), -EINVAL);
		EXPECT(ibal_queue_lend(bad[i], &attr), -EINVAL);
		EXPECT(ibal_queue_enter(bad[i]), -EINVAL);
		ibal_queue_leave(bad[i]);
		ibal_put(bad[i]);
		ibal_client_close(bad[i]);
	}
}

static void a_handle_of_the_wrong_type_is_an_error(struct kunit *test)
{
	struct ibal_queue_attr attr = { .qp = rig.own.qp };
	void *domain = rig.domain, *device = rig.device;

	EXPECT(ibal_find(domain, IBAL_TYPE_DOMAIN, 1), -EINVAL);
	EXPECT(ibal_device_get(device, rig.ib_device), -EINVAL);
	EXPECT(ibal_domain_create(domain), -EINVAL);
	EXPECT(ibal_queue_lend(device, &attr), -EINVAL);
	EXPECT(ibal_queue_enter(domain), -EINVAL);
	EXPECT(ibal_destroy(device), -EPERM);
	ibal_client_close(domain);
	KUNIT_EXPECT_TRUE(test, ibal_is_live(domain));
}

static void bad_attributes_are_an_error(struct kunit *test)
{
	struct ibal_client_attr unnamed = {}, forged = { .name = "x\nclient id=1" };
	struct ibal_queue_attr no_qp = {}, attr = { .qp = rig.own.qp };
	struct ibal_domain *others[3];
	struct ib_pd *second = rig_defer(test, rig_free_pd, ib_alloc_pd(rig.ib_device, 0));

	EXPECT(ibal_client_open(NULL), -EINVAL);
	EXPECT(ibal_client_open(&unnamed), -EINVAL);
	EXPECT(ibal_client_open(&forged), -EINVAL);
	EXPECT(ibal_device_get(rig.client, NULL), -EINVAL);
	EXPECT(ibal_domain_lend(rig.device, NULL), -EINVAL);
	EXPECT(ibal_queue_lend(rig.domain, NULL), -EINVAL);
	EXPECT(ibal_queue_lend(rig.domain, &no_qp), -EINVAL);
	EXPECT(ibal_id(rig.domain, NULL), -EINVAL);
	EXPECT(ibal_when_released(rig.domain, NULL, NULL), -EINVAL);

	others[0] = ibal_domain_create(rig.device);
	others[1] = ibal_domain_shared(rig.device);
	others[2] = ibal_domain_lend(rig.device, second);
	for (int i = 0; i < ARRAY_SIZE(others); i++) {
		EXPECT(ibal_queue_lend(others[i], &attr), -EINVAL);
		EXPECT(ibal_try_destroy(others[i]), 0);
		ibal_put(others[i]);
	}
	EXPECT(atomic_read(&rig.own.flushed), 0);
}

static void the_ready_made_stop_refuses_a_qp_that_it_cannot_drain(struct kunit *test)
{
	struct ibal_queue_attr attr = { .qp = rig_qp(test, IB_QPT_UD) };

	EXPECT(ibal_queue_lend(rig.domain, &attr), -EINVAL);
}

static void ids_are_checked(struct kunit *test)
{
	struct ibal_client_attr attr = { .name = "stranger" };
	struct ibal_client *stranger = ibal_client_open(&attr);
	void *found;
	u64 id = 0;

	EXPECT(ibal_id(rig.domain, &id), 0);
	found = ibal_find(rig.client, IBAL_TYPE_DOMAIN, id);
	KUNIT_EXPECT_PTR_EQ(test, found, rig.domain);
	ibal_put(found);
	EXPECT(ibal_find(rig.client, IBAL_TYPE_QUEUE, id), -ENOENT);
	EXPECT(ibal_find(rig.client, 0, id), -ENOENT);
	EXPECT(ibal_find(rig.client, IBAL_TYPE_DOMAIN, 0), -ENOENT);
	EXPECT(ibal_find(stranger, IBAL_TYPE_DOMAIN, id), -ENOENT);
	EXPECT(ibal_destroy(rig.domain), 0);
	EXPECT(ibal_find(rig.client, IBAL_TYPE_DOMAIN, id), -ENOENT);
	ibal_client_close(stranger);
}

static void an_ended_loan_may_be_freed_under_its_handles(struct kunit *test)
{
	struct ibal_device *same = ibal_device_get(rig.client, rig.ib_device);
	struct ibal_queue *queue = lend_queue(test, stop);
	u64 id;

	KUNIT_EXPECT_PTR_EQ(test, same, rig.device);
	ibal_put(same);
	EXPECT(ibal_try_destroy(rig.domain), -EBUSY);
	EXPECT(atomic_read(&stops), 0);
	EXPECT(ibal_destroy(rig.domain), 0);
	EXPECT(atomic_read(&rig.own.flushed), 1);
	loopback_free(&rig.own);
	kunit_release_action(test, rig_free_pd, rig.pd);

	KUNIT_EXPECT_FALSE(test, ibal_is_live(queue));
	EXPECT(ibal_queue_enter(queue), -ENODEV);
	EXPECT(ibal_id(queue, &id), -ENODEV);
	EXPECT(ibal_destroy(queue), 0);
	EXPECT(atomic_read(&stops), 1);
}

/* A drain fails the QP before it sleeps, so the state shows one that has only begun. */
static void note_early_stop_and_leave(void *queue)
{
	struct ib_qp_init_attr init;
	struct ib_qp_attr attr;

	if (ib_query_qp(rig.own.qp, &attr, IB_QP_STATE, &init) || attr.qp_state != IB_QPS_INIT ||
	    atomic_read(&rig.own.flushed))
		atomic_inc(&stops);
	ibal_queue_leave(queue);
}

static void enter(void *queue)
{
	WARN_ON(ibal_queue_enter(queue));
}

/* In the second round this thread joins the teardown, and so shows how far that can get. */
static void the_ready_made_stop_waits_for_the_gate_and_drains(struct kunit *test)
{
	for (int joins = 0; joins < 2; joins++) {
		struct ibal_queue *queue = lend_queue(test, NULL);
		struct work_struct *leaving;

		/* A thread that has entered would be refused the wait. */
		if (joins)
			flush_work(rig_when_asleep(test, enter, queue));
		else
			ASSERT(ibal_queue_enter(queue), 0);
		EXPECT(ibal_try_destroy(queue), -EBUSY);
		EXPECT(ibal_when_released(queue, rig_called, NULL), 0);
		EXPECT(ibal_when_released(queue, rig_called, NULL), -EALREADY);
		EXPECT(ibal_destroy_async(queue), 0);
		EXPECT(ibal_queue_enter(queue), -ENODEV);
		leaving = rig_when_asleep(test, note_early_stop_and_leave, queue);
		if (joins)
			EXPECT(ibal_destroy(queue), 0);
		flush_work(leaving);
		EXPECT(atomic_read(&stops), 0);
		WAIT_FOR(&rig.called);
		EXPECT(atomic_read(&rig.own.flushed), 1);
		loopback_free(&rig.own);
		ASSERT(loopback_make_idle(&rig.own, rig.pd), 0);
	}
}

static void let_go(void *queue)
{
	ibal_when_released(rig.domain, rig_called, NULL);
	ibal_destroy_async(queue);
	ibal_put(rig.domain);
	ibal_put(queue);
}

static void handles_go_in_a_hard_interrupt(struct kunit *test)
{
	struct ibal_queue *queue = lend_queue(test, stop);

	kunit_remove_action(test, ibal_put, queue);
	kunit_remove_action(test, ibal_put, rig.domain);
	rig_in_hardirq(test, let_go, queue);
	WAIT_FOR(&rig.called);
	EXPECT(atomic_read(&stops), 1);
}

static void a_made_up_lease_is_an_error(struct kunit *test)
{
	struct ibal_cache *cache = ibal_cache_create(rig.domain, NULL);
	struct ibal_cache_owner *owner = ibal_cache_owner_create(cache);
	struct ibal_lease leases[3] = { {}, { .serial = 1 } };

	memset(&leases[2], 0xff, sizeof(leases[2]));
	KUNIT_EXPECT_FALSE(test, IS_ERR(owner));
	for (int i = 0; i < ARRAY_SIZE(leases); i++) {
		KUNIT_EXPECT_TRUE(test, ibal_lease_is_stale(owner, &leases[i]));
		EXPECT(ibal_lease_release(owner, &leases[i]), -EINVAL);
	}
	EXPECT(ibal_try_destroy(owner), 0);
	ibal_put(owner);
	ibal_put(cache);
}

/* Has a peer add 1 to the first word of a region with @access, and returns its status. */
static int add_to_region(struct kunit *test, u64 *word, u32 access)
{
	struct ibal_region_attr attr = { .access = IB_ACCESS_LOCAL_WRITE | access };
	struct ibal_region *region = KEEP(ibal_region_kernel(rig.domain, word, 8, &attr));
	struct ib_sge old = { rig_map_page(test, 0), 8, rig.pd->local_dma_lkey };
	struct ib_atomic_wr add = {
		.wr = { .opcode = IB_WR_ATOMIC_FETCH_AND_ADD, .sg_list = &old, .num_sge = 1 },
		.compare_add = 1,
	};
	struct ibal_extent extent;
	struct loopback peer;
	int status;

	ASSERT(ibal_region_query(region, &extent), 0);
	add.remote_addr = extent.iova;
	add.rkey = extent.rkey;
	status = loopback_make(&peer, rig.pd) ?: loopback_run(&peer, &add.wr, &add.wr);
	loopback_free(&peer);
	EXPECT(ibal_destroy(region), 0);
	return status;
}

static void only_a_region_with_the_atomic_right_takes_atomics(struct kunit *test)
{
	struct ibal_region_attr no_local_write = { .access = IB_ACCESS_REMOTE_ATOMIC };
	u64 *word = rig_zalloc(test, sizeof(*word));

	EXPECT(ibal_region_kernel(rig.domain, word, 8, &no_local_write), -EINVAL);
	KUNIT_EXPECT_GT(test, add_to_region(test, word, IB_ACCESS_REMOTE_WRITE), IB_WC_SUCCESS);
	EXPECT(*word, 0);
	EXPECT(add_to_region(test, word, IB_ACCESS_REMOTE_ATOMIC), IB_WC_SUCCESS);
	EXPECT(*word, 1);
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
	KUNIT_CASE(only_a_region_with_the_atomic_right_takes_atomics),
	{}
};

RIG_SUITE("ibal_capi", set_up, cases);

MODULE_DESCRIPTION("Tests of the core of ibal's C API");
MODULE_LICENSE("GPL");
