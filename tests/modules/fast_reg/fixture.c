// SPDX-License-Identifier: GPL-2.0
/* The rig for the C tests of fast registration. */

#include "common/self_connect.h"
#include "fixture.h"

#define PATIENCE (20 * HZ)

static u16 next_port = 7400;

static const char * const device_names[] = { "mock_bounce", "mock_iommu", "rxe0", SIW_LINK };

const void *rig_devices(struct kunit *test, const void *previous, char *description)
{
	const char * const *next = previous ? (const char * const *)previous + 1 : device_names;

	if (next == device_names + ARRAY_SIZE(device_names))
		return NULL;
	strscpy(description, *next, KUNIT_PARAM_DESC_SIZE);
	return next;
}

static void on_add(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	struct rig *rig = context;

	if (!strcmp(dev_name(&ib_device->dev), rig->device_name)) {
		rig->ib_device = ib_device;
		rig->device = ibal_get(device);
	}
}

static void on_completion(struct ib_cq *cq, struct ib_wc *wc)
{
	struct outcome *outcome = container_of(wc->wr_cqe, struct outcome, cqe);

	outcome->wc = *wc;
	complete(&outcome->done);
}

static void ignore_completion(struct ib_cq *cq, struct ib_wc *wc)
{
}

static void init_outcome(struct outcome *outcome)
{
	outcome->cqe.done = on_completion;
	init_completion(&outcome->done);
}

struct rig *rig_open(struct kunit *test, const struct ibal_fast_reg_attr *attr)
{
	return rig_open_on(test, *(const char * const *)(test->param_value ?: device_names), attr);
}

struct rig *rig_open_on(struct kunit *test, const char *device_name,
			const struct ibal_fast_reg_attr *attr)
{
	struct ibal_fast_reg_attr usual = { .min = RIG_MRS, .max = RIG_MRS, .max_pages = MR_PAGES };
	struct rig *rig = kunit_kzalloc(test, sizeof(*rig), GFP_KERNEL);
	struct ibal_client_attr client = { .name = "fast_reg_test", .context = rig, .add = on_add };

	KUNIT_ASSERT_NOT_NULL(test, rig);
	test->priv = rig;
	rig->device_name = device_name;
	rig->memory = alloc_pages_exact(RIG_BYTES, GFP_KERNEL | __GFP_ZERO);
	rig->peer = kunit_kzalloc(test, RIG_BYTES, GFP_KERNEL);
	KUNIT_ASSERT_TRUE(test, rig->memory && rig->peer);
	for (int page = 0; page < RIG_PAGES; page++)
		rig->pages[page] = virt_to_page(rig->memory + page * PAGE_SIZE);
	init_outcome(&rig->sent);
	init_outcome(&rig->received);

	rig->client = ibal_client_open(&client);
	KUNIT_ASSERT_NOT_NULL(test, rig->device);
	rig->iwarp = rdma_protocol_iwarp(rig->ib_device, 1);
	rig->pd = ib_alloc_pd(rig->ib_device, 0);
	rig->cq = ib_alloc_cq(rig->ib_device, NULL, 256, 0, IB_POLL_WORKQUEUE);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, rig->cq);
	rig->domain = ibal_domain_lend(rig->device, rig->pd);
	rig->pool = ibal_fast_reg_pool_create(rig->domain, attr ?: &usual);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, rig->pool);
	return rig;
}

void rig_exit(struct kunit *test)
{
	struct rig *rig = test->priv;

	if (!rig)
		return;
	ibal_client_close(rig->client);
	for (struct link *link = rig->links; link < rig->links + rig->link_count; link++) {
		if (rig->iwarp)
			pair_free(&link->pair);
		else
			ib_destroy_qp(link->qp);
		ibal_put(link->queue);
	}
	if (!IS_ERR_OR_NULL(rig->cq))
		ib_free_cq(rig->cq);
	if (!IS_ERR_OR_NULL(rig->pd))
		ib_dealloc_pd(rig->pd);
	ibal_put(rig->pool);
	ibal_put(rig->domain);
	ibal_put(rig->device);
	if (rig->memory)
		free_pages_exact(rig->memory, RIG_BYTES);
	WRITE_ONCE(ibal_mock.lazy_keys, false);
	EXPECT(atomic_read(&ibal_mock.mrs), 0);
}

static void stop(void *context)
{
	struct link *link = context;

	link->stops++;
	ib_drain_qp(link->qp);
}

struct link *rig_link(struct kunit *test)
{
	struct rig *rig = test->priv;
	struct link *link = &rig->links[rig->link_count];
	struct ibal_queue_attr loan = { .stop = stop, .context = link };
	struct ib_qp_init_attr init = {
		.send_cq = rig->cq, .recv_cq = rig->cq, .qp_type = IB_QPT_RC,
		.cap = { .max_send_wr = 64, .max_recv_wr = 4,
			 .max_send_sge = 1, .max_recv_sge = 1 },
		.sq_sig_type = IB_SIGNAL_REQ_WR,
	};

	KUNIT_ASSERT_LT(test, rig->link_count, ARRAY_SIZE(rig->links));
	if (rig->iwarp) {
		rig->link_count++;
		ASSERT(pair_connect(&link->pair, rig->pd, &init, next_port++), 0);
		link->qp = link->pair.ours->qp;
		link->peer = link->pair.peer->qp;
	} else {
		link->qp = ib_create_qp(rig->pd, &init);
		link->peer = link->qp;
		KUNIT_ASSERT_NOT_ERR_OR_NULL(test, link->qp);
		rig->link_count++;
		ASSERT(connect_to_self(link->qp), 0);
	}
	loan.qp = link->qp;
	link->queue = ibal_queue_lend(rig->domain, &loan);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, link->queue);
	return link;
}

struct ibal_fast_reg_info rig_info(struct kunit *test)
{
	struct ibal_fast_reg_info info;

	ASSERT(ibal_fast_reg_pool_query(((struct rig *)test->priv)->pool, &info), 0);
	return info;
}

struct ibal_mr *rig_map(struct kunit *test, size_t length, u32 access)
{
	struct rig *rig = test->priv;
	struct ibal_mr_map_attr attr = {
		.pages = rig->pages, .count = RIG_PAGES, .length = length, .access = access,
	};
	struct ibal_mr *set;
	u32 pages;
	int count = ibal_mr_demand(rig->pool, &attr, &pages);

	set = ibal_mr_get_wait(rig->pool, pages, count, NULL, 5000);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, set);
	ASSERT(ibal_mr_map(set, &attr), length);
	return set;
}

static int post_and_wait(struct kunit *test, struct ib_qp *qp, struct ib_send_wr *first)
{
	struct rig *rig = test->priv;

	ASSERT(ib_post_send(qp, first, NULL), 0);
	KUNIT_ASSERT_NE(test, wait_for_completion_timeout(&rig->sent.done, PATIENCE), 0);
	return rig->sent.wc.status;
}

int rig_register(struct kunit *test, struct link *link, struct ibal_mr *set)
{
	struct rig *rig = test->priv;
	struct ib_rdma_wr empty = {
		.wr = {
			.wr_cqe = &rig->sent.cqe,
			.opcode = IB_WR_RDMA_WRITE,
			.send_flags = IB_SEND_SIGNALED,
		},
	};
	union ibal_wr wrs[RIG_PAGES];

	KUNIT_ASSERT_GT(test, ibal_mr_register(set, link->queue, wrs, RIG_PAGES, &empty.wr), 0);
	return post_and_wait(test, link->qp, &wrs[0].wr);
}

int rig_invalidate(struct kunit *test, struct link *link, struct ibal_mr *set)
{
	struct rig *rig = test->priv;
	union ibal_wr wrs[RIG_PAGES];
	int count = ibal_mr_invalidate(set, wrs, RIG_PAGES, &rig->sent.cqe);

	KUNIT_ASSERT_GE(test, count, 0);
	if (count)
		post_and_wait(test, link->qp, &wrs[0].wr);
	return ibal_mr_complete(set, count ? &rig->sent.wc : NULL);
}

struct ibal_mr_desc rig_describe(struct kunit *test, struct ibal_mr *mr)
{
	struct ibal_mr_desc desc;

	ASSERT(ibal_mr_describe(mr, &desc), 0);
	return desc;
}

int peer_access(struct kunit *test, struct link *link, enum ib_wr_opcode opcode,
		struct ibal_mr_desc desc, size_t offset)
{
	struct rig *rig = test->priv;
	struct ib_sge sge = { .length = desc.length, .lkey = rig->pd->local_dma_lkey };
	struct ib_rdma_wr wr = {
		.wr = {
			.wr_cqe = &rig->sent.cqe, .sg_list = &sge, .num_sge = 1,
			.opcode = opcode, .send_flags = IB_SEND_SIGNALED,
		},
		.remote_addr = desc.address,
		.rkey = desc.rkey,
	};
	static struct ib_cqe ignored = { .done = ignore_completion };
	struct ib_sge nothing = { .lkey = sge.lkey };
	struct ib_rdma_wr verdict = wr;
	int status;

	/* An iWARP write completes once it is sent, so a read behind it tells how it fared. */
	if (rig->iwarp && opcode == IB_WR_RDMA_WRITE) {
		verdict.wr.opcode = IB_WR_RDMA_READ;
		verdict.wr.sg_list = &nothing;
		wr.wr.wr_cqe = &ignored;
		wr.wr.send_flags = 0;
		wr.wr.next = &verdict.wr;
	}
	sge.addr = ib_dma_map_single(rig->ib_device, rig->peer + offset, desc.length,
				     DMA_BIDIRECTIONAL);
	ASSERT(ib_dma_mapping_error(rig->ib_device, sge.addr), 0);
	status = post_and_wait(test, link->peer, &wr.wr);
	ib_dma_unmap_single(rig->ib_device, sge.addr, desc.length, DMA_BIDIRECTIONAL);
	return status;
}

void expect_refused(struct kunit *test, enum ib_wr_opcode opcode, struct ibal_mr_desc desc)
{
	struct rig *rig = test->priv;
	struct link *link = rig_link(test);
	int status = peer_access(test, link, opcode, desc, 0);

	/* siw can flush a read twice, which the next request would take for its own end. */
	ib_drain_sq(link->peer);
	reinit_completion(&rig->sent.done);

	/* siw ends the connection, and on rxe the QP's own failure can overtake its NAK. */
	if (rig->iwarp)
		KUNIT_EXPECT_NE(test, status, IB_WC_SUCCESS);
	else if (status != IB_WC_WR_FLUSH_ERR)
		EXPECT(status, IB_WC_REM_ACCESS_ERR);
}

size_t rig_transfer(struct kunit *test, struct link *link, struct ibal_mr *set,
		    enum ib_wr_opcode opcode)
{
	size_t done = 0;

	ASSERT(rig_register(test, link, set), IB_WC_SUCCESS);
	for (struct ibal_mr *mr = set; mr; mr = ibal_mr_next(mr)) {
		struct ibal_mr_desc desc = rig_describe(test, mr);

		ASSERT(peer_access(test, link, opcode, desc, done), IB_WC_SUCCESS);
		done += desc.length;
	}
	EXPECT(rig_invalidate(test, link, set), 0);
	return done;
}

u32 peer_invalidate(struct kunit *test, struct link *link, u32 rkey)
{
	struct rig *rig = test->priv;
	struct ib_recv_wr receive = { .wr_cqe = &rig->received.cqe };
	struct ib_send_wr send = {
		.wr_cqe = &rig->sent.cqe,
		.opcode = IB_WR_SEND_WITH_INV,
		.send_flags = IB_SEND_SIGNALED,
		.ex.invalidate_rkey = rkey,
	};

	ASSERT(ib_post_recv(link->qp, &receive, NULL), 0);
	ASSERT(post_and_wait(test, link->peer, &send), IB_WC_SUCCESS);
	KUNIT_ASSERT_NE(test, wait_for_completion_timeout(&rig->received.done, PATIENCE), 0);
	KUNIT_ASSERT_TRUE(test, rig->received.wc.wc_flags & IB_WC_WITH_INVALIDATE);
	return rig->received.wc.ex.invalidate_rkey;
}

MODULE_DESCRIPTION("Tests of ibal's fast registration from C");
MODULE_LICENSE("GPL");
