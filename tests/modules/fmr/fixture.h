/* SPDX-License-Identifier: GPL-2.0 */
/* What the FMR tests run on: a lent PD, mapped pages, and a peer. */

#ifndef IBAL_TESTS_FMR_RIG_H
#define IBAL_TESTS_FMR_RIG_H

#include <kunit/test.h>
#include <linux/irq_work.h>
#include <rdma/ibal.h>

#include "common/loopback_qp.h"
#include "mock/mock.h"

#define PAGES		8
#define IOVA		0x7000000000ULL
#define ALL_RIGHTS	(IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_READ | IB_ACCESS_REMOTE_WRITE)
#define AN_HOUR_MS	3600000
#define PATIENCE	(5 * HZ)

#define EXPECT(errno, call)	KUNIT_EXPECT_EQ(test, call, errno)
#define ASSERT_OK(call)		KUNIT_ASSERT_EQ(test, call, 0)
#define EXPECT_ERR(errno, call)	KUNIT_EXPECT_EQ(test, PTR_ERR_OR_ZERO(call), errno)
#define EXPECT_ALIVE(mapping)	EXPECT(IB_WC_SUCCESS, probe(test->priv, &(mapping)))
#define EXPECT_DEAD(mapping)	EXPECT(IB_WC_REM_ACCESS_ERR, probe(test->priv, &(mapping)))

static const char * const device_names[] = { "rxe0", "mock_bounce", "mock_iommu" };

static void name_device(const char * const *name, char *description)
{
	strscpy(description, *name, KUNIT_PARAM_DESC_SIZE);
}

KUNIT_ARRAY_PARAM(each_device, device_names, name_device);

struct rig {
	const char *name;
	struct ibal_client *client;
	struct ibal_device *device;
	struct ib_device *ib_device;
	struct ib_pd *pd;
	struct ibal_domain *domain;
	/* The last page is the peer's own. */
	u8 *bytes[PAGES + 1];
	u64 pages[PAGES + 1];
	int mapped, mrs_before;
	void *handles[8];
	int handle_count;
	struct completion flushed;

	struct loopback lent;
	struct ib_mr *last_mr;
	int longest_chain;
	bool fail_run;

	struct irq_work interrupt;
	struct ibal_fmr_pool *pool;
	struct ibal_fmr_mapping mapping;
	int released;
};

static void on_add(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	struct rig *rig = context;

	if (!strcmp(rig->name, dev_name(&ib_device->dev))) {
		rig->device = ibal_get(device);
		rig->ib_device = ib_device;
	}
}

static int rig_init(struct kunit *test)
{
	struct rig *rig = kunit_kzalloc(test, sizeof(*rig), GFP_KERNEL);
	struct ibal_client_attr attr = { .name = "fmr_test", .context = rig, .add = on_add };

	KUNIT_ASSERT_NOT_NULL(test, rig);
	test->priv = rig;
	rig->name = test->param_value ? *(const char **)test->param_value : "mock_iommu";
	init_completion(&rig->flushed);
	rig->client = ibal_client_open(&attr);
	KUNIT_ASSERT_NOT_NULL(test, rig->device);
	rig->pd = ib_alloc_pd(rig->ib_device, 0);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, rig->pd);
	for (int i = 0; i <= PAGES; i++, rig->mapped++) {
		rig->bytes[i] = kunit_kmalloc(test, PAGE_SIZE, GFP_KERNEL);
		KUNIT_ASSERT_NOT_NULL(test, rig->bytes[i]);
		memset(rig->bytes[i], i, PAGE_SIZE);
		rig->pages[i] = ib_dma_map_single(rig->ib_device, rig->bytes[i], PAGE_SIZE,
						  DMA_BIDIRECTIONAL);
		ASSERT_OK(ib_dma_mapping_error(rig->ib_device, rig->pages[i]));
	}
	rig->mrs_before = atomic_read(&ibal_mock.mrs);
	rig->domain = ibal_domain_lend(rig->device, rig->pd);
	return PTR_ERR_OR_ZERO(rig->domain);
}

static int mrs(struct rig *rig)
{
	return atomic_read(&ibal_mock.mrs) - rig->mrs_before;
}

static void rig_exit(struct kunit *test)
{
	struct rig *rig = test->priv;

	if (!rig)
		return;
	ibal_client_close(rig->client);
	EXPECT(0, mrs(rig));
	loopback_free(&rig->lent);
	while (rig->mapped--)
		ib_dma_unmap_single(rig->ib_device, rig->pages[rig->mapped], PAGE_SIZE,
				    DMA_BIDIRECTIONAL);
	if (!IS_ERR_OR_NULL(rig->pd))
		ib_dealloc_pd(rig->pd);
	while (rig->handle_count)
		ibal_put(rig->handles[--rig->handle_count]);
	ibal_put(rig->domain);
	ibal_put(rig->device);
}

static void *keep(struct kunit *test, void *handle)
{
	struct rig *rig = test->priv;

	ASSERT_OK(PTR_ERR_OR_ZERO(handle));
	KUNIT_ASSERT_LT(test, rig->handle_count, ARRAY_SIZE(rig->handles));
	return rig->handles[rig->handle_count++] = handle;
}

static struct ibal_fmr *make_fmr(struct kunit *test, u32 max_maps)
{
	struct ibal_fmr_attr attr = { .max_pages = 4, .access = ALL_RIGHTS, .max_maps = max_maps };

	return keep(test, ibal_fmr_create(((struct rig *)test->priv)->domain, &attr));
}

static void on_flush(void *context)
{
	complete(&((struct rig *)context)->flushed);
}

static struct ibal_fmr_pool *make_pool(struct kunit *test, struct ibal_fmr_pool_attr attr)
{
	struct rig *rig = test->priv;

	attr.fmr.max_pages = 4;
	attr.fmr.access = ALL_RIGHTS;
	attr.max_age_ms = attr.max_age_ms ?: AN_HOUR_MS;
	attr.flushed = on_flush;
	attr.context = rig;
	return keep(test, ibal_fmr_pool_create(rig->domain, &attr));
}

/* Moves the peer's page on a QP of its own, since a refusal ends that. */
static int as_peer(struct rig *rig, enum ib_wr_opcode opcode, u32 lkey, u64 local, u32 rkey,
		   u64 remote)
{
	struct ib_sge sge = { local, PAGE_SIZE, lkey };
	struct ib_rdma_wr wr = {
		.wr = { .opcode = opcode, .sg_list = &sge, .num_sge = 1 },
		.remote_addr = remote,
		.rkey = rkey,
	};
	struct loopback peer;
	int status = loopback_make(&peer, rig->pd) ?: loopback_run(&peer, &wr.wr, &wr.wr);

	loopback_free(&peer);
	/* The QP is also the responder, so its refusal can flush the request before the NAK. */
	return status == IB_WC_WR_FLUSH_ERR ? IB_WC_REM_ACCESS_ERR : status;
}

static int probe(struct rig *rig, const struct ibal_fmr_mapping *mapping)
{
	return as_peer(rig, IB_WR_RDMA_READ, rig->pd->local_dma_lkey, rig->pages[PAGES],
		       mapping->rkey, mapping->iova);
}

static bool page_is(struct rig *rig, int page, u8 fill)
{
	ib_dma_sync_single_for_cpu(rig->ib_device, rig->pages[page], PAGE_SIZE, DMA_BIDIRECTIONAL);
	return !memchr_inv(rig->bytes[page], fill, PAGE_SIZE);
}

static int doorbells(void)
{
	return atomic_xchg(&ibal_mock.doorbells, 0);
}

#endif /* IBAL_TESTS_FMR_RIG_H */
