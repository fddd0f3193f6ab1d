// SPDX-License-Identifier: GPL-2.0
/*
 * The manual's first ULP in C: it lets "rping -s -v" read a greeting from kernel
 * memory. The CM ID and the QP are its own, and ibal carries the request.
 */

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/module.h>
#include <rdma/ibal.h>
#include <rdma/rdma_cm.h>

#define SERVER		0xc0000201	/* 192.0.2.1 */
#define PORT		7174
#define TIMEOUT_MS	10000
#define GREETING	"hello from C"

/* rping's message: where the peer may read. Its reply has the same size. */
struct message {
	__be64 address;
	__be32 rkey;
	__be32 length;
};

static struct rdma_cm_id *id;
static struct ibal_conn *conn;
static struct ibal_io io;

/* One step is awaited at a time, and the first failure ends them all. */
static DECLARE_COMPLETION(step);
static bool aborted;

static int end_step(bool success)
{
	if (!success)
		WRITE_ONCE(aborted, true);
	complete(&step);
	return 0;
}

static int await_step(void)
{
	if (!wait_for_completion_timeout(&step, msecs_to_jiffies(TIMEOUT_MS)))
		return -ETIMEDOUT;
	return READ_ONCE(aborted) ? -ECONNABORTED : 0;
}

static int cm_event(struct rdma_cm_id *id, struct rdma_cm_event *event)
{
	return end_step(event->event == RDMA_CM_EVENT_ADDR_RESOLVED ||
			event->event == RDMA_CM_EVENT_ROUTE_RESOLVED ||
			event->event == RDMA_CM_EVENT_ESTABLISHED);
}

static void replied(struct ib_cq *cq, struct ib_wc *wc)
{
	if (wc->status != IB_WC_SUCCESS || ibal_io_finish(conn, &io, wc) < 0)
		end_step(false);
}

static void done(struct ibal_io *io, int err)
{
	end_step(!err);
}

static void failed(struct ib_cq *cq, struct ib_wc *wc)
{
	end_step(false);
}

/* @sge is the DMA mapping of @message, which also takes the reply. */
static int request(struct page *page, struct message *message, struct ib_sge *sge)
{
	static struct ib_cqe reply = { .done = replied };
	struct ib_recv_wr recv = { .wr_cqe = &reply, .sg_list = sge, .num_sge = 1 };
	struct ib_send_wr send = { .opcode = IB_WR_SEND, .sg_list = sge, .num_sge = 1 };
	struct ibal_mr_map_attr memory = {
		.pages = &page, .count = 1, .length = sizeof(GREETING),
		.access = IB_ACCESS_REMOTE_READ,
	};
	struct ibal_mr_desc mr;
	int mrs = ibal_io_map(conn, &io, &memory, &mr, 1);

	if (mrs < 0)
		return mrs;
	*message = (struct message){
		cpu_to_be64(mr.address), cpu_to_be32(mr.rkey), cpu_to_be32(mr.length),
	};
	ib_dma_sync_single_for_device(id->device, sge->addr, sge->length, DMA_BIDIRECTIONAL);
	return ib_post_recv(id->qp, &recv, NULL) ?: ibal_io_send(conn, &io, &send) ?: await_step();
}

static int greet(struct message *message, struct ib_sge *sge)
{
	struct rdma_conn_param param = { .responder_resources = 1, .retry_count = 7 };
	struct page *page = alloc_page(GFP_KERNEL);
	int err;

	if (!page)
		return -ENOMEM;
	memcpy(page_address(page), GREETING, sizeof(GREETING));

	conn = ibal_conn_open(id->qp, &(struct ibal_conn_attr){ .done = done, .failed = failed });
	err = PTR_ERR_OR_ZERO(conn) ?: rdma_connect(id, &param) ?: await_step() ?:
	      request(page, message, sge);
	/* Whatever has happened, this drains the QP and revokes the key. */
	ibal_conn_close(conn);
	if (!ibal_io_release(&io))
		__free_page(page);
	return err;
}

/* The rest is ordinary verbs. */
static int with_qp(struct ib_pd *pd, struct ib_cq *cq)
{
	struct message *message __free(kfree) = kzalloc_obj(*message);
	struct ib_sge sge = { .length = sizeof(*message), .lkey = pd->local_dma_lkey };
	struct ib_qp_init_attr init = {
		/* Two slots for the MR, one for a message, and one each way for the drain. */
		.cap = { .max_send_wr = 4, .max_recv_wr = 2, .max_send_sge = 1, .max_recv_sge = 1 },
		.qp_type = IB_QPT_RC, .sq_sig_type = IB_SIGNAL_REQ_WR, .send_cq = cq, .recv_cq = cq,
	};
	int err;

	if (!message)
		return -ENOMEM;
	sge.addr = ib_dma_map_single(id->device, message, sge.length, DMA_BIDIRECTIONAL);
	if (ib_dma_mapping_error(id->device, sge.addr))
		return -ENOMEM;
	err = rdma_create_qp(id, pd, &init);
	if (!err) {
		err = greet(message, &sge);
		rdma_disconnect(id);
		rdma_destroy_qp(id);
	}
	ib_dma_unmap_single(id->device, sge.addr, sge.length, DMA_BIDIRECTIONAL);
	return err;
}

static int with_device(void)
{
	struct ib_cq *cq = ib_alloc_cq(id->device, NULL, 6, 0, IB_POLL_WORKQUEUE);
	struct ib_pd *pd = ib_alloc_pd(id->device, 0);
	int err = PTR_ERR_OR_ZERO(cq) ?: PTR_ERR_OR_ZERO(pd) ?: with_qp(pd, cq);

	if (!IS_ERR(pd))
		ib_dealloc_pd(pd);
	if (!IS_ERR(cq))
		ib_free_cq(cq);
	return err;
}

static int __init first_init(void)
{
	struct sockaddr_in server = { AF_INET, htons(PORT), { htonl(SERVER) } };
	int err;

	id = rdma_create_id(&init_net, cm_event, NULL, RDMA_PS_TCP, IB_QPT_RC);
	if (IS_ERR(id))
		return PTR_ERR(id);
	err = rdma_resolve_addr(id, NULL, (struct sockaddr *)&server, TIMEOUT_MS) ?: await_step() ?:
	      rdma_resolve_route(id, TIMEOUT_MS) ?: await_step() ?: with_device();
	rdma_destroy_id(id);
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
