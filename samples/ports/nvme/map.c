// SPDX-License-Identifier: GPL-2.0
/* A command's key. */

static u32 nvme_rdma_access(struct nvme_rdma_request *req)
{
	return rq_data_dir(blk_mq_rq_from_pdu(req)) == WRITE ? IB_ACCESS_REMOTE_READ :
	       IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_WRITE;
}

static int nvme_rdma_map_data_mr(struct nvme_rdma_request *req, int count,
				 struct ibal_mr_desc *desc)
{
	struct ibal_mr_map_attr attr = {
		.sg = req->data_sgl.sg_table.sgl,
		.count = count,
		.access = nvme_rdma_access(req),
		.flags = IBAL_MR_DMA_MAPPED,
	};

	return ibal_io_map(req->queue->conn, &req->io, &attr, desc, 1);
}

static int nvme_rdma_map_pi_mr(struct nvme_rdma_request *req, int count, int pi_count,
			       struct ib_sig_attrs *sig_attrs, struct ibal_mr_desc *desc)
{
	struct ibal_mr_integrity_attr attr = {
		.data = req->data_sgl.sg_table.sgl,
		.protection = req->metadata_sgl->sg_table.sgl,
		.data_count = count,
		.protection_count = pi_count,
		.sig_attrs = sig_attrs,
		.access = nvme_rdma_access(req),
	};

	return ibal_io_map_integrity(req->queue->conn, &req->io, &attr, desc, &req->pi_status);
}
