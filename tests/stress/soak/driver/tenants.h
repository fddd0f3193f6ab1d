/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Processes that register and remap their memory through ibal_test_regions, in a cache that they
 * share, until they are killed. Each new page has a stamp of its own at both ends.
 */

#ifndef IBAL_TESTS_SOAK_TENANTS_H
#define IBAL_TESTS_SOAK_TENANTS_H

#include "links.h"
#include "machine.h"

#define TENANT_PAGES	4
#define PAGE_WORDS	(PAGE / sizeof(long))

enum { CACHE = DOMAINS, OWNERS, REGIONS = OWNERS + TENANTS };

/* A key to two pages, and the stamps that they had when it was made. */
struct claim {
	struct test_extent key;
	long stamps[2];
};

static int session_link;
static unsigned int session_plugs;

static inline bool link_went(void)
{
	return board->plugs[session_link] != session_plugs;
}

/* A tenant whose link has gone keeps what it has, and waits to be killed. */
static inline int unless_link_went(int result, int error)
{
	while (result == error && link_went())
		pause();
	return result;
}

static inline void remap_page(long *page)
{
	static long stamps;

	map_at(page, 1, 0);
	page[0] = (long)getpid() << 32 | ++stamps;
	page[PAGE_WORDS - 1] = page[0];
}

static inline void check_claim(const struct claim *claim)
{
	long seen[2] = {};

	/* The test ULP has no peer once the device has gone. */
	ok(unless_link_went(peer(OP_PEER_READ, 0, claim->key, PAGE - sizeof(long), seen,
				 sizeof(seen)), -EINVAL));
	expect(claim->stamps[0], seen[0]);
	expect(claim->stamps[1], seen[1]);
}

static inline struct claim make_claim(int op, __u32 slot, __u32 parent, long *pages)
{
	struct claim claim = { .stamps = { pages[0], pages[PAGE_WORDS] } };

	ok(unless_link_went(call(op, .slot = slot, .parent = parent, .access = READ,
				 at(pages, 2 * PAGE)), -ENODEV));
	claim.key = got;
	check_claim(&claim);
	return claim;
}

static inline void be_tenant(int number)
{
	long *pages = (long *)map(TENANT_PAGES, 0);
	__u32 owner = OWNERS + number;
	struct claim lease;

	for (int i = 0; i < TENANT_PAGES; i++)
		remap_page(pages + i * PAGE_WORDS);
	/* This also ends the owner of the tenant before, whose lease has outlived its process. */
	ok(unless_link_went(call(OP_OWNER, .slot = owner, .parent = CACHE), -ENODEV));
	for (;;) {
		long *some = pages + below(TENANT_PAGES - 1) * PAGE_WORDS;

		lease = make_claim(OP_LEASE, number, owner, some);
		board->has_lease[number] = true;
		if (!below(4)) {
			make_claim(OP_REGION, REGIONS + number, 0, some);
			board->counts[USER_REGION]++;
		}
		usleep(below(400000));
		if (!below(3)) {
			remap_page(some + below(2) * PAGE_WORDS);
			expect(true, call(OP_IS_STALE, .slot = number, .parent = owner));
			check_claim(&lease);
			board->counts[REMAP]++;
		}
		board->has_lease[number] = false;
		ok(call(OP_RELEASE, .slot = number, .parent = owner));
		board->counts[USER_LEASE]++;
	}
}

static inline void kill_tenant(pid_t tenant, int number)
{
	int status;

	ok(kill(tenant, SIGKILL));
	expect(tenant, waitpid(tenant, &status, 0));
	holds(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
	if (atomic_exchange(&board->has_lease[number], false) && !link_went())
		board->counts[DEATH]++;
}

static inline bool open_cache(void)
{
	struct test_call start = { .op = OP_START };
	int result;

	session = open("/dev/ibal_test_regions", O_RDWR);
	holds(session >= 0);
	snprintf(start.text, sizeof(start.text), "%s", link_name(session_link));
	result = call_with(&start) ?: call(OP_CACHE, .slot = CACHE, at(3 * TENANTS, 0));
	if (result != -ENODEV || !link_went())
		ok(result);
	return !result;
}

/* The session ends with the link, and the last tenant to die closes it. */
static inline void run_session(void)
{
	pid_t tenants[TENANTS];

	if (!open_cache()) {
		close(session);
		return;
	}
	for (int i = 0; i < TENANTS; i++)
		tenants[i] = start_process(be_tenant, i);
	while (rest_about_ms(2000) && !link_went()) {
		int number = below(TENANTS);

		kill_tenant(tenants[number], number);
		tenants[number] = start_process(be_tenant, number);
	}
	close(session);
	for (int i = 0; i < TENANTS; i++)
		kill_tenant(tenants[i], i);
}

static inline void house_tenants(int unused)
{
	(void)unused;
	while (!board->ending) {
		load_ulp(REGIONS_ULP);
		for (int i = 0; i < 4; i++) {
			session_link = below(LINKS);
			session_plugs = board->plugs[session_link] & ~1;
			if (await_load(session_link) && !link_went())
				run_session();
			else
				rest_ms(200);
		}
		unload_ulp(REGIONS_ULP);
		board->counts[REGIONS_RELOAD]++;
	}
}

#endif /* IBAL_TESTS_SOAK_TENANTS_H */
