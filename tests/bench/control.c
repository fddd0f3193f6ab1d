// SPDX-License-Identifier: GPL-2.0
/*
 * The file "ibal_bench" in debugfs. Each opening of it holds one loop, from the
 * set-up until the close:
 *
 *   write "setup DEVICE NAME [ARG]..."
 *   write "run THREADS COUNT"
 *   read  "NSECS IDLE_NSECS STACK_BYTES", of the last run
 */

#include <linux/debugfs.h>
#include <linux/slab.h>

#include "bench.h"

static const struct bench_loop *const c_areas[] = {
	bench_io_loops,
	bench_cache_loops,
	bench_fmr_loops,
	bench_iova_loops,
	bench_mad_loops,
	bench_message_loops,
	bench_mr_loops,
	bench_path_loops,
	bench_queues_loops,
	bench_request_loops,
	bench_tree_loops,
	NULL
};

struct fixture {
	struct bench_env env;
	const struct bench_loop *loop;
	struct module *owner;
	void *state;
	struct bench_result result;
};

/* Guards the Rust loops and all fixtures, and keeps two runs from overlapping. */
static DEFINE_MUTEX(bench_lock);
static const struct bench_loop *const *rust_areas;
static struct module *rust_module;
static struct dentry *control_file;

void ibal_bench_register(struct module *owner, const struct bench_loop *const *areas)
{
	guard(mutex)(&bench_lock);
	rust_module = owner;
	rust_areas = areas;
}
EXPORT_SYMBOL_GPL(ibal_bench_register);

void ibal_bench_unregister(void)
{
	ibal_bench_register(NULL, NULL);
}
EXPORT_SYMBOL_GPL(ibal_bench_unregister);

static const struct bench_loop *find_loop(const struct bench_loop *const *areas, const char *name)
{
	const struct bench_loop *loop;

	for (; areas && *areas; areas++)
		for (loop = *areas; loop->name; loop++)
			if (!strcmp(loop->name, name))
				return loop;
	return NULL;
}

static void add_device(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	struct bench_env *env = context;

	if (strcmp(dev_name(&ib_device->dev), env->device_name) || !ib_device_try_get(ib_device))
		return;
	env->device = ibal_get(device);
	env->ib_device = ib_device;
}

static void empty_fixture(struct fixture *fixture)
{
	if (fixture->state && fixture->loop->finish)
		fixture->loop->finish(fixture->state);
	ibal_client_close(fixture->env.client);
	ibal_put(fixture->env.device);
	if (fixture->env.ib_device)
		ib_device_put(fixture->env.ib_device);
	kvfree(fixture->state);
	module_put(fixture->owner);
	memset(fixture, 0, sizeof(*fixture));
}

static int fill_fixture(struct fixture *fixture, const char *name)
{
	struct bench_env *env = &fixture->env;
	struct ibal_client_attr attr = { .name = "bench", .context = env, .add = add_device };
	int error;

	fixture->loop = find_loop(c_areas, name);
	if (!fixture->loop) {
		fixture->loop = find_loop(rust_areas, name);
		if (!fixture->loop || !try_module_get(rust_module))
			return -ENOENT;
		fixture->owner = rust_module;
	}

	error = bench_keep(env->client, ibal_client_open(&attr));
	if (error)
		return error;
	if (!env->device)
		return -ENODEV;
	fixture->state = kvzalloc(fixture->loop->size, GFP_KERNEL);
	if (!fixture->state)
		return -ENOMEM;
	return fixture->loop->setup ? fixture->loop->setup(fixture->state, env) : 0;
}

static int obey(struct fixture *fixture, const char *command)
{
	u64 *args = fixture->env.args;
	unsigned int threads;
	char name[64];
	u64 count;
	int error;

	if (fixture->loop) {
		if (sscanf(command, "run %u %llu", &threads, &count) != 2)
			return -EINVAL;
		return bench_time(fixture->loop, fixture->state, threads, count, &fixture->result);
	}

	if (sscanf(command, "setup %63s %63s %llu %llu %llu %llu", fixture->env.device_name, name,
		   &args[0], &args[1], &args[2], &args[3]) < 2)
		return -EINVAL;
	error = fill_fixture(fixture, name);
	if (error)
		empty_fixture(fixture);
	return error;
}

static ssize_t control_write(struct file *file, const char __user *from, size_t size, loff_t *pos)
{
	char command[160] = {};

	if (size >= sizeof(command))
		return -EINVAL;
	if (copy_from_user(command, from, size))
		return -EFAULT;
	guard(mutex)(&bench_lock);
	return obey(file->private_data, command) ?: size;
}

static ssize_t control_read(struct file *file, char __user *to, size_t size, loff_t *pos)
{
	struct fixture *fixture = file->private_data;
	struct bench_result *result = &fixture->result;
	char line[72];
	int length;

	scoped_guard(mutex, &bench_lock)
		length = scnprintf(line, sizeof(line), "%llu %llu %zu\n",
				   result->nsecs, result->idle_nsecs, result->stack_bytes);
	return simple_read_from_buffer(to, size, pos, line, length);
}

static int control_open(struct inode *inode, struct file *file)
{
	file->private_data = kzalloc_obj(struct fixture);
	return file->private_data ? 0 : -ENOMEM;
}

static int control_release(struct inode *inode, struct file *file)
{
	empty_fixture(file->private_data);
	kfree(file->private_data);
	return 0;
}

static const struct file_operations control_fops = {
	.owner = THIS_MODULE,
	.open = control_open,
	.release = control_release,
	.read = control_read,
	.write = control_write,
};

static int __init bench_init(void)
{
	return bench_keep(control_file,
			  debugfs_create_file("ibal_bench", 0600, NULL, NULL, &control_fops));
}
module_init(bench_init);

static void __exit bench_exit(void)
{
	debugfs_remove(control_file);
}
module_exit(bench_exit);

MODULE_DESCRIPTION("ibal's benchmark: the driver, the baselines and the loops in C");
MODULE_LICENSE("GPL");
