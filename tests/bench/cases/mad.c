// SPDX-License-Identifier: GPL-2.0
/* MAD buffers: from a pool, from ib_mad, and from kzalloc() with a DMA mapping. */

#include <rdma/ib_mad.h>

#include "pool_loops.h"

struct ours {
	struct pool_bins bins;
	struct ibal_domain *domain;
	struct ibal_mad_pool *pool;
	struct ibal_pool_key *key;
};

static __always_inline void *ours_get(void *state)
{
	return ibal_mad_get(((struct ours *)state)->key);
}

static __always_inline int ours_put(void *state, void *mad)
{
	ibal_mad_put(mad);
	return 0;
}

static int ours_setup(void *state, const struct bench_env *env)
{
	struct ibal_mad_pool_attr attr = {
		.min = env->args[POOL_ENTRIES],
		.max = env->args[POOL_ENTRIES],
	};
	struct ours *ours = state;

	return bench_keep(ours->domain, ibal_domain_create(env->device)) ?:
	       bench_keep(ours->pool, ibal_mad_pool_create(env->client, &attr)) ?:
	       bench_keep(ours->key, ibal_pool_key_create(ours->pool, ours->domain)) ?:
	       pool_hold(state, env, ours_get);
}

static void ours_finish(void *state)
{
	struct ours *ours = state;

	pool_put_all(state, ours_put);
	ibal_put(ours->key);
	ibal_put(ours->pool);
	ibal_put(ours->domain);
}

DEFINE_POOL_LOOPS(ours)

/* As far as a ULP with its own QP goes to post a send. */
static int ours_get_sge_put(void *state, struct bench_thread *thread, u64 count)
{
	struct ib_sge sge;
	int error = 0;

	for (; count && !error; count--) {
		struct ibal_mad *mad = ours_get(state);

		if (IS_ERR(mad))
			return PTR_ERR(mad);
		error = ibal_mad_send_sge(mad, &sge);
		ibal_mad_put(mad);
	}
	return error;
}

struct agent {
	struct pool_bins bins;
	struct ib_mad_agent *agent;
};

/* The baselines use GFP_ATOMIC since a pool's get, too, works in any context. */
static __always_inline void *agent_get(void *state)
{
	return ib_create_send_mad(((struct agent *)state)->agent, 1, 0, false, IB_MGMT_MAD_HDR,
				  IB_MGMT_MAD_DATA, GFP_ATOMIC, IB_MGMT_BASE_VERSION);
}

static __always_inline int agent_put(void *state, void *mad)
{
	ib_free_send_mad(mad);
	return 0;
}

/* An agent must have a handler, though this one never sends. */
static void agent_sent(struct ib_mad_agent *agent, struct ib_mad_send_wc *wc)
{
}

static int agent_setup(void *state, const struct bench_env *env)
{
	struct agent *agent = state;

	return bench_keep(agent->agent, ib_register_mad_agent(env->ib_device, 1, IB_QPT_GSI, NULL,
							      0, agent_sent, NULL, NULL, 0)) ?:
	       pool_hold(state, env, agent_get);
}

static void agent_finish(void *state)
{
	struct agent *agent = state;

	pool_put_all(state, agent_put);
	if (agent->agent)
		ib_unregister_mad_agent(agent->agent);
}

DEFINE_POOL_LOOPS(agent)

static int heap_setup(void *state, const struct bench_env *env)
{
	*(struct ib_device **)state = env->ib_device;
	return 0;
}

static int heap_get_put(void *state, struct bench_thread *thread, u64 count)
{
	const size_t size = sizeof(struct ib_grh) + sizeof(struct ib_mad);
	struct ib_device *device = *(struct ib_device **)state;
	int error = 0;

	for (; count && !error; count--) {
		void *buffer = kzalloc(size, GFP_ATOMIC);
		u64 address;

		if (!buffer)
			return -ENOMEM;
		address = ib_dma_map_single(device, buffer, size, DMA_BIDIRECTIONAL);
		error = ib_dma_mapping_error(device, address);
		if (!error)
			ib_dma_unmap_single(device, address, size, DMA_BIDIRECTIONAL);
		kfree(buffer);
	}
	return error;
}

const struct bench_loop bench_mad_loops[] = {
	POOL_LOOP("c/mad", ours, get_put),
	POOL_LOOP("c/mad", ours, burst),
	POOL_LOOP("c/mad", ours, relay),
	POOL_LOOP("c/mad", ours, get_sge_put),
	POOL_LOOP("base/mad", agent, get_put),
	POOL_LOOP("base/mad", agent, burst),
	POOL_LOOP("base/mad", agent, relay),
	{ "base/mad_kzalloc", sizeof(struct ib_device *), heap_setup, heap_get_put },
	{}
};
