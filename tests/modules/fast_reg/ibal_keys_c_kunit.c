// SPDX-License-Identifier: GPL-2.0
/* What ibal takes as evidence that a key is dead, when reports are late and keys come round. */

#include <linux/prandom.h>

#include "fixture.h"

#define KEYS		256
#define BACKLOG		8
#define IOS		2
#define CHANNELS	4

static const struct ibal_fast_reg_attr one_mr = { .min = 1, .max = 1, .max_pages = 1 };

/* Cancels @skipped mappings first, which costs less than as many I/Os. */
static struct ibal_mr *map_after(struct kunit *test, int skipped)
{
	while (skipped--)
		EXPECT(ibal_mr_put(map_set(test, 64, PEER_MAY_WRITE)), 0);
	return map_set(test, 64, PEER_MAY_WRITE);
}

static void a_stale_invalidation_leaves_the_key_to_a_local_one(struct kunit *test)
{
	struct link *link = set_up_link(test, &one_mr), *other = rig_link(test);
	struct ibal_mr *set = map_after(test, 0);
	struct ibal_mr_desc desc;
	u32 stale;

	ASSERT(register_set(test, link, set), IB_WC_SUCCESS);
	stale = describe(test, set).rkey;
	EXPECT(invalidate_set(test, link, set), 0);
	EXPECT(peer_invalidate(test, link, stale), stale);
	for (int io = 1; io <= 8; io++) {
		EXPECT(ibal_mr_put(set), 0);
		set = map_after(test, KEYS / 8 - 1);
		if (io < 8)
			transfer_set(test, other, set, IB_WR_RDMA_WRITE);
	}
	desc = describe(test, set);
	ASSERT(desc.rkey, stale);
	ASSERT(register_set(test, link, set), IB_WC_SUCCESS);
	EXPECT(ibal_mr_remote_invalidated(set, link->queue, stale), 0);
	EXPECT(invalidate_set(test, link, set), 0);
	expect_refused(test, IB_WR_RDMA_WRITE, desc);
	EXPECT(ibal_mr_put(set), 0);
}

static void only_its_own_completion_ends_an_invalidation(struct kunit *test)
{
	struct link *link = set_up_link(test, NULL), *other = rig_link(test);
	struct ibal_mr *set = map_after(test, 0), *neighbour = map_after(test, 0);
	struct ib_wc of_a_write, of_another_qp, of_another_cqe;
	union ibal_wr wr;

	ASSERT(register_set(test, other, neighbour), IB_WC_SUCCESS);
	EXPECT(invalidate_set(test, other, neighbour), 0);
	of_another_qp = rig.sent.wc;
	EXPECT(ibal_mr_put(neighbour), 0);

	/* A ULP with a wr_id of its own gives no ib_cqe. */
	neighbour = map_after(test, 0);
	ASSERT(register_set(test, link, neighbour), IB_WC_SUCCESS);
	ASSERT(ibal_mr_invalidate(neighbour, &wr, 1, NULL), 1);
	wr.wr.wr_cqe = &rig.received.cqe;
	ASSERT(ib_post_send(link->qp, &wr.wr, NULL), 0);
	WAIT_FOR(&rig.received.done);
	of_another_cqe = rig.received.wc;
	EXPECT(ibal_mr_complete(neighbour, &of_another_cqe), 0);
	EXPECT(ibal_mr_put(neighbour), 0);

	ASSERT(register_set(test, link, set), IB_WC_SUCCESS);
	of_a_write = rig.sent.wc;
	ASSERT(ibal_mr_invalidate(set, &wr, 1, &rig.sent.cqe), 1);
	EXPECT(ibal_mr_complete(set, &of_a_write), -EINVAL);
	EXPECT(ibal_mr_complete(set, &of_another_qp), -EINVAL);
	EXPECT(ibal_mr_complete(set, &of_another_cqe), -EINVAL);
	EXPECT(ibal_mr_complete(set, NULL), -EINVAL);
	ASSERT(ibal_mr_put(set), -EBUSY);
	ASSERT(rig_post(test, link->qp, &wr.wr), IB_WC_SUCCESS);
	EXPECT(ibal_mr_complete(set, &rig.sent.wc), 0);
	EXPECT(ibal_mr_put(set), 0);
}

/* A QP on the mock that is its own peer. Its completions wait until the test polls for them. */
struct channel {
	struct kunit *test;
	struct ib_qp *qp;
	struct ibal_queue *queue;
	bool in_order;
	struct ib_cqe receive;
	/* The keys that the peer invalidated, and that are not yet reported. */
	u32 backlog[BACKLOG];
	int waiting;
};

static struct io {
	struct ibal_mr *set;
	struct channel *channel;
	struct ibal_mr_desc desc;
} ios[IOS];

/* No key works but those of the sets that are still bound. */
static void try_every_key(struct kunit *test)
{
	struct ibal_mr_desc desc;
	u32 keys[IOS];
	int open = ibal_mock_open_keys(keys, IOS);

	KUNIT_ASSERT_LE(test, open, IOS);
	while (open--) {
		bool bound = false;

		for (struct io *io = ios; io < ios + IOS; io++)
			bound |= io->set && !ibal_mr_describe(io->set, &desc) &&
				 desc.rkey == keys[open];
		KUNIT_EXPECT_TRUE_MSG(test, bound, "key %#x outlives its I/O", keys[open]);
	}
}

/* The message may claim to answer any request. */
static void report(struct channel *channel, int index)
{
	struct kunit *test = channel->test;
	u32 *backlog = channel->backlog, rkey = backlog[index];

	channel->waiting--;
	memmove(backlog + index, backlog + index + 1, (channel->waiting - index) * sizeof(rkey));
	for (struct io *io = ios; io < ios + IOS; io++) {
		if (io->set && io->desc.rkey == rkey)
			ibal_mr_remote_invalidated(io->set, channel->queue, rkey);
	}
	try_every_key(test);
}

static void received(struct ib_cq *cq, struct ib_wc *wc)
{
	struct channel *channel = container_of(wc->wr_cqe, struct channel, receive);

	KUNIT_EXPECT_EQ(channel->test, wc->status, IB_WC_SUCCESS);
	if (channel->in_order)
		report(channel, 0);
}

static void poll(struct channel *channel)
{
	ib_process_cq_direct(channel->qp->recv_cq, -1);
	ib_process_cq_direct(channel->qp->send_cq, -1);
}

/* Reports the newest first, where no order is promised. */
static void deliver(struct channel *channel)
{
	poll(channel);
	while (channel->waiting)
		report(channel, channel->waiting - 1);
}

/* The mock works within the post, so nothing is ever queued. */
static void stop(void *context)
{
}

static struct ib_cq *direct_cq(struct kunit *test)
{
	return rig_defer(test, rig_free_cq,
			 ib_alloc_cq(rig.ib_device, NULL, 2 * BACKLOG, 0, IB_POLL_DIRECT));
}

static struct channel *open_channel(struct kunit *test, u32 flags, bool two_cqs)
{
	struct ib_qp_init_attr init = qp_init_attr(IB_QPT_RC, direct_cq(test), RIG_DEPTH);
	struct channel *channel = rig_zalloc(test, sizeof(*channel));
	struct ibal_queue_attr loan = { .stop = stop, .flags = flags };

	if (two_cqs)
		init.recv_cq = direct_cq(test);
	loan.qp = rig_defer(test, rig_free_qp, ib_create_qp(rig.pd, &init));
	ASSERT(connect_to_self(loan.qp), 0);
	*channel = (struct channel){
		.test = test, .qp = loan.qp, .queue = KEEP(ibal_queue_lend(rig.domain, &loan)),
		.in_order = flags & IBAL_QUEUE_IN_ORDER, .receive.done = received,
	};
	return channel;
}

/* The peer invalidates @rkey, which an MR must hold. */
static void send_invalidation(struct channel *channel, u32 rkey)
{
	static struct ib_cqe ignored = { .done = ignore_completion };
	struct ib_recv_wr receive = { .wr_cqe = &channel->receive };
	struct ib_send_wr send = {
		.wr_cqe = &ignored, .opcode = IB_WR_SEND_WITH_INV, .ex.invalidate_rkey = rkey,
	};
	struct kunit *test = channel->test;

	if (channel->waiting == BACKLOG)
		deliver(channel);
	channel->backlog[channel->waiting++] = rkey;
	ASSERT(ib_post_recv(channel->qp, &receive, NULL) ?: ib_post_send(channel->qp, &send, NULL),
	       0);
}

/* With @early, the peer invalidates that key between the binding and the registration. */
static void start(struct io *io, struct ibal_mr *set, struct channel *channel, u32 early)
{
	struct kunit *test = channel->test;
	union ibal_wr wr;

	*io = (struct io){ set, channel, describe(test, set) };
	ASSERT(ibal_mr_register(set, channel->queue, &wr, 1, NULL), 1);
	if (early)
		send_invalidation(channel, early);
	ASSERT(ib_post_send(channel->qp, &wr.wr, NULL), 0);
}

/* Returns how many local invalidations that took. */
static int finish(struct io *io)
{
	struct kunit *test = io->channel->test;
	union ibal_wr wr;
	int count = ibal_mr_invalidate(io->set, &wr, 1, &rig.sent.cqe);

	if (count) {
		ASSERT(count, 1);
		ASSERT(ib_post_send(io->channel->qp, &wr.wr, NULL), 0);
		poll(io->channel);
		WAIT_FOR(&rig.sent.done);
	}
	ASSERT(ibal_mr_complete(io->set, count ? &rig.sent.wc : NULL), 0);
	ASSERT(ibal_mr_put(no_free_ptr(io->set)), 0);
	try_every_key(test);
	return count;
}

static void answer(struct io *io)
{
	send_invalidation(io->channel, io->desc.rkey);
	if (io->channel->in_order)
		poll(io->channel);
	else
		report(io->channel, io->channel->waiting - 1);
	poll(io->channel);
}

/* Runs I/Os that the peer invalidates, over that many @keys. Returns their local invalidations. */
static int answered_ios(struct channel *channel, int keys)
{
	int local = 0;

	for (; keys > 0; keys -= 8) {
		start(ios, map_after(channel->test, 7), channel, 0);
		answer(ios);
		local += finish(ios);
	}
	return local;
}

static void a_queue_that_reports_in_order_needs_no_local_invalidation(struct kunit *test)
{
	struct ibal_queue_attr unknown = { .stop = stop, .flags = IBAL_QUEUE_IN_ORDER << 1 };
	struct channel *one_cq, *two_cqs, *unordered;

	set_up_on(test, MOCK_IOMMU, &one_mr);
	one_cq = open_channel(test, IBAL_QUEUE_IN_ORDER, false);
	unknown.qp = one_cq->qp;
	EXPECT(ibal_queue_lend(rig.domain, &unknown), -EINVAL);
	two_cqs = open_channel(test, IBAL_QUEUE_IN_ORDER, true);
	unordered = open_channel(test, 0, false);
	EXPECT(answered_ios(unordered, KEYS / 4), 0);
	EXPECT(answered_ios(two_cqs, 2 * KEYS), 0);
	/* The keys have come round behind the backs of these two. */
	EXPECT(answered_ios(unordered, KEYS / 4), KEYS / 4 / 8);
	EXPECT(answered_ios(one_cq, 2 * KEYS), 2);
}

static struct channel *awaiting(struct channel **channels, u32 rkey)
{
	for (int i = 0; i < CHANNELS; i++) {
		for (int at = 0; at < channels[i]->waiting; at++) {
			if (channels[i]->backlog[at] == rkey)
				return channels[i];
		}
	}
	return NULL;
}

struct peer {
	struct rnd_state random;
	struct channel *channels[CHANNELS];
	/* The key that each MR holds, or 0. */
	u32 held[IOS];
	/* I/Os under a key whose earlier invalidation was still to be reported. */
	int collisions;
};

static u32 below(struct peer *peer, u32 bound)
{
	return prandom_u32_state(&peer->random) % bound;
}

/* Skips some keys, but none that an unreported message names: that goes to the message's queue. */
static void start_at_random(struct kunit *test, struct peer *peer, struct io *io)
{
	struct channel *channel = peer->channels[below(peer, CHANNELS)], *late;
	u32 skipped = below(peer, 16) ? below(peer, 32) : KEYS - 1, rkey, *held = peer->held;
	struct ibal_mr *set;

	for (;;) {
		set = map_after(test, 0);
		rkey = describe(test, set).rkey;
		late = awaiting(peer->channels, rkey);
		if (late || !skipped--)
			break;
		EXPECT(ibal_mr_put(set), 0);
	}
	if (*held && *held >> 8 != rkey >> 8)
		held++;
	/* The first channel is never held up, so that the others can stay so. */
	if (channel->in_order && channel->waiting)
		channel = peer->channels[0];
	start(io, set, late ?: channel, *held == rkey ? rkey : 0);
	if (late || *held == rkey) {
		peer->collisions++;
		deliver(io->channel);
	}
	*held = rkey;
}

static void no_delayed_repeated_or_misdirected_invalidation_opens_memory(struct kunit *test)
{
	struct ibal_fast_reg_attr small = { .min = IOS, .max = IOS, .max_pages = 1 };
	struct peer peer = {};
	int spared = 0;

	set_up_on(test, MOCK_IOMMU, &small);
	prandom_seed_state(&peer.random, 15);
	for (int i = 0; i < CHANNELS; i++)
		peer.channels[i] = open_channel(test, i == 3 ? 0 : IBAL_QUEUE_IN_ORDER, i == 2);
	for (int step = 0; step < 800; step++) {
		u32 roll = below(&peer, 8), any_key = peer.held[below(&peer, IOS)];
		struct io *io = &ios[!below(&peer, 4)];

		if (!roll && any_key) {
			send_invalidation(peer.channels[1 + below(&peer, CHANNELS - 1)], any_key);
		} else if (!io->set) {
			start_at_random(test, &peer, io);
		} else {
			if (roll > 2)
				answer(io);
			spared += !finish(io);
			if (!below(&peer, 32))
				expect_refused(test, IB_WR_RDMA_WRITE, io->desc);
		}
	}
	for (struct io *io = ios; io < ios + IOS; io++) {
		if (io->set)
			finish(io);
	}
	kunit_info(test, "%d collisions, %d I/Os spared\n", peer.collisions, spared);
	KUNIT_EXPECT_GT(test, peer.collisions, 20);
	KUNIT_EXPECT_GT(test, spared, 20);
}

static int forget_ios(struct kunit *test)
{
	memset(ios, 0, sizeof(ios));
	return 0;
}

static struct kunit_case cases[] = {
	ON_EACH_DEVICE(a_stale_invalidation_leaves_the_key_to_a_local_one),
	ON_EACH_DEVICE(only_its_own_completion_ends_an_invalidation),
	KUNIT_CASE(a_queue_that_reports_in_order_needs_no_local_invalidation),
	KUNIT_CASE(no_delayed_repeated_or_misdirected_invalidation_opens_memory),
	{}
};

RIG_SUITE("ibal_mr_keys", forget_ios, cases);

MODULE_DESCRIPTION("Tests of late and foreign invalidations, from C");
MODULE_LICENSE("GPL");
