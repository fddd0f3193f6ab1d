// SPDX-License-Identifier: GPL-2.0
/* The pins for the object tree. */

#include <rdma/ibal_core.h>

#include "pins.h"

/* ibal_core.h */
DEFINED(enum ibal_type);
VALUE(IBAL_TYPE_CLIENT, 1);
VALUE(IBAL_TYPE_DEVICE, 2);
VALUE(IBAL_TYPE_DOMAIN, 3);
VALUE(IBAL_TYPE_QUEUE, 4);
VALUE(IBAL_TYPE_MAD_POOL, 5);
VALUE(IBAL_TYPE_POOL_KEY, 6);
VALUE(IBAL_TYPE_ADDRESS, 7);
VALUE(IBAL_TYPE_MAD_ENDPOINT, 8);
VALUE(IBAL_TYPE_MAD_AGENT, 12);
VALUE(IBAL_TYPE_FAST_REG_POOL, 16);
VALUE(IBAL_TYPE_MR_WAITER, 17);
VALUE(IBAL_TYPE_FMR, 20);
VALUE(IBAL_TYPE_FMR_POOL, 21);
VALUE(IBAL_TYPE_REGION, 24);
VALUE(IBAL_TYPE_CACHE, 25);
VALUE(IBAL_TYPE_CACHE_OWNER, 26);
FUNCTION(ibal_get, void *(void *));
FUNCTION(ibal_put, void(void *));
FUNCTION(ibal_is_live, bool(const void *));
FUNCTION(ibal_destroy, int(void *));
FUNCTION(ibal_try_destroy, int(void *));
FUNCTION(ibal_destroy_async, int(void *));
FUNCTION(ibal_when_released, int(void *, void (*)(void *), void *));
FUNCTION(ibal_id, int(void *, u64 *));
FUNCTION(ibal_find, void *(struct ibal_client *, enum ibal_type, u64));
DEFINED(enum ibal_event);
VALUE(IBAL_EVENT_PORT_UP, 1);
VALUE(IBAL_EVENT_PORT_DOWN, 2);
VALUE(IBAL_EVENT_PORT_CHANGED, 3);
VALUE(IBAL_EVENT_FATAL, 4);
FIELD(struct ibal_client_attr, name, const char *);
FIELD(struct ibal_client_attr, context, void *);
FIELD(struct ibal_client_attr, add, void (*)(void *, struct ibal_device *, struct ib_device *));
FIELD(struct ibal_client_attr, remove, void (*)(void *, struct ibal_device *, struct ib_device *));
FIELD(struct ibal_client_attr, event, void (*)(void *, struct ibal_device *, enum ibal_event, u32));
FUNCTION(ibal_client_open_for,
	 struct ibal_client *(struct module *, const struct ibal_client_attr *));
FUNCTION(ibal_client_close, void(struct ibal_client *));
FUNCTION(ibal_device_get, struct ibal_device *(struct ibal_client *, struct ib_device *));
FUNCTION(ibal_domain_create, struct ibal_domain *(struct ibal_device *));
FUNCTION(ibal_domain_shared, struct ibal_domain *(struct ibal_device *));
FUNCTION(ibal_domain_lend, struct ibal_domain *(struct ibal_device *, struct ib_pd *));
DEFINED(enum ibal_queue_flags);
VALUE(IBAL_QUEUE_IN_ORDER, 1 << 0);
FIELD(struct ibal_queue_attr, qp, struct ib_qp *);
FIELD(struct ibal_queue_attr, stop, void (*)(void *));
FIELD(struct ibal_queue_attr, context, void *);
FIELD(struct ibal_queue_attr, flags, u32);
FUNCTION(ibal_queue_lend,
	 struct ibal_queue *(struct ibal_domain *, const struct ibal_queue_attr *));
FUNCTION(ibal_queue_enter, int(struct ibal_queue *));
FUNCTION(ibal_queue_leave, void(struct ibal_queue *));
