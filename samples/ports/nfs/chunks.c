// SPDX-License-Identifier: GPL-2.0
/* An RPC's chunks, from their mapping until its reply. */

/* A chunk is all of @buf, or with @pos just its pages. The send lock protects re_bvecs. */
static void rpcrdma_chunk_init(struct rpcrdma_ep *ep, struct iov_iter *chunk,
			       int direction, struct xdr_buf buf, bool pos)
{
	int count;

	buf.pages += buf.page_base >> PAGE_SHIFT;
	if (pos) {
		buf.head[0].iov_len = 0;
		buf.tail[0].iov_len = 0;
	}
	buf.len = buf.head[0].iov_len + buf.page_len + buf.tail[0].iov_len;
	count = xdr_buf_to_bvec(ep->re_bvecs, ARRAY_SIZE(ep->re_bvecs), &buf);
	iov_iter_bvec(chunk, direction, ep->re_bvecs, max(count, 0), count < 0 ? 0 : buf.len);
}

/* Maps the front of @chunk into one more MR of @req. */
static int rpcrdma_chunk_map(struct rpcrdma_xprt *xprt, struct rpcrdma_req *req,
			     struct iov_iter *chunk, bool writing, struct rpcrdma_mr **mr)
{
	struct ibal_mr_map_attr attr = {
		.iter = chunk,
		.access = writing ? IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_WRITE :
				    IB_ACCESS_REMOTE_READ,
		.flags = IBAL_MR_PREFIX,
	};
	struct rpcrdma_mr new = { req, .mr_dir = writing ? DMA_FROM_DEVICE : DMA_TO_DEVICE };
	int ret = ibal_io_map(xprt->rx_ep->re_conn, &req->rl_io, &attr, &new.mr_desc,
			      req->rl_nr_mrs < ARRAY_SIZE(req->rl_mrs));

	if (ret > 0) {
		*mr = memcpy(&req->rl_mrs[req->rl_nr_mrs++], &new, sizeof(new));
		trace_xprtrdma_mr_map(*mr);
		iov_iter_advance(chunk, new.mr_desc.length);
		return 0;
	}
	if (ret == -EAGAIN) {
		trace_xprtrdma_nomrs_err(xprt, req);
		xprt_wait_for_buffer_space(req->rl_slot.rq_xprt);
	} else if (ret == -ENOMEM) {
		trace_xprtrdma_frwr_sgerr(&new, chunk->nr_segs);
	} else {
		trace_xprtrdma_frwr_maperr(&new, ret);
	}
	return ret == -EAGAIN ? ret : ret == -ENODEV ? -ENOTCONN : -EIO;
}

static void rpcrdma_finish(struct rpcrdma_xprt *xprt, struct rpcrdma_req *req,
			   struct ib_wc *wc)
{
	struct rpcrdma_mr *end = req->rl_mrs + READ_ONCE(req->rl_nr_mrs);
	int posted;

	for (struct rpcrdma_mr *mr = req->rl_mrs; mr < end; mr++)
		if (wc->wc_flags & IB_WC_WITH_INVALIDATE &&
		    wc->ex.invalidate_rkey == mr->mr_desc.rkey)
			trace_xprtrdma_mr_reminv(mr);
		else
			trace_xprtrdma_mr_localinv(mr);
	posted = ibal_io_finish(xprt->rx_ep->re_conn, &req->rl_io, wc);
	xprt->rx_stats.local_inv_needed += max(posted, 0);
	if (posted >= 0)
		return;
	/* The RPC has had its reply already, or has yet to be sent. */
	guard(spinlock)(&xprt->rx_xprt.queue_lock);
	xprt_unpin_rqst(&req->rl_slot);
}
