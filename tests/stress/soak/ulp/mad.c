// SPDX-License-Identifier: GPL-2.0
/* Operations on MADs: holding elements, sending them to an endpoint, and asking an agent. */

#include <rdma/ib_mad.h>

#include "soak.h"

#define QKEY		0x50a4
#define MGMT_CLASS	0x35
#define OUI		0x02ba14

/* A MAD that tells what its own bytes must be. */
struct letter {
	struct ib_mad_hdr header;
	u8 more_headers[IB_MGMT_VENDOR_HDR - IB_MGMT_MAD_HDR];
	u32 seed;
	u16 size;
	u16 written_in;
	u64 text[];
};

struct request {
	struct fixture *fix;
	struct completion answered;
};

static void write_letter(struct ibal_mad *mad, struct rnd_state *random)
{
	struct letter *letter = ibal_mad_data(mad);
	size_t size = ibal_mad_size(mad);

	holds(!memchr_inv(letter, 0, size));
	letter->header.base_version = IB_MGMT_BASE_VERSION;
	letter->header.method = IB_MGMT_METHOD_GET;
	letter->seed = prandom_u32_state(random);
	letter->size = size;
	letter->written_in = this_context();
	pattern_fill(letter->text, size - sizeof(*letter), letter->seed);
}

static bool is_intact(struct ibal_mad *mad)
{
	struct letter *letter = ibal_mad_data(mad);

	return letter->size >= IB_MGMT_MAD_SIZE && letter->size <= ibal_mad_size(mad) &&
	       letter->written_in < CONTEXTS &&
	       pattern_holds(letter->text, letter->size - sizeof(*letter), letter->seed);
}

static void put_parked(struct ibal_mad *mad)
{
	if (!mad)
		return;
	holds(is_intact(mad));
	ibal_mad_put(mad);
}

void mad_hold(struct fixture *fix, struct rnd_state *random)
{
	struct ibal_mad *mad = ibal_mad_get(fix->key);

	if (!got(fix, mad))
		return;
	write_letter(mad, random);
	put_parked(xchg(&fix->parked_mads[below(random, PARKED)], mad));
	count(MAD_HELD);
}

void mad_unpark(struct fixture *fix)
{
	for (int i = 0; i < PARKED; i++)
		put_parked(xchg(&fix->parked_mads[i], NULL));
}

static void received(void *context, struct ibal_mad_endpoint *endpoint, struct ibal_mad *mad)
{
	struct letter *letter = ibal_mad_data(mad);

	if (holds(is_intact(mad)))
		count_in(MAD_SENT, letter->written_in);
	ibal_mad_put(mad);
}

static void sent(struct ibal_mad *mad)
{
	struct ibal_mad_info *info = ibal_mad_info_of(mad);
	struct fixture *fix = info->context;

	ok(fix, info->status == -ECANCELED ? -ENODEV : info->status);
	put_parked(mad);
	atomic_dec(&fix->owed);
}

void mad_send(struct fixture *fix, struct rnd_state *random)
{
	struct ibal_mad *mad = ibal_mad_get(fix->key);
	struct ibal_mad_info *info;
	int err;

	if (!got(fix, mad))
		return;
	write_letter(mad, random);
	info = ibal_mad_info_of(mad);
	info->context = fix;
	info->remote_qpn = ibal_mad_endpoint_qpn(fix->endpoint);
	info->remote_qkey = QKEY;
	atomic_inc(&fix->owed);
	err = ibal_mad_endpoint_send(fix->endpoint, mad, fix->address, sent);
	if (err == -EAGAIN || !ok(fix, err)) {
		atomic_dec(&fix->owed);
		ibal_mad_put(mad);
	}
}

static struct ibal_mad *echo(void *context, struct ibal_mad *mad, const struct ibal_mad_peer *from)
{
	holds(is_intact(mad));
	sometimes_sleep(SLOW_MAD_CALLBACK);
	return mad;
}

static u32 seed_of(struct ibal_mad *mad)
{
	return ((struct letter *)ibal_mad_data(mad))->seed;
}

static void answered(void *context, int status, struct ibal_mad *mad, struct ibal_mad *response)
{
	struct request *request = context;

	if (ok(request->fix, status) && holds(is_intact(response)) &&
	    holds(seed_of(response) == seed_of(mad)))
		count(MAD_REQUEST);
	ibal_mad_put(mad);
	ibal_mad_put(response);
	complete(&request->answered);
}

/* One in four is long enough for RMPP. */
void mad_request(struct lane *lane)
{
	size_t size = IB_MGMT_MAD_SIZE * (below(&lane->random, 4) ? 1 : 2);
	struct request request = { .fix = lane->fix };
	const struct ib_global_route *route = rdma_ah_read_grh(&lane->fix->path);
	struct ibal_mad_send_attr attr = {
		.to.source_gid_index = route->sgid_index,
		.timeout_ms = 1000, .retries = ibal_test_env.time_limit,
		.context = &request, .done = answered,
	};
	struct ibal_mad *mad = ibal_mad_get_wait(lane->fix->key, 0);

	if (!made(lane->fix, mad))
		return;
	memcpy(attr.to.gid, route->dgid.raw, sizeof(attr.to.gid));
	init_completion(&request.answered);
	if (holds(!ibal_mad_resize(mad, size))) {
		write_letter(mad, &lane->random);
		if (ok(lane->fix, ibal_mad_agent_request(lane->fix->agent, mad, &attr)))
			return wait_for_completion(&request.answered);
	}
	ibal_mad_put(mad);
}

bool mad_set_up(struct fixture *fix)
{
	struct ibal_mad_endpoint_attr endpoint = {
		.port = 1, .qkey = QKEY, .send_depth = 4, .recv_depth = 4, .receive = received,
	};
	struct ibal_mad_agent_attr agent = {
		.port = 1, .mgmt_class = MGMT_CLASS, .oui = OUI,
		.methods = { BIT(IB_MGMT_METHOD_GET) }, .receive = echo,
	};

	fix->key = ibal_pool_key_create(soak_mads, fix->domain);
	if (!made(fix, fix->key))
		return false;
	fix->address = ibal_address_create(fix->domain, &fix->path);
	fix->endpoint = ibal_mad_endpoint_open(fix->key, &endpoint);
	fix->agent = ibal_mad_agent_create(fix->site->device, fix->key, &agent);
	return made(fix, fix->address) && made(fix, fix->endpoint) && made(fix, fix->agent);
}
