// SPDX-License-Identifier: GPL-2.0
/* Stories of clients, domains, lent queues and the life cycle. */

#include "fixture.h"

static void count_up(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	++*(int *)context;
}

static void count_down(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	--*(int *)context;
}

static void clients(void)
{
	int devices = 0;
	struct ibal_client_attr attr = {
		.name = "second", .context = &devices, .add = count_up, .remove = count_down,
	};
	struct ibal_client *client = SWEPT("memory", ibal_client_open_for(THIS_MODULE, &attr));

	ENSURE(ibal_is_live(MADE("none", ibal_device_get(client, fix.ib_device))));
	ENSURE(devices >= 3);
	ibal_client_close(client);
	ENSURE(!devices);
}

static bool domain_works(struct ibal_domain *domain)
{
	struct rdma_ah_attr path = {};

	return !address_of_self(fix.ib_device, &path) &&
	       !IS_ERR(keep(ibal_address_create(domain, &path)));
}

static void domains(void)
{
	ENSURE(domain_works(MADE("memory alloc_pd", ibal_domain_create(fix.device))));
	ENSURE(domain_works(MADE("memory alloc_pd", ibal_domain_shared(fix.device))));
	ENSURE(domain_works(MADE("memory", ibal_domain_lend(fix.device, fix.pd))));
	SWEPT("none", ibal_domain_forbid_relaxed(fix.domain));
}

static void on_release(void *context)
{
	complete(&fix.called);
}

static void life_cycle(void)
{
	struct ibal_queue_attr attr = {};
	struct ibal_queue *queue;
	u64 id = 0;

	ENSURE(!loopback_make(&fix.lent, fix.pd));
	attr.qp = fix.lent.qp;
	/* ib_drain_qp() warns if a verb fails under it, so this has a stop of its own. */
	attr.stop = on_release;
	queue = MADE("memory", ibal_queue_lend(fix.domain, &attr));
	ENSURE(!completion_done(&fix.called));
	if (!SWEPT("none", ibal_queue_enter(queue)))
		ibal_queue_leave(queue);
	MADE("none", ibal_get(queue));
	SWEPT("memory", ibal_id(queue, &id));
	ENSURE(MADE("none", ibal_find(fix.client, IBAL_TYPE_QUEUE, id)) == queue);
	SWEPT("none", ibal_try_destroy(queue));
	ENSURE(was_called());
	SWEPT("none", ibal_when_released(fix.domain, on_release, NULL));
	SWEPT("none", ibal_destroy_async(fix.domain));
	ENSURE(was_called());
}

const struct story tree_stories[] = {
	STORY(clients, "mock_bounce"),
	STORY(domains, "mock_bounce"),
	STORY(life_cycle, "mock_bounce"),
	{}
};
