// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: scattered_io DEVICE
 *
 * Direct I/O whose fragments end inside a page, so that each needs an MR of its own.
 * Each direction is checked against contiguous I/O in the other.
 */

#include <err.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#define SECTOR		512
#define STRIDE		8192
#define FRAGMENTS	16
#define ROOM		(FRAGMENTS * STRIDE)

static char *whole, *spread;
static struct iovec fragments[FRAGMENTS];

static void scramble(char *bytes)
{
	for (size_t i = 0; i < ROOM; i++)
		bytes[i] = random();
}

static void compare(const char *direction)
{
	const char *next = whole;

	for (int i = 0; i < FRAGMENTS; next += fragments[i++].iov_len)
		if (memcmp(next, fragments[i].iov_base, fragments[i].iov_len))
			errx(1, "fragment %d of a scattered %s is wrong", i, direction);
}

int main(int argc, char **argv)
{
	ssize_t size = 0;
	int fd;

	if (argc != 2)
		errx(2, "usage: scattered_io DEVICE");
	whole = aligned_alloc(STRIDE, ROOM);
	spread = aligned_alloc(STRIDE, ROOM);
	fd = open(argv[1], O_RDWR | O_DIRECT);
	if (!whole || !spread || fd < 0)
		err(1, "%s", argv[1]);
	for (int i = 0; i < FRAGMENTS; i++) {
		fragments[i].iov_base = spread + i * STRIDE + SECTOR;
		fragments[i].iov_len = (1 + i % 6) * SECTOR;
		size += fragments[i].iov_len;
	}

	scramble(spread);
	if (pwritev(fd, fragments, FRAGMENTS, SECTOR) != size ||
	    pread(fd, whole, size, SECTOR) != size)
		err(1, "scattered write");
	compare("write");

	scramble(whole);
	if (pwrite(fd, whole, size, SECTOR) != size ||
	    preadv(fd, fragments, FRAGMENTS, SECTOR) != size)
		err(1, "scattered read");
	compare("read");
	return 0;
}
