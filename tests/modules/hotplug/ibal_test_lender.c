// SPDX-License-Identifier: GPL-2.0
/*
 * A C ULP that lends a PD and a QP on each device under test, does no more than
 * answer stop, and keeps every handle until it unloads. It logs what it is told.
 */

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/delay.h>
#include <linux/inet.h>
#include <rdma/ibal.h>
#include <rdma/rdma_cm.h>

#include "common/qp.h"
#include "under_test.h"

static char *learn = "ibal";
module_param(learn, charp, 0444);
MODULE_PARM_DESC(learn, "How it hears of removal: ibal, ib_client, or an address for rdma_cm");

static bool stall;
module_param(stall, bool, 0644);
MODULE_PARM_DESC(stall, "While this is set, stop does not return");

struct loan {
	struct list_head entry;
	struct ib_device *ib_device;
	struct ib_pd *pd;
	struct loopback own;
	struct ibal_device *device;
	struct ibal_domain *domain;
	struct ibal_queue *queue;
	int stops;
};

static struct ibal_client *client;
static struct rdma_cm_id *cm_id;
static LIST_HEAD(loans);
static DEFINE_MUTEX(loans_lock);

static bool learns_from(const char *source)
{
	return !strcmp(learn, source);
}

static void stop(void *context)
{
	struct loan *loan = context;

	while (READ_ONCE(stall))
		msleep(50);
	ib_drain_qp(loan->own.qp);
	loan->stops++;
}

static int lend_on(struct ibal_device *device, struct ib_device *ib_device)
{
	struct loan *loan = kzalloc_obj(*loan);
	struct ibal_queue_attr attr = { .stop = stop, .context = loan };
	int err;

	if (!loan)
		return -ENOMEM;
	loan->device = ibal_get(device);
	loan->ib_device = ib_device;
	loan->pd = ib_alloc_pd(ib_device, 0);
	err = PTR_ERR_OR_ZERO(loan->pd) ?: loopback_make_idle(&loan->own, loan->pd);
	if (!err) {
		attr.qp = loan->own.qp;
		loan->domain = ibal_domain_lend(loan->device, loan->pd);
		loan->queue = ibal_queue_lend(loan->domain, &attr);
		err = PTR_ERR_OR_ZERO(loan->queue);
	}
	pr_info("lent on %s: %d\n", dev_name(&ib_device->dev), err);
	scoped_guard(mutex, &loans_lock)
		list_add(&loan->entry, &loans);
	return 0;
}

static int lend(struct ib_device *ib_device)
{
	struct ibal_device *device;
	int err;

	if (!is_under_test(ib_device))
		return -EOPNOTSUPP;
	device = ibal_device_get(client, ib_device);
	err = lend_on(device, ib_device);
	ibal_put(device);
	return err;
}

static struct loan *take_loan_on(struct ib_device *ib_device)
{
	struct loan *loan;

	guard(mutex)(&loans_lock);
	list_for_each_entry(loan, &loans, entry) {
		if (loan->ib_device == ib_device) {
			loan->ib_device = NULL;
			return loan;
		}
	}
	return NULL;
}

static void take_back(struct ib_device *ib_device, void *unused)
{
	struct loan *loan = take_loan_on(ib_device);
	bool was_live;

	if (!loan)
		return;
	was_live = ibal_is_live(loan->queue);
	ibal_destroy(loan->domain);
	loopback_free(&loan->own);
	if (!IS_ERR(loan->pd))
		ib_dealloc_pd(loan->pd);
	pr_info("took back on %s: was_live=%d stops=%d flushed=%d enter=%d\n",
		dev_name(&ib_device->dev), was_live, loan->stops, atomic_read(&loan->own.flushed),
		ibal_queue_enter(loan->queue));
}

static void on_add(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	if (!is_under_test(ib_device))
		return;
	pr_info("add %s\n", dev_name(&ib_device->dev));
	if (learns_from("ibal"))
		lend_on(device, ib_device);
}

/* Both of these go through the adapter. */
static int use_device(struct ibal_device *device, struct ib_device *ib_device)
{
	struct ibal_domain *domain = ibal_domain_shared(device);
	struct ibal_address *address = NULL;
	struct rdma_ah_attr self = {};
	int err = PTR_ERR_OR_ZERO(domain) ?: address_of_self(ib_device, &self);

	if (!err)
		address = ibal_address_create(domain, &self);
	ibal_put(address);
	ibal_put(domain);
	return err ?: PTR_ERR_OR_ZERO(address);
}

static void on_remove(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	if (!is_under_test(ib_device))
		return;
	pr_info("remove %s\n", dev_name(&ib_device->dev));
	pr_info("using the device in remove: %d\n", use_device(device, ib_device));
	if (learns_from("ibal"))
		take_back(ib_device, NULL);
}

static void on_event(void *context, struct ibal_device *device, enum ibal_event event, u32 port)
{
	pr_info("event %d on port %u\n", event, port);
}

static int on_cm_event(struct rdma_cm_id *id, struct rdma_cm_event *event)
{
	if (event->event != RDMA_CM_EVENT_DEVICE_REMOVAL)
		return 0;
	take_back(id->device, NULL);
	/* Whoever clears the pointer destroys the ID. */
	return xchg(&cm_id, NULL) ? 1 : 0;
}

static int bind_cm_id(void)
{
	struct sockaddr_storage address;
	int err;

	err = inet_pton_with_scope(&init_net, AF_UNSPEC, learn, "0", &address);
	if (err)
		return err;
	cm_id = rdma_create_id(&init_net, on_cm_event, NULL, RDMA_PS_TCP, IB_QPT_RC);
	if (IS_ERR(cm_id))
		return PTR_ERR(cm_id);
	err = rdma_bind_addr(cm_id, (struct sockaddr *)&address) ?: lend(cm_id->device);
	if (err)
		rdma_destroy_id(cm_id);
	return err;
}

static struct ib_client own_client = { .name = KBUILD_MODNAME, .add = lend, .remove = take_back };

static int __init lender_init(void)
{
	struct ibal_client_attr attr = {
		.name = "lender", .add = on_add, .remove = on_remove, .event = on_event,
	};
	int err = 0;

	client = ibal_client_open(&attr);
	if (IS_ERR(client))
		return PTR_ERR(client);
	if (learns_from("ib_client"))
		err = ib_register_client(&own_client);
	else if (!learns_from("ibal"))
		err = bind_cm_id();
	if (err)
		ibal_client_close(client);
	return err;
}
module_init(lender_init);

static void __exit lender_exit(void)
{
	struct rdma_cm_id *id = xchg(&cm_id, NULL);
	struct loan *loan, *next;

	if (learns_from("ib_client"))
		ib_unregister_client(&own_client);
	if (id) {
		take_back(id->device, NULL);
		rdma_destroy_id(id);
	}
	ibal_client_close(client);
	list_for_each_entry_safe(loan, next, &loans, entry) {
		ibal_put(loan->device);
		ibal_put(loan->domain);
		ibal_put(loan->queue);
		kfree(loan);
	}
}
module_exit(lender_exit);

MODULE_DESCRIPTION("A ULP that lends ibal its PD and QP, for the hot-plug tests");
MODULE_LICENSE("GPL");
