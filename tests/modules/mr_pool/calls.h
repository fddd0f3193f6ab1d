/* SPDX-License-Identifier: GPL-2.0 */
/* The same names, as a file sees them with the forced include and without. */

#ifndef IBAL_TESTS_MR_POOL_CALLS_H
#define IBAL_TESTS_MR_POOL_CALLS_H

#include <rdma/mr_pool.h>

struct calls {
	const char *name;
	typeof(ib_mr_pool_init) *init;
	typeof(ib_mr_pool_get) *get;
	typeof(ib_mr_pool_put) *put;
	typeof(ib_mr_pool_destroy) *destroy;
	typeof(ib_destroy_qp) *destroy_qp;
};

#define CALLS(name) \
	{ name, ib_mr_pool_init, ib_mr_pool_get, ib_mr_pool_put, ib_mr_pool_destroy, ib_destroy_qp }

extern const struct calls core_calls, drop_in_calls;

#endif /* IBAL_TESTS_MR_POOL_CALLS_H */
