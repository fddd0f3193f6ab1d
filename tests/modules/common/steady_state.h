/* SPDX-License-Identifier: GPL-2.0 */
/* Tells whether a pool's get and put stay on their per-CPU path. Needs the debug kernel. */

#ifndef IBAL_TESTS_STEADY_STATE_H
#define IBAL_TESTS_STEADY_STATE_H

#include <kunit/test.h>
#include <linux/sched.h>

/*
 * A lock that a hard interrupt may take turns interrupts off, and so does any allocation under
 * kmemleak. Lockdep counts that for each task. It also counts real interrupts, so one round without
 * an event is the proof, and there are enough rounds to get past a pool's warm-up.
 */
static inline void expect_no_lock_or_allocation(struct kunit *test, int (*get_and_put)(void *),
						void *pool)
{
	bool quiet = false;

	for (int round = 0; round < 1000 && !quiet; round++) {
		unsigned int events = READ_ONCE(current->irqtrace.irq_events);
		int error = get_and_put(pool);

		quiet = READ_ONCE(current->irqtrace.irq_events) == events;
		KUNIT_ASSERT_EQ(test, error, 0);
	}
	KUNIT_EXPECT_TRUE(test, quiet);
}

#endif /* IBAL_TESTS_STEADY_STATE_H */
