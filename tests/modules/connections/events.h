/* SPDX-License-Identifier: GPL-2.0 */
/* The calls of ibal_test_events, which shim.rs mirrors. */

#ifndef IBAL_TESTS_EVENTS_H
#define IBAL_TESTS_EVENTS_H

#include <linux/types.h>

struct ibal_test_qp {
	bool ready_to_send;
	u8 traffic_class, ack_timeout, retries, rnr_timer, rnr_retries;
	u8 initiator_depth, responder_resources;
};

int ibal_test_cm_event(const char *device, u32 qpn, const char *name);
int ibal_test_hold_cm_events(const char *device, u32 qpn, bool hold);
int ibal_test_mute_qp(const char *device, u32 qpn);
int ibal_test_fail_srq_post(const char *device);
int ibal_test_qp_event(const char *device, u32 qpn, const char *name);
int ibal_test_port_event(const char *device, const char *name);
int ibal_test_query_qp(const char *device, u32 qpn, struct ibal_test_qp *out);
int ibal_test_cm_ids(const char *device);
int ibal_test_dropped_requests(void);

#endif /* IBAL_TESTS_EVENTS_H */
