/* SPDX-License-Identifier: GPL-2.0 */
/* The registration cache: keeps memory registered from one use to the next. */

#ifndef _RDMA_IBAL_CACHE_H
#define _RDMA_IBAL_CACHE_H

#include <rdma/ibal_region.h>

/**
 * DOC: Leases
 *
 * An entry of a cache is a registered range. An owner, such as a connection,
 * takes a lease on an entry for as long as it uses the keys.
 *
 * An rkey belongs to one owner. It is revoked when that owner releases its last
 * lease on it, or is torn down. The memory stays pinned and DMA-mapped, and the
 * next lease gets a new rkey. Keys without remote access are shared by all
 * owners. They stay valid until the entry is evicted or flushed, or its process
 * changes the mapping.
 *
 * The caller's own work requests that use a lease's keys must have completed
 * before it releases the lease or tears down the owner.
 *
 * A call that has to sleep returns -EDEADLK in an interrupt, and in a completion
 * handler of a supplied queue. A release then continues in the background. Any
 * other call has changed nothing.
 *
 * ibal cannot tell when kernel memory is freed. The caller must keep it allocated
 * until every lease on it is released, and a later ibal_cache_flush() of it has
 * succeeded or returned -ENODEV.
 */

struct ibal_cache;
struct ibal_cache_owner;

/**
 * enum ibal_space - the address space of a range
 * @IBAL_SPACE_USER: that of the calling process
 * @IBAL_SPACE_KERNEL: the kernel's linear map or vmalloc area
 */
enum ibal_space {
	IBAL_SPACE_USER = 1,
	IBAL_SPACE_KERNEL = 2,
};

/**
 * enum ibal_cache_flags - the options of a cache
 * @IBAL_CACHE_UNSAFE_LAZY_REMOTE: keep an rkey valid after its release, until its
 *	entry leaves the cache or its owner is torn down. This is unsafe: until then
 *	the peer can access memory that was released. No other owner gets the key.
 */
enum ibal_cache_flags {
	IBAL_CACHE_UNSAFE_LAZY_REMOTE = 1 << 0,
};

/**
 * struct ibal_cache_attr - the attributes of a cache
 * @max_entries: the limit on entries, leased and stale ones included; 1,024 by
 *	default, and at most 1,048,576
 * @max_bytes: the limit on pinned memory, for which each entry counts its whole
 *	pages; 256 MiB by default
 * @covering: let any entry with at least the range and the access flags serve a
 *	request for remote access. An rkey may then give a peer more access than was
 *	asked for. By default the range and the remote flags must match exactly.
 * @via: the queue on which fast registrations and invalidations are posted
 * @flags: a mask of &enum ibal_cache_flags
 */
struct ibal_cache_attr {
	u32 max_entries;
	size_t max_bytes;
	bool covering;
	struct ibal_supplied_queue via;
	u32 flags;
};

/**
 * struct ibal_lease - one use of a cached registration
 * @extent: the I/O address and length of the requested range, and keys that cover it
 */
struct ibal_lease {
	struct ibal_extent extent;
	/* private: these identify the lease when it is released */
	u64 serial;
	u32 slot;
};

/**
 * ibal_cache_create() - create a registration cache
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
 * @space: the address space of the range
 * @start: the address of its first byte
 * @length: its length in bytes
 *
 * On return, even with -ENODEV, no removed entry has a valid key unless it is
 * still leased. Such leases are stale, and their entries are destroyed once they
 * are released.
 *
 * Context: As for ibal_region_user().
 * Return: The number of entries removed; -ENODATA for an empty range; -EOVERFLOW
 * for one that wraps; -ESRCH for user memory in a kernel thread; -EINVAL; -ENODEV;
 * or -ENOTRECOVERABLE if the device has ever refused to revoke a key of the cache.
 */
int ibal_cache_flush(struct ibal_cache *cache, enum ibal_space space, unsigned long start,
		     size_t length);

/**
 * ibal_cache_owner_create() - create an owner, for a connection or a socket
 * @cache: a handle, borrowed
 *
 * Tearing the owner down releases all its leases, and revokes all its rkeys, lazy
 * ones too. A lease does not keep its owner alive, but makes ibal_try_destroy()
 * return -EBUSY.
 *
 * Context: Sleeps.
 * Return: As for ibal_cache_create().
 */
struct ibal_cache_owner *ibal_cache_owner_create(struct ibal_cache *cache);

/**
 * ibal_lease_get() - lease a registration of a range
 * @owner: a handle, borrowed
 * @space: the address space of the range
 * @start: the address of its first byte
 * @length: its length in bytes
 * @access: as &ibal_region_attr.access
 * @lease: receives the lease
 *
 * If no cached entry serves the request, this registers the memory, and evicts
 * idle entries as needed.
 *
 * Context: As for ibal_region_user().
 * Return: 0; an error of ibal_region_user() or ibal_region_kernel(); -E2BIG also
 * if the range exceeds &ibal_cache_attr.max_bytes; or -ENOSPC if leased entries
 * fill the cache.
 */
int ibal_lease_get(struct ibal_cache_owner *owner, enum ibal_space space, unsigned long start,
		   size_t length, u32 access, struct ibal_lease *lease);

/**
 * ibal_lease_find() - take another lease on an entry that the owner has leased
 * @owner: a handle, borrowed
 * @space: the address space of the range
 * @start: the address of its first byte
 * @length: its length in bytes
 * @access: as &ibal_region_attr.access
 * @lease: receives the lease, to be released like any other
 *
 * Context: Does not sleep. Any context for kernel memory.
 * Return: 0; -ENOENT if ibal_lease_get() would hit none of the entries that @owner
 * has leased; or -ENODATA, -EOVERFLOW, -ESRCH, -EINVAL or -ENODEV.
 */
int ibal_lease_find(struct ibal_cache_owner *owner, enum ibal_space space, unsigned long start,
		    size_t length, u32 access, struct ibal_lease *lease);

/**
 * ibal_lease_is_stale() - tell whether a lease's entry has left the cache
 * @owner: the handle that the lease came from, borrowed
 * @lease: the lease
 *
 * While the owner lives, the keys of a stale lease still map the original pages.
 *
 * Context: Any context.
 * Return: true if the entry was flushed, its memory may have been remapped, the
 * lease is released, the owner is being torn down, or an argument is invalid.
 */
bool ibal_lease_is_stale(struct ibal_cache_owner *owner, const struct ibal_lease *lease);

/**
 * ibal_lease_release() - release a lease, stale or not
 * @owner: the handle that the lease came from, borrowed
 * @lease: the lease
 *
 * If this returns 0, the lease's rkey is invalid, unless another lease of @owner
 * has that key or the cache is lazy. That also holds during and after the teardown
 * of @owner.
 *
 * Context: Sleeps if @lease has remote access and the cache is not lazy; for user
 * memory, the caller must then not hold the lock of one of its pages. Otherwise
 * any context.
 * Return: 0; -EINVAL if @lease is released already or does not belong to @owner;
 * or -ENOTRECOVERABLE if the device refused to revoke the key or, after the
 * teardown of @owner, any key of the cache. The lease is then released, but its
 * memory stays pinned and mapped for good: never reuse it.
 */
int ibal_lease_release(struct ibal_cache_owner *owner, struct ibal_lease *lease);

/**
 * ibal_lease_release_async() - like ibal_lease_release(), but do not wait
 * @owner: the handle that the lease came from, borrowed
 * @lease: the lease. It is not needed after this call, and @done may free it.
 * @done: called once, with 0 or -ENOTRECOVERABLE
 * @context: passed to @done
 *
 * If there is nothing to wait for, @done runs within this call. Otherwise it runs
 * in one of the client's callback threads, or in the teardown of @owner. There it
 * may sleep, which delays only the other callbacks of @owner.
 *
 * Context: Any context. It allocates nothing.
 * Return: 0; or -EINVAL as for ibal_lease_release(), and then @done is not called.
 */
int ibal_lease_release_async(struct ibal_cache_owner *owner, struct ibal_lease *lease,
			     void (*done)(void *context, int err), void *context);

#endif /* _RDMA_IBAL_CACHE_H */
