// SPDX-License-Identifier: GPL-2.0
/* As much of a subnet-management and a performance agent as OpenSM and its tools need. */

#include "internal.h"

#define UNSUPPORTED		cpu_to_be16(IB_MGMT_MAD_STATUS_UNSUPPORTED_METHOD_ATTRIB)
#define CLIENT_REREGISTER	0x80

/* Sets the fields of a PortInfo that are not the subnet manager's to choose, and the state. */
static void fix_port_info(struct ib_port_info *port, enum ib_port_state state, __be32 cap_mask)
{
	port->cap_mask = cap_mask;
	port->local_port_num = 1;
	port->link_width_enabled = IB_WIDTH_4X;
	port->link_width_supported = IB_WIDTH_4X;
	port->link_width_active = IB_WIDTH_4X;
	port->linkspeed_portstate = IB_SPEED_SDR << 4 | state;
	port->portphysstate_linkdown = IB_PORT_PHYS_STATE_LINK_UP << 4 | IB_PORT_PHYS_STATE_POLLING;
	port->linkspeedactive_enabled = IB_SPEED_SDR << 4 | IB_SPEED_SDR;
	/* One data VL. */
	port->vlcap_inittype = 1 << 4;
	port->inittypereply_mtucap = IB_MTU_4096;
	port->guid_cap = 1;
	port->clientrereg_resv_subnetto &= ~CLIENT_REREGISTER;
}

static void report(struct mock_device *mock, bool happened, enum ib_event_type type)
{
	struct ib_event event = { .device = &mock->ib, .element.port_num = 1, .event = type };

	if (happened)
		ib_dispatch_event(&event);
}

static void set_port_info(struct mock_device *mock, const struct ib_port_info *new)
{
	enum ib_port_state was = mock_port_state(mock);
	enum ib_port_state state = new->linkspeed_portstate & 0xf ?: was;
	struct ib_port_info old = mock->port;

	mock->port = *new;
	/* A link that is taken down comes back at once. */
	fix_port_info(&mock->port, max(state, IB_PORT_INIT), old.cap_mask);
	report(mock, new->gid_prefix != old.gid_prefix, IB_EVENT_GID_CHANGE);
	report(mock, new->lid != old.lid || mock_lmc(mock) != (old.mkeyprot_resv_lmc & 7),
	       IB_EVENT_LID_CHANGE);
	report(mock, new->sm_lid != old.sm_lid, IB_EVENT_SM_CHANGE);
	report(mock, new->clientrereg_resv_subnetto & CLIENT_REREGISTER,
	       IB_EVENT_CLIENT_REREGISTER);
	report(mock, state != was && state == IB_PORT_ACTIVE, IB_EVENT_PORT_ACTIVE);
	report(mock, state != was && was == IB_PORT_ACTIVE, IB_EVENT_PORT_ERR);
}

static __be16 manage_subnet(struct mock_device *mock, const struct ib_smp *request, void *data)
{
	bool set = request->method == IB_MGMT_METHOD_SET;
	__be64 guid = mock->ib.node_guid;

	switch (request->attr_id) {
	case IB_SMP_ATTR_NODE_DESC:
		memcpy(data, mock->ib.node_desc, IB_SMP_DATA_SIZE);
		return 0;
	case IB_SMP_ATTR_NODE_INFO:
		*(struct ib_node_info *)data = (struct ib_node_info){
			.base_version = 1, .class_version = 1, .node_type = RDMA_NODE_IB_CA,
			.num_ports = 1, .sys_guid = guid, .port_guid = guid, .node_guid = guid,
			.partition_cap = cpu_to_be16(MOCK_PKEYS), .local_port_num = 1,
		};
		return 0;
	case IB_SMP_ATTR_GUID_INFO:
		*(__be64 *)data = guid;
		return 0;
	case IB_SMP_ATTR_PORT_INFO:
		if (set)
			set_port_info(mock, (const void *)request->data);
		*(struct ib_port_info *)data = mock->port;
		return 0;
	case IB_SMP_ATTR_PKEY_TABLE:
		for (int i = 0; i < MOCK_PKEYS; i++) {
			if (set)
				mock->pkeys[i] = be16_to_cpu(((const __be16 *)request->data)[i]);
			((__be16 *)data)[i] = cpu_to_be16(mock->pkeys[i]);
		}
		report(mock, set, IB_EVENT_PKEY_CHANGE);
		return 0;
	default:
		return UNSUPPORTED;
	}
}

static __be16 manage_performance(struct mock_device *mock, const struct ib_mad_hdr *request,
				 void *data)
{
	if (request->method != IB_MGMT_METHOD_GET)
		return UNSUPPORTED;
	if (request->attr_id == IB_PMA_PORT_COUNTERS)
		*(struct ib_pma_portcounters *)data = mock->counters;
	else if (request->attr_id != IB_PMA_CLASS_PORT_INFO)
		return UNSUPPORTED;
	return 0;
}

static int process_mad(struct ib_device *device, int flags, u32 port, const struct ib_wc *wc,
		       const struct ib_grh *grh, const struct ib_mad *in, struct ib_mad *out,
		       size_t *size, u16 *pkey_index)
{
	const struct ib_mad_hdr *request = &in->mad_hdr;
	bool directed = request->mgmt_class == IB_MGMT_CLASS_SUBN_DIRECTED_ROUTE;
	bool smp = directed || request->mgmt_class == IB_MGMT_CLASS_SUBN_LID_ROUTED;
	/* An SMP and a performance MAD have their data at the same offset. */
	void *data = ((struct ib_smp *)out)->data;

	/* All else is for an agent on the host, and so is the subnet manager's own attribute. */
	if ((request->method != IB_MGMT_METHOD_GET && request->method != IB_MGMT_METHOD_SET) ||
	    (smp ? request->attr_id == IB_SMP_ATTR_SM_INFO :
		   request->mgmt_class != IB_MGMT_CLASS_PERF_MGMT))
		return IB_MAD_RESULT_SUCCESS;

	guard(spinlock_irqsave)(to_mock(device)->lock);
	*out = *in;
	memset(data, 0, IB_SMP_DATA_SIZE);
	out->mad_hdr.method = IB_MGMT_METHOD_GET_RESP;
	out->mad_hdr.status = smp ? manage_subnet(to_mock(device), (const void *)in, data) :
				    manage_performance(to_mock(device), request, data);
	if (directed)
		out->mad_hdr.status |= IB_SMP_DIRECTION;
	return IB_MAD_RESULT_SUCCESS | IB_MAD_RESULT_REPLY;
}

void mock_add_agents(struct mock_device *mock, int number)
{
	/* A locally administered GUID. */
	mock->ib.node_guid = cpu_to_be64(0x02ba150000000010ULL + 0x10 * number);
	snprintf(mock->ib.node_desc, sizeof(mock->ib.node_desc), "mock end %d", number);
	mock->ib.ops.process_mad = process_mad;
	mock->port.gid_prefix = MOCK_PREFIX;
	mock->pkeys[0] = IB_DEFAULT_PKEY_FULL;
	mock->counters.port_select = 1;
	fix_port_info(&mock->port, IB_PORT_INIT,
		      cpu_to_be32(IB_PORT_TRAP_SUP | IB_PORT_CLIENT_REG_SUP));
}
