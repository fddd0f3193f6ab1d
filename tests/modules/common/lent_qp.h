/* SPDX-License-Identifier: GPL-2.0 */
/* A PD, CQ and QP that a test owns, as a C ULP would, to lend to ibal. */

#ifndef IBAL_TESTS_LENT_QP_H
#define IBAL_TESTS_LENT_QP_H

#include <rdma/ibal.h>

struct lent_qp {
	struct ib_pd *pd;
	struct ib_cq *cq;
	struct ib_qp *qp;
	struct ib_cqe cqe;
	atomic_t flushed;
};

static inline void lent_qp_done(struct ib_cq *cq, struct ib_wc *wc)
{
	if (wc->status == IB_WC_WR_FLUSH_ERR)
		atomic_inc(&container_of(wc->wr_cqe, struct lent_qp, cqe)->flushed);
}

static inline void lent_qp_free(struct lent_qp *own)
{
	if (!IS_ERR_OR_NULL(own->qp))
		ib_destroy_qp(own->qp);
	if (!IS_ERR_OR_NULL(own->cq))
		ib_free_cq(own->cq);
	if (!IS_ERR_OR_NULL(own->pd))
		ib_dealloc_pd(own->pd);
	own->qp = NULL;
	own->cq = NULL;
	own->pd = NULL;
}

/* Leaves the QP in INIT with one receive posted. Call lent_qp_free() even after a failure. */
static inline int lent_qp_make(struct lent_qp *own, struct ib_device *device)
{
	struct ib_qp_attr attr = { .qp_state = IB_QPS_INIT, .port_num = 1 };
	struct ib_recv_wr recv = { .wr_cqe = &own->cqe };
	struct ib_qp_init_attr init = {
		.cap = { .max_send_wr = 4, .max_recv_wr = 4, .max_send_sge = 1, .max_recv_sge = 1 },
		.sq_sig_type = IB_SIGNAL_REQ_WR,
		.qp_type = IB_QPT_RC,
	};

	own->cqe.done = lent_qp_done;
	own->pd = ib_alloc_pd(device, 0);
	if (IS_ERR(own->pd))
		return PTR_ERR(own->pd);
	own->cq = ib_alloc_cq(device, NULL, 8, 0, IB_POLL_WORKQUEUE);
	if (IS_ERR(own->cq))
		return PTR_ERR(own->cq);
	init.send_cq = own->cq;
	init.recv_cq = own->cq;
	own->qp = ib_create_qp(own->pd, &init);
	if (IS_ERR(own->qp))
		return PTR_ERR(own->qp);
	return ib_modify_qp(own->qp, &attr,
			    IB_QP_STATE | IB_QP_PKEY_INDEX | IB_QP_PORT | IB_QP_ACCESS_FLAGS) ?:
	       ib_post_recv(own->qp, &recv, NULL);
}

#endif /* IBAL_TESTS_LENT_QP_H */
