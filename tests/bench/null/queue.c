// SPDX-License-Identifier: GPL-2.0
/* The null provider's QPs and CQs. */

#include <linux/kfifo.h>

#include "null.h"

struct null_cqe {
	u64 wr_id;
	struct ib_qp *qp;
	enum ib_wc_opcode opcode;
	u32 length;
};

struct null_cq {
	struct ib_cq ib;
	DECLARE_KFIFO_PTR(entries, struct null_cqe);
	bool armed;
};

struct null_qp {
	struct ib_qp ib;
	DECLARE_KFIFO_PTR(receives, u64);
	bool failed;
};

static struct null_cq *to_cq(struct ib_cq *cq)
{
	return container_of(cq, struct null_cq, ib);
}

static struct null_qp *to_qp(struct ib_qp *qp)
{
	return container_of(qp, struct null_qp, ib);
}

static int create_cq(struct ib_cq *cq, const struct ib_cq_init_attr *attr,
		     struct uverbs_attr_bundle *attrs)
{
	cq->cqe = attr->cqe;
	return kfifo_alloc(&to_cq(cq)->entries, max(attr->cqe, 2U), GFP_KERNEL);
}

static int destroy_cq(struct ib_cq *cq, struct ib_udata *udata)
{
	kfifo_free(&to_cq(cq)->entries);
	return 0;
}

static int poll_cq(struct ib_cq *cq, int count, struct ib_wc *wc)
{
	struct null_cqe cqe;
	int polled;

	for (polled = 0; polled < count && kfifo_get(&to_cq(cq)->entries, &cqe); polled++, wc++) {
		wc->wr_id = cqe.wr_id;
		wc->qp = cqe.qp;
		wc->opcode = cqe.opcode;
		wc->byte_len = cqe.length;
		wc->status = IB_WC_SUCCESS;
		wc->wc_flags = 0;
	}
	return polled;
}

static int req_notify_cq(struct ib_cq *cq, enum ib_cq_notify_flags flags)
{
	to_cq(cq)->armed = true;
	return !kfifo_is_empty(&to_cq(cq)->entries);
}

static __always_inline int add_cqe(struct ib_cq *ib, struct null_cqe cqe)
{
	struct null_cq *cq = to_cq(ib);

	if (!kfifo_put(&cq->entries, cqe))
		return -ENOSPC;
	if (unlikely(cq->armed)) {
		cq->armed = false;
		ib->comp_handler(ib, ib->cq_context);
	}
	return 0;
}

static int create_qp(struct ib_qp *qp, struct ib_qp_init_attr *attr, struct ib_udata *udata)
{
	static atomic_t last_number = ATOMIC_INIT(1);

	qp->qp_num = atomic_inc_return(&last_number);
	return kfifo_alloc(&to_qp(qp)->receives, max(attr->cap.max_recv_wr, 2U), GFP_KERNEL);
}

static int destroy_qp(struct ib_qp *qp, struct ib_udata *udata)
{
	kfifo_free(&to_qp(qp)->receives);
	return 0;
}

/* The benchmark leaves no receive posted, so only the requests of a drain are ever flushed. */
static int modify_qp(struct ib_qp *qp, struct ib_qp_attr *attr, int mask, struct ib_udata *udata)
{
	to_qp(qp)->failed = mask & IB_QP_STATE && attr->qp_state == IB_QPS_ERR;
	return 0;
}

static noinline int flush(struct ib_cq *cq, struct ib_qp *qp, u64 wr_id)
{
	int err;

	local_bh_disable();
	err = add_cqe(cq, (struct null_cqe){ wr_id, qp });
	local_bh_enable();
	return err;
}

static int post_recv(struct ib_qp *qp, const struct ib_recv_wr *wr, const struct ib_recv_wr **bad)
{
	if (unlikely(to_qp(qp)->failed))
		return flush(qp->recv_cq, qp, wr->wr_id);
	for (; wr; wr = wr->next) {
		if (!kfifo_put(&to_qp(qp)->receives, wr->wr_id)) {
			*bad = wr;
			return -ENOMEM;
		}
	}
	return 0;
}

/* A send also completes a receive, which stands for the peer's reply. */
static int post_one(struct ib_qp *qp, const struct ib_send_wr *wr)
{
	struct null_cqe cqe = { wr->wr_id, qp };
	int err = 0;

	if (wr->send_flags & IB_SEND_SIGNALED) {
		cqe.opcode = wr->opcode == IB_WR_LOCAL_INV ? IB_WC_LOCAL_INV : IB_WC_SEND;
		err = add_cqe(qp->send_cq, cqe);
	}
	if (err || wr->opcode != IB_WR_SEND)
		return err;
	if (!kfifo_get(&to_qp(qp)->receives, &cqe.wr_id))
		return -EINVAL;
	cqe.opcode = IB_WC_RECV;
	cqe.length = wr->sg_list->length;
	return add_cqe(qp->recv_cq, cqe);
}

static int post_send(struct ib_qp *qp, const struct ib_send_wr *wr, const struct ib_send_wr **bad)
{
	if (unlikely(to_qp(qp)->failed))
		return flush(qp->send_cq, qp, wr->wr_id);
	for (; wr; wr = wr->next) {
		int err = post_one(qp, wr);

		if (err) {
			*bad = wr;
			return err;
		}
	}
	return 0;
}

const struct ib_device_ops null_queue_ops = {
	.create_cq = create_cq,
	.destroy_cq = destroy_cq,
	.poll_cq = poll_cq,
	.req_notify_cq = req_notify_cq,
	.create_qp = create_qp,
	.destroy_qp = destroy_qp,
	.modify_qp = modify_qp,
	.post_recv = post_recv,
	.post_send = post_send,
	INIT_RDMA_OBJ_SIZE(ib_cq, null_cq, ib),
	INIT_RDMA_OBJ_SIZE(ib_qp, null_qp, ib),
};
