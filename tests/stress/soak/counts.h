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
	REGION_TRANSFER, LEASE_FOUND, FMR_HELD,
	/* Operations that sleep */
	FIRST_SLEEPING,
	MAD_REQUEST = FIRST_SLEEPING, MR_REVOKED, DROP_IN_TRANSFER, FMR_TRANSFER, LEASE_TRANSFER,
	USER_LEASE, USER_REGION, FMR_UNMAPPED_ASYNC, FMR_RELEASED, FMR_RELEASED_ASYNC,
	LEASE_RELEASED, LEASE_RELEASED_ASYNC,
	/* Disturbances */
	FIRST_DISTURBANCE,
	UNPLUG = FIRST_DISTURBANCE, LOADED_UNPLUG, QP_ERROR, QP_DEAD_KEY, QP_DESTROYED,
	OBJECT_DESTROYED, HANDLES_DROPPED, CPU_OFFLINE, POOL_SHRUNK, FMR_POOL_SHRUNK, CACHE_SHRUNK,
	RECLAIM, REMAP, DEATH, RELOAD, RUST_RELOAD, LOAD_RELOAD, REGIONS_RELOAD, SIW_UNPLUG,
	MOCK_UNPLUG, SLOW_STOP, SLOW_AVAILABLE, SLOW_MAD_CALLBACK,
	COUNTS
};

/* Where the ULP in Rust works. rust/ibal_soak_rust.rs mirrors this. */
enum soak_provider { ON_RXE, ON_SIW, ON_MOCK_BOUNCE, ON_MOCK_IOMMU, PROVIDERS };

/* Its operations, which it names. Each must happen on every provider that does not lack it. */
static const struct {
	const char *name;
	__u8 lacking[PROVIDERS];
} rust_operations[] = {
	{ .name = "MR exposed" },
	{ .name = "MR invalidated by the peer" },
	{ .name = "MR revoked" },
	{ .name = "MR for local use" },
	{ .name = "chain from storage" },
	{ .name = "FMR transfer" },
	{ .name = "FMR transfer, async" },
	{ .name = "FMR pool transfer" },
	{ .name = "FMR pool transfer, async" },
	{ "region transfer", { [ON_MOCK_BOUNCE] = 1 } },
	{ "lease transfer", { [ON_MOCK_BOUNCE] = 1 } },
	{ "lease transfer, async", { [ON_MOCK_BOUNCE] = 1 } },
	{ "MAD sent to an endpoint", { [ON_SIW] = 1 } },
	{ "MAD request to an agent", { [ON_SIW] = 1, [ON_MOCK_BOUNCE] = 1, [ON_MOCK_IOMMU] = 1 } },
	{ .name = "slow completion" },
	{ .name = "slow available" },
	{ .name = "slow when_released" },
};

#define RUST_OPERATIONS ((int)(sizeof(rust_operations) / sizeof(*rust_operations)))

struct tally {
	__u64 counts[COUNTS][CONTEXTS];
	__u64 rust[RUST_OPERATIONS][PROVIDERS];
	/* The transfers that each link's fixture has verified; 0 while it has none at work. */
	__u64 load[LINKS];
	__u64 faults;
};

#endif /* IBAL_TESTS_SOAK_COUNTS_H */
