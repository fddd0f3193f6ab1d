// SPDX-License-Identifier: GPL-2.0
/* Idle MRs: from a fast-registration pool, the core's ib_mr_pool, and the drop-in for that. */

#include <rdma/mr_pool.h>

#include "pool_loops.h"

#define MR_PAGES 32

struct ours {
	struct pool_bins bins;
	struct ibal_domain *domain;
	struct ibal_fast_reg_pool *pool;
};

static __always_inline void *ours_get(void *state)
{
	return ibal_mr_get(((struct ours *)state)->pool, MR_PAGES);
}

static __always_inline int ours_put(void *state, void *mr)
{
	return ibal_mr_put(mr);
}

static int ours_setup(void *state, const struct bench_env *env)
{
	struct ibal_fast_reg_attr attr = {
		.min = env->args[POOL_ENTRIES],
		.max = env->args[POOL_ENTRIES],
		.max_pages = MR_PAGES,
	};
	struct ours *ours = state;

	return bench_keep(ours->domain, ibal_domain_create(env->device)) ?:
	       bench_keep(ours->pool, ibal_fast_reg_pool_create(ours->domain, &attr)) ?:
	       pool_hold(state, env, ours_get);
}

static void ours_finish(void *state)
{
	struct ours *ours = state;

	pool_put_all(state, ours_put);
	ibal_put(ours->pool);
	ibal_put(ours->domain);
}

DEFINE_POOL_LOOPS(ours)

struct core {
	struct pool_bins bins;
	struct ib_pd *pd;
	struct ib_cq *cq;
	struct ib_qp *qp;
};

static __always_inline void *core_get(void *state)
{
	struct ib_qp *qp = ((struct core *)state)->qp;

	return ib_mr_pool_get(qp, &qp->rdma_mrs) ?: ERR_PTR(-EAGAIN);
}

static __always_inline int core_put(void *state, void *mr)
{
	struct ib_qp *qp = ((struct core *)state)->qp;

	ib_mr_pool_put(qp, &qp->rdma_mrs, mr);
	return 0;
}

static struct ib_qp *core_create_qp(struct core *core)
{
	struct ib_qp_init_attr attr = {
		.qp_type = IB_QPT_RC,
		.send_cq = core->cq,
		.recv_cq = core->cq,
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
	};

	return ib_create_qp(core->pd, &attr);
}

static int core_fill(struct core *core, const struct bench_env *env, typeof(ib_mr_pool_init) *init)
{
	return bench_keep(core->pd, ib_alloc_pd(env->ib_device, 0)) ?:
	       bench_keep(core->cq, ib_alloc_cq(env->ib_device, NULL, 2, 0, IB_POLL_DIRECT)) ?:
	       bench_keep(core->qp, core_create_qp(core)) ?:
	       init(core->qp, &core->qp->rdma_mrs, env->args[POOL_ENTRIES], IB_MR_TYPE_MEM_REG,
		    MR_PAGES, 0);
}

static int core_setup(void *state, const struct bench_env *env)
{
	return core_fill(state, env, ib_mr_pool_init) ?: pool_hold(state, env, core_get);
}

static void core_finish(void *state)
{
	struct core *core = state;

	pool_put_all(state, core_put);
	if (core->qp) {
		ib_mr_pool_destroy(core->qp, &core->qp->rdma_mrs);
		ib_destroy_qp(core->qp);
	}
	if (core->cq)
		ib_free_cq(core->cq);
	if (core->pd)
		ib_dealloc_pd(core->pd);
}

DEFINE_POOL_LOOPS(core)

/* From here on, the core's names are the drop-in's. */
#include <rdma/ibal_mr_pool.h>

struct drop_in {
	struct core core;
};

static __always_inline void *drop_in_get(void *state)
{
	struct ib_qp *qp = ((struct core *)state)->qp;

	return ib_mr_pool_get(qp, &qp->rdma_mrs) ?: ERR_PTR(-EAGAIN);
}

static __always_inline int drop_in_put(void *state, void *mr)
{
	struct ib_qp *qp = ((struct core *)state)->qp;

	ib_mr_pool_put(qp, &qp->rdma_mrs, mr);
	return 0;
}

static int drop_in_setup(void *state, const struct bench_env *env)
{
	return core_fill(state, env, ib_mr_pool_init) ?: pool_hold(state, env, drop_in_get);
}

static void drop_in_finish(void *state)
{
	struct core *core = state;

	pool_put_all(state, drop_in_put);
	if (core->qp)
		ib_mr_pool_destroy(core->qp, &core->qp->rdma_mrs);
	core_finish(core);
}

DEFINE_POOL_LOOPS(drop_in)

/* Atomics on each thread's own stack: how well two CPUs scale when they share nothing. */
static int share_nothing(void *state, struct bench_thread *thread, u64 count)
{
	u64 slot = count;

	for (; count; count--) {
		if (xchg(&slot, 0) != count || xchg(&slot, count - 1))
			return -EIO;
	}
	return 0;
}

const struct bench_loop bench_mr_loops[] = {
	POOL_LOOP("c/mr", ours, get_put),
	POOL_LOOP("c/mr", ours, burst),
	POOL_LOOP("c/mr", ours, relay),
	POOL_LOOP("base/mr", core, get_put),
	POOL_LOOP("base/mr", core, burst),
	POOL_LOOP("base/mr", core, relay),
	POOL_LOOP("drop_in/mr", drop_in, get_put),
	POOL_LOOP("drop_in/mr", drop_in, burst),
	POOL_LOOP("drop_in/mr", drop_in, relay),
	{ .name = "base/share_nothing", .run = share_nothing },
	{}
};
