/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The rig of every KUnit suite in C: a client on one device, a lent PD, memory, and connected QPs.
 * Each source file has its own. Call rig_open() in a case or in the set_up of its RIG_SUITE().
 * When a case ends, rig_exit() closes the client, and KUnit's actions then free the rest.
 */

#ifndef IBAL_TESTS_RIG_H
#define IBAL_TESTS_RIG_H

#include <kunit/test.h>
#include <linux/irq_work.h>
#include <rdma/ibal.h>
#include <rdma/rdma_cm.h>

#include "context.h"
#include "env.h"
#include "qp.h"
#include "mock/mock.h"

/* The casts let an ERR_PTR() be compared with an errno. */
#define EXPECT(actual, expected) KUNIT_EXPECT_EQ(test, (long)(actual), (long)(expected))
#define ASSERT(actual, expected) KUNIT_ASSERT_EQ(test, (long)(actual), (long)(expected))

#define WAIT_UNTIL(condition)	KUNIT_ASSERT_TRUE_MSG(test, EVENTUALLY(condition), #condition)
#define WAIT_FOR(completion)	ASSERT(!!wait_for_completion_timeout(completion, TIME_LIMIT), true)

#define RIG_PAGES	8
#define RIG_BYTES	(RIG_PAGES * PAGE_SIZE)

enum rig_device { UNDER_TEST, MOCK_BOUNCE, MOCK_IOMMU, SIW, RIG_DEVICES };

static const char * const rig_names[RIG_DEVICES] = {
	ibal_test_env.device, "mock_bounce", "mock_iommu", ibal_test_env.siw_device,
};

/* A signalled request's end. */
struct outcome {
	struct ib_cqe cqe;
	struct completion done;
	struct ib_wc wc;
};

static struct rig {
	struct ibal_client *client;
	struct ib_device *found[RIG_DEVICES];
	enum rig_device on;
	struct ib_device *ib_device;
	struct ibal_device *device;
	struct ib_pd *pd;
	struct ibal_domain *domain;
	/* For the QPs of rig_qp() and rig_link(). */
	struct ib_cq *cq;
	struct outcome sent, received;
	/* For a case to make, in "pd". */
	struct loopback own;
	/* The ULP's pages, which are contiguous, and the peer's buffer. Both start zeroed. */
	u8 *memory, *peer;
	struct page *pages[RIG_PAGES];
	/* rig_called() completes it. */
	struct completion called;
} rig;

/* Devices */

static inline const void *rig_each_device(struct kunit *test, const void *previous, char *name)
{
	const char * const *next = previous ? (const char * const *)previous + 1 : rig_names;

	next += ibal_test_env.mock_only && next == &rig_names[UNDER_TEST];
	if (next == &rig_names[ibal_test_env.mock_only ? SIW : RIG_DEVICES])
		return NULL;
	strscpy(name, *next, KUNIT_PARAM_DESC_SIZE);
	return next;
}

static inline const void *rig_each_but_siw(struct kunit *test, const void *previous, char *name)
{
	return previous == &rig_names[SIW - 1] ? NULL : rig_each_device(test, previous, name);
}

#define ON_EACH_DEVICE(name)	KUNIT_CASE_PARAM(name, rig_each_device)
#define ON_EACH_BUT_SIW(name)	KUNIT_CASE_PARAM(name, rig_each_but_siw)

/* The device of this run of an ON_EACH case, and @otherwise for a plain case. */
static inline enum rig_device rig_case_device(struct kunit *test, enum rig_device otherwise)
{
	return test->param_value ? (const char * const *)test->param_value - rig_names : otherwise;
}

static inline void rig_add(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	int index = match_string(rig_names, RIG_DEVICES, dev_name(&ib_device->dev));

	if (index >= 0)
		rig.found[index] = ib_device;
}

/* Skips the case if the device is absent. */
static inline struct ib_device *rig_find(struct kunit *test, enum rig_device which)
{
	if (!rig.found[which])
		kunit_skip(test, "no device %s", which == SIW ? "of siw" : rig_names[which]);
	return rig.found[which];
}

/* Setting up and cleaning up */

/* Checks a new object, and has @action free it when the case ends. */
static inline void *rig_defer(struct kunit *test, kunit_action_t *action, void *object)
{
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, object);
	ASSERT(kunit_add_action_or_reset(test, action, object), 0);
	return object;
}

/* Checks a new handle, and puts it when the case ends. */
#define KEEP(handle) rig_defer(test, ibal_put, handle)

static inline void *rig_zalloc(struct kunit *test, size_t size)
{
	void *memory = kunit_kzalloc(test, size, GFP_KERNEL);

	KUNIT_ASSERT_NOT_NULL(test, memory);
	return memory;
}

static inline void rig_free_pd(void *pd)
{
	ib_dealloc_pd(pd);
}

static inline void rig_free_cq(void *cq)
{
	ib_free_cq(cq);
}

static inline void rig_free_qp(void *qp)
{
	ib_destroy_qp(qp);
}

static inline void rig_free_memory(void *memory)
{
	free_pages_exact(memory, RIG_BYTES);
}

static inline void rig_on_completion(struct ib_cq *cq, struct ib_wc *wc)
{
	struct outcome *outcome = container_of(wc->wr_cqe, struct outcome, cqe);

	outcome->wc = *wc;
	complete(&outcome->done);
}

static inline void rig_called(void *unused)
{
	complete(&rig.called);
}

static inline void rig_open(struct kunit *test, enum rig_device on)
{
	struct ibal_client_attr attr = { .name = "rig", .add = rig_add };

	rig = (struct rig){
		.on = on,
		.sent.cqe.done = rig_on_completion,
		.received.cqe.done = rig_on_completion,
	};
	if (ibal_test_is_left_out())
		kunit_skip(test, "left out");
	init_completion(&rig.sent.done);
	init_completion(&rig.received.done);
	init_completion(&rig.called);
	rig.client = ibal_client_open(&attr);
	KUNIT_ASSERT_NOT_ERR_OR_NULL(test, rig.client);
	rig.ib_device = rig_find(test, on);
	rig.device = KEEP(ibal_device_get(rig.client, rig.ib_device));

	rig.peer = rig_zalloc(test, RIG_BYTES);
	rig.memory = rig_defer(test, rig_free_memory,
			       alloc_pages_exact(RIG_BYTES, GFP_KERNEL | __GFP_ZERO));
	for (int page = 0; page < RIG_PAGES; page++)
		rig.pages[page] = virt_to_page(rig.memory + page * PAGE_SIZE);
	rig.pd = rig_defer(test, rig_free_pd, ib_alloc_pd(rig.ib_device, 0));
	rig.cq = rig_defer(test, rig_free_cq,
			   ib_alloc_cq(rig.ib_device, NULL, 256, 0, IB_POLL_WORKQUEUE));
	rig.domain = KEEP(ibal_domain_lend(rig.device, rig.pd));
}

static inline void rig_exit(struct kunit *test)
{
	/* A suite that does not use the mock must not depend on it. */
	struct ibal_mock *mock = symbol_get(ibal_mock);

	ibal_client_close(no_free_ptr(rig.client));
	loopback_free(&rig.own);
	if (!mock)
		return;
	EXPECT(atomic_read(&mock->mrs), 0);
	/* No setting or pending fault may reach the next case. */
	memset(mock, 0, offsetof(struct ibal_mock, doorbells));
	symbol_put(ibal_mock);
}

#define RIG_SUITE(title, set_up, cases) kunit_test_suites(&(struct kunit_suite){ \
	.name = title, .init = set_up, .exit = rig_exit, .test_cases = cases })

static inline void rig_unmap_page(void *address)
{
	ib_dma_unmap_page(rig.ib_device, *(u64 *)address, PAGE_SIZE, DMA_BIDIRECTIONAL);
}

/* DMA-maps one of the rig's pages until the case ends. */
static inline u64 rig_map_page(struct kunit *test, int index)
{
	u64 *address = rig_zalloc(test, sizeof(*address));

	*address = ib_dma_map_page(rig.ib_device, rig.pages[index], 0, PAGE_SIZE,
				   DMA_BIDIRECTIONAL);
	ASSERT(ib_dma_mapping_error(rig.ib_device, *address), 0);
	rig_defer(test, rig_unmap_page, address);
	return *address;
}

static inline int mock_mrs(void)
{
	return atomic_read(&ibal_mock.mrs);
}

static inline void rig_forget_personality(void *unused)
{
	ibal_mock_impersonate(NULL);
}

/* Has the mock pass for another driver until the case ends. */
static inline void mock_personality(struct kunit *test, const char *name)
{
	rig_defer(test, rig_forget_personality, test);
	ASSERT(ibal_mock_impersonate(name), 0);
}

/* Time and contexts */

static inline void rig_hold_timeout(void *timeout)
{
	WRITE_ONCE(*(u32 *)timeout, NEVER_MS);
}

/* Lets a member of ibal_timeouts pass at once, until the case ends. */
static inline void rig_shorten(struct kunit *test, u32 *timeout)
{
	rig_defer(test, rig_hold_timeout, timeout);
	WRITE_ONCE(*timeout, 1);
}

struct rig_call {
	void (*function)(void *context);
	void *context;
	struct irq_work interrupt;
	bool in_context;
	struct work_struct work;
	struct task_struct *caller;
};

static inline void rig_interrupt(struct irq_work *interrupt)
{
	struct rig_call *call = container_of(interrupt, struct rig_call, interrupt);

	call->in_context = in_hardirq();
	call->function(call->context);
}

static inline void rig_softirq(struct work_struct *work)
{
	struct rig_call *call = container_of(work, struct rig_call, work);

	call->in_context = in_serving_softirq();
	scoped_guard(interrupts_off)
		call->function(call->context);
}

/* On PREEMPT_RT no hard interrupt may call ibal, so a softirq does. */
static inline void rig_in_hardirq(struct kunit *test, void (*function)(void *), void *context)
{
	struct rig_call call = { function, context, IRQ_WORK_INIT(rig_interrupt) };

	if (IS_ENABLED(CONFIG_PREEMPT_RT)) {
		INIT_WORK_ONSTACK(&call.work, rig_softirq);
		queue_work(system_bh_wq, &call.work);
		flush_work(&call.work);
		destroy_work_on_stack(&call.work);
	} else {
		irq_work_queue(&call.interrupt);
		irq_work_sync(&call.interrupt);
	}
	KUNIT_EXPECT_TRUE(test, call.in_context);
}

static inline void rig_await_caller(struct work_struct *work)
{
	struct rig_call *call = container_of(work, struct rig_call, work);

	WARN_ON(!EVENTUALLY(!task_is_running(call->caller)));
	call->function(call->context);
}

/* Has another thread call @function once this one sleeps. End with flush_work() on the result. */
static inline struct work_struct *rig_when_asleep(struct kunit *test, void (*function)(void *),
						  void *context)
{
	struct rig_call *call = rig_zalloc(test, sizeof(*call));

	*call = (struct rig_call){ function, context, .caller = current };
	INIT_WORK(&call->work, rig_await_caller);
	queue_work(system_long_wq, &call->work);
	return &call->work;
}

/*
 * Whether a pool's get and put stay on their per-CPU path. A lock that a hard interrupt may take
 * turns interrupts off, and so does any allocation under kmemleak. Lockdep counts that for each
 * task. It also counts real interrupts, so one round without an event is the proof, and there are
 * enough rounds to get past a pool's warm-up.
 */
static inline void expect_no_lock_or_allocation(struct kunit *test, int (*get_and_put)(void *),
						void *pool)
{
#ifdef CONFIG_TRACE_IRQFLAGS
	bool quiet = false;

	for (int round = 0; round < 1000 && !quiet; round++) {
		unsigned int events = READ_ONCE(current->irqtrace.irq_events);
		int error = get_and_put(pool);

		quiet = READ_ONCE(current->irqtrace.irq_events) == events;
		ASSERT(error, 0);
	}
	KUNIT_EXPECT_TRUE(test, quiet);
#else
	kunit_skip(test, "needs CONFIG_TRACE_IRQFLAGS");
#endif
}

/* QPs */

#define RIG_DEPTH 64

static inline struct ib_qp *rig_qp(struct kunit *test, enum ib_qp_type type)
{
	struct ib_qp_init_attr init = qp_init_attr(type, rig.cq, RIG_DEPTH);

	return rig_defer(test, rig_free_qp, ib_create_qp(rig.pd, &init));
}

/* A connection whose near end is lent to ibal. One QP is both ends, except on siw. */
struct link {
	struct ib_qp *qp, *peer;
	struct ibal_queue *queue;
	int stops;
	/* For siw. */
	struct rdma_cm_id *accepted;
	struct completion progress;
	int error;
};

static inline int link_event(struct rdma_cm_id *id, struct rdma_cm_event *event)
{
	struct link *link = id->context;

	if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST)
		link->accepted = id;
	else if (event->status)
		link->error = -ECONNREFUSED;
	complete(&link->progress);
	return 0;
}

static inline int link_wait(struct link *link)
{
	return wait_for_completion_timeout(&link->progress, TIME_LIMIT) ? link->error : -ETIMEDOUT;
}

static inline void link_free_id(void *id)
{
	if (((struct rdma_cm_id *)id)->qp)
		rdma_destroy_qp(id);
	rdma_destroy_id(id);
}

static inline struct rdma_cm_id *link_id(struct kunit *test, struct link *link)
{
	return rig_defer(test, link_free_id,
			 rdma_create_id(&init_net, link_event, link, RDMA_PS_TCP, IB_QPT_RC));
}

static inline struct ib_qp *link_qp(struct kunit *test, struct rdma_cm_id *id)
{
	struct ib_qp_init_attr init = qp_init_attr(IB_QPT_RC, rig.cq, RIG_DEPTH);

	ASSERT(rdma_create_qp(id, rig.pd, &init), 0);
	return id->qp;
}

/* An iWARP QP can be connected only by the connection manager. */
static inline void link_over_siw(struct kunit *test, struct link *link)
{
	struct rdma_conn_param reads = { .responder_resources = 1, .initiator_depth = 1 };
	struct rdma_cm_id *listener = link_id(test, link), *ours = link_id(test, link);
	struct sockaddr_in any_port = {
		.sin_family = AF_INET, .sin_addr.s_addr = in_aton(ibal_test_env.siw_ip4),
	};
	struct sockaddr *bound = (struct sockaddr *)&listener->route.addr.src_addr;
	int error;

	init_completion(&link->progress);
	ASSERT(rdma_bind_addr(listener, (void *)&any_port) ?: rdma_listen(listener, 1), 0);
	ASSERT(rdma_resolve_addr(ours, NULL, bound, NEVER_MS) ?: link_wait(link), 0);
	ASSERT(rdma_resolve_route(ours, NEVER_MS) ?: link_wait(link), 0);
	link->qp = link_qp(test, ours);
	ASSERT(rdma_connect(ours, &reads) ?: link_wait(link), 0);
	link->peer = link_qp(test, rig_defer(test, link_free_id, link->accepted));
	rdma_lock_handler(link->accepted);
	error = rdma_accept(link->accepted, &reads);
	rdma_unlock_handler(link->accepted);
	/* Each end reports that it is established. */
	ASSERT(error ?: link_wait(link) ?: link_wait(link), 0);
	kunit_release_action(test, link_free_id, listener);
}

static inline void link_stop(void *context)
{
	struct link *link = context;

	link->stops++;
	ib_drain_qp(link->qp);
}

/* A link without a queue. */
static inline struct link *rig_connect(struct kunit *test)
{
	struct link *link = rig_zalloc(test, sizeof(*link));

	if (rig.on == SIW) {
		link_over_siw(test, link);
	} else {
		link->qp = rig_qp(test, IB_QPT_RC);
		link->peer = link->qp;
		ASSERT(connect_to_self(link->qp), 0);
	}
	return link;
}

static inline struct link *rig_link(struct kunit *test)
{
	struct link *link = rig_connect(test);
	struct ibal_queue_attr loan = { .qp = link->qp, .stop = link_stop, .context = link };

	link->queue = KEEP(ibal_queue_lend(rig.domain, &loan));
	return link;
}

/* Posts a chain that signals rig.sent, and returns the status. */
static inline int rig_post(struct kunit *test, struct ib_qp *qp, struct ib_send_wr *first)
{
	ASSERT(ib_post_send(qp, first, NULL), 0);
	WAIT_FOR(&rig.sent.done);
	return rig.sent.wc.status;
}

/* The "run" of a struct ibal_supplied_queue whose context is a link. */
static inline int link_run(void *link, struct ib_send_wr *first, struct ib_send_wr *last)
{
	last->wr_cqe = &rig.sent.cqe;
	last->send_flags |= IB_SEND_SIGNALED;
	if (ib_post_send(((struct link *)link)->qp, first, NULL))
		return -EIO;
	wait_for_completion(&rig.sent.done);
	return rig.sent.wc.status ? -EIO : 0;
}

#endif /* IBAL_TESTS_RIG_H */
