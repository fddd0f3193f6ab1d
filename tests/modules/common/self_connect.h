/* SPDX-License-Identifier: GPL-2.0 */
/* Connects an RC QP to itself, on port 1 of rxe or of the mock provider. */

#ifndef IBAL_TESTS_SELF_CONNECT_H
#define IBAL_TESTS_SELF_CONNECT_H

#include <net/ipv6.h>
#include <rdma/ib_cache.h>

#include "mock/mock.h"

#ifndef SELF_ACK_TIMEOUT
#define SELF_ACK_TIMEOUT 20
#endif

/* The GID of the link's IPv6 address. ibal's loopback queues use it too, and so cost the same. */
static inline const struct ib_gid_attr *own_ip6_gid(struct ib_device *device)
{
	for (int index = 0; index < device->port_data[1].immutable.gid_tbl_len; index++) {
		const struct ib_gid_attr *entry = rdma_get_gid_attr(device, 1, index);

		if (IS_ERR(entry))
			continue;
		if (ipv6_addr_type((const struct in6_addr *)&entry->gid) == IPV6_ADDR_UNICAST)
			return entry;
		rdma_put_gid_attr(entry);
	}
	return ERR_PTR(-EADDRNOTAVAIL);
}

static inline int address_of_self(struct ib_device *device, struct rdma_ah_attr *path)
{
	const struct ib_gid_attr *entry;
	int err;

	path->type = rdma_ah_find_type(device, 1);
	path->port_num = 1;
	rdma_ah_set_dlid(path, MOCK_LID);
	if (path->type != RDMA_AH_ATTR_TYPE_ROCE)
		return 0;
	entry = own_ip6_gid(device);
	if (IS_ERR(entry))
		return PTR_ERR(entry);
	err = rdma_read_gid_l2_fields(entry, NULL, path->roce.dmac);
	rdma_ah_set_grh(path, NULL, 0, entry->index, 64, 0);
	rdma_ah_set_dgid_raw(path, (void *)entry->gid.raw);
	rdma_put_gid_attr(entry);
	return err;
}

static inline int move_qp(struct ib_qp *qp, struct ib_qp_attr *attr, int state, int mask)
{
	attr->qp_state = state;
	return ib_modify_qp(qp, attr, IB_QP_STATE | mask);
}

static inline int connect_to_self(struct ib_qp *qp)
{
	struct ib_qp_attr attr = {
		.port_num = 1, .path_mtu = IB_MTU_1024, .timeout = SELF_ACK_TIMEOUT, .retry_cnt = 7,
		.max_rd_atomic = 1, .max_dest_rd_atomic = 1, .dest_qp_num = qp->qp_num,
		.qp_access_flags = IB_ACCESS_REMOTE_READ | IB_ACCESS_REMOTE_WRITE,
	};

	return address_of_self(qp->device, &attr.ah_attr) ?:
	       move_qp(qp, &attr, IB_QPS_INIT,
		       IB_QP_PKEY_INDEX | IB_QP_PORT | IB_QP_ACCESS_FLAGS) ?:
	       move_qp(qp, &attr, IB_QPS_RTR,
		       IB_QP_AV | IB_QP_PATH_MTU | IB_QP_DEST_QPN | IB_QP_RQ_PSN |
		       IB_QP_MAX_DEST_RD_ATOMIC | IB_QP_MIN_RNR_TIMER) ?:
	       move_qp(qp, &attr, IB_QPS_RTS,
		       IB_QP_SQ_PSN | IB_QP_TIMEOUT | IB_QP_RETRY_CNT | IB_QP_RNR_RETRY |
		       IB_QP_MAX_QP_RD_ATOMIC);
}

#endif /* IBAL_TESTS_SELF_CONNECT_H */
