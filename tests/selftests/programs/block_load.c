// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: block_load DISK read|write DEPTH
 *
 * For each number in its input, does that many direct I/Os of 4 KiB all over the disk, and prints
 * the nanoseconds that they took. It adds far less to a benchmark's figures than fio would.
 */

#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define BLOCK		4096
#define MAX_DEPTH	128

static alignas(BLOCK) char buffers[MAX_DEPTH][BLOCK];
static struct iocb iocbs[MAX_DEPTH];
static aio_context_t context;
static long blocks;

static long nanoseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000 + now.tv_nsec;
}

static void submit(struct iocb *iocb)
{
	iocb->aio_offset = random() % blocks * BLOCK;
	if (syscall(SYS_io_submit, context, 1L, &iocb) != 1)
		err(1, "io_submit");
}

static void run(long count, long depth)
{
	struct io_event events[MAX_DEPTH];
	long submitted = 0, done = 0, reaped;

	while (submitted < depth && submitted < count)
		submit(&iocbs[submitted++]);
	for (; done < count; done += reaped) {
		reaped = syscall(SYS_io_getevents, context, 1L, depth, events, NULL);
		if (reaped < 0)
			err(1, "io_getevents");
		for (long i = 0; i < reaped; i++) {
			if (events[i].res != BLOCK)
				errx(1, "an I/O returned %lld", events[i].res);
			if (submitted++ < count)
				submit(&iocbs[events[i].data]);
		}
	}
}

int main(int argc, char **argv)
{
	long depth = argc == 4 ? atol(argv[3]) : 0, count, start;
	int fd;

	if (depth < 1 || depth > MAX_DEPTH || (strcmp(argv[2], "read") && strcmp(argv[2], "write")))
		errx(2, "usage: block_load DISK read|write DEPTH");
	fd = open(argv[1], O_RDWR | O_DIRECT);
	blocks = lseek(fd, 0, SEEK_END) / BLOCK;
	if (blocks < 1 || syscall(SYS_io_setup, depth, &context))
		err(1, "%s", argv[1]);
	memset(buffers, 0x5a, sizeof(buffers));
	for (long i = 0; i < depth; i++)
		iocbs[i] = (struct iocb){
			.aio_data = i, .aio_fildes = fd, .aio_buf = (long)buffers[i],
			.aio_nbytes = BLOCK,
			.aio_lio_opcode = *argv[2] == 'r' ? IOCB_CMD_PREAD : IOCB_CMD_PWRITE,
		};
	while (scanf("%ld", &count) == 1) {
		start = nanoseconds();
		run(count, depth);
		printf("%ld\n", nanoseconds() - start);
		fflush(stdout);
	}
	return 0;
}
