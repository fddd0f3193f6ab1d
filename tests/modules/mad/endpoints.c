// SPDX-License-Identifier: GPL-2.0
/* MAD endpoints from C, on rxe and on the mock provider, where DMA faults show as wrong bytes. */

#include <kunit/test.h>
#include <linux/delay.h>
#include <rdma/ib_mad.h>
#include <rdma/ibal.h>

#include "common/self_connect.h"

#define QKEY		0x1234
#define DEPTH		4
#define POOL_MAX	12
#define MAD_BYTES	256
#define PATIENCE	(5 * HZ)

static const char * const device_names[] = { "rxe0", "mock_bounce", "mock_iommu" };
#define DEVICES ARRAY_SIZE(device_names)

/* One device's part. Its endpoint sends to itself. */
struct side {
	struct ib_device *ib_device;
	struct ibal_domain *domain;
	struct ibal_pool_key *key;
	struct ibal_address *address;
	struct ibal_mad_endpoint *endpoint;
	struct completion arrived, sent;
	struct ibal_mad *inbox[POOL_MAX];
	unsigned int arrivals, taken;
	int send_status;
};

struct rig {
	struct ibal_client *client;
	struct ibal_mad_pool *pool;
	struct side sides[DEVICES];
};

static void on_add(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	int index = match_string(device_names, DEVICES, dev_name(&ib_device->dev));
	struct rig *rig = context;

	if (index >= 0) {
		rig->sides[index].ib_device = ib_device;
		rig->sides[index].domain = ibal_domain_create(device);
	}
}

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

static int rig_init(struct kunit *test)
{
	struct rig *rig = kunit_kzalloc(test, sizeof(*rig), GFP_KERNEL);
	struct ibal_client_attr attr = { .name = "mad_dma_test", .context = rig, .add = on_add };
	struct ibal_mad_pool_attr sizing = { .min = POOL_MAX, .max = POOL_MAX };

	KUNIT_ASSERT_NOT_NULL(test, rig);
	test->priv = rig;
	rig->client = ibal_client_open(&attr);
	rig->pool = ibal_mad_pool_create(rig->client, &sizing);
	return PTR_ERR_OR_ZERO(rig->pool);
}

static void rig_exit(struct kunit *test)
{
	struct rig *rig = test->priv;

	if (!rig)
		return;
	ibal_client_close(rig->client);
	for (struct side *side = rig->sides; side < rig->sides + DEVICES; side++) {
		while (side->taken < side->arrivals)
			ibal_mad_put(side->inbox[side->taken++ % POOL_MAX]);
		ibal_put(side->endpoint);
		ibal_put(side->address);
		ibal_put(side->key);
		ibal_put(side->domain);
	}
	ibal_put(rig->pool);
	ibal_mock.no_flush = false;
}

static struct side *open_side(struct kunit *test, unsigned int index, u32 depth)
{
	struct rig *rig = test->priv;
	struct side *side = &rig->sides[index];
	struct ibal_mad_endpoint_attr attr = {
		.port = 1, .qkey = QKEY, .recv_depth = depth,
		.receive = on_receive, .context = side,
	};
	struct rdma_ah_attr path = {};

	KUNIT_ASSERT_NOT_ERR_OR_NULL_MSG(test, side->domain, "%s", device_names[index]);
	init_completion(&side->arrived);
	init_completion(&side->sent);
	KUNIT_ASSERT_EQ(test, address_of_self(side->ib_device, &path), 0);
	side->address = ibal_address_create(side->domain, &path);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, side->address);
	side->key = ibal_pool_key_create(rig->pool, side->domain);
	side->endpoint = ibal_mad_endpoint_open(side->key, &attr);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, side->endpoint);
	return side;
}

static struct ibal_mad *filled(struct kunit *test, struct side *side, u8 fill)
{
	struct ibal_mad *mad = ibal_mad_get_wait(side->key, 5000);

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
	KUNIT_ASSERT_EQ(test, ibal_mad_endpoint_send(side->endpoint, mad, to, on_sent), 0);
	KUNIT_ASSERT_NE(test, wait_for_completion_timeout(&side->sent, PATIENCE), 0);
}

static void expect_refusal(struct kunit *test, int errno, struct side *side, struct ibal_mad *mad,
			   struct ibal_address *to)
{
	KUNIT_EXPECT_EQ(test, ibal_mad_endpoint_send(side->endpoint, mad, to, NULL), errno);
}

static struct ibal_mad *expect_arrival(struct kunit *test, struct side *side, u8 fill)
{
	struct ibal_mad *mad;

	KUNIT_ASSERT_NE(test, wait_for_completion_timeout(&side->arrived, PATIENCE), 0);
	mad = side->inbox[side->taken++ % POOL_MAX];
	KUNIT_EXPECT_NULL(test, memchr_inv(ibal_mad_data(mad) + 1, fill, MAD_BYTES - 1));
	KUNIT_EXPECT_EQ(test, ibal_mad_info_of(mad)->remote_qpn,
			ibal_mad_endpoint_qpn(side->endpoint));
	return mad;
}

static struct ibal_mad *round_trip(struct kunit *test, struct side *side, u8 fill)
{
	send(test, side, side->address, filled(test, side, fill));
	KUNIT_EXPECT_EQ(test, side->send_status, 0);
	return expect_arrival(test, side, fill);
}

static void wait_for_outstanding(struct kunit *test, struct side *side, int count)
{
	unsigned long deadline = jiffies + PATIENCE;

	while (ibal_pool_key_outstanding(side->key) != count && time_before(jiffies, deadline))
		usleep_range(1000, 2000);
	KUNIT_ASSERT_EQ(test, ibal_pool_key_outstanding(side->key), count);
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
	KUNIT_EXPECT_EQ(test, ibal_mad_pool_allocated(((struct rig *)test->priv)->pool), POOL_MAX);
}

static void describe_device(const char * const *name, char *description)
{
	strscpy(description, *name, KUNIT_PARAM_DESC_SIZE);
}

KUNIT_ARRAY_PARAM(device, device_names, describe_device);

static struct side *open_each(struct kunit *test)
{
	return open_side(test, (const char * const *)test->param_value - device_names, DEPTH);
}

static void a_reply_finds_the_sender(struct kunit *test)
{
	struct side *side = open_each(test);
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
	struct side *side = open_each(test);
	struct ibal_mad *last = filled(test, side, 0xff), *kept[POOL_MAX];
	struct rig *rig = test->priv;
	int count;

	for (count = 0; count < POOL_MAX - DEPTH - 1; count++) {
		kept[count] = round_trip(test, side, count);
		wait_for_outstanding(test, side, DEPTH + count + 2);
	}
	KUNIT_EXPECT_EQ(test, PTR_ERR(ibal_mad_get(side->key)), -EAGAIN);
	for (; count < POOL_MAX - 1; count++) {
		KUNIT_ASSERT_EQ(test, ibal_mad_endpoint_send(side->endpoint, last, side->address,
							     keep_sent), 0);
		KUNIT_ASSERT_NE(test, wait_for_completion_timeout(&side->sent, PATIENCE), 0);
		kept[count] = expect_arrival(test, side, 0xff);
	}
	KUNIT_EXPECT_EQ(test, ibal_pool_key_outstanding(side->key), POOL_MAX);
	KUNIT_EXPECT_EQ(test, ibal_mad_pool_allocated(rig->pool), POOL_MAX);

	ibal_mad_put(last);
	while (count--)
		ibal_mad_put(kept[count]);
	wait_for_outstanding(test, side, DEPTH);
	msleep(20);
	ibal_mad_put(round_trip(test, side, 7));
}

static void destroying_the_key_leaves_the_bytes_readable(struct kunit *test)
{
	struct side *side = open_each(test);
	struct ibal_mad *mad = round_trip(test, side, 0x33);

	KUNIT_EXPECT_EQ(test, ibal_try_destroy(side->key), -EBUSY);
	KUNIT_EXPECT_EQ(test, ibal_destroy(side->key), 0);
	KUNIT_EXPECT_FALSE(test, ibal_is_live(side->endpoint));
	KUNIT_EXPECT_NULL(test, memchr_inv(ibal_mad_data(mad) + 1, 0x33, MAD_BYTES - 1));
	expect_refusal(test, -ENODEV, side, mad, side->address);
	ibal_mad_put(mad);
}

static void bad_sends_leave_the_element_with_the_caller(struct kunit *test)
{
	struct side *side = open_side(test, 1, DEPTH), *other = open_side(test, 2, DEPTH);
	struct ibal_mad *mad = filled(test, side, 9);
	struct ibal_mad_endpoint_attr no_port = { .receive = on_receive }, deaf = { .port = 1 };

	expect_refusal(test, -EINVAL, other, mad, other->address);
	expect_refusal(test, -EINVAL, side, mad, other->address);
	expect_refusal(test, -EINVAL, side, mad, NULL);
	expect_refusal(test, -EINVAL, side, NULL, side->address);
	KUNIT_EXPECT_EQ(test, ibal_mad_resize(mad, MAD_BYTES + 1), 0);
	expect_refusal(test, -EMSGSIZE, side, mad, side->address);
	KUNIT_EXPECT_EQ(test, ibal_mad_resize(mad, MAD_BYTES), 0);
	KUNIT_EXPECT_EQ(test, ibal_destroy(side->address), -EPERM);
	KUNIT_EXPECT_EQ(test, PTR_ERR(ibal_mad_endpoint_open(side->key, NULL)), -EINVAL);
	KUNIT_EXPECT_EQ(test, PTR_ERR(ibal_mad_endpoint_open(side->key, &no_port)), -EINVAL);
	KUNIT_EXPECT_EQ(test, PTR_ERR(ibal_mad_endpoint_open(side->key, &deaf)), -EINVAL);
	KUNIT_EXPECT_EQ(test, PTR_ERR(ibal_address_create(side->domain, NULL)), -EINVAL);
	send(test, side, side->address, mad);
	ibal_mad_put(expect_arrival(test, side, 9));
}

static void a_refused_post_completes_the_send_once_and_ends_the_endpoint(struct kunit *test)
{
	struct side *side = open_side(test, 1, DEPTH);

	atomic_set(&ibal_mock.fail_send_wr, 1);
	send(test, side, side->address, filled(test, side, 1));
	KUNIT_EXPECT_EQ(test, side->send_status, -ECANCELED);
	wait_for_outstanding(test, side, 0);
	KUNIT_EXPECT_EQ(test, ibal_try_destroy(side->key), 0);
	KUNIT_EXPECT_FALSE(test, try_wait_for_completion(&side->sent));
}

static void a_device_that_flushes_nothing_does_not_hold_teardown_up(struct kunit *test)
{
	struct side *side = open_side(test, 1, DEPTH);

	ibal_mock.no_flush = true;
	KUNIT_EXPECT_EQ(test, ibal_destroy(side->endpoint), 0);
	KUNIT_EXPECT_EQ(test, ibal_pool_key_outstanding(side->key), 0);
}

static struct kunit_case cases[] = {
	KUNIT_CASE(one_pool_serves_three_devices_at_once),
	KUNIT_CASE_PARAM(a_reply_finds_the_sender, device_gen_params),
	KUNIT_CASE_PARAM(a_flood_stops_at_max_and_the_endpoint_recovers, device_gen_params),
	KUNIT_CASE_PARAM(destroying_the_key_leaves_the_bytes_readable, device_gen_params),
	KUNIT_CASE(bad_sends_leave_the_element_with_the_caller),
	KUNIT_CASE(a_refused_post_completes_the_send_once_and_ends_the_endpoint),
	KUNIT_CASE(a_device_that_flushes_nothing_does_not_hold_teardown_up),
	{}
};

static struct kunit_suite suite = {
	.name = "ibal_mad_dma",
	.init = rig_init,
	.exit = rig_exit,
	.test_cases = cases,
};

kunit_test_suite(suite);
