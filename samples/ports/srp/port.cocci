// SPDX-License-Identifier: GPL-2.0
//
// The SRP initiator on ibal's request API. A command now ends only when its keys are invalid.
//
// Directory: drivers/infiniband/ulp/srp
// Files: ib_srp.c ib_srp.h

@header@
symbol idb_len, idb_rkey, len, ret, table_len;
@@
 #include <rdma/rdma_cm.h>
+#include <rdma/ibal.h>

@request@
type T1, T2, T3;
@@
 struct srp_request {
	...
-	T1 fr_list;
+	struct ibal_mr_desc *mrs;
	...
-	T2 nmdesc;
-	T3 reg_cqe;
+	struct ibal_io io;
	...
 };

@channel@
type T;
@@
 struct srp_rdma_ch {
	...
-	T fr_pool;
+	struct ibal_conn *conn;
	...
 };

@pool_types@
identifier s = { srp_fr_desc, srp_fr_pool };
@@
-struct s { ... };

@map_state@
field cursor;
type T;
@@
 struct srp_map_state {
-	cursor
	...
-	T nmdesc;
	...
 };

// The connection

@open_before@
@@
+#include "conn.c"
 srp_alloc_fr_pool(...) { ... }

@map_before@
@@
+#include "map.c"
 srp_map_sg_fr(...) { ... }

@mr_handling exists@
identifier f = { srp_alloc_fr_pool, srp_check_mapping, srp_create_fr_pool, srp_destroy_fr_pool,
		 srp_fr_pool_get, srp_fr_pool_put, srp_inv_rkey, srp_inv_rkey_err_done,
		 srp_map_finish_fr, srp_map_idb, srp_map_sg_fr, srp_reg_mr_err_done };
@@
-f(...) { ... }

@close_old@
expression c, d, E;
statement S;
@@
-if (d->use_fast_reg) {
-	if (c->fr_pool) S
	c->fr_pool = E;
-}

@close_last@
expression c, d;
statement S;
@@
-if (d->use_fast_reg) { if (c->fr_pool) S }

@close_variable@
identifier d;
@@
 srp_free_ch_ib(...)
 {
-	struct srp_device *d = ...;
	...
 }

@open@
identifier pool;
expression c, t;
@@
 srp_create_ch_ib(...)
 {
	...
-	struct srp_fr_pool *pool = NULL;
+	struct ibal_conn *conn = NULL;
	<...
(
-	pool = srp_alloc_fr_pool(t)
+	conn = srp_open_conn(t, qp)
|
-	c->fr_pool = pool
+	c->conn = conn
|
-	pool
+	conn
)
	...>
 }

@close@
identifier c;
@@
 srp_destroy_qp(struct srp_rdma_ch *c)
 {
-	spin_lock_irq(...);
-	ib_process_cq_direct(...);
-	spin_unlock_irq(...);
	ib_drain_qp(...);
+	ibal_conn_close(no_free_ptr(c->conn));
+	/* ib_free_cq() does not wait for the end of the softirq. */
+	synchronize_rcu();
	...
 }

// The completion of an invalidation ends a command, so the send CQ can no longer wait for a poll.

@send_cq@
@@
-IB_POLL_DIRECT
+IB_POLL_SOFTIRQ

@send_cq_poll@
@@
-ib_process_cq_direct(...);

@send_done@
expression lock;
@@
 srp_send_done(...)
 {
	...
-	lockdep_assert_held(lock);
+	guard(spinlock_irqsave)(lock);
	...
 }

// Mapping

@descriptors@
expression r, count, flags;
@@
-r->fr_list = kmalloc_array(count, ..., flags)
+r->mrs = kmalloc_objs(*r->mrs, count, flags)

@unmap@
identifier r;
expression d;
statement S1, S2;
@@
 srp_unmap_data(..., struct srp_request *r)
 {
	...
+	/* This sleeps only for a command that is aborted or terminated. */
+	WARN_ON_ONCE(ibal_io_cancel(&r->io));
	if (<+... scsi_sglist(...) ...+>) S1
-	if (d->use_fast_reg) S2
	...
 }

@unused_variables@
identifier name = { idb_len, res };
type T;
identifier f = { srp_map_data, srp_unmap_data };
@@
 f(...)
 {
	...
-	T name;
	...
 }

@unused_counter@
@@
 srp_unmap_data(...)
 {
	...
-	int i;
	...
 }

@descriptors_used@
expression r;
@@
 r->
-fr_list
+mrs

@map@
@@
-srp_map_sg_fr
+srp_map_mrs
 (...)

@map_check@
statement S;
declarer name DEFINE_DYNAMIC_DEBUG_METADATA;
@@
-{ DEFINE_DYNAMIC_DEBUG_METADATA(...); S }

@map_table@
type T;
identifier r;
expression c, t, hdr, E;
@@
 srp_map_data(..., struct srp_request *r)
 {
	...
-	T idb_rkey;
+	struct ibal_mr_desc table;
	<...
(
-	idb_len = E;
+	table.address = r->indirect_dma_addr;
|
-	srp_map_idb(c, ...)
+	srp_map_table(c, r, table_len, &table)
|
-	idb_rkey = cpu_to_be32(t->global_rkey);
+	table.rkey = t->global_rkey;
|
	hdr->table_desc.va = cpu_to_be64(
-		E
+		table.address
	);
|
	hdr->table_desc.key =
-		idb_rkey
+		cpu_to_be32(table.rkey)
	;
)
	...>
 }

@mr_count@
expression r, E;
statement S;
@@
(
-r->nmdesc = E;
|
-r->nmdesc++;
|
-if (<+... r->nmdesc ...+>) S
)

// Sending

@post_send@
identifier c;
expression wr;
@@
 srp_post_send(struct srp_rdma_ch *c, ...
+	, struct ibal_io *io
 )
 {
	...
+	if (c->conn)
+		return ibal_io_send(c->conn, io, wr);
	return ib_post_send(..., wr, NULL);
 }

// The midlayer tries again while MRs are short, or the channel reconnects.
@queue_command@
expression c, iu, r, cmd;
statement S1, S2;
@@
 len = srp_map_data(cmd, c, r);
+if (len == -EAGAIN || len == -ENODEV)
+	goto err_iu;
 if (len < 0) S1
 ...
+ret = srp_post_send(c, iu, len, &r->io);
+if (ret == -ENODEV)
+	goto err_unmap;
 if (
-	srp_post_send(c, iu, len)
+	ret
 ) S2

@send_alone@
expression c, iu, n;
@@
 srp_post_send(c, iu, n
+	, NULL
 )

// The reply

@finish@
expression c, r, cmd, credits;
@@
 srp_process_rsp(...
+	, struct ib_wc *wc
 )
 {
	<+...
-	srp_free_req(c, r, cmd, credits);
-	scsi_done(cmd);
+	srp_finish_io(c, r, credits, wc);
	...+>
 }

@reply@
expression c, rsp, wc;
@@
 srp_process_rsp(c, rsp, wc->byte_len
+	, wc
 )

// The midlayer reuses a command's memory whatever becomes of the abort.
@abort@
expression c, r;
statement S;
@@
 srp_abort(...)
 {
	...
	if (!srp_claim_req(c, r, ...))
-		return SUCCESS;
+		return srp_cancel_io(target, r) ? FAILED : SUCCESS;
	...
+	WARN_ON_ONCE(srp_cancel_io(target, r));
	if (<+... SRP_RPORT_LOST ...+>) S
	...
 }

@reset@
identifier cmd;
@@
 srp_reset_device(struct scsi_cmnd *cmd)
 {
	<+...
+	scsi_host_busy_iter(cmd->device->host, srp_free_timed_out, cmd->device);
	return SUCCESS;
	...+>
 }
