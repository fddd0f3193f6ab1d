/* SPDX-License-Identifier: GPL-2.0 */
/* FMRs and FMR pools: keys that work as soon as the call returns. */

#ifndef _RDMA_IBAL_FMR_H
#define _RDMA_IBAL_FMR_H

#include <rdma/ibal_core.h>

/**
 * DOC: Pages and keys
 *
 * The caller DMA-maps the pages, and keeps them mapped and allocated until their
 * key is dead. It also sees its own work requests with that key completed first.
 * Tearing down an FMR or a pool kills its keys.
 *
 * -ENOTRECOVERABLE means that the device failed both to invalidate a key and to
 * destroy its MR. The key may live on: never unmap or reuse its pages.
 *
 * A call that sleeps gives -EDEADLK in an interrupt, and in a completion handler
 * of a supplied queue. A release then goes on in the background, and any other
 * call has changed nothing.
 */

/**
 * DOC: Callbacks
 *
 * The calls that end in _async work in any context but NMI. If one returns 0,
 * its done() is called exactly once, with 0 or an errno, and by the end of the
 * object's teardown at the latest. Otherwise it is not called, and nothing has
 * changed.
 *
 * done() runs in a callback thread of the client's, or in the task that tears the
 * object down. It may sleep, may use the FMR or the pool again, and may overlap
 * other calls of done(). But a call on a pool that has nothing to wait for calls
 * done() before it returns, in its own context.
 */

struct ibal_fmr;
struct ibal_fmr_pool;

/**
 * struct ibal_supplied_queue - a queue of the ULP's to register through
 * @queue: a connected, lent queue of the same domain, as iWARP requires; by
 *	default ibal uses one of its own. It is not held. Once it has ended,
 *	registering fails, and keys can still be killed.
 * @run: needed with @queue. It sets wr_cqe or wr_id and the signalling of the
 *	requests from @first to @last, posts them, and sleeps until none of them
 *	can still run. It returns 0 if all succeeded. ibal has entered @queue for
 *	it. It runs in the task that waits for the requests, or in a callback
 *	thread, one call at a time for each object. It must not call ibal.
 * @context: passed to @run
 * @max_chain: the most requests for one call of @run; by default 1
 */
struct ibal_supplied_queue {
	struct ibal_queue *queue;
	int (*run)(void *context, struct ib_send_wr *first, struct ib_send_wr *last);
	void *context;
	u32 max_chain;
};

/**
 * struct ibal_fmr_attr - the attributes of an FMR
 * @max_pages: the most pages in one mapping, within the device's limit and
 *	2 GiB; by default 64, or that limit if it is less
 * @page_size: the size of those pages; by default PAGE_SIZE
 * @access: any of IB_ACCESS_LOCAL_WRITE, IB_ACCESS_REMOTE_READ and
 *	IB_ACCESS_REMOTE_WRITE. The last needs the first.
 * @max_maps: how many mappings an MR serves before it is replaced; at most 255,
 *	which is the default
 * @via: where registrations and invalidations are posted
 */
struct ibal_fmr_attr {
	u32 max_pages;
	u32 page_size;
	u32 access;
	u32 max_maps;
	struct ibal_supplied_queue via;
};

/**
 * struct ibal_fmr_mapping - what an FMR has registered
 * @iova: the I/O address of the first byte
 * @length: the number of bytes
 * @lkey: the local key
 * @rkey: the remote key
 */
struct ibal_fmr_mapping {
	u64 iova;
	u64 length;
	u32 lkey;
	u32 rkey;
	/* private: what ibal_fmr_pool_release() goes by */
	u64 serial;
	u32 slot;
};

/**
 * ibal_fmr_create() - make an FMR
 * @domain: a handle, borrowed
 * @attr: the attributes, copied; NULL for the defaults
 *
 * While it is mapped, ibal_try_destroy() gives -EBUSY.
 *
 * Context: Sleeps.
 * Return: A handle, or the ERR_PTR() of -EINVAL, -ENOMEM, -ENODEV, or
 * -EOPNOTSUPP without fast registration or on iWARP without a queue.
 */
struct ibal_fmr *ibal_fmr_create(struct ibal_domain *domain, const struct ibal_fmr_attr *attr);

/**
 * ibal_fmr_map() - map pages, in place of any earlier mapping
 * @fmr: a handle, borrowed
 * @pages: their DMA addresses, copied
 * @count: how many
 * @iova: the I/O address for the first byte
 * @mapping: receives the address and the keys, which work at once
 *
 * The earlier key dies first. Bad input leaves it working. After any other
 * failure it may be dead or not, so call ibal_fmr_unmap() to be sure; the FMR
 * stays usable.
 *
 * Context: Sleeps.
 * Return: 0; -EINVAL for no pages, or an address that is no multiple of the page
 * size or that wraps; -E2BIG for too many; -EBUSY during another call on @fmr;
 * -ENODEV, -ENOMEM, -ENOTRECOVERABLE, or another errno if the device fails.
 */
int ibal_fmr_map(struct ibal_fmr *fmr, const u64 *pages, u32 count, u64 iova,
		 struct ibal_fmr_mapping *mapping);

/**
 * ibal_fmr_map_async() - ibal_fmr_map(), without waiting
 * @fmr: a handle, borrowed
 * @pages: their DMA addresses, copied
 * @count: how many
 * @iova: the I/O address for the first byte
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
 * ibal_fmr_unmap() - kill an FMR's key
 * @fmr: a handle, borrowed
 *
 * Context: Sleeps.
 * Return: 0 once the key is dead; -EINVAL if nothing is mapped; -EBUSY during
 * another call on @fmr; -ENOTRECOVERABLE; or -ENODEV, and then the key is dead
 * once ibal_destroy() has returned, unless a call after that gives
 * -ENOTRECOVERABLE.
 */
int ibal_fmr_unmap(struct ibal_fmr *fmr);

/**
 * ibal_fmr_unmap_async() - ibal_fmr_unmap(), without waiting
 * @fmr: a handle, borrowed
 * @done: gets 0 once the key is dead, or -ENOTRECOVERABLE
 * @context: passed to @done
 *
 * Context: Any context.
 * Return: 0, or an errno as for ibal_fmr_unmap(). It needs no memory.
 */
int ibal_fmr_unmap_async(struct ibal_fmr *fmr, void (*done)(void *context, int err), void *context);

/**
 * ibal_fmr_unmap_all() - kill the keys of several FMRs with one doorbell
 * @fmrs: handles of one domain, borrowed
 * @count: how many
 *
 * Context: Sleeps.
 * Return: As for ibal_fmr_unmap(), -ENOMEM, -EINVAL for two domains, or -EBUSY
 * for one that is named twice. Only 0 and -ENOTRECOVERABLE unmap any.
 */
int ibal_fmr_unmap_all(struct ibal_fmr *const *fmrs, u32 count);

/**
 * struct ibal_fmr_pool_attr - the attributes of an FMR pool
 * @fmr: those of each FMR
 * @size: the most FMRs, up to 65,536; by default 256
 * @min: how many are made at once, and kept under memory pressure; by default
 *	16, or @size if that is less
 * @dirty_watermark: how many released keys start a flush of a lazy pool; by
 *	default a quarter of @size, which it may pass
 * @max_age_ms: how long after a release a flush of a lazy pool starts at the
 *	latest; 1,000 by default, an hour at most
 * @cache: mapping the same pages at the same address again shares a key that
 *	still works. If a peer invalidates such a key, hits go on giving it out
 *	until it is flushed.
 * @flushed: called in a callback thread after a batch of keys has died. One call
 *	may stand for several batches, and does not tell which keys they had. It
 *	may sleep, and use the pool.
 * @context: passed to @flushed
 *
 * A release kills a remote key at once. Setting any of @dirty_watermark,
 * @max_age_ms and @cache makes the pool lazy instead: released keys stay open to
 * the peer, and die in batches. A pool without remote rights is always lazy.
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
 * ibal_fmr_pool_create() - make a pool of FMRs
 * @domain: a handle, borrowed
 * @attr: the attributes, copied; NULL for the defaults
 *
 * Mappings do not hold the pool: putting its last handle tears it down. While
 * one is not released, ibal_try_destroy() gives -EBUSY.
 *
 * Context: Sleeps.
 * Return: As for ibal_fmr_create().
 */
struct ibal_fmr_pool *ibal_fmr_pool_create(struct ibal_domain *domain,
					   const struct ibal_fmr_pool_attr *attr);

/**
 * ibal_fmr_pool_map() - map pages, or share the mapping that they have
 * @pool: a handle, borrowed
 * @pages: their DMA addresses, copied
 * @count: how many
 * @iova: the I/O address for the first byte
 * @mapping: receives the address and the keys, which work at once
 *
 * A pool that has run out flushes its released keys, and goes on.
 *
 * Context: Sleeps.
 * Return: As for ibal_fmr_map(), or -EAGAIN while every FMR is in use.
 */
int ibal_fmr_pool_map(struct ibal_fmr_pool *pool, const u64 *pages, u32 count, u64 iova,
		      struct ibal_fmr_mapping *mapping);

/**
 * ibal_fmr_pool_map_async() - ibal_fmr_pool_map(), without waiting
 * @pool: a handle, borrowed
 * @pages: their DMA addresses, copied
 * @count: how many
 * @iova: the I/O address for the first byte
 * @mapping: filled in before @done is called with 0
 * @done: gets the result of ibal_fmr_pool_map(); within this call on a cache hit
 * @context: passed to @done
 *
 * Context: Any context.
 * Return: 0; -EINVAL, -E2BIG or -ENODEV, as for ibal_fmr_map(); -ENOMEM if the
 * pool has to grow and cannot; or -EAGAIN while every FMR is in use or is being
 * invalidated. The pool's flushed() tells of the end of an invalidation.
 */
int ibal_fmr_pool_map_async(struct ibal_fmr_pool *pool, const u64 *pages, u32 count, u64 iova,
			    struct ibal_fmr_mapping *mapping, void (*done)(void *context, int err),
			    void *context);

/**
 * ibal_fmr_pool_release() - end one use of a mapping
 * @pool: a handle, borrowed
 * @mapping: as ibal_fmr_pool_map() filled it in
 *
 * It kills the key, and the pages are the caller's again. In a lazy pool the key
 * still works afterwards, and the pages are the caller's again only after
 * ibal_fmr_pool_flush() or the pool's teardown.
 *
 * This also works during and after that teardown, and needs no memory.
 *
 * Context: Sleeps. Any context if the pool is lazy.
 * Return: 0; -ENOTRECOVERABLE; or -EINVAL if @mapping is released already or is
 * not of @pool.
 */
int ibal_fmr_pool_release(struct ibal_fmr_pool *pool, struct ibal_fmr_mapping *mapping);

/**
 * ibal_fmr_pool_release_async() - ibal_fmr_pool_release(), without waiting
 * @pool: a handle, borrowed
 * @mapping: as ibal_fmr_pool_map() filled it in; not used after this call
 * @done: gets 0 or -ENOTRECOVERABLE; within this call if the pool is lazy or gone
 * @context: passed to @done
 *
 * The FMR is in use until just before @done.
 *
 * Context: Any context.
 * Return: 0 or -EINVAL.
 */
int ibal_fmr_pool_release_async(struct ibal_fmr_pool *pool, struct ibal_fmr_mapping *mapping,
				void (*done)(void *context, int err), void *context);

/**
 * ibal_fmr_pool_flush() - kill every key whose uses are all released
 * @pool: a handle, borrowed
 *
 * Context: Sleeps.
 * Return: 0 once they are dead; -EINVAL; -ENOTRECOVERABLE if any key of the pool
 * could never be killed; or -ENODEV, and then they are dead once ibal_destroy()
 * has returned, unless a call after that gives -ENOTRECOVERABLE.
 */
int ibal_fmr_pool_flush(struct ibal_fmr_pool *pool);

#endif /* _RDMA_IBAL_FMR_H */
