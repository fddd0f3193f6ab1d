/* SPDX-License-Identifier: GPL-2.0 */
/* The object tree: life cycle, IDs, clients, devices, domains and queues. */

#ifndef _RDMA_IBAL_CORE_H
#define _RDMA_IBAL_CORE_H

#include <linux/module.h>
#include <linux/types.h>
#include <rdma/ib_verbs.h>

/**
 * DOC: Handles
 *
 * A call that makes or finds an object returns a handle or an ERR_PTR(). The
 * caller owns that handle and gives it up with ibal_put(). When an object has no
 * handle left and no other object needs it, it is torn down in the background.
 *
 * An object is also torn down by ibal_destroy(), and with the object above it,
 * its client or its device. Its handles stay valid: calls on them return
 * -ENODEV, and giving things back still works.
 *
 * NULL, an ERR_PTR() or a handle of the wrong type gives -EINVAL. In an
 * attribute structure, zero means the default. "Any context" excludes NMI.
 */

/**
 * DOC: Callback context
 *
 * Each callback says where it runs. A "callback thread" is a kernel thread of
 * ibal's. "Teardown" is the task that destroys the object or removes its device,
 * or else a thread of ibal's.
 *
 * In those threads and on ibal's workqueues a callback may sleep, allocate and
 * flush ordinary work, which delays no other connection or client. A client's own
 * threads and workqueue also run when there is no memory; the shared ones may not.
 */

struct ibal_client;
struct ibal_device;
struct ibal_domain;
struct ibal_queue;

/**
 * enum ibal_type - the type of an object, for ibal_find()
 * @IBAL_TYPE_CLIENT: &struct ibal_client
 * @IBAL_TYPE_DEVICE: &struct ibal_device
 * @IBAL_TYPE_DOMAIN: &struct ibal_domain
 * @IBAL_TYPE_QUEUE: &struct ibal_queue
 * @IBAL_TYPE_MAD_POOL: &struct ibal_mad_pool
 * @IBAL_TYPE_POOL_KEY: &struct ibal_pool_key
 * @IBAL_TYPE_ADDRESS: &struct ibal_address
 * @IBAL_TYPE_MAD_ENDPOINT: &struct ibal_mad_endpoint
 * @IBAL_TYPE_MAD_AGENT: &struct ibal_mad_agent
 * @IBAL_TYPE_FAST_REG_POOL: &struct ibal_fast_reg_pool
 * @IBAL_TYPE_MR_WAITER: &struct ibal_mr_waiter
 * @IBAL_TYPE_FMR: &struct ibal_fmr
 * @IBAL_TYPE_FMR_POOL: &struct ibal_fmr_pool
 * @IBAL_TYPE_REGION: &struct ibal_region
 * @IBAL_TYPE_CACHE: &struct ibal_cache
 * @IBAL_TYPE_CACHE_OWNER: &struct ibal_cache_owner
 */
enum ibal_type {
	IBAL_TYPE_CLIENT = 1,
	IBAL_TYPE_DEVICE = 2,
	IBAL_TYPE_DOMAIN = 3,
	IBAL_TYPE_QUEUE = 4,
	IBAL_TYPE_MAD_POOL = 5,
	IBAL_TYPE_POOL_KEY = 6,
	IBAL_TYPE_ADDRESS = 7,
	IBAL_TYPE_MAD_ENDPOINT = 8,
	IBAL_TYPE_MAD_AGENT = 12,
	IBAL_TYPE_FAST_REG_POOL = 16,
	IBAL_TYPE_MR_WAITER = 17,
	IBAL_TYPE_FMR = 20,
	IBAL_TYPE_FMR_POOL = 21,
	IBAL_TYPE_REGION = 24,
	IBAL_TYPE_CACHE = 25,
	IBAL_TYPE_CACHE_OWNER = 26,
};

/**
 * ibal_get() - take another handle to an object
 * @object: a handle, owned or borrowed
 *
 * Context: Any context.
 * Return: @object, now to be put once more, or ERR_PTR(-EINVAL).
 */
void *ibal_get(void *object);

/**
 * ibal_put() - give a handle up
 * @object: the handle; NULL and an ERR_PTR() are ignored
 *
 * An object that nothing needs any more is torn down in the background.
 * ibal_destroy() waits for that.
 *
 * Context: Any context.
 */
void ibal_put(void *object);

/**
 * ibal_is_live() - tell whether an object still takes new work
 * @object: a handle, borrowed
 *
 * Context: Any context.
 * Return: false once teardown has begun, and for anything that is no handle.
 */
bool ibal_is_live(const void *object);

/**
 * ibal_destroy() - tear an object down, and wait for that
 * @object: a handle, borrowed: the caller still has to put it
 *
 * Also tears down all that is below the object or uses it, and stops the queues
 * that use its memory. Any number of teardowns may race.
 *
 * Context: Sleeps, and waits for the callbacks of all that goes and for the CQs of
 * the QPs that stop. So not under a lock that those take, nor between
 * ibal_queue_enter() and ibal_queue_leave().
 * Return: 0 once the hardware is released; -EDEADLK if it would wait for the
 * caller, and then the teardown goes on in the background; -EINVAL; or -EPERM for a
 * device or an address.
 */
int ibal_destroy(void *object);

/**
 * ibal_try_destroy() - tear an object down unless it is in use
 * @object: a handle, borrowed
 *
 * An object is in use while another is below it or uses it, while a pool has
 * entries out, and while somebody has entered a queue.
 *
 * Context: As for ibal_destroy().
 * Return: As for ibal_destroy(), or -EBUSY. After any error nothing has changed.
 */
int ibal_try_destroy(void *object);

/**
 * ibal_destroy_async() - start ibal_destroy(), without waiting
 * @object: a handle, borrowed
 *
 * The object refuses new work at once. ibal_when_released() reports the end.
 *
 * Context: Any context, the object's own callbacks included.
 * Return: 0, -EINVAL, or -EPERM for a device or an address.
 */
int ibal_destroy_async(void *object);

/**
 * ibal_when_released() - be told when an object's hardware is released
 * @object: a handle, borrowed
 * @done: called once, whatever ends the object. It runs in the teardown, may
 *	sleep, and returns before the object above is released.
 * @context: passed to @done
 *
 * Context: Any context.
 * Return: 0 if @done will be called; otherwise -ENODEV if the hardware is
 * released already, -EALREADY if the object has such a callback, or -EINVAL.
 */
int ibal_when_released(void *object, void (*done)(void *context), void *context);

/**
 * ibal_id() - give an object an ID that ibal_find() knows
 * @object: a handle, borrowed
 * @id: receives the ID, the same on every call
 *
 * The ID is never zero, never names another object, and does not keep this one
 * alive.
 *
 * Context: Sleeps.
 * Return: 0, -ENODEV, -ENOMEM or -EINVAL.
 */
int ibal_id(void *object, u64 *id);

/**
 * ibal_find() - look an object up by its ID
 * @client: the client that the object belongs to, borrowed
 * @type: the type that it must have
 * @id: from ibal_id(), or any value from user space
 *
 * Context: Any context.
 * Return: A new handle; ERR_PTR(-ENOENT) if @id is stale, is another client's or
 * is not of @type; or ERR_PTR(-EINVAL) if @client is no client.
 */
void *ibal_find(struct ibal_client *client, enum ibal_type type, u64 id);

/**
 * enum ibal_event - something that happened to a device
 * @IBAL_EVENT_PORT_UP: the port can carry traffic
 * @IBAL_EVENT_PORT_DOWN: the port cannot carry traffic
 * @IBAL_EVENT_PORT_CHANGED: its addresses, partition keys or subnet manager changed
 * @IBAL_EVENT_FATAL: the device has failed as a whole; the port is 0
 *
 * Later releases may add events.
 */
enum ibal_event {
	IBAL_EVENT_PORT_UP = 1,
	IBAL_EVENT_PORT_DOWN = 2,
	IBAL_EVENT_PORT_CHANGED = 3,
	IBAL_EVENT_FATAL = 4,
};

/**
 * struct ibal_client_attr - the attributes of a client
 * @name: required; up to 63 letters, digits, '_', '-', '.' and ':'
 * @context: passed to the callbacks
 * @add: a device has arrived, or was there when the client was opened
 * @remove: a device that @add announced is being removed, or the client closed.
 *	Its objects still work, and what remains is torn down after the return.
 * @event: something happened to a device. It may overlap @add, but not @remove.
 *
 * The callbacks are optional. They may sleep, and make and destroy objects. The
 * handle that they get is borrowed; keep it with ibal_get(). The &struct ib_device
 * is valid until @remove returns.
 *
 * @add runs in the task that opens the client, and @remove in the task that closes
 * it or removes the device. Either may run in a shared callback thread instead, as
 * @event always does. Calls for different devices may overlap.
 */
struct ibal_client_attr {
	const char *name;
	void *context;
	void (*add)(void *context, struct ibal_device *device, struct ib_device *ib_device);
	void (*remove)(void *context, struct ibal_device *device, struct ib_device *ib_device);
	void (*event)(void *context, struct ibal_device *device, enum ibal_event event, u32 port);
};

/**
 * ibal_client_open_for() - ibal_client_open() on behalf of a module
 * @module: holds the code of all callbacks given to the client and its objects
 * @attr: the attributes, copied
 *
 * Context: Sleeps.
 * Return: As for ibal_client_open().
 */
struct ibal_client *ibal_client_open_for(struct module *module,
					 const struct ibal_client_attr *attr);

/**
 * ibal_client_open() - register a ULP
 * @attr: the attributes, copied
 *
 * Calls &ibal_client_attr.add for each device before it returns. A client that is
 * still open when its module has run its exit function is closed then.
 *
 * Context: Sleeps.
 * Return: A handle, or the ERR_PTR() of -EINVAL, -ENAMETOOLONG or -ENOMEM.
 */
#define ibal_client_open(attr) ibal_client_open_for(THIS_MODULE, attr)

/**
 * ibal_client_close() - release all that a client made, and put its handle
 * @client: the handle, given up; NULL and an ERR_PTR() are ignored
 *
 * No callback runs after this returns. Handles to the client's objects must
 * still be put.
 *
 * Context: As for ibal_destroy(). Where that gives -EDEADLK, the closing goes on
 * in the background.
 */
void ibal_client_close(struct ibal_client *client);

/**
 * ibal_device_get() - find a client's view of a device
 * @client: a handle, borrowed
 * @ib_device: from &rdma_cm_id.device, or from the ULP's own &struct ib_client
 *
 * Context: Any context.
 * Return: A new handle, or the ERR_PTR() of -EINVAL, or of -ENODEV if the device
 * is being removed, is not yet fully registered, or the client is closed.
 */
struct ibal_device *ibal_device_get(struct ibal_client *client, struct ib_device *ib_device);

/**
 * ibal_domain_create() - make a domain with a PD of its own
 * @device: a handle, borrowed
 *
 * Context: Sleeps.
 * Return: A handle, or the ERR_PTR() of -ENODEV, -ENOMEM, -EINVAL or the device's error.
 */
struct ibal_domain *ibal_domain_create(struct ibal_device *device);

/**
 * ibal_domain_shared() - make an alias of the PD that all clients share on a device
 * @device: a handle, borrowed
 *
 * Any peer of any queue in that PD can use any remote key in it.
 *
 * Context: Sleeps.
 * Return: As for ibal_domain_create().
 */
struct ibal_domain *ibal_domain_shared(struct ibal_device *device);

/**
 * ibal_domain_lend() - make a domain on the ULP's own PD
 * @device: a handle, borrowed
 * @pd: a PD on that device; it stays the ULP's
 *
 * The loan has ended when ibal_destroy() on the domain, or the closing of its
 * client, has returned. The ULP may then free @pd at once, whatever handles
 * remain. Merely putting the handle does not wait for that.
 *
 * Context: Sleeps.
 * Return: A handle, or the ERR_PTR() of -ENODEV, -ENOMEM or -EINVAL.
 */
struct ibal_domain *ibal_domain_lend(struct ibal_device *device, struct ib_pd *pd);

/**
 * enum ibal_queue_flags - the options of a lent queue
 * @IBAL_QUEUE_IN_ORDER: the completions of each of the QP's CQs are handled one
 *	at a time, and ibal_mr_remote_invalidated() is called only from the
 *	handler of the receive that it reports. ibal can then tell a remote
 *	invalidation from a stale one after an MR's key has come round, and
 *	spares the local invalidation.
 */
enum ibal_queue_flags {
	IBAL_QUEUE_IN_ORDER = 1 << 0,
};

/**
 * struct ibal_queue_attr - the attributes of a lent queue
 * @qp: required; a QP in the domain's lent PD. It stays the ULP's, and ibal never
 *	posts to it or polls it.
 * @stop: called exactly once, when the queue is torn down or a forced destroy
 *	needs it stopped. When it returns, nothing is queued on @qp and nothing
 *	will be posted to it. It runs in the teardown, or in the caller of
 *	ibal_mr_revoke(). It may sleep, and overlap the stop of other queues.
 *
 *	NULL selects ib_drain_qp(). The QP must then be RC and its CQs from
 *	ib_alloc_cq(), all need a spare slot each way, and every post must be
 *	between ibal_queue_enter() and ibal_queue_leave().
 * @context: passed to @stop
 * @flags: &enum ibal_queue_flags
 */
struct ibal_queue_attr {
	struct ib_qp *qp;
	void (*stop)(void *context);
	void *context;
	u32 flags;
};

/**
 * ibal_queue_lend() - tell ibal of a QP on which the ULP will use ibal's memory
 * @domain: a handle from ibal_domain_lend(), borrowed
 * @attr: the attributes, copied
 *
 * The loan has ended when ibal_destroy() on the queue or on an object above it
 * has returned. The ULP may then destroy the QP at once, whatever handles remain.
 *
 * Context: Sleeps.
 * Return: A handle, or the ERR_PTR() of -ENODEV, -ENOMEM or -EINVAL; the QP is
 * then left running.
 */
struct ibal_queue *ibal_queue_lend(struct ibal_domain *domain, const struct ibal_queue_attr *attr);

/**
 * ibal_queue_enter() - keep a queue from being stopped while posting to it
 * @queue: a handle, borrowed until ibal_queue_leave()
 *
 * Context: Any context. Calls may nest, and the caller may sleep before leaving.
 * Return: 0, -EINVAL, or -ENODEV if the queue is stopping: then do not post.
 */
int ibal_queue_enter(struct ibal_queue *queue);

/**
 * ibal_queue_leave() - undo a successful ibal_queue_enter()
 * @queue: the same handle
 *
 * Context: Any context.
 */
void ibal_queue_leave(struct ibal_queue *queue);

#endif /* _RDMA_IBAL_CORE_H */
