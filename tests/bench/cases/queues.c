// SPDX-License-Identifier: GPL-2.0
/*
 * args[0] idle queues that share a pool, on the null provider. There are 32 MRs for each, which
 * with args[1] are in a reserve. The queues are all lent from one QP, which ibal does not mind.
 */

#include "lent.h"

#define MRS_EACH 32

struct connection {
	struct ibal_queue *queue;
	struct ibal_fast_reg_pool *reserve;
};

struct queues {
	struct lent lent;
	struct ibal_fast_reg_pool *pool;
	struct connection *connections;
	size_t count;
	struct ibal_mr *held;
};

static int queues_setup(void *state, const struct bench_env *env)
{
	u32 shared = env->args[1] ? MRS_EACH : MRS_EACH * env->args[0];
	struct ibal_fast_reg_attr attr = { .min = shared, .max = shared, .max_pages = 1 };
	struct queues *all = state;
	int error;

	all->connections = kvzalloc_objs(*all->connections, env->args[0]);
	if (!all->connections)
		return -ENOMEM;
	error = lent_setup(&all->lent, env, IB_POLL_DIRECT, 1) ?:
		bench_keep(all->pool, ibal_fast_reg_pool_create(all->lent.domain, &attr));
	while (!error && all->count < env->args[0]) {
		struct connection *next = &all->connections[all->count++];

		error = bench_keep(next->queue, lend_queue(&all->lent));
		if (!error && env->args[1])
			error = bench_keep(next->reserve,
					   ibal_fast_reg_reserve(all->pool, MRS_EACH));
	}
	return error;
}

static void put_connection(struct connection *connection)
{
	ibal_put(connection->queue);
	ibal_put(connection->reserve);
}

/* It runs once for each set-up. */
static int close_each(void *state, struct bench_thread *thread, u64 count)
{
	struct queues *all = state;
	int error = count == 1 && all->count ? 0 : -EINVAL;

	while (!error && all->count) {
		struct connection *last = &all->connections[--all->count];

		error = ibal_destroy(last->queue);
		if (!error && last->reserve)
			error = ibal_destroy(last->reserve);
		put_connection(last);
	}
	return error;
}

/* With the last reserve empty, each get from it borrows from the pool. */
static int borrow_setup(void *state, const struct bench_env *env)
{
	struct queues *all = state;

	return queues_setup(state, env) ?:
	       bench_keep(all->held,
			  ibal_mr_get_many(all->connections[all->count - 1].reserve, 0, MRS_EACH));
}

static int borrow(void *state, struct bench_thread *thread, u64 count)
{
	struct queues *all = state;
	int error = 0;

	while (!error && count--)
		error = ibal_mr_put(ibal_mr_get(all->connections[all->count - 1].reserve, 0));
	return error;
}

static void queues_finish(void *state)
{
	struct queues *all = state;

	if (all->held)
		ibal_mr_put(all->held);
	lent_finish(&all->lent);
	while (all->count)
		put_connection(&all->connections[--all->count]);
	kvfree(all->connections);
	ibal_put(all->pool);
}

const struct bench_loop bench_queues_loops[] = {
	{ "c/close", sizeof(struct queues), queues_setup, close_each, queues_finish },
	{ "c/borrow", sizeof(struct queues), borrow_setup, borrow, queues_finish },
	{}
};
