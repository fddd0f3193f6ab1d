/* SPDX-License-Identifier: GPL-2.0 */
/* What the soak counts. The debugfs file ibal_soak_tally holds one struct tally. */

#ifndef IBAL_TESTS_SOAK_COUNTS_H
#define IBAL_TESTS_SOAK_COUNTS_H

#include <linux/types.h>

/* The links are called soak0 and soak1. */
#define LINK_PREFIX	"soak"
#define LINKS		2
/* A fixture that has verified this many transfers is under load. */
#define FULL_LOAD	12

enum soak_context { IN_PROCESS, IN_SOFTIRQ, IN_HARDIRQ, CONTEXTS };

enum soak_count {
	/* Operations in every context */
	MAD_HELD, MAD_SENT, MR_HELD, MR_ASKED, MR_TRANSFER, DROP_IN_HELD, FMR_POOL_TRANSFER,
	REGION_TRANSFER, LEASE_FOUND,
	/* Operations that sleep */
	FIRST_SLEEPING,
	MAD_REQUEST = FIRST_SLEEPING, MR_REVOKED, DROP_IN_TRANSFER, FMR_TRANSFER, LEASE_TRANSFER,
	USER_LEASE, USER_REGION,
	/* Disturbances */
	FIRST_DISTURBANCE,
	UNPLUG = FIRST_DISTURBANCE, LOADED_UNPLUG, QP_ERROR, QP_DEAD_KEY, QP_DESTROYED,
	OBJECT_DESTROYED, HANDLES_DROPPED, CPU_OFFLINE, POOL_SHRUNK, FMR_POOL_SHRUNK, CACHE_SHRUNK,
	RECLAIM, REMAP, DEATH, RELOAD, RUST_RELOAD, REGIONS_RELOAD,
	COUNTS
};

struct tally {
	__u64 counts[COUNTS][CONTEXTS];
	/* The transfers that each link's fixture has verified; 0 while it has none at work. */
	__u64 load[LINKS];
	__u64 faults;
};

#endif /* IBAL_TESTS_SOAK_COUNTS_H */
