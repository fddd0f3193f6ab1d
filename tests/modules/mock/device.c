// SPDX-License-Identifier: GPL-2.0
/* The mock provider's devices: one InfiniBand port each. */

#include <linux/iommu.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/platform_device.h>

#include "internal.h"

struct ibal_mock ibal_mock;
EXPORT_SYMBOL_GPL(ibal_mock);

struct mock_pd {
	struct ib_pd ib;
};

static bool fabric;
module_param(fabric, bool, 0444);

static int query_device(struct ib_device *device, struct ib_device_attr *attr,
			struct ib_udata *udata)
{
	attr->device_cap_flags = IB_DEVICE_MEM_MGT_EXTENSIONS;
	attr->kernel_cap_flags = IBK_LOCAL_DMA_LKEY | IBK_INTEGRITY_HANDOVER;
	if (device_iommu_mapped(device->dma_device))
		attr->kernel_cap_flags |= IBK_SG_GAPS_REG;
	attr->page_size_cap = to_mock(device)->page_sizes;
	attr->max_mr_size = U32_MAX;
	attr->max_mr = 1 << 20;
	attr->max_qp_wr = MOCK_MAX_WR;
	attr->max_cqe = 4 * MOCK_MAX_WR;
	attr->max_send_sge = 1;
	attr->max_recv_sge = 1;
	attr->max_qp_rd_atom = 1;
	attr->max_qp_init_rd_atom = 1;
	attr->max_fast_reg_page_list_len = MOCK_MAX_PAGES;
	attr->max_pi_fast_reg_page_list_len = MOCK_MAX_PAGES / 2;
	return 0;
}

static int alloc_pd(struct ib_pd *pd, struct ib_udata *udata)
{
	return mock_fails(&ibal_mock.fail_alloc_pd) ? -ENOMEM : 0;
}

static int dealloc_pd(struct ib_pd *pd, struct ib_udata *udata)
{
	WARN(atomic_read(&pd->usecnt), "a PD goes before what was made in it");
	return 0;
}

void mock_reap_pd(struct ib_pd *pd)
{
	if (!atomic_read(&pd->usecnt) && !strcmp(pd->res.kern_name, "ibal"))
		ib_dealloc_pd(pd);
}

static const struct ib_device_ops device_ops = {
	.owner = THIS_MODULE,
	.query_device = query_device,
	.alloc_pd = alloc_pd,
	.dealloc_pd = dealloc_pd,
	INIT_RDMA_OBJ_SIZE(ib_pd, mock_pd, ib),
};

static struct platform_device *platform;
static struct pci_dev *pci;
static unsigned int pci_max_segment;
static struct mock_device *bouncing, *translated, *spare, *ends[2];

static struct mock_device *new_device(struct device *dma)
{
	struct mock_device *mock = ib_alloc_device(mock_device, ib);

	if (!mock)
		return NULL;
	spin_lock_init(&mock->own_lock);
	mock->lock = &mock->own_lock;
	INIT_LIST_HEAD(&mock->qps);
	INIT_LIST_HEAD(&mock->mrs);
	mock->last_number = 16;
	mock->ib.node_type = RDMA_NODE_IB_CA;
	mock->ib.phys_port_cnt = 1;
	mock->ib.num_comp_vectors = 1;
	mock->ib.local_dma_lkey = MOCK_DMA_LKEY;
	mock->ib.dev.parent = dma;
	ib_set_device_ops(&mock->ib, &device_ops);
	ib_set_device_ops(&mock->ib, &mock_datagram_ops);
	ib_set_device_ops(&mock->ib, &mock_memory_ops);
	ib_set_device_ops(&mock->ib, &mock_port_ops);
	ib_set_device_ops(&mock->ib, &mock_queue_ops);
	return mock;
}

static int add_device(struct mock_device **added, const char *name, struct device *dma)
{
	struct mock_device *mock = new_device(dma);
	int err;

	if (!mock)
		return -ENOMEM;
	mock_configure_port(mock);
	err = mock_impersonate(mock, NULL) ?: ib_register_device(&mock->ib, name, dma);
	if (err)
		ib_dealloc_device(&mock->ib);
	else
		*added = mock;
	return err;
}

/* A packet goes from one device to the other within the post, so the two share a lock. */
static int add_fabric(void)
{
	static DEFINE_SPINLOCK(lock);
	int err;

	for (int i = 0; i < 2; i++) {
		struct mock_device *mock = new_device(&platform->dev);

		if (!mock)
			return -ENOMEM;
		mock->lock = &lock;
		mock_add_agents(mock, i);
		mock_impersonate(mock, "plain");
		err = ib_register_device(&mock->ib, i ? "mock_ib1" : "mock_ib0", &platform->dev);
		if (err) {
			ib_dealloc_device(&mock->ib);
			return err;
		}
		ends[i] = mock;
	}
	guard(spinlock_irqsave)(&lock);
	ends[0]->cabled = ends[1];
	ends[1]->cabled = ends[0];
	return 0;
}

static void remove_device(struct mock_device *mock)
{
	if (!mock)
		return;
	ib_unregister_device(&mock->ib);
	scoped_guard(spinlock_irqsave, mock->lock) {
		if (mock->cabled)
			mock->cabled->cabled = NULL;
	}
	mock_reap_qps(mock);
	WARN(!list_empty(&mock->qps) || !list_empty(&mock->mrs), "QPs or MRs outlive their device");
	ib_dealloc_device(&mock->ib);
}

int ibal_mock_add_spare(void)
{
	return add_device(&spare, "mock_spare", &platform->dev);
}
EXPORT_SYMBOL_GPL(ibal_mock_add_spare);

void ibal_mock_remove_spare(void)
{
	remove_device(no_free_ptr(spare));
}
EXPORT_SYMBOL_GPL(ibal_mock_remove_spare);

bool ibal_mock_reap(void)
{
	bool reachable = mock_reap_qps(bouncing);

	if (translated)
		reachable |= mock_reap_qps(translated);
	return mock_reap_mr() || reachable;
}
EXPORT_SYMBOL_GPL(ibal_mock_reap);

int ibal_mock_open_keys(u32 *keys, int max)
{
	return mock_open_keys(translated, keys, mock_open_keys(bouncing, keys, 0, max), max);
}
EXPORT_SYMBOL_GPL(ibal_mock_open_keys);

static void fail_device(struct mock_device *mock)
{
	struct ib_event event = { .event = IB_EVENT_DEVICE_FATAL };

	if (!mock)
		return;
	scoped_guard(spinlock_irqsave, mock->lock)
		mock->dead = true;
	event.device = &mock->ib;
	ib_dispatch_event(&event);
}

static int die(const char *value, const struct kernel_param *parameter)
{
	fail_device(bouncing);
	fail_device(translated);
	return 0;
}
module_param_call(die, die, NULL, NULL, 0200);

int ibal_mock_impersonate(const char *name)
{
	return mock_impersonate(bouncing, name) ?: mock_impersonate(translated, name);
}
EXPORT_SYMBOL_GPL(ibal_mock_impersonate);

static int impersonate_end(const char *name, const struct kernel_param *parameter)
{
	return mock_impersonate(*(struct mock_device **)parameter->arg, name);
}
module_param_call(ib0, impersonate_end, NULL, &ends[0], 0200);
module_param_call(ib1, impersonate_end, NULL, &ends[1], 0200);

/* Only the address space of the bridge is used; the bridge itself does no DMA. */
static struct pci_dev *get_translated_bridge(void)
{
	static const u16 classes[] = { PCI_CLASS_BRIDGE_ISA, PCI_CLASS_BRIDGE_HOST };

	for (int i = 0; i < ARRAY_SIZE(classes); i++) {
		struct pci_dev *bridge = pci_get_class(classes[i] << 8, NULL);

		if (bridge && device_iommu_mapped(&bridge->dev))
			return bridge;
		pci_dev_put(bridge);
	}
	return NULL;
}

static void mock_exit(void)
{
	remove_device(ends[1]);
	remove_device(ends[0]);
	remove_device(translated);
	remove_device(bouncing);
	if (pci)
		dma_set_max_seg_size(&pci->dev, pci_max_segment);
	pci_dev_put(pci);
	platform_device_unregister(platform);
}
module_exit(mock_exit);

static int __init mock_init(void)
{
	struct platform_device_info info = { .name = KBUILD_MODNAME, .dma_mask = DMA_BIT_MASK(64) };
	int err;

	platform = platform_device_register_full(&info);
	if (IS_ERR(platform))
		return PTR_ERR(platform);
	dma_set_max_seg_size(&platform->dev, UINT_MAX);
#ifdef CONFIG_ARCH_HAS_SYNC_DMA_FOR_CPU
	/* The CPU does this device's DMA, so a cache invalidation would discard its writes. */
	dev_set_dma_coherent(&platform->dev);
#endif
	err = fabric ? add_fabric() : add_device(&bouncing, "mock_bounce", &platform->dev);

	pci = fabric ? NULL : get_translated_bridge();
	if (pci) {
		pci_max_segment = dma_get_max_seg_size(&pci->dev);
		dma_set_max_seg_size(&pci->dev, MOCK_MAX_SEGMENT);
	}
	if (!err && pci)
		err = add_device(&translated, "mock_iommu", &pci->dev);
	if (err)
		mock_exit();
	return err;
}
module_init(mock_init);

MODULE_DESCRIPTION("An RDMA provider with real DMA, for ibal's tests");
MODULE_LICENSE("GPL");
