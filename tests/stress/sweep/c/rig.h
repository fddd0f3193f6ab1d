/* SPDX-License-Identifier: GPL-2.0 */
/* What each round of a story in C starts with: a client, a lent PD, and memory with a pattern. */

#ifndef IBAL_TESTS_SWEEP_RIG_H
#define IBAL_TESTS_SWEEP_RIG_H

#include <rdma/ibal.h>

#include "common/loopback_qp.h"
#include "../sweep.h"

#define RIG_PAGES	3
#define RIG_BYTES	(RIG_PAGES * PAGE_SIZE)
#define ALL_RIGHTS	(IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_READ | IB_ACCESS_REMOTE_WRITE)
#define BOTH_MOCKS	"mock_bounce mock_iommu"
/* What it takes to make a QP of ibal's own. */
#define NEW_QUEUE	"create_cq create_qp modify_qp"

struct rig {
	struct ib_device *ib_device;
	struct ibal_client *client;
	struct ibal_device *device;
	struct ib_pd *pd;
	struct ibal_domain *domain;
	/* The same bytes in each. The pages are those of @memory. */
	u8 *memory;
	struct page *pages[RIG_PAGES];
	void __user *user;
	u64 addresses[RIG_PAGES];
	struct loopback lent;
	struct completion called;
	void *handles[12];
	int handle_count;
};

extern struct rig rig;

struct story {
	struct sweep_story sweep;
	void (*tell)(void);
};

void rig_run(const struct sweep_story *story, const char *device);
void rig_tidy(bool kept);
#define STORY(name, devices) { { #name, devices, rig_run, rig_tidy }, name }

/* Each ends with an empty one. */
extern const struct story tree_stories[], mad_stories[], fast_reg_stories[], fmr_stories[],
	region_stories[], mr_pool_stories[];

/* Puts @handle after the client has been closed. */
void *keep(void *handle);
#define MADE(faults, call) keep(SWEPT_AS(#call, faults, call))

/* These make their part of the rig, once in a round. */
struct ibal_queue *rig_queue(void);
struct ibal_supplied_queue rig_via(void);
void __user *rig_user(void);
const u64 *rig_addresses(void);

/* Waits for one complete() of &rig.called. */
bool was_called(void);

/* Whether a peer reads the last bytes of the pattern's first @length through the key. */
bool key_works(u64 address, u32 rkey, size_t length);
bool key_is_dead(u64 address, u32 rkey);

#endif /* IBAL_TESTS_SWEEP_RIG_H */
