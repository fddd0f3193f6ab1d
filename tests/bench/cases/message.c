// SPDX-License-Identifier: GPL-2.0
/*
 * The baselines of message.rs: a receive and a send of 16 bytes that stay DMA-mapped, DEPTH at a
 * time. Each request keeps its receive buffer. Its send buffer comes from an llist, as in svcrdma,
 * or is its own too, as in NVMe.
 */

#include <linux/llist.h>

#include "lent.h"

#define DEPTH		32
#define MESSAGE_BYTES	16

struct buffer {
	struct ib_cqe cqe;
	struct llist_node node;
	struct messages *all;
	u64 *bytes;
	u64 dma;
};

struct messages {
	struct lent lent;
	struct page *page;
	u64 page_dma;
	spinlock_t lock;	/* for llist_del_first() */
	struct llist_head free;
	u32 received;
	int error;
	struct buffer inboxes[DEPTH], outboxes[DEPTH];
};

static void on_received(struct ib_cq *cq, struct ib_wc *wc)
{
	struct buffer *inbox = container_of(wc->wr_cqe, struct buffer, cqe);

	ib_dma_sync_single_for_cpu(cq->device, inbox->dma, wc->byte_len, DMA_BIDIRECTIONAL);
	if (wc->status || wc->byte_len != MESSAGE_BYTES)
		inbox->all->error = -EIO;
	inbox->all->received++;
}

static void on_sent(struct ib_cq *cq, struct ib_wc *wc)
{
	if (wc->status)
		container_of(wc->wr_cqe, struct buffer, cqe)->all->error = -EIO;
}

static void on_sent_pooled(struct ib_cq *cq, struct ib_wc *wc)
{
	struct buffer *outbox = container_of(wc->wr_cqe, struct buffer, cqe);

	on_sent(cq, wc);
	llist_add(&outbox->node, &outbox->all->free);
}

static __always_inline struct buffer *get_outbox(struct messages *all)
{
	struct llist_node *node;

	spin_lock(&all->lock);
	node = llist_del_first(&all->free);
	spin_unlock(&all->lock);
	return node ? llist_entry(node, struct buffer, node) : NULL;
}

static __always_inline int exchange(struct ib_qp *qp, struct buffer *inbox, struct buffer *outbox)
{
	struct ib_sge into = { inbox->dma, MESSAGE_BYTES, qp->pd->local_dma_lkey };
	struct ib_sge from = { outbox->dma, MESSAGE_BYTES, into.lkey };
	struct ib_recv_wr receive = { .wr_cqe = &inbox->cqe, .sg_list = &into, .num_sge = 1 };
	struct ib_send_wr send = {
		.wr_cqe = &outbox->cqe, .sg_list = &from, .num_sge = 1,
		.opcode = IB_WR_SEND, .send_flags = IB_SEND_SIGNALED,
	};

	outbox->bytes[0] = 1;
	outbox->bytes[1] = 2;
	ib_dma_sync_single_for_device(qp->device, into.addr, MESSAGE_BYTES, DMA_BIDIRECTIONAL);
	ib_dma_sync_single_for_device(qp->device, from.addr, MESSAGE_BYTES, DMA_BIDIRECTIONAL);
	return ib_post_recv(qp, &receive, NULL) ?: ib_post_send(qp, &send, NULL);
}

static __always_inline int run(struct messages *all, u64 count, bool pooled)
{
	int error = 0;

	while (count-- && !error) {
		all->received = 0;
		local_bh_disable();
		for (int i = 0; i < DEPTH && !error; i++) {
			struct buffer *outbox = pooled ? get_outbox(all) : &all->outboxes[i];

			error = outbox ? exchange(all->lent.qp, &all->inboxes[i], outbox) : -EAGAIN;
		}
		local_bh_enable();
		while (!error && READ_ONCE(all->received) < DEPTH)
			cond_resched();
	}
	return error ?: all->error;
}

static int run_pooled(void *state, struct bench_thread *thread, u64 count)
{
	return run(state, count, true);
}

static int run_unpooled(void *state, struct bench_thread *thread, u64 count)
{
	return run(state, count, false);
}

static void init_buffer(struct messages *all, struct buffer *buffer, int index,
			void (*done)(struct ib_cq *cq, struct ib_wc *wc))
{
	buffer->cqe.done = done;
	buffer->all = all;
	buffer->bytes = page_address(all->page) + index * MESSAGE_BYTES;
	buffer->dma = all->page_dma + index * MESSAGE_BYTES;
}

static int set_up(struct messages *all, const struct bench_env *env,
		  void (*sent)(struct ib_cq *cq, struct ib_wc *wc))
{
	int error = lent_setup(&all->lent, env, IB_POLL_SOFTIRQ, DEPTH);

	if (error)
		return error;
	all->page = alloc_page(GFP_KERNEL);
	if (!all->page)
		return -ENOMEM;
	all->page_dma = ib_dma_map_page(env->ib_device, all->page, 0, PAGE_SIZE, DMA_BIDIRECTIONAL);
	spin_lock_init(&all->lock);
	for (int i = 0; i < DEPTH; i++) {
		init_buffer(all, &all->inboxes[i], i, on_received);
		init_buffer(all, &all->outboxes[i], DEPTH + i, sent);
		llist_add(&all->outboxes[i].node, &all->free);
	}
	return 0;
}

static int set_up_pooled(void *state, const struct bench_env *env)
{
	return set_up(state, env, on_sent_pooled);
}

static int set_up_unpooled(void *state, const struct bench_env *env)
{
	return set_up(state, env, on_sent);
}

static void finish(void *state)
{
	struct messages *all = state;

	if (all->page) {
		ib_dma_unmap_page(all->lent.pd->device, all->page_dma, PAGE_SIZE,
				  DMA_BIDIRECTIONAL);
		put_page(all->page);
	}
	lent_finish(&all->lent);
}

const struct bench_loop bench_message_loops[] = {
	{ "base/message", sizeof(struct messages), set_up_pooled, run_pooled, finish },
	{ "base/message_unpooled", sizeof(struct messages), set_up_unpooled, run_unpooled, finish },
	{}
};
