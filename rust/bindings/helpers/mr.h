/* SPDX-License-Identifier: GPL-2.0 */

/* The core's are in an enum without a name, which the bindings leave out. */
enum ibal_sig_check {
	IBAL_SIG_CHECK_GUARD = IB_SIG_CHECK_GUARD,
	IBAL_SIG_CHECK_APPTAG = IB_SIG_CHECK_APPTAG,
	IBAL_SIG_CHECK_REFTAG = IB_SIG_CHECK_REFTAG,
};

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
#ifdef CONFIG_NEED_SG_DMA_FLAGS
	/* An IOMMU marks a list that it bounced, and never takes the mark off. */
	sg->dma_flags = 0;
#endif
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

void ibal_helper_trace_mr(u64 pool, u32 rkey, const char *state)
{
	trace_ibal_mr(pool, rkey, state);
}

struct scatterlist *ibal_helper_sg_next(struct scatterlist *sg)
{
	return sg_next(sg);
}

u64 ibal_helper_sg_phys(struct scatterlist *sg)
{
	return sg_phys(sg);
}

u32 ibal_helper_sg_dma_len(struct scatterlist *sg)
{
	return sg_dma_len(sg);
}

void ibal_helper_sg_set_dma_len(struct scatterlist *sg, u32 len)
{
	sg_dma_len(sg) = len;
}

u64 ibal_helper_page_to_phys(struct page *page)
{
	return page_to_phys(page);
}

bool ibal_helper_user_backed_iter(const struct iov_iter *iter)
{
	return user_backed_iter(iter);
}

size_t ibal_helper_iov_iter_count(const struct iov_iter *iter)
{
	return iov_iter_count(iter);
}

void ibal_helper_iov_iter_truncate(struct iov_iter *iter, size_t count)
{
	iov_iter_truncate(iter, count);
}

unsigned long ibal_helper_iter_iov_addr(const struct iov_iter *iter)
{
	return (unsigned long)iter_iov_addr(iter);
}

size_t ibal_helper_iter_iov_len(const struct iov_iter *iter)
{
	return iter_iov_len(iter);
}

struct page *ibal_helper_phys_to_page(u64 address)
{
	return phys_to_page(address);
}

bool ibal_helper_page_is_dirty(struct page *page)
{
	return folio_test_dirty(page_folio(page));
}

bool ibal_helper_node_possible(int node)
{
	return node_possible(node);
}
