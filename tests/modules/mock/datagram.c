// SPDX-License-Identifier: GPL-2.0
/* The mock provider's address handles, and the delivery of datagrams by LID and P_Key. */

#include <linux/moduleparam.h>

#include "internal.h"

#define PERMISSIVE_LID	0xffff
#define FULL_MEMBER	0x8000

/* Packets for QP1 are counted under the fabric's lock. */
static unsigned int lose;
module_param(lose, uint, 0644);
static bool repeat;
module_param(repeat, bool, 0644);

struct mock_ah {
	struct ib_ah ib;
	struct rdma_ah_attr attr;
};

static struct rdma_ah_attr *attr_of(struct ib_ah *ah)
{
	return &container_of(ah, struct mock_ah, ib)->attr;
}

static int create_ah(struct ib_ah *ah, struct rdma_ah_init_attr *init, struct ib_udata *udata)
{
	if (mock_fails(&ibal_mock.fail_create_ah))
		return -ENOMEM;
	*attr_of(ah) = *init->ah_attr;
	attr_of(ah)->grh.sgid_attr = NULL;
	set_bit(init->ah_attr->static_rate % BITS_PER_LONG, &ibal_mock.static_rates);
	if (!ah->device->ops.process_mad && rdma_ah_get_dlid(init->ah_attr) != MOCK_LID)
		return -EHOSTUNREACH;
	return 0;
}

static int query_ah(struct ib_ah *ah, struct rdma_ah_attr *attr)
{
	*attr = *attr_of(ah);
	return 0;
}

static int destroy_ah(struct ib_ah *ah, u32 flags)
{
	return 0;
}

static u16 path_bits(struct mock_device *mock, u16 lid)
{
	return lid & (BIT(mock_lmc(mock)) - 1);
}

static bool has_lid(struct mock_device *mock, u16 lid)
{
	return lid && lid - path_bits(mock, lid) == be16_to_cpu(mock->port.lid);
}

static bool pkeys_match(u16 ours, u16 theirs)
{
	return ours & ~FULL_MEMBER && !((ours ^ theirs) & ~FULL_MEMBER) &&
	       (ours | theirs) & FULL_MEMBER;
}

/* QP0 checks no P_Key, QP1 takes any of the port's, and another QP only its own. */
static int receiving_index(struct mock_qp *qp, u16 pkey)
{
	struct mock_device *mock = to_mock(qp->ib.device);

	if (qp->ib.qp_type == IB_QPT_SMI)
		return 0;
	for (int i = 0; i < MOCK_PKEYS; i++) {
		if (pkeys_match(mock->pkeys[i], pkey) &&
		    (qp->ib.qp_type == IB_QPT_GSI || i == qp->pkey_index))
			return i;
	}
	mock->counters.port_rcv_constraint_errors++;
	return -ENOENT;
}

static void receive_packet(struct mock_device *mock, struct mock_packet *packet)
{
	struct mock_qp *qp = mock_find_qp(&mock->ib, packet->dest_qp);
	int pkey_index = qp ? receiving_index(qp, packet->pkey) : -ENOENT;
	struct ib_wc wc = {
		.opcode = IB_WC_RECV, .byte_len = sizeof(packet->grh) + packet->length,
		.src_qp = packet->src_qp, .slid = packet->slid, .sl = packet->path->sl,
		.dlid_path_bits = path_bits(mock, rdma_ah_get_dlid(packet->path)),
		.wc_flags = packet->path->ah_flags & IB_AH_GRH ? IB_WC_GRH : 0,
		.pkey_index = pkey_index, .port_num = 1,
	};
	struct mock_receive receive;
	struct mock_range to;

	be32_add_cpu(&mock->counters.port_rcv_packets, 1);
	be32_add_cpu(&mock->counters.port_rcv_data, packet->length / 4);
	if (pkey_index < 0 || (packet->dest_qp && qp->qkey != packet->qkey) ||
	    !kfifo_get(&qp->receives, &receive))
		return;
	to = (struct mock_range){ qp->ib.pd, receive.sge.lkey, receive.sge.addr,
				  IB_ACCESS_LOCAL_WRITE };
	if (wc.byte_len > receive.sge.length)
		wc.status = IB_WC_LOC_LEN_ERR;
	else if (!mock_access(to, &packet->grh, wc.byte_len, true))
		wc.status = IB_WC_LOC_PROT_ERR;
	if (mock_is(&mock->ib, QEDR) && packet->dest_qp == 1) {
		wc.byte_len = packet->length;
		wc.src_qp = 0;
	}
	wc.wr_id = receive.wr_id;
	wc.qp = &qp->ib;
	mock_complete(qp->ib.recv_cq, wc);
}

/* The core has done the hops of a directed route, which gets here with the permissive LID. */
static struct mock_device *route(struct mock_device *mock, struct mock_packet *packet)
{
	u16 dlid = rdma_ah_get_dlid(packet->path);
	struct mock_device *to = has_lid(mock, dlid) ? mock : mock->cabled;

	if (!packet->dest_qp && dlid == PERMISSIVE_LID)
		return mock->cabled;
	if (!to || !has_lid(to, dlid))
		return NULL;
	if (packet->dest_qp &&
	    (mock_port_state(mock) != IB_PORT_ACTIVE || mock_port_state(to) < IB_PORT_ARMED))
		return NULL;
	return to;
}

static void transmit(struct mock_device *mock, struct mock_packet *packet)
{
	struct mock_device *to = route(mock, packet);

	be32_add_cpu(&mock->counters.port_xmit_packets, 1);
	be32_add_cpu(&mock->counters.port_xmit_data, packet->length / 4);
	if (!to || (packet->dest_qp == 1 && lose && !--lose)) {
		be16_add_cpu(&mock->counters.port_xmit_discards, 1);
		return;
	}
	receive_packet(to, packet);
	if (packet->dest_qp == 1 && repeat)
		receive_packet(to, packet);
}

enum ib_wc_status mock_send_datagram(struct mock_qp *qp, const struct ib_ud_wr *wr)
{
	struct mock_device *mock = to_mock(qp->ib.device);
	struct mock_packet *packet = &mock->sending;
	const struct rdma_ah_attr *path = attr_of(wr->ah);
	u16 index = qp->ib.qp_type == IB_QPT_GSI ? wr->pkey_index : qp->pkey_index;

	if (index >= MOCK_PKEYS)
		return IB_WC_LOC_QP_OP_ERR;
	packet->path = path;
	packet->pkey = mock->pkeys[index];
	packet->src_qp = qp->ib.qp_num;
	packet->dest_qp = wr->remote_qpn;
	packet->qkey = wr->remote_qkey & IB_QP_SET_QKEY ? qp->qkey : wr->remote_qkey;
	packet->slid = be16_to_cpu(mock->port.lid) | path_bits(mock, rdma_ah_get_path_bits(path));
	if (rdma_ah_get_dlid(path) == PERMISSIVE_LID)
		packet->slid = PERMISSIVE_LID;
	packet->grh = (struct ib_grh){
		.version_tclass_flow = cpu_to_be32(6 << 28 | path->grh.traffic_class << 20 |
						   path->grh.flow_label),
		.hop_limit = path->grh.hop_limit, .sgid = mock_gid(mock), .dgid = path->grh.dgid,
	};
	packet->length = 0;
	for (struct ib_sge *sge = wr->wr.sg_list; sge < wr->wr.sg_list + wr->wr.num_sge; sge++) {
		struct mock_range from = { qp->ib.pd, sge->lkey, sge->addr };

		if (sge->length > sizeof(packet->payload) - packet->length)
			return IB_WC_LOC_LEN_ERR;
		if (!mock_access(from, packet->payload + packet->length, sge->length, false))
			return IB_WC_LOC_PROT_ERR;
		packet->length += sge->length;
	}
	transmit(mock, packet);
	return IB_WC_SUCCESS;
}

const struct ib_device_ops mock_datagram_ops = {
	.create_ah = create_ah,
	.query_ah = query_ah,
	.destroy_ah = destroy_ah,
	INIT_RDMA_OBJ_SIZE(ib_ah, mock_ah, ib),
};
