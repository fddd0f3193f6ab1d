// SPDX-License-Identifier: GPL-2.0
/*
 * Threads that map, unmap, register and flush at random in one small cache. Each new
 * page gets a stamp of its own, so that a peer's read tells which page a key leads to.
 * $SEED gives other choices.
 */

#include "driver.h"

#define THREADS		3
#define PAGES		8
#define LONGEST		3
#define HELD		3
#define STEPS		400

enum { CACHE = DOMAINS, OWNERS, REGIONS = OWNERS + THREADS };

struct held {
	struct test_extent key;
	long first, count, stamps[LONGEST];
	bool removed;
};

struct model {
	__u32 number, seed;
	char *pages;
	/* 0 for a page that cannot be accessed. */
	long stamps[PAGES];
	struct held held[HELD];
};

static atomic_long last_stamp;
static __u32 seed = 6;

static long below(struct model *model, long bound)
{
	return rand_r(&model->seed) % bound;
}

static void remove_overlapping(struct model *model, long first, long count)
{
	for (struct held *held = model->held; held < model->held + HELD; held++)
		held->removed |= held->first < first + count && first < held->first + held->count;
}

static void change(struct model *model, long first, long count)
{
	const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
	char *start = model->pages + first * PAGE;
	long how = below(model, 8), len = count * PAGE;

	if (how == 0) {
		/* Unlike a hole, this keeps the other threads' mappings out. */
		holds(mmap(start, len, PROT_NONE, flags, -1, 0) == start);
	} else if (how < 3) {
		ok(madvise(start, len, MADV_DONTNEED));
		ok(mprotect(start, len, PROT_READ | PROT_WRITE));
	} else if (how < 5) {
		move_to(start, map(count, 0), count);
	} else {
		map_at(start, count, 0);
	}
	for (long i = first; i < first + count; i++) {
		model->stamps[i] = how ? ++last_stamp : 0;
		if (how)
			*(long *)(model->pages + i * PAGE) = model->stamps[i];
	}
	remove_overlapping(model, first, count);
}

static void check_stamps(struct test_extent key, const long *stamps, long count)
{
	long seen[LONGEST * PAGE / sizeof(long)];

	ok(peer(OP_PEER_READ, 0, key, 0, seen, (count - 1) * PAGE + sizeof(long)));
	for (long i = 0; i < count; i++)
		expect(stamps[i], seen[i * PAGE / sizeof(long)]);
}

/* Makes a lease or a region, and returns whether the model allows that. */
static bool obtain(struct model *model, int op, __u32 slot, __u32 parent, long first, long count)
{
	__u32 access = below(model, 4) ? READ : READ | WRITE;
	int wanted = 0;

	for (long i = first; i < first + count; i++)
		wanted = model->stamps[i] ? wanted : -EACCES;
	expect(wanted, call(op, .slot = slot, .parent = parent, .access = access,
			    at(model->pages + first * PAGE, count * PAGE)));
	if (!wanted)
		check_stamps(got, model->stamps + first, count);
	return !wanted;
}

static void renew_lease(struct model *model, long first, long count)
{
	__u32 index = below(model, HELD), slot = model->number * HELD + index;
	__u32 owner = OWNERS + model->number;
	struct held *held = &model->held[index];

	if (held->count) {
		holds(!held->removed || call(OP_IS_STALE, .slot = slot, .parent = owner));
		check_stamps(held->key, held->stamps, held->count);
		ok(call(below(model, 2) ? OP_RELEASE : OP_RELEASE_ASYNC, .slot = slot,
			.parent = owner, .flags = lazy_flag()));
		held->count = 0;
	}
	if (!obtain(model, OP_LEASE, slot, owner, first, count))
		return;
	*held = (struct held){ .key = got, .first = first, .count = count };
	memcpy(held->stamps, model->stamps + first, count * sizeof(long));
}

static void *wander(void *number)
{
	struct model model = { .number = (long)number, .seed = seed + (long)number };

	model.pages = map(PAGES, 0);
	change(&model, 0, PAGES);
	ok(call(OP_OWNER, .slot = OWNERS + model.number, .parent = CACHE));
	for (int step = 0; step < STEPS; step++) {
		long count = 1 + below(&model, LONGEST), first = below(&model, PAGES - count + 1);
		long what = below(&model, 20);
		char *start = model.pages + first * PAGE;

		if (what < 3) {
			change(&model, first, count);
		} else if (what == 3) {
			holds(call(OP_FLUSH, .slot = CACHE, at(start, count * PAGE)) >= 0);
			remove_overlapping(&model, first, count);
		} else if (what == 4) {
			obtain(&model, OP_REGION, REGIONS + model.number, 0, first, count);
		} else {
			renew_lease(&model, first, count);
		}
	}
	ok(call(OP_DESTROY, .slot = OWNERS + model.number));
	call(OP_DESTROY, .slot = REGIONS + model.number);
	ok(munmap(model.pages, PAGES * PAGE));
	return NULL;
}

static void run_threads(void *(*body)(void *number))
{
	pthread_t threads[THREADS];

	for (long i = 0; i < THREADS; i++)
		ok(pthread_create(&threads[i], NULL, body, (void *)i));
	for (long i = 0; i < THREADS; i++)
		ok(pthread_join(threads[i], NULL));
}

static void run_model(__u32 flags)
{
	flags |= lazy_flag();
	ok(call(OP_CACHE, .slot = CACHE, at(THREADS * HELD + 3, 0), .flags = flags));
	run_threads(wander);
	holds(counter(hits) && counter(evictions) && counter(invalidations) && counter(flushed));
	/* A region that another replaced in its slot was only let go of. */
	eventually(counter(pinned_bytes) == 0 && pinned_pages() == 0);
}

static void covering_model(void)
{
	run_model(FLAG_COVERING);
}

static void exact_model(void)
{
	run_model(0);
}

static atomic_long settled;
static atomic_bool enough;

static void *keep_remapping(void *page)
{
	for (long stamp = 1; !enough; stamp++) {
		long *fresh = (long *)map(1, 0);

		*fresh = stamp;
		move_to(page, fresh, 1);
		settled = stamp;
		usleep(stamp % 8 * 300);
	}
	return NULL;
}

/* A lease never has a page that was replaced before it was asked for. */
static bool lease_is_current(char *page)
{
	long before = settled, seen = -1;

	ok(call(OP_LEASE, .parent = OWNERS, at(page, PAGE), .access = READ));
	ok(peer(OP_PEER_READ, 0, got, 0, &seen, sizeof(seen)));
	holds(seen >= before);
	ok(call(OP_RELEASE, .parent = OWNERS));
	return true;
}

static void race(void)
{
	char *page = map(1, 0);
	pthread_t thread;

	ok(call(OP_CACHE, .slot = CACHE));
	ok(call(OP_OWNER, .slot = OWNERS, .parent = CACHE));
	ok(pthread_create(&thread, NULL, keep_remapping, page));
	for (int step = 0; step < STEPS; step++)
		lease_is_current(page);
	/* The other thread may not have run yet. */
	eventually(lease_is_current(page) && counter(invalidations));
	enough = true;
	ok(pthread_join(thread, NULL));
}

static void *churn(void *number)
{
	struct model model = { .number = (long)number, .seed = seed + (long)number };
	__u32 slot = model.number, owner = OWNERS + model.number;
	char *pages = map(PAGES, 0);

	ok(call(OP_OWNER, .slot = owner, .parent = CACHE));
	for (int step = 0; step < STEPS; step++) {
		char *page = pages + step % PAGES * PAGE;

		ok(call(OP_LEASE, .slot = slot, .parent = owner, at(page, PAGE)));
		ok(call(OP_RELEASE, .slot = slot, .parent = owner));
		if (!below(&model, 3))
			holds(call(OP_FLUSH, .slot = CACHE, at(pages, PAGES * PAGE)) >= 0);
	}
	return NULL;
}

/* With an entry for each thread, leases never fill the cache, whoever takes the room just made. */
static void just_enough_room(void)
{
	ok(call(OP_CACHE, .slot = CACHE, at(THREADS, 0)));
	run_threads(churn);
	holds(counter(evictions) && counter(flushed));
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(covering_model), CASE(exact_model), CASE(race), CASE(just_enough_room),
	};

	if (getenv("SEED"))
		seed = strtoul(getenv("SEED"), NULL, 10);
	return run_case(argc, argv, cases, ARRAY_SIZE(cases));
}
