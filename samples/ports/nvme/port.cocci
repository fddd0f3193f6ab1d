// SPDX-License-Identifier: GPL-2.0
//
// The NVMe/RDMA host on ibal's request API. It still DMA-maps its own lists.
//
// Directory: drivers/nvme/host
// Files: rdma.c

@header@
symbol ctrl, err, mr_put, nr, nvme_rdma_send_done, out_destroy_mr_pool, out_dma_unmap_req, pool,
       sgl, wr;
@@
-#include <rdma/mr_pool.h>
+#include <rdma/ibal.h>

@request@
type T1, T2, T3, T4;
@@
 struct nvme_rdma_request {
	...
-	T1 mr;
+	struct ibal_io		io;
	...
-	T2 ref;
	...
-	T3 reg_wr;
-	T4 reg_cqe;
+	struct ib_mr_status	pi_status;
	...
 };

@queue@
type T;
@@
 struct nvme_rdma_queue {
	...
	T qp;
+	struct ibal_conn	*conn;
+	int			polled;
	...
 };

@completion_handlers@
identifier f = { nvme_rdma_inv_rkey, nvme_rdma_inv_rkey_done, nvme_rdma_send_done,
		 nvme_rdma_sig_done };
@@
-f(...) { ... }

// The connection

@open_before@
@@
+#include "conn.c"
 nvme_rdma_create_queue_ib(...) { ... }

@open@
expression q, pages, e;
statement S1, S2;
@@
-e = ib_mr_pool_init(q->qp, ..., IB_MR_TYPE_MEM_REG, pages, 0);
+e = nvme_rdma_open_conn(q, pages);
 if (e) S1
-if (q->pi_support) S2

@open_fails@
@@
-out_destroy_mr_pool:
-ib_mr_pool_destroy(...);

@close@
expression q;
statement S;
@@
-if (q->pi_support) S
-ib_mr_pool_destroy(...);
+ibal_conn_close(q->conn);

// Nobody may poll a connection that stops.
@stop@
expression q;
@@
-ib_drain_qp(q->qp);
+if (xchg(&q->polled, 0))
+	synchronize_rcu();
+ibal_conn_stop(q->conn);

@poll@
expression q, budget;
@@
-return ib_process_cq_direct(q->ib_cq, budget);
+guard(rcu)();
+return READ_ONCE(q->polled) ? ib_process_cq_direct(q->ib_cq, budget) : 0;

// Mapping

@map_before@
@@
+#include "map.c"
 nvme_rdma_map_sg_fr(...) { ... }

@get_mr@
expression r;
statement S;
@@
-r->mr = ib_mr_pool_get(...);
-if (...) S

@map@
expression n, r, count;
statement S;
@@
-n = ib_map_mr_sg(r->mr, ..., count, NULL, SZ_4K);
-if (...) S
+n = nvme_rdma_map_data_mr(r, count, &desc);
+if (n < 0)
+	return n;

@map_pi@
expression n, r, data, count, protection, pi_count;
statement S;
@@
-n = ib_map_mr_sg_pi(r->mr, data, count, NULL, protection, pi_count, ...);
-if (...) S
 ...
 nvme_rdma_set_prot_checks(...);
+n = nvme_rdma_map_pi_mr(r, count, pi_count, &sig_attrs, &desc);
+if (n)
+	return n;

@map_pi_fails@
expression E;
statement S;
@@
-mr_put:
-ib_mr_pool_put(...);
-E = NULL;
-if (...) S
-return ...;

@map_variables@
identifier f = { nvme_rdma_map_sg_fr, nvme_rdma_map_sg_pi };
@@
 f(...)
 {
	...
+	struct ibal_mr_desc desc;
	int nr;
	...
 }

@map_pi_variables@
type T1, T2;
@@
 nvme_rdma_map_sg_pi(...)
 {
-	T1 sgl = ...;
-	T2 wr = ...;
+	struct ib_sig_attrs sig_attrs;
	...
 }

@registration@
expression r, E;
identifier member;
@@
(
-ib_update_fast_reg_key(...);
|
-r->reg_cqe.done = E;
|
-memset(\(wr \| &r->reg_wr\), ...);
|
-\(r->reg_wr.wr.member \| r->reg_wr.member \| wr->wr.member \| wr->member\) = E;
)

@descriptor@
expression r;
@@
(
-r->mr->iova
+desc.address
|
-r->mr->length
+desc.length
|
-r->mr->sig_attrs->check_mask
+sig_attrs.check_mask
|
-r->mr->sig_attrs
+&sig_attrs
|
 put_unaligned_le32(
-	r->mr->rkey
+	desc.rkey
	, ...)
)

@reference_count@
@@
-refcount_set(...);

@map_fails@
@@
 out_dma_unmap_req:
+ibal_io_release(&req->io);

@send_handler@
expression E;
@@
-E = nvme_rdma_send_done;

// A shortage of MRs is not worth a message, and a connection that has ended is a path error.
@no_mrs@
expression e;
@@
 e = nvme_rdma_map_data(...);
+if (e == -EAGAIN || e == -ENODEV)
+	goto err;

@path_error@
expression e;
statement S;
@@
 err:
+if (e == -ENODEV)
+	e = -EIO;
 if (e != -EIO) S

// Sending. ibal takes the completion, except for the command that has no request.

@post_send@
identifier q, first, w;
expression cqe;
statement S1, S2;
@@
 nvme_rdma_post_send(struct nvme_rdma_queue *q, ...,
-	struct ib_send_wr *first
+	struct ibal_io *io
 )
 {
	...
-	w.wr_cqe = cqe;
+	w.wr_cqe     = io ? NULL : cqe;
	...
-	if (first) S1 else S2
	<...
-	ib_post_send(...)
+	ibal_io_send(q->conn, io, &w)
	...>
 }

@send@
expression r, E;
@@
 nvme_rdma_post_send(...,
-	r->mr ? E : NULL
+	&r->io
 )

// The connection can have failed while the controller was not yet live.
@send_async_event@
expression e;
@@
 e = nvme_rdma_post_send(..., NULL);
-WARN_ON_ONCE(e);
+if (e)
+	nvme_rdma_error_recovery(ctrl);

// The reply

@finish@
identifier q, wc;
expression r;
statement S1, S2;
@@
 nvme_rdma_process_nvme_rsp(struct nvme_rdma_queue *q, ..., struct ib_wc *wc)
 {
	...
-	if (<+... IB_WC_WITH_INVALIDATE ...+>) S1 else S2
-	nvme_rdma_end_request(r);
+	if (ibal_io_finish(q->conn, &r->io, wc) < 0)
+		nvme_rdma_error_recovery(q->ctrl);
 }

// After an error, the recovery cancels the request.
@done@
identifier r;
@@
 static void
-nvme_rdma_end_request(struct nvme_rdma_request *r)
+nvme_rdma_io_done(struct ibal_io *io, int err)
 {
+	struct nvme_rdma_request *r = container_of(io, struct nvme_rdma_request, io);
	<...
-	!refcount_dec_and_test(...)
+	WARN_ON_ONCE(err == -EIO) || err
	...>
 }

// A connect command can time out before its queue is live, and so before that can be stopped.
@cancel@
@@
+WARN_ON_ONCE(ibal_io_cancel(&req->io));
 nvmf_complete_timed_out_request(...);

@release_variable@
type T;
@@
-T pool = ...;

@release@
expression r;
statement S1, S2, S3;
@@
 nvme_rdma_unmap_data(...)
 {
	...
+	WARN_ON_ONCE(ibal_io_release(&r->io));
	if (...) S1
-	if (r->use_sig_mr) S2
-	if (r->mr) S3
	...
 }

@pi_status@
identifier status, e;
expression r;
statement S;
@@
-struct ib_mr_status status;
-int e;
+struct ib_mr_status status = r->pi_status;
-e = ib_check_mr_status(r->mr, ...);
-if (e) S
