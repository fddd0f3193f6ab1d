/* SPDX-License-Identifier: GPL-2.0 */

#ifndef IBAL_TESTS_MOCK_INTERNAL_H
#define IBAL_TESTS_MOCK_INTERNAL_H

#include <linux/kfifo.h>
#include <rdma/ib_pma.h>
#include <rdma/ib_smi.h>

#include "mock.h"

#define MOCK_DMA_LKEY	0x100
#define MOCK_MAX_WR	1024
#define MOCK_PKEYS	3
#define MOCK_PREFIX	cpu_to_be64(0xfe80ULL << 48)

/* A datagram on the wire. */
struct mock_packet {
	const struct rdma_ah_attr *path;
	u16 slid, pkey;
	u32 src_qp, dest_qp, qkey, length;
	struct ib_grh grh;
	u8 payload[SZ_4K];
};

struct mock_device {
	struct ib_device ib;
	/* Guards everything of the device's. */
	spinlock_t *lock, own_lock;
	struct list_head qps;
	struct list_head mrs;
	u32 last_number;
	bool dead;
	/* Unless 0, the IOMMU seems to keep only a buffer's offset within this many bytes. */
	u32 granule;
	u64 page_sizes;
	bool needs_grh;
	struct ib_port_info port;
	u16 pkeys[MOCK_PKEYS];
	struct ib_pma_portcounters counters;
	struct mock_packet sending;
	/* The device at the other end of the link, if any. */
	struct mock_device *cabled;
};

struct mock_receive {
	u64 wr_id;
	struct ib_sge sge;
};

struct mock_qp {
	struct ib_qp ib;
	struct list_head entry;
	DECLARE_KFIFO_PTR(receives, struct mock_receive);
	bool failed;
	bool kept;
	bool signal_all;
	u32 peer;
	u32 qkey;
	u16 pkey_index;
};

struct mock_mr {
	struct ib_mr ib;
	struct list_head entry;
	/* What the last registration set; the ib_mr may be remapped since. */
	bool valid;
	u32 key;
	int access;
	u64 iova;
	u64 length;
	/* The address of the first byte of the first page, and the size of a page. */
	u64 base;
	u32 page_size;
	/* The ib_mr's address as it was mapped, and how far "granule" has moved its pages. */
	u64 mapped_iova;
	u32 moved;
	/* The pages of an MR from ib_reg_user_mr(). */
	struct ib_umem *umem;
	/* The QP of a registration that no completion has followed yet. */
	struct ib_qp *unpolled;
	/* Where the IOMMU led a peer's access to the first byte, or 0. */
	phys_addr_t exposed;
	/* An integrity MR's protection information, and the first failure that is unread. */
	u64 protection;
	struct ib_mr_status status;
	/* With gaps, each fragment takes two: its address and its length. */
	u32 max_pages;
	u32 page_count;
	u64 pages[] __counted_by(max_pages);
};

/* A place in memory, by key. */
struct mock_range {
	struct ib_pd *pd;
	u32 key;
	u64 address;
	int access;
};

static inline struct mock_device *to_mock(struct ib_device *device)
{
	return container_of(device, struct mock_device, ib);
}

#define mock_is(device, driver) ((device)->ops.driver_id == RDMA_DRIVER_##driver)

static inline bool mock_fails(atomic_t *countdown)
{
	return atomic_dec_if_positive(countdown) == 0;
}

static inline enum ib_port_state mock_port_state(struct mock_device *mock)
{
	return mock->port.linkspeed_portstate & 0xf;
}

static inline u8 mock_lmc(struct mock_device *mock)
{
	return mock->port.mkeyprot_resv_lmc & 7;
}

static inline union ib_gid mock_gid(struct mock_device *mock)
{
	return (union ib_gid){ .global = { mock->port.gid_prefix, mock->ib.node_guid } };
}

extern const struct ib_device_ops mock_datagram_ops, mock_memory_ops, mock_port_ops, mock_queue_ops;

/* Before a device is registered: makes its port active, or else gives it an SMA and a PMA. */
void mock_configure_port(struct mock_device *mock);
void mock_add_agents(struct mock_device *mock, int number);

/* Gives a registered device, or NULL, a personality. A @name of NULL is the module's. */
int mock_impersonate(struct mock_device *mock, const char *name);

/* These need the device's lock. */
void mock_polled(struct ib_qp *qp);
struct mock_qp *mock_find_qp(struct ib_device *device, u32 number);
void mock_complete(struct ib_cq *cq, struct ib_wc wc);
enum ib_wc_status mock_send_datagram(struct mock_qp *qp, const struct ib_ud_wr *wr);

/* ibal_mock_open_keys() for one device, which may be NULL, after @count keys were found. */
int mock_open_keys(struct mock_device *mock, u32 *keys, int count, int max);

/* The parts of ibal_mock_reap(). */
bool mock_reap_qps(struct mock_device *mock);
bool mock_reap_mr(void);
void mock_reap_pd(struct ib_pd *pd);

/* These need the device's lock, and return whether the keys allowed it. */
bool mock_register(struct ib_qp *qp, const struct ib_reg_wr *wr);
bool mock_invalidate(struct ib_pd *pd, u32 key);
bool mock_allows(struct mock_range range, u32 length);
bool mock_copy(struct mock_range to, struct mock_range from, u32 length);
bool mock_access(struct mock_range range, void *buffer, u32 length, bool write);

/* The byte that the device would reach: through the MR's page list, then the IOMMU. */
u8 *mock_locate(struct mock_range range, u32 offset);
/* Makes the protection information of all of @mr if it was @written, and else checks it. */
void mock_protect(struct mock_mr *mr, bool written);

#endif /* IBAL_TESTS_MOCK_INTERNAL_H */
