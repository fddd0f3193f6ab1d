/* SPDX-License-Identifier: GPL-2.0 */
/* What an older kernel's C headers lack, as the newest declare it. compat.c has the code. */

#include <rdma/ib_verbs.h>

#include "compat_generated.h"

#ifdef IBAL_LACKS_KVFREE_ATOMIC
/* Needless from Linux 7.1. A vmalloc area must have room for a struct rcu_head. */
void ibal_helper_kvfree_atomic(const void *start);
#endif

#ifdef IBAL_LACKS_REQUIRE_COHERENT
/*
 * Needless from Linux 7.0. The mapping is checked once it is made. It must not sync, or undoing
 * it would copy a bounce buffer over memory that is in use.
 */
#define DMA_ATTR_REQUIRE_COHERENT DMA_ATTR_SKIP_CPU_SYNC
int ibal_helper_map_sg_checked(struct ib_device *device, struct scatterlist *list, int count,
			       enum dma_data_direction direction, unsigned long attrs);
#define ib_dma_map_sg_attrs(...) ibal_helper_map_sg_checked(__VA_ARGS__)

/* What Rust calls as ib_reg_user_mr(): see bindings.sed. */
struct ib_mr *ibal_helper_reg_user_mr(struct ib_pd *pd, u64 start, u64 length, u64 iova,
				      int access);
#endif

/* For interrupt.rs. Needless from Linux 7.3. */
void ibal_helper_interrupt_disable(void);
void ibal_helper_interrupt_enable(void);
