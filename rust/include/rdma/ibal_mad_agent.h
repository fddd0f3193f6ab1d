/* SPDX-License-Identifier: GPL-2.0 */
/* Agents on QP1: sends, requests and responses, with retries and RMPP. */

#ifndef _RDMA_IBAL_MAD_AGENT_H
#define _RDMA_IBAL_MAD_AGENT_H

#include <rdma/ibal_mad.h>

/**
 * DOC: Agents
 *
 * An agent sends and receives the MADs of one management class on QP1 of a port.
 * Its callbacks run one at a time, so one must not wait for another. They may
 * sleep and send. The agent's teardown completes every outstanding send with
 * -ENODEV, and ibal_try_destroy() fails while a send is outstanding.
 *
 * The callbacks run in a shared callback thread, or in the teardown.
 */

struct ibal_mad_agent;

/**
 * struct ibal_mad_peer - the remote end of a MAD exchange
 * @gid: its GID, which RoCE requires, or all zero; IPv4 in the mapped form
 * @lid: its LID, on InfiniBand
 * @qpn: its QP number; 1 by default
 * @pkey_index: the index in the local port's P_Key table
 * @source_gid_index: the index of the source address in the local port's GID table
 * @service_level: the service level
 * @path_bits: the low bits of the local LID
 * @traffic_class: the traffic class; it travels in the GRH, and so only with a @gid
 * @rate: the static rate, an &enum ib_rate; the port's own by default
 * @follows_sm: set by ibal_sa_peer(): each attempt to send takes the other fields
 *	from the port anew
 * @flow_label: the 20-bit flow label, likewise only with a @gid
 */
struct ibal_mad_peer {
	u8 gid[16];
	u32 lid;
	u32 qpn;
	u16 pkey_index;
	u8 source_gid_index;
	u8 service_level;
	u8 path_bits;
	u8 traffic_class;
	u8 rate;
	bool follows_sm;
	u32 flow_label;
};

/**
 * struct ibal_mad_agent_attr - the attributes of an agent
 * @port: the local port
 * @mgmt_class: the management class, from 0x02 to 0x4f
 * @class_version: its version; 1 by default
 * @oui: the vendor's identifier, which the classes from 0x30 to 0x4f need
 * @methods: bit N % 64 of word N / 64 selects the requests with method N
 * @max_sends: the limit on outstanding sends, responses included, up to 1024; 64
 *	by default
 * @max_transfers: the limit on RMPP requests in reassembly, up to 1024; 8 by
 *	default
 * @max_size: the largest element that is reassembled; 2 MiB by default
 * @context: passed to @receive
 * @receive: the request handler, required with @methods and not allowed without. It
 *	owns the request, and borrows the peer. It returns NULL, or an element that
 *	it gives up, which may be the request. That element is sent back with the
 *	request's transaction ID. Unless it already has a response method, it gets
 *	the one that answers the request.
 * @pkey: confines the agent to that partition: it sends there, whatever a peer's
 *	pkey_index, and drops the MADs of any other. While the port is no member,
 *	creation and sends fail with -ENOENT. By default it is in all of the port's.
 */
struct ibal_mad_agent_attr {
	u32 port;
	u8 mgmt_class;
	u8 class_version;
	u32 oui;
	u64 methods[2];
	u32 max_sends;
	u32 max_transfers;
	u32 max_size;
	void *context;
	struct ibal_mad *(*receive)(void *context, struct ibal_mad *request,
				    const struct ibal_mad_peer *from);
	u16 pkey;
};

/**
 * struct ibal_mad_send_attr - the destination, retries and callback of a send
 * @to: the peer
 * @timeout_ms: how long to wait for an ACK or a response; 1000 by default. The time
 *	that a request spends queued behind others does not count.
 * @retries: how many times to resend; reset when an RMPP transfer makes progress.
 *	A response with the BUSY status also takes one, after a pause of 100 ms that
 *	doubles each time, up to @timeout_ms. When none is left, it is the response.
 * @context: passed to @done
 * @done: called exactly once, possibly before the send returns. It owns the element
 *	that was sent, and the response, which is NULL unless a request succeeded.
 *	The status is 0, -ETIMEDOUT, -ECANCELED, -ECONNABORTED from the peer,
 *	-EPROTO, -EMSGSIZE for a response above the agent's max_size, -ENODEV, or the
 *	error of posting. Without @done, both elements are put.
 */
struct ibal_mad_send_attr {
	struct ibal_mad_peer to;
	u32 timeout_ms;
	u32 retries;
	void *context;
	void (*done)(void *context, int status, struct ibal_mad *mad, struct ibal_mad *response);
};

/**
 * ibal_mad_agent_create() - register an agent
 * @device: a handle, borrowed
 * @key: a handle of the same client, borrowed; MADs are received into its elements
 * @attr: the class, methods and limits
 *
 * The agent holds @key, and is torn down before it. Its methods can be registered
 * again as soon as ibal_destroy() returns. After the last ibal_put(), they stay
 * taken until the teardown has run in the background.
 *
 * Context: Sleeps.
 * Return: A handle, or the ERR_PTR() of -EOPNOTSUPP on a port without MADs,
 * -EADDRINUSE if a method is taken, -ENODEV, -EINVAL, or -ENOMEM. It fails with
 * -ENOMEM at once if max_transfers times max_size exceeds half of the machine's
 * memory.
 */
struct ibal_mad_agent *ibal_mad_agent_create(struct ibal_device *device, struct ibal_pool_key *key,
					     const struct ibal_mad_agent_attr *attr);

/**
 * ibal_mad_agent_send() - send an element, and expect no response
 * @agent: a handle, borrowed
 * @mad: an element of any pool; on success the agent owns it
 * @attr: the peer, the timeout and retries, and the callback
 *
 * The agent fills in the versions, the class and the OUI. It uses RMPP above 256
 * bytes, or if the RMPP header's active flag is set; then it also picks the
 * transaction ID, unless @mad is a response.
 *
 * Context: Sleeps.
 * Return: The send's ID, which is positive; or -EAGAIN at max_sends, -EMSGSIZE if
 * the class has no RMPP, -EALREADY while the same RMPP response is being sent,
 * -EBUSY if @mad is with the device, -ENODEV, -ENOMEM, -EINVAL, or the error of
 * resolving the peer.
 */
s64 ibal_mad_agent_send(struct ibal_mad_agent *agent, struct ibal_mad *mad,
			const struct ibal_mad_send_attr *attr);

/**
 * ibal_mad_agent_request() - send a request, and complete it with its response
 * @agent: a handle, borrowed
 * @mad: as for ibal_mad_agent_send(); the agent picks its transaction ID
 * @attr: as for ibal_mad_agent_send()
 *
 * Context: Sleeps.
 * Return: As for ibal_mad_agent_send(), -EAFNOSUPPORT for an IPv4 peer, or
 * -EOPNOTSUPP if the driver cannot query its address: ib_mad would drop the response.
 */
s64 ibal_mad_agent_request(struct ibal_mad_agent *agent, struct ibal_mad *mad,
			   const struct ibal_mad_send_attr *attr);

/**
 * ibal_mad_agent_cancel() - make a send complete with -ECANCELED
 * @agent: a handle, borrowed
 * @id: the send's ID
 *
 * Context: Sleeps, but does not wait for the callback.
 * Return: 0, -ENOENT if the send already has its result, -ENODEV or -EINVAL.
 */
int ibal_mad_agent_cancel(struct ibal_mad_agent *agent, s64 id);

/**
 * ibal_mad_agent_delay() - extend a send's current wait
 * @agent: a handle, borrowed
 * @id: the send's ID
 * @extra_ms: the time to add
 *
 * In the SA and CM classes, where ib_mad times requests, the extended wait starts
 * again.
 *
 * Context: Sleeps.
 * Return: As for ibal_mad_agent_cancel().
 */
int ibal_mad_agent_delay(struct ibal_mad_agent *agent, s64 id, u32 extra_ms);

#endif /* _RDMA_IBAL_MAD_AGENT_H */
