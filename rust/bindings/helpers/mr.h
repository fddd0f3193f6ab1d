/* SPDX-License-Identifier: GPL-2.0 */

int ibal_helper_ibdev_to_node(struct ib_device *device)
{
	return ibdev_to_node(device);
}

u64 ibal_helper_virt_to_phys(void *address)
{
	return virt_to_phys(address);
}

u64 ibal_helper_vmalloc_to_phys(void *address)
{
	return page_to_phys(vmalloc_to_page(address)) + offset_in_page(address);
}

void ibal_helper_sg_set_phys(struct scatterlist *sg, u64 address, u32 len)
{
	sg_set_page(sg, phys_to_page(address), len, offset_in_page(address));
}

int ibal_helper_ib_dma_map_sg(struct ib_device *device, struct scatterlist *sg, int count,
			      int direction)
{
	return ib_dma_map_sg(device, sg, count, direction);
}

void ibal_helper_ib_dma_unmap_sg(struct ib_device *device, struct scatterlist *sg, int count,
				 int direction)
{
	ib_dma_unmap_sg(device, sg, count, direction);
}
