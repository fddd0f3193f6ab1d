// SPDX-License-Identifier: GPL-2.0
/* Holds the soak's counts and seed, so that the ULPs can be unloaded under load. */

#include <linux/debugfs.h>
#include <linux/module.h>
#include <linux/slab.h>

#include "tally.h"

static uint seed;
module_param(seed, uint, 0444);
MODULE_PARM_DESC(seed, "The seed of all random choices");

struct live_tally soak_tally;
EXPORT_SYMBOL_GPL(soak_tally);

/* Not the rig's queue: other test modules flush that as they unload, and these threads go on. */
struct workqueue_struct *soak_rust_threads;
EXPORT_SYMBOL_GPL(soak_rust_threads);

static struct dentry *tally_file;

u32 soak_next_seed(void)
{
	static atomic_t generators;

	return seed + atomic_inc_return(&generators) * 0x9e3779b9U;
}
EXPORT_SYMBOL_GPL(soak_next_seed);

void soak_seed(struct rnd_state *random)
{
	prandom_seed_state(random, soak_next_seed());
}
EXPORT_SYMBOL_GPL(soak_seed);

void soak_rust_fault(void)
{
	atomic64_inc(&soak_tally.faults);
}
EXPORT_SYMBOL_GPL(soak_rust_fault);

static int find_operation(const char *name)
{
	for (int what = 0; what < RUST_OPERATIONS; what++)
		if (!strcmp(name, rust_operations[what].name))
			return what;
	pr_err("ibal_soak: fault: no operation is called \"%s\"\n", name);
	soak_rust_fault();
	return -ENOENT;
}

bool soak_rust_applies(const char *operation, enum soak_provider provider)
{
	int what = find_operation(operation);

	return what >= 0 && !rust_operations[what].lacking[provider];
}
EXPORT_SYMBOL_GPL(soak_rust_applies);

void soak_rust_count(const char *operation, enum soak_provider provider)
{
	int what = find_operation(operation);

	if (what >= 0)
		atomic64_inc(&soak_tally.rust[what][provider]);
}
EXPORT_SYMBOL_GPL(soak_rust_count);

static ssize_t tally_read(struct file *file, char __user *to, size_t size, loff_t *position)
{
	struct tally *now __free(kfree) = kmalloc_obj(*now);

	if (!now)
		return -ENOMEM;
	for (int what = 0; what < COUNTS; what++)
		for (int where = 0; where < CONTEXTS; where++)
			now->counts[what][where] = atomic64_read(&soak_tally.counts[what][where]);
	for (int what = 0; what < RUST_OPERATIONS; what++)
		for (int where = 0; where < PROVIDERS; where++)
			now->rust[what][where] = atomic64_read(&soak_tally.rust[what][where]);
	for (int link = 0; link < LINKS; link++)
		now->load[link] = atomic64_read(&soak_tally.load[link]);
	now->faults = atomic64_read(&soak_tally.faults);
	return simple_read_from_buffer(to, size, position, now, sizeof(*now));
}

static const struct file_operations tally_fops = { .owner = THIS_MODULE, .read = tally_read };

static int __init tally_init(void)
{
	soak_rust_threads = alloc_workqueue("ibal_soak_rust", WQ_UNBOUND, 0);
	if (!soak_rust_threads)
		return -ENOMEM;
	tally_file = debugfs_create_file(KBUILD_MODNAME, 0400, NULL, NULL, &tally_fops);
	if (IS_ERR(tally_file))
		destroy_workqueue(soak_rust_threads);
	return PTR_ERR_OR_ZERO(tally_file);
}
module_init(tally_init);

static void __exit tally_exit(void)
{
	debugfs_remove(tally_file);
	destroy_workqueue(soak_rust_threads);
}
module_exit(tally_exit);

MODULE_DESCRIPTION("The counts of ibal's soak");
MODULE_LICENSE("GPL");
