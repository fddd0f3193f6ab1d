// SPDX-License-Identifier: GPL-2.0
/* Releases that kill a key, with and without a callback, and the peer's try of that key. */

#include "soak.h"

/* A call with a callback, for a thread to wait for. */
struct call {
	struct completion done;
	int err;
};

/* A mapping that any context starts, and that its callbacks release. */
struct async_mapping {
	struct fixture *fix;
	struct ibal_fmr_mapping mapping;
	enum soak_context started_in;
};

static void call_done(void *context, int err)
{
	struct call *call = context;

	call->err = err;
	complete(&call->done);
}

/* Calls @function with interrupts off, and gives its error or else its callback's result. */
#define call_async(function, ...) ({						\
	struct call call = { COMPLETION_INITIALIZER_ONSTACK(call.done) };	\
	int result;								\
										\
	scoped_guard(interrupts_off)						\
		result = function(__VA_ARGS__, call_done, &call);		\
	if (!result) {								\
		wait_for_completion(&call.done);				\
		result = call.err;						\
	}									\
	result;									\
})

/* A new MR can have a dead one's key, so each mapping has an address of its own. */
static u64 next_iova(struct fixture *fix)
{
	return SZ_4G + (u64)atomic_inc_return(&fix->mappings) * 2 * PAGE_SIZE;
}

/* A refusal ends a QP, so the peer has a new one. Returns whether the key was refused. */
static bool is_refused(struct lane *lane, u64 address, u32 rkey)
{
	struct fixture *fix = lane->fix;
	struct ib_sge sge = { (uintptr_t)lane->probe.flat, 1, fix->local_dma_lkey };
	int status;

	/* This keeps the PD. */
	if (!lane_ok(lane, ibal_queue_enter(lane->queue)))
		return false;
	status = peer_rdma(NULL, fix->pd, IB_WR_RDMA_READ, sge, address, rkey);
	ibal_queue_leave(lane->queue);
	return ok(fix, status) && holds(status == IB_WC_REM_ACCESS_ERR);
}

static void fmr_transfer_async(struct lane *lane)
{
	struct fixture *fix = lane->fix;
	struct ibal_fmr_mapping mapping;
	u64 pages[2], iova = next_iova(fix);
	bool transferred;

	prepare_page_list(lane, pages);
	if (!ok(fix, call_async(ibal_fmr_map_async, lane->fmr, pages, 2, iova, &mapping)))
		return;
	transferred = lane_transfer(lane, iova + lane->probe.offset, mapping.rkey);
	if (ok(fix, call_async(ibal_fmr_unmap_async, lane->fmr)) && transferred &&
	    is_refused(lane, iova, mapping.rkey))
		count(FMR_UNMAPPED_ASYNC);
}

static void fmr_pool_release(struct lane *lane, bool async)
{
	struct fixture *fix = lane->fix;
	struct ibal_fmr_pool *pool = fix->default_fmrs;
	u64 pages[2], iova = next_iova(fix);
	struct ibal_fmr_mapping mapping;
	bool transferred;
	u32 rkey;
	int err;

	prepare_page_list(lane, pages);
	err = async ? call_async(ibal_fmr_pool_map_async, pool, pages, 2, iova, &mapping) :
		      ibal_fmr_pool_map(pool, pages, 2, iova, &mapping);
	if (err == -EAGAIN || !ok(fix, err))
		return;
	rkey = mapping.rkey;
	transferred = lane_transfer(lane, iova + lane->probe.offset, rkey);
	err = async ? call_async(ibal_fmr_pool_release_async, pool, &mapping) :
		      ibal_fmr_pool_release(pool, &mapping);
	if (holds(!err) && transferred && is_refused(lane, iova, rkey))
		count(async ? FMR_RELEASED_ASYNC : FMR_RELEASED);
}

static void lease_release(struct lane *lane, bool async)
{
	unsigned long start = (unsigned long)lane->probe.memory;
	struct ibal_extent extent;
	struct ibal_lease lease;
	bool transferred;
	int err;

	probe_prepare(&lane->probe, &lane->random, false);
	if (!ok(lane->fix, ibal_lease_get(lane->owner, IBAL_SPACE_KERNEL, start, 2 * PAGE_SIZE,
					  ALL_RIGHTS, &lease)))
		return;
	extent = lease.extent;
	transferred = lane_transfer(lane, extent.iova + lane->probe.offset, extent.rkey);
	err = async ? call_async(ibal_lease_release_async, lane->owner, &lease) :
		      ibal_lease_release(lane->owner, &lease);
	if (holds(!err) && transferred && is_refused(lane, extent.iova, extent.rkey))
		count(async ? LEASE_RELEASED_ASYNC : LEASE_RELEASED);
}

/* The kinds take turns, so that a short run has them all. */
void release_and_try_key(struct lane *lane)
{
	u32 turn = (u32)atomic_fetch_inc(&soak_tally.releases) % 5;

	if (turn < 2)
		fmr_pool_release(lane, turn % 2);
	else if (turn < 4)
		lease_release(lane, turn % 2);
	else
		fmr_transfer_async(lane);
}

static void end_mapping(struct async_mapping *async)
{
	atomic_dec(&async->fix->async_mappings);
	kfree(async);
}

static void released(void *context, int err)
{
	struct async_mapping *async = context;

	if (holds(!err))
		count_in(FMR_HELD, async->started_in);
	end_mapping(async);
}

static void mapped(void *context, int err)
{
	struct async_mapping *async = context;
	struct ibal_fmr_pool *pool = async->fix->default_fmrs;

	if (!ok(async->fix, err) ||
	    !holds(!ibal_fmr_pool_release_async(pool, &async->mapping, released, async)))
		end_mapping(async);
}

void fmr_hold(struct fixture *fix)
{
	struct async_mapping *async = kzalloc_obj(*async, GFP_ATOMIC | __GFP_NOWARN);
	u64 page = (uintptr_t)fix->flats;
	int err;

	if (!async)
		return;
	async->fix = fix;
	async->started_in = this_context();
	atomic_inc(&fix->async_mappings);
	err = ibal_fmr_pool_map_async(fix->default_fmrs, &page, 1, next_iova(fix), &async->mapping,
				      mapped, async);
	if (err == -EAGAIN || err == -ENOMEM || !ok(fix, err))
		end_mapping(async);
}
