/* SPDX-License-Identifier: GPL-2.0 */
/* Regions: memory that stays registered, alone or shared under a cookie. */

#ifndef _RDMA_IBAL_REGION_H
#define _RDMA_IBAL_REGION_H

#include <rdma/ibal_fmr.h>

/**
 * DOC: Regions
 *
 * A region's keys work until it is torn down. The caller sees its own work
 * requests with them completed before it destroys the region, or puts its last
 * handle. When the domain or the device goes, the queues are stopped first.
 *
 * ibal does the DMA mapping, and no sync is ever needed: memory that the device
 * could reach only through a bounce buffer is refused.
 *
 * Each call that makes a region sleeps, and returns a handle or the ERR_PTR() of
 * one of these, with nothing left pinned:
 *
 * - -ENODATA for a length of 0, and -EOVERFLOW for addresses that wrap;
 * - -EINVAL for rights that make no sense;
 * - -E2BIG past the device's limit, or for more than the machine's memory;
 * - -EOPNOTSUPP, with a log line that says why;
 * - -ENOENT if there is no entry to join, -EEXIST if the cookie's entry is of
 *   other memory, -EACCES if it allows less than is asked, and -ENAMETOOLONG;
 * - -ENOMEM, -ENODEV, -ENOTRECOVERABLE as for ibal_region_query(), or the
 *   device's error.
 */

struct ibal_region;

/* The longest cookie, in bytes. */
#define IBAL_MAX_COOKIE 40

/**
 * enum ibal_ordering - whether a device's accesses take effect in their order
 * @IBAL_ORDERING_STRONG: they do
 * @IBAL_ORDERING_RELAXED: they may pass each other, as was asked
 * @IBAL_ORDERING_DEVICE: the driver decides and does not tell; treat it as relaxed
 */
enum ibal_ordering {
	IBAL_ORDERING_STRONG = 1,
	IBAL_ORDERING_RELAXED = 2,
	IBAL_ORDERING_DEVICE = 3,
};

/**
 * struct ibal_extent - registered bytes, as work requests name them
 * @iova: the I/O address of the first byte: its user address, or for kernel
 *	memory a random one
 * @length: the number of bytes
 * @lkey: the local key
 * @rkey: the remote key. If a peer invalidates it, both keys stop working, and
 *	ending the region or the lease still succeeds.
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
 * @access: any of IB_ACCESS_LOCAL_WRITE, IB_ACCESS_REMOTE_READ and
 *	IB_ACCESS_REMOTE_WRITE. The last needs the first.
 * @relaxed: allows relaxed ordering
 * @cookie: joins the entry that the client has for these bytes on the domain's
 *	device, or makes it. It lasts until its last region is released.
 * @cookie_len: 1 to IBAL_MAX_COOKIE, with @cookie
 * @cookie_access: the most that joiners get, if this region makes the entry
 * @join_only: never makes the entry
 * @via: where a fast registration is posted. The region outlives that queue.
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
 * @start: the first byte. The caller keeps the memory allocated until this
 *	region, and each that ibal_region_again() made from it, is released;
 *	and for good if ibal_region_query() then gives -ENOTRECOVERABLE.
 * @length: in as many pages as one fast registration takes
 * @attr: the attributes, copied; NULL for the defaults
 *
 * Context: Sleeps.
 * Return: See "Regions"; or the ERR_PTR() of -EFAULT for any other address.
 */
struct ibal_region *ibal_region_kernel(struct ibal_domain *domain, void *start, size_t length,
				       const struct ibal_region_attr *attr);

/**
 * ibal_region_pages() - register pages
 * @domain: a handle, borrowed
 * @pages: the list is copied. The pages are kept as for ibal_region_kernel().
 * @count: how many
 * @offset: of the first byte, from the start of the first page
 * @length: as for ibal_region_kernel()
 * @attr: the attributes, copied; NULL for the defaults
 *
 * Context: Sleeps.
 * Return: See "Regions"; or the ERR_PTR() of -ERANGE past the last page.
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
 * process maps there later, and after it has ended.
 *
 * Context: Sleeps, and faults pages in: not under the mmap lock or a page lock.
 * Return: See "Regions"; or the ERR_PTR() of -EFAULT for a range that is not
 * mapped, -EACCES for one that lacks the rights, -EDQUOT past the limit, -ESRCH
 * in a kernel thread, or -ESTALE if it keeps changing. A fatal signal gives
 * -EINTR, and so can any signal during a process's first registration.
 */
struct ibal_region *ibal_region_user(struct ibal_domain *domain, void __user *start, size_t length,
				     const struct ibal_region_attr *attr);

/**
 * ibal_region_again() - register the very pages of another region
 * @domain: a handle, borrowed; of the same client, on any device
 * @original: a handle, borrowed. The new region outlives it.
 * @attr: the attributes, copied; NULL for the defaults
 *
 * Context: As for ibal_region_user().
 * Return: See "Regions"; or the ERR_PTR() of -EXDEV for another client, or
 * -EACCES for write rights on user memory that was first registered without.
 * User memory beyond one fast registration gives -ESTALE once its process has
 * remapped it, and -E2BIG for any other caller.
 */
struct ibal_region *ibal_region_again(struct ibal_domain *domain, struct ibal_region *original,
				      const struct ibal_region_attr *attr);

/**
 * ibal_region_query() - tell what a region has registered
 * @region: a handle, borrowed
 * @extent: receives the address, length and keys, on success
 *
 * ibal_id() gives its ID, which ibal_find() knows from the start.
 *
 * Context: Any context.
 * Return: 0, -EINVAL, or -ENODEV once its teardown has begun. -ENOTRECOVERABLE
 * means that the device then refused to kill the keys: never reuse the memory.
 */
int ibal_region_query(struct ibal_region *region, struct ibal_extent *extent);

/**
 * ibal_region_find_lkey() - step through the live regions that have an lkey
 * @client: a handle, borrowed. All its devices are searched.
 * @lkey: the key, which several regions may have
 * @after: 0 for the oldest, and then the ID of the one before
 *
 * Context: Sleeps.
 * Return: A new handle, or the ERR_PTR() of -ENOENT or -EINVAL.
 */
struct ibal_region *ibal_region_find_lkey(struct ibal_client *client, u32 lkey, u64 after);

/**
 * ibal_domain_forbid_relaxed() - make later regions and cache entries strongly ordered
 * @domain: a handle, borrowed
 *
 * &ibal_region_attr.relaxed is then ignored. What would have %IBAL_ORDERING_DEVICE
 * fails with -EOPNOTSUPP.
 *
 * Context: Any context.
 * Return: 0 or -EINVAL.
 */
int ibal_domain_forbid_relaxed(struct ibal_domain *domain);

#endif /* _RDMA_IBAL_REGION_H */
