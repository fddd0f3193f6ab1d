// SPDX-License-Identifier: GPL-2.0
/* Operations on the drop-in for ib_mr_pool, whose MRs go with their QP. */

#include <rdma/mr_pool.h>

#include "soak.h"

#define POOL_SIZE 3

int drop_in_set_up(struct ib_qp *qp)
{
	return ib_mr_pool_init(qp, &qp->rdma_mrs, POOL_SIZE, IB_MR_TYPE_MEM_REG, 2, 0);
}

/* need_inval is the ULP's to use, and here marks an MR that is out. */
static struct ib_mr *take(struct ib_qp *qp)
{
	struct ib_mr *mr = ib_mr_pool_get(qp, &qp->rdma_mrs);

	if (mr) {
		holds(!mr->need_inval);
		mr->need_inval = true;
	}
	return mr;
}

static void give_back(struct ib_qp *qp, struct ib_mr *mr)
{
	mr->need_inval = false;
	ib_mr_pool_put(qp, &qp->rdma_mrs, mr);
}

void drop_in_hold(struct lane *lane, struct rnd_state *random)
{
	u32 wanted = 1 + below(random, POOL_SIZE), held;
	struct ib_mr *mrs[POOL_SIZE];

	if (!lane_ok(lane, ibal_queue_enter(lane->queue)))
		return;
	for (held = 0; held < wanted; held++) {
		mrs[held] = take(lane->own.qp);
		if (!mrs[held])
			break;
	}
	for (u32 i = 0; i < held; i++)
		give_back(lane->own.qp, mrs[i]);
	if (held)
		count(DROP_IN_HELD);
	ibal_queue_leave(lane->queue);
}

static bool transfer_through(struct lane *lane, struct ib_mr *mr)
{
	struct ib_reg_wr reg = { .wr.opcode = IB_WR_REG_MR, .mr = mr, .access = ALL_RIGHTS };
	struct ib_send_wr invalidate = { .opcode = IB_WR_LOCAL_INV };
	struct probe *probe = &lane->probe;
	struct scatterlist sg;

	probe_prepare(probe, &lane->random, false);
	sg_init_one(&sg, probe->memory + probe->offset, probe->length);
	if (!holds(ib_dma_map_sg(mr->device, &sg, 1, DMA_BIDIRECTIONAL) == 1) ||
	    !holds(ib_map_mr_sg(mr, &sg, 1, NULL, PAGE_SIZE) == 1))
		return false;
	ib_update_fast_reg_key(mr, ib_inc_rkey(mr->rkey));
	reg.key = mr->rkey;
	invalidate.ex.invalidate_rkey = mr->rkey;
	return lane_post_and_wait(lane, &reg.wr, &reg.wr) &&
	       lane_transfer(lane, mr->iova, mr->rkey) &&
	       lane_post_and_wait(lane, &invalidate, &invalidate);
}

void drop_in_transfer(struct lane *lane)
{
	struct ib_mr *mr;

	if (!lane_ok(lane, ibal_queue_enter(lane->queue)))
		return;
	mr = take(lane->own.qp);
	if (mr) {
		if (transfer_through(lane, mr))
			count(DROP_IN_TRANSFER);
		give_back(lane->own.qp, mr);
	}
	ibal_queue_leave(lane->queue);
}
