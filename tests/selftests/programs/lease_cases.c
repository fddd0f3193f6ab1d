// SPDX-License-Identifier: GPL-2.0
/* The life of a cache's remote keys, as a peer sees it. */

#include "cache.h"

#define release_by(op, owner, n) call(op, .slot = (n), .parent = (owner))

/* A refusal ends the peer's connection, so each further write comes over a new one. */
static void released_lease(void)
{
	char *page = map(1, 'a');

	make_cache(0, 0, 0);
	for (__u32 kind = MEMORY_USER; kind <= MEMORY_VMALLOC; kind++) {
		char *start = kind == MEMORY_USER ? page : NULL;
		struct test_extent key;

		for (int op = OP_RELEASE; op <= OP_RELEASE_ASYNC; op++) {
			ok(lease(0, .memory = kind, at(start, PAGE), .access = READ | WRITE));
			key = got;
			ok(poke(key, 1, 'w'));
			ok(release_by(op, OWNER, 0));
			expect(-EACCES, poke(key, 1, 'x'));
			expect(-EINVAL, release_by(op, OWNER, 0));
		}
		ok(call(OP_DESTROY, .slot = OWNER));
		expect(-EACCES, poke(key, 1, 'x'));
		ok(call(OP_OWNER, .slot = OWNER, .parent = CACHE));
		ok(lease(0, .memory = kind, at(start, PAGE), .access = READ | WRITE));
		expect('w', peek(got, 1));
		ok(release(0));
	}
	expect(3, counter(misses));
	expect(3, counter(idle));
	expect(1, pinned_pages());
}

static void last_lease_of_owner(void)
{
	char *page = map(1, 'a');
	struct test_extent key;

	make_cache(0, 0, 0);
	for (int op = OP_RELEASE; op <= OP_RELEASE_ASYNC; op++) {
		ok(lease(0, at(page, PAGE), .access = READ));
		key = got;
		ok(lease(1, at(page, PAGE), .access = READ));
		expect(key.rkey, got.rkey);
		ok(call(OP_FIND_LEASE, .slot = 2, .parent = OWNER, at(page, PAGE), .access = READ));
		expect(key.rkey, got.rkey);
		expect(-EINVAL, release_by(op, OTHER, 0));
		ok(release_by(op, OWNER, 0));
		ok(release_by(op, OWNER, 1));
		expect('a', peek(key, 0));
		ok(release_by(op, OWNER, 2));
		expect(-EACCES, peek(key, 0));
	}
}

static void owners_have_own_keys(void)
{
	char *pages = map(2, 'a');
	struct test_extent ours, theirs;

	make_cache(0, 0, FLAG_COVERING);
	ok(lease(0, at(pages, 2 * PAGE), .access = READ));
	ours = got;
	ok(lease_for(OTHER, 1, at(pages, 2 * PAGE), .access = READ));
	theirs = got;
	holds(ours.rkey != theirs.rkey);
	expect(2, pinned_pages());
	/* Nor does a local lease keep the key alive. */
	ok(lease(2, at(pages, PAGE)));
	expect(-EACCES, peek(got, 0));
	ok(release(0));
	expect(-EACCES, peek(ours, 0));
	expect('a', peek(theirs, 0));

	/* Pins are not shared once the mapping has changed. */
	map_at(pages, 2, 'b');
	ok(lease(0, at(pages, 2 * PAGE), .access = READ));
	expect('b', peek(got, 0));
	expect('a', peek(theirs, 0));
}

/* An entry that is reused opens no more than the new lease asks for. */
static void no_more_than_asked(void)
{
	char *pages = map(2, 'a');

	make_cache(0, 0, 0);
	ok(lease(0, at(pages, 2 * PAGE), .access = READ | WRITE));
	ok(release(0));
	ok(lease(0, at(pages, 2 * PAGE), .access = READ));
	expect(-EACCES, poke(got, 0, 'x'));
	ok(lease(1, at(pages, PAGE), .access = READ | WRITE));
	expect(-EACCES, peek(got, PAGE));
	ok(counter(hits));
}

/* More leases than an MR has keys. */
static void keys_never_return(void)
{
	char *page = map(1, 'a');
	struct test_extent keys[300];

	make_cache(0, 0, 0);
	for (size_t i = 0; i < ARRAY_SIZE(keys); i++) {
		int owner = i % 2 ? OTHER : OWNER;

		ok(lease_for(owner, 0, at(page, PAGE), .access = READ));
		keys[i] = got;
		for (size_t older = 0; older < i; older++)
			holds(keys[older].rkey != keys[i].rkey);
		if (i == 256) {
			expect('a', peek(keys[i], 0));
			expect(-EACCES, peek(keys[0], 0));
		}
		ok(release_by(OP_RELEASE, owner, 0));
	}
	expect(1, counter(misses));
	expect(1, pinned_pages());
}

static void lazy_keys(void)
{
	char *pages = map(2, 'a');
	struct test_extent idle, leased, theirs;

	expect(-EINVAL, call(OP_CACHE, .slot = CACHE, .flags = FLAG_UNKNOWN));
	make_cache(0, 0, FLAG_LAZY | FLAG_COVERING);
	for (__u32 kind = MEMORY_USER; kind <= MEMORY_LINEAR; kind++) {
		char *start = kind == MEMORY_USER ? pages : NULL;

		ok(lease(0, .memory = kind, at(start, PAGE), .access = READ));
		idle = got;
		ok(call(OP_RELEASE, .parent = OWNER, .flags = FLAG_LAZY));
		holds(peek(idle, 0) >= 0);
		ok(lease(0, .memory = kind, at(start, PAGE), .access = READ));
		expect(idle.rkey, got.rkey);
		ok(release_by(OP_RELEASE_ASYNC, OWNER, 0));
		ok(lease(0, .memory = kind, at(start, 2 * PAGE), .access = READ));
		leased = got;
		ok(lease_for(OTHER, 1, .memory = kind, at(start, PAGE), .access = READ));
		theirs = got;
		holds(theirs.rkey != idle.rkey && theirs.rkey != leased.rkey);
		ok(release_by(OP_RELEASE, OTHER, 1));

		ok(call(OP_DESTROY, .slot = OWNER));
		expect(-EACCES, peek(idle, 0));
		expect(-EACCES, peek(leased, 0));
		holds(peek(theirs, 0) >= 0);
		ok(call(OP_OWNER, .slot = OWNER, .parent = CACHE));
	}
	ok(call(OP_TRY_DESTROY, .slot = OTHER));
	expect(-EACCES, peek(theirs, 0));
	eventually(counter(entries) == 0);
}

#define HELD 8

/* The teardown takes the oldest key first, so the releases meet it in each of its states. */
static void release_meets_teardown(void)
{
	char *pages = map(HELD, 'a');
	struct test_extent keys[HELD];

	make_cache(0, 0, 0);
	for (int round = 0; round < 8; round++) {
		int checked = round / 2 * 2 + 1;

		for (int i = 0; i < HELD; i++) {
			ok(lease(i, at(pages + i * PAGE, PAGE), .access = READ));
			keys[i] = got;
		}
		expect('a', peek(keys[checked], 0));
		ok(call(OP_DESTROY_ASYNC, .slot = OWNER));
		for (int i = HELD - 1; i >= 0; i--) {
			ok(release_by(round % 2 ? OP_RELEASE_ASYNC : OP_RELEASE, OWNER, i));
			if (i == checked)
				expect(-EACCES, peek(keys[i], 0));
		}
		ok(call(OP_OWNER, .slot = OWNER, .parent = CACHE));
	}
	ok(lease(0, at(pages, PAGE), .access = READ));
	keys[0] = got;
	ok(call(OP_DESTROY, .slot = OWNER));
	expect(-EACCES, peek(keys[0], 0));
	ok(release(0));
}

static void peer_invalidates(void)
{
	char *page = map(1, 'a');
	struct test_extent key;

	make_cache(0, 0, 0);
	for (int op = OP_RELEASE; op <= OP_RELEASE_ASYNC; op++) {
		ok(lease(0, at(page, PAGE), .access = READ));
		key = got;
		ok(call(OP_PEER_INVALIDATE, .extent = key));
		expect(-EACCES, peek(key, 0));
		ok(release_by(op, OWNER, 0));
		ok(lease_for(OTHER, 0, at(page, PAGE), .access = READ));
		expect('a', peek(got, 0));
		ok(release_by(op, OTHER, 0));
	}
	ok(call(OP_REGION, .slot = OTHER, .memory = MEMORY_LINEAR, at(0, 1), .access = READ));
	ok(call(OP_PEER_INVALIDATE, .extent = got));
	ok(call(OP_DESTROY, .slot = OTHER));
	expect(-ENODEV, call(OP_QUERY, .slot = OTHER));
}

/* This needs a provider that pins user memory itself. */
static void beyond_fast_registration(void)
{
	char *pages = map(LARGE, 'a');
	struct test_extent key;

	make_cache(0, 0, 0);
	for (int op = OP_RELEASE; op <= OP_RELEASE_ASYNC; op++) {
		ok(lease(0, at(pages, LARGE * PAGE), .access = READ));
		key = got;
		expect('a', peek(key, LARGE * PAGE - 1));
		ok(release_by(op, OWNER, 0));
		ok(pinned_pages());
		expect(-EACCES, peek(key, 0));
	}
}

/* The rest need the mock provider. */

static void failed_requests(void)
{
	char *page = map(1, 'a');
	struct test_extent key;

	make_cache(0, 0, 0);
	for (int op = OP_RELEASE; op <= OP_RELEASE_ASYNC; op++) {
		ok(lease(0, at(page, PAGE), .access = READ));
		key = got;
		ok(call(OP_MOCK, .flags = MOCK_FAIL_POST));
		ok(release_by(op, OWNER, 0));
		expect(-EACCES, peek(key, 0));
		eventually(counter(entries) == 0);
	}
	ok(lease(0, at(page, PAGE), .access = READ));
	ok(release(0));
	ok(call(OP_MOCK, .flags = MOCK_FAIL_POST));
	ok(lease(0, at(page, PAGE), .access = READ));
	expect('a', peek(got, 0));
	expect(4, counter(misses));

	/* An MR that cannot be destroyed keeps no memory, if its key is dead. */
	ok(release(0));
	eventually(counter(entries) == 1);
	ok(call(OP_MOCK, .flags = MOCK_KEEP_MR));
	expect(1, call(OP_FLUSH, .slot = CACHE, at(page, 1)));
	ok(pinned_pages());
	ok(call(OP_MOCK, .flags = MOCK_FREE_KEPT_MR));
}

/* This leaves two pages pinned for good. */
static void unkillable_key(void)
{
	make_cache(0, 0, 0);
	for (int op = OP_RELEASE; op <= OP_RELEASE_ASYNC; op++) {
		char *page = map(1, 'a');
		struct test_extent key;

		ok(lease(0, at(page, PAGE), .access = READ));
		key = got;
		ok(call(OP_MOCK, .flags = MOCK_FAIL_POST | MOCK_KEEP_MR));
		expect(-ENOTRECOVERABLE, release_by(op, OWNER, 0));
		expect(-EINVAL, release_by(op, OWNER, 0));
		map_at(page, 1, 'b');
		expect(-ENOTRECOVERABLE, call(OP_FLUSH, .slot = CACHE, at(page, 1)));
		expect('a', peek(key, 0));
		ok(call(OP_MOCK, .flags = MOCK_FREE_KEPT_MR));
	}
	expect(2, counter(leaked));
	expect(2, pinned_pages());
	_exit(0);
}

/* This leaves a page pinned for good. */
static void unkillable_miss(void)
{
	char *page = map(1, 'a');

	make_cache(0, 0, 0);
	ok(call(OP_MOCK, .flags = MOCK_FAIL_POST | MOCK_KEEP_MR));
	expect(-ENOTRECOVERABLE, lease(0, at(page, PAGE), .access = READ));
	expect(-ENOTRECOVERABLE, call(OP_FLUSH, .slot = CACHE, at(page, 1)));
	ok(call(OP_MOCK, .flags = MOCK_FREE_KEPT_MR));
	_exit(0);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(released_lease), CASE(last_lease_of_owner), CASE(owners_have_own_keys),
		CASE(no_more_than_asked), CASE(keys_never_return), CASE(lazy_keys),
		CASE(release_meets_teardown), CASE(peer_invalidates),
		CASE(beyond_fast_registration), CASE(failed_requests), CASE(unkillable_key),
		CASE(unkillable_miss),
	};

	return run_case(argc, argv, cases, ARRAY_SIZE(cases));
}
