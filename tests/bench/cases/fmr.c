// SPDX-License-Identifier: GPL-2.0
/* A key for 64 KiB that are DMA-mapped: from an FMR pool's cache, and by work requests. */

/* As the queues that it is compared with. */
#define LOOPBACK_POLL IB_POLL_SOFTIRQ
/* The budgets include what rxe spends on this timer. */
#define LOOPBACK_ACK_TIMEOUT 20
#include "common/qp.h"
#include "bench.h"

#define PAGES		(SZ_64K / PAGE_SIZE)
#define IOVA		SZ_4G
#define RIGHTS		(IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_WRITE)
/* Keeps the age limit out of the samples. */
#define AN_HOUR_MS	3600000

struct fmr {
	struct ib_device *device;
	void *bytes;
	struct scatterlist list[PAGES];
	u64 pages[PAGES];
	bool mapped;

	struct ibal_domain *domain;
	struct ibal_fmr_pool *pool;
	u32 rkey;

	struct ib_pd *pd;
	struct loopback own;
	struct ib_mr *mr;
};

/* The pages are listed backwards, so that no two are one run. */
static int map_pages(struct fmr *fmr, struct ib_device *device)
{
	fmr->device = device;
	fmr->bytes = kzalloc(SZ_64K, GFP_KERNEL);
	if (!fmr->bytes)
		return -ENOMEM;
	sg_init_table(fmr->list, PAGES);
	for (int i = 0; i < PAGES; i++)
		sg_set_buf(&fmr->list[i], fmr->bytes + (PAGES - 1 - i) * PAGE_SIZE, PAGE_SIZE);

	int entries = ib_dma_map_sg(device, fmr->list, PAGES, DMA_FROM_DEVICE);

	fmr->mapped = entries > 0;
	for (int i = 0; i < entries; i++)
		fmr->pages[i] = sg_dma_address(&fmr->list[i]);
	return entries == PAGES ? 0 : -EIO;
}

static int hit(void *state, struct bench_thread *thread, u64 count)
{
	struct ibal_fmr_mapping mapping;
	struct fmr *fmr = state;
	int error = 0;

	for (; count && !error; count--) {
		error = ibal_fmr_pool_map(fmr->pool, fmr->pages, PAGES, IOVA, &mapping) ?:
			ibal_fmr_pool_release(fmr->pool, &mapping);
		if (!error && mapping.rkey != fmr->rkey)
			return -ESTALE;
	}
	return error;
}

static int hit_setup(void *state, const struct bench_env *env)
{
	struct ibal_fmr_pool_attr attr = {
		.fmr.access = RIGHTS,
		.max_age_ms = AN_HOUR_MS,
		.cache = true,
	};
	struct ibal_fmr_mapping mapping = {};
	struct fmr *fmr = state;
	int error;

	error = map_pages(fmr, env->ib_device) ?:
		bench_keep(fmr->domain, ibal_domain_create(env->device)) ?:
		bench_keep(fmr->pool, ibal_fmr_pool_create(fmr->domain, &attr)) ?:
		ibal_fmr_pool_map(fmr->pool, fmr->pages, PAGES, IOVA, &mapping);
	fmr->rkey = mapping.rkey;
	return error ?: ibal_fmr_pool_release(fmr->pool, &mapping);
}

/* Both requests share a doorbell and a completion, which is the least that they can cost. */
static int round_trip(void *state, struct bench_thread *thread, u64 count)
{
	struct fmr *fmr = state;

	for (; count; count--) {
		struct ib_send_wr invalidate = { .opcode = IB_WR_LOCAL_INV };
		struct ib_reg_wr reg = {
			.wr = { .next = &invalidate, .opcode = IB_WR_REG_MR },
			.mr = fmr->mr,
			.key = ib_inc_rkey(fmr->mr->rkey),
			.access = RIGHTS,
		};

		if (ib_map_mr_sg(fmr->mr, fmr->list, PAGES, NULL, PAGE_SIZE) != PAGES)
			return -EIO;
		ib_update_fast_reg_key(fmr->mr, reg.key);
		invalidate.ex.invalidate_rkey = reg.key;
		if (loopback_run(&fmr->own, &reg.wr, &invalidate))
			return -EIO;
	}
	return 0;
}

static int round_trip_setup(void *state, const struct bench_env *env)
{
	struct fmr *fmr = state;

	return map_pages(fmr, env->ib_device) ?:
	       bench_keep(fmr->pd, ib_alloc_pd(env->ib_device, 0)) ?:
	       loopback_make(&fmr->own, fmr->pd) ?:
	       bench_keep(fmr->mr, ib_alloc_mr(fmr->pd, IB_MR_TYPE_MEM_REG, PAGES));
}

static void finish(void *state)
{
	struct fmr *fmr = state;

	if (fmr->domain)
		ibal_destroy(fmr->domain);
	ibal_put(fmr->pool);
	ibal_put(fmr->domain);
	loopback_free(&fmr->own);
	if (fmr->mr)
		ib_dereg_mr(fmr->mr);
	if (fmr->pd)
		ib_dealloc_pd(fmr->pd);
	if (fmr->mapped)
		ib_dma_unmap_sg(fmr->device, fmr->list, PAGES, DMA_FROM_DEVICE);
	kfree(fmr->bytes);
}

const struct bench_loop bench_fmr_loops[] = {
	{ "c/fmr_hit", sizeof(struct fmr), hit_setup, hit, finish },
	{ "base/fmr_round_trip", sizeof(struct fmr), round_trip_setup, round_trip, finish },
	{}
};
