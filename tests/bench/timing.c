// SPDX-License-Identifier: GPL-2.0
/* Runs a loop on one CPU or two, and measures its time and its stack. */

#include <linux/kthread.h>
#include <linux/sched/task_stack.h>
#include <linux/tick.h>

#include "bench.h"

#define STACK_PAINT 0x5a17c0deUL

struct bench_thread {
	const struct bench_loop *loop;
	void *state;
	u64 count;
	unsigned int index;
	struct bench_thread *other;
	bool ready, ended;
	u64 rounds_begun;
	u64 start, end;
	int error;
} ____cacheline_aligned;

unsigned int ibal_bench_thread_index(const struct bench_thread *thread)
{
	return thread->index;
}
EXPORT_SYMBOL_GPL(ibal_bench_thread_index);

void ibal_bench_set_softirqs(bool enabled)
{
	if (enabled)
		local_bh_enable();
	else
		local_bh_disable();
}
EXPORT_SYMBOL_GPL(ibal_bench_set_softirqs);

int ibal_bench_relay(struct bench_thread *thread)
{
	struct bench_thread *other = thread->other;
	u64 round = thread->rounds_begun;
	/* Beginning a round ends the one before. Thread 0 needs round - 2 ended, 1 this one. */
	u64 needed = thread->index ? round + 2 : round < 2 ? 0 : round;

	if (!other)
		return -EINVAL;
	/* Publishes the last bin; pairs with the other thread's load below. */
	smp_store_release(&thread->rounds_begun, round + 1);
	/* Pairs with the store above. */
	while (smp_load_acquire(&other->rounds_begun) < needed) {
		/* Pairs with the store in run_thread(). */
		if (smp_load_acquire(&other->ended))
			return other->error ? -ECANCELED : round % 2;
		cpu_relax();
	}
	return round % 2;
}
EXPORT_SYMBOL_GPL(ibal_bench_relay);

static void run_thread(struct bench_thread *thread)
{
	WRITE_ONCE(thread->ready, true);
	while (thread->other && !READ_ONCE(thread->other->ready))
		cond_resched();

	thread->start = ktime_get_ns();
	thread->error = thread->loop->run(thread->state, thread, thread->count);
	thread->end = ktime_get_ns();
	/* Publishes the last bin and the error to ibal_bench_relay(). */
	smp_store_release(&thread->ended, true);
}

static int second_thread(void *thread)
{
	run_thread(thread);
	return 0;
}

/* Returns how far below this frame the run wrote. Inlining would add the caller's frame. */
static noinline __no_sanitize_address size_t run_on_painted_stack(struct bench_thread *thread)
{
	unsigned long *top = (unsigned long *)current_stack_pointer;
	/* The last word is the kernel's overflow mark. */
	unsigned long *bottom = end_of_stack(current) + 1;
	unsigned long *word;

	for (word = bottom; word < top; word++)
		WRITE_ONCE(*word, STACK_PAINT);
	run_thread(thread);
	for (word = bottom; word < top && READ_ONCE(*word) == STACK_PAINT; word++)
		;
	return (top - word) * sizeof(*word);
}

static u64 idle_nsecs(unsigned int cpu)
{
	return (get_cpu_idle_time_us(cpu, NULL) + get_cpu_iowait_time_us(cpu, NULL)) *
	       NSEC_PER_USEC;
}

/* The caller must be bound to one CPU. */
int bench_time(const struct bench_loop *loop, void *state, unsigned int threads, u64 count,
	       struct bench_result *result)
{
	struct bench_thread first = { .loop = loop, .state = state, .count = count };
	struct bench_thread second = first;
	unsigned int cpu = raw_smp_processor_id();
	struct task_struct *task = NULL;
	u64 idle;

	if (!count || threads < 1 || threads > min(2U, num_online_cpus()) ||
	    current->nr_cpus_allowed != 1)
		return -EINVAL;

	/* Else this run would pay for what the one before left to RCU, as rxe does with its MRs. */
	rcu_barrier();

	if (threads == 2) {
		first.other = &second;
		second.other = &first;
		second.index = 1;
		task = kthread_create(second_thread, &second, "ibal_bench");
		if (IS_ERR(task))
			return PTR_ERR(task);
		kthread_bind(task, cpumask_any_but(cpu_online_mask, cpu));
		wake_up_process(get_task_struct(task));
	}

	idle = idle_nsecs(cpu);
	result->stack_bytes = run_on_painted_stack(&first);
	result->idle_nsecs = idle_nsecs(cpu) - idle;
	result->nsecs = first.end - first.start;
	if (!task)
		return first.error;

	kthread_stop_put(task);
	result->nsecs = max(first.end, second.end) - min(first.start, second.start);
	return first.error && first.error != -ECANCELED ? first.error : second.error;
}
