/* SPDX-License-Identifier: GPL-2.0 */
/* Loops for the benchmark's driver, which a script runs one step at a time. */

#ifndef IBAL_TESTS_LIMITS_H
#define IBAL_TESTS_LIMITS_H

#include <linux/mman.h>

#include "../../bench/bench.h"
#include "common/env.h"
#include "common/qp.h"

#define REMOTE_ACCESS (IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_WRITE)

/* The PD is lent, since its use count then tells how many MRs there really are. */
struct fixture {
	const struct bench_env *env;
	struct ib_pd *pd;
	struct ibal_domain *domain;
	struct loopback own;
	struct list_head mrs;
};

/* Each takes a state that starts with a fixture. */
int fix_make(void *state, const struct bench_env *env);
void fix_free(void *state);

/* Untouched memory in the calling process, MAP_PRIVATE or MAP_SHARED; or an ERR_PTR(). */
void __user *map_anonymous(size_t bytes, unsigned long sharing);

union entry {
	struct ibal_mad *mad;
	struct ibal_mr *set;
	struct ib_mr *mr;
	struct ibal_fmr_mapping mapping;
	struct ibal_lease lease;
};

#define MAD_KEYS 4

struct subject {
	struct fixture fix;
	const struct pool_type *type;
	u32 min, max, pages;
	void *pool;
	/* Keys or an owner. They go with the pool. */
	void *users[MAD_KEYS];
	void *buffer;
	unsigned long start;
	union entry *entries;
	u32 held, step;
};

/**
 * struct pool_type - one kind of pool
 * @create: makes it with the subject's sizes
 * @get: takes the entry with that index, and waits a while for growth
 * @put: gives an entry back
 * @kept: the entries that memory pressure leaves
 */
struct pool_type {
	int (*create)(struct subject *subject);
	int (*get)(struct subject *subject, u32 index, union entry *entry);
	int (*put)(struct subject *subject, union entry *entry);
	enum { KEEPS_NONE, KEEPS_MIN, KEEPS_ALL } kept;
};

extern const struct pool_type mad_type, fast_reg_type, mr_pool_type, fmr_type;
extern const struct pool_type kernel_cache_type, user_cache_type;
extern const struct bench_loop refusal_loops[];

#endif /* IBAL_TESTS_LIMITS_H */
