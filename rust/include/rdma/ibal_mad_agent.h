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
 * sleep and send. The agent's teardown completes every open send with -ENODEV, and
 * ibal_try_destroy() fails while a send is open.
 *
 * The callbacks run in a shared callback thread, or in the teardown.
 */

struct ibal_mad_agent;

/**
 * struct ibal_mad_peer - the other end of an exchange of MADs
 * @gid: its GID, which RoCE requires, or all zero; IPv4 in the mapped form
 * @lid: its LID, on InfiniBand
 * @qpn: its QP; 1 by default
 * @pkey_index: where the partition key is in the local port's table
 * @source_gid_index: where the source address is in the local port's GID table
 * @service_level: the service level
 * @path_bits: the low bits of the local LID
 */
struct ibal_mad_peer {
	u8 gid[16];
	u32 lid;
	u32 qpn;
	u16 pkey_index;
	u8 source_gid_index;
	u8 service_level;
	u8 path_bits;
};

/**
 * struct ibal_mad_agent_attr - what an agent is made with
 * @port: the port
 * @mgmt_class: the class, from 0x02 to 0x4f
 * @class_version: its version; 1 by default
 * @oui: the vendor's identifier, which the classes from 0x30 on need
 * @methods: bit N % 64 of word N / 64 asks for the requests with method N
 * @max_sends: the most open sends, responses included, up to 1024; 64 by default
 * @max_transfers: the most RMPP requests in reassembly, up to 1024; 8 by default
 * @max_size: the largest element that is reassembled; 2 MiB by default
 * @context: passed to @receive
 * @receive: needed with @methods, and only then. It owns the request, and borrows
 *	the peer. It returns NULL, or gives up an element, which may be the request.
 *	That is sent back with the request's transaction ID and, unless it has a
 *	response's method, the one that answers the request.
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
};

/**
 * struct ibal_mad_send_attr - where an element goes, and who hears of the outcome
 * @to: the peer
 * @timeout_ms: the wait for an ACK or a response; 1000 by default. The time that
 *	a request spends queued behind others does not count.
 * @retries: how often to send again; an RMPP transfer's progress renews them
 * @context: passed to @done
 * @done: called exactly once, perhaps before the send returns. It owns the element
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
 * @key: a handle of the same client, borrowed; received MADs are its elements
 * @attr: the class, methods and limits
 *
 * The agent holds @key, and goes before it. Its methods are free again when
 * ibal_destroy() returns, but only some time after its last ibal_put().
 *
 * Context: Sleeps.
 * Return: A handle, or the ERR_PTR() of -EOPNOTSUPP on a port without MADs,
 * -EADDRINUSE if a method is taken, -ENODEV, -EINVAL, or -ENOMEM, which comes at
 * once if max_transfers of max_size would pass half of the machine's memory.
 */
struct ibal_mad_agent *ibal_mad_agent_create(struct ibal_device *device, struct ibal_pool_key *key,
					     const struct ibal_mad_agent_attr *attr);

/**
 * ibal_mad_agent_send() - send an element, and expect no response
 * @agent: a handle, borrowed
 * @mad: an element of any pool, given up unless this fails
 * @attr: the peer, the patience and the callback
 *
 * The agent fills in the versions, the class and the OUI. It uses RMPP above 256
 * bytes, or if the RMPP header's active flag is set; then it also picks the
 * transaction ID, unless @mad is a response.
 *
 * Context: Sleeps.
 * Return: The send's ID, which is positive; or -EAGAIN at max_sends, -EMSGSIZE if
 * the class has no RMPP, -EALREADY while the same RMPP response is under way,
 * -EBUSY if @mad is with the device, -ENODEV, -ENOMEM, -EINVAL, or the error of
 * resolving the peer.
 */
s64 ibal_mad_agent_send(struct ibal_mad_agent *agent, struct ibal_mad *mad,
			const struct ibal_mad_send_attr *attr);

/**
 * ibal_mad_agent_request() - send an element, and complete with its response
 * @agent: a handle, borrowed
 * @mad: as for ibal_mad_agent_send(); the agent picks its transaction ID
 * @attr: as for ibal_mad_agent_send()
 *
 * Context: Sleeps.
 * Return: As for ibal_mad_agent_send(), or -EAFNOSUPPORT for an IPv4 peer.
 */
s64 ibal_mad_agent_request(struct ibal_mad_agent *agent, struct ibal_mad *mad,
			   const struct ibal_mad_send_attr *attr);

/**
 * ibal_mad_agent_cancel() - have a send complete with -ECANCELED
 * @agent: a handle, borrowed
 * @id: the send's ID
 *
 * Context: Sleeps, but does not wait for the callback.
 * Return: 0, -ENOENT if the outcome is settled already, -ENODEV or -EINVAL.
 */
int ibal_mad_agent_cancel(struct ibal_mad_agent *agent, s64 id);

/**
 * ibal_mad_agent_delay() - make a send's present wait longer
 * @agent: a handle, borrowed
 * @id: the send's ID
 * @extra_ms: by how much
 *
 * In the SA and CM classes, where ib_mad times requests, the longer wait starts
 * afresh.
 *
 * Context: Sleeps.
 * Return: As for ibal_mad_agent_cancel().
 */
int ibal_mad_agent_delay(struct ibal_mad_agent *agent, s64 id, u32 extra_ms);

#endif /* _RDMA_IBAL_MAD_AGENT_H */
