// SPDX-License-Identifier: GPL-2.0
/* MAD endpoints from C. On the mock provider, DMA faults show as wrong bytes. */

#include <rdma/ib_mad.h>

#include "common/rig.h"

#define QKEY		0x1234
#define DEPTH		4
#define POOL_MAX	12
#define MAD_BYTES	256
/* iWARP has no datagrams. */
#define DEVICES		SIW

/* One device's part. Its endpoint sends to itself. */
struct side {
	struct ibal_domain *domain;
	struct ibal_pool_key *key;
	struct ibal_address *address;
	struct ibal_mad_endpoint *endpoint;
	struct completion arrived, sent;
	struct ibal_mad *inbox[POOL_MAX];
	unsigned int arrivals, taken;
	int send_status;
};

static struct ibal_mad_pool *pool;

static void on_receive(void *context, struct ibal_mad_endpoint *endpoint, struct ibal_mad *mad)
{
	struct side *side = context;

	side->inbox[side->arrivals++ % POOL_MAX] = mad;
	complete(&side->arrived);
}

static void on_sent(struct ibal_mad *mad)
{
	struct side *side = ibal_mad_info_of(mad)->context;

	side->send_status = ibal_mad_info_of(mad)->status;
	ibal_mad_put(mad);
	complete(&side->sent);
}

static void keep_sent(struct ibal_mad *mad)
{
	complete(&((struct side *)ibal_mad_info_of(mad)->context)->sent);
}

static int set_up(struct kunit *test)
{
	struct ibal_mad_pool_attr sizing = { .min = POOL_MAX, .max = POOL_MAX };

	rig_open(test, rig_case_device(test, MOCK_BOUNCE));
	pool = KEEP(ibal_mad_pool_create(rig.client, &sizing));
	return 0;
}

static void empty_inbox(void *context)
{
	struct side *side = context;

	while (side->taken < side->arrivals)
		ibal_mad_put(side->inbox[side->taken++ % POOL_MAX]);
}

/* An endpoint posts each element before it gets the next, so at most one is not posted yet. */
static void wait_for_outstanding(struct kunit *test, struct side *side, int count)
{
	WAIT_UNTIL(ibal_pool_key_outstanding(side->key) == count);
}

/* Waits until @posted of the @depth receives are posted. */
static struct side *open_side_with(struct kunit *test, enum rig_device on, u32 depth, u32 posted)
{
	struct side *side = rig_defer(test, empty_inbox, rig_zalloc(test, sizeof(*side)));
	struct ib_device *ib_device = rig_find(test, on);
	struct ibal_mad_endpoint_attr attr = {
		.port = 1, .qkey = QKEY, .recv_depth = depth,
		.receive = on_receive, .context = side,
	};
	struct rdma_ah_attr path = {};

	init_completion(&side->arrived);
	init_completion(&side->sent);
	ASSERT(address_of_self(ib_device, &path), 0);
	side->domain = KEEP(ibal_domain_create(KEEP(ibal_device_get(rig.client, ib_device))));
	side->address = KEEP(ibal_address_create(side->domain, &path));
	side->key = KEEP(ibal_pool_key_create(pool, side->domain));
	side->endpoint = KEEP(ibal_mad_endpoint_open(side->key, &attr));
	wait_for_outstanding(test, side, posted);
	return side;
}

static struct side *open_side(struct kunit *test, enum rig_device on, u32 depth)
{
	return open_side_with(test, on, depth, depth);
}

static struct ibal_mad *filled(struct kunit *test, struct side *side, u8 fill)
{
	struct ibal_mad *mad = ibal_mad_get_wait(side->key, TIME_LIMIT_MS);

	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, mad);
	KUNIT_EXPECT_NULL(test, memchr_inv(ibal_mad_data(mad), 0, MAD_BYTES));
	memset(ibal_mad_data(mad), fill, MAD_BYTES);
	((struct ib_mad_hdr *)ibal_mad_data(mad))->base_version = IB_MGMT_BASE_VERSION;
	ibal_mad_info_of(mad)->context = side;
	ibal_mad_info_of(mad)->remote_qpn = ibal_mad_endpoint_qpn(side->endpoint);
	ibal_mad_info_of(mad)->remote_qkey = QKEY;
	return mad;
}

static void send(struct kunit *test, struct side *side, struct ibal_address *to,
		 struct ibal_mad *mad)
{
	ASSERT(ibal_mad_endpoint_send(side->endpoint, mad, to, on_sent), 0);
	WAIT_FOR(&side->sent);
}

static void expect_refusal(struct kunit *test, int errno, struct side *side, struct ibal_mad *mad,
			   struct ibal_address *to)
{
	EXPECT(ibal_mad_endpoint_send(side->endpoint, mad, to, NULL), errno);
}

static struct ibal_mad *expect_arrival(struct kunit *test, struct side *side, u8 fill)
{
	struct ibal_mad *mad;

	WAIT_FOR(&side->arrived);
	mad = side->inbox[side->taken++ % POOL_MAX];
	KUNIT_EXPECT_NULL(test, memchr_inv(ibal_mad_data(mad) + 1, fill, MAD_BYTES - 1));
	EXPECT(ibal_mad_info_of(mad)->remote_qpn, ibal_mad_endpoint_qpn(side->endpoint));
	return mad;
}

static struct ibal_mad *round_trip(struct kunit *test, struct side *side, u8 fill)
{
	send(test, side, side->address, filled(test, side, fill));
	EXPECT(side->send_status, 0);
	return expect_arrival(test, side, fill);
}

/* The pool is so small that its elements keep moving from one device's mapping to another's. */
static void one_pool_serves_three_devices_at_once(struct kunit *test)
{
	struct side *sides[DEVICES];

	for (int index = 0; index < DEVICES; index++)
		sides[index] = open_side(test, index, 3);
	for (int round = 1; round <= 60; round++) {
		struct side *side = sides[round % DEVICES];

		ibal_mad_put(round_trip(test, side, round));
		wait_for_outstanding(test, side, 3);
	}
	EXPECT(ibal_mad_pool_allocated(pool), POOL_MAX);
}

static void a_reply_finds_the_sender(struct kunit *test)
{
	struct side *side = open_side(test, rig.on, DEPTH);
	struct ibal_mad *request = round_trip(test, side, 1);
	struct ibal_address *back = ibal_mad_endpoint_sender(side->endpoint, request);

	ibal_mad_put(request);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, back);
	send(test, side, back, filled(test, side, 2));
	ibal_put(back);
	ibal_mad_put(expect_arrival(test, side, 2));
}

/* Nobody puts what arrives, so the flood ends with the whole pool out and nothing posted. */
static void a_flood_stops_at_max_and_the_endpoint_recovers(struct kunit *test)
{
	struct side *side = open_side(test, rig.on, DEPTH);
	struct ibal_mad *last = filled(test, side, 0xff), *kept[POOL_MAX];
	int count;

	for (count = 0; count < POOL_MAX - DEPTH - 1; count++) {
		kept[count] = round_trip(test, side, count);
		wait_for_outstanding(test, side, DEPTH + count + 2);
	}
	EXPECT(ibal_mad_get(side->key), -EAGAIN);
	for (; count < POOL_MAX - 1; count++) {
		ASSERT(ibal_mad_endpoint_send(side->endpoint, last, side->address, keep_sent), 0);
		WAIT_FOR(&side->sent);
		kept[count] = expect_arrival(test, side, 0xff);
	}
	EXPECT(ibal_pool_key_outstanding(side->key), POOL_MAX);
	EXPECT(ibal_mad_pool_allocated(pool), POOL_MAX);

	ibal_mad_put(last);
	while (count--)
		ibal_mad_put(kept[count]);
	wait_for_outstanding(test, side, DEPTH);
	ibal_mad_put(round_trip(test, side, 7));
}

static void endpoints_leave_an_element_for_sending(struct kunit *test)
{
	struct side *first = open_side(test, MOCK_BOUNCE, DEPTH);
	struct side *second = open_side_with(test, MOCK_IOMMU, POOL_MAX, POOL_MAX - DEPTH - 1);

	for (int round = 1; round <= 4; round++)
		ibal_mad_put(round_trip(test, round % 2 ? first : second, round));

	/* The next arrival lets the other one take up the room. */
	EXPECT(ibal_destroy(first->endpoint), 0);
	ibal_mad_put(round_trip(test, second, 5));
	wait_for_outstanding(test, second, POOL_MAX - 1);
	ibal_mad_put(round_trip(test, second, 6));
}

static void destroying_the_key_leaves_the_bytes_readable(struct kunit *test)
{
	struct side *side = open_side(test, rig.on, DEPTH);
	struct ibal_mad *mad = round_trip(test, side, 0x33);

	EXPECT(ibal_try_destroy(side->key), -EBUSY);
	EXPECT(ibal_destroy(side->key), 0);
	KUNIT_EXPECT_FALSE(test, ibal_is_live(side->endpoint));
	KUNIT_EXPECT_NULL(test, memchr_inv(ibal_mad_data(mad) + 1, 0x33, MAD_BYTES - 1));
	expect_refusal(test, -ENODEV, side, mad, side->address);
	ibal_mad_put(mad);
}

static void bad_sends_leave_the_element_with_the_caller(struct kunit *test)
{
	struct side *side = open_side(test, MOCK_BOUNCE, DEPTH);
	struct side *other = open_side(test, MOCK_IOMMU, DEPTH);
	struct ibal_mad *mad = filled(test, side, 9);
	struct ibal_mad_endpoint_attr no_port = { .receive = on_receive }, deaf = { .port = 1 };
	struct ib_sge sge;

	expect_refusal(test, -EINVAL, other, mad, other->address);
	expect_refusal(test, -EINVAL, side, mad, other->address);
	expect_refusal(test, -EINVAL, side, mad, NULL);
	expect_refusal(test, -EINVAL, side, NULL, side->address);
	EXPECT(ibal_mad_resize(mad, MAD_BYTES + 1), 0);
	expect_refusal(test, -EMSGSIZE, side, mad, side->address);
	EXPECT(ibal_mad_resize(mad, MAD_BYTES), 0);
	EXPECT(ibal_mad_send_sge(mad, &sge), 0);
	expect_refusal(test, -EBUSY, side, mad, side->address);
	EXPECT(ibal_mad_complete(mad, NULL), 0);
	ibal_mad_info_of(mad)->remote_qpn = 0;
	expect_refusal(test, -EINVAL, side, mad, side->address);
	ibal_mad_info_of(mad)->remote_qpn = ibal_mad_endpoint_qpn(side->endpoint);
	EXPECT(ibal_destroy(side->address), -EPERM);
	EXPECT(ibal_mad_endpoint_open(side->key, NULL), -EINVAL);
	EXPECT(ibal_mad_endpoint_open(side->key, &no_port), -EINVAL);
	EXPECT(ibal_mad_endpoint_open(side->key, &deaf), -EINVAL);
	EXPECT(ibal_address_create(side->domain, NULL), -EINVAL);
	send(test, side, side->address, mad);
	ibal_mad_put(expect_arrival(test, side, 9));
}

static void a_refused_post_completes_the_send_once_and_ends_the_endpoint(struct kunit *test)
{
	struct side *side = open_side(test, MOCK_BOUNCE, DEPTH);

	atomic_set(&ibal_mock.fail_send_wr, 1);
	send(test, side, side->address, filled(test, side, 1));
	EXPECT(side->send_status, -ECANCELED);
	wait_for_outstanding(test, side, 0);
	EXPECT(ibal_try_destroy(side->key), 0);
	KUNIT_EXPECT_FALSE(test, try_wait_for_completion(&side->sent));
}

static void a_device_that_flushes_nothing_does_not_hold_teardown_up(struct kunit *test)
{
	struct side *side = open_side(test, MOCK_BOUNCE, DEPTH);

	ibal_mock.no_flush = true;
	rig_shorten(test, &ibal_timeouts.flush);
	EXPECT(ibal_destroy(side->endpoint), 0);
	EXPECT(ibal_pool_key_outstanding(side->key), 0);
}

static struct kunit_case cases[] = {
	KUNIT_CASE(one_pool_serves_three_devices_at_once),
	ON_EACH_BUT_SIW(a_reply_finds_the_sender),
	ON_EACH_BUT_SIW(a_flood_stops_at_max_and_the_endpoint_recovers),
	ON_EACH_BUT_SIW(destroying_the_key_leaves_the_bytes_readable),
	KUNIT_CASE(endpoints_leave_an_element_for_sending),
	KUNIT_CASE(bad_sends_leave_the_element_with_the_caller),
	KUNIT_CASE(a_refused_post_completes_the_send_once_and_ends_the_endpoint),
	KUNIT_CASE(a_device_that_flushes_nothing_does_not_hold_teardown_up),
	{}
};

RIG_SUITE("ibal_mad_dma", set_up, cases);
