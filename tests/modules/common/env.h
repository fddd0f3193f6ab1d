/* SPDX-License-Identifier: GPL-2.0 */
/* What the module ibal_test_env tells every test module. Scripts load it first. */

#ifndef IBAL_TESTS_ENV_H
#define IBAL_TESTS_ENV_H

#include <linux/inet.h>
#include <linux/iopoll.h>
#include <rdma/ib_verbs.h>

/* rig.rs mirrors this. A string is empty if the machine has no such thing. */
struct ibal_test_env {
	/* In seconds: the one limit of every wait, which only a hang reaches. */
	u32 time_limit;
	/* The device under test, on its port 1: rxe, or an adapter of the user's. */
	char device[IB_DEVICE_NAME_MAX];
	char ip4[INET6_ADDRSTRLEN];
	char ip6[INET6_ADDRSTRLEN];
	char siw_device[IB_DEVICE_NAME_MAX];
	char siw_ip4[INET6_ADDRSTRLEN];
	/* The rxe of a kernel before 7.2: see Documentation/kernels.rst. */
	bool old_rxe;
	/* The mock has a personality, so cases leave out the other devices. */
	bool mock_only;
};

extern struct ibal_test_env ibal_test_env;

#define TIME_LIMIT	secs_to_jiffies(ibal_test_env.time_limit)
#define TIME_LIMIT_MS	((u32)(ibal_test_env.time_limit * MSEC_PER_SEC))

#define TRUE_WITHIN(msecs, condition) \
	(!poll_timeout_us(cpu_relax(), condition, 1000, (u64)(msecs) * USEC_PER_MSEC, false))
#define EVENTUALLY(condition) TRUE_WITHIN(TIME_LIMIT_MS, condition)

/* A time-out that does not pass during a test. */
#define NEVER_MS	3600000

/*
 * In milliseconds, as in rust/sys/timeout.rs. ibal_test_env holds all but "stuck" and "stall" at
 * NEVER_MS. A test that needs one to pass shortens it, and then puts it back.
 */
struct ibal_timeouts {
	u32 stuck, stall, add;
	u32 flush, resolve, cm_event, reassembly, grace, registration, idle, response, ack;
	u32 establish;
};

extern struct ibal_timeouts ibal_timeouts;

/* Whether the current KUnit case is one that the script leaves out. */
bool ibal_test_is_left_out(void);

/* Marks the current KUnit case as skipped, and returns. For Rust, which has no such call. */
void ibal_test_skip(const char *reason);

#endif /* IBAL_TESTS_ENV_H */
