// SPDX-License-Identifier: GPL-2.0
/* Counts what exists, so that a story can be held to leave it as it was. */

#include <linux/fs.h>
#include <linux/mman.h>
#include <linux/mmzone.h>
#include <linux/vmstat.h>

#include "internal.h"

#define DEBUGFS "/sys/kernel/debug/"

static const char * const names[COUNTS] = {
	"objects", "references to ibal", "PDs", "CQs", "QPs", "MRs", "CM IDs", "MRs of the mock",
	"DMA mappings", "pinned pages",
};

static const enum rdma_restrack_type tracked[] = {
	[PDS] = RDMA_RESTRACK_PD, [CQS] = RDMA_RESTRACK_CQ, [QPS] = RDMA_RESTRACK_QP,
	[MRS] = RDMA_RESTRACK_MR, [CM_IDS] = RDMA_RESTRACK_CM_ID,
};

static struct ib_device *devices[8];
static int device_count;
static struct ibal_client *client;
static struct file *objects, *free_entries, *all_entries;
/* debugfs reads only into user memory. */
static unsigned long window;

/* The start of @file. The tree between stories fits, so that any excess shows. */
static const char *contents(struct file *file)
{
	static char text[SZ_2K];
	char __user *into = (char __user *)window;
	loff_t start = 0;
	ssize_t length = file->f_op->read(file, into, sizeof(text) - 1, &start);

	text[ENSURE(length > 0 && !copy_from_user(text, into, length)) ? length : 0] = 0;
	return text;
}

static long number_in(struct file *file)
{
	long number = 0;

	ENSURE(!kstrtol(contents(file), 10, &number));
	return number;
}

/* Each CPU has a part of the count that is not folded in yet. */
static long node_count(enum node_stat_item item)
{
	long count = atomic_long_read(&vm_node_stat[item]);
	int cpu;

	for_each_online_cpu(cpu)
		count += per_cpu_ptr(NODE_DATA(0)->per_cpu_nodestats, cpu)->vm_node_stat_diff[item];
	return count;
}

static long count_of(int what)
{
	long count = 0;

	switch (what) {
	case OBJECTS:
		for (const char *text = contents(objects); *text; text++)
			count += *text == '\n';
		return count;
	case HANDLES:
		return module_refcount(ibal_module);
	case MOCK_MRS:
		return atomic_read(&ibal_mock.mrs);
	case MAPPINGS:
		return number_in(all_entries) - number_in(free_entries);
	case PINS:
		return node_count(NR_FOLL_PIN_ACQUIRED) - node_count(NR_FOLL_PIN_RELEASED);
	default:
		for (int at = 0; at < device_count; at++)
			count += rdma_restrack_count(devices[at], tracked[what], true);
		return count;
	}
}

void census_take(struct census *census)
{
	for (int what = 0; what < COUNTS; what++)
		ENSURE(EVENTUALLY((census->counts[what] = count_of(what)) == count_of(what)));
}

void census_expect(const struct census *before, int first, int last)
{
	for (int what = first; what <= last; what++) {
		char complaint[64];

		if (EVENTUALLY(count_of(what) == before->counts[what]))
			continue;
		snprintf(complaint, sizeof(complaint), "%s went from %ld to %ld", names[what],
			 before->counts[what], count_of(what));
		sweep_complain(complaint, __LINE__);
	}
}

static void on_add(void *context, struct ibal_device *device, struct ib_device *ib_device)
{
	if (ENSURE(device_count < ARRAY_SIZE(devices)))
		devices[device_count++] = ib_device;
}

struct ib_device *sweep_device(const char *name)
{
	for (int at = 0; at < device_count; at++) {
		if (!strcmp(dev_name(&devices[at]->dev), name))
			return devices[at];
	}
	return NULL;
}
EXPORT_SYMBOL_GPL(sweep_device);

int census_open(void)
{
	struct ibal_client_attr attr = { .name = "census", .add = on_add };

	device_count = 0;
	client = ibal_client_open(&attr);
	objects = filp_open(DEBUGFS "ibal/objects", O_RDONLY, 0);
	free_entries = filp_open(DEBUGFS "dma-api/num_free_entries", O_RDONLY, 0);
	all_entries = filp_open(DEBUGFS "dma-api/nr_total_entries", O_RDONLY, 0);
	window = vm_mmap(NULL, 0, PAGE_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
			 0);
	return PTR_ERR_OR_ZERO(client) ?: PTR_ERR_OR_ZERO(objects) ?:
	       PTR_ERR_OR_ZERO(free_entries) ?: PTR_ERR_OR_ZERO(all_entries) ?:
	       PTR_ERR_OR_ZERO((void *)window);
}

void census_close(void)
{
	struct file *files[] = { objects, free_entries, all_entries };

	for (int at = 0; at < ARRAY_SIZE(files); at++) {
		if (!IS_ERR(files[at]))
			filp_close(files[at], NULL);
	}
	if (!IS_ERR_VALUE(window))
		vm_munmap(window, PAGE_SIZE);
	ibal_client_close(client);
}
