/* SPDX-License-Identifier: GPL-2.0 */
/* What the benchmark's loops and their driver share. harness.rs mirrors it for Rust. */

#ifndef _IBAL_BENCH_H
#define _IBAL_BENCH_H

#include <rdma/ibal.h>

#define BENCH_ARGS 4

/* One for each set-up loop. The client is closed after the loop's finish(). */
struct bench_env {
	u64 args[BENCH_ARGS];
	char device_name[IB_DEVICE_NAME_MAX];
	struct ib_device *ib_device;
	struct ibal_client *client;
	struct ibal_device *device;
};

struct bench_thread;

/**
 * struct bench_loop - something to time
 * @name: by which a case asks for it; NULL ends an array of loops
 * @size: of the zeroed state that the three functions get
 * @setup: optional, and not timed
 * @run: does @count operations, checks each, and returns 0 or an errno. Thread 0
 *	is the process that called @setup. Thread 1, if any, runs at the same time.
 * @finish: optional, and not timed. It also follows a failed @setup.
 */
struct bench_loop {
	const char *name;
	size_t size;
	int (*setup)(void *state, const struct bench_env *env);
	int (*run)(void *state, struct bench_thread *thread, u64 count);
	void (*finish)(void *state);
};

/* Each file in cases/ has one array, which control.c lists. */
extern const struct bench_loop bench_io_loops[];
extern const struct bench_loop bench_cache_loops[];
extern const struct bench_loop bench_fmr_loops[];
extern const struct bench_loop bench_iova_loops[];
extern const struct bench_loop bench_mad_loops[];
extern const struct bench_loop bench_message_loops[];
extern const struct bench_loop bench_mr_loops[];
extern const struct bench_loop bench_path_loops[];
extern const struct bench_loop bench_queues_loops[];
extern const struct bench_loop bench_request_loops[];
extern const struct bench_loop bench_tree_loops[];

/* Stores what a call returned in @place, unless that is an ERR_PTR(). Gives 0 or the errno. */
#define bench_keep(place, call) ({		\
	typeof(place) __made = (call);		\
						\
	if (!IS_ERR(__made))			\
		(place) = __made;		\
	PTR_ERR_OR_ZERO(__made);		\
})

/*
 * A relay passes two bins between two threads: in each round thread 0 fills a bin
 * and thread 1 empties it. This ends the caller's last round, waits for its next
 * bin, and returns that bin's index, or an errno if the other thread is missing.
 */
int ibal_bench_relay(struct bench_thread *thread);
unsigned int ibal_bench_thread_index(const struct bench_thread *thread);

/* For the Rust module, whose kernel crate lacks it. */
void ibal_bench_set_softirqs(bool enabled);

/* For the Rust module: an array of arrays, which NULL ends. */
void ibal_bench_register(struct module *owner, const struct bench_loop *const *areas);
void ibal_bench_unregister(void);

struct bench_result {
	u64 nsecs;		/* until the last thread was done */
	u64 idle_nsecs;		/* of that, with thread 0's CPU idle */
	size_t stack_bytes;	/* thread 0's deepest use, below its call of the loop */
};

int bench_time(const struct bench_loop *loop, void *state, unsigned int threads, u64 count,
	       struct bench_result *result);

#endif /* _IBAL_BENCH_H */
