// SPDX-License-Identifier: GPL-2.0
/* User memory: its bytes, and how long its pages are pinned. */

#include <linux/mman.h>

#include "fixture.h"

struct process {
	u8 __user *start;
	struct page *pages[RIG_PAGES];
	struct iov_iter iter;
	struct ibal_mr_map_attr attr;
};

static void put_pages(void *context)
{
	struct process *user = context;

	for (int page = 0; page < RIG_PAGES; page++)
		put_page(user->pages[page]);
}

/* Zeroed and clean pages, with an iterator over them all. */
static struct process *user_memory(struct kunit *test, unsigned int direction, u32 access)
{
	struct process *user = rig_zalloc(test, sizeof(*user));
	unsigned long start = kunit_vm_mmap(test, NULL, 0, RIG_BYTES, PROT_READ | PROT_WRITE,
					    MAP_ANONYMOUS | MAP_PRIVATE, 0);

	KUNIT_ASSERT_TRUE(test, start && !IS_ERR_VALUE(start));
	ASSERT(get_user_pages_fast(start, RIG_PAGES, FOLL_WRITE, user->pages), RIG_PAGES);
	rig_defer(test, put_pages, user);
	user->start = (u8 __user *)start;
	iov_iter_ubuf(&user->iter, direction, user->start, RIG_BYTES);
	user->attr = (struct ibal_mr_map_attr){ .iter = &user->iter, .access = access };
	return user;
}

static int pinned(struct process *user)
{
	int count = 0;

	for (int page = 0; page < RIG_PAGES; page++)
		count += folio_maybe_dma_pinned(page_folio(user->pages[page]));
	return count;
}

static struct ibal_mr *map_user(struct kunit *test, struct process *user, int count, size_t length)
{
	struct ibal_mr *set = ibal_mr_get_many(the_pool, 0, count);

	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, set);
	ASSERT(ibal_mr_map(set, &user->attr), length);
	return set;
}

static void a_peer_fills_the_segments_of_a_vector(struct kunit *test)
{
	struct ibal_fast_reg_pool *pool = set_up(test, NULL);
	struct process *user = user_memory(test, ITER_DEST, PEER_MAY_WRITE);
	struct iovec segments[] = {
		{ user->start, 0 },
		{ user->start + 5 * PAGE_SIZE + 100, PAGE_SIZE + 200 },
		{ user->start, 0 },
		{ user->start + 300, 50 },
	};
	const size_t first = segments[1].iov_len - 10, length = first + 50;
	struct link *link = rig_link(test);
	struct ibal_mr *set;
	u32 pages;

	iov_iter_init(&user->iter, ITER_DEST, segments, ARRAY_SIZE(segments), 10 + length);
	user->attr.offset = 10;
	EXPECT(ibal_mr_demand(pool, &user->attr, &pages), 2);
	EXPECT(pages, 2);
	EXPECT(pinned(user), 0);
	/* A bounce buffer can part the first segment's pages. */
	set = map_user(test, user, 3, length);
	EXPECT(pinned(user), 3);
	EXPECT(iov_iter_count(&user->iter), 10 + length);

	get_random_bytes(rig.peer, length);
	EXPECT(transfer_set(test, link, set, IB_WR_RDMA_WRITE), length);
	EXPECT(ibal_mr_put(set), 0);
	/* Pages that have to be dirtied are unpinned in the background. */
	WAIT_UNTIL(!pinned(user));
	KUNIT_EXPECT_TRUE(test, folio_test_dirty(page_folio(user->pages[6])));
	KUNIT_EXPECT_FALSE(test, folio_test_dirty(page_folio(user->pages[7])));

	ASSERT(copy_from_user(rig.memory, user->start, RIG_BYTES), 0);
	EXPECT(memcmp(rig.memory + 5 * PAGE_SIZE + 110, rig.peer, first), 0);
	EXPECT(memcmp(rig.memory + 300, rig.peer + first, 50), 0);
	memset(rig.memory + 5 * PAGE_SIZE + 110, 0, first);
	memset(rig.memory + 300, 0, 50);
	KUNIT_EXPECT_NULL(test, memchr_inv(rig.memory, 0, RIG_BYTES));
}

static void pages_stay_pinned_until_the_last_key_is_dead(struct kunit *test)
{
	struct link *link = set_up_link(test, NULL);
	struct process *user = user_memory(test, ITER_SOURCE, PEER_MAY_READ);
	struct ibal_mr_desc last;
	struct ibal_mr *set;
	u32 rkey;

	ASSERT(put_user(0x5a, user->start + MR_PAGES * PAGE_SIZE), 0);
	set = map_user(test, user, 2, RIG_BYTES);
	last = describe(test, ibal_mr_next(set));
	ASSERT(vm_munmap((unsigned long)user->start, RIG_BYTES), 0);
	ASSERT(register_set(test, link, set), IB_WC_SUCCESS);
	rkey = peer_invalidate(test, link, describe(test, set).rkey);
	EXPECT(ibal_mr_remote_invalidated(set, link->queue, rkey), 0);
	EXPECT(ibal_mr_complete(set, NULL), -EINVAL);
	EXPECT(pinned(user), RIG_PAGES);
	EXPECT(peer_access(test, link, IB_WR_RDMA_READ, last, 0), IB_WC_SUCCESS);
	EXPECT(rig.peer[0], 0x5a);
	EXPECT(invalidate_set(test, link, set), 0);
	EXPECT(pinned(user), 0);
	expect_refused(test, IB_WR_RDMA_READ, last);
	EXPECT(ibal_mr_put(set), 0);
}

static void every_other_end_of_a_mapping_unpins_too(struct kunit *test)
{
	struct ibal_fast_reg_pool *pool = set_up(test, NULL);
	struct process *user = user_memory(test, ITER_DEST, PEER_MAY_WRITE);
	struct ibal_mr *set = map_user(test, user, 2, RIG_BYTES);

	EXPECT(pinned(user), RIG_PAGES);
	EXPECT(ibal_mr_put(set), 0);
	WAIT_UNTIL(!pinned(user));

	set = map_user(test, user, 2, RIG_BYTES);
	ASSERT(register_set(test, rig_link(test), set), IB_WC_SUCCESS);
	EXPECT(ibal_mr_revoke(set), 0);
	WAIT_UNTIL(!pinned(user));

	set = map_user(test, user, 2, RIG_BYTES);
	EXPECT(ibal_destroy(pool), 0);
	WAIT_UNTIL(!pinned(user));
	EXPECT(ibal_mr_put(set), 0);
}

static void a_key_that_cannot_be_killed_keeps_its_pins(struct kunit *test)
{
	struct process *user = user_memory(test, ITER_SOURCE, PEER_MAY_READ);
	struct ibal_mr *set;

	set_up(test, NULL);
	user->attr.length = 1;
	set = map_user(test, user, 1, 1);
	ASSERT(register_set(test, rig_link(test), set), IB_WC_SUCCESS);
	ibal_mock_keep_next_mr();
	EXPECT(ibal_mr_revoke(set), -EIO);
	EXPECT(pinned(user), 1);
	EXPECT(ibal_mock_free_kept_mr(), 0);
}

static void bad_user_memory_is_refused_with_nothing_pinned(struct kunit *test)
{
	struct ibal_fast_reg_pool *pool = set_up(test, NULL);
	struct process *user = user_memory(test, ITER_SOURCE, PEER_MAY_WRITE);
	struct ibal_mr *set = ibal_mr_get(pool, 0);
	unsigned long read_only = kunit_vm_mmap(test, NULL, 0, PAGE_SIZE, PROT_READ,
						MAP_ANONYMOUS | MAP_PRIVATE, 0);

	user->attr.length = 1;
	EXPECT(ibal_mr_map(set, &user->attr), -EINVAL);
	iov_iter_ubuf(&user->iter, ITER_DEST, (void __user *)read_only, 1);
	EXPECT(ibal_mr_map(set, &user->attr), -EFAULT);

	iov_iter_ubuf(&user->iter, ITER_SOURCE, user->start, RIG_BYTES);
	user->attr = (struct ibal_mr_map_attr){ .iter = &user->iter, .length = RIG_BYTES + 1 };
	EXPECT(ibal_mr_map(set, &user->attr), -EINVAL);
	user->attr.length = 0;
	EXPECT(ibal_mr_map(set, &user->attr), -E2BIG);
	user->attr.flags = IBAL_MR_PREFIX;
	atomic_set(&ibal_mock.fail_map_mr, 1);
	EXPECT(ibal_mr_map(set, &user->attr), -EIO);
	EXPECT(pinned(user), 0);

	ASSERT(vm_munmap((unsigned long)user->start + MR_PAGES * PAGE_SIZE, PAGE_SIZE), 0);
	user->attr.offset = 2 * PAGE_SIZE;
	EXPECT(ibal_mr_map(set, &user->attr), -EFAULT);
	EXPECT(pinned(user), 0);
	user->attr.offset = 0;
	EXPECT(ibal_mr_map(set, &user->attr), MR_PAGES * PAGE_SIZE);
	EXPECT(pinned(user), MR_PAGES);
	EXPECT(ibal_mr_put(set), 0);
}

static void a_pool_that_leaves_keys_open_refuses_user_memory(struct kunit *test)
{
	struct ibal_fast_reg_attr lazy = { .min = 1, .flags = IBAL_FAST_REG_UNSAFE_LAZY_REMOTE };
	struct ibal_mr *set = ibal_mr_get(set_up(test, &lazy), 0);

	EXPECT(ibal_mr_map(set, &user_memory(test, ITER_SOURCE, PEER_MAY_READ)->attr), -EINVAL);
	EXPECT(ibal_mr_put(set), 0);
}

static struct kunit_case cases[] = {
	ON_EACH_DEVICE(a_peer_fills_the_segments_of_a_vector),
	ON_EACH_DEVICE(pages_stay_pinned_until_the_last_key_is_dead),
	KUNIT_CASE(every_other_end_of_a_mapping_unpins_too),
	KUNIT_CASE(a_key_that_cannot_be_killed_keeps_its_pins),
	KUNIT_CASE(bad_user_memory_is_refused_with_nothing_pinned),
	KUNIT_CASE(a_pool_that_leaves_keys_open_refuses_user_memory),
	{}
};

RIG_SUITE("ibal_mr_user", NULL, cases);
