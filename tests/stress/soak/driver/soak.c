// SPDX-License-Identifier: GPL-2.0
/*
 * The soak's driver. It starts a process for each kind of disturbance, watches the counts, and
 * prints them. tests/stress/soak.sh gives it its devices, and ibal and ibal_soak_tally.
 */

#include "tenants.h"

/*
 * A count has stalled if it stands still for this long, unless the machine is merely slow: then
 * the threads are still at work, but have done fewer than this many operations meanwhile.
 */
#define STALL_MS	(time_limit() * 1000)
#define STALL_OPERATIONS 20000
#define PROGRESS_MS	60000
#define OVERTIME_MS	600000

static const char *const names[COUNTS] = {
	[MAD_HELD] = "MAD held",
	[MAD_SENT] = "MAD sent to an endpoint",
	[MR_HELD] = "MR mapped and held",
	[MR_ASKED] = "MRs asked of a waiter",
	[MR_TRANSFER] = "MR transfer",
	[DROP_IN_HELD] = "drop-in MRs held",
	[FMR_POOL_TRANSFER] = "FMR pool transfer",
	[REGION_TRANSFER] = "region transfer",
	[LEASE_FOUND] = "lease found",
	[FMR_HELD] = "FMR mapped and released, async",
	[MAD_REQUEST] = "MAD request to an agent",
	[MR_REVOKED] = "MR transfer, revoked",
	[DROP_IN_TRANSFER] = "drop-in transfer",
	[FMR_TRANSFER] = "FMR transfer",
	[LEASE_TRANSFER] = "lease transfer",
	[USER_LEASE] = "user lease transfer",
	[USER_REGION] = "user region transfer",
	[FMR_UNMAPPED_ASYNC] = "key dead: FMR unmap, async",
	[FMR_RELEASED] = "key dead: FMR release",
	[FMR_RELEASED_ASYNC] = "key dead: FMR release, async",
	[LEASE_RELEASED] = "key dead: lease release",
	[LEASE_RELEASED_ASYNC] = "key dead: lease release, async",
	[UNPLUG] = "unplugs",
	[LOADED_UNPLUG] = "unplugs under load",
	[QP_ERROR] = "QPs moved to error",
	[QP_DEAD_KEY] = "QPs failed by a dead key",
	[QP_DESTROYED] = "queues destroyed",
	[OBJECT_DESTROYED] = "other objects destroyed",
	[HANDLES_DROPPED] = "fixtures ended by last handle",
	[CPU_OFFLINE] = "CPUs taken offline",
	[POOL_SHRUNK] = "pool shrinker scans",
	[FMR_POOL_SHRUNK] = "FMR pool shrinker scans",
	[CACHE_SHRUNK] = "cache shrinker scans",
	[RECLAIM] = "runs of all shrinkers",
	[REMAP] = "leased pages remapped",
	[DEATH] = "processes killed with a lease",
	[RELOAD] = "reloads of the C ULP",
	[RUST_RELOAD] = "reloads of the Rust ULP",
	[LOAD_RELOAD] = "reloads of the hot-plug ULP",
	[REGIONS_RELOAD] = "reloads of the regions ULP",
	[SIW_UNPLUG] = "siw unplugs under load",
	[MOCK_UNPLUG] = "mock unplugs under load",
	[SLOW_STOP] = "slow stop callbacks",
	[SLOW_AVAILABLE] = "slow available callbacks",
	[SLOW_MAD_CALLBACK] = "slow MAD callbacks",
};

static const char *const context_names[CONTEXTS] = { "process", "softirq", "hardirq" };
static const char *const provider_names[PROVIDERS] = { "rxe", "siw", "bounce", "IOMMU" };

static int contexts_of(int what)
{
	return what < FIRST_SLEEPING ? CONTEXTS : 1;
}

static __u64 operations_in(const struct tally *tally, enum soak_context where)
{
	__u64 sum = 0;

	for (int what = 0; what < FIRST_DISTURBANCE; what++)
		sum += tally->counts[what][where];
	return sum;
}

static __u64 operations(const struct tally *tally)
{
	return operations_in(tally, IN_PROCESS) + operations_in(tally, IN_SOFTIRQ) +
	       operations_in(tally, IN_HARDIRQ);
}

static void print_rust_counts(const struct tally *tally)
{
	printf("\n\n%-30s", "in Rust");
	for (int where = 0; where < PROVIDERS; where++)
		printf(" %9s", provider_names[where]);
	for (int what = 0; what < RUST_OPERATIONS; what++) {
		printf("\n%-30s", rust_operations[what].name);
		for (int where = 0; where < PROVIDERS; where++) {
			if (rust_operations[what].lacking[where])
				printf(" %9s", "-");
			else
				printf(" %9llu", tally->rust[what][where]);
		}
	}
}

static void print_counts(const struct tally *tally)
{
	printf("%-30s", "");
	for (int where = 0; where < CONTEXTS; where++)
		printf(" %9s", context_names[where]);
	for (int what = 0; what < COUNTS; what++) {
		if (what == FIRST_DISTURBANCE)
			printf("\n%-30s %9llu\n", "operations", operations(tally));
		printf("\n%-30s", names[what]);
		for (int where = 0; where < contexts_of(what); where++)
			printf(" %9llu", tally->counts[what][where]);
	}
	print_rust_counts(tally);
	printf("\n\n%-30s %9llu\n", "faults", tally->faults);
}

static void give_up(const char *why)
{
	struct tally tally = read_tally();

	print_counts(&tally);
	printf("failed: %s\n", why);
	exit(1);
}

static void stall(const char *why)
{
	/* Logs the blocked tasks. */
	write_to("/proc/sysrq-trigger", "w");
	give_up(why);
}

/* How far the run is. Timers fire at any speed, so only the threads' operations count. */
struct progress {
	long ms;
	__u64 operations;
};

/* A count's last value, and when it changed to that. */
struct history {
	__u64 value;
	struct progress changed;
};

static struct history threads;

/* Returns whether the count is above zero. */
static bool check_count(struct history *history, __u64 value, struct progress now,
			const char *what, const char *where)
{
	__u64 others;

	if (value != history->value)
		*history = (struct history){ value, now };
	others = now.operations - history->changed.operations;
	if (now.ms - history->changed.ms > STALL_MS &&
	    (history == &threads || others > STALL_OPERATIONS)) {
		printf("stalled: %s, %s\n", what, where);
		stall("a count stands still");
	}
	return value;
}

/* Returns whether every count is above zero. */
static bool check_counts(const struct tally *tally, long elapsed)
{
	static struct history of_c[COUNTS][CONTEXTS], of_rust[RUST_OPERATIONS][PROVIDERS];
	struct progress now = { elapsed, operations_in(tally, IN_PROCESS) };
	bool complete = true;

	if (tally->faults)
		give_up("a ULP found a fault, and logged it");
	check_count(&threads, now.operations, now, "every operation", context_names[IN_PROCESS]);
	for (int what = 0; what < COUNTS; what++)
		for (int where = 0; where < contexts_of(what); where++)
			complete &= check_count(&of_c[what][where], tally->counts[what][where],
						now, names[what], context_names[where]);
	for (int what = 0; what < RUST_OPERATIONS; what++)
		for (int where = 0; where < PROVIDERS; where++)
			complete &= rust_operations[what].lacking[where] ||
				    check_count(&of_rust[what][where], tally->rust[what][where],
						now, rust_operations[what].name,
						provider_names[where]);
	return complete;
}

/* Returns whether any of the driver's processes is left. */
static bool check_processes(void)
{
	int status;
	pid_t ended;

	while ((ended = waitpid(-1, &status, WNOHANG)) > 0)
		if (status || !board->ending)
			give_up("a process of the driver failed");
	return !ended;
}

/* Goes on past the time until every count is above zero, and for a while to reach the goals. */
static void watch(long duration, __u64 least_operations, __u64 least_unplugs)
{
	long started = now_ms(), elapsed, reported = 0;
	struct tally tally;
	bool reached;

	do {
		rest_ms(500);
		check_processes();
		tally = read_tally();
		elapsed = now_ms() - started;
		if (elapsed / PROGRESS_MS > reported) {
			reported = elapsed / PROGRESS_MS;
			printf("after %ld s: %llu operations, %llu unplugs under load\n",
			       elapsed / 1000, operations(&tally), *tally.counts[LOADED_UNPLUG]);
		}
		reached = operations(&tally) >= least_operations &&
			  *tally.counts[LOADED_UNPLUG] >= least_unplugs;
	} while (!check_counts(&tally, elapsed) ||
		 elapsed < duration + (reached ? 0 : OVERTIME_MS));

	board->ending = true;
	while (check_processes()) {
		if (now_ms() - started > elapsed + STALL_MS)
			stall("the run does not end");
		usleep(200000);
	}
	tally = read_tally();
	check_counts(&tally, elapsed);
	print_counts(&tally);
	printf("%-30s %9ld\n", "seconds", elapsed / 1000);
}

int main(int argc, char **argv)
{
	int cpus = sysconf(_SC_NPROCESSORS_ONLN);

	if (argc != 5 + ULPS || cpus < 2) {
		fprintf(stderr, "usage, with two CPUs or more: %s SECONDS SEED OPERATIONS UNPLUGS",
			argv[0]);
		for (int i = 0; i < ULPS; i++)
			fprintf(stderr, " %s.ko", ulps[i].name);
		fprintf(stderr, "\n");
		return 2;
	}
	setlinebuf(stdout);
	seed = strtoul(argv[2], NULL, 10);
	for (int i = 0; i < ULPS; i++)
		read_ulp(i, argv[5 + i]);
	tally_file = open("/sys/kernel/debug/ibal_soak_tally", O_RDONLY);
	board = shared_memory(sizeof(*board));
	holds(tally_file >= 0);

	start_process(reload_ulps, 0);
	start_process(unplug_links, 0);
	start_process(unplug_siw, 0);
	start_process(reload_mock, 0);
	start_process(unplug_cpus, cpus);
	start_process(press_memory, 0);
	start_process(house_tenants, 0);
	watch(atol(argv[1]) * 1000, atoll(argv[3]), atoll(argv[4]));
	return 0;
}
