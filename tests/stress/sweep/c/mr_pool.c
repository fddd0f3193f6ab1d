// SPDX-License-Identifier: GPL-2.0
/* The story of the drop-in for ib_mr_pool. */

#include "fixture.h"

#include <rdma/ibal_mr_pool.h>

static void drop_in(void)
{
	struct list_head *list;
	struct ib_mr *mrs[2];
	struct ib_qp *qp;

	if (!ENSURE(!loopback_make(&fix.lent, fix.pd)))
		return;
	qp = fix.lent.qp;
	list = &qp->rdma_mrs;
	SWEPT("memory alloc_mr", ibal_mr_pool_init(qp, list, 2, IB_MR_TYPE_MEM_REG, 4, 0));
	for (int at = 0; at < 2; at++)
		mrs[at] = SWEPT("none", ibal_mr_pool_get(qp, list));
	ENSURE(!ibal_mr_pool_get(qp, list));
	for (int at = 0; at < 2 && ENSURE(mrs[at]); at++)
		ibal_mr_pool_put(qp, list, mrs[at]);
	if (!SWEPT("dereg_mr destroy_qp", ibal_mr_pool_destroy_qp(qp, NULL)))
		fix.lent.qp = NULL;
}

const struct story mr_pool_stories[] = {
	STORY(drop_in, "mock_iommu"),
	{}
};
