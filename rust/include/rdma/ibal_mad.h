/* SPDX-License-Identifier: GPL-2.0 */
/* Pools of management datagram (MAD) buffers, and their registration with a PD. */

#ifndef _RDMA_IBAL_MAD_H
#define _RDMA_IBAL_MAD_H

#include <rdma/ibal_core.h>

/**
 * DOC: Elements
 *
 * An element, &struct ibal_mad, is a buffer for one MAD and its GRH. It comes from
 * a pool through a pool key, and is DMA-mapped for that key's device.
 *
 * An element is not a reference-counted handle. It has one owner, who serialises
 * the calls on it and returns it with ibal_mad_put(). It holds its key. If the key
 * is destroyed, the element can still be read, written and put.
 *
 * The MAD's headers are those of <rdma/ib_mad.h>: &struct ib_mad_hdr,
 * &struct ib_rmpp_mad and &struct ib_vendor_mad.
 */

struct ibal_mad_pool;
struct ibal_pool_key;
struct ibal_mad;

/* The largest size of an element: 16 MiB. */
#define IBAL_MAD_MAX_SIZE 0x1000000

/**
 * struct ibal_mad_pool_attr - the size of a MAD pool, in elements
 * @min: allocated up front, and kept from the shrinker; 0 by default
 * @max: the limit on allocated elements; by default 4096, or @min if that is
 *	greater. It is capped at 2^24.
 * @grow: added when the pool runs empty; 16 by default
 */
struct ibal_mad_pool_attr {
	u32 min;
	u32 max;
	u32 grow;
};

/**
 * ibal_mad_pool_create() - create a MAD pool, which is independent of any device
 * @client: a handle, borrowed
 * @attr: the attributes, copied; NULL selects every default
 *
 * ibal_try_destroy() fails while the pool has keys or elements are out.
 * ibal_destroy() destroys its keys.
 *
 * Context: Sleeps.
 * Return: A handle, or the ERR_PTR() of -EINVAL if min is above max or
 * 2^24, of -ENODEV, or of -ENOMEM. It fails with -ENOMEM at once if min or grow
 * would take half of the available memory.
 */
struct ibal_mad_pool *ibal_mad_pool_create(struct ibal_client *client,
					   const struct ibal_mad_pool_attr *attr);

/**
 * ibal_mad_pool_allocated() - count a pool's elements, free or out
 * @pool: a handle, borrowed
 *
 * Context: Any context.
 * Return: The count, or -EINVAL.
 */
int ibal_mad_pool_allocated(struct ibal_mad_pool *pool);

/**
 * ibal_pool_key_create() - register a MAD pool with a domain
 * @pool: a handle, borrowed
 * @domain: a handle of the same client, borrowed
 *
 * The key holds @pool and @domain, and is torn down before either.
 * ibal_try_destroy() fails while any of its elements are out, and ibal_destroy()
 * unmaps those. The teardown stops the queues lent in @domain only if an element
 * is with the device: that is, after ibal_mad_send_sge() or ibal_mad_recv_sge(),
 * and before ibal_mad_complete() or ibal_mad_put().
 *
 * Context: Sleeps.
 * Return: A handle, or the ERR_PTR() of -ENODEV, -ENOMEM or -EINVAL.
 */
struct ibal_pool_key *ibal_pool_key_create(struct ibal_mad_pool *pool, struct ibal_domain *domain);

/**
 * ibal_pool_key_outstanding() - count a key's elements that are out
 * @key: a handle, borrowed
 *
 * Context: Any context.
 * Return: The count, which is 0 once the key is destroyed, or -EINVAL.
 */
int ibal_pool_key_outstanding(struct ibal_pool_key *key);

/**
 * ibal_mad_get() - get an element without waiting
 * @key: a handle, borrowed
 *
 * Context: Any context.
 * Return: An element of 256 bytes, whose MAD, GRH and info are zeroed; or the
 * ERR_PTR() of -EAGAIN if the pool is empty and cannot grow now, -ENOMEM if the
 * element cannot be mapped, -ENODEV or -EINVAL.
 */
struct ibal_mad *ibal_mad_get(struct ibal_pool_key *key);

/**
 * ibal_mad_get_wait() - get an element, and wait for one if the pool is empty
 * @key: a handle, borrowed
 * @timeout_ms: the timeout, or 0 for none
 *
 * Context: Sleeps. Waiters are served in order.
 * Return: As for ibal_mad_get(), with -ETIMEDOUT, or -EINTR on a fatal signal, in
 * place of -EAGAIN.
 */
struct ibal_mad *ibal_mad_get_wait(struct ibal_pool_key *key, unsigned int timeout_ms);

/**
 * ibal_mad_put() - return an element, and those chained behind it, to their pools
 * @mad: the first of its chain; NULL and an ERR_PTR() are ignored
 *
 * No outstanding work request may refer to any of them.
 *
 * Context: Any context.
 */
void ibal_mad_put(struct ibal_mad *mad);

/**
 * ibal_mad_data() - get a pointer to an element's MAD
 * @mad: an element
 *
 * Context: Any context.
 * Return: Its bytes, aligned to 8 and valid until a resize or a put; NULL if
 * @mad is not an element.
 */
void *ibal_mad_data(struct ibal_mad *mad);

/**
 * ibal_mad_grh() - get a pointer to the GRH of an element's last receive
 * @mad: an element
 *
 * Context: Any context.
 * Return: 40 bytes, laid out as a &union rdma_network_hdr; NULL if @mad is not an
 * element.
 */
const void *ibal_mad_grh(struct ibal_mad *mad);

/**
 * ibal_mad_size() - get the size of an element's MAD
 * @mad: an element
 *
 * Context: Any context.
 * Return: The size in bytes; 0 if @mad is not an element.
 */
size_t ibal_mad_size(struct ibal_mad *mad);

/**
 * ibal_mad_resize() - change the size of an element's MAD
 * @mad: an element
 * @size: from 1 to %IBAL_MAD_MAX_SIZE
 *
 * Bytes up to the smaller size are kept, and any others are zero.
 *
 * Context: Sleeps if @size is above 256.
 * Return: 0, -EINVAL, -EMSGSIZE, -ENOMEM, or -EBUSY while the element is with the
 * device. After an error the element is unchanged.
 */
int ibal_mad_resize(struct ibal_mad *mad, size_t size);

/**
 * struct ibal_mad_info - the addressing and status of a send or receive
 * @context: for the owner's use; ibal never reads it
 * @status: the status of the last send or receive: 0, or a negative errno
 * @remote_qpn: the QP to send to, or that sent it
 * @remote_qkey: the Q_Key to send with
 * @remote_lid: the LID to send to, or that sent it
 * @received: the length of the last receive in bytes, without the GRH
 * @pkey_index: the P_Key index
 * @service_level: the service level
 * @path_bits: the low bits of the local LID
 * @has_grh: whether the last receive filled in the GRH
 *
 * Later releases may add members at the end.
 */
struct ibal_mad_info {
	void *context;
	int status;
	u32 remote_qpn;
	u32 remote_qkey;
	u32 remote_lid;
	u16 received;
	u16 pkey_index;
	u8 service_level;
	u8 path_bits;
	bool has_grh;
};

/**
 * ibal_mad_info_of() - get an element's addressing, status and context
 * @mad: an element
 *
 * Context: Any context.
 * Return: The structure, which may be read and written until the put; NULL if @mad
 * is not an element.
 */
struct ibal_mad_info *ibal_mad_info_of(struct ibal_mad *mad);

/**
 * ibal_mad_send_sge() - give an element to the device for a send
 * @mad: an element, filled in
 * @sge: receives the address, length (256) and lkey of the MAD
 *
 * Post @sge only on a queue that is lent in the key's domain, and do not access the
 * element's bytes until ibal_mad_complete().
 *
 * Context: Any context.
 * Return: 0, -ENODEV once the key's teardown has begun, -EMSGSIZE if the element is
 * larger than 256 bytes, or -EINVAL.
 */
int ibal_mad_send_sge(struct ibal_mad *mad, struct ib_sge *sge);

/**
 * ibal_mad_recv_sge() - give an element to the device for a receive
 * @mad: an element
 * @sge: receives the address, length (296) and lkey of the GRH and the MAD
 *
 * The rules of ibal_mad_send_sge() apply.
 *
 * Context: Any context.
 * Return: As for ibal_mad_send_sge().
 */
int ibal_mad_recv_sge(struct ibal_mad *mad, struct ib_sge *sge);

/**
 * ibal_mad_complete() - take an element back from the device
 * @mad: an element whose work request has completed, or was never posted
 * @wc: its completion, to be recorded in its &struct ibal_mad_info, or NULL
 *
 * This is not needed before ibal_mad_put().
 *
 * Context: Any context.
 * Return: 0; the errno for a failed @wc, which is -ECANCELED for a flush; or -EINVAL.
 */
int ibal_mad_complete(struct ibal_mad *mad, const struct ib_wc *wc);

/**
 * ibal_mad_chain() - chain one element behind another
 * @mad: the last of its chain
 * @next: the first of another chain, of any pool; on success @mad owns it
 *
 * Context: Any context.
 * Return: 0, -EBUSY if @mad is not the last of its chain or @next not the first,
 * -ELOOP if they are in the same chain, or -EINVAL.
 */
int ibal_mad_chain(struct ibal_mad *mad, struct ibal_mad *next);

/**
 * ibal_mad_next() - get the element that is chained behind another
 * @mad: an element
 *
 * Context: Any context.
 * Return: That element, which stays in the chain, or NULL.
 */
struct ibal_mad *ibal_mad_next(struct ibal_mad *mad);

/**
 * ibal_mad_unchain() - split a chain after an element
 * @mad: an element
 *
 * Context: Any context.
 * Return: The rest of the chain, which the caller then owns, or NULL.
 */
struct ibal_mad *ibal_mad_unchain(struct ibal_mad *mad);

#endif /* _RDMA_IBAL_MAD_H */
