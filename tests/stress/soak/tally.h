/* SPDX-License-Identifier: GPL-2.0 */
/* What ibal_soak_tally keeps for the soak's ULPs, across their reloads. */

#ifndef IBAL_TESTS_SOAK_TALLY_H
#define IBAL_TESTS_SOAK_TALLY_H

#include <linux/atomic.h>
#include <linux/prandom.h>
#include <linux/workqueue.h>

#include "counts.h"

struct live_tally {
	atomic64_t counts[COUNTS][CONTEXTS];
	atomic64_t rust[RUST_OPERATIONS][PROVIDERS];
	atomic64_t load[LINKS];
	atomic64_t faults;
	/* These deal out the disturbances in turn, so that a short run has them all. */
	atomic_t fixtures, qp_failures, releases;
	/* In jiffies: when each kind of slow callback last began to sleep. */
	unsigned long slept[COUNTS];
};

extern struct live_tally soak_tally;

/* Starts the next of the generators that the run's seed stands for. */
void soak_seed(struct rnd_state *random);

/* For the ULP in Rust. An operation that counts.h does not name is a fault. */
extern struct workqueue_struct *soak_rust_threads;
u32 soak_next_seed(void);
bool soak_rust_applies(const char *operation, enum soak_provider provider);
void soak_rust_count(const char *operation, enum soak_provider provider);
void soak_rust_fault(void);

#endif /* IBAL_TESTS_SOAK_TALLY_H */
