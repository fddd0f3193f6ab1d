// SPDX-License-Identifier: GPL-2.0
/*
 * A storage initiator. It shows the memory of an ibal_disk_target as /dev/ibal_disk:
 *
 *	modprobe ibal_disk target=ADDRESS
 */

#include "disk.h"

#include <linux/inet.h>
#include <linux/module.h>

static char *target = "";
module_param(target, charp, 0444);
MODULE_PARM_DESC(target, "IPv4 or IPv6 address of the target");

static struct disk disk;

static blk_status_t queue_rq(struct blk_mq_hw_ctx *hctx, const struct blk_mq_queue_data *data)
{
	if (req_op(data->rq) != REQ_OP_READ && req_op(data->rq) != REQ_OP_WRITE)
		return BLK_STS_NOTSUPP;
	return disk_submit(&disk, data->rq);
}

/* The target may still use the request's keys, so fail the connection to end the request. */
static enum blk_eh_timer_return timed_out(struct request *rq)
{
	disk_fail(&disk, -ETIMEDOUT);
	return BLK_EH_RESET_TIMER;
}

static const struct blk_mq_ops queue_ops = { .queue_rq = queue_rq, .timeout = timed_out };
static const struct block_device_operations disk_ops = { .owner = THIS_MODULE };

static int add_gendisk(void)
{
	struct queue_limits limits = {
		.max_hw_sectors = DISK_MAX_IO >> SECTOR_SHIFT,
		.max_segments = DISK_MAX_KEYS,
	};
	int err;

	if (disk.capacity < SECTOR_SIZE)
		return -EPROTO;
	disk.gendisk = blk_mq_alloc_disk(&disk.tags, &limits, NULL);
	if (IS_ERR(disk.gendisk))
		return PTR_ERR(disk.gendisk);
	disk.gendisk->fops = &disk_ops;
	disk.gendisk->flags = GENHD_FL_NO_PART;
	strscpy(disk.gendisk->disk_name, KBUILD_MODNAME);
	set_capacity(disk.gendisk, disk.capacity >> SECTOR_SHIFT);
	err = add_disk(disk.gendisk);
	if (err)
		put_disk(disk.gendisk);
	return err;
}

static int __init disk_init(void)
{
	struct sockaddr_storage address = {};
	int err;

	if (inet_pton_with_scope(&init_net, AF_UNSPEC, target, DISK_PORT, &address)) {
		pr_err("target must be an IP address, not '%s'\n", target);
		return -EINVAL;
	}

	disk.tags = (struct blk_mq_tag_set){
		.ops = &queue_ops,
		.nr_hw_queues = 1,
		.queue_depth = DISK_DEPTH,
		.cmd_size = sizeof(struct disk_io),
		.numa_node = NUMA_NO_NODE,
	};
	err = blk_mq_alloc_tag_set(&disk.tags);
	if (err)
		return err;
	err = disk_connect(&disk, (struct sockaddr *)&address) ?: add_gendisk();
	if (!err)
		return 0;

	disk_disconnect(&disk);
	blk_mq_free_tag_set(&disk.tags);
	return err;
}
module_init(disk_init);

static void __exit disk_exit(void)
{
	del_gendisk(disk.gendisk);
	disk_disconnect(&disk);
	put_disk(disk.gendisk);
	blk_mq_free_tag_set(&disk.tags);
}
module_exit(disk_exit);

MODULE_DESCRIPTION("ibal sample: a storage initiator with its own PD, QP and CM ID");
MODULE_LICENSE("GPL");
