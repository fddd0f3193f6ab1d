// SPDX-License-Identifier: GPL-2.0
/* A command's keys, and its end. */

static int srp_map_mrs(struct srp_map_state *state, struct srp_rdma_ch *ch,
		       struct srp_request *req, struct scatterlist *sg, int count)
{
	/* A stale reply can clear req->scmnd. */
	struct scsi_cmnd *cmd = (struct scsi_cmnd *)req - 1;
	struct ibal_mr_map_attr attr = {
		.sg = sg,
		.count = count,
		.access = cmd->sc_data_direction == DMA_TO_DEVICE ? IB_ACCESS_REMOTE_READ :
			  IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_WRITE,
		.flags = IBAL_MR_DMA_MAPPED,
	};
	int mrs = ibal_io_map(ch->conn, &req->io, &attr, req->mrs, ch->target->mr_per_cmd);

	for (int i = 0; i < mrs; i++)
		srp_map_desc(state, req->mrs[i].address, req->mrs[i].length, req->mrs[i].rkey);
	return mrs;
}

/* The table of descriptors is DMA-mapped already, at @table->address. */
static int srp_map_table(struct srp_rdma_ch *ch, struct srp_request *req, u32 length,
			 struct ibal_mr_desc *table)
{
	struct scatterlist sg = {};
	struct ibal_mr_map_attr attr = {
		.sg = &sg,
		.count = 1,
		.access = IB_ACCESS_REMOTE_READ,
		.flags = IBAL_MR_DMA_MAPPED,
	};

	sg_dma_address(&sg) = table->address;
	sg_dma_len(&sg) = length;
	return ibal_io_map(ch->conn, &req->io, &attr, table, 1);
}

/* The reply is valid even if the connection has failed since. */
static void srp_io_done(struct ibal_io *io, int err)
{
	struct srp_request *req = container_of(io, struct srp_request, io);
	struct scsi_cmnd *cmd = (struct scsi_cmnd *)req - 1;

	if (WARN_ON_ONCE(err == -EIO))
		return;
	srp_unmap_data(cmd, host_to_target(cmd->device->host)->ch, req);
	scsi_done(cmd);
}

static void srp_finish_io(struct srp_rdma_ch *ch, struct srp_request *req, s32 credits,
			  struct ib_wc *wc)
{
	scoped_guard(spinlock_irqsave, &ch->lock)
		ch->req_lim += credits;
	/* A channel that never registers memory has no connection. */
	if (!ch->conn) {
		srp_io_done(&req->io, 0);
	} else if (ibal_io_finish(ch->conn, &req->io, wc) < 0) {
		/* The reply was for an earlier command with this tag, so give up the claim. */
		guard(spinlock_irqsave)(&ch->lock);
		req->scmnd = (struct scsi_cmnd *)req - 1;
	}
}

/*
 * First waits for whoever has claimed the command: a reply's softirq, or a termination. Then waits
 * for a srp_io_done() that was ahead of the cancel.
 */
static int srp_cancel_io(struct srp_target_port *target, struct srp_request *req)
{
	int err;

	guard(mutex)(&target->rport->mutex);
	synchronize_rcu();
	err = ibal_io_cancel(&req->io);
	synchronize_rcu();
	return err;
}

/* A command that times out a second time is not aborted before the reset of its @device. */
static bool srp_free_timed_out(struct scsi_cmnd *cmd, void *device)
{
	struct srp_rdma_ch *ch = host_to_target(cmd->device->host)->ch;

	ch += blk_mq_unique_tag_to_hwq(blk_mq_unique_tag(scsi_cmd_to_rq(cmd)));
	if (cmd->device != device || !test_bit(SCMD_STATE_COMPLETE, &cmd->state))
		return true;
	if (srp_claim_req(ch, scsi_cmd_priv(cmd), device, cmd))
		srp_free_req(ch, scsi_cmd_priv(cmd), cmd, 0);
	else
		WARN_ON_ONCE(srp_cancel_io(ch->target, scsi_cmd_priv(cmd)));
	return true;
}
