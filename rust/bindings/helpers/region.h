/* SPDX-License-Identifier: GPL-2.0 */

bool ibal_helper_virt_addr_valid(const void *address)
{
	return virt_addr_valid(address);
}

struct page *ibal_helper_virt_to_page(const void *address)
{
	return virt_to_page(address);
}

unsigned long ibal_helper_untagged_addr(unsigned long address)
{
	return untagged_addr(address);
}

unsigned long ibal_helper_totalram_pages(void)
{
	return totalram_pages();
}

unsigned long ibal_helper_get_mm_rss(struct mm_struct *mm)
{
	return get_mm_rss(mm);
}

unsigned long ibal_helper_file_cached_pages(struct file *file)
{
	return READ_ONCE(file->f_mapping->nrpages);
}

unsigned long ibal_helper_memlock_limit(void)
{
	return rlimit(RLIMIT_MEMLOCK);
}

void ibal_helper_mmu_interval_set_seq(struct mmu_interval_notifier *notifier, unsigned long seq)
{
	mmu_interval_set_seq(notifier, seq);
}

int ibal_helper_ib_dma_map_sg_attrs(struct ib_device *device, struct scatterlist *sg, int count,
				    int direction, unsigned long attrs)
{
	return ib_dma_map_sg_attrs(device, sg, count, direction, attrs);
}

void ibal_helper_ib_dma_unmap_sg_attrs(struct ib_device *device, struct scatterlist *sg, int count,
				       int direction, unsigned long attrs)
{
	ib_dma_unmap_sg_attrs(device, sg, count, direction, attrs);
}
