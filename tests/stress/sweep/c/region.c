// SPDX-License-Identifier: GPL-2.0
/* Stories of regions and the cache. On rxe, the provider pins user memory itself. */

#include "fixture.h"

#define REGISTRATION "memory alloc_mr map_mr send_wr"

static bool works(const struct ibal_extent *extent)
{
	return key_works(extent->iova, extent->rkey, extent->length);
}

static struct ibal_extent working(struct ibal_region *region)
{
	struct ibal_extent extent = {};

	SWEPT("none", ibal_region_query(region, &extent));
	ENSURE(extent.length == FIX_BYTES && works(&extent));
	return extent;
}

/* Most stories leave out the making of a private queue, which the first one has. */
static struct ibal_region_attr through_lent_queue(void)
{
	return (struct ibal_region_attr){ .access = ALL_RIGHTS, .via = fix_via() };
}

static void region_kernel(void)
{
	struct ibal_region_attr attr = { .access = ALL_RIGHTS };
	struct ibal_region *region;
	struct ibal_extent extent;

	region = MADE(REGISTRATION " " NEW_QUEUE,
		      ibal_region_kernel(fix.domain, fix.memory, FIX_BYTES, &attr));
	extent = working(region);
	ENSURE(MADE("none", ibal_region_find_lkey(fix.client, extent.lkey, 0)) == region);
	SWEPT("dereg_mr", ibal_destroy(region));
	/* The one way to learn that a key was kept. */
	ENSURE(key_is_dead(extent.iova, extent.rkey) ==
	       (ibal_region_query(region, &extent) == -ENODEV));
}

static void region_shared(void)
{
	struct ibal_region_attr attr = through_lent_queue();

	attr.cookie = "sweep";
	attr.cookie_len = 5;
	attr.cookie_access = ALL_RIGHTS;
	working(MADE(REGISTRATION,
		     ibal_region_pages(fix.domain, fix.pages, FIX_PAGES, 0, FIX_BYTES, &attr)));
	attr.join_only = true;
	working(MADE("memory", ibal_region_kernel(fix.domain, fix.memory, FIX_BYTES, &attr)));
}

static void region_user(void)
{
	struct ibal_region_attr attr = through_lent_queue();
	void __user *user = fix_user();
	struct ibal_region *region;

	region = MADE(REGISTRATION, ibal_region_user(fix.domain, user, FIX_BYTES, &attr));
	working(region);
	working(MADE(REGISTRATION, ibal_region_again(fix.domain, region, &attr)));
	ENSURE(!ibal_destroy(region));
}

static void cache_creation(void)
{
	struct ibal_cache_attr attr = { .max_entries = 2 };
	struct ibal_cache *cache = MADE("memory", ibal_cache_create(fix.domain, &attr));
	struct ibal_cache_owner *owner = MADE("memory", ibal_cache_owner_create(cache));
	struct ibal_lease lease;

	ENSURE(!ibal_lease_get(owner, IBAL_SPACE_KERNEL, (unsigned long)fix.memory, FIX_BYTES,
			       ALL_RIGHTS, &lease) && works(&lease.extent));
}

/* The cache has one entry, so the second miss evicts the first. */
static void lease_in(enum ibal_space space, unsigned long start, u32 flags)
{
	struct ibal_cache_attr attr = { .max_entries = 1, .via = fix_via(), .flags = flags };
	struct ibal_cache *cache = keep(ibal_cache_create(fix.domain, &attr));
	struct ibal_cache_owner *owner = keep(ibal_cache_owner_create(cache));
	struct ibal_lease lease = {}, again;
	struct ibal_extent extent;

	for (size_t length = PAGE_SIZE; length <= 2 * PAGE_SIZE; length += PAGE_SIZE) {
		if (SWEPT(REGISTRATION " dereg_mr",
			  ibal_lease_get(owner, space, start, length, ALL_RIGHTS, &lease)))
			return;
		extent = lease.extent;
		ENSURE(works(&extent));
		SWEPT("none", ibal_lease_find(owner, space, start, length, ALL_RIGHTS, &again));
		SWEPT("none", ibal_lease_release(owner, &again));
		ENSURE(!ibal_lease_release(owner, &lease));
	}
	if (SWEPT("dereg_mr", ibal_cache_flush(cache, space, start, FIX_BYTES)) >= 0)
		ENSURE(key_is_dead(extent.iova, extent.rkey));
}

static void cache_kernel(void)
{
	lease_in(IBAL_SPACE_KERNEL, (unsigned long)fix.memory, 0);
}

static void cache_user(void)
{
	lease_in(IBAL_SPACE_USER, (unsigned long)fix_user(), 0);
}

static void cache_lazy(void)
{
	lease_in(IBAL_SPACE_USER, (unsigned long)fix_user(), IBAL_CACHE_UNSAFE_LAZY_REMOTE);
}

static int released;

static void on_released(void *context, int err)
{
	released = err;
	complete(&fix.called);
}

static int release_and_wait(struct ibal_cache_owner *owner, struct ibal_lease *lease)
{
	int err = ibal_lease_release_async(owner, lease, on_released, NULL);

	if (err)
		return err;
	return was_called() ? released : -ETIMEDOUT;
}

/* One range is leased three times, and its keys end in each of the three ways. */
static void cache_release(void)
{
	struct ibal_cache_attr attr = { .max_entries = 1, .via = fix_via() };
	struct ibal_cache *cache = keep(ibal_cache_create(fix.domain, &attr));
	struct ibal_cache_owner *owner = keep(ibal_cache_owner_create(cache));
	unsigned long start = (unsigned long)fix.memory;
	struct ibal_lease lease = {};

	ENSURE(!ibal_lease_get(owner, IBAL_SPACE_KERNEL, start, FIX_BYTES, ALL_RIGHTS, &lease));
	SWEPT("send_wr", ibal_lease_release(owner, &lease));
	ENSURE(key_is_dead(lease.extent.iova, lease.extent.rkey));

	SWEPT("memory send_wr",
	      ibal_lease_get(owner, IBAL_SPACE_KERNEL, start, FIX_BYTES, ALL_RIGHTS, &lease));
	ENSURE(works(&lease.extent));
	SWEPT_AS("ibal_lease_release_async", "send_wr", release_and_wait(owner, &lease));
	ENSURE(key_is_dead(lease.extent.iova, lease.extent.rkey));

	ENSURE(!ibal_lease_get(owner, IBAL_SPACE_KERNEL, start, FIX_BYTES, ALL_RIGHTS, &lease));
	SWEPT("dereg_mr", ibal_destroy(owner));
	ENSURE(key_is_dead(lease.extent.iova, lease.extent.rkey) ==
	       !ibal_lease_release(owner, &lease));
}

const struct story region_stories[] = {
	STORY(region_kernel, "mock_iommu"),
	STORY(region_shared, "mock_iommu"),
	STORY(region_user, "mock_iommu under_test"),
	STORY(cache_creation, "mock_iommu"),
	STORY(cache_kernel, "mock_iommu"),
	STORY(cache_user, "mock_iommu under_test"),
	STORY(cache_lazy, "mock_iommu under_test"),
	STORY(cache_release, "mock_iommu"),
	{}
};
