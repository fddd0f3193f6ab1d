// SPDX-License-Identifier: GPL-2.0
/* The drop-in for ib_mr_pool. Most cases also run on the core's, to show that the two agree. */

#include <kunit/test.h>
#include <linux/kthread.h>
#include <rdma/ibal.h>

#include "common/loopback_qp.h"
#include "mock/mock.h"
#include "calls.h"

/* More than a magazine holds. */
#define MRS	70
#define PAGES	4

#define EXPECT(actual, expected) KUNIT_EXPECT_EQ(test, actual, expected)
#define ASSERT(actual, expected) KUNIT_ASSERT_EQ(test, actual, expected)

static struct rig {
	const struct calls *calls;
	struct ibal_client *client;
	struct ib_device *device;
	struct ib_pd *pd;
	struct loopback link;
	struct ib_qp *qp;
	struct list_head *plain, *integrity;
	struct ib_mr *held[MRS + 1];
	int mrs_before;
} rig;

static int init(struct list_head *list, int count)
{
	return rig.calls->init(rig.qp, list, count, IB_MR_TYPE_MEM_REG, PAGES, 0);
}

static int init_integrity(int count, u32 protection)
{
	return rig.calls->init(rig.qp, rig.integrity, count, IB_MR_TYPE_INTEGRITY, PAGES,
			       protection);
}

static struct ib_mr *get(struct list_head *list)
{
	return rig.calls->get(rig.qp, list);
}

static void put(struct list_head *list, struct ib_mr *mr)
{
	rig.calls->put(rig.qp, list, mr);
}

static void destroy(struct list_head *list)
{
	rig.calls->destroy(rig.qp, list);
}

static int mrs_on_device(void)
{
	return atomic_read(&ibal_mock.mrs) - rig.mrs_before;
}

/* Empties the pool with interrupts off, fills it again, and counts the different MRs. */
static int size_of(struct list_head *list)
{
	int got = 0, different = 0;

	guard(irqsave)();
	while (got <= MRS && (rig.held[got] = get(list)))
		rig.held[got++]->iova = 0;
	while (got--) {
		different += !rig.held[got]->iova++;
		put(list, rig.held[got]);
	}
	return different;
}

static void has_a_fixed_size(struct kunit *test)
{
	EXPECT(size_of(rig.plain), 0);
	destroy(rig.plain);
	EXPECT(init(rig.plain, 0), 0);
	EXPECT(init(rig.plain, -1), 0);
	EXPECT(mrs_on_device(), 0);
	ASSERT(init(rig.plain, MRS - 1), 0);
	EXPECT(size_of(rig.plain), MRS - 1);
	ASSERT(init(rig.plain, 1), 0);
	for (int round = 0; round < 4; round++)
		EXPECT(size_of(rig.plain), MRS);
	EXPECT(size_of(rig.integrity), 0);
	EXPECT(mrs_on_device(), MRS);
	destroy(rig.plain);
	EXPECT(mrs_on_device(), 0);
	EXPECT(size_of(rig.plain), 0);
}

static void a_failed_init_leaves_nothing(struct kunit *test)
{
	for (int nth = 1; nth <= 3; nth++) {
		ASSERT(init(rig.plain, 2), 0);
		atomic_set(&ibal_mock.fail_alloc_mr, nth);
		EXPECT(init(rig.plain, 3), -ENOMEM);
		EXPECT(mrs_on_device(), 0);
		EXPECT(size_of(rig.plain), 0);
	}
	/* The provider's and the core's own refusals. */
	EXPECT(rig.calls->init(rig.qp, rig.plain, 1, IB_MR_TYPE_SG_GAPS, PAGES, 0), -EINVAL);
	EXPECT(rig.calls->init(rig.qp, rig.plain, 1, IB_MR_TYPE_MEM_REG, U32_MAX, 0), -EINVAL);
	EXPECT(init_integrity(1, 0), -EINVAL);
	EXPECT(mrs_on_device(), 0);
}

/* Registers a page with @mr, and has the device copy its first half over its second. */
static void copy_through(struct kunit *test, struct ib_mr *mr, enum ib_wr_opcode opcode)
{
	u8 *page = kunit_kzalloc(test, PAGE_SIZE, GFP_KERNEL);
	struct ib_sge from = { .length = PAGE_SIZE / 2, .lkey = mr->lkey };
	struct ib_send_wr invalidate = { .opcode = IB_WR_LOCAL_INV };
	struct ib_rdma_wr write = {
		.wr = { &invalidate, .sg_list = &from, .num_sge = 1, .opcode = IB_WR_RDMA_WRITE },
		.rkey = mr->rkey,
	};
	struct ib_reg_wr reg = {
		.wr = { &write.wr, .opcode = opcode },
		.mr = mr,
		.key = mr->rkey,
		.access = IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_WRITE,
	};
	struct scatterlist sg;

	KUNIT_ASSERT_NOT_NULL(test, page);
	memset(page, 0x5a, PAGE_SIZE / 2);
	sg_init_one(&sg, page, PAGE_SIZE);
	ASSERT(ib_dma_map_sg(rig.device, &sg, 1, DMA_BIDIRECTIONAL), 1);
	if (opcode == IB_WR_REG_MR)
		EXPECT(ib_map_mr_sg(mr, &sg, 1, NULL, SZ_4K), 1);
	else
		EXPECT(ib_map_mr_sg_pi(mr, &sg, 1, NULL, NULL, 0, NULL, SZ_4K), 0);
	from.addr = mr->iova;
	write.remote_addr = mr->iova + PAGE_SIZE / 2;
	invalidate.ex.invalidate_rkey = mr->rkey;
	EXPECT(loopback_run(&rig.link, &reg.wr, &invalidate), IB_WC_SUCCESS);
	ib_dma_unmap_sg(rig.device, &sg, 1, DMA_BIDIRECTIONAL);
	KUNIT_EXPECT_NULL(test, memchr_inv(page, 0x5a, PAGE_SIZE));
}

static void plain_and_integrity_mrs_work_side_by_side(struct kunit *test)
{
	struct ib_mr *plain, *integrity;
	struct ib_mr_status status;

	ASSERT(init(rig.plain, 2), 0);
	ASSERT(init_integrity(3, PAGES), 0);
	plain = get(rig.plain);
	integrity = get(rig.integrity);
	KUNIT_ASSERT_TRUE(test, plain && integrity);
	EXPECT(plain->type, IB_MR_TYPE_MEM_REG);
	EXPECT(integrity->type, IB_MR_TYPE_INTEGRITY);
	KUNIT_EXPECT_NOT_NULL(test, integrity->sig_attrs);
	copy_through(test, plain, IB_WR_REG_MR);
	copy_through(test, integrity, IB_WR_REG_MR_INTEGRITY);
	ibal_mock.mr_status.fail_status = IB_MR_CHECK_SIG_STATUS;
	EXPECT(ib_check_mr_status(integrity, IB_MR_CHECK_SIG_STATUS, &status), 0);
	EXPECT(status.fail_status, IB_MR_CHECK_SIG_STATUS);
	put(rig.plain, plain);
	put(rig.integrity, integrity);
	destroy(rig.plain);
	EXPECT(size_of(rig.integrity), 3);
	EXPECT(mrs_on_device(), 3);
}

static void an_mr_that_is_out_outlives_its_pool(struct kunit *test)
{
	struct ib_mr *mr;

	ASSERT(init(rig.plain, 3), 0);
	mr = get(rig.plain);
	KUNIT_ASSERT_NOT_NULL(test, mr);
	destroy(rig.plain);
	ASSERT(mrs_on_device(), 1);
	EXPECT(rig.qp->mrs_used, 1);
	copy_through(test, mr, IB_WR_REG_MR);
	put(rig.plain, mr);
	EXPECT(rig.qp->mrs_used, 0);
	EXPECT(size_of(rig.plain), 1);
	destroy(rig.plain);
	EXPECT(mrs_on_device(), 0);
}

/* The core fills a QP's lists itself for rdma_rw. */
static void the_cores_mrs_share_a_list(struct kunit *test)
{
	ASSERT(core_calls.init(rig.qp, rig.plain, 2, IB_MR_TYPE_MEM_REG, PAGES, 0), 0);
	ASSERT(init(rig.plain, 3), 0);
	EXPECT(size_of(rig.plain), 5);
	EXPECT(size_of(rig.plain), 5);
	EXPECT(rig.qp->mrs_used, 0);
	destroy(rig.plain);
	EXPECT(mrs_on_device(), 0);
}

static void the_qp_takes_its_pools_along(struct kunit *test)
{
	ASSERT(init(rig.plain, 2), 0);
	ASSERT(init_integrity(2, PAGES), 0);
	atomic_inc(&rig.qp->usecnt);
	EXPECT(rig.calls->destroy_qp(rig.qp), -EBUSY);
	atomic_dec(&rig.qp->usecnt);
	EXPECT(mrs_on_device(), 4);
	ASSERT(rig.calls->destroy_qp(rig.qp), 0);
	rig.link.qp = NULL;
	EXPECT(mrs_on_device(), 0);
}

/* Holds one MR at a time, and returns how often it got none or another thread's. */
static int hammer(void *unused)
{
	int faults = 0;

	while (!kthread_should_stop()) {
		struct ib_mr *mr = get(rig.plain);

		faults += !mr || xchg(&mr->length, 1);
		cond_resched();
		if (mr) {
			WRITE_ONCE(mr->length, 0);
			put(rig.plain, mr);
		}
	}
	return faults;
}

static void threads_share_a_pool_while_others_come_and_go(struct kunit *test)
{
	struct list_head *others = kunit_kcalloc(test, 300, sizeof(*others), GFP_KERNEL);
	struct task_struct *threads[3];

	KUNIT_ASSERT_NOT_NULL(test, others);
	ASSERT(init(rig.plain, ARRAY_SIZE(threads)), 0);
	for (int i = 0; i < ARRAY_SIZE(threads); i++)
		threads[i] = kthread_run(hammer, NULL, "mr_pool_test");
	/* More than the first level of the table has room for. */
	for (int i = 0; i < 300; i++) {
		INIT_LIST_HEAD(&others[i]);
		EXPECT(init(&others[i], 1), 0);
	}
	for (int i = 0; i < 300; i++) {
		EXPECT(size_of(&others[i]), 1);
		destroy(&others[i]);
	}
	for (int i = 0; i < ARRAY_SIZE(threads); i++)
		EXPECT(PTR_ERR_OR_ZERO(threads[i]) ?: kthread_stop(threads[i]), 0);
	EXPECT(size_of(rig.plain), ARRAY_SIZE(threads));
}

static void nothing_is_on_the_qps_lists(struct kunit *test)
{
	ASSERT(init(rig.plain, 3), 0);
	ASSERT(init_integrity(3, PAGES), 0);
	EXPECT(size_of(rig.plain) + size_of(rig.integrity), 6);
	KUNIT_EXPECT_TRUE(test, list_empty_careful(rig.plain) && list_empty_careful(rig.integrity));
}

static void misuse_is_refused(struct kunit *test)
{
	struct ib_mr *mr;

	EXPECT(init(NULL, 1), -EINVAL);
	EXPECT(init(rig.plain, INT_MAX), -EINVAL);
	KUNIT_EXPECT_NULL(test, get(NULL));
	ASSERT(init(rig.plain, 2), 0);
	mr = get(rig.plain);
	put(rig.plain, NULL);
	put(rig.plain, mr);
	put(rig.plain, mr);
	EXPECT(size_of(rig.plain), 2);
	KUNIT_EXPECT_NULL(test, rig.held[2]);
}

static void on_add(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	if (!strcmp(dev_name(&ib_device->dev), "mock_bounce"))
		rig.device = ib_device;
}

static int rig_init(struct kunit *test)
{
	struct ibal_client_attr attr = { .name = "mr_pool_test", .add = on_add };
	int err;

	rig = (struct rig){ .calls = test->param_value ?: &drop_in_calls };
	rig.mrs_before = atomic_read(&ibal_mock.mrs);
	rig.client = ibal_client_open(&attr);
	if (!rig.device)
		return -ENODEV;
	rig.pd = ib_alloc_pd(rig.device, 0);
	err = PTR_ERR_OR_ZERO(rig.pd) ?: loopback_make(&rig.link, rig.pd);
	if (err)
		return err;
	rig.qp = rig.link.qp;
	rig.plain = &rig.qp->rdma_mrs;
	rig.integrity = &rig.qp->sig_mrs;
	return 0;
}

static void rig_exit(struct kunit *test)
{
	if (rig.qp && rig.link.qp) {
		destroy(rig.plain);
		destroy(rig.integrity);
	}
	loopback_free(&rig.link);
	if (!IS_ERR_OR_NULL(rig.pd))
		ib_dealloc_pd(rig.pd);
	ibal_client_close(rig.client);
	EXPECT(mrs_on_device(), 0);
}

static const void *both(struct kunit *test, const void *previous, char *description)
{
	const struct calls *next = previous ? &drop_in_calls : &core_calls;

	strscpy(description, next->name, KUNIT_PARAM_DESC_SIZE);
	return next == previous ? NULL : next;
}

static struct kunit_case cases[] = {
	KUNIT_CASE_PARAM(has_a_fixed_size, both),
	KUNIT_CASE_PARAM(a_failed_init_leaves_nothing, both),
	KUNIT_CASE_PARAM(plain_and_integrity_mrs_work_side_by_side, both),
	KUNIT_CASE_PARAM(an_mr_that_is_out_outlives_its_pool, both),
	KUNIT_CASE_PARAM(the_cores_mrs_share_a_list, both),
	KUNIT_CASE_PARAM(the_qp_takes_its_pools_along, both),
	KUNIT_CASE(threads_share_a_pool_while_others_come_and_go),
	KUNIT_CASE(nothing_is_on_the_qps_lists),
	KUNIT_CASE(misuse_is_refused),
	{}
};

static struct kunit_suite suite = {
	.name = "ibal_mr_pool",
	.init = rig_init,
	.exit = rig_exit,
	.test_cases = cases,
};

kunit_test_suite(suite);

MODULE_DESCRIPTION("Tests of ibal's drop-in for ib_mr_pool");
MODULE_LICENSE("GPL");
