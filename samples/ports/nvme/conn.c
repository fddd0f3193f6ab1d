// SPDX-License-Identifier: GPL-2.0
/* A queue's connection. It grows to one MR for each command, and blk-mq retries until then. */

static void nvme_rdma_io_done(struct ibal_io *io, int err);
static void nvme_rdma_memreg_done(struct ib_cq *, struct ib_wc *);

static int nvme_rdma_open_conn(struct nvme_rdma_queue *queue, int max_pages)
{
	struct ibal_conn_attr attr = {
		.done = nvme_rdma_io_done,
		.failed = nvme_rdma_memreg_done,
		.max_mrs = queue->queue_size,
		.max_pages = max_pages,
		.page_size = SZ_4K,
		.flags = IBAL_FAST_REG_DMA_MAPPED,
	};

	WRITE_ONCE(queue->polled, nvme_rdma_poll_queue(queue));
	queue->conn = ibal_conn_open(queue->qp, &attr);
	return PTR_ERR_OR_ZERO(queue->conn);
}
