/* SPDX-License-Identifier: GPL-2.0 */
/* Zero-copy transport of MAD elements over a UD QP. */

#ifndef _RDMA_IBAL_MAD_ENDPOINT_H
#define _RDMA_IBAL_MAD_ENDPOINT_H

#include <rdma/ibal_mad.h>

struct ibal_address;
struct ibal_mad_endpoint;

/**
 * ibal_address_create() - create an address handle for the endpoints of a domain
 * @domain: a handle, borrowed
 * @attr: the destination, copied. On RoCE, ibal resolves its MAC address.
 *
 * An address cannot be destroyed directly. It is torn down when its last handle has
 * been put and its last send has completed, or with the domain.
 *
 * Context: Sleeps.
 * Return: A handle, or the ERR_PTR() of -EINVAL, -ENODEV, -ENOMEM or the device's error.
 */
struct ibal_address *ibal_address_create(struct ibal_domain *domain,
					 const struct rdma_ah_attr *attr);

/**
 * struct ibal_mad_endpoint_attr - the attributes of an endpoint
 * @port: required; the local port
 * @qkey: the Q_Key that senders must use
 * @send_depth: how many sends may be outstanding; 32 by default
 * @recv_depth: how many receives are kept posted; 32 by default. A pool's
 *	endpoints post fewer if they would leave it no element for sending.
 * @receive: required. It is called for each MAD of 256 bytes and base version 1,
 *	one at a time. It owns the element, and borrows the endpoint's handle. It
 *	runs on one of the client's workqueues, and may sleep.
 * @context: passed to @receive
 * @pkey: the partition; by default that of the port's first P_Key. The endpoint
 *	is torn down if the subnet manager takes that entry of the P_Key table away.
 */
struct ibal_mad_endpoint_attr {
	u32 port;
	u32 qkey;
	u32 send_depth;
	u32 recv_depth;
	void (*receive)(void *context, struct ibal_mad_endpoint *endpoint, struct ibal_mad *mad);
	void *context;
	u16 pkey;
};

/**
 * ibal_mad_endpoint_open() - send and receive a key's elements on a new UD QP
 * @key: a handle, borrowed; the endpoint holds the key
 * @attr: the attributes, copied
 *
 * The endpoint keeps its receive queue filled from the pool, and resumes by
 * itself after the pool was empty. It is torn down if its QP fails.
 *
 * Context: Sleeps.
 * Return: A handle, or the ERR_PTR() of -EINVAL, -ENODEV, -ENOMEM, -ENOENT for a
 * partition that the port is not in, or -EOPNOTSUPP on iWARP.
 */
struct ibal_mad_endpoint *ibal_mad_endpoint_open(struct ibal_pool_key *key,
						 const struct ibal_mad_endpoint_attr *attr);

/**
 * ibal_mad_endpoint_qpn() - get the QP number that peers send to
 * @endpoint: a handle, borrowed
 *
 * Context: Any context.
 * Return: The number, or -EINVAL.
 */
int ibal_mad_endpoint_qpn(struct ibal_mad_endpoint *endpoint);

/**
 * ibal_mad_endpoint_sender() - create an address handle for a MAD's sender
 * @endpoint: a handle, borrowed
 * @mad: an element that @endpoint received, borrowed
 *
 * Context: Sleeps.
 * Return: As for ibal_address_create().
 */
struct ibal_address *ibal_mad_endpoint_sender(struct ibal_mad_endpoint *endpoint,
					      struct ibal_mad *mad);

/**
 * ibal_mad_endpoint_send() - send an element
 * @endpoint: a handle, borrowed
 * @mad: an element of the endpoint's key, with &ibal_mad_info.remote_qpn and
 *	&ibal_mad_info.remote_qkey set. On success the endpoint owns it.
 * @address: a handle in the key's domain, borrowed
 * @done: called exactly once, and owns @mad, whose &ibal_mad_info.status is set. It
 *	runs on one of the client's workqueues or in the teardown, and may sleep.
 *	If it is NULL, ibal puts @mad.
 *
 * Context: Any context.
 * Return: 0, -EAGAIN while the send queue is full, -EMSGSIZE above 256 bytes,
 * -EBUSY if @mad is with the device, -ENODEV, or -EINVAL, also for a remote_qpn of
 * 0. After an error the caller still owns @mad.
 */
int ibal_mad_endpoint_send(struct ibal_mad_endpoint *endpoint, struct ibal_mad *mad,
			   struct ibal_address *address, void (*done)(struct ibal_mad *mad));

#endif /* _RDMA_IBAL_MAD_ENDPOINT_H */
