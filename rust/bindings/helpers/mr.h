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

u64 ibal_helper_vmalloc_to_phys(void *address)
{
	return page_to_phys(vmalloc_to_page(address)) + offset_in_page(address);
}

bool ibal_helper_is_zone_device_page(struct page *page)
{
	return is_zone_device_page(page);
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

u64 ibal_helper_page_to_phys(struct page *page)
{
	return page_to_phys(page);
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

struct page *ibal_helper_pfn_to_page(unsigned long pfn)
{
	return pfn_to_page(pfn);
}

bool ibal_helper_page_is_dirty(struct page *page)
{
	return folio_test_dirty(page_folio(page));
}

bool ibal_helper_node_possible(int node)
{
	return node_possible(node);
}
