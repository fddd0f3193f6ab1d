// SPDX-License-Identifier: GPL-2.0
/* A ULP in C with a serving and an asking agent. mad_peer is its other end. */

#include <linux/completion.h>
#include <linux/module.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_mad.h>
#include <rdma/ibal.h>

#include "common/env.h"

#define MGMT_CLASS	0x32
#define KERNEL_OUI	0x02ba11
#define USER_OUI	0x02ba12
/* Nobody serves it, and ib_mad does not answer it either. */
#define UNSERVED	0x10
#define POOL_MAX	32

static char *device_name = "";
module_param_named(device, device_name, charp, 0);
static u8 gid_index;
module_param(gid_index, byte, 0644);
static bool hoard;
module_param(hoard, bool, 0644);
MODULE_PARM_DESC(hoard, "Keep requests, and do not answer them");

static bool hold_lookups;
module_param(hold_lookups, bool, 0644);
MODULE_PARM_DESC(hold_lookups, "If set at load, workers finish no address handle until it is cleared");
static atomic_t lookups;
module_param_named(lookups, lookups.counter, int, 0444);
MODULE_PARM_DESC(lookups, "The address handles that workers have begun since then");

static struct ibal_client *client;
static struct ibal_device *device;
static struct ib_device *ib_device;
static struct ibal_mad_pool *pool;
static struct ibal_domain *domain;
static struct ibal_pool_key *key;
static struct ibal_mad_agent *server, *asker;
static struct ibal_mad *hoarded;

struct outcome {
	struct completion done;
	int status;
	struct ibal_mad *response;
};

static u8 pattern(size_t index, size_t size)
{
	return index % 251 + index / 251 + size;
}

static u8 *data_of(struct ibal_mad *mad)
{
	return ibal_mad_data(mad) + IB_MGMT_VENDOR_HDR;
}

static bool follows_pattern(struct ibal_mad *mad, size_t size, u8 flip)
{
	u8 *data = data_of(mad);

	if (ibal_mad_size(mad) != size)
		return false;
	for (size_t i = 0; i < size - IB_MGMT_VENDOR_HDR; i++)
		if (data[i] != (pattern(i, size) ^ flip))
			return false;
	return true;
}

static void fill(struct ibal_mad *mad, u8 flip)
{
	struct ib_rmpp_mad *headers = ibal_mad_data(mad);
	size_t size = ibal_mad_size(mad);
	u8 *data = data_of(mad);

	for (size_t i = 0; i < size - IB_MGMT_VENDOR_HDR; i++)
		data[i] = pattern(i, size) ^ flip;
	/* Only RMPP carries a size below that of a MAD. */
	if (size < IB_MGMT_MAD_SIZE)
		ib_set_rmpp_flags(&headers->rmpp_hdr, IB_MGMT_RMPP_FLAG_ACTIVE);
}

static struct ibal_mad *receive(void *context, struct ibal_mad *mad,
				const struct ibal_mad_peer *from)
{
	if (READ_ONCE(hoard)) {
		if (hoarded)
			WARN_ON(ibal_mad_chain(mad, hoarded));
		hoarded = mad;
		return NULL;
	}
	if (!follows_pattern(mad, ibal_mad_size(mad), 0)) {
		ibal_mad_put(mad);
		return NULL;
	}
	fill(mad, 0xff);
	return mad;
}

/* Starts a request, and returns its ID. */
static s64 start(u8 method, size_t size, struct ibal_mad_send_attr *attr)
{
	struct ibal_mad *mad = ibal_mad_get(key);
	union ib_gid gid;
	s64 id;

	if (IS_ERR(mad))
		return PTR_ERR(mad);
	id = ibal_mad_resize(mad, size) ?: rdma_query_gid(ib_device, 1, gid_index, &gid);
	if (!id) {
		fill(mad, 0);
		((struct ib_mad_hdr *)ibal_mad_data(mad))->method = method;
		memcpy(attr->to.gid, gid.raw, sizeof(gid));
		attr->to.source_gid_index = gid_index;
		id = ibal_mad_agent_request(asker, mad, attr);
	}
	if (id < 0)
		ibal_mad_put(mad);
	return id;
}

static void answered(void *context, int status, struct ibal_mad *mad, struct ibal_mad *response)
{
	struct outcome *outcome = context;

	outcome->status = status;
	outcome->response = response;
	ibal_mad_put(mad);
	complete(&outcome->done);
}

static int ask(unsigned int size)
{
	struct outcome outcome = { .done = COMPLETION_INITIALIZER_ONSTACK(outcome.done) };
	struct ibal_mad_send_attr attr = { .timeout_ms = TIME_LIMIT_MS, .context = &outcome,
					   .done = answered };
	s64 id = start(IB_MGMT_METHOD_GET, size, &attr);

	if (id < 0)
		return id;
	wait_for_completion(&outcome.done);
	if (!outcome.status && !follows_pattern(outcome.response, size, 0xff))
		outcome.status = -EBADMSG;
	ibal_mad_put(outcome.response);
	return outcome.status;
}

static void unparked(void *context, int status, struct ibal_mad *mad, struct ibal_mad *response)
{
	pr_info("a parked request of %zu bytes ended with %d\n", ibal_mad_size(mad), status);
	ibal_mad_put(mad);
	ibal_mad_put(response);
}

static s64 start_parked(unsigned int size)
{
	struct ibal_mad_send_attr attr = { .timeout_ms = NEVER_MS, .done = unparked };

	return start(UNSERVED, size, &attr);
}

static int park(unsigned int size)
{
	return min(start_parked(size), 0);
}

static int park_and_cancel(unsigned int size)
{
	s64 id = start_parked(size);
	int error = id < 0 ? id : ibal_mad_agent_delay(asker, id, 1);

	error = error ?: ibal_mad_agent_cancel(asker, id);
	return error ?: ibal_mad_agent_cancel(asker, id) == -ENOENT ? 0 : -EBADE;
}

static int misuse(unsigned int unused)
{
	struct ibal_mad_agent_attr no_handler = { .port = 1, .mgmt_class = 0x09, .methods = { 2 } };
	struct ibal_mad_send_attr nowhere = {};
	struct ibal_mad *mad = ibal_mad_get(key);
	const s64 results[] = {
		PTR_ERR(ibal_mad_agent_create(device, key, NULL)),
		PTR_ERR(ibal_mad_agent_create(device, key, &no_handler)),
		PTR_ERR(ibal_mad_agent_create(NULL, key, &no_handler)),
		ibal_mad_agent_send((void *)key, mad, &nowhere),
		ibal_mad_agent_send(asker, NULL, &nowhere),
		ibal_mad_agent_send(asker, mad, NULL),
		ibal_mad_agent_send(asker, mad, &nowhere),
		ibal_mad_agent_cancel(NULL, 1),
	};
	int error = ibal_mad_size(mad) == IB_MGMT_MAD_SIZE ? 0 : -EBADE;
	struct ib_sge sge;

	if (ibal_mad_send_sge(mad, &sge) || ibal_mad_agent_send(asker, mad, &nowhere) != -EBUSY)
		error = -EBADE;
	ibal_mad_put(mad);
	for (int i = 0; i < ARRAY_SIZE(results); i++) {
		if (results[i] != -EINVAL) {
			pr_info("call %d gave %lld\n", i, results[i]);
			error = -EBADE;
		}
	}
	return error;
}

static int destroy_server(unsigned int unused)
{
	return ibal_destroy(server);
}

static int run(const char *text, const struct kernel_param *param)
{
	int (*command)(unsigned int) = param->arg;
	unsigned int size;

	if (kstrtouint(text, 0, &size) || size < IB_MGMT_VENDOR_HDR)
		return -EINVAL;
	return command(size);
}

/* Writing a size runs the command, whose errno is that of the write. */
static const struct kernel_param_ops command_ops = { .set = run };
module_param_cb(ask, &command_ops, ask, 0200);
module_param_cb(park, &command_ops, park, 0200);
module_param_cb(park_and_cancel, &command_ops, park_and_cancel, 0200);
module_param_cb(misuse, &command_ops, misuse, 0200);
module_param_cb(destroy_server, &command_ops, destroy_server, 0200);

static typeof(ib_device->ops.create_ah) real_create_ah;

/* It stands for a peer that does not answer a lookup. mad_peer's own threads are left alone. */
static int slow_create_ah(struct ib_ah *ah, struct rdma_ah_init_attr *attr, struct ib_udata *udata)
{
	if (attr->flags & RDMA_CREATE_AH_SLEEPABLE && current->flags & PF_WQ_WORKER) {
		atomic_inc(&lookups);
		WARN_ON(!EVENTUALLY(!READ_ONCE(hold_lookups)));
	}
	return real_create_ah(ah, attr, udata);
}

static void add(void *context, struct ibal_device *added, struct ib_device *ib_added)
{
	if (!device && !strcmp(dev_name(&ib_added->dev), device_name)) {
		device = ibal_get(added);
		ib_device = ib_added;
	}
}

static void stop(void)
{
	WRITE_ONCE(hold_lookups, false);
	if (real_create_ah)
		WRITE_ONCE(ib_device->ops.create_ah, real_create_ah);
	ibal_client_close(client);
	ibal_mad_put(hoarded);
	ibal_put(asker);
	ibal_put(server);
	ibal_put(key);
	ibal_put(domain);
	ibal_put(pool);
	ibal_put(device);
}

static int __init test_agent_init(void)
{
	struct ibal_client_attr client_attr = { .name = "agent", .add = add };
	struct ibal_mad_pool_attr pool_attr = { .max = POOL_MAX };
	struct ibal_mad_agent_attr serving = { .port = 1, .mgmt_class = MGMT_CLASS,
					       .oui = KERNEL_OUI,
					       .methods = { BIT(IB_MGMT_METHOD_GET) },
					       .max_transfers = 4, .receive = receive };
	struct ibal_mad_agent_attr asking = { .port = 1, .mgmt_class = MGMT_CLASS,
					      .oui = USER_OUI };
	int error;

	client = ibal_client_open(&client_attr);
	if (IS_ERR(client))
		return PTR_ERR(client);
	pool = ibal_mad_pool_create(client, &pool_attr);
	domain = ibal_domain_create(device);
	key = ibal_pool_key_create(pool, domain);
	server = ibal_mad_agent_create(device, key, &serving);
	asker = ibal_mad_agent_create(device, key, &asking);
	error = PTR_ERR_OR_ZERO(server) ?: PTR_ERR_OR_ZERO(asker);
	if (error) {
		stop();
	} else if (hold_lookups) {
		real_create_ah = ib_device->ops.create_ah;
		/* The replacement reads real_create_ah. */
		smp_store_release(&ib_device->ops.create_ah, slow_create_ah);
	}
	return error;
}

module_init(test_agent_init);
module_exit(stop);
MODULE_DESCRIPTION("Tests ibal's MAD agents from C");
MODULE_LICENSE("GPL");
