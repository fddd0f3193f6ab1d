// SPDX-License-Identifier: GPL-2.0
/* A channel's connection. It grows to the old pool's size, and SCSI retries until then. */

static void srp_io_done(struct ibal_io *io, int err);

static void srp_conn_failed(struct ib_cq *cq, struct ib_wc *wc)
{
	srp_handle_qp_err(cq, wc, "FAST REG or INV RKEY");
}

static struct ibal_conn *srp_open_conn(struct srp_target_port *target, struct ib_qp *qp)
{
	struct ibal_conn_attr attr = {
		.done = srp_io_done,
		.failed = srp_conn_failed,
		.min_mrs = target->mr_per_cmd,
		.max_mrs = target->mr_pool_size,
		.max_pages = target->srp_host->srp_dev->max_pages_per_mr,
		.page_size = target->srp_host->srp_dev->mr_page_size,
		.flags = IBAL_FAST_REG_SG_GAPS | IBAL_FAST_REG_DMA_MAPPED,
	};

	return ibal_conn_open(qp, &attr);
}
