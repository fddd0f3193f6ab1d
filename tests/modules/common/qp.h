/* SPDX-License-Identifier: GPL-2.0 */
/*
 * An RC QP of a test's own that is connected to itself, on port 1. This needs neither KUnit nor
 * ibal_test_env, so the benchmark can use it.
 */

#ifndef IBAL_TESTS_QP_H
#define IBAL_TESTS_QP_H

#include <net/ipv6.h>
#include <rdma/ib_cache.h>

#define ALL_RIGHTS	(IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_READ | IB_ACCESS_REMOTE_WRITE)

/* None: a stall would use up the retries, and rxe repeats queued registrations when it resends. */
#ifndef LOOPBACK_ACK_TIMEOUT
#define LOOPBACK_ACK_TIMEOUT 0
#endif

#ifndef LOOPBACK_DEPTH
#define LOOPBACK_DEPTH	8
#endif

/* ib_free_cq() can free a CQ that a softirq has just polled, and is about to arm again. */
#ifndef LOOPBACK_POLL
#define LOOPBACK_POLL	IB_POLL_WORKQUEUE
#endif

/* The GID of an address of @type: IPV6_ADDR_UNICAST for IPv6, or IPV6_ADDR_MAPPED for IPv4. */
static inline const struct ib_gid_attr *own_gid(struct ib_device *device, int type)
{
	for (int index = 0; index < device->port_data[1].immutable.gid_tbl_len; index++) {
		const struct ib_gid_attr *entry = rdma_get_gid_attr(device, 1, index);

		if (IS_ERR(entry))
			continue;
		if (ipv6_addr_type((const struct in6_addr *)&entry->gid) == type)
			return entry;
		rdma_put_gid_attr(entry);
	}
	return ERR_PTR(-EADDRNOTAVAIL);
}

/* RoCE prefers IPv6, as ibal's loopback queues do, so that the two cost the same. */
static inline int address_of_self(struct ib_device *device, struct rdma_ah_attr *path)
{
	const struct ib_gid_attr *entry;
	struct ib_port_attr port = {};
	int err;

	path->type = rdma_ah_find_type(device, 1);
	path->port_num = 1;
	if (path->type != RDMA_AH_ATTR_TYPE_ROCE) {
		err = ib_query_port(device, 1, &port);
		rdma_ah_set_dlid(path, port.lid);
		if (!err && rdma_is_grh_required(device, 1)) {
			rdma_ah_set_grh(path, NULL, 0, 0, 1, 0);
			err = rdma_query_gid(device, 1, 0, &path->grh.dgid);
		}
		return err;
	}
	entry = own_gid(device, IPV6_ADDR_UNICAST);
	if (IS_ERR(entry))
		entry = own_gid(device, IPV6_ADDR_MAPPED);
	if (IS_ERR(entry))
		return PTR_ERR(entry);
	err = rdma_read_gid_l2_fields(entry, NULL, path->roce.dmac);
	rdma_ah_set_grh(path, NULL, 0, entry->index, 64, 0);
	rdma_ah_set_dgid_raw(path, (void *)entry->gid.raw);
	rdma_put_gid_attr(entry);
	return err;
}

#define RC_INIT_MASK	(IB_QP_PKEY_INDEX | IB_QP_PORT | IB_QP_ACCESS_FLAGS)

static inline int move_qp(struct ib_qp *qp, struct ib_qp_attr *attr, int state, int mask)
{
	attr->qp_state = state;
	return ib_modify_qp(qp, attr, IB_QP_STATE | mask);
}

static inline int connect_to_self(struct ib_qp *qp)
{
	struct ib_qp_attr attr = {
		.port_num = 1, .path_mtu = IB_MTU_1024, .dest_qp_num = qp->qp_num,
		.timeout = LOOPBACK_ACK_TIMEOUT, .retry_cnt = 7,
		.max_rd_atomic = 1, .max_dest_rd_atomic = 1,
		.qp_access_flags = IB_ACCESS_REMOTE_READ | IB_ACCESS_REMOTE_WRITE |
				   (qp->device->attrs.atomic_cap ? IB_ACCESS_REMOTE_ATOMIC : 0),
	};

	return address_of_self(qp->device, &attr.ah_attr) ?:
	       move_qp(qp, &attr, IB_QPS_INIT, RC_INIT_MASK) ?:
	       move_qp(qp, &attr, IB_QPS_RTR,
		       IB_QP_AV | IB_QP_PATH_MTU | IB_QP_DEST_QPN | IB_QP_RQ_PSN |
		       IB_QP_MAX_DEST_RD_ATOMIC | IB_QP_MIN_RNR_TIMER) ?:
	       move_qp(qp, &attr, IB_QPS_RTS,
		       IB_QP_SQ_PSN | IB_QP_TIMEOUT | IB_QP_RETRY_CNT | IB_QP_RNR_RETRY |
		       IB_QP_MAX_QP_RD_ATOMIC);
}

/* There is room for one receive, and for that of ib_drain_rq(). */
static inline struct ib_qp_init_attr qp_init_attr(enum ib_qp_type type, struct ib_cq *cq, u32 depth)
{
	return (struct ib_qp_init_attr){
		.qp_type = type, .send_cq = cq, .recv_cq = cq, .sq_sig_type = IB_SIGNAL_REQ_WR,
		.cap = { .max_send_wr = depth, .max_recv_wr = 2,
			 .max_send_sge = 1, .max_recv_sge = 1 },
	};
}

/* It runs one chain at a time. Call loopback_free() even if making it fails. */
struct loopback {
	struct ib_cq *cq;
	struct ib_qp *qp;
	struct ib_cqe unsignalled, last, receive;
	struct completion done;
	int status;
	/* Counts the receive of loopback_make_idle(), and outlives loopback_free(). */
	atomic_t flushed;
};

static inline void ignore_completion(struct ib_cq *cq, struct ib_wc *wc)
{
}

static inline void loopback_done(struct ib_cq *cq, struct ib_wc *wc)
{
	struct loopback *own = container_of(wc->wr_cqe, struct loopback, last);

	own->status = wc->status;
	complete(&own->done);
}

static inline void loopback_received(struct ib_cq *cq, struct ib_wc *wc)
{
	if (wc->status == IB_WC_WR_FLUSH_ERR)
		atomic_inc(&container_of(wc->wr_cqe, struct loopback, receive)->flushed);
}

static inline int loopback_create(struct loopback *own, struct ib_pd *pd)
{
	struct ib_qp_init_attr init;

	/* When an unsignalled request fails, the last one is flushed. */
	*own = (struct loopback){
		.unsignalled.done = ignore_completion,
		.last.done = loopback_done,
		.receive.done = loopback_received,
	};
	init_completion(&own->done);
	own->cq = ib_alloc_cq(pd->device, NULL, LOOPBACK_DEPTH + 2, 0, LOOPBACK_POLL);
	if (IS_ERR(own->cq))
		return PTR_ERR(own->cq);
	init = qp_init_attr(IB_QPT_RC, own->cq, LOOPBACK_DEPTH);
	own->qp = ib_create_qp(pd, &init);
	return PTR_ERR_OR_ZERO(own->qp);
}

static inline int loopback_make(struct loopback *own, struct ib_pd *pd)
{
	return loopback_create(own, pd) ?: connect_to_self(own->qp);
}

/* Leaves the QP in INIT with one receive posted, whose flush shows a drain. iWARP can do this. */
static inline int loopback_make_idle(struct loopback *own, struct ib_pd *pd)
{
	struct ib_recv_wr receive = { .wr_cqe = &own->receive };
	struct ib_qp_attr attr = { .port_num = 1 };

	return loopback_create(own, pd) ?: move_qp(own->qp, &attr, IB_QPS_INIT, RC_INIT_MASK) ?:
	       ib_post_recv(own->qp, &receive, NULL);
}

static inline void loopback_free(struct loopback *own)
{
	if (!IS_ERR_OR_NULL(own->qp))
		ib_destroy_qp(own->qp);
	if (!IS_ERR_OR_NULL(own->cq))
		ib_free_cq(own->cq);
	own->qp = NULL;
	own->cq = NULL;
}

/* Posts a chain, and returns the status of its last request, or an errno. */
static inline int loopback_run(struct loopback *own, struct ib_send_wr *first,
			       struct ib_send_wr *last)
{
	int error;

	for (struct ib_send_wr *wr = first; wr; wr = wr->next)
		wr->wr_cqe = wr == last ? &own->last : &own->unsignalled;
	last->send_flags |= IB_SEND_SIGNALED;
	error = ib_post_send(own->qp, first, NULL);
	if (error)
		return error;
	wait_for_completion(&own->done);
	return own->status;
}

/*
 * Reads or writes through @rkey as a peer in @pd, and returns the status or an errno. A refusal
 * ends a QP, so @peer is made on demand. If it is NULL, the QP lasts for this call.
 */
static inline int peer_rdma(struct loopback *peer, struct ib_pd *pd, enum ib_wr_opcode opcode,
			    struct ib_sge sge, u64 address, u32 rkey)
{
	struct ib_rdma_wr wr = {
		.wr = { .opcode = opcode, .sg_list = &sge, .num_sge = 1 },
		.remote_addr = address,
		.rkey = rkey,
	};
	struct loopback once = {}, *own = peer ?: &once;
	int status = (own->qp ? 0 : loopback_make(own, pd)) ?: loopback_run(own, &wr.wr, &wr.wr);

	if (status || !peer)
		loopback_free(own);
	/* The QP is also the responder, so its refusal can flush the request before the NAK. */
	return status == IB_WC_WR_FLUSH_ERR ? IB_WC_REM_ACCESS_ERR : status;
}

/* As peer_rdma(), to or from @bytes of kmalloc() memory. */
static inline int peer_copy(struct loopback *peer, struct ib_pd *pd, enum ib_wr_opcode opcode,
			    void *bytes, u32 length, u64 address, u32 rkey)
{
	u64 local = ib_dma_map_single(pd->device, bytes, length, DMA_BIDIRECTIONAL);
	struct ib_sge sge = { local, length, pd->local_dma_lkey };
	int status;

	if (ib_dma_mapping_error(pd->device, local))
		return -ENOMEM;
	status = peer_rdma(peer, pd, opcode, sge, address, rkey);
	ib_dma_unmap_single(pd->device, local, length, DMA_BIDIRECTIONAL);
	return status;
}

#endif /* IBAL_TESTS_QP_H */
