// SPDX-License-Identifier: GPL-2.0
/* Asks the SA from "mock_ib1" while it loads, and logs the nodes. A failed check fails the load. */

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/module.h>
#include <rdma/ibal.h>

#include "common/env.h"
#include "mock/mock.h"

/* opensm.sh configures these. */
#define SHARED		0x8002
#define NEAR_ONLY	0x8003

static bool failed;
#define CHECK(condition) ({						\
	bool holds = (condition);					\
									\
	if (!holds) {							\
		pr_err("line %d: not %s\n", __LINE__, #condition);	\
		failed = true;						\
	}								\
	holds;								\
})

static struct ibal_device *far, *ethernet;
static struct ibal_pool_key *key;

static void add(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	if (!strcmp(dev_name(&ib_device->dev), "mock_ib1"))
		far = ibal_get(device);
	else if (!ethernet && rdma_protocol_roce(ib_device, 1))
		ethernet = ibal_get(device);
}

static DECLARE_COMPLETION(answered);

static void keep_response(void *context, int status, struct ibal_mad *mad,
			  struct ibal_mad *response)
{
	ibal_mad_put(mad);
	*(struct ibal_mad **)context = response;
	complete(&answered);
}

/* Returns the response, or NULL. */
static struct ibal_mad *ask(const struct ibal_mad_agent_attr *class, const struct ibal_mad_peer *to,
			    const struct ib_sa_mad *query)
{
	struct ibal_mad_agent *agent = ibal_mad_agent_create(far, key, class);
	struct ibal_mad *mad = ibal_mad_get(key), *response = NULL;
	struct ibal_mad_send_attr attr = {
		.to = *to, .timeout_ms = TIME_LIMIT_MS, .context = &response, .done = keep_response,
	};

	if (!CHECK(!IS_ERR(mad)))
		return NULL;
	memcpy(ibal_mad_data(mad), query, sizeof(*query));
	if (CHECK(ibal_mad_agent_request(agent, mad, &attr) > 0))
		wait_for_completion(&answered);
	else
		ibal_mad_put(mad);
	ibal_put(agent);
	return response;
}

static struct ibal_mad *get_table(struct ib_sa_mad *query, u16 attr_id)
{
	struct ibal_mad_agent_attr class = {
		.port = 1, .mgmt_class = IB_MGMT_CLASS_SUBN_ADM,
		.class_version = IB_SA_CLASS_VERSION,
	};
	struct ibal_mad_peer sa;

	query->mad_hdr.method = IB_SA_METHOD_GET_TABLE;
	query->mad_hdr.attr_id = cpu_to_be16(attr_id);
	return CHECK(!ibal_sa_peer(far, 1, &sa)) ? ask(&class, &sa, query) : NULL;
}

static void *records_of(struct ibal_mad *table)
{
	return ((struct ib_sa_mad *)ibal_mad_data(table))->data;
}

static void list_nodes(void)
{
	struct ibal_mad *table = get_table(&(struct ib_sa_mad){}, IB_SA_ATTR_NODE_REC);
	struct ibal_sa_node_record *node;
	size_t stride;
	int count = ibal_sa_table(table, IB_SA_ATTR_NODE_REC, sizeof(*node), &stride);

	for (int i = 0; i < count; i++) {
		node = records_of(table) + i * stride;
		pr_info("lid=%u type=%u guid=%#018llx \"%.64s\"\n", be16_to_cpu(node->lid),
			node->info.node_type, be64_to_cpu(node->info.port_guid), node->description);
	}
	CHECK(ibal_sa_table(table, IB_SA_ATTR_PATH_REC, 64, &stride) == -EINVAL);
	CHECK(ibal_sa_table(table, IB_SA_ATTR_NODE_REC, 113, &stride) == -EPROTO);
	CHECK(ibal_sa_table(table, IB_SA_ATTR_NODE_REC, 0, &stride) == -EINVAL);
	CHECK(ibal_sa_table(table, IB_SA_ATTR_NODE_REC, 8, NULL) == -EINVAL);
	CHECK(ibal_sa_table(NULL, IB_SA_ATTR_NODE_REC, 8, &stride) == -EINVAL);
	ibal_mad_put(table);
}

/* Reads the counters of the subnet manager's port, along the SA's path in the shared partition. */
static void follow_path(const struct ib_port_attr *port)
{
	struct ibal_mad_agent_attr class = {
		.port = 1, .mgmt_class = IB_MGMT_CLASS_PERF_MGMT, .pkey = SHARED,
	};
	struct sa_path_rec path = {
		.rec_type = SA_PATH_REC_TYPE_IB, .pkey = cpu_to_be16(SHARED), .sl = 3,
	};
	struct ib_sa_mad query = {
		.sa_hdr.comp_mask = IB_SA_PATH_REC_SLID | IB_SA_PATH_REC_DLID |
				    IB_SA_PATH_REC_PKEY | IB_SA_PATH_REC_SL,
	};
	struct ibal_mad *table, *counters;
	struct ibal_mad_peer peer;
	size_t stride;

	sa_path_set_slid(&path, port->lid);
	sa_path_set_dlid(&path, port->sm_lid);
	ib_sa_pack_path(&path, query.data);
	table = get_table(&query, IB_SA_ATTR_PATH_REC);
	if (CHECK(ibal_sa_table(table, IB_SA_ATTR_PATH_REC, 64, &stride) == 1) &&
	    CHECK(!ibal_sa_path_peer(far, 1, records_of(table), &peer))) {
		CHECK(peer.lid == port->sm_lid && peer.service_level == 3 && !peer.follows_sm);
		CHECK(peer.pkey_index == ibal_device_find_pkey(far, 1, SHARED));
		query.mad_hdr.method = IB_MGMT_METHOD_GET;
		query.mad_hdr.attr_id = cpu_to_be16(0x12);
		counters = ask(&class, &peer, &query);
		CHECK(counters && ibal_mad_info_of(counters)->pkey_index == peer.pkey_index);
		ibal_mad_put(counters);
		CHECK(peer.rate == IB_RATE_10_GBPS && test_bit(peer.rate, &ibal_mock.static_rates));
	}
	ibal_mad_put(table);
}

static void drop(void *context, struct ibal_mad_endpoint *endpoint, struct ibal_mad *mad)
{
	ibal_mad_put(mad);
}

static void check_refusals(void)
{
	struct ibal_mad_agent_attr agent = { .port = 1, .mgmt_class = 9, .pkey = NEAR_ONLY };
	struct ibal_mad_endpoint_attr endpoint = { .port = 1, .receive = drop, .pkey = NEAR_ONLY };
	static const u8 nowhere[64];
	struct ibal_mad_peer peer;
	struct ib_port_attr port;

	CHECK(PTR_ERR(ibal_mad_agent_create(far, key, &agent)) == -ENOENT);
	CHECK(PTR_ERR(ibal_mad_endpoint_open(key, &endpoint)) == -ENOENT);
	CHECK(ibal_device_find_pkey(far, 1, NEAR_ONLY) == -ENOENT);
	CHECK(ibal_device_find_pkey(far, 2, SHARED) == -EINVAL);
	CHECK(ibal_device_query_port(far, 2, &port) == -EINVAL);
	CHECK(ibal_device_query_port(far, 1, NULL) == -EINVAL);
	CHECK(ibal_sa_peer(far, 2, &peer) == -EINVAL);
	CHECK(ibal_sa_peer(NULL, 1, &peer) == -EINVAL);
	CHECK(!ethernet || ibal_sa_peer(ethernet, 1, &peer) == -EOPNOTSUPP);
	CHECK(ibal_sa_path_peer(far, 1, NULL, &peer) == -EINVAL);
	CHECK(ibal_sa_path_peer(far, 1, nowhere, &peer) == -EADDRNOTAVAIL);
}

static int __init test_init(void)
{
	struct ibal_client_attr attr = { .name = KBUILD_MODNAME, .add = add };
	struct ibal_client *client = ibal_client_open(&attr);
	struct ibal_mad_pool *pool = ibal_mad_pool_create(client, &(struct ibal_mad_pool_attr){});
	struct ibal_domain *domain = ibal_domain_shared(far);
	struct ibal_mad_peer peer;
	struct ib_port_attr port;

	ibal_mock.static_rates = 0;
	key = ibal_pool_key_create(pool, domain);
	if (CHECK(!IS_ERR(key)) && CHECK(!ibal_device_query_port(far, 1, &port))) {
		list_nodes();
		follow_path(&port);
		check_refusals();
	}
	ibal_client_close(client);
	CHECK(ibal_device_query_port(far, 1, &port) == -ENODEV);
	CHECK(ibal_device_find_pkey(far, 1, SHARED) == -ENODEV);
	CHECK(ibal_sa_peer(far, 1, &peer) == -ENODEV);
	ibal_put(key);
	ibal_put(domain);
	ibal_put(pool);
	ibal_put(far);
	ibal_put(ethernet);
	return failed ? -EBADMSG : 0;
}
module_init(test_init);

static void __exit test_exit(void)
{
}
module_exit(test_exit);

MODULE_DESCRIPTION("Tests of ibal's C API against a subnet manager");
MODULE_LICENSE("GPL");
