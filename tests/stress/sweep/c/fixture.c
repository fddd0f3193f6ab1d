// SPDX-License-Identifier: GPL-2.0
/* Sweeps the stories of the C API when it is loaded. */

#include <linux/mman.h>

#include "fixture.h"

#define PROBE_BYTES 64

struct fixture fix;

void *keep(void *handle)
{
	if (ENSURE(!IS_ERR_OR_NULL(handle) && fix.handle_count < ARRAY_SIZE(fix.handles)))
		fix.handles[fix.handle_count++] = handle;
	return handle;
}

void fix_run(const struct sweep_story *story, const char *device)
{
	struct ibal_client_attr attr = { .name = "sweep" };

	fix = (struct fixture){ .ib_device = sweep_device(device) };
	init_completion(&fix.called);
	fix.memory = alloc_pages_exact(FIX_BYTES, GFP_KERNEL);
	fix.pd = ib_alloc_pd(fix.ib_device, 0);
	if (!ENSURE(fix.memory && !IS_ERR(fix.pd)))
		return;
	for (u32 at = 0; at < FIX_BYTES; at += PROBE_BYTES)
		memset(fix.memory + at, 1 + at / PROBE_BYTES, PROBE_BYTES);
	for (int page = 0; page < FIX_PAGES; page++)
		fix.pages[page] = virt_to_page(fix.memory + page * PAGE_SIZE);
	fix.client = ibal_client_open(&attr);
	fix.device = keep(ibal_device_get(fix.client, fix.ib_device));
	fix.domain = keep(ibal_domain_lend(fix.device, fix.pd));

	container_of(story, struct story, sweep)->tell();

	sweep_begin("ibal_client_close", "");
	ibal_client_close(fix.client);
	sweep_end(0);
	while (fix.handle_count)
		ibal_put(fix.handles[--fix.handle_count]);
}

void fix_tidy(bool kept)
{
	loopback_free(&fix.lent);
	for (int page = 0; page < FIX_PAGES && fix.addresses[page]; page++)
		ib_dma_unmap_page(fix.ib_device, fix.addresses[page], PAGE_SIZE, DMA_BIDIRECTIONAL);
	if (!IS_ERR(fix.pd))
		ib_dealloc_pd(fix.pd);
	if (fix.user)
		vm_munmap((unsigned long)fix.user, FIX_BYTES);
	if (fix.memory && !kept)
		free_pages_exact(fix.memory, FIX_BYTES);
}

/* Each post is waited for, so nothing is ever left to drain. */
static void stop(void *context)
{
}

struct ibal_queue *fix_queue(void)
{
	struct ibal_queue_attr attr = { .stop = stop };

	ENSURE(!loopback_make(&fix.lent, fix.pd));
	attr.qp = fix.lent.qp;
	return keep(ibal_queue_lend(fix.domain, &attr));
}

static int run_chain(void *context, struct ib_send_wr *first, struct ib_send_wr *last)
{
	return loopback_run(&fix.lent, first, last) ? -EIO : 0;
}

struct ibal_supplied_queue fix_via(void)
{
	return (struct ibal_supplied_queue){ fix_queue(), run_chain, .max_chain = LOOPBACK_DEPTH };
}

void __user *fix_user(void)
{
	fix.user = (void __user *)vm_mmap(NULL, 0, FIX_BYTES, PROT_READ | PROT_WRITE,
					  MAP_PRIVATE | MAP_ANONYMOUS, 0);
	ENSURE(!copy_to_user(fix.user, fix.memory, FIX_BYTES));
	return fix.user;
}

const u64 *fix_addresses(void)
{
	for (int page = 0; page < FIX_PAGES; page++) {
		fix.addresses[page] = ib_dma_map_page(fix.ib_device, fix.pages[page], 0, PAGE_SIZE,
						      DMA_BIDIRECTIONAL);
		ENSURE(!ib_dma_mapping_error(fix.ib_device, fix.addresses[page]));
	}
	return fix.addresses;
}

bool was_called(void)
{
	return wait_for_completion_timeout(&fix.called, TIME_LIMIT);
}

static int peer_reads(u64 address, u32 rkey, u8 *into)
{
	if (!into)
		return -ENOMEM;
	return peer_copy(NULL, fix.pd, IB_WR_RDMA_READ, into, PROBE_BYTES, address, rkey);
}

bool key_works(u64 address, u32 rkey, size_t length)
{
	u8 *bytes __free(kfree) = kzalloc(PROBE_BYTES, GFP_KERNEL);
	size_t offset = length - PROBE_BYTES;

	return !peer_reads(address + offset, rkey, bytes) &&
	       !memcmp(bytes, fix.memory + offset, PROBE_BYTES);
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
		mr_pool_stories, conn_stories,
	};

	conn_open_client();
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
