// SPDX-License-Identifier: GPL-2.0
/* Faults of the device under test, which a script sets through the parameters. */

#include <linux/module.h>

#include "common/env.h"

/* No MR can be allocated. */
static bool starve;
module_param(starve, bool, 0600);

/* Unless it is 0, every mapping fails with this errno. */
static int map_errno;
module_param(map_errno, int, 0600);

/* The next registration gets the wrong key, so the peer's access ends the connection. */
static int bad_key;
module_param(bad_key, int, 0600);

/* So many registrations lose the send that follows them. */
static atomic_t lose_sends;
module_param_named(lose_sends, lose_sends.counter, int, 0600);

/* QPs that connect from now on wait half an hour for an ACK, so they never retransmit. */
static bool patient;
module_param(patient, bool, 0600);

static struct {
	typeof_member(struct ib_device, ops.alloc_mr) alloc_mr;
	typeof_member(struct ib_device, ops.map_mr_sg) map_mr_sg;
	typeof_member(struct ib_device, ops.post_send) post_send;
	typeof_member(struct ib_device, ops.modify_qp) modify_qp;
} real;

static struct ib_mr *alloc_mr(struct ib_pd *pd, enum ib_mr_type type, u32 max_pages)
{
	return READ_ONCE(starve) ? ERR_PTR(-ENOMEM) : real.alloc_mr(pd, type, max_pages);
}

static int map_mr_sg(struct ib_mr *mr, struct scatterlist *sg, int count, unsigned int *offset)
{
	return -READ_ONCE(map_errno) ?: real.map_mr_sg(mr, sg, count, offset);
}

static int post_send(struct ib_qp *qp, const struct ib_send_wr *wr, const struct ib_send_wr **bad)
{
	/* A doorbell from user space comes without a request. */
	bool registers = wr && wr->opcode == IB_WR_REG_MR;

	if (registers && xchg(&bad_key, 0))
		((struct ib_reg_wr *)reg_wr(wr))->key ^= 1;
	if (registers && atomic_dec_if_positive(&lose_sends) >= 0)
		((struct ib_send_wr *)wr)->next = NULL;
	return real.post_send(qp, wr, bad);
}

static int modify_qp(struct ib_qp *qp, struct ib_qp_attr *attr, int mask, struct ib_udata *udata)
{
	if (READ_ONCE(patient) && mask & IB_QP_TIMEOUT)
		attr->timeout = 29;
	return real.modify_qp(qp, attr, mask, udata);
}

static int hook(struct ib_device *device)
{
	if (strcmp(dev_name(&device->dev), ibal_test_env.device))
		return -EOPNOTSUPP;
	real.alloc_mr = device->ops.alloc_mr;
	real.map_mr_sg = device->ops.map_mr_sg;
	real.post_send = device->ops.post_send;
	real.modify_qp = device->ops.modify_qp;
	xchg(&device->ops.alloc_mr, alloc_mr);
	xchg(&device->ops.map_mr_sg, map_mr_sg);
	xchg(&device->ops.post_send, post_send);
	xchg(&device->ops.modify_qp, modify_qp);
	return 0;
}

static void unhook(struct ib_device *device, void *data)
{
	WRITE_ONCE(device->ops.alloc_mr, real.alloc_mr);
	WRITE_ONCE(device->ops.map_mr_sg, real.map_mr_sg);
	WRITE_ONCE(device->ops.post_send, real.post_send);
	WRITE_ONCE(device->ops.modify_qp, real.modify_qp);
}

static struct ib_client client = { .name = KBUILD_MODNAME, .add = hook, .remove = unhook };

module_driver(client, ib_register_client, ib_unregister_client);

MODULE_DESCRIPTION("Faults for ibal's stress tests of the kernel's ULPs; unload it when they are idle");
MODULE_LICENSE("GPL");
