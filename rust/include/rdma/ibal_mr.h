/* SPDX-License-Identifier: GPL-2.0 */
/* Mapping, registering and invalidating fast-registration MRs on a lent queue. */

#ifndef _RDMA_IBAL_MR_H
#define _RDMA_IBAL_MR_H

#include <linux/scatterlist.h>
#include <linux/uio.h>
#include <rdma/ibal_fast_reg.h>

/**
 * DOC: Sets
 *
 * A get returns a set of one or more MRs, as a pointer to the first. In one I/O,
 * the set goes through these states:
 *
 * 1. It is idle after the get.
 * 2. ibal_mr_map() makes it mapped.
 * 3. ibal_mr_register() makes it bound to a queue.
 * 4. ibal_mr_invalidate() and then ibal_mr_complete() make it idle again.
 *
 * ibal builds the work requests, and the ULP posts them and reports the results.
 * If anything fails, ibal_mr_revoke() ends the I/O from any state. A call in the
 * wrong state returns -EINVAL and changes nothing.
 *
 * Only one caller may use a set at a time. A completion handler may take it over
 * as soon as ibal_mr_register() or ibal_mr_invalidate() has returned, because the
 * work requests are in the poster's memory and not in the set. They must be posted in
 * the order in which they were built.
 *
 * For a request and its reply, the calls of <rdma/ibal_conn.h> do all of this.
 */

/**
 * enum ibal_mr_map_flags - the options of a mapping
 * @IBAL_MR_PREFIX: map as much as the set can hold, instead of failing with -E2BIG
 * @IBAL_MR_DMA_MAPPED: &ibal_mr_map_attr.sg is DMA-mapped already, and the caller
 *	will unmap it
 * @IBAL_MR_ADDRESS: &ibal_mr_map_attr.address is valid. By default each mapping gets
 *	a new I/O address. With a fixed one, a stale rkey works again when the MR's
 *	8-bit key wraps around.
 * @IBAL_MR_READ_SINK: the memory is the sink of an RDMA READ. On iWARP, this adds
 *	IB_ACCESS_REMOTE_WRITE.
 */
enum ibal_mr_map_flags {
	IBAL_MR_PREFIX = 1 << 0,
	IBAL_MR_DMA_MAPPED = 1 << 1,
	IBAL_MR_ADDRESS = 1 << 2,
	IBAL_MR_READ_SINK = 1 << 3,
};

/**
 * struct ibal_mr_map_attr - the memory to map: exactly one of @sg, @pages and @iter
 * @sg: a scatterlist, which ibal does not change
 * @pages: an array of whole pages
 * @iter: an iterator over kernel memory or the calling process's memory, which ibal
 *	does not advance
 * @count: the number of entries in @sg or @pages
 * @access: any of IB_ACCESS_LOCAL_WRITE, IB_ACCESS_REMOTE_READ and
 *	IB_ACCESS_REMOTE_WRITE. Remote write needs local write. With local write but
 *	not remote read, the memory is mapped DMA_FROM_DEVICE, so the device may only
 *	write it.
 * @flags: &enum ibal_mr_map_flags
 * @offset: the number of bytes to skip at the start
 * @length: the number of bytes to map, or 0 for all the rest
 * @address: with %IBAL_MR_ADDRESS, the I/O address of the first byte. It must have
 *	the same offset in an MR page as that byte.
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
 * ibal_mr_demand() - compute the MRs needed to map some memory completely
 * @pool: a handle, borrowed
 * @attr: the memory
 * @pages: receives the number of pages that each MR must hold
 *
 * This does not pin user memory, and assumes that its pages are scattered.
 *
 * Context: Any context.
 * Return: The number of MRs, or -EINVAL.
 */
int ibal_mr_demand(struct ibal_fast_reg_pool *pool, const struct ibal_mr_map_attr *attr,
		   u32 *pages);

/**
 * ibal_mr_map() - map memory into an idle set, and give each MR a new key
 * @set: the set, borrowed. The MRs that the memory does not need are put.
 * @attr: the memory. ibal copies the description. The memory itself must stay
 *	allocated, and the CPU must not access it, until the set is idle, put or
 *	revoked.
 *
 * The MRs are filled in order. An MR ends when it is full, or at a gap inside a page.
 *
 * ibal pins user memory, as for direct I/O, and unpins it once no device can access
 * it. Write access to user memory needs an ITER_DEST iterator, and marks the pages
 * dirty.
 *
 * Context: Any context. Sleeps for user memory.
 * Return: The number of bytes mapped. Otherwise the set is unchanged, and the error
 * is -E2BIG if the set cannot hold the memory, -EFAULT, -ENOMEM, -ENODEV, -EINVAL or
 * the device's.
 */
ssize_t ibal_mr_map(struct ibal_mr *set, const struct ibal_mr_map_attr *attr);

/**
 * struct ibal_mr_integrity_attr - the memory to map into an integrity MR
 * @data: the data. The caller DMA-maps and unmaps it.
 * @protection: the protection information, or NULL if there is none in memory. The
 *	caller DMA-maps and unmaps it.
 * @data_count: the number of DMA entries in @data
 * @protection_count: the number of DMA entries in @protection
 * @sig_attrs: what to generate and check. ibal copies it.
 * @access: the access flags, as in &struct ibal_mr_map_attr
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
 * ibal_mr_map_integrity() - like ibal_mr_map(), for an integrity MR
 * @mr: an idle set of one integrity MR, borrowed
 * @attr: the memory, which must fit into the MR
 *
 * The device chooses the I/O address. If the status of the MR's last use was never
 * read, it is discarded.
 *
 * Context: Any context.
 * Return: 0. Otherwise @mr stays idle, and the error is -EINVAL, -ENODEV or the
 * device's.
 */
int ibal_mr_map_integrity(struct ibal_mr *mr, const struct ibal_mr_integrity_attr *attr);

/**
 * ibal_mr_integrity_status() - read the result of an integrity MR's checks
 * @mr: a set of one MR, borrowed. It must be idle again after its invalidation.
 * @status: receives the result, as from ib_check_mr_status()
 *
 * Context: Any context.
 * Return: 0, -EINVAL, -ENODEV or the device's error.
 */
int ibal_mr_integrity_status(struct ibal_mr *mr, struct ib_mr_status *status);

/**
 * struct ibal_mr_desc - what work requests and peers need to access one MR's memory
 * @address: the I/O address of the first byte
 * @length: the number of bytes mapped
 * @lkey: the local key
 * @rkey: the remote key
 * @id: the MR's restrack ID, which "rdma resource" shows as mrn; for tracing
 */
struct ibal_mr_desc {
	u64 address;
	u32 length;
	u32 lkey;
	u32 rkey;
	u32 id;
};

/**
 * ibal_mr_describe() - read the I/O address, length and keys of one MR
 * @mr: a set, for its first MR, or a result of ibal_mr_next(). The MR must not be idle.
 * @desc: receives the values
 *
 * Context: Any context.
 * Return: 0 or -EINVAL.
 */
int ibal_mr_describe(struct ibal_mr *mr, struct ibal_mr_desc *desc);

/**
 * ibal_mr_next() - iterate over the MRs of a set, in the order of their memory
 * @mr: a set, or an earlier result of this function
 *
 * Context: Any context.
 * Return: The next MR, or NULL after the last. The result is not a set: pass it only
 * to this function and to ibal_mr_describe().
 */
struct ibal_mr *ibal_mr_next(struct ibal_mr *mr);

/**
 * union ibal_wr - storage for one of ibal's work requests, in the poster's memory
 * @wr: the work request to post. The caller may change its &ib_send_wr.wr_id and its
 *	signalling.
 * @reg: the whole work request, if it is a registration
 *
 * ibal gives an unsignalled work request a &ib_send_wr.wr_cqe that only logs a failure.
 */
union ibal_wr {
	struct ib_send_wr wr;
	struct ib_reg_wr reg;
};

/**
 * ibal_mr_register() - bind a mapped set to a queue, and build its registrations
 * @set: the set, borrowed
 * @queue: a handle, borrowed, of a queue in the pool's domain
 * @wrs: receives a chain of unsignalled work requests, which starts at the first
 *	element. The caller posts it.
 * @capacity: the number of elements in @wrs. Two for each MR are enough: an
 *	invalidation that its last use deferred, and its registration.
 * @next: the caller's own work requests, to link to the end of the chain; or NULL
 *
 * Context: Any context.
 * Return: The number of elements used in @wrs, -ENOSPC if @capacity is too small,
 * -ENODEV or -EINVAL.
 */
int ibal_mr_register(struct ibal_mr *set, struct ibal_queue *queue, union ibal_wr *wrs,
		     unsigned int capacity, struct ib_send_wr *next);

/**
 * ibal_mr_post_failed() - report that a chain was posted only in part, or not at all
 * @set: a set that has work requests in the chain, borrowed
 * @bad_wr: the one from ib_post_send(), or the whole chain if it was never posted
 *
 * If none of an MR's work requests was posted, the MR returns to its state from
 * before they were built.
 *
 * Context: Any context.
 * Return: The number of MRs that are still bound, or -EINVAL. After 0 the set is
 * mapped, and can be registered again or put. Otherwise, revoke it.
 */
int ibal_mr_post_failed(struct ibal_mr *set, const struct ib_send_wr *bad_wr);

/**
 * ibal_mr_registered() - report that a bound set has no outstanding work request
 * @set: the set, borrowed
 *
 * This call is optional. After it, revoking the set does not stop the queue. Make it
 * once a work request that was posted after the registrations has completed, unless
 * the ULP's own work requests will still name the set.
 *
 * Context: Any context.
 * Return: 0 or -EINVAL.
 */
int ibal_mr_registered(struct ibal_mr *set);

/**
 * ibal_mr_remote_invalidated() - report a receive with IB_WC_WITH_INVALIDATE
 * @set: the set of the request that the message answers, borrowed
 * @queue: a handle, borrowed, of the queue that received the message
 * @rkey: &ib_wc.ex.invalidate_rkey
 *
 * If the invalidation is certain to be for the current registration, the MR with
 * @rkey is unmapped and becomes idle. Otherwise, and always on iWARP, it stays
 * bound. In both cases, continue with ibal_mr_invalidate(). See also
 * %IBAL_QUEUE_IN_ORDER.
 *
 * Context: Any context.
 * Return: 0, -ENOKEY if no MR of @set is bound to @queue with @rkey, -EBUSY after
 * ibal_mr_invalidate(), -EIO as for ibal_mr_revoke(), or -EINVAL.
 */
int ibal_mr_remote_invalidated(struct ibal_mr *set, struct ibal_queue *queue, u32 rkey);

/**
 * ibal_mr_invalidate() - build the invalidations that a bound set still needs
 * @set: the set, borrowed
 * @wrs: receives a chain of work requests, which starts at the first element. The
 *	caller posts it on the set's queue. Only the last work request is signalled.
 * @capacity: the number of elements in @wrs. One for each MR is enough.
 * @cqe: the &ib_send_wr.wr_cqe of the last work request, so its handler runs exactly
 *	once; or NULL if the caller will set &ib_send_wr.wr_id instead
 *
 * An MR that the peer has invalidated needs no work request. Nor does an MR without
 * remote access: its invalidation is deferred to its next registration. On qedr,
 * both do need one.
 *
 * If the set has IB_ACCESS_LOCAL_WRITE, the first work request has IB_SEND_FENCE, so
 * that it waits for any RDMA READ into the set.
 *
 * Context: Any context.
 * Return: The number of elements used in @wrs, which may be 0. -ENODEV if a teardown
 * is revoking the set, -ENOSPC if @capacity is too small, or -EINVAL.
 */
int ibal_mr_invalidate(struct ibal_mr *set, union ibal_wr *wrs, unsigned int capacity,
		       struct ib_cqe *cqe);

/**
 * ibal_mr_invalidate_chain() - like ibal_mr_invalidate(), ahead of other work requests
 * @set: the set, borrowed
 * @wrs: as for ibal_mr_invalidate()
 * @capacity: as for ibal_mr_invalidate()
 * @cqe: as for ibal_mr_invalidate()
 * @next: the work requests to link to the end of the chain, or NULL
 *
 * If @next has the invalidations of another set with the same @cqe, these are not
 * signalled: pass that one completion to ibal_mr_complete() for both sets.
 *
 * Context: Any context.
 * Return: As for ibal_mr_invalidate(). After 0 the chain to post starts at @next.
 */
int ibal_mr_invalidate_chain(struct ibal_mr *set, union ibal_wr *wrs, unsigned int capacity,
			     struct ib_cqe *cqe, struct ib_send_wr *next);

/**
 * ibal_mr_complete() - report the completion of the last work request that names a set
 * @set: the set, borrowed
 * @wc: the completion of the set's invalidations. If it needed none, the completion
 *	of the ULP's own last work request, or NULL.
 *
 * ibal recognises the completion of the invalidations by its opcode, its QP and its
 * &ib_wc.wr_cqe. If each set has its own &struct ib_cqe, the completion of another
 * set is therefore refused.
 *
 * Context: Any context.
 * Return: 0 if the set is idle, and the caller may use the memory again. If @wc is a
 * failure, its errno, which is -ECANCELED for a flush; revoke the set then. -EINVAL,
 * with the set still bound, if it needs an invalidation or @wc is not the completion
 * of its invalidations. -EIO as for ibal_mr_revoke().
 */
int ibal_mr_complete(struct ibal_mr *set, const struct ib_wc *wc);

/**
 * ibal_mr_revoke() - make a set's keys invalid and unmap its memory, in any state
 * @set: the set, which the caller gives up. The pool replaces the MRs in the background.
 *
 * If a work request for the set may be outstanding, its queue is stopped first. No
 * other queue is affected. To revoke all the MRs of a failed queue, call
 * ibal_destroy() on the queue, and then put the sets.
 *
 * Context: As for ibal_destroy() on the queue.
 * Return: 0 if the caller may use the memory again. -EIO if the device refused to
 * destroy an MR: the memory must then never be used again. -EDEADLK if the call
 * would have to wait for its own caller: the revocation continues in the background,
 * and the memory may be used again once the queue is released. Or -EINVAL.
 */
int ibal_mr_revoke(struct ibal_mr *set);

/**
 * ibal_mr_revoke_async() - like ibal_mr_revoke(), without waiting
 * @set: the set, which the caller gives up on success
 * @done: called once, with 0 or -EIO
 * @context: passed to @done
 *
 * If the pool has been torn down, @done runs within this call. Otherwise it runs in
 * one of the client's callback threads or in the pool's teardown. There it may
 * sleep, and may overlap with other callbacks.
 *
 * Context: Any context.
 * Return: 0 or -EINVAL.
 */
int ibal_mr_revoke_async(struct ibal_mr *set, void (*done)(void *context, int err), void *context);

#endif /* _RDMA_IBAL_MR_H */
