/* SPDX-License-Identifier: GPL-2.0 */
/* FMRs and FMR pools: MRs whose keys are valid as soon as the map call returns. */

#ifndef _RDMA_IBAL_FMR_H
#define _RDMA_IBAL_FMR_H

#include <rdma/ibal_core.h>

/**
 * DOC: Pages and keys
 *
 * A key is revoked once it has been invalidated or its MR has been deregistered.
 * Tearing down an FMR or a pool revokes all its keys.
 *
 * The caller DMA-maps the pages, and must keep them mapped and allocated until
 * their key is revoked. Its own work requests that use the key must complete
 * before that.
 *
 * -ENOTRECOVERABLE means that the device failed both to invalidate a key and to
 * deregister its MR. The key may still be valid: never unmap or reuse its pages.
 *
 * A function that sleeps returns -EDEADLK in an interrupt, and in a completion
 * handler of a supplied queue. A release then continues in the background. Any
 * other function has changed nothing.
 */

/**
 * DOC: Callbacks
 *
 * The _async functions work in any context but NMI. If one returns 0, it calls
 * done() exactly once, with 0 or a negative errno, at the latest during the
 * object's teardown. Otherwise it does not call done(), and has changed nothing.
 *
 * done() runs in one of the client's callback threads, or in the task that tears
 * the object down. It may sleep and use the FMR or the pool again, and several
 * calls of done() may run at once. There is one exception: if a pool function has
 * nothing to wait for, it calls done() before it returns, in the caller's context.
 */

struct ibal_fmr;
struct ibal_fmr_pool;

/**
 * struct ibal_supplied_queue - a ULP's queue for ibal to post registrations on
 * @queue: a connected queue from ibal_queue_lend() in the same domain. iWARP
 *	requires one; by default ibal uses its own loopback QP. ibal does not keep
 *	@queue alive. After its teardown, registration fails, but keys can still
 *	be revoked.
 * @run: required with @queue. It sets wr_cqe or wr_id and the signalling of the
 *	work requests from @first to @last, posts them, and sleeps until none of
 *	them can still run. It returns 0 if all succeeded. ibal holds @queue as
 *	ibal_queue_enter() does during the call. @run is called in the task that
 *	waits for the requests, or in a callback thread, and one call at a time
 *	for each object. It must not call ibal.
 * @context: passed to @run
 * @max_chain: the maximum number of work requests in one call of @run; by
 *	default 1
 */
struct ibal_supplied_queue {
	struct ibal_queue *queue;
	int (*run)(void *context, struct ib_send_wr *first, struct ib_send_wr *last);
	void *context;
	u32 max_chain;
};

/**
 * struct ibal_fmr_attr - the attributes of an FMR
 * @max_pages: the maximum number of pages in one mapping, within the device's
 *	limit and 2 GiB; by default 64, or that limit if it is lower
 * @page_size: the size of each page; by default PAGE_SIZE
 * @access: any of IB_ACCESS_LOCAL_WRITE, IB_ACCESS_REMOTE_READ and
 *	IB_ACCESS_REMOTE_WRITE. Remote write requires local write.
 * @max_maps: how many times an MR is mapped before it is replaced; at most 255,
 *	which is the default
 * @via: the queue to post registrations and invalidations on
 */
struct ibal_fmr_attr {
	u32 max_pages;
	u32 page_size;
	u32 access;
	u32 max_maps;
	struct ibal_supplied_queue via;
};

/**
 * struct ibal_fmr_mapping - the address range and the keys of an FMR's mapping
 * @iova: the I/O address of the first byte
 * @length: the length in bytes
 * @lkey: the local key
 * @rkey: the remote key
 */
struct ibal_fmr_mapping {
	u64 iova;
	u64 length;
	u32 lkey;
	u32 rkey;
	/* private: identifies the mapping for ibal_fmr_pool_release() */
	u64 serial;
	u32 slot;
};

/**
 * ibal_fmr_create() - create an FMR
 * @domain: a handle, borrowed
 * @attr: the attributes, copied; NULL for the defaults
 *
 * While the FMR is mapped, ibal_try_destroy() returns -EBUSY.
 *
 * Context: Sleeps.
 * Return: A handle, or an ERR_PTR(): -EINVAL, -ENOMEM, -ENODEV, or -EOPNOTSUPP if
 * the device has no fast registration, or is iWARP and no queue is supplied.
 */
struct ibal_fmr *ibal_fmr_create(struct ibal_domain *domain, const struct ibal_fmr_attr *attr);

/**
 * ibal_fmr_map() - map pages, replacing any earlier mapping
 * @fmr: a handle, borrowed
 * @pages: the DMA address of each page; the list is copied
 * @count: the number of pages
 * @iova: the I/O address to map the first byte at
 * @mapping: receives the address and the keys, which are valid on return
 *
 * If the FMR is mapped already, its old key is revoked first. Invalid arguments
 * leave the old key valid. After any other failure it may or may not be revoked,
 * so call ibal_fmr_unmap() to be sure. The FMR stays usable.
 *
 * Context: Sleeps.
 * Return: 0; -EINVAL if there are no pages, an address is not a multiple of the
 * page size, or the range wraps; -E2BIG if there are too many pages; -EBUSY during
 * another call on @fmr; -ENODEV; -ENOMEM; -ENOTRECOVERABLE; or another errno if
 * the device fails.
 */
int ibal_fmr_map(struct ibal_fmr *fmr, const u64 *pages, u32 count, u64 iova,
		 struct ibal_fmr_mapping *mapping);

/**
 * ibal_fmr_map_async() - start ibal_fmr_map() without waiting
 * @fmr: a handle, borrowed
 * @pages: the DMA address of each page; the list is copied
 * @count: the number of pages
 * @iova: the I/O address to map the first byte at
 * @mapping: filled in before @done is called with 0
 * @done: gets the result of ibal_fmr_map()
 * @context: passed to @done
 *
 * Context: Any context.
 * Return: 0; or -EINVAL, -E2BIG, -EBUSY or -ENODEV, as for ibal_fmr_map().
 */
int ibal_fmr_map_async(struct ibal_fmr *fmr, const u64 *pages, u32 count, u64 iova,
		       struct ibal_fmr_mapping *mapping, void (*done)(void *context, int err),
		       void *context);

/**
 * ibal_fmr_unmap() - revoke an FMR's key
 * @fmr: a handle, borrowed
 *
 * Context: Sleeps.
 * Return: 0 once the key is revoked; -EINVAL if @fmr is not mapped; -EBUSY during
 * another call on @fmr; -ENOTRECOVERABLE; or -ENODEV. After -ENODEV, the key is
 * revoked by the time ibal_destroy() returns, unless calling this function after
 * that returns -ENOTRECOVERABLE.
 */
int ibal_fmr_unmap(struct ibal_fmr *fmr);

/**
 * ibal_fmr_unmap_async() - start ibal_fmr_unmap() without waiting
 * @fmr: a handle, borrowed
 * @done: gets 0 once the key is revoked, or -ENOTRECOVERABLE
 * @context: passed to @done
 *
 * Context: Any context.
 * Return: 0, or an errno as for ibal_fmr_unmap(). It needs no free memory.
 */
int ibal_fmr_unmap_async(struct ibal_fmr *fmr, void (*done)(void *context, int err), void *context);

/**
 * ibal_fmr_unmap_all() - revoke the keys of several FMRs with one doorbell
 * @fmrs: handles of FMRs in one domain, borrowed
 * @count: the number of handles
 *
 * Context: Sleeps.
 * Return: As for ibal_fmr_unmap(); -ENOMEM; -EINVAL if the FMRs are in different
 * domains; or -EBUSY if one is listed twice. After any error other than
 * -ENOTRECOVERABLE, no FMR has been unmapped.
 */
int ibal_fmr_unmap_all(struct ibal_fmr *const *fmrs, u32 count);

/**
 * struct ibal_fmr_pool_attr - the attributes of an FMR pool
 * @fmr: the attributes of each FMR
 * @size: the maximum number of FMRs, up to 65,536; by default 256
 * @min: the number of FMRs that are allocated at the start, and kept under memory
 *	pressure; by default 16, or @size if that is lower
 * @dirty_watermark: the number of released keys that starts a flush of a lazy
 *	pool; by default a quarter of @size. It may exceed @size.
 * @max_age_ms: the longest time from a release to the start of a flush of a lazy
 *	pool; by default 1,000, and at most one hour
 * @cache: if set, mapping the same pages at the same address again reuses their
 *	key while it is not revoked. If a peer invalidates such a key, the cache
 *	keeps returning it until it is flushed.
 * @flushed: called in a callback thread after a batch of keys has been revoked.
 *	One call may cover several batches, and does not say which keys were in
 *	them. It may sleep and use the pool.
 * @context: passed to @flushed
 *
 * By default, a release revokes a remote key at once. Setting @dirty_watermark,
 * @max_age_ms or @cache makes the pool lazy: the peer can use a released key until
 * a flush revokes it. A pool without remote access is always lazy.
 */
struct ibal_fmr_pool_attr {
	struct ibal_fmr_attr fmr;
	u32 size;
	u32 min;
	u32 dirty_watermark;
	u32 max_age_ms;
	bool cache;
	void (*flushed)(void *context);
	void *context;
};

/**
 * ibal_fmr_pool_create() - create a pool of FMRs
 * @domain: a handle, borrowed
 * @attr: the attributes, copied; NULL for the defaults
 *
 * Mappings do not keep the pool alive: putting its last handle tears it down.
 * While a mapping is not released, ibal_try_destroy() returns -EBUSY.
 *
 * Context: Sleeps.
 * Return: As for ibal_fmr_create().
 */
struct ibal_fmr_pool *ibal_fmr_pool_create(struct ibal_domain *domain,
					   const struct ibal_fmr_pool_attr *attr);

/**
 * ibal_fmr_pool_map() - map pages, or share their cached mapping
 * @pool: a handle, borrowed
 * @pages: the DMA address of each page; the list is copied
 * @count: the number of pages
 * @iova: the I/O address to map the first byte at
 * @mapping: receives the address and the keys, which are valid on return
 *
 * If the pool has run out of FMRs, this flushes the released ones and reuses one.
 *
 * Context: Sleeps.
 * Return: As for ibal_fmr_map(), or -EAGAIN while every FMR is in use.
 */
int ibal_fmr_pool_map(struct ibal_fmr_pool *pool, const u64 *pages, u32 count, u64 iova,
		      struct ibal_fmr_mapping *mapping);

/**
 * ibal_fmr_pool_map_async() - start ibal_fmr_pool_map() without waiting
 * @pool: a handle, borrowed
 * @pages: the DMA address of each page; the list is copied
 * @count: the number of pages
 * @iova: the I/O address to map the first byte at
 * @mapping: filled in before @done is called with 0
 * @done: gets the result of ibal_fmr_pool_map(). On a cache hit, it is called
 *	before this function returns.
 * @context: passed to @done
 *
 * Context: Any context.
 * Return: 0; -EINVAL, -E2BIG or -ENODEV, as for ibal_fmr_map(); -ENOMEM if the
 * pool has to grow and cannot; or -EAGAIN while every FMR is in use or is being
 * invalidated. The pool calls flushed() when an invalidation has completed.
 */
int ibal_fmr_pool_map_async(struct ibal_fmr_pool *pool, const u64 *pages, u32 count, u64 iova,
			    struct ibal_fmr_mapping *mapping, void (*done)(void *context, int err),
			    void *context);

/**
 * ibal_fmr_pool_release() - release one use of a mapping
 * @pool: a handle, borrowed
 * @mapping: as ibal_fmr_pool_map() filled it in
 *
 * This revokes the key, so the caller may then unmap the pages. In a lazy pool the
 * key stays valid, and the caller must keep the pages until ibal_fmr_pool_flush()
 * or the pool's teardown has revoked it.
 *
 * This also works during and after the pool's teardown, and needs no free memory.
 *
 * Context: Sleeps. Any context if the pool is lazy.
 * Return: 0; -ENOTRECOVERABLE; or -EINVAL if @mapping is released already or does
 * not belong to @pool.
 */
int ibal_fmr_pool_release(struct ibal_fmr_pool *pool, struct ibal_fmr_mapping *mapping);

/**
 * ibal_fmr_pool_release_async() - start ibal_fmr_pool_release() without waiting
 * @pool: a handle, borrowed
 * @mapping: as ibal_fmr_pool_map() filled it in; not used after this call
 * @done: gets 0 or -ENOTRECOVERABLE. If the pool is lazy or has been torn down,
 *	it is called before this function returns.
 * @context: passed to @done
 *
 * The FMR counts as in use until just before @done is called.
 *
 * Context: Any context.
 * Return: 0 or -EINVAL.
 */
int ibal_fmr_pool_release_async(struct ibal_fmr_pool *pool, struct ibal_fmr_mapping *mapping,
				void (*done)(void *context, int err), void *context);

/**
 * ibal_fmr_pool_flush() - revoke every key that has no user left
 * @pool: a handle, borrowed
 *
 * Context: Sleeps.
 * Return: 0 once the keys are revoked; -EINVAL; -ENOTRECOVERABLE if the pool has
 * ever failed to revoke a key; or -ENODEV. After -ENODEV, the keys are revoked by
 * the time ibal_destroy() returns, unless calling this function after that returns
 * -ENOTRECOVERABLE.
 */
int ibal_fmr_pool_flush(struct ibal_fmr_pool *pool);

#endif /* _RDMA_IBAL_FMR_H */
