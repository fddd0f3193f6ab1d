// SPDX-License-Identifier: GPL-2.0
/* Stories of MAD pools, endpoints and agents. */

#include <rdma/ib_mad.h>

#include "fixture.h"

#define QKEY	0x1234
#define FILL	0x5a
/* Two RMPP segments. */
#define LARGE	400

/* A fault can lose a datagram, which no event reports. */
#define RETRY_MS	100
#define MANY_RETRIES	(TIME_LIMIT_MS / RETRY_MS)

static struct ibal_pool_key *small_key(u32 min)
{
	struct ibal_mad_pool_attr attr = { .min = min, .max = 16, .grow = 1 };
	struct ibal_mad_pool *pool = keep(ibal_mad_pool_create(fix.client, &attr));

	return keep(ibal_pool_key_create(pool, fix.domain));
}

static void mad_pools(void)
{
	struct ibal_mad_pool_attr attr = { .min = 2, .max = 2 };
	struct ibal_mad_pool *pool = MADE("memory", ibal_mad_pool_create(fix.client, &attr));
	struct ibal_pool_key *key = MADE("memory", ibal_pool_key_create(pool, fix.domain));
	struct ibal_mad *first = SWEPT("dma_map", ibal_mad_get(key));
	struct ibal_mad *second = SWEPT("dma_map", ibal_mad_get_wait(key, TIME_LIMIT_MS));

	ENSURE(SWEPT("none", ibal_mad_pool_allocated(pool)) == 2);
	ENSURE(SWEPT("none", ibal_pool_key_outstanding(key)) == 2);
	ibal_mad_put(first);
	ibal_mad_put(second);
}

static void mad_elements(void)
{
	struct ibal_pool_key *key = small_key(0), *other = small_key(0);
	struct ibal_mad *mad = SWEPT("memory", ibal_mad_get(key));
	struct ibal_mad *next = SWEPT("background", ibal_mad_get_wait(other, TIME_LIMIT_MS));
	struct ib_sge sge;

	if (!ENSURE(!IS_ERR(mad) && !IS_ERR(next)))
		return;
	memset(ibal_mad_data(mad), FILL, IB_MGMT_MAD_SIZE);
	SWEPT("none", ibal_mad_send_sge(mad, &sge));
	SWEPT("none", ibal_mad_complete(mad, NULL));
	SWEPT("none", ibal_mad_recv_sge(next, &sge));
	SWEPT("memory", ibal_mad_resize(mad, LARGE));
	SWEPT("memory", ibal_mad_resize(mad, SZ_64K));
	ENSURE(ibal_mad_size(mad) == SZ_64K);
	ENSURE(!memchr_inv(ibal_mad_data(mad), FILL, IB_MGMT_MAD_SIZE));
	SWEPT("none", ibal_mad_chain(mad, next));
	ibal_mad_put(mad);
}

static struct ibal_mad *inbox;
static int send_status;

static void on_receive(void *context, struct ibal_mad_endpoint *endpoint, struct ibal_mad *mad)
{
	if (cmpxchg(&inbox, NULL, mad))
		ibal_mad_put(mad);
}

static void on_sent(struct ibal_mad *mad)
{
	send_status = ibal_mad_info_of(mad)->status;
	ibal_mad_put(mad);
	complete(&fix.called);
}

static const struct ibal_mad_endpoint_attr endpoint_attr = {
	.port = 1, .qkey = QKEY, .send_depth = 2, .recv_depth = 2, .receive = on_receive,
};

/* Sends a MAD to @endpoint itself, and returns how that ended. */
static int send_to_self(struct ibal_pool_key *key, struct ibal_mad_endpoint *endpoint,
			struct ibal_address *address)
{
	struct ibal_mad *mad = ibal_mad_get_wait(key, TIME_LIMIT_MS);
	int err;

	if (IS_ERR(mad))
		return PTR_ERR(mad);
	ibal_mad_put(xchg(&inbox, NULL));
	memset(ibal_mad_data(mad), FILL, IB_MGMT_MAD_SIZE);
	((struct ib_mad_hdr *)ibal_mad_data(mad))->base_version = IB_MGMT_BASE_VERSION;
	ibal_mad_info_of(mad)->remote_qpn = ibal_mad_endpoint_qpn(endpoint);
	ibal_mad_info_of(mad)->remote_qkey = QKEY;
	err = ibal_mad_endpoint_send(endpoint, mad, address, on_sent);
	if (err)
		ibal_mad_put(mad);
	return err ?: ENSURE(was_called()) ? send_status : -ETIMEDOUT;
}

static bool mad_arrives(void)
{
	return EVENTUALLY(READ_ONCE(inbox)) &&
	       !memchr_inv(ibal_mad_data(inbox) + 1, FILL, IB_MGMT_MAD_SIZE - 1);
}

/* An endpoint whose pool failed it has no receive for a while, and drops what comes. */
static bool gets_through(struct ibal_pool_key *key, struct ibal_mad_endpoint *endpoint,
			 struct ibal_address *address)
{
	for (int sent = 0; sent < MANY_RETRIES; sent++) {
		if (send_to_self(key, endpoint, address))
			return false;
		if (TRUE_WITHIN(RETRY_MS, READ_ONCE(inbox)))
			return mad_arrives();
	}
	return false;
}

static struct ibal_address *own_address(void)
{
	struct rdma_ah_attr path = {};

	ENSURE(!address_of_self(fix.ib_device, &path));
	return MADE("memory create_ah", ibal_address_create(fix.domain, &path));
}

static void mad_endpoints(void)
{
	struct ibal_pool_key *key = small_key(1);
	struct ibal_address *address = own_address();
	struct ibal_mad_endpoint *endpoint = MADE("memory dma_map recv_wr " NEW_QUEUE,
						  ibal_mad_endpoint_open(key, &endpoint_attr));

	ENSURE(gets_through(key, endpoint, address));
	address = MADE("memory create_ah", ibal_mad_endpoint_sender(endpoint, inbox));
	ENSURE(gets_through(key, endpoint, address));
	SWEPT("modify_qp destroy_qp", ibal_destroy(endpoint));
	ibal_mad_put(xchg(&inbox, NULL));
}

/* An endpoint ends with a refused post, so the next try is on a new one. */
static void mad_traffic(void)
{
	struct ibal_pool_key *key = small_key(6);
	struct ibal_mad_endpoint *endpoint = NULL;
	struct ibal_address *address;
	struct rdma_ah_attr path = {};
	int err;

	ENSURE(!address_of_self(fix.ib_device, &path));
	address = keep(ibal_address_create(fix.domain, &path));
	do {
		if (!endpoint || !ibal_is_live(endpoint))
			endpoint = keep(ibal_mad_endpoint_open(key, &endpoint_attr));
		sweep_begin("ibal_mad_endpoint_send", "send_wr recv_wr");
		err = send_to_self(key, endpoint, address);
		/* The second arrives after the first one's receive has been replaced. */
		if (!err && ENSURE(mad_arrives()))
			err = send_to_self(key, endpoint, address);
		if (!err && EVENTUALLY(READ_ONCE(inbox) || !ibal_is_live(endpoint)))
			err = ibal_is_live(endpoint) ? 0 : -ENODEV;
	} while (sweep_end(err));
	ENSURE(mad_arrives());
	ibal_mad_put(xchg(&inbox, NULL));
}

static struct ibal_mad *echo(void *context, struct ibal_mad *request,
			     const struct ibal_mad_peer *from)
{
	return request;
}

static void on_outcome(void *context, int status, struct ibal_mad *mad, struct ibal_mad *response)
{
	size_t data = ibal_mad_size(mad) - IB_MGMT_VENDOR_HDR;

	if (response)
		ENSURE(ibal_mad_size(response) >= ibal_mad_size(mad) &&
		       !memchr_inv(ibal_mad_data(response) + IB_MGMT_VENDOR_HDR, FILL, data));
	send_status = status;
	ibal_mad_put(mad);
	ibal_mad_put(response);
	complete(&fix.called);
}

static const struct ibal_mad_agent_attr asking = { .port = 1, .mgmt_class = 0x33, .oui = 0x02ba13 };

static struct ibal_mad_agent_attr serving(void)
{
	struct ibal_mad_agent_attr attr = asking;

	attr.methods[0] = BIT(IB_MGMT_METHOD_GET);
	attr.receive = echo;
	return attr;
}

/* Starts a send or a request to the port itself, and returns its ID. */
static s64 start(typeof(ibal_mad_agent_send) *call, struct ibal_mad_agent *agent,
		 struct ibal_pool_key *key, u8 method, size_t size, u32 retries)
{
	struct ibal_mad_send_attr attr = {
		.timeout_ms = RETRY_MS, .retries = retries, .done = on_outcome,
	};
	const struct ib_gid_attr *own = own_gid(fix.ib_device, IPV6_ADDR_UNICAST);
	struct ibal_mad *mad;
	s64 id;

	if (!ENSURE(!IS_ERR(own)))
		return PTR_ERR(own);
	memcpy(attr.to.gid, own->gid.raw, sizeof(attr.to.gid));
	attr.to.source_gid_index = own->index;
	rdma_put_gid_attr(own);
	mad = ibal_mad_get_wait(key, TIME_LIMIT_MS);
	id = PTR_ERR_OR_ZERO(mad) ?: ibal_mad_resize(mad, size);
	if (!id) {
		memset(ibal_mad_data(mad) + IB_MGMT_VENDOR_HDR, FILL, size - IB_MGMT_VENDOR_HDR);
		((struct ib_mad_hdr *)ibal_mad_data(mad))->method = method;
		id = call(agent, mad, &attr);
	}
	if (id < 0)
		ibal_mad_put(mad);
	return id;
}

static int outcome(s64 id)
{
	return id < 0 ? id : ENSURE(was_called()) ? send_status : -ETIMEDOUT;
}

static void mad_agents(void)
{
	struct ibal_mad_agent_attr attr = serving();
	struct ibal_pool_key *key = small_key(4);
	struct ibal_mad_agent *agent;
	s64 id;

	agent = MADE("memory", ibal_mad_agent_create(fix.device, key, &attr));
	SWEPT_AS("ibal_mad_agent_send", "memory",
		 outcome(start(ibal_mad_agent_send, agent, key, IB_MGMT_METHOD_SEND, 256, 0)));
	/* Nobody serves this method. */
	id = start(ibal_mad_agent_request, agent, key, 0x10, 256, MANY_RETRIES);
	SWEPT("none", ibal_mad_agent_delay(agent, id, TIME_LIMIT_MS));
	SWEPT("none", ibal_mad_agent_cancel(agent, id));
	ENSURE(outcome(id) == -ECANCELED);
}

static int ask(struct ibal_mad_agent *agent, struct ibal_pool_key *key)
{
	return outcome(start(ibal_mad_agent_request, agent, key, IB_MGMT_METHOD_GET, LARGE,
			     MANY_RETRIES));
}

static void mad_requests(void)
{
	struct ibal_mad_agent_attr attr = serving();
	struct ibal_pool_key *key = small_key(8);
	struct ibal_mad_agent *asker = keep(ibal_mad_agent_create(fix.device, key, &asking));

	keep(ibal_mad_agent_create(fix.device, key, &attr));
	SWEPT_AS("ibal_mad_agent_request", "memory background", ask(asker, key));
}

/* This port has no SA, which shows only after the call's one verb. */
static int finds_no_sa(void)
{
	int err = ibal_sa_peer(fix.device, 1, &(struct ibal_mad_peer){});

	return err == -EOPNOTSUPP ? 0 : err ?: -EEXIST;
}

static void mad_management(void)
{
	struct sa_path_rec path = { .rec_type = SA_PATH_REC_TYPE_IB, .pkey = cpu_to_be16(0x8001) };
	struct ibal_mad_peer peer;
	struct ib_port_attr port;
	u8 record[64];

	SWEPT("query_port", ibal_device_query_port(fix.device, 1, &port));
	sa_path_set_slid(&path, port.lid);
	ENSURE(!rdma_query_gid(fix.ib_device, 1, 0, &path.sgid));
	ib_sa_pack_path(&path, record);
	SWEPT("query_port", ibal_sa_path_peer(fix.device, 1, record, &peer));
	ENSURE(SWEPT("none", ibal_device_find_pkey(fix.device, 1, 1)) == peer.pkey_index);
	SWEPT_AS("ibal_sa_peer", "query_port", finds_no_sa());
}

const struct story mad_stories[] = {
	STORY(mad_pools, "mock_bounce"),
	STORY(mad_elements, "mock_iommu"),
	STORY(mad_endpoints, "mock_bounce"),
	STORY(mad_traffic, "mock_bounce"),
	STORY(mad_management, "mock_bounce"),
	STORY(mad_agents, "under_test"),
	STORY(mad_requests, "under_test"),
	{}
};
