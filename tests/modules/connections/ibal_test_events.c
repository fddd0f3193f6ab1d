// SPDX-License-Identifier: GPL-2.0
/*
 * Reports the events that rxe and siw never would, and reads what ibal's API does not show.
 * A QP is named by its device and its number, and its queue must be live.
 */

#include <linux/module.h>
#include <linux/tracepoint.h>
#include <rdma/rdma_cm.h>

#include "common/context.h"
#include "events.h"

/* Both are in the order of their enums. */
static const char * const cm_events[] = {
	"ADDR_RESOLVED", "ADDR_ERROR", "ROUTE_RESOLVED", "ROUTE_ERROR", "CONNECT_REQUEST",
	"CONNECT_RESPONSE", "CONNECT_ERROR", "UNREACHABLE", "REJECTED", "ESTABLISHED",
	"DISCONNECTED", "DEVICE_REMOVAL", "MULTICAST_JOIN", "MULTICAST_ERROR",
	"ADDR_CHANGE", "TIMEWAIT_EXIT", "ADDRINFO_RESOLVED", "ADDRINFO_ERROR", "USER",
	"INTERNAL",
};

static const char * const ib_events[] = {
	"CQ_ERR", "QP_FATAL", "QP_REQ_ERR", "QP_ACCESS_ERR", "COMM_EST", "SQ_DRAINED",
	"PATH_MIG", "PATH_MIG_ERR", "DEVICE_FATAL", "PORT_ACTIVE", "PORT_ERR",
	"LID_CHANGE", "PKEY_CHANGE", "SM_CHANGE", "SRQ_ERR", "SRQ_LIMIT_REACHED",
	"QP_LAST_WQE_REACHED", "CLIENT_REREGISTER", "GID_CHANGE", "WQ_FATAL",
	"DEVICE_SPEED_CHANGE",
};

static_assert(ARRAY_SIZE(cm_events) == RDMA_CM_EVENT_INTERNAL + 1);
/* The last is unknown before Linux 7.0, and as such is dispatched all the same. */
static_assert(ARRAY_SIZE(ib_events) == IB_EVENT_WQ_FATAL + 2);

/* Devices. None comes or goes while a test uses it. */

static DEFINE_XARRAY(devices);

static struct ib_client client;

static long count_cm_ids(struct ib_device *device)
{
	return rdma_restrack_count(device, RDMA_RESTRACK_CM_ID, false);
}

static int add_device(struct ib_device *device)
{
	ib_set_client_data(device, &client, (void *)count_cm_ids(device));
	return xa_insert(&devices, device->index, device, GFP_KERNEL);
}

static void remove_device(struct ib_device *device, void *data)
{
	xa_erase(&devices, device->index);
}

static struct ib_client client = {
	.name = KBUILD_MODNAME,
	.add = add_device,
	.remove = remove_device,
};

static struct ib_device *find_device(const char *name)
{
	struct ib_device *device;
	unsigned long index;

	xa_for_each(&devices, index, device) {
		if (!strcmp(device->name, name))
			return device;
	}
	return NULL;
}

/*
 * The QP is not destroyed until put_qp(). siw can reuse a number that restrack still holds, and
 * restrack then misses the new QP, so an iWARP driver is asked itself.
 */
static struct ib_qp *get_qp(const char *name, u32 qpn)
{
	struct ib_device *device = find_device(name);
	struct rdma_restrack_entry *entry;
	struct ib_qp *qp;

	if (!device)
		return NULL;
	if (device->ops.iw_get_qp) {
		qp = device->ops.iw_get_qp(device, qpn);
		if (qp)
			device->ops.iw_add_ref(qp);
		return qp;
	}
	entry = rdma_restrack_get_byid(device, RDMA_RESTRACK_QP, qpn);
	return IS_ERR(entry) ? NULL : container_of(entry, struct ib_qp, res);
}

static void put_qp(struct ib_qp *qp)
{
	if (qp->device->ops.iw_get_qp)
		qp->device->ops.iw_rem_ref(qp);
	else
		rdma_restrack_put(&qp->res);
}

/* Only rdma_cm's tracepoints lead to another module's ID. Their first argument starts with it. */

static struct connection {
	struct ib_qp *qp;
	struct rdma_cm_id *id;
} newest[8];

static DEFINE_SPINLOCK(newest_lock);
static atomic_t dropped_requests;

static void on_qp_create(void *unused, struct rdma_cm_id *id, const struct ib_pd *pd,
			 const struct ib_qp_init_attr *attr, int err)
{
	guard(spinlock)(&newest_lock);
	memmove(newest + 1, newest, sizeof(newest) - sizeof(*newest));
	newest[0] = (struct connection){ err ? NULL : id->qp, id };
}

static void on_event_done(void *unused, const struct rdma_cm_id *id,
			  const struct rdma_cm_event *event, int err)
{
	if (err && event->event == RDMA_CM_EVENT_CONNECT_REQUEST)
		atomic_inc(&dropped_requests);
}

static struct rdma_cm_id *id_of(struct ib_qp *qp)
{
	guard(spinlock)(&newest_lock);
	for (int at = 0; at < ARRAY_SIZE(newest); at++) {
		if (newest[at].qp == qp)
			return newest[at].id;
	}
	return NULL;
}

/* Returns what the handler does. The connection must be idle, since this takes no lock. */
int ibal_test_cm_event(const char *device, u32 qpn, const char *name)
{
	int kind = match_string(cm_events, ARRAY_SIZE(cm_events), name);
	struct ib_qp *qp = kind < 0 ? NULL : get_qp(device, qpn);
	struct rdma_cm_event event = { .event = kind };
	struct rdma_cm_id *id;
	int err;

	if (!qp)
		return -ENOENT;
	id = id_of(qp);
	/* This call also keeps rdma_cm loaded, and so its tracepoints. */
	pr_info("QP %u gets the event \"%s\"\n", qpn, rdma_event_msg(kind));
	err = id ? id->event_handler(id, &event) : -ENOENT;
	put_qp(qp);
	return err;
}
EXPORT_SYMBOL_GPL(ibal_test_cm_event);

/* Holds the events of the QP's ID back, or lets them go on. One task must do both. */
int ibal_test_hold_cm_events(const char *device, u32 qpn, bool hold)
{
	struct ib_qp *qp = get_qp(device, qpn);
	struct rdma_cm_id *id;

	if (!qp)
		return -ENOENT;
	id = id_of(qp);
	put_qp(qp);
	if (!id)
		return -ENOENT;
	if (hold)
		rdma_lock_handler(id);
	else
		rdma_unlock_handler(id);
	return 0;
}
EXPORT_SYMBOL_GPL(ibal_test_hold_cm_events);

/* The QP reports no more events, as on a dead device. */
int ibal_test_mute_qp(const char *device, u32 qpn)
{
	struct ib_qp *qp = get_qp(device, qpn);

	if (!qp)
		return -ENOENT;
	WRITE_ONCE(qp->registered_event_handler, NULL);
	put_qp(qp);
	return 0;
}
EXPORT_SYMBOL_GPL(ibal_test_mute_qp);

static typeof_member(struct ib_device, ops.post_srq_recv) drivers_post_srq_recv;

static int fail_post_srq_recv(struct ib_srq *srq, const struct ib_recv_wr *wr,
			      const struct ib_recv_wr **bad)
{
	srq->device->ops.post_srq_recv = drivers_post_srq_recv;
	*bad = wr;
	return -EIO;
}

/* The caller must post to an SRQ of the device next. */
int ibal_test_fail_srq_post(const char *name)
{
	struct ib_device *device = find_device(name);

	if (!device)
		return -ENOENT;
	drivers_post_srq_recv = xchg(&device->ops.post_srq_recv, fail_post_srq_recv);
	return 0;
}
EXPORT_SYMBOL_GPL(ibal_test_fail_srq_post);

/* With interrupts off, as a driver may. The events of CQs and SRQs go to those of the QP. */
int ibal_test_qp_event(const char *device, u32 qpn, const char *name)
{
	int kind = match_string(ib_events, ARRAY_SIZE(ib_events), name);
	struct ib_qp *qp = kind < 0 ? NULL : get_qp(device, qpn);
	struct ib_event event = { .event = kind };

	if (!qp)
		return -ENOENT;
	event.device = qp->device;
	scoped_guard(interrupts_off) {
		if (kind == IB_EVENT_SRQ_ERR || kind == IB_EVENT_SRQ_LIMIT_REACHED) {
			event.element.srq = qp->srq;
			qp->srq->event_handler(&event, qp->srq->srq_context);
		} else if (kind != IB_EVENT_CQ_ERR) {
			event.element.qp = qp;
			qp->event_handler(&event, qp->qp_context);
		} else if (qp->send_cq->event_handler) {
			event.element.cq = qp->send_cq;
			qp->send_cq->event_handler(&event, qp->send_cq->cq_context);
		}
	}
	put_qp(qp);
	return 0;
}
EXPORT_SYMBOL_GPL(ibal_test_qp_event);

/* For port 1. Returns once the core has told its clients. */
int ibal_test_port_event(const char *device, const char *name)
{
	int kind = match_string(ib_events, ARRAY_SIZE(ib_events), name);
	struct ib_event event = { .device = find_device(device), .event = kind };

	if (kind < 0 || !event.device)
		return -ENOENT;
	event.element.port_num = 1;
	ib_dispatch_event(&event);
	flush_workqueue(ib_wq);
	return 0;
}
EXPORT_SYMBOL_GPL(ibal_test_port_event);

int ibal_test_query_qp(const char *device, u32 qpn, struct ibal_test_qp *out)
{
	struct ib_qp *qp = get_qp(device, qpn);
	struct ib_qp_init_attr init_attr = {};
	struct ib_qp_attr attr = {};
	int err;

	if (!qp)
		return -ENOENT;
	err = ib_query_qp(qp, &attr, IB_QP_STATE | IB_QP_AV | IB_QP_TIMEOUT | IB_QP_RETRY_CNT |
			  IB_QP_MIN_RNR_TIMER | IB_QP_RNR_RETRY | IB_QP_MAX_QP_RD_ATOMIC |
			  IB_QP_MAX_DEST_RD_ATOMIC, &init_attr);
	put_qp(qp);
	*out = (struct ibal_test_qp){
		.ready_to_send = attr.qp_state == IB_QPS_RTS,
		.traffic_class = attr.ah_attr.grh.traffic_class,
		.ack_timeout = attr.timeout,
		.retries = attr.retry_cnt,
		.rnr_timer = attr.min_rnr_timer,
		.rnr_retries = attr.rnr_retry,
		.initiator_depth = attr.max_rd_atomic,
		.responder_resources = attr.max_dest_rd_atomic,
	};
	return err;
}
EXPORT_SYMBOL_GPL(ibal_test_query_qp);

/* How many IDs are bound to the device, beyond those that it had before the tests. */
int ibal_test_cm_ids(const char *name)
{
	struct ib_device *device = find_device(name);

	return device ? count_cm_ids(device) - (long)ib_get_client_data(device, &client) : -ENOENT;
}
EXPORT_SYMBOL_GPL(ibal_test_cm_ids);

/* How many connection requests an event handler has failed. */
int ibal_test_dropped_requests(void)
{
	return atomic_read(&dropped_requests);
}
EXPORT_SYMBOL_GPL(ibal_test_dropped_requests);

static struct probe {
	const char *name;
	void *function;
	struct tracepoint *tracepoint;
} probes[] = {
	{ "cm_qp_create", on_qp_create },
	{ "cm_event_done", on_event_done },
};

static void attach(struct tracepoint *tracepoint, void *unused)
{
	for (struct probe *probe = probes; probe < probes + ARRAY_SIZE(probes); probe++) {
		if (!strcmp(tracepoint->name, probe->name) &&
		    !tracepoint_probe_register(tracepoint, probe->function, NULL))
			probe->tracepoint = tracepoint;
	}
}

static int attach_in_module(struct notifier_block *block, unsigned long state, void *data)
{
	struct module *module = ((struct tp_module *)data)->mod;

	for (int at = 0; state == MODULE_STATE_COMING && at < module->num_tracepoints; at++)
		attach(tracepoint_ptr_deref(&module->tracepoints_ptrs[at]), NULL);
	return NOTIFY_DONE;
}

static void detach(void)
{
	for (struct probe *probe = probes; probe < probes + ARRAY_SIZE(probes); probe++) {
		if (probe->tracepoint)
			tracepoint_probe_unregister(probe->tracepoint, probe->function, NULL);
	}
	tracepoint_synchronize_unregister();
}

static int __init events_init(void)
{
	struct notifier_block each_module = { .notifier_call = attach_in_module };
	int err = -ENOENT;

	for_each_kernel_tracepoint(attach, NULL);
	/* A new notifier hears of the modules that are loaded. */
	if (!register_tracepoint_module_notifier(&each_module))
		unregister_tracepoint_module_notifier(&each_module);
	if (probes[0].tracepoint && probes[1].tracepoint)
		err = ib_register_client(&client);
	if (err)
		detach();
	return err;
}
module_init(events_init);

static void __exit events_exit(void)
{
	ib_unregister_client(&client);
	xa_destroy(&devices);
	detach();
}
module_exit(events_exit);

MODULE_DESCRIPTION("Injects RDMA events, for ibal's tests");
MODULE_LICENSE("GPL");
