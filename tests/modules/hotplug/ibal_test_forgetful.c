// SPDX-License-Identifier: GPL-2.0
/*
 * A ULP that unloads with its client open. It shows the leaked handle in a
 * parameter, so that its next load can check the client and put it.
 */

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <rdma/ibal.h>

#include "under_test.h"

static unsigned long handle;
module_param(handle, ulong, 0400);
MODULE_PARM_DESC(handle, "The client that an earlier load leaked");

static void on_remove(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	if (is_under_test(ib_device))
		pr_info("remove %s\n", dev_name(&ib_device->dev));
}

static int __init forgetful_init(void)
{
	struct ibal_client_attr attr = { .name = "forgetful", .remove = on_remove };
	struct ibal_client *client = (void *)handle;

	if (client) {
		pr_info("the leaked client is %s\n", ibal_is_live(client) ? "live" : "closed");
		ibal_put(client);
		return 0;
	}
	client = ibal_client_open(&attr);
	handle = (unsigned long)client;
	return PTR_ERR_OR_ZERO(client);
}
module_init(forgetful_init);

static void __exit forgetful_exit(void)
{
}
module_exit(forgetful_exit);

MODULE_DESCRIPTION("A ULP that forgets its ibal client");
MODULE_LICENSE("GPL");
