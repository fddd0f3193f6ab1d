// SPDX-License-Identifier: GPL-2.0
/* A lane's thread: it connects, runs operations that sleep, fails its QP, and connects again. */

#include "soak.h"

#define PAUSE_MS		100
#define STEPS_PER_FAILURE	50

/* Returns the status of the chain's last request, or an errno. */
static int run_chain(struct lane *lane, struct ib_send_wr *first, struct ib_send_wr *last)
{
	int result = ibal_queue_enter(lane->queue);

	if (result)
		return result;
	result = loopback_run(&lane->own, first, last);
	ibal_queue_leave(lane->queue);
	return result;
}

bool lane_post_and_wait(struct lane *lane, struct ib_send_wr *first, struct ib_send_wr *last)
{
	int status = run_chain(lane, first, last);

	/* A teardown may also kill the key first. */
	if (status == IB_WC_WR_FLUSH_ERR || status == IB_WC_REM_ACCESS_ERR)
		status = -ECANCELED;
	return lane_ok(lane, status) && holds_at(!status, "a work request", __func__, status);
}

/* Runs and verifies the lane's probe, whose first byte has that address under that key. */
bool lane_transfer(struct lane *lane, u64 address, u32 rkey)
{
	struct ib_rdma_wr wr;
	struct ib_sge sge;

	probe_request(&lane->probe, lane->fix, &wr, &sge, address, rkey);
	if (!lane_post_and_wait(lane, &wr.wr, &wr.wr))
		return false;
	probe_verify(&lane->probe, lane->fix);
	return true;
}

static void queue_released(void *context)
{
	struct lane *lane = context;

	loopback_free(&lane->own);
	complete(&lane->released);
}

static void stop_slowly(void *context)
{
	struct lane *lane = context;

	sometimes_sleep(SLOW_STOP);
	ib_drain_qp(lane->own.qp);
}

static bool lane_open(struct lane *lane)
{
	struct ibal_queue_attr attr = {
		.stop = below(&lane->random, 2) ? stop_slowly : NULL, .context = lane,
	};
	struct fixture *fix = lane->fix;

	guard(mutex)(&fix->site->lock);
	if (fix_is_doomed(fix))
		return false;
	WRITE_ONCE(lane->failing, false);
	init_completion(&lane->released);
	lane->queue = NULL;
	if (ok(fix, loopback_make(&lane->own, fix->pd)) && ok(fix, drop_in_set_up(lane->own.qp))) {
		attr.qp = lane->own.qp;
		lane->queue = ibal_queue_lend(fix->domain, &attr);
		if (made(fix, lane->queue) &&
		    ok(fix, ibal_when_released(lane->queue, queue_released, lane))) {
			/* Pairs with the acquire in fix_burst(). */
			smp_store_release(&lane->open, true);
			return true;
		}
	}
	ibal_put(lane->queue);
	loopback_free(&lane->own);
	return false;
}

static void lane_close(struct lane *lane)
{
	WRITE_ONCE(lane->failing, true);
	holds(!ibal_destroy(lane->queue));
	wait_for_completion(&lane->released);
	WRITE_ONCE(lane->open, false);
	synchronize_rcu();
	for (int i = 0; i < IOS; i++)
		while (atomic_read_acquire(&lane->ios[i].busy))
			msleep(20);
	ibal_put(lane->queue);
}

static bool move_to_error(struct lane *lane)
{
	struct ib_qp_attr attr = {};
	bool moved;

	if (!ok(lane->fix, ibal_queue_enter(lane->queue)))
		return false;
	moved = ok(lane->fix, move_qp(lane->own.qp, &attr, IB_QPS_ERR, 0));
	ibal_queue_leave(lane->queue);
	return moved;
}

static void fail_qp(struct lane *lane)
{
	enum soak_count how = QP_ERROR + atomic_fetch_inc(&soak_tally.qp_failures) % 3;
	bool failed;

	WRITE_ONCE(lane->failing, true);
	for (int i = 0; i < IOS; i++)
		mr_start_io(lane, &lane->random);
	if (how == QP_ERROR)
		failed = move_to_error(lane);
	else if (how == QP_DEAD_KEY)
		failed = fmr_use_dead_key(lane);
	else
		failed = ok(lane->fix, ibal_destroy_async(lane->queue));
	if (failed && !fix_is_doomed(lane->fix))
		count(how);
	/* A ULP goes on posting until it notices. */
	mr_start_io(lane, &lane->random);
	msleep(below(&lane->random, PAUSE_MS));
}

static void lane_work(struct lane *lane)
{
	static void (*const operations[])(struct lane *) = {
		mad_request, mr_transfer_and_revoke, drop_in_transfer, fmr_transfer,
		fmr_pool_transfer, fmr_pool_transfer, region_transfer, lease_transfer,
		lease_transfer, release_and_try_key,
	};
	struct rnd_state *random = &lane->random;

	while (!READ_ONCE(lane->fix->stopping)) {
		operations[below(random, ARRAY_SIZE(operations))](lane);
		fix_burst(lane->fix, random);
		if (!below(random, STEPS_PER_FAILURE))
			return fail_qp(lane);
		msleep(below(random, 2 * PAUSE_MS));
	}
}

void lane_run(struct work_struct *thread)
{
	struct lane *lane = container_of(thread, struct lane, thread);

	while (!READ_ONCE(lane->fix->stopping) && lane_open(lane)) {
		lane_work(lane);
		lane_close(lane);
	}
}
