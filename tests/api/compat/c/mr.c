// SPDX-License-Identifier: GPL-2.0
/* The pins for registered memory. */

#include <rdma/ibal_cache.h>
#include <rdma/ibal_fast_reg.h>
#include <rdma/ibal_fmr.h>
#include <rdma/ibal_mr.h>
#include <rdma/ibal_mr_pool.h>
#include <rdma/ibal_region.h>

#include "pins.h"

/* ibal_fast_reg.h */
DEFINED(enum ibal_fast_reg_flags);
VALUE(IBAL_FAST_REG_SG_GAPS, 1 << 0);
VALUE(IBAL_FAST_REG_NUMA_NODE, 1 << 1);
VALUE(IBAL_FAST_REG_INTEGRITY, 1 << 2);
VALUE(IBAL_FAST_REG_UNSAFE_LAZY_REMOTE, 1 << 3);
VALUE(IBAL_FAST_REG_DMA_MAPPED, 1 << 4);
FIELD(struct ibal_fast_reg_attr, min, u32);
FIELD(struct ibal_fast_reg_attr, max, u32);
FIELD(struct ibal_fast_reg_attr, max_pages, u32);
FIELD(struct ibal_fast_reg_attr, size_classes, u32[3]);
FIELD(struct ibal_fast_reg_attr, page_size, u32);
FIELD(struct ibal_fast_reg_attr, flags, u32);
FIELD(struct ibal_fast_reg_attr, numa_node, int);
FUNCTION(ibal_fast_reg_pool_create,
	 struct ibal_fast_reg_pool *(struct ibal_domain *, const struct ibal_fast_reg_attr *));
FIELD(struct ibal_fast_reg_info, max_pages, u32);
FIELD(struct ibal_fast_reg_info, page_size, u32);
FIELD(struct ibal_fast_reg_info, allocated, u32);
FIELD(struct ibal_fast_reg_info, out, u32);
FIELD(struct ibal_fast_reg_info, slots_per_mr, u32);
FIELD(struct ibal_fast_reg_info, remote_slots_per_mr, u32);
FIELD(struct ibal_fast_reg_info, sg_gaps, bool);
FUNCTION(ibal_fast_reg_pool_query, int(struct ibal_fast_reg_pool *, struct ibal_fast_reg_info *));
FUNCTION(ibal_fast_reg_reserve, struct ibal_fast_reg_pool *(struct ibal_fast_reg_pool *, u32));
FUNCTION(ibal_mr_get, struct ibal_mr *(struct ibal_fast_reg_pool *, u32));
FUNCTION(ibal_mr_get_many, struct ibal_mr *(struct ibal_fast_reg_pool *, u32, u32));
FUNCTION(ibal_mr_get_wait,
	 struct ibal_mr *(struct ibal_fast_reg_pool *, u32, u32, struct ibal_queue *,
			  unsigned int));
FUNCTION(ibal_mr_waiter_create,
	 struct ibal_mr_waiter *(struct ibal_fast_reg_pool *, void (*)(void *, struct ibal_mr *),
				 void *));
FUNCTION(ibal_mr_get_or_call, struct ibal_mr *(struct ibal_mr_waiter *, u32, u32));
FUNCTION(ibal_mr_put, int(struct ibal_mr *));

/* ibal_mr.h */
DEFINED(enum ibal_mr_map_flags);
VALUE(IBAL_MR_PREFIX, 1 << 0);
VALUE(IBAL_MR_DMA_MAPPED, 1 << 1);
VALUE(IBAL_MR_ADDRESS, 1 << 2);
VALUE(IBAL_MR_READ_SINK, 1 << 3);
FIELD(struct ibal_mr_map_attr, sg, struct scatterlist *);
FIELD(struct ibal_mr_map_attr, pages, struct page *const *);
FIELD(struct ibal_mr_map_attr, iter, const struct iov_iter *);
FIELD(struct ibal_mr_map_attr, count, u32);
FIELD(struct ibal_mr_map_attr, access, u32);
FIELD(struct ibal_mr_map_attr, flags, u32);
FIELD(struct ibal_mr_map_attr, offset, size_t);
FIELD(struct ibal_mr_map_attr, length, size_t);
FIELD(struct ibal_mr_map_attr, address, u64);
FUNCTION(ibal_mr_demand, int(struct ibal_fast_reg_pool *, const struct ibal_mr_map_attr *, u32 *));
FUNCTION(ibal_mr_map, ssize_t(struct ibal_mr *, const struct ibal_mr_map_attr *));
FIELD(struct ibal_mr_integrity_attr, data, struct scatterlist *);
FIELD(struct ibal_mr_integrity_attr, protection, struct scatterlist *);
FIELD(struct ibal_mr_integrity_attr, data_count, u32);
FIELD(struct ibal_mr_integrity_attr, protection_count, u32);
FIELD(struct ibal_mr_integrity_attr, sig_attrs, const struct ib_sig_attrs *);
FIELD(struct ibal_mr_integrity_attr, access, u32);
FUNCTION(ibal_mr_map_integrity, int(struct ibal_mr *, const struct ibal_mr_integrity_attr *));
FUNCTION(ibal_mr_integrity_status, int(struct ibal_mr *, struct ib_mr_status *));
FIELD(struct ibal_mr_desc, address, u64);
FIELD(struct ibal_mr_desc, length, u32);
FIELD(struct ibal_mr_desc, lkey, u32);
FIELD(struct ibal_mr_desc, rkey, u32);
FIELD(struct ibal_mr_desc, id, u32);
FUNCTION(ibal_mr_describe, int(struct ibal_mr *, struct ibal_mr_desc *));
FUNCTION(ibal_mr_next, struct ibal_mr *(struct ibal_mr *));
FIELD(union ibal_wr, wr, struct ib_send_wr);
FIELD(union ibal_wr, reg, struct ib_reg_wr);
FUNCTION(ibal_mr_register,
	 int(struct ibal_mr *, struct ibal_queue *, union ibal_wr *, unsigned int,
	     struct ib_send_wr *));
FUNCTION(ibal_mr_post_failed, int(struct ibal_mr *, const struct ib_send_wr *));
FUNCTION(ibal_mr_registered, int(struct ibal_mr *));
FUNCTION(ibal_mr_remote_invalidated, int(struct ibal_mr *, struct ibal_queue *, u32));
FUNCTION(ibal_mr_invalidate, int(struct ibal_mr *, union ibal_wr *, unsigned int, struct ib_cqe *));
FUNCTION(ibal_mr_invalidate_chain,
	 int(struct ibal_mr *, union ibal_wr *, unsigned int, struct ib_cqe *,
	     struct ib_send_wr *));
FUNCTION(ibal_mr_complete, int(struct ibal_mr *, const struct ib_wc *));
FUNCTION(ibal_mr_revoke, int(struct ibal_mr *));
FUNCTION(ibal_mr_revoke_async, int(struct ibal_mr *, void (*)(void *, int), void *));

/* ibal_mr_pool.h */
ALIAS(ib_mr_pool_init, ibal_mr_pool_init);
ALIAS(ib_mr_pool_get, ibal_mr_pool_get);
ALIAS(ib_mr_pool_put, ibal_mr_pool_put);
ALIAS(ib_mr_pool_destroy, ibal_mr_pool_destroy);
ALIAS(ib_destroy_qp_user, ibal_mr_pool_destroy_qp);
ALIAS(rdma_destroy_qp, ibal_mr_pool_destroy_cm_qp);
FUNCTION(ibal_mr_pool_init,
	 int(struct ib_qp *, struct list_head *, int, enum ib_mr_type, unsigned int, unsigned int));
FUNCTION(ibal_mr_pool_get, struct ib_mr *(struct ib_qp *, struct list_head *));
FUNCTION(ibal_mr_pool_put, void(struct ib_qp *, struct list_head *, struct ib_mr *));
FUNCTION(ibal_mr_pool_destroy, void(struct ib_qp *, struct list_head *));
FUNCTION(ibal_mr_pool_destroy_qp, int(struct ib_qp *, struct ib_udata *));
FUNCTION(ibal_mr_pool_destroy_cm_qp, void(struct rdma_cm_id *));

/* ibal_fmr.h */
FIELD(struct ibal_supplied_queue, queue, struct ibal_queue *);
FIELD(struct ibal_supplied_queue, run, int (*)(void *, struct ib_send_wr *, struct ib_send_wr *));
FIELD(struct ibal_supplied_queue, context, void *);
FIELD(struct ibal_supplied_queue, max_chain, u32);
FIELD(struct ibal_fmr_attr, max_pages, u32);
FIELD(struct ibal_fmr_attr, page_size, u32);
FIELD(struct ibal_fmr_attr, access, u32);
FIELD(struct ibal_fmr_attr, max_maps, u32);
FIELD(struct ibal_fmr_attr, via, struct ibal_supplied_queue);
FIELD(struct ibal_fmr_mapping, iova, u64);
FIELD(struct ibal_fmr_mapping, length, u64);
FIELD(struct ibal_fmr_mapping, lkey, u32);
FIELD(struct ibal_fmr_mapping, rkey, u32);
FUNCTION(ibal_fmr_create, struct ibal_fmr *(struct ibal_domain *, const struct ibal_fmr_attr *));
FUNCTION(ibal_fmr_map, int(struct ibal_fmr *, const u64 *, u32, u64, struct ibal_fmr_mapping *));
FUNCTION(ibal_fmr_map_async,
	 int(struct ibal_fmr *, const u64 *, u32, u64, struct ibal_fmr_mapping *,
	     void (*)(void *, int), void *));
FUNCTION(ibal_fmr_unmap, int(struct ibal_fmr *));
FUNCTION(ibal_fmr_unmap_async, int(struct ibal_fmr *, void (*)(void *, int), void *));
FUNCTION(ibal_fmr_unmap_all, int(struct ibal_fmr *const *, u32));
FIELD(struct ibal_fmr_pool_attr, fmr, struct ibal_fmr_attr);
FIELD(struct ibal_fmr_pool_attr, size, u32);
FIELD(struct ibal_fmr_pool_attr, min, u32);
FIELD(struct ibal_fmr_pool_attr, dirty_watermark, u32);
FIELD(struct ibal_fmr_pool_attr, max_age_ms, u32);
FIELD(struct ibal_fmr_pool_attr, cache, bool);
FIELD(struct ibal_fmr_pool_attr, flushed, void (*)(void *));
FIELD(struct ibal_fmr_pool_attr, context, void *);
FUNCTION(ibal_fmr_pool_create,
	 struct ibal_fmr_pool *(struct ibal_domain *, const struct ibal_fmr_pool_attr *));
FUNCTION(ibal_fmr_pool_map,
	 int(struct ibal_fmr_pool *, const u64 *, u32, u64, struct ibal_fmr_mapping *));
FUNCTION(ibal_fmr_pool_map_async,
	 int(struct ibal_fmr_pool *, const u64 *, u32, u64, struct ibal_fmr_mapping *,
	     void (*)(void *, int), void *));
FUNCTION(ibal_fmr_pool_release, int(struct ibal_fmr_pool *, struct ibal_fmr_mapping *));
FUNCTION(ibal_fmr_pool_release_async,
	 int(struct ibal_fmr_pool *, struct ibal_fmr_mapping *, void (*)(void *, int), void *));
FUNCTION(ibal_fmr_pool_flush, int(struct ibal_fmr_pool *));

/* ibal_region.h */
VALUE(IBAL_MAX_COOKIE, 40);
DEFINED(enum ibal_ordering);
VALUE(IBAL_ORDERING_STRONG, 1);
VALUE(IBAL_ORDERING_RELAXED, 2);
VALUE(IBAL_ORDERING_DEVICE, 3);
FIELD(struct ibal_extent, iova, u64);
FIELD(struct ibal_extent, length, u64);
FIELD(struct ibal_extent, lkey, u32);
FIELD(struct ibal_extent, rkey, u32);
FIELD(struct ibal_extent, ordering, enum ibal_ordering);
FIELD(struct ibal_region_attr, access, u32);
FIELD(struct ibal_region_attr, relaxed, bool);
FIELD(struct ibal_region_attr, cookie, const void *);
FIELD(struct ibal_region_attr, cookie_len, size_t);
FIELD(struct ibal_region_attr, cookie_access, u32);
FIELD(struct ibal_region_attr, join_only, bool);
FIELD(struct ibal_region_attr, via, struct ibal_supplied_queue);
FUNCTION(ibal_region_kernel,
	 struct ibal_region *(struct ibal_domain *, void *, size_t,
			      const struct ibal_region_attr *));
FUNCTION(ibal_region_pages,
	 struct ibal_region *(struct ibal_domain *, struct page *const *, u32, size_t, size_t,
			      const struct ibal_region_attr *));
FUNCTION(ibal_region_user,
	 struct ibal_region *(struct ibal_domain *, void __user *, size_t,
			      const struct ibal_region_attr *));
FUNCTION(ibal_region_again,
	 struct ibal_region *(struct ibal_domain *, struct ibal_region *,
			      const struct ibal_region_attr *));
FUNCTION(ibal_region_query, int(struct ibal_region *, struct ibal_extent *));
FUNCTION(ibal_region_find_lkey, struct ibal_region *(struct ibal_client *, u32, u64));
FUNCTION(ibal_domain_forbid_relaxed, int(struct ibal_domain *));

/* ibal_cache.h */
DEFINED(enum ibal_space);
VALUE(IBAL_SPACE_USER, 1);
VALUE(IBAL_SPACE_KERNEL, 2);
DEFINED(enum ibal_cache_flags);
VALUE(IBAL_CACHE_UNSAFE_LAZY_REMOTE, 1 << 0);
FIELD(struct ibal_cache_attr, max_entries, u32);
FIELD(struct ibal_cache_attr, max_bytes, size_t);
FIELD(struct ibal_cache_attr, covering, bool);
FIELD(struct ibal_cache_attr, via, struct ibal_supplied_queue);
FIELD(struct ibal_cache_attr, flags, u32);
FIELD(struct ibal_lease, extent, struct ibal_extent);
FUNCTION(ibal_cache_create,
	 struct ibal_cache *(struct ibal_domain *, const struct ibal_cache_attr *));
FUNCTION(ibal_cache_flush, int(struct ibal_cache *, enum ibal_space, unsigned long, size_t));
FUNCTION(ibal_cache_owner_create, struct ibal_cache_owner *(struct ibal_cache *));
FUNCTION(ibal_lease_get,
	 int(struct ibal_cache_owner *, enum ibal_space, unsigned long, size_t, u32,
	     struct ibal_lease *));
FUNCTION(ibal_lease_find,
	 int(struct ibal_cache_owner *, enum ibal_space, unsigned long, size_t, u32,
	     struct ibal_lease *));
FUNCTION(ibal_lease_is_stale, bool(struct ibal_cache_owner *, const struct ibal_lease *));
FUNCTION(ibal_lease_release, int(struct ibal_cache_owner *, struct ibal_lease *));
FUNCTION(ibal_lease_release_async,
	 int(struct ibal_cache_owner *, struct ibal_lease *, void (*)(void *, int), void *));
