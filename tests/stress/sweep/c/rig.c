// SPDX-License-Identifier: GPL-2.0
/* Sweeps the stories of the C API when it is loaded. */

#include <linux/mman.h>

#include "rig.h"

#define PROBE_BYTES 64

struct rig rig;

void *keep(void *handle)
{
	if (ENSURE(!IS_ERR_OR_NULL(handle) && rig.handle_count < ARRAY_SIZE(rig.handles)))
		rig.handles[rig.handle_count++] = handle;
	return handle;
}

void rig_run(const struct sweep_story *story, const char *device)
{
	struct ibal_client_attr attr = { .name = "sweep" };

	rig = (struct rig){ .ib_device = sweep_device(device) };
	init_completion(&rig.called);
	rig.memory = alloc_pages_exact(RIG_BYTES, GFP_KERNEL);
	rig.pd = ib_alloc_pd(rig.ib_device, 0);
	if (!ENSURE(rig.memory && !IS_ERR(rig.pd)))
		return;
	for (u32 at = 0; at < RIG_BYTES; at += PROBE_BYTES)
		memset(rig.memory + at, 1 + at / PROBE_BYTES, PROBE_BYTES);
	for (int page = 0; page < RIG_PAGES; page++)
		rig.pages[page] = virt_to_page(rig.memory + page * PAGE_SIZE);
	rig.client = ibal_client_open(&attr);
	rig.device = keep(ibal_device_get(rig.client, rig.ib_device));
	rig.domain = keep(ibal_domain_lend(rig.device, rig.pd));

	container_of(story, struct story, sweep)->tell();

	sweep_begin("ibal_client_close", "");
	ibal_client_close(rig.client);
	sweep_end(0);
	while (rig.handle_count)
		ibal_put(rig.handles[--rig.handle_count]);
}

void rig_tidy(bool kept)
{
	loopback_free(&rig.lent);
	for (int page = 0; page < RIG_PAGES && rig.addresses[page]; page++)
		ib_dma_unmap_page(rig.ib_device, rig.addresses[page], PAGE_SIZE, DMA_BIDIRECTIONAL);
	if (!IS_ERR(rig.pd))
		ib_dealloc_pd(rig.pd);
	if (rig.user)
		vm_munmap((unsigned long)rig.user, RIG_BYTES);
	if (rig.memory && !kept)
		free_pages_exact(rig.memory, RIG_BYTES);
}

/* Each post is waited for, so nothing is ever left to drain. */
static void stop(void *context)
{
}

struct ibal_queue *rig_queue(void)
{
	struct ibal_queue_attr attr = { .stop = stop };

	ENSURE(!loopback_make(&rig.lent, rig.pd));
	attr.qp = rig.lent.qp;
	return keep(ibal_queue_lend(rig.domain, &attr));
}

static int run_chain(void *context, struct ib_send_wr *first, struct ib_send_wr *last)
{
	return loopback_run(&rig.lent, first, last) ? -EIO : 0;
}

struct ibal_supplied_queue rig_via(void)
{
	return (struct ibal_supplied_queue){ rig_queue(), run_chain, .max_chain = LOOPBACK_DEPTH };
}

void __user *rig_user(void)
{
	rig.user = (void __user *)vm_mmap(NULL, 0, RIG_BYTES, PROT_READ | PROT_WRITE,
					  MAP_PRIVATE | MAP_ANONYMOUS, 0);
	ENSURE(!copy_to_user(rig.user, rig.memory, RIG_BYTES));
	return rig.user;
}

const u64 *rig_addresses(void)
{
	for (int page = 0; page < RIG_PAGES; page++) {
		rig.addresses[page] = ib_dma_map_page(rig.ib_device, rig.pages[page], 0, PAGE_SIZE,
						      DMA_BIDIRECTIONAL);
		ENSURE(!ib_dma_mapping_error(rig.ib_device, rig.addresses[page]));
	}
	return rig.addresses;
}

bool was_called(void)
{
	return wait_for_completion_timeout(&rig.called, msecs_to_jiffies(SWEEP_PATIENCE_MS));
}

/* On a QP of its own, since a refusal ends one. Returns the status. */
static int peer_reads(u64 address, u32 rkey, u8 *into)
{
	struct ib_sge sge = { .length = PROBE_BYTES, .lkey = rig.pd->local_dma_lkey };
	struct ib_rdma_wr read = {
		.wr = { .opcode = IB_WR_RDMA_READ, .sg_list = &sge, .num_sge = 1 },
		.remote_addr = address,
		.rkey = rkey,
	};
	struct loopback peer;
	int status;

	if (!into)
		return -ENOMEM;
	sge.addr = ib_dma_map_single(rig.ib_device, into, PROBE_BYTES, DMA_FROM_DEVICE);
	if (ib_dma_mapping_error(rig.ib_device, sge.addr))
		return -ENOMEM;
	status = loopback_make(&peer, rig.pd) ?: loopback_run(&peer, &read.wr, &read.wr);
	loopback_free(&peer);
	ib_dma_unmap_single(rig.ib_device, sge.addr, PROBE_BYTES, DMA_FROM_DEVICE);
	return status;
}

bool key_works(u64 address, u32 rkey, size_t length)
{
	u8 *bytes __free(kfree) = kzalloc(PROBE_BYTES, GFP_KERNEL);
	size_t offset = length - PROBE_BYTES;

	return !peer_reads(address + offset, rkey, bytes) &&
	       !memcmp(bytes, rig.memory + offset, PROBE_BYTES);
}

bool key_is_dead(u64 address, u32 rkey)
{
	u8 *bytes __free(kfree) = kzalloc(PROBE_BYTES, GFP_KERNEL);

	return peer_reads(address, rkey, bytes) > 0;
}

static int __init sweep_c_init(void)
{
	const struct story *lists[] = {
		tree_stories, mad_stories, fast_reg_stories, fmr_stories, region_stories,
		mr_pool_stories,
	};

	for (int at = 0; at < ARRAY_SIZE(lists); at++) {
		for (const struct story *story = lists[at]; story->tell; story++)
			sweep(&story->sweep);
	}
	return 0;
}
module_init(sweep_c_init);

static void sweep_c_exit(void)
{
}
module_exit(sweep_c_exit);

MODULE_DESCRIPTION("The fault sweep of ibal's C API");
MODULE_LICENSE("GPL");
