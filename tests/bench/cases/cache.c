// SPDX-License-Identifier: GPL-2.0
/*
 * Keys for 64 KiB of user memory: from a registration cache, and from the provider.
 * The arguments are the ranges, the cache's entries, whether pages may be huge, and the options.
 * cache.rs has the same layout and order.
 */

#include <linux/mman.h>

/* As the queue that it is compared with. */
#define LOOPBACK_POLL IB_POLL_SOFTIRQ
#define LOOPBACK_ACK_TIMEOUT 20
#include "common/qp.h"
#include "bench.h"

#define RIGHTS		(IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_WRITE)
/* The ranges start evenly spread over this. 1,024 do not overlap, and 100,000 fit the guest. */
#define STARTS		SZ_64M
#define AREA		(STARTS + SZ_64K)

enum options { COVERING = 1, REMOTE = 2, LAZY = 4 };

struct cache {
	unsigned long area, stride;
	u32 ranges, random, next, access;
	struct ibal_domain *domain;
	struct ibal_cache *cache;
	struct ibal_cache_owner *owner;
	struct ibal_lease lease;
	struct ib_pd *pd;
	struct loopback own;
	struct ib_mr *mr;
	void *bytes;
	struct scatterlist list;
	bool mapped;
};

static unsigned long range(struct cache *cache, u32 index)
{
	return cache->area + index * cache->stride;
}

static int map_area(struct cache *cache, const struct bench_env *env)
{
	unsigned long small_pages = env->args[2] ? 0 : MAP_STACK;
	unsigned long area = vm_mmap(NULL, 0, AREA, PROT_READ | PROT_WRITE,
				     MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE | small_pages, 0);

	if (IS_ERR_VALUE(area))
		return area;
	cache->area = area;
	cache->ranges = env->args[0];
	cache->stride = STARTS / roundup_pow_of_two(cache->ranges);
	return 0;
}

static inline int touch(struct cache *cache, u32 index, size_t length)
{
	struct ibal_lease *lease = &cache->lease;

	return ibal_lease_get(cache->owner, IBAL_SPACE_USER, range(cache, index), length,
			      cache->access, lease) ?: ibal_lease_release(cache->owner, lease);
}

static __always_inline int at_random(struct cache *cache, u64 count, size_t length)
{
	u32 random = cache->random;

	for (; count; count--) {
		int error;

		random = random * 1664525 + 1013904223;
		error = touch(cache, reciprocal_scale(random, cache->ranges), length);
		if (error)
			return error;
	}
	cache->random = random;
	return 0;
}

static int hit(void *state, struct bench_thread *thread, u64 count)
{
	return at_random(state, count, SZ_64K);
}

/* No entry has just this range, so the hit comes from the interval tree. */
static int hit_part(void *state, struct bench_thread *thread, u64 count)
{
	return at_random(state, count, SZ_64K - 1);
}

static u32 next_in_turn(struct cache *cache)
{
	cache->next = (cache->next + 1) % cache->ranges;
	return cache->next;
}

/* Each range has been evicted by its next turn, so each pass registers one and deregisters one. */
static int miss(void *state, struct bench_thread *thread, u64 count)
{
	int error = 0;

	for (; count && !error; count--)
		error = touch(state, next_in_turn(state), SZ_64K);
	return error;
}

static int cache_setup(void *state, const struct bench_env *env)
{
	struct ibal_cache_attr attr = {
		.max_entries = env->args[1], .max_bytes = SIZE_MAX,
		.covering = env->args[3] & COVERING,
		.flags = env->args[3] & LAZY ? IBAL_CACHE_UNSAFE_LAZY_REMOTE : 0,
	};
	struct cache *cache = state;

	cache->access = env->args[3] & REMOTE ? RIGHTS : IB_ACCESS_LOCAL_WRITE;
	return map_area(cache, env) ?:
	       bench_keep(cache->domain, ibal_domain_create(env->device)) ?:
	       bench_keep(cache->cache, ibal_cache_create(cache->domain, &attr)) ?:
	       bench_keep(cache->owner, ibal_cache_owner_create(cache->cache)) ?:
	       miss(cache, NULL, cache->ranges);
}

static int bare(void *state, struct bench_thread *thread, u64 count)
{
	struct cache *cache = state;
	int error = 0;

	for (; count && !error; count--) {
		unsigned long start = range(cache, next_in_turn(cache));
		struct ib_mr *mr = ib_reg_user_mr(cache->pd, start, SZ_64K, start, RIGHTS);

		error = PTR_ERR_OR_ZERO(mr) ?: ib_dereg_mr(mr);
	}
	return error;
}

static int bare_setup(void *state, const struct bench_env *env)
{
	struct cache *cache = state;

	return map_area(cache, env) ?: bench_keep(cache->pd, ib_alloc_pd(env->ib_device, 0));
}

/* The key is used between the two requests, so each has its own doorbell and its own wait. */
static int rekey(void *state, struct bench_thread *thread, u64 count)
{
	struct cache *cache = state;

	for (; count; count--) {
		u32 key = ib_inc_rkey(cache->mr->rkey);
		struct ib_send_wr invalidate = {
			.opcode = IB_WR_LOCAL_INV, .ex.invalidate_rkey = key,
		};
		struct ib_reg_wr reg = {
			.wr.opcode = IB_WR_REG_MR, .mr = cache->mr, .key = key, .access = RIGHTS,
		};

		ib_update_fast_reg_key(cache->mr, key);
		if (loopback_run(&cache->own, &reg.wr, &reg.wr) ||
		    loopback_run(&cache->own, &invalidate, &invalidate))
			return -EIO;
	}
	return 0;
}

/* Neither request looks at the pages, so kernel memory stands in for pinned user memory. */
static int rekey_setup(void *state, const struct bench_env *env)
{
	struct cache *cache = state;
	int error;

	error = bench_keep(cache->pd, ib_alloc_pd(env->ib_device, 0)) ?:
		loopback_make(&cache->own, cache->pd) ?:
		bench_keep(cache->mr,
			   ib_alloc_mr(cache->pd, IB_MR_TYPE_MEM_REG, SZ_64K / PAGE_SIZE));
	if (error)
		return error;
	cache->bytes = kmalloc(SZ_64K, GFP_KERNEL);
	if (!cache->bytes)
		return -ENOMEM;
	sg_init_one(&cache->list, cache->bytes, SZ_64K);
	cache->mapped = ib_dma_map_sg(env->ib_device, &cache->list, 1, DMA_FROM_DEVICE);
	if (!cache->mapped || ib_map_mr_sg(cache->mr, &cache->list, 1, NULL, PAGE_SIZE) != 1)
		return -EIO;
	return 0;
}

static void finish(void *state)
{
	struct cache *cache = state;

	if (cache->domain)
		ibal_destroy(cache->domain);
	ibal_put(cache->owner);
	ibal_put(cache->cache);
	ibal_put(cache->domain);
	loopback_free(&cache->own);
	if (cache->mr)
		ib_dereg_mr(cache->mr);
	if (cache->mapped)
		ib_dma_unmap_sg(cache->pd->device, &cache->list, 1, DMA_FROM_DEVICE);
	kfree(cache->bytes);
	if (cache->pd)
		ib_dealloc_pd(cache->pd);
	if (cache->area && current->mm)
		vm_munmap(cache->area, AREA);
}

const struct bench_loop bench_cache_loops[] = {
	{ "c/cache_hit", sizeof(struct cache), cache_setup, hit, finish },
	{ "c/cache_hit_part", sizeof(struct cache), cache_setup, hit_part, finish },
	{ "c/cache_miss", sizeof(struct cache), cache_setup, miss, finish },
	{ "base/reg_user_mr", sizeof(struct cache), bare_setup, bare, finish },
	{ "base/rekey", sizeof(struct cache), rekey_setup, rekey, finish },
	{}
};
