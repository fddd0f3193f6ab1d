/* SPDX-License-Identifier: GPL-2.0 */
/* What ibal_soak_tally keeps for the soak's ULP, across its reloads. */

#ifndef IBAL_TESTS_SOAK_TALLY_H
#define IBAL_TESTS_SOAK_TALLY_H

#include <linux/atomic.h>
#include <linux/prandom.h>

#include "counts.h"

struct live_tally {
	atomic64_t counts[COUNTS][CONTEXTS];
	atomic64_t load[LINKS];
	atomic64_t faults;
	/* These deal out the disturbances in turn, so that a short run has them all. */
	atomic_t fixtures, qp_failures;
};

extern struct live_tally soak_tally;

/* Starts the next of the generators that the run's seed stands for. */
void soak_seed(struct rnd_state *random);

#endif /* IBAL_TESTS_SOAK_TALLY_H */
