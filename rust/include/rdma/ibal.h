/* SPDX-License-Identifier: GPL-2.0 */
/* ibal, the RDMA access layer for in-kernel protocols: includes the whole C API. */

#ifndef _RDMA_IBAL_H
#define _RDMA_IBAL_H

#include <rdma/ibal_cache.h>
#include <rdma/ibal_conn.h>
#include <rdma/ibal_core.h>
#include <rdma/ibal_fast_reg.h>
#include <rdma/ibal_fmr.h>
#include <rdma/ibal_mad.h>
#include <rdma/ibal_mad_agent.h>
#include <rdma/ibal_mad_endpoint.h>
#include <rdma/ibal_mr.h>
#include <rdma/ibal_region.h>
#include <rdma/ibal_sa.h>

#endif /* _RDMA_IBAL_H */
