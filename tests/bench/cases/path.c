// SPDX-License-Identifier: GPL-2.0
/*
 * The steps of one I/O of args[0] scattered pages, with nothing posted: get, DMA-map, map, build
 * the registration and the invalidation, complete, unmap and put. A pool has args[1] MRs of args[2]
 * pages. The baselines have a pool for each queue, as NVMe does.
 */

#include <linux/bvec.h>

#include "lent.h"

#define MAX_PAGES	256
#define MAX_MRS		4

/* What the ULP starts with. Only MAPPED_ANY_POOL has its mapped list go to a default pool. */
enum memory { LIST, MAPPED, MAPPED_ANY_POOL, PAGES, BVECS };

struct steps {
	struct lent lent;
	struct ibal_fast_reg_pool *pool;
	u32 count, mapped_count, length;
	struct ib_cqe cqe;
	struct ib_wc wc;
	union ibal_wr wrs[MAX_MRS];
	struct ibal_mr_desc desc;
	struct page *block, *pages[MAX_PAGES];
	struct bio_vec bvecs[MAX_PAGES];
	struct iov_iter iter;
	struct scatterlist sg[MAX_PAGES];
};

/* Keeps the stores that a post or a request would read. */
#define keep_stores() barrier()

static __always_inline bool is_mapped(enum memory source)
{
	return source == MAPPED || source == MAPPED_ANY_POOL;
}

static __always_inline void fill_list(struct steps *io, enum memory source)
{
	struct scatterlist *sg = io->sg;

	for (u32 i = 0; source == PAGES && i < io->count; i++)
		sg_set_page(sg++, io->pages[i], PAGE_SIZE, 0);
	for (u32 i = 0; source == BVECS && i < io->iter.nr_segs; i++) {
		const struct bio_vec *bvec = &io->iter.bvec[i];

		sg_set_page(sg++, bvec->bv_page, bvec->bv_len, bvec->bv_offset);
	}
}

static __always_inline void register_by_hand(struct steps *io, struct ib_mr *mr)
{
	ib_update_fast_reg_key(mr, ib_inc_rkey(mr->rkey));
	io->wrs[0].reg = (struct ib_reg_wr){
		.wr = { .wr_cqe = &io->cqe, .opcode = IB_WR_REG_MR },
		.mr = mr, .key = mr->rkey, .access = PEER_MAY_WRITE,
	};
	io->desc.address = mr->iova;
	io->desc.length = mr->length;
	io->desc.rkey = mr->rkey;
	keep_stores();
}

static __always_inline void invalidate_by_hand(struct steps *io, struct ib_mr *mr)
{
	io->wrs[0].wr = (struct ib_send_wr){
		.wr_cqe = &io->cqe, .opcode = IB_WR_LOCAL_INV, .send_flags = IB_SEND_SIGNALED,
		.ex.invalidate_rkey = mr->rkey,
	};
	keep_stores();
}

/* A failure ends the benchmark, so the error paths give nothing back. */
static __always_inline int by_hand(struct steps *io, enum memory source, int nr_mrs)
{
	struct ib_qp *qp = io->lent.qp;
	struct scatterlist *sg = io->sg;
	struct ib_mr *mrs[MAX_MRS];
	int left = io->mapped_count;

	fill_list(io, source);
	if (!is_mapped(source))
		left = ib_dma_map_sg(qp->device, sg, io->count, DMA_FROM_DEVICE);
	for (int i = 0; i < nr_mrs; i++) {
		int taken;

		mrs[i] = ib_mr_pool_get(qp, &qp->rdma_mrs);
		if (!mrs[i])
			return -EAGAIN;
		taken = ib_map_mr_sg(mrs[i], sg, left, NULL, SZ_4K);
		if (taken <= 0)
			return -EIO;
		sg += taken;
		left -= taken;
		register_by_hand(io, mrs[i]);
	}
	for (int i = 0; i < nr_mrs; i++)
		invalidate_by_hand(io, mrs[i]);
	if (left || io->wc.status)
		return -EIO;
	if (!is_mapped(source))
		ib_dma_unmap_sg(qp->device, io->sg, io->count, DMA_FROM_DEVICE);
	for (int i = 0; i < nr_mrs; i++)
		ib_mr_pool_put(qp, &qp->rdma_mrs, mrs[i]);
	return 0;
}

static __always_inline int with_ibal(struct steps *io, enum memory source, int nr_mrs)
{
	struct ibal_mr *set = nr_mrs == 1 ? ibal_mr_get(io->pool, 0) :
					    ibal_mr_get_many(io->pool, 0, nr_mrs);
	struct ibal_mr_map_attr attr = {
		.sg = source < PAGES ? io->sg : NULL,
		.pages = source == PAGES ? io->pages : NULL,
		.iter = source == BVECS ? &io->iter : NULL,
		.count = is_mapped(source) ? io->mapped_count : io->count,
		.flags = is_mapped(source) ? IBAL_MR_DMA_MAPPED : 0,
		.access = PEER_MAY_WRITE,
	};
	union ibal_wr *wrs = io->wrs;
	struct ibal_mr *mr = set;

	if (ibal_mr_map(set, &attr) != io->length)
		return -EIO;
	for (int i = 0; i < nr_mrs; i++) {
		if (i)
			mr = ibal_mr_next(mr);
		if (ibal_mr_describe(mr, &io->desc))
			return -EIO;
	}
	if (ibal_mr_register(set, io->lent.queue, wrs, nr_mrs, NULL) != nr_mrs ||
	    ibal_mr_invalidate(set, wrs, nr_mrs, &io->cqe) != nr_mrs)
		return -EIO;
	return ibal_mr_complete(set, &io->wc) ?: ibal_mr_put(set);
}

static int path_setup(struct steps *io, const struct bench_env *env, enum memory source)
{
	int error = lent_setup(&io->lent, env, IB_POLL_DIRECT, 1);

	io->count = env->args[0];
	io->length = io->count * PAGE_SIZE;
	if (error || io->count > MAX_PAGES)
		return error ?: -E2BIG;
	io->wc = (struct ib_wc){
		.wr_cqe = &io->cqe, .opcode = IB_WC_LOCAL_INV, .qp = io->lent.qp,
	};
	io->block = alloc_pages(GFP_KERNEL | __GFP_COMP, get_order(io->length));
	if (!io->block)
		return -ENOMEM;
	sg_init_table(io->sg, io->count);
	/* Backwards, so that no page continues the one before. */
	for (u32 i = 0; i < io->count; i++) {
		io->pages[i] = io->block + (io->count - 1 - i);
		bvec_set_page(&io->bvecs[i], io->pages[i], PAGE_SIZE, 0);
	}
	iov_iter_bvec(&io->iter, ITER_DEST, io->bvecs, io->count, io->length);
	fill_list(io, PAGES);
	if (!is_mapped(source))
		return 0;
	io->mapped_count = ib_dma_map_sg(env->ib_device, io->sg, io->count, DMA_FROM_DEVICE);
	return io->mapped_count ? 0 : -ENOMEM;
}

static int by_hand_setup(struct steps *io, const struct bench_env *env, enum memory source)
{
	return path_setup(io, env, source) ?:
	       ib_mr_pool_init(io->lent.qp, &io->lent.qp->rdma_mrs, env->args[1],
			       IB_MR_TYPE_MEM_REG, env->args[2], 0);
}

static int with_ibal_setup(struct steps *io, const struct bench_env *env, enum memory source)
{
	struct ibal_fast_reg_attr attr = {
		.min = env->args[1], .max = env->args[1], .max_pages = env->args[2],
		.flags = source == MAPPED ? IBAL_FAST_REG_DMA_MAPPED : 0,
	};

	return path_setup(io, env, source) ?:
	       bench_keep(io->pool, ibal_fast_reg_pool_create(io->lent.domain, &attr));
}

static void path_finish(void *state)
{
	struct steps *io = state;

	if (io->mapped_count)
		ib_dma_unmap_sg(io->lent.pd->device, io->sg, io->count, DMA_FROM_DEVICE);
	ibal_put(io->pool);
	lent_finish(&io->lent);
	if (io->block)
		put_page(io->block);
}

#define DEFINE_SETUP(side, name, source)						\
static int side##_##name##_setup(void *state, const struct bench_env *env)		\
{											\
	return side##_setup(state, env, source);					\
}

/* Each loop is compiled for its own source, as a ULP would be. */
#define DEFINE_RUN(side, name, source, nr_mrs)						\
static int side##_##name(void *state, struct bench_thread *thread, u64 count)		\
{											\
	int error = 0;									\
											\
	while (!error && count--)							\
		error = side(state, source, nr_mrs);					\
	return error;									\
}

DEFINE_SETUP(by_hand, list, LIST)
DEFINE_SETUP(by_hand, mapped, MAPPED)
DEFINE_SETUP(with_ibal, list, LIST)
DEFINE_SETUP(with_ibal, mapped, MAPPED)

DEFINE_RUN(by_hand, list, LIST, 1)
DEFINE_RUN(by_hand, mapped, MAPPED, 1)
DEFINE_RUN(by_hand, pages, PAGES, 1)
DEFINE_RUN(by_hand, bvecs, BVECS, 1)
DEFINE_RUN(by_hand, split, LIST, MAX_MRS)
DEFINE_RUN(with_ibal, list, LIST, 1)
DEFINE_RUN(with_ibal, mapped, MAPPED, 1)
DEFINE_RUN(with_ibal, pages, PAGES, 1)
DEFINE_RUN(with_ibal, bvecs, BVECS, 1)
DEFINE_RUN(with_ibal, split, LIST, MAX_MRS)

static int any_pool_setup(void *state, const struct bench_env *env)
{
	return with_ibal_setup(state, env, MAPPED_ANY_POOL);
}

#define PATH(name, setup, run) { name, sizeof(struct steps), setup, run, path_finish }

const struct bench_loop bench_path_loops[] = {
	PATH("base/path_list", by_hand_list_setup, by_hand_list),
	PATH("base/path_mapped", by_hand_mapped_setup, by_hand_mapped),
	PATH("base/path_pages", by_hand_list_setup, by_hand_pages),
	PATH("base/path_bvecs", by_hand_list_setup, by_hand_bvecs),
	PATH("base/path_split", by_hand_list_setup, by_hand_split),
	PATH("c/path_list", with_ibal_list_setup, with_ibal_list),
	PATH("c/path_mapped", with_ibal_mapped_setup, with_ibal_mapped),
	PATH("c/path_pages", with_ibal_list_setup, with_ibal_pages),
	PATH("c/path_bvecs", with_ibal_list_setup, with_ibal_bvecs),
	PATH("c/path_split", with_ibal_list_setup, with_ibal_split),
	PATH("c/path_any_pool", any_pool_setup, with_ibal_mapped),
	{}
};
