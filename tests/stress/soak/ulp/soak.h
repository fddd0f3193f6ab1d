/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The soak's ULP. A site is a link. It has one fixture at a time: a lent PD with one of each pool,
 * and two timers that use them. A fixture's lanes each have a thread, and a loopback QP.
 *
 * Nothing here stops for a teardown. The load goes on until ibal refuses it, and the PD and QPs
 * are freed when ibal says that it has let go of them.
 */

#ifndef IBAL_TESTS_SOAK_H
#define IBAL_TESTS_SOAK_H

#include <linux/delay.h>
#include <linux/hrtimer.h>
#include <rdma/ibal.h>

#define LOOPBACK_DEPTH		32
#include "common/context.h"
#include "common/env.h"
#include "common/qp.h"
#include "../tally.h"

#define LANES		2
#define IOS		2
#define PARKED		4
/* A callback of each kind sleeps for SLOW_MS, at most once in SLOW_PERIOD seconds. */
#define SLOW_MS		500
#define SLOW_PERIOD	5
/* A transfer stays within this many bytes of the boundary between two pages. */
#define EDGE		256

/* One transfer between two pages, which get a key, and a flat buffer. */
struct probe {
	u8 *memory, *flat;
	/* The pages of "memory", in the order of this transfer. */
	struct page *pages[2];
	/* From the start of the first page. */
	u32 offset, length;
	bool to_pages;
	/* What the bytes on both sides of the boundary must be afterwards. */
	u8 expected[2 * EDGE] __aligned(8);
};

/* A transfer through a fast registration, which any context starts and its completions finish. */
struct io {
	struct lane *lane;
	atomic_t busy;
	struct probe probe;
	struct ibal_mr *set;
	struct ib_cqe cqe;
	enum soak_context started_in;
};

struct lane {
	struct fixture *fix;
	struct work_struct thread;
	struct rnd_state random;
	struct probe probe;
	struct io ios[IOS];
	struct ibal_fmr *fmr;
	struct ibal_cache_owner *owner;
	/* Under RCU, others may use the queue while this is set. */
	bool open;
	/* The QP is being failed on purpose. */
	bool failing;
	struct ibal_queue *queue;
	/* Valid while the queue is entered. */
	struct loopback own;
	struct completion released;
};

struct ticker {
	struct fixture *fix;
	struct hrtimer timer;
	struct rnd_state random;
};

struct fixture {
	struct site *site;
	struct ib_pd *pd;
	u32 local_dma_lkey;
	struct rdma_ah_attr path;
	struct completion released;
	/* A teardown has been asked for, or is about to be. */
	bool doomed;
	bool stopping;
	atomic_t transfers, mappings;
	/* Those of fmr_hold() that have not ended. */
	atomic_t async_mappings;
	/* Callbacks that ibal has promised and not yet made. */
	atomic_t owed;

	struct ibal_domain *domain;
	struct ibal_pool_key *key;
	struct ibal_address *address;
	struct ibal_mad_endpoint *endpoint;
	struct ibal_mad_agent *agent;
	struct ibal_fast_reg_pool *mrs, *reserve;
	struct ibal_mr_waiter *waiter;
	/* The first is lazy. */
	struct ibal_fmr_pool *fmrs, *default_fmrs;
	struct ibal_cache *cache;
	struct ibal_cache_owner *owner;

	/* The probes' flat buffers, which are leased for the fixture's whole life. */
	u8 *flats;
	struct ibal_lease flats_lease;

	/* What one context has got, for another to give back. */
	struct ibal_mad *parked_mads[PARKED];
	struct ibal_mr *parked_sets[PARKED];
	struct ibal_fmr_mapping *parked_mapping;
	struct ibal_region *parked_region;

	struct ticker tickers[2];
	struct lane lanes[LANES];
};

struct site {
	struct work_struct thread;
	struct rnd_state random;
	int link;
	struct ibal_device *device;
	/* Held around the verbs that make something, which are safe until the fixture is doomed. */
	struct mutex lock;
	struct ib_device *ib_device;
	bool gone;
	struct completion removed;
	/* The fixture has been built, and nothing has begun to end it. */
	bool at_work;
	unsigned long last_transfer;
};

/* site.c */
extern struct workqueue_struct *soak_threads;
extern struct ibal_mad_pool *soak_mads;
bool site_is_going(const struct site *site);

/* fixture.c */
void fix_live(struct site *site);
void fix_burst(struct fixture *fix, struct rnd_state *random);

/* lane.c */
void lane_run(struct work_struct *thread);
bool lane_post_and_wait(struct lane *lane, struct ib_send_wr *first, struct ib_send_wr *last);
bool lane_transfer(struct lane *lane, u64 address, u32 rkey);

/* probe.c */
void pattern_fill(void *bytes, size_t size, u32 seed);
bool pattern_holds(const void *bytes, size_t size, u32 seed);
void probe_prepare(struct probe *probe, struct rnd_state *random, bool any_order);
void probe_request(struct probe *probe, struct fixture *fix, struct ib_rdma_wr *wr,
		   struct ib_sge *sge, u64 address, u32 rkey);
void probe_verify(struct probe *probe, struct fixture *fix);

/* mad.c */
bool mad_set_up(struct fixture *fix);
void mad_hold(struct fixture *fix, struct rnd_state *random);
void mad_send(struct fixture *fix, struct rnd_state *random);
void mad_request(struct lane *lane);
void mad_unpark(struct fixture *fix);

/* fast_reg.c */
bool mr_set_up(struct fixture *fix);
void mr_hold(struct fixture *fix, struct rnd_state *random);
void mr_ask(struct fixture *fix, struct rnd_state *random);
void mr_start_io(struct lane *lane, struct rnd_state *random);
void mr_transfer_and_revoke(struct lane *lane);
void mr_unpark(struct fixture *fix);

/* drop_in.c */
int drop_in_set_up(struct ib_qp *qp);
void drop_in_hold(struct lane *lane, struct rnd_state *random);
void drop_in_transfer(struct lane *lane);

/* lasting.c */
bool lasting_set_up(struct fixture *fix);
void prepare_page_list(struct lane *lane, u64 *pages);
void fmr_transfer(struct lane *lane);
bool fmr_use_dead_key(struct lane *lane);
void fmr_pool_transfer(struct lane *lane);
void region_transfer(struct lane *lane);
void lease_transfer(struct lane *lane);
void lease_find(struct fixture *fix, struct rnd_state *random);
void lasting_unpark(struct fixture *fix);

/* release.c */
void release_and_try_key(struct lane *lane);
void fmr_hold(struct fixture *fix);

static inline u32 below(struct rnd_state *random, u32 bound)
{
	return reciprocal_scale(prandom_u32_state(random), bound);
}

static inline enum soak_context this_context(void)
{
	return in_hardirq() ? IN_HARDIRQ : in_serving_softirq() ? IN_SOFTIRQ : IN_PROCESS;
}

static inline void count_in(enum soak_count what, enum soak_context where)
{
	atomic64_inc(&soak_tally.counts[what][where]);
}

static inline void count(enum soak_count what)
{
	count_in(what, this_context());
}

/* Has a callback sleep, unless one of its kind did lately. An unplug waits for it, so not long. */
static inline void sometimes_sleep(enum soak_count what)
{
	unsigned long last = READ_ONCE(soak_tally.slept[what]);

	if (time_in_range(jiffies, last, last + secs_to_jiffies(SLOW_PERIOD)) ||
	    cmpxchg(&soak_tally.slept[what], last, jiffies) != last)
		return;
	msleep(SLOW_MS);
	count(what);
}

static inline bool holds_at(bool condition, const char *what, const char *in, long value)
{
	if (!condition && atomic64_inc_return(&soak_tally.faults) <= 20)
		pr_err("ibal_soak: fault in %s: %s gives %ld\n", in, what, value);
	return condition;
}

static inline bool fix_is_doomed(const struct fixture *fix)
{
	return READ_ONCE(fix->doomed) || site_is_going(fix->site);
}

static inline bool lane_is_doomed(const struct lane *lane)
{
	return READ_ONCE(lane->failing) || fix_is_doomed(lane->fix);
}

static inline bool fix_outcome(long result, const struct fixture *fix, const char *what,
			       const char *in)
{
	holds_at(result >= 0 || (result == -ENODEV && fix_is_doomed(fix)), what, in, result);
	return result >= 0;
}

static inline bool lane_outcome(long result, const struct lane *lane, const char *what,
				const char *in)
{
	bool of_an_end = result == -ENODEV || result == -ECANCELED || result == -ECONNABORTED;

	holds_at(result >= 0 || (of_an_end && lane_is_doomed(lane)), what, in, result);
	return result >= 0;
}

/* Each of these tells whether all went well, and counts a fault unless an end explains why not. */
#define holds(condition)	holds_at(condition, #condition, __func__, 0)
#define ok(fix, result)		fix_outcome(result, fix, #result, __func__)
#define made(fix, object)	fix_outcome(PTR_ERR_OR_ZERO(object), fix, #object, __func__)
#define lane_ok(lane, result)	lane_outcome(result, lane, #result, __func__)

/* As made(), for a get that may find its pool empty. */
static inline bool got(const struct fixture *fix, const void *entry)
{
	return PTR_ERR(entry) != -EAGAIN && made(fix, entry);
}

#endif /* IBAL_TESTS_SOAK_H */
