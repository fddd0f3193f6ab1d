/* SPDX-License-Identifier: GPL-2.0 */

bool ibal_helper_rdma_cap_ib_mad(const struct ib_device *device, u32 port)
{
	return rdma_cap_ib_mad(device, port);
}

void ibal_helper_rdma_ah_set_path_bits(struct rdma_ah_attr *attr, u8 path_bits)
{
	rdma_ah_set_path_bits(attr, path_bits);
}
