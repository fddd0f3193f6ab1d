// SPDX-License-Identifier: GPL-2.0
/* Waits for a registration or an invalidation, from callbacks. */

#include "attempt.h"

static struct link *link;
static struct ibal_supplied_queue via;
static struct ibal_fmr_mapping mapping;
static struct ibal_lease lease;
static u64 page;

static int init(struct kunit *test)
{
	rig_open(test, UNDER_TEST);
	link = rig_link(test);
	via = (struct ibal_supplied_queue){ link->queue, link_run, link };
	page = rig_map_page(test, 0);
	return 0;
}

static bool peer_reads(u64 address, u32 rkey)
{
	return !peer_copy(NULL, rig.pd, IB_WR_RDMA_READ, rig.peer, 1, address, rkey);
}

static int fmr_map(void *fmr)
{
	return ibal_fmr_map(fmr, &page, 1, 0, &mapping);
}

static int fmr_unmap(void *fmr)
{
	return ibal_fmr_unmap(fmr);
}

static int pool_map(void *pool)
{
	return ibal_fmr_pool_map(pool, &page, 1, 0, &mapping);
}

static int pool_release(void *pool)
{
	return ibal_fmr_pool_release(pool, &mapping);
}

static int pool_flush(void *pool)
{
	return ibal_fmr_pool_flush(pool);
}

static int lease_get(void *owner)
{
	return ibal_lease_get(owner, IBAL_SPACE_KERNEL, (unsigned long)rig.memory, PAGE_SIZE,
			      IB_ACCESS_REMOTE_READ, &lease);
}

static int lease_release(void *owner)
{
	return ibal_lease_release(owner, &lease);
}

static int cache_flush(void *cache)
{
	return ibal_cache_flush(cache, IBAL_SPACE_KERNEL, (unsigned long)rig.memory, PAGE_SIZE);
}

static int make_region(void *domain)
{
	struct ibal_region_attr attr = { .access = IB_ACCESS_REMOTE_READ, .via = via };
	struct ibal_region *region = ibal_region_kernel(domain, rig.memory, PAGE_SIZE, &attr);

	ibal_put(region);
	return PTR_ERR_OR_ZERO(region);
}

static void a_supplied_queue_s_handler_cannot_wait_for_an_fmr(struct kunit *test)
{
	struct ibal_fmr_attr attr = { .access = IB_ACCESS_REMOTE_READ, .via = via };
	struct ibal_fmr *fmr = KEEP(ibal_fmr_create(rig.domain, &attr));

	EXPECT(from_handler(test, link->qp, fmr_map, fmr), -EDEADLK);
	ASSERT(fmr_map(fmr), 0);
	EXPECT(from_handler(test, link->qp, fmr_unmap, fmr), -EDEADLK);
	EXPECT(from_interrupt(test, fmr_unmap, fmr), -EDEADLK);
	KUNIT_EXPECT_TRUE(test, peer_reads(0, mapping.rkey));
	EXPECT(from_handler(test, link->qp, ibal_destroy, fmr), -EDEADLK);
	expect_release(test, fmr);
	EXPECT(from_handler(test, link->qp, make_region, rig.domain), -EDEADLK);
	EXPECT(make_region(rig.domain), 0);
	EXPECT(link->stops, 0);
}

static void a_release_that_cannot_wait_still_kills_an_fmr_s_key(struct kunit *test)
{
	struct ibal_fmr_pool_attr attr = { .fmr = { .access = IB_ACCESS_REMOTE_READ, .via = via } };
	struct ibal_fmr_pool *pool = KEEP(ibal_fmr_pool_create(rig.domain, &attr));

	EXPECT(from_handler(test, link->qp, pool_map, pool), -EDEADLK);
	EXPECT(from_handler(test, link->qp, pool_flush, pool), -EDEADLK);
	for (int interrupt = 0; interrupt < 2; interrupt++) {
		ASSERT(pool_map(pool), 0);
		KUNIT_EXPECT_TRUE(test, peer_reads(0, mapping.rkey));
		EXPECT(interrupt ? from_interrupt(test, pool_release, pool) :
				   from_handler(test, link->qp, pool_release, pool), -EDEADLK);
		EXPECT(pool_release(pool), -EINVAL);
		EXPECT(pool_flush(pool), 0);
		KUNIT_EXPECT_FALSE(test, peer_reads(0, mapping.rkey));
	}
}

static void a_release_that_cannot_wait_still_kills_a_lease_s_key(struct kunit *test)
{
	struct ibal_cache_attr attr = { .via = via };
	struct ibal_cache *cache = KEEP(ibal_cache_create(rig.domain, &attr));
	struct ibal_cache_owner *owner = KEEP(ibal_cache_owner_create(cache));

	for (int interrupt = 0; interrupt < 2; interrupt++) {
		EXPECT(from_handler(test, link->qp, lease_get, owner), -EDEADLK);
		ASSERT(lease_get(owner), 0);
		KUNIT_EXPECT_TRUE(test, peer_reads(lease.extent.iova, lease.extent.rkey));
		EXPECT(interrupt ? from_interrupt(test, lease_release, owner) :
				   from_handler(test, link->qp, lease_release, owner), -EDEADLK);
		EXPECT(lease_release(owner), -EINVAL);
		WAIT_UNTIL(!peer_reads(lease.extent.iova, lease.extent.rkey));
	}
	EXPECT(from_handler(test, link->qp, cache_flush, cache), -EDEADLK);
	EXPECT(cache_flush(cache), 1);
	EXPECT(from_handler(test, link->qp, ibal_destroy, owner), -EDEADLK);
	expect_release(test, owner);
}

static int offset;

static int lease_byte(void *owner)
{
	return ibal_lease_get(owner, IBAL_SPACE_KERNEL, (unsigned long)rig.memory + offset, 1, 0,
			      &lease);
}

/* Each of the interrupt's leases is a hit, which allocates only when the owner's table is full. */
static void an_interrupt_cannot_wait_for_room_for_a_lease(struct kunit *test)
{
	struct ibal_cache *cache = KEEP(ibal_cache_create(rig.domain, NULL));
	struct ibal_cache_owner *first = KEEP(ibal_cache_owner_create(cache));
	struct ibal_cache_owner *second = KEEP(ibal_cache_owner_create(cache));
	int error;

	for (offset = 0; offset < 100; offset++) {
		ASSERT(lease_byte(first), 0);
		error = from_interrupt(test, lease_byte, second);
		if (error)
			break;
	}
	EXPECT(error, -EDEADLK);
	EXPECT(lease_byte(second), 0);
}

/* A CQ may be freed after its queue's release, and its address be another's. */
static void a_released_queue_s_handler_may_wait_again(struct kunit *test)
{
	struct ibal_cache_attr attr = { .via = via };
	struct ibal_cache *cache = KEEP(ibal_cache_create(rig.domain, &attr));
	struct ibal_cache_owner *owner = KEEP(ibal_cache_owner_create(cache));
	struct link *next = rig_link(test);

	ASSERT(lease_get(owner), 0);
	ASSERT(ibal_destroy(link->queue), 0);
	EXPECT(from_handler(test, next->qp, lease_release, owner), 0);
	KUNIT_EXPECT_FALSE(test, peer_reads(lease.extent.iova, lease.extent.rkey));
	EXPECT(from_handler(test, next->qp, ibal_destroy, cache), 0);
}

static void any_other_handler_may_wait_for_a_key(struct kunit *test)
{
	struct ibal_fmr_pool_attr attr = { .fmr.access = IB_ACCESS_REMOTE_READ };
	struct ibal_fmr_pool *pool = KEEP(ibal_fmr_pool_create(rig.domain, &attr));
	struct ibal_cache *cache = KEEP(ibal_cache_create(rig.domain, NULL));
	struct ibal_cache_owner *owner = KEEP(ibal_cache_owner_create(cache));

	EXPECT(from_handler(test, link->qp, pool_map, pool), 0);
	EXPECT(from_handler(test, link->qp, pool_release, pool), 0);
	EXPECT(from_handler(test, link->qp, lease_get, owner), 0);
	EXPECT(from_handler(test, link->qp, lease_release, owner), 0);
	EXPECT(from_handler(test, link->qp, ibal_destroy, cache), 0);
}

static void done_cannot_wait_for_its_object(struct kunit *test)
{
	struct ibal_fmr_pool_attr attr = { .fmr.access = IB_ACCESS_REMOTE_READ };
	struct ibal_fmr *fmr = KEEP(ibal_fmr_create(rig.domain, &attr.fmr));
	struct ibal_cache *cache = KEEP(ibal_cache_create(rig.domain, NULL));
	struct ibal_cache_owner *owner = KEEP(ibal_cache_owner_create(cache));
	struct attempt *attempt = attempt_of(test, ibal_destroy, fmr);

	ASSERT(ibal_fmr_map_async(fmr, &page, 1, 0, &mapping, on_done, attempt), 0);
	EXPECT(result_of(test, attempt), -EDEADLK);
	expect_release(test, fmr);

	attempt->object = cache;
	ASSERT(lease_get(owner), 0);
	ASSERT(ibal_lease_release_async(owner, &lease, on_done, attempt), 0);
	EXPECT(result_of(test, attempt), -EDEADLK);
	expect_release(test, cache);

	attr.flushed = make_attempt;
	attr.context = attempt;
	attempt->object = KEEP(ibal_fmr_pool_create(rig.domain, &attr));
	ASSERT(pool_map(attempt->object), 0);
	EXPECT(pool_release(attempt->object), 0);
	EXPECT(result_of(test, attempt), -EDEADLK);
	expect_release(test, attempt->object);
}

static struct kunit_case cases[] = {
	KUNIT_CASE(a_supplied_queue_s_handler_cannot_wait_for_an_fmr),
	KUNIT_CASE(a_release_that_cannot_wait_still_kills_an_fmr_s_key),
	KUNIT_CASE(a_release_that_cannot_wait_still_kills_a_lease_s_key),
	KUNIT_CASE(an_interrupt_cannot_wait_for_room_for_a_lease),
	KUNIT_CASE(a_released_queue_s_handler_may_wait_again),
	KUNIT_CASE(any_other_handler_may_wait_for_a_key),
	KUNIT_CASE(done_cannot_wait_for_its_object),
	{}
};

RIG_SUITE("ibal_deadlock_registration", init, cases);
