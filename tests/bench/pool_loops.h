/* SPDX-License-Identifier: GPL-2.0 */
/* The loops that every pool and its baselines share. pool_loops.rs has the same in Rust. */

#ifndef _IBAL_BENCH_POOL_LOOPS_H
#define _IBAL_BENCH_POOL_LOOPS_H

#include "bench.h"

/* The indices of the arguments: the pool's size, how many stay out, and a burst's length. */
enum { POOL_ENTRIES, POOL_HELD, POOL_BURST };

#define POOL_BIN_SIZE 1024

struct pool_bin {
	size_t used;
	void *entries[POOL_BIN_SIZE];
} ____cacheline_aligned;

/* The first member of a loop's state. */
struct pool_bins {
	size_t burst;
	struct pool_bin held, bins[2];
};

/* The loops are inlined with constant @get and @put, so that no call is indirect. */
typedef void *(*pool_get_fn)(void *state);
typedef int (*pool_put_fn)(void *state, void *entry);

static __always_inline int pool_fill(void *state, struct pool_bin *bin, size_t size,
				     pool_get_fn get)
{
	for (size_t i = 0; i < size; i++) {
		void *entry = get(state);

		if (IS_ERR(entry)) {
			bin->used = i;
			return PTR_ERR(entry);
		}
		bin->entries[i] = entry;
	}
	bin->used = size;
	return 0;
}

static __always_inline int pool_empty(void *state, struct pool_bin *bin, pool_put_fn put)
{
	int errors = 0;

	for (size_t i = 0, used = bin->used; i < used; i++)
		errors |= put(state, bin->entries[i]);
	bin->used = 0;
	return errors ? -EINVAL : 0;
}

static __always_inline int pool_hold(void *state, const struct bench_env *env, pool_get_fn get)
{
	struct pool_bins *bins = state;

	if (max(env->args[POOL_HELD], env->args[POOL_BURST]) > POOL_BIN_SIZE)
		return -EINVAL;
	bins->burst = env->args[POOL_BURST];
	return pool_fill(state, &bins->held, env->args[POOL_HELD], get);
}

static __always_inline void pool_put_all(void *state, pool_put_fn put)
{
	struct pool_bins *bins = state;

	pool_empty(state, &bins->held, put);
	pool_empty(state, &bins->bins[0], put);
	pool_empty(state, &bins->bins[1], put);
}

static __always_inline int pool_get_put(void *state, u64 count, pool_get_fn get, pool_put_fn put)
{
	for (; count; count--) {
		void *entry = get(state);

		if (IS_ERR(entry))
			return PTR_ERR(entry);
		if (put(state, entry))
			return -EINVAL;
	}
	return 0;
}

static __always_inline int pool_burst(void *state, struct bench_thread *thread, u64 count,
				      pool_get_fn get, pool_put_fn put)
{
	struct pool_bins *bins = state;
	struct pool_bin *bin = &bins->bins[ibal_bench_thread_index(thread)];
	int error = 0;

	for (; count && !error; count--)
		error = pool_fill(state, bin, bins->burst, get) ?: pool_empty(state, bin, put);
	return error;
}

/* Thread 0 gets bursts, and thread 1 puts them. */
static __always_inline int pool_relay(void *state, struct bench_thread *thread, u64 count,
				      pool_get_fn get, pool_put_fn put)
{
	struct pool_bins *bins = state;
	int error = 0;

	for (; count && !error; count--) {
		int turn = ibal_bench_relay(thread);

		if (turn < 0)
			return turn;
		if (bins->bins[turn].used != (ibal_bench_thread_index(thread) ? bins->burst : 0))
			return -EIO;
		if (ibal_bench_thread_index(thread))
			error = pool_empty(state, &bins->bins[turn], put);
		else
			error = pool_fill(state, &bins->bins[turn], bins->burst, get);
	}
	return error;
}

/* Makes the three loops from POOL_get() and POOL_put(). */
#define DEFINE_POOL_LOOPS(pool)								\
static int pool##_get_put(void *state, struct bench_thread *thread, u64 count)		\
{											\
	return pool_get_put(state, count, pool##_get, pool##_put);			\
}											\
static int pool##_burst(void *state, struct bench_thread *thread, u64 count)		\
{											\
	return pool_burst(state, thread, count, pool##_get, pool##_put);		\
}											\
static int pool##_relay(void *state, struct bench_thread *thread, u64 count)		\
{											\
	return pool_relay(state, thread, count, pool##_get, pool##_put);		\
}

/* An entry for an array of loops, from struct POOL, POOL_setup() and POOL_finish(). */
#define POOL_LOOP(name, pool, loop) \
	{ name "_" #loop, sizeof(struct pool), pool##_setup, pool##_##loop, pool##_finish }

#endif /* _IBAL_BENCH_POOL_LOOPS_H */
