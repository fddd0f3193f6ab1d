// SPDX-License-Identifier: GPL-2.0
/*
 * The life of a pool, one step for each run: create, get all, put all, shrink, use
 * a quarter of it again, destroy. The arguments are min, max, the pages in an MR,
 * and how many entries to get.
 */

#include <linux/delay.h>
#include <rdma/ibal_mr_pool.h>

#include "limits.h"

int fix_make(void *state, const struct bench_env *env)
{
	struct fixture *fix = state;

	fix->env = env;
	INIT_LIST_HEAD(&fix->mrs);
	return bench_keep(fix->pd, ib_alloc_pd(env->ib_device, 0)) ?:
	       bench_keep(fix->domain, ibal_domain_lend(env->device, fix->pd)) ?:
	       loopback_make(&fix->own, fix->pd);
}

void fix_free(void *state)
{
	struct fixture *fix = state;

	if (!IS_ERR_OR_NULL(fix->own.qp))
		ib_mr_pool_destroy(fix->own.qp, &fix->mrs);
	loopback_free(&fix->own);
	if (fix->domain)
		ibal_destroy(fix->domain);
	ibal_put(fix->domain);
	if (fix->pd)
		ib_dealloc_pd(fix->pd);
}

void __user *map_anonymous(size_t bytes, unsigned long sharing)
{
	return (void __user *)vm_mmap(NULL, 0, bytes, PROT_READ | PROT_WRITE,
				      sharing | MAP_ANONYMOUS | MAP_NORESERVE, 0);
}

/* Whether the pool has @count entries. The PD's other users are our QP, and perhaps ibal's. */
static bool has_entries(struct subject *subject, u32 count)
{
	if (subject->type == &mad_type && subject->pool)
		return ibal_mad_pool_allocated(subject->pool) == count;
	return in_range32(atomic_read(&subject->fix.pd->usecnt), count + 1, 2);
}

/* Nothing reports that growth has ended. A time-out with most memory left is only a stall. */
static int get_entries(struct subject *subject, u32 count)
{
	long scarce = si_mem_available() / 10 * 7;
	unsigned long progress = jiffies;

	while (subject->held < count) {
		union entry *entry = &subject->entries[subject->held];
		int error = subject->type->get(subject, subject->held, entry);

		if (error == -ETIMEDOUT && si_mem_available() > scarce &&
		    time_before(jiffies, progress + TIME_LIMIT))
			continue;
		if (error)
			return error;
		progress = jiffies;
		subject->held++;
		cond_resched();
	}
	return 0;
}

static int get_all(struct subject *subject)
{
	u32 count = subject->fix.env->args[3];

	return get_entries(subject, count) ?: has_entries(subject, count) ? 0 : -EBADSLT;
}

static int put_all(struct subject *subject)
{
	int error = 0;

	while (subject->held) {
		error = subject->type->put(subject, &subject->entries[--subject->held]) ?: error;
		cond_resched();
	}
	return error;
}

/* Modules have no other way to run the shrinkers. */
static int press_memory(void)
{
	struct file *file = filp_open("/proc/sys/vm/drop_caches", O_WRONLY, 0);
	ssize_t written;
	loff_t at = 0;

	if (IS_ERR(file))
		return PTR_ERR(file);
	written = kernel_write(file, "2", 1, &at);
	filp_close(file, NULL);
	return min(written, 0);
}

static int shrink(struct subject *subject)
{
	u32 kept[] = { [KEEPS_MIN] = subject->min, [KEEPS_ALL] = subject->max };

	if (!has_entries(subject, subject->max))
		return -EBADSLT;
	for (unsigned long end = jiffies + TIME_LIMIT; time_before(jiffies, end);) {
		int error = press_memory();

		msleep(100);
		if (error || has_entries(subject, kept[subject->type->kept]))
			return error;
	}
	return -ETIMEDOUT;
}

static int reuse(struct subject *subject)
{
	return get_entries(subject, subject->max / 4) ?: put_all(subject);
}

static int destroy(struct subject *subject)
{
	if (subject->pool)
		ibal_destroy(subject->pool);
	else if (!IS_ERR_OR_NULL(subject->fix.own.qp))
		ib_mr_pool_destroy(subject->fix.own.qp, &subject->fix.mrs);
	for (int user = 0; user < MAD_KEYS; user++)
		ibal_put(no_free_ptr(subject->users[user]));
	ibal_put(no_free_ptr(subject->pool));
	/* What RCU frees is part of the cost. */
	rcu_barrier();
	return !subject->fix.pd || has_entries(subject, 0) ? 0 : -EBADSLT;
}

static int next_step(void *state, struct bench_thread *thread, u64 count)
{
	struct subject *subject = state;
	int (*const steps[])(struct subject *subject) = {
		subject->type->create, get_all, put_all, shrink, reuse, destroy,
	};

	return subject->step < ARRAY_SIZE(steps) ? steps[subject->step++](subject) : -ENODATA;
}

static int set_up(struct subject *subject, const struct bench_env *env,
		  const struct pool_type *type)
{
	subject->type = type;
	subject->min = env->args[0];
	subject->max = env->args[1];
	subject->pages = env->args[2];
	subject->entries = kvzalloc_objs(*subject->entries, env->args[3]);
	/* Other caches are emptied now, so that the step "shrink" does not pay for them. */
	return subject->entries ? fix_make(subject, env) ?: press_memory() : -ENOMEM;
}

static void finish(void *state)
{
	struct subject *subject = state;

	put_all(subject);
	destroy(subject);
	fix_free(subject);
	kvfree(subject->buffer);
	kvfree(subject->entries);
}

#define SET_UP(name)								\
	static int set_up_##name(void *state, const struct bench_env *env)	\
	{									\
		return set_up(state, env, &name##_type);			\
	}

SET_UP(mad)
SET_UP(fast_reg)
SET_UP(mr_pool)
SET_UP(fmr)
SET_UP(kernel_cache)
SET_UP(user_cache)

#define LIFE(name) { "life/" #name, sizeof(struct subject), set_up_##name, next_step, finish }

static const struct bench_loop life_loops[] = {
	LIFE(mad), LIFE(fast_reg), LIFE(mr_pool), LIFE(fmr), LIFE(kernel_cache), LIFE(user_cache),
	{}
};

static int __init limits_init(void)
{
	static const struct bench_loop *const areas[] = { life_loops, refusal_loops, NULL };

	ibal_bench_register(THIS_MODULE, areas);
	return 0;
}
module_init(limits_init);

static void __exit limits_exit(void)
{
	ibal_bench_unregister();
}
module_exit(limits_exit);

MODULE_DESCRIPTION("Large pools and absurd sizes, for ibal's tests");
MODULE_LICENSE("GPL");
