/* SPDX-License-Identifier: GPL-2.0 */
/* What each round of a story in C starts with: a client, a lent PD, and memory with a pattern. */

#ifndef IBAL_TESTS_SWEEP_FIXTURE_H
#define IBAL_TESTS_SWEEP_FIXTURE_H

#include <rdma/ibal.h>

#include "common/qp.h"
#include "../sweep.h"

#define FIX_PAGES	3
#define FIX_BYTES	(FIX_PAGES * PAGE_SIZE)
#define BOTH_MOCKS	"mock_bounce mock_iommu"
/* What it takes to make a QP of ibal's own. */
#define NEW_QUEUE	"create_cq create_qp modify_qp"

struct fixture {
	struct ib_device *ib_device;
	struct ibal_client *client;
	struct ibal_device *device;
	struct ib_pd *pd;
	struct ibal_domain *domain;
	/* The same bytes in each. The pages are those of @memory. */
	u8 *memory;
	struct page *pages[FIX_PAGES];
	void __user *user;
	u64 addresses[FIX_PAGES];
	struct loopback lent;
	struct completion called;
	void *handles[12];
	int handle_count;
};

extern struct fixture fix;

struct story {
	struct sweep_story sweep;
	void (*tell)(void);
};

void fix_run(const struct sweep_story *story, const char *device);
void fix_tidy(bool kept);
#define STORY(name, devices) { { #name, devices, fix_run, fix_tidy }, name }

/* Each ends with an empty one. */
extern const struct story tree_stories[], mad_stories[], fast_reg_stories[], fmr_stories[],
	region_stories[], mr_pool_stories[], conn_stories[];

/* The client of the module's connections stays open, so call this before anything is counted. */
void conn_open_client(void);

/* Puts @handle after the client has been closed. */
void *keep(void *handle);
#define MADE(faults, call) keep(SWEPT_AS(#call, faults, call))

/* These make their part of the fixture, once in a round. */
struct ibal_queue *fix_queue(void);
struct ibal_supplied_queue fix_via(void);
void __user *fix_user(void);
const u64 *fix_addresses(void);

/* Waits for one complete() of &fix.called. */
bool was_called(void);

/* Whether a peer reads the last bytes of the pattern's first @length through the key. */
bool key_works(u64 address, u32 rkey, size_t length);
bool key_is_dead(u64 address, u32 rkey);

#endif /* IBAL_TESTS_SWEEP_FIXTURE_H */
