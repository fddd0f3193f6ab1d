/* SPDX-License-Identifier: GPL-2.0 */
/* Takes CPUs offline, runs shrinkers, and reloads modules. */

#ifndef IBAL_TESTS_SOAK_MACHINE_H
#define IBAL_TESTS_SOAK_MACHINE_H

#include <glob.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "board.h"

enum { C_ULP, RUST_ULP, LOAD_ULP, REGIONS_ULP, MOCK, ULPS };

static struct ulp {
	const char *name;
	void *image;
	size_t size;
} ulps[ULPS] = { { .name = "ibal_soak" }, { .name = "ibal_soak_rust" },
		 { .name = "ibal_test_load" }, { .name = "ibal_test_regions" },
		 { .name = "ibal_mock" } };

static inline void read_ulp(int which, const char *path)
{
	int file = open(path, O_RDONLY);
	struct ulp *ulp = &ulps[which];
	struct stat status;

	ok(fstat(file, &status));
	ulp->size = status.st_size;
	/* Shared, so that a fork has no page tables to copy for it. */
	ulp->image = shared_memory(ulp->size);
	expect(ulp->size, read(file, ulp->image, ulp->size));
	close(file);
}

static inline void load_ulp(int which)
{
	ok(syscall(SYS_init_module, ulps[which].image, ulps[which].size, "") ? errno : 0);
}

static inline void unload_ulp(int which)
{
	ok(syscall(SYS_delete_module, ulps[which].name, O_NONBLOCK) ? errno : 0);
}

/* ibal_test_load does not throttle itself for the soak, so it is loaded only part of the time. */
static inline void reload_ulps(int unused)
{
	(void)unused;
	load_ulp(C_ULP);
	load_ulp(RUST_ULP);
	while (rest_about_ms(14000)) {
		load_ulp(LOAD_ULP);
		rest_about_ms(4000);
		unload_ulp(LOAD_ULP);
		board->counts[LOAD_RELOAD]++;
		if (!rest_about_ms(14000) || !await_load(0) || !await_load(1))
			break;
		unload_ulp(C_ULP);
		load_ulp(C_ULP);
		board->counts[RELOAD]++;
		unload_ulp(RUST_ULP);
		load_ulp(RUST_ULP);
		board->counts[RUST_RELOAD]++;
	}
	unload_ulp(RUST_ULP);
	unload_ulp(C_ULP);
}

/* Its two devices go with the module. */
static inline void reload_mock(int unused)
{
	(void)unused;
	while (rest_about_ms(14000) && await_rust_load(ON_MOCK_BOUNCE) &&
	       await_rust_load(ON_MOCK_IOMMU)) {
		rest_about_ms(500);
		unload_ulp(MOCK);
		load_ulp(MOCK);
		board->counts[MOCK_UNPLUG]++;
	}
}

/* The first CPU cannot go offline. */
static inline void unplug_cpus(int cpus)
{
	while (rest_about_ms(14000)) {
		char path[64];

		snprintf(path, sizeof(path), "/sys/devices/system/cpu/cpu%ld/online",
			 1 + below(cpus - 1));
		ok(write_to(path, "0"));
		rest_about_ms(2000);
		ok(write_to(path, "1"));
		board->counts[CPU_OFFLINE]++;
	}
}

static inline void scan_shrinkers(void)
{
	glob_t found;

	if (glob("/sys/kernel/debug/shrinker/ibal-*", GLOB_NOSORT, NULL, &found))
		return;
	for (size_t i = 0; i < found.gl_pathc; i++) {
		char path[128];
		int error;

		snprintf(path, sizeof(path), "%s/scan", found.gl_pathv[i]);
		error = below(2) ? ENOENT : write_to(path, "0 0 128");
		/* Its pool may have gone since. */
		if (error == ENOENT || error == EIO)
			continue;
		ok(error);
		board->counts[strstr(path, "ibal-pool") ? POOL_SHRUNK :
			      strstr(path, "ibal-fmr") ? FMR_POOL_SHRUNK : CACHE_SHRUNK]++;
	}
	globfree(&found);
}

/* Reading also walks the tree while it changes. */
static inline void check_nothing_leaked(void)
{
	FILE *file = fopen("/sys/kernel/debug/ibal/stats", "r");
	char word[128];

	holds(file);
	while (fscanf(file, "%127s", word) == 1)
		if (!strncmp(word, "leaked", 6))
			ok(atol(strchr(word, '=') + 1));
	fclose(file);
}

static inline void press_memory(int unused)
{
	(void)unused;
	for (int round = 0; rest_about_ms(3000); round++) {
		scan_shrinkers();
		check_nothing_leaked();
		if (round % 12 != 4)
			continue;
		ok(write_to("/proc/sys/vm/drop_caches", "2"));
		board->counts[RECLAIM]++;
	}
}

#endif /* IBAL_TESTS_SOAK_MACHINE_H */
