/* SPDX-License-Identifier: GPL-2.0 */
/* The request API: ibal registers and invalidates each request's memory on the ULP's own QP. */

#ifndef _RDMA_IBAL_CONN_H
#define _RDMA_IBAL_CONN_H

#include <rdma/ibal_mr.h>

/**
 * DOC: Requests
 *
 * A request exposes memory to the peer from its send until its reply:
 *
 * 1. ibal_io_map() maps memory, and gives the keys for the ULP's message. A request
 *    may have any number of mappings, or none.
 * 2. ibal_io_send() posts the registrations and the message.
 * 3. ibal_io_finish() takes the reply, and invalidates the keys that the peer has not.
 * 4. &ibal_conn_attr.done reports that the memory is the ULP's again.
 *
 * ibal_io_cancel() ends a request at any point, and sleeps. ibal_io_release() does so
 * in any context, before the send or after ibal_conn_stop(). The request is then
 * idle, and can be used again on any connection.
 *
 * Only one caller may use a request at a time, except that ibal_io_finish() may race
 * with any call on it: a peer can reply whenever it likes.
 */

struct ibal_conn;

/**
 * struct ibal_io - ibal's part of a request, embedded in the ULP's
 *
 * All zeroes is an idle request. One that is not idle must not be moved or freed.
 */
struct ibal_io {
	/* private: */
	u64 opaque[8];
};

/**
 * struct ibal_conn_attr - the attributes of a connection; zero selects a default
 * @done: required; called once for each ibal_io_finish() that succeeded. The request
 *	is idle, and no peer can reach its memory. @err is 0, or -ECONNABORTED if the
 *	connection failed first. With -EIO the device has refused to destroy an MR, and
 *	the memory must never be used again.
 *
 *	It runs within ibal_io_finish() or ibal_io_cancel(), or in the handler of
 *	the send CQ. With an error it may also run in a callback thread, or in the
 *	teardown. It must not sleep.
 * @failed: required; called once if the connection ends before ibal_conn_stop(), which
 *	the ULP must then call. It gets the send CQ and the completion that failed.
 *	For any other cause, such as the removal of the device, ibal makes one up with
 *	IB_WC_GENERAL_ERR. It runs in the handler of the send CQ or in the teardown,
 *	and must not sleep.
 * @wake: called when a request that got -EAGAIN is worth trying again: see
 *	ibal_io_map(). It runs in a callback thread that makes progress under memory
 *	pressure, and may sleep.
 * @context: passed to @wake
 * @min_mrs: the number of MRs that the connection keeps even under memory pressure.
 *	On the writeback path, this must be enough for the largest request. The
 *	default is 16, or @max_mrs if that is less.
 * @max_mrs: the limit on the number of MRs. The default is 1,024, or @min_mrs if that
 *	is more.
 * @max_pages: as in &struct ibal_fast_reg_attr
 * @page_size: as in &struct ibal_fast_reg_attr
 * @flags: any of %IBAL_FAST_REG_SG_GAPS and %IBAL_FAST_REG_DMA_MAPPED
 */
struct ibal_conn_attr {
	void (*done)(struct ibal_io *io, int err);
	void (*failed)(struct ib_cq *cq, struct ib_wc *wc);
	void (*wake)(void *context);
	void *context;
	u32 min_mrs;
	u32 max_mrs;
	u32 max_pages;
	u32 page_size;
	u32 flags;
};

/**
 * ibal_conn_open_for() - ibal_conn_open() on behalf of a module
 * @module: the module that contains the callbacks
 * @name: the name of the module's client, as in &struct ibal_client_attr
 * @qp: as for ibal_conn_open()
 * @attr: as for ibal_conn_open()
 *
 * Context: Sleeps.
 * Return: As for ibal_conn_open().
 */
struct ibal_conn *ibal_conn_open_for(struct module *module, const char *name, struct ib_qp *qp,
				     const struct ibal_conn_attr *attr);

/**
 * ibal_conn_open() - let ibal carry requests on a QP
 * @qp: an RC QP on CQs from ib_alloc_cq() or ib_cq_pool_get(), connected or not. The
 *	ULP still owns it, and must keep it until ibal_conn_close().
 * @...: a pointer to a &struct ibal_conn_attr, which is copied
 *
 * The send queue needs two slots for each MR in use, beside the ULP's own. Both queues
 * need one more to be drained. A CQ with IB_POLL_DIRECT is the ULP's to poll.
 *
 * The connection has MRs of its own, and on a QP with IB_QP_CREATE_INTEGRITY_EN as many
 * integrity MRs. It belongs to a client that ibal opens for the calling module, and
 * closes when that is unloaded.
 *
 * Context: Sleeps.
 * Return: A connection, which is not a handle for ibal_put(). Or the ERR_PTR() of
 * -EINVAL, -ENOMEM, -ENODEV, or -EOPNOTSUPP if the device has no fast registration.
 */
#define ibal_conn_open(qp, ...) ibal_conn_open_for(THIS_MODULE, KBUILD_MODNAME, qp, __VA_ARGS__)

/**
 * ibal_conn_stop() - drain the QP, and revoke the keys of all requests
 * @conn: the connection; NULL and an ERR_PTR() are ignored
 *
 * This takes the place of ib_drain_qp(), and may be repeated. Afterwards a callback runs
 * only within a call on a request, and ibal_io_release() works on each one that is not
 * being cancelled.
 *
 * As with ib_drain_qp(), first stop the tasks that poll an IB_POLL_DIRECT CQ. The same
 * goes for any that call ibal_io_finish() outside a completion handler.
 *
 * Context: Sleeps. It waits for the QP's completion handlers, and for the callbacks.
 * Return: 0, -EINVAL, or -EDEADLK if it would wait for its caller. The connection then
 * stops in the background, and the call must be repeated from elsewhere.
 */
int ibal_conn_stop(struct ibal_conn *conn);

/**
 * ibal_conn_close() - stop a connection, and give it up
 * @conn: the connection; NULL and an ERR_PTR() are ignored
 *
 * The ULP may then destroy the QP and its PD. It can still release or cancel requests.
 *
 * Context: As for ibal_conn_stop().
 * Return: As for ibal_conn_stop(). After an error the caller still owns @conn.
 */
int ibal_conn_close(struct ibal_conn *conn);

/**
 * ibal_io_map() - map memory that the peer is to access for a request
 * @conn: the connection
 * @io: a request that has not been sent
 * @attr: the memory, as for ibal_mr_map(). It must have remote access. With
 *	%IBAL_MR_PREFIX, as much is mapped as @max MRs hold. A scatterlist is lent until
 *	@io is idle, as to ib_dma_map_sg(): it must not be changed or mapped again.
 * @descs: receives the address, length and keys of each MR, in the order of the memory
 * @max: the number of elements in @descs
 *
 * After -EAGAIN the connection's MRs are all in use, and more are allocated in the
 * background. Note that the request waits, and then release it. &ibal_conn_attr.wake
 * is called after that release, once enough MRs are free for all its mappings so far.
 *
 * Context: Any context. Sleeps, and allocates, only for user memory.
 * Return: The number of MRs. -EBUSY if @io has been sent. After any other error the
 * earlier mappings remain, and @io must be sent or released: -EAGAIN, -E2BIG if the
 * memory needs more than @max MRs or the request more than the connection's limit,
 * -ENODEV once the connection has ended, or as for ibal_mr_map().
 */
int ibal_io_map(struct ibal_conn *conn, struct ibal_io *io, const struct ibal_mr_map_attr *attr,
		struct ibal_mr_desc *descs, unsigned int max);

/**
 * ibal_io_map_integrity() - like ibal_io_map(), with T10 protection information
 * @conn: a connection on a QP with IB_QP_CREATE_INTEGRITY_EN
 * @io: a request without a mapping. It can have no other.
 * @attr: the memory, as for ibal_mr_map_integrity(). It must have remote access.
 * @desc: receives the address, length and keys
 * @status: must stay valid until @io is idle. It is cleared here, and receives the
 *	result of the device's checks once the key is invalidated. For a key that had
 *	to be revoked it stays clear, so a path error never looks like bad data.
 *
 * Context: Any context.
 * Return: 0, or an error as for ibal_io_map().
 */
int ibal_io_map_integrity(struct ibal_conn *conn, struct ibal_io *io,
			  const struct ibal_mr_integrity_attr *attr, struct ibal_mr_desc *desc,
			  struct ib_mr_status *status);

/**
 * ibal_io_send() - post a request's registrations, and then the ULP's work requests
 * @conn: the connection
 * @io: a request that has not been sent; or NULL for a message that belongs to none
 * @wr: the ULP's chain; or NULL to post only the registrations
 *
 * Up to 16 registrations go with @wr in one doorbell. They are not signalled.
 *
 * If the last of @wr has no &ib_send_wr.wr_cqe, ibal signals it and takes its
 * completion. The request then does not end before that, even if the reply comes first.
 * Otherwise the completion and the signalling are the ULP's.
 *
 * If the device takes only a part of the chain, the request counts as sent, and the
 * connection fails.
 *
 * Context: Any context.
 * Return: 0, after which the reply can end the request at any time. -EBUSY if @io has
 * been sent. After any other error nothing was posted, and @io must be sent again or
 * released: -ENODEV once the connection has ended, -EINVAL, or the device's error.
 */
int ibal_io_send(struct ibal_conn *conn, struct ibal_io *io, struct ib_send_wr *wr);

/**
 * ibal_io_finish() - end a request that the peer has answered
 * @conn: the connection
 * @io: the request
 * @reply: the completion of the receive, only within its handler; or NULL
 *
 * The keys that @reply has not invalidated for certain are invalidated with one
 * doorbell and one completion. If it invalidates a key that is not this request's,
 * the connection fails.
 *
 * Context: Any context.
 * Return: The number of invalidations posted; &ibal_conn_attr.done follows, and may
 * have run already. -EINVAL, with nothing changed, unless @io awaits a reply on @conn.
 */
int ibal_io_finish(struct ibal_conn *conn, struct ibal_io *io, const struct ib_wc *reply);

/**
 * ibal_io_cancel() - end a request in any state, and wait until its memory is safe
 * @io: the request. Its connection may be stopped or closed, even meanwhile.
 *
 * The keys are invalidated, so the connection survives unless the peer still uses them,
 * or the device does not complete the invalidation within 10 seconds. If the request has
 * been finished, &ibal_conn_attr.done is called as usual. It may have begun on another CPU,
 * and then still runs when this returns, so keep the request until it has. If the CQs are
 * polled in a softirq, synchronize_rcu() waits for that call.
 *
 * Context: Sleeps if @io has been sent. Not in a callback or a completion handler of its
 * connection.
 * Return: 0, -EIO as for &ibal_conn_attr.done, or with nothing changed -EDEADLK, -EINVAL,
 * or -EBUSY if another caller is cancelling @io.
 */
int ibal_io_cancel(struct ibal_io *io);

/**
 * ibal_io_release() - end a request without waiting
 * @io: a request that is idle, has not been sent, or whose connection has been stopped
 *
 * Context: Any context.
 * Return: 0, -EIO as for &ibal_conn_attr.done, or with nothing changed -EINVAL, or -EBUSY
 * if the peer can still reach the memory.
 */
int ibal_io_release(struct ibal_io *io);

#endif /* _RDMA_IBAL_CONN_H */
