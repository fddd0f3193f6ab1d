/* SPDX-License-Identifier: GPL-2.0 */
/* Regions: memory that stays registered, alone or shared under a cookie. */

#ifndef _RDMA_IBAL_REGION_H
#define _RDMA_IBAL_REGION_H

#include <rdma/ibal_fmr.h>

/**
 * DOC: Regions
 *
 * A region's keys are valid until it is torn down. Wait for your own work
 * requests that use them to complete before you destroy the region or put its
 * last handle. When the domain is destroyed or the device is removed, ibal stops
 * the queues before it deregisters the region.
 *
 * ibal does the DMA mapping, and no DMA sync is ever needed. Memory that would
 * need a bounce buffer is rejected.
 *
 * Each call that creates a region sleeps, and returns a handle or an ERR_PTR().
 * A failure leaves nothing pinned. All of these calls can fail with:
 *
 * - -ENODATA for a length of 0, and -EOVERFLOW for addresses that wrap;
 * - -EINVAL for invalid access flags;
 * - -E2BIG past the device's limit, or for more than the machine's memory;
 * - -EOPNOTSUPP, with a log line that says why;
 * - with a cookie, -ENOENT if there is no entry to join, -EEXIST if the entry
 *   has other memory, -EACCES if it allows less access than is requested, and
 *   -ENAMETOOLONG if the cookie is too long;
 * - -ENOMEM, -ENODEV, -ENOTRECOVERABLE as for ibal_region_query(), or the
 *   device's error.
 */

struct ibal_region;

/* The longest cookie, in bytes. */
#define IBAL_MAX_COOKIE 40

/**
 * enum ibal_ordering - whether a device's accesses take effect in order
 * @IBAL_ORDERING_STRONG: they take effect in order
 * @IBAL_ORDERING_RELAXED: relaxed ordering, as requested
 * @IBAL_ORDERING_DEVICE: the driver chooses, and does not report its choice.
 *	Treat it as relaxed.
 */
enum ibal_ordering {
	IBAL_ORDERING_STRONG = 1,
	IBAL_ORDERING_RELAXED = 2,
	IBAL_ORDERING_DEVICE = 3,
};

/**
 * struct ibal_extent - the address, length and keys of registered memory
 * @iova: the I/O address of the first byte: its user address, or for kernel
 *	memory a random one
 * @length: the number of bytes
 * @lkey: the local key
 * @rkey: the remote key. If a peer invalidates it, both keys stop working.
 *	Destroying the region or releasing the lease still succeeds.
 * @ordering: how accesses through the keys are ordered
 */
struct ibal_extent {
	u64 iova;
	u64 length;
	u32 lkey;
	u32 rkey;
	enum ibal_ordering ordering;
};

/**
 * struct ibal_region_attr - the attributes of a region
 * @access: any of IB_ACCESS_LOCAL_WRITE, IB_ACCESS_REMOTE_READ,
 *	IB_ACCESS_REMOTE_WRITE and IB_ACCESS_REMOTE_ATOMIC. The last two require
 *	local write, and the last a device with atomic operations.
 * @relaxed: allows relaxed ordering
 * @cookie: a name for the memory, local to the client and the domain's device.
 *	The region joins the cookie's entry, or creates it if there is none. The
 *	entry is freed when its last region is released.
 * @cookie_len: the length of @cookie, from 1 to IBAL_MAX_COOKIE
 * @cookie_access: if this region creates the entry, the most access that
 *	regions which join it may have
 * @join_only: fail if @cookie has no entry, instead of creating one
 * @via: the queue to post a fast registration on. The region may outlive it.
 */
struct ibal_region_attr {
	u32 access;
	bool relaxed;
	const void *cookie;
	size_t cookie_len;
	u32 cookie_access;
	bool join_only;
	struct ibal_supplied_queue via;
};

/**
 * ibal_region_kernel() - register contiguous or vmalloc memory
 * @domain: a handle, borrowed
 * @start: the first byte
 * @length: the number of bytes. They must fit in one fast registration.
 * @attr: the attributes, copied; NULL for the defaults
 *
 * Keep the memory allocated until this region, and every region that
 * ibal_region_again() made from it, has been released. If ibal_region_query()
 * then returns -ENOTRECOVERABLE, never free the memory.
 *
 * Context: Sleeps.
 * Return: See "Regions"; or the ERR_PTR() of -EFAULT if the memory is neither in
 * the linear map nor from vmalloc().
 */
struct ibal_region *ibal_region_kernel(struct ibal_domain *domain, void *start, size_t length,
				       const struct ibal_region_attr *attr);

/**
 * ibal_region_pages() - register pages
 * @domain: a handle, borrowed
 * @pages: an array of pages, copied
 * @count: the number of pages
 * @offset: the offset of the first byte from the start of the first page
 * @length: the number of bytes. They must fit in one fast registration.
 * @attr: the attributes, copied; NULL for the defaults
 *
 * Keep the pages allocated as for ibal_region_kernel().
 *
 * Context: Sleeps.
 * Return: See "Regions"; or the ERR_PTR() of -ERANGE if the bytes extend past the
 * last page.
 */
struct ibal_region *ibal_region_pages(struct ibal_domain *domain, struct page *const *pages,
				      u32 count, size_t offset, size_t length,
				      const struct ibal_region_attr *attr);

/**
 * ibal_region_user() - pin and register memory of the calling process
 * @domain: a handle, borrowed
 * @start: the first byte
 * @length: the number of bytes
 * @attr: the attributes, copied; NULL for the defaults
 *
 * The pages count against RLIMIT_MEMLOCK. The region keeps them, whatever the
 * process maps there later, and even after the process exits.
 *
 * Context: Sleeps, and faults pages in. Do not hold the mmap lock or a page lock.
 * Return: See "Regions"; or the ERR_PTR() of -EFAULT for a range that is not
 * mapped, -EACCES for one that lacks the access, -EDQUOT past the limit, -ESRCH
 * in a kernel thread, or -ESTALE if its pages keep changing. A fatal signal
 * gives -EINTR, and so can any signal during a process's first registration.
 */
struct ibal_region *ibal_region_user(struct ibal_domain *domain, void __user *start, size_t length,
				     const struct ibal_region_attr *attr);

/**
 * ibal_region_again() - register the same pages as another region
 * @domain: a handle, borrowed; of the same client, on any device
 * @original: a handle, borrowed. The new region may outlive it.
 * @attr: the attributes, copied; NULL for the defaults
 *
 * Context: As for ibal_region_user().
 * Return: See "Regions"; or the ERR_PTR() of -EXDEV for another client, or
 * -EACCES for write access to user memory that was first registered without it.
 * User memory that is too large for one fast registration gives -ESTALE once
 * its process has remapped it, and -E2BIG if another process calls.
 */
struct ibal_region *ibal_region_again(struct ibal_domain *domain, struct ibal_region *original,
				      const struct ibal_region_attr *attr);

/**
 * ibal_region_query() - get a region's address, length and keys
 * @region: a handle, borrowed
 * @extent: receives the address, length and keys, on success
 *
 * ibal_id() returns the region's ID. ibal_find() accepts that ID from the moment
 * the region is created.
 *
 * Context: Any context.
 * Return: 0, -EINVAL, or -ENODEV once its teardown has begun. -ENOTRECOVERABLE
 * means that the device then failed to deregister the MR: never reuse the memory.
 */
int ibal_region_query(struct ibal_region *region, struct ibal_extent *extent);

/**
 * ibal_region_find_lkey() - iterate over the live regions that have an lkey
 * @client: a handle, borrowed. All its devices are searched.
 * @lkey: the key, which several regions may have
 * @after: 0 for the oldest region, and then the ID of the previous result
 *
 * Context: Sleeps.
 * Return: A new handle, or the ERR_PTR() of -ENOENT or -EINVAL.
 */
struct ibal_region *ibal_region_find_lkey(struct ibal_client *client, u32 lkey, u64 after);

/**
 * ibal_domain_forbid_relaxed() - make later regions and cache entries strongly ordered
 * @domain: a handle, borrowed
 *
 * &ibal_region_attr.relaxed is then ignored. A registration that would have
 * %IBAL_ORDERING_DEVICE fails with -EOPNOTSUPP.
 *
 * Context: Any context.
 * Return: 0 or -EINVAL.
 */
int ibal_domain_forbid_relaxed(struct ibal_domain *domain);

#endif /* _RDMA_IBAL_REGION_H */
