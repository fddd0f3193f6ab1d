// SPDX-License-Identifier: GPL-2.0
/* Holds many drop-in pools of one MR each while it is loaded. */

#include <linux/inet.h>
#include <linux/module.h>
#include <rdma/mr_pool.h>
#include <rdma/rdma_cm.h>

/* As an ordinary include, which has to work too. */
#include <rdma/ibal_mr_pool.h>

static char *address = "";
module_param(address, charp, 0);
MODULE_PARM_DESC(address, "The IPv4 address of an RDMA device");

static unsigned int count = 1;
module_param(count, uint, 0);
MODULE_PARM_DESC(count, "The number of pools");

static struct rdma_cm_id *id;
static struct ib_pd *pd;
static struct ib_cq *cq;
static struct list_head *lists;

static int ignore_event(struct rdma_cm_id *from, struct rdma_cm_event *event)
{
	return 0;
}

static int make_qp(void)
{
	struct sockaddr_in local = { .sin_family = AF_INET, .sin_addr.s_addr = in_aton(address) };
	struct ib_qp_init_attr attr = {
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
		.qp_type = IB_QPT_RC,
	};
	int err;

	id = rdma_create_id(&init_net, ignore_event, NULL, RDMA_PS_TCP, IB_QPT_RC);
	err = PTR_ERR_OR_ZERO(id) ?: rdma_bind_addr(id, (struct sockaddr *)&local);
	if (err || !id->device)
		return err ?: -ENODEV;
	pd = ib_alloc_pd(id->device, 0);
	cq = ib_alloc_cq(id->device, NULL, 2, 0, IB_POLL_DIRECT);
	attr.send_cq = cq;
	attr.recv_cq = cq;
	return PTR_ERR_OR_ZERO(pd) ?: PTR_ERR_OR_ZERO(cq) ?: rdma_create_qp(id, pd, &attr);
}

/* Each list gives one MR that no other has given, which @stamp tells. */
static int check_list(struct list_head *list, u64 stamp)
{
	struct ib_mr *mr = ib_mr_pool_get(id->qp, list);
	bool own = mr && mr->iova != stamp && !ib_mr_pool_get(id->qp, list);

	if (mr) {
		mr->iova = stamp;
		ib_mr_pool_put(id->qp, list, mr);
	}
	return own ? 0 : -EBADSLT;
}

static void pools_exit(void)
{
	for (unsigned int i = 0; lists && i < count; i++)
		ib_mr_pool_destroy(id->qp, &lists[i]);
	kvfree(lists);
	/* The pool on the QP's own list is left for this to end. */
	if (!IS_ERR(id) && id->qp)
		rdma_destroy_qp(id);
	if (!IS_ERR_OR_NULL(cq))
		ib_free_cq(cq);
	if (!IS_ERR_OR_NULL(pd))
		ib_dealloc_pd(pd);
	if (!IS_ERR(id))
		rdma_destroy_id(id);
}
module_exit(pools_exit);

static int __init pools_init(void)
{
	int err = make_qp();

	if (!err) {
		lists = kvcalloc(count, sizeof(*lists), GFP_KERNEL);
		err = lists ? 0 : -ENOMEM;
	}
	for (unsigned int i = 0; lists && i < count; i++) {
		INIT_LIST_HEAD(&lists[i]);
		err = err ?: ib_mr_pool_init(id->qp, &lists[i], 1, IB_MR_TYPE_MEM_REG, 1, 0);
	}
	for (unsigned int i = 0; !err && i < count; i++)
		err = check_list(&lists[i], 0x1ba1);
	err = err ?: ib_mr_pool_init(id->qp, &id->qp->rdma_mrs, 1, IB_MR_TYPE_MEM_REG, 1, 0);
	if (err)
		pools_exit();
	return err;
}
module_init(pools_init);

MODULE_DESCRIPTION("Many drop-in MR pools, for ibal's tests");
MODULE_LICENSE("GPL");
