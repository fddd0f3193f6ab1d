// SPDX-License-Identifier: GPL-2.0
/*
 * Sends MADs from an ibal pool to itself over a UD QP, and checks every byte.
 * It keeps its own PD, CQ and QP, and takes only the pool. Loading it runs the
 * exchange, and fails if that does.
 */

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/completion.h>
#include <linux/module.h>
#include <net/ipv6.h>
#include <rdma/ib_addr.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_mad.h>
#include <rdma/ibal.h>

#define PING_QKEY	0x1ba1
#define PING_TIMEOUT	(10 * HZ)

static char *device;
module_param(device, charp, 0444);
MODULE_PARM_DESC(device, "RDMA device to use (default: the first that has datagrams)");

static unsigned int count = 1000;
module_param(count, uint, 0444);
MODULE_PARM_DESC(count, "MADs to send (default: 1000)");

static unsigned int corrupt;
module_param(corrupt, uint, 0444);
MODULE_PARM_DESC(corrupt, "Damage the MAD with this number, from 1, to see the check fail");

struct transfer {
	struct ib_cqe cqe;
	struct completion done;
	struct ibal_mad *mad;
	bool posted;
};

struct ping {
	struct ib_qp *qp;
	struct ib_ah *ah;
	struct ibal_queue *queue;
	struct ibal_pool_key *key;
	struct transfer send, recv;
	u32 lkey;
};

static void transfer_done(struct ib_cq *cq, struct ib_wc *wc)
{
	struct transfer *transfer = container_of(wc->wr_cqe, struct transfer, cqe);

	ibal_mad_complete(transfer->mad, wc);
	complete_all(&transfer->done);
}

static int transfer_start(struct transfer *transfer, struct ibal_pool_key *key)
{
	ibal_mad_put(transfer->mad);
	transfer->posted = false;
	transfer->cqe.done = transfer_done;
	init_completion(&transfer->done);
	transfer->mad = ibal_mad_get(key);
	return PTR_ERR_OR_ZERO(transfer->mad);
}

static int transfer_wait(struct transfer *transfer)
{
	long left = wait_for_completion_killable_timeout(&transfer->done, PING_TIMEOUT);

	if (left <= 0)
		return left ? -EINTR : -ETIMEDOUT;
	return ibal_mad_info_of(transfer->mad)->status;
}

static void fill(struct ib_mad *mad, unsigned int number)
{
	mad->mad_hdr = (struct ib_mad_hdr){
		.base_version = IB_MGMT_BASE_VERSION,
		.mgmt_class = 0x09, /* the first vendor class */
		.class_version = 1,
		.method = IB_MGMT_METHOD_SEND,
		.tid = cpu_to_be64(number),
	};
	for (size_t i = 0; i < sizeof(mad->data); i++)
		mad->data[i] = number * 31 + i;
}

static int post(struct ping *ping)
{
	struct ib_sge send_sge, recv_sge;
	struct ib_recv_wr recv = { .wr_cqe = &ping->recv.cqe, .sg_list = &recv_sge, .num_sge = 1 };
	struct ib_ud_wr send = {
		.wr = {
			.wr_cqe = &ping->send.cqe,
			.sg_list = &send_sge,
			.num_sge = 1,
			.opcode = IB_WR_SEND,
			.send_flags = IB_SEND_SIGNALED,
		},
		.ah = ping->ah,
		.remote_qpn = ping->qp->qp_num,
		.remote_qkey = PING_QKEY,
	};
	int err = ibal_queue_enter(ping->queue);

	if (err)
		return err;
	err = ibal_mad_recv_sge(ping->recv.mad, &recv_sge) ?:
	      ib_post_recv(ping->qp, &recv, NULL);
	ping->recv.posted = !err;
	err = err ?: ibal_mad_send_sge(ping->send.mad, &send_sge) ?:
	      ib_post_send(ping->qp, &send.wr, NULL);
	ping->send.posted = !err;
	ibal_queue_leave(ping->queue);
	if (!err)
		ping->lkey = send_sge.lkey;
	return err;
}

/* ib_drain_qp() posts an RDMA write, which a UD QP refuses, so wait for the flushes here. */
static void stop_qp(void *context)
{
	struct ib_qp_attr error = { .qp_state = IB_QPS_ERR };
	struct ping *ping = context;

	ib_modify_qp(ping->qp, &error, IB_QP_STATE);
	if (ping->send.posted)
		wait_for_completion(&ping->send.done);
	if (ping->recv.posted)
		wait_for_completion(&ping->recv.done);
}

static int exchange(struct ping *ping, unsigned int number)
{
	struct ibal_mad_info *info;
	struct ib_mad expected, *mad;
	int err;

	err = transfer_start(&ping->send, ping->key) ?: transfer_start(&ping->recv, ping->key);
	if (err)
		return err;
	mad = ibal_mad_data(ping->send.mad);
	fill(mad, number);
	if (number == corrupt)
		mad->data[sizeof(mad->data) - 1] ^= 1;

	err = post(ping) ?: transfer_wait(&ping->send) ?: transfer_wait(&ping->recv);
	if (err)
		return err;

	fill(&expected, number);
	info = ibal_mad_info_of(ping->recv.mad);
	if (info->received != sizeof(expected) || info->remote_qpn != ping->qp->qp_num ||
	    memcmp(ibal_mad_data(ping->recv.mad), &expected, sizeof(expected))) {
		pr_err("MAD %u arrived damaged\n", number);
		return -EBADMSG;
	}
	return 0;
}

/* Sets up the pool and the queue, runs the exchange, and tears them down. */
static int run(struct ping *ping, struct ibal_client *client, struct ib_pd *pd)
{
	struct ibal_device *view = ibal_device_get(client, pd->device);
	struct ibal_mad_pool_attr size = { .min = 8, .max = 64 };
	struct ibal_queue_attr queue_attr = { .qp = ping->qp, .stop = stop_qp, .context = ping };
	struct ibal_mad_pool *pool;
	struct ibal_domain *domain;
	ktime_t start;
	int err;

	if (IS_ERR(view))
		return PTR_ERR(view);
	domain = ibal_domain_lend(view, pd);
	ibal_put(view);
	if (IS_ERR(domain))
		return PTR_ERR(domain);

	pool = ibal_mad_pool_create(client, &size);
	ping->key = IS_ERR(pool) ? ERR_CAST(pool) : ibal_pool_key_create(pool, domain);
	ping->queue = ibal_queue_lend(domain, &queue_attr);
	err = PTR_ERR_OR_ZERO(ping->key) ?: PTR_ERR_OR_ZERO(ping->queue);

	start = ktime_get();
	for (unsigned int sent = 0; !err && sent < count; sent++)
		err = exchange(ping, sent + 1);
	if (!err)
		pr_info("%s: %u MADs, %llu bytes verified, in %lld us, through lkey %#x from a pool of %d\n",
			dev_name(&pd->device->dev), count, (u64)count * sizeof(struct ib_mad),
			ktime_us_delta(ktime_get(), start), ping->lkey,
			ibal_mad_pool_allocated(pool));

	/* This stops the QP, so the elements are ours again even after an error. */
	ibal_destroy(domain);
	ibal_mad_put(ping->send.mad);
	ibal_mad_put(ping->recv.mad);
	ibal_put(ping->queue);
	ibal_put(ping->key);
	ibal_put(pool);
	ibal_put(domain);
	return err;
}

/* An address handle for the port itself. RoCE needs a GID that routes back to it. */
static struct ib_ah *create_loopback_ah(struct ib_pd *pd, u32 port)
{
	struct rdma_ah_attr attr = { .type = rdma_ah_find_type(pd->device, port) };
	struct ib_port_attr port_attr;
	int err = ib_query_port(pd->device, port, &port_attr);

	if (err)
		return ERR_PTR(err);
	rdma_ah_set_port_num(&attr, port);
	if (!rdma_protocol_roce(pd->device, port)) {
		rdma_ah_set_dlid(&attr, port_attr.lid);
		return rdma_create_user_ah(pd, &attr, NULL);
	}
	for (int index = 0; index < min(port_attr.gid_tbl_len, U8_MAX + 1); index++) {
		union ib_gid gid;

		if (rdma_query_gid(pd->device, port, index, &gid) ||
		    rdma_link_local_addr((struct in6_addr *)gid.raw))
			continue;
		rdma_ah_set_grh(&attr, &gid, 0, index, IPV6_DEFAULT_HOPLIMIT, 0);
		return rdma_create_user_ah(pd, &attr, NULL);
	}
	return ERR_PTR(-EADDRNOTAVAIL);
}

static int start_qp(struct ib_qp *qp, u32 port)
{
	struct ib_qp_attr init = { .qp_state = IB_QPS_INIT, .port_num = port, .qkey = PING_QKEY };
	struct ib_qp_attr receive = { .qp_state = IB_QPS_RTR };
	struct ib_qp_attr send = { .qp_state = IB_QPS_RTS };

	return ib_modify_qp(qp, &init, IB_QP_STATE | IB_QP_PKEY_INDEX | IB_QP_PORT | IB_QP_QKEY) ?:
	       ib_modify_qp(qp, &receive, IB_QP_STATE) ?:
	       ib_modify_qp(qp, &send, IB_QP_STATE | IB_QP_SQ_PSN);
}

static int ping_device(struct ibal_client *client, struct ib_device *ib_device)
{
	struct ib_qp_init_attr attr = {
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
		.sq_sig_type = IB_SIGNAL_REQ_WR,
		.qp_type = IB_QPT_UD,
	};
	u32 port = rdma_start_port(ib_device);
	struct ping ping = {};
	struct ib_pd *pd;
	struct ib_cq *cq;
	int err;

	pd = ib_alloc_pd(ib_device, 0);
	if (IS_ERR(pd))
		return PTR_ERR(pd);
	ping.ah = create_loopback_ah(pd, port);
	err = PTR_ERR_OR_ZERO(ping.ah);
	if (err)
		goto free_pd;
	cq = ib_alloc_cq_any(ib_device, NULL, 2, IB_POLL_WORKQUEUE);
	err = PTR_ERR_OR_ZERO(cq);
	if (err)
		goto free_ah;
	attr.send_cq = cq;
	attr.recv_cq = cq;
	ping.qp = ib_create_qp(pd, &attr);
	err = PTR_ERR_OR_ZERO(ping.qp);
	if (err)
		goto free_cq;

	err = start_qp(ping.qp, port) ?: run(&ping, client, pd);

	ib_destroy_qp(ping.qp);
free_cq:
	ib_free_cq(cq);
free_ah:
	rdma_destroy_ah(ping.ah, RDMA_DESTROY_AH_SLEEPABLE);
free_pd:
	ib_dealloc_pd(pd);
	return err;
}

/* The chosen device. Its removal waits for the exchange, which holds the lock. */
static struct ib_device *chosen;
static DEFINE_MUTEX(chosen_lock);

static void add_device(void *context, struct ibal_device *view, struct ib_device *ib_device)
{
	if (!rdma_ib_or_roce(ib_device, rdma_start_port(ib_device)) ||
	    (device && strcmp(device, dev_name(&ib_device->dev))))
		return;
	guard(mutex)(&chosen_lock);
	chosen = chosen ?: ib_device;
}

static void remove_device(void *context, struct ibal_device *view, struct ib_device *ib_device)
{
	guard(mutex)(&chosen_lock);
	if (chosen == ib_device)
		chosen = NULL;
}

static int __init mad_ping_init(void)
{
	struct ibal_client_attr attr = {
		.name = "mad_ping",
		.add = add_device,
		.remove = remove_device,
	};
	struct ibal_client *client;
	int err;

	if (!count) {
		pr_err("count must be at least 1\n");
		return -EINVAL;
	}
	client = ibal_client_open(&attr);
	if (IS_ERR(client))
		return PTR_ERR(client);
	scoped_guard(mutex, &chosen_lock)
		err = chosen ? ping_device(client, chosen) : -ENODEV;
	ibal_client_close(client);
	if (err)
		pr_err("failed: %pe\n", ERR_PTR(err));
	return err;
}
module_init(mad_ping_init);

/* Without this, the module could not be unloaded. */
static void __exit mad_ping_exit(void)
{
}
module_exit(mad_ping_exit);

MODULE_DESCRIPTION("ibal sample: MADs from a pool, over a UD QP");
MODULE_LICENSE("GPL");
