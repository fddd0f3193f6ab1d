// SPDX-License-Identifier: GPL-2.0
/* Regions and shared registration, as processes and a peer see them. */

#include "driver.h"

enum { A = DOMAINS, B, C, MANY };
enum { STRONG = 1, RELAXED, DEVICE_DEFINED };

#define region(n, ...)		call(OP_REGION, .slot = (n), __VA_ARGS__)
#define again(n, from, ...)	region(n, .memory = MEMORY_AGAIN, .start = (from), __VA_ARGS__)
#define destroy(n)		ok(call(OP_DESTROY, .slot = (n)))
#define cookie(name, more)	.text = name, .text_len = sizeof(name) - 1, \
				.flags = FLAG_COOKIE | (more)

static void kernel_memory(void)
{
	for (__u32 kind = MEMORY_LINEAR; kind <= MEMORY_PAGES; kind++) {
		const long skip = PAGE + 100, len = 3 * PAGE + 7;
		unsigned char bytes[len];
		struct test_extent key;

		ok(region(A, .memory = kind, at(skip, len), .access = READ | WRITE));
		key = got;
		expect(len, key.length);
		/* It is a random number of pages, and no kernel address. */
		holds(key.iova / PAGE < 1UL << 35);
		ok(peer(OP_PEER_READ, 0, key, 0, bytes, len));
		for (long i = 0; i < len; i++)
			expect(kernel_byte(skip + i), bytes[i]);
		expect(-EACCES, peek(key, -1));
		expect(-EACCES, peek(key, len));
		ok(poke(key, len - 1, 255));

		ok(again(B, A, .parent = 1, .access = READ));
		destroy(A);
		ok(call(OP_QUERY, .slot = B));
		expect(255, peek_in(1, got, len - 1));
		expect(-EACCES, peek(key, 0));
		ok(again(A, B, .access = WRITE));
		ok(poke(got, len - 1, kernel_byte(skip + len - 1)));
	}
}

static void user_memory(void)
{
	char *pages = map(4, 'a');
	struct test_extent key;

	ok(region(A, at(pages + 10, 2 * PAGE), .access = READ | WRITE));
	key = got;
	expect((long)pages + 10, key.iova);
	expect(2 * PAGE, key.length);
	expect(3, pinned_pages());
	ok(poke(key, PAGE, 'w'));
	expect('w', pages[PAGE + 10]);
	expect(-EACCES, peek(key, -1));
	expect(-EACCES, peek_in(1, key, 0));

	ok(region(B, at(pages, 1), .access = READ));
	expect(-EACCES, poke(got, 0, 'x'));
	map_at(pages, 4, 'b');
	expect('a', peek(key, 0));
	destroy(A);
	expect(-EACCES, peek(key, 0));
	expect(-ENODEV, call(OP_QUERY, .slot = A));
	ok(call(OP_PUT, .slot = B));
	eventually(pinned_pages() == 0);
}

/* The kernel lets a short pin write to a file that has writeback, and refuses a long one. */
static void long_term_pin(void)
{
	char *page = map_file(disk_file('a'), 1);

	expect(-EFAULT, region(A, at(page, 1), .access = WRITE));
	ok(pinned_pages());
	ok(region(A, at(page, 1), .access = READ));
	expect('a', peek(got, 0));
}

static void large(void)
{
	char *pages = map(LARGE, 'a');

	pages[LARGE * PAGE - 1] = 'z';
	ok(region(A, at(pages, LARGE * PAGE), .access = READ));
	expect('z', peek(got, LARGE * PAGE - 1));
	expect(LARGE, pinned_pages());
	ok(again(B, A, .parent = 1, .access = READ));
	expect('z', peek_in(1, got, LARGE * PAGE - 1));
	if (in_child()) {
		expect(-E2BIG, again(C, A, .access = READ));
		_exit(0);
	}
	map_at(pages + PAGE, 1, 'b');
	expect(-ESTALE, again(C, A, .access = READ));
}

static void same_pages_again(void)
{
	char *pages = map(2, 'a');
	int first = session;
	__u64 id;

	ok(region(A, at(pages, 2 * PAGE), .access = LOCAL_WRITE));
	map_at(pages, 2, 'b');
	ok(again(B, A, .access = READ | WRITE));
	expect('a', peek(got, PAGE));
	if (in_child()) {
		ok(again(C, A, .parent = 1, .access = READ));
		expect('a', peek_in(1, got, 0));
		ok(pinned_pages());
		_exit(0);
	}
	destroy(A);
	destroy(B);
	expect(2, pinned_pages());
	ok(call(OP_QUERY, .slot = C));
	expect('a', peek_in(1, got, PAGE));
	expect(-ENODEV, again(B, A, .access = READ));
	destroy(C);
	ok(pinned_pages());

	ok(region(A, at(pages, PAGE), .access = READ));
	id = got.id;
	expect(-EACCES, again(B, A, .access = LOCAL_WRITE));
	ok(call(OP_FIND_ID, .slot = B, .extent.id = id));
	open_session();
	expect(-ENOENT, call(OP_FIND_ID, .slot = B, .extent.id = id));
	close(first);
}

static void bad_input(void)
{
	char *pages = map(4, 'a');

	ok(munmap(pages + PAGE, PAGE));
	ok(mprotect(pages + 3 * PAGE, PAGE, PROT_READ));
	for (__u32 kind = MEMORY_USER; kind <= MEMORY_PAGES; kind++) {
		expect(-ENODATA, region(A, .memory = kind, at(0, 0)));
		expect(-EOVERFLOW, region(A, .memory = kind, at(PAGE, -PAGE)));
		expect(-EINVAL, region(A, .memory = kind, at(0, 1), .access = REMOTE_WRITE));
		expect(-EINVAL, region(A, .memory = kind, at(0, 1), .access = 1 << 12));
	}
	expect(-EFAULT, region(A, at(pages, 3 * PAGE)));
	expect(-EFAULT, region(A, at(-64 * PAGE, PAGE)));
	expect(-EACCES, region(A, at(pages + 2 * PAGE, 2 * PAGE), .access = LOCAL_WRITE));
	expect(-E2BIG, region(A, at(pages, 1L << 45)));
	expect(-E2BIG, region(A, .memory = MEMORY_LINEAR, at(0, LARGE * PAGE)));
	expect(-ERANGE, region(A, .memory = MEMORY_PAGES, at(1, KERNEL_PAGES * PAGE)));
	expect(-EFAULT, region(A, .memory = MEMORY_ADDRESS, at(pages, 1)));
	expect(-EINVAL, again(A, 0));
	expect(-EINVAL, region(A, at(pages, 1), cookie("", 0)));
	expect(-EINVAL, region(A, at(pages, 1), .flags = FLAG_JOIN_ONLY));
	expect(-ENAMETOOLONG, region(A, at(pages, 1), .flags = FLAG_COOKIE, .text_len = 41));
	ok(pinned_pages());
	ok(region(A, at(pages + 2 * PAGE, 2 * PAGE), .flags = FLAG_COOKIE, .text_len = 40));
}

static void locked_memory_limit(void)
{
	char *pages = map(9, 'a');

	limit_locked_pages(8);
	expect(-EDQUOT, region(A, at(pages, 9 * PAGE)));
	ok(region(A, at(pages, 8 * PAGE)));
	expect(-EDQUOT, region(B, at(pages, 1)));
	expect(8, pinned_pages());
	destroy(A);
	ok(region(B, at(pages, 1)));
}

static void sharing(void)
{
	int file = shared_file(2), first = session;
	char *ours = map_file(file, 2), *other = map(2, 'o');

	ours[PAGE] = 's';
	expect(-ENOENT, region(A, at(ours, 2 * PAGE), cookie("k", FLAG_JOIN_ONLY)));
	ok(region(A, at(ours, 2 * PAGE), .access = WRITE, cookie("k", 0), .cookie_access = READ));
	if (in_child()) {
		char *theirs = map_file(file, 2);

		expect(-EACCES, region(B, at(theirs, 2 * PAGE), .access = WRITE, cookie("k", 0),
				       .cookie_access = WRITE));
		expect(-EEXIST, region(B, at(other, 2 * PAGE), cookie("k", 0)));
		expect(-EEXIST, region(B, at(theirs + 1, 2 * PAGE - 1), cookie("k", 0)));
		expect(-ENOENT, region(B, at(theirs, 2 * PAGE), cookie("k\0", FLAG_JOIN_ONLY)));
		ok(pinned_pages());
		ok(region(B, .parent = 1, at(theirs, 2 * PAGE), .access = READ,
			  cookie("k", FLAG_JOIN_ONLY)));
		expect((long)theirs, got.iova);
		expect('s', peek_in(1, got, PAGE));
		_exit(0);
	}
	open_session();
	expect(-ENOENT, region(C, at(ours, 2 * PAGE), cookie("k", FLAG_JOIN_ONLY)));
	close(session);
	session = first;

	destroy(A);
	ok(pinned_pages());
	ok(region(C, at(ours, 2 * PAGE), cookie("k", FLAG_JOIN_ONLY)));
	destroy(B);
	destroy(C);
	expect(-ENOENT, region(C, at(ours, 2 * PAGE), cookie("k", FLAG_JOIN_ONLY)));
	ok(region(C, at(other, PAGE), cookie("k", 0)));
}

static atomic_bool enough;

static void *come_and_go(void *page)
{
	while (!enough) {
		ok(region(A, at(page, PAGE), cookie("k", 0), .cookie_access = READ));
		destroy(A);
	}
	return NULL;
}

static void join_while_last_leaves(void)
{
	int joined = 0, missed = 0;
	char *page = map(1, 'a');
	pthread_t thread;

	ok(pthread_create(&thread, NULL, come_and_go, page));
	while (joined < 20 || missed < 20) {
		int error = region(B, at(page, PAGE), .access = READ, cookie("k", FLAG_JOIN_ONLY));

		if (error == -ENOENT) {
			missed++;
			continue;
		}
		ok(error);
		expect('a', peek(got, 0));
		destroy(B);
		joined++;
	}
	enough = true;
	ok(pthread_join(thread, NULL));
}

static void lookup(void)
{
	struct test_extent key;

	ok(region(A, .memory = MEMORY_LINEAR, at(0, 1)));
	key = got;
	ok(call(OP_FIND_ID, .slot = B, .extent.id = key.id));
	expect(key.rkey, got.rkey);
	ok(call(OP_FIND_LKEY, .slot = B, .extent.lkey = key.lkey));
	expect(key.id, got.id);
	expect(-ENOENT, call(OP_FIND_LKEY, .slot = B, .extent = key));
	expect(-ENOENT, call(OP_FIND_LKEY, .slot = B, .extent.lkey = key.lkey + 1));
	expect(-EBUSY, call(OP_TRY_DESTROY, .slot = 0));

	destroy(0);
	expect(-ENODEV, call(OP_QUERY, .slot = A));
	expect(-ENOENT, call(OP_FIND_ID, .slot = B, .extent.id = key.id));
	expect(-ENOENT, call(OP_FIND_LKEY, .slot = B, .extent.lkey = key.lkey));
	expect(-ENODEV, region(B, .memory = MEMORY_LINEAR, at(0, 1)));
}

static void ordering(void)
{
	char *page = map(1, 'a');

	ok(region(A, at(page, 1)));
	expect(STRONG, got.ordering);
	ok(region(A, at(page, 1), .access = READ, .flags = FLAG_RELAXED));
	expect(RELAXED, got.ordering);
	expect('a', peek(got, 0));
	ok(call(OP_FORBID_RELAXED, .slot = 0));
	ok(region(A, at(page, 1), .flags = FLAG_RELAXED));
	expect(STRONG, got.ordering);
	ok(region(A, .memory = MEMORY_LINEAR, at(0, 1)));
	expect(STRONG, got.ordering);
}

static void unplug(void)
{
	char *pages = map(2, 'a'), command[80];

	ok(region(A, at(pages, 2 * PAGE), cookie("k", 0)));
	ok(call(OP_CACHE, .slot = B));
	ok(call(OP_OWNER, .slot = C, .parent = B));
	ok(call(OP_LEASE, .parent = C, at(pages, PAGE)));
	snprintf(command, sizeof(command), "rdma link delete %s", device_name);
	ok(system(command));
	ok(pinned_pages());
	expect(-ENODEV, call(OP_QUERY, .slot = A));
	expect(true, call(OP_IS_STALE, .parent = C));
	ok(call(OP_RELEASE, .parent = C));
	expect(-ENODEV, call(OP_LEASE, .parent = C, at(pages, PAGE)));
}

/* The rest need the mock provider, which is a driver that ibal knows nothing about. */

static void unknown_driver(void)
{
	char *pages = map(LARGE, 'a');

	ok(region(A, at(pages, PAGE), .flags = FLAG_RELAXED));
	expect(DEVICE_DEFINED, got.ordering);
	expect(-E2BIG, region(B, at(pages, LARGE * PAGE)));
	ok(call(OP_MOCK, .flags = MOCK_FAIL_ALLOC));
	expect(-ENOMEM, region(B, at(pages, PAGE)));
	ok(call(OP_FORBID_RELAXED, .slot = 0));
	expect(-EOPNOTSUPP, region(B, at(pages, PAGE)));
	expect(1, pinned_pages());
}

static void two_devices(void)
{
	const __u32 second = MANY;
	char *page = map(1, 'a'), *other = map(1, 'o');

	ok(call(OP_SECOND_DEVICE, .slot = second));
	ok(region(A, at(page, PAGE), .access = READ, cookie("k", 0)));
	expect(-ENOENT, region(B, .parent = second, at(page, PAGE), cookie("k", FLAG_JOIN_ONLY)));
	ok(region(B, .parent = second, at(other, PAGE), cookie("k", 0)));

	map_at(page, 1, 'b');
	ok(again(C, A, .parent = second, .access = READ));
	destroy(A);
	ok(again(A, C, .access = READ));
	expect('a', peek(got, 0));
}

static void bounced(void)
{
	expect(-EOPNOTSUPP, region(A, at(map(1, 'a'), PAGE)));
	expect(-EOPNOTSUPP, region(A, .memory = MEMORY_LINEAR, at(0, PAGE)));
	ok(call(OP_MOCK, .flags = MOCK_USER_MRS));
	expect(-EOPNOTSUPP, region(A, at(map(1, 'a'), PAGE)));
	ok(call(OP_MOCK));
}

/* Only 256 lkeys are left, so two regions must come to have the same. */
static void equal_lkeys(void)
{
	struct test_extent older, newer;
	__u32 slot = MANY;

	ok(call(OP_MOCK, .flags = MOCK_ONE_LKEY));
	do {
		slot++;
		ok(region(slot, .memory = MEMORY_LINEAR, at(slot, 1), .access = READ));
		newer = got;
		ok(call(OP_FIND_LKEY, .slot = A, .extent.lkey = newer.lkey));
		older = got;
	} while (older.id == newer.id);
	ok(call(OP_MOCK));
	ok(call(OP_FIND_LKEY, .slot = B, .extent = older));
	expect(newer.id, got.id);

	destroy(A);
	expect(-EACCES, peek(older, 0));
	expect(kernel_byte(slot), peek(newer, 0));
	ok(call(OP_FIND_LKEY, .slot = A, .extent.lkey = newer.lkey));
	expect(newer.id, got.id);
}

/* This leaves two pages pinned for good. */
static void unkillable_keys(void)
{
	char *pages = map(2, 'a');
	struct test_extent key;

	ok(region(A, at(pages, 1), .access = READ));
	key = got;
	ok(call(OP_MOCK, .flags = MOCK_KEEP_MR));
	destroy(A);
	expect(-ENOTRECOVERABLE, call(OP_QUERY, .slot = A));
	expect(1, counter(leaked));
	map_at(pages, 1, 'b');
	expect('a', peek(key, 0));
	ok(call(OP_MOCK, .flags = MOCK_FREE_KEPT_MR));

	ok(call(OP_CACHE, .slot = B));
	ok(call(OP_OWNER, .slot = C, .parent = B));
	ok(call(OP_LEASE, .parent = C, at(pages + PAGE, 1)));
	ok(call(OP_MOCK, .flags = MOCK_KEEP_MR));
	destroy(B);
	expect(-ENOTRECOVERABLE, call(OP_FLUSH, .slot = B, at(pages, 1)));
	expect(2, counter(leaked));
	expect(2, pinned_pages());
	ok(call(OP_MOCK, .flags = MOCK_FREE_KEPT_MR));
	_exit(0);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(kernel_memory), CASE(user_memory), CASE(large), CASE(same_pages_again),
		CASE(bad_input), CASE(locked_memory_limit), CASE(sharing),
		CASE(join_while_last_leaves), CASE(lookup), CASE(ordering), CASE(unplug),
		CASE(unknown_driver), CASE(two_devices), CASE(bounced), CASE(equal_lkeys),
		CASE(unkillable_keys), CASE(long_term_pin),
	};

	return run_case(argc, argv, cases, ARRAY_SIZE(cases));
}
