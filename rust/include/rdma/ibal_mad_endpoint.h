/* SPDX-License-Identifier: GPL-2.0 */
/* Zero-copy transport of MAD elements over a UD QP. */

#ifndef _RDMA_IBAL_MAD_ENDPOINT_H
#define _RDMA_IBAL_MAD_ENDPOINT_H

#include <rdma/ibal_mad.h>

struct ibal_address;
struct ibal_mad_endpoint;

/**
 * ibal_address_create() - make an address handle for the endpoints of a domain
 * @domain: a handle, borrowed
 * @attr: the destination, copied. On RoCE, ibal resolves its MAC address.
 *
 * An address cannot be destroyed by itself; it goes with its last handle and
 * send, or with the domain.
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
 * @send_depth: how many sends may be outstanding; default 32
 * @recv_depth: how many elements are kept posted; default 32. A pool's
 *	endpoints post fewer if they would leave it none for sending.
 * @receive: required. It is given each MAD of 256 bytes and base version 1, one
 *	at a time, and must put it in the end. It may sleep. The handle is borrowed.
 *	It runs on a workqueue of the client's.
 * @context: passed to @receive
 */
struct ibal_mad_endpoint_attr {
	u32 port;
	u32 qkey;
	u32 send_depth;
	u32 recv_depth;
	void (*receive)(void *context, struct ibal_mad_endpoint *endpoint, struct ibal_mad *mad);
	void *context;
};

/**
 * ibal_mad_endpoint_open() - send and receive a key's elements on a new UD QP
 * @key: a handle, borrowed; the endpoint holds the key
 * @attr: the attributes, copied
 *
 * The endpoint keeps its receive queue filled from the pool, and goes on by
 * itself after the pool ran dry. It is torn down if its QP fails.
 *
 * Context: Sleeps.
 * Return: A handle, or the ERR_PTR() of -EINVAL, -ENODEV, -ENOMEM, or -EOPNOTSUPP on iWARP.
 */
struct ibal_mad_endpoint *ibal_mad_endpoint_open(struct ibal_pool_key *key,
						 const struct ibal_mad_endpoint_attr *attr);

/**
 * ibal_mad_endpoint_qpn() - tell the QP number that peers send to
 * @endpoint: a handle, borrowed
 *
 * Context: Any context.
 * Return: The number, or -EINVAL.
 */
int ibal_mad_endpoint_qpn(struct ibal_mad_endpoint *endpoint);

/**
 * ibal_mad_endpoint_sender() - make the address that leads back to a MAD's sender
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
 *	&ibal_mad_info.remote_qkey set. On success it is the endpoint's.
 * @address: a handle in the key's domain, borrowed
 * @done: is given @mad back exactly once, with &ibal_mad_info.status set, and
 *	may sleep. With NULL, ibal puts @mad. It runs on a workqueue of the
 *	client's, or in the teardown.
 *
 * Context: Any context.
 * Return: 0; or, with @mad still the caller's, -EAGAIN while the queue is full,
 * -EMSGSIZE above 256 bytes, -EBUSY if @mad is with the device, -ENODEV, or
 * -EINVAL, which a remote_qpn of 0 gives too.
 */
int ibal_mad_endpoint_send(struct ibal_mad_endpoint *endpoint, struct ibal_mad *mad,
			   struct ibal_address *address, void (*done)(struct ibal_mad *mad));

#endif /* _RDMA_IBAL_MAD_ENDPOINT_H */
