// SPDX-License-Identifier: GPL-2.0
/* Stories of FMRs and their pools. */

#include "fixture.h"

#define IOVA 0x7000000000ULL

static const struct ibal_fmr_attr usual = { .max_pages = FIX_PAGES, .access = ALL_RIGHTS };

static bool works(const struct ibal_fmr_mapping *mapping)
{
	return key_works(mapping->iova, mapping->rkey, mapping->length);
}

static bool is_dead(const struct ibal_fmr_mapping *mapping)
{
	return key_is_dead(mapping->iova, mapping->rkey);
}

static void fmr_creation(void)
{
	struct ibal_fmr *fmr = MADE("memory alloc_mr query_port " NEW_QUEUE,
				    ibal_fmr_create(fix.domain, &usual));
	struct ibal_fmr_mapping mapping;

	ENSURE(!ibal_fmr_map(fmr, fix_addresses(), FIX_PAGES, IOVA, &mapping) && works(&mapping));
}

/* The third mapping takes a new MR. */
static void map_thrice(struct ibal_supplied_queue via)
{
	struct ibal_fmr_attr attr = usual;
	struct ibal_fmr_mapping old, new = {};
	const u64 *pages = fix_addresses();
	struct ibal_fmr *fmr;

	attr.max_maps = 2;
	attr.via = via;
	fmr = keep(ibal_fmr_create(fix.domain, &attr));
	for (int count = 1; count <= 3; count++) {
		old = new;
		if (SWEPT("map_mr send_wr alloc_mr dereg_mr",
			  ibal_fmr_map(fmr, pages, count, IOVA * count, &new)))
			return;
		ENSURE(works(&new) && (count == 1 || is_dead(&old)));
	}
	SWEPT("send_wr", ibal_fmr_unmap(fmr));
	ENSURE(is_dead(&new));
	ENSURE(!ibal_fmr_map(fmr, pages, FIX_PAGES, IOVA, &new) && works(&new));
}

static void fmr_mappings(void)
{
	map_thrice((struct ibal_supplied_queue){});
}

static void fmr_supplied(void)
{
	map_thrice(fix_via());
}

static void fmr_batches(void)
{
	const u64 *pages = fix_addresses();
	struct ibal_fmr_mapping mappings[2];
	struct ibal_fmr *fmrs[2];

	for (int at = 0; at < 2; at++) {
		fmrs[at] = keep(ibal_fmr_create(fix.domain, &usual));
		ENSURE(!ibal_fmr_map(fmrs[at], pages, FIX_PAGES, IOVA, &mappings[at]));
	}
	SWEPT("memory send_wr", ibal_fmr_unmap_all(fmrs, 2));
	ENSURE(is_dead(&mappings[0]) && is_dead(&mappings[1]));
}

static struct ibal_fmr_pool_attr pool_attr(void)
{
	return (struct ibal_fmr_pool_attr){
		.fmr = usual, .size = 2, .min = 1, .dirty_watermark = 3, .max_age_ms = 3600000,
		.cache = true,
	};
}

static void fmr_pool_creation(void)
{
	struct ibal_fmr_pool_attr attr = pool_attr();
	struct ibal_fmr_mapping mapping;
	struct ibal_fmr_pool *pool;

	attr.fmr.via = fix_via();
	attr.min = 2;
	pool = MADE("memory alloc_mr", ibal_fmr_pool_create(fix.domain, &attr));
	ENSURE(!ibal_fmr_pool_map(pool, fix_addresses(), 1, IOVA, &mapping) && works(&mapping));
}

/* The second mapping makes the pool grow, and the third makes it flush. */
static void fmr_pool_mappings(void)
{
	struct ibal_fmr_pool_attr attr = pool_attr();
	struct ibal_fmr_pool *pool = keep(ibal_fmr_pool_create(fix.domain, &attr));
	struct ibal_fmr_mapping mappings[3] = {}, released;
	const u64 *pages = fix_addresses();

	for (int at = 0; at < 3; at++) {
		SWEPT("memory alloc_mr map_mr send_wr",
		      ibal_fmr_pool_map(pool, pages, 1 + at, IOVA, &mappings[at]));
		ENSURE(works(&mappings[at]));
		released = mappings[at];
		SWEPT("none", ibal_fmr_pool_release(pool, &released));
	}
	SWEPT("send_wr", ibal_fmr_pool_flush(pool));
	ENSURE(is_dead(&mappings[0]) && is_dead(&mappings[1]) && is_dead(&mappings[2]));
	/* No failure has cost the pool an FMR. */
	for (int at = 0; at < 2; at++)
		ENSURE(!ibal_fmr_pool_map(pool, pages, 1 + at, IOVA, &mappings[at]));
}

static DECLARE_COMPLETION(called);
static int called_with;

static void call_back(void *unused, int err)
{
	called_with = err;
	complete(&called);
}

/* The result of a call with a callback, once that has come. */
static int awaited(int started)
{
	if (started)
		return started;
	return ENSURE(wait_for_completion_timeout(&called, TIME_LIMIT)) ? called_with : 0;
}

#define AWAITED(faults, call) SWEPT_AS(#call, faults, awaited(call))

static void fmr_callbacks(void)
{
	struct ibal_fmr *fmr = keep(ibal_fmr_create(fix.domain, &usual));
	const u64 *pages = fix_addresses();
	struct ibal_fmr_mapping mapping;

	AWAITED("map_mr send_wr",
		ibal_fmr_map_async(fmr, pages, 1, IOVA, &mapping, call_back, NULL));
	ENSURE(works(&mapping));
	AWAITED("send_wr", ibal_fmr_unmap_async(fmr, call_back, NULL));
	ENSURE(is_dead(&mapping));
}

/* The second mapping makes the pool grow. */
static void fmr_pool_releases(void)
{
	struct ibal_fmr_pool_attr attr = { .fmr = usual, .size = 2, .min = 1 };
	struct ibal_fmr_pool *pool = keep(ibal_fmr_pool_create(fix.domain, &attr));
	struct ibal_fmr_mapping first, second;
	const u64 *pages = fix_addresses();

	ENSURE(!ibal_fmr_pool_map(pool, pages, 1, IOVA, &first));
	AWAITED("memory alloc_mr map_mr send_wr",
		ibal_fmr_pool_map_async(pool, pages, 1, IOVA, &second, call_back, NULL));
	ENSURE(works(&first) && works(&second));
	SWEPT("send_wr", ibal_fmr_pool_release(pool, &first));
	ENSURE(is_dead(&first));
	AWAITED("send_wr", ibal_fmr_pool_release_async(pool, &second, call_back, NULL));
	ENSURE(is_dead(&second));
}

const struct story fmr_stories[] = {
	STORY(fmr_creation, "mock_iommu"),
	STORY(fmr_mappings, "mock_iommu"),
	STORY(fmr_supplied, "mock_iommu"),
	STORY(fmr_batches, "mock_iommu"),
	STORY(fmr_pool_creation, "mock_iommu"),
	STORY(fmr_pool_mappings, "mock_iommu"),
	STORY(fmr_callbacks, "mock_iommu"),
	STORY(fmr_pool_releases, "mock_iommu"),
	{}
};
