// SPDX-License-Identifier: GPL-2.0
/* The two ways to map and unmap args[0] scattered pages behind an IOMMU. Neither uses ibal. */

#include "bench.h"

#define MAX_PAGES 256

struct pages {
	struct device *dma;
	struct page *block;
	u32 count;
	struct scatterlist sg[MAX_PAGES];
};

static int with_list(void *state, struct bench_thread *thread, u64 count)
{
	struct pages *io = state;

	while (count--) {
		if (!dma_map_sg(io->dma, io->sg, io->count, DMA_FROM_DEVICE))
			return -ENOMEM;
		dma_unmap_sg(io->dma, io->sg, io->count, DMA_FROM_DEVICE);
	}
	return 0;
}

static int with_iova(void *state, struct bench_thread *thread, u64 count)
{
	struct pages *io = state;
	int error = 0;

	while (!error && count--) {
		struct dma_iova_state iova;
		size_t linked = 0;

		if (!dma_iova_try_alloc(io->dma, &iova, sg_phys(io->sg), io->count * PAGE_SIZE))
			return -EOPNOTSUPP;
		for (struct scatterlist *sg = io->sg; sg && !error; sg = sg_next(sg)) {
			error = dma_iova_link(io->dma, &iova, sg_phys(sg), linked, sg->length,
					      DMA_FROM_DEVICE, 0);
			linked += error ? 0 : sg->length;
		}
		error = error ?: dma_iova_sync(io->dma, &iova, 0, linked);
		dma_iova_destroy(io->dma, &iova, linked, DMA_FROM_DEVICE, 0);
	}
	return error;
}

static int set_up(void *state, const struct bench_env *env)
{
	struct pages *io = state;

	io->dma = env->ib_device->dma_device;
	io->count = env->args[0];
	if (!io->dma || io->count > MAX_PAGES)
		return -EINVAL;
	io->block = alloc_pages(GFP_KERNEL | __GFP_COMP, get_order(io->count * PAGE_SIZE));
	if (!io->block)
		return -ENOMEM;
	sg_init_table(io->sg, io->count);
	for (u32 i = 0; i < io->count; i++)
		sg_set_page(&io->sg[i], io->block + (io->count - 1 - i), PAGE_SIZE, 0);
	return 0;
}

static void finish(void *state)
{
	struct pages *io = state;

	if (io->block)
		put_page(io->block);
}

const struct bench_loop bench_iova_loops[] = {
	{ "base/dma_map_sg", sizeof(struct pages), set_up, with_list, finish },
	{ "c/dma_iova", sizeof(struct pages), set_up, with_iova, finish },
	{}
};
