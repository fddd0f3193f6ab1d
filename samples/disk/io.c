// SPDX-License-Identifier: GPL-2.0
/*
 * One I/O: map, register with the command, invalidate, and give the memory back.
 *
 * Once a set of MRs is bound, every error is handled by disk_fail(). ibal
 * then drains the QP and destroys the bound MRs before it calls disk_abort_all().
 * The completion handlers share a CQ, so they never overlap.
 */

#include "disk.h"

/* The reply can come before the command's own completion. */
enum { AWAIT_SEND, AWAIT_REPLY };

static void end_io(struct disk_io *io, blk_status_t status)
{
	/* If an MR could not be deregistered, its pages must never be reused. */
	if (!WARN_ON_ONCE(ibal_mr_put(io->mrs)))
		blk_mq_end_request(blk_mq_rq_from_pdu(io), status);
}

static bool abort_one(struct request *rq, void *context)
{
	end_io(blk_mq_rq_to_pdu(rq), BLK_STS_IOERR);
	return true;
}

void disk_abort_all(void *context)
{
	struct disk *disk = context;

	blk_mq_tagset_busy_iter(&disk->tags, abort_one, NULL);
}

static int post_send(struct disk *disk, struct ib_send_wr *wr)
{
	int err = ibal_queue_enter(disk->queue);

	if (err)
		return err;
	err = ib_post_send(disk->id->qp, wr, NULL);
	ibal_queue_leave(disk->queue);
	return err;
}

static void complete_io(struct disk *disk, struct disk_io *io, struct ib_wc *wc)
{
	int err = ibal_mr_complete(io->mrs, wc);

	if (err)
		disk_fail(disk, err);
	else
		end_io(io, io->status);
}

static void invalidated(struct ib_cq *cq, struct ib_wc *wc)
{
	complete_io(cq->cq_context, container_of(wc->wr_cqe, struct disk_io, cqe), wc);
}

/* After the send and the reply, invalidates the keys that the target has not. */
static int advance(struct disk *disk, struct disk_io *io)
{
	int count;

	if (READ_ONCE(io->awaited))
		return 0;
	io->cqe.done = invalidated;
	count = ibal_mr_invalidate(io->mrs, io->wrs, ARRAY_SIZE(io->wrs), &io->cqe);
	if (count > 0)
		return post_send(disk, &io->wrs[0].wr);
	if (!count)
		complete_io(disk, io, NULL);
	return count;
}

static void sent(struct ib_cq *cq, struct ib_wc *wc)
{
	struct disk_io *io = container_of(wc->wr_cqe, struct disk_io, cqe);
	struct disk *disk = cq->cq_context;

	clear_bit(AWAIT_SEND, &io->awaited);
	if (wc->status != IB_WC_SUCCESS || advance(disk, io))
		disk_fail(disk, -EIO);
}

static int take_reply(struct disk *disk, struct disk_slot *slot, struct ib_wc *wc)
{
	struct disk_reply reply;
	struct request *rq;
	struct disk_io *io;
	int err;

	ib_dma_sync_single_for_cpu(disk->pd->device, slot->reply_dma, sizeof(reply),
				   DMA_FROM_DEVICE);
	reply = slot->messages->reply;
	rq = blk_mq_tag_to_rq(disk->tags.tags[0], be16_to_cpu(reply.tag));
	if (wc->byte_len != sizeof(reply) || !rq)
		return -EPROTO;
	io = blk_mq_rq_to_pdu(rq);
	if (!test_and_clear_bit(AWAIT_REPLY, &io->awaited))
		return -EPROTO;
	io->status = reply.failed ? BLK_STS_TARGET : BLK_STS_OK;

	/* ibal refuses a key that is not this request's. */
	if (wc->wc_flags & IB_WC_WITH_INVALIDATE) {
		err = ibal_mr_remote_invalidated(io->mrs, disk->queue, wc->ex.invalidate_rkey);
		if (err)
			return err;
	}
	return disk_post_recv(disk, slot) ?: advance(disk, io);
}

static void received(struct ib_cq *cq, struct ib_wc *wc)
{
	struct disk_slot *slot = container_of(wc->wr_cqe, struct disk_slot, received);
	struct disk *disk = cq->cq_context;
	int err = wc->status == IB_WC_SUCCESS ? take_reply(disk, slot, wc) : -EIO;

	if (err)
		disk_fail(disk, err);
}

int disk_post_recv(struct disk *disk, struct disk_slot *slot)
{
	struct ib_sge sge = {
		.addr = slot->reply_dma,
		.length = sizeof(struct disk_reply),
		.lkey = disk->pd->local_dma_lkey,
	};
	struct ib_recv_wr wr = { .wr_cqe = &slot->received, .sg_list = &sge, .num_sge = 1 };
	int err = ibal_queue_enter(disk->queue);

	if (err)
		return err;
	slot->received.done = received;
	ib_dma_sync_single_for_device(disk->pd->device, sge.addr, sge.length, DMA_FROM_DEVICE);
	err = ib_post_recv(disk->id->qp, &wr, NULL);
	ibal_queue_leave(disk->queue);
	return err;
}

/* A request takes one MR, and one more for each gap inside a page. */
static int map(struct disk *disk, struct request *rq, struct disk_io *io)
{
	struct ibal_mr_map_attr memory = {
		.sg = io->sg,
		.access = rq_data_dir(rq) == WRITE ? IB_ACCESS_REMOTE_READ :
			  IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_WRITE,
	};
	ssize_t mapped;
	u32 pages;
	int count;

	sg_init_table(io->sg, ARRAY_SIZE(io->sg));
	memory.count = blk_rq_map_sg(rq, io->sg);
	count = ibal_mr_demand(disk->pool, &memory, &pages);
	if (count < 0 || count > DISK_MAX_KEYS)
		return -EINVAL;
	io->mrs = ibal_mr_get_many(disk->pool, pages, count);
	if (IS_ERR(io->mrs))
		return PTR_ERR(io->mrs);
	mapped = ibal_mr_map(io->mrs, &memory);
	if (mapped >= 0)
		return 0;
	ibal_mr_put(io->mrs);
	return mapped;
}

static void write_command(struct disk_command *command, struct request *rq, struct ibal_mr *mrs)
{
	struct ibal_mr_desc desc;
	u32 count = 0;

	for (struct ibal_mr *mr = mrs; mr && !ibal_mr_describe(mr, &desc); mr = ibal_mr_next(mr))
		command->keys[count++] = (struct disk_key){
			.address = cpu_to_be64(desc.address),
			.rkey = cpu_to_be32(desc.rkey),
			.length = cpu_to_be32(desc.length),
		};
	command->offset = cpu_to_be64((u64)blk_rq_pos(rq) << SECTOR_SHIFT);
	command->tag = cpu_to_be16(rq->tag);
	command->is_write = cpu_to_be16(rq_data_dir(rq) == WRITE);
	command->key_count = cpu_to_be32(count);
}

/* The registrations and the command go out with one doorbell, and give one completion. */
static int start(struct disk *disk, struct request *rq, struct disk_io *io)
{
	struct disk_slot *slot = &disk->slots[rq->tag];
	struct ib_sge sge = {
		.addr = slot->command_dma,
		.length = sizeof(struct disk_command),
		.lkey = disk->pd->local_dma_lkey,
	};
	struct ib_send_wr send = {
		.wr_cqe = &io->cqe,
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IB_WR_SEND,
		.send_flags = IB_SEND_SIGNALED,
	};
	int count;

	ib_dma_sync_single_for_cpu(disk->pd->device, sge.addr, sge.length, DMA_TO_DEVICE);
	write_command(&slot->messages->command, rq, io->mrs);
	ib_dma_sync_single_for_device(disk->pd->device, sge.addr, sge.length, DMA_TO_DEVICE);

	blk_mq_start_request(rq);
	count = ibal_mr_register(io->mrs, disk->queue, io->wrs, ARRAY_SIZE(io->wrs), &send);
	if (count < 0)
		return count;
	io->cqe.done = sent;
	/* Pairs with test_and_clear_bit() in take_reply(), which may then use the MRs. */
	smp_store_release(&io->awaited, BIT(AWAIT_SEND) | BIT(AWAIT_REPLY));
	return ib_post_send(disk->id->qp, &io->wrs[0].wr, NULL);
}

blk_status_t disk_submit(struct disk *disk, struct request *rq)
{
	struct disk_io *io = blk_mq_rq_to_pdu(rq);
	int err;

	/* Until ibal_queue_leave(), the QP exists and disk_abort_all() has not begun. */
	if (ibal_queue_enter(disk->queue))
		return BLK_STS_IOERR;
	err = map(disk, rq, io);
	if (!err && start(disk, rq, io))
		disk_fail(disk, -EIO);
	ibal_queue_leave(disk->queue);

	/* An empty pool grows in the background, and the block layer tries again. */
	if (err == -EAGAIN || err == -ENOMEM)
		return BLK_STS_RESOURCE;
	return err ? BLK_STS_IOERR : BLK_STS_OK;
}
