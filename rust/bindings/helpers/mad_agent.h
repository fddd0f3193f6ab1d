/* SPDX-License-Identifier: GPL-2.0 */

void ibal_helper_rdma_ah_set_path_bits(struct rdma_ah_attr *attr, u8 path_bits)
{
	rdma_ah_set_path_bits(attr, path_bits);
}

u8 ibal_helper_rdma_ah_get_path_bits(const struct rdma_ah_attr *attr)
{
	return rdma_ah_get_path_bits(attr);
}
