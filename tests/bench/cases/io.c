// SPDX-License-Identifier: GPL-2.0
/*
 * Whole I/Os of args[0] bytes on a self-connected QP, by hand and through ibal.
 *
 * A cycle registers memory and sends a request, has the peer write the memory,
 * and invalidates it. A lazy cycle writes from an MR, and leaves the key to the
 * next registration.
 */

/* The budgets include what rxe spends on this timer. */
#define LOOPBACK_ACK_TIMEOUT 20
#include "common/qp.h"
#include "bench.h"

#define PEER_MAY_WRITE	(IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_WRITE)
#define MESSAGE_BYTES	16
#define MAX_PAGES	256

struct io {
	struct ib_device *device;
	struct ib_pd *pd;
	struct ib_cq *cq;
	struct ib_qp *qp;
	struct ib_cqe cqe, received;
	struct completion done;
	struct ib_wc wc;
	struct scatterlist sg;
	void *memory, *peer, *message, *inbox;
	u32 length;
	/* The peer's memory for lazy cycles, and the baseline's MR. */
	struct ib_mr *target, *mr;
	bool registered;
	struct ibal_domain *domain;
	struct ibal_queue *queue;
	struct ibal_fast_reg_pool *pool;
};

static void on_completion(struct ib_cq *cq, struct ib_wc *wc)
{
	struct io *io = container_of(wc->wr_cqe, struct io, cqe);

	io->wc = *wc;
	complete(&io->done);
}

static void on_receive(struct ib_cq *cq, struct ib_wc *wc)
{
}

static int post_and_wait(struct io *io, struct ib_send_wr *wr)
{
	int error = ib_post_send(io->qp, wr, NULL);

	if (error)
		return error;
	wait_for_completion(&io->done);
	return io->wc.status ? -EIO : 0;
}

/* rxe's DMA is virtual, so there is nothing to unmap. */
static struct ib_sge local(struct io *io, void *bytes, u32 length)
{
	u64 address = ib_dma_map_single(io->device, bytes, length, DMA_BIDIRECTIONAL);

	return (struct ib_sge){ address, length, io->pd->local_dma_lkey };
}

static struct ib_rdma_wr signalled(struct io *io, int opcode, struct ib_sge *sge)
{
	return (struct ib_rdma_wr){
		.wr = {
			.wr_cqe = &io->cqe, .sg_list = sge, .num_sge = 1,
			.opcode = opcode, .send_flags = IB_SEND_SIGNALED,
		},
	};
}

static int expect_request(struct io *io)
{
	struct ib_sge sge = local(io, io->inbox, MESSAGE_BYTES);
	struct ib_recv_wr wr = { .wr_cqe = &io->received, .sg_list = &sge, .num_sge = 1 };

	return ib_post_recv(io->qp, &wr, NULL);
}

static int peer_writes(struct io *io, u64 address, u32 rkey)
{
	struct ib_sge sge = local(io, io->peer, io->length);
	struct ib_rdma_wr write = signalled(io, IB_WR_RDMA_WRITE, &sge);

	write.remote_addr = address;
	write.rkey = rkey;
	return post_and_wait(io, &write.wr);
}

static int load_by_hand(struct io *io, struct ib_mr *mr, struct ib_reg_wr *reg, int access)
{
	if (!ib_dma_map_sg(io->device, &io->sg, 1, DMA_BIDIRECTIONAL) ||
	    ib_map_mr_sg(mr, &io->sg, 1, NULL, PAGE_SIZE) != 1)
		return -EIO;
	ib_update_fast_reg_key(mr, ib_inc_rkey(mr->rkey));
	*reg = (struct ib_reg_wr){
		.wr = { .wr_cqe = &io->cqe, .opcode = IB_WR_REG_MR },
		.mr = mr, .key = mr->rkey, .access = access,
	};
	return 0;
}

static int cycle_by_hand(struct io *io)
{
	struct ib_sge sge = local(io, io->message, MESSAGE_BYTES);
	struct ib_rdma_wr send = signalled(io, IB_WR_SEND, &sge);
	struct ib_send_wr invalidate = {
		.wr_cqe = &io->cqe, .opcode = IB_WR_LOCAL_INV, .send_flags = IB_SEND_SIGNALED,
	};
	struct ib_reg_wr reg;
	int error = expect_request(io) ?: load_by_hand(io, io->mr, &reg, PEER_MAY_WRITE);

	reg.wr.next = &send.wr;
	invalidate.ex.invalidate_rkey = io->mr->rkey;
	error = error ?: post_and_wait(io, &reg.wr) ?:
		peer_writes(io, io->mr->iova, io->mr->rkey) ?: post_and_wait(io, &invalidate);
	ib_dma_unmap_sg(io->device, &io->sg, 1, DMA_BIDIRECTIONAL);
	return error;
}

static struct ibal_mr *load_from_pool(struct io *io, struct ibal_mr_desc *desc, u32 access)
{
	struct ibal_mr_map_attr attr = { .sg = &io->sg, .count = 1, .access = access };
	struct ibal_mr *set = ibal_mr_get(io->pool, 0);

	if (ibal_mr_map(set, &attr) == io->length && !ibal_mr_describe(set, desc))
		return set;
	ibal_mr_put(set);
	return NULL;
}

static int give_back(struct ibal_mr *set, int error)
{
	if (!error)
		return ibal_mr_put(set);
	ibal_mr_revoke(set);
	return error;
}

static int cycle_from_pool(struct io *io)
{
	struct ib_sge sge = local(io, io->message, MESSAGE_BYTES);
	struct ib_rdma_wr send = signalled(io, IB_WR_SEND, &sge);
	struct ibal_mr_desc desc;
	struct ibal_mr *set = load_from_pool(io, &desc, PEER_MAY_WRITE);
	union ibal_wr wrs[2];
	int error;

	if (!set || ibal_mr_register(set, io->queue, wrs, 2, &send.wr) != 1)
		return give_back(set, -EIO);
	error = expect_request(io) ?: post_and_wait(io, &wrs[0].wr) ?:
		peer_writes(io, desc.address, desc.rkey);
	if (!error && ibal_mr_invalidate(set, wrs, 1, &io->cqe) != 1)
		error = -EIO;
	return give_back(set, error ?: post_and_wait(io, &wrs[0].wr) ?:
			 ibal_mr_complete(set, &io->wc));
}

static struct ib_rdma_wr write_to_target(struct io *io, struct ib_sge *sge)
{
	struct ib_rdma_wr write = signalled(io, IB_WR_RDMA_WRITE, sge);

	write.remote_addr = io->target->iova;
	write.rkey = io->target->rkey;
	return write;
}

static int lazy_by_hand(struct io *io)
{
	struct ib_send_wr invalidate = {
		.wr_cqe = &io->cqe, .opcode = IB_WR_LOCAL_INV, .ex.invalidate_rkey = io->mr->rkey,
	};
	struct ib_reg_wr reg;
	int error = load_by_hand(io, io->mr, &reg, 0);
	struct ib_sge sge = { io->mr->iova, io->length, io->mr->lkey };
	struct ib_rdma_wr write = write_to_target(io, &sge);

	invalidate.next = &reg.wr;
	reg.wr.next = &write.wr;
	error = error ?: post_and_wait(io, io->registered ? &invalidate : &reg.wr);
	io->registered = true;
	ib_dma_unmap_sg(io->device, &io->sg, 1, DMA_BIDIRECTIONAL);
	return error;
}

static int lazy_from_pool(struct io *io)
{
	struct ibal_mr_desc desc = {};
	struct ibal_mr *set = load_from_pool(io, &desc, 0);
	struct ib_sge sge = { desc.address, desc.length, desc.lkey };
	struct ib_rdma_wr write = write_to_target(io, &sge);
	union ibal_wr wrs[2];

	if (!set || ibal_mr_register(set, io->queue, wrs, 2, &write.wr) < 0)
		return give_back(set, -EIO);
	return give_back(set, post_and_wait(io, &wrs[0].wr) ?: ibal_mr_complete(set, &io->wc));
}

static int connect(struct io *io, const struct bench_env *env)
{
	struct ib_qp_init_attr init = {
		.qp_type = IB_QPT_RC, .sq_sig_type = IB_SIGNAL_REQ_WR,
		.send_cq = io->cq, .recv_cq = io->cq,
		.cap = { .max_send_wr = 8, .max_recv_wr = 8, .max_send_sge = 1, .max_recv_sge = 1 },
	};
	struct ibal_fast_reg_attr one = { .min = 1, .max = 1, .max_pages = MAX_PAGES };

	return bench_keep(io->qp, ib_create_qp(io->pd, &init)) ?: connect_to_self(io->qp) ?:
	       bench_keep(io->domain, ibal_domain_lend(env->device, io->pd)) ?:
	       bench_keep(io->queue,
			  ibal_queue_lend(io->domain, &(struct ibal_queue_attr){ .qp = io->qp })) ?:
	       bench_keep(io->pool, ibal_fast_reg_pool_create(io->domain, &one));
}

static int io_setup(void *state, const struct bench_env *env)
{
	struct io *io = state;
	struct ib_reg_wr reg;
	int error;

	io->device = env->ib_device;
	io->length = env->args[0];
	io->cqe.done = on_completion;
	io->received.done = on_receive;
	init_completion(&io->done);
	io->memory = kzalloc(io->length, GFP_KERNEL);
	io->peer = kzalloc(io->length, GFP_KERNEL);
	io->message = kzalloc(2 * MESSAGE_BYTES, GFP_KERNEL);
	if (!io->memory || !io->peer || !io->message)
		return -ENOMEM;
	io->inbox = io->message + MESSAGE_BYTES;
	sg_init_one(&io->sg, io->peer, io->length);
	error = bench_keep(io->pd, ib_alloc_pd(io->device, 0)) ?:
		bench_keep(io->cq, ib_alloc_cq(io->device, NULL, 16, 0, IB_POLL_SOFTIRQ)) ?:
		connect(io, env) ?:
		bench_keep(io->mr, ib_alloc_mr(io->pd, IB_MR_TYPE_MEM_REG, MAX_PAGES)) ?:
		bench_keep(io->target, ib_alloc_mr(io->pd, IB_MR_TYPE_MEM_REG, MAX_PAGES)) ?:
		load_by_hand(io, io->target, &reg, PEER_MAY_WRITE);
	reg.wr.send_flags = IB_SEND_SIGNALED;
	sg_init_one(&io->sg, io->memory, io->length);
	return error ?: post_and_wait(io, &reg.wr);
}

static void io_finish(void *state)
{
	struct io *io = state;

	if (io->domain)
		ibal_destroy(io->domain);
	ibal_put(io->pool);
	ibal_put(io->queue);
	ibal_put(io->domain);
	if (io->qp)
		ib_destroy_qp(io->qp);
	if (io->target)
		ib_dereg_mr(io->target);
	if (io->mr)
		ib_dereg_mr(io->mr);
	if (io->cq)
		ib_free_cq(io->cq);
	if (io->pd)
		ib_dealloc_pd(io->pd);
	kfree(io->memory);
	kfree(io->peer);
	kfree(io->message);
}

#define DEFINE_REPEAT(cycle)								\
static int repeat_##cycle(void *state, struct bench_thread *thread, u64 count)		\
{											\
	int error = 0;									\
											\
	while (!error && count--)							\
		error = cycle(state);							\
	return error;									\
}

DEFINE_REPEAT(cycle_by_hand)
DEFINE_REPEAT(cycle_from_pool)
DEFINE_REPEAT(lazy_by_hand)
DEFINE_REPEAT(lazy_from_pool)

const struct bench_loop bench_io_loops[] = {
	{ "base/io_cycle", sizeof(struct io), io_setup, repeat_cycle_by_hand, io_finish },
	{ "c/io_cycle", sizeof(struct io), io_setup, repeat_cycle_from_pool, io_finish },
	{ "base/io_lazy", sizeof(struct io), io_setup, repeat_lazy_by_hand, io_finish },
	{ "c/io_lazy", sizeof(struct io), io_setup, repeat_lazy_from_pool, io_finish },
	{}
};
