/* SPDX-License-Identifier: GPL-2.0 */
/* The life of a set of fast-registration MRs on a lent queue. */

#ifndef _RDMA_IBAL_MR_H
#define _RDMA_IBAL_MR_H

#include <linux/scatterlist.h>
#include <linux/uio.h>
#include <rdma/ibal_fast_reg.h>

/**
 * DOC: Sets
 *
 * A get returns a set of one or more MRs, named by its first. The set is idle,
 * then mapped, then bound to a queue, and then idle again. A call in the wrong
 * state returns -EINVAL and changes nothing. One caller uses a set at a time,
 * but it may pass to a completion handler as soon as ibal_mr_register() or
 * ibal_mr_invalidate() has returned: the work requests are in the poster's memory.
 */

/**
 * enum ibal_mr_map_flags - the options of a mapping
 * @IBAL_MR_PREFIX: cover as much as the set can, instead of failing with -E2BIG
 * @IBAL_MR_DMA_MAPPED: &ibal_mr_map_attr.sg is DMA-mapped, and stays the caller's to unmap
 * @IBAL_MR_ADDRESS: &ibal_mr_map_attr.address is set. A stale key then works
 *	again if its 8 bits come round with the same address.
 * @IBAL_MR_READ_SINK: the memory is the sink of an RDMA READ, which on iWARP
 *	takes remote write
 */
enum ibal_mr_map_flags {
	IBAL_MR_PREFIX = 1 << 0,
	IBAL_MR_DMA_MAPPED = 1 << 1,
	IBAL_MR_ADDRESS = 1 << 2,
	IBAL_MR_READ_SINK = 1 << 3,
};

/**
 * struct ibal_mr_map_attr - memory to map, from exactly one of @sg, @pages and @iter
 * @sg: a scatterlist, which is not changed
 * @pages: whole pages
 * @iter: an iterator over kernel memory or the calling process's, which is not advanced
 * @count: the entries in @sg or @pages
 * @access: any of IB_ACCESS_LOCAL_WRITE, _REMOTE_READ and _REMOTE_WRITE. With local
 *	write and no remote read, the device may only write the memory.
 * @flags: &enum ibal_mr_map_flags
 * @offset: bytes to leave out at the front
 * @length: bytes to cover; 0 for all the rest
 * @address: the I/O address of the first byte, as far into an MR page as that is
 */
struct ibal_mr_map_attr {
	struct scatterlist *sg;
	struct page *const *pages;
	const struct iov_iter *iter;
	u32 count;
	u32 access;
	u32 flags;
	size_t offset;
	size_t length;
	u64 address;
};

/**
 * ibal_mr_demand() - tell what it takes to map memory whole
 * @pool: a handle, borrowed
 * @attr: the memory
 * @pages: receives the pages that each MR must hold
 *
 * User memory is not pinned for this, so the answer is that for scattered pages.
 *
 * Context: Any context.
 * Return: The number of MRs, or -EINVAL.
 */
int ibal_mr_demand(struct ibal_fast_reg_pool *pool, const struct ibal_mr_map_attr *attr,
		   u32 *pages);

/**
 * ibal_mr_map() - spread memory over an idle set, each MR under a fresh key
 * @set: borrowed. The MRs that the memory does not need are put.
 * @attr: the memory. Its description is copied; the bytes must stay allocated,
 *	and untouched by the CPU, until the set is idle, put or revoked.
 *
 * An MR ends where it is full, and at a gap inside a page.
 *
 * ibal pins user memory, as for direct I/O, and unpins it once no device can reach
 * it. Rights to write it need an ITER_DEST iterator, and leave the pages dirty.
 *
 * Context: Any context; with user memory it sleeps.
 * Return: The bytes covered; or, with the set as it was, -E2BIG if it cannot cover
 * them all, -EFAULT, -ENOMEM, -ENODEV, -EINVAL or the device's error.
 */
ssize_t ibal_mr_map(struct ibal_mr *set, const struct ibal_mr_map_attr *attr);

/**
 * struct ibal_mr_integrity_attr - memory for an integrity MR
 * @data: DMA-mapped, and the caller's to unmap
 * @protection: likewise; NULL if the memory has no protection information
 * @data_count: the DMA entries in @data
 * @protection_count: the DMA entries in @protection
 * @sig_attrs: what to generate and check, copied
 * @access: as in &struct ibal_mr_map_attr
 */
struct ibal_mr_integrity_attr {
	struct scatterlist *data;
	struct scatterlist *protection;
	u32 data_count;
	u32 protection_count;
	const struct ib_sig_attrs *sig_attrs;
	u32 access;
};

/**
 * ibal_mr_map_integrity() - ibal_mr_map() for a pool of integrity MRs
 * @mr: an idle set of one MR, borrowed
 * @attr: the memory, which must fit
 *
 * The device picks the I/O address. A status that was never read is discarded.
 *
 * Context: Any context.
 * Return: 0; or, with @mr idle, -EINVAL, -ENODEV or the device's error.
 */
int ibal_mr_map_integrity(struct ibal_mr *mr, const struct ibal_mr_integrity_attr *attr);

/**
 * ibal_mr_integrity_status() - read what an integrity MR's checks found
 * @mr: a set of one MR, idle again after its invalidation; borrowed
 * @status: receives the outcome, as from ib_check_mr_status()
 *
 * Context: Any context.
 * Return: 0, -EINVAL, -ENODEV or the device's error.
 */
int ibal_mr_integrity_status(struct ibal_mr *mr, struct ib_mr_status *status);

/**
 * struct ibal_mr_desc - how work requests and peers name the memory of one MR
 * @address: the I/O address of the first byte
 * @length: the bytes covered
 * @lkey: the local key
 * @rkey: the remote key
 */
struct ibal_mr_desc {
	u64 address;
	u32 length;
	u32 lkey;
	u32 rkey;
};

/**
 * ibal_mr_describe() - read the address, length and keys of one MR
 * @mr: a set, for its first MR, or a result of ibal_mr_next(); not idle
 * @desc: receives them
 *
 * Context: Any context.
 * Return: 0 or -EINVAL.
 */
int ibal_mr_describe(struct ibal_mr *mr, struct ibal_mr_desc *desc);

/**
 * ibal_mr_next() - step through a set, in the order of its memory
 * @mr: a set, or an earlier result
 *
 * Context: Any context.
 * Return: The next MR, which only this call and ibal_mr_describe() take, or NULL.
 */
struct ibal_mr *ibal_mr_next(struct ibal_mr *mr);

/**
 * union ibal_wr - room for one of ibal's work requests, in the poster's memory
 * @wr: the request, to post or to change the &ib_send_wr.wr_id or signalling of
 * @reg: the rest of a registration
 *
 * An unsignalled request gets a &ib_send_wr.wr_cqe that only logs a failure.
 */
union ibal_wr {
	struct ib_send_wr wr;
	struct ib_reg_wr reg;
};

/**
 * ibal_mr_register() - bind a mapped set to a queue, and take its registrations
 * @set: borrowed
 * @queue: a handle in the pool's domain, borrowed
 * @wrs: receives an unsignalled chain that starts in its first element, for the caller to post
 * @capacity: the length of @wrs. Two for each MR are enough: its registration,
 *	after any invalidation that its last use deferred.
 * @next: the caller's own requests, chained behind; or NULL
 *
 * Context: Any context.
 * Return: How many of @wrs are used; or -ENOSPC, -ENODEV or -EINVAL.
 */
int ibal_mr_register(struct ibal_mr *set, struct ibal_queue *queue, union ibal_wr *wrs,
		     unsigned int capacity, struct ib_send_wr *next);

/**
 * ibal_mr_post_failed() - report a post that the device took only a part of
 * @set: a set with requests in that post, borrowed
 * @bad_wr: from ib_post_send(); or the whole chain, if it was never posted
 *
 * An MR none of whose requests went out is as it was before they were taken.
 *
 * Context: Any context.
 * Return: How many MRs are still bound, or -EINVAL. With 0 the set is mapped, to
 * be registered again or put. Otherwise revoke it.
 */
int ibal_mr_post_failed(struct ibal_mr *set, const struct ib_send_wr *bad_wr);

/**
 * ibal_mr_registered() - report that no request for a bound set is queued any more
 * @set: borrowed
 *
 * Optional. Call it when a later request of the queue has completed, unless the
 * ULP's own requests will name the set. It can then be revoked without stopping
 * the queue.
 *
 * Context: Any context.
 * Return: 0 or -EINVAL.
 */
int ibal_mr_registered(struct ibal_mr *set);

/**
 * ibal_mr_remote_invalidated() - report a receive with IB_WC_WITH_INVALIDATE
 * @set: that of the request which the message answers, borrowed
 * @queue: the handle of the queue that received it, borrowed
 * @rkey: &ib_wc.ex.invalidate_rkey
 *
 * That MR is then unmapped and idle, if the message is certain to be about this
 * registration. Otherwise, and always on iWARP, it stays bound. Either way, go on
 * with ibal_mr_invalidate(). See also %IBAL_QUEUE_IN_ORDER.
 *
 * Context: Any context.
 * Return: 0; -ENOKEY if no MR of @set is bound to @queue under @rkey; -EBUSY
 * after ibal_mr_invalidate(); -EIO or -EINVAL.
 */
int ibal_mr_remote_invalidated(struct ibal_mr *set, struct ibal_queue *queue, u32 rkey);

/**
 * ibal_mr_invalidate() - take the invalidations that a bound set still needs
 * @set: borrowed
 * @wrs: receives a chain that starts in its first element, for the caller to post on the
 *	set's queue. Only its last request is signalled.
 * @capacity: the length of @wrs; one for each MR is enough
 * @cqe: the &ib_send_wr.wr_cqe of that last request, so it runs exactly once; or
 *	NULL, if the caller will set a &ib_send_wr.wr_id
 *
 * MRs that the peer invalidated need none. Nor do those without remote rights,
 * whose next registration does it.
 *
 * With local write, the first request has IB_SEND_FENCE, so that it waits for any
 * RDMA READ into the set.
 *
 * Context: Any context.
 * Return: How many of @wrs are used, perhaps 0; -ENODEV if the set is being
 * revoked by a teardown; -ENOSPC or -EINVAL.
 */
int ibal_mr_invalidate(struct ibal_mr *set, union ibal_wr *wrs, unsigned int capacity,
		       struct ib_cqe *cqe);

/**
 * ibal_mr_complete() - report the end of the last request that names a set
 * @set: borrowed
 * @wc: the completion of its invalidations. If it needed none: that of the ULP's
 *	own last request, or NULL.
 *
 * The completion of invalidations is known by its opcode, its QP and its
 * &ib_wc.wr_cqe, so sets that have a &struct ib_cqe each cannot be mixed up.
 *
 * Context: Any context.
 * Return: 0 if the set is idle and the memory the caller's again. For a failed
 * @wc its errno, -ECANCELED for a flush: revoke the set. -EINVAL, with the set
 * still bound, if it needs an invalidation or @wc is not that of its invalidations;
 * or -EIO as for ibal_mr_revoke().
 */
int ibal_mr_complete(struct ibal_mr *set, const struct ib_wc *wc);

/**
 * ibal_mr_revoke() - kill a set's keys, in whatever state it is
 * @set: given up. The pool replaces the MRs in the background.
 *
 * If a request for the set may still be queued, its queue is stopped first. No
 * other queue notices. To revoke all the MRs of a dead queue, ibal_destroy() it,
 * and then put the sets.
 *
 * Context: As for ibal_destroy() on the queue.
 * Return: 0 if the memory is the caller's again; -EIO if the device kept a key,
 * so that the memory must never be used again; -EDEADLK if it would wait for the
 * caller, and then the memory is the caller's once the queue is released; or -EINVAL.
 */
int ibal_mr_revoke(struct ibal_mr *set);

/**
 * ibal_mr_revoke_async() - ibal_mr_revoke(), without waiting
 * @set: given up on success
 * @done: called once with 0 or -EIO; within this call if the pool is gone, and
 *	otherwise in a callback thread of the client's or in the pool's teardown,
 *	where it may sleep and overlap others.
 * @context: passed to @done
 *
 * Context: Any context.
 * Return: 0 or -EINVAL.
 */
int ibal_mr_revoke_async(struct ibal_mr *set, void (*done)(void *context, int err), void *context);

#endif /* _RDMA_IBAL_MR_H */
