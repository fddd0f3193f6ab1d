// SPDX-License-Identifier: GPL-2.0
/* Operations on keys that work when the call returns: FMRs, their pool, regions and the cache. */

#include "soak.h"

#define IOVA SZ_1G

void prepare_page_list(struct lane *lane, u64 *pages)
{
	probe_prepare(&lane->probe, &lane->random, true);
	for (int i = 0; i < 2; i++)
		pages[i] = (uintptr_t)page_address(lane->probe.pages[i]);
}

static bool map_and_transfer(struct lane *lane, struct ibal_fmr_mapping *mapping)
{
	u64 pages[2];

	prepare_page_list(lane, pages);
	return ok(lane->fix, ibal_fmr_map(lane->fmr, pages, 2, IOVA, mapping)) &&
	       lane_transfer(lane, mapping->iova + lane->probe.offset, mapping->rkey);
}

/* Half of the mappings are left for the next one to replace. */
void fmr_transfer(struct lane *lane)
{
	struct ibal_fmr_mapping mapping;

	if (map_and_transfer(lane, &mapping) &&
	    (below(&lane->random, 2) || ok(lane->fix, ibal_fmr_unmap(lane->fmr))))
		count(FMR_TRANSFER);
}

/* Returns whether it came to the transfer, which must fail, and the QP with it. */
bool fmr_use_dead_key(struct lane *lane)
{
	struct ibal_fmr_mapping mapping;

	if (!map_and_transfer(lane, &mapping) || !ok(lane->fix, ibal_fmr_unmap(lane->fmr)))
		return false;
	return holds(!lane_transfer(lane, mapping.iova + lane->probe.offset, mapping.rkey));
}

static void release_mapping(struct fixture *fix, struct ibal_fmr_mapping *mapping)
{
	if (mapping && holds(!ibal_fmr_pool_release(fix->fmrs, mapping)))
		count(FMR_POOL_TRANSFER);
	kfree(mapping);
}

/* There are few page lists and addresses, so that some mappings are shared and some flushed. */
void fmr_pool_transfer(struct lane *lane)
{
	u64 pages[2], iova = IOVA + below(&lane->random, 2) * SZ_1M;
	struct ibal_fmr_mapping mapping, *kept = NULL;
	struct fixture *fix = lane->fix;

	prepare_page_list(lane, pages);
	if (!ok(fix, ibal_fmr_pool_map(fix->fmrs, pages, 2, iova, &mapping)))
		return;
	if (lane_transfer(lane, mapping.iova + lane->probe.offset, mapping.rkey))
		kept = kmemdup(&mapping, sizeof(mapping), GFP_KERNEL);
	if (!kept)
		holds(!ibal_fmr_pool_release(fix->fmrs, &mapping));
	else if (below(&lane->random, 3))
		kept = xchg(&fix->parked_mapping, kept);
	release_mapping(fix, kept);
	if (!below(&lane->random, 8))
		ok(fix, ibal_fmr_pool_flush(fix->fmrs));
}

static void put_region(struct ibal_region *region)
{
	if (!region)
		return;
	ibal_put(region);
	count(REGION_TRANSFER);
}

void region_transfer(struct lane *lane)
{
	struct ibal_region_attr attr = { .access = ALL_RIGHTS };
	struct probe *probe = &lane->probe;
	struct fixture *fix = lane->fix;
	struct ibal_region *region;
	struct ibal_extent extent;

	probe_prepare(probe, &lane->random, true);
	region = ibal_region_pages(fix->domain, probe->pages, 2, probe->offset, probe->length,
				   &attr);
	if (!made(fix, region))
		return;
	if (ok(fix, ibal_region_query(region, &extent)) &&
	    lane_transfer(lane, extent.iova, extent.rkey))
		put_region(below(&lane->random, 3) ? xchg(&fix->parked_region, region) : region);
	else
		ibal_put(region);
}

void lasting_unpark(struct fixture *fix)
{
	release_mapping(fix, xchg(&fix->parked_mapping, NULL));
	put_region(xchg(&fix->parked_region, NULL));
}

/* The lanes have more ranges between them than the cache has entries. */
void lease_transfer(struct lane *lane)
{
	u32 skipped = below(&lane->random, 4) * EDGE, length = 2 * PAGE_SIZE - skipped;
	unsigned long start = (unsigned long)lane->probe.memory + skipped;
	struct fixture *fix = lane->fix;
	struct ibal_lease lease;

	probe_prepare(&lane->probe, &lane->random, false);
	if (!ok(fix, ibal_lease_get(lane->owner, IBAL_SPACE_KERNEL, start, length, ALL_RIGHTS,
				    &lease)))
		return;
	if (!below(&lane->random, 8) &&
	    ok(fix, ibal_cache_flush(fix->cache, IBAL_SPACE_KERNEL, start, length)))
		holds(ibal_lease_is_stale(lane->owner, &lease));
	if (lane_transfer(lane, lease.extent.iova + lane->probe.offset - skipped,
			  lease.extent.rkey))
		count(LEASE_TRANSFER);
	holds(!ibal_lease_release(lane->owner, &lease));
}

/* The fixture's own lease has the key too, so no release has to wait. */
static void at_once(void *result, int err)
{
	*(int *)result = err;
}

void lease_find(struct fixture *fix, struct rnd_state *random)
{
	int result = -EINPROGRESS;
	struct ibal_lease lease;

	if (!ok(fix, ibal_lease_find(fix->owner, IBAL_SPACE_KERNEL, (unsigned long)fix->flats,
				     PAGE_SIZE, ALL_RIGHTS, &lease)))
		return;
	holds(lease.extent.rkey == fix->flats_lease.extent.rkey);
	holds(lease.extent.iova == fix->flats_lease.extent.iova);
	if (holds(!ibal_lease_release_async(fix->owner, &lease, at_once, &result) && !result))
		count(LEASE_FOUND);
}

bool lasting_set_up(struct fixture *fix)
{
	struct ibal_fmr_attr fmr = { .max_pages = 2, .access = ALL_RIGHTS, .max_maps = 4 };
	struct ibal_fmr_pool_attr fmrs = {
		.fmr = fmr, .size = 6, .min = 1, .dirty_watermark = 4, .cache = true,
	};
	struct ibal_fmr_pool_attr defaults = { .fmr = fmr, .size = 4 };
	struct ibal_cache_attr cache = { .max_entries = 6 };

	fix->fmrs = ibal_fmr_pool_create(fix->domain, &fmrs);
	fix->default_fmrs = ibal_fmr_pool_create(fix->domain, &defaults);
	fix->cache = ibal_cache_create(fix->domain, &cache);
	if (!made(fix, fix->fmrs) || !made(fix, fix->default_fmrs) || !made(fix, fix->cache))
		return false;
	for (struct lane *lane = fix->lanes; lane < fix->lanes + LANES; lane++) {
		lane->fmr = ibal_fmr_create(fix->domain, &fmr);
		lane->owner = ibal_cache_owner_create(fix->cache);
		if (!made(fix, lane->fmr) || !made(fix, lane->owner))
			return false;
	}
	fix->owner = ibal_cache_owner_create(fix->cache);
	return made(fix, fix->owner) &&
	       ok(fix, ibal_lease_get(fix->owner, IBAL_SPACE_KERNEL, (unsigned long)fix->flats,
				      PAGE_SIZE, ALL_RIGHTS, &fix->flats_lease));
}
