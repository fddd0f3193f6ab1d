/* SPDX-License-Identifier: GPL-2.0 */
/* What the processes of the soak's driver share, and what each of them needs. */

#ifndef IBAL_TESTS_SOAK_BOARD_H
#define IBAL_TESTS_SOAK_BOARD_H

#include <signal.h>
#include <sys/prctl.h>
#include <time.h>

#include "../../../selftests/programs/driver.h"
#include "../counts.h"

#define TENANTS 2

static struct board {
	/* What the driver counts itself. */
	atomic_ulong counts[COUNTS];
	/* Odd from just before a link is deleted until it is back. */
	atomic_uint plugs[LINKS];
	atomic_bool has_lease[TENANTS];
	atomic_bool ending;
} *board;

static int tally_file;
/* The state of this process's generator. */
static unsigned int seed;

static inline long below(long bound)
{
	return rand_r(&seed) % bound;
}

static inline long now_ms(void)
{
	struct timespec now;

	ok(clock_gettime(CLOCK_MONOTONIC, &now));
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* Sleeps, and returns whether the run goes on. */
static inline bool rest_ms(long time)
{
	for (long end = now_ms() + time; !board->ending && time > 0; time = end - now_ms())
		usleep((time < 500 ? time : 500) * 1000);
	return !board->ending;
}

static inline bool rest_about_ms(long time)
{
	return rest_ms(time / 2 + below(time));
}

static inline struct tally read_tally(void)
{
	struct tally tally;

	expect(sizeof(tally), pread(tally_file, &tally, sizeof(tally), 0));
	for (int what = 0; what < COUNTS; what++)
		tally.counts[what][IN_PROCESS] += board->counts[what];
	return tally;
}

/* Waits until the link is under load, and returns whether the run goes on. */
static inline bool await_load(int link)
{
	while (read_tally().load[link] < FULL_LOAD && rest_ms(100))
		;
	return !board->ending;
}

static inline __u64 rust_operations_on(enum soak_provider provider)
{
	struct tally tally = read_tally();
	__u64 sum = 0;

	for (int what = 0; what < RUST_OPERATIONS; what++)
		sum += tally.rust[what][provider];
	return sum;
}

/* Waits until the ULP in Rust is at work on the provider, and returns whether the run goes on. */
static inline bool await_rust_load(enum soak_provider provider)
{
	__u64 before = rust_operations_on(provider);

	while (rust_operations_on(provider) == before && rest_ms(100))
		;
	return !board->ending;
}

/* The process has a generator of its own, and dies with its parent. */
static inline pid_t start_process(void (*run)(int), int argument)
{
	unsigned int its_seed = rand_r(&seed);
	pid_t child = fork();

	holds(child >= 0);
	if (child)
		return child;
	ok(prctl(PR_SET_PDEATHSIG, SIGKILL));
	seed = its_seed;
	run(argument);
	_exit(0);
}

static inline void *shared_memory(size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	holds(memory != MAP_FAILED);
	return memory;
}

/* Returns 0 or an errno. */
static inline int write_to(const char *path, const char *text)
{
	int file = open(path, O_WRONLY), error;

	if (file < 0)
		return errno;
	error = write(file, text, strlen(text)) < 0 ? errno : 0;
	close(file);
	return error;
}

#endif /* IBAL_TESTS_SOAK_BOARD_H */
