/* SPDX-License-Identifier: GPL-2.0 */
/* Fast-registration pools. */

#ifndef _RDMA_IBAL_FAST_REG_H
#define _RDMA_IBAL_FAST_REG_H

#include <rdma/ibal_core.h>

struct ibal_fast_reg_pool;
struct ibal_mr;

/**
 * enum ibal_fast_reg_flags - the options of a pool
 * @IBAL_FAST_REG_SG_GAPS: use MRs that can cover fragments with gaps between
 *	them, if the device has those. They are slower.
 * @IBAL_FAST_REG_NUMA_NODE: &ibal_fast_reg_attr.numa_node is set
 */
enum ibal_fast_reg_flags {
	IBAL_FAST_REG_SG_GAPS = 1 << 0,
	IBAL_FAST_REG_NUMA_NODE = 1 << 1,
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
 * @page_size: the size of an MR's pages; by default PAGE_SIZE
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
 * -EOPNOTSUPP if the device has no fast registration.
 */
struct ibal_fast_reg_pool *ibal_fast_reg_pool_create(struct ibal_domain *domain,
						     const struct ibal_fast_reg_attr *attr);

/**
 * struct ibal_fast_reg_info - what a pool is, after the device's limits
 * @max_pages: the pages in an MR of the largest class
 * @page_size: the size of those pages
 * @allocated: the MRs that exist now
 * @out: those of them that are out
 * @sg_gaps: one MR can cover fragments with gaps between them
 */
struct ibal_fast_reg_info {
	u32 max_pages;
	u32 page_size;
	u32 allocated;
	u32 out;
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
 * ibal_mr_get() - get an MR without waiting
 * @pool: a handle, borrowed
 * @pages: the least that it must hold; 0 for the largest class
 *
 * Context: Any context.
 * Return: An idle MR, or the ERR_PTR() of -EAGAIN if the pool is empty (it then
 * grows in the background, up to its limit), -E2BIG, -ENODEV or -EINVAL.
 */
struct ibal_mr *ibal_mr_get(struct ibal_fast_reg_pool *pool, u32 pages);

/**
 * ibal_mr_put() - give an MR back
 * @mr: the MR, given up
 *
 * This also works once the pool is torn down.
 *
 * Context: Any context.
 * Return: 0, or -EINVAL if @mr is no MR that is out.
 */
int ibal_mr_put(struct ibal_mr *mr);

#endif /* _RDMA_IBAL_FAST_REG_H */
