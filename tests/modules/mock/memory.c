// SPDX-License-Identifier: GPL-2.0
/* The mock provider's MRs, and its access to memory through them. */

#include <linux/io.h>
#include <linux/iommu.h>
#include <rdma/ib_umem.h>

#include "internal.h"

#define REMOTE_RIGHTS (IB_ACCESS_REMOTE_READ | IB_ACCESS_REMOTE_WRITE)

static struct ib_mr *kept_mr;

static struct mock_mr *to_mr(struct ib_mr *mr)
{
	return container_of(mr, struct mock_mr, ib);
}

static struct ib_mr *new_mr(struct ib_pd *pd, u32 max_pages)
{
	struct mock_device *mock = to_mock(pd->device);
	struct mock_mr *mr;

	if (READ_ONCE(ibal_mock.no_new_mrs) || mock_fails(&ibal_mock.fail_alloc_mr))
		return ERR_PTR(-ENOMEM);
	mr = kvzalloc(struct_size(mr, pages, max_pages), GFP_KERNEL);
	if (!mr)
		return ERR_PTR(-ENOMEM);
	mr->max_pages = max_pages;
	guard(spinlock_irqsave)(mock->lock);
	mr->key = ++mock->last_number << 8;
	mr->ib.lkey = READ_ONCE(ibal_mock.one_lkey) ? SZ_1G : mr->key;
	mr->ib.rkey = mr->key;
	list_add(&mr->entry, &mock->mrs);
	atomic_inc(&ibal_mock.mrs);
	return &mr->ib;
}

static struct ib_mr *alloc_mr(struct ib_pd *pd, enum ib_mr_type type, u32 max_pages)
{
	bool gaps = type == IB_MR_TYPE_SG_GAPS;

	if (!max_pages || max_pages > MOCK_MAX_PAGES ||
	    (gaps && !(pd->device->attrs.kernel_cap_flags & IBK_SG_GAPS_REG)))
		return ERR_PTR(-EINVAL);
	return new_mr(pd, gaps ? 2 * max_pages : max_pages);
}

static struct ib_mr *alloc_mr_integrity(struct ib_pd *pd, u32 max_data, u32 max_meta)
{
	return alloc_mr(pd, IB_MR_TYPE_INTEGRITY, max_data);
}

static phys_addr_t exposed_page(struct mock_mr *mr)
{
	struct iommu_domain *iommu = iommu_get_domain_for_dev(mr->ib.device->dma_device);

	if (!iommu || !(mr->access & REMOTE_RIGHTS) || !mr->page_count)
		return 0;
	return iommu_iova_to_phys(iommu, mr->pages[0] + mr->moved);
}

static void kill_key(struct mock_mr *mr)
{
	WARN(mr->valid && mr->exposed && exposed_page(mr) != mr->exposed &&
	     !READ_ONCE(ibal_mock.lazy_keys), "memory was unmapped under a live remote key");
	mr->valid = false;
}

static int dereg_mr(struct ib_mr *mr, struct ib_udata *udata)
{
	if (mock_fails(&ibal_mock.fail_dereg_mr)) {
		kept_mr = mr;
		return -EIO;
	}
	scoped_guard(spinlock_irqsave, to_mock(mr->device)->lock) {
		WARN(to_mr(mr)->unpolled, "qedr would touch a freed MR when it polls");
		kill_key(to_mr(mr));
		list_del(&to_mr(mr)->entry);
	}
	atomic_dec(&ibal_mock.mrs);
	ib_umem_release(to_mr(mr)->umem);
	kvfree(to_mr(mr));
	return 0;
}

void ibal_mock_keep_next_mr(void)
{
	kept_mr = NULL;
	atomic_set(&ibal_mock.fail_dereg_mr, 1);
}
EXPORT_SYMBOL_GPL(ibal_mock_keep_next_mr);

int ibal_mock_free_kept_mr(void)
{
	struct ib_mr *mr = xchg(&kept_mr, NULL);

	return mr ? ib_dereg_mr(mr) : -ENOENT;
}
EXPORT_SYMBOL_GPL(ibal_mock_free_kept_mr);

bool mock_reap_mr(void)
{
	struct mock_mr *mr;
	struct ib_pd *pd;
	bool valid;

	if (!kept_mr)
		return false;
	mr = to_mr(kept_mr);
	pd = mr->ib.pd;
	valid = mr->valid;
	WARN_ON(ibal_mock_free_kept_mr());
	mock_reap_pd(pd);
	return valid;
}

static int set_page(struct ib_mr *ib, u64 address)
{
	struct mock_mr *mr = to_mr(ib);

	if (mr->page_count == mr->max_pages) {
		WARN(mock_is(ib->device, BNXT_RE) && !is_power_of_2(mr->max_pages),
		     "bnxt_re would write past its page list");
		return -ENOMEM;
	}
	mr->pages[mr->page_count++] = address;
	return 0;
}

static int set_fragments(struct ib_mr *mr, struct scatterlist *sg, int count)
{
	int taken = 0;

	mr->iova = sg_dma_address(sg);
	to_mr(mr)->mapped_iova = mr->iova;
	mr->length = 0;
	for (; taken < count; taken++, sg = sg_next(sg)) {
		if (set_page(mr, sg_dma_address(sg)) || set_page(mr, sg_dma_len(sg)))
			break;
		mr->length += sg_dma_len(sg);
	}
	return taken;
}

static void move_list(struct scatterlist *list, int count, int by)
{
	for (; by && count--; list = sg_next(list))
		sg_dma_address(list) += by;
}

static int set_pages(struct ib_mr *ib, struct scatterlist *sg, int count, unsigned int *offset)
{
	u32 granule = to_mock(ib->device)->granule;
	struct mock_mr *mr = to_mr(ib);
	int mapped;

	if (granule && count == 1 && device_iommu_mapped(ib->device->dma_device))
		mr->moved = round_down(offset_in_page(sg_dma_address(sg)), granule);
	move_list(sg, count, -mr->moved);
	mapped = ib_sg_to_pages(ib, sg, count, mock_is(ib->device, QEDR) ? NULL : offset, set_page);
	move_list(sg, count, mr->moved);
	mr->mapped_iova = ib->iova;
	return mapped;
}

static int map_mr_sg(struct ib_mr *mr, struct scatterlist *sg, int count, unsigned int *offset)
{
	might_sleep_if(mock_is(mr->device, HNS));
	if (!(mr->page_size & mr->device->attrs.page_size_cap))
		return -EINVAL;
	if (mock_fails(&ibal_mock.fail_map_mr))
		return -EIO;
	if (mock_fails(&ibal_mock.fail_map_mr_silently))
		return 0;
#ifdef CONFIG_NEED_SG_DMA_FLAGS
	if (READ_ONCE(ibal_mock.marks_lists)) {
		if (sg_dma_is_swiotlb(sg))
			return -EIO;
		sg_dma_mark_swiotlb(sg);
	}
#endif
	to_mr(mr)->page_count = 0;
	to_mr(mr)->moved = 0;
	WRITE_ONCE(ibal_mock.page_size, mr->page_size);
	if (mr->type == IB_MR_TYPE_SG_GAPS)
		return set_fragments(mr, sg, count);
	return set_pages(mr, sg, count, offset);
}

/* Only the data can be reached through the key. */
static int map_mr_sg_pi(struct ib_mr *mr, struct scatterlist *data, int data_count,
			unsigned int *data_offset, struct scatterlist *meta, int meta_count,
			unsigned int *meta_offset)
{
	int mapped = map_mr_sg(mr, data, data_count, data_offset);

	to_mr(mr)->protection = meta_count ? sg_dma_address(meta) : 0;
	return mapped == data_count && meta_count <= 1 ? 0 : -ENOMEM;
}

static int check_mr_status(struct ib_mr *mr, u32 mask, struct ib_mr_status *status)
{
	if (mr->type != IB_MR_TYPE_INTEGRITY)
		return -EINVAL;
	if (mock_fails(&ibal_mock.fail_check_mr))
		return -EIO;
	*status = to_mr(mr)->status.fail_status ? to_mr(mr)->status : ibal_mock.mr_status;
	to_mr(mr)->status = (struct ib_mr_status){};
	ibal_mock.mr_status = (struct ib_mr_status){};
	return 0;
}

static struct ib_mr *get_dma_mr(struct ib_pd *pd, int access)
{
	WARN(true, "a whole-memory MR is asked for, beside the local DMA lkey");
	return ERR_PTR(-EOPNOTSUPP);
}

static struct ib_mr *reg_user_mr(struct ib_pd *pd, u64 start, u64 length, u64 iova, int access,
				 struct ib_dmah *dmah, struct ib_udata *udata)
{
	struct sg_dma_page_iter page;
	struct ib_umem *umem;
	struct mock_mr *mr;
	struct ib_mr *ib;

	WARN(mock_is(pd->device, IRDMA), "irdma would dereference the null udata");
	/* cxgb4 reports every failed pin as a lack of memory. */
	if (mock_is(pd->device, CXGB4))
		return ERR_PTR(-ENOMEM);
	umem = ib_umem_get_va(pd->device, start, length, access);
	if (IS_ERR(umem))
		return ERR_CAST(umem);
	ib = new_mr(pd, ib_umem_num_pages(umem));
	if (IS_ERR(ib)) {
		ib_umem_release(umem);
		return ib;
	}
	mr = to_mr(ib);
	guard(spinlock_irqsave)(to_mock(pd->device)->lock);
	for_each_sgtable_dma_page(&umem->sgt_append.sgt, &page, 0)
		set_page(ib, sg_page_iter_dma_address(&page));
	mr->umem = umem;
	mr->valid = true;
	mr->access = access;
	mr->iova = iova;
	mr->mapped_iova = iova;
	mr->length = length;
	mr->page_size = PAGE_SIZE;
	mr->base = round_down(iova, PAGE_SIZE);
	return ib;
}

const struct ib_device_ops mock_memory_ops = {
	.alloc_mr = alloc_mr,
	.alloc_mr_integrity = alloc_mr_integrity,
	.dereg_mr = dereg_mr,
	.map_mr_sg = map_mr_sg,
	.map_mr_sg_pi = map_mr_sg_pi,
	.check_mr_status = check_mr_status,
	.get_dma_mr = get_dma_mr,
	.reg_user_mr = reg_user_mr,
};

static struct mock_mr *find_mr(struct ib_pd *pd, u32 key)
{
	struct mock_mr *mr;

	list_for_each_entry(mr, &to_mock(pd->device)->mrs, entry) {
		if (mr->key == key && mr->ib.pd == pd)
			return mr;
	}
	return NULL;
}

bool mock_register(struct ib_qp *qp, const struct ib_reg_wr *wr)
{
	struct mock_mr *mr = to_mr(wr->mr);

	if ((mr->valid && !mock_is(qp->device, HFI1)) || mr->ib.pd != qp->pd ||
	    wr->key >> 8 != mr->key >> 8)
		return false;
	if (mr->ib.iova && mr->ib.iova == READ_ONCE(ibal_mock.bad_iova))
		return false;
	mr->valid = true;
	mr->key = wr->key;
	mr->access = wr->access;
	mr->iova = mr->ib.iova;
	mr->length = mr->ib.length;
	mr->page_size = mock_is(qp->device, ERDMA) ? PAGE_SIZE : mr->ib.page_size;
	mr->base = round_down(mr->iova, mr->page_size);
	WARN(mock_is(qp->device, OCRDMA) && mr->iova != mr->mapped_iova,
	     "ocrdma would take a wrong offset from that address");
	mr->unpolled = mock_is(qp->device, QEDR) ? qp : NULL;
	mr->exposed = exposed_page(mr);
	return true;
}

void mock_polled(struct ib_qp *qp)
{
	struct mock_mr *mr;

	if (!mock_is(qp->device, QEDR))
		return;
	list_for_each_entry(mr, &to_mock(qp->device)->mrs, entry) {
		if (mr->unpolled == qp)
			mr->unpolled = NULL;
	}
}

bool mock_invalidate(struct ib_pd *pd, u32 key)
{
	struct mock_mr *mr = find_mr(pd, key);

	if (mr)
		kill_key(mr);
	return mr;
}

bool mock_allows(struct mock_range range, u32 length)
{
	struct mock_mr *mr = find_mr(range.pd, range.key);

	if (!length || range.key == MOCK_DMA_LKEY)
		return !length || !(range.access & REMOTE_RIGHTS);
	/* rdmavt checks an lkey against the address at map time. */
	if (mr && mock_is(mr->ib.device, HFI1) && !(range.access & REMOTE_RIGHTS) &&
	    mr->iova != mr->mapped_iova)
		return false;
	return mr && mr->valid && (mr->access & range.access) == range.access &&
	       range.address >= mr->iova && length <= mr->length &&
	       range.address - mr->iova <= mr->length - length;
}

int mock_open_keys(struct mock_device *mock, u32 *keys, int count, int max)
{
	struct mock_mr *mr;

	if (!mock)
		return count;
	guard(spinlock_irqsave)(mock->lock);
	list_for_each_entry(mr, &mock->mrs, entry) {
		if (!mr->valid || !(mr->access & REMOTE_RIGHTS))
			continue;
		if (count < max)
			keys[count] = mr->key;
		count++;
	}
	return count;
}

static bool has_gaps(struct mock_mr *mr)
{
	return mr && mr->ib.type == IB_MR_TYPE_SG_GAPS;
}

u8 *mock_locate(struct mock_range range, u32 offset)
{
	struct iommu_domain *iommu = iommu_get_domain_for_dev(range.pd->device->dma_device);
	struct mock_mr *mr = find_mr(range.pd, range.key);
	u64 address = range.address + offset;

	if (has_gaps(mr)) {
		u64 *fragment = mr->pages;

		for (address -= mr->iova; address >= fragment[1]; fragment += 2)
			address -= fragment[1];
		address += fragment[0];
	} else if (mr) {
		u32 size = mr->page_size;

		address -= mr->base;
		if (WARN(address / size >= mr->page_count, "DMA past an MR's page list"))
			return NULL;
		address = mr->pages[address / size] + address % size + mr->moved;
	}
	if (iommu)
		address = iommu_iova_to_phys(iommu, address);
	if (WARN(!address, "DMA to an address that is not mapped"))
		return NULL;
	return phys_to_virt(address);
}

/* In the smallest page that a personality has. */
static u32 left_in_page(u8 *byte)
{
	return MOCK_SMALL_PAGE - (uintptr_t)byte % MOCK_SMALL_PAGE;
}

bool mock_copy(struct mock_range to, struct mock_range from, u32 length)
{
	struct mock_mr *written = find_mr(to.pd, to.key), *read = find_mr(from.pd, from.key);

	if (!mock_allows(to, length) || !mock_allows(from, length))
		return false;
	for (u32 done = 0, step; done < length; done += step) {
		u8 *target = mock_locate(to, done), *source = mock_locate(from, done);

		if (!target || !source)
			return false;
		step = min(left_in_page(target), left_in_page(source));
		step = has_gaps(written) || has_gaps(read) ? 1 : min(step, length - done);
		memmove(target, source, step);
	}
	mock_protect(read, false);
	mock_protect(written, true);
	return true;
}

bool mock_access(struct mock_range range, void *buffer, u32 length, bool write)
{
	if (!mock_allows(range, length))
		return false;
	for (u32 done = 0, step; done < length; done += step) {
		u8 *memory = mock_locate(range, done);

		if (!memory)
			return false;
		step = min(left_in_page(memory), length - done);
		memcpy(write ? memory : buffer + done, write ? buffer + done : memory, step);
	}
	return true;
}
