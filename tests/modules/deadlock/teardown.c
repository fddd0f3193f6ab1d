// SPDX-License-Identifier: GPL-2.0
/* Waiting calls from callbacks: those that would deadlock are refused, and no others. */

#include <rdma/ib_mad.h>

#include "attempt.h"
#include "fast_reg/fixture.h"

/* A queue on a CQ of its own. If there is an @attempt, its stop makes that. */
static struct ibal_queue *lone_queue(struct kunit *test, struct attempt *attempt)
{
	struct ib_cq *cq = rig_defer(test, rig_free_cq,
				     ib_alloc_cq(rig.ib_device, NULL, 8, 0, IB_POLL_WORKQUEUE));
	struct ib_qp_init_attr init = qp_init_attr(IB_QPT_RC, cq, 2);
	struct ibal_queue_attr loan = {
		.qp = rig_defer(test, rig_free_qp, ib_create_qp(rig.pd, &init)),
		.stop = attempt ? make_attempt : NULL,
		.context = attempt,
	};

	ASSERT(connect_to_self(loan.qp), 0);
	if (attempt)
		attempt->qp = loan.qp;
	return KEEP(ibal_queue_lend(rig.domain, &loan));
}

static int close_client(void *client)
{
	ibal_client_close(ibal_get(client));
	return 0;
}

static int revoke(void *set)
{
	return ibal_mr_revoke(set);
}

static int get_all(void *pool)
{
	struct ibal_mr *set = ibal_mr_get_wait(pool, 0, POOL_MRS, NULL, TIME_LIMIT_MS);

	return PTR_ERR_OR_ZERO(set) ?: ibal_mr_put(set);
}

static int init(struct kunit *test)
{
	set_up_on(test, UNDER_TEST, NULL);
	return 0;
}

static void stop_cannot_wait_for_its_queue(struct kunit *test)
{
	int (*const calls[])(void *) = { ibal_destroy, ibal_try_destroy };

	for (int i = 0; i < 2 * ARRAY_SIZE(calls); i++) {
		struct attempt *attempt = attempt_of(test, calls[i / 2], NULL);

		attempt->object = lone_queue(test, attempt);
		EXPECT((i % 2 ? ibal_destroy : ibal_destroy_async)(attempt->object), 0);
		EXPECT(result_of(test, attempt), -EDEADLK);
		expect_release(test, attempt->object);
	}
}

static void stop_cannot_wait_for_its_domain(struct kunit *test)
{
	struct attempt *attempt = attempt_of(test, ibal_destroy, rig.domain);

	EXPECT(ibal_destroy(lone_queue(test, attempt)), 0);
	EXPECT(result_of(test, attempt), -EDEADLK);
	expect_release(test, rig.domain);
}

static void stop_closes_its_client_in_the_background(struct kunit *test)
{
	struct attempt *attempt = attempt_of(test, close_client, rig.client);

	EXPECT(ibal_destroy(lone_queue(test, attempt)), 0);
	expect_release(test, rig.client);
}

static void stop_may_destroy_another_queue(struct kunit *test)
{
	struct attempt *attempt = attempt_of(test, ibal_destroy, lone_queue(test, NULL));

	EXPECT(ibal_destroy(lone_queue(test, attempt)), 0);
	EXPECT(result_of(test, attempt), 0);
	EXPECT(ibal_when_released(attempt->object, rig_called, NULL), -ENODEV);
}

static void two_stops_cannot_wait_for_one_another(struct kunit *test)
{
	struct attempt *first = attempt_of(test, ibal_destroy, NULL);
	struct attempt *second = attempt_of(test, ibal_destroy, lone_queue(test, first));

	first->object = lone_queue(test, second);
	first->rival = second;
	second->rival = first;
	ibal_destroy_async(first->object);
	ibal_destroy_async(second->object);
	/* Once one has given up, the other can finish. */
	EXPECT(result_of(test, first) | result_of(test, second), -EDEADLK);
	expect_release(test, first->object);
	expect_release(test, second->object);
}

static void a_handler_cannot_wait_for_its_cq(struct kunit *test)
{
	struct link *own = rig_link(test), *sharer = rig_link(test);

	EXPECT(from_handler(test, own->qp, ibal_try_destroy, sharer->queue), -EDEADLK);
	KUNIT_EXPECT_TRUE(test, ibal_is_live(sharer->queue));
	EXPECT(from_handler(test, own->qp, ibal_destroy, sharer->queue), -EDEADLK);
	expect_release(test, sharer->queue);
	EXPECT(from_handler(test, own->qp, ibal_destroy, own->queue), -EDEADLK);
	expect_release(test, own->queue);
	EXPECT(own->stops, 1);
	EXPECT(sharer->stops, 1);
}

static void a_handler_may_destroy_what_does_not_need_its_cq(struct kunit *test)
{
	struct link *own = rig_link(test);

	EXPECT(from_handler(test, own->qp, ibal_destroy, lone_queue(test, NULL)), 0);
	EXPECT(from_handler(test, own->qp, revoke, map_set(test, 1, PEER_MAY_READ)), 0);
	EXPECT(from_handler(test, own->qp, ibal_destroy, the_pool), 0);
	EXPECT(ibal_when_released(the_pool, rig_called, NULL), -ENODEV);
	KUNIT_EXPECT_TRUE(test, ibal_is_live(own->queue));
}

static void a_handler_cannot_wait_for_a_pool_that_stops_its_queue(struct kunit *test)
{
	struct ibal_mr *set = map_set(test, 1, PEER_MAY_READ);
	struct link *own = rig_link(test);

	ASSERT(register_set(test, own, set), IB_WC_SUCCESS);
	EXPECT(from_handler(test, own->qp, ibal_destroy, the_pool), -EDEADLK);
	expect_release(test, the_pool);
	EXPECT(own->stops, 1);
	EXPECT(ibal_mr_put(set), 0);
}

static void a_handler_cannot_wait_for_a_revocation_that_stops_its_queue(struct kunit *test)
{
	struct ibal_mr *set = map_set(test, 1, PEER_MAY_READ);
	struct ibal_mr_desc desc = describe(test, set);
	struct link *own = rig_link(test);

	ASSERT(register_set(test, own, set), IB_WC_SUCCESS);
	EXPECT(from_handler(test, own->qp, revoke, set), -EDEADLK);
	WAIT_UNTIL(!pool_info(test).out);
	EXPECT(own->stops, 1);
	expect_refused(test, IB_WR_RDMA_READ, desc);
}

static void an_interrupt_cannot_wait(struct kunit *test)
{
	EXPECT(from_interrupt(test, revoke, map_set(test, 1, PEER_MAY_READ)), -EDEADLK);
	WAIT_UNTIL(!pool_info(test).out);
	EXPECT(from_interrupt(test, get_all, the_pool), -EDEADLK);
	EXPECT(from_interrupt(test, ibal_destroy, the_pool), -EDEADLK);
	expect_release(test, the_pool);
}

static void a_poster_cannot_wait_for_its_queue(struct kunit *test)
{
	struct ibal_mr *set = map_set(test, 1, PEER_MAY_READ);
	struct link *own = rig_link(test);

	ASSERT(register_set(test, own, set), IB_WC_SUCCESS);
	ASSERT(ibal_queue_enter(own->queue), 0);
	EXPECT(ibal_mr_revoke(set), -EDEADLK);
	EXPECT(ibal_destroy(rig.domain), -EDEADLK);
	ibal_queue_leave(own->queue);
	expect_release(test, rig.domain);
	EXPECT(pool_info(test).out, 0);
}

static void when_released_cannot_wait_for_what_is_above(struct kunit *test)
{
	struct ibal_queue *queue = lone_queue(test, NULL);
	struct attempt *own = attempt_of(test, ibal_destroy, queue);
	struct attempt *above = attempt_of(test, ibal_destroy, rig.domain);

	ASSERT(ibal_when_released(queue, make_attempt, own), 0);
	ASSERT(ibal_when_released(the_pool, make_attempt, above), 0);
	EXPECT(ibal_destroy(queue), 0);
	EXPECT(result_of(test, own), -EDEADLK);
	EXPECT(ibal_destroy(the_pool), 0);
	EXPECT(result_of(test, above), -EDEADLK);
	expect_release(test, rig.domain);
}

static void on_available(void *attempt, struct ibal_mr *set)
{
	ibal_mr_put(set);
	make_attempt(attempt);
}

/* What @call returns from "available". Its object is the waiter, unless there is @object. */
static int from_available(struct kunit *test, int (*call)(void *), void *object)
{
	struct attempt *attempt = attempt_of(test, call, object);
	struct ibal_mr_waiter *waiter =
		KEEP(ibal_mr_waiter_create(the_pool, on_available, attempt));
	struct ibal_mr *all = ibal_mr_get_wait(the_pool, 0, POOL_MRS, NULL, TIME_LIMIT_MS);

	attempt->object = object ?: waiter;
	EXPECT(ibal_mr_get_or_call(waiter, 0, 1), NULL);
	ASSERT(ibal_mr_put(all), 0);
	WAIT_FOR(&attempt->done);
	if (call == ibal_destroy)
		expect_release(test, attempt->object);
	return attempt->result;
}

static void available_cannot_wait_for_its_waiter(struct kunit *test)
{
	EXPECT(from_available(test, get_all, the_pool), 0);
	EXPECT(from_available(test, ibal_destroy, lone_queue(test, NULL)), 0);
	EXPECT(from_available(test, ibal_destroy, NULL), -EDEADLK);
	EXPECT(from_available(test, ibal_destroy, the_pool), -EDEADLK);
}

static void a_revocation_s_callback_cannot_wait_for_its_pool(struct kunit *test)
{
	struct attempt *attempt = attempt_of(test, ibal_destroy, the_pool);

	ASSERT(ibal_mr_revoke_async(map_set(test, 1, PEER_MAY_READ), on_done, attempt), 0);
	EXPECT(result_of(test, attempt), -EDEADLK);
	expect_release(test, the_pool);
}

static void on_mad_done(void *attempt, int status, struct ibal_mad *mad, struct ibal_mad *response)
{
	ibal_mad_put(mad);
	make_attempt(attempt);
}

static void put_mad(struct ibal_mad *mad)
{
	ibal_mad_put(mad);
}

static void put_gid(void *gid)
{
	rdma_put_gid_attr(gid);
}

static void mad_done_cannot_wait_for_its_agent(struct kunit *test)
{
	struct ibal_mad_agent_attr attr = { .port = 1, .mgmt_class = 0x32, .oui = 0x02ba13 };
	const struct ib_gid_attr *gid =
		rig_defer(test, put_gid, (void *)own_gid(rig.ib_device, IPV6_ADDR_UNICAST));
	struct ibal_mad_pool *pool = KEEP(ibal_mad_pool_create(rig.client, NULL));
	struct ibal_pool_key *key = KEEP(ibal_pool_key_create(pool, rig.domain));
	struct ibal_mad_agent *agent = KEEP(ibal_mad_agent_create(rig.device, key, &attr));
	struct attempt *attempt = attempt_of(test, ibal_destroy, agent);
	struct ibal_mad_send_attr send = {
		.to.source_gid_index = gid->index, .context = attempt, .done = on_mad_done,
	};

	memcpy(send.to.gid, gid->gid.raw, sizeof(send.to.gid));
	KUNIT_ASSERT_GT(test, ibal_mad_agent_send(agent, ibal_mad_get_wait(key, 0), &send), 0);
	EXPECT(result_of(test, attempt), -EDEADLK);
	expect_release(test, agent);
}

static void on_receive(void *context, struct ibal_mad_endpoint *endpoint, struct ibal_mad *mad)
{
	struct attempt *attempt = context;

	ibal_mad_put(mad);
	attempt->object = endpoint;
	make_attempt(attempt);
}

static void receive_cannot_wait_for_its_endpoint(struct kunit *test)
{
	struct attempt *attempt = attempt_of(test, ibal_try_destroy, NULL);
	struct ibal_mad_endpoint_attr attr = {
		.port = 1, .qkey = 7, .receive = on_receive, .context = attempt,
	};
	struct ibal_mad_pool *pool = KEEP(ibal_mad_pool_create(rig.client, NULL));
	struct ibal_pool_key *key = KEEP(ibal_pool_key_create(pool, rig.domain));
	struct ibal_mad_endpoint *endpoint = KEEP(ibal_mad_endpoint_open(key, &attr));
	struct rdma_ah_attr path = {};
	struct ibal_address *self;

	ASSERT(address_of_self(rig.ib_device, &path), 0);
	self = KEEP(ibal_address_create(rig.domain, &path));
	for (int round = 0; round < 2; round++) {
		struct ibal_mad *mad = ibal_mad_get_wait(key, TIME_LIMIT_MS);

		KUNIT_ASSERT_NOT_ERR_OR_NULL(test, mad);
		((struct ib_mad_hdr *)ibal_mad_data(mad))->base_version = IB_MGMT_BASE_VERSION;
		ibal_mad_info_of(mad)->remote_qpn = ibal_mad_endpoint_qpn(endpoint);
		ibal_mad_info_of(mad)->remote_qkey = attr.qkey;
		ASSERT(ibal_mad_endpoint_send(endpoint, mad, self, put_mad), 0);
		EXPECT(result_of(test, attempt), -EDEADLK);
		EXPECT(ibal_is_live(endpoint), attempt->call == ibal_try_destroy);
		attempt->call = ibal_destroy;
	}
	expect_release(test, endpoint);
}

static void on_remove(void *attempt, struct ibal_device *device, struct ib_device *ib_device)
{
	if (ib_device == rig.ib_device)
		make_attempt(attempt);
}

static void remove_cannot_wait_for_its_client(struct kunit *test)
{
	struct attempt *attempt = attempt_of(test, ibal_destroy, NULL);
	struct ibal_client_attr attr = {
		.name = "closing", .context = attempt, .remove = on_remove,
	};
	struct ibal_client *client = KEEP(ibal_client_open(&attr));

	attempt->object = client;
	EXPECT(ibal_destroy(client), 0);
	EXPECT(result_of(test, attempt), -EDEADLK);

	client = KEEP(ibal_client_open(&attr));
	attempt->object = KEEP(ibal_domain_create(KEEP(ibal_device_get(client, rig.ib_device))));
	EXPECT(ibal_destroy(client), 0);
	EXPECT(result_of(test, attempt), 0);
}

static int open_and_close(void *unused)
{
	struct ibal_client_attr attr = { .name = "inner" };
	struct ibal_client *client = ibal_client_open(&attr);

	ibal_client_close(client);
	return PTR_ERR_OR_ZERO(client);
}

static void add_and_remove_may_open_and_close_another_client(struct kunit *test)
{
	struct attempt *attempt = attempt_of(test, open_and_close, NULL);
	struct ibal_client_attr attr = {
		.name = "outer", .context = attempt, .add = on_remove, .remove = on_remove,
	};
	struct ibal_client *client = KEEP(ibal_client_open(&attr));

	EXPECT(result_of(test, attempt), 0);
	EXPECT(ibal_destroy(client), 0);
	EXPECT(result_of(test, attempt), 0);
}

static struct kunit_case cases[] = {
	KUNIT_CASE(stop_cannot_wait_for_its_queue),
	KUNIT_CASE(stop_cannot_wait_for_its_domain),
	KUNIT_CASE(stop_closes_its_client_in_the_background),
	KUNIT_CASE(stop_may_destroy_another_queue),
	KUNIT_CASE(two_stops_cannot_wait_for_one_another),
	KUNIT_CASE(a_handler_cannot_wait_for_its_cq),
	KUNIT_CASE(a_handler_may_destroy_what_does_not_need_its_cq),
	KUNIT_CASE(a_handler_cannot_wait_for_a_pool_that_stops_its_queue),
	KUNIT_CASE(a_handler_cannot_wait_for_a_revocation_that_stops_its_queue),
	KUNIT_CASE(an_interrupt_cannot_wait),
	KUNIT_CASE(a_poster_cannot_wait_for_its_queue),
	KUNIT_CASE(when_released_cannot_wait_for_what_is_above),
	KUNIT_CASE(available_cannot_wait_for_its_waiter),
	KUNIT_CASE(a_revocation_s_callback_cannot_wait_for_its_pool),
	KUNIT_CASE(mad_done_cannot_wait_for_its_agent),
	KUNIT_CASE(receive_cannot_wait_for_its_endpoint),
	KUNIT_CASE(remove_cannot_wait_for_its_client),
	KUNIT_CASE(add_and_remove_may_open_and_close_another_client),
	{}
};

RIG_SUITE("ibal_deadlock", init, cases);

MODULE_DESCRIPTION("Tests of ibal's waiting calls from callbacks, in C");
MODULE_LICENSE("GPL");
