/* SPDX-License-Identifier: GPL-2.0 */

#ifndef IBAL_TESTS_MOCK_INTERNAL_H
#define IBAL_TESTS_MOCK_INTERNAL_H

#include "mock.h"

#define MOCK_DMA_LKEY	0x100
#define MOCK_MAX_WR	1024

struct mock_device {
	struct ib_device ib;
	/* Guards everything of the device's. */
	spinlock_t lock;
	struct list_head qps;
	struct list_head mrs;
	u32 last_number;
	bool dead;
};

struct mock_mr {
	struct ib_mr ib;
	struct list_head entry;
	/* What the last registration set; the ib_mr may be remapped since. */
	bool valid;
	u32 key;
	int access;
	u64 iova;
	u64 length;
	/* Where the IOMMU led a peer's access to the first byte, or 0. */
	phys_addr_t exposed;
	/* An integrity MR's protection information, and the first failure that is unread. */
	u64 protection;
	struct ib_mr_status status;
	/* With gaps, each fragment takes two: its address and its length. */
	u32 max_pages;
	u32 page_count;
	u64 pages[] __counted_by(max_pages);
};

/* A place in memory, by key. */
struct mock_range {
	struct ib_pd *pd;
	u32 key;
	u64 address;
	int access;
};

static inline struct mock_device *to_mock(struct ib_device *device)
{
	return container_of(device, struct mock_device, ib);
}

static inline bool mock_fails(atomic_t *countdown)
{
	return atomic_dec_if_positive(countdown) == 0;
}

extern const struct ib_device_ops mock_memory_ops, mock_queue_ops;

/* ibal_mock_open_keys() for one device, which may be NULL, after @count keys were found. */
int mock_open_keys(struct mock_device *mock, u32 *keys, int count, int max);

/* The parts of ibal_mock_reap(). */
bool mock_reap_qps(struct mock_device *mock);
bool mock_reap_mr(void);
void mock_reap_pd(struct ib_pd *pd);

/* These need the device's lock, and return whether the keys allowed it. */
bool mock_register(struct ib_pd *pd, const struct ib_reg_wr *wr);
bool mock_invalidate(struct ib_pd *pd, u32 key);
bool mock_allows(struct mock_range range, u32 length);
bool mock_copy(struct mock_range to, struct mock_range from, u32 length);

/* The byte that the device would reach: through the MR's page list, then the IOMMU. */
u8 *mock_locate(struct mock_range range, u32 offset);
/* Makes the protection information of all of @mr if it was @written, and else checks it. */
void mock_protect(struct mock_mr *mr, bool written);

#endif /* IBAL_TESTS_MOCK_INTERNAL_H */
