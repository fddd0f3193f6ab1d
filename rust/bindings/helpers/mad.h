/* SPDX-License-Identifier: GPL-2.0 */

bool ibal_helper_dma_need_sync(struct device *device, u64 address)
{
	return dma_need_sync(device, address);
}

void ibal_helper_dma_unmap_single_attrs(struct device *device, u64 address, size_t size,
					int direction, unsigned long attrs)
{
	dma_unmap_single_attrs(device, address, size, direction, attrs);
}

void ibal_helper_ib_dma_sync_single_for_device(struct ib_device *device, u64 address,
					       size_t size, int direction)
{
	ib_dma_sync_single_for_device(device, address, size, direction);
}

void ibal_helper_ib_dma_sync_single_for_cpu(struct ib_device *device, u64 address,
					    size_t size, int direction)
{
	ib_dma_sync_single_for_cpu(device, address, size, direction);
}
