/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A provider that leaves the CPU only what an adapter would. It builds page lists and does real DMA
 * mapping, but completes each work request within the post, and moves no data.
 *
 * "null_direct" uses direct DMA, and "null_iommu" is behind the IOMMU. A QP is connected to itself.
 * There are no locks, so a CQ and its QPs are for one CPU at a time, with softirqs disabled.
 */

#ifndef _IBAL_NULL_H
#define _IBAL_NULL_H

#include <rdma/ib_verbs.h>

extern const struct ib_device_ops null_queue_ops;

#endif /* _IBAL_NULL_H */
