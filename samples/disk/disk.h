/* SPDX-License-Identifier: GPL-2.0 */
/* What the initiator's files share. The messages are also in ibal_disk_target.rs. */

#ifndef _IBAL_DISK_H
#define _IBAL_DISK_H

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/blk-mq.h>
#include <rdma/ibal.h>
#include <rdma/rdma_cm.h>

#define DISK_PORT	"7180"
#define DISK_DEPTH	16
#define DISK_MAX_IO	SZ_128K
#define DISK_MAX_KEYS	16

/* The target reads or writes the memory behind the keys, in order, and then replies. */
struct disk_command {
	__be64 offset;
	__be16 tag;
	__be16 is_write;
	__be32 key_count;
	struct disk_key {
		__be64 address;
		__be32 rkey;
		__be32 length;
	} keys[DISK_MAX_KEYS];
};

struct disk_reply {
	__be16 tag;
	__be16 failed;
};

/* Each message is a DMA buffer, so none shares a cache line. */
struct disk_messages {
	struct disk_command command __aligned(ARCH_DMA_MINALIGN);
	struct disk_reply reply __aligned(ARCH_DMA_MINALIGN);
};

/* A command uses the slot of its tag. A reply can arrive in any slot. */
struct disk_slot {
	struct disk_messages *messages;
	u64 command_dma, reply_dma;
	struct ib_cqe received;
};

struct disk {
	struct blk_mq_tag_set tags;
	struct gendisk *gendisk;
	u64 capacity;

	/* Verbs resources, freed when the connection ends. */
	struct rdma_cm_id *id;
	struct ib_pd *pd;
	struct ib_cq *cq;
	struct ibal_conn *conn;
	struct disk_slot slots[DISK_DEPTH];

	struct completion cm_step;
	struct work_struct close_work;
	int error;
};

/* The driver's part of a struct request. */
struct disk_io {
	struct ibal_io io;
	blk_status_t status;
	struct scatterlist sg[DISK_MAX_KEYS];
};

/* connection.c */
int disk_connect(struct disk *disk, struct sockaddr *target);
void disk_fail(struct disk *disk, int err);
void disk_disconnect(struct disk *disk);

/* io.c */
int disk_post_recv(struct disk *disk, struct disk_slot *slot);
blk_status_t disk_submit(struct disk *disk, struct request *rq);
void disk_io_done(struct ibal_io *io, int err);
void disk_abort_all(struct disk *disk);

#endif /* _IBAL_DISK_H */
