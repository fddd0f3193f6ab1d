// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: nvme_host ADDRESS NQN CASE [NUMBER]
 *
 * An NVMe over RDMA host that breaks the rules, for ibal_nvme_target on port 4420 with a namespace
 * of 16 MiB. It writes only to the last MiB, and fails unless the target answers as it should.
 */

#include "nvme_queue.h"

#define BLOCKS		32768
#define OUR_BLOCK	(BLOCKS - 2048)

static long number;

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

static long milliseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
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
