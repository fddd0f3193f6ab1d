// SPDX-License-Identifier: GPL-2.0
/* The mock provider's CQs and QPs. */

#include <linux/delay.h>
#include <linux/moduleparam.h>

#include "internal.h"

static bool keeps_qps;
module_param(keeps_qps, bool, 0444);

static atomic_t repeats_failure, delays_arming;

struct mock_cq {
	struct ib_cq ib;
	DECLARE_KFIFO_PTR(entries, struct ib_wc);
	bool armed;
};

static struct mock_cq *to_cq(struct ib_cq *cq)
{
	return container_of(cq, struct mock_cq, ib);
}

static struct mock_qp *to_qp(struct ib_qp *qp)
{
	return container_of(qp, struct mock_qp, ib);
}

static int create_cq(struct ib_cq *cq, const struct ib_cq_init_attr *attr,
		     struct uverbs_attr_bundle *attrs)
{
	if (mock_fails(&ibal_mock.fail_create_cq))
		return -ENOMEM;
	cq->cqe = attr->cqe;
	return kfifo_alloc(&to_cq(cq)->entries, max(attr->cqe, 2U), GFP_KERNEL);
}

static void do_nothing(struct work_struct *work)
{
}

static int destroy_cq(struct ib_cq *cq, struct ib_udata *udata)
{
	static DECLARE_WORK(ordinary_work, do_nothing);

	/* rdmavt flushes an ordinary workqueue here, of which the kernel warns under reclaim. */
	if (mock_is(cq->device, HFI1)) {
		queue_work(system_long_wq, &ordinary_work);
		flush_work(&ordinary_work);
	}
	kfifo_free(&to_cq(cq)->entries);
	return 0;
}

static int poll_cq(struct ib_cq *cq, int count, struct ib_wc *wc)
{
	guard(spinlock_irqsave)(to_mock(cq->device)->lock);
	return kfifo_out(&to_cq(cq)->entries, wc, count);
}

void ibal_mock_delay_next_arming(void)
{
	atomic_set(&delays_arming, 1);
}
EXPORT_SYMBOL_GPL(ibal_mock_delay_next_arming);

static int req_notify_cq(struct ib_cq *cq, enum ib_cq_notify_flags flags)
{
	if (in_serving_softirq() && mock_fails(&delays_arming))
		mdelay(200);
	guard(spinlock_irqsave)(to_mock(cq->device)->lock);
	to_cq(cq)->armed = true;
	return flags & IB_CQ_REPORT_MISSED_EVENTS && !kfifo_is_empty(&to_cq(cq)->entries);
}

/* The handlers of ib_alloc_cq() only schedule work, so they may run under the lock. */
void mock_complete(struct ib_cq *cq, struct ib_wc wc)
{
	WARN(kfifo_len(&to_cq(cq)->entries) >= cq->cqe, "a CQ overflows");
	kfifo_put(&to_cq(cq)->entries, wc);
	atomic_inc(&ibal_mock.completions);
	if (to_cq(cq)->armed) {
		to_cq(cq)->armed = false;
		cq->comp_handler(cq, cq->cq_context);
	}
}

static void fail(struct mock_qp *qp)
{
	struct ib_wc wc = { .status = IB_WC_WR_FLUSH_ERR, .qp = &qp->ib };
	struct mock_receive receive;

	qp->failed = true;
	if (to_mock(qp->ib.device)->dead)
		return;
	while (!READ_ONCE(ibal_mock.no_flush) && kfifo_get(&qp->receives, &receive)) {
		wc.wr_id = receive.wr_id;
		mock_complete(qp->ib.recv_cq, wc);
	}
}

static int create_qp(struct ib_qp *ib, struct ib_qp_init_attr *attr, struct ib_udata *udata)
{
	struct mock_device *mock = to_mock(ib->device);
	struct mock_qp *qp = to_qp(ib);

	if (mock_fails(&ibal_mock.fail_create_qp) ||
	    kfifo_alloc(&qp->receives, max(attr->cap.max_recv_wr, 2U), GFP_KERNEL))
		return -ENOMEM;
	qp->signal_all = attr->sq_sig_type == IB_SIGNAL_ALL_WR;
	guard(spinlock_irqsave)(mock->lock);
	/* The types of QP0 and QP1 are their numbers. */
	ib->qp_num = attr->qp_type <= IB_QPT_GSI ? attr->qp_type : ++mock->last_number;
	list_add(&qp->entry, &mock->qps);
	return 0;
}

static int destroy_qp(struct ib_qp *qp, struct ib_udata *udata)
{
	if ((keeps_qps && !to_qp(qp)->kept) || mock_fails(&ibal_mock.fail_destroy_qp)) {
		to_qp(qp)->kept = true;
		return -EIO;
	}
	scoped_guard(spinlock_irqsave, to_mock(qp->device)->lock) {
		list_del(&to_qp(qp)->entry);
		mock_polled(qp);
	}
	kfifo_free(&to_qp(qp)->receives);
	return 0;
}

/* The device goes on to write to every posted receive, and to report that. */
static void finish_receives(struct mock_qp *qp)
{
	struct mock_receive receive;

	guard(spinlock_irqsave)(to_mock(qp->ib.device)->lock);
	while (kfifo_get(&qp->receives, &receive)) {
		struct mock_range range = { qp->ib.pd, receive.sge.lkey, receive.sge.addr };
		struct ib_wc wc = { .wr_id = receive.wr_id, .qp = &qp->ib };

		WARN_ON(!mock_copy(range, range, receive.sge.length));
		mock_complete(qp->ib.recv_cq, wc);
		pr_info("a kept receive could still be written\n");
	}
}

bool mock_reap_qps(struct mock_device *mock)
{
	struct mock_qp *qp, *next;
	bool reachable = false;

	list_for_each_entry_safe(qp, next, &mock->qps, entry) {
		struct ib_cq *cq = qp->ib.recv_cq;
		struct ib_pd *pd = qp->ib.pd;

		/* ibal does not ask qedr to destroy a QP that has not drained. */
		if (!qp->kept && !(mock->dead && mock_is(&mock->ib, QEDR)))
			continue;
		reachable |= !kfifo_is_empty(&qp->receives);
		finish_receives(qp);
		WARN(cq->poll_ctx != IB_POLL_SOFTIRQ && work_busy(&cq->work),
		     "a CQ is polled after its client has gone");
		WARN_ON(ib_destroy_qp(&qp->ib));
		if (cq->poll_ctx == IB_POLL_SOFTIRQ) {
			/* The last poll may not have armed the CQ yet. */
			synchronize_rcu();
			/* ib_free_cq() would wait for ever to disable the polling once more. */
			irq_poll_enable(&cq->iop);
		}
		ib_free_cq(cq);
		mock_reap_pd(pd);
	}
	return reachable;
}

static int modify_qp(struct ib_qp *qp, struct ib_qp_attr *attr, int mask, struct ib_udata *udata)
{
	if (mock_fails(&ibal_mock.fail_modify_qp))
		return -EIO;
	if (mask & IB_QP_STATE && attr->qp_state == IB_QPS_ERR &&
	    atomic_dec_if_positive(&ibal_mock.refuse_error_state) >= 0)
		return -EINVAL;
	guard(spinlock_irqsave)(to_mock(qp->device)->lock);
	if (mask & IB_QP_DEST_QPN)
		to_qp(qp)->peer = attr->dest_qp_num;
	if (mask & IB_QP_PKEY_INDEX)
		to_qp(qp)->pkey_index = attr->pkey_index;
	if (mask & IB_QP_QKEY)
		to_qp(qp)->qkey = attr->qkey;
	if (mask & IB_QP_STATE && attr->qp_state == IB_QPS_ERR)
		fail(to_qp(qp));
	return 0;
}

static int post_recv(struct ib_qp *qp, const struct ib_recv_wr *wr, const struct ib_recv_wr **bad)
{
	guard(spinlock_irqsave)(to_mock(qp->device)->lock);
	for (; wr; wr = wr->next) {
		struct mock_receive receive = { .wr_id = wr->wr_id };

		if (wr->num_sge)
			receive.sge = wr->sg_list[0];
		if (wr->num_sge > 1 || mock_fails(&ibal_mock.fail_recv_wr) ||
		    !kfifo_put(&to_qp(qp)->receives, receive)) {
			*bad = wr;
			return -ENOMEM;
		}
		if (to_qp(qp)->failed)
			fail(to_qp(qp));
	}
	return 0;
}

struct mock_qp *mock_find_qp(struct ib_device *device, u32 number)
{
	struct mock_qp *qp;

	list_for_each_entry(qp, &to_mock(device)->qps, entry) {
		if (qp->ib.qp_num == number && !qp->failed)
			return qp;
	}
	return NULL;
}

/* Hands a message to the next receive of @peer. */
static enum ib_wc_status deliver(struct mock_qp *qp, struct mock_qp *peer,
				 const struct ib_send_wr *wr, struct mock_range from, u32 length)
{
	struct ib_wc wc = { .opcode = IB_WC_RECV, .byte_len = length };
	struct mock_receive receive;
	struct mock_range to;

	if (!peer || !kfifo_get(&peer->receives, &receive))
		return IB_WC_RNR_RETRY_EXC_ERR;

	to = (struct mock_range){ peer->ib.pd, receive.sge.lkey, receive.sge.addr,
				  IB_ACCESS_LOCAL_WRITE };
	if (wc.byte_len > receive.sge.length)
		wc.status = IB_WC_LOC_LEN_ERR;
	else if (!mock_copy(to, from, length))
		wc.status = IB_WC_LOC_PROT_ERR;
	if (!wc.status && wr->opcode == IB_WR_SEND_WITH_INV) {
		if (!mock_invalidate(to.pd, wr->ex.invalidate_rkey))
			wc.status = IB_WC_LOC_ACCESS_ERR;
		wc.wc_flags = IB_WC_WITH_INVALIDATE;
		wc.ex.invalidate_rkey = wr->ex.invalidate_rkey;
	}
	wc.wr_id = receive.wr_id;
	wc.qp = &peer->ib;
	wc.src_qp = qp->ib.qp_num;
	mock_complete(peer->ib.recv_cq, wc);
	return wc.status ? IB_WC_REM_OP_ERR : IB_WC_SUCCESS;
}

static enum ib_wc_status transfer(struct mock_qp *peer, const struct ib_rdma_wr *wr,
				  struct mock_range local, u32 length)
{
	bool reading = wr->wr.opcode == IB_WR_RDMA_READ;
	struct mock_range remote = {
		.key = wr->rkey,
		.address = wr->remote_addr,
		.access = reading ? IB_ACCESS_REMOTE_READ : IB_ACCESS_REMOTE_WRITE,
	};

	if (!peer)
		return IB_WC_RETRY_EXC_ERR;
	remote.pd = peer->ib.pd;
	local.access = reading ? IB_ACCESS_LOCAL_WRITE : 0;
	if (!mock_allows(remote, length))
		return IB_WC_REM_ACCESS_ERR;
	if (!mock_copy(reading ? local : remote, reading ? remote : local, length))
		return IB_WC_LOC_PROT_ERR;
	return IB_WC_SUCCESS;
}

static bool is_ibals(struct ib_qp *qp)
{
	return !strcmp(qp->res.kern_name, "ibal");
}

static enum ib_wc_status execute(struct mock_qp *qp, const struct ib_send_wr *wr)
{
	struct ib_sge sge = wr->num_sge ? wr->sg_list[0] : (struct ib_sge){};
	struct mock_range local = { qp->ib.pd, sge.lkey, sge.addr };
	struct mock_qp *peer = qp->peer ? mock_find_qp(qp->ib.device, qp->peer) : NULL;

	if (qp->ib.qp_type != IB_QPT_RC && wr->opcode == IB_WR_SEND)
		return mock_send_datagram(qp, ud_wr(wr));
	switch (wr->opcode) {
	case IB_WR_SEND:
	case IB_WR_SEND_WITH_INV:
		return deliver(qp, peer, wr, local, sge.length);
	case IB_WR_RDMA_READ:
	case IB_WR_RDMA_WRITE:
		return transfer(peer, rdma_wr(wr), local, sge.length);
	case IB_WR_REG_MR_INTEGRITY:
		/* As mlx5 does. The tests' own QPs are let off, being made for rxe too. */
		if (!qp->ib.integrity_en && is_ibals(&qp->ib))
			return IB_WC_LOC_QP_OP_ERR;
		fallthrough;
	case IB_WR_REG_MR:
		return mock_register(&qp->ib, reg_wr(wr)) ? IB_WC_SUCCESS : IB_WC_MW_BIND_ERR;
	case IB_WR_LOCAL_INV:
		if (mock_invalidate(local.pd, wr->ex.invalidate_rkey))
			return IB_WC_SUCCESS;
		return IB_WC_MW_BIND_ERR;
	default:
		return IB_WC_LOC_QP_OP_ERR;
	}
}

static void hold_poller(struct ib_cq *cq, struct ib_wc *wc)
{
	msleep(300);
}

void ibal_mock_repeat_next_failure(bool repeat)
{
	atomic_set(&repeats_failure, repeat);
}
EXPORT_SYMBOL_GPL(ibal_mock_repeat_next_failure);

void ibal_mock_counts(u32 counts[3])
{
	counts[0] = atomic_read(&ibal_mock.doorbells);
	counts[1] = atomic_read(&ibal_mock.completions);
	counts[2] = atomic_read(&ibal_mock.mrs);
}
EXPORT_SYMBOL_GPL(ibal_mock_counts);

static void complete_again_late(struct ib_cq *cq, struct ib_wc wc)
{
	static struct ib_cqe slow = { .done = hold_poller };

	mock_complete(cq, (struct ib_wc){ .wr_cqe = &slow });
	mock_complete(cq, wc);
}

static enum ib_wc_opcode completion_opcode(const struct ib_send_wr *wr)
{
	switch (wr->opcode) {
	case IB_WR_RDMA_READ:
		return IB_WC_RDMA_READ;
	case IB_WR_RDMA_WRITE:
		return IB_WC_RDMA_WRITE;
	case IB_WR_REG_MR:
	case IB_WR_REG_MR_INTEGRITY:
		return IB_WC_REG_MR;
	case IB_WR_LOCAL_INV:
		return IB_WC_LOCAL_INV;
	default:
		return IB_WC_SEND;
	}
}

static bool driver_takes(struct ib_device *device, const struct ib_send_wr *wr)
{
	const struct ib_send_wr *next = wr->next;

	if (mock_is(device, HNS))
		return !WARN_ON(wr->opcode == IB_WR_LOCAL_INV || wr->send_flags & IB_SEND_INLINE);
	if (mock_is(device, HFI1) && wr->opcode == IB_WR_LOCAL_INV && next &&
	    next->opcode == IB_WR_REG_MR && reg_wr(next)->key >> 8 == wr->ex.invalidate_rkey >> 8)
		return !WARN(true, "on rdmavt, the registration could overtake the invalidation");
	return !mock_is(device, ERDMA) || wr->opcode != IB_WR_RDMA_READ || wr->num_sge == 1;
}

static int post_send(struct ib_qp *ib, const struct ib_send_wr *wr, const struct ib_send_wr **bad)
{
	struct mock_qp *qp = to_qp(ib);

	guard(spinlock_irqsave)(to_mock(ib->device)->lock);
	atomic_inc(&ibal_mock.doorbells);
	for (; wr; wr = wr->next) {
		struct ib_wc wc = { .wr_id = wr->wr_id, .opcode = completion_opcode(wr), .qp = ib };

		/* ib_mad sends a header and a payload. */
		if (wr->num_sge > (ib->qp_type <= IB_QPT_GSI ? 2 : 1) ||
		    to_mock(ib->device)->dead || !driver_takes(ib->device, wr) ||
		    mock_fails(&ibal_mock.fail_send_wr)) {
			*bad = wr;
			return -EIO;
		}
		if (mock_fails(&ibal_mock.lose_send_wr))
			continue;
		wc.status = qp->failed ? IB_WC_WR_FLUSH_ERR : execute(qp, wr);
		if (wc.status || qp->signal_all || wr->send_flags & IB_SEND_SIGNALED) {
			WARN(wr->opcode == IB_WR_REG_MR_INTEGRITY && !wc.status && is_ibals(ib),
			     "mlx5 would complete that registration twice");
			mock_complete(ib->send_cq, wc);
			mock_polled(ib);
		}
		if (wc.status && mock_fails(&repeats_failure))
			complete_again_late(ib->send_cq, wc);
		if (wc.status)
			fail(qp);
	}
	return 0;
}

const struct ib_device_ops mock_queue_ops = {
	.create_cq = create_cq,
	.destroy_cq = destroy_cq,
	.poll_cq = poll_cq,
	.req_notify_cq = req_notify_cq,
	.create_qp = create_qp,
	.destroy_qp = destroy_qp,
	.modify_qp = modify_qp,
	.post_recv = post_recv,
	.post_send = post_send,
	INIT_RDMA_OBJ_SIZE(ib_cq, mock_cq, ib),
	INIT_RDMA_OBJ_SIZE(ib_qp, mock_qp, ib),
};
