// SPDX-License-Identifier: GPL-2.0
/* Holds the soak's counts and seed, so that the ULP can be unloaded under load. */

#include <linux/debugfs.h>
#include <linux/module.h>

#include "tally.h"

static uint seed;
module_param(seed, uint, 0444);
MODULE_PARM_DESC(seed, "The seed of all random choices");

struct live_tally soak_tally;
EXPORT_SYMBOL_GPL(soak_tally);

static struct dentry *tally_file;

void soak_seed(struct rnd_state *random)
{
	static atomic_t generators;

	prandom_seed_state(random, seed + atomic_inc_return(&generators) * 0x9e3779b9U);
}
EXPORT_SYMBOL_GPL(soak_seed);

static ssize_t tally_read(struct file *file, char __user *to, size_t size, loff_t *position)
{
	struct tally now;

	for (int what = 0; what < COUNTS; what++)
		for (int where = 0; where < CONTEXTS; where++)
			now.counts[what][where] = atomic64_read(&soak_tally.counts[what][where]);
	for (int link = 0; link < LINKS; link++)
		now.load[link] = atomic64_read(&soak_tally.load[link]);
	now.faults = atomic64_read(&soak_tally.faults);
	return simple_read_from_buffer(to, size, position, &now, sizeof(now));
}

static const struct file_operations tally_fops = { .owner = THIS_MODULE, .read = tally_read };

static int __init tally_init(void)
{
	tally_file = debugfs_create_file(KBUILD_MODNAME, 0400, NULL, NULL, &tally_fops);
	return PTR_ERR_OR_ZERO(tally_file);
}
module_init(tally_init);

static void __exit tally_exit(void)
{
	debugfs_remove(tally_file);
}
module_exit(tally_exit);

MODULE_DESCRIPTION("The counts of ibal's soak");
MODULE_LICENSE("GPL");
