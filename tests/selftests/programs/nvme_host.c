// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: nvme_host ADDRESS NQN CASE [NUMBER]
 *
 * An NVMe over RDMA host that breaks the rules, for ibal_nvme_target on port 4420 with a namespace
 * of 16 MiB. It writes only to the last MiB, and fails unless the target answers as it should.
 */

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

#define BLOCKS		32768
#define OUR_BLOCK	(BLOCKS - 2048)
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
static long number;

#define must(condition) do { if (!(condition)) err(1, "line %d", __LINE__); } while (0)
#define expect(actual, expected) expect_at(__LINE__, actual, expected)
#define run(queue, ...) execute(queue, (struct command){ __VA_ARGS__ })

static void expect_at(int line, long actual, long expected)
{
	if (actual != expected)
		errx(1, "line %d: %#lx, and not %#lx", line, actual, expected);
}

static long milliseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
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

static struct command one_block(int opcode)
{
	return (struct command){ .opcode = opcode, .nsid = 1, .length = 512, .cdw = { OUR_BLOCK } };
}

static int rejection(struct request request, int size)
{
	int status = 0;

	expect(!request_queue(request, size, 1, &status), true);
	return status;
}

static void bad_requests(void)
{
	struct queue *q = open_queue(0, 2);
	bool pads = q->id->verbs->device->transport_type == IBV_TRANSPORT_IB;

	expect(rejection((struct request){ 0, 0, 32, 31, 0, {} }, 4), pads ? 4 : 1);
	expect(rejection((struct request){ 1, 0, 32, 31, 0, {} }, 32), 2);
	expect(rejection((struct request){ 0, 0xffff, 32, 31, 0, {} }, 32), 3);
	expect(rejection((struct request){ 0, 0, 0xffff, MAX_DEPTH, 0, {} }, 32), 4);
	expect(rejection((struct request){ 0, 0, 0xffff, 0xffff, 0, {} }, 32), 4);
	expect(rejection((struct request){ 0, 0, 0, 31, 0, {} }, 32), 5);
	expect(rejection((struct request){ 0, 1, 32, 31, 0xfff0, {} }, 32), 9);
}

/* Sends a Connect command that @spoil has changed, and checks which parameter is blamed. */
#define bad_connect(q, cntlid, spoil, status, blamed) do {	\
	struct queue *queue = q;				\
	struct command c = connect_command(queue, cntlid);	\
	spoil;							\
	expect(execute(queue, c), status);			\
	expect(queue->last.result, blamed);			\
} while (0)

static void bad_connects(void)
{
	struct queue *q = open_queue(0, 32), *io = open_queue(1, 4), *twin = open_queue(1, 4);
	int id, first;

	expect(run(q, .opcode = KEEP_ALIVE), SEQUENCE_ERROR);
	expect(execute(io, one_block(READ)), SEQUENCE_ERROR);
	bad_connect(q, 0xffff, c.cdw[0] = 1, BAD_FORMAT, 0);
	bad_connect(q, 0xffff, c.cdw[0] = 1 << 16, BAD_PARAMETER, 42);
	bad_connect(q, 0xffff, c.cdw[1] = 0, BAD_PARAMETER, 44);
	bad_connect(q, 0xffff, c.length = 1023, BAD_SGL_LENGTH, 0);
	bad_connect(q, 0xffff, c.sgl_type = SGL_OFFSET, BAD_SGL_LENGTH, 0);
	bad_connect(q, 0xffff, q->connect.cntlid = 0, BAD_PARAMETER, 0x10010);
	bad_connect(q, 0xffff, memset(q->connect.subnqn, 'n', 256), BAD_PARAMETER, 0x10100);
	bad_connect(q, 0xffff, memset(q->connect.hostnqn + 4, 'n', 252), BAD_PARAMETER, 0x10200);
	bad_connect(q, 0xffff, q->connect.hostnqn[5] = '\n', BAD_PARAMETER, 0x10200);

	/* Of two at once, one makes a controller. */
	submit(q, connect_command(q, 0xffff));
	submit(q, connect_command(q, 0xffff));
	first = reap(q);
	id = q->last.result;
	expect(first + reap(q), SEQUENCE_ERROR);
	id |= q->last.result;

	expect(run(q, .opcode = KEEP_ALIVE), SEQUENCE_ERROR);
	expect(execute(io, connect_command(io, id)), SEQUENCE_ERROR);
	set_cc(q, 1);
	bad_connect(io, id, io->connect.cntlid = 0xffff, BAD_PARAMETER, 0x10010);
	bad_connect(io, id, io->connect.hostnqn[5] = 'x', BAD_PARAMETER, 0x10200);
	bad_connect(io, id, io->connect.hostid[15] = 1, BAD_PARAMETER, 0x10000);
	expect(execute(io, connect_command(io, id)), SUCCESS);
	expect(execute(io, connect_command(io, id)), SEQUENCE_ERROR);
	expect(execute(twin, connect_command(twin, id)), SEQUENCE_ERROR);
	expect(execute(io, one_block(READ)), SUCCESS);
}

static void bad_admin_commands(struct queue *q)
{
	expect(run(q, .opcode = 0xc0), INVALID_OPCODE);
	expect(run(q, .opcode = FABRICS, .nsid = 0x55), INVALID_OPCODE);
	expect(run(q, .opcode = FABRICS, .nsid = PROPERTY_GET, .cdw = { 1, CC }), INVALID_FIELD);
	expect(run(q, .opcode = FABRICS, .nsid = PROPERTY_SET, .cdw = { 0, CSTS }), INVALID_FIELD);
	expect(run(q, .opcode = IDENTIFY, .length = 4095, .cdw = { 1 }), BAD_SGL_LENGTH);
	expect(run(q, .opcode = IDENTIFY, .length = 4096, .cdw = { 0xff }), INVALID_FIELD);
	expect(run(q, .opcode = IDENTIFY, .length = 4096, .nsid = 2), INVALID_NAMESPACE);
	expect(run(q, .opcode = GET_LOG_PAGE, .length = 4, .cdw = { 0x70 }), INVALID_LOG_PAGE);
	expect(run(q, .opcode = GET_LOG_PAGE, .cdw = { 0xffff0002, ~0u }), INVALID_FIELD);
	expect(run(q, .opcode = GET_LOG_PAGE, .length = 8, .cdw = { 0x10002, 0, 4092 }),
	       INVALID_FIELD);
	expect(run(q, .opcode = GET_LOG_PAGE, .length = 4, .cdw = { 2, 0, ~3u, ~0u }),
	       INVALID_FIELD);
	submit(q, (struct command){ .opcode = EVENT_REQUEST });
	expect(run(q, .opcode = EVENT_REQUEST), EVENT_LIMIT);

	/* After its one entry, the list of namespaces has nothing of an earlier structure. */
	expect(run(q, .opcode = IDENTIFY, .length = 4096, .cdw = { 1 }), SUCCESS);
	expect(run(q, .opcode = IDENTIFY, .length = 4096, .cdw = { 2 }), SUCCESS);
	for (int i = 0; i < 4096; i++)
		expect(q->data[i], i == 0);
}

#define bad_io(q, opcode, spoil, status) do {	\
	struct command c = one_block(opcode);	\
	spoil;					\
	expect(execute(q, c), status);		\
} while (0)

static void bad_commands(void)
{
	struct queue *admin = open_controller(), *q = open_io(admin, 1, 4);
	struct command in_capsule = one_block(WRITE);

	bad_admin_commands(admin);
	in_capsule.sgl_type = SGL_OFFSET;
	in_capsule.offset = 4096 - 512;
	in_capsule.extra = 4096;
	memset(q->data + in_capsule.offset, 'a', 512);
	expect(execute(q, in_capsule), SUCCESS);

	memset(q->data, 'b', DATA_SIZE);
	for (int opcode = WRITE; opcode <= READ; opcode++) {
		bad_io(q, opcode, c.flip_flags = 0x40, INVALID_FIELD);
		bad_io(q, opcode, c.flip_flags = 0x01, INVALID_FIELD);
		bad_io(q, opcode, c.nsid = 0, INVALID_NAMESPACE);
		bad_io(q, opcode, c.nsid = ~0u, INVALID_NAMESPACE);
		bad_io(q, opcode, c.cdw[0] = BLOCKS, OUT_OF_RANGE);
		bad_io(q, opcode, (c.cdw[0] = BLOCKS - 1, c.cdw[2] = 1), OUT_OF_RANGE);
		/* In bytes, this wraps round to our block. */
		bad_io(q, opcode, c.cdw[1] = 1 << 23, OUT_OF_RANGE);
		bad_io(q, opcode, (c.cdw[0] = ~0u, c.cdw[1] = (1 << 23) - 1), OUT_OF_RANGE);
		bad_io(q, opcode, c.cdw[2] = 2048, INVALID_FIELD);
		bad_io(q, opcode, c.length = 511, BAD_SGL_LENGTH);
		bad_io(q, opcode, c.length = 0xffffff, BAD_SGL_LENGTH);
		bad_io(q, opcode, c.sgl_type = 0x20, BAD_SGL_TYPE);
	}
	bad_io(q, READ, c.sgl_type = SGL_OFFSET, BAD_SGL_TYPE);
	/* The bytes of an earlier capsule are not this one's data. */
	bad_io(q, WRITE, c.sgl_type = SGL_OFFSET, BAD_SGL_LENGTH);
	bad_io(q, WRITE, (c = in_capsule, c.extra--), BAD_SGL_LENGTH);
	bad_io(q, WRITE, (c = in_capsule, c.offset = ~0ull), BAD_SGL_OFFSET);
	bad_io(q, 0x55, (void)c, INVALID_OPCODE);
	bad_io(q, FABRICS, c.nsid = PROPERTY_SET, INVALID_OPCODE);

	expect(execute(q, one_block(READ)), SUCCESS);
	for (int i = 0; i < DATA_SIZE; i++)
		expect(q->data[i], i < 512 ? 'a' : 'b');
}

static void bad_capsules(void)
{
	static const struct command fatal[] = {
		{ .extra = -64 },
		{ .extra = -1 },
		{ .extra = 4097 },
		{ .opcode = READ, .nsid = 1, .length = 512, .flip_key = 1 },
		{ .opcode = WRITE, .nsid = 1, .length = 512, .flip_key = 1, .cdw = { OUR_BLOCK } },
	};
	struct queue *admin = open_controller(), *other = open_io(admin, 1, 2);

	for (size_t i = 0; i < sizeof(fatal) / sizeof(*fatal); i++) {
		struct queue *q = open_io(admin, 2 + i, 2);

		if (execute(q, fatal[i]) != LOST)
			errx(1, "capsule %zu was answered with status %#x", i, q->last.status >> 1);
		close_queue(q);
		expect(execute(other, one_block(READ)), SUCCESS);
	}
}

/* A full queue is served, although the target runs fewer commands at once. */
static void full_queue(void)
{
	struct queue *admin = open_controller(), *q = open_io(admin, 1, MAX_DEPTH);
	bool seen[MAX_DEPTH] = {};

	for (int i = 1; i < MAX_DEPTH; i++)
		submit(q, one_block(i % 2 ? READ : WRITE));
	for (int i = 1; i < MAX_DEPTH; i++) {
		expect(reap(q), SUCCESS);
		expect(q->last.cid < MAX_DEPTH && !seen[q->last.cid], true);
		seen[q->last.cid] = true;
	}

	/* Past its depth, RoCE makes the host wait, and iWARP may end the connection. */
	q = open_io(admin, 2, 2);
	for (int i = 0; i < 6; i++)
		submit(q, one_block(READ));
	while (q->answered < q->sent && reap(q) != LOST)
		expect(q->last.status, SUCCESS);
	expect(run(admin, .opcode = KEEP_ALIVE), SUCCESS);
}

static __u32 odd_value(void)
{
	static const __u32 values[] = { 0, 0, 0, 1, 1, 2, 3, 7, 512, 1024, 4096, ~0u };

	return random() % 8 ? values[random() % 12] : (__u32)mrand48();
}

/* NUMBER commands, each of which must be answered. */
static void random_commands(void)
{
	static const __u8 opcodes[] = {
		FLUSH, WRITE, READ, IDENTIFY, GET_FEATURES, KEEP_ALIVE, FABRICS, 0xff
	};
	static const __u8 types[] = { SGL_KEYED, SGL_KEYED, SGL_OFFSET, 0xff };
	struct queue *admin = open_controller(), *io = open_io(admin, 1, 4);
	long succeeded = 0;

	for (long i = 0; i < number; i++) {
		struct command c = {
			.opcode = opcodes[random() % 8], .sgl_type = types[random() % 4],
			.nsid = odd_value(), .length = odd_value() & 0xffffff,
			.extra = odd_value() % 4097,
		};
		int status;

		for (int word = 0; word < 6; word++)
			c.cdw[word] = odd_value();
		if (c.opcode == WRITE)
			c.cdw[0] |= OUR_BLOCK;
		if (c.sgl_type == SGL_OFFSET)
			c.offset = odd_value();
		else if (c.length > DATA_SIZE && c.length % 4 == 0)
			c.length++;
		status = execute(i % 2 ? io : admin, c);
		expect(status != LOST, true);
		succeeded += status == SUCCESS;
	}
	expect(succeeded > 0 && succeeded < number, true);
}

static void expect_disconnect(struct queue *q)
{
	expect(next_event(q, NULL), RDMA_CM_EVENT_DISCONNECTED);
	close_queue(q);
}

/* A reset ends the I/O queues, and so does the end of the admin queue. */
static void reset(void)
{
	struct queue *admin = open_controller(), *io = open_io(admin, 1, 2);
	long deadline = uptime() + time_limit();

	set_cc(admin, 0);
	expect_disconnect(io);
	do {
		expect(run(admin, .opcode = FABRICS, .nsid = PROPERTY_GET, .cdw = { 0, CSTS }), 0);
	} while (admin->last.result && uptime() < deadline);
	expect(admin->last.result, 0);
	set_cc(admin, 1);
	io = open_io(admin, 1, 2);
	close_queue(admin);
	expect_disconnect(io);
}

/* A stall can let the timer expire between two commands, but never sooner than it is set to. */
static void keep_alive(void)
{
	const long kato = 1000;
	struct queue *admin = open_controller(), *io = open_io(admin, 1, 2);
	long start = milliseconds(), restarted = start, now;
	int status = run(admin, .opcode = SET_FEATURES, .cdw = { 0x0f, kato });

	while (status == SUCCESS && restarted < start + kato * 3 / 2) {
		has_event(admin, kato / 10);
		now = milliseconds();
		status = run(admin, .opcode = KEEP_ALIVE);
		if (status == SUCCESS)
			restarted = now;
	}
	expect(status == SUCCESS || status == LOST, true);
	expect_disconnect(admin);
	expect(milliseconds() - restarted >= kato, true);
	expect_disconnect(io);

	nqn = "nqn.2014-08.org.nvmexpress.discovery";
	admin = open_controller();
	expect(run(admin, .opcode = GET_FEATURES, .cdw = { 0x0f }), SUCCESS);
	expect(admin->last.result, 120000);
}

static void no_connect(void)
{
	struct queue *admin = open_controller(), *io = open_io(admin, 1, 2);

	expect_disconnect(open_queue(0, 32));
	/* These are older, and their Connect commands have stopped their timers. */
	expect(execute(io, one_block(READ)), SUCCESS);
}

/* For each line of input, opens NUMBER more I/O queues of depth 64, uses them, and says so. */
static void idle_queues(void)
{
	struct queue *admin = open_controller();
	int qid = 0;

	while (getchar() == '\n') {
		for (long i = 0; i < number; i++)
			expect(execute(open_io(admin, ++qid, 64), one_block(WRITE)), SUCCESS);
		puts("open");
		fflush(stdout);
	}
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*function)(void);
	} cases[] = {
		{ "bad_requests", bad_requests }, { "bad_connects", bad_connects },
		{ "bad_commands", bad_commands }, { "bad_capsules", bad_capsules },
		{ "full_queue", full_queue }, { "random_commands", random_commands },
		{ "reset", reset }, { "keep_alive", keep_alive }, { "no_connect", no_connect },
		{ "idle_queues", idle_queues },
	};
	struct addrinfo hints = { .ai_flags = AI_NUMERICHOST };

	if (argc < 4 || getaddrinfo(argv[1], "4420", &hints, &target))
		errx(2, "usage: nvme_host ADDRESS NQN CASE [NUMBER]");
	nqn = argv[2];
	number = argc > 4 ? atol(argv[4]) : 0;
	for (size_t i = 0; i < sizeof(cases) / sizeof(*cases); i++) {
		if (!strcmp(argv[3], cases[i].name)) {
			cases[i].function();
			return 0;
		}
	}
	errx(2, "no case %s", argv[3]);
}
