// SPDX-License-Identifier: GPL-2.0
/* What the manual's C examples take for granted. The suite "doc" compiles them in here. */

#include <rdma/ibal.h>

struct example_request {
	struct ib_cqe cqe;
};

static void __maybe_unused fast_reg(struct ibal_fast_reg_pool *pool, struct ibal_queue *queue,
				    struct ib_qp *qp, struct scatterlist *sg, u32 nents, u32 access,
				    struct example_request *request, struct ib_wc *wc)
{
	const struct ib_send_wr *bad_wr;
	struct ib_send_wr send_wr = {};
	struct ibal_mr_desc desc;
	union ibal_wr wrs[2];
	struct ibal_mr *set;

#include "fast-reg-1.c"
}

static void __maybe_unused request(struct ib_qp *qp, struct ibal_io *io, struct scatterlist *sg,
				   u32 nents, u32 access, struct ib_wc *wc,
				   void (*done)(struct ibal_io *io, int err),
				   void (*failed)(struct ib_cq *cq, struct ib_wc *wc))
{
	struct ib_send_wr send_wr = {};
	struct ibal_mr_desc desc;
	struct ibal_conn *conn;

#include "requests-1.c"
}

MODULE_DESCRIPTION("The C examples of ibal's manual");
MODULE_LICENSE("GPL");
