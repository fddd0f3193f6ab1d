/* SPDX-License-Identifier: GPL-2.0 */
/* Fast-registration pools. */

#ifndef _RDMA_IBAL_FAST_REG_H
#define _RDMA_IBAL_FAST_REG_H

#include <rdma/ibal_core.h>

struct ibal_fast_reg_pool;
struct ibal_mr;
struct ibal_mr_waiter;

/**
 * enum ibal_fast_reg_flags - the options of a pool
 * @IBAL_FAST_REG_SG_GAPS: use MRs that can cover fragments with gaps between
 *	them, if the device has those. They are slower.
 * @IBAL_FAST_REG_NUMA_NODE: &ibal_fast_reg_attr.numa_node is set
 * @IBAL_FAST_REG_INTEGRITY: the MRs are integrity MRs, for ibal_mr_map_integrity(). Their
 *	QPs need %IB_QP_CREATE_INTEGRITY_EN.
 * @IBAL_FAST_REG_UNSAFE_LAZY_REMOTE: defer the invalidation of keys with remote
 *	rights to their MR's next registration, as for local ones. This is unsafe:
 *	until then a peer can reach memory that went back to its owner. Such a
 *	pool maps no user memory.
 */
enum ibal_fast_reg_flags {
	IBAL_FAST_REG_SG_GAPS = 1 << 0,
	IBAL_FAST_REG_NUMA_NODE = 1 << 1,
	IBAL_FAST_REG_INTEGRITY = 1 << 2,
	IBAL_FAST_REG_UNSAFE_LAZY_REMOTE = 1 << 3,
};

/**
 * struct ibal_fast_reg_attr - the attributes of a pool
 * @min: the MRs of the largest class that the pool always has, whatever the
 *	memory pressure; by default 16, or @max if that is less
 * @max: the most MRs of all classes together; by default 1,024, or @min if that
 *	is more
 * @max_pages: the pages in an MR of the largest class; by default 256. The
 *	device may allow fewer.
 * @size_classes: the pages in the MRs of smaller classes, in any order, so that
 *	small I/O does not hold large MRs
 * @page_size: the size of an MR's pages; by default PAGE_SIZE, or the next
 *	smaller one that the device has
 * @flags: &enum ibal_fast_reg_flags
 * @numa_node: where the page lists go; without its flag, on the device's node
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
 * ibal_fast_reg_pool_create() - make a pool of MRs for the queues of a domain
 * @domain: a handle, borrowed
 * @attr: the attributes, copied; NULL for the defaults
 *
 * When its last handle is put, the pool waits for the MRs that are out.
 * ibal_destroy() revokes them, and stops the queues on which they have work
 * requests.
 *
 * Context: Sleeps.
 * Return: A handle, or the ERR_PTR() of -EINVAL, -ENOMEM, -ENODEV, or
 * -EOPNOTSUPP if the device has no such MRs.
 */
struct ibal_fast_reg_pool *ibal_fast_reg_pool_create(struct ibal_domain *domain,
						     const struct ibal_fast_reg_attr *attr);

/**
 * struct ibal_fast_reg_info - what a pool is, after the device's limits
 * @max_pages: the pages in an MR of the largest class
 * @page_size: the size of those pages
 * @allocated: the MRs that exist now
 * @out: those of them that are out
 * @slots_per_mr: the most send-queue slots that ibal's requests for one MR take in one I/O
 * @sg_gaps: one MR can cover fragments with gaps between them
 */
struct ibal_fast_reg_info {
	u32 max_pages;
	u32 page_size;
	u32 allocated;
	u32 out;
	u32 slots_per_mr;
	bool sg_gaps;
};

/**
 * ibal_fast_reg_pool_query() - read a pool's effective attributes
 * @pool: a handle, borrowed
 * @info: receives them
 *
 * Context: Any context.
 * Return: 0 or -EINVAL.
 */
int ibal_fast_reg_pool_query(struct ibal_fast_reg_pool *pool, struct ibal_fast_reg_info *info);

/**
 * ibal_fast_reg_reserve() - set MRs of the largest class aside, for one queue's use
 * @pool: a handle, borrowed; not a reserve
 * @count: how many. They count towards the pool's @max.
 *
 * The reserve is used like a pool. It gives its own MRs first and then borrows
 * from @pool, and nobody else can drain it. It holds @pool, and goes with it.
 * ibal_destroy() on it revokes only its own MRs, not those that it has borrowed.
 *
 * Context: Sleeps.
 * Return: A handle, or the ERR_PTR() of -EINVAL if the reserves and @min would
 * pass @max, -EBUSY if too many MRs are out, -ENOMEM or -ENODEV.
 */
struct ibal_fast_reg_pool *ibal_fast_reg_reserve(struct ibal_fast_reg_pool *pool, u32 count);

/**
 * ibal_mr_get() - get a set of one MR without waiting
 * @pool: a handle, borrowed
 * @pages: the least that it must hold; 0 for the largest class
 *
 * Context: Any context.
 * Return: An idle set, or the ERR_PTR() of -EAGAIN if the pool is empty (it then
 * grows in the background, up to its limit) or it is the waiters' turn, -E2BIG,
 * -ENODEV or -EINVAL.
 */
struct ibal_mr *ibal_mr_get(struct ibal_fast_reg_pool *pool, u32 pages);

/**
 * ibal_mr_get_many() - get a set of several MRs, or none, without waiting
 * @pool: a handle, borrowed
 * @pages: the least that each must hold; 0 for the largest class
 * @count: how many
 *
 * Context: Any context.
 * Return: As for ibal_mr_get(); -EINVAL also for a count that the pool can never give.
 */
struct ibal_mr *ibal_mr_get_many(struct ibal_fast_reg_pool *pool, u32 pages, u32 count);

/**
 * ibal_mr_get_wait() - ibal_mr_get_many(), waiting in line
 * @pool: a handle, borrowed
 * @pages: as for ibal_mr_get_many()
 * @count: as for ibal_mr_get_many()
 * @queue: NULL, or a handle in the pool's domain whose teardown ends the wait; borrowed
 * @timeout_ms: 0 for none
 *
 * Context: Sleeps, killably.
 * Return: As for ibal_mr_get_many(), with -ETIMEDOUT, -EINTR or -ECONNABORTED in
 * place of -EAGAIN.
 */
struct ibal_mr *ibal_mr_get_wait(struct ibal_fast_reg_pool *pool, u32 pages, u32 count,
				 struct ibal_queue *queue, unsigned int timeout_ms);

/**
 * ibal_mr_waiter_create() - make a place in a pool's line, for a caller that cannot sleep
 * @pool: a handle, borrowed
 * @available: called exactly once for each ibal_mr_get_or_call() that returned
 *	NULL: with the set, now the ULP's, or with ERR_PTR(-ENODEV) if the waiter or
 *	the pool is torn down first. It may sleep, and ask again. It runs in a
 *	callback thread of the client's, or for -ENODEV in the teardown. Calls for
 *	one waiter do not overlap; those for others may.
 * @context: passed to @available
 *
 * Context: Sleeps.
 * Return: A handle, or the ERR_PTR() of -EINVAL, -ENOMEM or -ENODEV.
 */
struct ibal_mr_waiter *ibal_mr_waiter_create(struct ibal_fast_reg_pool *pool,
					     void (*available)(void *context, struct ibal_mr *set),
					     void *context);

/**
 * ibal_mr_get_or_call() - ibal_mr_get_many(), or else have the set passed to a callback
 * @waiter: a handle, borrowed
 * @pages: as for ibal_mr_get_many()
 * @count: as for ibal_mr_get_many()
 *
 * Context: Any context.
 * Return: The set; NULL if the callback will get it, perhaps before this returns;
 * or the ERR_PTR() of -EBUSY while a request waits, -E2BIG, -ENODEV or -EINVAL.
 */
struct ibal_mr *ibal_mr_get_or_call(struct ibal_mr_waiter *waiter, u32 pages, u32 count);

/**
 * ibal_mr_put() - give a set back, and cancel a mapping that was never registered
 * @set: idle, mapped, or revoked by the teardown of its queue or pool; given up
 *
 * Context: Any context.
 * Return: 0; -EIO if the device kept a revoked key, so that the memory must never
 * be used again; or, with the set still the caller's, -EBUSY if it is bound to a
 * queue, or -EINVAL.
 */
int ibal_mr_put(struct ibal_mr *set);

#endif /* _RDMA_IBAL_FAST_REG_H */
