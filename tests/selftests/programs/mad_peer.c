// SPDX-License-Identifier: GPL-2.0
/*
 * The user-space peer of ibal_test_agent. Its RMPP is the kernel's, not ibal's.
 *
 *   mad_peer DEVICE GID_INDEX ask SIZE...       send requests, and check the responses
 *   mad_peer DEVICE GID_INDEX serve COUNT       check requests, and answer them
 *   mad_peer DEVICE GID_INDEX inject KIND COUNT send raw packets from a UD QP
 *
 * A request's data follows pattern(), and its response is the complement.
 */

#include <endian.h>
#include <err.h>
#include <infiniband/umad.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "limit.h"

#define CLASS		0x32
#define KERNEL_OUI	0x02ba11
#define USER_OUI	0x02ba12
#define GET		0x01
#define GET_RESPONSE	0x81
#define QKEY		0x80010000
#define MAD_SIZE	256
#define MAX_SIZE	(2 << 20)
#define LIMIT_MS	(time_limit() * 1000)

enum { ACTIVE = 1, FIRST = 2, LAST = 4 };

struct mad {
	__u8 base_version, mgmt_class, class_version, method;
	__be32 status;
	__be64 tid;
	__be32 attribute, modifier;
	__u8 rmpp_version, rmpp_type, rmpp_flags, rmpp_status;
	__be32 segment, length;
	__be32 oui;
	__u8 data[];
};

static struct ibv_context *context;
static const char *device;
static int gid_index;
static union ibv_gid gid;

static __u8 pattern(size_t index, size_t size)
{
	return index % 251 + index / 251 + size;
}

static void verify(const struct mad *mad, size_t size, __u8 flip)
{
	for (size_t i = 0; i < size - sizeof(*mad); i++)
		if (mad->data[i] != (pattern(i, size) ^ flip))
			errx(1, "byte %zu of %zu is wrong", i, size);
}

static void fill(struct mad *mad, size_t size, __u8 flip)
{
	for (size_t i = 0; i < size - sizeof(*mad); i++)
		mad->data[i] = pattern(i, size) ^ flip;
	mad->rmpp_flags = size == MAD_SIZE ? 0 : ACTIVE;
}

static void request(struct mad *mad, __u64 tid)
{
	*mad = (struct mad){ .base_version = 1, .mgmt_class = CLASS, .class_version = 1,
			     .method = GET, .tid = htobe64(tid), .oui = htobe32(KERNEL_OUI) };
}

static int open_agent(__u64 methods, __u32 *agent)
{
	struct umad_reg_attr attr = { .mgmt_class = CLASS, .mgmt_class_version = 1, .oui = USER_OUI,
				      .method_mask = { methods }, .rmpp_version = 1 };
	int port = umad_open_port(device, 1);

	if (port < 0 || umad_register2(port, &attr, agent))
		errx(1, "cannot register on %s", device);
	return port;
}

static void transmit(int port, __u32 agent, void *umad, size_t size, int timeout_ms)
{
	ib_mad_addr_t *address = umad_get_mad_addr(umad);

	*address = (ib_mad_addr_t){ .qpn = htobe32(1), .qkey = htobe32(QKEY), .grh_present = 1,
				    .gid_index = gid_index, .hop_limit = 64 };
	memcpy(address->gid, gid.raw, sizeof(gid));
	/* ib_mad waits at most 2 s for an ACK, whatever the time-out. */
	if (umad_send(port, agent, umad, size, timeout_ms, time_limit() / 2))
		err(1, "send");
}

static size_t receive(int port, void *umad)
{
	int size = MAX_SIZE;

	if (umad_recv(port, umad, &size, LIMIT_MS) < 0)
		err(1, "receive");
	if (umad_status(umad))
		errx(1, "a send failed: %s", strerror(umad_status(umad)));
	return size;
}

static void ask(char **sizes)
{
	__u32 agent;
	int port = open_agent(0, &agent);
	void *umad = calloc(1, umad_size() + MAX_SIZE);
	struct mad *mad = umad_get_mad(umad);

	for (__u64 tid = 1; *sizes; sizes++, tid++) {
		size_t size = atol(*sizes), got;

		request(mad, tid);
		fill(mad, size, 0);
		transmit(port, agent, umad, size, LIMIT_MS);
		got = receive(port, umad);
		if (got != size || mad->method != GET_RESPONSE)
			errx(1, "%zu bytes got %zu with method %#x", size, got, mad->method);
		verify(mad, size, 0xff);
	}
}

static void serve(int count)
{
	__u32 agent;
	int port = open_agent(1 << GET, &agent);
	void *umad = calloc(1, umad_size() + MAX_SIZE);
	struct mad *mad = umad_get_mad(umad);

	puts("ready");
	fflush(stdout);
	while (count--) {
		size_t got = receive(port, umad);

		verify(mad, got, 0);
		fill(mad, got, 0xff);
		mad->method = GET_RESPONSE;
		transmit(port, agent, umad, got, 0);
	}
	/* Closing the port would cancel the last response, so wait to be killed. */
	pause();
}

/* Makes the packet numbered @index of @kind, and returns its size. */
static size_t craft(struct mad *mad, const char *kind, int index)
{
	request(mad, 0x5000 + index);
	if (!strcmp(kind, "single"))
		return MAD_SIZE;
	if (!strcmp(kind, "short"))
		return sizeof(*mad) + index;

	mad->rmpp_version = 1;
	mad->rmpp_type = 1;
	mad->rmpp_flags = ACTIVE | FIRST;
	mad->segment = htobe32(1);
	if (!strcmp(kind, "malformed")) {
		mad->rmpp_version += index % 5 == 0;
		mad->rmpp_type += index % 5 == 1 ? 8 : 0;
		mad->rmpp_status = index % 5 == 2;
		mad->segment = htobe32(index % 5 == 3 ? 2 : 1);
		mad->rmpp_flags |= LAST;
		mad->length = htobe32(index % 5 == 4 ? 221 : 220);
	} else if (!strcmp(kind, "stray")) {
		mad->rmpp_type += index % 2;
		mad->rmpp_flags = ACTIVE;
		mad->segment = htobe32(2);
		mad->length = htobe32(9);
	} else if (!strcmp(kind, "huge")) {
		mad->length = htobe32(UINT32_MAX - index);
	} else if (!strcmp(kind, "unfinished")) {
		mad->length = htobe32(22000);
	} else {
		errx(2, "unknown kind %s", kind);
	}
	return MAD_SIZE;
}

static void *need(void *made)
{
	if (!made)
		err(1, "cannot make a verbs object");
	return made;
}

static void inject(const char *kind, int count)
{
	struct ibv_pd *pd = need(ibv_alloc_pd(context));
	struct ibv_cq *cq = need(ibv_create_cq(context, 2, NULL, NULL, 0));
	struct mad *mad = need(calloc(1, MAD_SIZE));
	struct ibv_mr *mr = need(ibv_reg_mr(pd, mad, MAD_SIZE, 0));
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_UD,
					 .cap = { 1, 1, 1, 1, 0 }, .sq_sig_all = 1 };
	struct ibv_qp *qp = need(ibv_create_qp(pd, &init));
	struct ibv_ah_attr path = { .is_global = 1, .port_num = 1,
				    .grh = { .dgid = gid, .sgid_index = gid_index,
					     .hop_limit = 64 } };
	struct ibv_sge sge = { .addr = (uintptr_t)mad, .lkey = mr->lkey };
	struct ibv_send_wr *bad, wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND,
					.wr.ud = { need(ibv_create_ah(pd, &path)), 1, QKEY } };
	const int masks[] = { IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN };
	struct ibv_wc wc;
	int polled;

	for (int step = 0; step < 3; step++) {
		struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT + step, .port_num = 1,
					    .qkey = QKEY };

		if (ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[step]))
			errx(1, "cannot start the QP");
	}
	for (int index = 0; index < count; index++) {
		sge.length = craft(mad, kind, index);
		if (ibv_post_send(qp, &wr, &bad))
			errx(1, "cannot post");
		do {
			polled = ibv_poll_cq(cq, 1, &wc);
		} while (!polled);
		if (polled < 0 || wc.status != IBV_WC_SUCCESS)
			errx(1, "a send failed");
	}
}

int main(int argc, char **argv)
{
	if (argc < 5)
		errx(2, "usage: mad_peer DEVICE GID_INDEX ask|serve|inject ARGUMENT...");
	device = argv[1];
	gid_index = atoi(argv[2]);
	for (struct ibv_device **found = need(ibv_get_device_list(NULL)); *found; found++)
		if (!strcmp(ibv_get_device_name(*found), device))
			context = ibv_open_device(*found);
	if (!context || ibv_query_gid(context, 1, gid_index, &gid))
		errx(1, "%s has no GID %d", device, gid_index);

	if (!strcmp(argv[3], "ask"))
		ask(argv + 4);
	else if (!strcmp(argv[3], "serve"))
		serve(atoi(argv[4]));
	else if (!strcmp(argv[3], "inject") && argc == 6)
		inject(argv[4], atoi(argv[5]));
	else
		errx(2, "unknown command %s", argv[3]);
	return 0;
}
