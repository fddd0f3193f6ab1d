// SPDX-License-Identifier: GPL-2.0
/* Operations on a fast-registration pool, which is small enough to run dry. */

#include "soak.h"

/* A transfer has one MR for both its pages, or one for each. */
#define MOST_MRS 2

static struct ibal_fast_reg_pool *either_pool(struct fixture *fix, struct rnd_state *random)
{
	return below(random, 4) ? fix->mrs : fix->reserve;
}

static void put_set(struct ibal_mr *set)
{
	if (set)
		holds(!ibal_mr_put(set));
}

/* A set that somebody else holds too would be mapped already. */
void mr_hold(struct fixture *fix, struct rnd_state *random)
{
	struct ibal_mr *set = ibal_mr_get(either_pool(fix, random), 1 + below(random, 2));
	struct page *page = virt_to_page(fix->flats);
	struct ibal_mr_map_attr attr = { .pages = &page, .count = 1 };

	if (!got(fix, set))
		return;
	if (ok(fix, ibal_mr_map(set, &attr)))
		count(MR_HELD);
	put_set(xchg(&fix->parked_sets[below(random, PARKED)], set));
}

void mr_unpark(struct fixture *fix)
{
	for (int i = 0; i < PARKED; i++)
		put_set(xchg(&fix->parked_sets[i], NULL));
}

static void available(void *context, struct ibal_mr *set)
{
	struct fixture *fix = context;

	if (made(fix, set))
		put_set(set);
	sometimes_sleep(SLOW_AVAILABLE);
	atomic_dec(&fix->owed);
}

void mr_ask(struct fixture *fix, struct rnd_state *random)
{
	struct ibal_mr *set;

	atomic_inc(&fix->owed);
	set = ibal_mr_get_or_call(fix->waiter, 1, 1 + below(random, 3));
	if (set)
		atomic_dec(&fix->owed);
	if (PTR_ERR(set) == -EBUSY || !made(fix, set))
		return;
	put_set(set);
	count(MR_ASKED);
}

static bool map_probe(struct fixture *fix, struct ibal_mr *set, struct probe *probe, bool remote)
{
	struct ibal_mr_map_attr attr = {
		.pages = probe->pages, .count = 2, .offset = probe->offset, .length = probe->length,
		.access = probe->to_pages ? IB_ACCESS_LOCAL_WRITE : 0,
	};

	if (remote)
		attr.access |= probe->to_pages ? IB_ACCESS_REMOTE_WRITE : IB_ACCESS_REMOTE_READ;
	return ok(fix, ibal_mr_map(set, &attr));
}

static void io_revoked(void *context, int err)
{
	struct io *io = context;

	holds(!err);
	atomic_set_release(&io->busy, 0);
}

static void io_abandon(struct io *io)
{
	holds(!ibal_mr_revoke_async(io->set, io_revoked, io));
}

static void io_end(struct ib_cq *cq, struct ib_wc *wc)
{
	struct io *io = container_of(wc->wr_cqe, struct io, cqe);
	int err = ibal_mr_complete(io->set, wc);

	/* A teardown may kill a key before it flushes the request. */
	if (!lane_ok(io->lane, err == -EACCES ? -ECANCELED : err))
		return io_abandon(io);
	probe_verify(&io->probe, io->lane->fix);
	put_set(io->set);
	count_in(MR_TRANSFER, io->started_in);
	atomic_set_release(&io->busy, 0);
}

/* The I/O belongs to its completion as soon as this has posted. */
static void io_post(struct io *io, struct ib_send_wr *first)
{
	const struct ib_send_wr *bad_wr;

	if (holds(!ib_post_send(io->lane->own.qp, first, &bad_wr)))
		return;
	ibal_mr_post_failed(io->set, bad_wr);
	io_abandon(io);
}

static void io_moved(struct ib_cq *cq, struct ib_wc *wc)
{
	struct io *io = container_of(wc->wr_cqe, struct io, cqe);
	struct ibal_queue *queue = io->lane->queue;
	union ibal_wr wrs[MOST_MRS];
	int used;

	if (wc->status)
		return io_end(cq, wc);
	if (!lane_ok(io->lane, ibal_queue_enter(queue)))
		return io_abandon(io);
	io->cqe.done = io_end;
	used = ibal_mr_invalidate(io->set, wrs, MOST_MRS, &io->cqe);
	if (!lane_ok(io->lane, used))
		io_abandon(io);
	else if (used)
		io_post(io, &wrs[0].wr);
	else
		io_end(cq, wc);
	ibal_queue_leave(queue);
}

/* One request for each MR. Without remote rights, the flat buffer is the peer's side. */
static bool io_describe(struct io *io, bool remote, struct ib_rdma_wr *wrs, struct ib_sge *sges)
{
	struct fixture *fix = io->lane->fix;
	struct ibal_extent *flats = &fix->flats_lease.extent;
	struct probe *probe = &io->probe;
	struct ibal_mr *mr = io->set;
	u32 covered = 0;

	for (int i = 0; i < MOST_MRS && mr; i++) {
		struct ibal_mr_desc desc;

		if (!ok(fix, ibal_mr_describe(mr, &desc)))
			return false;
		probe_request(probe, fix, &wrs[i], &sges[i], desc.address, desc.rkey);
		sges[i].addr += covered;
		sges[i].length = desc.length;
		if (!remote) {
			wrs[i].wr.opcode = probe->to_pages ? IB_WR_RDMA_READ : IB_WR_RDMA_WRITE;
			wrs[i].remote_addr = flats->iova + (probe->flat - fix->flats) + covered;
			wrs[i].rkey = flats->rkey;
			sges[i] = (struct ib_sge){ desc.address, desc.length, desc.lkey };
		}
		covered += desc.length;
		mr = ibal_mr_next(mr);
		wrs[i].wr.next = mr ? &wrs[i + 1].wr : NULL;
		wrs[i].wr.wr_cqe = mr ? &io->lane->own.unsignalled : &io->cqe;
		wrs[i].wr.send_flags = mr ? 0 : IB_SEND_SIGNALED;
	}
	return holds(!mr && covered == probe->length);
}

/* With the queue entered. Returns whether the I/O is under way. */
static bool io_begin(struct io *io, struct rnd_state *random)
{
	u32 mrs = 1 + below(random, MOST_MRS);
	bool remote = below(random, 3);
	struct lane *lane = io->lane;
	struct ib_rdma_wr moves[MOST_MRS];
	union ibal_wr wrs[2 * MOST_MRS];
	struct ib_sge sges[MOST_MRS];

	io->set = ibal_mr_get_many(either_pool(lane->fix, random), 2 / mrs, mrs);
	if (!got(lane->fix, io->set))
		return false;
	io->started_in = this_context();
	io->cqe.done = io_moved;
	probe_prepare(&io->probe, random, true);
	if (map_probe(lane->fix, io->set, &io->probe, remote) &&
	    io_describe(io, remote, moves, sges) &&
	    lane_ok(lane, ibal_mr_register(io->set, lane->queue, wrs, 2 * MOST_MRS, &moves->wr))) {
		io_post(io, &wrs[0].wr);
		return true;
	}
	put_set(io->set);
	return false;
}

void mr_start_io(struct lane *lane, struct rnd_state *random)
{
	if (!lane_ok(lane, ibal_queue_enter(lane->queue)))
		return;
	for (struct io *io = lane->ios; io < lane->ios + IOS; io++) {
		if (atomic_xchg(&io->busy, 1))
			continue;
		if (!io_begin(io, random))
			atomic_set_release(&io->busy, 0);
		break;
	}
	ibal_queue_leave(lane->queue);
}

static bool register_and_transfer(struct lane *lane, struct ibal_mr *set)
{
	struct ibal_mr_desc desc;
	union ibal_wr wrs[2];
	bool registered;
	int used;

	probe_prepare(&lane->probe, &lane->random, true);
	if (!map_probe(lane->fix, set, &lane->probe, true) ||
	    !ok(lane->fix, ibal_mr_describe(set, &desc)))
		return false;
	used = ibal_mr_register(set, lane->queue, wrs, ARRAY_SIZE(wrs), NULL);
	registered = lane_ok(lane, used) && lane_post_and_wait(lane, &wrs->wr, &wrs[used - 1].wr);
	return registered && lane_transfer(lane, desc.address, desc.rkey) &&
	       ok(lane->fix, ibal_mr_registered(set));
}

/* The queue must outlive this revocation. */
void mr_transfer_and_revoke(struct lane *lane)
{
	struct ibal_mr *set = ibal_mr_get_wait(lane->fix->mrs, 2, 1, lane->queue, 0);
	bool transferred;

	if (!lane_ok(lane, PTR_ERR_OR_ZERO(set)))
		return;
	transferred = register_and_transfer(lane, set);
	if (holds(!ibal_mr_revoke(set)) && transferred)
		count(MR_REVOKED);
}

bool mr_set_up(struct fixture *fix)
{
	struct ibal_fast_reg_attr attr = {
		.min = 4, .max = 12, .max_pages = 2, .size_classes = { 1 },
	};

	fix->mrs = ibal_fast_reg_pool_create(fix->domain, &attr);
	if (!made(fix, fix->mrs))
		return false;
	fix->reserve = ibal_fast_reg_reserve(fix->mrs, 2);
	fix->waiter = ibal_mr_waiter_create(fix->mrs, available, fix);
	return made(fix, fix->reserve) && made(fix, fix->waiter);
}
