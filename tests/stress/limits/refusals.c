// SPDX-License-Identifier: GPL-2.0
/* Sizes that a caller in C can give, and that must be refused. Each wrong answer is logged. */

#include <linux/mm.h>
#include <linux/sizes.h>
#include <rdma/ibal_mr_pool.h>

#include "limits.h"

/* rxe's longest page list. Such an MR takes at least 8 KiB. */
#define MOST_PAGES 512

static unsigned int wrong_answers;

static void compare(long answer, long expected, int line)
{
	if (answer == expected)
		return;
	pr_err("limits: line %d gives %ld, not %ld\n", line, answer, expected);
	wrong_answers++;
}

#define GIVES(expected, call)	compare(call, expected, __LINE__)
#define REFUSED(errno, call)	GIVES(-(errno), PTR_ERR_OR_ZERO(call))
#define ATTR(type, ...)		(&(struct ibal_##type##_attr){ __VA_ARGS__ })

static int verdict(void)
{
	return xchg(&wrong_answers, 0) ? -EBADMSG : 0;
}

static void end(void *object)
{
	GIVES(0, ibal_destroy(object));
	ibal_put(object);
}

static void ignore(void *context, struct ibal_mad_endpoint *endpoint, struct ibal_mad *mad)
{
	ibal_mad_put(mad);
}

static void refuse_mads(struct fixture *fix)
{
	struct ibal_client *client = fix->env->client;
	struct ibal_mad_pool *pool = ibal_mad_pool_create(client, NULL);
	struct ibal_pool_key *key = ibal_pool_key_create(pool, fix->domain);
	struct ibal_mad *mad = ibal_mad_get(key);

#define POOL(...) ibal_mad_pool_create(client, ATTR(mad_pool, __VA_ARGS__))
	REFUSED(EINVAL, POOL(.min = U32_MAX));
	end(POOL(.max = U32_MAX));
	REFUSED(ENOMEM, POOL(.min = 1 << 24));
	REFUSED(ENOMEM, POOL(.max = 1 << 24, .grow = U32_MAX));

	GIVES(-EMSGSIZE, ibal_mad_resize(mad, IBAL_MAD_MAX_SIZE + 1));
	GIVES(-EMSGSIZE, ibal_mad_resize(mad, SIZE_MAX));

#define ENDPOINT(...) \
	ibal_mad_endpoint_open(key, ATTR(mad_endpoint, .port = 1, .receive = ignore, __VA_ARGS__))
	REFUSED(EINVAL, ENDPOINT(.send_depth = U32_MAX));
	REFUSED(EINVAL, ENDPOINT(.recv_depth = U32_MAX));
	REFUSED(EINVAL, ENDPOINT(.send_depth = 1 << 20, .recv_depth = 1 << 20));

#define AGENT(...) \
	ibal_mad_agent_create(fix->env->device, key, \
			      ATTR(mad_agent, .port = 1, .mgmt_class = 0x32, .oui = 1, __VA_ARGS__))
	REFUSED(EINVAL, AGENT(.max_sends = U32_MAX));
	REFUSED(EINVAL, AGENT(.max_transfers = U32_MAX));
	REFUSED(EINVAL, AGENT(.max_size = U32_MAX));
	REFUSED(ENOMEM, AGENT(.max_transfers = 1024, .max_size = IBAL_MAD_MAX_SIZE));

	ibal_mad_put(mad);
	end(key);
	end(pool);
}

static void never_called(void *context, struct ibal_mr *set)
{
	REFUSED(ENODEV, set);
}

static void refuse_fast_reg(struct fixture *fix)
{
#define FAST_REG(...) ibal_fast_reg_pool_create(fix->domain, ATTR(fast_reg, __VA_ARGS__))
	struct ibal_fast_reg_pool *pool = FAST_REG(.min = 1, .max = U32_MAX, .max_pages = U32_MAX);
	struct ibal_mr_waiter *waiter = ibal_mr_waiter_create(pool, never_called, NULL);
	struct ibal_mr *set = ibal_mr_get(pool, 0);
	struct page *page = ZERO_PAGE(0);
	u32 pages;

	REFUSED(EINVAL, FAST_REG(.min = U32_MAX));
	REFUSED(EINVAL, FAST_REG(.page_size = SZ_2G));
	REFUSED(ENOMEM, FAST_REG(.min = 1 << 24, .max_pages = 1));
	REFUSED(ENOMEM, FAST_REG(.min = 40000, .max_pages = U32_MAX));

	REFUSED(EINVAL, ibal_fast_reg_reserve(pool, U32_MAX));
	REFUSED(ENOMEM, ibal_fast_reg_reserve(pool, 1 << 23));
	REFUSED(E2BIG, ibal_mr_get(pool, U32_MAX));
	REFUSED(EINVAL, ibal_mr_get_many(pool, 0, U32_MAX));
	REFUSED(EINVAL, ibal_mr_get_many(pool, 0, 1 << 23));
	REFUSED(EINVAL, ibal_mr_get_wait(pool, 0, 1 << 23, NULL, 0));
	REFUSED(EINVAL, ibal_mr_get_or_call(waiter, 0, 1 << 23));

#define PAGE(...) ATTR(mr_map, .pages = &page, .count = 1, __VA_ARGS__)
	GIVES(-EINVAL, ibal_mr_map(set, PAGE(.length = SIZE_MAX)));
	GIVES(-EINVAL, ibal_mr_map(set, PAGE(.offset = SIZE_MAX, .length = 2)));
	GIVES(-EINVAL, ibal_mr_demand(pool, PAGE(.length = SIZE_MAX), &pages));

	GIVES(0, ibal_mr_put(set));
	end(waiter);
	end(pool);
}

static void refuse_drop_in(struct fixture *fix)
{
#define DROP_IN(count, pages) \
	ib_mr_pool_init(fix->own.qp, &fix->mrs, count, IB_MR_TYPE_MEM_REG, pages, 0)
	GIVES(-EINVAL, DROP_IN(INT_MAX, 1));
	GIVES(-EINVAL, DROP_IN(1, U32_MAX));
	GIVES(-EINVAL, DROP_IN(1, 1 << 20));
	GIVES(-ENOMEM, DROP_IN(1 << 24, 1));
	GIVES(-ENOMEM, DROP_IN(4000, 1 << 16));
	GIVES(-ENOMEM, DROP_IN(100000, MOST_PAGES));
}

static void refuse_fmrs(struct fixture *fix)
{
#define FMR_POOL(...) ibal_fmr_pool_create(fix->domain, ATTR(fmr_pool, __VA_ARGS__))
	static const u64 pages[MOST_PAGES + 1];
	struct ibal_fmr_pool *pool = FMR_POOL(.min = 1, .cache = true);
	struct ibal_fmr *fmr = ibal_fmr_create(fix->domain, NULL);
	struct ibal_fmr_mapping mapping;

	REFUSED(EINVAL, ibal_fmr_create(fix->domain, ATTR(fmr, .max_pages = U32_MAX)));
	REFUSED(EINVAL, ibal_fmr_create(fix->domain, ATTR(fmr, .max_maps = U32_MAX)));
	REFUSED(EINVAL, ibal_fmr_create(fix->domain,
					ATTR(fmr, .max_pages = MOST_PAGES, .page_size = SZ_1G)));
	REFUSED(EINVAL, FMR_POOL(.size = U32_MAX));
	REFUSED(EINVAL, FMR_POOL(.min = U32_MAX));
	REFUSED(EINVAL, FMR_POOL(.max_age_ms = U32_MAX));
	REFUSED(ENOMEM, FMR_POOL(.min = 1 << 16, .size = 1 << 16, .fmr.max_pages = MOST_PAGES));
	REFUSED(ENOMEM, FMR_POOL(.min = 1 << 16, .size = 1 << 16));

	GIVES(-E2BIG, ibal_fmr_map(fmr, pages, ARRAY_SIZE(pages), 0, &mapping));
	GIVES(-E2BIG, ibal_fmr_pool_map(pool, pages, ARRAY_SIZE(pages), 0, &mapping));
	GIVES(-EINVAL, ibal_fmr_map(fmr, pages, 2, (u64)-PAGE_SIZE, &mapping));
	end(fmr);
	end(pool);
}

/* A region and a cache give the same answer for @bytes that the process has never touched. */
static void refuse_user(struct fixture *fix, size_t bytes, int errno)
{
	struct ibal_cache_attr attr = { .max_bytes = SIZE_MAX };
	struct ibal_cache *cache = ibal_cache_create(fix->domain, &attr);
	struct ibal_cache_owner *owner = ibal_cache_owner_create(cache);
	void __user *start = map_anonymous(bytes, MAP_PRIVATE);
	struct ibal_lease lease;

	GIVES(0, PTR_ERR_OR_ZERO(start));
	REFUSED(errno, ibal_region_user(fix->domain, start, bytes,
					ATTR(region, .access = REMOTE_ACCESS)));
	GIVES(-errno, ibal_lease_get(owner, IBAL_SPACE_USER, (unsigned long)start, bytes,
				     REMOTE_ACCESS, &lease));
	vm_munmap((unsigned long)start, bytes);
	end(owner);
	end(cache);
}

static size_t nearly_all_memory(void)
{
	return (totalram_pages() - 1) * PAGE_SIZE;
}

static void refuse_lasting(struct fixture *fix)
{
	struct ibal_cache *cache = ibal_cache_create(fix->domain, NULL);
	struct ibal_cache_owner *owner = ibal_cache_owner_create(cache);
	struct page *page = ZERO_PAGE(0);
	struct ibal_region_attr cookie = { .cookie = fix, .cookie_len = SIZE_MAX };
	unsigned long start = (unsigned long)fix;
	struct ibal_lease lease;

	REFUSED(EINVAL, ibal_cache_create(fix->domain, ATTR(cache, .max_entries = U32_MAX)));
	REFUSED(ENOMEM, ibal_cache_create(fix->domain, ATTR(cache, .max_entries = 1 << 20)));
	GIVES(-EOVERFLOW, ibal_lease_get(owner, IBAL_SPACE_KERNEL, start, SIZE_MAX, 0, &lease));
	GIVES(-E2BIG, ibal_lease_get(owner, IBAL_SPACE_KERNEL, start, SZ_128M, 0, &lease));
	GIVES(-EOVERFLOW, ibal_cache_flush(cache, IBAL_SPACE_KERNEL, start, SIZE_MAX));

	REFUSED(EOVERFLOW, ibal_region_kernel(fix->domain, fix, SIZE_MAX, NULL));
	REFUSED(E2BIG, ibal_region_kernel(fix->domain, fix, SZ_1T, NULL));
	REFUSED(ERANGE, ibal_region_pages(fix->domain, &page, 1, 0, SZ_1T, NULL));
	REFUSED(EOVERFLOW, ibal_region_pages(fix->domain, &page, 1, SIZE_MAX, SIZE_MAX, NULL));
	REFUSED(ENAMETOOLONG, ibal_region_kernel(fix->domain, fix, 1, &cookie));
	refuse_user(fix, SZ_1T, E2BIG);
	refuse_user(fix, nearly_all_memory(), ENOMEM);
	end(owner);
	end(cache);
}

/* For a machine with less than 512 MiB. */
static int refuse_sizes(void *state, struct bench_thread *thread, u64 count)
{
	refuse_mads(state);
	refuse_fast_reg(state);
	refuse_drop_in(state);
	refuse_fmrs(state);
	refuse_lasting(state);
	return verdict();
}

/* For a machine with more than 1 GiB, beyond which rxe would warn. */
static int refuse_gigabyte(void *state, struct bench_thread *thread, u64 count)
{
	GIVES(true, nearly_all_memory() > SZ_1G + PAGE_SIZE);
	refuse_user(state, SZ_1G + PAGE_SIZE, E2BIG);
	return verdict();
}

/* A set of MRs that reaches over all the memory, and user memory to match. */
static int refuse_mapping(void *state, struct bench_thread *thread, u64 count)
{
	struct fixture *fix = state;
	size_t bytes = nearly_all_memory();
	u32 mrs = DIV_ROUND_UP(bytes, MOST_PAGES * PAGE_SIZE);
	struct ibal_fast_reg_pool *pool = FAST_REG(.min = mrs, .max_pages = MOST_PAGES);
	struct ibal_mr *set = ibal_mr_get_many(pool, 0, mrs);
	void __user *start = map_anonymous(bytes, MAP_PRIVATE);
	struct iov_iter iter;

	iov_iter_ubuf(&iter, ITER_DEST, start, bytes);
	GIVES(-ENOMEM, ibal_mr_map(set, ATTR(mr_map, .iter = &iter, .access = REMOTE_ACCESS)));
	vm_munmap((unsigned long)start, bytes);
	GIVES(0, ibal_mr_put(set));
	end(pool);
	return verdict();
}

static void __user *fill_most_memory(unsigned long sharing, size_t *bytes)
{
	u8 __user *start;

	*bytes = si_mem_available() * 3 / 5 * PAGE_SIZE;
	start = map_anonymous(*bytes, sharing);
	for (size_t at = 0; at < *bytes; at += PAGE_SIZE)
		GIVES(0, put_user(1, start + at));
	return start;
}

/* What the process has in memory counts for a region, but only if the region is of that. */
static int refuse_absent(void *state, struct bench_thread *thread, u64 count)
{
	struct ibal_region_attr attr = { .access = REMOTE_ACCESS };
	struct fixture *fix = state;
	size_t bytes;
	void __user *start = fill_most_memory(MAP_PRIVATE, &bytes);

	end(ibal_region_user(fix->domain, start, bytes, &attr));
	refuse_user(fix, bytes, ENOMEM);
	vm_munmap((unsigned long)start, bytes);
	return verdict();
}

static struct file *file_at(void __user *address)
{
	guard(mmap_read_lock)(current->mm);
	return find_vma(current->mm, (unsigned long)address)->vm_file;
}

/* Pages that only the file has are there too, as for a process that joins shared memory. */
static int accept_shared(void *state, struct bench_thread *thread, u64 count)
{
	struct ibal_region_attr attr = { .access = REMOTE_ACCESS };
	struct fixture *fix = state;
	size_t bytes;
	void __user *start = fill_most_memory(MAP_SHARED, &bytes);

	unmap_mapping_range(file_at(start)->f_mapping, 0, 0, false);
	end(ibal_region_user(fix->domain, start, bytes, &attr));
	vm_munmap((unsigned long)start, bytes);
	return verdict();
}

const struct bench_loop refusal_loops[] = {
	{ "refuse/sizes", sizeof(struct fixture), fix_make, refuse_sizes, fix_free },
	{ "refuse/gigabyte", sizeof(struct fixture), fix_make, refuse_gigabyte, fix_free },
	{ "refuse/mapping", sizeof(struct fixture), fix_make, refuse_mapping, fix_free },
	{ "refuse/absent", sizeof(struct fixture), fix_make, refuse_absent, fix_free },
	{ "accept/shared", sizeof(struct fixture), fix_make, accept_shared, fix_free },
	{}
};
