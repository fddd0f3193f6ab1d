// SPDX-License-Identifier: GPL-2.0
/* An endpoint's connection. */

/* The reply is valid even if the connection has failed since. */
static void rpcrdma_io_done(struct ibal_io *io, int err)
{
	struct rpcrdma_req *req = container_of(io, struct rpcrdma_req, rl_io);

	while (req->rl_nr_mrs)
		trace_xprtrdma_mr_unmap(&req->rl_mrs[--req->rl_nr_mrs]);
	if (WARN_ON_ONCE(err == -EIO))
		trace_xprtrdma_frwr_dereg(req->rl_mrs, err);
	else
		rpcrdma_complete_rqst(req->rl_reply);
}

static void rpcrdma_conn_failed(struct ib_cq *cq, struct ib_wc *wc)
{
	trace_xprtrdma_wc_fastreg(wc, &(struct rpc_rdma_cid){ cq->res.id });
	rpcrdma_force_disconnect(((struct rpcrdma_xprt *)cq->cq_context)->rx_ep);
}

static void rpcrdma_conn_wake(void *xprt)
{
	xprt_write_space(xprt);
}

/* The minimum is enough for the largest RPC, so writeback cannot run out of MRs. */
static int rpcrdma_conn_open(struct rpcrdma_xprt *xprt, struct rpcrdma_ep *ep)
{
	struct ibal_conn_attr attr = {
		.done = rpcrdma_io_done,
		.failed = rpcrdma_conn_failed,
		.wake = rpcrdma_conn_wake,
		.context = ep->re_xprt,
		.min_mrs = 2 * ep->re_max_rdma_segs,
		.max_mrs = 2 * ep->re_max_rdma_segs * ep->re_max_requests,
		.max_pages = ep->re_max_fr_depth,
		.flags = IBAL_FAST_REG_SG_GAPS,
	};

	ep->re_conn = ibal_conn_open(ep->re_id->qp, &attr);
	if (IS_ERR(ep->re_conn)) {
		trace_xprtrdma_frwr_alloc(&(struct rpcrdma_mr){}, PTR_ERR(ep->re_conn));
		return PTR_ERR(ep->re_conn);
	}
	xprt->rx_stats.mrs_allocated += attr.min_mrs;
	trace_xprtrdma_createmrs(xprt, attr.min_mrs);
	return 0;
}
