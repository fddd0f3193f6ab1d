// SPDX-License-Identifier: GPL-2.0
/* One client's callbacks sleep while a device comes, changes and goes. The others go on. */

#include "sleepers.h"

enum callback { NONE, ADD, EVENT, REMOVE, STOP };

/* A ULP with a connection on the mock's spare device. */
static struct ulp {
	enum callback slow;
	bool flushes;
	struct ibal_client *client;
	struct ib_device *ib_device;
	struct ib_pd *pd;
	struct ib_cq *cq;
	struct ib_qp *qp;
	atomic_t calls[STOP + 1];
	enum ibal_event last_event;
	struct completion released;
} ulps[3];

/* The slow one is in the middle, so that it is ahead of another in either order. */
static struct ulp * const slow = &ulps[1];
static struct work_struct hotplug;

static void called(struct ulp *ulp, enum callback callback)
{
	if (ulp->flushes)
		flush_ordinary_work(NULL);
	if (ulp->slow == callback)
		fall_asleep(NULL);
	atomic_inc(&ulp->calls[callback]);
}

static void on_add(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	struct ulp *ulp = context;

	if (strcmp(dev_name(&ib_device->dev), "mock_spare"))
		return;
	WRITE_ONCE(ulp->ib_device, ib_device);
	called(ulp, ADD);
}

static void on_remove(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	struct ulp *ulp = context;

	if (ib_device == ulp->ib_device)
		called(ulp, REMOVE);
}

/* The machine's real devices have no port with this number. */
#define SPARE_PORT 250

static void on_event(void *context, struct ibal_device *device, enum ibal_event event, u32 port)
{
	struct ulp *ulp = context;

	if (port != SPARE_PORT)
		return;
	called(ulp, EVENT);
	WRITE_ONCE(ulp->last_event, event);
}

static void on_stop(void *ulp)
{
	called(ulp, STOP);
}

/* The loan has ended. */
static void on_released(void *context)
{
	struct ulp *ulp = context;

	ib_destroy_qp(ulp->qp);
	ib_free_cq(ulp->cq);
	ib_dealloc_pd(ulp->pd);
	complete(&ulp->released);
}

static void plug(struct work_struct *work)
{
	WARN_ON(ibal_mock_add_spare());
}

static void unplug(struct work_struct *work)
{
	ibal_mock_remove_spare();
}

static void start(work_func_t function)
{
	flush_work(&hotplug);
	INIT_WORK(&hotplug, function);
	queue_work(system_long_wq, &hotplug);
}

/* Opens the clients, and starts to add the device. */
static void open_all(struct kunit *test, enum callback slow_callback)
{
	memset(ulps, 0, sizeof(ulps));
	slow->slow = slow_callback;
	slow->flushes = true;
	INIT_WORK(&hotplug, do_nothing);
	for (struct ulp *ulp = ulps; ulp < ulps + ARRAY_SIZE(ulps); ulp++) {
		struct ibal_client_attr attr = { "neighbour", ulp, on_add, on_remove, on_event };

		init_completion(&ulp->released);
		ulp->client = ibal_client_open(&attr);
		KUNIT_ASSERT_NOT_ERR_OR_NULL(test, ulp->client);
	}
	start(plug);
}

/* Gives @ulp a lent queue, and a pool of one MR. */
static void connect(struct kunit *test, struct ulp *ulp)
{
	struct ibal_device *device = KEEP(ibal_device_get(ulp->client, ulp->ib_device));
	struct ibal_queue_attr loan = { .stop = on_stop, .context = ulp };
	struct ibal_fast_reg_attr size = { 1, 1, .max_pages = 1 };
	struct ib_qp_init_attr init;
	struct ibal_domain *domain;

	ulp->pd = ib_alloc_pd(ulp->ib_device, 0);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, ulp->pd);
	ulp->cq = ib_alloc_cq(ulp->ib_device, NULL, 2, 0, IB_POLL_WORKQUEUE);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, ulp->cq);
	init = qp_init_attr(IB_QPT_RC, ulp->cq, 1);
	ulp->qp = ib_create_qp(ulp->pd, &init);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, ulp->qp);
	domain = KEEP(ibal_domain_lend(device, ulp->pd));
	ASSERT(ibal_when_released(domain, on_released, ulp), 0);
	KEEP(ibal_fast_reg_pool_create(domain, &size));
	loan.qp = ulp->qp;
	KEEP(ibal_queue_lend(domain, &loan));
}

static bool others_have(enum callback callback, int count)
{
	return atomic_read(&ulps[0].calls[callback]) == count &&
	       atomic_read(&ulps[2].calls[callback]) == count;
}

static void remove_around(struct kunit *test, enum callback slow_callback)
{
	open_all(test, slow_callback);
	flush_work(&hotplug);
	for (int i = 0; i < ARRAY_SIZE(ulps); i++)
		connect(test, &ulps[i]);
	start(unplug);
	WAIT_ASLEEP(1);
	WAIT_FOR(&ulps[0].released);
	WAIT_FOR(&ulps[2].released);
	KUNIT_EXPECT_TRUE(test, others_have(REMOVE, 1) && others_have(STOP, 1));
	KUNIT_EXPECT_LE(test, mock_mrs(), 1);
	KUNIT_EXPECT_FALSE(test, completion_done(&slow->released));
	KUNIT_EXPECT_TRUE(test, work_busy(&hotplug));
	if (slow_callback == REMOVE) {
		struct ibal_device *device = KEEP(ibal_device_get(slow->client, slow->ib_device));

		/* Its own objects work until it has answered. */
		KEEP(ibal_domain_create(device));
		EXPECT(atomic_read(&slow->calls[STOP]), 0);
	}
	wake_sleepers();
	flush_work(&hotplug);
	KUNIT_EXPECT_TRUE(test, completion_done(&slow->released));
	EXPECT(atomic_read(&slow->calls[REMOVE]), 1);
	EXPECT(atomic_read(&slow->calls[STOP]), 1);
}

static void a_device_goes_around_a_slow_stop(struct kunit *test)
{
	remove_around(test, STOP);
}

static void a_device_goes_around_a_slow_remove(struct kunit *test)
{
	remove_around(test, REMOVE);
}

static void on_revoked(void *unused, int error)
{
	WARN_ON(error);
	rig_called(NULL);
}

/* The rig is a further client, with a connection on a device that stays. */
static void a_stuck_removal_delays_no_revocation_or_teardown(struct kunit *test)
{
	struct ibal_mr_desc key;
	struct ibal_mr *set;
	struct link *link;

	open_all(test, STOP);
	flush_work(&hotplug);
	connect(test, slow);
	link = set_up_link(test, NULL);
	set = map_set(test, PAGE_SIZE, PEER_MAY_WRITE);
	key = describe(test, set);
	ASSERT(register_set(test, link, set), IB_WC_SUCCESS);
	start(unplug);
	WAIT_ASLEEP(1);

	ASSERT(ibal_mr_revoke_async(set, on_revoked, NULL), 0);
	WAIT_FOR(&rig.called);
	EXPECT(link->stops, 1);
	expect_refused(test, IB_WR_RDMA_WRITE, key);
	ASSERT(ibal_when_released(rig.domain, rig_called, NULL), 0);
	EXPECT(ibal_destroy_async(rig.domain), 0);
	WAIT_FOR(&rig.called);
	KUNIT_EXPECT_TRUE(test, work_busy(&hotplug));
}

static void a_device_comes_around_a_slow_add(struct kunit *test)
{
	rig_shorten(test, &ibal_timeouts.add);
	open_all(test, ADD);
	WAIT_ASLEEP(1);
	WAIT_UNTIL(others_have(ADD, 1));
	/* The registration ends, and with it the core's hold on all devices. */
	WAIT_UNTIL(!work_busy(&hotplug));
	start(unplug);
	WAIT_UNTIL(others_have(REMOVE, 1));
	EXPECT(atomic_read(&slow->calls[REMOVE]), 0);
	wake_sleepers();
	flush_work(&hotplug);
	EXPECT(atomic_read(&slow->calls[ADD]), 1);
	EXPECT(atomic_read(&slow->calls[REMOVE]), 1);
}

/* The core passes these on without a look at the port. */
static void send_event(struct kunit *test, enum ib_event_type type, int total)
{
	struct ib_event event = { slow->ib_device, .element.port_num = SPARE_PORT, .event = type };

	ib_dispatch_event(&event);
	WAIT_UNTIL(others_have(EVENT, total));
}

static void events_go_around_a_slow_client(struct kunit *test)
{
	int total = 0;

	open_all(test, EVENT);
	flush_work(&hotplug);
	/* More than ibal keeps for one client. */
	while (total < 50)
		send_event(test, IB_EVENT_SM_CHANGE, ++total);
	WAIT_ASLEEP(1);
	wake_sleepers();
	WAIT_UNTIL(READ_ONCE(slow->last_event) == IBAL_EVENT_PORT_CHANGED);
}

static void tear_down(struct kunit *test)
{
	wake_sleepers();
	start(unplug);
	flush_work(&hotplug);
	for (int i = 0; i < ARRAY_SIZE(ulps); i++)
		ibal_client_close(ulps[i].client);
	KUNIT_EXPECT_GT(test, atomic_read(&sleepers.flushed), 0);
	EXPECT(atomic_read(&sleepers.forbidden), 0);
	rig_exit(test);
}

static struct kunit_case cases[] = {
	KUNIT_CASE(a_device_goes_around_a_slow_stop),
	KUNIT_CASE(a_device_goes_around_a_slow_remove),
	KUNIT_CASE(a_stuck_removal_delays_no_revocation_or_teardown),
	KUNIT_CASE(a_device_comes_around_a_slow_add),
	KUNIT_CASE(events_go_around_a_slow_client),
	{}
};

static struct kunit_suite suite = {
	.name = "ibal_slow_client", .init = sleepers_init, .exit = tear_down, .test_cases = cases,
};

kunit_test_suite(suite);
