/* SPDX-License-Identifier: GPL-2.0 */
/* Fast-registration pools: creating them, and getting and putting their MRs. */

#ifndef _RDMA_IBAL_FAST_REG_H
#define _RDMA_IBAL_FAST_REG_H

#include <rdma/ibal_core.h>

struct ibal_fast_reg_pool;
struct ibal_mr;
struct ibal_mr_waiter;

/**
 * enum ibal_fast_reg_flags - the options of a pool
 * @IBAL_FAST_REG_SG_GAPS: use IB_MR_TYPE_SG_GAPS MRs, if the device supports them.
 *	They can map fragments with gaps between them, but are slower.
 * @IBAL_FAST_REG_NUMA_NODE: &ibal_fast_reg_attr.numa_node is valid
 * @IBAL_FAST_REG_INTEGRITY: use integrity MRs, which ibal_mr_map_integrity() maps.
 *	The QPs that register them need %IB_QP_CREATE_INTEGRITY_EN.
 * @IBAL_FAST_REG_UNSAFE_LAZY_REMOTE: defer the invalidation of a key with remote
 *	access to its MR's next registration, as ibal does for other keys. This is
 *	unsafe: until then, a peer can access memory that has returned to its owner.
 *	Such a pool refuses to map user memory.
 * @IBAL_FAST_REG_DMA_MAPPED: every mapping has %IBAL_MR_DMA_MAPPED, or fails with
 *	-EINVAL. The MRs then need no scatterlists of their own, which are most of their
 *	memory. ibal does not validate such a list, so as for ib_map_mr_sg(), none of
 *	its entries may be empty.
 */
enum ibal_fast_reg_flags {
	IBAL_FAST_REG_SG_GAPS = 1 << 0,
	IBAL_FAST_REG_NUMA_NODE = 1 << 1,
	IBAL_FAST_REG_INTEGRITY = 1 << 2,
	IBAL_FAST_REG_UNSAFE_LAZY_REMOTE = 1 << 3,
	IBAL_FAST_REG_DMA_MAPPED = 1 << 4,
};

/**
 * struct ibal_fast_reg_attr - the attributes of a pool; zero selects a default
 * @min: the number of MRs of the largest size class that the pool keeps even under
 *	memory pressure. The default is 16, or @max if that is less.
 * @max: the limit on the number of MRs, of all size classes together. Reserves are
 *	extra. The default is 1,024, or @min if that is more. It is capped at 2^24.
 * @max_pages: the number of pages in an MR of the largest size class. The default
 *	is 256. If the device's limit is lower, the pool uses that.
 * @size_classes: the number of pages in an MR of each smaller size class, in any
 *	order. These keep small I/Os from tying up large MRs.
 * @page_size: the size of an MR's pages. The default, PAGE_SIZE, also works on a
 *	device with only smaller ones. A large contiguous range gets larger
 *	pages on a device that honours them, unless it has %IBAL_MR_ADDRESS.
 * @flags: &enum ibal_fast_reg_flags
 * @numa_node: with %IBAL_FAST_REG_NUMA_NODE, the node for the MRs' scatterlists.
 *	Without that flag, they are allocated on the device's node.
 */
struct ibal_fast_reg_attr {
	u32 min;
	u32 max;
	u32 max_pages;
	u32 size_classes[3];
	u32 page_size;
	u32 flags;
	int numa_node;
};

/**
 * ibal_fast_reg_pool_create() - create a pool of MRs for the queues of a domain
 * @domain: a handle, borrowed
 * @attr: the attributes, which are copied; or NULL for the defaults
 *
 * After its last handle is put, the pool lives until all its MRs are back.
 * ibal_destroy() revokes the MRs that are out, and stops the queues on which they
 * have work requests.
 *
 * Context: Sleeps.
 * Return: A handle, or the ERR_PTR() of -EINVAL, -ENOMEM, -ENODEV, or
 * -EOPNOTSUPP if the device has no MRs of the kind asked for.
 */
struct ibal_fast_reg_pool *ibal_fast_reg_pool_create(struct ibal_domain *domain,
						     const struct ibal_fast_reg_attr *attr);

/**
 * struct ibal_fast_reg_info - a pool's effective attributes, and its current size
 * @max_pages: the number of pages in an MR of the largest size class
 * @page_size: the size of an MR's pages, in bytes
 * @allocated: the number of MRs that exist
 * @out: how many of those are out of the pool
 * @slots_per_mr: the most send-queue slots that ibal's work requests for one MR
 *	take in one I/O
 * @remote_slots_per_mr: the same, if all the pool's mappings have remote access
 * @sg_gaps: one MR can map fragments with gaps between them
 */
struct ibal_fast_reg_info {
	u32 max_pages;
	u32 page_size;
	u32 allocated;
	u32 out;
	u32 slots_per_mr;
	u32 remote_slots_per_mr;
	bool sg_gaps;
};

/**
 * ibal_fast_reg_pool_query() - read a pool's attributes, after the device's limits
 * @pool: a handle, borrowed
 * @info: receives the attributes
 *
 * Context: Any context.
 * Return: 0 or -EINVAL.
 */
int ibal_fast_reg_pool_query(struct ibal_fast_reg_pool *pool, struct ibal_fast_reg_info *info);

/**
 * ibal_fast_reg_reserve() - reserve MRs of the largest size class, typically for one queue
 * @pool: a handle, borrowed. It must not be a reserve itself.
 * @count: the number of MRs. They are in addition to the pool's &ibal_fast_reg_attr.max.
 *
 * Use the reserve like a pool. It gives out its own MRs first, and then borrows
 * from @pool. Nobody else can get its MRs.
 *
 * The reserve holds a reference to @pool, and is torn down with it. ibal_destroy()
 * on the reserve revokes its own MRs, but not those that it has borrowed.
 *
 * Context: Sleeps.
 * Return: A handle, or the ERR_PTR() of -EINVAL if @count is 0 or above 2^24,
 * -ENOMEM or -ENODEV.
 */
struct ibal_fast_reg_pool *ibal_fast_reg_reserve(struct ibal_fast_reg_pool *pool, u32 count);

/**
 * ibal_mr_get() - get a set of one MR, without waiting
 * @pool: a handle, borrowed
 * @pages: the number of pages that the MR must hold, or 0 for the largest size class
 *
 * An empty pool grows in the background, up to its limit.
 *
 * Context: Any context.
 * Return: An idle set, or the ERR_PTR() of -EAGAIN if the pool is empty or it is
 * the waiters' turn, -E2BIG if no size class holds @pages, -ENODEV or -EINVAL.
 */
struct ibal_mr *ibal_mr_get(struct ibal_fast_reg_pool *pool, u32 pages);

/**
 * ibal_mr_get_many() - get a set of several MRs, all or none, without waiting
 * @pool: a handle, borrowed
 * @pages: the number of pages that each MR must hold, or 0 for the largest size class
 * @count: the number of MRs
 *
 * Context: Any context.
 * Return: As for ibal_mr_get(). -EINVAL also means that the pool can never supply
 * @count MRs.
 */
struct ibal_mr *ibal_mr_get_many(struct ibal_fast_reg_pool *pool, u32 pages, u32 count);

/**
 * ibal_mr_get_wait() - get a set of MRs, sleeping until they are available
 * @pool: a handle, borrowed
 * @pages: the number of pages that each MR must hold, or 0 for the largest size class
 * @count: the number of MRs
 * @queue: NULL, or a handle, borrowed, of a queue in the pool's domain. The wait
 *	ends if that queue is torn down.
 * @timeout_ms: the longest wait, or 0 for no limit
 *
 * Waiters are served in order.
 *
 * Context: Sleeps, killably.
 * Return: As for ibal_mr_get_many(), but never -EAGAIN. Instead, the ERR_PTR() of
 * -ETIMEDOUT, -EINTR on a fatal signal, or -ECONNABORTED if @queue is torn down.
 */
struct ibal_mr *ibal_mr_get_wait(struct ibal_fast_reg_pool *pool, u32 pages, u32 count,
				 struct ibal_queue *queue, unsigned int timeout_ms);

/**
 * ibal_mr_waiter_create() - create a waiter, for a caller that cannot sleep to get MRs
 * @pool: a handle, borrowed
 * @available: the callback
 * @context: passed to @available
 *
 * @available is called exactly once for each ibal_mr_get_or_call() that returned
 * NULL. It gets the set, which the ULP then owns, or ERR_PTR(-ENODEV) if the waiter
 * or the pool is torn down first. It may sleep, and may call ibal_mr_get_or_call()
 * again.
 *
 * It runs in one of the client's callback threads or, with -ENODEV, in the
 * teardown. Calls for one waiter do not overlap, but calls for different waiters may.
 *
 * Context: Sleeps.
 * Return: A handle, or the ERR_PTR() of -EINVAL, -ENOMEM or -ENODEV.
 */
struct ibal_mr_waiter *ibal_mr_waiter_create(struct ibal_fast_reg_pool *pool,
					     void (*available)(void *context, struct ibal_mr *set),
					     void *context);

/**
 * ibal_mr_get_or_call() - get a set of MRs at once, or else through the waiter's callback
 * @waiter: a handle, borrowed
 * @pages: the number of pages that each MR must hold, or 0 for the largest size class
 * @count: the number of MRs
 *
 * Context: Any context.
 * Return: An idle set. NULL if the callback will get the set, which may happen
 * before this returns. Or the ERR_PTR() of -EBUSY if an earlier request of @waiter
 * is still waiting, -E2BIG, -ENODEV or -EINVAL.
 */
struct ibal_mr *ibal_mr_get_or_call(struct ibal_mr_waiter *waiter, u32 pages, u32 count);

/**
 * ibal_mr_put() - return a set to its pool
 * @set: the set, which the caller gives up. It must be idle, mapped, or revoked by
 *	the teardown of its queue or pool. NULL and an ERR_PTR() are ignored.
 *
 * A set that is mapped but not bound to a queue is unmapped first.
 *
 * Context: Any context.
 * Return: 0. -EIO if the device refused to destroy a revoked MR: the set is put,
 * but its memory must never be used again. -EBUSY if the set is bound to a queue,
 * or -EINVAL; the caller then still owns the set.
 */
int ibal_mr_put(struct ibal_mr *set);

#endif /* _RDMA_IBAL_FAST_REG_H */
