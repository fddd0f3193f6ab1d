/* SPDX-License-Identifier: GPL-2.0 */
/* Two RC QPs of one PD that the connection manager connects, on the link from need_siw. */

#ifndef IBAL_TESTS_IWARP_PAIR_H
#define IBAL_TESTS_IWARP_PAIR_H

#include <rdma/rdma_cm.h>

#define SIW_LINK	"siw_ibal"
#define SIW_IP4		0xcb007101
#define PAIR_MSECS	20000

struct iwarp_pair {
	struct rdma_cm_id *ours, *peer;
	struct completion progress;
	struct ib_qp_init_attr init;
	struct ib_pd *pd;
	int error;
};

static inline int pair_join(struct iwarp_pair *pair, struct rdma_cm_id *id)
{
	struct rdma_conn_param reads = { .responder_resources = 1, .initiator_depth = 1 };
	struct ib_qp_init_attr init = pair->init;
	int error = rdma_create_qp(id, pair->pd, &init);

	if (error || id != pair->peer)
		return error ?: rdma_connect(id, &reads);
	rdma_lock_handler(id);
	error = rdma_accept(id, &reads);
	rdma_unlock_handler(id);
	return error;
}

static inline int pair_event(struct rdma_cm_id *id, struct rdma_cm_event *event)
{
	struct iwarp_pair *pair = id->context;

	if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST)
		pair->peer = id;
	else if (event->status)
		pair->error = -ECONNREFUSED;
	complete(&pair->progress);
	return 0;
}

static inline int pair_wait(struct iwarp_pair *pair)
{
	if (!wait_for_completion_timeout(&pair->progress, msecs_to_jiffies(PAIR_MSECS)))
		return -ETIMEDOUT;
	return pair->error;
}

static inline struct rdma_cm_id *pair_id(struct iwarp_pair *pair)
{
	struct rdma_cm_id *id = rdma_create_id(&init_net, pair_event, pair, RDMA_PS_TCP, IB_QPT_RC);

	return IS_ERR(id) ? NULL : id;
}

/* Call pair_free() even after a failure. */
static inline int pair_connect(struct iwarp_pair *pair, struct ib_pd *pd,
			       const struct ib_qp_init_attr *init, u16 port)
{
	struct sockaddr_in ip4 = {
		.sin_family = AF_INET, .sin_addr.s_addr = htonl(SIW_IP4), .sin_port = htons(port),
	};
	struct sockaddr *address = (struct sockaddr *)&ip4;
	struct rdma_cm_id *listener;
	int error = -ENOMEM;

	*pair = (struct iwarp_pair){ .init = *init, .pd = pd };
	init_completion(&pair->progress);
	listener = pair_id(pair);
	pair->ours = pair_id(pair);
	if (listener && pair->ours)
		error = rdma_bind_addr(listener, address) ?: rdma_listen(listener, 1) ?:
			rdma_resolve_addr(pair->ours, NULL, address, PAIR_MSECS) ?:
			pair_wait(pair) ?: rdma_resolve_route(pair->ours, PAIR_MSECS) ?:
			pair_wait(pair) ?: pair_join(pair, pair->ours) ?: pair_wait(pair);
	if (!error)
		error = !pair->peer ? -EPROTO :
			pair_join(pair, pair->peer) ?: pair_wait(pair) ?: pair_wait(pair);
	if (listener)
		rdma_destroy_id(listener);
	return error;
}

static inline void pair_free(struct iwarp_pair *pair)
{
	struct rdma_cm_id *ids[] = { pair->ours, pair->peer };

	for (int i = 0; i < ARRAY_SIZE(ids); i++) {
		if (!ids[i])
			continue;
		if (ids[i]->qp)
			rdma_destroy_qp(ids[i]);
		rdma_destroy_id(ids[i]);
	}
}

#endif /* IBAL_TESTS_IWARP_PAIR_H */
