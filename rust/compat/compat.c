// SPDX-License-Identifier: GPL-2.0
/* The C side of the shims. */

#include <linux/dma-map-ops.h>
#include <linux/iommu-dma.h>
#include <linux/mm.h>
#include <linux/percpu.h>
#include <linux/slab.h>

#include "compat.h"

#ifdef IBAL_LACKS_KVFREE_ATOMIC
void ibal_helper_kvfree_atomic(const void *start)
{
	/* vfree_atomic() is not exported. This defers too, and calls nothing of ours later. */
	if (is_vmalloc_addr(start))
		kvfree_call_rcu((struct rcu_head *)start, (void *)start);
	else
		kfree(start);
}
#endif

#ifdef IBAL_LACKS_REQUIRE_COHERENT
static bool needs_sync(struct device *dev, struct scatterlist *list, int mapped)
{
	struct scatterlist *sg;
	int i;

	/* There, dma_need_sync() is true of every address once any buffer has bounced. */
	if (use_dma_iommu(dev))
		return !dev_is_dma_coherent(dev) || sg_dma_is_swiotlb(list);
	for_each_sg(list, sg, mapped, i)
		if (dma_need_sync(dev, sg_dma_address(sg)))
			return true;
	return false;
}

int ibal_helper_map_sg_checked(struct ib_device *device, struct scatterlist *list, int count,
			       enum dma_data_direction direction, unsigned long attrs)
{
	int mapped = (ib_dma_map_sg_attrs)(device, list, count, direction, attrs);

	if (mapped <= 0 || !(attrs & DMA_ATTR_REQUIRE_COHERENT) || ib_uses_virt_dma(device) ||
	    !needs_sync(device->dma_device, list, mapped))
		return mapped;
	ib_dma_unmap_sg_attrs(device, list, count, direction, attrs);
	return 0;
}

static bool ever_needs_sync(struct ib_device *device)
{
	struct device *dev = device->dma_device;

	if (ib_uses_virt_dma(device))
		return false;
	/* Whole pages do not bounce behind an IOMMU. */
	if (use_dma_iommu(dev))
		return !dev_is_dma_coherent(dev);
#ifdef CONFIG_DMA_NEED_SYNC
	/* The flag is clear if the device is not coherent, and from its first bounce. */
	return !dev->dma_skip_sync;
#else
	return false;
#endif
}

/* The driver hides its mapping, so only the device can tell whether that has bounced. */
struct ib_mr *ibal_helper_reg_user_mr(struct ib_pd *pd, u64 start, u64 length, u64 iova,
				      int access)
{
	struct ib_mr *mr;

	if (ever_needs_sync(pd->device))
		return ERR_PTR(-EOPNOTSUPP);
	mr = ib_reg_user_mr(pd, start, length, iova, access);
	if (IS_ERR(mr) || !ever_needs_sync(pd->device))
		return mr;
	ib_dereg_mr(mr);
	return ERR_PTR(-EOPNOTSUPP);
}
#endif

#ifdef IBAL_LACKS_SPIN_LOCK_IRQ
static DEFINE_PER_CPU(unsigned int, disable_count);
static DEFINE_PER_CPU(unsigned long, first_flags);

void ibal_helper_interrupt_disable(void)
{
	unsigned long flags;

	local_irq_save(flags);
	if (__this_cpu_inc_return(disable_count) == 1)
		__this_cpu_write(first_flags, flags);
}

void ibal_helper_interrupt_enable(void)
{
	if (!__this_cpu_dec_return(disable_count))
		local_irq_restore(__this_cpu_read(first_flags));
}
#endif
