/* SPDX-License-Identifier: GPL-2.0 */
/* InfiniBand management: a port's addresses and partitions, and the subnet administrator (SA). */

#ifndef _RDMA_IBAL_SA_H
#define _RDMA_IBAL_SA_H

#include <rdma/ib_sa.h>
#include <rdma/ib_smi.h>
#include <rdma/ibal_mad_agent.h>

/**
 * DOC: The subnet administrator
 *
 * Make an agent of %IB_MGMT_CLASS_SUBN_ADM and %IB_SA_CLASS_VERSION, and send its
 * requests to ibal_sa_peer(). An element's data is then the kernel's
 * &struct ib_sa_mad, whose ``data`` holds the record to match. A response is read
 * with ibal_sa_table().
 */

/**
 * ibal_device_query_port() - read a port's state, its LID, and its subnet manager's
 * @device: a handle, borrowed
 * @port: the port
 * @attr: filled in as by ib_query_port(), which is not safe once the device has gone
 *
 * Context: Sleeps.
 * Return: 0, -EINVAL, -ENODEV, or the driver's error.
 */
int ibal_device_query_port(struct ibal_device *device, u32 port, struct ib_port_attr *attr);

/**
 * ibal_device_find_pkey() - find a partition in a port's P_Key table
 * @device: a handle, borrowed
 * @port: the port
 * @pkey: the partition. The top bit is ignored, and a full membership is preferred.
 *
 * Context: Any context.
 * Return: The index, -ENOENT if the port is no member, -EINVAL or -ENODEV.
 */
int ibal_device_find_pkey(struct ibal_device *device, u32 port, u16 pkey);

/**
 * ibal_sa_peer() - address a port's SA, in the default partition
 * @device: a handle, borrowed
 * @port: the port
 * @peer: filled in. It stays right when the subnet manager moves, and so do the
 *	retries of an open request.
 *
 * Context: Sleeps.
 * Return: 0, -EOPNOTSUPP on Ethernet, -ENETDOWN until a subnet manager has activated
 * the port, -ENOENT if the port is not in that partition, -EINVAL or -ENODEV.
 */
int ibal_sa_peer(struct ibal_device *device, u32 port, struct ibal_mad_peer *peer);

/**
 * ibal_sa_table() - find the records in a response of the SA
 * @mad: the response, borrowed
 * @attr_id: the attribute that was asked for, such as %IB_SA_ATTR_NODE_REC
 * @size: the size of one record
 * @stride: set to the distance between records. The first is at ``data`` of the
 *	element's &struct ib_sa_mad, and is aligned to 8 bytes.
 *
 * Context: Any context.
 * Return: The number of records, which is 0 for the status "no records"; -EBUSY for
 * the status BUSY, -EREMOTEIO for any other, -EPROTO if the records are shorter than
 * @size, or -EINVAL if @mad is no such response.
 */
int ibal_sa_table(struct ibal_mad *mad, u16 attr_id, size_t size, size_t *stride);

/**
 * struct ibal_sa_node_record - a NodeRecord, as it is on the wire
 * @lid: the port's base LID
 * @reserved: zero
 * @info: the node, and this port of it
 * @description: text that the node chooses, which need not end in a NUL
 */
struct ibal_sa_node_record {
	__be16 lid;
	__be16 reserved;
	struct ib_node_info info;
	u8 description[64];
};

/**
 * ibal_sa_path_peer() - address QP1 at the end of a path, in its partition
 * @device: a handle, borrowed
 * @port: the port at which the path starts
 * @record: the 64 bytes of a PathRecord. ib_sa_unpack_path() gives its other fields.
 * @peer: filled in, with a GID only if the path leaves the subnet or the port needs one
 *
 * Context: Sleeps.
 * Return: 0, -EADDRNOTAVAIL if the path starts at another port, -ENOENT if the port is
 * not in its partition, -EINVAL or -ENODEV.
 */
int ibal_sa_path_peer(struct ibal_device *device, u32 port, const void *record,
		      struct ibal_mad_peer *peer);

#endif /* _RDMA_IBAL_SA_H */
