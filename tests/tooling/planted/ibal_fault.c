// SPDX-License-Identifier: GPL-2.0
/*
 * Commits the fault that its parameter names, so that tests/tooling/harness.sh can
 * show that the harness notices. Load it only in a guest.
 */

#include <kunit/test.h>
#include <linux/completion.h>
#include <linux/dma-mapping.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/refcount.h>
#include <linux/slab.h>

static char *fault = "none";
module_param(fault, charp, 0);
MODULE_PARM_DESC(fault, "The fault to commit");

static DEFINE_SPINLOCK(first);
static DEFINE_SPINLOCK(second);

static void commit_none(void)
{
}

static void commit_warning(void)
{
	WARN_ON(true);
}

static void commit_oops(void)
{
	int *nowhere = NULL;

	OPTIMIZER_HIDE_VAR(nowhere);
	WRITE_ONCE(*nowhere, 1);
}

static void commit_use_after_free(void)
{
	char *bytes = kzalloc(32, GFP_KERNEL);
	char *stale = bytes;

	if (!bytes)
		return;
	OPTIMIZER_HIDE_VAR(stale);
	kfree(bytes);
	pr_info("read %d\n", READ_ONCE(*stale));
}

static void lock_both(spinlock_t *outer, spinlock_t *inner)
{
	spin_lock(outer);
	spin_lock(inner);
	spin_unlock(inner);
	spin_unlock(outer);
}

static void commit_lock_order(void)
{
	lock_both(&first, &second);
	lock_both(&second, &first);
}

static void commit_atomic_sleep(void)
{
	spin_lock(&first);
	might_sleep();
	spin_unlock(&first);
}

static void commit_refcount(void)
{
	refcount_t count = REFCOUNT_INIT(0);

	refcount_inc(&count);
}

/* Syncs an address that was never mapped. */
static void commit_dma(void)
{
	struct pci_dev *pci = pci_get_device(PCI_ANY_ID, PCI_ANY_ID, NULL);

	if (!pci)
		return;
	dma_sync_single_for_cpu(&pci->dev, PAGE_SIZE, 64, DMA_TO_DEVICE);
	pci_dev_put(pci);
}

/* Several objects, because a stale pointer on a stack can hide one. */
static void commit_leak(void)
{
	for (int i = 0; i < 8; i++) {
		char *bytes = kzalloc(200, GFP_KERNEL);

		if (bytes)
			WRITE_ONCE(*bytes, 1);
		barrier_data(bytes);
	}
}

static void commit_hang(void)
{
	DECLARE_COMPLETION_ONSTACK(never);

	wait_for_completion(&never);
}

static const struct {
	const char *name;
	void (*commit)(void);
} faults[] = {
	{ "none", commit_none },
	{ "warning", commit_warning },
	{ "oops", commit_oops },
	{ "use_after_free", commit_use_after_free },
	{ "lock_order", commit_lock_order },
	{ "atomic_sleep", commit_atomic_sleep },
	{ "refcount", commit_refcount },
	{ "dma", commit_dma },
	{ "leak", commit_leak },
	{ "hang", commit_hang },
};

static int __init ibal_fault_init(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(faults); i++) {
		if (!strcmp(fault, faults[i].name)) {
			faults[i].commit();
			return 0;
		}
	}
	return -EINVAL;
}
module_init(ibal_fault_init);

static void __exit ibal_fault_exit(void)
{
}
module_exit(ibal_fault_exit);

#if IS_BUILTIN(CONFIG_KUNIT)

static void passes(struct kunit *test)
{
	KUNIT_EXPECT_STREQ(test, fault, "none");
}

static void fails(struct kunit *test)
{
	KUNIT_FAIL(test, "a planted failure");
}

static void skips(struct kunit *test)
{
	kunit_skip(test, "a planted skip");
}

static struct kunit_case planted_cases[] = {
	KUNIT_CASE(passes),
	KUNIT_CASE(fails),
	KUNIT_CASE(skips),
	{}
};

static struct kunit_suite planted_suite = {
	.name = "planted",
	.test_cases = planted_cases,
};

kunit_test_suite(planted_suite);

/* Declared, and never registered. */
static struct kunit_suite silent_suite __maybe_unused = {
	.name = "silent",
	.test_cases = planted_cases,
};

#endif

MODULE_DESCRIPTION("Planted faults for ibal's test harness");
MODULE_LICENSE("GPL");
