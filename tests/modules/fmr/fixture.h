/* SPDX-License-Identifier: GPL-2.0 */
/* DMA-mapped pages for FMRs, and a peer that tries their keys. */

#ifndef IBAL_TESTS_FMR_FIXTURE_H
#define IBAL_TESTS_FMR_FIXTURE_H

#include "common/rig.h"

#define IOVA		0x7000000000ULL
#define LONGEST_AGE_MS	3600000

#define EXPECT_ALIVE(mapping)	EXPECT(peer_reads(&(mapping)), IB_WC_SUCCESS)
#define EXPECT_DEAD(mapping)	EXPECT(peer_reads(&(mapping)), IB_WC_REM_ACCESS_ERR)

/* The rig's pages. Each is filled with its number. */
static u64 dma_pages[RIG_PAGES];

static inline int set_up(struct kunit *test)
{
	rig_open(test, rig_case_device(test, MOCK_IOMMU));
	for (int i = 0; i < RIG_PAGES; i++) {
		memset(page_address(rig.pages[i]), i, PAGE_SIZE);
		dma_pages[i] = rig_map_page(test, i);
	}
	return 0;
}

static inline struct ibal_fmr *make_fmr(struct kunit *test)
{
	struct ibal_fmr_attr attr = { .max_pages = 4, .access = ALL_RIGHTS };

	return KEEP(ibal_fmr_create(rig.domain, &attr));
}

static inline int peer_reads(const struct ibal_fmr_mapping *mapping)
{
	return peer_copy(NULL, rig.pd, IB_WR_RDMA_READ, rig.peer, PAGE_SIZE, mapping->iova,
			 mapping->rkey);
}

static inline int doorbells(void)
{
	return atomic_xchg(&ibal_mock.doorbells, 0);
}

#endif /* IBAL_TESTS_FMR_FIXTURE_H */
