// SPDX-License-Identifier: GPL-2.0
/* The pins for the request API. */

#include <rdma/ibal_conn.h>

#include "pins.h"

DEFINED(struct ibal_io);
FIELD(struct ibal_conn_attr, done, void (*)(struct ibal_io *, int));
FIELD(struct ibal_conn_attr, failed, void (*)(struct ib_cq *, struct ib_wc *));
FIELD(struct ibal_conn_attr, wake, void (*)(void *));
FIELD(struct ibal_conn_attr, context, void *);
FIELD(struct ibal_conn_attr, min_mrs, u32);
FIELD(struct ibal_conn_attr, max_mrs, u32);
FIELD(struct ibal_conn_attr, max_pages, u32);
FIELD(struct ibal_conn_attr, page_size, u32);
FIELD(struct ibal_conn_attr, flags, u32);
FUNCTION(ibal_conn_open_for,
	 struct ibal_conn *(struct module *, const char *, struct ib_qp *,
			    const struct ibal_conn_attr *));
FUNCTION(ibal_conn_stop, int(struct ibal_conn *));
FUNCTION(ibal_conn_close, int(struct ibal_conn *));
FUNCTION(ibal_io_map,
	 int(struct ibal_conn *, struct ibal_io *, const struct ibal_mr_map_attr *,
	     struct ibal_mr_desc *, unsigned int));
FUNCTION(ibal_io_map_integrity,
	 int(struct ibal_conn *, struct ibal_io *, const struct ibal_mr_integrity_attr *,
	     struct ibal_mr_desc *, struct ib_mr_status *));
FUNCTION(ibal_io_send, int(struct ibal_conn *, struct ibal_io *, struct ib_send_wr *));
FUNCTION(ibal_io_finish, int(struct ibal_conn *, struct ibal_io *, const struct ib_wc *));
FUNCTION(ibal_io_cancel, int(struct ibal_io *));
FUNCTION(ibal_io_release, int(struct ibal_io *));
