// SPDX-License-Identifier: GPL-2.0
/* The drivers that the mock can pass for. The other files have what each does differently. */

#include <linux/moduleparam.h>

#include "internal.h"

#define USUAL_SIZES	(PAGE_SIZE | MOCK_LARGE_PAGE)

static const struct personality {
	const char *name;
	enum rdma_driver_id driver;
	u64 page_sizes;
	bool needs_grh;
	u32 granule;
} personalities[] = {
	/* ibal has no quirk for irdma that would show here, and trusts its page sizes. */
	{ "plain", RDMA_DRIVER_IRDMA, USUAL_SIZES },
	{ "grh", RDMA_DRIVER_IRDMA, USUAL_SIZES, .needs_grh = true },
	{ "small_pages", RDMA_DRIVER_IRDMA, MOCK_SMALL_PAGE | MOCK_LARGE_PAGE },
	{ "small_granule", RDMA_DRIVER_IRDMA, MOCK_SMALL_PAGE | USUAL_SIZES,
	  .granule = MOCK_SMALL_PAGE },
	{ "unknown", RDMA_DRIVER_UNKNOWN, USUAL_SIZES },
	{ "bnxt_re", RDMA_DRIVER_BNXT_RE, USUAL_SIZES },
	{ "cxgb4", RDMA_DRIVER_CXGB4, USUAL_SIZES },
	{ "erdma", RDMA_DRIVER_ERDMA, USUAL_SIZES },
	{ "hfi1", RDMA_DRIVER_HFI1, USUAL_SIZES },
	{ "hns", RDMA_DRIVER_HNS, USUAL_SIZES },
	{ "mlx5", RDMA_DRIVER_MLX5, USUAL_SIZES },
	{ "ocrdma", RDMA_DRIVER_OCRDMA, USUAL_SIZES },
	{ "qedr", RDMA_DRIVER_QEDR, USUAL_SIZES },
	{ "rxe", RDMA_DRIVER_RXE, MOCK_SMALL_PAGE | USUAL_SIZES },
};

static char *personality = "plain";
module_param(personality, charp, 0444);

int mock_impersonate(struct mock_device *mock, const char *name)
{
	const struct personality *it = personalities;
	u32 *caps;

	while (!sysfs_streq(it->name, name ?: personality)) {
		if (++it == personalities + ARRAY_SIZE(personalities))
			return -EINVAL;
	}
	if (!mock)
		return 0;
	mock->granule = it->granule;
	mock->ib.ops.driver_id = it->driver;
	mock->ib.ops.query_ah = it->driver == RDMA_DRIVER_QEDR ? NULL : mock_datagram_ops.query_ah;
	mock->page_sizes = it->page_sizes;
	mock->needs_grh = it->needs_grh;
	if (!mock->ib.port_data)
		return 0;
	/* The core has copied these as it registered the device. */
	mock->ib.attrs.page_size_cap = it->page_sizes;
	caps = &mock->ib.port_data[1].immutable.core_cap_flags;
	*caps &= ~RDMA_CORE_CAP_IB_GRH_REQUIRED;
	*caps |= it->needs_grh ? RDMA_CORE_CAP_IB_GRH_REQUIRED : 0;
	return 0;
}
