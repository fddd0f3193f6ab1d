/* SPDX-License-Identifier: GPL-2.0 */
/* Making a call from a callback, and getting its result. */

#ifndef IBAL_TESTS_ATTEMPT_H
#define IBAL_TESTS_ATTEMPT_H

#include "common/rig.h"

/* A call that a callback makes. */
struct attempt {
	int (*call)(void *object);
	void *object;
	int result;
	struct completion done;
	struct ib_cqe cqe;
	/* For a queue whose stop makes the call. */
	struct ib_qp *qp;
	struct attempt *rival;
	struct completion started;
};

static inline void make_attempt(void *context)
{
	struct attempt *attempt = context;

	if (attempt->rival) {
		complete(&attempt->started);
		wait_for_completion(&attempt->rival->started);
	}
	attempt->result = attempt->call(attempt->object);
	if (attempt->qp)
		ib_drain_qp(attempt->qp);
	complete(&attempt->done);
}

static inline void on_completion(struct ib_cq *cq, struct ib_wc *wc)
{
	make_attempt(container_of(wc->wr_cqe, struct attempt, cqe));
}

static inline struct attempt *attempt_of(struct kunit *test, int (*call)(void *), void *object)
{
	struct attempt *attempt = rig_zalloc(test, sizeof(*attempt));

	*attempt = (struct attempt){ call, object, .cqe.done = on_completion };
	init_completion(&attempt->done);
	init_completion(&attempt->started);
	return attempt;
}

static inline int result_of(struct kunit *test, struct attempt *attempt)
{
	WAIT_FOR(&attempt->done);
	return attempt->result;
}

/* What @call returns from a completion handler of @qp. */
static inline int from_handler(struct kunit *test, struct ib_qp *qp, int (*call)(void *),
			       void *object)
{
	struct attempt *attempt = attempt_of(test, call, object);
	struct ib_rdma_wr empty = {
		.wr = { .wr_cqe = &attempt->cqe, .opcode = IB_WR_RDMA_WRITE,
			.send_flags = IB_SEND_SIGNALED },
	};

	ASSERT(ib_post_send(qp, &empty.wr, NULL), 0);
	return result_of(test, attempt);
}

/* The teardown of @object has started, and ends without another call. */
static inline void expect_release(struct kunit *test, void *object)
{
	KUNIT_EXPECT_FALSE(test, ibal_is_live(object));
	if (!ibal_when_released(object, rig_called, NULL))
		WAIT_FOR(&rig.called);
}

static inline void on_done(void *attempt, int err)
{
	make_attempt(attempt);
}

static inline int from_interrupt(struct kunit *test, int (*call)(void *), void *object)
{
	struct attempt *attempt = attempt_of(test, call, object);

	rig_in_hardirq(test, make_attempt, attempt);
	return result_of(test, attempt);
}

#endif /* IBAL_TESTS_ATTEMPT_H */
