/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What the samples and the tests use of the newest kernel's C headers. It is included first, by an
 * option of the compiler, so it has only macros.
 */

#include "compat_generated.h"

/* Needless from Linux 7.0. */
#ifdef IBAL_LACKS_ALLOC_OBJ
#define __ibal_objs(alloc, object, count, ...) ({						\
	const gfp_t __gfp[] = { GFP_KERNEL, ##__VA_ARGS__ };					\
	(typeof(object) *)alloc(size_mul(sizeof(object), count), __gfp[ARRAY_SIZE(__gfp) - 1]);	\
})

#define kmalloc_objs(...) __ibal_objs(kmalloc, __VA_ARGS__)
#define kvzalloc_objs(...) __ibal_objs(kvzalloc, __VA_ARGS__)
#define kmalloc_obj(object, ...) __ibal_objs(kmalloc, object, 1, ##__VA_ARGS__)
#define kzalloc_obj(object, ...) __ibal_objs(kzalloc, object, 1, ##__VA_ARGS__)
#define kvzalloc_obj(object, ...) __ibal_objs(kvzalloc, object, 1, ##__VA_ARGS__)
#endif

/* Needless from Linux 7.3. The kernel's own warning then reports a wrong flush. */
#ifdef IBAL_LACKS_WQ_MEM_RECLAIM
#define current_is_workqueue_mem_reclaim() false
#endif

/* Needless from Linux 7.2. */
#ifdef IBAL_LACKS_UMEM_GET_VA
#define ib_umem_get_va ib_umem_get
#endif
