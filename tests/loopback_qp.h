/* SPDX-License-Identifier: GPL-2.0 */
/* A QP of a test's own that is connected to itself, and whose CQ the test polls. */

#ifndef IBAL_TESTS_LOOPBACK_QP_H
#define IBAL_TESTS_LOOPBACK_QP_H

#include "self_connect.h"

#define LOOPBACK_DEPTH	8

struct loopback {
	struct ib_cq *cq;
	struct ib_qp *qp;
};

/* Call loopback_free() even after a failure. */
static inline int loopback_make(struct loopback *own, struct ib_pd *pd)
{
	struct ib_qp_init_attr init = {
		.cap = { .max_send_wr = LOOPBACK_DEPTH, .max_recv_wr = 1,
			 .max_send_sge = 1, .max_recv_sge = 1 },
		.sq_sig_type = IB_SIGNAL_REQ_WR,
		.qp_type = IB_QPT_RC,
	};

	own->qp = NULL;
	own->cq = ib_alloc_cq(pd->device, NULL, LOOPBACK_DEPTH + 1, 0, IB_POLL_DIRECT);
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

/* Posts a chain, and returns the status of the first completion, or an errno. */
static inline int loopback_run(struct loopback *own, struct ib_send_wr *first,
			       struct ib_send_wr *last)
{
	unsigned long limit = jiffies + 5 * HZ;
	struct ib_wc wc;
	int error;

	last->send_flags |= IB_SEND_SIGNALED;
	error = ib_post_send(own->qp, first, NULL);
	if (error)
		return error;
	while (ib_poll_cq(own->cq, 1, &wc) != 1) {
		if (time_after(jiffies, limit))
			return -ETIMEDOUT;
		cond_resched();
	}
	return wc.status;
}

#endif /* IBAL_TESTS_LOOPBACK_QP_H */
