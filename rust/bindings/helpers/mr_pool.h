/* SPDX-License-Identifier: GPL-2.0 */

void ibal_helper_qp_add_mrs_used(struct ib_qp *qp, int count)
{
	guard(spinlock_irqsave)(&qp->mr_lock);
	qp->mrs_used += count;
}
