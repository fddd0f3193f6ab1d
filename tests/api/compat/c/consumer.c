// SPDX-License-Identifier: GPL-2.0
/*
 * What a released ULP in C may depend on. Add to it, and never change or remove a pin.
 * This file has the macros that take arguments.
 */

#include <rdma/ibal.h>
#include <rdma/ibal_mr_pool.h>

static int __used destroy_qp(struct ib_qp *qp)
{
	return ib_destroy_qp(qp);
}

static struct ibal_conn * __used open_conn(struct ib_qp *qp)
{
	return ibal_conn_open(qp, &(struct ibal_conn_attr){ .min_mrs = 1, .max_mrs = 1 });
}

static struct ibal_client *client;

static int __init consumer_init(void)
{
	client = ibal_client_open(&(struct ibal_client_attr){ .name = "compat_c" });
	return PTR_ERR_OR_ZERO(client);
}
module_init(consumer_init);

static void __exit consumer_exit(void)
{
	ibal_client_close(client);
}
module_exit(consumer_exit);

MODULE_DESCRIPTION("Uses all of ibal's C API");
MODULE_LICENSE("GPL");
