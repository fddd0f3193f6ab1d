/* SPDX-License-Identifier: GPL-2.0 */
/* Callbacks that sleep until their case ends, and ones that report their context. */

#ifndef IBAL_TESTS_SLEEPERS_H
#define IBAL_TESTS_SLEEPERS_H

#include "fast_reg/fixture.h"

static struct {
	atomic_t asleep;
	struct completion wake;
	/* Callbacks that have flushed ordinary work, and those for which the kernel forbids it. */
	atomic_t flushed, forbidden;
} sleepers;

#define WAIT_ASLEEP(count) WAIT_UNTIL(atomic_read(&sleepers.asleep) == (count))

static inline void fall_asleep(void *unused)
{
	atomic_inc(&sleepers.asleep);
	wait_for_completion(&sleepers.wake);
}

static inline void wake_sleepers(void)
{
	complete_all(&sleepers.wake);
}

static inline void do_nothing(struct work_struct *work)
{
}

/* The kernel warns of a forbidden flush only once in a boot, so this asks as well. */
static inline void flush_ordinary_work(void *unused)
{
	struct work_struct work;

	INIT_WORK_ONSTACK(&work, do_nothing);
	queue_work(system_dfl_wq, &work);
	flush_work(&work);
	destroy_work_on_stack(&work);
	atomic_add(current_is_workqueue_mem_reclaim(), &sleepers.forbidden);
	atomic_inc(&sleepers.flushed);
}

static inline int sleepers_init(struct kunit *test)
{
	memset(&sleepers, 0, sizeof(sleepers));
	init_completion(&sleepers.wake);
	return 0;
}

#endif /* IBAL_TESTS_SLEEPERS_H */
