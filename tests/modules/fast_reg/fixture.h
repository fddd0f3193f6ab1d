/* SPDX-License-Identifier: GPL-2.0 */
/* A C ULP's own PD and connected QPs, lent to ibal, with a pool and a peer's view. */

#ifndef IBAL_TESTS_FAST_REG_RIG_H
#define IBAL_TESTS_FAST_REG_RIG_H

#include <kunit/test.h>
#include <rdma/ibal.h>

#include "common/iwarp_pair.h"
#include "mock/mock.h"

#define RIG_PAGES	8
#define RIG_BYTES	(RIG_PAGES * PAGE_SIZE)
#define RIG_MRS		4
#define MR_PAGES	4
#define PEER_MAY_READ	IB_ACCESS_REMOTE_READ
#define PEER_MAY_WRITE	(IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_WRITE)

#define EXPECT(actual, expected) KUNIT_EXPECT_EQ(test, (long)(actual), (long)(expected))
#define ASSERT(actual, expected) KUNIT_ASSERT_EQ(test, (long)(actual), (long)(expected))

struct link {
	/* One QP is both ends, except on iWARP. */
	struct ib_qp *qp, *peer;
	struct iwarp_pair pair;
	struct ibal_queue *queue;
	int stops;
};

/* A signalled request's end. */
struct outcome {
	struct ib_cqe cqe;
	struct completion done;
	struct ib_wc wc;
};

struct rig {
	const char *device_name;
	struct ib_device *ib_device;
	bool iwarp;
	struct ibal_client *client;
	struct ibal_device *device;
	struct ib_pd *pd;
	struct ib_cq *cq;
	struct ibal_domain *domain;
	struct ibal_fast_reg_pool *pool;
	struct link links[8];
	unsigned int link_count;
	/* Contiguous. The ULP's pages, and the peer's buffer. */
	u8 *memory, *peer;
	struct page *pages[RIG_PAGES];
	struct outcome sent, received;
};

const void *rig_devices(struct kunit *test, const void *previous, char *description);
#define ON_EACH_DEVICE(name) KUNIT_CASE_PARAM(name, rig_devices)

/* On the case's device, or else on the mock. @attr may be NULL, for RIG_MRS of MR_PAGES. */
struct rig *rig_open(struct kunit *test, const struct ibal_fast_reg_attr *attr);
struct rig *rig_open_on(struct kunit *test, const char *device_name,
			const struct ibal_fast_reg_attr *attr);
void rig_exit(struct kunit *test);
struct link *rig_link(struct kunit *test);
struct ibal_fast_reg_info rig_info(struct kunit *test);

/* Maps the first @length bytes of the rig's pages. */
struct ibal_mr *rig_map(struct kunit *test, size_t length, u32 access);
/* Posts the registrations and a signalled request behind them, and returns its status. */
int rig_register(struct kunit *test, struct link *link, struct ibal_mr *set);
/* Posts the invalidations, if any, and returns what ibal_mr_complete() does. */
int rig_invalidate(struct kunit *test, struct link *link, struct ibal_mr *set);
struct ibal_mr_desc rig_describe(struct kunit *test, struct ibal_mr *mr);

/* The peer's transfers, between @desc and its own buffer from @offset. They return the status. */
int peer_access(struct kunit *test, struct link *link, enum ib_wr_opcode opcode,
		struct ibal_mr_desc desc, size_t offset);
/* On a new link, since a refusal ends one. */
void expect_refused(struct kunit *test, enum ib_wr_opcode opcode, struct ibal_mr_desc desc);
/* Registers @set, lets the peer move all its bytes, and invalidates it. Returns how many. */
size_t rig_transfer(struct kunit *test, struct link *link, struct ibal_mr *set,
		    enum ib_wr_opcode opcode);
/* The peer sends a message that invalidates @rkey. Returns the key that the receive reports. */
u32 peer_invalidate(struct kunit *test, struct link *link, u32 rkey);

#endif /* IBAL_TESTS_FAST_REG_RIG_H */
