/* SPDX-License-Identifier: GPL-2.0 */
/* The registration cache: owners lease ranges, and share what is registered. */

#ifndef _RDMA_IBAL_CACHE_H
#define _RDMA_IBAL_CACHE_H

#include <rdma/ibal_region.h>

/**
 * DOC: Leases
 *
 * A remote key belongs to one owner, and dies when that owner releases its last
 * lease on it, or is torn down. The memory stays pinned and mapped, and the next
 * lease gets a fresh key. Keys without remote rights are shared by all owners,
 * and stay valid until the entry is evicted or flushed, or its process changes
 * the mapping.
 *
 * The caller sees its own work requests with a lease's keys completed before it
 * releases the lease or ends its owner.
 *
 * A call that has to sleep gives -EDEADLK in an interrupt, and in a completion
 * handler of a supplied queue. A release then goes on in the background, and any
 * other call has changed nothing.
 *
 * ibal cannot see kernel memory being freed. The caller keeps it allocated until
 * every lease on it is released and a later ibal_cache_flush() of it has
 * succeeded, or given -ENODEV.
 */

struct ibal_cache;
struct ibal_cache_owner;

/**
 * enum ibal_space - whose addresses a range has
 * @IBAL_SPACE_USER: the calling process's
 * @IBAL_SPACE_KERNEL: the kernel's, linear or vmalloc
 */
enum ibal_space {
	IBAL_SPACE_USER = 1,
	IBAL_SPACE_KERNEL = 2,
};

/**
 * enum ibal_cache_flags - the options of a cache
 * @IBAL_CACHE_UNSAFE_LAZY_REMOTE: let a remote key outlive its release, until
 *	its entry leaves or its owner is torn down. This is unsafe: until then a
 *	peer can reach memory that was released. No other owner gets the key.
 */
enum ibal_cache_flags {
	IBAL_CACHE_UNSAFE_LAZY_REMOTE = 1 << 0,
};

/**
 * struct ibal_cache_attr - the attributes of a cache
 * @max_entries: the most entries, leased and stale ones included; 1,024 by
 *	default, and up to 1,048,576
 * @max_bytes: the most that they pin, each counted in whole pages; 256 MiB by
 *	default
 * @covering: a request with remote rights is served by any entry that has at
 *	least its range and rights, so a key may open more to a peer than was
 *	asked. By default the range and the remote rights must match exactly.
 * @via: where fast registrations and invalidations are posted
 * @flags: &enum ibal_cache_flags
 */
struct ibal_cache_attr {
	u32 max_entries;
	size_t max_bytes;
	bool covering;
	struct ibal_supplied_queue via;
	u32 flags;
};

/**
 * struct ibal_lease - one use of a cache's entry
 * @extent: the bytes that were asked for, and keys that have at least those
 */
struct ibal_lease {
	struct ibal_extent extent;
	/* private: what ibal_lease_release() goes by */
	u64 serial;
	u32 slot;
};

/**
 * ibal_cache_create() - make a registration cache
 * @domain: a handle, borrowed
 * @attr: the attributes, copied; NULL for the defaults
 *
 * Context: Sleeps.
 * Return: A handle, or the ERR_PTR() of -EINVAL, -ENOMEM or -ENODEV.
 */
struct ibal_cache *ibal_cache_create(struct ibal_domain *domain,
				     const struct ibal_cache_attr *attr);

/**
 * ibal_cache_flush() - remove every entry that overlaps a range
 * @cache: a handle, borrowed
 * @space: whose range it is
 * @start: its first byte
 * @length: the number of bytes
 *
 * On return, even of -ENODEV, no removed entry has a working key unless it is
 * still leased. Those leases are stale, and their entries end once they are released.
 *
 * Context: As for ibal_region_user().
 * Return: How many entries were removed; -ENODATA, -EOVERFLOW or -ESRCH for the
 * range; -EINVAL; -ENODEV; or -ENOTRECOVERABLE if any key of the cache could
 * never be killed.
 */
int ibal_cache_flush(struct ibal_cache *cache, enum ibal_space space, unsigned long start,
		     size_t length);

/**
 * ibal_cache_owner_create() - make an owner, for a connection or a socket
 * @cache: a handle, borrowed
 *
 * Tearing the owner down releases all its leases, and kills all its remote keys,
 * lazy ones too. Leases do not hold it, and make ibal_try_destroy() give -EBUSY.
 *
 * Context: Sleeps.
 * Return: As for ibal_cache_create().
 */
struct ibal_cache_owner *ibal_cache_owner_create(struct ibal_cache *cache);

/**
 * ibal_lease_get() - lease a cached registration of a range, or make one
 * @owner: a handle, borrowed
 * @space: whose range it is
 * @start: its first byte
 * @length: the number of bytes
 * @access: as &ibal_region_attr.access
 * @lease: receives the lease
 *
 * Context: As for ibal_region_user().
 * Return: 0; an error of ibal_region_user() or ibal_region_kernel(); -E2BIG also
 * past the cache's limit; or -ENOSPC while leases fill the cache.
 */
int ibal_lease_get(struct ibal_cache_owner *owner, enum ibal_space space, unsigned long start,
		   size_t length, u32 access, struct ibal_lease *lease);

/**
 * ibal_lease_find() - take one more lease on an entry that the owner has one on
 * @owner: a handle, borrowed
 * @space: whose range it is
 * @start: its first byte
 * @length: the number of bytes
 * @access: as &ibal_region_attr.access
 * @lease: receives the lease, to be released like any other
 *
 * Context: Does not sleep. Any context for kernel memory.
 * Return: 0; -ENOENT if no entry of the owner's would be a hit; or -ENODATA,
 * -EOVERFLOW, -ESRCH, -EINVAL or -ENODEV.
 */
int ibal_lease_find(struct ibal_cache_owner *owner, enum ibal_space space, unsigned long start,
		    size_t length, u32 access, struct ibal_lease *lease);

/**
 * ibal_lease_is_stale() - tell whether a lease's entry has left the cache
 * @owner: the handle that it came from, borrowed
 * @lease: the lease
 *
 * While the owner lives, a stale lease's keys still lead to the pages that they had.
 *
 * Context: Any context.
 * Return: true if the entry was flushed, its memory may have been remapped, the
 * lease is released or the owner is going, and for bad arguments.
 */
bool ibal_lease_is_stale(struct ibal_cache_owner *owner, const struct ibal_lease *lease);

/**
 * ibal_lease_release() - end a lease, stale or not
 * @owner: the handle that it came from, borrowed
 * @lease: the lease
 *
 * With a return of 0, a remote key is dead, unless another lease of @owner has
 * it or the cache is lazy. That also holds during and after @owner's teardown.
 *
 * Context: Sleeps if @lease has remote rights and the cache is not lazy; for user
 * memory, not under the lock of one of its pages. Otherwise any context.
 * Return: 0; -EINVAL if @lease is released already or is not of @owner; or
 * -ENOTRECOVERABLE if the device would not kill the key, or after @owner's
 * teardown any key of the cache. The lease has then ended, and its memory stays
 * pinned and mapped for good: never reuse it.
 */
int ibal_lease_release(struct ibal_cache_owner *owner, struct ibal_lease *lease);

/**
 * ibal_lease_release_async() - ibal_lease_release(), without waiting
 * @owner: the handle that it came from, borrowed
 * @lease: the lease. It is not needed after this call, and @done may free it.
 * @done: called once, with 0 or -ENOTRECOVERABLE; within this call if there is
 *	nothing to wait for. Otherwise it runs in a callback thread of the client's,
 *	or in @owner's teardown. There it may sleep, which delays only the other
 *	callbacks of @owner. It runs in
 *	a callback thread of the client's, or in the teardown of @owner.
 * @context: passed to @done
 *
 * Context: Any context. It allocates nothing.
 * Return: 0; or -EINVAL as for ibal_lease_release(), and @done is not called.
 */
int ibal_lease_release_async(struct ibal_cache_owner *owner, struct ibal_lease *lease,
			     void (*done)(void *context, int err), void *context);

#endif /* _RDMA_IBAL_CACHE_H */
