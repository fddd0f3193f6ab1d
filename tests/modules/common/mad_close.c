// SPDX-License-Identifier: GPL-2.0
/*
 * Mends a race in ib_mad, which destroys QP1 while its receive handler may still post to it. A
 * client is removed before the older ones, so this one can drain that queue first.
 */

#include <rdma/ib_mad.h>

#include "env_internal.h"

/* Unregistering the client also removes it from the devices that stay. */
static bool unloading;

static void drain_qp1(struct ib_device *device, void *unused)
{
	struct ib_mad_agent *agent;

	if (READ_ONCE(unloading) || device->ops.driver_id != RDMA_DRIVER_RXE)
		return;
	agent = ib_register_mad_agent(device, 1, IB_QPT_GSI, NULL, 0, NULL, NULL, NULL, 0);
	if (IS_ERR(agent))
		return;
	ib_drain_rq(agent->qp);
	ib_unregister_mad_agent(agent);
}

static struct ib_client client = { .name = "ibal_test_env", .remove = drain_qp1 };

int mad_close_init(void)
{
	return ib_register_client(&client);
}

void mad_close_exit(void)
{
	WRITE_ONCE(unloading, true);
	ib_unregister_client(&client);
}
