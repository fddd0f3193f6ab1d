// SPDX-License-Identifier: GPL-2.0
/* What the RDMA core sees of a mock device's port. */

#include "internal.h"

static u32 max_message;

void ibal_mock_limit_messages(u32 bytes)
{
	WRITE_ONCE(max_message, bytes);
}
EXPORT_SYMBOL_GPL(ibal_mock_limit_messages);

void mock_configure_port(struct mock_device *mock)
{
	mock->ib.node_guid = cpu_to_be64(MOCK_LID);
	mock->port.gid_prefix = MOCK_PREFIX;
	mock->port.lid = cpu_to_be16(MOCK_LID);
	mock->port.linkspeed_portstate = IB_PORT_ACTIVE;
	/* The last entry stays free. */
	mock->pkeys[0] = IB_DEFAULT_PKEY_FULL;
	mock->pkeys[1] = 0x8001;
}

static int query_pkey(struct ib_device *device, u32 port, u16 index, u16 *pkey)
{
	if (index >= MOCK_PKEYS)
		return -EINVAL;
	guard(spinlock_irqsave)(to_mock(device)->lock);
	*pkey = to_mock(device)->pkeys[index];
	return 0;
}

static int query_gid(struct ib_device *device, u32 port, int index, union ib_gid *gid)
{
	guard(spinlock_irqsave)(to_mock(device)->lock);
	*gid = mock_gid(to_mock(device));
	return 0;
}

static int query_port(struct ib_device *device, u32 port, struct ib_port_attr *attr)
{
	struct mock_device *mock = to_mock(device);

	if (mock_fails(&ibal_mock.fail_query_port))
		return -EIO;
	guard(spinlock_irqsave)(mock->lock);
	attr->state = mock_port_state(mock);
	attr->phys_state = IB_PORT_PHYS_STATE_LINK_UP;
	attr->active_width = IB_WIDTH_4X;
	attr->active_speed = IB_SPEED_SDR;
	attr->active_mtu = IB_MTU_4096;
	attr->gid_tbl_len = 1;
	attr->pkey_tbl_len = MOCK_PKEYS;
	attr->max_msg_sz = READ_ONCE(max_message);
	attr->port_cap_flags = be32_to_cpu(mock->port.cap_mask);
	attr->lid = be16_to_cpu(mock->port.lid);
	attr->lmc = mock_lmc(mock);
	attr->sm_lid = be16_to_cpu(mock->port.sm_lid);
	attr->sm_sl = mock->port.neighbormtu_mastersmsl & 0xf;
	return 0;
}

static int modify_port(struct ib_device *device, u32 port, int mask, struct ib_port_modify *change)
{
	struct mock_device *mock = to_mock(device);

	guard(spinlock_irqsave)(mock->lock);
	mock->port.cap_mask |= cpu_to_be32(change->set_port_cap_mask);
	mock->port.cap_mask &= ~cpu_to_be32(change->clr_port_cap_mask);
	return 0;
}

static int get_port_immutable(struct ib_device *device, u32 port, struct ib_port_immutable *fixed)
{
	fixed->gid_tbl_len = 1;
	fixed->pkey_tbl_len = MOCK_PKEYS;
	fixed->core_cap_flags = RDMA_CORE_CAP_PROT_IB;
	if (device->ops.process_mad) {
		fixed->core_cap_flags = RDMA_CORE_PORT_IBA_IB;
		fixed->max_mad_size = IB_MGMT_MAD_SIZE;
	}
	if (to_mock(device)->needs_grh)
		fixed->core_cap_flags |= RDMA_CORE_CAP_IB_GRH_REQUIRED;
	return 0;
}

const struct ib_device_ops mock_port_ops = {
	.query_port = query_port,
	.modify_port = modify_port,
	.query_pkey = query_pkey,
	.query_gid = query_gid,
	.get_port_immutable = get_port_immutable,
};
