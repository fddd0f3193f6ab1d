/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The fault sweeper. A story is a short piece of a ULP, from opening its client to closing it,
 * whose calls are marked. It is run once without a fault, to see what each call uses. Then it is
 * run again for each marked call, each kind of fault, and each n, with the nth use failing.
 *
 * The kinds are "memory" (the caller's slab and page allocations), "background" (those of ibal's
 * work items and of CQ polling meanwhile), "dma_map", and the mock's "fail_" counts by their verbs.
 */

#ifndef IBAL_TESTS_SWEEP_H
#define IBAL_TESTS_SWEEP_H

#include "common/env.h"

struct sweep_story {
	const char *name;
	/* The names of the devices to run on, with spaces between. One may be "under_test". */
	const char *devices;
	void (*run)(const struct sweep_story *story, const char *device);
	/* Optional. Frees what was lent to ibal; but no memory if a key that has it was @kept. */
	void (*tidy)(bool kept);
};

/* In a process. For each device it logs the faults of each call, and then "pass" or "fail". */
void sweep(const struct sweep_story *story);

/* For a story that is running. */
struct ib_device *sweep_device(const char *name);

/*
 * Marks the start of a call, which the address of @call identifies. The story fails unless each of
 * the @faults that the device has is injected here. With "none", the call must not allocate.
 */
void sweep_begin(const char *call, const char *faults);

/*
 * Marks its end, with its errno, or any other value for a success. The story fails if no fault
 * explains an error. Returns whether to repeat the call, which then has to succeed.
 */
bool sweep_end(long result);

/* Fails the story. */
void sweep_complain(const char *what, int line);

#define SWEPT_AS(name, faults, call) ({			\
	typeof(call) __result;				\
							\
	do {						\
		sweep_begin(name, faults);		\
		__result = (call);			\
	} while (sweep_end((long)__result));		\
	__result;					\
})
#define SWEPT(faults, call) SWEPT_AS(#call, faults, call)

#define ENSURE(condition) ((condition) || (sweep_complain(#condition, __LINE__), false))

#endif /* IBAL_TESTS_SWEEP_H */
