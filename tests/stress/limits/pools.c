// SPDX-License-Identifier: GPL-2.0
/* Each kind of pool behind the same three calls. */

#include <linux/vmalloc.h>
#include <rdma/ibal_mr_pool.h>

#include "limits.h"

/* get_entries() decides whether a pool that takes longer has stopped growing. */
#define GROWTH_MS	2000
/* Between the starts of two cached ranges. */
#define STRIDE		64

static int mad_create(struct subject *subject)
{
	struct ibal_mad_pool_attr attr = { .min = subject->min, .max = subject->max };
	int error;

	error = bench_keep(subject->pool, ibal_mad_pool_create(subject->fix.env->client, &attr));
	for (int key = 0; !error && key < MAD_KEYS; key++)
		error = bench_keep(subject->users[key],
				   ibal_pool_key_create(subject->pool, subject->fix.domain));
	return error;
}

static int mad_get(struct subject *subject, u32 index, union entry *entry)
{
	return bench_keep(entry->mad,
			  ibal_mad_get_wait(subject->users[index % MAD_KEYS], GROWTH_MS));
}

static int mad_put(struct subject *subject, union entry *entry)
{
	ibal_mad_put(entry->mad);
	return 0;
}

const struct pool_type mad_type = { mad_create, mad_get, mad_put, KEEPS_MIN };

static int fast_reg_create(struct subject *subject)
{
	struct ibal_fast_reg_attr attr = {
		.min = subject->min,
		.max = subject->max,
		.max_pages = subject->pages,
	};

	return bench_keep(subject->pool, ibal_fast_reg_pool_create(subject->fix.domain, &attr));
}

static int fast_reg_get(struct subject *subject, u32 index, union entry *entry)
{
	return bench_keep(entry->set, ibal_mr_get_wait(subject->pool, 0, 1, NULL, GROWTH_MS));
}

static int fast_reg_put(struct subject *subject, union entry *entry)
{
	return ibal_mr_put(entry->set);
}

const struct pool_type fast_reg_type = { fast_reg_create, fast_reg_get, fast_reg_put, KEEPS_MIN };

static int mr_pool_create(struct subject *subject)
{
	return ib_mr_pool_init(subject->fix.own.qp, &subject->fix.mrs, subject->max,
			       IB_MR_TYPE_MEM_REG, subject->pages, 0);
}

static int mr_pool_get(struct subject *subject, u32 index, union entry *entry)
{
	entry->mr = ib_mr_pool_get(subject->fix.own.qp, &subject->fix.mrs);
	return entry->mr ? 0 : -EAGAIN;
}

static int mr_pool_put(struct subject *subject, union entry *entry)
{
	ib_mr_pool_put(subject->fix.own.qp, &subject->fix.mrs, entry->mr);
	return 0;
}

const struct pool_type mr_pool_type = { mr_pool_create, mr_pool_get, mr_pool_put, KEEPS_ALL };

static int fmr_create(struct subject *subject)
{
	struct ibal_fmr_pool_attr attr = {
		.fmr = { .max_pages = subject->pages, .access = REMOTE_ACCESS },
		.size = subject->max,
		.min = subject->min,
		.cache = true,
	};

	/* With virtual DMA, a page's address is its DMA address. */
	if (!ib_uses_virt_dma(subject->fix.pd->device))
		return -EOPNOTSUPP;
	subject->buffer = kzalloc(PAGE_SIZE, GFP_KERNEL);
	if (!subject->buffer)
		return -ENOMEM;
	return bench_keep(subject->pool, ibal_fmr_pool_create(subject->fix.domain, &attr));
}

static int fmr_get(struct subject *subject, u32 index, union entry *entry)
{
	u64 page = (uintptr_t)subject->buffer;

	return ibal_fmr_pool_map(subject->pool, &page, 1, (u64)index << PAGE_SHIFT,
				 &entry->mapping);
}

/* The last release pays for all the keys that are left, and not whoever comes next. */
static int fmr_put(struct subject *subject, union entry *entry)
{
	return ibal_fmr_pool_release(subject->pool, &entry->mapping) ?:
	       subject->held ? 0 : ibal_fmr_pool_flush(subject->pool);
}

const struct pool_type fmr_type = { fmr_create, fmr_get, fmr_put, KEEPS_MIN };

static size_t cached_bytes(struct subject *subject)
{
	return (size_t)subject->max * STRIDE + subject->pages * PAGE_SIZE;
}

static int cache_create(struct subject *subject)
{
	struct ibal_cache_attr attr = { .max_entries = subject->max, .max_bytes = SIZE_MAX };

	return bench_keep(subject->pool, ibal_cache_create(subject->fix.domain, &attr)) ?:
	       bench_keep(subject->users[0], ibal_cache_owner_create(subject->pool));
}

static int kernel_cache_create(struct subject *subject)
{
	subject->buffer = vzalloc(cached_bytes(subject));
	subject->start = (unsigned long)subject->buffer;
	return subject->buffer ? cache_create(subject) : -ENOMEM;
}

/* The memory goes with the process. Were it private, each fork would make the entries stale. */
static int user_cache_create(struct subject *subject)
{
	subject->start = (unsigned long)map_anonymous(cached_bytes(subject), MAP_SHARED);
	return IS_ERR_VALUE(subject->start) ? subject->start : cache_create(subject);
}

/* The ranges overlap, but entries with remote rights serve only their own. */
static int cache_get(struct subject *subject, u32 index, union entry *entry)
{
	return ibal_lease_get(subject->users[0],
			      subject->buffer ? IBAL_SPACE_KERNEL : IBAL_SPACE_USER,
			      subject->start + index * STRIDE, (subject->pages - 1) * PAGE_SIZE + 1,
			      REMOTE_ACCESS, &entry->lease);
}

static int cache_put(struct subject *subject, union entry *entry)
{
	return ibal_lease_release(subject->users[0], &entry->lease);
}

const struct pool_type kernel_cache_type = { kernel_cache_create, cache_get, cache_put };
const struct pool_type user_cache_type = { user_cache_create, cache_get, cache_put };
