// SPDX-License-Identifier: GPL-2.0
/*
 * The baseline of exposed.rs: whole I/Os of one page by hand, on the null provider, DEPTH at a
 * time.
 *
 * Each posts a receive, and then a registration and a send. When the send and the reply have both
 * completed, it posts an invalidation. As in the NFS client, the messages stay DMA-mapped.
 */

#include "lent.h"

#define DEPTH		32
#define MESSAGE_BYTES	16

struct request {
	struct exposed *all;
	struct ib_cqe sent, replied, invalidated;
	struct ib_mr *mr;
	struct scatterlist sg;
	u64 message, inbox;
	int awaited;
	void *memory;
};

struct exposed {
	struct lent lent;
	struct request requests[DEPTH];
	u32 ended;
	int error;
};

static void end(struct request *request, int error)
{
	request->all->error = request->all->error ?: error;
	request->all->ended++;
}

static void on_invalidated(struct ib_cq *cq, struct ib_wc *wc)
{
	struct request *request = container_of(wc->wr_cqe, struct request, invalidated);

	ib_dma_unmap_sg(cq->device, &request->sg, 1, DMA_FROM_DEVICE);
	ib_mr_pool_put(wc->qp, &wc->qp->rdma_mrs, request->mr);
	end(request, wc->status ? -EIO : 0);
}

static __always_inline void invalidate_if_last(struct request *request, struct ib_wc *wc)
{
	struct ib_send_wr wr;

	if (--request->awaited)
		return;
	wr = (struct ib_send_wr){
		.wr_cqe = &request->invalidated, .opcode = IB_WR_LOCAL_INV,
		.send_flags = IB_SEND_SIGNALED, .ex.invalidate_rkey = request->mr->rkey,
	};
	if (wc->status || ib_post_send(wc->qp, &wr, NULL))
		end(request, -EIO);
}

static void on_sent(struct ib_cq *cq, struct ib_wc *wc)
{
	invalidate_if_last(container_of(wc->wr_cqe, struct request, sent), wc);
}

static void on_replied(struct ib_cq *cq, struct ib_wc *wc)
{
	struct request *request = container_of(wc->wr_cqe, struct request, replied);

	ib_dma_sync_single_for_cpu(cq->device, request->inbox, MESSAGE_BYTES, DMA_BIDIRECTIONAL);
	invalidate_if_last(request, wc);
}

static int start(struct request *request, struct ib_qp *qp)
{
	struct ib_sge inbox = { request->inbox, MESSAGE_BYTES, qp->pd->local_dma_lkey };
	struct ib_sge message = { request->message, MESSAGE_BYTES, inbox.lkey };
	struct ib_recv_wr receive = {
		.wr_cqe = &request->replied, .sg_list = &inbox, .num_sge = 1,
	};
	struct ib_send_wr send = {
		.wr_cqe = &request->sent, .sg_list = &message, .num_sge = 1,
		.opcode = IB_WR_SEND, .send_flags = IB_SEND_SIGNALED,
	};
	struct ib_mr *mr = ib_mr_pool_get(qp, &qp->rdma_mrs);
	struct ib_reg_wr reg;

	if (!mr || !ib_dma_map_sg(qp->device, &request->sg, 1, DMA_FROM_DEVICE) ||
	    ib_map_mr_sg(mr, &request->sg, 1, NULL, SZ_4K) != 1)
		return -EIO;
	ib_update_fast_reg_key(mr, ib_inc_rkey(mr->rkey));
	reg = (struct ib_reg_wr){
		.wr = { .next = &send, .wr_cqe = &request->sent, .opcode = IB_WR_REG_MR },
		.mr = mr, .key = mr->rkey, .access = PEER_MAY_WRITE,
	};
	request->mr = mr;
	request->awaited = 2;
	ib_dma_sync_single_for_device(qp->device, message.addr, MESSAGE_BYTES, DMA_BIDIRECTIONAL);
	return ib_post_recv(qp, &receive, NULL) ?: ib_post_send(qp, &reg.wr, NULL);
}

static int exposed_run(void *state, struct bench_thread *thread, u64 count)
{
	struct exposed *all = state;

	while (count-- && !all->error) {
		all->ended = 0;
		local_bh_disable();
		for (int i = 0; i < DEPTH; i++) {
			int error = start(&all->requests[i], all->lent.qp);

			if (error)
				end(&all->requests[i], error);
		}
		local_bh_enable();
		while (READ_ONCE(all->ended) != DEPTH)
			cond_resched();
	}
	return all->error;
}

/* The second page has the two messages. Direct DMA leaves nothing to unmap. */
static int exposed_setup(void *state, const struct bench_env *env)
{
	struct exposed *all = state;

	for (struct request *request = all->requests; request < all->requests + DEPTH; request++) {
		*request = (struct request){
			all, { on_sent }, { on_replied }, { on_invalidated },
			.memory = kzalloc(2 * PAGE_SIZE, GFP_KERNEL),
		};
		if (!request->memory)
			return -ENOMEM;
		sg_init_one(&request->sg, request->memory, PAGE_SIZE);
		request->message = ib_dma_map_single(env->ib_device, request->memory + PAGE_SIZE,
						     2 * MESSAGE_BYTES, DMA_BIDIRECTIONAL);
		request->inbox = request->message + MESSAGE_BYTES;
	}
	return lent_setup(&all->lent, env, IB_POLL_SOFTIRQ, DEPTH) ?:
	       ib_mr_pool_init(all->lent.qp, &all->lent.qp->rdma_mrs, 4 * DEPTH, IB_MR_TYPE_MEM_REG,
			       257, 0);
}

static void exposed_finish(void *state)
{
	struct exposed *all = state;

	lent_finish(&all->lent);
	for (int i = 0; i < DEPTH; i++)
		kfree(all->requests[i].memory);
}

const struct bench_loop bench_exposed_loops[] = {
	{ "base/exposed", sizeof(struct exposed), exposed_setup, exposed_run, exposed_finish },
	{}
};
