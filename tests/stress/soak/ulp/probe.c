// SPDX-License-Identifier: GPL-2.0
/* The bytes that the soak moves, and the check that they and no others arrived. */

#include "soak.h"

static u64 pattern_word(u32 seed, size_t index)
{
	return (((u64)seed << 32) + index + 1) * GOLDEN_RATIO_64 ^ seed;
}

/* Both take whole, aligned words. */
void pattern_fill(void *bytes, size_t size, u32 seed)
{
	for (size_t i = 0; i < size / sizeof(u64); i++)
		((u64 *)bytes)[i] = pattern_word(seed, i);
}

bool pattern_holds(const void *bytes, size_t size, u32 seed)
{
	for (size_t i = 0; i < size / sizeof(u64); i++)
		if (((const u64 *)bytes)[i] != pattern_word(seed, i))
			return false;
	return true;
}

static u8 *before_boundary(const struct probe *probe)
{
	return page_address(probe->pages[0]) + PAGE_SIZE - EDGE;
}

static u8 *expected_transfer(struct probe *probe)
{
	return probe->expected + probe->offset - (PAGE_SIZE - EDGE);
}

/* Picks a range across the boundary and a direction, and fills both ends with new bytes. */
void probe_prepare(struct probe *probe, struct rnd_state *random, bool any_order)
{
	u32 first = any_order ? below(random, 2) : 0, head = 1 + below(random, EDGE);

	probe->pages[0] = virt_to_page(probe->memory) + first;
	probe->pages[1] = virt_to_page(probe->memory) + !first;
	probe->offset = PAGE_SIZE - head;
	probe->length = head + 1 + below(random, EDGE);
	probe->to_pages = below(random, 2);

	pattern_fill(probe->flat, 2 * EDGE, prandom_u32_state(random));
	pattern_fill(probe->expected, 2 * EDGE, prandom_u32_state(random));
	memcpy(before_boundary(probe), probe->expected, EDGE);
	memcpy(page_address(probe->pages[1]), probe->expected + EDGE, EDGE);
	if (probe->to_pages)
		memcpy(expected_transfer(probe), probe->flat, probe->length);
}

/* Fills in the request with which a peer would make the whole transfer. */
void probe_request(struct probe *probe, struct fixture *fix, struct ib_rdma_wr *wr,
		   struct ib_sge *sge, u64 address, u32 rkey)
{
	*sge = (struct ib_sge){ (uintptr_t)probe->flat, probe->length, fix->local_dma_lkey };
	*wr = (struct ib_rdma_wr){
		.wr = { .opcode = probe->to_pages ? IB_WR_RDMA_WRITE : IB_WR_RDMA_READ,
			.sg_list = sge, .num_sge = 1 },
		.remote_addr = address,
		.rkey = rkey,
	};
}

void probe_verify(struct probe *probe, struct fixture *fix)
{
	holds(!memcmp(before_boundary(probe), probe->expected, EDGE));
	holds(!memcmp(page_address(probe->pages[1]), probe->expected + EDGE, EDGE));
	holds(!memcmp(probe->flat, expected_transfer(probe), probe->length));
	atomic_inc(&fix->transfers);
	WRITE_ONCE(fix->site->last_transfer, jiffies);
}
