// SPDX-License-Identifier: GPL-2.0
/* The kinds of fault, each with a countdown to the use that fails. */

#include <linux/swiotlb.h>
#include <linux/tracepoint.h>

#include "internal.h"

#define VERB(name) { #name, "mock", &ibal_mock.fail_##name }

const struct fault faults[FAULT_KINDS] = {
	[FAULT_MEMORY] = { "memory", "" },
	[FAULT_BACKGROUND] = { "background", "" },
	[FAULT_DMA_MAP] = { "dma_map", "mock_bounce" },
	VERB(query_port), VERB(alloc_pd), VERB(create_ah), VERB(create_cq),
	VERB(create_qp), VERB(modify_qp), VERB(destroy_qp),
	VERB(alloc_mr), VERB(map_mr), VERB(check_mr), VERB(dereg_mr),
	VERB(send_wr), VERB(recv_wr),
};

/* Guards what the tracepoints below use. */
static DEFINE_RAW_SPINLOCK(lock);

/*
 * A worker has a copy of the countdown while it runs a function of ibal's, or polls a CQ. So has a
 * thread of ibal's while it is on a CPU.
 */
static work_func_t poll_cq;
static struct task_struct *workers[16];
static int background_left;

static bool is_watched(work_func_t function)
{
	return function == poll_cq || within_module((unsigned long)function, ibal_module);
}

static void take_back(struct task_struct **worker)
{
	background_left = min_t(int, background_left, xchg(&(*worker)->fail_nth, 0));
	*worker = NULL;
}

static void lend_countdown(struct task_struct *task)
{
	guard(raw_spinlock_irqsave)(&lock);
	for (int at = 0; background_left && at < ARRAY_SIZE(workers); at++) {
		if (!workers[at]) {
			workers[at] = task;
			task->fail_nth = background_left;
			return;
		}
	}
}

static void return_countdown(void)
{
	guard(raw_spinlock_irqsave)(&lock);
	for (int at = 0; at < ARRAY_SIZE(workers); at++) {
		if (workers[at] == current)
			take_back(&workers[at]);
	}
	/* Its own counting may have overwritten an earlier take_back(). */
	current->fail_nth = 0;
}

static void on_work_start(void *unused, struct work_struct *work)
{
	if (is_watched(work->func))
		lend_countdown(current);
}

static void on_work_end(void *unused, struct work_struct *work, work_func_t function)
{
	if (is_watched(function))
		return_countdown();
}

static bool is_ibal_thread(struct task_struct *task)
{
	return task->flags & PF_KTHREAD && (str_has_prefix(task->comm, "ibal_callback/") ||
					    str_has_prefix(task->comm, "ibal_teardown/"));
}

static void on_switch(void *unused, bool preempt, struct task_struct *from, struct task_struct *to,
		      unsigned int state)
{
	if (is_ibal_thread(from))
		return_countdown();
	if (is_ibal_thread(to))
		lend_countdown(to);
}

static int swap_background(int nth)
{
	guard(raw_spinlock_irqsave)(&lock);
	for (int at = 0; at < ARRAY_SIZE(workers); at++) {
		if (workers[at])
			take_back(&workers[at]);
	}
	return xchg(&background_left, nth);
}

/* kvrealloc() asks three times before it gives up, so a kmalloc() fails along with the next two. */
#define ECHOES 2

static struct task_struct *caller;
static int echoes_left = ECHOES;

static void on_kmalloc(void *unused, unsigned long site, const void *made, size_t wanted,
		       size_t size, gfp_t flags, int node)
{
	bool working = false;

	if (made || !in_task() || current->fail_nth)
		return;
	guard(raw_spinlock_irqsave)(&lock);
	for (int at = 0; at < ARRAY_SIZE(workers); at++)
		working |= workers[at] == current;
	if (working)
		background_left = 0;
	if ((working || current == caller) && echoes_left) {
		echoes_left--;
		current->fail_nth = 1;
	}
}

/* The pages that slabs and checkers take for themselves come at random, and are not counted. */
static void on_page(void *unused, struct page *page, unsigned int order, gfp_t flags, int type)
{
	if (page && flags & __GFP_NORETRY && in_task() && current->fail_nth)
		current->fail_nth++;
}

bool kmalloc_failed(void)
{
	guard(raw_spinlock_irqsave)(&lock);
	return xchg(&echoes_left, ECHOES) != ECHOES;
}

static int swap_memory(int nth)
{
	int left = xchg(&current->fail_nth, nth);

	guard(raw_spinlock_irqsave)(&lock);
	caller = nth ? current : NULL;
	return echoes_left == ECHOES ? left : 0;
}

/* The bounce that is to fail finds a twin of its pool, which claims to be empty. */
static struct io_tlb_mem *real_pool, empty_pool;
static struct device *bouncer;
static int mappings_left;

static void on_bounce(void *unused, struct device *device, dma_addr_t address, size_t size)
{
	if (device != bouncer)
		return;
	guard(raw_spinlock_irqsave)(&lock);
	WRITE_ONCE(bouncer->dma_io_tlb_mem, mappings_left == 1 ? &empty_pool : real_pool);
	mappings_left -= mappings_left > 0;
}

static int swap_mappings(int nth)
{
	guard(raw_spinlock_irqsave)(&lock);
	return xchg(&mappings_left, nth);
}

int fault_swap(int kind, int nth)
{
	switch (kind) {
	case FAULT_MEMORY:
		return swap_memory(nth);
	case FAULT_BACKGROUND:
		return swap_background(nth);
	case FAULT_DMA_MAP:
		return swap_mappings(nth);
	default:
		return atomic_xchg(faults[kind].countdown, nth);
	}
}

static struct probe {
	const char *name;
	void *function;
	struct tracepoint *attached;
} probes[] = {
	{ "workqueue_execute_start", on_work_start },
	{ "workqueue_execute_end", on_work_end },
	{ "sched_switch", on_switch },
	{ "kmalloc", on_kmalloc },
	{ "mm_page_alloc", on_page },
	{ "swiotlb_bounced", on_bounce },
};

static void attach(struct tracepoint *point, void *attached)
{
	for (struct probe *probe = probes; probe < probes + ARRAY_SIZE(probes); probe++) {
		if (!strcmp(probe->name, point->name) &&
		    !tracepoint_probe_register(point, probe->function, NULL)) {
			probe->attached = point;
			++*(int *)attached;
		}
	}
}

void faults_exit(void)
{
	for (struct probe *probe = probes; probe < probes + ARRAY_SIZE(probes); probe++) {
		if (probe->attached)
			tracepoint_probe_unregister(probe->attached, probe->function, NULL);
	}
	tracepoint_synchronize_unregister();
	WRITE_ONCE(bouncer->dma_io_tlb_mem, real_pool);
}

int faults_init(struct ib_device *bouncing)
{
	struct ib_cq *cq = ib_alloc_cq(bouncing, NULL, 1, 0, IB_POLL_WORKQUEUE);
	int attached = 0;

	if (IS_ERR(cq))
		return PTR_ERR(cq);
	poll_cq = cq->work.func;
	ib_free_cq(cq);
	bouncer = bouncing->dma_device;
	real_pool = bouncer->dma_io_tlb_mem;
	empty_pool = *real_pool;
	empty_pool.nslabs = 0;
	for_each_kernel_tracepoint(attach, &attached);
	if (attached == ARRAY_SIZE(probes))
		return 0;
	faults_exit();
	return -ENOENT;
}
