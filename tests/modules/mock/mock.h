/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A provider that reaches memory only by DMA address, unlike rxe and siw, and
 * that fails on request. Its QPs talk to other QPs of the same device, and do
 * their work within the post.
 *
 * "mock_bounce" has a plain DMA device, which bounces under swiotlb=force.
 * "mock_iommu" is there if the machine has an IOMMU, which merges entries. It
 * also has MRs with gaps.
 *
 * With the parameter "fabric", there are "mock_ib0" and "mock_ib1" instead. Their
 * ports are cabled back to back, have QP0 and QP1, and wait for a subnet manager.
 * Only datagrams cross the link. Of those on QP1, "lose" set to n drops the nth
 * next, and "repeat" delivers each twice. A write to "ib0" or "ib1" gives that
 * end a personality.
 *
 * The parameter "personality" has the other devices pass for a real driver: see
 * personality.c.
 *
 * For scripts, the parameter "keeps_qps" fails every destruction of a QP, and a
 * write to "die" reports a fatal error, after which nothing is posted or flushed.
 */

#ifndef IBAL_TESTS_MOCK_H
#define IBAL_TESTS_MOCK_H

#include <rdma/ib_verbs.h>

#define MOCK_LID	7
#define MOCK_MAX_PAGES	256
/* An MR's pages are the CPU's, or these. */
#define MOCK_LARGE_PAGE	(16 * PAGE_SIZE)
/* With some personalities: what 4 KiB are to a CPU with 16 KiB pages. */
#define MOCK_SMALL_PAGE	(PAGE_SIZE / 4)
/* The longest entry that the IOMMU of "mock_iommu" makes. */
#define MOCK_MAX_SEGMENT (16 * PAGE_SIZE)

/* What tests can set and read, for all devices. A "fail_" count of n fails the nth next call. */
struct ibal_mock {
	atomic_t fail_query_port;
	atomic_t fail_alloc_pd;
	atomic_t fail_create_ah;
	atomic_t fail_create_cq;
	atomic_t fail_create_qp;
	atomic_t fail_modify_qp;
	atomic_t fail_destroy_qp;
	atomic_t fail_alloc_mr;
	atomic_t fail_map_mr;
	/* As on hns without memory: the call returns 0, and leaves the MR as it was. */
	atomic_t fail_map_mr_silently;
	atomic_t fail_check_mr;
	atomic_t fail_dereg_mr;
	/* As on cxgb4 during a Terminate: that many moves to the error state fail with -EINVAL. */
	atomic_t refuse_error_state;
	/* These count work requests, so that a post can fail halfway. */
	atomic_t fail_send_wr;
	atomic_t fail_recv_wr;
	/* That request is taken, and neither runs nor completes. */
	atomic_t lose_send_wr;
	/* Unless 0: every registration at this address completes with an error. */
	u64 bad_iova;
	/* Every allocation of an MR fails. */
	bool no_new_mrs;
	/* New MRs differ in their lkeys by the low byte at most. */
	bool one_lkey;
	/* Entering the error state completes nothing, as on a dead device. */
	bool no_flush;
	/* Mapping marks a list as bounced, and fails on a marked one. Not on "mock_iommu". */
	bool marks_lists;
	/* A remote key may outlive its DMA mapping. Otherwise that warns, on "mock_iommu". */
	bool lazy_keys;
	/* What ib_check_mr_status() reports, once, for an integrity MR. */
	struct ib_mr_status mr_status;

	atomic_t doorbells;
	atomic_t completions;
	atomic_t mrs;
	/* The page size of the last mapping. */
	u32 page_size;
	/* A bit for each rate that an address handle was made with. */
	unsigned long static_rates;
};

extern struct ibal_mock ibal_mock;

/* The doorbells, completions and MRs of ibal_mock, for tests in Rust. */
void ibal_mock_counts(u32 counts[3]);

/* The next request that fails completes twice, as on siw. Its CQ must poll in a workqueue. */
void ibal_mock_repeat_next_failure(bool repeat);

/* Changes the personality of both devices, or with NULL back. They must have no MRs. */
int ibal_mock_impersonate(const char *name);

/* Adds "mock_spare", a twin of "mock_bounce", and removes it if it is there. */
int ibal_mock_add_spare(void);
void ibal_mock_remove_spare(void);

/* Sets the max_msg_sz that the ports report, which is 0 at first. Nothing enforces it. */
void ibal_mock_limit_messages(u32 bytes);

/* The next softirq to arm a CQ takes its time over that. */
void ibal_mock_delay_next_arming(void);

/*
 * Tries every key at once: stores up to @max of the keys with remote rights that are valid on any
 * device, and returns how many there are.
 */
int ibal_mock_open_keys(u32 *keys, int max);

/* Fails the next deregistration. The test then has to free that MR, before its PD. */
void ibal_mock_keep_next_mr(void);
int ibal_mock_free_kept_mr(void);

/*
 * Frees the MR and the QPs whose destruction failed, and the CQs and PDs that ibal left under
 * them. Their clients must be closed, and no other may use the mock. Returns whether the device
 * could still reach memory through one, and warns if that memory was unmapped.
 */
bool ibal_mock_reap(void);

#endif /* IBAL_TESTS_MOCK_H */
