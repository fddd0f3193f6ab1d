/* SPDX-License-Identifier: GPL-2.0 */

int ibal_helper_ib_post_srq_recv(struct ib_srq *srq, const struct ib_recv_wr *wr,
				 const struct ib_recv_wr **bad)
{
	return ib_post_srq_recv(srq, wr, bad);
}

u64 ibal_helper_ib_dma_map_page(struct ib_device *device, struct page *page, unsigned long offset,
				size_t size, int direction)
{
	return ib_dma_map_page(device, page, offset, size, direction);
}

u64 ibal_helper_ib_dma_map_single(struct ib_device *device, void *cpu, size_t size, int direction)
{
	return ib_dma_map_single(device, cpu, size, direction);
}

int ibal_helper_ib_dma_mapping_error(struct ib_device *device, u64 address)
{
	return ib_dma_mapping_error(device, address);
}

void ibal_helper_ib_dma_unmap_single(struct ib_device *device, u64 address,
				     size_t size, int direction)
{
	ib_dma_unmap_single(device, address, size, direction);
}

bool ibal_helper_use_dma_iommu(struct device *device)
{
	return use_dma_iommu(device);
}

bool ibal_helper_dma_need_unmap(struct device *device)
{
	return dma_need_unmap(device);
}

bool ibal_helper_rdma_is_port_valid(const struct ib_device *device, u32 port)
{
	return rdma_is_port_valid(device, port);
}

u32 ibal_helper_rdma_start_port(const struct ib_device *device)
{
	return rdma_start_port(device);
}

u32 ibal_helper_rdma_end_port(const struct ib_device *device)
{
	return rdma_end_port(device);
}

bool ibal_helper_rdma_protocol_iwarp(const struct ib_device *device, u32 port)
{
	return rdma_protocol_iwarp(device, port);
}

u32 ibal_helper_port_caps(const struct ib_device *device, u32 port)
{
	return device->port_data[port].immutable.core_cap_flags;
}

unsigned int ibal_helper_rdma_ah_find_type(struct ib_device *device, u32 port)
{
	return rdma_ah_find_type(device, port);
}

void ibal_helper_rdma_ah_set_dlid(struct rdma_ah_attr *attr, u32 dlid)
{
	rdma_ah_set_dlid(attr, dlid);
}

int ibal_helper_pd_users(struct ib_pd *pd)
{
	return atomic_read(&pd->usecnt);
}

int ibal_helper_cq_users(struct ib_cq *cq)
{
	return atomic_read(&cq->usecnt);
}

bool ibal_helper_cq_work_busy(struct ib_cq *cq)
{
	return work_busy(&cq->work);
}

void ibal_helper_disable_cq_work(struct ib_cq *cq)
{
	disable_work_sync(&cq->work);
}

void ibal_helper_disable_cq_softirq(struct ib_cq *cq)
{
	irq_poll_disable(&cq->iop);
}

void ibal_helper_enable_cq_softirq(struct ib_cq *cq)
{
	irq_poll_enable(&cq->iop);
}

u32 ibal_helper_path_dlid(struct sa_path_rec *record)
{
	return be32_to_cpu(sa_path_get_dlid(record));
}
