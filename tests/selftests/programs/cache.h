/* SPDX-License-Identifier: GPL-2.0 */
/* A cache with two owners. */

#include "driver.h"

enum { CACHE = DOMAINS, OWNER, OTHER };

#define lease_for(owner, n, ...) call(OP_LEASE, .slot = (n), .parent = (owner), __VA_ARGS__)
#define lease(n, ...)	lease_for(OWNER, n, __VA_ARGS__)
#define release(n)	call(OP_RELEASE, .slot = (n), .parent = OWNER, .flags = lazy_flag())

static inline void make_cache(long entries, long pages, __u32 flags)
{
	ok(call(OP_CACHE, .slot = CACHE, at(entries, pages * PAGE), .flags = flags | lazy_flag()));
	ok(call(OP_OWNER, .slot = OWNER, .parent = CACHE));
	ok(call(OP_OWNER, .slot = OTHER, .parent = CACHE));
}
