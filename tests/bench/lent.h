/* SPDX-License-Identifier: GPL-2.0 */
/* A ULP's own PD, CQ and QP on the null provider, lent to ibal. */

#ifndef _IBAL_BENCH_LENT_H
#define _IBAL_BENCH_LENT_H

#include <rdma/mr_pool.h>

#include "bench.h"

#define PEER_MAY_WRITE (IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_WRITE)

struct lent {
	struct ib_pd *pd;
	struct ib_cq *cq;
	struct ib_qp *qp;
	struct ibal_domain *domain;
	struct ibal_queue *queue;
};

/* The null provider has completed each work request by the time that its post returns. */
static inline void lent_stop(void *context)
{
}

static inline struct ibal_queue *lend_queue(struct lent *lent)
{
	struct ibal_queue_attr attr = { .qp = lent->qp, .stop = lent_stop };

	return ibal_queue_lend(lent->domain, &attr);
}

/* There is room for @depth I/Os. */
static inline int lent_setup(struct lent *lent, const struct bench_env *env,
			     enum ib_poll_context poll, u32 depth)
{
	struct ib_qp_init_attr attr = {
		.qp_type = IB_QPT_RC, .sq_sig_type = IB_SIGNAL_REQ_WR,
		.cap = { .max_send_wr = 3 * depth + 1, .max_recv_wr = depth + 1,
			 .max_send_sge = 1, .max_recv_sge = 1 },
	};
	int error = bench_keep(lent->pd, ib_alloc_pd(env->ib_device, 0)) ?:
		    bench_keep(lent->cq, ib_alloc_cq(env->ib_device, NULL, 4 * depth, 0, poll));

	attr.send_cq = lent->cq;
	attr.recv_cq = lent->cq;
	return error ?: bench_keep(lent->qp, ib_create_qp(lent->pd, &attr)) ?:
	       bench_keep(lent->domain, ibal_domain_lend(env->device, lent->pd)) ?:
	       bench_keep(lent->queue, lend_queue(lent));
}

static inline void lent_finish(struct lent *lent)
{
	if (lent->domain)
		ibal_destroy(lent->domain);
	ibal_put(lent->queue);
	ibal_put(lent->domain);
	if (lent->qp) {
		ib_mr_pool_destroy(lent->qp, &lent->qp->rdma_mrs);
		ib_destroy_qp(lent->qp);
	}
	if (lent->cq)
		ib_free_cq(lent->cq);
	if (lent->pd)
		ib_dealloc_pd(lent->pd);
}

#endif /* _IBAL_BENCH_LENT_H */
