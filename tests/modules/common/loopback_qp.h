/* SPDX-License-Identifier: GPL-2.0 */
/* A QP of a test's own that is connected to itself, and that runs one chain at a time. */

#ifndef IBAL_TESTS_LOOPBACK_QP_H
#define IBAL_TESTS_LOOPBACK_QP_H

#include "self_connect.h"

#ifndef LOOPBACK_DEPTH
#define LOOPBACK_DEPTH	8
#endif

/* ib_free_cq() can free a CQ that a softirq has just polled, and is about to arm again. */
#ifndef LOOPBACK_POLL
#define LOOPBACK_POLL	IB_POLL_WORKQUEUE
#endif

struct loopback {
	struct ib_cq *cq;
	struct ib_qp *qp;
	struct ib_cqe unsignalled, last;
	struct completion done;
	int status;
};

/* When an unsignalled request fails, the last one is flushed. */
static inline void loopback_ignore(struct ib_cq *cq, struct ib_wc *wc)
{
}

static inline void loopback_done(struct ib_cq *cq, struct ib_wc *wc)
{
	struct loopback *own = container_of(wc->wr_cqe, struct loopback, last);

	own->status = wc->status;
	complete(&own->done);
}

/* Call loopback_free() even after a failure. */
static inline int loopback_make(struct loopback *own, struct ib_pd *pd)
{
	struct ib_qp_init_attr init = {
		.cap = { .max_send_wr = LOOPBACK_DEPTH, .max_recv_wr = 1,
			 .max_send_sge = 1, .max_recv_sge = 1 },
		.sq_sig_type = IB_SIGNAL_REQ_WR,
		.qp_type = IB_QPT_RC,
	};

	*own = (struct loopback){ .unsignalled.done = loopback_ignore, .last.done = loopback_done };
	init_completion(&own->done);
	own->cq = ib_alloc_cq(pd->device, NULL, LOOPBACK_DEPTH + 1, 0, LOOPBACK_POLL);
	if (IS_ERR(own->cq))
		return PTR_ERR(own->cq);
	init.send_cq = own->cq;
	init.recv_cq = own->cq;
	own->qp = ib_create_qp(pd, &init);
	return PTR_ERR_OR_ZERO(own->qp) ?: connect_to_self(own->qp);
}

static inline void loopback_free(struct loopback *own)
{
	if (!IS_ERR_OR_NULL(own->qp))
		ib_destroy_qp(own->qp);
	if (!IS_ERR_OR_NULL(own->cq))
		ib_free_cq(own->cq);
	*own = (struct loopback){};
}

/* Posts a chain, and returns the status of its last request, or an errno. */
static inline int loopback_run(struct loopback *own, struct ib_send_wr *first,
			       struct ib_send_wr *last)
{
	int error;

	for (struct ib_send_wr *wr = first; wr; wr = wr->next)
		wr->wr_cqe = wr == last ? &own->last : &own->unsignalled;
	last->send_flags |= IB_SEND_SIGNALED;
	error = ib_post_send(own->qp, first, NULL);
	if (error)
		return error;
	wait_for_completion(&own->done);
	return own->status;
}

#endif /* IBAL_TESTS_LOOPBACK_QP_H */
