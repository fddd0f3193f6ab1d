// SPDX-License-Identifier: GPL-2.0
/* The null provider's devices and MRs. */

#include <linux/module.h>
#include <linux/pci.h>
#include <linux/platform_device.h>

#include "null.h"

#define MAX_PAGES 512

struct null_device {
	struct ib_device ib;
};

struct null_pd {
	struct ib_pd ib;
};

/* As in mlx5, the page list is an allocation of its own, which the device reads by DMA. */
struct null_mr {
	struct ib_mr ib;
	__be64 *pages;
	dma_addr_t pages_dma;
	u32 count, max;
};

static struct null_mr *to_mr(struct ib_mr *mr)
{
	return container_of(mr, struct null_mr, ib);
}

static struct ib_mr *alloc_mr(struct ib_pd *pd, enum ib_mr_type type, u32 max_pages)
{
	static atomic_t last_index;
	struct null_mr *mr __free(kfree) = kzalloc_obj(*mr);
	__be64 *pages __free(kfree) = kcalloc(max_pages, sizeof(*pages), GFP_KERNEL);

	if (type != IB_MR_TYPE_MEM_REG || max_pages > MAX_PAGES)
		return ERR_PTR(-EINVAL);
	if (!mr || !pages)
		return ERR_PTR(-ENOMEM);
	mr->pages_dma = ib_dma_map_single(pd->device, pages, max_pages * sizeof(*pages),
					  DMA_TO_DEVICE);
	if (ib_dma_mapping_error(pd->device, mr->pages_dma))
		return ERR_PTR(-ENOMEM);
	mr->pages = no_free_ptr(pages);
	mr->max = max_pages;
	mr->ib.lkey = atomic_inc_return(&last_index) << 8;
	mr->ib.rkey = mr->ib.lkey;
	return &no_free_ptr(mr)->ib;
}

static int dereg_mr(struct ib_mr *ib, struct ib_udata *udata)
{
	struct null_mr *mr = to_mr(ib);

	ib_dma_unmap_single(ib->device, mr->pages_dma, mr->max * sizeof(*mr->pages), DMA_TO_DEVICE);
	kfree(mr->pages);
	kfree(mr);
	return 0;
}

static int set_page(struct ib_mr *ib, u64 address)
{
	struct null_mr *mr = to_mr(ib);

	if (unlikely(mr->count == mr->max))
		return -ENOMEM;
	mr->pages[mr->count++] = cpu_to_be64(address);
	return 0;
}

static int map_mr_sg(struct ib_mr *ib, struct scatterlist *sg, int count, unsigned int *offset)
{
	struct null_mr *mr = to_mr(ib);
	size_t size = mr->max * sizeof(*mr->pages);
	int mapped;

	mr->count = 0;
	ib_dma_sync_single_for_cpu(ib->device, mr->pages_dma, size, DMA_TO_DEVICE);
	mapped = ib_sg_to_pages(ib, sg, count, offset, set_page);
	ib_dma_sync_single_for_device(ib->device, mr->pages_dma, size, DMA_TO_DEVICE);
	return mapped;
}

static struct ib_mr *get_dma_mr(struct ib_pd *pd, int access)
{
	return ERR_PTR(-EOPNOTSUPP);
}

static struct ib_mr *reg_user_mr(struct ib_pd *pd, u64 start, u64 length, u64 iova, int access,
				 struct ib_dmah *dmah, struct ib_udata *udata)
{
	return ERR_PTR(-EOPNOTSUPP);
}

static int query_device(struct ib_device *device, struct ib_device_attr *attr,
			struct ib_udata *udata)
{
	attr->device_cap_flags = IB_DEVICE_MEM_MGT_EXTENSIONS;
	attr->kernel_cap_flags = IBK_LOCAL_DMA_LKEY;
	attr->page_size_cap = ~(SZ_4K - 1ULL);
	attr->max_fast_reg_page_list_len = MAX_PAGES;
	attr->max_qp_wr = SZ_4K;
	attr->max_cqe = SZ_64K;
	attr->max_send_sge = 1;
	attr->max_recv_sge = 1;
	return 0;
}

static int query_port(struct ib_device *device, u32 port, struct ib_port_attr *attr)
{
	attr->state = IB_PORT_ACTIVE;
	attr->active_mtu = IB_MTU_4096;
	attr->gid_tbl_len = 1;
	attr->lid = 1;
	return 0;
}

static int get_port_immutable(struct ib_device *device, u32 port, struct ib_port_immutable *fixed)
{
	fixed->gid_tbl_len = 1;
	fixed->core_cap_flags = RDMA_CORE_CAP_PROT_IB;
	return 0;
}

static int nothing_for_pd(struct ib_pd *pd, struct ib_udata *udata)
{
	return 0;
}

static const struct ib_device_ops device_ops = {
	.owner = THIS_MODULE,
	/* ibal uses large pages only with a driver that it knows to honour them. */
	.driver_id = RDMA_DRIVER_MLX5,
	.query_device = query_device,
	.query_port = query_port,
	.get_port_immutable = get_port_immutable,
	.alloc_pd = nothing_for_pd,
	.dealloc_pd = nothing_for_pd,
	.alloc_mr = alloc_mr,
	.dereg_mr = dereg_mr,
	.map_mr_sg = map_mr_sg,
	.get_dma_mr = get_dma_mr,
	.reg_user_mr = reg_user_mr,
	INIT_RDMA_OBJ_SIZE(ib_pd, null_pd, ib),
};

static struct platform_device *platform;
static struct pci_dev *pci;
static struct null_device *direct, *translated;

static int add_device(struct null_device **added, const char *name, struct device *dma)
{
	struct null_device *device = ib_alloc_device(null_device, ib);
	int err;

	if (!device)
		return -ENOMEM;
	device->ib.node_type = RDMA_NODE_IB_CA;
	device->ib.phys_port_cnt = 1;
	device->ib.num_comp_vectors = 1;
	device->ib.dev.parent = dma;
	ib_set_device_ops(&device->ib, &device_ops);
	ib_set_device_ops(&device->ib, &null_queue_ops);
	/* Adapters have no such limits. */
	dma_set_max_seg_size(dma, UINT_MAX);
	err = dma_set_mask(dma, DMA_BIT_MASK(64)) ?: ib_register_device(&device->ib, name, dma);
	if (err)
		ib_dealloc_device(&device->ib);
	else
		*added = device;
	return err;
}

static void remove_device(struct null_device *device)
{
	if (!device)
		return;
	ib_unregister_device(&device->ib);
	ib_dealloc_device(&device->ib);
}

static void null_exit(void)
{
	remove_device(translated);
	remove_device(direct);
	pci_dev_put(pci);
	platform_device_unregister(platform);
}
module_exit(null_exit);

static int __init null_init(void)
{
	struct platform_device_info info = { .name = KBUILD_MODNAME, .dma_mask = DMA_BIT_MASK(64) };
	int err;

	platform = platform_device_register_full(&info);
	if (IS_ERR(platform))
		return PTR_ERR(platform);
	err = add_device(&direct, "null_direct", &platform->dev);

	/* The ISA bridge does no DMA, so its address space is free. */
	pci = pci_get_class(PCI_CLASS_BRIDGE_ISA << 8, NULL);
	if (!err && pci && device_iommu_mapped(&pci->dev))
		err = add_device(&translated, "null_iommu", &pci->dev);
	if (err)
		null_exit();
	return err;
}
module_init(null_init);

MODULE_DESCRIPTION("An RDMA provider that costs next to nothing, for ibal's benchmark");
MODULE_LICENSE("GPL");
