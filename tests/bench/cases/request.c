// SPDX-License-Identifier: GPL-2.0
/*
 * Whole requests on the null provider, DEPTH at a time, by hand and on the request API. Each has
 * args[0] pages, which are scattered unless args[1] makes them one folio.
 *
 * Each posts a receive, and then a registration and a send. After the reply it posts an
 * invalidation. As in the NFS client, the messages stay DMA-mapped. The loop by hand is also the
 * baseline of exposed.rs.
 */

#include "lent.h"

#define DEPTH		32
#define MESSAGE_BYTES	16
#define MAX_PAGES	256
#define POOL_MRS	128

struct io {
	struct requests *all;
	struct ib_cqe replied;
	/* By hand. */
	struct ib_cqe sent, invalidated;
	struct ib_mr *mr;
	int awaited;
	/* With ibal. */
	struct ibal_io io;
	u64 message, inbox;
	struct ibal_mr_desc desc;
	struct scatterlist sg[MAX_PAGES];
};

struct requests {
	struct lent lent;
	struct ibal_conn *conn;
	struct page *block, *messages;
	u64 messages_dma;
	u32 entries, ended;
	int error;
	struct io ios[DEPTH];
};

static void end(struct io *io, int error)
{
	io->all->error = io->all->error ?: error;
	io->all->ended++;
}

/* Posts the receive, and has @post post the send. */
static __always_inline int post_messages(struct io *io, struct ib_qp *qp, struct ib_cqe *sent,
					 int (*post)(struct io *io, struct ib_qp *qp,
						     struct ib_send_wr *send))
{
	struct ib_sge inbox = { io->inbox, MESSAGE_BYTES, qp->pd->local_dma_lkey };
	struct ib_sge message = { io->message, MESSAGE_BYTES, inbox.lkey };
	struct ib_recv_wr receive = { .wr_cqe = &io->replied, .sg_list = &inbox, .num_sge = 1 };
	struct ib_send_wr send = {
		.wr_cqe = sent, .sg_list = &message, .num_sge = 1,
		.opcode = IB_WR_SEND, .send_flags = IB_SEND_SIGNALED,
	};

	ib_dma_sync_single_for_device(qp->device, message.addr, MESSAGE_BYTES, DMA_BIDIRECTIONAL);
	return ib_post_recv(qp, &receive, NULL) ?: post(io, qp, &send);
}

/* By hand */

static void on_invalidated(struct ib_cq *cq, struct ib_wc *wc)
{
	struct io *io = container_of(wc->wr_cqe, struct io, invalidated);

	ib_dma_unmap_sg(cq->device, io->sg, io->all->entries, DMA_FROM_DEVICE);
	ib_mr_pool_put(wc->qp, &wc->qp->rdma_mrs, io->mr);
	end(io, wc->status ? -EIO : 0);
}

static __always_inline void invalidate_if_last(struct io *io, struct ib_wc *wc)
{
	struct ib_send_wr wr;

	if (--io->awaited)
		return;
	wr = (struct ib_send_wr){
		.wr_cqe = &io->invalidated, .opcode = IB_WR_LOCAL_INV,
		.send_flags = IB_SEND_SIGNALED, .ex.invalidate_rkey = io->mr->rkey,
	};
	if (wc->status || ib_post_send(wc->qp, &wr, NULL))
		end(io, -EIO);
}

static void on_sent(struct ib_cq *cq, struct ib_wc *wc)
{
	invalidate_if_last(container_of(wc->wr_cqe, struct io, sent), wc);
}

static void on_replied(struct ib_cq *cq, struct ib_wc *wc)
{
	struct io *io = container_of(wc->wr_cqe, struct io, replied);

	ib_dma_sync_single_for_cpu(cq->device, io->inbox, MESSAGE_BYTES, DMA_BIDIRECTIONAL);
	invalidate_if_last(io, wc);
}

static __always_inline int send_by_hand(struct io *io, struct ib_qp *qp, struct ib_send_wr *send)
{
	struct ib_reg_wr reg = {
		.wr = { .next = send, .wr_cqe = &io->sent, .opcode = IB_WR_REG_MR },
		.mr = io->mr, .key = io->mr->rkey, .access = PEER_MAY_WRITE,
	};

	return ib_post_send(qp, &reg.wr, NULL);
}

static __always_inline int start_by_hand(struct requests *all, struct io *io)
{
	struct ib_qp *qp = all->lent.qp;
	struct ib_mr *mr = ib_mr_pool_get(qp, &qp->rdma_mrs);
	int count = ib_dma_map_sg(qp->device, io->sg, all->entries, DMA_FROM_DEVICE);

	if (!mr || !count || ib_map_mr_sg(mr, io->sg, count, NULL, SZ_4K) != count)
		return -EIO;
	ib_update_fast_reg_key(mr, ib_inc_rkey(mr->rkey));
	io->desc.address = mr->iova;
	io->desc.length = mr->length;
	io->desc.rkey = mr->rkey;
	io->mr = mr;
	io->awaited = 2;
	return post_messages(io, qp, &io->sent, send_by_hand);
}

/* With ibal, which DMA-maps the list unless the ULP has, as NVMe does. */

static void on_done(struct ibal_io *io, int err)
{
	end(container_of(io, struct io, io), err);
}

static void on_done_mapped(struct ibal_io *done, int err)
{
	struct io *io = container_of(done, struct io, io);

	ib_dma_unmap_sg(io->all->lent.qp->device, io->sg, io->all->entries, DMA_FROM_DEVICE);
	end(io, err);
}

static void on_failed(struct ib_cq *cq, struct ib_wc *wc)
{
	WARN_ON(1);
}

static void finish_with_ibal(struct ib_cq *cq, struct ib_wc *wc)
{
	struct io *io = container_of(wc->wr_cqe, struct io, replied);

	ib_dma_sync_single_for_cpu(cq->device, io->inbox, MESSAGE_BYTES, DMA_BIDIRECTIONAL);
	if (ibal_io_finish(io->all->conn, &io->io, wc) != 1)
		end(io, -EIO);
}

static __always_inline int send_with_ibal(struct io *io, struct ib_qp *qp, struct ib_send_wr *send)
{
	return ibal_io_send(io->all->conn, &io->io, send);
}

static __always_inline int start_list(struct requests *all, struct io *io, u32 count, u32 flags)
{
	struct ibal_mr_map_attr attr = {
		.sg = io->sg, .count = count, .access = PEER_MAY_WRITE, .flags = flags,
	};

	if (ibal_io_map(all->conn, &io->io, &attr, &io->desc, 1) != 1)
		return -EIO;
	return post_messages(io, all->lent.qp, NULL, send_with_ibal);
}

static __always_inline int start_with_ibal(struct requests *all, struct io *io)
{
	return start_list(all, io, all->entries, 0);
}

static __always_inline int start_mapped(struct requests *all, struct io *io)
{
	int count = ib_dma_map_sg(all->lent.qp->device, io->sg, all->entries, DMA_FROM_DEVICE);

	return count ? start_list(all, io, count, IBAL_MR_DMA_MAPPED) : -EIO;
}

static __always_inline int run(struct requests *all, u64 count,
			       int (*start)(struct requests *all, struct io *io))
{
	while (count-- && !all->error) {
		all->ended = 0;
		local_bh_disable();
		for (struct io *io = all->ios; io < all->ios + DEPTH; io++) {
			int error = start(all, io);

			if (error)
				end(io, error);
		}
		local_bh_enable();
		while (READ_ONCE(all->ended) < DEPTH)
			cond_resched();
	}
	return all->error;
}

static int run_by_hand(void *state, struct bench_thread *thread, u64 count)
{
	return run(state, count, start_by_hand);
}

static int run_with_ibal(void *state, struct bench_thread *thread, u64 count)
{
	return run(state, count, start_with_ibal);
}

static int run_mapped(void *state, struct bench_thread *thread, u64 count)
{
	return run(state, count, start_mapped);
}

/* The provider moves no data, so the requests can share their pages. */
static int set_up(struct requests *all, const struct bench_env *env,
		  void (*replied)(struct ib_cq *cq, struct ib_wc *wc))
{
	u32 pages = env->args[0], length = env->args[1] ? pages * PAGE_SIZE : PAGE_SIZE;
	int error = lent_setup(&all->lent, env, IB_POLL_SOFTIRQ, DEPTH);

	if (error || pages > MAX_PAGES)
		return error ?: -E2BIG;
	all->block = alloc_pages(GFP_KERNEL | __GFP_COMP, get_order(pages * PAGE_SIZE));
	all->messages = alloc_page(GFP_KERNEL);
	if (!all->block || !all->messages)
		return -ENOMEM;
	all->messages_dma = ib_dma_map_page(env->ib_device, all->messages, 0, PAGE_SIZE,
					    DMA_BIDIRECTIONAL);
	all->entries = pages * PAGE_SIZE / length;
	for (int i = 0; i < DEPTH; i++) {
		struct io *io = &all->ios[i];

		io->all = all;
		io->replied.done = replied;
		io->sent.done = on_sent;
		io->invalidated.done = on_invalidated;
		io->message = all->messages_dma + 2 * i * MESSAGE_BYTES;
		io->inbox = io->message + MESSAGE_BYTES;
		sg_init_table(io->sg, all->entries);
		/* Backwards, so that no page continues the one before. */
		for (u32 j = 0; j < all->entries; j++)
			sg_set_page(&io->sg[j], all->block + (all->entries - 1 - j), length, 0);
	}
	return 0;
}

static int set_up_by_hand(void *state, const struct bench_env *env)
{
	struct requests *all = state;

	return set_up(all, env, on_replied) ?:
	       ib_mr_pool_init(all->lent.qp, &all->lent.qp->rdma_mrs, POOL_MRS, IB_MR_TYPE_MEM_REG,
			       MAX_PAGES + 1, 0);
}

static int open_conn(struct requests *all, const struct bench_env *env, u32 flags)
{
	struct ibal_conn_attr attr = {
		.done = flags ? on_done_mapped : on_done, .failed = on_failed,
		.min_mrs = POOL_MRS, .max_mrs = POOL_MRS, .max_pages = MAX_PAGES + 1,
		.flags = flags,
	};

	return set_up(all, env, finish_with_ibal) ?:
	       bench_keep(all->conn, ibal_conn_open(all->lent.qp, &attr));
}

static int set_up_with_ibal(void *state, const struct bench_env *env)
{
	return open_conn(state, env, 0);
}

static int set_up_mapped(void *state, const struct bench_env *env)
{
	return open_conn(state, env, IBAL_FAST_REG_DMA_MAPPED);
}

static void finish(void *state)
{
	struct requests *all = state;

	ibal_conn_close(all->conn);
	if (all->entries)
		ib_dma_unmap_page(all->lent.pd->device, all->messages_dma, PAGE_SIZE,
				  DMA_BIDIRECTIONAL);
	lent_finish(&all->lent);
	if (all->block)
		put_page(all->block);
	if (all->messages)
		put_page(all->messages);
}

const struct bench_loop bench_request_loops[] = {
	{ "base/request", sizeof(struct requests), set_up_by_hand, run_by_hand, finish },
	{ "c/request", sizeof(struct requests), set_up_with_ibal, run_with_ibal, finish },
	{ "c/request_mapped", sizeof(struct requests), set_up_mapped, run_mapped, finish },
	{}
};
