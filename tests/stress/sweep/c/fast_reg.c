// SPDX-License-Identifier: GPL-2.0
/* Stories of fast-registration pools. */

#include "fixture.h"

#define MR_PAGES	2
/* What the fixture's memory takes if no two of its pages are neighbours for the device. */
#define SET_MRS		FIX_PAGES

static struct ibal_fast_reg_pool *new_pool(u32 min, u32 max, u32 flags)
{
	struct ibal_fast_reg_attr attr = { min, max, MR_PAGES, .flags = flags };

	return keep(ibal_fast_reg_pool_create(fix.domain, &attr));
}

static struct ibal_mr *get(struct ibal_fast_reg_pool *pool, u32 count)
{
	return ibal_mr_get_wait(pool, 0, count, NULL, TIME_LIMIT_MS);
}

static void fast_reg_pools(void)
{
	struct ibal_fast_reg_attr attr = {
		.min = 1, .max = 4, .max_pages = 4, .size_classes = { 1 },
	};
	struct ibal_fast_reg_pool *pool, *reserve;
	struct ibal_fast_reg_info info = {};

	pool = MADE("memory alloc_mr", ibal_fast_reg_pool_create(fix.domain, &attr));
	reserve = MADE("memory alloc_mr", ibal_fast_reg_reserve(pool, 2));
	SWEPT("none", ibal_fast_reg_pool_query(pool, &info));
	ENSURE(info.allocated >= 2 && !info.out);
	ENSURE(!ibal_mr_put(SWEPT("none", ibal_mr_get_many(reserve, 0, 2))));
	ENSURE(!ibal_mr_put(SWEPT("none", ibal_mr_get(reserve, 0))));
	/* No failure has cost the pool any of its room. */
	ENSURE(!ibal_destroy(reserve) && !ibal_mr_put(get(pool, attr.max)));
}

static struct ibal_mr *granted;

static void on_available(void *context, struct ibal_mr *set)
{
	granted = set;
	complete(&fix.called);
}

static struct ibal_mr *get_by_call(struct ibal_mr_waiter *waiter, u32 count)
{
	return ibal_mr_get_or_call(waiter, 0, count) ?:
	       was_called() ? granted : ERR_PTR(-ETIMEDOUT);
}

/* Each get takes more than the pool has, and so waits for its growth. */
static void fast_reg_growth(void)
{
	struct ibal_fast_reg_pool *pool = new_pool(1, 2, 0), *other = new_pool(1, 2, 0);
	struct ibal_mr_waiter *waiter;

	ENSURE(!ibal_mr_put(SWEPT_AS("ibal_mr_get_wait", "background alloc_mr", get(pool, 2))));
	waiter = MADE("memory", ibal_mr_waiter_create(other, on_available, NULL));
	ENSURE(!ibal_mr_put(SWEPT_AS("ibal_mr_get_or_call", "background alloc_mr",
				     get_by_call(waiter, 2))));
}

/* Posts the @count requests in @wrs. After a refusal the set is revoked, and so is NULL. */
static int post(struct ibal_mr **set, union ibal_wr *wrs, int count)
{
	const struct ib_send_wr *bad;
	int err;

	wrs[count - 1].wr.wr_cqe = &fix.lent.last;
	wrs[count - 1].wr.send_flags |= IB_SEND_SIGNALED;
	err = ib_post_send(fix.lent.qp, &wrs[0].wr, &bad);
	if (!err) {
		wait_for_completion(&fix.lent.done);
		return ENSURE(!fix.lent.status) ? 0 : -EIO;
	}
	ENSURE(ibal_mr_post_failed(*set, bad) >= 0 && !ibal_mr_revoke(*set));
	*set = NULL;
	return err;
}

static struct ibal_mr_desc expose(struct ibal_mr *set, struct ibal_queue *queue)
{
	struct ibal_mr_desc desc = {};
	union ibal_wr wrs[2 * SET_MRS];
	int count = SWEPT("none", ibal_mr_register(set, queue, wrs, ARRAY_SIZE(wrs), NULL));

	if (ENSURE(count > 0 && !post(&set, wrs, count))) {
		SWEPT("none", ibal_mr_registered(set));
		SWEPT("none", ibal_mr_describe(set, &desc));
		ENSURE(key_works(desc.address, desc.rkey, desc.length));
	}
	return desc;
}

/* The completion that post() has waited for, if that was of invalidations. */
static struct ib_wc invalidated(void)
{
	return (struct ib_wc){
		.wr_cqe = &fix.lent.last, .opcode = IB_WC_LOCAL_INV, .qp = fix.lent.qp,
	};
}

static void invalidate(struct ibal_mr *set)
{
	struct ib_wc success = invalidated();
	union ibal_wr wrs[SET_MRS];
	int count = ibal_mr_next(set) ?
		SWEPT("none", ibal_mr_invalidate_chain(set, wrs, SET_MRS, &fix.lent.last, NULL)) :
		SWEPT("none", ibal_mr_invalidate(set, wrs, SET_MRS, &fix.lent.last));

	ENSURE(!count || (count > 0 && !post(&set, wrs, count)));
	SWEPT("none", ibal_mr_complete(set, &success));
}

static struct ibal_mr_map_attr all_pages(void)
{
	return (struct ibal_mr_map_attr){
		.pages = fix.pages, .count = FIX_PAGES, .access = ALL_RIGHTS,
	};
}

static void fast_reg_pages(void)
{
	struct ibal_fast_reg_pool *pool = new_pool(SET_MRS, SET_MRS, 0);
	struct ibal_mr_map_attr attr = all_pages();
	struct ibal_mr *set = get(pool, SET_MRS);
	struct ibal_mr_desc desc;
	u32 pages;

	ENSURE(SWEPT("none", ibal_mr_demand(pool, &attr, &pages)) == 2);
	ENSURE(SWEPT("map_mr dma_map", ibal_mr_map(set, &attr)) == FIX_BYTES);
	desc = expose(set, fix_queue());
	invalidate(set);
	ENSURE(key_is_dead(desc.address, desc.rkey));
	SWEPT("none", ibal_mr_put(set));
}

static void fast_reg_user(void)
{
	struct ibal_mr *set = get(new_pool(SET_MRS, SET_MRS, 0), SET_MRS);
	struct iov_iter iter;
	struct ibal_mr_map_attr attr = { .iter = &iter, .access = ALL_RIGHTS };

	iov_iter_ubuf(&iter, ITER_DEST, fix_user(), FIX_BYTES);
	ENSURE(SWEPT("memory map_mr dma_map", ibal_mr_map(set, &attr)) == FIX_BYTES);
	expose(set, fix_queue());
	/* The pins go with the keys, while the set is still ours. */
	SWEPT("dereg_mr", ibal_destroy(fix.domain));
	SWEPT("none", ibal_mr_put(set));
}

static struct ibal_mr *mapped_set(struct ibal_fast_reg_pool *pool)
{
	struct ibal_mr_map_attr attr = all_pages();
	struct ibal_mr *set = get(pool, SET_MRS);

	ENSURE(ibal_mr_map(set, &attr) == FIX_BYTES);
	return set;
}

/* A revocation may stop the queue, so each try has a new one. */
static void fast_reg_posts(void)
{
	struct ibal_fast_reg_pool *pool = new_pool(SET_MRS, SET_MRS, 0);
	struct ibal_queue *queue = NULL;
	union ibal_wr wrs[2 * SET_MRS];
	struct ibal_mr_desc desc = {};
	struct ib_wc success;
	struct ibal_mr *set;
	int count, err;

	do {
		if (queue)
			ENSURE(!ibal_destroy(queue) && key_is_dead(desc.address, desc.rkey));
		loopback_free(&fix.lent);
		queue = fix_queue();
		set = mapped_set(pool);
		ENSURE(!ibal_mr_describe(set, &desc));
		sweep_begin("ibal_mr_post_failed", "send_wr");
		count = ibal_mr_register(set, queue, wrs, ARRAY_SIZE(wrs), NULL);
		err = count > 0 ? post(&set, wrs, count) : -EINVAL;
		count = err ?: ibal_mr_invalidate(set, wrs, SET_MRS, &fix.lent.last);
		err = count > 0 ? post(&set, wrs, count) : count;
	} while (sweep_end(err));
	success = invalidated();
	ENSURE(!ibal_mr_complete(set, &success) && !ibal_mr_put(set));
}

static int revoked;

static void on_revoked(void *context, int err)
{
	revoked = err;
	complete(&fix.called);
}

/* Returns how the revocation ended, once the pool is whole again. */
static int replaced(struct ibal_fast_reg_pool *pool, int err)
{
	ENSURE(!ibal_mr_put(get(pool, SET_MRS)));
	return err;
}

static void fast_reg_revoke(void)
{
	struct ibal_fast_reg_pool *pool = new_pool(SET_MRS, SET_MRS, 0);
	struct ibal_queue *queue = fix_queue();
	struct ibal_mr *set = mapped_set(pool);
	struct ibal_mr_desc desc = expose(set, queue);

	if (SWEPT_AS("ibal_mr_revoke", "dereg_mr alloc_mr background",
		     replaced(pool, ibal_mr_revoke(set))))
		return;
	ENSURE(key_is_dead(desc.address, desc.rkey));
	set = mapped_set(pool);
	desc = expose(set, queue);
	if (!SWEPT_AS("ibal_mr_revoke_async", "dereg_mr alloc_mr background",
		      ibal_mr_revoke_async(set, on_revoked, NULL) ?:
		      was_called() ? replaced(pool, revoked) : -ETIMEDOUT))
		ENSURE(key_is_dead(desc.address, desc.rkey));
}

static void fast_reg_peer(void)
{
	struct ibal_mr_map_attr attr = { .pages = fix.pages, .count = 1, .access = ALL_RIGHTS };
	struct ibal_mr *set = get(new_pool(1, 1, 0), 1);
	struct ib_send_wr kill = { .opcode = IB_WR_LOCAL_INV };
	struct ibal_queue *queue = fix_queue();

	ENSURE(ibal_mr_map(set, &attr) == PAGE_SIZE);
	/* This stands in for the peer's message. */
	kill.ex.invalidate_rkey = expose(set, queue).rkey;
	ENSURE(!loopback_run(&fix.lent, &kill, &kill));
	SWEPT("none", ibal_mr_remote_invalidated(set, queue, kill.ex.invalidate_rkey));
	ENSURE(!ibal_mr_put(set));
}

static void fast_reg_integrity(void)
{
	struct ibal_fast_reg_attr sizing = { 1, 1, MR_PAGES, .flags = IBAL_FAST_REG_INTEGRITY };
	struct ib_sig_attrs checks = {};
	struct scatterlist data;
	struct ibal_mr_integrity_attr attr = {
		.data = &data, .data_count = 1, .sig_attrs = &checks, .access = ALL_RIGHTS,
	};
	struct ibal_mr *mr;
	struct ib_mr_status status;

	mr = get(MADE("memory alloc_mr", ibal_fast_reg_pool_create(fix.domain, &sizing)), 1);
	sg_init_one(&data, fix.memory, PAGE_SIZE);
	sg_dma_address(&data) = fix_addresses()[0];
	sg_dma_len(&data) = PAGE_SIZE;
	SWEPT("map_mr check_mr", ibal_mr_map_integrity(mr, &attr));
	expose(mr, fix_queue());
	invalidate(mr);
	SWEPT("check_mr", ibal_mr_integrity_status(mr, &status));
	ENSURE(!ibal_mr_put(mr));
}

const struct story fast_reg_stories[] = {
	STORY(fast_reg_pools, "mock_iommu"),
	STORY(fast_reg_growth, "mock_iommu"),
	STORY(fast_reg_pages, BOTH_MOCKS),
	STORY(fast_reg_user, BOTH_MOCKS),
	STORY(fast_reg_posts, "mock_iommu"),
	STORY(fast_reg_revoke, "mock_iommu"),
	STORY(fast_reg_peer, "mock_iommu"),
	STORY(fast_reg_integrity, "mock_iommu"),
	{}
};
