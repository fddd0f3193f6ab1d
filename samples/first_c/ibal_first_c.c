// SPDX-License-Identifier: GPL-2.0
/*
 * The manual's first ULP in C: it lets "rping -s -v" read a greeting from kernel
 * memory. The connection is its own, and only the MR comes from ibal.
 */

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/module.h>
#include <rdma/ibal.h>
#include <rdma/rdma_cm.h>

#define SERVER		0xc0000201	/* 192.0.2.1 */
#define PORT		7174
#define TIMEOUT_MS	10000
#define GREETING	"hello from C"

/* rping's message: where the peer may read. */
struct message {
	__be64 address;
	__be32 rkey;
	__be32 length;
};

struct connection {
	struct rdma_cm_id *id;
	struct ib_pd *pd;
	struct ib_cq *cq;
	/* The request, and then the buffer for the reply. */
	struct message *messages;
	u64 messages_dma;

	/* One step is awaited at a time, and the first failure ends them all. */
	struct completion step;
	bool failed;
	struct ib_cqe cqe;

	struct ibal_client *client;
	struct ibal_queue *queue;
	struct ibal_fast_reg_pool *pool;
	struct ibal_mr *set;
};

static int end_step(struct connection *c, bool success)
{
	if (!success)
		WRITE_ONCE(c->failed, true);
	complete(&c->step);
	return 0;
}

static int await_step(struct connection *c)
{
	if (!wait_for_completion_timeout(&c->step, msecs_to_jiffies(TIMEOUT_MS)))
		return -ETIMEDOUT;
	return READ_ONCE(c->failed) ? -ECONNABORTED : 0;
}

static int cm_event(struct rdma_cm_id *id, struct rdma_cm_event *event)
{
	return end_step(id->context, event->event == RDMA_CM_EVENT_ADDR_RESOLVED ||
				     event->event == RDMA_CM_EVENT_ROUTE_RESOLVED ||
				     event->event == RDMA_CM_EVENT_ESTABLISHED);
}

static void completed(struct ib_cq *cq, struct ib_wc *wc)
{
	struct connection *c = cq->cq_context;

	if (wc->status == IB_WC_SUCCESS && wc->opcode == IB_WC_LOCAL_INV)
		end_step(c, !ibal_mr_complete(c->set, wc));
	else
		end_step(c, wc->status == IB_WC_SUCCESS);
}

/* Ordinary verbs, without ibal. */
static int make_qp(struct connection *c)
{
	struct sockaddr_in server = {
		.sin_family = AF_INET, .sin_addr.s_addr = htonl(SERVER), .sin_port = htons(PORT),
	};
	struct ib_qp_init_attr init = {
		/* Three slots for the MR, one for a message, and a spare one each way. */
		.cap = { .max_send_wr = 5, .max_recv_wr = 2, .max_send_sge = 1, .max_recv_sge = 1 },
		.sq_sig_type = IB_SIGNAL_REQ_WR,
		.qp_type = IB_QPT_RC,
	};
	u64 dma;
	int err;

	err = rdma_resolve_addr(c->id, NULL, (struct sockaddr *)&server, TIMEOUT_MS) ?:
	      await_step(c) ?: rdma_resolve_route(c->id, TIMEOUT_MS) ?: await_step(c);
	if (err)
		return err;
	c->pd = ib_alloc_pd(c->id->device, 0);
	if (IS_ERR(c->pd))
		return PTR_ERR(c->pd);
	c->cq = ib_alloc_cq(c->id->device, c, 7, 0, IB_POLL_WORKQUEUE);
	if (IS_ERR(c->cq))
		return PTR_ERR(c->cq);
	init.send_cq = c->cq;
	init.recv_cq = c->cq;
	dma = ib_dma_map_single(c->id->device, c->messages, 2 * sizeof(struct message),
				DMA_BIDIRECTIONAL);
	if (ib_dma_mapping_error(c->id->device, dma))
		return -ENOMEM;
	c->messages_dma = dma;
	return rdma_create_qp(c->id, c->pd, &init);
}

static int lend(struct connection *c)
{
	struct ibal_device *device;
	struct ibal_domain *domain;

	c->client = ibal_client_open(&(struct ibal_client_attr){ .name = "first_c" });
	if (IS_ERR(c->client))
		return PTR_ERR(c->client);
	device = ibal_device_get(c->client, c->id->device);
	if (IS_ERR(device))
		return PTR_ERR(device);
	domain = ibal_domain_lend(device, c->pd);
	ibal_put(device);
	if (IS_ERR(domain))
		return PTR_ERR(domain);
	c->queue = ibal_queue_lend(domain, &(struct ibal_queue_attr){ .qp = c->id->qp });
	c->pool = ibal_fast_reg_pool_create(domain, NULL);
	ibal_put(domain);
	return PTR_ERR_OR_ZERO(c->queue) ?: PTR_ERR_OR_ZERO(c->pool);
}

static struct ib_sge message_sge(struct connection *c, int index)
{
	return (struct ib_sge){
		.addr = c->messages_dma + index * sizeof(struct message),
		.length = sizeof(struct message),
		.lkey = c->pd->local_dma_lkey,
	};
}

static int connect_qp(struct connection *c)
{
	struct rdma_conn_param param = { .responder_resources = 1, .retry_count = 7 };
	struct ib_sge sge = message_sge(c, 1);
	struct ib_recv_wr recv = { .wr_cqe = &c->cqe, .sg_list = &sge, .num_sge = 1 };
	int err = ibal_queue_enter(c->queue);

	if (err)
		return err;
	err = ib_post_recv(c->id->qp, &recv, NULL);
	ibal_queue_leave(c->queue);
	return err ?: rdma_connect(c->id, &param) ?: await_step(c);
}

/* Posts a chain from ibal, and waits for the reply or for the chain's completion. */
static int post(struct connection *c, struct ib_send_wr *chain)
{
	const struct ib_send_wr *bad_wr = chain;
	int err = ibal_queue_enter(c->queue);

	if (!err) {
		err = ib_post_send(c->id->qp, chain, &bad_wr);
		ibal_queue_leave(c->queue);
	}
	if (err)
		ibal_mr_post_failed(c->set, bad_wr);
	return err ?: await_step(c);
}

static int expose(struct connection *c, struct page *page)
{
	struct ibal_mr_map_attr memory = {
		.pages = &page, .count = 1, .length = sizeof(GREETING),
		.access = IB_ACCESS_REMOTE_READ,
	};
	struct ib_sge sge = message_sge(c, 0);
	struct ib_send_wr send = {
		.opcode = IB_WR_SEND, .wr_cqe = &c->cqe, .sg_list = &sge, .num_sge = 1,
	};
	struct ibal_mr_desc desc;
	union ibal_wr wrs[2];
	int ret;

	ret = ibal_mr_map(c->set, &memory);
	if (ret < 0)
		return ret;
	ibal_mr_describe(c->set, &desc);
	c->messages[0] = (struct message){
		cpu_to_be64(desc.address), cpu_to_be32(desc.rkey), cpu_to_be32(desc.length),
	};
	ib_dma_sync_single_for_device(c->id->device, sge.addr, sge.length, DMA_BIDIRECTIONAL);

	ret = ibal_mr_register(c->set, c->queue, wrs, ARRAY_SIZE(wrs), &send);
	ret = ret < 0 ? ret : post(c, &wrs[0].wr);
	if (ret)
		return ret;

	/* The reply has come. The handler passes this completion to ibal_mr_complete(). */
	ret = ibal_mr_invalidate(c->set, wrs, ARRAY_SIZE(wrs), &c->cqe);
	return ret <= 0 ? ret : post(c, &wrs[0].wr);
}

static int greet(struct connection *c)
{
	struct page *page = alloc_page(GFP_KERNEL | __GFP_ZERO);
	int err, key_alive = 0;

	if (!page)
		return -ENOMEM;
	memcpy(page_address(page), GREETING, sizeof(GREETING));

	c->set = ibal_mr_get(c->pool, 1);
	if (IS_ERR(c->set)) {
		err = PTR_ERR(c->set);
	} else {
		err = expose(c, page);
		/* After a failure, drain the QP so that no completion uses the revoked set. */
		if (err)
			ibal_destroy(c->queue);
		key_alive = err ? ibal_mr_revoke(c->set) : ibal_mr_put(c->set);
	}
	if (!key_alive)
		__free_page(page);
	return err ?: key_alive;
}

static void tear_down(struct connection *c)
{
	/* This drains the QP. Afterwards ibal uses neither the QP nor the PD. */
	ibal_client_close(c->client);
	ibal_put(c->queue);
	ibal_put(c->pool);

	if (c->id->qp) {
		rdma_disconnect(c->id);
		rdma_destroy_qp(c->id);
	}
	if (c->messages_dma != DMA_MAPPING_ERROR)
		ib_dma_unmap_single(c->id->device, c->messages_dma, 2 * sizeof(struct message),
				    DMA_BIDIRECTIONAL);
	if (!IS_ERR_OR_NULL(c->cq))
		ib_free_cq(c->cq);
	if (!IS_ERR_OR_NULL(c->pd))
		ib_dealloc_pd(c->pd);
	rdma_destroy_id(c->id);
}

static int __init first_init(void)
{
	struct message *messages __free(kfree) = kcalloc(2, sizeof(*messages), GFP_KERNEL);
	struct connection c = {
		.messages = messages, .messages_dma = DMA_MAPPING_ERROR, .cqe.done = completed,
		.step = COMPLETION_INITIALIZER_ONSTACK(c.step),
	};
	int err;

	if (!messages)
		return -ENOMEM;
	c.id = rdma_create_id(&init_net, cm_event, &c, RDMA_PS_TCP, IB_QPT_RC);
	if (IS_ERR(c.id))
		return PTR_ERR(c.id);
	err = make_qp(&c) ?: lend(&c) ?: connect_qp(&c) ?: greet(&c);
	tear_down(&c);
	if (!err)
		pr_info("the key is dead, and %zu bytes are back\n", sizeof(GREETING));
	return err;
}
module_init(first_init);

static void __exit first_exit(void)
{
}
module_exit(first_exit);

MODULE_DESCRIPTION("A first ULP on ibal, in C");
MODULE_LICENSE("GPL");
