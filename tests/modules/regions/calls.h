/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The ioctl of /dev/ibal_test_regions, through which processes call ibal's regions
 * and cache. Each opening is one client. The caller picks the slots that hold
 * objects and leases, and never uses one from two threads at once.
 */

#ifndef IBAL_TESTS_REGION_CALLS_H
#define IBAL_TESTS_REGION_CALLS_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define OBJECT_SLOTS	512
#define LEASE_SLOTS	128
/* The first object slots are domains. */
#define DOMAINS		2
/* The size of each kind of kernel memory, and the most for one transfer. */
#define KERNEL_PAGES	16

enum test_op {
	/* Makes the domains on the device called "text". */
	OP_START,
	/* These put a new object, under or in "parent", in "slot". */
	OP_REGION, OP_CACHE, OP_OWNER, OP_FIND_ID, OP_FIND_LKEY,
	/* Puts a new domain on ibal_test_env's device in "slot". */
	OP_SECOND_DEVICE,
	/* These take the object in "slot". */
	OP_QUERY, OP_PUT, OP_DESTROY, OP_DESTROY_ASYNC, OP_TRY_DESTROY, OP_FORBID_RELAXED, OP_FLUSH,
	/* These take the lease in "slot" of the owner in "parent". */
	OP_LEASE, OP_FIND_LEASE, OP_IS_STALE,
	/* Interrupts are off, unless the lease is remote and FLAG_LAZY is not given. */
	OP_RELEASE,
	/* Interrupts are off. It then waits for any callback, and gives its outcome. */
	OP_RELEASE_ASYNC,
	/* A peer of domain "parent" moves "length" bytes between "start" and the key. */
	OP_PEER_READ, OP_PEER_WRITE,
	/* That peer sends an invalidation of the key. */
	OP_PEER_INVALIDATE,
	/* Applies "flags" to the mock provider. */
	OP_MOCK,
};

/* For kernel memory, "start" is an offset. Byte n of each kind is kernel_byte(n). */
enum test_memory {
	MEMORY_USER, MEMORY_LINEAR, MEMORY_VMALLOC, MEMORY_PAGES,
	/* That of the region in slot "start". */
	MEMORY_AGAIN,
	/* "start" itself, as a kernel address. */
	MEMORY_ADDRESS,
};

#define kernel_byte(n)	((__u8)((n) % 251))

enum test_flags {
	FLAG_RELAXED = 1, FLAG_COOKIE = 2, FLAG_JOIN_ONLY = 4, FLAG_COVERING = 8,
	MOCK_ONE_LKEY = 16, MOCK_FAIL_ALLOC = 32, MOCK_KEEP_MR = 64, MOCK_FREE_KEPT_MR = 128,
	MOCK_CXGB4 = 256, MOCK_FAIL_POST = 512,
	FLAG_LAZY = 1024, FLAG_UNKNOWN = 2048, MOCK_USER_MRS = 4096,
};

struct test_extent {
	__u64 iova, length;
	__u32 lkey, rkey, ordering;
	__u64 id;
};

struct test_call {
	__u32 op, slot, parent, memory;
	/* For OP_CACHE, the limits on entries and bytes. */
	__u64 start, length;
	__u32 access, cookie_access, flags, text_len;
	char text[48];
	struct test_extent extent;
};

#define TEST_CALL _IOWR('b', 1, struct test_call)

#endif /* IBAL_TESTS_REGION_CALLS_H */
