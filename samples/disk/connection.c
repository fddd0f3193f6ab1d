// SPDX-License-Identifier: GPL-2.0
/*
 * The initiator's own CM ID, PD, CQ and QP, and ibal's connection on that QP.
 * A connection that has ended is not made again.
 */

#include "disk.h"

#include <linux/unaligned.h>

#define RESOLVE_MS	5000
/* Each command's registrations, send and invalidations, plus one slot for the drain. */
#define SEND_SLOTS	(DISK_DEPTH * (2 * DISK_MAX_KEYS + 1) + 1)
#define RECV_SLOTS	(DISK_DEPTH + 1)

/* Any context. */
void disk_fail(struct disk *disk, int err)
{
	if (cmpxchg(&disk->error, 0, err))
		return;
	complete_all(&disk->cm_step);
	queue_work(system_long_wq, &disk->close_work);
}

static int cm_event(struct rdma_cm_id *id, struct rdma_cm_event *event)
{
	struct disk *disk = id->context;

	switch (event->event) {
	case RDMA_CM_EVENT_ESTABLISHED:
		if (event->param.conn.private_data_len >= sizeof(__be64))
			disk->capacity = get_unaligned_be64(event->param.conn.private_data);
		fallthrough;
	case RDMA_CM_EVENT_ADDR_RESOLVED:
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		complete(&disk->cm_step);
		break;
	case RDMA_CM_EVENT_REJECTED:
		disk_fail(disk, -ECONNREFUSED);
		break;
	case RDMA_CM_EVENT_DISCONNECTED:
	case RDMA_CM_EVENT_DEVICE_REMOVAL:
		disk_fail(disk, -ECONNRESET);
		break;
	case RDMA_CM_EVENT_ADDR_CHANGE:
	case RDMA_CM_EVENT_TIMEWAIT_EXIT:
		break;
	default:
		disk_fail(disk, -EHOSTUNREACH);
	}
	return 0;
}

static int cm_wait(struct disk *disk)
{
	return wait_for_completion_killable(&disk->cm_step) ? -EINTR : READ_ONCE(disk->error);
}

static int create_qp(struct disk *disk)
{
	struct ib_qp_init_attr attr = {
		.cap = {
			.max_send_wr = SEND_SLOTS,
			.max_recv_wr = RECV_SLOTS,
			.max_send_sge = 1,
			.max_recv_sge = 1,
		},
		.sq_sig_type = IB_SIGNAL_REQ_WR,
		.qp_type = IB_QPT_RC,
	};

	disk->pd = ib_alloc_pd(disk->id->device, 0);
	if (IS_ERR(disk->pd))
		return PTR_ERR(disk->pd);
	disk->cq = ib_alloc_cq_any(disk->id->device, disk, SEND_SLOTS + RECV_SLOTS,
				   IB_POLL_WORKQUEUE);
	if (IS_ERR(disk->cq))
		return PTR_ERR(disk->cq);
	attr.send_cq = disk->cq;
	attr.recv_cq = disk->cq;
	return rdma_create_qp(disk->id, disk->pd, &attr);
}

static void conn_failed(struct ib_cq *cq, struct ib_wc *wc)
{
	disk_fail(cq->cq_context, -EIO);
}

static int open_conn(struct disk *disk)
{
	struct ibal_conn_attr attr = {
		.done = disk_io_done,
		.failed = conn_failed,
		/* Any one request gets through, however short memory is. */
		.min_mrs = DISK_MAX_KEYS,
		.max_mrs = DISK_DEPTH * DISK_MAX_KEYS,
		.max_pages = DISK_MAX_IO / PAGE_SIZE + 1,
	};

	disk->conn = ibal_conn_open(disk->id->qp, &attr);
	return PTR_ERR_OR_ZERO(disk->conn);
}

static int fill_slot(struct disk *disk, struct disk_slot *slot)
{
	struct disk_messages *messages __free(kfree) = kzalloc_obj(*messages);
	struct ib_device *device = disk->pd->device;

	if (!messages)
		return -ENOMEM;
	slot->command_dma = ib_dma_map_single(device, &messages->command,
					      sizeof(messages->command), DMA_TO_DEVICE);
	if (ib_dma_mapping_error(device, slot->command_dma))
		return -ENOMEM;
	slot->reply_dma = ib_dma_map_single(device, &messages->reply, sizeof(messages->reply),
					    DMA_FROM_DEVICE);
	if (ib_dma_mapping_error(device, slot->reply_dma)) {
		ib_dma_unmap_single(device, slot->command_dma, sizeof(messages->command),
				    DMA_TO_DEVICE);
		return -ENOMEM;
	}
	slot->messages = no_free_ptr(messages);
	return disk_post_recv(disk, slot);
}

static void empty_slot(struct ib_device *device, struct disk_slot *slot)
{
	if (!slot->messages)
		return;
	ib_dma_unmap_single(device, slot->command_dma, sizeof(struct disk_command), DMA_TO_DEVICE);
	ib_dma_unmap_single(device, slot->reply_dma, sizeof(struct disk_reply), DMA_FROM_DEVICE);
	kfree(slot->messages);
}

/* Also undoes a partial set-up. Device removal waits for this. */
static void free_hardware(struct disk *disk)
{
	if (IS_ERR_OR_NULL(disk->id))
		return;
	/* Submissions and receives check for this under RCU, so none is posted from here on. */
	cmpxchg(&disk->error, 0, -ESHUTDOWN);
	synchronize_rcu();
	ibal_conn_close(disk->conn);
	disk_abort_all(disk);
	if (disk->id->qp)
		rdma_destroy_qp(disk->id);
	for (int i = 0; i < DISK_DEPTH; i++)
		empty_slot(disk->id->device, &disk->slots[i]);
	if (!IS_ERR_OR_NULL(disk->cq))
		ib_free_cq(disk->cq);
	if (!IS_ERR_OR_NULL(disk->pd))
		ib_dealloc_pd(disk->pd);
	rdma_destroy_id(disk->id);
	disk->id = NULL;
}

static void close_work(struct work_struct *work)
{
	struct disk *disk = container_of(work, struct disk, close_work);

	pr_warn("the connection has ended: %pe\n", ERR_PTR(disk->error));
	free_hardware(disk);
}

static int establish(struct disk *disk, struct sockaddr *target)
{
	/* With 7 retries, rxe would never give up on a dead target. */
	struct rdma_conn_param param = { .retry_count = 6, .rnr_retry_count = 7 };
	int err;

	disk->id = rdma_create_id(&init_net, cm_event, disk, RDMA_PS_TCP, IB_QPT_RC);
	err = PTR_ERR_OR_ZERO(disk->id) ?:
	      rdma_resolve_addr(disk->id, NULL, target, RESOLVE_MS) ?: cm_wait(disk) ?:
	      rdma_resolve_route(disk->id, RESOLVE_MS) ?: cm_wait(disk) ?:
	      create_qp(disk) ?: open_conn(disk);
	if (err)
		return err;
	param.responder_resources = min(disk->id->device->attrs.max_qp_rd_atom, DISK_DEPTH);
	err = rdma_connect(disk->id, &param) ?: cm_wait(disk);
	/*
	 * Post receives last, as the target never sends first. A rejected connection would
	 * flush them before its CM event arrives, and be reported as an I/O error.
	 */
	for (int i = 0; !err && i < DISK_DEPTH; i++)
		err = fill_slot(disk, &disk->slots[i]);
	return err;
}

/* Whatever the result, disk_disconnect() must follow. */
int disk_connect(struct disk *disk, struct sockaddr *target)
{
	int err;

	init_completion(&disk->cm_step);
	INIT_WORK(&disk->close_work, close_work);

	/* Hold off close_work(), so that a failure frees nothing during the set-up. */
	disable_work(&disk->close_work);
	err = establish(disk, target);
	if (err)
		return err;
	enable_work(&disk->close_work);
	if (READ_ONCE(disk->error))
		queue_work(system_long_wq, &disk->close_work);
	return 0;
}

void disk_disconnect(struct disk *disk)
{
	disable_work_sync(&disk->close_work);
	free_hardware(disk);
}
