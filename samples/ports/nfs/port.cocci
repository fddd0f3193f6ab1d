// SPDX-License-Identifier: GPL-2.0
//
// The NFS/RDMA client on ibal's request API. ibal also DMA-maps the chunks.
//
// Directory: net/sunrpc/xprtrdma
// Files: frwr_ops.c rpc_rdma.c transport.c verbs.c xprt_rdma.h

@header@
symbol cur, ep, mr, num_wrs, out_unlock, post_wr, ret;
@@
+#include <rdma/ibal.h>
 #include <rdma/rdma_cm.h>

// Only later point releases have this header, for a lock that goes.
@@
@@
-#include <linux/rwsem.h>

@forward_declaration@
@@
-struct rpcrdma_mr;

@members@
identifier s;
identifier member = { mr_all, mr_cid, mr_cqe, mr_device, mr_handle, mr_ibmr, mr_length,
		      mr_linv_done, mr_list, mr_nents, mr_offset, mr_sg, mr_xprt, rb_all_mrs, rb_mrs,
		      rb_refresh_worker, re_mrtype, re_write_pad_mr, rl_free_mrs, rl_linv_done,
		      rl_registered, rr_inv_rkey, rr_wc_flags, rx_unmap_rwsem };
type T;
@@
 struct s {
	...
-	T member;
	...
 };

@endpoint@
type T1, T2;
@@
 struct rpcrdma_ep {
	...
	T1 re_pd;
+	struct ibal_conn *re_conn;
	...
-	T2 re_write_pad[...];
+	struct bio_vec re_bvecs[SZ_1M / PAGE_SIZE + 4];
	...
 };

// What is left describes an MR to the XDR encoders and the tracepoints.
@region@
type T1, T2;
field work_requests;
@@
 struct rpcrdma_mr {
	T1 mr_req;
+	struct ibal_mr_desc mr_desc;
	T2 mr_dir;
-	work_requests
 };

@request@
type T;
@@
 struct rpcrdma_req {
	...
	T rl_kref;
+	struct ibal_io rl_io;
+	unsigned int rl_nr_mrs;
+	struct rpcrdma_mr rl_mrs[2 * RPCRDMA_MAX_HDR_SEGS];
+	u8 rl_write_pad[XDR_UNIT];
	...
 };

@cursor_type@
@@
-struct rpcrdma_xdr_cursor { ... };

@cursor_flags@
identifier flag =~ "^XC_";
@@
-#define flag ...

@conn_before@
@@
+#include "conn.c"
 rpcrdma_ep_create(...) { ... }

@chunks_before@
@@
+#include "chunks.c"
 rpcrdma_xdr_cursor_init(...) { ... }

@mr_handling exists@
identifier f = { frwr_cid_init, frwr_map, frwr_mr_done, frwr_mr_init, frwr_mr_put, frwr_mr_release,
		 frwr_mr_unmap, frwr_reminv, frwr_reset, frwr_unmap_async, frwr_unmap_sync,
		 frwr_wc_fastreg, frwr_wc_localinv, frwr_wc_localinv_done, frwr_wc_localinv_wake,
		 frwr_wp_create, rpcrdma_data_dir, rpcrdma_mr_get, rpcrdma_mr_pop,
		 rpcrdma_mr_prepare, rpcrdma_mr_push, rpcrdma_mr_refresh_worker,
		 rpcrdma_mrs_create, rpcrdma_mrs_destroy, rpcrdma_mrs_refresh, rpcrdma_unpin_rqst,
		 rpcrdma_xdr_cursor_done, rpcrdma_xdr_cursor_init };
@@
-f(...) { ... }

// The connection

@open@
expression x, e;
statement S1, S2;
@@
-e = rpcrdma_reqs_setup(x);
+e = rpcrdma_reqs_setup(x) ?: rpcrdma_conn_open(x, ep);
 if (e) S1
-rpcrdma_mrs_create(x);
-e = frwr_wp_create(x);
-if (e) S2

// A device removal makes this fail with -EINVAL, which would end an RPC even on a hard mount.
@route@
expression e, id, timeout;
@@
-e = rdma_resolve_route(id, timeout);
+e = rdma_resolve_route(id, timeout) ? -ENETUNREACH : 0;

@close@
@@
-ib_drain_sq(...);
+ibal_conn_close(ep->re_conn);

@mr_type_with_gaps@
expression e;
@@
-if (...) e->re_mrtype = ...;

@mr_type@
expression e;
@@
-e->re_mrtype = ...;

@mr_lists@
identifier f;
identifier member = { rb_all_mrs, rb_mrs, rb_refresh_worker, rl_free_mrs, rl_linv_done,
		      rl_registered };
expression e;
@@
(
-f(&e->member, ...);
|
-rpcrdma_mrs_destroy(...);
|
-WARN_ON_ONCE(!list_empty(&e->member));
)

@mr_list_walks@
type T;
statement S;
@@
-T mr;
 ...
-while (<+... rpcrdma_mr_pop(...) ...+>) S

// Only later point releases have this lock.
@@
identifier f;
expression x;
@@
-f(&x->rx_unmap_rwsem);

@@
expression E;
@@
 rpcrdma_xprt_disconnect(...)
 {
	<...
(
-	if (E) goto out_unlock;
+	if (E)
+		return;
|
-out_unlock:
)
	...>
 }

// Mapping

@cursor@
identifier c;
@@
-struct rpcrdma_xdr_cursor c;
+struct iov_iter c;

@chunk@
expression r, pos, type;
@@
(
-rpcrdma_xdr_cursor_init(&cur, &r->rq_snd_buf, pos, type)
+rpcrdma_chunk_init(r_xprt->rx_ep, &cur, ITER_SOURCE, r->rq_snd_buf, pos)
|
-rpcrdma_xdr_cursor_init(&cur, &r->rq_rcv_buf, 0, type)
+rpcrdma_chunk_init(r_xprt->rx_ep, &cur, ITER_DEST, r->rq_rcv_buf, false)
|
-rpcrdma_xdr_cursor_init(&cur, &r->rq_rcv_buf, pos, type)
+rpcrdma_chunk_init(r_xprt->rx_ep, &cur, ITER_DEST, r->rq_rcv_buf, true)
)

@map@
@@
(
-rpcrdma_mr_prepare
+rpcrdma_chunk_map
 (...)
|
-!rpcrdma_xdr_cursor_done(&cur)
+iov_iter_count(&cur)
|
-rpcrdma_xdr_cursor_done(&cur)
+!iov_iter_count(&cur)
)

// Each RPC exposes a pad of its own, which goes with the doorbells of its chunk.
@write_pad@
@@
 rpcrdma_encode_write_list(...)
 {
	...
	if (xdr_pad_size(...)) {
+		bvec_set_virt(ep->re_bvecs, req->rl_write_pad, XDR_UNIT);
+		iov_iter_bvec(&cur, ITER_DEST, ep->re_bvecs, 1, XDR_UNIT);
+		ret = rpcrdma_chunk_map(r_xprt, req, &cur, true, &mr);
+		if (ret)
+			return ret;
		...
	}
	...
 }

@write_pad_mr@
expression e;
@@
-e->re_write_pad_mr
+mr

@descriptor@
expression m;
@@
(
-m->mr_handle
+m->mr_desc.rkey
|
-m->mr_length
+m->mr_desc.length
|
-m->mr_offset
+m->mr_desc.address
)

// An RPC that is sent again still has the MRs of its last connection.
@marshal@
@@
+ret = ibal_io_release(&req->rl_io);
+if (ret)
+	return WARN_ON_ONCE(ret == -EIO) ? ret : -ENOTCONN;
+req->rl_nr_mrs = 0;
 if (<+... XDRBUF_SPARSE_PAGES ...+>) { ... rpcrdma_alloc_sparse_pages(...) ... }

@marshal_fails@
expression r;
@@
-frwr_reset(r);
+ibal_io_release(&r->rl_io);

// Sending. A reply on the backchannel awaits nothing.

@send_variables@
type T;
@@
-T post_wr;

@send_cursor@
type T;
@@
 frwr_send(...)
 {
	...
-	T mr;
	...
 }

@send@
identifier r;
expression wr, e;
iterator name list_for_each_entry;
statement S;
@@
 frwr_send(..., struct rpcrdma_req *r)
 {
	...
-	num_wrs = ...;
+	num_wrs = 1 + r->rl_nr_mrs;
+	for (int i = 0; i < r->rl_nr_mrs; i++)
+		trace_xprtrdma_mr_fastreg(&r->rl_mrs[i]);
-	post_wr = wr;
-	list_for_each_entry(...) S
	<+...
-	ib_post_send(e->re_id->qp, ...)
+	ibal_io_send(e->re_conn, r->rl_slot.rq_buffer ? &r->rl_io : NULL, wr)
	...+>
 }

// The reply

@reply_completion@
expression rep;
@@
-rep->\(rr_wc_flags \| rr_inv_rkey\) = ...;

@finish@
expression x, r;
statement S1, S2;
@@
 rpcrdma_reply_handler(...
+	, struct ib_wc *wc
 )
 {
	<+...
-	if (<+... IB_WC_WITH_INVALIDATE ...+>) S1
-	if (...) frwr_unmap_async(x, r); else S2
+	rpcrdma_finish(x, r, wc);
	...+>
 }

@reply@
expression rep;
@@
 rpcrdma_reply_handler(rep
+	, wc
 );

// A signal, or a time-out.
@cancel@
expression r;
@@
 if (unlikely(
-	!list_empty(&r->rl_registered)
+	r->rl_nr_mrs
 ))
-{
	trace_xprtrdma_mrs_zap(...);
-	frwr_unmap_sync(...);
-}
+WARN_ON_ONCE(ibal_io_cancel(&r->rl_io));
