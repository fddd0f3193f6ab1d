// SPDX-License-Identifier: GPL-2.0
/* The pins for MADs. */

#include <rdma/ibal_mad.h>
#include <rdma/ibal_mad_agent.h>
#include <rdma/ibal_mad_endpoint.h>
#include <rdma/ibal_sa.h>

#include "pins.h"

/* ibal_mad.h */
VALUE(IBAL_MAD_MAX_SIZE, 0x1000000);
FIELD(struct ibal_mad_pool_attr, min, u32);
FIELD(struct ibal_mad_pool_attr, max, u32);
FIELD(struct ibal_mad_pool_attr, grow, u32);
FUNCTION(ibal_mad_pool_create,
	 struct ibal_mad_pool *(struct ibal_client *, const struct ibal_mad_pool_attr *));
FUNCTION(ibal_mad_pool_allocated, int(struct ibal_mad_pool *));
FUNCTION(ibal_pool_key_create,
	 struct ibal_pool_key *(struct ibal_mad_pool *, struct ibal_domain *));
FUNCTION(ibal_pool_key_outstanding, int(struct ibal_pool_key *));
FUNCTION(ibal_mad_get, struct ibal_mad *(struct ibal_pool_key *));
FUNCTION(ibal_mad_get_wait, struct ibal_mad *(struct ibal_pool_key *, unsigned int));
FUNCTION(ibal_mad_put, void(struct ibal_mad *));
FUNCTION(ibal_mad_data, void *(struct ibal_mad *));
FUNCTION(ibal_mad_grh, const void *(struct ibal_mad *));
FUNCTION(ibal_mad_size, size_t(struct ibal_mad *));
FUNCTION(ibal_mad_resize, int(struct ibal_mad *, size_t));
FIELD(struct ibal_mad_info, context, void *);
FIELD(struct ibal_mad_info, status, int);
FIELD(struct ibal_mad_info, remote_qpn, u32);
FIELD(struct ibal_mad_info, remote_qkey, u32);
FIELD(struct ibal_mad_info, remote_lid, u32);
FIELD(struct ibal_mad_info, received, u16);
FIELD(struct ibal_mad_info, pkey_index, u16);
FIELD(struct ibal_mad_info, service_level, u8);
FIELD(struct ibal_mad_info, path_bits, u8);
FIELD(struct ibal_mad_info, has_grh, bool);
FUNCTION(ibal_mad_info_of, struct ibal_mad_info *(struct ibal_mad *));
FUNCTION(ibal_mad_send_sge, int(struct ibal_mad *, struct ib_sge *));
FUNCTION(ibal_mad_recv_sge, int(struct ibal_mad *, struct ib_sge *));
FUNCTION(ibal_mad_complete, int(struct ibal_mad *, const struct ib_wc *));
FUNCTION(ibal_mad_chain, int(struct ibal_mad *, struct ibal_mad *));
FUNCTION(ibal_mad_next, struct ibal_mad *(struct ibal_mad *));
FUNCTION(ibal_mad_unchain, struct ibal_mad *(struct ibal_mad *));

/* ibal_mad_agent.h */
FIELD(struct ibal_mad_peer, gid, u8[16]);
FIELD(struct ibal_mad_peer, lid, u32);
FIELD(struct ibal_mad_peer, qpn, u32);
FIELD(struct ibal_mad_peer, pkey_index, u16);
FIELD(struct ibal_mad_peer, source_gid_index, u8);
FIELD(struct ibal_mad_peer, service_level, u8);
FIELD(struct ibal_mad_peer, path_bits, u8);
FIELD(struct ibal_mad_peer, traffic_class, u8);
FIELD(struct ibal_mad_peer, rate, u8);
FIELD(struct ibal_mad_peer, follows_sm, bool);
FIELD(struct ibal_mad_peer, flow_label, u32);
FIELD(struct ibal_mad_agent_attr, port, u32);
FIELD(struct ibal_mad_agent_attr, mgmt_class, u8);
FIELD(struct ibal_mad_agent_attr, class_version, u8);
FIELD(struct ibal_mad_agent_attr, oui, u32);
FIELD(struct ibal_mad_agent_attr, methods, u64[2]);
FIELD(struct ibal_mad_agent_attr, max_sends, u32);
FIELD(struct ibal_mad_agent_attr, max_transfers, u32);
FIELD(struct ibal_mad_agent_attr, max_size, u32);
FIELD(struct ibal_mad_agent_attr, context, void *);
FIELD(struct ibal_mad_agent_attr, receive, struct ibal_mad *(*)(void *, struct ibal_mad *,
								const struct ibal_mad_peer *));
FIELD(struct ibal_mad_agent_attr, pkey, u16);
FIELD(struct ibal_mad_send_attr, to, struct ibal_mad_peer);
FIELD(struct ibal_mad_send_attr, timeout_ms, u32);
FIELD(struct ibal_mad_send_attr, retries, u32);
FIELD(struct ibal_mad_send_attr, context, void *);
FIELD(struct ibal_mad_send_attr, done, void (*)(void *, int, struct ibal_mad *, struct ibal_mad *));
FUNCTION(ibal_mad_agent_create,
	 struct ibal_mad_agent *(struct ibal_device *, struct ibal_pool_key *,
				 const struct ibal_mad_agent_attr *));
FUNCTION(ibal_mad_agent_send,
	 s64(struct ibal_mad_agent *, struct ibal_mad *, const struct ibal_mad_send_attr *));
FUNCTION(ibal_mad_agent_request,
	 s64(struct ibal_mad_agent *, struct ibal_mad *, const struct ibal_mad_send_attr *));
FUNCTION(ibal_mad_agent_cancel, int(struct ibal_mad_agent *, s64));
FUNCTION(ibal_mad_agent_delay, int(struct ibal_mad_agent *, s64, u32));

/* ibal_mad_endpoint.h */
FUNCTION(ibal_address_create,
	 struct ibal_address *(struct ibal_domain *, const struct rdma_ah_attr *));
FIELD(struct ibal_mad_endpoint_attr, port, u32);
FIELD(struct ibal_mad_endpoint_attr, qkey, u32);
FIELD(struct ibal_mad_endpoint_attr, send_depth, u32);
FIELD(struct ibal_mad_endpoint_attr, recv_depth, u32);
FIELD(struct ibal_mad_endpoint_attr, receive, void (*)(void *, struct ibal_mad_endpoint *,
						       struct ibal_mad *));
FIELD(struct ibal_mad_endpoint_attr, context, void *);
FIELD(struct ibal_mad_endpoint_attr, pkey, u16);
FUNCTION(ibal_mad_endpoint_open,
	 struct ibal_mad_endpoint *(struct ibal_pool_key *, const struct ibal_mad_endpoint_attr *));
FUNCTION(ibal_mad_endpoint_qpn, int(struct ibal_mad_endpoint *));
FUNCTION(ibal_mad_endpoint_sender,
	 struct ibal_address *(struct ibal_mad_endpoint *, struct ibal_mad *));
FUNCTION(ibal_mad_endpoint_send,
	 int(struct ibal_mad_endpoint *, struct ibal_mad *, struct ibal_address *,
	     void (*)(struct ibal_mad *)));

/* ibal_sa.h */
FUNCTION(ibal_device_query_port, int(struct ibal_device *, u32, struct ib_port_attr *));
FUNCTION(ibal_device_find_pkey, int(struct ibal_device *, u32, u16));
FUNCTION(ibal_sa_peer, int(struct ibal_device *, u32, struct ibal_mad_peer *));
FUNCTION(ibal_sa_table, int(struct ibal_mad *, u16, size_t, size_t *));
FIELD(struct ibal_sa_node_record, lid, __be16);
FIELD(struct ibal_sa_node_record, reserved, __be16);
FIELD(struct ibal_sa_node_record, info, struct ib_node_info);
FIELD(struct ibal_sa_node_record, description, u8[64]);
FUNCTION(ibal_sa_path_peer, int(struct ibal_device *, u32, const void *, struct ibal_mad_peer *));
