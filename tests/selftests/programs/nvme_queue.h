/* SPDX-License-Identifier: GPL-2.0 */
/* The queues and commands of nvme_host.c. */

#ifndef IBAL_TESTS_NVME_QUEUE_H
#define IBAL_TESTS_NVME_QUEUE_H

#include <endian.h>
#include <linux/types.h>
#include <netdb.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "limit.h"

#define MAX_DEPTH	128
#define DATA_SIZE	8192
#define LOST		(-1)

enum { FLUSH, WRITE, READ };
enum {
	GET_LOG_PAGE = 0x02, IDENTIFY = 0x06, SET_FEATURES = 0x09, GET_FEATURES = 0x0a,
	EVENT_REQUEST = 0x0c, KEEP_ALIVE = 0x18, FABRICS = 0x7f,
};

enum { PROPERTY_SET = 0x00, CONNECT = 0x01, PROPERTY_GET = 0x04 };
enum { CC = 0x14, CSTS = 0x1c };
enum { SGL_OFFSET = 0x01, SGL_KEYED = 0x40, SGL_INVALIDATE = 0x4f };
enum {
	SUCCESS, INVALID_OPCODE, INVALID_FIELD, INVALID_NAMESPACE = 0x0b, SEQUENCE_ERROR = 0x0c,
	BAD_SGL_LENGTH = 0x0f, BAD_SGL_TYPE = 0x11, BAD_SGL_OFFSET = 0x16, OUT_OF_RANGE = 0x80,
	EVENT_LIMIT = 0x105, INVALID_LOG_PAGE = 0x109, BAD_FORMAT = 0x180, BAD_PARAMETER = 0x182,
};

/* The private data of a connection request. */
struct request {
	__u16 recfmt, qid, hrqsize, hsqsize, cntlid, reserved[11];
};

/* Zero gives the usual: SGLs, and a keyed descriptor of the queue's data buffer. */
struct command {
	__u8 opcode, flip_flags, sgl_type;
	__u32 nsid, length, flip_key, cdw[6];
	__u64 offset;
	/* The capsule's size less 64. */
	int extra;
};

struct connect_data {
	__u8 hostid[16];
	__u16 cntlid;
	char reserved[238], subnqn[256], hostnqn[256], reserved2[256];
};

struct response {
	__u64 result;
	__u16 sqhd, sqid, cid, status;
};

struct queue {
	struct rdma_cm_id *id;
	struct ibv_mr *mr;
	int qid, depth, cntlid;
	unsigned int sent, answered;
	struct response last;
	struct response responses[MAX_DEPTH];
	__u8 commands[MAX_DEPTH][64];
	union {
		__u8 data[DATA_SIZE];
		struct connect_data connect;
	};
};

static struct addrinfo *target;
static const char *nqn;

#define must(condition) do { if (!(condition)) err(1, "line %d", __LINE__); } while (0)
#define expect(actual, expected) expect_at(__LINE__, actual, expected)
#define run(queue, ...) execute(queue, (struct command){ __VA_ARGS__ })

static void expect_at(int line, long actual, long expected)
{
	if (actual != expected)
		errx(1, "line %d: %#lx, and not %#lx", line, actual, expected);
}

static bool has_event(struct queue *q, long timeout_ms)
{
	struct pollfd fd = { .fd = q->id->channel->fd, .events = POLLIN };

	return poll(&fd, 1, timeout_ms) == 1;
}

/* Returns the next event. @reject gets the status in its private data. */
static int next_event(struct queue *q, int *reject)
{
	struct rdma_cm_event *event;
	int type;

	if (!has_event(q, time_limit() * 1000))
		errx(1, "no event on queue %d", q->qid);
	must(!rdma_get_cm_event(q->id->channel, &event));
	type = event->event;
	if (reject && event->param.conn.private_data_len >= 4)
		*reject = ((const __u8 *)event->param.conn.private_data)[2];
	rdma_ack_cm_event(event);
	return type;
}

static void close_queue(struct queue *q)
{
	struct rdma_event_channel *channel = q->id->channel;

	rdma_disconnect(q->id);
	rdma_destroy_qp(q->id);
	rdma_dereg_mr(q->mr);
	rdma_destroy_id(q->id);
	rdma_destroy_event_channel(channel);
	free(q);
}

static void post_receive(struct queue *q, struct response *response)
{
	must(!rdma_post_recv(q->id, response, response, sizeof(*response), q->mr));
}

/*
 * siw's library takes the mmap offset 0x90000 for an error. With 64 KiB pages the third queue would
 * get that, so a CQ of 1 MiB covers it first.
 */
static void cover_bad_offset(struct ibv_context *device)
{
	static struct ibv_cq *cq;

	if (!cq && device->device->transport_type == IBV_TRANSPORT_IWARP)
		must(cq = ibv_create_cq(device, 32768, NULL, NULL, 0));
}

/* Returns NULL, and the status in @reject, if the target rejects the request. */
static struct queue *request_queue(struct request request, int size, int receives, int *reject)
{
	struct ibv_qp_init_attr attr = {
		.cap = { .max_send_wr = 2 * receives, .max_recv_wr = receives,
			 .max_send_sge = 2, .max_recv_sge = 1 },
		.qp_type = IBV_QPT_RC,
		.sq_sig_all = 1,
	};
	struct request wire = {
		htole16(request.recfmt), htole16(request.qid), htole16(request.hrqsize),
		htole16(request.hsqsize), htole16(request.cntlid), {}
	};
	struct rdma_conn_param param = {
		.private_data = &wire, .private_data_len = size, .responder_resources = 16,
		.retry_count = 7, .rnr_retry_count = 7,
	};
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct queue *q = calloc(1, sizeof(*q));
	int event;

	must(q && channel && !rdma_create_id(channel, &q->id, NULL, RDMA_PS_TCP));
	q->qid = request.qid;
	q->depth = request.hsqsize + 1;
	must(!rdma_resolve_addr(q->id, NULL, target->ai_addr, time_limit() * 1000));
	expect(next_event(q, NULL), RDMA_CM_EVENT_ADDR_RESOLVED);
	must(!rdma_resolve_route(q->id, time_limit() * 1000));
	expect(next_event(q, NULL), RDMA_CM_EVENT_ROUTE_RESOLVED);
	cover_bad_offset(q->id->verbs);
	must(!rdma_create_qp(q->id, NULL, &attr));
	q->mr = ibv_reg_mr(q->id->pd, q, sizeof(*q), IBV_ACCESS_LOCAL_WRITE |
			   IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
	must(q->mr);
	for (int i = 0; i < receives; i++)
		post_receive(q, &q->responses[i]);
	must(!rdma_connect(q->id, &param));
	event = next_event(q, reject);
	if (event == RDMA_CM_EVENT_ESTABLISHED)
		return q;
	expect(event, RDMA_CM_EVENT_REJECTED);
	close_queue(q);
	return NULL;
}

static struct queue *open_queue(int qid, int depth)
{
	struct request request = { .qid = qid, .hrqsize = depth, .hsqsize = depth - 1 };
	int reject = 0;
	struct queue *q = request_queue(request, sizeof(request), depth < 32 ? 32 : depth, &reject);

	if (!q)
		errx(1, "queue %d was rejected with status %d", qid, reject);
	return q;
}

static void submit(struct queue *q, struct command c)
{
	__u8 *sqe = q->commands[q->sent % MAX_DEPTH];
	__u64 type = c.sgl_type ?: SGL_KEYED, key = q->mr->rkey ^ c.flip_key;
	__u64 words[8] = {
		c.opcode | (0x40 ^ c.flip_flags) << 8 | (q->sent & 0xffff) << 16 |
			(__u64)c.nsid << 32,
		[3] = c.offset + (type == SGL_OFFSET ? 0 : (uintptr_t)q->data),
		type << 56 | (type == SGL_OFFSET ? 0 : key << 24) | c.length,
	};
	struct ibv_sge sges[] = {
		{ (uintptr_t)sqe, c.extra < 0 ? 64 + c.extra : 64, q->mr->lkey },
		{ (uintptr_t)q->data, c.extra, q->mr->lkey },
	};

	for (int i = 0; i < 3; i++)
		words[5 + i] = c.cdw[2 * i] | (__u64)c.cdw[2 * i + 1] << 32;
	for (int i = 0; i < 8; i++)
		words[i] = htole64(words[i]);
	memcpy(sqe, words, sizeof(words));
	q->sent++;
	/* This fails only once the connection is lost, which reap() reports. */
	rdma_post_sendv(q->id, NULL, sges, c.extra > 0 ? 2 : c.extra > -64, 0);
}

/* Returns the status code of the next response, or LOST. */
static int reap(struct queue *q)
{
	long deadline = uptime() + time_limit();
	struct response *response;
	struct ibv_wc wc;

	for (;;) {
		while (ibv_poll_cq(q->id->send_cq, 1, &wc) == 1)
			;
		if (ibv_poll_cq(q->id->recv_cq, 1, &wc) == 1)
			break;
		if (has_event(q, 1))
			return LOST;
		if (uptime() > deadline)
			errx(1, "no response on queue %d", q->qid);
	}
	if (wc.status != IBV_WC_SUCCESS)
		return LOST;
	response = (struct response *)(uintptr_t)wc.wr_id;
	expect(wc.byte_len, sizeof(*response));
	q->last = (struct response){
		le64toh(response->result), le16toh(response->sqhd), le16toh(response->sqid),
		le16toh(response->cid), le16toh(response->status)
	};
	q->answered++;
	expect(q->last.sqid, q->qid);
	rdma_post_recv(q->id, response, response, sizeof(*response), q->mr);
	return q->last.status >> 1 & 0x7ff;
}

static int execute(struct queue *q, struct command c)
{
	int status;

	submit(q, c);
	status = reap(q);
	if (status != LOST) {
		expect(q->last.cid, (q->sent - 1) & 0xffff);
		expect(q->last.sqhd, q->sent % q->depth);
	}
	return status;
}

/* Fills the data buffer for a correct Connect command, and returns that. */
static struct command connect_command(struct queue *q, int cntlid)
{
	q->connect = (struct connect_data){
		.hostid = { 1 }, .cntlid = htole16(cntlid), .hostnqn = "nqn.2026-01.invalid:host"
	};
	snprintf(q->connect.subnqn, sizeof(q->connect.subnqn), "%s", nqn);
	return (struct command){
		.opcode = FABRICS, .nsid = CONNECT, .length = sizeof(q->connect),
		.cdw = { q->qid << 16, q->depth - 1 }
	};
}

static void set_cc(struct queue *admin, __u32 value)
{
	expect(run(admin, .opcode = FABRICS, .nsid = PROPERTY_SET, .cdw = { 0, CC, value }), 0);
}

static struct queue *open_controller(void)
{
	struct queue *admin = open_queue(0, 32);

	expect(execute(admin, connect_command(admin, 0xffff)), SUCCESS);
	admin->cntlid = admin->last.result;
	set_cc(admin, 1);
	return admin;
}

static struct queue *open_io(struct queue *admin, int qid, int depth)
{
	struct queue *io = open_queue(qid, depth);

	expect(execute(io, connect_command(io, admin->cntlid)), SUCCESS);
	return io;
}

#endif /* IBAL_TESTS_NVME_QUEUE_H */
