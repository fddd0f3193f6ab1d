// SPDX-License-Identifier: GPL-2.0
/* A ULP that fills the tree with domains on the device under test. */

#include <rdma/ibal.h>

#include "common/env.h"

static unsigned int count;
module_param(count, uint, 0444);
MODULE_PARM_DESC(count, "How many domains to make");

static struct ibal_client *client;
static struct ibal_domain **domains;

static void on_add(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	if (strcmp(dev_name(&ib_device->dev), ibal_test_env.device))
		return;
	for (unsigned int i = 0; i < count && !domains[i]; i++)
		domains[i] = ibal_domain_shared(device);
}

static int __init crowd_init(void)
{
	struct ibal_client_attr attr = { .name = "crowd", .add = on_add };

	domains = kvzalloc_objs(*domains, count);
	if (!domains)
		return -ENOMEM;
	client = ibal_client_open(&attr);
	if (IS_ERR(client))
		kvfree(domains);
	return PTR_ERR_OR_ZERO(client);
}
module_init(crowd_init);

static void __exit crowd_exit(void)
{
	ibal_client_close(client);
	for (unsigned int i = 0; i < count; i++)
		ibal_put(domains[i]);
	kvfree(domains);
}
module_exit(crowd_exit);

MODULE_DESCRIPTION("A ULP with very many objects");
MODULE_LICENSE("GPL");
