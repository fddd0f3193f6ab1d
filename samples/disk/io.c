// SPDX-License-Identifier: GPL-2.0
/*
 * One I/O: map, send with the command, finish on the reply, and end the request.
 *
 * Every error after the send is handled by disk_fail(). The connection is then
 * closed, which revokes all keys, before disk_abort_all() ends the requests.
 */

#include "disk.h"

/* After -EIO an MR could not be deregistered, and its pages must never be reused. */
void disk_io_done(struct ibal_io *done, int err)
{
	struct disk_io *io = container_of(done, struct disk_io, io);
	struct request *rq = blk_mq_rq_from_pdu(io);

	if (WARN_ON_ONCE(err == -EIO))
		blk_mq_set_request_complete(rq);
	else
		blk_mq_end_request(rq, io->status);
}

static bool abort_one(struct request *rq, void *context)
{
	struct disk_io *io = blk_mq_rq_to_pdu(rq);

	io->status = BLK_STS_IOERR;
	if (!blk_mq_request_completed(rq))
		disk_io_done(&io->io, ibal_io_release(&io->io));
	return true;
}

void disk_abort_all(struct disk *disk)
{
	blk_mq_tagset_busy_iter(&disk->tags, abort_one, NULL);
}

static int take_reply(struct disk *disk, struct disk_slot *slot, struct ib_wc *wc)
{
	struct disk_reply reply;
	struct request *rq;
	struct disk_io *io;

	ib_dma_sync_single_for_cpu(disk->pd->device, slot->reply_dma, sizeof(reply),
				   DMA_FROM_DEVICE);
	reply = slot->messages->reply;
	rq = blk_mq_tag_to_rq(disk->tags.tags[0], be16_to_cpu(reply.tag));
	if (wc->byte_len != sizeof(reply) || !rq)
		return -EPROTO;
	io = blk_mq_rq_to_pdu(rq);
	io->status = reply.failed ? BLK_STS_TARGET : BLK_STS_OK;

	/* ibal refuses a reply that no request awaits, and a key that is not this request's. */
	return disk_post_recv(disk, slot) ?: min(ibal_io_finish(disk->conn, &io->io, wc), 0);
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

	/* Nothing may follow the drain, which comes after the error. */
	guard(rcu)();
	if (READ_ONCE(disk->error))
		return disk->error;
	slot->received.done = received;
	ib_dma_sync_single_for_device(disk->pd->device, sge.addr, sge.length, DMA_FROM_DEVICE);
	return ib_post_recv(disk->id->qp, &wr, NULL);
}

/* A request takes one MR, and one more for each gap inside a page. Returns their number. */
static int map(struct disk *disk, struct request *rq, struct ibal_mr_desc *mrs)
{
	struct disk_io *io = blk_mq_rq_to_pdu(rq);
	struct ibal_mr_map_attr memory = {
		.sg = io->sg,
		.access = rq_data_dir(rq) == WRITE ? IB_ACCESS_REMOTE_READ :
			  IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_WRITE,
	};

	sg_init_table(io->sg, ARRAY_SIZE(io->sg));
	memory.count = blk_rq_map_sg(rq, io->sg);
	return ibal_io_map(disk->conn, &io->io, &memory, mrs, DISK_MAX_KEYS);
}

static void write_command(struct disk_command *command, struct request *rq,
			  const struct ibal_mr_desc *mrs, int count)
{
	for (int i = 0; i < count; i++)
		command->keys[i] = (struct disk_key){
			.address = cpu_to_be64(mrs[i].address),
			.rkey = cpu_to_be32(mrs[i].rkey),
			.length = cpu_to_be32(mrs[i].length),
		};
	command->offset = cpu_to_be64((u64)blk_rq_pos(rq) << SECTOR_SHIFT);
	command->tag = cpu_to_be16(rq->tag);
	command->is_write = cpu_to_be16(rq_data_dir(rq) == WRITE);
	command->key_count = cpu_to_be32(count);
}

/* The send has no wr_cqe, so ibal waits for it before the request ends and its slot is reused. */
static int start(struct disk *disk, struct request *rq, struct disk_io *io)
{
	struct disk_slot *slot = &disk->slots[rq->tag];
	struct ib_sge sge = {
		.addr = slot->command_dma,
		.length = sizeof(struct disk_command),
		.lkey = disk->pd->local_dma_lkey,
	};
	struct ib_send_wr send = { .sg_list = &sge, .num_sge = 1, .opcode = IB_WR_SEND };
	struct ibal_mr_desc mrs[DISK_MAX_KEYS];
	int count = map(disk, rq, mrs);

	if (count < 0)
		return count;
	ib_dma_sync_single_for_cpu(disk->pd->device, sge.addr, sge.length, DMA_TO_DEVICE);
	write_command(&slot->messages->command, rq, mrs, count);
	ib_dma_sync_single_for_device(disk->pd->device, sge.addr, sge.length, DMA_TO_DEVICE);
	blk_mq_start_request(rq);
	return ibal_io_send(disk->conn, &io->io, &send);
}

blk_status_t disk_submit(struct disk *disk, struct request *rq)
{
	struct disk_io *io = blk_mq_rq_to_pdu(rq);
	int err = READ_ONCE(disk->error) ? -ENODEV : start(disk, rq, io);

	if (!err)
		return BLK_STS_OK;
	ibal_io_release(&io->io);
	/* An empty pool grows in the background, and the block layer tries again. */
	return err == -EAGAIN || err == -ENOMEM ? BLK_STS_RESOURCE : BLK_STS_IOERR;
}
