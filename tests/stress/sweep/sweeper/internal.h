/* SPDX-License-Identifier: GPL-2.0 */

#ifndef IBAL_TESTS_SWEEPER_INTERNAL_H
#define IBAL_TESTS_SWEEPER_INTERNAL_H

#include <rdma/ibal.h>

#include "mock/mock.h"
#include "../sweep.h"

enum { FAULT_MEMORY, FAULT_BACKGROUND, FAULT_DMA_MAP, FAULT_KINDS = 16 };

struct fault {
	const char *name;
	/* How the names of the devices that have it begin. */
	const char *devices;
	/* For a verb. */
	atomic_t *countdown;
};

extern const struct fault faults[FAULT_KINDS];

extern struct module *ibal_module;

int faults_init(struct ib_device *bouncing);
void faults_exit(void);
/* Has the @nth use from now fail, or none for 0. Returns what was left of the last count. */
int fault_swap(int kind, int nth);
/* Whether a fault has struck a kmalloc() since this was last asked. */
bool kmalloc_failed(void);

enum { OBJECTS, HANDLES, PDS, CQS, QPS, MRS, CM_IDS, MOCK_MRS, MAPPINGS, PINS, COUNTS };

/* All that a story could leak, but for the heap, which kmemleak watches. */
struct census {
	long counts[COUNTS];
};

/* In a process. Call census_close() even after a failure. */
int census_open(void);
void census_close(void);
void census_take(struct census *census);
/* Waits for the counts from @first to @last to be as they were, and complains if not. */
void census_expect(const struct census *before, int first, int last);

#endif /* IBAL_TESTS_SWEEPER_INTERNAL_H */
